"""Writing a column of strings anew is one atomic change, wherever it is stopped.

Each step gets one kind of fault. With CRASH_TRIALS set, it gets every kind.
"""

import contextlib
import errno
import os

import numpy as np
import pytest
from safety import faults
from safety.jobs import LAYOUT, MEMORY, Append, Job, contents, name_of, plain
from safety.test_crashes import Trials

import featurestore as fst
from featurestore._write import chunking

SHORT, LONG = 9, 5


@pytest.fixture(autouse=True)
def small_chunks(small_shards, monkeypatch):
    """Four strings of 800 bytes are then too many for a chunk."""
    monkeypatch.setattr(chunking, "_LEAST_EXCESS", 512)


def table(start, stop):
    texts = [str(n).ljust(800 * (n >= SHORT - 1)) for n in range(start, stop)]
    return {"n": np.arange(start, stop), "s": np.array(texts, object)}


class Appending(Append):
    before, after = table(0, SHORT - 1), table(0, SHORT + LONG)
    stops, commits = (SHORT, SHORT + LONG - 1, SHORT + LONG), (SHORT + LONG - 1,)

    def prepare(self, path):
        fst.write(path, self.before, **LAYOUT)
        fst.tag(path, "v1")

    def run(self, path, progress):
        with fst.writer(path, mode="a", **LAYOUT) as writer:
            for stop in (stop for stop in self.stops if stop > writer.rows):
                writer.append(table(writer.rows, stop))
                progress.note(writer)
                if stop in self.commits:
                    writer.commit()
                    progress.note(writer)

    def check(self, found, least):
        assert len(found["n"]) >= least
        assert found in [plain(table(0, stop)) for stop in (SHORT - 1, *self.stops)]

    def check_rest(self, path):
        assert contents(fst.open(path, tag="v1")) == plain(self.before)


class AppendingByRenames(Appending):
    exchange = False

    def own_steps(self, targets):
        return range([t.endswith(".fst-finished") for t in targets].index(True), len(targets))[:30]


class Updating(Job):
    before = {"s": table(0, 4)["s"]}  # noqa: RUF012
    after = {"s": np.array([letter * 100_000 for letter in "abcd"], object)}  # noqa: RUF012
    prepare, check_rest = Appending.prepare, Appending.check_rest

    def run(self, path, progress):
        fst.update(path, self.after, rows=slice(4), **MEMORY)

    def own_steps(self, targets):
        """The steps are those of any update, so a sample will do."""
        return range(0, len(targets), 4)


def chunk_rows(path):
    return fst.open(path)._view.spec("s").values.chunk_rows


@pytest.mark.parametrize("job", [Appending(), AppendingByRenames(), Updating()], ids=name_of)
def test_a_fault_at_every_step(job, scratch):
    trials = Trials(job, scratch)
    rechunked = chunk_rows(trials.path)
    trials.reset()
    assert rechunked < chunk_rows(trials.path)
    for turn in range(3 if os.getenv("CRASH_TRIALS") else 1):
        for step in trials.steps(skip=None if os.getenv("CRASH_TRIALS") else "fsync"):
            least = None
            if (step + turn) % 3 == 0:
                hook = faults.AtCall(step, faults.kill)
                assert faults.was_killed(faults.start(lambda hook=hook: trials.run(hook)))
            elif (step + turn) % 3 == 1:
                with pytest.raises(KeyboardInterrupt):
                    trials.run(faults.AtCall(step, faults.ctrl_c))
                least = trials.progress.appended
            else:
                with contextlib.suppress(fst.FeatureStoreError):
                    trials.run(faults.AtCall(step, faults.fail(errno.EIO)))
            trials.assert_unlocked()
            trials.examine(f"call {step}", least)


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_writer_goes_on_after_ctrl_c_in_the_swap(scratch, mode):
    """The links of the interrupted attempt are out of date once more rows have come."""
    stop = SHORT + LONG
    for step in range(0, 1000, 5):
        path, hook = scratch / f"{step}.zarr", faults.AtCall(step, faults.ctrl_c)
        with faults.intercepted(faults.unhindered, exchange=step % 2):
            fst.write(path, table(0, 1), **LAYOUT)
            with fst.writer(path, mode=mode, **LAYOUT) as writer:
                writer.append(table(writer.rows, SHORT - 1))
                writer.commit()
                # `writer.append` would commit by itself, having filled a shard.
                writer._shared.transaction.append(table(SHORT - 1, stop - 1))
                with contextlib.suppress(KeyboardInterrupt), faults.intercepted(hook):
                    writer.commit()
                writer.append(table(stop - 1, stop))
        assert contents(fst.open(path)) == plain(table(0, stop))
        assert [name for name in os.listdir(scratch) if ".zarr.fst" in name] == []
        if hook.calls <= step:
            break
    assert step > 30
