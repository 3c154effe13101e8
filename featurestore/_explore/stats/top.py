"""The rows in which each feature is largest, from one pass."""

import functools
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import format_size, whole_number
from featurestore._base.memory import machine_memory
from featurestore._base.rows import Array, Batch, Indices, Ragged
from featurestore._compute.matrices import numeric_spec, tiles
from featurestore._compute.passes import as_matrix, reduce_rows
from featurestore._errors import TooLargeError
from featurestore._plan.view import View

_WINDOW_BYTES = 8 << 20
# The position of an unused entry, which loses every tie.
_UNUSED = np.iinfo(np.int64).max


def top(view: View, name: str, k: int, memory: int, *, progress: bool) -> tuple[Indices, Array]:
    array = numeric_spec(view, name, "top").values
    k = min(whole_number(k, "k", minimum=1), len(view))
    size = 2 * k * array.row_items * (8 + array.dtype.itemsize)
    if size > machine_memory() / 2:
        raise TooLargeError(
            f"{view.location}: the top {k:,} rows for each of the {array.row_items:,} features of "
            f"column {name!r} would take {format_size(size)}, over half of this machine's memory. "
            "Pass a smaller k."
        )
    empty = functools.partial(_TopK, array.row_items, k, array.dtype)
    label = "Ranking" if progress else None
    rows = view.select([name])
    return reduce_rows(rows, empty, size, memory, window=_WINDOW_BYTES, label=label).best()


class _TopK:
    """For each feature, up to `2 * k` rows among which are its best `k`.

    A value enters only if it beats the feature's threshold. When a feature's entries are full they
    are sorted and cut to `k`, and the last is the new threshold. In rows of random order that
    happens once for each doubling of the rows, so nearly all values cost one comparison.
    """

    def __init__(self, width: int, k: int, dtype: np.dtype[Any]) -> None:
        self.k, self.rows = k, 0
        self.worst = np.nan if dtype.kind == "f" else dtype.kind == "i" and np.iinfo(dtype).min
        self.values = np.full((width, 2 * k), self.worst, dtype)
        self.positions = np.full((width, 2 * k), _UNUSED)
        self.counts = np.zeros(width, np.int64)
        self.thresholds = np.full(width, self.worst, dtype)

    def add(self, batch: Batch, positions: Indices, room: int) -> None:
        (rows,) = batch.values()
        if isinstance(rows, Ragged):
            filled = np.flatnonzero(rows.lengths)
            rows, positions = np.fmax.reduceat(rows.values, rows.bounds[filled]), positions[filled]
        done = 0
        # If every value of a tile enters, each takes about eight times its size in float64.
        for tile in tiles(as_matrix(rows), room // 4):
            is_early = self.rows < self.k
            mask = np.ones(tile.shape, bool) if is_early else _beats(tile, self.thresholds)
            if np.count_nonzero(mask) > self.positions.size:
                keys = _reversed(tile)
                mask &= ~(keys > np.partition(keys, self.k - 1, axis=0)[self.k - 1])
            self._enter(tile, mask, positions[done : done + len(tile)], room)
            done += len(tile)
            self.rows += len(tile)
            if is_early and self.rows >= self.k:
                self._cut(np.arange(len(self.counts)), room)

    def merge(self, other: Self, room: int) -> None:
        for half in (slice(self.k), slice(self.k, None)):
            self._cut(np.arange(len(self.counts)), room)
            self.values[:, self.k :] = other.values[:, half]
            self.positions[:, self.k :] = other.positions[:, half]
        self._cut(np.arange(len(self.counts)), room)
        self.rows += other.rows

    def best(self) -> tuple[Indices, Array]:
        count = min(self.k, self.rows)
        if count:
            self._cut(np.arange(len(self.counts)), _WINDOW_BYTES // 8)
        return self.positions[:, :count].copy(), self.values[:, :count].copy()

    def _enter(self, tile: Array, mask: Array, positions: Indices, room: int) -> None:
        rows, features = np.divmod(np.flatnonzero(mask), tile.shape[1])
        if not len(rows):
            return
        # NumPy sorts integers of up to 16 bits by radix, several times as fast.
        order = np.argsort(features.astype(np.min_scalar_type(tile.shape[1])), kind="stable")
        rows, features = rows[order], features[order]
        starts = np.flatnonzero(np.diff(features, prepend=-1))
        touched, counts = features[starts], np.diff(starts, append=len(features))
        ranks = np.arange(len(features)) - starts.repeat(counts)
        if (crowded := counts > self.k).any():
            # Only the tile's own best can stay, and they take the first of the feature's turns.
            best = np.argsort(_reversed(tile.T[touched[crowded]]), kind="stable")[:, : self.k]
            rows[starts[crowded, None] + np.arange(self.k)] = best
            kept, counts = ranks < self.k, np.minimum(counts, self.k)
            rows, features, ranks = rows[kept], features[kept], ranks[kept]
        self._cut(touched[self.counts[touched] + counts > 2 * self.k], room)
        places = features, self.counts[features] + ranks
        self.values[places], self.positions[places] = tile[rows, features], positions[rows]
        self.counts[touched] += counts

    def _cut(self, features: Indices, room: int) -> None:
        k, step = self.k, max(room // (128 * self.k), 1)
        for start in range(0, len(features), step):
            some = features[start : start + step]
            values, positions = self.values[some], self.positions[some]
            order = np.lexsort((positions, _reversed(values)))[:, :k]
            self.values[some, :k] = np.take_along_axis(values, order, 1)
            self.positions[some, :k] = np.take_along_axis(positions, order, 1)
            self.values[some, k:], self.positions[some, k:] = self.worst, _UNUSED
            self.counts[some], self.thresholds[some] = k, self.values[some, k - 1]


def _reversed(values: Array) -> Array:
    """Return keys that sort the largest first and NaN last, with no overflow and no rounding."""
    if values.dtype.kind != "f":
        return ~values
    keys: Array = np.negative(values, dtype=np.promote_types(values.dtype, np.float32))
    return keys


def _beats(tile: Array, thresholds: Array) -> Array:
    """Return a mask that holds every value that ranks before its feature's threshold."""
    if tile.dtype == np.float16:
        # NumPy compares float16 slowly. As integers, NaN may pass too, and is cut later.
        mask: Array = _ordered_bits(tile) > _ordered_bits(thresholds)
    else:
        mask = tile > thresholds
    if tile.dtype.kind == "f" and len(unset := np.flatnonzero(np.isnan(thresholds))):
        mask[:, unset] = ~np.isnan(tile[:, unset])
    return mask


def _ordered_bits(halves: Array) -> Array:
    """Turn sign and magnitude into two's complement, in which both zeros are one number."""
    bits = halves.view(np.int16)
    signs = bits >> 15
    ordered: Array = ((bits & 0x7FFF) ^ signs) - signs
    return ordered
