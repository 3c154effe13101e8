"""Any rows of an array that lies in files, or that is held in memory."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._base.threads import thread_count
from featurestore._errors import CorruptStoreError, SourceError, StaleStoreError
from featurestore._format.codecs import Codec
from featurestore._format.decoder import (
    Loaded,
    Output,
    Selection,
    bfloat16_bits,
    decode_chunks,
    read_raw,
)
from featurestore._format.records import RecordFormat
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import Task
from featurestore._sources.file_errors import FileProblemError, blaming
from featurestore._sources.formats.lazy import decoded
from featurestore._sources.in_place.forms import ChangedError, Form, opened
from featurestore._sources.paths import Listing, is_same_file, stamp_from, stamp_of
from featurestore._storage.base import explain_failures
from featurestore._storage.local import LocalBlob

# A task reads between these many bytes, and opening a file counts as `_FILE_BYTES` of them.
_LEAST_TASK_BYTES, _TASK_BYTES, _FILE_BYTES = 1 << 20, 8 << 20, 16 << 10


@dataclass(frozen=True, eq=False)
class Stamps:
    """Files as they were when a Store was opened. Each row of `table` is a `Stamp`."""

    paths: tuple[str, ...]
    table: Indices

    @classmethod
    def of(cls, files: Listing) -> Self:
        return cls(tuple(files.paths), np.array(files.stamps, np.int64))

    def require_unchanged(self, number: int) -> None:
        path = self.paths[number]
        with explain_failures(path, "read it"), contextlib.suppress(*_GONE):
            if is_same_file(self.table[number].tolist(), stamp_of(path)):
                return
        raise _stale(path) from None

    @contextlib.contextmanager
    def reading(self, number: int) -> Iterator[str]:
        """Yield a file's path. A failure to read it is blamed on a change, if there was one."""
        try:
            with blaming(path := self.paths[number]):
                try:
                    yield path
                except ChangedError:
                    raise _stale(path) from None
        except SourceError as error:
            self.require_unchanged(number)
            raise error if isinstance(error, OSError) else CorruptStoreError(str(error)) from None


_GONE = FileNotFoundError, NotADirectoryError, FileProblemError


def _stale(path: str) -> StaleStoreError:
    return StaleStoreError(
        f"{path} has changed or gone since this Store was opened in place. Call fst.open again. "
        "For rows that outlast their files, import them first with fst.write(path, store)."
    )


class _Ranges(NamedTuple):
    """Ranges of an array's entries, and the place in the output where each begins."""

    starts: Indices
    counts: Indices
    places: Indices

    @classmethod
    def of(cls, selection: Selection) -> Self:
        rows, places, counts = selection.rows, selection.places, selection.counts
        if isinstance(places, slice):
            places = np.arange(places.start, places.start + len(rows))
        return cls(rows, np.ones_like(rows) if counts is None else counts, places)

    def at(self, index: slice | Indices) -> "_Ranges":
        return _Ranges(self.starts[index], self.counts[index], self.places[index])

    def singly(self) -> "_Ranges":
        starts, places = (expand_ranges(firsts, self.counts) for firsts in self[::2])
        return _Ranges(starts, np.ones_like(starts), places)


@dataclass(frozen=True, eq=False)
class HeldArray:
    """With `bounds`, each value is repeated from its bound up to the next."""

    values: Array
    bounds: Indices | None = None

    def tasks(self, spec: ArraySpec, selection: Selection, out: Output, direct: int) -> list[Task]:
        def run() -> None:
            ranges = _Ranges.of(selection)
            rows, _, places = ranges if selection.counts is None else ranges.singly()
            rows = rows if self.bounds is None else self.bounds[1:].searchsorted(rows, "right")
            _put(spec, out, places, self.values[rows])

        return [Task(run)]


@dataclass(frozen=True, eq=False)
class FileArray:
    """Pieces end to end. Each is one array in a file, and has at least one entry."""

    files: Stamps
    forms: tuple[Form, ...]
    # For each piece: the numbers of its file and of its form, and its offset.
    pieces: Indices
    bounds: Indices

    def tasks(self, spec: ArraySpec, selection: Selection, out: Output, direct: int) -> list[Task]:
        pieces, ranges = self._by_piece(selection)
        read, cuts = functools.partial(self._read, spec, out, direct), [0]
        sizes = ranges.counts * spec.row_bytes
        sizes[_firsts(self.pieces[pieces, 0])] += _FILE_BYTES
        if (total := int(sizes.sum())) > _LEAST_TASK_BYTES:
            # Equal tasks, and as many for each thread. No two decode the same chunk.
            count = -(-total // (_TASK_BYTES * thread_count())) * thread_count()
            firsts = _firsts(pieces, ranges.starts // self._chunk_rows[pieces])
            numbers = bounds_of(sizes)[firsts] // max(total // count + 1, _LEAST_TASK_BYTES)
            cuts = firsts[_firsts(numbers)].tolist()
        return [
            Task(functools.partial(read, pieces[a:b], ranges.at(slice(a, b))))
            for a, b in pairwise([*cuts, len(pieces)])
        ]

    @cached_property
    def _chunk_rows(self) -> Indices:
        return np.array([form.chunk_rows for form in self.forms])[self.pieces[:, 1]]

    def _by_piece(self, selection: Selection) -> tuple[Indices, _Ranges]:
        """Cut the selection where pieces end. Return them, and ascending ranges within them."""
        ranges, bounds = _Ranges.of(selection), self.bounds
        pieces = bounds[1:].searchsorted(ranges.starts, "right")
        if selection.counts is not None:
            stops = ranges.starts + ranges.counts
            spans = bounds[1:].searchsorted(stops) - pieces + 1
            pieces, whole = expand_ranges(pieces, spans), np.arange(len(spans)).repeat(spans)
            starts = np.maximum(ranges.starts[whole], bounds[pieces])
            counts = np.minimum(stops[whole], bounds[pieces + 1]) - starts
            ranges = _Ranges(starts, counts, ranges.places[whole] + starts - ranges.starts[whole])
        if (ranges.starts[1:] < ranges.starts[:-1]).any():
            order = np.argsort(ranges.starts, kind="stable")
            pieces, ranges = pieces[order], ranges.at(order)
        return pieces, ranges._replace(starts=ranges.starts - bounds[pieces])

    def _read(
        self, spec: ArraySpec, out: Output, direct: int, pieces: Indices, ranges: _Ranges
    ) -> None:
        files, forms, offsets = self.pieces[pieces].T
        # Pieces of one file and form are read together, as a file may hold millions.
        for a, b in pairwise([*_firsts(files, forms).tolist(), len(pieces)]):
            file, form, some = files.item(a), self.forms[forms.item(a)], ranges.at(slice(a, b))
            with self.files.reading(file) as path:
                if not form.is_dense:
                    self._read_by_chunk(spec, out, file, form, pieces[a:b], some)
                    continue
                with contextlib.closing(LocalBlob(path)) as blob:
                    _read_dense(spec, out, direct, blob, form, offsets[a:b], some)
                    # After the read, so that a change during it counts too.
                    stamp = stamp_from(os.fstat(blob.descriptor))
                if not is_same_file(self.files.table[file].tolist(), stamp):
                    raise ChangedError

    def _read_by_chunk(
        self, spec: ArraySpec, out: Output, file: int, form: Form, pieces: Indices, ranges: _Ranges
    ) -> None:
        """Read each run of rows with one call. A run has unwanted rows only within a chunk."""
        pieces, (rows, _, places) = pieces.repeat(ranges.counts), ranges.singly()
        order = np.lexsort((rows, pieces))
        pieces, rows, places = pieces[order], rows[order], places[order]
        apart = (np.diff(rows) > 1) & (np.diff(rows // form.chunk_rows) > 0) | (np.diff(pieces) > 0)
        values = np.empty((len(rows), *spec.row_shape), spec.dtype)
        with opened(self.files.paths[file], form, self.files.table[file].tolist()) as read:
            for a, b in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)]):
                first, stop, offset = rows.item(a), rows.item(b - 1) + 1, self.pieces[pieces[a], 2]
                values[a:b] = read(int(offset), first, stop, spec.row_shape)[rows[a:b] - first]
        _put(spec, out, places, values)


def _firsts(*keys: Indices) -> Indices:
    """Return where each run of equal keys starts."""
    is_new = np.zeros(len(keys[0]), bool)
    is_new[:1] = True
    for key in keys:
        is_new[1:] |= key[1:] != key[:-1]
    return is_new.nonzero()[0]


def _read_dense(
    spec: ArraySpec,
    out: Output,
    direct: int,
    blob: LocalBlob,
    form: Form,
    bases: Indices,
    ranges: _Ranges,
) -> None:
    """`bases` has the offset of each range's piece."""
    size = spec.row_items * form.dtype.itemsize
    if form.strides[0] != size and len(ranges.counts) < ranges.counts.sum():
        bases, ranges = bases.repeat(ranges.counts), ranges.singly()
    offsets = bases + ranges.starts * form.strides[0]
    # A bool is any byte in a file, and 0 or 1 in NumPy.
    is_as_stored = form.dtype == spec.dtype and form.dtype.kind != "b"
    if form.dtype.name == "bfloat16" if out.is_narrow else is_as_stored:
        read_raw(blob, offsets, ranges.counts, ranges.places, out, direct)
        return
    bounds = bounds_of(ranges.counts)
    raw = np.empty((bounds[-1], size), np.uint8)
    as_bytes = Output(replace(spec, data_type="uint8", row_shape=(size,)), raw)
    read_raw(blob, offsets, ranges.counts, bounds[:-1], as_bytes, direct)
    places = ranges.singly().places
    if out.handle is not None and form.dtype.name == "bfloat16" and spec.dtype == np.float32:
        records = RecordFormat(spec.data_type, spec.row_items, "bfloat16", packed=False)
        _scatter(replace(spec, codec=Codec("none", records=records)), out, places, raw)
    else:
        _put(spec, out, places, decoded(raw.view(form.dtype)).reshape(-1, *spec.row_shape))


def _put(spec: ArraySpec, out: Output, places: Indices, values: Array) -> None:
    if len(out.arrays) == 1:
        narrowed = bfloat16_bits(np.asarray(values, spec.dtype)) if out.is_narrow else values
        out.arrays[0][places] = narrowed
    else:
        _scatter(spec, out, places, np.ascontiguousarray(values, spec.dtype))


def _scatter(spec: ArraySpec, out: Output, places: Indices, rows: Array) -> None:
    """Give the kernel rows as one chunk. It can fill several arrays, and widen bfloat16."""
    chunk = Loaded(rows.reshape(-1).view(np.uint8), np.array([0, rows.nbytes]))
    selection = Selection(np.arange(len(rows)), places)
    decode_chunks(replace(spec, chunk_rows=len(rows)), out, chunk, selection)
