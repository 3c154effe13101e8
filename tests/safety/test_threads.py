"""Appends that encode on several threads."""

import contextlib
import errno
import itertools
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest
from oracles import assert_same, our_threads, wait_until
from safety import faults

import featurestore as fst
from featurestore._base import threads
from featurestore._format import schema
from featurestore._format.codecs import Codec
from featurestore._storage import files


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


def test_a_helper_that_outlasts_ctrl_c_leaves_the_committed_rows_alone(path, rng, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_THREADS", "2")
    x = rng.integers(0, 2**62, (4096, 64))
    encode, write = Codec.encode_chunks, files._write
    helping, writers = threading.Event(), set()

    def lagging(*arguments):
        """Interrupt the main thread once it has run out of work, and then go on."""
        if on_main_thread():
            assert helping.wait(30)
        elif not helping.is_set():
            helping.set()
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)
        return encode(*arguments)

    def noting(descriptor, buffers):
        writers.add(threading.current_thread())
        return write(descriptor, buffers)

    def job():
        with fst.writer(path, compression="small", memory="32MB") as writer:
            writer.append(x=x[:100])
            writer.commit()
            writer.append(x=x[100:110])
            monkeypatch.setattr(Codec, "encode_chunks", lagging)
            monkeypatch.setattr(files, "_write", noting)
            writer.append(x=np.tile(x, (3, 1)))

    with pytest.raises(KeyboardInterrupt):
        job()
    wait_until(lambda: not our_threads())
    assert_same(fst.open(path)["x"][:], x[:110])
    assert writers == {threading.main_thread()}


@pytest.mark.parametrize("fails", [False, True])
def test_a_shard_is_published_while_the_next_is_filled(path, rng, monkeypatch, fails):
    monkeypatch.setattr(schema, "SHARD_BYTES", 1 << 20)
    x, sync, went_on = rng.random((6144, 64)), files.sync_file, threading.Event()

    def batches():
        return ({"x": rows} for rows in np.split(x, 12))

    def slow_sync(file):
        if not on_main_thread() and not went_on.is_set():
            wait_until(lambda: len(list(path.glob("x/.fst-*"))) > 1)
            went_on.set()
            if fails:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        sync(file)

    monkeypatch.setattr(files, "sync_file", slow_sync)
    if fails:
        with pytest.raises(fst.FeatureStoreError, match="Input/output error"):
            fst.write(path, batches(), compression="none", memory="4MB")
        assert not path.exists()
    else:
        assert_same(fst.write(path, batches(), compression="none", memory="4MB")["x"][:], x)
    assert went_on.is_set() and not our_threads()


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: np.array([rng.bytes(50_000).hex() for _ in range(640)], object),
        lambda rng: np.zeros((65536, 128)),
    ],
    ids=["long strings", "zeros"],
)
def test_a_large_batch_is_encoded_within_the_budget(path, rng, monkeypatch, make):
    monkeypatch.setenv("FEATURESTORE_THREADS", "16")
    x = make(rng)
    with fst.writer(path, compression="small", memory="16MB") as writer:
        tracemalloc.start()
        try:
            writer.append(x=x)
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()
    assert np.array_equal(fst.open(path)["x"][:], x)


@pytest.mark.timeout(60)
def test_ctrl_c_at_every_line_of_the_wait_for_a_thread():
    def interrupt():
        raise KeyboardInterrupt

    for line in itertools.count(1):
        background = threads.Background()
        background.start(lambda: time.sleep(0.01))
        with contextlib.suppress(KeyboardInterrupt), faults.at_line(line, interrupt) as lines:
            background.join()
        background.join()
        assert not our_threads()
        if lines[0] < line:
            break
