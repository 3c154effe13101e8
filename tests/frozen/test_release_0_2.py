"""What users stored with release 0.2: tags, an index, committed rows, loader states and learners.

Running this file with that release wrote `release_0_2.zip`. It is never written again.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import featurestore as fst

ARCHIVE = Path(__file__).with_name("release_0_2.zip")
ROWS = 400
NUMBERS = np.arange(ROWS)
X = np.sin(np.outer(NUMBERS + 1, np.arange(1, 17))).round(2).astype("f4")
DATA = {
    "x": X,
    "clip": [np.full((n % 5, 2), n, "f4") for n in NUMBERS],
    "name": np.where(NUMBERS % 7, "common", "rare"),
    "y": NUMBERS,
}
# After the tag "first", these rows were deleted, and the rest tagged "second".
DELETED = [3, 250]
KEPT = np.delete(NUMBERS, DELETED)

SHUFFLED = {"shuffle": True, "seed": 1, "memory": "12KB", "columns": ("x", "y")}
ITEMS = SHUFFLED | {"columns": ("clip", "position", "row")}
# The view and the options of each loader.
LOADERS = {
    "whole": (lambda store: store, SHUFFLED),
    "keyed split": (lambda store: store.split([0.7, 0.3], key="y")[0], SHUFFLED),
    "repeats": (lambda store: store.take(NUMBERS * 7 % 90), {"columns": ("x", "y")}),
    "concat": (lambda store: fst.concat([store, fst.open("tagged.zarr", tag="first")]), SHUFFLED),
    "weights": (lambda store: store, SHUFFLED | {"weights": "y"}),
    "items": (lambda store: store.explode("clip"), ITEMS),
    "sliced items": (lambda store: store.explode("clip").take(slice(50, 600)), ITEMS),
}


def loader_of(name, **changes):
    view, options = LOADERS[name]
    return fst.torch.loader(view(fst.open("tagged.zarr")), 32, **options | changes)


def rows_of(batches):
    return [batch[-1].tolist() for batch in batches]


def freeze():
    from fastai.learner import Learner

    if not (pid := os.fork()):
        writer = fst.writer("killed.zarr", chunk_size=512)
        writer.append({"x": X[:30], "y": NUMBERS[:30]})
        writer.commit()
        writer.append({"x": X[30:50], "y": NUMBERS[30:50]})
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)

    fst.write("tagged.zarr", DATA, ragged="clip", chunk_size=512, attrs={"layer": 4})
    fst.tag("tagged.zarr", "first")
    fst.delete("tagged.zarr", DELETED)
    fst.build_index("tagged.zarr", "x", metric="l2")
    fst.tag("tagged.zarr", "second")

    expected = {}
    for name in LOADERS:
        with loader_of(name) as loader:
            loader.set_epoch(2)
            batches = iter(loader)
            list(itertools.islice(batches, 3))
            expected[name] = {"state": loader.state_dict(), "rest": rows_of(batches)}

    store = fst.open("tagged.zarr")
    for name, outputs in (("name", 2), ("y", 1)):
        dtypes = {"y": torch.float32} if name == "y" else {}
        dls = fst.fastai.dataloaders(store, store, y=name, dtypes=dtypes)
        learn = Learner(dls, torch.nn.Linear(16, outputs))
        learn.fit(1)
        learn.export(f"{name}.pkl")
        expected[f"{name}.pkl"] = learn.get_preds()[0][:4].tolist()
    Path("expected.json").write_text(json.dumps(expected))


@pytest.fixture
def expected(tmp_path_factory, monkeypatch):
    """Unpack the archive into the working directory, and return what the release computed."""
    monkeypatch.chdir(tmp_path_factory.mktemp("release"))
    shutil.unpack_archive(ARCHIVE)
    return json.loads(Path("expected.json").read_text())


def assert_has_rows(store, numbers):
    assert store["y"][:].tolist() == list(numbers)
    np.testing.assert_array_equal(store["x"][:], X[numbers])
    store.verify()


def test_tags_open_and_restore(expected):
    store = fst.open("tagged.zarr")
    assert (store.tags, store.attrs) == (("first", "second"), {"layer": 4})
    assert_has_rows(store, KEPT)
    assert_has_rows(fst.open("tagged.zarr", tag="second"), KEPT)
    assert_has_rows(fst.open("tagged.zarr", tag="first"), NUMBERS)
    fst.restore("tagged.zarr", "first")
    assert_has_rows(fst.open("tagged.zarr"), NUMBERS)


@pytest.mark.parametrize("tag", [None, "second"])
def test_the_index_is_searched(expected, tag):
    pytest.importorskip("faiss")
    column = fst.open("tagged.zarr", tag=tag)["x"]
    positions, _ = column.nearest(X[[5, 300]], 1, metric="l2", exact=False)
    assert KEPT[positions[:, 0]].tolist() == [5, 300]


def test_the_committed_rows_of_a_killed_writer_open_and_are_appended_to(expected):
    store = fst.open("killed.zarr")
    assert not store.complete
    assert_has_rows(store, NUMBERS[:30])
    with fst.writer("killed.zarr", mode="a") as writer:
        writer.append({"x": X[30:60], "y": NUMBERS[30:60]})
    assert_has_rows(fst.open("killed.zarr"), NUMBERS[:60])


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_resumes_with_the_very_batches(expected, name):
    with loader_of(name, seed=99) as loader:
        loader.load_state_dict(expected[name]["state"])
        assert loader.state_dict() == expected[name]["state"]
        assert rows_of(loader) == expected[name]["rest"]


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("file", ["name.pkl", "y.pkl"])
def test_an_exported_learner_predicts(expected, file):
    learn = pytest.importorskip("fastai.learner").load_learner(file)
    store, scores = fst.open("tagged.zarr"), torch.tensor(expected[file])
    dl = learn.dls.test_dl(store, with_labels=True)
    torch.testing.assert_close(learn.get_preds(dl=dl)[0][:4], scores)
    label, _, predicted = learn.predict(X[2])
    torch.testing.assert_close(predicted, scores[2])
    if file == "name.pkl":
        assert label == ["common", "rare"][scores[2].argmax()]


if __name__ == "__main__":
    assert fst.__version__ == "0.2.0" and not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.chdir(folder):
            freeze()
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)
