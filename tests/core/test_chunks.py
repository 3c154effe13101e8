"""Many chunks in one read: from the page cache or the disk, and from many shards."""

import os
import shutil

import numpy as np
import pytest
from oracles import assert_same, open_files, shard_files

import featurestore as fst
from featurestore._format import codecs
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
    monkeypatch.setattr(appender, "choose_codec", lambda compression, samples: codec)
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


def test_a_read_across_many_shards_keeps_few_files_open(path, rng, small_shards, monkeypatch):
    x = rng.integers(0, 9, (800, 32))
    column = fst.write(path, x, chunk_size=256, compression="small")["x"]
    assert len(shard_files(path, "x")) == 200
    counts, decode = [], codecs.Codec.decode_together

    def counting(*arguments):
        counts.append(len(open_files(path)))
        decode(*arguments)

    monkeypatch.setattr(codecs.Codec, "decode_together", counting)
    picks = rng.permutation(len(x))
    assert_same(column[picks], x[picks])
    assert 1 < max(counts) <= 16
    assert not open_files(path)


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
