"""Sorted classes on an object store: long ranges go to a disk, and short runs come from there."""

import collections
import contextlib
import contextvars
import gc
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from oracles import assert_fair, assert_same

import featurestore as fst
from featurestore._plan import fairness, plan
from featurestore._read import remote, stages
from featurestore._storage import spool

MB = 1 << 20
ROWS = 16_384
Y = np.arange(ROWS) // 64
X = np.random.default_rng(0).random((ROWS, 128), "float32")
DATA = {"x": X, "y": Y, "id": np.arange(ROWS)}
# With these classes, chunks and `requested`, an epoch has several stages.
STAGED = DATA | {"y": Y // 4}
SMALL_SPANS = {"chunk_size": "16KB", "compression": "none"}
SHUFFLED = {"shuffle": True, "seed": 0, "memory": "6MB"}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("featurestore-spool-*"))


def epoch(store, watch=lambda: None, **options):
    order, labels = [], []
    for batch in store.batches(1024, **SHUFFLED | options):
        assert_same(batch["x"], X[batch["id"]])
        order += batch["id"].tolist()
        labels += batch["y"].tolist()
        watch()
    assert sorted(order) == store.indices.tolist()
    assert_fair(np.array(labels))
    return order


def spooled(folder):
    return sum(file.stat().st_size for file in folder.glob("*/*"))


def fetched(s3):
    return sum(seen.size for seen in s3.seen if seen.key.count("/x/c/"))


def test_each_byte_is_fetched_once_and_the_order_does_not_depend_on_where_it_is_kept(
    s3, bucket, temporary, tmp_path, monkeypatch
):
    bucket.write(DATA, compression="none")
    orders = []
    for size in (None, "1MB", "100MB"):
        cache = {"cache_dir": tmp_path / size, "cache_size": size} if size else {}
        store, sizes = bucket.open(**cache), []
        remote.forget()
        s3.reset()
        orders.append(epoch(store, lambda sizes=sizes: sizes.append(len(os.listdir(temporary)))))
        assert fetched(s3) < 1.02 * X.nbytes
        assert len(s3.seen) <= 2 * X.nbytes / MB
        assert max(sizes) == (size != "100MB") and not os.listdir(temporary)
    remote.forget()
    s3.reset()
    assert_same(store["x"][:], X)
    assert not s3.seen
    assert orders[0] == orders[1] == orders[2]


@pytest.mark.parametrize("disk", ["full", "fills up", "missing"])
def test_with_no_room_the_order_is_the_same(memory, monkeypatch, disk):
    store = memory.write(DATA)
    expected = epoch(store)

    def refuse(*arguments):
        raise OSError("No space left on device")

    if disk == "full":
        monkeypatch.setattr(stages, "free_bytes", lambda: 1 << 60)
    elif disk == "fills up":
        monkeypatch.setattr(spool.Spool, "_write", refuse)
    else:
        monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    assert epoch(store) == expected


@pytest.fixture
def requested(monkeypatch):
    """The bytes that are fetched of each column, with spans so small that there are stages."""
    sizes, fetch = collections.Counter(), remote._Shard.fetch

    def counted(shard, slots):
        chunks = fetch(shard, slots)
        sizes[shard._place[1].name] += sum(map(len, chunks))
        return chunks

    def joined(name):
        # An event loop keeps a copy of the context for as long as a connection is open.
        contexts[name] = contextvars.copy_context()
        return join(name)

    contexts, join = {}, spool._join
    monkeypatch.setattr(spool, "_join", joined)
    monkeypatch.setattr(remote._Shard, "fetch", counted)
    monkeypatch.setattr(plan, "_SPAN_BYTES", 12_000)
    monkeypatch.setattr(fairness, "_LEAST_STAGE_RUNS", 32)
    yield sizes
    assert len(contexts) > 1


@pytest.mark.parametrize("split", [False, True])
def test_a_large_store_is_on_the_disk_a_stage_at_a_time(memory, temporary, requested, split):
    store, sizes = memory.write(STAGED, **SMALL_SPANS), []
    store = store.split([0.8, 0.2])[0] if split else store

    def watch():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(spooled(temporary))

    epoch(store, watch, memory="6MB" if split else "3MB")
    assert 0 < max(sizes) < 0.6 * X.nbytes
    assert requested["x"] < 1.05 * X.nbytes


def test_ragged_rows_in_stages(memory, requested):
    # Narrow items would stay in memory, as labels do.
    clips = [X[row].reshape(2, 64)[: 1 + row % 2] for row in range(ROWS)]
    data = {"clip": clips, "id": DATA["id"], "y": Y // 16}
    store = memory.write(data, ragged="clip", chunk_size="4KB", compression="none")
    order = []
    for batch in store.batches(1024, **SHUFFLED | {"memory": "512KB"}):
        assert_same(batch["clip"][0], clips[batch["id"][0]])
        order += batch["id"].tolist()
    assert sorted(order) == list(range(ROWS))
    assert_fair(Y[order] // 16)
    assert requested["clip"] < 1.4 * sum(clip.nbytes for clip in clips)


def test_workers_share_one_copy_for_all_epochs(s3, bucket, temporary):
    store = bucket.write(DATA, compression="none")
    s3.reset()
    with fst.torch.loader(store, 512, columns=list(DATA), num_workers=2, **SHUFFLED) as loader:
        for _ in range(2):
            x, y, order = (np.concatenate(parts) for parts in zip(*loader, strict=True))
            assert_same(x, X[order])
            assert_fair(y)
        assert fetched(s3) < 1.02 * X.nbytes


def test_a_state_in_stages_resumes_only_on_an_object_store(memory, tmp_path_factory):
    def loader(store):
        return fst.torch.loader(store, 8192, columns=["x", "id"], **SHUFFLED)

    path = tmp_path_factory.mktemp("fair") / "store.zarr"
    local = fst.write(path, DATA, compression="none")
    memory.fs.put(str(path), memory.url, recursive=True)
    stores, states = (memory.open(), local), []
    for store in stores:
        with loader(store) as first, loader(store) as resumed:
            head = next(iter(first))[1]
            states.append(first.state_dict())
            resumed.load_state_dict(states[-1])
            assert_same(np.sort(np.r_[head, next(iter(resumed))[1]]), DATA["id"])
    for store, state in zip(stores, states[::-1], strict=True):
        with pytest.raises(ValueError, match="shuffled in another order"):
            loader(store).load_state_dict(state)


def test_dask_and_fit_fetch_each_byte_once(memory, temporary, requested):
    from sklearn.linear_model import SGDRegressor

    store = memory.write(STAGED, **SMALL_SPANS)
    x, y = store.to_dask("x", "y", **SHUFFLED)
    assert_fair(y.compute())
    for read in (x.compute, lambda: fst.sklearn.fit(SGDRegressor(), store, epochs=1, **SHUFFLED)):
        requested.clear()
        read()
        assert requested["x"] < 1.1 * X.nbytes and not os.listdir(temporary)


@pytest.mark.parametrize("reader", ["batches", "fit"])
def test_an_error_leaves_no_files(s3, bucket, temporary, reader):
    from sklearn.linear_model import SGDRegressor

    store = bucket.write(DATA, compression="none")
    s3.fault = lambda seen: 403 if spooled(temporary) else None
    gc.disable()
    try:
        with pytest.raises(PermissionError) as caught:
            if reader == "fit":
                fst.sklearn.fit(SGDRegressor(), store, epochs=1, **SHUFFLED)
            epoch(store)
        assert caught.traceback and not os.listdir(temporary)
    finally:
        gc.enable()


def test_the_files_of_a_killed_process_go_with_the_next(temporary):
    script = f"""
import os, tempfile
from featurestore._storage.spool import Spool
tempfile.tempdir = {str(temporary)!r}
(held := Spool("killed", 0)).put({{"key": [b"bytes"]}})
os.kill(os.getpid(), {int(signal.SIGKILL)})
"""
    subprocess.run([sys.executable, "-c", script], check=False, timeout=120)
    assert spooled(temporary)
    first, second = spool.Spool("shared", 0), spool.Spool("shared", 0)
    assert not spooled(temporary)
    first.put({"key": [b"a", b"b"]})
    first.close()
    assert second.get("key", 2, [1]) == [b"b"]
    second.close()
