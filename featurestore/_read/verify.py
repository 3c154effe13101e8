"""Reading every chunk of a view, to name all that is damaged."""

import errno
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.threads import ordered_map, thread_count
from featurestore._errors import CorruptStoreError, Damage
from featurestore._format.arrays import array_documents, describes
from featurestore._format.codecs import FormatError
from featurestore._format.decoder import DECODE_BYTES
from featurestore._format.metadata import ROOT_KEY, read_document
from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._format.shard import ShardReader
from featurestore._format.snapshot import Snapshot
from featurestore._plan import rowset
from featurestore._plan.budget import threads_within
from featurestore._plan.items import rows_behind
from featurestore._plan.view import View
from featurestore._read.changes import stale_error
from featurestore._read.chunks import ChunkError, read_chunk
from featurestore._read.in_place import InPlace
from featurestore._read.scan import scan
from featurestore._storage.base import Storage, explain_failures

# Entries `start` to `stop` of an array, and what is wrong with them.
_Fault = tuple[int, int, str]
_MISSING = "its shard is missing"


def verify(view: View, memory: int, *, progress: bool) -> None:
    """Raise CorruptStoreError if any of the view's rows cannot be read."""
    view = rows_behind(view)
    snapshots = [s for s in dict.fromkeys(view.snapshots) if not isinstance(s.storage, InPlace)]
    for snapshot in dict.fromkeys(view.snapshots):
        if isinstance(files := snapshot.storage, InPlace):
            whole = View.of(snapshot).select(n for n in view.columns if n in snapshot.by_name)
            files.verify([whole.spec(name).values for name in whole.columns])
            # Libraries check their chunks as they read them.
            deque(scan(whole, memory, label="Verifying" if progress else None), maxlen=0)
    columns = [
        (s, s.by_name[name]) for s in snapshots for name in view.columns if name in s.by_name
    ]
    total = sum(array.shard_count for _, column in columns for array in column.arrays)
    largest = max((a.chunk_bytes for _, column in columns for a in column.arrays), default=0)
    threads = threads_within(memory, 3 * max(largest, DECODE_BYTES), thread_count())
    damage: list[Damage] = []
    with progress_bar("Verifying", total, enabled=progress, unit="shards") as advance:
        for snapshot, column in columns:
            faults = _column_faults(snapshot.storage, column, threads, advance)
            faults = [fault for fault in faults if _touches(view, snapshot, *fault[:2])]
            faults += _metadata_faults(snapshot.storage, column)
            damage += [Damage(snapshot.location, column.name, *fault) for fault in faults]
    if damage:
        blamed = {(entry.path, entry.column) for entry in damage}
        suspects = [(s, c) for s, c in columns if (s.location, c.name) in blamed]
        stale = (stale_error(s.storage, array) for s, c in suspects for array in c.arrays)
        error = next(filter(None, stale), None) or CorruptStoreError(_report(damage))
        error.damage = damage
        raise error


def _report(damage: list[Damage]) -> str:
    lines = [
        f"  {path}: column {column!r}{f', rows {start}:{stop}' if stop > start else ''}: {reason}"
        for path, column, start, stop, reason in damage
    ]
    return "\n".join(
        [
            f"Found damage in {len(damage):,} place{'s' * (len(damage) > 1)}:",
            *lines,
            "All other rows are readable, and this error's `damage` lists the ranges to leave out "
            "of a copy.",
        ]
    )


def _touches(view: View, snapshot: Snapshot, start: int, stop: int) -> bool:
    """Whether the view holds any of these rows of a snapshot."""
    for other, offset in zip(view.snapshots, view.bounds.tolist(), strict=False):
        if other != snapshot:
            continue
        low, high = start + offset, stop + offset
        if rowset.ascends(view.rows):
            if np.diff(view.rows.rank(np.array([low, high])))[0]:
                return True
        elif any(((low <= rows) & (rows < high)).any() for rows in rowset.blocks(view.rows)):
            return True
    return False


def _column_faults(
    storage: Storage, column: ColumnSpec, threads: int, advance: Callable[[int], object]
) -> list[_Fault]:
    def faults_of(spec: ArraySpec) -> list[_Fault]:
        shards = _shards_to_read(storage, spec)
        faults: list[_Fault] = [
            ((low + 1) * spec.shard_rows, min(high * spec.shard_rows, spec.length), _MISSING)
            for low, high in pairwise([-1, *shards, spec.shard_count])
            if high > low + 1
        ]
        advance(spec.shard_count - len(shards))
        with closing(ordered_map(lambda n: _shard_faults(storage, spec, n), shards, threads)) as it:
            for shard_faults in it:
                faults += shard_faults
                advance(1)
        return _merged(sorted(faults))

    faults = faults_of(column.values)
    if column.offsets is None:
        return faults
    unreadable = faults_of(column.offsets)
    # A row starts at the offset of the row before it.
    rows = [(start, min(stop + 1, column.rows), why) for start, stop, why in unreadable]
    if faults:
        try:
            rows += _rows_of_items(storage, column.offsets, faults, unreadable)
        except ChunkError as error:  # The column was replaced a moment ago.
            return [(0, column.rows, error.reason)]
    return _merged(sorted(rows))


def _shards_to_read(storage: Storage, spec: ArraySpec) -> Sequence[int]:
    """Leave out shards that a listing shows to be missing: an absurd root may claim billions."""
    with explain_failures(storage.location, "verify the store"):
        names = storage.list_folder(f"{spec.name}/c")
    if names is None:
        return range(spec.shard_count)
    numbers = {int(name) for name in names if name.isdecimal()}
    return sorted(number for number in numbers if number < spec.shard_count)


def _merged(faults: list[_Fault]) -> list[_Fault]:
    merged: list[_Fault] = []
    for start, stop, reason in faults:
        if merged and start <= merged[-1][1] and reason == merged[-1][2]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]), reason)
        else:
            merged.append((start, stop, reason))
    return merged


def _shard_faults(storage: Storage, spec: ArraySpec, number: int) -> list[_Fault]:
    first, rows, size = number * spec.shard_rows, spec.rows_in(number), spec.chunk_rows
    # A chunk of strings may be far larger than the mean.
    step = 1 if spec.is_text else max(DECODE_BYTES // spec.chunk_bytes, 1)
    faults: list[_Fault] = []

    def check(reader: ShardReader, slots: range) -> None:
        try:
            reader.decode(slots)
        except (FormatError, OSError) as error:
            if len(slots) == 1:
                stop = min(slots.stop * size, rows)
                faults.append((first + slots.start * size, first + stop, _reason(storage, error)))
            for slot in slots if len(slots) > 1 else ():
                check(reader, range(slot, slot + 1))

    try:
        with ShardReader(storage, spec, number) as reader:
            slots = range(-(-rows // size))
            for start in slots[::step]:
                check(reader, slots[start : start + step])
    except (FormatError, OSError) as error:
        return [(first, first + rows, _reason(storage, error))]
    return faults


def _reason(storage: Storage, error: FormatError | OSError) -> str:
    """Describe damage. A bad sector is damage; a lack of permission or of a network is not."""
    if isinstance(error, FormatError):
        return str(error)
    if error.errno == errno.EIO:
        return f"the disk cannot read it ({error.strerror})"
    with explain_failures(storage.location, "verify the store"):
        raise error


def _rows_of_items(
    storage: Storage, offsets: ArraySpec, faults: list[_Fault], unreadable: list[_Fault]
) -> Iterator[_Fault]:
    """Turn damaged ranges of a ragged column's items into ranges of its rows."""
    edges = [0, *(edge for start, stop, _ in unreadable for edge in (start, stop)), offsets.length]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        # The row after unreadable offsets has no start, and is reported with them.
        before = None if start else np.zeros(1, np.int64)
        for first in range(start, stop, offsets.chunk_rows):
            ends = read_chunk(storage, offsets, first // offsets.chunk_rows)[: stop - first]
            starts = np.concatenate([ends[:1] if before is None else before, ends[:-1]])
            for low, high, reason in faults:
                hit = np.flatnonzero((starts < high) & (ends > low) & (ends > starts))
                if len(hit):
                    yield first + int(hit[0]), first + int(hit[-1]) + 1, reason
            before = ends[-1:]


def _metadata_faults(storage: Storage, column: ColumnSpec) -> Iterator[_Fault]:
    """Check each array's own `zarr.json`, which some other tools read in place of the root's."""
    for name, expected in array_documents(column).items():
        key = f"{name}/{ROOT_KEY}"
        with explain_failures(storage.location, f"read {key}"):
            try:
                document = read_document(storage, key)
            except (FileNotFoundError, FormatError):
                document = None
        if not describes(document, expected):
            reason = f"{key} is damaged, which affects no row; a writer in mode 'a' restores it"
            yield 0, 0, reason
