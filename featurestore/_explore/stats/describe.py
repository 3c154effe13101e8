"""Statistics of every feature, in all rows or in those of each class, from one pass."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from featurestore._base.arguments import format_size
from featurestore._base.rows import Array, Batch, Indices, Ragged, dense
from featurestore._compute.matrices import numeric_spec, tiles
from featurestore._compute.moments import Moments
from featurestore._compute.passes import as_matrix, reduce_rows
from featurestore._errors import TooLargeError
from featurestore._explore.frames import as_typed, label_index
from featurestore._plan.budget import class_statistics_bytes
from featurestore._plan.view import View
from featurestore._read.labels import TooManyValuesError, check_labels, count_values, encode_labels

_WINDOW_BYTES = 8 << 20
# Each class in a window costs a merge, so with classes the windows are larger.
_CLASS_WINDOW_BYTES = 32 << 20
_MOMENTS_BYTES = 48
_MOST_CLASSES = 100_000


def describe(view: View, name: str, by: str | None, memory: int, *, progress: bool) -> pd.DataFrame:
    array = numeric_spec(view, name, "describe").values
    levels = [pd.RangeIndex(array.row_items, name="feature")]
    if len(array.row_shape) > 1:
        levels = [pd.RangeIndex(n, name=f"{name}_{i + 1}") for i, n in enumerate(array.row_shape)]
    if by is None:
        view, labels, window = view.select([name]), np.zeros(1), _WINDOW_BYTES
    else:
        labels = _classes(view, by, array.row_items, memory, progress=progress)
        view, window = view.select([name, by]), _CLASS_WINDOW_BYTES
        levels.insert(0, label_index(labels, by))
    empty = functools.partial(_Statistics, name, by, labels, array.row_items)
    size = len(labels) * array.row_items * _MOMENTS_BYTES
    label = "Describing" if progress else None
    columns = reduce_rows(view, empty, size, memory, window=window, label=label).finish()
    index = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0]
    return as_typed(pd.DataFrame(columns, index, copy=False), [*index.names, *labels])


def _classes(view: View, by: str, width: int, memory: int, *, progress: bool) -> Array:
    check_labels(view, by, "by")
    limit = class_statistics_bytes(memory)
    most = min(limit // (max(width, 1) * _MOMENTS_BYTES), _MOST_CLASSES)
    with suppress(TooManyValuesError):
        label = "Finding classes" if progress else None
        return count_values(view, by, memory, most=most, label=label).values
    reason, advice = "which is the most that describe takes", "or by a coarser label"
    if most < _MOST_CLASSES:
        reason = f"whose statistics of {width:,} features would take over {format_size(limit)}"
        advice = "or pass a larger memory="
    raise TooLargeError(
        f"{view.location}: column {by!r} has more than {most:,} classes, {reason}. Describe a view "
        f"of fewer classes, as in store.filter(store[{by!r}].isin(...)), {advice}."
    )


class _Summary(NamedTuple):
    """Of each feature's finite values: their number, bounds, mean and sum of squared deviations.

    The mean is kept as its height above `low`, so that a large offset costs no precision.
    """

    zeros: Array
    low: Array
    high: Array
    finite: Array
    height: Array
    squares: Array

    @classmethod
    def of(cls, tile: Array) -> "_Summary":
        values, missing = tile.astype(np.float64), None
        # NumPy compares float16 slowly, and other narrow types faster than float64.
        quick = values if tile.dtype == np.float16 else tile
        low, high = quick.min(0).astype(np.float64), quick.max(0).astype(np.float64)
        zeros = (quick == 0).sum(0, np.int32).astype(np.int64)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            values[missing := ~np.isfinite(values)] = np.nan
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        values -= low
        moments = Moments.of_columns(values, missing)
        return cls(zeros, low, high, moments.weight, moments.mean, moments.scatter)

    def merged(self, other: "_Summary") -> "_Summary":
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        both = self._above(low) + other._above(low)
        return _Summary(self.zeros + other.zeros, low, high, both.weight, both.mean, both.scatter)

    def _above(self, low: Array) -> Moments:
        # fmax makes 0 of the NaN that a part without values has for `low`.
        return Moments(self.finite, np.fmax(self.low - low, 0) + self.height, self.squares)


class _Statistics:
    """The moments of each class, as matrices of classes by features. Without `by` there is one."""

    def __init__(self, name: str, by: str | None, labels: Array, width: int) -> None:
        self.name, self.by, self.labels, self.width = name, by, labels, width
        self.items = np.zeros(len(labels), np.int64)
        blanks = 0, np.nan, np.nan, 0, 0.0, 0.0
        self.moments = _Summary(*(np.full((len(labels), width), blank) for blank in blanks))

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, batch: Batch, positions: Indices, room: int) -> None:
        rows = batch[self.name]
        items = as_matrix(rows.values if isinstance(rows, Ragged) else rows)
        if self.by is None:
            self.items += len(items)
            for tile in tiles(items, room // 2):
                self._merge_into(slice(1), _Summary.of(tile))
            return
        codes = encode_labels(dense(batch[self.by]).ravel(), self.labels)
        # A narrow ragged column has far more items than its window has room for their numbers.
        step = max(room // 64, 1)
        for start in range(0, len(items), step):
            some = np.arange(start, min(start + step, len(items)))
            if isinstance(rows, Ragged):
                some = rows.bounds[1:].searchsorted(some, "right")
            groups = _equal_groups(codes[some], self._step(room), room // (16 * self.width))
            for classes, members in groups:
                self.items[classes] += len(members)
                tile = items[members + start].reshape(len(members), -1)
                self._merge_into(classes, _Summary.of(tile))

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, other: "_Statistics", room: int) -> None:
        self.items += other.items
        for start in range(0, len(self.labels), step := self._step(room)):
            classes = slice(start, start + step)
            self._merge_into(classes, other._of(classes))

    @np.errstate(over="ignore", invalid="ignore")
    def finish(self) -> dict[str, Array]:
        """Return the columns of the result, which take over the moments' memory."""
        zeros, low, high, finite, height, squares = self.moments
        columns = {
            "mean": np.add(low, height, out=height),
            "std": np.sqrt(np.divide(squares, finite, out=squares), out=squares),
            "min": low,
            "max": high,
            "zeros": zeros,
            "missing": np.subtract(self.items[:, None], finite, out=finite),
        }
        return {name: values.ravel() for name, values in columns.items()}

    def _step(self, room: int) -> int:
        """The classes that are merged at a time. Their temporaries should stay in the cache."""
        return max(min(room // 256, 1 << 14) // self.width, 1)

    def _of(self, classes: slice | Indices) -> _Summary:
        return _Summary(*(field[classes].ravel() for field in self.moments))

    def _merge_into(self, classes: slice | Indices, moments: _Summary) -> None:
        for field, merged in zip(self.moments, self._of(classes).merged(moments), strict=True):
            field[classes] = merged.reshape(-1, self.width)


def _equal_groups(codes: Indices, most: int, rows: int) -> Iterator[tuple[Indices, Indices]]:
    """Yield up to `most` classes, and a matrix with as many members of each in its columns.

    Classes of one size are reduced side by side as if they were further features, so that
    thousands of them need few calls. A matrix has at most `rows` entries, and at least one.
    """
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    sizes = np.diff(starts, append=len(codes))
    for size in np.unique(sizes).tolist():
        alike, height = starts[sizes == size], max(min(size, rows), 1)
        step = max(min(rows // height, most), 1)
        for first in range(0, len(alike), step):
            some = alike[first : first + step]
            for done in range(0, size, height):
                yield (
                    codes[order[some]],
                    order[np.arange(done, min(done + height, size))[:, None] + some],
                )
