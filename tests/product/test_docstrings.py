"""The examples in docstrings run, each docstring's in a folder of its own."""

import doctest
import importlib
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest

import featurestore as fst

ROOT = Path(fst.__file__).parents[1]
MODULES = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in ROOT.glob("featurestore/**/*.py")
    if ">>> " in file.read_text()
)


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name, tmp_path, monkeypatch, rng):
    if name == "featurestore.fastai":
        pytest.importorskip("fastai")
    mpl.use("agg")
    module = importlib.import_module(name)
    found = [test for test in doctest.DocTestFinder().find(module, globs={}) if test.examples]
    assert found
    for test in found:
        assert not any(doctest.SKIP in example.options for example in test.examples)
        (tmp_path / test.name).mkdir()
        monkeypatch.chdir(tmp_path / test.name)
        y = np.arange(120) % 3
        x = (rng.normal(size=(120, 8)) + 3 * np.eye(8)[y]).astype("float32")
        store = fst.write("acts.zarr", {"x": x, "y": y, "id": np.arange(120)})
        test.globs = {"fst": fst, "np": np, "store": store}
        report = []
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
        assert not report, "".join(report)
