"""Stores written by earlier releases. They are never written again; a new format adds one.

Version 1 was written by `write_store`, below, with at most 8 chunks in a shard.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_holds, assert_other_tools_agree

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
