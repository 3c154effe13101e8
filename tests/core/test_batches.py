"""How well epochs are shuffled, and what a loop leaves behind."""

import collections
import gc
import subprocess
import sys

import numpy as np
import pytest
from oracles import assert_same, open_files, our_threads

import featurestore as fst
from featurestore._plan.hashing import derive, permute
from featurestore._plan.rowset import Range
from featurestore._read.chunks import ArrayReader

ROWS = 20_000


@pytest.fixture(scope="module")
def by_class(tmp_path_factory):
    """Ten classes, one after another, in chunks of 16 rows."""
    ids = np.arange(ROWS)
    data = {"x": np.repeat(ids[:, None], 64, 1).astype("f4"), "y": ids * 10 // ROWS, "id": ids}
    return fst.write(tmp_path_factory.mktemp("batches") / "store.zarr", data, chunk_size="4KB")


def order(store, size=500, **options):
    options = {"shuffle": True, "memory": "1MB"} | options
    return np.concatenate([batch["id"] for batch in store.batches(size, **options)])


@pytest.mark.parametrize("memory", ["200KB", "1MB", "256MB"])
@pytest.mark.parametrize("view", ["whole", "split", "sparse", "permuted", "joined"])
def test_every_batch_samples_the_whole_store(by_class, rng, view, memory):
    store = {
        "whole": lambda: by_class,
        "split": lambda: by_class.split([0.8, 0.2])[0],
        "sparse": lambda: by_class.take(slice(None, None, 7)),
        "permuted": lambda: by_class.take(rng.permutation(ROWS)),
        "joined": lambda: fst.concat([by_class.filter(by_class["y"] == y) for y in range(10)]),
    }[view]()
    batches = store.batches(200, shuffle=True, seed=0, memory=memory, drop_last=True)
    counts = np.array([np.bincount(batch["y"], minlength=10) for batch in batches])
    # Batches drawn at random give a mean chi-square of 9, and shuffled chunks one of 144.
    assert ((counts - 20) ** 2 / 20).sum(axis=1).mean() < 12


def test_the_order_follows_seed_and_epoch(by_class, monkeypatch):
    first = order(by_class, seed=1, epoch=2)
    monkeypatch.setenv("FEATURESTORE_THREADS", "5")
    assert_same(order(by_class, 77, seed=1, epoch=2), first)
    others = [order(by_class, seed=2, epoch=1), order(by_class, seed=1), order(by_class)]
    for other in [*others, order(by_class)]:
        assert (other == first).mean() < 0.01
    assert (others[-1] == order(by_class)).mean() < 0.01


def test_rows_meet_other_rows_in_each_epoch(by_class):
    windows = [set(order(by_class, seed=0, epoch=epoch)[:1000]) for epoch in range(2)]
    assert len(windows[0] & windows[1]) < 250


@pytest.mark.parametrize("keep", [1.0, 0.8, 0.1])
def test_an_epoch_decodes_each_chunk_about_once(by_class, rng, monkeypatch, keep):
    decoded, tasks = collections.Counter(), ArrayReader.number_tasks

    def counting(reader, selection, out):
        spec = reader.spec
        decoded.update((spec.name, chunk) for chunk in set(selection.rows // spec.chunk_rows))
        return tasks(reader, selection, out)

    monkeypatch.setattr(ArrayReader, "number_tasks", counting)
    store = fst.concat([by_class] * (1 if keep > 0.5 else 8))
    order(store.filter(rng.random(len(store)) < keep), seed=0, memory="3MB")
    copies = len(store) // ROWS
    assert sum(n for (name, _), n in decoded.items() if name == "x") < 1.02 * copies * ROWS / 16
    # Three samples show that the sorted labels need no shorter runs, and then they stay resident.
    assert max(n for (name, _), n in decoded.items() if name == "y") <= 4 * copies


@pytest.mark.parametrize(("last", "stays"), [(65_535, True), (65_536, False), (-1, False)])
def test_labels_stay_in_memory_in_fewer_bytes_if_they_can(path, rng, monkeypatch, last, stays):
    """There is room for three bytes a row."""
    y = np.append(rng.integers(300, size=ROWS - 1), last)
    store = fst.write(path, {"x": np.arange(ROWS * 4.0).reshape(-1, 4), "y": y})
    reads, tasks = collections.Counter(), ArrayReader.number_tasks

    def counting(reader, selection, out):
        reads[reader.spec.name] += 1
        return tasks(reader, selection, out)

    monkeypatch.setattr(ArrayReader, "number_tasks", counting)
    for batch in store.batches(500, shuffle=True, seed=0, memory=24 * ROWS):
        assert_same(batch["y"], y[batch["x"][:, 0].astype(int) // 4])
    assert (reads["y"] < reads["x"]) == stays


def test_a_loop_starts_its_threads_once_and_ends_them(path, monkeypatch):
    x = np.arange(6 << 20, dtype="i4").reshape(-1, 1024)
    store, seen, orders = fst.write(path, x, compression="fast"), set(), []
    for threads in ("1", "4"):
        monkeypatch.setenv("FEATURESTORE_THREADS", threads)
        orders.append([])
        seen.clear()
        for batch in store.batches(100, shuffle=True, seed=0, memory="12MB"):
            orders[-1] += (rows := batch["x"][:, 0] // 1024).tolist()
            assert_same(batch["x"], x[rows])
            seen.update(our_threads())
    assert orders[0] == orders[1] and 2 < len(seen) <= 1 + 4
    for _ in store.batches(100, shuffle=True, memory="12MB"):
        break
    assert not our_threads() and not open_files(path)


def test_one_row_chunks_are_shuffled_fully(path):
    store = fst.write(path, {"id": np.arange(600), "x": np.ones((600, 9))}, chunk_size=64)
    small = order(store, 7, seed=0, memory="2KB")
    assert_same(order(store, seed=0, memory="1GB"), small)
    assert sorted(small) == list(range(600))
    assert abs(np.corrcoef(small[1:], small[:-1])[0, 1]) < 0.15


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 1000])
def test_keyed_permutations_are_permutations_and_uniform(size):
    keys = np.array([derive("test", i) for i in range(4000)])
    assert sorted(permute(np.arange(size), size, keys[0])) == list(range(size))
    counts = np.bincount(permute(np.zeros(4000, int), size, keys), minlength=size)
    assert ((counts - 4000 / size) ** 2 / (4000 / size)).sum() < size + 5 * (2 * size) ** 0.5


def test_balance_draws_classes_equally_and_mixes_them(by_class):
    store = by_class.take(np.r_[0:3000, 4000:4030])
    batches = list(store.batches(101, balance="y", seed=0, memory="300KB"))
    ids = np.concatenate([batch["id"] for batch in batches])
    assert collections.Counter((ids // 2000).tolist()) == {0: 1010, 1: 1010, 2: 1010}
    assert len(set(ids[ids < 2000])) == 1010
    assert set(collections.Counter(ids[ids >= 4000]).values()) == {33, 34}
    assert min(np.bincount(batch["y"], minlength=3).min() for batch in batches) > 12
    assert all((batch["x"][:, 0] == batch["id"]).all() for batch in batches)


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_fresh_and_writable(by_class, shuffle):
    kept = []
    for batch in by_class.batches(300, shuffle=shuffle, memory="1MB"):
        assert all(a.flags.owndata and a.flags.c_contiguous for a in batch.values())
        batch["y"][:] = -1
        kept.append(batch)
    assert all((batch["x"][:, 0] == batch["id"]).all() for batch in kept)
    assert by_class["y"][:].min() == 0


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("exit_by", ["break", "error", "close", "drop"])
def test_leaving_a_loop_leaves_no_thread_or_file(by_class, tmp_path_factory, shuffle, exit_by):
    def batches():
        return by_class.batches(10, shuffle=shuffle, memory="1MB")

    gc.disable()
    try:
        if exit_by == "break":
            for _ in batches():
                assert our_threads()
                break
        elif exit_by == "error":
            with pytest.raises(KeyboardInterrupt):
                for _ in batches():
                    raise KeyboardInterrupt
        else:
            iterator = batches()
            next(iterator)
            if exit_by == "close":
                iterator.close()
            else:
                del iterator
        assert not our_threads()
        assert not open_files(tmp_path_factory.getbasetemp())
    finally:
        gc.enable()


def test_an_unfinished_loop_does_not_hold_up_exit_or_a_forked_child(path, each_decoder):
    fst.write(path, np.arange(100_000))
    script = f"""
import os, featurestore as fst
store = fst.open({str(path)!r})
batches = store.batches(10, shuffle=True, memory="100KB")
next(batches)
if os.fork() == 0:
    del batches
    os._exit(sum(len(b["x"]) for b in store.batches(999, shuffle=True)) != 100_000)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"seed": -1},
        {"epoch": -1},
        {"memory": "much"},
        {"balance": "x"},
        {"pad": 0},
        {"bucket": True},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_the_call(by_class, options):
    with pytest.raises(fst.FeatureStoreError, match=next(iter(options))):
        by_class.batches(**{"batch_size": 8} | options)


def test_to_dask(by_class):
    x, y, ids = by_class.to_dask(memory="1MB")
    assert x.numblocks[0] > 10
    assert_same(x.mean(axis=1).compute(), ids.compute())
    assert_same(by_class.to_dask("y").compute(), y.compute())
    assert by_class["x"].to_dask().name == by_class["x"].to_dask().name
    assert by_class.take(slice(9))["x"].to_dask().name != by_class["x"].to_dask().name
    shuffled = by_class.to_dask("id", shuffle=True)
    assert_same(shuffled.compute(), shuffled.compute())
    assert (shuffled != by_class.to_dask("id", shuffle=True)).mean().compute() > 0.99


def test_large_batches_reuse_memory_only_once_every_view_of_it_is_gone(path):
    import torch

    x = np.repeat(np.arange(40, dtype="f4")[:, None], 1 << 20, axis=1)
    store = fst.write(path, x, compression="fast")
    kept, addresses = {}, set()
    for number, batch in enumerate(store.batches(2)):
        addresses.add(batch["x"].ctypes.data)
        if number % 5 == 0:
            kept[2 * number + 1] = torch.from_numpy(batch["x"][1:].T)[-9:]
    assert len(addresses) < 20
    assert all((view == row).all() for row, view in kept.items())


@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_a_shuffle_numbers_only_a_part_of_the_rows_at_a_time(path, monkeypatch, columns):
    count, asked, at = 600_000, [], Range.at
    data = {"x": np.zeros(count, "i4"), "y": np.zeros(count, "u1")}
    store = fst.write(path, data, chunk_size="256KB").select(columns)
    monkeypatch.setattr(Range, "at", lambda self, rows: asked.append(len(rows)) or at(self, rows))
    next(store.batches(8, shuffle=True, memory="8MB"))
    assert max(asked) < count / 2
