"""Every job, stopped at every step in every way, leaves a sound store and can be resumed.

For a longer run of kills at random moments:

    CRASH_TRIALS=200 pytest tests/safety/test_crashes.py -k random_moments
"""

import contextlib
import errno
import gc
import os
import random
import shutil
import signal
import time

import pytest
from oracles import our_threads
from safety import faults
from safety.jobs import (
    JOBS,
    LAYOUT,
    Append,
    Progress,
    Write,
    assert_tidy,
    contents,
    listing,
    name_of,
    plain,
    rows,
    zarr_contents,
)

import featurestore as fst
from featurestore._write import appender, transaction

pytestmark = pytest.mark.usefixtures("small_shards")
each_job = pytest.mark.parametrize("job", JOBS, ids=name_of)

# Runs write the same bytes each time, so many faults leave a state that has been examined before.
_read_by_zarr, _resumed = set(), set()


def splits_of(path):
    """Return enough splits to tell a store's ids and generations."""
    with contextlib.suppress(FileNotFoundError):
        store = fst.open(path)
        return [store.split([0.5, 0.5], seed=seed)[0].indices.tolist() for seed in range(3)]


class Trials:
    def __init__(self, job, folder):
        self.job, self.path = job, folder / "work" / "store.zarr"
        self._start = folder / "start"
        self._start.mkdir()
        with faults.repeatable_ids(), self.disk():
            job.prepare(self._start / self.path.name)
        self.reset()
        self._splits_before = splits_of(self.path)
        self.run()
        self._splits_after = splits_of(self.path)

    def disk(self, hook=faults.unhindered):
        return faults.intercepted(hook, exchange=self.job.exchange)

    def reset(self):
        shutil.rmtree(self.path.parent, ignore_errors=True)
        shutil.copytree(self._start, self.path.parent, copy_function=shutil.copyfile)
        self.progress = Progress()

    def run(self, hook=faults.unhindered):
        with faults.repeatable_ids(seed=1), self.disk(hook):
            self.job.run(self.path, self.progress)

    def steps(self, skip=None):
        """Yield the number of each call that an unbroken run makes, with the store reset."""
        calls = []
        self.reset()
        self.run(lambda name, call, args: (calls.append((name, str(args[0]))), call())[1])
        steps = self.job.own_steps([target for _, target in calls])
        assert len(steps) >= self.job.least_steps
        for step in steps:
            if calls[step][0] != skip:
                self.reset()
                yield step

    def examine(self, where, least=None):
        try:
            self._examine(self.progress.committed if least is None else least)
        except BaseException as error:
            error.add_note(f"The job was stopped at {where}.")
            raise

    def _examine(self, least):
        job, path, found = self.job, self.path, None
        with contextlib.suppress(FileNotFoundError):
            found = contents(fst.open(path))
        job.check(found, least)
        job.check_rest(path)
        if found and found == plain(job.after):
            assert splits_of(path) == self._splits_after
        elif found and job.before and found == plain(job.before):
            assert splits_of(path) == self._splits_before

        state = frozenset(listing(path.parent).items())
        ours = f"{path.name}/"
        shown = frozenset(i for i in state if i[0].startswith(ours) and ".fst-draft" not in i[0])
        if shown and (name_of(job), hash(shown)) not in _read_by_zarr:
            # While a swap is under way, we already read the new store and plain zarr the old.
            waiting = os.path.exists(f"{path}.fst-swap/.fst-finished")
            assert zarr_contents(path) == (plain(job.before) if waiting else found)
            _read_by_zarr.add((name_of(job), hash(shown)))
        if (name_of(job), hash(state)) not in _resumed:
            with self.disk():
                job.resume(path)
                fst.writer(path, mode="a").close()
            store = fst.open(path)
            assert store.complete
            assert contents(store) == plain(job.after)
            assert splits_of(path) == self._splits_after
            store.verify()
            job.check_rest(path)
            assert_tidy(path)
            _resumed.add((name_of(job), hash(state)))

    def assert_unlocked(self):
        with open(self.path.parent / f".{self.path.name}.lock", "a") as file:
            fcntl = pytest.importorskip("fcntl")
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.fixture
def trials(job, scratch):
    return Trials(job, scratch)


@each_job
def test_sigkill_at_every_step(trials):
    # To a kill, the moments before and after an fsync are one.
    for step in trials.steps(skip="fsync"):
        hook = faults.AtCall(step, faults.kill)
        assert faults.was_killed(faults.start(lambda hook=hook: trials.run(hook)))
        trials.examine(f"call {step}")


@each_job
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=["full", "bad"])
def test_io_error_at_every_step(trials, code):
    """A disk that fills up stays full. A bad one fails once, which tempts a writer to go on."""
    full = code == errno.ENOSPC
    for step in trials.steps(skip="fsync" if full else None):
        failure = None
        try:
            trials.run(faults.AtCall(step, faults.fill_disk if full else faults.fail(code), full))
        except fst.FeatureStoreError as error:
            failure = error
            assert error.errno == code
            assert str(trials.path) in str(error)
        if failure is None:  # Only the clearing up failed.
            assert contents(fst.open(trials.path)) == plain(trials.job.after)
        trials.assert_unlocked()
        trials.examine(f"call {step}")


@each_job
def test_ctrl_c_at_every_step(trials):
    for step in trials.steps():
        # A notebook keeps the traceback, and with it every object that the writer had.
        with pytest.raises(KeyboardInterrupt) as kept:
            trials.run(faults.AtCall(step, faults.ctrl_c))
        trials.assert_unlocked()
        trials.examine(f"call {step}", least=trials.progress.appended)
        del kept


@each_job
def test_ctrl_c_at_arbitrary_lines(trials):
    def interrupt():
        raise KeyboardInterrupt

    trials.reset()
    trials.run()
    trials.reset()
    with faults.at_line(0, None) as lines:
        trials.run()
    for line in random.Random(0).sample(range(1, lines[0]), int(os.getenv("CRASH_TRIALS", "12"))):
        trials.reset()
        # Python drops an exception that is raised in a finalizer, so the job may also finish.
        with contextlib.suppress(KeyboardInterrupt), faults.at_line(line, interrupt):
            trials.run()
        try:
            trials.assert_unlocked()
        except BlockingIOError:
            gc.collect()  # It came between taking the lock and entering the `with` block.
        trials.examine(f"line {line}", least=trials.progress.appended)


class PackedWrite(Write):
    after = {"x": rows(0, 27)["x"]}  # noqa: RUF012

    def run(self, path, progress):
        fst.write(path, self.after, compression="packed", **LAYOUT)


@pytest.mark.parametrize("job", [PackedWrite()], ids=name_of)
def test_faults_while_shards_are_published_in_the_background(trials, each_decoder, monkeypatch):
    """The two threads' calls come in any order, so the steps take turns at the faults."""
    monkeypatch.setattr(transaction, "BACKGROUND_BYTES", 0)
    for step in trials.steps():
        if step % 3 == 0:
            hook = faults.AtCall(step, faults.kill)
            assert faults.was_killed(faults.start(lambda hook=hook: trials.run(hook)))
        elif step % 3 == 1:
            with pytest.raises(KeyboardInterrupt):
                trials.run(faults.AtCall(step, faults.ctrl_c))
        else:
            with contextlib.suppress(fst.FeatureStoreError):
                trials.run(faults.AtCall(step, faults.fail(errno.EIO)))
        assert not our_threads()
        trials.assert_unlocked()
        trials.examine(f"call {step}")


def test_an_abort_waits_for_the_shard_that_is_being_published(path, monkeypatch):
    """Ctrl-C comes just as the write was about to wait for that shard itself."""
    publish_full = appender.Appender.publish_full

    def slowly(self):
        time.sleep(0.3)
        return publish_full(self)

    def ctrl_c():
        raise KeyboardInterrupt

    monkeypatch.setattr(transaction, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(transaction, "defer_interrupts", ctrl_c)
    monkeypatch.setattr(appender.Appender, "publish_full", slowly)
    with pytest.raises(KeyboardInterrupt):
        fst.write(path, iter([PackedWrite.after]), **LAYOUT)
    assert not our_threads()
    assert not path.exists()


class LongAppend(Append):
    after = rows(0, 90)
    stops, commits = (*range(11, 90, 7), 90), range(11, 90, 21)


def test_sigkill_at_random_moments(tmp_path):
    """Nothing is intercepted: another process sends the signal, and fsync is real."""
    jobs, chance = [*JOBS, *[LongAppend()] * 6], random.Random(0)
    prepared, kills = {}, 0
    while kills < int(os.getenv("CRASH_TRIALS", "10")):
        job = chance.choice([job for job in jobs if job.exchange])

        def run(job=job):
            prepared[job][0].reset()
            return faults.start(lambda: job.run(prepared[job][0].path, prepared[job][0].progress))

        if job not in prepared:
            (folder := tmp_path / name_of(job)).mkdir()
            prepared[job] = [Trials(job, folder)]
            pid, began = run(), time.monotonic()
            assert not faults.was_killed(pid)
            prepared[job].append(time.monotonic() - began)
        trials, seconds = prepared[job]
        pid = run()
        time.sleep(delay := chance.uniform(0, seconds))
        os.kill(pid, signal.SIGKILL)
        kills += faults.was_killed(pid)
        trials.examine(f"{delay:.4f} s into {name_of(job)}")
    for job in prepared:
        shutil.rmtree(tmp_path / name_of(job))
