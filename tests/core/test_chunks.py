"""Many chunks in one read: from the page cache or the disk, and from many shards."""

import os
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same, open_files, shard_files

import featurestore as fst
from featurestore._base.rows import bounds_of
from featurestore._format import codecs, kernel
from featurestore._format.decoder import Output, read_raw
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import ChunkError, LocalChunks, cache
from featurestore._read.rows import TextLimitError, read
from featurestore._storage.local import LocalBlob
from featurestore._write import appender


def drop_from_page_cache(path):
    for file in shard_files(path, "x"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("codec", codecs.CODECS, ids=str)
@pytest.mark.parametrize("chunk_size", [64, 4096, "2MB"])
@pytest.mark.parametrize("noisy", [0, 0.3, 1])
def test_every_codec_reads_chunks_that_compress_and_chunks_that_do_not(
    path, rng, monkeypatch, codec, chunk_size, noisy
):
    monkeypatch.setattr(appender, "choose_codec", lambda *given: codec)
    # At 64 bytes a read has more chunks than a system call takes. At 2 MB blosc makes many blocks.
    chunks, rows = {64: (600, 1), 4096: (40, 64), "2MB": (2, 32768)}[chunk_size]
    x = rng.integers(0, 3, (chunks, rows, 16), "u4")
    noise = rng.random(chunks) < noisy
    x[noise] = rng.integers(0, 2**32, x[noise].shape, "u4")
    x = x.reshape(-1, 16)
    column = fst.write(path, x, chunk_size=chunk_size)["x"]
    assert_same(column[:], x)
    for count in (80, 300):  # With few repeats, and with many.
        picks = rng.integers(len(x), size=count)
        assert_same(column[picks], x[picks])


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
@pytest.mark.parametrize("compression", ["none", "fast", "small"])
def test_rows_are_the_same_from_the_disk_and_when_partly_cached(path, rng, compression):
    x = rng.integers(0, 99, (4096, 512), "u4")
    column = fst.write(path, x, compression=compression)["x"]
    picks = rng.permutation(len(x))[:50]
    drop_from_page_cache(path)
    assert_same(column[picks], x[picks])
    assert_same(column[:], x)


def test_a_read_across_many_shards_keeps_few_files_open(
    path, rng, small_shards, each_decoder, monkeypatch
):
    resource = pytest.importorskip("resource")
    x = rng.integers(0, 9, (800, 32))
    column = fst.write(path, x, chunk_size=256, compression="small")["x"]
    assert len(shard_files(path, "x")) == 200
    drop_from_page_cache(path)
    if kernel.in_use:
        monkeypatch.delattr(LocalChunks, "open")  # Python would make up for the kernel's failure.
    limits, picks = resource.getrlimit(resource.RLIMIT_NOFILE), rng.permutation(len(x))
    in_use = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use * 5 // 4 + 16, limits[1]))
    try:
        rows = column[picks]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(rows, x[picks])
    assert not open_files(path)


@pytest.mark.parametrize("direct", [0, 1, 1 << 20])
@pytest.mark.parametrize("width", [3, 1000, 200_000])
def test_raw_rows_are_read_at_any_offsets(tmp_path, rng, each_decoder, direct, width):
    x = rng.integers(0, 256, (1_000_000 // max(width, 100), width), "u1")
    (tmp_path / "rows").write_bytes(bytes(77) + x.tobytes())
    starts = np.sort(rng.integers(len(x), size=40))
    counts = np.minimum(rng.choice([1, 1, 2, 300], 40), len(x) - starts)
    order = rng.permutation(40)
    places = bounds_of(counts[order])[:-1][np.argsort(order)]
    rows = np.empty((counts.sum(), width), "u1")
    out = Output(ArraySpec("x", b"", "uint8", (width,), 1, 1, codecs.RAW), rows)
    with closing(LocalBlob(tmp_path / "rows")) as blob:
        read_raw(blob, 77 + starts * width, counts, places, out, direct)
        assert_same(rows, np.concatenate([x[starts[i] :][: counts[i]] for i in order]))
        with pytest.raises(codecs.FormatError, match="cut short"):
            read_raw(blob, *np.array([[78 + x.size - width], [1], [0]]), out, direct)
        assert blob.read(77, 3) == x[0, :3].tobytes()  # A direct read would have to be aligned.


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


EPOCHS = {
    "batches": lambda store: [
        batch["x"] for batch in store.batches(1024, shuffle=True, seed=0, memory="1MB")
    ],
    "dask": lambda store: [
        store.to_dask("x", shuffle=True, seed=0, memory="256KB").compute(scheduler="sync")
    ],
    "indexing": lambda store: [
        store["x"][rows] for rows in np.random.default_rng(0).permutation(24_000).reshape(-1, 200)
    ],
    "single rows": lambda store: [store["x"][row][None] for row in range(0, 24_000, 97)],
}


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes as Linux does")
@pytest.mark.parametrize("way", EPOCHS)
def test_indices_that_do_not_fit_in_memory_are_not_read_over_and_over(tmp_path_factory, way):
    """Six shards, the last not full, whose trailers are as large as their rows."""
    path, x = tmp_path_factory.mktemp("indices") / "store", np.arange(96_000.0, dtype="f4")
    store = fst.write(path, x.reshape(-1, 4), chunk_size=16, compression="none")
    store.take(slice(9)).to_dask("x").compute(scheduler="sync")  # Imports read files too.
    store["x"][[0, -1]]
    before = bytes_read()
    rows = np.concatenate(EPOCHS[way](store))
    stored = sum(file.stat().st_size for file in shard_files(path, "x"))
    assert bytes_read() - before < 4 * stored * len(rows) / len(store)
    assert_same(rows, x.reshape(-1, 4)[rows[:, 0].astype(int) // 4])
    assert len(np.unique(rows[:, 0])) == (248 if way == "single rows" else len(store))


@pytest.mark.damages_store
def test_no_damage_to_a_large_trailer_makes_one_row_read_as_another(path, tmp_path):
    x = np.arange(4000, dtype="f4").reshape(-1, 4)
    store = fst.write(path, x, chunk_size=16, compression="none")
    (file,) = shard_files(path, "x")
    data = file.read_bytes()
    index = len(data) - 4 - 16 * 4096
    checksums = index - 36 - 4 - 4 * 4096
    needed = [
        *range(checksums - 24, checksums),  # The authors.
        *range(checksums + 4 * 7, checksums + 4 * 8),
        *range(index - 36, index),  # The stamp.
        *range(index + 16 * 7, index + 16 * 8),
    ]
    spoiled = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in needed]
    # The entry of row 7 points at the intact chunk of row 0.
    spoiled.append(data[: index + 16 * 7] + data[index : index + 16] + data[index + 16 * 8 :])
    fst.write(tmp_path / "other", x + 1, chunk_size=16, compression="none")
    for other in (*spoiled, data[:-1], shard_files(tmp_path / "other", "x")[0].read_bytes()):
        file.write_bytes(other)
        with pytest.raises(fst.CorruptStoreError, match="rows 7:8"):
            store["x"][7]


def test_a_read_can_be_limited_in_items_and_in_text(path):
    lengths = np.arange(300) % 7
    data = {"r": [np.arange(n) + n for n in lengths], "s": ["x" * n for n in lengths]}
    view, picks = fst.write(path, data, ragged=["r"], chunk_size=256)._view, np.arange(300)[::-2]
    rows = read(view, picks, max_length=3, text_limit=lengths[picks].sum())
    assert [row.tolist() for row in rows["r"].tolist()] == [list(data["r"][i][:3]) for i in picks]
    assert rows["s"].tolist() == [data["s"][i] for i in picks]
    with pytest.raises(TextLimitError):
        read(view, picks, text_limit=lengths[picks].sum() - 1)


def test_cached_chunks_follow_the_author_of_their_own_shard(path, small_shards):
    """An edit of an early shard leaves the column's length and its last author as they were."""
    store = fst.write(path, np.arange(512), chunk_size=256)
    spec, storage = store._view.spec("x").values, store._view.snapshots[0].storage
    ((_, author),) = spec.authors
    edited = replace(spec, authors=((0, author + 1), (1, author)))
    first, last = (cache.chunk(storage, spec, chunk) for chunk in (0, 15))
    assert cache.chunk(storage, edited, 15) is last and first[5] == 5
    with pytest.raises(ChunkError, match="another copy"):
        cache.chunk(storage, edited, 0)


@pytest.mark.damages_store
@pytest.mark.parametrize("compression", ["none", "small"])
def test_a_shard_that_is_replaced_during_an_epoch_is_refused(
    path, tmp_path, rng, small_shards, compression
):
    x = rng.integers(0, 9, (4096, 8))
    options = {"chunk_size": 256, "compression": compression}
    store = fst.write(path, x, **options)
    fst.write(tmp_path / "other", x + 100, **options)
    batches = store.batches(16, shuffle=True, seed=0, memory="64KB")
    seen = [next(batches)["x"] for _ in range(64)]
    for ours, theirs in zip(
        *(shard_files(p, "x") for p in (path, tmp_path / "other")), strict=True
    ):
        shutil.move(theirs, ours)
    with pytest.raises(fst.CorruptStoreError, match="another store"):
        seen.extend(batch["x"] for batch in batches)
    assert np.concatenate(seen).max() < 9
