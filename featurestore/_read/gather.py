"""Rows of one array, as independent tasks that each fill their own part of the output."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import as_chunks, cache, decode_chunks, new_chunks
from featurestore._storage.base import Storage

Task: TypeAlias = Callable[[], None]

# A task decodes about this much, so that its scratch space stays in the CPU's cache.
TASK_BYTES = 1 << 20


def _group(chunks: Indices) -> tuple[list[int], list[int]]:
    """Return the distinct values of a sorted array, and the bounds of each one's run."""
    starts = np.flatnonzero(chunks[1:] != chunks[:-1]) + 1
    return [int(chunks[0]), *chunks[starts].tolist()], [0, *starts.tolist(), len(chunks)]


def _tasks(spec: ArraySpec, chunks: int, work: Callable[[int, int], None]) -> list[Task]:
    step = max(TASK_BYTES // spec.chunk_bytes, 1)
    return [functools.partial(work, i, min(i + step, chunks)) for i in range(0, chunks, step)]


def row_tasks(
    storage: Storage,
    spec: ArraySpec,
    rows: Indices,
    out: Array,
    places: Indices | None,
    *,
    cached: bool = False,
) -> list[Task]:
    """Return tasks that put the sorted `rows` into `out`: at `places`, or else in turn."""
    size = spec.chunk_rows
    chunks, bounds = _group(rows // size)
    distinct = bool((rows[1:] != rows[:-1]).all())

    def from_cache(first: int, stop: int) -> None:
        for i in range(first, stop):
            part = slice(bounds[i], bounds[i + 1])
            found = cache.get(storage, spec, chunks[i])[rows[part] - chunks[i] * size]
            out[part if places is None else places[part]] = found

    def from_storage(first: int, stop: int) -> None:
        wanted, part = chunks[first:stop], slice(bounds[first], bounds[stop])
        whole = distinct and part.stop - part.start == size * len(wanted)
        if whole and places is None:
            decode_chunks(storage, spec, wanted, as_chunks(spec, out[part]))
            return
        if whole and size == 1 and places is not None:
            targets = as_chunks(spec, out)
            decode_chunks(storage, spec, wanted, [targets[i] for i in places[part].tolist()])
            return
        scratch = new_chunks(spec, len(wanted))
        decode_chunks(storage, spec, wanted, as_chunks(spec, scratch))
        if not whole:
            shifts = (np.array(wanted) - np.arange(len(wanted))) * size
            within = rows[part] - np.repeat(shifts, np.diff(bounds[first : stop + 1]))
            if places is None:
                scratch.take(within, axis=0, out=out[part], mode="clip")
                return
            scratch = scratch.take(within, axis=0, mode="clip")
        assert places is not None
        out[places[part]] = scratch

    if cached:
        return [functools.partial(from_cache, 0, len(chunks))]
    return _tasks(spec, len(chunks), from_storage)


def range_tasks(
    storage: Storage, spec: ArraySpec, starts: Indices, lengths: Indices, out: Array, at: Indices
) -> list[Task]:
    """Return tasks that copy each range of an array's entries to `out[at:]`."""
    starts, at, lengths = starts[lengths > 0], at[lengths > 0], lengths[lengths > 0]
    if not len(starts):
        return []
    # Join the ranges that follow each other both on disk and in the output.
    ends = starts + lengths
    breaks = (starts[1:] != ends[:-1]) | (at[1:] != (at + lengths)[:-1])
    first, last = np.append(True, breaks), np.append(breaks, True)
    starts, at, ends = starts[first], at[first], ends[last]
    # Cut them into pieces that each lie in one chunk.
    size = spec.chunk_rows
    counts = (ends - 1) // size - starts // size + 1
    chunk_of = expand_ranges(starts // size, counts)
    order = np.argsort(chunk_of, kind="stable")
    chunk_of, range_of = chunk_of[order], np.repeat(np.arange(len(starts)), counts)[order]
    low = np.maximum(starts[range_of], chunk_of * size)
    count = np.minimum(ends[range_of], (chunk_of + 1) * size) - low
    target = at[range_of] + low - starts[range_of]
    chunks, bounds = _group(chunk_of)

    def work(first: int, stop: int) -> None:
        scratch = new_chunks(spec, stop - first)
        decode_chunks(storage, spec, chunks[first:stop], as_chunks(spec, scratch))
        part = slice(bounds[first], bounds[stop])
        bases = np.repeat(
            bounds_of([size] * (stop - first))[:-1], np.diff(bounds[first : stop + 1])
        )
        sources = (low[part] % size + bases).tolist()
        for source, to, n in zip(sources, target[part].tolist(), count[part].tolist(), strict=True):
            out[to : to + n] = scratch[source : source + n]

    return _tasks(spec, len(chunks), work)
