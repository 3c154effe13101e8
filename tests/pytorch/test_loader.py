import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import open_files, our_threads, shard_files, wait_until

import featurestore as fst
from featurestore._plan.plan import Order
from featurestore._read.windows import WindowReader

ROWS = 203
# Several windows an epoch.
SMALL = {"shuffle": True, "seed": 1, "memory": "12KB"}


def features(rows):
    return np.arange(8, dtype="f4") + np.asarray(rows, "f4")[:, None]


def write(path, **options):
    rows = np.arange(ROWS)
    names = np.where(rows < 20, "rare", "common")
    return fst.write(path, {"x": features(rows), "y": rows, "name": names}, **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("loader") / "store.zarr", chunk_size=128)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A chunk is one row, so the shuffle needs no windows."""
    return write(tmp_path_factory.mktemp("loader") / "wide.zarr", chunk_size=32)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    data = {"x": [np.full((row % 11, 2), row, "f2") for row in range(ROWS)], "y": np.arange(ROWS)}
    path = tmp_path_factory.mktemp("loader") / "clips.zarr"
    return fst.write(path, data, ragged="x", chunk_size=128)


@pytest.fixture(autouse=True)
def nothing_is_left_running(new_children):
    yield
    if our_threads() or new_children():
        gc.collect()
    wait_until(lambda: not our_threads() and not new_children())


def rows_of(batches):
    """Check that the columns are aligned, and return each batch's rows."""
    found = []
    for x, y in batches:
        np.testing.assert_array_equal(x, features(y), strict=True)
        found.append(y.tolist())
    return found


def flat(batches):
    return list(itertools.chain(*batches))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("memory", ["12KB", "64MB"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": True}, {"balance": "name"}])
def test_each_pass_is_the_next_epoch_of_batches(store, wide, options, memory):
    for data in (store, wide, store.take([5, 3, 5, 190] * 9)):
        loader = fst.torch.loader(data, 16, seed=3, memory=memory, **options)
        for epoch in range(3):
            batches = data.select("x", "y", *["name"] * ("balance" in options)).batches(
                16, seed=3, epoch=epoch, memory=memory, **options
            )
            assert len(loader) == len(batches)
            expected, actual = [batch["y"].tolist() for batch in batches], rows_of(loader)
            if "balance" in options:  # The label column widens the rows, and so moves the windows.
                expected, actual = sorted(flat(expected)), sorted(flat(actual))
            assert actual == expected


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_workers_persist_and_see_each_epoch(store, start):
    options = SMALL | {"num_workers": 2, "multiprocessing_context": start}
    threads = fst.torch.loader(store, 16, **SMALL)
    with fst.torch.loader(store, 16, batch_transform=lambda b: (*b, os.getpid()), **options) as own:
        processes = set()
        for epoch in (0, 1, 7, 7):
            if epoch > 1:
                own.set_epoch(epoch), threads.set_epoch(epoch)
            batches = list(own)
            processes |= {batch[2] for batch in batches}
            rows = rows_of(batch[:2] for batch in batches)
            assert list(map(len, rows)) == [16] * 12 + [11]
            assert sorted(rows) == sorted(rows_of(threads))
    assert len(processes - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.parametrize("options", [{}, {"memory": "12KB"}, {"transform": tuple}])
def test_workers_keep_the_stored_order(store, options):
    with fst.torch.loader(store, 1, num_workers=3, **options) as loader:
        for _ in range(2):
            assert flat(rows_of(loader)) == list(range(ROWS))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_few_rows_or_none(store, workers, shuffle):
    for rows, drop_last, expected in ((0, False, 0), (3, True, 0), (3, False, 1)):
        options = {"num_workers": workers, "shuffle": shuffle, "drop_last": drop_last}
        with fst.torch.loader(store.take(slice(rows)), 4, **options) as loader:
            assert len(loader) == len(list(loader)) == len(list(loader)) == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, tuple])
def test_dtypes_text_and_codes(store, workers, transform):
    options = {"columns": ("name", "x"), "num_workers": workers, "transform": transform}
    batch = next(iter(fst.torch.loader(store, 3, dtypes={"x": torch.bfloat16}, **options)))
    assert type(batch) is tuple
    assert batch[0] == ["rare"] * 3
    assert torch.equal(batch[1], torch.from_numpy(features(range(3))).bfloat16())
    codes, _ = next(iter(fst.torch.loader(store.take([0, 1]), 3, encode="name", **options)))
    assert torch.equal(codes, torch.tensor([1, 1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_writable_and_share_nothing(path, rng, workers):
    x = rng.normal(size=(40, 3000)).astype("f4")
    loader = fst.torch.loader(fst.write(path, {"x": x}), 4, num_workers=workers)
    for _ in range(2):
        batches = [batch for (batch,) in loader]
        for number, batch in enumerate(batches):
            np.testing.assert_array_equal(batch, x[4 * number : 4 * number + 4])
            assert batch.untyped_storage().nbytes() == batch.nbytes
            batch.zero_()


def test_a_worker_sends_views_and_reused_buffers_by_value(store):
    buffer = torch.zeros(1000, 5000)

    def into_buffer(batch):
        buffer[0] = batch[1][0]
        return {"row": buffer[0], "column": buffer[:2, 0], "one": buffer[0, 0], "none": buffer[:0]}

    batches = list(fst.torch.loader(store, 50, num_workers=1, batch_transform=into_buffer))
    for first, batch in zip(range(0, ROWS, 50), batches, strict=True):
        assert batch["row"].unique().tolist() == [first] == [batch["one"].item()]
        assert batch["column"].tolist() == [first, 0]
        assert batch["row"].untyped_storage().nbytes() == 20_000


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, tuple])
def test_ragged_rows(clips, workers, transform):
    options = SMALL | {"num_workers": workers, "transform": transform, "max_length": 9}
    seen = []
    for rows, y in fst.torch.loader(clips, 8, **options):
        for row, number in zip(rows, y.tolist(), strict=True):
            assert torch.equal(row, torch.full((min(number % 11, 9), 2), float(number)))
    for x, lengths, y in fst.torch.loader(clips, 8, pad=-1.0, **options):
        assert torch.equal(lengths, (y % 11).clamp(max=9))
        real = torch.arange(lengths.max()) < lengths[:, None]
        assert torch.equal(x[..., 1], torch.where(real, y[:, None], -1).float())
        seen += y.tolist()
    assert sorted(seen) == list(range(ROWS))


def test_buckets_survive_ranks_and_padding_follows_the_transform(clips):
    options = {"shuffle": True, "seed": 0, "pad": 0.0, "bucket": True, "world_size": 2}
    for rank in range(2):
        loader = fst.torch.loader(clips, 8, rank=rank, num_workers=2, **options)
        assert all(lengths.max() - lengths.min() <= 1 for _, lengths, _ in list(loader)[:-1])
    loader = fst.torch.loader(clips, 4, pad=0.0, transform=lambda s: (s[0].repeat(2, 1), s[1]))
    x, lengths, _ = next(iter(loader))
    assert (x.shape, lengths.tolist()) == ((4, 6, 2), [0, 2, 4, 6])
    with pytest.raises(ValueError, match="one item for each"):
        next(iter(fst.torch.loader(clips, 4, transform=lambda sample: sample[0])))


def noise(sample):
    return sample[1], torch.rand(()), np.random.rand(), random.random()


def noise_by_row(loader):
    found = {}
    for rows, *draws in loader:
        torch.rand(1)  # The model's dropout.
        found |= zip(
            rows.tolist(), zip(*(draw.tolist() for draw in draws), strict=True), strict=True
        )
    return found


def test_augmentation_repeats_for_a_seed_and_differs_everywhere_else(store):
    def run(seed=0, **options):
        with fst.torch.loader(
            store, 16, transform=noise, seed=seed, shuffle=True, **options
        ) as own:
            return [noise_by_row(own), noise_by_row(own)]

    assert run() == run() == run(num_workers=2)
    epochs = [*run(1), *flat(run(rank=rank, world_size=2, num_workers=2) for rank in range(2))]
    draws = [draws for epoch in epochs for draws in epoch.values()]
    for generator in zip(*draws, strict=True):
        assert len(set(generator)) >= len(generator) - 1  # float32 may collide once.


def test_augmentation_leaves_the_callers_generators_alone(store):
    before = pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
    list(fst.torch.loader(store, 64, transform=noise))
    after = pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
    assert before == after


@pytest.mark.parametrize("workers", [0, 2])
def test_the_next_epoch_is_read_before_it_is_asked_for(tmp_path, monkeypatch, workers):
    store, real = write(tmp_path / "own.zarr", chunk_size=128), WindowReader.read
    windows = multiprocessing.get_context("fork").Array("i", 3)

    def counted(self, plan, *rest):
        rows = real(self, plan, *rest)
        with windows.get_lock():
            windows[min(plan.order.epoch, 2)] += 1
        return rows

    monkeypatch.setattr(WindowReader, "read", counted)
    with fst.torch.loader(store, 8, num_workers=workers, **SMALL) as loader:
        batches = iter(loader)
        for _ in range(len(loader) - 1):
            next(batches)
        wait_until(lambda: windows[1] >= max(workers, 1))
        next(batches)
        del batches
        loader.set_epoch(1)
        assert sorted(flat(rows_of(loader))) == list(range(ROWS))
        assert windows[1] == windows[0]  # Nothing that was read ahead was read again.


def test_an_iterator_counts_as_an_epoch_from_its_first_batch(store):
    reference = fst.torch.loader(store, 16, **SMALL)
    epochs = [rows_of(reference) for _ in range(6)]
    loader = fst.torch.loader(store, 16, **SMALL)
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert rows_of(batches) == epochs[2]
    assert rows_of(itertools.islice(loader, 3)) == epochs[3][:3]
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [rows_of(first), rows_of(second)] == epochs[4:]


def test_no_seed_gives_a_new_order(store):
    first, second = (rows_of(fst.torch.loader(store, 16, shuffle=True)) for _ in range(2))
    assert first != second


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_an_epoch(store, ranks):
    def shares(**options):
        loaders = [
            fst.torch.loader(store, 10, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        found = [rows_of(loaders.pop(0)) for _ in range(ranks)]
        lengths = fst.torch.loader(store, 10, rank=ranks - 1, world_size=ranks, **options)
        assert len(lengths) == len(found[-1])
        return found

    assert flat(flat(shares())) == list(range(ROWS))
    found = shares(**SMALL)
    assert len({tuple(map(len, batches)) for batches in found}) == 1
    rows = flat(flat(found))
    assert len(set(rows)) == len(rows) == ROWS - ROWS % ranks


def test_ranks_share_a_weighted_epoch_and_resume_it_on_another_layout(store):
    weights, options = np.arange(ROWS) % 3, {"seed": 1, "memory": "12KB"}
    drawn = np.concatenate([batch["y"] for batch in store.batches(9, weights=weights, seed=1)])
    seen = []
    for rank in range(2):
        given = torch.tensor(weights, dtype=torch.float32, requires_grad=True)
        loader = fst.torch.loader(store, 10, weights=given, rank=rank, world_size=2, **options)
        seen += flat(rows_of(itertools.islice(loader, 4)))
    resumed = fst.torch.loader(store, 7, weights=weights)
    resumed.load_state_dict(saved(loader))
    assert sorted(seen + flat(rows_of(resumed))) == sorted(drawn)
    with pytest.raises(ValueError, match="other data"):
        fst.torch.loader(store, 7, weights=weights + 1).load_state_dict(saved(loader))


def test_items_are_shared_out_and_resumed_like_rows(clips):
    def items(batches):
        for x, y, row, position in batches:
            assert torch.equal(x[:, 0].long(), y) and torch.equal(y, row)
            yield from zip(row.tolist(), position.tolist(), strict=True)

    frames, seen = clips.explode("x"), []
    options = SMALL | {"columns": frames.columns}
    for rank in range(2):
        with fst.torch.loader(frames, 16, rank=rank, world_size=2, num_workers=2, **options) as own:
            seen += items(itertools.islice(own, 5))
    resumed = pickle.loads(pickle.dumps(fst.torch.loader(frames, 50, **options)))
    resumed.load_state_dict(saved(own))
    expected = [(row, position) for row in range(ROWS) for position in range(row % 11)]
    assert sorted([*seen, *items(resumed)]) == expected
    assert [value.tolist() for value in resumed.dataset[4]] == [[3, 3], 3, 3, 1]


class TestResume:
    @pytest.mark.parametrize(
        "options",
        [
            {"seed": None},
            {"num_workers": 2, "rank": 1, "world_size": 2, "transform": noise},
            {"num_workers": 2, "shuffle": False},
            {"balance": "name", "drop_last": True},
            {"weights": "y", "num_workers": 2, "rank": 1, "world_size": 2},
        ],
    )
    def test_the_same_layout_gives_the_very_batches(self, store, options):
        def values(batches):
            return [[column.tolist() for column in batch] for batch in batches]

        unbroken, states, run = fst.torch.loader(store, 32, **SMALL | options), [], []
        for _ in range(2):
            states.append((saved(unbroken), len(run)))
            for batch in unbroken:
                run += values([batch])
                states.append((saved(unbroken), len(run)))
        run += values(unbroken)
        resumed, size = fst.torch.loader(store, 32, **SMALL | options), len(unbroken)
        for number, (state, done) in enumerate(states):
            assert len(json.dumps(state)) < 500
            resumed.load_state_dict(state)
            assert saved(resumed) == state
            end = (number // (size + 1) + 1) * size
            assert values(resumed) == run[done:end]
            assert values(resumed) == run[end : end + size]

    def test_nothing_is_replayed(self, wide, monkeypatch):
        loader = fst.torch.loader(wide, 10, **SMALL)
        seen = flat(rows_of(itertools.islice(loader, 15)))
        resumed, read, real = fst.torch.loader(wide, 10, **SMALL), [], WindowReader.read

        def watched(self, plan, window, *rest):
            read.extend([] if plan.order.epoch else window.positions.tolist())
            return real(self, plan, window, *rest)

        monkeypatch.setattr(WindowReader, "read", watched)
        resumed.load_state_dict(saved(loader))
        resumed.set_epoch(0)
        assert flat(rows_of(resumed)) == read
        assert sorted(seen + read) == list(range(ROWS))

    @settings(max_examples=12)
    @given(
        kind=st.sampled_from(["store", "wide", "clips"]),
        shuffle=st.booleans(),
        stages=st.lists(
            st.fixed_dictionaries(
                {
                    "batch_size": st.integers(3, 20),
                    "world_size": st.integers(1, 3),
                    "num_workers": st.sampled_from([0, 0, 0, 2]),
                    "memory": st.sampled_from(["12KB", "1MB"]),
                    "stop": st.integers(1, 5),
                }
            ),
            min_size=2,
            max_size=3,
        ),
    )
    def test_any_other_layout_gives_each_unseen_row_once(
        self, store, wide, clips, kind, shuffle, stages
    ):
        data = {"store": store, "wide": wide, "clips": clips}[kind]
        fixed = {"shuffle": shuffle, "seed": 0, "bucket": kind == "clips"}
        state, seen = None, []
        for stage in stages:
            options = dict(stage)
            stop, before = options.pop("stop") if stage is not stages[-1] else None, state
            options.pop("stop", None)
            for rank in reversed(range(stage["world_size"])):
                with fst.torch.loader(data, rank=rank, **options, **fixed) as loader:
                    if before:
                        loader.load_state_dict(before)
                    seen += [row for _, y in itertools.islice(loader, stop) for row in y.tolist()]
                    state = saved(loader)
            if state["order"]["epoch"]:
                break
        assert len(seen) == len(set(seen))
        assert ROWS - len(seen) < (stage["world_size"] if shuffle else 1)

    def test_a_state_from_other_data_is_refused(self, tmp_path, store, monkeypatch):
        train, val = store.split([0.5, 0.5])
        loader = fst.torch.loader(train, 10, **SMALL)
        next(iter(loader))
        state = saved(loader)
        twin = write(tmp_path / "twin.zarr", chunk_size=128).split([0.5, 0.5])[0]
        for data, options, message in (
            (val, {}, "other data"),
            (twin, {}, "other data"),
            (train, {"columns": "x"}, "other data"),
            (train, {"balance": "name"}, "other data"),
            (train, {"weights": "y"}, "other data"),
            (train, {"shuffle": False}, "shuffle=True"),
        ):
            with pytest.raises(fst.FeatureStoreError, match=message):
                fst.torch.loader(data, 10, **SMALL | options).load_state_dict(state)
        for bad in ({}, None, "state", state | {"batches": 3}, {"model": torch.ones(1)}):
            with pytest.raises(ValueError, match="not a state"):
                loader.load_state_dict(bad)
        monkeypatch.setattr(Order, "generator", lambda *_: np.random.default_rng(5))
        with pytest.raises(ValueError, match=r"another order.*set_epoch\(0\)"):
            fst.torch.loader(train, 10, **SMALL).load_state_dict(state)

    def test_a_moved_store_and_a_pickled_loader_resume(self, tmp_path, path):
        loader = fst.torch.loader(write(path), 10, **SMALL)
        batches = iter(loader)
        next(batches)
        moved = fst.torch.loader(fst.open(shutil.copytree(path, tmp_path / "moved")), 10, **SMALL)
        moved.load_state_dict(saved(loader))
        moved = pickle.loads(pickle.dumps(moved))
        assert rows_of(moved) == rows_of(batches)


class Awkward(Exception):
    def __init__(self, row, reason):
        super().__init__(f"row {row} is {reason}")
        self.row = row


class TestErrorsAndEndings:
    @pytest.mark.damages_store
    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("shuffle", [False, True])
    def test_a_damaged_shard(self, path, workers, shuffle):
        store = write(path, chunk_size=128)
        shard = shard_files(path, "x")[0]
        damaged = bytearray(shard.read_bytes())
        damaged[10] ^= 1
        shard.write_bytes(damaged)
        loader = fst.torch.loader(store, 16, num_workers=workers, shuffle=shuffle)
        with loader, pytest.raises(fst.CorruptStoreError, match="column 'x'") as caught:
            rows_of(loader)
        assert caught.value.damage[0].column == "x"

    @pytest.mark.parametrize("workers", [0, 2])
    def test_an_error_keeps_its_type_and_message_and_the_loader_lives_on(self, store, workers):
        class Local(Exception):
            pass

        for error in (KeyError("k"), Awkward(40, "bad"), Local("mine"), ValueError(lambda: 0)):

            def fail(sample, error=error):
                if sample[1] == 40:
                    raise error
                return sample

            with fst.torch.loader(store, 16, num_workers=workers, transform=fail) as loader:
                for _ in range(2):
                    batches = iter(loader)
                    assert flat(rows_of(itertools.islice(batches, 2))) == list(range(32))
                    with pytest.raises(type(error)) as caught:
                        next(batches)
                    assert str(caught.value) == str(error)
                    assert loader.state_dict()["batches"] == 2

    def test_stop_iteration_in_a_transform_is_no_end_of_data(self, store):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(fst.torch.loader(store, 16, transform=lambda sample: next(iter(()))))

    def test_a_killed_worker_is_reported_and_replaced(self, store, tmp_path):
        def die_once(batch):
            if batch[1][0] == 48 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return batch

        with fst.torch.loader(store, 16, num_workers=2, batch_transform=die_once) as loader:
            with pytest.raises(RuntimeError, match=r"worker 1 .* ended unexpectedly"):
                list(loader)
            assert flat(rows_of(loader)) == list(range(ROWS))

    @pytest.mark.parametrize("workers", [0, 2])
    def test_break_stops_reading_and_collection_ends_the_workers(
        self, store, workers, new_children
    ):
        loader = fst.torch.loader(store, 4, num_workers=workers, **SMALL)
        for _ in loader:
            assert our_threads()
            break
        assert not our_threads()
        assert not open_files(store._view.location)
        idle = [psutil.Process(p.pid) for p in new_children()]
        assert len(idle) == workers
        wait_until(lambda: all(process.num_threads() <= 2 for process in idle))
        assert sorted(flat(rows_of(loader))) == list(range(ROWS))
        del loader
        assert not our_threads()
        assert not any(process.is_running() for process in idle)

    def test_close_in_mid_pass_loses_nothing_and_ends_a_stuck_worker(self, store):
        loader = fst.torch.loader(store, 16, num_workers=2, **SMALL)
        batches = iter(loader)
        seen = rows_of([next(batches)])
        loader.close()
        assert sorted(flat(seen + rows_of(batches))) == list(range(ROWS))

        def stall(batch):
            return time.sleep(600) if batch[1][0] else batch

        with fst.torch.loader(store, 16, num_workers=1, batch_transform=stall) as stuck:
            next(iter(stuck))

    def test_collection_on_a_reading_thread_does_not_hang(self, store, monkeypatch):
        dropped, real = threading.Event(), WindowReader.read
        holder = [fst.torch.loader(store, 64, shuffle=True)]

        def collecting(self, plan, *rest):
            if plan.order.epoch and dropped.wait():
                holder.clear()
            return real(self, plan, *rest)

        monkeypatch.setattr(WindowReader, "read", collecting)
        list(holder[0])
        dropped.set()
        wait_until(lambda: not holder and not our_threads())

    def test_a_forked_child_may_use_and_drop_a_running_loader(self, store):
        loader = fst.torch.loader(store, 16, num_workers=1)
        list(loader)

        def child():
            assert flat(rows_of(loader)) == list(range(ROWS))
            loader.close()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert flat(rows_of(loader)) == list(range(ROWS))

    def test_ctrl_c_is_quiet_and_workers_end_with_a_killed_parent(self, store):
        script = f"""
import time, featurestore as fst
slow = lambda batch: time.sleep(0.2) or batch
store = fst.open({store._view.location!r})
loader = fst.torch.loader(store, 1, num_workers=2, batch_transform=slow)
try:
    for number, _ in enumerate(loader):
        number or print("reading", flush=True)
except KeyboardInterrupt:
    print(next(iter(loader))[1].item(), flush=True)
    time.sleep(60)
"""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, "-c", script], process_group=0, **pipes) as parent:
            try:
                assert parent.stdout.readline() == "reading\n"
                workers = psutil.Process(parent.pid).children()
                os.killpg(parent.pid, signal.SIGINT)
                assert parent.stdout.readline() == "0\n"
                assert psutil.Process(parent.pid).children() == workers
            finally:
                parent.kill()
            assert parent.stdout.read() == ""  # It ends when the last worker has.


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"transform": tuple}])
def test_pinning_keeps_the_tuple(store, monkeypatch, options):
    assert rows_of(fst.torch.loader(store, ROWS, pin_memory=True, **options)) == [list(range(ROWS))]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: ("pinned", len(tensor)))
    batch = next(iter(fst.torch.loader(store, 5, pin_memory=True, **options)))
    assert batch == (("pinned", 5), ("pinned", 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"store": "acts.zarr"}, "must be a Store"),
        ({"num_workers": -1}, "num_workers"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 1}, "both or neither"),
        ({"world_size": 2}, "both or neither"),
        ({"rank": 0, "world_size": 2, "shuffle": True}, "same seed on every rank"),
        ({"multiprocessing_context": "thread"}, "one of 'fork'"),
        ({"bucket": True}, "ragged column"),
        ({"balance": "x"}, "one value in each row"),
        ({"batch_transform": 1}, "must be a function"),
    ],
)
def test_bad_options(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.torch.loader(**{"store": store, "batch_size": 4} | options)
