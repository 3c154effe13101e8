"""Ctrl-C and forks, at any moment of a loader's life."""

import gc
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
from oracles import our_threads

import featurestore as fst
from featurestore.torch._loader.workers import Workers

ROWS = 203
SMALL = {"shuffle": True, "seed": 1, "memory": "12KB"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    data = {"x": np.ones((ROWS, 8), "f4"), "y": np.arange(ROWS)}
    return fst.write(tmp_path_factory.mktemp("loader") / "store.zarr", data, chunk_size=128)


def rows_of(batches):
    return [row for _, y in batches for row in y.tolist()]


def ctrl_c_after(seconds, work, loader):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        work(loader)
    timer.join()


def start_and_break(loader):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        for number, _ in enumerate(loader):
            if number == 5:
                break


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_at_random_moments_raises_and_leaves_nothing_running(
    store, rng, workers, new_children
):
    gc.collect()  # Python would drop a Ctrl-C in the destructor of an earlier test's object.
    for seconds in rng.uniform(0.002, 0.15 if workers else 0.03, 12 if workers else 40):
        loader = fst.torch.loader(store, 16, num_workers=workers, **SMALL)
        with loader:
            ctrl_c_after(seconds, start_and_break, loader)
            assert not our_threads()
            assert sorted(rows_of(loader)) == list(range(ROWS))
        assert not our_threads()
        assert not new_children()


def test_ctrl_c_while_a_job_is_sent_ends_the_worker_quietly(store, monkeypatch, capfd):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    with fst.torch.loader(store, 16, num_workers=1) as loader:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(multiprocessing.reduction, "send_handle", interrupt)
            list(loader)
        assert "Traceback" not in capfd.readouterr().err
        assert rows_of(loader) == list(range(ROWS))


def test_ctrl_c_does_not_wait_for_a_stuck_worker(store):
    stall = {"num_workers": 1, "batch_transform": lambda batch: time.sleep(600)}
    with fst.torch.loader(store, 16, **stall) as loader:
        ctrl_c_after(0.3, list, loader)
        assert not our_threads()


@pytest.mark.parametrize("dropped", ["pass", "loader"])
def test_ctrl_c_is_not_lost_in_a_destructor(store, monkeypatch, dropped, new_children):
    real = Workers.cancel
    loader = fst.torch.loader(store, 16, num_workers=1)
    held = [iter(loader)] if dropped == "pass" else [loader]
    next(held[0]) if dropped == "pass" else list(loader)
    del loader

    def interrupted(self):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        real(self)

    monkeypatch.setattr(Workers, "cancel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        held.clear()
        time.sleep(0.01)
    assert not our_threads()
    assert not new_children()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_forked_child_goes_on_with_its_parents_pass(store, workers):
    with fst.torch.loader(store, 16, num_workers=workers, **SMALL) as loader:
        whole = rows_of(loader)
        loader.set_epoch(0)
        batches = iter(loader)
        next(batches)

        def child():
            assert rows_of(batches) == whole[16:]
            loader.close()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert rows_of(batches) == whole[16:]
