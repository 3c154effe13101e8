"""The lock, the timer, and the ends that a writer can come to."""

import errno
import fcntl
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracles import our_threads, wait_until
from safety import faults
from safety.jobs import (
    JOBS,
    OPTIONS,
    Progress,
    assert_tidy,
    contents,
    listing,
    name_of,
    plain,
    rows,
)

import featurestore as fst
from featurestore._write import transaction

pytestmark = pytest.mark.usefixtures("small_shards")


def assert_locked_out(path, message):
    before = listing(path.parent)
    for change in (
        *(lambda mode=mode: fst.writer(path, mode=mode) for mode in "xaw"),
        lambda: fst.write(path, rows(0, 1), mode="a"),
        lambda: fst.add_columns(path, {"z": np.arange(3)}),
        lambda: fst.drop_columns(path, "x"),
        lambda: fst.delete(path, []),
        lambda: fst.tag(path, "v1"),
    ):
        with pytest.raises(fst.StoreLockedError, match=message):
            change()
    assert listing(path.parent) == before


def test_a_second_writer_in_this_process_is_told_so_and_harms_nothing(path, tmp_path):
    with fst.writer(path, **OPTIONS) as writer:
        writer.append(rows(0, 5))
        assert_locked_out(path, "this process")
        (tmp_path / "link").symlink_to(path)
        with pytest.raises(fst.StoreLockedError):
            fst.writer(tmp_path / "link", mode="a")
        faults.in_child(lambda: assert_locked_out(path, "another process"))
        writer.append(rows(5, 9))
    assert contents(fst.open(path)) == plain(rows(0, 9))


def test_the_lock_dies_with_its_process(path):
    fst.write(path, rows(0, 3), **OPTIONS)

    def hold():
        with fst.writer(path, mode="a"):
            os.kill(os.getpid(), signal.SIGSTOP)

    pid = faults.start(hold)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        assert_locked_out(path, "another process.*on one rank")
        assert contents(fst.open(path)) == plain(rows(0, 3))
    finally:
        os.kill(pid, signal.SIGKILL)
    assert faults.was_killed(pid)
    assert contents(fst.write(path, rows(3, 5), mode="a")) == plain(rows(0, 5))


def test_a_forked_child_does_not_keep_the_lock_of_a_killed_writer(path):
    """DataLoader workers often outlive a parent that is killed."""
    waiting, release = os.pipe()
    started, start = os.pipe()

    def write():
        with fst.writer(path):
            faults.start(lambda: (os.close(release), os.write(start, b"."), os.read(waiting, 1)))
            os.read(started, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert faults.was_killed(faults.start(write))
        fst.write(path, rows(0, 3), mode="a", **OPTIONS)
    finally:
        for descriptor in (waiting, release, started, start):
            os.close(descriptor)


def test_a_forked_child_can_neither_use_nor_end_its_parents_writer(path):
    held = [fst.writer(path, **OPTIONS)]
    held[0].append(rows(0, 3))

    def child():
        for call in (lambda: held[0].append(rows(3, 4)), held[0].commit, held[0].close):
            with pytest.raises(ValueError, match="forked"):
                call()
        del call
        held.clear()
        gc.collect()

    faults.in_child(child)
    assert len(fst.open(path)) == 0
    faults.in_child(lambda: assert_locked_out(path, "another process"))
    held[0].close()
    assert contents(fst.open(path)) == plain(rows(0, 3))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_needs_lock_false(path, monkeypatch, code):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(fst.FeatureStoreError, match="lock=False"):
        fst.writer(path)
    assert not path.exists()
    fst.write(path, rows(0, 3), lock=False, **OPTIONS)
    fst.add_columns(path, {"z": np.arange(3)}, lock=False)
    assert contents(fst.drop_columns(path, "z", lock=False)) == plain(rows(0, 3))


def test_rows_are_committed_on_the_timer_without_another_call(path, monkeypatch):
    monkeypatch.setattr(transaction, "COMMIT_SECONDS", 0.2)
    with fst.writer(path, **OPTIONS) as writer:
        for stop in (1, 2):
            writer.commit()
            writer.append(rows(stop - 1, stop))
            wait_until(lambda stop=stop: writer.committed_rows == stop)
            assert contents(fst.open(path)) == plain(rows(0, stop))
        assert not fst.open(path).complete
    assert not our_threads()


def test_a_full_shard_is_committed_and_a_few_rows_are_not(path):
    with fst.writer(path, **OPTIONS) as writer:
        writer.append(rows(0, 3))
        assert (writer.rows, writer.committed_rows, len(fst.open(path))) == (3, 0, 0)
        writer.append(rows(3, 9))
        assert writer.committed_rows == len(fst.open(path)) == 9


def test_a_failure_on_the_timer_is_reported_by_the_next_call(path, monkeypatch):
    failed = threading.Event()

    def hook(name, call, args):
        if threading.current_thread() is threading.main_thread():
            return call()
        failed.set()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(transaction, "COMMIT_SECONDS", 0.2)
    with faults.intercepted(hook):
        writer = fst.writer(path, **OPTIONS)
        while writer.rows == writer.committed_rows:  # A slow append commits by itself.
            writer.append(rows(0, 1))
        assert failed.wait(30)
        for call in (lambda: writer.append(rows(1, 2)), writer.commit, writer.close):
            with pytest.raises(OSError, match="stopped after an I/O error"):
                call()
    assert len(fst.open(path)) == writer.committed_rows == writer.rows - 1
    assert_tidy(path)


def test_an_exception_commits_the_finished_appends(path):
    with pytest.raises(ZeroDivisionError), fst.writer(path, **OPTIONS) as writer:
        writer.append(rows(0, 3))
        raise ZeroDivisionError
    writer.close()
    assert contents(fst.open(path)) == plain(rows(0, 3))
    assert not fst.open(path).complete
    with pytest.raises(ValueError, match="closed"):
        writer.append(rows(3, 4))


def test_a_dropped_writer_keeps_its_rows_and_frees_the_store(path):
    fst.writer(path, **OPTIONS).append(rows(0, 3))
    assert contents(fst.open(path)) == plain(rows(0, 3))
    assert not fst.open(path).complete
    assert not our_threads()
    fst.writer(path, mode="a").close()


def test_a_writer_left_open_at_exit_keeps_its_rows(path):
    script = "import featurestore as f, sys; w = f.writer(sys.argv[1]); w.append(y=range(300_000))"
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert not done.stderr
    assert np.array_equal(fst.open(path)["y"][:], np.arange(300_000))
    assert not fst.open(path).complete


def test_threads_may_share_a_writer(path):
    with fst.writer(path, **OPTIONS) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: (writer.append(rows(n, n + 1)), writer.commit()), range(12)))
    store = fst.open(path)
    assert contents(store.take(np.argsort(store["x"][:, 0]))) == plain(rows(0, 12))


def test_a_writer_can_go_on_after_ctrl_c_at_any_call(scratch):
    """In a notebook the writer outlives the interrupted cell."""
    for step in range(0, 1000, 2):
        hook = faults.AtCall(-1, faults.ctrl_c)
        with faults.intercepted(hook), fst.writer(scratch / str(step), **OPTIONS) as writer:
            writer.append(rows(0, 5))
            hook.step = hook.calls + step
            try:
                writer.append(rows(5, 13, version=1))
                hook.step = -1
                break
            except KeyboardInterrupt:
                kept = writer.rows
                writer.append(rows(kept, 14))
        expected, middle = plain(rows(0, 14)), plain(rows(5, kept, version=1))
        for name, values in expected.items():
            values[5:kept] = middle[name]
        assert kept in (5, 13)
        assert contents(fst.open(scratch / str(step))) == expected
    assert 50 < step < 998


@pytest.mark.parametrize("method", ["commit", "close"])
def test_a_signal_handler_cannot_commit_in_the_middle_of_an_append(path, method):
    def signalled(name, call, args):
        if name == "writev":
            with pytest.raises(ValueError, match=r"sys\.exit"):
                getattr(writer, method)()
        return call()

    with fst.writer(path, **OPTIONS) as writer:
        writer.append(rows(0, 5))
        with faults.intercepted(signalled):
            writer.append(rows(5, 20))
    assert contents(fst.open(path)) == plain(rows(0, 20))


def test_a_refused_first_batch_leaves_nothing_in_the_way(path):
    x = rows(0, 20)["x"]
    with fst.writer(path, precision={"y": "float16"}, chunk_size=512, memory=4096) as writer:
        with pytest.raises(fst.SchemaError, match="overflow"):
            writer.append(x=x, y=np.full(20, 1e9))
        writer.append(x=x[:, 0], y=np.ones(20))
    assert fst.open(path)["x"][:].tolist() == x[:, 0].tolist()
    assert_tidy(path)


@pytest.mark.parametrize("mode", "xaw")
def test_a_write_whose_input_fails_changes_nothing(path, mode):
    def batches():
        yield rows(5, 40)
        raise ZeroDivisionError

    if mode != "x":
        fst.write(path, rows(0, 5), **OPTIONS)
    with pytest.raises(ZeroDivisionError):
        fst.write(path, batches(), mode=mode, **OPTIONS)
    if mode == "x":
        assert not path.exists()
    else:
        assert contents(fst.open(path)) == plain(rows(0, 5))
        assert fst.open(path).complete
        assert_tidy(path)


class Ordering:
    """Follows what a power cut could lose: bytes and names that have not been synced."""

    def __init__(self, path):
        self.path, self.files, self.folders, self.commits = str(path), set(), set(), 0
        self.published = []

    def __call__(self, name, call, args):
        if any(".fst-temp" in str(arg) for arg in args[:2]):
            return call()
        if name in ("writev", "ftruncate"):
            self.files.add(os.fstat(args[0]).st_ino)
        elif name == "fsync":
            self.files.discard(os.fstat(args[0]).st_ino)
            self.folders.discard(os.fstat(args[0]).st_ino)
        elif name in ("replace", "exchange"):
            self._renaming(*args)
        elif name in ("unlink", "rmdir"):
            assert not self.folders, "a deletion could reach the disk before the commit"
        if name in ("replace", "exchange", "link"):
            self.folders.add(os.stat(os.path.dirname(args[1])).st_ino)
        elif name == "mkdir" and not os.path.isdir(args[0]):
            self.folders.add(os.stat(os.path.dirname(args[0])).st_ino)
        return call()

    def _renaming(self, source, target):
        assert os.stat(source).st_ino not in self.files, f"{target} is renamed before its fsync"
        folder, name = os.path.split(target)
        homes = os.path.dirname(self.path), f"{self.path}/.fst-tags"
        is_root = name == "zarr.json" and os.path.dirname(folder) in homes
        if is_root or os.path.isdir(source):
            assert not self.folders, f"{target} could reach the disk before what it refers to"
            self.published.clear()
            self.commits += 1
        else:
            self.published.append(name == "zarr.json")
            assert self.published == sorted(self.published), "metadata comes before a shard"


@pytest.mark.parametrize("job", JOBS, ids=name_of)
def test_everything_is_synced_before_the_rename_that_shows_it(path, job):
    job.prepare(path)
    with faults.intercepted(ordering := Ordering(path), exchange=job.exchange):
        job.run(path, Progress())
    assert ordering.commits or name_of(job) == "Untag"
    assert not ordering.folders, "the call returned before its last rename was durable"


def test_the_advice_to_a_stopped_loop_says_where_to_continue(path):
    with pytest.raises(KeyboardInterrupt), fst.writer(path, **OPTIONS) as writer:
        writer.append(rows(0, 5))
        raise KeyboardInterrupt
    with pytest.raises(FileExistsError, match=r'5 rows.*mode="a".*committed_rows.*twice'):
        fst.writer(path)
