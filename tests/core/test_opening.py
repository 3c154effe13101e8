"""First contact: importing, paths, and the messages that a newcomer meets."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import zarr

import featurestore as fst
from featurestore import _errors
from featurestore._base.arguments import parse_size


def test_importing_and_reading_load_no_heavy_library(path):
    fst.write(path, np.ones(3))
    script = f"""
import sys, featurestore as fst
next(fst.open({str(path)!r}).batches(2, shuffle=True))
print(*sorted({{"torch", "sklearn", "xgboost", "matplotlib", "pandas", "dask"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_a_missing_extra_names_what_to_install():
    script = """
import sys, featurestore as fst
sys.modules.update(xgboost=None, torch=None)
for name in ("xgboost", "torch"):
    try:
        getattr(fst, name)
    except fst.FeatureStoreError as error:
        print(isinstance(error, ImportError), error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [(line.split()[0], line.split(": ")[-1]) for line in lines] == [
        ("True", "pip install xgboost"),
        ("True", "pip install torch"),
    ]


def test_what_is_no_store_says_what_to_do(tmp_path, path):
    fst.write(path, np.ones(3))
    (tmp_path / "folder").mkdir()
    (tmp_path / "file.pt").touch()
    zarr.open_group(tmp_path / "plain.zarr", mode="w")
    for name, message in {"file.pt": "is empty", "plain.zarr": "holds no arrays"}.items():
        with pytest.raises(fst.SourceError, match=f"{name} {message}"):
            fst.open(tmp_path / name)
    for name, message in {
        "absent": "does not exist. Check the path",
        "folder": "no feature store.*fst.write",
        "store.zarr/x": "Open the folder above",
    }.items():
        with pytest.raises(FileNotFoundError, match=message) as caught:
            fst.open(tmp_path / name)
        assert isinstance(caught.value, fst.FeatureStoreError)
        assert name in str(caught.value)


def test_an_unknown_column_lists_the_known(path):
    store = fst.write(path, {"features": np.ones(3), "y": np.ones(3)})
    for call in (store.__getitem__, store.select, store.to_dask):
        with pytest.raises(KeyError, match=r"'features', 'y'\. Did you mean 'features'\?$"):
            call("Feature")
    with pytest.raises(TypeError, match="take"):
        store[0]
    with pytest.raises(TypeError, match="batches"):
        list(store)
    assert "y" in store
    assert "x" not in store


def test_a_store_stays_put_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = fst.write("new/folders/a b.zarr", np.arange(3))
    os.chdir("new")
    assert store["x"][:].tolist() == [0, 1, 2]


def test_a_result_larger_than_memory_is_refused(path):
    store = fst.write(path, np.zeros((1, 1 << 22), "f4"))
    with pytest.raises(MemoryError, match="batches or to_dask"):
        store["x"][np.zeros(1 << 20, int)]


def test_sizes():
    sizes = {"64KB": 65536, "1.5 mb": 3 << 19, "2GiB": 2 << 30, "1G": 1 << 30, "10": 10, 7: 7}
    assert {size: parse_size(size) for size in sizes} == sizes
    for size in ("", "MB", "-1KB", "1XB", 0, True, None, np.inf):
        with pytest.raises(ValueError, match="such as '64MB'"):
            parse_size(size)


def test_every_error_is_a_built_in_too_and_survives_a_trip_from_a_worker():
    for kind in vars(_errors).values():
        if isinstance(kind, type) and issubclass(kind, fst.FeatureStoreError):
            built_ins = [base for base in kind.__mro__ if base.__module__ == "builtins"]
            assert kind is fst.FeatureStoreError or built_ins[0] is not Exception
            copy = pickle.loads(pickle.dumps(kind("what to do")))
            assert (type(copy), str(copy)) == (kind, "what to do")


def test_habits_from_other_libraries_get_advice(tmp_path, path):
    store = fst.write(path, {"x": np.ones((4, 2)), "z": np.ones((4, 2)), "y": [0, 1, 0, 1]})
    np.save(tmp_path / "cat.npy", np.ones(16))
    vectors = fst.files(tmp_path / "*.npy", label="stem")
    for call, message in [
        (lambda: fst.add_columns(store, {"w": np.ones(4)}), "the store's path"),
        (
            lambda: store.split([0.5, 0.5], stratify=store["y"][:]),
            "stratify takes the name of a column",
        ),
        (lambda: fst.write(tmp_path / "new.zarr", vectors), "stack=True"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()
    with pytest.raises(AttributeError, match="whole sample"):
        fst.torch.Dataset(store, transform=lambda x: x.flip(0))[0]
