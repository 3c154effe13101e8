"""Stores written by earlier releases. They are never written again; a new format adds one.

Version 1 was written by `write_store`, below, with at most 8 chunks in a shard.
`stores.pickle` holds views of it that release 0.1 pickled after reading them, so their cached
properties are inside. A pickle names private classes and lacks every field added since.
"""

import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_holds, assert_other_tools_agree, assert_same

import featurestore as fst

FROZEN = sorted(Path(__file__).parent.glob("v*.zarr"))
ROWS = 21


def rows(start, stop):
    i = np.arange(start, stop)
    grid = (i[:, None, None] + np.arange(6).reshape(2, 3)).astype("f4")
    ramp = i[:, None] * 1000 + np.arange(600)
    return {
        "raw": grid,
        "half": grid.astype("f2"),
        "bfloat": grid * 2,
        "bits": 2.0 ** (i % 5),
        "flag": i % 3 == 0,
        "text": np.array([f"é{n}" * (n % 3) for n in i], object),
        "clip": [np.full((n % 4, 2), n, "i2") for n in i],
        "lz4": ramp.astype("u4"),
        "zstd": ramp.astype("i8"),
    }


def write_store(path):
    options = {
        "compression": {"raw": "none", "lz4": "fast", "zstd": "small", "half": "fast"},
        "precision": {"half": "float16", "bfloat": "bfloat16", "bits": fst.KeepBits(3)},
        "ragged": ["clip"],
        "attrs": {"model": "none", "layers": [1, 2]},
    }
    fst.write(path, rows(0, 13), chunk_size=64, **options)
    fst.write(path, rows(13, ROWS), mode="a")


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.stem)
def test_it_opens_whole(frozen):
    store = fst.open(frozen)
    assert store.complete
    assert store.attrs == {"model": "none", "layers": [1, 2]}
    assert_holds(store, rows(0, ROWS))
    store.verify()
    assert_other_tools_agree(frozen)


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.stem)
def test_it_can_be_appended_to(frozen, path):
    shutil.copytree(frozen, path)
    assert_holds(fst.write(path, rows(ROWS, 40), mode="a"), rows(0, 40))


def test_the_current_version_is_frozen():
    from featurestore._format.metadata import VERSION

    assert [path.stem for path in FROZEN] == [f"v{n + 1}" for n in range(VERSION)]


PICKLED_ROWS = {
    "store": range(ROWS),
    "range": range(3, 17),
    "bitmap": [n for n in range(ROWS) if n % 3],
    "listed": [20, 0, 7, 7, 13],
    "concat": [*range(15, ROWS), 4, 2],
}


@pytest.fixture
def pickled():
    def unicode_opcode(text):
        return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()

    data = Path(__file__).with_name("stores.pickle").read_bytes()
    here = str(FROZEN[0].resolve())
    return pickle.loads(data.replace(unicode_opcode("/PATH/v1.zarr"), unicode_opcode(here)))


@pytest.mark.parametrize("kind", PICKLED_ROWS)
def test_a_store_pickled_by_the_first_release_loads_and_reads(pickled, kind, path):
    store = pickled["views"][kind]
    expected = {n: [values[i] for i in PICKLED_ROWS[kind]] for n, values in rows(0, ROWS).items()}
    assert_holds(store, expected)
    assert_holds(pickle.loads(pickle.dumps(store)), expected)
    assert_holds(fst.write(path, store), expected)
    assert_same(np.concatenate([batch["lz4"] for batch in store.batches(4)]), expected["lz4"])
    assert_same(store.to_dask("raw").compute(), expected["raw"])
    assert "bfloat" in repr(store)
    assert store.attrs == {"model": "none", "layers": [1, 2]}
    assert store._view.fingerprint == pickled["fingerprints"][kind]
    store.verify()


def test_a_column_pickled_by_the_first_release_loads_and_reads(pickled):
    assert_same(pickled["column"][:], rows(0, ROWS)["raw"][PICKLED_ROWS["bitmap"]])
