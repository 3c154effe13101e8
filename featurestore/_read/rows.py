"""Any rows of a view, in any order, as fresh arrays."""

import bisect
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.arguments import format_size
from featurestore._base.memory import machine_memory
from featurestore._base.rows import (
    Array,
    Batch,
    Indices,
    Ragged,
    bounds_of,
    dense,
    expand_ranges,
    lengths_name,
)
from featurestore._base.threads import thread_count
from featurestore._errors import CorruptStoreError, Damage, TooLargeError
from featurestore._format.decoder import BFLOAT16_BITS, Selection, bfloat16_bits
from featurestore._format.schema import ArraySpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan.draws import Choice, Ranges
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.view import View
from featurestore._read.changes import stale_error
from featurestore._read.chunks import CACHE_BYTES, ArrayReader, ChunkError, Task, Trailers, cache
from featurestore._read.gather import (
    OnText,
    number_tasks,
    range_tasks,
    record_tasks,
    row_tasks,
    run_tasks,
)
from featurestore._read.in_place import InPlace
from featurestore._read.recycling import Recycler
from featurestore._storage.base import Storage


class TextLimitError(Exception):
    """The strings of a read are longer than its caller allows."""


class _Part(NamedTuple):
    """The rows of a request that lie in one snapshot, sorted, and their places in the output."""

    snapshot: Snapshot
    rows: Indices
    places: slice | Indices


def read(
    view: View,
    positions: Indices | None = None,
    *,
    cached: bool = False,
    recycler: Recycler | None = None,
    trailers: Trailers | None = None,
    max_length: int | None = None,
    pad: Any = None,
    choices: Mapping[str, Choice] | None = None,
    text_limit: int | None = None,
    packed: Collection[str] = (),
    order: Indices | None = None,
    into: Mapping[str, Sequence[Array]] | None = None,
    narrow: Collection[str] = (),
    direct: Mapping[str, int] | None = None,
    later: list[Callable[[], None]] | None = None,
) -> Batch:
    """Return the view's columns at `positions`, which must be in range. None means all rows.

    `cached` is for callers that make many small reads: it keeps the chunks of small columns.
    `recycler` and `trailers` are for callers that make many large ones. Only the first
    `max_length` items of a ragged row are read, or else those that its column's choice takes.
    TextLimitError is raised as soon as the strings pass `text_limit` characters. The `packed`
    columns come as records (see `sparse.py`), and the `narrow` ones as `Output` says. `direct` is
    from `direct_reads`.

    With `pad`, a ragged column may come as `Ragged.padded` would give it, and then its lengths
    follow it. That saves holding the rows twice.

    `order`, a permutation, gives the rows at `positions[order]` with no need to sort those again.
    The columns in `into` are left out of the result: their rows fill the given arrays in turn.
    Calls that are added to `later` must run, on any threads, before the values are used.
    """
    count = len(view) if positions is None else len(positions)
    specs = [view.spec(name) for name in view.columns]
    if positions is None:
        check_fits(view, count * view.row_bytes())
        positions = np.arange(count)
    parts, into = _parts(view, positions, order), into or {}
    trailers = trailers or cache.trailers
    batch: Batch = {}
    urgent: list[Task] = []
    deferrable: list[Task] = []
    is_local = not any(part.snapshot.storage.is_remote for part in parts)
    on_text = None if text_limit is None else _text_counter(text_limit)
    with _naming_damage(view):
        for spec in specs:
            name, choice = spec.name, (choices or {}).get(spec.name)
            values = (
                replace(spec.values, data_type=BFLOAT16_BITS.name)
                if name in narrow
                else spec.values
            )
            in_flight = (direct or {}).get(name, 0)
            open_array = functools.partial(ArrayReader, trailers=trailers, direct=in_flight)
            # Text may pass its limit, and requests have threads of their own.
            tasks = deferrable if is_local and not values.is_text else urgent
            if spec.is_ragged:
                starts, lengths = _extents(name, parts, count, trailers)
                if choice:
                    ranges = choice.draw.ranges(choice.keys, lengths)
                else:
                    ranges = Ranges.one_each(np.zeros_like(starts), lengths.clip(0, max_length))
                bounds = bounds_of(ranges.lengths)[ranges.bounds]
                lengths, firsts = np.diff(bounds), bounds[:-1]
                longest = int(lengths.max(initial=0))
                if pad is None or values.is_text or longest > (max_length or longest):
                    items = _allocate(view, values, int(bounds[-1]), recycler)
                    batch[name] = Ragged(items, bounds)
                else:
                    items = _allocate(view, values, count * longest, recycler)
                    out = batch[name] = items.reshape(count, longest, *values.row_shape)
                    batch[lengths_name(name)], firsts = lengths, np.arange(count) * longest
                    fill = bfloat16_bits(np.array([pad], np.float32))[0] if name in narrow else pad
                    for row, length in zip(out, lengths.tolist(), strict=True):
                        np.copyto(row[length:], fill, "unsafe")
                tasks += _ragged_tasks(
                    name, parts, starts, ranges, items, firsts, open_array, on_text
                )
                continue
            if choice:
                length, *shape = values.row_shape
                drawn = replace(values, row_shape=(min(length, choice.draw.count), *shape))
                out = batch[name] = _allocate(view, drawn, count, recycler)
                whole = functools.partial(
                    read, recycler=recycler, trailers=trailers, narrow=narrow, direct=direct
                )
                urgent.append(
                    _drawing_task(view.select([name]), positions, order, choice, out, whole)
                )
                continue
            if name in packed:
                out = batch[name] = np.empty(count, object)
            elif name not in into:
                out = batch[name] = _allocate(view, values, count, recycler)
            for snapshot, rows, places in parts:
                array, entries = snapshot.locate(name, rows)
                if array is None:
                    out[places] = entries
                    continue
                reader, selection = open_array(snapshot.storage, array), Selection(entries, places)
                if name in packed:
                    tasks += record_tasks(reader, selection, out)
                elif name in into:
                    tasks += number_tasks(reader, selection, into[name])
                else:
                    keep = cached and array.length * array.row_bytes <= CACHE_BYTES // 2
                    tasks += row_tasks(reader, selection, out, cached=keep, on_text=on_text)
        size = sum(rows.nbytes for rows in batch.values()) + count * sum(map(view.row_bytes, into))
        if later is not None and len(deferrable) > len(specs) and thread_count() > 1:
            later += (functools.partial(_run_later, view, task) for task in deferrable)
        else:
            urgent += deferrable
        run_tasks(urgent, size, few=len(specs))
    return batch


def read_row(view: View, position: int) -> dict[str, Any]:
    """Return one row of each column, as `array[position]` would. The position must be in range."""
    row, snapshot = view.rows.row(position), view.snapshots[0]
    if len(view.snapshots) > 1:
        part = bisect.bisect_right(view.bounds, row) - 1
        row, snapshot = row - int(view.bounds[part]), view.snapshots[part]
    values = {}
    has_chunks = not isinstance(snapshot, ItemSnapshot) and not isinstance(
        snapshot.storage, InPlace
    )
    try:
        for name in view.columns:
            column = snapshot.by_name[name]
            if column.offsets is None and has_chunks:
                chunk, within = divmod(row, column.values.chunk_rows)
                value = cache.chunk(snapshot.storage, column.values, chunk)[within]
                values[name] = value.copy() if column.values.row_shape else value
            else:
                rows = read(view.select([name]), np.array([position]), cached=True)[name]
                values[name] = rows.values if isinstance(rows, Ragged) else rows[0]
    except ChunkError as error:
        raise _corrupt(error) from None
    return values


def read_lengths(view: View, name: str) -> Indices:
    """Return the length of every row of a ragged column."""
    with _naming_damage(view):
        return _extents(name, _parts(view, np.arange(len(view))), len(view))[1]


def _parts(view: View, positions: Indices, order: Indices | None = None) -> list[_Part]:
    rows, places = view.rows.at(positions), None
    if order is not None:
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
    if (rows[1:] < rows[:-1]).any():
        ascending = np.argsort(rows)
        rows, places = rows[ascending], ascending if places is None else places[ascending]
    cuts = rows.searchsorted(view.bounds)
    parts = []
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        span, offset = slice(*cuts[number : number + 2].tolist()), view.bounds[number]
        local = rows[span] - offset if offset else rows[span]
        parts.append(_Part(view.snapshots[number], local, span if places is None else places[span]))
    return parts


def _extents(
    name: str, parts: list[_Part], count: int, trailers: Trailers | None = None
) -> tuple[Indices, Indices]:
    """Return where each row's items start in its own snapshot, and how many there are."""
    starts, lengths = np.empty(count, np.int64), np.empty(count, np.int64)
    for snapshot, rows, places in parts:
        column = snapshot.by_name[name]
        assert column.offsets is not None
        needed = np.union1d(rows, rows[rows > 0] - 1)
        ends = np.empty(len(needed), np.int64)
        keep = column.offsets.raw_bytes <= CACHE_BYTES // 2
        reader = ArrayReader(snapshot.storage, column.offsets, trailers)
        selection = Selection(needed, slice(0, len(needed)))
        run_tasks(row_tasks(reader, selection, ends, cached=keep), ends.nbytes)
        if ends[0] < 0 or ends[-1] > column.values.length or (ends[1:] < ends[:-1]).any():
            chunks = (rows[[0, -1]] // column.offsets.chunk_rows).tolist()
            raise ChunkError(
                snapshot.storage, column.offsets, chunks, "the offsets are not in order"
            )
        at = needed.searchsorted(rows)
        starts[places] = first = np.where(rows > 0, ends[at - 1], 0)
        lengths[places] = ends[at] - first
    return starts, lengths


def _text_counter(limit: int) -> OnText:
    lock, total = threading.Lock(), 0

    def add(count: int) -> None:
        nonlocal total
        with lock:
            total += count
        if total > limit:
            raise TextLimitError

    return add


def _ragged_tasks(
    name: str,
    parts: list[_Part],
    starts: Indices,
    ranges: Ranges,
    out: Array,
    firsts: Indices,
    open_array: Callable[[Storage, ArraySpec], ArrayReader],
    on_text: OnText | None,
) -> Iterator[Task]:
    """Yield tasks that put each row's ranges end to end. It starts at `firsts` in `out`."""
    targets, per_row = bounds_of(ranges.lengths), np.diff(ranges.bounds)
    targets = targets[:-1] + (firsts - targets[ranges.bounds[:-1]]).repeat(per_row)

    def in_rows(task: Task, rows: Indices, first: Indices, counts: Indices) -> None:
        try:
            task.run()
        except ChunkError as error:
            hit = rows[(first < error.stop) & (first + counts > error.start)]
            error.start, error.stop = int(hit[0]), int(hit[-1]) + 1
            raise

    for snapshot, rows, places in parts:
        repeats = per_row[places]
        wanted, holders = expand_ranges(ranges.bounds[:-1][places], repeats), rows.repeat(repeats)
        first, counts = (
            starts[places].repeat(repeats) + ranges.starts[wanted],
            ranges.lengths[wanted],
        )
        reader = open_array(snapshot.storage, snapshot.by_name[name].values)
        for task in range_tasks(reader, first, counts, out, targets[wanted], on_text):
            yield task._replace(run=functools.partial(in_rows, task, holders, first, counts))


def _drawing_task(
    column: View,
    positions: Indices,
    order: Indices | None,
    choice: Choice,
    out: Array,
    read_whole: Callable[[View, Indices], Batch],
) -> Task:
    """Return the task that draws from a fixed column, whose chunks hold whole rows."""
    step = max(choice.room // column.row_bytes(), 1)

    def run() -> None:
        places = np.arange(len(positions)) if order is None else np.argsort(order)
        for start in range(0, len(positions), step):
            (rows,) = read_whole(column, positions[start : start + step]).values()
            some = places[start : start + step]
            out[some] = choice.draw.take(choice.keys[some], dense(rows))
            del rows

    return Task(run)


def _allocate(view: View, spec: ArraySpec, count: int, recycler: Recycler | None = None) -> Array:
    check_fits(view, count * spec.row_bytes)
    return (recycler or np).empty((count, *spec.row_shape), spec.dtype)


def check_fits(view: View, size: int) -> None:
    """Refuse a result that is larger than the machine's memory."""
    if size > machine_memory():
        raise TooLargeError(
            f"{view.location}: these rows take {format_size(size)}, and this process may use "
            f"{format_size(machine_memory())} of memory. Read fewer, or use batches or to_dask."
        )


def _run_later(view: View, task: Task) -> None:
    try:
        task.run()
    except ChunkError:
        with _naming_damage(view):
            raise


@contextlib.contextmanager
def _naming_damage(view: View) -> Iterator[None]:
    try:
        yield
    except ChunkError as error:
        for snapshot in view.snapshots:
            if isinstance(snapshot, ItemSnapshot) and snapshot.storage == error.storage:
                entries = np.array([error.start, error.stop - 1])
                first, last = snapshot.stored_rows(error.spec.name, entries).tolist()
                error.start, error.stop = first, last + 1
                break
        raise _corrupt(error) from None


def _corrupt(error: ChunkError) -> CorruptStoreError:
    damage = Damage(error.storage.location, error.spec.name, error.start, error.stop, error.reason)
    corrupt = stale_error(error.storage, error.spec) or CorruptStoreError(
        f"{damage.path}: column {damage.column!r} cannot be read within rows "
        f"{damage.start}:{damage.stop}: {damage.reason}. store.verify() lists all damaged rows, "
        "and the others stay readable. If the store was moved or deleted, open it where it now is."
    )
    corrupt.damage = [damage]
    return corrupt
