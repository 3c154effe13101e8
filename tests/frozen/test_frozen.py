"""Stores written by earlier releases. They are never written again; a new format adds one.

Each was written by `write_store`, below, with at most 8 chunks in a shard.
`stores.pickle` holds views of version 1 that release 0.1 pickled after reading them, so their
cached properties are inside. A pickle names private classes and lacks every field added since.
"""

import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_holds, assert_other_tools_agree, assert_same

import featurestore as fst
from featurestore._format.metadata import VERSION, encode_root

FROZEN = sorted(Path(__file__).parent.glob("v*.zarr"))
ROWS = 21


def rows(start, stop, version=1):
    i = np.arange(start, stop)
    grid = (i[:, None, None] + np.arange(6).reshape(2, 3)).astype("f4")
    ramp = i[:, None] * 1000 + np.arange(600)
    columns = {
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
    if version == 1:
        return columns
    # From no zeros to nearly all, for each form of record; and values that int8 holds exactly.
    sparse = np.where(np.arange(40) % (2 * i[:, None] + 1) == 0, 127 - np.arange(40), 0) / 4
    sparse = (sparse * (i[:, None] != 5)).astype("f4")
    names = ("packed", "packed_half", "packed_bfloat", "packed_int8", "int8", "int8_zstd")
    return {
        "raw": grid,
        "clip": columns["clip"],
        **dict.fromkeys(names, sparse),
        "date": np.where(i % 7 == 3, np.datetime64("NaT"), np.datetime64("2024-02-29", "ms") + i),
        "duration": i.astype("m8[s]"),
        "bytes": np.array([bytes([255 - n] + [0] * (n % 3)) for n in i], object),
    }


OPTIONS = {
    1: {
        "compression": {"raw": "none", "lz4": "fast", "zstd": "small", "half": "fast"},
        "precision": {"half": "float16", "bfloat": "bfloat16", "bits": fst.KeepBits(3)},
        "chunk_size": 64,
    },
    2: {
        "compression": {
            **dict.fromkeys(["packed", "packed_half", "packed_bfloat", "packed_int8"], "packed"),
            "clip": "packed",
            "raw": "none",
            "int8": "none",
            "int8_zstd": "small",
        },
        "precision": {
            "packed_half": "float16",
            "packed_bfloat": "bfloat16",
            **dict.fromkeys(["packed_int8", "int8", "int8_zstd"], "int8"),
        },
        "chunk_size": 320,
    },
}


def write_store(path, version):
    attrs = {"model": "none", "layers": [1, 2]}
    fst.write(path, rows(0, 13, version), ragged=["clip"], attrs=attrs, **OPTIONS[version])
    fst.write(path, rows(13, ROWS, version), mode="a")


@pytest.mark.parametrize(("version", "frozen"), list(enumerate(FROZEN, 1)))
def test_it_opens_whole(version, frozen):
    store = fst.open(frozen)
    assert store.complete
    assert store.attrs == {"model": "none", "layers": [1, 2]}
    assert_holds(store, rows(0, ROWS, version))
    store.verify()
    assert_other_tools_agree(frozen)
    assert encode_root(store._view.snapshots[0]) == (frozen / "zarr.json").read_bytes()


@pytest.mark.parametrize(("version", "frozen"), list(enumerate(FROZEN, 1)))
def test_it_can_be_appended_to(version, frozen, path):
    shutil.copytree(frozen, path)
    assert_holds(fst.write(path, rows(ROWS, 40, version), mode="a"), rows(0, 40, version))


def test_the_current_version_is_frozen():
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
