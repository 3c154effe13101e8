"""Rows in memory: a NumPy array, or a `Ragged` where rows differ in length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Indices: TypeAlias = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Ragged:
    """Row `i` is `values[bounds[i]:bounds[i + 1]]`. `bounds` runs from 0 to `len(values)`."""

    values: Array
    bounds: Indices

    @classmethod
    def from_lengths(cls, values: Array, lengths: npt.ArrayLike) -> Self:
        return cls(values, bounds_of(lengths))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> Indices:
        return np.diff(self.bounds)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.bounds.nbytes

    def __getitem__(self, key: slice | Indices) -> "Ragged":
        """Return a view for a slice (of step one), and a copy for row numbers."""
        if isinstance(key, slice):
            start, stop, _ = key.indices(len(self))
            bounds = self.bounds[start : max(start, stop) + 1]
            return Ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])
        starts, stops = self.bounds[key], self.bounds[key + 1]
        parts = [self.values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        return Ragged.from_lengths(np.concatenate([self.values[:0], *parts]), stops - starts)

    def copy(self) -> "Ragged":
        return Ragged(self.values.copy(), self.bounds)

    def tolist(self, max_length: int | None = None) -> list[Array]:
        """Return the rows, cut at `max_length`, as views that do not overlap."""
        return [self.values[a:b][:max_length] for a, b in pairwise(self.bounds.tolist())]

    def padded(self, fill: Any, max_length: int | None = None) -> tuple[Array, Indices]:
        """Return the rows as one array, cut at `max_length` and filled out to the longest.

        It is a view if there is nothing to cut or fill.
        """
        lengths = self.lengths if max_length is None else np.minimum(self.lengths, max_length)
        shape = (len(self), int(lengths.max(initial=0)), *self.values.shape[1:])
        if (self.lengths == shape[1]).all():
            return self.values.reshape(shape), lengths
        # NumPy's own types for strings would drop a trailing NUL.
        fill = np.array(fill, object) if self.values.dtype == object else fill
        out = np.full(shape, fill, self.values.dtype)
        for row, start, length in zip(out, self.bounds.tolist(), lengths.tolist(), strict=False):
            row[:length] = self.values[start : start + length]
        return out, lengths


Rows: TypeAlias = Array | Ragged
Batch: TypeAlias = dict[str, Rows]


def lengths_name(column: str) -> str:
    """Return the name under which a batch has the lengths of a padded column."""
    return f"{column}_lengths"


def bounds_of(lengths: npt.ArrayLike) -> Indices:
    """Return 0 followed by the running total of `lengths`."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def expand_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return `range(start, start + length)` for each pair, end to end."""
    bounds = bounds_of(lengths)
    out = np.repeat(starts - bounds[:-1], lengths)
    out += np.arange(len(out))
    return out


def take_rows(rows: Rows, positions: Indices) -> Rows:
    """Return a copy of the rows at `positions`, which must be in range."""
    if isinstance(rows, Ragged):
        return rows[positions]
    return rows.take(positions, axis=0, mode="clip")


def join_rows(parts: Sequence[Any]) -> Rows:
    """Return a copy of the parts, end to end."""
    if isinstance(parts[0], Ragged):
        values = np.concatenate([part.values for part in parts])
        return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))
    return np.concatenate(parts)


def dense(rows: Rows) -> Array:
    """Return the rows of a column that is known not to be ragged."""
    assert not isinstance(rows, Ragged)
    return rows
