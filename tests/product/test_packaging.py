"""The package as users get it: built, and installed outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_wheel_built_from_the_source_distribution(tmp_path):
    def python(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = tmp_path.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    site = tmp_path / "site"
    installed = {
        file.relative_to(site) for file in site.glob("featurestore/**/*") if file.is_file()
    }
    source = {file.relative_to(ROOT) for file in ROOT.glob("featurestore/**/*") if file.is_file()}
    assert {file for file in source if file.suffix != ".pyc"} <= installed
    assert Path("featurestore/py.typed") in installed

    env = {**os.environ, "PYTHONPATH": str(site)}
    assert str(site) in python("-c", "import featurestore; print(featurestore.__file__)", env=env)
    assert python(site / "bin" / "featurestore", "demo", env=env).count("accuracy") == 3
