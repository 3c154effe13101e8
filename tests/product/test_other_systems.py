"""What macOS and Windows do differently, emulated on the system at hand."""

import errno
import ntpath
import os
import sys
import types

import numpy as np
import pytest

import featurestore as fst
from featurestore._base.optional import require
from featurestore._storage import files


def in_use():
    error = PermissionError(errno.EACCES, "Access is denied")
    error.winerror = 5
    return error


def test_a_replace_that_windows_refuses_once_is_tried_again(path, monkeypatch):
    replace, refused = os.replace, set()

    def flaky(source, target):
        if source not in refused:
            refused.add(source)
            raise in_use()
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    fst.write(path, {"x": np.arange(5)})
    assert fst.update(path, {"x": [9]}, rows=[0])["x"][:].tolist() == [9, 1, 2, 3, 4]
    assert refused


def test_a_file_that_stays_in_use_ends_the_write_and_loses_nothing(path, monkeypatch):
    def refuse(source, target):
        raise in_use()

    fst.write(path, {"x": np.arange(5)})
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        patch.setattr(files, "_PAUSES", (0, 0))
        with pytest.raises(PermissionError):
            fst.write(path, {"x": np.arange(5)}, mode="a")
    assert len(fst.open(path)) == 5


def test_a_missing_drive_is_named(monkeypatch):
    windows = types.SimpleNamespace(isdir=lambda path: False, dirname=ntpath.dirname)
    monkeypatch.setattr(files, "os", types.SimpleNamespace(path=windows))
    with pytest.raises(FileNotFoundError, match=r"No such drive.*Q:"):
        files.make_folders(r"Q:\data\features")


@pytest.mark.parametrize("is_mount", [False, True])
def test_macos_flushes_the_drives_cache(path, monkeypatch, is_mount):
    fcntl, calls = pytest.importorskip("fcntl"), []

    def control(descriptor, command):
        if is_mount:
            raise OSError(errno.ENOTSUP, "not supported")
        calls.append(command)

    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    fst.write(path, {"x": np.arange(5)})
    assert set(calls) == {"plain" if is_mount else "full"}


def test_a_library_that_lacks_openmp_names_the_cure(tmp_path, monkeypatch):
    (tmp_path / "boosting.py").write_text("raise ValueError('Not loaded: @rpath/libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(ImportError, match="brew install libomp"):
        require("boosting", "This")


def test_xgboost_follows_the_limit_on_openmp(path, monkeypatch):
    import xgboost

    class Note(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, *_):
            configs.append(model.save_config())

    configs, store = [], fst.write(path, {"x": np.eye(4), "y": np.arange(4.0)})
    monkeypatch.setenv("FEATURESTORE_THREADS", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", "1,8")
    params = {"objective": "reg:squarederror"}
    fst.xgboost.train(params, store, num_boost_round=1, callbacks=[Note()])
    assert '"nthread":"1"' in configs[0]
