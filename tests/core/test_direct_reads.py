"""Data that cannot stay in the page cache is read past it."""

import ctypes
import mmap
import multiprocessing
import os
import sys
import tempfile

import numpy as np
import pytest
from oracles import assert_same, open_files, shard_files

import featurestore as fst
from featurestore._format import kernel, schema
from featurestore._read import page_cache

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not kernel.in_use, reason="needs the kernel, on Linux"
)

ROWS = 4000


@pytest.fixture
def x(rng, monkeypatch):
    """8 MB, in shards of 256 KB, on a machine of 2 MB."""
    monkeypatch.setattr(schema, "SHARD_BYTES", 256 << 10)
    monkeypatch.setattr(page_cache, "machine_memory", lambda: 2 << 20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return (rng.random((ROWS, 500), "f4") * (rng.random((ROWS, 500)) < 0.6)).astype("f4")


def cached_share(path, name):
    counts = []
    for file in shard_files(path, name):
        mapped = np.memmap(file, mode="r")
        pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), "u1")
        arguments = mapped.ctypes.data, mapped.size, pages.ctypes.data
        assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
        counts.append(pages & 1)
    return np.concatenate(counts).mean()


def write_cold(path, x):
    store = fst.write(path, {"x": x, "y": np.arange(ROWS)}, compression="none")
    for file in (*shard_files(path, "x"), *shard_files(path, "y")):
        with file.open("rb") as opened:
            os.fdatasync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path, "x"):
        pytest.skip("this file system is in memory")
    return store


def check_epoch(store, x, **options):
    batches = list(store.batches(100, **{"shuffle": True, "memory": "6MB", **options}))
    rows = np.concatenate([batch["y"] for batch in batches])
    assert len(np.unique(rows)) == len(rows) == len(store)
    for batch in batches:
        assert_same(batch["x"].toarray() if "sparse" in options else batch["x"], x[batch["y"]])


PASSES = {
    "shuffled": check_epoch,
    "in order": lambda store, x: check_epoch(store, x, shuffle=False),
    "a few rows of most chunks": lambda store, x: check_epoch(store.split([0.1, 0.9])[0], x),
    "dask": lambda store, x: assert_same(store.to_dask("x").compute(scheduler="sync"), x),
    "search": lambda store, x: store["x"].nearest(x[7]),
}


@pytest.mark.parametrize("way", PASSES)
def test_a_pass_over_more_than_memory_leaves_the_cache_alone(path, x, way):
    PASSES[way](write_cold(path, x), x)
    assert cached_share(path, "x") < 0.2  # The shards' indices.
    assert not open_files(path)


def test_what_fits_stays_cached(path, x, monkeypatch):
    store = write_cold(path, x)
    check_epoch(fst.concat([store.filter(np.arange(ROWS) < 600), store.take([])]), x)
    assert cached_share(path, "x") >= 600 / ROWS
    list(store.batches(100))
    assert cached_share(path, "y") > 0.3  # Its rows, and less of its index.
    monkeypatch.setattr(page_cache, "machine_memory", lambda: 10 << 20)
    list(fst.concat([store] * 3).batches(100))
    assert cached_share(path, "x") > 0.95


@pytest.mark.parametrize("compression", ["none", "fast", "small", "packed"])
@pytest.mark.parametrize("chunk_size", [8000, "2MB"])
def test_direct_reads_give_the_same_rows(path, x, compression, chunk_size):
    data = {"x": x, "y": np.arange(ROWS)}
    store = fst.write(path, data, compression=compression, chunk_size=chunk_size)
    check_epoch(store, x, **({"sparse": "x"} if compression == "packed" else {}))


def test_a_file_system_in_memory_is_read_too(x):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        check_epoch(fst.write(f"{folder}/store", {"x": x, "y": np.arange(ROWS)}), x)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_reads_directly_after_its_parent(path, x):
    check_epoch(store := write_cold(path, x), x)
    child = multiprocessing.get_context("fork").Process(target=check_epoch, args=(store, x))
    child.start()
    child.join()
    assert child.exitcode == 0 and cached_share(path, "x") < 0.2


@pytest.mark.damages_store
@pytest.mark.parametrize("cut", [False, True])
def test_damage_is_found_and_named(path, x, cut):
    store, file = fst.write(path, x, compression="none"), shard_files(path, "x")[3]
    data = file.read_bytes()
    file.write_bytes(data[:9999] if cut else data[:50] + bytes([data[50] ^ 1]) + data[51:])
    with pytest.raises(fst.CorruptStoreError, match="within rows 384:416"):
        list(store.batches(100))
    assert not open_files(path)
