"""Rows of one array, as independent tasks that each fill their own part of the output."""

import functools
import operator
from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._base.threads import run_all, thread_count
from featurestore._format.schema import ArraySpec
from featurestore._plan.requests import cut_requests, stored_chunk_bytes
from featurestore._read.chunks import (
    Decode,
    Trailers,
    as_chunks,
    cache,
    decode_chunks,
    fetch_chunks,
    new_chunks,
)
from featurestore._read.remote import Request, page_size, request_threads
from featurestore._storage.base import Storage
from featurestore._storage.remote import RemoteStorage

Task: TypeAlias = Callable[[], None]

# A task decodes about this much, which spreads the cost of opening a shard and keeps a disk busy.
TASK_BYTES = 2 << 20


def _group(chunks: Indices) -> tuple[list[int], list[int]]:
    """Return the distinct values of a sorted array, and the bounds of each one's run."""
    starts = np.flatnonzero(chunks[1:] != chunks[:-1]) + 1
    return [int(chunks[0]), *chunks[starts].tolist()], [0, *starts.tolist(), len(chunks)]


def _tasks(
    storage: Storage,
    spec: ArraySpec,
    chunks: list[int],
    work: Callable[[Decode, int, int], None],
    trailers: Trailers | None,
) -> list[Task]:
    """Return tasks that between them call `work` on every stretch of `chunks`."""
    step, count = max(TASK_BYTES // spec.chunk_bytes, 1), len(chunks)
    if not isinstance(storage, RemoteStorage):
        decode = functools.partial(decode_chunks, storage, spec, trailers=trailers)
        return [
            functools.partial(work, decode, i, min(i + step, count)) for i in range(0, count, step)
        ]

    def request(first: int, stop: int) -> None:
        decode = fetch_chunks(storage, spec, chunks[first:stop])
        for i in range(first, stop, step):
            work(decode, i, min(i + step, stop))

    page, size = page_size(storage, spec), stored_chunk_bytes(spec)
    return [
        Request(functools.partial(request, a, b), (chunks[b - 1] - chunks[a] + page) * size)
        for a, b in pairwise(cut_requests(spec, chunks, page))
    ]


def run_tasks(tasks: list[Task], result_bytes: int, *, few: int = 1) -> None:
    """Run tasks on as many threads as suit them. `few` local ones are not worth a thread."""
    threads = 1 if len(tasks) <= few else thread_count()
    if requests := [task for task in tasks if isinstance(task, Request)]:
        threads = request_threads(requests, result_bytes)
    run_all(operator.call, tasks, threads)


def row_tasks(
    storage: Storage,
    spec: ArraySpec,
    rows: Indices,
    out: Array,
    places: Indices | None,
    *,
    cached: bool = False,
    trailers: Trailers | None = None,
) -> list[Task]:
    """Return tasks that put the sorted `rows` into `out`: at `places`, or else in turn."""
    size = spec.chunk_rows
    chunks, bounds = _group(rows // size)
    distinct = bool((rows[1:] != rows[:-1]).all())

    def from_cache(first: int, stop: int) -> None:
        for i in range(first, stop):
            part = slice(bounds[i], bounds[i + 1])
            found = cache.chunk(storage, spec, chunks[i])[rows[part] - chunks[i] * size]
            out[part if places is None else places[part]] = found

    def from_storage(decode: Decode, first: int, stop: int) -> None:
        wanted, part = chunks[first:stop], slice(bounds[first], bounds[stop])
        whole = distinct and part.stop - part.start == size * len(wanted)
        if whole and places is None:
            decode(wanted, as_chunks(spec, out[part]))
            return
        scratch = new_chunks(spec, len(wanted))
        decode(wanted, as_chunks(spec, scratch))
        if not whole:
            shifts = (np.array(wanted) - np.arange(len(wanted))) * size
            within = rows[part] - np.repeat(shifts, np.diff(bounds[first : stop + 1]))
            if places is None:
                scratch.take(within, axis=0, out=out[part], mode="clip")
                return
            scratch = scratch.take(within, axis=0, mode="clip")
        assert places is not None
        out[places[part]] = scratch

    # On an object store, either of these would make a request for each chunk.
    if not isinstance(storage, RemoteStorage):
        if cached:
            return [functools.partial(from_cache, 0, len(chunks))]
        few_repeats = 8 * len(chunks) >= 7 * len(rows)
        if size == 1 and few_repeats and places is not None and len(rows) == len(out):
            # Chunks of one row are taken in the output's order, and decode straight into it.
            chunks, places = rows[np.argsort(places)].tolist(), None
            bounds, distinct = list(range(len(rows) + 1)), True
    return _tasks(storage, spec, chunks, from_storage, trailers)


def range_tasks(
    storage: Storage,
    spec: ArraySpec,
    starts: Indices,
    lengths: Indices,
    out: Array,
    at: Indices,
    trailers: Trailers,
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

    def work(decode: Decode, first: int, stop: int) -> None:
        scratch = new_chunks(spec, stop - first)
        decode(chunks[first:stop], as_chunks(spec, scratch))
        part = slice(bounds[first], bounds[stop])
        bases = np.repeat(
            bounds_of([size] * (stop - first))[:-1], np.diff(bounds[first : stop + 1])
        )
        sources = (low[part] % size + bases).tolist()
        for source, to, n in zip(sources, target[part].tolist(), count[part].tolist(), strict=True):
            out[to : to + n] = scratch[source : source + n]

    return _tasks(storage, spec, chunks, work, trailers)
