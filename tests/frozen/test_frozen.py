"""Stores written by earlier releases. They are never written again; a new format adds one.

Each was written by `write_store`, below, with at most 8 chunks in a shard.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_holds, assert_other_tools_agree

import featurestore as fst
from featurestore._format.metadata import VERSION, encode_root

FROZEN = sorted(Path(__file__).parent.glob("v*.zarr"))
ROWS = 21
# The second part of split([0.7, 0.3]), as the release that wrote each store gave it.
HELD_OUT = {1: [2, 4, 5, 11, 18, 20], 2: [2, 4, 5, 11, 18, 20], 3: [2, 4, 5, 11, 16, 18, 19]}
DIGESTS = {
    "store": "423fa03ba7404767c6013b06b220d1ce",
    "range": "86cf06bbcca2ded2a07cbf29e3cef481",
    "bitmap": "af6747734ccd9e4ba5f6402eff934e70",
    "listed": "32629189318d1f07759c33f7fd5728e8",
    "concat": "78f51b6eec51511a99d3d6bcf27e7d03",
}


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
        "date": np.where(
            i % 7 == 3, np.datetime64("NaT", "ms"), np.datetime64("2024-02-29") + i.astype("m8[ms]")
        ),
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
    fst.write(path, rows(0, 13, version), ragged=["clip"], attrs=attrs, **OPTIONS[min(version, 2)])
    if version >= 3:
        fst.write(path, rows(0, 2, version), mode="a")
        fst.delete(path, [13, 14])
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


@pytest.mark.parametrize(("version", "frozen"), list(enumerate(FROZEN, 1)))
def test_its_splits_and_views_outlast_changes(version, frozen, path):
    shutil.copytree(frozen, path)
    held_out = fst.open(path).split([0.7, 0.3])[1]
    expected = HELD_OUT[version]
    assert held_out.indices.tolist() == expected
    fst.delete(path, [expected[0]])
    store = fst.write(path, rows(ROWS, 40, version), mode="a")
    assert held_out.refresh()["raw"][:, 0, 0].tolist() == expected[1:]
    assert [n for n in store.split([0.7, 0.3])[1]["raw"][:, 0, 0] if n < ROWS] == expected[1:]


def test_the_current_version_is_frozen():
    assert [path.stem for path in FROZEN] == [f"v{n + 1}" for n in range(VERSION)]


def test_the_digest_of_a_view_keeps_its_value():
    """A loader's state holds it."""
    store = fst.open(FROZEN[0])
    views = {
        "store": store,
        "range": store.take(slice(3, 17)),
        "bitmap": store.filter(np.arange(ROWS) % 3 > 0),
        "listed": store.take([20, 0, 7, 7, 13]),
        "concat": fst.concat([store.take(slice(15, None)), store.take([4, 2])]),
    }
    assert {kind: view._view.fingerprint for kind, view in views.items()} == DIGESTS
