"""Rows of one array, as independent tasks that each fill their own part of the output."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices, expand_ranges
from featurestore._base.threads import run_all, thread_count
from featurestore._format.decoder import (
    Chunks,
    Output,
    Selection,
    decode_chunks,
    in_text_steps,
    load,
)
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import ArrayReader, Task, cache
from featurestore._read.in_place import InPlace
from featurestore._read.remote import request_threads

# Is told how many characters each step of decoding has added to the output.
OnText: TypeAlias = Callable[[int], None]
_SHORT_TEXT_BYTES = 128


def is_short_text(spec: ArraySpec) -> bool:
    """Short strings are mostly made under the GIL, so a second thread only contends for it."""
    return spec.is_text and spec.row_bytes <= _SHORT_TEXT_BYTES * spec.row_items


def run_tasks(tasks: list[Task], result_bytes: int, *, few: int = 1) -> None:
    """Run tasks on as many threads as suit them. `few` local ones are not worth a thread."""
    threads = 1 if len(tasks) <= few else thread_count()
    if requests := [task.request_bytes for task in tasks if task.request_bytes]:
        threads = request_threads(requests, result_bytes)
    run_all(operator.call, [task.run for task in tasks], threads)


def row_tasks(
    reader: ArrayReader,
    selection: Selection,
    out: Array,
    *,
    cached: bool = False,
    on_text: OnText | None = None,
) -> list[Task]:
    """Return tasks that put the selected rows into `out`. `cached` keeps the decoded chunks."""
    storage, spec = reader.storage, reader.spec

    def from_cache() -> None:
        chunks, bounds = selection.by_chunk(spec)
        for chunk, (first, stop) in zip(chunks.tolist(), pairwise(bounds.tolist()), strict=True):
            part = selection[first:stop]
            out[part.places] = cache.chunk(storage, spec, chunk)[part.rows % spec.chunk_rows]

    def text(chunks: Chunks, wanted: Selection) -> None:
        for some, part in in_text_steps(spec, chunks, wanted):
            decode_chunks(spec, Output(spec, out), some, part)
            if on_text:
                on_text(sum(map(len, out[part.output_rows()].ravel().tolist())))

    if isinstance(storage, InPlace):
        return number_tasks(reader, selection, [out])
    # On an object store the cache would make a request for each chunk.
    if cached and not storage.is_remote:
        return [Task(from_cache)]
    if not spec.is_text:
        return number_tasks(reader, selection, [out])
    tasks = reader.tasks(selection, text)
    if storage.is_remote or not is_short_text(spec):
        return tasks
    return [Task(functools.partial(run_all, operator.call, [task.run for task in tasks], 1))]


def number_tasks(reader: ArrayReader, selection: Selection, out: Sequence[Array]) -> list[Task]:
    """Return tasks that put the selected rows into arrays that hold the output in turn."""
    output = Output(reader.spec, *out)
    if isinstance(reader.storage, InPlace):
        return reader.storage.tasks(reader.spec, selection, output, reader.direct)
    return reader.number_tasks(selection, output)


def record_tasks(reader: ArrayReader, selection: Selection, out: Array) -> list[Task]:
    """Return tasks that put the records of a packed array's selected rows into an object array."""
    spec, form = reader.spec, reader.spec.codec.records

    def pick(chunks: Chunks, wanted: Selection) -> None:
        assert form is not None
        rows, bounds = (wanted.rows % spec.chunk_rows).tolist(), wanted.by_chunk(spec)[1].tolist()
        records = []
        for body, (first, stop) in zip(load(chunks).bodies(), pairwise(bounds), strict=True):
            records += form.pick(body, spec.chunk_rows, rows[first:stop])
        out[wanted.places] = np.array(records, object)

    return reader.tasks(selection, pick)


def range_tasks(
    reader: ArrayReader,
    starts: Indices,
    lengths: Indices,
    out: Array,
    at: Indices,
    on_text: OnText | None,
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
    # Then cut them wherever a chunk ends.
    size = reader.spec.chunk_rows
    counts = (ends - 1) // size - starts // size + 1
    chunk_of = expand_ranges(starts // size, counts)
    order = np.argsort(chunk_of, kind="stable")
    chunk_of, range_of = chunk_of[order], np.repeat(np.arange(len(starts)), counts)[order]
    low = np.maximum(starts[range_of], chunk_of * size)
    count = np.minimum(ends[range_of], (chunk_of + 1) * size) - low
    selection = Selection(low, at[range_of] + low - starts[range_of], count)
    return row_tasks(reader, selection, out, on_text=on_text)
