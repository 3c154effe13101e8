"""A shuffled epoch of twice the machine's memory, against the disk itself and other readers.

Dense features (see `features.py`) are tiled and written with a label and the default options, which
leave them uncompressed. "The disk" reads all of the shards in order, directly, 4 MB at a time on
four threads, before and after our epoch. It also reads ranges of a chunk's size at random, on 64
threads, which is the most that this shuffle could get. Our epoch has the default `memory` and
256-row batches, and runs in a fresh process from an empty page cache. The aim is 0.7 of the disk in
order, in under 600 MB.

TensorStore and annbatch read the same shards, as `peers.py` drives them. The memmap has a raw file,
which is written when the store has been deleted. Each starts with the page cache full of its data
and its labels in memory, and is timed for `--seconds` from its first batch. They need the
environment of `make bench`. With `--gigabytes`, featurestore is told that the machine has half as
much memory, but the others still have all of it.
"""

import argparse
import concurrent.futures
import mmap
import os
import random
import re
import shutil
import tempfile
import time
from contextlib import closing, nullcontext
from pathlib import Path

import features
import numpy as np
import peers
from harness import MB, evict, in_fresh_process, machine, measure, print_table

import featurestore as fst
from featurestore._base.memory import machine_memory
from featurestore._read import page_cache

GB = 1 << 30
TILE_ROWS = 1 << 15
PEERS = {"TensorStore": peers.TensorStore, "annbatch": peers.Annbatch, "memmap": peers.Memmap}


def tiles(rows):
    """Yield the features and labels. A row's first value is the bits of its number."""
    x, y = features.tiled(*features.load("dense"), 0, TILE_ROWS)
    rng = np.random.default_rng(0)
    for start in range(0, rows, TILE_ROWS):
        x.view(np.uint32)[:, 0] = np.arange(start, start + TILE_ROWS)
        yield x, rng.permutation(y)


def write_store(path, rows, chunk_size):
    with fst.writer(path, chunk_size=chunk_size, progress=False) as writer:
        for x, y in tiles(rows):
            writer.append(x=x, y=y)


def write_raw(folder, rows):
    folder.mkdir()
    with (folder / "x").open("wb") as file:
        for x, _ in tiles(rows):
            file.write(x)
        os.fsync(file.fileno())


def new_buffer():
    """A disk may be several times as slow to fill one of small pages."""
    buffer = mmap.mmap(-1, 4 * MB, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)


def read_at_random(files, size, seconds=5):
    """Return the GB/s of direct reads of this size."""
    files = random.sample(files[:-1], min(len(files) - 1, 512))
    pages, end = (files[0].stat().st_size - size) // 4096, time.perf_counter() + seconds
    descriptors = [os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files]

    def read(_):
        buffer, total = new_buffer()[:size], 0
        while time.perf_counter() < end:
            total += os.preadv(random.choice(descriptors), [buffer], random.randrange(pages) * 4096)
        return total

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        total = sum(pool.map(read, range(64)))
    for descriptor in descriptors:
        os.close(descriptor)
    return total / GB / seconds


def read_in_order(files, flags):
    """Return the GB/s of reading the files, one for each thread at a time."""

    def read(file):
        with open(os.open(file, os.O_RDONLY | flags), "rb", 0) as opened:
            buffer = new_buffer()
            while opened.readinto(buffer) == len(buffer):
                pass

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(read, files))
    return sum(file.stat().st_size for file in files) / GB / (time.perf_counter() - start)


def cached_mb():
    return int(re.search(r"^Cached:\s+(\d+)", Path("/proc/meminfo").read_text(), re.M)[1]) / 1024


def our_epoch(path, memory):
    page_cache.machine_memory = lambda: memory
    store, cached, cpu = fst.open(path), cached_mb(), time.process_time()
    seen = np.zeros(len(store), bool)
    with measure() as result:
        for batch in store.batches(peers.BATCH, shuffle=True):
            seen[batch["x"].view(np.uint32)[:, 0]] = True
    assert seen.all(), "rows are missing"
    size = len(store) * store["x"][0].nbytes / GB
    busy = (time.process_time() - cpu) / result.seconds
    print(f"Our epoch used {busy:.2f} cores, and {cached_mb() - cached:.0f} MB of page cache.\n")
    return size / result.seconds, result.peak_mb


def peer_epoch(name, path, rows, chunk_rows, way, seconds):
    row = features.load("dense")[0][0]
    x, y = np.broadcast_to(row, (rows, len(row))), np.ones(rows, np.int8)
    PEERS[name].files = path.name  # They exist, so it writes none.
    peer = PEERS[name](path.parent, x, y, None, chunk_rows)
    peer.way, peer.dtype, size = way, row.dtype, 0
    with measure() as result, closing(peer.epoch(0)) as batches:
        next(batches)
        start = time.perf_counter()
        for batch, _ in batches:
            size, elapsed = size + batch.nbytes, time.perf_counter() - start
            if elapsed > seconds:
                break
    return size / GB / elapsed, result.peak_mb


def compare(folder, gigabytes, names, seconds, chunk_size):
    store, raw = folder / "store", folder / "raw"
    rows = int(gigabytes * GB / features.load("dense")[0][0].nbytes / TILE_ROWS) * TILE_ROWS
    if not store.exists():
        write_store(store, rows, chunk_size)
    shards = sorted(store.glob("x/c/*/0"), key=lambda file: int(file.parent.name))
    spec = fst.open(store)._view.spec("x").values
    evict(store)
    disk = [read_in_order(shards, os.O_DIRECT)]
    results = {"The disk, at random": (read_at_random(shards, spec.chunk_bytes), 0)}
    results["featurestore"] = in_fresh_process(our_epoch, store, gigabytes * GB / 2)
    disk.append(read_in_order(shards, os.O_DIRECT))
    if set(names) - {"memmap"}:
        read_in_order(shards[: len(shards) // 2], 0)
    for name in sorted(names, key=list(PEERS).index):
        if name == "memmap":
            shutil.rmtree(store)
            write_raw(raw, rows)
        arguments = name, raw if name == "memmap" else store / "x", rows, spec.chunk_rows
        ways = PEERS[name].ways[:2]  # The third is for chunks of one row.
        results[name] = max(in_fresh_process(peer_epoch, *arguments, way, seconds) for way in ways)
    shutil.rmtree(raw, ignore_errors=True)
    table = [["The disk, in order", " and ".join(f"{speed:.2f}" for speed in disk), "1", ""]]
    for name, (speed, peak) in results.items():
        table.append([name, f"{speed:.3f}", f"{speed / np.mean(disk):.3f}", f"{peak:,.0f}"])
    print_table([f"{gigabytes:.3g} GB", "GB/s", "Against the disk", "Peak memory, MB"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2 * machine_memory() / GB)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--chunk-size", default="64KB")
    parser.add_argument("--folder", help="keeps the store for another run, unless memmap is a peer")
    options = parser.parse_args()
    with nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as name:
        compare(Path(name), options.gigabytes, options.peers, options.seconds, options.chunk_size)
    print(f"Measured on {machine()}.")
