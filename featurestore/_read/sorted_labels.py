"""Finding the labels by which rows are sorted, so that a shuffle can be made fair to them.

All of the stores' columns are looked at, and not only those that are read, so that the features
come in the same order with their labels as without.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from featurestore._base.rows import Array, Indices, dense
from featurestore._errors import CorruptStoreError, StaleStoreError
from featurestore._format.schema import TEXT, ColumnSpec
from featurestore._plan.budget import scan_batch_bytes
from featurestore._plan.fairness import (
    Yardstick,
    is_clustered,
    neighbors,
    quantile_edges,
    random_rows,
    shortened,
)
from featurestore._plan.hashing import derive, mix
from featurestore._plan.items import POSITION, ROW, ItemSnapshot, is_repeated
from featurestore._plan.plan import Plan
from featurestore._plan.view import View
from featurestore._read.rows import read

# A target may be one-hot. Another column is a label only as a number, a name or some tags.
_TARGET_ITEMS, _LABEL_BYTES = 8192, 1024
_MOST_COLUMNS = 32
# With distinct values in more than this share of the rows, a column has no classes.
_DISTINCT_SHARE = 0.9
# A column that is not read, and has more classes than this, is taken for the ids of groups.
_MOST_CLASSES, _CLASS_SAMPLE_ROWS = 50_000, 4096


@dataclass(frozen=True)
class Candidate:
    """Values that could be labels. `rows_at` gives them at positions, and `empty` is no rows."""

    rows_at: Callable[[Indices], Array]
    empty: Array
    memory: int
    # Whether it is known to be a learner's `y`.
    is_target: bool = False
    # The view that holds them, whose stored order is the cheapest to read them in.
    view: View | None = None

    @classmethod
    def column(cls, view: View, name: str, memory: int, *, is_target: bool = False) -> Self:
        column = replace(view, columns=(name,))
        spec = column.spec(name).values
        empty = np.empty((0, *spec.row_shape), spec.dtype)
        return cls(lambda at: dense(read(column, at)[name]), empty, memory, is_target, column)

    def numbers(self, positions: Indices) -> Array:
        """Return one number for each row, which is equal for equal rows."""
        flat = positions.ravel()
        order = np.argsort(flat if self.view is None else self.view.rows.at(flat), kind="stable")
        item_bytes = _LABEL_BYTES if self.empty.dtype == object else 16
        step = max(scan_batch_bytes(self.memory) // (item_bytes * self._items), 1)
        blocks = np.split(flat[order], range(step, len(flat), step))
        numbers = np.concatenate([_as_numbers(self.rows_at(block)) for block in blocks])
        numbers[order] = numbers.copy()
        return numbers.reshape(positions.shape)

    def yardstick(
        self, groups: Indices, rows: int, unrepeated: Array | None = None
    ) -> Yardstick | None:
        """Return its measure, if these groups of neighbouring rows show it to be a sorted label.

        Where the rows repeat their parents' values, `unrepeated` is a sample of those.
        """
        if self.empty.dtype.kind not in "biufOUT" or not 0 < self._items <= _TARGET_ITEMS:
            return None
        sample, kind = self.numbers(groups), self.empty.dtype.kind
        values = sample if unrepeated is None else unrepeated
        is_distinct = len(np.unique(values)) > _DISTINCT_SHARE * values.size
        has_fractions = kind == "f" and self._items == 1 and (np.floor(values) < values).any()
        if not (is_distinct or has_fractions):
            return Yardstick(self.numbers, rows) if is_clustered(sample) else None
        # Distinct integers or names are ids, unless a learner is to predict them.
        if kind != "f" and not (self.is_target and kind in "iu"):
            return None
        classes = quantile_edges(values).searchsorted
        if not is_clustered(classes(sample)):
            return None
        return Yardstick(lambda positions: classes(self.numbers(positions)), rows)

    @property
    def _items(self) -> int:
        return math.prod(self.empty.shape[1:])


def made_fair(plan: Plan, target: str | Array | None = None, *, ranks: int = 1) -> Plan:
    """Return the plan, with shorter runs if labels need them. `target` is a learner's `y`."""
    # A copy is asked, or what it caches would be sent with a dask graph.
    trial, memory = replace(plan), plan.order.memory
    if not (plan.order.shuffle and plan.rows) or trial.windows == 1 or trial.usual_run == 1:
        return plan
    indices = neighbors(plan.rows)
    groups = trial.stored_order.positions(indices.ravel()).reshape(indices.shape)
    labels = []
    if isinstance(target, np.ndarray):
        given = Candidate(target.__getitem__, target[:0], memory, is_target=True)
        labels.append(given.yardstick(groups, plan.rows))
    name = target if isinstance(target, str) else None
    for column in _label_columns(plan.view, name):
        with _unless_unreadable(ranks):
            labels.append(_column_yardstick(plan, column, groups, is_target=column == name))
    short_run = stages = 0
    with _unless_unreadable(ranks):
        short_run, stages = shortened(trial, list(filter(None, labels)))
    return replace(plan, short_run=short_run, stages=stages)


@contextlib.contextmanager
def _unless_unreadable(ranks: int) -> Iterator[None]:
    """Leave a damaged or replaced column for its own read to report, as the others are readable."""
    try:
        yield
    except CorruptStoreError as error:
        # Another rank may have sampled it before it was replaced, and would shuffle otherwise.
        if ranks > 1 and isinstance(error, StaleStoreError):
            raise


def _column_yardstick(
    plan: Plan, name: str, groups: Indices, *, is_target: bool
) -> Yardstick | None:
    view, memory, first = plan.view, plan.order.memory, plan.view.snapshots[0]
    column, unrepeated = Candidate.column(view, name, memory, is_target=is_target), None
    if isinstance(first, ItemSnapshot) and is_repeated(view, name) and first.stored.rows:
        parent = Candidate.column(View.of(first.stored), name, memory)
        unrepeated = parent.numbers(neighbors(first.stored.rows))
    yardstick = column.yardstick(groups, plan.rows, unrepeated)
    if yardstick and name not in (*view.columns, "y") and column.empty.dtype.kind != "f":
        sample = column.numbers(random_rows(plan.rows, _CLASS_SAMPLE_ROWS))
        # As in the birthday problem, repeats are about the pairs divided by the classes.
        if len(sample) - len(np.unique(sample)) < len(sample) ** 2 / 2 / _MOST_CLASSES:
            return None
    return yardstick


def _label_columns(view: View, target: str | None) -> list[str]:
    """Return the columns of the stores that could be labels, the likeliest first."""

    def could_be_label(spec: ColumnSpec) -> bool:
        if spec.is_ragged:
            return False
        if spec.name in (target, "y"):
            return spec.dtype.kind != "O" or spec.row_bytes <= _LABEL_BYTES
        is_scalar = spec.values.row_items == 1 and spec.dtype.kind == "f"
        is_code = spec.dtype.kind in "biu" or spec.values.data_type == TEXT
        is_id = spec.name in ("id", ROW, POSITION)
        return (is_scalar or is_code) and spec.row_bytes <= _LABEL_BYTES and not is_id

    def is_everywhere(spec: ColumnSpec) -> bool:
        others = (snapshot.by_name.get(spec.name) for snapshot in view.snapshots)
        return all(other and other.describe() == spec.describe() for other in others)

    specs = sorted(
        filter(could_be_label, view.snapshots[0].columns),
        key=lambda c: (
            c.name not in (target, "y"),
            c.dtype.kind == "f",
            c.name not in view.columns,
        ),
    )
    return sorted(spec.name for spec in specs[:_MOST_COLUMNS] if is_everywhere(spec))


def _as_numbers(rows: Array) -> Array:
    if rows.dtype.kind in "OUT":
        rows = np.fromiter(map(hash, rows.ravel().tolist()), np.int64).reshape(rows.shape)
    if rows.size == len(rows):
        return rows.ravel()
    # A random projection keeps equal rows equal, and near ones near.
    flat = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        numbers: Array = (flat * (mix(np.arange(flat.shape[1]), derive("labels")) / 2**64)).sum(1)
    return numbers
