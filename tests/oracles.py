"""Checks that many tests share."""

import hashlib
import os
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import psutil

import featurestore as fst


def assert_same(actual, expected):
    """Equal values and shapes, where NaN equals NaN and a list is a batch of ragged rows."""
    if isinstance(actual, list):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.kind in "OUTS":
        assert actual.tolist() == expected.tolist()
    else:
        with np.errstate(invalid="ignore"):  # Some tests store signalling NaNs.
            np.testing.assert_array_equal(actual, expected)


def assert_fair(labels, stretch=1000):
    """Stretches of an epoch hold nearly as many classes as those of NumPy's permutation."""

    def classes(order):
        return np.mean([len(set(part)) for part in np.array_split(order, len(order) // stretch)])

    assert classes(labels) > 0.93 * classes(np.random.default_rng(0).permutation(labels))


def assert_holds(store, columns):
    """The store has exactly these columns and values."""
    assert set(store.columns) == set(columns)
    for name, values in columns.items():
        assert_same(store[name][:], values)


def read_with_zarr(path):
    """Return each column as plain zarr reads it, and ragged ones as lists of rows."""
    import zarr

    group = zarr.open_group(path, mode="r")
    arrays = {name: array[...] for name, array in group.arrays()}
    for name, array in group.arrays():
        if array.attrs["featurestore"]["kind"] == "ragged":
            ends = arrays.pop(f"{name}_offsets")
            arrays[name] = np.split(arrays[name], ends)[:-1]
    return arrays


def assert_other_tools_agree(path):
    """zarr, xarray and (for numbers that need no plug-in) TensorStore read what we do."""
    import tensorstore
    import xarray

    store = fst.open(path)
    assert_holds(store, read_with_zarr(path))
    with xarray.open_zarr(path, chunks=None) as dataset:
        for name in store.columns:
            column = store[name]
            values = column[:]
            if None in column.shape:
                values = np.concatenate([np.empty((0, *column.shape[2:]), column.dtype), *values])
            assert_same(dataset[name].values, values)
            document = Path(path, name, "zarr.json").read_text()
            if column.dtype.kind in "biufc" and '"name": "featurestore.' not in document:
                spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/{name}"}}
                assert_same(tensorstore.open(spec).result().read().result(), values)


def stores_under(folder):
    """Return the feature stores at any depth of a folder."""
    found = []
    for parent, folders, names in os.walk(folder):
        if "zarr.json" in names:
            folders.clear()
            root = Path(parent, "zarr.json").read_bytes()
            if b'"featurestore"' in root and b'"group"' in root:
                found.append(Path(parent))
    return found


def shard_files(path, column):
    """Return the files of a column's shards, in order."""
    base = Path(path, column, "c")
    found = [file for file in base.rglob("[0-9]*") if file.is_file()]
    return sorted(found, key=lambda file: int(file.relative_to(base).parts[0]))


def tree(path):
    """Return the bytes of every file under a folder."""
    return {
        file.relative_to(path): file.read_bytes()
        for file in Path(path).rglob("*")
        if file.is_file()
    }


def peak_of(work):
    """Return the most bytes that a call has allocated at once."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("featurestore")]


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def quietly(source):
    """Write to `t.zarr`, and fail on any warning."""
    with warnings.catch_warnings(action="error"):
        return fst.write("t.zarr", source, mode="w")


def _key(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def splitmix(value, text):
    """The documented hash, in Python integers."""
    key = _key(text)
    z = (value * 0x9E3779B97F4A7C15 + key) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def plain_split(generations, fractions, seed=0):
    """Return the part of each id, where each generation is a range of them."""
    parts = {}
    for ids in generations:
        rounding = _key(f"rounding/{seed}/{ids[0]}") / 2**64 if ids[0] else 0.5
        cuts = np.floor(np.cumsum(fractions[:-1]) * len(ids) + rounding)
        by_hash = sorted(ids, key=lambda i: splitmix(i, f"split/{seed}"))
        parts |= {i: int((rank >= cuts).sum()) for rank, i in enumerate(by_hash)}
    return parts
