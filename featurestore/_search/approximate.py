"""Searching a view through its stores' indexes.

An index only proposes candidates, and their distances come from the store. Rows that it does not
cover, because they are new or their shard has changed, are searched exactly.
"""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featurestore._base.lru import LRUCache
from featurestore._base.rows import Array, Indices, expand_ranges
from featurestore._base.threads import ordered_map, thread_count
from featurestore._compute.passes import as_matrix, blas_threads
from featurestore._errors import ArgumentError, warn
from featurestore._plan import rowset
from featurestore._plan.budget import candidate_pairs, rescored_rows_bytes
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.view import View
from featurestore._read.in_place import InPlace
from featurestore._read.rows import read
from featurestore._search import exact
from featurestore._search.exact import Candidates, Neighbors
from featurestore._search.index import Index, indexed_arrays, open_index
from featurestore._search.quantizer import NO_LIST

# The queries of one thread's task.
_TASK_QUERIES = 64
# Up to this size, rows outside the index cost too little time to warn of.
_UNNOTICED_BYTES = 32 << 20
# A near duplicate is among the first few candidates, in one of the first few lists.
_QUICK_CANDIDATES, _QUICK_LISTS = 16, 8
_CACHE_BYTES = 128 << 20

# Finding which of a view's rows an index covers takes longer than a search.
_cache = LRUCache(_CACHE_BYTES)


class _Part(NamedTuple):
    """The view's rows that one index covers: a packed mask, or None for all, and their counts."""

    snapshot: int
    allowed: Array | None
    sizes: Indices


@dataclass(frozen=True, eq=False)
class _Coverage:
    parts: list[_Part]
    # The positions of the rows that no index covers.
    rest: Indices
    # Whether a covered row is in no list.
    has_unlisted: bool
    # If the view's rows do not ascend: those rows sorted, and their positions.
    order: tuple[Indices, Indices] | None

    @classmethod
    def of(cls, view: View, name: str, indexes: list[Index | None]) -> "_Coverage":
        # The view's stored rows. Each index strikes out those that it covers.
        wanted = np.zeros(view.bounds[-1], bool)
        for block in rowset.blocks(view.rows):
            wanted[block] = True
        parts, has_unlisted = [], False
        for number, (snapshot, index) in enumerate(zip(view.snapshots, indexes, strict=True)):
            if index is not None:
                mask = index.current(snapshot.storage, indexed_arrays(snapshot, name))
                in_view = wanted[view.bounds[number] : view.bounds[number + 1]][: len(mask)]
                mask[len(in_view) :] = False
                mask[: len(in_view)] &= in_view
                in_view &= ~mask[: len(in_view)]
                has_unlisted |= bool((mask & (index.codes.lists == NO_LIST)).any())
                allowed = None if mask.all() else np.packbits(mask, bitorder="little")
                parts.append(_Part(number, allowed, index.codes.sizes_of(mask)))
        uncovered = np.concatenate([wanted[:0], *(wanted[b] for b in rowset.blocks(view.rows))])
        order = None
        if not rowset.ascends(view.rows):
            rows = view.rows.at(np.arange(len(view)))
            positions = np.argsort(rows, kind="stable")
            order = rows[positions], positions
        return cls(parts, np.flatnonzero(uncovered), has_unlisted, order)


class IndexedView:
    """One column of a view, with the indexes of its stores for one metric."""

    def __init__(self, view: View, name: str, metric: str, indexes: list[Index | None]) -> None:
        self._view, self._name, self._metric = view.select([name]), name, metric
        self._indexes = indexes
        # It holds no index itself, so that one which has been rebuilt can be freed.
        built = tuple(index and index.token for index in indexes)
        key = view.rows, built, *(snapshot.digest(name) for snapshot in view.snapshots)
        if (coverage := _cache.get(key)) is None:
            coverage = _Coverage.of(view, name, indexes)
            size = 4096 + coverage.rest.nbytes + int(view.bounds[-1]) // 4
            size += 24 * len(view) * (coverage.order is not None)
            _cache.setdefault(key, coverage, min(size, _CACHE_BYTES))
            self._warn_if_outgrown(len(coverage.rest))
        self._coverage: _Coverage = coverage

    @classmethod
    def find(
        cls, view: View, name: str, metric: str, least_recall: float = 0
    ) -> "IndexedView | None":
        indexes = [
            open_index(snapshot.storage, arrays, metric)
            if (arrays := indexed_arrays(snapshot, name))
            else None
            for snapshot in view.snapshots
        ]
        indexes = [i if i and i.effort.recall >= least_recall else None for i in indexes]
        return cls(view, name, metric, indexes) if any(indexes) else None

    @classmethod
    def of(cls, view: View, name: str, metric: str) -> "IndexedView":
        if (indexed := cls.find(view, name, metric)) is not None:
            return indexed
        if not any(indexed_arrays(snapshot, name) for snapshot in view.snapshots):
            raise ArgumentError(
                f"{view.location}: an exploded view uses only the index of a ragged column's own "
                f"items, which {name!r} is not. Search before explode, or with exact=True."
            )
        # If the column has been replaced since fst.open, a read says so, and no index helps.
        read(view.select([name]).take(slice(1)))
        raise ArgumentError(
            f"{view.location}: column {name!r} has no index for metric={metric!r}. Build or "
            f"rebuild it with {build_call(view, name, metric)}, or search with exact=True."
        )

    def _warn_if_outgrown(self, rest: int) -> None:
        view, name = self._view, self._name
        if 10 * rest > len(view) and rest * view.row_bytes() > _UNNOTICED_BYTES:
            cause = "were added, moved or rewritten after the index was built"
            if not all(self._indexes):
                cause = f"are in a store that has no index, or {cause}"
            warn(
                f"{view.location}: {rest:,} of these {len(view):,} rows of {name!r} {cause}. Every "
                "search reads them, which is right but slow. Rebuild it with "
                f"{build_call(view, name, self._metric)}."
            )

    def search(
        self,
        queries: Array,
        k: int,
        memory: int,
        advance: Callable[[int], object],
        *,
        quick: bool = False,
    ) -> Neighbors:
        """Search as `exact.search` does. A `quick` search is sure only of what is very near."""
        result = Neighbors(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
        per_query = k + sum(self._work(part, k, quick)[0] for part in self._coverage.parts)
        step = max(candidate_pairs(memory) // max(per_query, 1), 1)
        for at in range(0, len(queries) if k else 0, step):
            group = self._search(queries[at : at + step], k, memory, quick, advance)
            result.positions[at : at + step], result.distances[at : at + step] = group
        return result

    def _work(self, part: _Part, k: int, quick: bool) -> tuple[int, int]:
        """Return how many of a part's rows to rescore, and how many to scan."""
        index = self._indexes[part.snapshot]
        assert index is not None
        growth, tuned = max(k / 10, 1), index.effort
        count = math.ceil(tuned.candidates * growth)
        scanned = max(math.ceil(tuned.scanned * math.sqrt(growth)), 8 * count)
        if quick:
            count = max(count // 4, _QUICK_CANDIDATES)
            scanned = min(scanned, _QUICK_LISTS * len(index.codes.lists) // len(part.sizes))
        count = max(count, 2 * k)
        return min(count, int(part.sizes.sum())), max(scanned, 2 * count)

    def _search(
        self, queries: Array, k: int, memory: int, quick: bool, advance: Callable[[int], object]
    ) -> Neighbors:
        view, name, metric, rest = self._view, self._name, self._metric, self._coverage.rest
        parts = [self._rescored(queries, *self._candidates(queries, k, quick, advance), memory)]
        if count := min(k, len(rest)):
            places, distances = exact.search(view.take(rest), name, queries, count, metric, memory)
            which = np.arange(len(queries)).repeat(count)
            parts.append((which, distances.ravel(), rest[places].ravel()))
        which, distances, positions = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(positions, kind="stable")
        parts = [(which[order], distances[order], positions[order])]
        which, distances, positions = exact.first_of_each(parts, k)
        is_full = np.bincount(which, minlength=len(queries)) == k
        result = Neighbors(
            np.zeros((len(queries), k), np.int64), np.full((len(queries), k), np.nan)
        )
        result.positions[is_full] = positions[is_full[which]].reshape(-1, k)
        result.distances[is_full] = distances[is_full[which]].reshape(-1, k)
        # Too few candidates, or rows of zeros, which are in no list and at a cosine distance of 1.
        unsure = ~np.isfinite(result.distances[:, -1])
        if metric == "cosine":
            unsure |= ~queries.any(1) | (result.distances[:, -1] >= 1) & self._coverage.has_unlisted
        if unsure.any():
            again = exact.search(view, name, queries[unsure], k, metric, memory)
            result.positions[unsure], result.distances[unsure] = again
        return result

    def _candidates(
        self, queries: Array, k: int, quick: bool, advance: Callable[[int], object]
    ) -> tuple[Indices, Indices]:
        """Return pairs of a query's number and a position."""
        view, coverage = self._view, self._coverage

        def propose(start: int) -> tuple[Indices, Indices]:
            group, proposed = queries[start : start + _TASK_QUERIES], [(exact.NOTHING[0],) * 2]
            for part in coverage.parts:
                index, (count, scanned) = self._indexes[part.snapshot], self._work(part, k, quick)
                if index is not None and count:
                    rows = index.codes.candidates(group, count, scanned, part.sizes, part.allowed)
                    which = (rows >= 0).nonzero()[0] + start
                    proposed.append((which, rows[rows >= 0] + view.bounds[part.snapshot]))
            which, rows = map(np.concatenate, zip(*proposed, strict=True))
            return which, rows

        starts, proposed = range(0, len(queries), _TASK_QUERIES), []
        threads = min(thread_count(), len(starts))
        with (
            blas_threads(1 if threads > 1 else None),
            closing(ordered_map(propose, starts, threads)) as results,
        ):
            for start, pairs in zip(starts, results, strict=True):
                proposed.append(pairs)
                advance(min(_TASK_QUERIES, len(queries) - start))
        which, rows = map(np.concatenate, zip(*proposed, strict=True))
        if coverage.order is None:
            return which, view.rows.rank(rows)
        known, positions = coverage.order
        first = known.searchsorted(rows)
        counts = np.minimum(known.searchsorted(rows, "right") - first, k)
        return which.repeat(counts), positions[expand_ranges(first, counts)]

    def _rescored(
        self, queries: Array, which: Indices, positions: Indices, memory: int
    ) -> Candidates:
        """Measure pairs, with one read of each row, in the view's order."""
        view, order = self._view, np.argsort(positions)
        which, positions = which[order], positions[order]
        distances, distinct = np.empty(len(which)), np.unique(positions)
        width, metric = queries.shape[1], self._metric

        def lookup(numbers: Indices) -> Array:
            return exact.prepared(queries[numbers], metric)

        step = max(rescored_rows_bytes(memory) // (view.row_bytes() + 8 * width), 1)
        for at in range(0, len(distinct), step):
            wanted = distinct[at : at + step]
            span = slice(*positions.searchsorted([wanted[0], wanted[-1] + 1]))
            rows = exact.prepared(as_matrix(read(view, wanted)[self._name]), metric).__getitem__
            places = wanted.searchsorted(positions[span])
            distances[span] = exact.measure(rows, places, lookup, which[span], width, metric)
        return which, distances, positions


def build_call(view: View, name: str, metric: str) -> str:
    """Return the call that builds the index which a view would use."""
    items = ", explode=True" * isinstance(view.snapshots[0], ItemSnapshot)
    call = f"fst.build_index(path, {name!r}, metric={metric!r}{items})"
    are_files = isinstance(view.snapshots[0].storage, InPlace)
    return f"fst.write(path, store) and then {call}" if are_files else call
