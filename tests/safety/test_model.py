"""Any sequence of writes, crashes and reads agrees with a model made of NumPy arrays."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safety import faults
from safety.jobs import LAYOUT, Progress, contents, plain, rows, zarr_contents

import featurestore as fst

NAMES = st.sampled_from(["x", "r", "s"])
writing = precondition(lambda self: self.writer is not None)
idle = precondition(lambda self: self.writer is None)


class Machine(RuleBasedStateMachine):
    """The model is an object array for each column. No value is ever written twice."""

    def __init__(self, folder):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=folder), "store")
        self.writer, self.version, self.views = None, 0, []
        self.model = {}
        fst.write(self.path, self.extend(2, "xrs"), ragged=["r"], **LAYOUT)

    def fresh(self, count, names):
        self.version += 1
        return {name: rows(0, count, self.version)[name] for name in names}

    def extend(self, count, names=None):
        batch = self.fresh(count, names or self.model)
        self.model = {n: np.append(self.model.get(n, []), boxed(v)) for n, v in batch.items()}
        return batch

    @property
    def count(self):
        return len(next(iter(self.model.values())))

    def expected(self, positions):
        return {name: values[positions].tolist() for name, values in self.model.items()}

    @idle
    @rule(memory=st.sampled_from([4096, "1MB"]))
    def reopen(self, memory):
        self.writer = fst.writer(self.path, mode="a", memory=memory)
        assert self.writer.committed_rows == self.count

    @writing
    @rule(count=st.integers(0, 19))
    def append(self, count):
        self.writer.append(self.extend(count))

    @writing
    @rule(count=st.integers(1, 19))
    def append_in_vain(self, count):
        """The last column is refused, after the others have been written."""
        batch = self.fresh(count, self.model)
        last = list(batch)[-1]
        try:
            self.writer.append(batch | {last: [np.ones((1, 3))] * count})
        except fst.SchemaError:
            return
        raise AssertionError("the batch was taken")

    @writing
    @rule()
    def commit(self):
        self.writer.commit()
        assert self.writer.committed_rows == self.count

    @writing
    @rule()
    def close(self):
        self.writer.close()
        self.writer = None

    @rule(counts=st.lists(st.integers(1, 12), min_size=1, max_size=3), step=st.integers(0, 250))
    def crash(self, counts, step):
        if self.writer is not None:
            self.close()
        progress, before = Progress(), self.count
        batches = [self.extend(count) for count in counts]

        def write():
            with faults.intercepted(faults.AtCall(step, faults.kill)):
                writer = fst.writer(self.path, mode="a", **LAYOUT)
                for batch in batches:
                    writer.append(batch)
                    progress.note(writer)
                writer.close()

        faults.was_killed(faults.start(write))
        kept = len(fst.open(self.path))
        assert kept >= progress.committed
        assert kept in np.cumsum([before, *counts])
        self.model = {name: values[:kept] for name, values in self.model.items()}

    @idle
    @rule(name=NAMES)
    def add(self, name):
        values = self.fresh(self.count, [name])
        fst.add_columns(self.path, values, overwrite=True, ragged={"r"} & {name}, **LAYOUT)
        self.model[name] = boxed(values[name])
        self.forget(name)

    @precondition(lambda self: self.writer is None and len(self.model) > 1)
    @rule(data=st.data())
    def drop(self, data):
        name = data.draw(st.sampled_from(sorted(self.model)))
        fst.drop_columns(self.path, name)
        del self.model[name]
        self.forget(name)

    def forget(self, name):
        for _, _, lost in self.views:
            lost.add(name)

    @rule(data=st.data())
    def view(self, data):
        store = fst.open(self.path)
        picks = st.lists(st.integers(0, len(store) - 1), max_size=6) | st.slices(len(store))
        key = data.draw(picks)
        self.views = [*self.views[-2:], (store.take(key), self.expected(slice(len(store))), set())]
        whole = self.views[-1][1]
        for name, values in whole.items():
            whole[name] = values[key] if isinstance(key, slice) else [values[i] for i in key]

    @rule()
    def read_old_views(self):
        for view, expected, lost in self.views:
            for name in view.columns:
                try:
                    batches = [plain(batch)[name] for batch in view.select(name).batches(5)]
                    assert [row for batch in batches for row in batch] == expected[name]
                except fst.CorruptStoreError:
                    assert name in lost

    @invariant()
    def holds_the_committed_rows(self):
        count = self.count if self.writer is None else self.writer.committed_rows
        assert contents(fst.open(self.path)) == self.expected(slice(count))

    def teardown(self):
        if self.writer is not None:
            self.close()
        fst.open(self.path).verify()
        assert zarr_contents(self.path) == self.expected(slice(None))
        shutil.rmtree(self.path.parent)


def boxed(values):
    """Return rows as a flat array of Python objects."""
    return np.fromiter(plain({"": values})[""], object, len(values))


def test_the_store_agrees_with_a_model(scratch, small_shards):
    options = settings(max_examples=20, stateful_step_count=20)
    run_state_machine_as_test(lambda: Machine(scratch), settings=options)
