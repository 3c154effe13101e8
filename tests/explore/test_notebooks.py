import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = pytest.mark.parametrize("name", sorted(file.name for file in FOLDER.glob("*.ipynb")))
SPEECH = Path("/usr/share/pocketsphinx/test/data")


def assert_ran_cleanly(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    assert [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"] == []


@NOTEBOOKS
def test_it_runs_in_a_real_kernel(name, tmp_path, request):
    text = (FOLDER / name).read_text()
    if "samples.fashion_mnist" in text:
        request.getfixturevalue("fashion_mnist_folder")
    if "samples.speech" in text and not SPEECH.is_dir():
        pytest.skip("needs Debian's package pocketsphinx-testdata")
    for file in (name, "samples.py"):
        shutil.copy(FOLDER / file, tmp_path)
    tiny = {"FEATURESTORE_TINY": "1", "OMP_NUM_THREADS": "1", "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, FOLDER / "run.py", tmp_path / name]
    subprocess.run(command, env=os.environ | tiny, check=True)
    assert_ran_cleanly(tmp_path / name)
    assert any(tmp_path.glob("data/*.zarr"))


@NOTEBOOKS
def test_the_saved_outputs_read_well(name):
    text = (FOLDER / name).read_text()
    assert_ran_cleanly(FOLDER / name)
    assert len(text) < 300_000
    assert "jupyter.widget" not in text
    assert not re.search(r"""["'\s>]/(home|root|tmp|usr|work|Users)/""", text)
