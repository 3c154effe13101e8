"""A uniform shuffle of any number of rows within `memory`: an external sort by random keys.

Rows that do not fit are sorted a window at a time into a temporary store. The range of keys is cut
into buckets, and each bucket's rows are collected from all the windows and sorted in the same way.
The order depends on the seed and the number of rows, and on nothing else.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore._base.arguments import resolve_seed
from featurestore._base.rows import (
    Array,
    Batch,
    Ragged,
    Rows,
    dense,
    expand_ranges,
    join_rows,
    take_rows,
)
from featurestore._plan.budget import INDEX_BYTES, least_block_bytes, sort_memory
from featurestore._plan.view import View
from featurestore._sources.arrays import Viewed, naming
from featurestore._sources.base import (
    Batches,
    Source,
    batch_length,
    check_equal_counts,
    import_fingerprint,
)
from featurestore._sources.batching import nbytes
from featurestore._sources.spooling import read_source
from featurestore._storage.local import PathLike
from featurestore._write.features import aligned, feature_names, with_names
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Transaction
from featurestore._write.values import as_array, as_ragged

# Whole chunks are read, so a bucket's rows from one window should fill a few of them.
_CHUNK_BYTES = 16 << 10
_MOST_BUCKETS = 256
# Smaller windows would save no memory worth having, and cost a temporary store for every few rows.
_LEAST_WINDOW_BYTES = 256 << 10
_KEY = "featurestore shuffle key"


@dataclass(frozen=True)
class Shuffled(Source):
    """A source in random order. `beside` is the store that its rows are written to."""

    source: Source
    seed: int | None
    beside: PathLike

    resumes = False

    def count(self) -> int | None:
        return self.source.count()

    def fingerprint(self) -> str | None:
        inner = self.source.fingerprint()
        return inner and import_fingerprint("shuffled", source=inner, seed=self.seed)

    def attrs(self) -> Mapping[str, Any]:
        return self.source.attrs()

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        return self.source.provenance()

    def batches(self, start: int, options: WriteOptions) -> Batches:
        seed = resolve_seed(self.seed)
        options = replace(options, memory=sort_memory(options.memory))
        with closing(read_source(self.source, options, "Reading")) as batches:
            features: dict[str, list[str]] = {}
            keyed = _keyed(batches, np.random.PCG64(seed), options, features)
            first = list(itertools.islice(keyed, 1))
            least = max(least_block_bytes(sum(map(len, first))), _LEAST_WINDOW_BYTES)
            sort = _Sort(self.beside, options, max(options.memory, least))
            # Popped, so that the first batch is freed like the others.
            keyed = itertools.chain((first.pop() for _ in range(len(first))), keyed)
            with closing(sort.sorted(keyed, 0, 2**64)) as windows:
                for window in windows:
                    del window[_KEY]
                    yield with_names(window, features)
                    del window


def _keyed(
    batches: Batches, keys: np.random.PCG64, options: WriteOptions, features: dict[str, list[str]]
) -> Iterator[Batch]:
    """`features` gets the names in each column's first table, by which later ones are aligned."""
    for batch in batches:
        columns: Batch = {}
        for name, value in batch.items():
            with naming(name):
                ragged = name in options.ragged or isinstance(value, Ragged)
                columns[name] = as_ragged(value) if ragged else as_array(value)
                if len(columns[name]) and (names := feature_names(value, ragged=ragged)):
                    first = features.setdefault(name, names)
                    columns[name] = aligned(columns[name], value, names, first)
        check_equal_counts({name: len(rows) for name, rows in columns.items()})
        count = len(next(iter(columns.values()), ()))
        yield columns | {_KEY: keys.random_raw(count)}
        del batch, columns


@dataclass(frozen=True)
class _Sort:
    beside: PathLike
    options: WriteOptions
    window_bytes: int

    def sorted(self, batches: Iterable[Batch], low: int, high: int) -> Generator[Batch, None, None]:
        """Yield rows in the order of their keys, which are in `range(low, high)`."""
        windows = self._windows(batches)
        window, last = next(windows, ({}, True))
        if last:
            yield from [window] if window else []
            return
        buckets = min(max(self.window_bytes // (2 * _CHUNK_BYTES), 4), _MOST_BUCKETS)
        edges = [low + (high - low) * number // buckets for number in range(buckets + 1)]
        inner = np.array(edges[:-1], np.uint64)
        # The more columns share a window, the fewer of a bucket's bytes each of them has.
        chunk_size = min(max(8 * _CHUNK_BYTES // len(window), 512), _CHUNK_BYTES)
        options = replace(self.options, compression=_compression(window), chunk_size=chunk_size)
        options = replace(options, is_default_chunk_size=False)
        with Transaction.temporary(self.beside, options) as temporary:
            # For each window, the row of the temporary store at which each bucket starts.
            starts = []
            while window:
                keys = dense(window[_KEY])
                starts.append(temporary.rows + np.append(keys.searchsorted(inner), len(keys)))
                temporary.append(window)
                del window, keys
                window, _ = next(windows, ({}, True))
            view, bounds = View.of(temporary.flush()), np.array(starts)
            del starts
            for first, stop in self._groups(view, np.diff(bounds.sum(axis=0))):
                with closing(self._read(view, bounds[:, first], bounds[:, stop])) as rows:
                    yield from self.sorted(rows, edges[first], edges[stop])

    def _windows(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, bool]]:
        """Yield sorted windows, each with whether it is the last."""
        held: list[Batch] = []
        room = self.window_bytes
        for batch in batches:
            count, start = batch_length(batch), 0
            if not count and held:
                continue
            row_bytes = INDEX_BYTES + nbytes(batch) // max(count, 1)
            while start < count or not held:
                # Rows of another kind are not joined, so that the store's own rules judge them.
                if held and (room < row_bytes or _kind(batch) != _kind(held[0])):
                    yield _sorted(held), False
                    room = self.window_bytes
                stop = min(start + max(room // row_bytes, 1), count)
                # Copied, as a source may reuse its buffers.
                held.append({name: rows[start:stop].copy() for name, rows in batch.items()})
                room, start = room - (stop - start) * row_bytes, stop
            del batch
        if held:
            yield _sorted(held), True

    def _groups(self, view: View, counts: Array) -> Iterator[tuple[int, int]]:
        """Yield ranges of buckets that fill most of a window. Each is narrower than the whole."""
        most = min(0.9 * self.window_bytes // (view.row_bytes() + INDEX_BYTES), len(view) // 2)
        filled = np.flatnonzero(counts).tolist() or [0]
        first, held = filled[0], 0
        for number in filled:
            if held and held + counts[number] > most:
                yield first, number
                first, held = number, 0
            held += counts[number]
        yield first, filled[-1] + 1

    def _read(self, view: View, starts: Array, stops: Array) -> Generator[Any, None, None]:
        """Yield the rows in these ranges, with row numbers for about a window at a time."""
        lengths = stops - starts
        rounds = np.cumsum(lengths) * INDEX_BYTES // self.window_bytes
        cuts = [0, *np.flatnonzero(np.diff(rounds)) + 1, len(lengths)]
        for a, b in itertools.pairwise(cuts):
            rows = view.take(expand_ranges(starts[a:b], lengths[a:b]))
            if len(rows) or not len(view):
                yield from Viewed(rows).batches(0, replace(self.options, memory=self.window_bytes))


def _compression(window: Batch) -> str:
    """Compressing takes longer than the rest of the sort, so it has to save most of the room."""
    used = 0
    for rows in window.values():
        items = rows.values if isinstance(rows, Ragged) else rows
        if items.dtype.kind in "biufc":
            used += int(np.count_nonzero(items)) * items.itemsize
    return "fast" if 4 * used < nbytes(window) else "none"


def _sorted(held: list[Batch]) -> Batch:
    """Join batches and sort their rows. It empties the list, to free each column once used."""
    order = np.argsort(dense(join_rows([batch[_KEY] for batch in held])), kind="stable")
    window = {
        name: take_rows(join_rows([batch.pop(name) for batch in held]), order)
        for name in list(held[0])
    }
    held.clear()
    return window


def _kind(batch: Batch) -> dict[str, Any]:
    def kind(rows: Rows) -> Any:
        items = rows.values if isinstance(rows, Ragged) else rows
        return type(rows), items.dtype.kind == "U" or items.dtype, items.shape[1:]

    return {name: kind(rows) for name, rows in batch.items()}
