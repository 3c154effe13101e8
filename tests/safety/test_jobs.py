"""The record by which an import knows its own work outlasts all that leaves its rows alone."""

import shutil
import types
import warnings

import numpy as np
import pytest
from safety.jobs import LAYOUT, contents, listing, plain, rows

import featurestore as fst
from featurestore._sources.base import Source

pytestmark = pytest.mark.usefixtures("small_shards")

X = rows(0, 40)["x"]


class Files(Source):
    """It notes where each run starts, and fails at row `stop`."""

    def __init__(self, stop=None):
        self.stop, self.starts = stop, []

    def fingerprint(self):
        return "the same files"

    def count(self):
        return len(X)

    def batches(self, start, options):
        self.starts.append(start)
        for first in range(start, len(X), 8):
            if first == self.stop:
                raise ZeroDivisionError
            yield {"x": X[first : first + 8], "y": np.arange(first, first + 8)}


@pytest.fixture
def unfinished(path):
    with pytest.raises(ZeroDivisionError):
        fst.write(path, Files(stop=16), attrs={"run": 1}, **LAYOUT)


def leave_writer(path):
    with pytest.raises(KeyboardInterrupt), fst.writer(path, mode="a"):
        raise KeyboardInterrupt


def refused_batch(path):
    with pytest.raises((fst.SchemaError, FileExistsError)):
        fst.write(path, {"z": [1]}, mode="a")


HARMLESS = [
    lambda path: fst.writer(path, mode="a").close(),
    lambda path: fst.writer(path, mode="a", attrs={"note": 1}).close(),
    lambda path: (fst.add_columns(path, {"z": fst.open(path)["y"]}), fst.drop_columns(path, "z")),
    lambda path: fst.update_attrs(path, {"note": 1}),
    lambda path: (fst.tag(path, "v1"), fst.restore(path, "v1")),
    refused_batch,
]


@pytest.mark.parametrize("visit", [*HARMLESS, leave_writer])
def test_an_unfinished_job_stays_unfinished_and_resumes(path, unfinished, visit):
    visit(path)
    assert not fst.open(path).complete
    store = fst.write(path, source := Files(), **LAYOUT)
    assert source.starts == [16] and store.complete
    assert contents(store) == plain({"x": X, "y": np.arange(40)})


@pytest.mark.parametrize("visit", HARMLESS)
def test_a_finished_job_stays_finished(path, visit):
    fst.write(path, Files(), **LAYOUT)
    visit(path)
    assert fst.write(path, source := Files(), **LAYOUT).complete
    assert not source.starts


EDITS = [
    lambda path: fst.update(path, {"y": [0]}, rows=[3]),
    lambda path: fst.delete(path, [3]),
    lambda path: fst.rename_columns(path, {"y": "label"}),
    lambda path: fst.drop_columns(path, "y"),
    lambda path: fst.add_columns(path, {"y": fst.open(path)["y"]}, overwrite=True),
]


@pytest.mark.parametrize("edit", EDITS)
def test_edits_refuse_an_unfinished_job_and_disown_a_finished_one(path, unfinished, edit):
    before = listing(path.parent)
    with pytest.raises(FileExistsError, match="unfinished import"):
        edit(path)
    assert listing(path.parent) == before
    fst.write(path, Files(), **LAYOUT)
    edit(path)
    with pytest.raises(FileExistsError, match='mode="w"'):
        fst.write(path, Files(), **LAYOUT)


def test_rows_appended_by_hand_cannot_end_a_job(path, unfinished):
    with pytest.raises(FileExistsError, match="unfinished import"):
        fst.write(path, {"x": X[:1], "y": [0]}, mode="a")
    with fst.writer(path, mode="a") as writer, pytest.raises(FileExistsError, match="unfinished"):
        writer.append(x=X[:1], y=[0])
    assert contents(fst.write(path, Files(), **LAYOUT)) == plain({"x": X, "y": np.arange(40)})


def test_a_job_takes_over_a_store_with_no_columns(path):
    fst.writer(path).close()
    assert len(fst.write(path, Files(), **LAYOUT)) == 40


def test_a_rerun_stores_its_attrs_and_reads_nothing(path, unfinished):
    assert fst.write(path, Files(), attrs={"run": 2, "a": 1}, **LAYOUT).attrs == {"run": 2, "a": 1}
    store = fst.write(path, source := Files(), attrs={"run": 3, "a": True}, **LAYOUT)
    assert store.attrs == fst.open(path).attrs == {"run": 3, "a": True}
    assert store.attrs["a"] is True and store.complete
    assert fst.write(path, source, **LAYOUT).attrs["run"] == 3
    assert not source.starts


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize(("free", "count"), [(1000, 1), (10_000, 0)])
def test_an_import_that_will_not_fit_warns_at_its_start(path, monkeypatch, free, count, counted):
    if not counted:
        monkeypatch.setattr(Files, "count", lambda _: None)
        monkeypatch.setattr(Files, "input_bytes", lambda _: X.nbytes + 8 * len(X))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fst.write(path, Files(), compression="none", **LAYOUT)
    expected = "rows still to come need about 4."
    assert [expected in str(warning.message) for warning in caught] == [True] * count
