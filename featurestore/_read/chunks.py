"""The reader of one array, local or remote, and a small cache of decoded chunks."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from featurestore._base.lru import LRUCache
from featurestore._base.rows import Array, Indices
from featurestore._base.threads import thread_count
from featurestore._format.codecs import FormatError
from featurestore._format.decoder import (
    Chunks,
    Located,
    Output,
    Selection,
    decode_chunks,
    decode_shards,
    layout_of,
    new_chunks,
)
from featurestore._format.kernel import Layout, Shards
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import Trailer, locate_few, missing_is_damage, trailer_bytes
from featurestore._plan.requests import stored_chunk_bytes
from featurestore._read.remote import RemoteChunks
from featurestore._storage.base import Blob, Storage, explain_failures
from featurestore._storage.remote import RemoteStorage

CACHE_BYTES = 32 << 20
_KEPT_TRAILER_BYTES = 4 << 20
_CHUNKS_A_VISIT = 64
# A task decodes at most this much, which amortizes Python's overhead and keeps a disk busy.
_TASK_BYTES = 8 << 20
# Outside the kernel it holds its stored chunks all at once, and at most this much of them.
_HELD_BYTES = 2 << 20
# Less than this is not worth a thread.
_LEAST_TASK_BYTES = 1 << 20
# Each thread has at most this many shards open, and all of them this share of the process's limit.
_MOST_OPEN_SHARDS = 64
_OPEN_FILES_SHARE = 8

# Takes the chunks of one task, and the rows that are wanted of them.
Consume: TypeAlias = Callable[[Chunks, Selection], None]


class Task(NamedTuple):
    """One thread's work. On an object store it mostly waits, for about `request_bytes`."""

    run: Callable[[], None]
    request_bytes: int = 0


class ChunkError(Exception):
    """Entries `start` to `stop` of an array cannot be read."""

    def __init__(self, storage: Storage, spec: ArraySpec, chunks: list[int], reason: str):
        super().__init__(reason)
        self.storage, self.spec, self.reason = storage, spec, reason
        self.start = chunks[0] * spec.chunk_rows
        self.stop = min((chunks[-1] + 1) * spec.chunk_rows, spec.length)


class Trailers:
    """The trailers of the shards that Python has opened for a caller, until they fill `room` bytes.

    A kept trailer may outlive its file. An append leaves the whole chunks as they were, and any
    other chunk fails the listed checksum, upon which the reader looks at the file afresh.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: dict[tuple[str, bytes, int, int, int], Trailer] = {}
        self._visits: Counter[Hashable] = Counter()

    def locate(
        self, location: str, spec: ArraySpec, number: int, blob: Blob, slots: Indices
    ) -> Indices:
        """Return `Trailer.locate`, reading in proportion to the chunks unless it can be kept."""
        key = location, spec.id, number, spec.author_of(number), spec.rows_in(number)
        if known := self._known.get(key):
            return known.locate(slots)
        chunks = -(-spec.rows_in(number) // spec.chunk_rows)
        if self._room >= Trailer.memory(chunks):
            # For reads of single chunks, a long trailer is cached only after enough misses.
            if len(slots) > 1 or self._visits[key] >= chunks // _CHUNKS_A_VISIT:
                self._room -= Trailer.memory(chunks)
                trailer = self._known.setdefault(key, Trailer(blob, spec, number, chunks))
                return trailer.locate(slots)
            self._visits[key] += 1
        # One read is quicker than many, and is worth eight times the entries, or an eighth more.
        if trailer_bytes(spec) <= 1024 + len(slots) * (8 * 20 + stored_chunk_bytes(spec) // 8):
            return Trailer(blob, spec, number, chunks).locate(slots)
        return locate_few(blob, spec, number, slots)


@dataclass(frozen=True)
class LocalChunks:
    """The chunks of an array in files. Chunks are always given in ascending order."""

    storage: Storage
    spec: ArraySpec
    trailers: Trailers
    direct: int

    def cut(self, chunks: Indices) -> list[tuple[int, int, int]]:
        """Cut chunks into tasks for `open`: the start and stop of each, and its `request_bytes`."""
        spec, bounds = self.spec, [0]
        step = min(_task_chunks(spec, len(chunks)), _HELD_BYTES // stored_chunk_bytes(spec) or 1)
        first, last = (chunks.item(end) // spec.shard_chunks for end in (0, -1))
        if len(chunks) <= step and first == last:
            return [(0, len(chunks), 0)]
        shards, most = chunks // spec.shard_chunks, _most_open_shards()
        # How many other shards come before each chunk's.
        passed = np.append(0, np.cumsum(shards[1:] != shards[:-1]))
        while (first := bounds[-1]) < len(chunks):
            bounds.append(min(first + step, int(passed.searchsorted(passed[first] + most))))
        return [(first, stop, 0) for first, stop in pairwise(bounds)]

    @contextmanager
    def open(self, chunks: Indices, *, afresh: bool) -> Iterator[Located]:
        """Find some or all of one task's chunks. With `afresh`, an earlier attempt has failed."""
        storage, spec = self.storage, self.spec
        blobs, entries = [], []
        with explain_failures(storage.location, f"read {spec.name!r}"), missing_is_damage():
            try:
                for number, some in _by_shard(chunks, spec.shard_chunks):
                    blobs.append(blob := storage.open(spec.shard_key(number)))
                    entries.append(
                        Trailer(blob, spec, number).locate(some)
                        if afresh
                        else self.trailers.locate(storage.location, spec, number, blob, some)
                    )
                yield Located(list(zip(blobs, entries, strict=True)), self.direct)
            finally:
                for blob in blobs:
                    blob.close()


def _by_shard(chunks: Indices, size: int) -> Iterator[tuple[int, Indices]]:
    """Yield the number of each shard, and the places of these ascending chunks in it."""
    while len(chunks):
        number = chunks.item(0) // size
        stop = (number + 1) * size
        count = len(chunks) if chunks.item(-1) < stop else chunks.searchsorted(stop)
        yield number, chunks[:count] - number * size
        chunks = chunks[count:]


def _task_chunks(spec: ArraySpec, count: int) -> int:
    """Return the chunks in a task. Tasks are equal, and as many for each thread."""
    least = _LEAST_TASK_BYTES // spec.chunk_bytes or 1
    if count <= least:
        return least
    threads = thread_count()
    rounds = -(-count // ((_TASK_BYTES // spec.chunk_bytes or 1) * threads))
    return max(-(-count // (rounds * threads)), least)


def _most_open_shards() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return max(min(limit // _OPEN_FILES_SHARE // thread_count(), _MOST_OPEN_SHARDS), 1)


class ArrayReader:
    """Any rows of one array, wherever it is kept. `direct` is as in `Located`."""

    def __init__(
        self, storage: Storage, spec: ArraySpec, trailers: Trailers | None = None, direct: int = 0
    ) -> None:
        self.storage, self.spec, self.direct = storage, spec, direct
        self._source: LocalChunks | RemoteChunks = (
            RemoteChunks(cast(RemoteStorage, storage), spec)
            if storage.is_remote
            else LocalChunks(storage, spec, trailers or Trailers(0), direct)
        )

    def number_tasks(self, selection: Selection, out: Output) -> list[Task]:
        """Return independent tasks that between them put the selected rows into `out`."""
        spec = self.spec
        if self.storage.is_remote or out.handle is None:
            return self.tasks(selection, functools.partial(decode_chunks, spec, out))
        folder, _, suffix = spec.shard_key(0).partition("/c/0")
        shards = Shards(
            os.fsencode(f"{self.storage.location}/{folder}/c/"),
            suffix.encode(),
            spec.id,
            spec.author_bytes,
            spec.length,
            spec.shard_chunks,
            _most_open_shards(),
        )
        parts = [selection]
        if len(selection.rows) * spec.chunk_bytes > _LEAST_TASK_BYTES:
            bounds = selection.by_chunk(spec)[1]
            starts = bounds[: -1 : _task_chunks(spec, len(bounds) - 1)].tolist()
            parts = [selection[a:b] for a, b in pairwise([*starts, len(selection.rows)])]
        decode = functools.partial(self._decode, layout_of(spec, out), shards, out)
        return [Task(functools.partial(decode, part)) for part in parts]

    def _decode(self, layout: Layout, shards: Shards, out: Output, selection: Selection) -> None:
        """Leave a task to the kernel, so that it needs the GIL only at its start and its end."""
        if not decode_shards(layout, out, shards, selection, self.direct):
            for task in self.tasks(selection, functools.partial(decode_chunks, self.spec, out)):
                task.run()

    def tasks(self, selection: Selection, consume: Consume) -> list[Task]:
        """Return independent tasks that between them hand all of the selection to `consume`."""
        chunks, bounds = selection.by_chunk(self.spec)
        return [
            Task(
                functools.partial(self.run, chunks[a:b], selection[bounds[a] : bounds[b]], consume),
                size,
            )
            for a, b, size in self._source.cut(chunks)
        ]

    def run(
        self, chunks: Indices, selection: Selection, consume: Consume, *, afresh: bool = False
    ) -> None:
        """Run one task. After a FormatError, `consume` is given the same rows again, in parts."""
        try:
            with self._source.open(chunks, afresh=afresh) as opened:
                consume(opened, selection)
            return
        except FormatError as error:
            if afresh and len(chunks) == 1:
                raise ChunkError(self.storage, self.spec, chunks.tolist(), str(error)) from None
        # Bisect, to find the chunk that is at fault.
        bounds = selection.by_chunk(self.spec)[1]
        for first, stop in pairwise(sorted({0, len(chunks) // 2, len(chunks)})):
            part = selection[bounds[first] : bounds[stop]]
            self.run(chunks[first:stop], part, consume, afresh=True)


def read_chunk(
    storage: Storage, spec: ArraySpec, chunk: int, trailers: Trailers | None = None
) -> Array:
    """Return the rows of a chunk, with those that pad the array's last one."""
    rows = new_chunks(spec, 1)
    # One array for all three, as each call to NumPy is a fair part of a small chunk's time.
    selection = Selection(*np.array([[chunk * spec.chunk_rows], [0], [spec.chunk_rows]]))
    for task in ArrayReader(storage, spec, trailers).number_tasks(selection, Output(spec, rows)):
        task.run()
    return rows


class _ChunkCache(LRUCache):
    """The chunks most recently used, for callers that ask for a few rows at a time.

    Callers that keep no `trailers` of their own share these.
    """

    def reset(self) -> None:
        super().reset()
        self.trailers = Trailers(_KEPT_TRAILER_BYTES)

    def chunk(self, storage: Storage, spec: ArraySpec, chunk: int) -> Array:
        """Return a decoded chunk. It is shared, so copy what you take from it."""
        # A shard's author and its number of rows fix its values, in every copy of the store.
        shard = chunk // spec.shard_chunks
        key = (spec.id, spec.author_of(shard), spec.rows_in(shard), chunk)
        rows: Array | None = self.get(key)
        if rows is not None:
            return rows
        rows = read_chunk(storage, spec, chunk, self.trailers)
        size = 512 + (sum(64 + len(text) for text in rows.flat) if spec.is_text else rows.nbytes)
        return self.setdefault(key, rows, size)


cache = _ChunkCache(CACHE_BYTES)
