"""The package as users get it: built, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from featurestore._format import kernel

ROOT = Path(__file__).parents[2]
HAS_COMPILER = sys.platform != "win32" and shutil.which("cc") is not None


def run(*command, cwd, **variables):
    ours = ("PYTHONPATH", "FEATURESTORE_KERNEL")
    env = {name: value for name, value in os.environ.items() if name not in ours} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """What a build needs, with nothing built in it."""
    folder = tmp_path_factory.mktemp("source")
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "featurestore", folder / "featurestore", ignore=unbuilt)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run_the_demo(folder, package, **variables):
    """Return the installed files, and what `--version` says."""
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    pip = (sys.executable, "-m", "pip", "install", *options, "--target", "site", package)
    run(*pip, cwd=folder, **variables)
    site = folder / "site"
    files = {file.relative_to(site) for file in site.glob("featurestore/**/*") if file.is_file()}

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=folder, PYTHONPATH=str(site))

    assert str(site) in python("-c", "import featurestore; print(featurestore.__file__)")
    assert python(site / "bin" / "featurestore", "demo").count("accuracy") == 3
    return files, python(site / "bin" / "featurestore", "--version")


def test_the_demo_runs_from_a_wheel_built_from_the_source_distribution(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert "-cp311-abi3-" in wheel.name
    installed, version = install_and_run_the_demo(tmp_path, wheel)
    ours = {file.relative_to(ROOT) for file in ROOT.glob("featurestore/**/*") if file.is_file()}
    assert {file for file in ours if file.suffix != ".pyc"} <= installed
    assert Path("featurestore/py.typed") in installed
    assert ("(C kernel, " in version) == HAS_COMPILER


def test_the_demo_runs_from_a_source_distribution_with_no_compiler(source, tmp_path):
    options = ("--no-isolation", "--sdist", "--outdir", "dist")
    run(sys.executable, "-m", "build", *options, source, cwd=tmp_path)
    (archive,) = tmp_path.glob("dist/*.tar.gz")
    installed, version = install_and_run_the_demo(tmp_path, archive, CC=str(tmp_path / "absent"))
    assert not [file for file in installed if file.suffix == ".so"]
    assert "(NumPy, as the C kernel was not built)" in version


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_demo_runs_from_a_git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), (*identity, "commit", "-m", "All", "--no-gpg-sign")):
        run("git", *step, cwd=repository)
    version = install_and_run_the_demo(tmp_path, f"git+{repository.as_uri()}")[1]
    assert ("(C kernel, " in version) == HAS_COMPILER


@pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")
def test_the_kernel_is_built_in_this_checkout():
    """Its build is optional, so a mistake in it would otherwise only skip its tests."""
    assert kernel.is_built, "run `make setup`"
