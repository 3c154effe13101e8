"""The ways in which a shard can go wrong."""

import os
import shutil

import numpy as np
import pytest
from oracles import shard_files
from safety.jobs import OPTIONS, plain, rows

import featurestore as fst
from featurestore._read.chunks import cache

ROWS = 150
TRUTH = plain(rows(0, ROWS))


def store_to_damage(folder):
    """Return a store. Beside it lies a copy from when it had three rows."""
    path = folder / "store"
    fst.write(path, rows(0, 3), **OPTIONS)
    shutil.copytree(path, folder / "early")
    fst.write(path, rows(3, ROWS), mode="a")
    return path


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def taken_from(other, more):
    """Return damage that brings in the first shard of another store, once that has more rows."""

    def take(shards, path, name):
        fst.write(path.parent / other, rows(0, more, version=1), mode="a", **OPTIONS)
        shutil.copy(shard_files(path.parent / other, name)[0], shards[0])

    return take


DAMAGE = {
    "flipped data": lambda shards, *_: flip(shards[0], 20),
    "flipped index": lambda shards, *_: flip(shards[-1], -9),
    "truncated": lambda shards, *_: os.truncate(shards[0], shards[0].stat().st_size - 1),
    "emptied": lambda shards, *_: os.truncate(shards[-1], 0),
    "zeroed": lambda shards, *_: shards[0].write_bytes(bytes(shards[0].stat().st_size)),
    "headless": lambda shards, *_: shards[0].write_bytes(shards[0].read_bytes()[90:]),
    "missing": lambda shards, *_: shards[-1].unlink(),
    "missing column": lambda shards, path, name: shutil.rmtree(path / name / "c"),
    "swapped": lambda shards, *_: swap(*shards[:2]),
    "stale": taken_from("early", 0),
    "diverged": taken_from("early", ROWS),
    "foreign": taken_from("foreign", ROWS),
}


def damage(path, name, kind):
    DAMAGE[kind](shard_files(path, name), path, name)
    cache.reset()


def undamaged_rows(store):
    """Return a mask of the rows that verify does not name."""
    good = np.ones(len(store), bool)
    with pytest.raises(fst.CorruptStoreError) as caught:
        store.verify()
    for found in caught.value.damage:
        assert f"column {found.column!r}, rows {found.start}:{found.stop}" in str(caught.value)
        good[found.start : found.stop] = False
    return good


def numbers_in(batch):
    """Return the row numbers that a batch shows, once all three columns agree on them."""
    numbers = [int(text.split()[1]) for text in batch["s"]]
    assert batch == {name: [TRUTH[name][n] for n in numbers] for name in TRUTH}
    return numbers
