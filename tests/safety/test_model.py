"""Any sequence of writes, crashes and reads agrees with a model made of NumPy arrays."""

import os
import pickle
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
from oracles import plain_split
from safety import faults
from safety.jobs import LAYOUT, MEMORY, Progress, assert_tidy, contents, plain, rows, zarr_contents

import featurestore as fst

NAMES = st.sampled_from(["x", "r", "s"])
# Which of the three kinds of values each column has. Renaming permutes them.
KINDS = {name: name for name in "xrs"}
writing = precondition(lambda self: self.writer is not None)
idle = precondition(lambda self: self.writer is None)


class Machine(RuleBasedStateMachine):
    """The model is an object array for each column. No value is ever written twice."""

    def __init__(self, folder):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=folder), "store")
        self.writer, self.version, self.views = None, 0, []
        self.model, self.kinds, self.attrs, self.tags = {}, dict(KINDS), {}, {}
        # Each row's id; the ids of each generation; and whether the last of those has ended.
        self.ids, self.generations, self.ended, self.tagged_ids = [], [], True, {}
        fst.write(self.path, self.extend(2, "xrs"), ragged=["r"], **LAYOUT)
        self.number_new_rows(ends=True)

    def fresh(self, count, names):
        self.version += 1
        return {name: rows(0, count, self.version)[self.kinds[name]] for name in names}

    def extend(self, count, names=None):
        batch = self.fresh(count, names or self.model)
        self.model = {n: np.append(self.model.get(n, []), boxed(v)) for n, v in batch.items()}
        return batch

    def with_new_rows(self, count):
        """Return the ids and generations once the store has grown to `count` rows."""
        born = self.generations[-1].stop if self.generations else 0
        new = range(born, born + count - len(self.ids))
        if new and not self.ended:
            return [*self.ids, *new], [
                *self.generations[:-1],
                range(self.generations[-1][0], new.stop),
            ]
        return [*self.ids, *new], [*self.generations, *[new] * bool(new)]

    def number_new_rows(self, *, ends):
        ended = ends or (self.ended and self.count == len(self.ids))
        (self.ids, self.generations), self.ended = self.with_new_rows(self.count), ended

    @property
    def count(self):
        return len(next(iter(self.model.values())))

    @property
    def key(self):
        return next((name for name in self.model if self.kinds[name] == "s"), None)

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
        self.number_new_rows(ends=True)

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
        self.number_new_rows(ends=fst.open(self.path).complete)

    @idle
    @rule(name=NAMES)
    def add(self, name):
        values = self.fresh(self.count, [name])
        ragged = [name] if self.kinds[name] == "r" else []
        fst.add_columns(self.path, values, overwrite=True, ragged=ragged, **LAYOUT)
        self.model[name] = boxed(values[name])
        self.forget([name])

    @precondition(lambda self: self.writer is None and len(self.model) > 1)
    @rule(data=st.data())
    def drop(self, data):
        name = data.draw(st.sampled_from(sorted(self.model)))
        fst.drop_columns(self.path, name)
        del self.model[name]
        self.forget([name])

    def some_rows(self, data, most):
        return data.draw(st.lists(st.integers(0, self.count - 1), unique=True, max_size=most))

    @idle
    @rule(data=st.data())
    def update(self, data):
        names = data.draw(st.lists(st.sampled_from(sorted(self.model)), unique=True, min_size=1))
        positions = self.some_rows(data, 5)
        values = self.fresh(len(positions), names)
        fst.update(self.path, values, rows=positions, **MEMORY)
        self.assign(positions, values)
        self.forget(names)

    @precondition(lambda self: self.writer is None and self.key and len(self.model) > 1)
    @rule(data=st.data(), more=st.integers(0, 10))
    def upsert(self, data, more):
        known = self.some_rows(data, 3)
        positions = [*known, *range(self.count, self.count + more)]
        values = self.fresh(len(positions), self.model)
        values[self.key] = np.append(self.model[self.key][known], values[self.key][len(known) :])
        fst.update(self.path, values, on=self.key, insert=True, **MEMORY)
        self.model = {name: np.append(old, [None] * more) for name, old in self.model.items()}
        self.assign(positions, values)
        self.number_new_rows(ends=fst.open(self.path).complete)
        self.forget(self.model)

    @precondition(lambda self: self.writer is None and self.key)
    @rule(data=st.data())
    def join(self, data):
        name, positions = next(n for n, kind in self.kinds.items() if kind == "x"), [0]
        positions += [row for row in self.some_rows(data, 3) if row]
        values = self.fresh(len(positions), [name])
        keys = {self.key: self.model[self.key][positions]}
        fst.add_columns(
            self.path, keys | values, on=self.key, fill={name: -1}, overwrite=True, **LAYOUT
        )
        self.model[name] = boxed(np.full((self.count, 32), -1.0))
        self.assign(positions, values)
        self.forget([name])

    def assign(self, positions, values):
        for name, new in values.items():
            self.model[name] = self.model[name].copy()
            self.model[name][positions] = boxed(new)

    @idle
    @rule(data=st.data(), as_mask=st.booleans())
    def delete(self, data, as_mask):
        positions = self.some_rows(data, min(self.count - 1, 9))
        mask = np.isin(np.arange(self.count), positions)
        fst.delete(self.path, mask if as_mask else positions, **MEMORY)
        self.model = {name: values[~mask] for name, values in self.model.items()}
        self.ids = np.array(self.ids)[~mask].tolist()
        self.forget(self.model)

    @idle
    @rule(order=st.permutations("xrs"))
    def rename(self, order):
        names = dict(zip("xrs", order, strict=True))
        fst.rename_columns(self.path, {name: names[name] for name in self.model})
        self.forget(self.model)
        self.model = {names[name]: values for name, values in self.model.items()}
        self.kinds = {names[name]: kind for name, kind in self.kinds.items()}

    @idle
    @rule(name=NAMES, value=st.integers(0, 9))
    def update_attrs(self, name, value):
        self.attrs = self.attrs | {name: value}
        assert fst.update_attrs(self.path, {name: value}).attrs == self.attrs

    @idle
    @rule(name=st.sampled_from("cab"))
    def tag_or_untag(self, name):
        if self.tags.pop(name, None):
            fst.untag(self.path, name)
            return
        fst.tag(self.path, name)
        opened = pickle.dumps(fst.open(self.path, tag=name))
        self.tags[name] = opened, dict(self.model), self.kinds, self.attrs
        self.tagged_ids[name] = self.ids, self.generations, self.ended

    @precondition(lambda self: self.writer is None and self.tags)
    @rule(data=st.data())
    def restore(self, data):
        fst.restore(self.path, name := data.draw(st.sampled_from(sorted(self.tags))))
        _, model, self.kinds, self.attrs = self.tags[name]
        self.model = dict(model)
        self.ids, self.generations, self.ended = self.tagged_ids[name]
        self.forget("xrs")

    @idle
    @rule(count=st.integers(1, 19))
    def replace(self, count):
        self.model, self.kinds, self.attrs = {}, dict(KINDS), {}
        fst.write(self.path, self.extend(count, "xrs"), mode="w", ragged=["r"], **LAYOUT)
        self.ids, self.generations, self.ended = [], [], True
        self.number_new_rows(ends=True)
        self.forget("xrs")

    def forget(self, names):
        for _, _, lost in self.views:
            lost.update(names)

    @rule(data=st.data())
    def view(self, data):
        store = fst.open(self.path)
        picks = st.lists(st.integers(0, len(store) - 1), max_size=6) | st.slices(len(store))
        key = data.draw(picks)
        opened = pickle.loads(pickle.dumps(store.take(key)))
        self.views = [*self.views[-2:], (opened, self.expected(slice(len(store))), set())]
        whole = self.views[-1][1]
        for name, values in whole.items():
            whole[name] = values[key] if isinstance(key, slice) else [values[i] for i in key]

    @rule()
    def read_old_views(self):
        for view, expected, lost in self.views:
            for name in view.columns:
                try:
                    # Single rows come through the cache, and batches do not.
                    if len(view):
                        assert np.asarray(view[name][-1]).tolist() == expected[name][-1]
                    batches = [plain(batch)[name] for batch in view.select(name).batches(5)]
                    assert [row for batch in batches for row in batch] == expected[name]
                except fst.StaleStoreError:
                    assert name in lost

    @invariant()
    def holds_the_committed_rows(self):
        count = self.count if self.writer is None else self.writer.committed_rows
        assert contents(store := fst.open(self.path)) == self.expected(slice(count))
        assert (store.attrs, store.tags) == (self.attrs, tuple(self.tags))
        assert np.asarray(store[(name := store.columns[0])][0]).tolist() == self.model[name][0]

    @invariant()
    def every_row_is_in_its_part(self):
        store = fst.open(self.path)
        ids, generations = self.with_new_rows(len(store))
        expected = plain_split(generations, [0.5, 0.25, 0.25])
        for number, part in enumerate(store.split([0.5, 0.25, 0.25])):
            assert part.indices.tolist() == [n for n, i in enumerate(ids) if expected[i] == number]

    @invariant()
    def tags_hold_what_they_did(self):
        for opened, model, _, _ in self.tags.values():
            assert contents(pickle.loads(opened)) == {n: v.tolist() for n, v in model.items()}

    def teardown(self):
        if self.writer is not None:
            self.close()
        fst.open(self.path).verify()
        assert zarr_contents(self.path) == self.expected(slice(None))
        for name, (_, model, _, attrs) in self.tags.items():
            assert fst.open(self.path, tag=name).attrs == attrs
            found = zarr_contents(self.path / ".fst-tags" / name)
            assert found == {n: values.tolist() for n, values in model.items()}
        fst.writer(self.path, mode="a").close()
        assert_tidy(self.path)
        shutil.rmtree(self.path.parent)


def boxed(values):
    """Return rows as a flat array of Python objects."""
    return np.fromiter(plain({"": values})[""], object, len(values))


def test_the_store_agrees_with_a_model(scratch, small_shards):
    options = settings(max_examples=int(os.getenv("CRASH_TRIALS", "20")), stateful_step_count=30)
    run_state_machine_as_test(lambda: Machine(scratch), settings=options)
