"""Exact nearest neighbours, in one pass.

Dot products are quick but lose digits, so they only screen. A row is dropped when its distance,
less a bound on the rounding error, is still beyond the k-th best. The rest are measured in float64,
from differences.
"""

from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from featurestore._base.arguments import whole_number
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, Ragged, bounds_of
from featurestore._base.threads import limit_threads, ordered_map, thread_count
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._plan.budget import equal_share, memory_for_window, threads_within
from featurestore._plan.plan import Order
from featurestore._plan.view import View
from featurestore._read.rows import check_fits, read
from featurestore._read.scan import make_plan
from featurestore._search.features import as_matrix, numeric_spec, tiles
from featurestore._write.values import UnfitError, as_array

_WINDOW_BYTES = 8 << 20
# A thread's memory, in windows: the rows, widened copies, scores and candidates.
_THREAD_WINDOWS = 8
# What screening takes for each pair of a query and a row.
_PAIR_BYTES = 32
# This many queries are quicker one by one than in a matrix product.
_FEW = 2
_SHORT = 32

# For each candidate: its query, its distance and its position.
_Found = tuple[Indices, Array, Indices]


def check_metric(metric: str) -> None:
    if metric not in ("cosine", "l2"):
        raise ArgumentError(f"metric must be 'cosine' or 'l2', not {metric!r}.")


def nearest(
    view: View, name: str, query: Any, k: int, metric: str, memory: int, *, progress: bool
) -> tuple[Indices, Array]:
    spec = numeric_spec(view, name, "nearest")
    check_metric(metric)
    k = min(whole_number(k, "k", minimum=1), len(view))
    queries, single = _queries(view, name, query)
    check_fits(view, 64 * k * len(queries))
    threads = threads_within(memory, _THREAD_WINDOWS * _WINDOW_BYTES // 2, thread_count())
    room = min(equal_share(memory, threads * _THREAD_WINDOWS), _WINDOW_BYTES)
    search = _Search(queries, k, metric, room)
    plan = make_plan(view.select([name]), Order(memory_for_window(room)))

    def screen(number: int) -> tuple[_Found, int]:
        start, stop = plan.bounds[number : number + 2].tolist()
        with limit_threads(1):
            rows = read(plan.view, np.arange(start, stop))[spec.name]
        return search.screen(as_matrix(rows), start), stop - start

    results = ordered_map(screen, range(len(plan) if len(queries) else 0), threads)
    bar = progress_bar("Searching", len(view), enabled=progress)
    # BLAS's threads under each of ours would fight for the same cores.
    blas = threadpool_limits(1, "blas") if threads > 1 and len(queries) > _FEW else nullcontext()
    with blas, closing(results), bar as advance:
        for found, count in results:
            search.add(found)
            advance(count)
    positions, distances = search.result()
    return (positions[0], distances[0]) if single else (positions, distances)


def nearest_in(matrix: Array, queries: Array, k: int, metric: str) -> tuple[Indices, Array]:
    """Search rows that are in memory, for several finite queries."""
    search, start = _Search(queries, min(k, len(matrix)), metric, _WINDOW_BYTES // 2), 0
    for tile in tiles(matrix, _WINDOW_BYTES):
        search.add(search.screen(tile, start))
        start += len(tile)
    return search.result()


def _queries(view: View, name: str, query: Any) -> tuple[Array, bool]:
    """Return the queries as a matrix, and whether one was given by itself."""
    spec = view.spec(name)
    shape, width = spec.values.row_shape, spec.values.row_items
    where = f"{view.location}: column {name!r} holds {spec.describe()}"

    def numbers(value: Any) -> Array:
        lone = np.isscalar(value) or getattr(value, "ndim", None) == 0
        try:
            array = as_array([value]).reshape(()) if lone else as_array(value)
        except UnfitError as error:
            raise ArgumentTypeError(f"{where}, but the query {error}.") from None
        if array.dtype.kind not in "biuf":
            raise ArgumentTypeError(f"{where}, but the query is {array.dtype}, not real numbers.")
        return array

    def pooled(row: Array) -> Array:
        if row.ndim == 0 or row.shape[1:] != shape:
            raise ArgumentError(
                f"{where}, but a query has shape {row.shape}. Give a row, or a list."
            )
        return as_matrix(Ragged.from_lengths(row, [len(row)])).ravel()

    if spec.is_ragged and isinstance(query, list | tuple) and not all(map(np.isscalar, query)):
        array, single = np.array([pooled(numbers(row)) for row in query]), False
    elif spec.is_ragged:
        array, single = numbers(query), True
        array = array if array.shape == shape else pooled(array)
    else:
        array = numbers(query)
        single = array.shape == shape or (bool(shape) and array.shape == (width,))
        if not single and (not array.ndim or array.shape[1:] not in (shape, (width,))):
            raise ArgumentError(
                f"{where}, but the query has shape {array.shape}. Give one row, such as "
                f"store[{name!r}][0], or several along a first axis."
            )
    matrix = array.reshape(-1, width)
    if not (finite := np.isfinite(matrix).all(1)).all():
        raise ArgumentError(
            f"{view.location}: query {np.argmin(finite)} is empty or holds NaN or infinity, so no "
            f"row of {name!r} is near it. Leave it out, or fill it in."
        )
    return matrix, single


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


class _Search:
    """The best `k` rows so far for each query. Any thread may `screen`, and one may `add`."""

    def __init__(self, queries: Array, k: int, metric: str, room: int) -> None:
        self._queries, self._k, self._cosine, self._room = queries, k, metric == "cosine", room
        self._group = max(min(room // (16 * queries.shape[1]), 256), 1)
        # Queries are prepared a group at a time. With one group, once is enough.
        self._only = self._prepared(0) if len(queries) <= self._group else None
        self._limits = np.full(len(queries), np.inf)
        self._found: list[_Found] = [(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))]
        self._waiting = 0

    def screen(self, rows: Array, start: int) -> _Found:
        """Return the rows that may be among the best, where the first is at position `start`."""
        found = []
        for first in range(0, len(self._queries), self._group):
            queries = self._prepared(first) if self._only is None else self._only
            limits = self._limits[first : first + len(queries)].copy()
            step = max(self._room // max(_PAIR_BYTES * len(queries), 8 * rows.shape[1]), 1)
            for at in range(0, len(rows), step):
                which, distances, places = self._measure(rows[at : at + step], queries, limits)
                found.append((which + first, distances, places + start + at))
        return self._best(found)

    def add(self, found: _Found) -> None:
        self._found.append(found)
        self._waiting += len(found[0])
        # Merging only when enough is waiting keeps the work near n log n for a large k.
        if self._waiting > len(self._found[0][0]) // 8:
            self._merge()

    def result(self) -> tuple[Indices, Array]:
        self._merge()
        _, distances, positions = self._found[0]
        shape = (len(self._queries), self._k)
        return positions.reshape(shape), distances.reshape(shape)

    def _prepared(self, first: int) -> Array:
        queries = self._queries[first : first + self._group].astype(np.float64)
        return _unit(queries) if self._cosine else queries

    def _merge(self) -> None:
        best = self._best(self._found)
        self._found, self._waiting = [best], 0
        if self._k and len(best[1]) == self._k * len(self._queries):
            # Replaced whole, so a thread sees older limits or newer ones, and both are safe.
            self._limits = np.fmin(best[1][self._k - 1 :: self._k], np.inf)

    def _best(self, parts: list[_Found]) -> _Found:
        """Keep each query's first `k`: by distance with NaN last, then by position."""
        which, distances, positions = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((positions, distances, which))
        ranks = np.arange(len(order)) - bounds_of(np.bincount(which))[which[order]]
        order = order[ranks < self._k]
        return which[order], distances[order], positions[order]

    @np.errstate(all="ignore")
    def _measure(self, rows: Array, queries: Array, limits: Array) -> _Found:
        """Measure the pairs that pass the screen. It lowers `limits` as far as they allow."""
        passed = self._passing(*self._estimate(_widened(rows), queries), limits)
        if np.count_nonzero(passed) > len(rows) + 2 * self._k * len(queries):
            # A large offset leaves the first screen few digits. Without it, there are plenty.
            wide, centre = rows.astype(np.float64), queries.mean(0)
            wide = _unit(wide) if self._cosine else wide
            zero = ~wide.any(1) | ~queries.any(1, keepdims=True)
            wide -= centre
            squares, error = _squared_distances(wide, queries - centre)
            if self._cosine:
                squares[zero] = 2
            passed &= self._passing(squares, error, limits)
        which, places = np.divmod(np.flatnonzero(passed), len(rows))
        distances = np.concatenate([np.empty(0), *self._exact(rows, queries, which, places)])
        kept = ~(distances > limits[which])
        return which[kept], distances[kept], places[kept]

    def _estimate(self, rows: Array, queries: Array) -> tuple[Array, Array]:
        """Return rough squared distances, between unit vectors for the cosine, and their error."""
        if not self._cosine:
            return _squared_distances(rows, queries)
        limits = np.finfo(rows.dtype)
        squares = _squares(rows)
        # Squares that have lost digits to the ends of the range say nothing.
        squares[(squares < limits.tiny / limits.eps) | np.isinf(squares)] = np.nan
        estimate = 2 - _dots(rows, queries) * (2 / np.sqrt(squares))
        return estimate, np.array(2 * _rounding(rows), rows.dtype)

    def _passing(self, squares: Array, error: Array, limits: Array) -> Array:
        """Return a mask of the pairs that may be within `limits`. NaN, for unknown, passes."""
        squares[np.isinf(squares)] = np.nan
        bounds = (2 * limits if self._cosine else limits**2).astype(squares.dtype)
        passed: Array = ~(squares - error > bounds[:, None])
        if squares.shape[1] >= self._k and np.count_nonzero(passed) > self._k * len(limits):
            highest = np.partition(squares + error, self._k - 1)[:, self._k - 1].astype(np.float64)
            np.fmin(limits, highest / 2 if self._cosine else np.sqrt(highest), out=limits)
            passed &= ~(squares - error > highest[:, None])
        return passed

    def _exact(
        self, rows: Array, queries: Array, which: Indices, places: Indices
    ) -> Iterator[Array]:
        step = max(min(self._room // 4, 1 << 20) // (8 * rows.shape[1]), 1)
        for at in range(0, len(places), step):
            ours = rows[places[at : at + step]].astype(np.float64, copy=False)
            theirs = queries[which[at : at + step]]
            if not self._cosine:
                ours -= theirs
                yield np.sqrt(np.einsum("ij,ij->i", ours, ours))
                continue
            zero = ~(_unit(ours).any(1) & theirs.any(1))
            ours -= theirs
            # Half the squared chord is one minus the cosine, and keeps its digits near zero.
            distances = np.einsum("ij,ij->i", ours, ours) / 2
            yield np.where(zero & ~np.isnan(distances), 1.0, distances)


def _rounding(rows: Array) -> float:
    """Return a bound on the relative error of a dot product of two rows, in any order of sums."""
    bound = (rows.shape[1] + 16) * float(np.finfo(rows.dtype).eps)
    return bound if bound < 0.2 else np.inf


def _squares(rows: Array) -> Array:
    # vecdot calls BLAS for each row, which only pays for long ones.
    short = rows.shape[1] < _SHORT
    squares: Array = np.einsum("ij,ij->i", rows, rows) if short else np.vecdot(rows, rows)
    return squares


def _dots(rows: Array, queries: Array) -> Array:
    narrow = queries.astype(rows.dtype, copy=False)
    if len(narrow) > _FEW:
        return np.asarray(narrow @ rows.T)
    if rows.shape[1] < _SHORT:
        return np.asarray(np.einsum("qj,ij->qi", narrow, rows))
    return np.asarray(np.vecdot(narrow[:, None], rows))


def _squared_distances(rows: Array, queries: Array) -> tuple[Array, Array]:
    squares: Array = _squares(queries).astype(rows.dtype)[:, None] + _squares(rows)
    error = squares * (2 * _rounding(rows)) + 4 * rows.shape[1] * float(np.finfo(rows.dtype).tiny)
    squares -= 2 * _dots(rows, queries)
    return squares, error
