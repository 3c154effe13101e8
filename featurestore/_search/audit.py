"""`Store.audit`: duplicates, leaks and outliers, from each row's nearest neighbours."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute import matrices
from featurestore._compute.batches import Advance
from featurestore._compute.passes import map_matrices, map_rows
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._plan.budget import audit_query_bytes, neighbor_read_memory
from featurestore._plan.view import View
from featurestore._read.rows import check_fits
from featurestore._search import exact
from featurestore._search.approximate import IndexedView, build_call
from featurestore._search.exact import Neighbors
from featurestore._search.index import LEAST_RECALL
from featurestore._search.label_errors import Labels, score_labels
from featurestore._search.nearest import check_metric

_K = 10
# What an audit holds for each row, beyond `memory`.
_HELD_BYTES = 300
# What a query takes during a search, beyond its values.
_QUERY_BYTES = 1024
# An exact search of this many products takes minutes.
_SLOW_PRODUCTS = 2e13
# Without an index, a pass serves this many queries. More would save little, and stall the bar.
_EXACT_QUERIES = 8192
# The sample that estimates another view's median distance to a nearest neighbour.
_SPACING_ROWS = 256
# A crowd of near copies is compared this many by this many at a time.
_TILE_ROWS = 256
# A cosine distance that is only rounding: the rows are multiples of each other.
_ROUNDING = 1e-12


def audit(
    view: View,
    name: str,
    y: str | None,
    against: View | None,
    metric: str,
    threshold: float,
    memory: int,
    *,
    progress: bool,
) -> pd.DataFrame:
    _check(view, name, against, metric, threshold)
    labels = None if y is None else Labels.read(view, y, memory)
    parts = 2 + (against is not None) + (labels is not None)
    with progress_bar("Auditing", parts, enabled=progress, unit="steps") as advance:
        return _audit(view, name, labels, against, metric, threshold, memory, progress, advance)


def _audit(
    view: View,
    name: str,
    labels: Labels | None,
    against: View | None,
    metric: str,
    threshold: float,
    memory: int,
    progress: bool,
    advance: Advance,
) -> pd.DataFrame:
    options = name, metric, memory, progress
    first, finite = _first_copies(view, name, memory, "Comparing" if progress else None)
    distinct = np.flatnonzero((first == np.arange(len(view))) & finite)
    rows, slots = view.take(distinct), distinct.searchsorted(first[finite])

    def for_all(values: Array, others: float) -> Array:
        """Give each row its first copy's value, and a row that is not finite `others`."""
        out = np.full(len(view), others, values.dtype)
        out[finite] = values[slots]
        return out

    advance(1)
    searcher = _Searcher(rows, *options)
    near = searcher.neighbors()
    spacing = _median_spacing(near.distances, metric)
    ratio = threshold if metric == "cosine" else threshold**0.5
    earlier = for_all(distinct[searcher.first_near(near, _radius(metric, ratio, spacing))], -1)
    columns = {"duplicate_of": np.where(earlier < np.arange(len(view)), earlier, -1)}
    advance(1)
    if against is not None:
        columns["leak"] = for_all(_Searcher(against, *options).leaks(rows, spacing, ratio), -1)
        advance(1)
    spread = near.distances.sum(1, dtype=np.float64)
    scale = np.median(spread[spread > 0]) if spread.any() else 1.0
    columns["outlier"] = for_all(spread / scale, np.inf)
    neighbors = near.positions
    del near, first, earlier, spread
    if labels is not None:
        columns["doubt"], columns["suggested"] = score_labels(
            view, name, labels, distinct, finite, slots, neighbors, memory, progress
        )
        advance(1)
    return pd.DataFrame(columns, pd.RangeIndex(len(view), name="position"))


def _check(view: View, name: str, against: View | None, metric: str, threshold: float) -> None:
    spec = matrices.numeric_spec(view, name, "audit")
    matrices.require_rows(view, "audit")
    check_metric(metric)
    if metric == "dot":
        raise ArgumentError("audit needs a distance, so its metric is 'cosine' or 'l2', not 'dot'.")
    if not isinstance(threshold, Real) or not 0 <= threshold < 1:
        raise ArgumentError(f"threshold must be at least 0 and below 1, not {threshold!r:.60}.")
    if against is not None:
        other = matrices.numeric_spec(against, name, "audit")
        if other.values.row_items != spec.values.row_items:
            raise SchemaError(
                f"Column {name!r} holds {spec.describe()} in {view.location}, but "
                f"{other.describe()} in {against.location}, so their rows cannot be compared."
            )
    check_fits(view, _HELD_BYTES * len(view))


def _digests(rows: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """Return 16 bytes a row, which are equal for equal rows, and empty if it is not finite."""
    values = rows if dtype is None else rows.astype(dtype, copy=False)
    # Adding zero turns -0.0 into 0.0.
    values = values + values.dtype.type(0) if values.dtype.kind == "f" else values
    digests = np.array([hashlib.sha256(row).digest() for row in values], "S16")
    return np.where(np.isfinite(rows).all(1), digests, b"")


def _first_copies(view: View, name: str, memory: int, label: str | None) -> tuple[Indices, Array]:
    """Return the position of the first row that equals each, and a mask of the finite rows.

    Only first copies are searched. Otherwise a row's ten nearest could all be one row.
    """
    digests = map_rows(view, name, _digests, memory, label)
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return first[inverse], digests != b""


def _radius(metric: str, ratio: float, *spacing: float | None) -> float:
    """Return the distance within which rows are duplicates, by the least of the known `spacing`."""
    least = min((each for each in spacing if each is not None), default=0)
    return max(ratio * least, _ROUNDING * (metric == "cosine"))


def _median_spacing(distances: Array, metric: str) -> float | None:
    """Return the median distance from a row to the nearest one that differs from it."""
    differs = distances > _ROUNDING * (metric == "cosine")
    nearest = distances.min(1, initial=np.inf, where=differs)
    nearest = nearest[np.isfinite(nearest)]
    return float(np.median(nearest)) if len(nearest) else None


@dataclass(frozen=True)
class _Searcher:
    """Searches one view for the rows of another, through its index if it has one."""

    view: View
    name: str
    metric: str
    memory: int
    progress: bool

    def neighbors(self) -> Neighbors:
        """Return each row's nearest others."""
        k = min(_K, max(len(self.view) - 1, 0))
        near = Neighbors(np.empty((len(self.view), k), np.int64), np.empty((len(self.view), k)))
        for span, group in self._each(self.view, k + 1, "Neighbours"):
            selves = np.arange(span.start, span.stop)
            near.positions[span], near.distances[span] = group.without(selves)
        return near

    def first_near(self, near: Neighbors, radius: float) -> Indices:
        """Return the first row within `radius` of each, which may be the row itself."""
        first, within = np.arange(len(self.view)), near.distances <= radius
        np.minimum(first, near.positions.min(1, initial=len(first), where=within), out=first)
        # Where all ten are within it, an earlier row may be too.
        crowded = np.flatnonzero(within.all(1) & within.any(1))
        suspects = np.flatnonzero(within.any(1))
        for span, queries in self._groups(self.view.take(crowded)):
            earliest = self._first_within(suspects, queries, radius)
            first[crowded[span]] = np.minimum(first[crowded[span]], earliest)
        return first

    def leaks(self, rows: View, spacing: float | None, ratio: float) -> Indices:
        """Return the nearest of this view's rows to each of `rows`, if it is near enough, or -1."""
        if not len(self.view) or not len(rows):
            return np.full(len(rows), -1)
        # An index may miss a copy, and the cosine does not know two rows of zeros for the same.
        leaks = self._copies(rows)
        others = np.flatnonzero(leaks < 0)
        # In a larger store a row's nearest is nearer, without being any more of a duplicate.
        radius = _radius(self.metric, ratio, spacing, self._sampled_spacing())
        for span, (positions, distances) in self._each(rows.take(others), 1, "Leaks"):
            leaks[others[span]] = np.where(distances[:, 0] <= radius, positions[:, 0], -1)
        return leaks

    def _copies(self, rows: View) -> Indices:
        """Return the first of this view's rows that equals each of some distinct rows, or -1."""
        specs = [view.spec(self.name) for view in (rows, self.view)]
        dtype = np.result_type(*(np.float64 if spec.is_ragged else spec.dtype for spec in specs))
        label = "Comparing" if self.progress else None
        wanted = map_rows(rows, self.name, lambda some: _digests(some, dtype), self._reading, label)
        order, first = np.argsort(wanted), np.full(len(rows), len(self.view))

        def match(some: Array, start: int) -> tuple[Indices, Indices]:
            digests = _digests(some, dtype)
            places = order[wanted.searchsorted(digests, sorter=order) % len(wanted)]
            hits = np.flatnonzero(wanted[places] == digests)
            return places[hits], start + hits

        with closing(map_matrices(self.view, self.name, match, self._reading, label)) as windows:
            for places, positions in windows:
                np.minimum.at(first, places, positions)
        return np.where(first < len(self.view), first, -1)

    def _sampled_spacing(self) -> float | None:
        drawn = self.view.take(np.sort(matrices.draw(self.view, _SPACING_ROWS, 0)))
        finite = map_rows(drawn, self.name, matrices.finite_rows, self._reading)
        groups = self._each(drawn.filter(finite), min(_K, len(self.view)), None)
        distances = [near.distances for _, near in groups]
        return _median_spacing(np.concatenate(distances), self.metric) if distances else None

    @property
    def _reading(self) -> int:
        return neighbor_read_memory(self.memory)

    def _groups(self, rows: View, most: int | None = None) -> Iterator[tuple[slice, Array]]:
        """Yield as many rows at a time as `memory` holds beside a search."""
        spec = rows.spec(self.name)
        size = 8 * spec.values.row_items if spec.is_ragged else spec.row_bytes
        step = max(audit_query_bytes(self.memory) // (size + _QUERY_BYTES), 1)
        step = min(step, most or step)
        for start in range(0, len(rows), step):
            span = slice(start, min(start + step, len(rows)))
            yield span, map_rows(rows.take(span), self.name, lambda rows: rows, self._reading)

    def _each(self, rows: View, k: int, label: str | None) -> Iterator[tuple[slice, Neighbors]]:
        """Yield the `k` nearest in this view to each of `rows`, a group at a time."""
        view, name, metric = self.view, self.name, self.metric
        indexed = IndexedView.find(view, name, metric, least_recall=LEAST_RECALL)
        products = len(rows) * len(view) * view.spec(name).values.row_items
        if indexed is None and products > _SLOW_PRODUCTS:
            warn(
                f"{view.location}: with no index, audit compares {len(rows):,} rows with each of "
                f"{len(view):,}, which takes long. It is far quicker after "
                f"{build_call(view, name, metric)}, unless that warns of low recall."
            )
        with progress_bar(label or "", len(rows), enabled=self.progress and bool(label)) as advance:
            for span, queries in self._groups(rows, None if indexed else _EXACT_QUERIES):
                if indexed is None:
                    near = exact.search(view, name, queries, k, metric, self._reading, advance)
                else:
                    near = indexed.search(queries, k, self._reading, advance, quick=True)
                del queries
                yield span, near

    def _first_within(self, among: Indices, queries: Array, radius: float) -> Indices:
        """Return the first of some positions within `radius` of each query, or the view's length.

        A query drops out once it has one, so a crowd of near copies costs little.
        """
        first, pending = np.full(len(queries), len(self.view)), np.arange(len(queries))
        limit = 2 * radius if self.metric == "cosine" else radius**2
        windows = map_matrices(self.view.take(among), self.name, lambda *pair: pair, self._reading)
        with closing(windows):
            for rows, start in windows:
                for at in range(0, len(rows), _TILE_ROWS):
                    theirs = exact.prepared(rows[at : at + _TILE_ROWS], self.metric)
                    for some in np.array_split(pending, len(pending) // _TILE_ROWS + 1):
                        ours = exact.prepared(queries[some], self.metric) - theirs[0]
                        within = exact.squared_distances(theirs - theirs[0], ours)[0] <= limit
                        hit = within.any(1)
                        first[some[hit]] = among[start + at + within.argmax(1)[hit]]
                    if not len(pending := pending[first[pending] == len(self.view)]):
                        return first
        return first
