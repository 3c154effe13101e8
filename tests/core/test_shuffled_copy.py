"""`fst.write(shuffle=True)` is a uniform shuffle at any `memory`."""

import itertools
import os
import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from oracles import assert_holds
from scipy import stats

import featurestore as fst
from featurestore._format import schema
from featurestore._sources import shuffle
from featurestore._sources.arrays import Arrays
from featurestore._write.options import WriteOptions


def in_memory_order(count, seed):
    return np.argsort(np.random.PCG64(seed).random_raw(count))


def test_the_features_of_tables_are_aligned_by_name(path):
    table = pd.DataFrame({"u": [1, 1], "v": [2, 2]})
    other = {"x": table[["v", "u"]]}
    fst.write(path, iter([{"x": table}, other]), shuffle=True)
    fst.write(path, other, mode="a")
    assert fst.write(path, other, mode="a", shuffle=True)["x"][:].tolist() == [[1, 2]] * 8


def test_every_order_of_a_few_rows_is_equally_likely(path):
    source, options = Arrays({"i": np.arange(4)}), WriteOptions.check()
    orders = Counter(
        tuple(next(shuffle.Shuffled(source, seed, path).batches(0, options))["i"])
        for seed in range(2400)
    )
    assert orders.keys() == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def test_classes_in_order_come_out_mixed_within_a_small_budget(path, tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 1 << 20)
    count = 60_000
    x = np.arange(count, dtype=np.float32)[:, None].repeat(64, 1)
    source = fst.write(tmp_path / "sorted", {"x": x, "y": np.arange(count) // 60})
    fst.write(tmp_path / "imports", source.take(slice(9)), shuffle=True)
    tracemalloc.start()
    try:
        store = fst.write(path, source, shuffle=True, seed=0, memory="4MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20  # Of 15 MB.
    order = store["x"][:, 0].astype(int)
    assert order.tolist() == in_memory_order(count, 0).tolist()
    moves = np.histogram2d(np.arange(count), order, bins=50)[0]
    assert stats.chi2_contingency(moves).pvalue > 0.001
    # A uniform draw of 3,000 rows holds 950 of the 1,000 classes.
    assert min(len(set(run)) for run in store["y"][:].reshape(-1, 3000)) > 920


@pytest.mark.parametrize("memory", [1, "64KB", "256MB"])
def test_the_order_is_the_same_at_any_memory_and_for_any_source(path, monkeypatch, memory):
    """The least memory takes several levels of buckets, with rows that are larger than a window."""
    monkeypatch.setattr(shuffle, "_LEAST_WINDOW_BYTES", 3000)
    numbers = np.arange(120)
    data = {
        "i": numbers,
        "text": np.array([f"é{n}" * (n % 5) for n in numbers], object),
        "clip": [np.full((500 if n % 50 == 7 else n % 3, 2), n, "f4") for n in numbers],
    }

    def batches():
        buffer = np.empty(7, int)
        yield {"i": [], "text": [], "clip": []}
        for start in range(0, 120, 7):
            batch = {name: values[start : start + 7] for name, values in data.items()}
            (reused := buffer[: len(batch["i"])])[:] = batch["i"]
            yield batch | {"i": reused.astype("i2") if start == 70 else reused}

    order = in_memory_order(120, 5)
    expected = {"i": order, "text": data["text"][order], "clip": [data["clip"][n] for n in order]}
    options = {"shuffle": True, "seed": 5, "ragged": "clip", "memory": memory, "mode": "w"}
    assert_holds(fst.write(path, data, **options), expected)
    assert_holds(store := fst.write(path, batches(), **options), expected)
    assert store["i"].dtype == int
    assert sorted(os.listdir(path.parent)) == [f".{path.name}.lock", path.name]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [1], "y": [1, 2]}, "equally many"),
        ({"x": [0.5], "y": [1]}, "cannot hold"),
        ({"x": [1]}, "lacks 'y'"),
        ({"x": [None], "y": [1]}, "NoneType"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(path, second, message):
    with pytest.raises(fst.SchemaError, match=message):
        fst.write(path, iter([{"x": [1, 2], "y": [1, 2]}, second]), shuffle=True)
    assert os.listdir(path.parent) == [f".{path.name}.lock"]


def test_no_rows(path):
    store = fst.write(path, {"x": np.empty((0, 3), "f2")}, shuffle=True)
    assert (store["x"].shape, store["x"].dtype) == ((0, 3), "f2")
