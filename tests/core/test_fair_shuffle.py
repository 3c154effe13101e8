"""Rows that were written class by class come out as mixed as from NumPy's permutation."""

import errno
import json
import shutil
import tempfile
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from oracles import assert_fair, assert_same
from sklearn.base import BaseEstimator

import featurestore as fst
from featurestore._compute import redealing
from featurestore._read import sorted_labels

ROWS = 24_000
IDS = np.arange(ROWS)
Y = IDS // 24
X = np.repeat(IDS[:, None], 16, 1).astype("f4")
MEMORY = "768KB"
SHUFFLED = {"shuffle": True, "seed": 0, "memory": MEMORY}


def write(path, rows=slice(None), **columns):
    columns = {name: values[rows] for name, values in ({"x": X} | columns).items()}
    return fst.write(path, columns, chunk_size="4KB")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fair") / "store.zarr", y=Y)


@pytest.fixture
def path(tmp_path_factory):
    """Outside `tmp_path`, whose stores plain zarr reads again, slowly where chunks are small."""
    return tmp_path_factory.mktemp("fair") / "store.zarr"


def visited(store, size=1000, **options):
    batches = store.batches(size, **SHUFFLED | options)
    return np.concatenate([batch["x"][:, 0] for batch in batches]).astype(int)


@pytest.mark.parametrize("memory", ["48KB", "768KB", "4MB"])
def test_at_any_memory(store, memory):
    order = visited(store, memory=memory)
    assert_same(np.sort(order), IDS)
    assert_fair(Y[order])


def test_the_order_follows_only_the_store_the_seed_and_the_epoch(store, monkeypatch):
    first = visited(store)
    monkeypatch.setenv("FEATURESTORE_THREADS", "3")
    assert_same(visited(fst.open(store._view.location), 77), first)
    for other in (visited(store, seed=1), visited(store, epoch=1)):
        assert (other == first).mean() < 0.01
        assert_fair(Y[other])


LABELS = {
    "text": {"species": np.char.add("class ", Y.astype(str))},
    "whole floats": {"label": Y.astype("f4")},
    "second of two": {"coarse": Y // 250, "fine": Y, "noise": IDS * 7919 % 10},
    "tags": {"tags": (Y[:, None] >> np.arange(10) & 1).astype(bool)},
    "soft targets": {"y": np.sin(Y[:, None] + np.arange(4) / 3)},
}


@pytest.mark.parametrize("columns", LABELS.values(), ids=LABELS)
def test_any_column_may_be_the_labels_and_need_not_be_read(path, columns):
    assert_fair(Y[visited(write(path, **columns).select("x"))])


def test_a_large_class_does_not_hide_the_others(path):
    y = np.where(IDS < ROWS // 2, -1, Y)
    assert_fair(y[visited(write(path, y=y))])


def test_a_sorted_regression_target(path):
    store = fst.write(path, {"x": X, "price": np.log1p(IDS)}, chunk_size="1MB")
    assert_fair(visited(store) * 16 // ROWS)


@pytest.mark.parametrize("view", ["split", "permuted", "balance", "weights", "glob"])
def test_views_and_draws(store, rng, path, view):
    if view == "glob":
        for part in range(3):
            write(path / f"part{part}.zarr", slice(part, None, 3), y=Y)
    order = {
        "split": lambda: visited(store.split([0.8, 0.2])[0]),
        "permuted": lambda: visited(store.take(rng.permutation(ROWS))),
        "balance": lambda: visited(store, balance="y"),
        "weights": lambda: visited(store, weights=1 + Y % 2),
        "glob": lambda: visited(fst.open(f"{path}/part*.zarr")),
    }[view]()
    assert_fair(Y[order])


def test_ragged_rows_and_their_items(path):
    y = Y[:6000]
    clips = [X[row : row + 1 + row % 3] for row in range(6000)]
    store = fst.write(path, {"clip": clips, "y": y}, ragged="clip", chunk_size="4KB")
    for view, expected in ((store, y), (store.explode(), y.repeat(1 + IDS[:6000] % 3))):
        batches = view.batches(1000, **SHUFFLED | {"memory": "256KB"})
        labels = np.concatenate([batch["y"] for batch in batches])
        assert_same(np.sort(labels), expected)
        assert_fair(labels, 500)


UNCHANGED = {
    "mixed": IDS * 7919 % 1000,
    "few classes": IDS // 2400,
    "ids": IDS,
    "regression": np.sqrt(IDS).astype("f2"),
}


@pytest.mark.parametrize("y", UNCHANGED.values(), ids=UNCHANGED)
def test_an_order_that_is_fair_is_that_of_release_0_2(path, y):
    order = visited(write(path, y=y), memory="2MB")
    assert zlib.crc32(order.astype("<i8").tobytes()) == 1618864365


def test_mixed_labels_are_only_sampled(path, rng, monkeypatch):
    store, read, counts = write(path, y=rng.integers(1000, size=ROWS)), sorted_labels.read, []
    monkeypatch.setattr(sorted_labels, "read", lambda v, at: counts.append(len(at)) or read(v, at))
    visited(store)
    assert 0 < sum(counts) <= 2048


def test_damaged_labels_leave_the_features_readable(store, path):
    shutil.copytree(store._view.location, path)
    (path / "y/c/0").write_bytes(b"")
    assert_same(np.sort(visited(fst.open(path).select("x"))), IDS)
    with pytest.raises(fst.CorruptStoreError):
        visited(fst.open(path))


def test_dask_arrays_have_the_order_of_batches_with_or_without_the_labels(path):
    store = write(path, y=Y.astype("i2"), twice=2 * X)
    x, y = store.to_dask("x", "y", **SHUFFLED)
    order = visited(store.select("x", "y"))
    assert_same(x[:, 0].compute().astype(int), order)
    assert_same(y.compute().astype(int), Y[order])
    x, twice = (store.to_dask(name, **SHUFFLED).compute() for name in ("x", "twice"))
    assert_same(twice, 2 * x)
    assert_fair(Y[x[:, 0].astype(int)])


class Recorder(BaseEstimator):
    def __init__(self, max_iter=2):
        self.max_iter = max_iter

    def partial_fit(self, x, y):
        self.seen_ = [*getattr(self, "seen_", []), np.c_[x[:, 0], y].astype(int)]


def assert_fit_is_fair(x, y, memory=MEMORY):
    model = fst.sklearn.fit(Recorder(), x, y=y, epochs=2, seed=0, memory=memory)
    first, second = np.split(np.concatenate(model.seen_), 2)
    assert (first == second).mean() < 0.01
    for rows, labels in (first.T, second.T):
        assert_same(np.sort(rows), IDS)
        assert_same(labels, Y[rows])
        assert_fair(labels)


@pytest.mark.parametrize("x", ["columns", "store", "numpy", "dask"])
def test_a_learner_with_labels_in_a_column_or_an_array(store, path, x):
    assert_fit_is_fair(
        *{
            "columns": lambda: (store, "y"),
            "store": lambda: (write(path), Y),
            "numpy": lambda: (X, Y),
            "dask": lambda: (store["x"].to_dask(memory=MEMORY) * 1, store["y"]),
        }[x]()
    )


@pytest.mark.parametrize("disk", ["small", "fills up"])
def test_arrays_with_no_room_on_the_disk(monkeypatch, disk):
    def dump(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    room = Mock(return_value=1000 if disk == "small" else 1 << 40)
    monkeypatch.setattr(redealing, "free_bytes", room)
    if disk == "small":
        monkeypatch.delattr(tempfile, "TemporaryFile")
    else:
        monkeypatch.setattr(redealing, "_append", dump)
    assert_fit_is_fair(X, Y, "3MB")
    assert room.called


def rows(batches):
    return np.concatenate([x[:, 0].numpy() for x, *_ in batches]).astype(int)


def features(store, **options):
    return fst.torch.loader(store, 4000, columns=["x"], **SHUFFLED | options)


@pytest.mark.parametrize("change", ["updated", "dropped"])
def test_a_state_outlasts_labels_that_are_not_read(path, change):
    with features(write(path, y=Y)) as unbroken:
        next(batches := iter(unbroken))
        state = json.loads(json.dumps(unbroken.state_dict()))
        rest, following = rows(batches), rows(unbroken)
    if change == "dropped":
        fst.drop_columns(path, "y")
    else:
        fst.add_columns(path, {"y": IDS // 96}, overwrite=True)
    with features(fst.open(path), num_workers=int(change == "updated")) as resumed:
        next(iter(resumed))
        resumed.load_state_dict(state)
        assert_same(rows(resumed), rest)
        assert_same(rows(resumed), following)


def test_labels_that_are_replaced_cannot_make_ranks_or_workers_disagree(path):
    store = write(path, y=Y)
    expected = visited(store.select("x"), epoch=1, memory="1MB")
    with features(store) as first, features(store, memory="1MB") as resumed:
        next(iter(first))
        resumed.load_state_dict(first.state_dict())
        next(batches := iter(resumed))
        fst.add_columns(path, {"y": Y[::-1]}, overwrite=True)
        rows(batches)
        assert_same(rows(resumed), expected)
    with pytest.raises(fst.StaleStoreError, match="refresh"):
        rows(features(store, rank=1, world_size=2))
    halves = [rows(features(store.refresh(), rank=rank, world_size=2)) for rank in range(2)]
    assert_same(np.sort(np.concatenate(halves)), IDS)
    assert_same(np.sort(rows(features(store))), IDS)


def test_ranks_and_workers_share_the_order_and_resume_it(store):
    def loader(rank, **options):
        return fst.torch.loader(store, 500, rank=rank, world_size=2, **SHUFFLED | options)

    with loader(0) as first, loader(1, num_workers=2) as second:
        assert_same(rows(first), visited(store)[: ROWS // 2])
        batches = iter(second)
        head, state = rows([next(batches)]), second.state_dict()
        rest = rows(batches)
    assert_same(np.sort(np.r_[head, rest]), np.sort(visited(store)[ROWS // 2 :]))
    with loader(1, num_workers=2, seed=5) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert_same(rows(resumed), rest)


def test_a_state_of_an_unfair_order_starts_its_epoch_again(path):
    """Without labels, the order and the state are those of release 0.2."""
    with features(write(path)) as old:
        old.set_epoch(3)
        next(iter(old))
        state = old.state_dict()
    fst.add_columns(path, {"y": Y})
    with features(fst.open(path), seed=9) as loader:
        with pytest.warns(UserWarning, match="Epoch 3 starts again"):
            loader.load_state_dict(state)
        order = rows(loader)
    assert_same(order, visited(fst.open(path).select("x"), epoch=3))
    assert_fair(Y[order])
