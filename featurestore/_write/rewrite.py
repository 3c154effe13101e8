"""Replacing and removing rows, by writing anew only the shards that they touch or move.

A shard that is written anew lists this writer as its only author. So a Store from before the
change refuses it, and never returns new rows among its old ones.
"""

import functools
import itertools
import os
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, Ragged, dense
from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import rewrite_rows, source_memory
from featurestore._plan.identity import without
from featurestore._plan.view import View, concat
from featurestore._read.rows import read, read_lengths
from featurestore._read.scan import scan, scan_values
from featurestore._write import chunking
from featurestore._write.resume import refuse_unfinished_job
from featurestore._write.transaction import Change

# Gives the rows that take the place of a range of stored rows. Past the last, they are new ones.
Replacement = Callable[[int, int], View]


class _Splice(NamedTuple):
    """Entries in place of `start` to `stop` of an array: as many, unless `stop` is its end."""

    start: int
    stop: int
    entries: Callable[[], Generator[Array, None, None]]


def update(change: Change, values: View, rows: Indices, key: str | None) -> Snapshot:
    """Put each row of `values` at its number in `rows`. Numbers from the end on append.

    The column `key` has its values already, apart from those that are appended.
    """
    stored, order = change.state, np.argsort(rows)
    rows = rows[order]
    both = concat([View.of(stored).select(values.columns), values])

    def replacement(start: int, stop: int) -> View:
        positions = np.arange(start, stop)
        low, high = rows.searchsorted([start, stop])
        positions[rows[low:high] - start] = stored.rows + order[low:high]
        return both.take(positions)

    ranges = {}
    for name in values.columns:
        column, changed = stored.by_name[name], rows[rows >= stored.rows] if name == key else rows
        if len(changed):
            # One range a shard. Where a ragged column's shards begin is not known without reading.
            shards = np.minimum(changed, stored.rows) // column.values.shard_rows
            runs = (
                [changed]
                if column.is_ragged
                else np.split(changed, np.flatnonzero(np.diff(shards)) + 1)
            )
            ranges[name] = [(int(run[0]), int(run[-1]) + 1) for run in runs]
    return _rewrite(change, ranges, replacement, "changing its rows")


def delete(change: Change, rows: Array) -> Snapshot:
    """Remove the rows of a mask, or those with these numbers."""
    stored, is_mask = View.of(change.state), rows.dtype == bool
    rows = rows if is_mask else np.sort(rows)

    def replacement(start: int, stop: int) -> View:
        if is_mask:
            kept = ~rows[start:stop]
        else:
            kept = np.ones(stop - start, bool)
            kept[rows[slice(*rows.searchsorted([start, stop]))] - start] = False
        return stored.take(slice(start, stop)).filter(kept)

    ranges = {}
    if rows.any() if is_mask else len(rows):
        first = int(rows.argmax() if is_mask else rows[0])
        ranges = {name: [(first, len(stored))] for name in stored.columns}
        change.state = replace(change.state, history=without(change.state.history, rows))
    return _rewrite(change, ranges, replacement, "deleting rows")


def _rewrite(
    change: Change, ranges: dict[str, list[tuple[int, int]]], replacement: Replacement, action: str
) -> Snapshot:
    if ranges:
        refuse_unfinished_job(change.state, action)
        change.touch(ranges, action)
        change.stage()
    columns = dict(change.state.by_name)
    bar = functools.partial(progress_bar, enabled=change.options.progress)
    with bar("Rewriting", len(ranges), unit="columns") as count_column:
        for name, spans in ranges.items():
            with bar("", sum(stop - start for start, stop in spans)) as advance:
                rewriter = _Rewriter(change, columns[name], replacement, advance)
                is_ragged = columns[name].is_ragged
                columns[name] = rewriter.ragged(*spans[0]) if is_ragged else rewriter.fixed(spans)
            count_column(1)
    change.state = replace(change.state, columns=tuple(columns.values()))
    return change.close()


class _Rewriter:
    """Writes one column's new shards to a staged change, and reads the old ones from the store."""

    def __init__(
        self,
        change: Change,
        column: ColumnSpec,
        replacement: Replacement,
        advance: Callable[[int], object],
    ) -> None:
        self._change, self._column, self._replacement = change, column, replacement
        self._advance, self._memory = advance, source_memory(change.options.memory)
        # Strings are also read to be measured, which is no progress.
        self._is_writing = False

    def fixed(self, ranges: Sequence[tuple[int, int]]) -> ColumnSpec:
        column = self._column
        splices = [
            _Splice(a, min(b, column.rows), functools.partial(self._values, a, b))
            for a, b in ranges
        ]
        return replace(column, values=self._spliced(column.values, splices))

    def ragged(self, start: int, stop: int) -> ColumnSpec:
        column, rows = self._column, self._column.rows
        assert column.offsets is not None
        first = self._items_before(start)
        if stop < rows and first + sum(map(np.sum, self._lengths(start, stop))) != (
            self._items_before(stop)
        ):
            stop = rows  # All later items move.

        def offsets() -> Generator[Array, None, None]:
            end = first
            for lengths in self._lengths(start, stop):
                yield end + np.cumsum(lengths)
                end += int(lengths.sum())

        values = functools.partial(self._values, start, stop)
        items = _Splice(first, self._items_before(min(stop, rows)), values)
        return replace(
            column,
            values=self._spliced(column.values, [items]),
            offsets=self._spliced(column.offsets, [_Splice(start, min(stop, rows), offsets)]),
        )

    def _views(self, start: int, stop: int) -> Iterator[View]:
        step = rewrite_rows(self._change.options.memory)
        views = (self._replacement(a, min(a + step, stop)) for a in range(start, stop, step))
        return (view.select([self._column.name]) for view in views if len(view))

    def _values(self, start: int, stop: int) -> Generator[Array, None, None]:
        for view in self._views(start, stop):
            with closing(scan(view, self._memory)) as batches:
                for batch in batches:
                    rows = batch[self._column.name]
                    yield rows.values if isinstance(rows, Ragged) else rows
                    self._advance(len(rows) * self._is_writing)
                    del batch, rows

    def _lengths(self, start: int, stop: int) -> Iterator[Indices]:
        return (read_lengths(view, self._column.name) for view in self._views(start, stop))

    def _items_before(self, row: int) -> int:
        offsets = self._column.offsets
        assert offsets is not None
        ends = self._stored(offsets, row - 1, row) if row else None
        return 0 if ends is None else int(dense(read(ends)[offsets.name])[0])

    def _stored(self, array: ArraySpec, start: int, stop: int) -> View:
        """Return entries of one array as they are in the store."""
        alone = Snapshot(self._change.committed.storage, (ColumnSpec(array),))
        return View.of(alone).take(slice(start, stop))

    def _entries(self, array: ArraySpec, start: int, stop: int) -> Generator[Array, None, None]:
        if start < stop:
            yield from scan_values(self._stored(array, start, stop), array.name, self._memory)

    def _merged(
        self, array: ArraySpec, splices: Sequence[_Splice], low: int, high: int
    ) -> Generator[Array, None, None]:
        """Yield what entries `low` to `high` become, with the splices that lie among them."""
        for start, stop, entries in splices:
            yield from self._entries(array, low, start)
            yield from entries()
            low = stop
        yield from self._entries(array, low, high)

    def _spliced(self, array: ArraySpec, splices: Sequence[_Splice]) -> ArraySpec:
        """Apply the splices. Strings that no longer suit their chunks become a new array."""
        if not array.is_text:
            return self._written(array, splices)
        if (text_bytes := self._bytes_if_fitting(array, splices)) is not None:
            return replace(self._written(array, splices), text_bytes=text_bytes)
        entries = functools.partial(self._merged, array, splices, 0, array.length)
        sizes = (chunking.string_sizes(array, block) for block in entries())
        fresh = replace(array, id=secrets.token_bytes(16))
        fresh = chunking.fitted(fresh, sizes, self._change.options.chunk_size)
        return self._written(fresh, [_Splice(0, 0, entries)])

    def _bytes_if_fitting(self, array: ArraySpec, splices: Sequence[_Splice]) -> int | None:
        """Return the bytes of all strings after the splices, or None if they need other chunks."""
        size, length, total = array.chunk_rows, array.length, array.text_bytes
        for splice in splices:
            low, high = _widened(splice, size, array.length)
            sizes = chunking.NO_SIZES
            with closing(self._merged(array, [splice], low, high)) as blocks:
                for new in (chunking.string_sizes(array, block) for block in blocks):
                    sizes = np.append(chunking.unfilled(sizes, size), new)
                    if chunking.has_heavy_chunk(array, sizes, self._change.options.chunk_size):
                        return None
                    length, total = length + len(new), total + int(new.sum())
            with closing(self._entries(array, low, high)) as blocks:
                total -= sum(int(chunking.string_sizes(array, block).sum()) for block in blocks)
            length -= high - low
        has_drifted = chunking.mean_has_drifted(replace(array, length=length, text_bytes=total))
        return None if has_drifted else total

    def _written(self, array: ArraySpec, splices: Sequence[_Splice]) -> ArraySpec:
        """Write the shards that the splices touch. No two of them may touch the same."""
        change, size = self._change, array.shard_rows
        authors = [array.author_of(number) for number in range(array.shard_count)]
        length, text = array.length, 0
        self._is_writing = True
        for splice in splices:
            low, high = _widened(splice, size, array.length)
            fixed = replace(change.new_columns(), rechunk_to=None)
            change.columns = fixed.at_shard([ColumnSpec(array)], low // size)
            with closing(self._merged(array, [splice], low, high)) as blocks:
                change.write({array.name: block} for block in blocks)
            change.flush()
            written, change.columns = change.columns.specs[0].values, change.new_columns()
            if high == array.length:
                length, authors = written.length, authors[: low // size]
            count = written.shard_count - low // size
            authors[low // size : written.shard_count] = [change.target.claim.author] * count
            text += written.text_bytes
        runs = [next(run) for _, run in itertools.groupby(enumerate(authors), lambda pair: pair[1])]
        new = replace(array, length=length, authors=tuple(runs), text_bytes=text)
        new = replace(new, emptied=not length and (array.emptied or array.length > 0))
        return replace(new, stored_bytes=sum(self._size(new, n) for n in range(new.shard_count)))

    def _size(self, array: ArraySpec, number: int) -> int:
        for snapshot in (self._change.state, self._change.committed):
            if os.path.exists(path := f"{snapshot.location}/{array.shard_key(number)}"):
                return os.path.getsize(path)
        # A root is refused if it claims more shards than its bytes could index.
        return array.index_bytes


def _widened(splice: _Splice, size: int, length: int) -> tuple[int, int]:
    """Return the bounds of the chunks or shards, of `size` entries, that a splice touches."""
    return splice.start - splice.start % size, min(splice.stop + -splice.stop % size, length)
