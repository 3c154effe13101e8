"""The README's install line, resolved for systems that the tests do not run on."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = "3.11", "3.15"
# h5py and faiss have no wheels for a newer one.
NEWEST_FOR_ALL = "3.14"
README_EXTRAS = re.search(r'pip install "\.\[(.+?)\]"', (ROOT / "README.md").read_text("utf-8"))[1]


@pytest.mark.parametrize(
    "system", ["x86_64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]
)
@pytest.mark.parametrize(
    ("python", "extras"),
    [(OLDEST, README_EXTRAS), (NEWEST, README_EXTRAS), (OLDEST, "all"), (NEWEST_FOR_ALL, "all")],
)
def test_every_dependency_has_a_wheel_and_none_overwrites_another(system, python, extras):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--no-annotate"]
    command += ["--only-binary=:all:", f"--python-platform={system}", f"--python-version={python}"]
    command += ["--no-python-downloads", *(f"--extra={name}" for name in extras.split(","))]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if "Failed to fetch" in done.stderr:
        pytest.skip("needs a package index")
    assert done.returncode == 0, done.stderr
    names = re.findall(r"^([\w-]+)==", done.stdout, re.M)
    assert "torch" in names
    assert sum(name.startswith("xgboost") for name in names) == 1
    assert sum("nccl" in name for name in names) <= 1
