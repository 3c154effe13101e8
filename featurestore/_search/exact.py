"""Exact nearest neighbours, in one pass.

Dot products are quick but lose digits, so they only screen. A row is dropped when its distance,
less a bound on the rounding error, is still beyond the k-th best. The rest are measured in float64,
from differences, unless the caller needs only the products.
"""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._base.threads import check_stopped, thread_count
from featurestore._compute.matrices import tiles
from featurestore._compute.passes import map_matrices
from featurestore._plan.budget import matrix_shares
from featurestore._plan.view import View

# What screening takes for each pair of a query and a row.
_PAIR_BYTES = 32
# This many queries are quicker one by one than in a matrix product.
_FEW_QUERIES = 2
# Rows with fewer values are multiplied without BLAS.
_SHORT_ROW = 32
# Pairs are measured in tiles that stay in the CPU's cache.
_TILE_BYTES = 256 << 10
# From a distance to the score that screens it, and back. The cosine's is the squared chord.
_SCORES: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "cosine": (lambda distances: 2 * distances, lambda scores: scores / 2),
    "l2": (np.square, np.sqrt),
    "dot": (np.positive, np.positive),
    "product": (np.positive, np.positive),
}

# It returns a `prepared` copy of the rows with these numbers.
Lookup = Callable[[Indices], Array]
# For each candidate: its query, its distance and its position.
Candidates = tuple[Indices, Array, Indices]
NOTHING: Candidates = (np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))


class Neighbors(NamedTuple):
    """A row for each query, nearest first."""

    positions: Indices
    distances: Array

    def without(self, selves: Indices) -> "Neighbors":
        """Drop each query's own position, or if that is not among them, its farthest."""
        others = self.positions != selves[:, None]
        others[:, -1] &= ~others.all(1)
        shape = len(others), others.shape[1] - 1
        return Neighbors(*(each[others].reshape(shape) for each in self))


def search(
    view: View,
    name: str,
    queries: Array,
    k: int,
    metric: str,
    memory: int,
    advance: Callable[[int], object] | None = None,
    label: str | None = None,
) -> Neighbors:
    """Search a view of at least `k` rows, for finite queries.

    With a `label`, a bar counts the rows. `advance` is told of the same progress in queries.
    """
    job, done = Search(queries, k, metric, matrix_shares(memory, thread_count())[1]), 0

    def screen(rows: Array, start: int) -> tuple[list[Candidates], int]:
        return job.screen(rows, start), (start + len(rows)) * len(queries) // len(view)

    if len(queries):
        windows = map_matrices(
            view, name, screen, memory, label, multiplies=len(queries) > _FEW_QUERIES
        )
        with closing(windows):
            for candidates, reached in windows:
                job.add(candidates)
                if advance:
                    advance(reached - done)
                done = reached
    return job.result()


def prepared(rows: Array, metric: str) -> Array:
    """Return a copy of rows in float64, and for the cosine, of length 1."""
    wide = rows.astype(np.float64)
    return _unit(wide) if metric == "cosine" else wide


def measure(
    rows: Lookup, places: Indices, queries: Lookup, which: Indices, width: int, metric: str
) -> Array:
    """Return the float64 distance of each of `rows(places)` from its one of `queries(which)`."""
    distances, step = np.empty(len(places)), max(_TILE_BYTES // (8 * width), 1)
    for at in range(0, len(places), step):
        tile = slice(at, at + step)
        distances[tile] = _distances(rows(places[tile]), queries(which[tile]), metric)
    return distances


@np.errstate(all="ignore")
def _distances(rows: Array, queries: Array, metric: str) -> Array:
    """Return each row's distance from its query. Both are `prepared`."""
    if metric == "dot":
        distances: Array = 0.0 - np.einsum("ij,ij->i", rows, queries)
        infinite = np.flatnonzero(np.isinf(distances))
        distances[infinite[~np.isfinite(rows[infinite]).all(1)]] = np.nan
        return distances
    gaps = rows - queries
    squares: Array = np.einsum("ij,ij->i", gaps, gaps)
    if metric == "l2":
        return np.asarray(np.sqrt(squares))
    # A row of zeros has a cosine of 0 with all others, but gives a chord of 0 or 1.
    if len(suspects := np.flatnonzero((squares == 0) | (np.abs(squares - 1) < 1e-6))):
        squares[suspects[~(rows[suspects].any(1) & queries[suspects].any(1))]] = 2
    # Half the squared chord is one minus the cosine, and keeps its digits near zero.
    return squares / 2


def first_of_each(parts: list[Candidates], k: int) -> Candidates:
    """Keep each query's first `k`, by distance with NaN last. Ties keep their order."""
    which, distances, positions = map(np.concatenate, zip(*parts, strict=True))
    # Complex numbers sort by one part and then the other. Unlike lexsort, a stable sort of them
    # only merges the runs that are already in order.
    keys = which.astype(np.complex128)
    keys.imag = np.where(np.isnan(distances), np.inf, distances.clip(max=np.finfo(float).max))
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(order)) - bounds_of(np.bincount(which))[which[order]]
    order = order[ranks < k]
    return which[order], distances[order], positions[order]


@np.errstate(invalid="ignore")
def _unit(rows: Array) -> Array:
    """Scale float64 rows to length 1, in place. A row of zeros stays as it is."""
    # Dividing by the largest value first keeps the squares from overflowing or vanishing.
    largest = np.maximum(rows.max(1, keepdims=True), -rows.min(1, keepdims=True))
    rows /= np.where(largest == 0, 1, largest)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1)[:, None]
    return rows


def _widened(rows: Array) -> Array:
    """Return rows in the float type to screen them in."""
    # Some libraries set the CPU to flush subnormals to zero, which would spoil the shortcut below.
    if rows.dtype != np.float16 or not np.int32(1).view(np.float32) * 2.0**112:
        return rows if rows.dtype == np.float64 else rows.astype(np.float32, copy=False)
    # NumPy widens float16 a value at a time, which takes longer than reading it. Moving the bits
    # into place, and then correcting the exponent's bias, does the same with vector instructions.
    out = np.empty(rows.shape, np.float32)
    for half, wide in zip(tiles(rows), tiles(out), strict=True):
        bits = wide.view(np.int32)
        bits[:] = half.view(np.int16)
        bits <<= 13
        bits &= ~0x70000000
        np.multiply(wide, 2.0**112, out=wide)
        if (half.view(np.uint16) & 0x7C00).max() == 0x7C00:  # Infinity or NaN.
            wide[:] = half
    return out


class _Best:
    """Each query's best `k` so far, and in `limits` the distance that a row must be within."""

    def __init__(self, k: int, limits: Array) -> None:
        self._k, self.limits = k, limits
        self._parts: list[Candidates] = [NOTHING]
        self._waiting = 0

    def add(self, candidates: Candidates) -> None:
        self._parts.append(candidates)
        self._waiting += len(candidates[0])
        # Merging only when enough is waiting keeps the work near n log n for a large k.
        if self._waiting > len(self._parts[0][0]) // 8:
            self.merged()

    def merged(self) -> Candidates:
        if self._waiting:
            best = first_of_each(self._parts, self._k)
            self._parts, self._waiting = [best], 0
            if self._k and len(best[1]) == self._k * len(self.limits):
                # Replaced whole, so a thread sees older limits or newer ones, and both are safe.
                self.limits = np.fmin(best[1][self._k - 1 :: self._k], self.limits)
        return self._parts[0]


class Search:
    """Any thread may `screen` rows, and one thread must `add` the results in order of position.

    Screening takes a few times `room` bytes. The metric "product" is "dot" as the rows' own float
    type rounds it, which saves measuring the hundreds of rows that pass through a large `k`.
    """

    def __init__(self, queries: Array, k: int, metric: str, room: int) -> None:
        self._k, self._metric, self._room = k, metric, room
        size = max(min(room // (16 * queries.shape[1]), 256), 1)
        self._groups = np.split(queries, range(size, len(queries), size))
        self._best = [_Best(k, np.full(len(group), np.inf)) for group in self._groups]
        # Queries are prepared a group at a time. With one group, once is enough.
        self._only = self._prepared(queries) if len(queries) <= size else None

    def screen(self, rows: Array, start: int) -> list[Candidates]:
        """Return each group's candidates among rows, of which the first is at position `start`."""
        bests = [_Best(self._k, best.limits.copy()) for best in self._best]
        for tile in tiles(rows, 2 * self._room):
            # With several groups most rows are measured, so they are prepared once for all.
            wide = self._prepared(tile) if self._only is None else None
            for group, best in zip(self._groups, bests, strict=True):
                queries = self._prepared(group) if self._only is None else self._only
                step = max(self._room // max(_PAIR_BYTES * len(queries), 8 * rows.shape[1]), 1)
                for at in range(0, len(tile), step):
                    # With many queries, a window takes longer than Ctrl-C should.
                    check_stopped()
                    ready = None if wide is None else wide[at : at + step]
                    which, distances, places = self._measure(
                        tile[at : at + step], ready, queries, best.limits
                    )
                    best.add((which, distances, places + start + at))
            start += len(tile)
        return [best.merged() for best in bests]

    def add(self, screened: list[Candidates]) -> None:
        for best, candidates in zip(self._best, screened, strict=True):
            best.add(candidates)

    def result(self) -> Neighbors:
        """Return the neighbours, once at least `k` rows have been added."""
        _, distances, positions = zip(*(best.merged() for best in self._best), strict=True)
        shape = sum(map(len, self._groups)), self._k
        return Neighbors(*(np.concatenate(each).reshape(shape) for each in (positions, distances)))

    def _prepared(self, rows: Array) -> Array:
        return rows if self._metric == "product" else prepared(rows, self._metric)

    @np.errstate(all="ignore")
    def _measure(
        self, rows: Array, ready: Array | None, queries: Array, limits: Array
    ) -> Candidates:
        """Measure the pairs that pass the screen. It lowers `limits` as far as they allow."""

        def lookup(places: Indices) -> Array:
            return prepared(rows[places], self._metric) if ready is None else ready[places]

        scores, error = self._estimate(_widened(rows), queries)
        passed = self._passing(scores, error, limits)
        if self._metric == "product":
            which, places = np.divmod(np.flatnonzero(passed), len(rows))
            return which, scores[which, places].astype(np.float64), places
        del scores, error
        many = np.count_nonzero(passed) > len(rows) + 2 * self._k * len(queries)
        if many and self._metric != "dot":
            # A large offset causes cancellation in the first screen, so screen again, centred.
            wide, centre = prepared(rows, self._metric), queries.mean(0)
            zero = ~wide.any(1) | ~queries.any(1, keepdims=True)
            wide -= centre
            squares, error = squared_distances(wide, queries - centre)
            if self._metric == "cosine":
                squares[zero] = 2
            passed &= self._passing(squares, error, limits)
        which, places = np.divmod(np.flatnonzero(passed), len(rows))
        distances = measure(lookup, places, queries.__getitem__, which, rows.shape[1], self._metric)
        kept = ~(distances > limits[which])
        return which[kept], distances[kept], places[kept]

    def _estimate(self, rows: Array, queries: Array) -> tuple[Array, Array]:
        """Return rough scores, which grow with the distance, and a bound on their error."""
        if self._metric == "l2":
            return squared_distances(rows, queries)
        if self._metric == "product":
            products = _dots(rows, queries)
            return np.negative(products, out=products), np.zeros((), rows.dtype)
        limits = np.finfo(rows.dtype)
        if self._metric == "dot":
            lost = rows.shape[1] * float(limits.tiny)
            lengths = np.sqrt(_squares(queries) + lost).astype(rows.dtype)[:, None]
            error = lengths * np.sqrt(_squares(rows) + lost)
            error *= 2 * _rounding(rows)
            error += 4 * lost
            return _dots(rows, -queries), error
        squares = _squares(rows)
        # Squares that have lost digits to the ends of the range say nothing.
        squares[(squares < limits.tiny / limits.eps) | np.isinf(squares)] = np.nan
        estimate = 2 - _dots(rows, queries) * (2 / np.sqrt(squares))
        return estimate, np.array(2 * _rounding(rows), rows.dtype)

    def _passing(self, scores: Array, error: Array, limits: Array) -> Array:
        """Return a mask of the pairs that may be within `limits`. NaN, for unknown, passes."""
        scores[np.isinf(scores)] = np.nan
        to_score, to_distance = _SCORES[self._metric]
        bounds = to_score(limits).astype(scores.dtype)
        passed: Array = ~(scores - error > bounds[:, None])
        if scores.shape[1] >= self._k and np.count_nonzero(passed) > self._k * len(limits):
            highest = np.partition(scores + error, self._k - 1)[:, self._k - 1].astype(np.float64)
            np.fmin(limits, to_distance(highest), out=limits)
            passed &= ~(scores - error > highest[:, None])
        return passed


def _rounding(rows: Array) -> float:
    """Return a bound on the relative error of a dot product of two rows, in any order of sums."""
    bound = (rows.shape[1] + 16) * float(np.finfo(rows.dtype).eps)
    return bound if bound < 0.2 else np.inf


def _squares(rows: Array) -> Array:
    # vecdot calls BLAS for each row, which only pays for long ones.
    short = rows.shape[1] < _SHORT_ROW
    squares: Array = np.einsum("ij,ij->i", rows, rows) if short else np.vecdot(rows, rows)
    return squares


def _dots(rows: Array, queries: Array) -> Array:
    narrow = queries.astype(rows.dtype, copy=False)
    if len(narrow) > _FEW_QUERIES:
        return np.asarray(narrow @ rows.T)
    if rows.shape[1] < _SHORT_ROW:
        return np.asarray(np.einsum("qj,ij->qi", narrow, rows))
    return np.asarray(np.vecdot(narrow[:, None], rows))


def squared_distances(rows: Array, queries: Array) -> tuple[Array, Array]:
    squares: Array = _squares(queries).astype(rows.dtype)[:, None] + _squares(rows)
    error = squares * (2 * _rounding(rows)) + 4 * rows.shape[1] * float(np.finfo(rows.dtype).tiny)
    squares -= 2 * _dots(rows, queries)
    return squares, error
