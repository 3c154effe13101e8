"""Appending to one array.

An `Appender` is immutable: each step returns a new one, and writes only past the bytes that the old
one relies on. So an append that fails, or that Ctrl-C cuts short, is undone by dropping its result.
Encoded chunks go straight to a temporary file, and no shard is ever held in memory.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._base.threads import run_in_order, thread_count
from featurestore._format import kernel
from featurestore._format.codecs import RAW, FormatError, choose_codec, is_intact
from featurestore._format.decoder import new_chunks
from featurestore._format.schema import STRING_OVERHEAD, ArraySpec, choose_layout
from featurestore._format.shard import Authors, ShardReader, build_trailer
from featurestore._plan.budget import (
    encode_ahead_bytes,
    encode_task_bytes,
    pending_bytes,
    unwritten_bytes,
)
from featurestore._storage import files
from featurestore._storage.base import Buffer, Storage
from featurestore._write.chunking import NO_SIZES, string_sizes, unfilled

Convert = Callable[[Array], Array]
# A shard's array, how often that has been rechunked, and its number.
ShardKey = tuple[str, int, int]
# The sizes of shards.
Published = dict[ShardKey, int]

# A task converts and encodes about this much.
_TASK_BYTES = 1 << 20
_BUFFER_BYTES = 4 << 20
# Encoded chunks are written about this much at a time.
_WRITE_BYTES = 2 << 20
_SAMPLE_BYTES = 512 << 10
_STRINGS_BYTES = 16 << 20


def _as_is(rows: Array) -> Array:
    return rows


def _as_objects(rows: Array) -> Array:
    return np.ascontiguousarray(rows, object)


@dataclass(frozen=True)
class _Shard:
    number: int
    # The stored size of each whole chunk so far, and their checksums end to end.
    sizes: tuple[int, ...] = ()
    checksums: bytes = b""
    # The writers that put rows into it before this one.
    earlier: Authors = ()

    def extended(self, chunks: list[list[Buffer]]) -> "_Shard":
        sizes = (*self.sizes, *(len(body) + 4 for body, _ in chunks))
        checksums = self.checksums + b"".join(checksum for _, checksum in chunks)
        return _Shard(self.number, sizes, checksums, self.earlier)


@dataclass(frozen=True)
class Appender:
    storage: Storage
    # The array as last published. Its codec is provisional while `compression` is set.
    spec: ArraySpec
    author: int
    # The budgets for encoding, and for the rows that wait until they are worth it.
    memory: int
    pending_bytes: int
    compression: str | None
    length: int = 0
    text_bytes: int = 0
    # The last `pending` rows wait in `buffer`, converted but not encoded.
    buffer: Array | None = None
    pending: int = 0
    # The bytes of each pending row's strings.
    sizes: Indices = field(default_factory=NO_SIZES.copy)
    # How often this writer has rechunked the array. Each layout has temporary files of its own.
    rechunks: int = 0
    shard: _Shard = _Shard(0)
    # Full shards whose temporary files are not yet published, and the bytes of those that are.
    full: tuple[_Shard, ...] = ()
    full_bytes: int = 0

    @classmethod
    def resume(cls, fresh: Self, full_bytes: int) -> Self:
        """Continue after the committed rows of `fresh.spec`, once the tail has been checked."""
        spec = fresh.spec
        if not spec.length:
            return fresh
        number, rows = divmod(spec.length, spec.shard_rows)
        whole, pending = divmod(rows, spec.chunk_rows)
        shard, buffer = _Shard(number), fresh._new_buffer(spec.chunk_rows if pending else 0)
        if rows:
            with ShardReader(fresh.storage, spec, number) as reader:
                sizes = tuple(len(c) for group in _groups(reader, whole) for c in group)
                if pending:
                    buffer[: spec.chunk_rows] = reader.decode(range(whole, whole + 1))
                authors = reader.trailer.authors
                # The file may hold rows that a killed writer never committed.
                last = [author for author, _ in authors].index(spec.author_of(number))
                earlier = (*authors[:last], (spec.author_of(number), rows))
                shard = _Shard(number, sizes, reader.trailer.checksums(whole), earlier)
        return replace(
            fresh,
            compression=None,
            length=spec.length,
            text_bytes=spec.text_bytes,
            buffer=buffer,
            pending=pending,
            sizes=string_sizes(spec, buffer[:pending]) if spec.is_text else NO_SIZES,
            shard=shard,
            full_bytes=full_bytes,
        )

    @property
    def filled_a_shard(self) -> bool:
        """Whether a shard has been filled since the array was last published."""
        return self.shard.number > self.spec.length // self.spec.shard_rows

    @property
    def unpublished(self) -> dict[ShardKey, _Shard]:
        """The full shards."""
        return {(self.spec.name, self.rechunks, shard.number): shard for shard in self.full}

    def extended(self, rows: Array, convert: Convert, text_bytes: int = 0) -> Self:
        """Return the appender with these rows added. It keeps no reference to them."""
        size, pending = self.spec.chunk_rows, self.pending
        state, rest, buffer, capacity = self, rows, self.buffer, self._capacity
        if buffer is None or len(buffer) < min(pending + len(rows), capacity):
            buffer = self._new_buffer(pending + len(rows))
            if self.buffer is not None:
                buffer[:pending] = self.buffer[:pending]
        if pending + len(rows) >= capacity:
            head = -pending % size
            buffer[pending : pending + head] = convert(rows[:head])
            stop = len(rows) - (len(rows) - head) % size
            parts = [(buffer[: pending + head], _as_is), (rows[head:stop], convert)]
            # These strings may be far longer than the published ones.
            row_bytes = replace(self.spec, length=len(rows), text_bytes=text_bytes).row_bytes
            state = self._with_codec(parts)._with_chunks(parts, row_bytes, thread_count())
            buffer, pending, rest = self._new_buffer(len(rows) - stop), 0, rows[stop:]
        buffer[pending : pending + len(rest)] = convert(rest)
        return replace(
            state,
            length=self.length + len(rows),
            text_bytes=self.text_bytes + text_bytes,
            buffer=buffer,
            pending=pending + len(rest),
        )

    def with_strings(self, rows: Array, sizes: Indices) -> Self:
        """Like `extended`, in parts of bounded size, since a batch's mean length may mislead."""
        state, step = self, min(max(pending_bytes(self.memory), _TASK_BYTES), _STRINGS_BYTES)
        parts = np.cumsum(sizes + STRING_OVERHEAD * self.spec.row_items) // step
        cuts = np.flatnonzero(parts[1:] != parts[:-1]) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            state = state.extended(rows[start:stop], _as_objects, int(sizes[start:stop].sum()))
        return replace(state, sizes=unfilled(np.append(self.sizes, sizes), self.spec.chunk_rows))

    def rechunked(self, spec: ArraySpec, storage: Storage) -> Self:
        """Return an appender of the same strings in the layout of `spec`, all unpublished."""
        budgets, count = (self.memory, self.pending_bytes), self.rechunks + 1
        state = type(self)(storage, spec, self.author, *budgets, self.compression, rechunks=count)
        for rows in self.strings():
            state = state.with_strings(rows, string_sizes(spec, rows))
        return state

    def strings(self) -> Iterator[Array]:
        """Yield all rows so far, a chunk at a time. No shard may be on its way to the storage."""
        spec, shards = self.spec, (*self.full, self.shard)
        stored = replace(spec, length=shards[0].number * spec.shard_rows, authors=self._authors)
        for number in range(stored.shard_count):
            with ShardReader(self.storage, stored, number) as reader:
                yield from (reader.decode(range(n, n + 1)) for n in range(spec.shard_chunks))
        for shard in (shard for shard in shards if shard.sizes):
            with open(self._temporary_file(shard), "rb") as file:
                for size in shard.sizes:
                    if not is_intact(chunk := memoryview(file.read(size))):
                        raise FormatError("a chunk fails its checksum")
                    spec.codec.decode(chunk[:-4], (rows := new_chunks(spec, 1)).reshape(-1))
                    yield rows
        if self.buffer is not None and self.pending:
            yield self.buffer[: self.pending]

    def publish_full(self) -> Published:
        """Publish the full shards. Another thread may do so while this one's successors append."""
        rows = self.spec.shard_rows
        return {key: self._publish(shard, rows, []) for key, shard in self.unpublished.items()}

    def without(self, published: Published) -> Self:
        """Return the appender less the full shards that have been published."""
        if not self.full:
            return self
        size = sum(published.get(key, 0) for key in self.unpublished)
        full = tuple(shard for key, shard in self.unpublished.items() if key not in published)
        return replace(self, full=full, full_bytes=self.full_bytes + size)

    def published(self) -> Self:
        """Put every row into a durable shard. The result's `spec` is ready to be committed."""
        if self.length == self.spec.length:
            return self
        assert self.buffer is not None
        state = self._trimmed()
        spec = state.spec
        rest = self.pending % spec.chunk_rows
        whole = self.pending - rest
        state = state._with_codec([(self.buffer[: self.pending], _as_is)])
        # On this thread alone, since a writer may be closed while the interpreter exits.
        state = state._with_chunks([(self.buffer[:whole], _as_is)], spec.row_bytes, 1)
        state = state.without(state.publish_full())
        buffer = state._new_buffer(spec.chunk_rows)
        buffer[:rest] = self.buffer[whole : self.pending]
        buffer[rest : spec.chunk_rows] = spec.blank
        last = state.spec.codec.encode(buffer[: spec.chunk_rows]) if rest else []
        rows = self.length % spec.shard_rows
        tail_bytes = state._publish(state.shard, rows, last) if rows else 0
        spec = replace(
            state.spec,
            length=self.length,
            authors=self._authors,
            stored_bytes=state.full_bytes + tail_bytes,
            text_bytes=self.text_bytes,
        )
        return replace(state, spec=spec, buffer=buffer, pending=rest)

    @property
    def _authors(self) -> tuple[tuple[int, int], ...]:
        """The authors of the array, once this writer's rows are published."""
        first = self.spec.length // self.spec.shard_rows
        authors = tuple(run for run in self.spec.authors if run[0] < first)
        is_last = authors and authors[-1][1] == self.author
        return authors if is_last else (*authors, (first, self.author))

    @property
    def _capacity(self) -> int:
        """The rows that are collected before they are encoded."""
        chunks = min(self.pending_bytes, _BUFFER_BYTES) // self.spec.chunk_bytes
        # Strings may turn out far longer than the first ones were.
        return self.spec.chunk_rows * (1 if self.spec.is_text else max(chunks, 1))

    def _new_buffer(self, rows: int) -> Array:
        """Return room for this many rows and more. A huge chunk gets its room by doubling."""
        spec = self.spec
        count = self._capacity if spec.is_text else max(2 * rows, _BUFFER_BYTES // spec.row_bytes)
        return np.empty((min(count, self._capacity), *spec.row_shape), spec.dtype)

    def _trimmed(self) -> Self:
        """Shrink a new array's huge chunk to its rows, as every read would decode the padding."""
        spec = self.spec
        size = max((2 * self.length - 1) * spec.row_bytes, _BUFFER_BYTES)
        if self.compression is None or size >= spec.chunk_bytes:
            return self
        rows, chunks = choose_layout(spec.row_bytes, size)
        return replace(self, spec=replace(spec, chunk_rows=rows, shard_chunks=chunks))

    def _with_codec(self, parts: list[tuple[Array, Convert]]) -> Self:
        if self.compression is None:
            return self
        spec = self.spec
        rows, convert = max(parts, key=lambda part: len(part[0]))
        starts = range(0, len(rows), spec.chunk_rows)
        count = min(max(_SAMPLE_BYTES // spec.chunk_bytes, 4), 256)
        samples = []
        for start in starts[:: -(-len(starts) // count)]:
            chunk = convert(rows[start : start + spec.chunk_rows]).reshape(-1)
            skip = max(len(chunk) - _SAMPLE_BYTES // chunk.itemsize, 0) // 2
            samples.append(chunk[skip : len(chunk) - skip].copy())
        codec = choose_codec(self.compression, samples, spec.codec)
        if self.compression == "auto" and codec.records is None and _is_for_single_rows(spec):
            stored = sum(len(codec.encode(sample)[0]) for sample in samples)
            if 3 * stored > 2 * sum(sample.nbytes for sample in samples):
                codec = codec.compressed_as(RAW)
        return replace(self, spec=replace(spec, codec=codec), compression=None)

    def _with_chunks(
        self, parts: list[tuple[Array, Convert]], row_bytes: int, threads: int
    ) -> Self:
        """Encode whole chunks and add them to the temporary files."""
        spec, size = self.spec, self.spec.chunk_rows
        step = size * max(min(_TASK_BYTES, encode_task_bytes(self.memory)) // (size * row_bytes), 1)
        tasks = [
            (rows[start : start + step], convert)
            for rows, convert in parts
            for start in range(0, len(rows), step)
        ]

        def encode(task: tuple[Array, Convert]) -> list[list[Buffer]]:
            rows = task[1](task[0])
            return spec.codec.encode_chunks(rows, len(rows) // size)

        shard, full = self.shard, self.full
        waiting: list[list[Buffer]] = []

        def flush() -> None:
            nonlocal shard, full
            while waiting:
                room = spec.shard_chunks - len(shard.sizes)
                shard = self._write(shard, waiting[:room])
                del waiting[:room]
                if len(shard.sizes) == spec.shard_chunks:
                    shard, full = _Shard(shard.number + 1), (*full, shard)

        def collect(encoded: list[list[list[Buffer]]]) -> None:
            waiting.extend(itertools.chain.from_iterable(encoded))
            # zstandard's result keeps room for the raw chunk, however little of it is used.
            held = len(waiting) * size * row_bytes
            if (
                held >= unwritten_bytes(self.memory)
                or sum(len(body) for body, _ in waiting) >= _WRITE_BYTES
            ):
                flush()

        # Backpressure: encoding may run ahead of a slow disk by only this many tasks.
        count = max(encode_ahead_bytes(self.memory) // (step * row_bytes), 1)
        # Rows that are stored as they come need only checksums, and the twin's hold the GIL.
        as_given = spec.codec.is_raw and all(rows.dtype == spec.dtype for rows, _ in parts)
        threads = 1 if as_given and not kernel.in_use else min(threads, max(count // 4, 1))
        for first in range(0, len(tasks), count):
            run_in_order(encode, collect, tasks[first : first + count], threads)
        flush()
        return replace(self, shard=shard, full=full)

    def _write(self, shard: _Shard, chunks: list[list[Buffer]]) -> _Shard:
        buffers = [buffer for chunk in chunks for buffer in chunk]
        files.write_at(self._temporary_file(shard), sum(shard.sizes), buffers)
        return shard.extended(chunks)

    def _publish(self, shard: _Shard, rows: int, last_chunk: list[Buffer]) -> int:
        """Publish a shard that holds `rows` rows, and return its size."""
        whole = shard.extended([last_chunk]) if last_chunk else shard
        trailer = build_trailer(
            self.spec,
            shard.number,
            whole.sizes,
            whole.checksums,
            (*shard.earlier, (self.author, rows)),
        )
        file = self._temporary_file(shard)
        files.write_at(file, sum(shard.sizes), [*last_chunk, trailer], final=True)
        self.storage.publish(file, self.spec.shard_key(shard.number))
        return sum(whole.sizes) + len(trailer)

    def _temporary_file(self, shard: _Shard) -> str:
        """Return the path of a temporary file that starts with the shard's whole chunks.

        Publishing uses the file up, so a tail that grows again starts as a copy of its own chunks.
        """
        spec = self.spec
        mark = f"{self.author:016x}.{self.rechunks}"
        file = self.storage.temporary_file(spec.shard_key(shard.number), mark)
        if (os.path.getsize(file) if os.path.exists(file) else 0) >= sum(shard.sizes):
            return file
        rows = len(shard.sizes) * spec.chunk_rows
        author = next((author for author, end in shard.earlier if end >= rows), self.author)
        wanted = replace(spec, length=shard.number * spec.shard_rows + rows, authors=((0, author),))
        with ShardReader(self.storage, wanted, shard.number) as reader:
            if reader.trailer.checksums(len(shard.sizes)) != shard.checksums:
                raise FormatError("its last shard has been changed")
            offset = 0
            for group in _groups(reader, len(shard.sizes)):
                files.write_at(file, offset, group)
                offset += sum(map(len, group))
        return file


def _is_for_single_rows(spec: ArraySpec) -> bool:
    """Small chunks of large rows are for random reads, which decompressing makes far slower."""
    return not spec.is_text and spec.row_bytes >= 1 << 10 and spec.chunk_bytes <= 16 << 10


def _groups(reader: ShardReader, count: int) -> Iterator[list[memoryview]]:
    """Yield a shard's first chunks as they are stored, checked, and a few at a time."""
    groups = np.cumsum(reader.trailer.locate(range(count))[:, 1]) // _BUFFER_BYTES
    for _, slots in itertools.groupby(range(count), groups.item):
        yield reader.read_span(list(slots))
