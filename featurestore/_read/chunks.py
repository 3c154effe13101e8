"""Whole chunks of one array, checked and decoded, and a small cache of them."""

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from featurestore._base.lru import LRUCache
from featurestore._base.rows import Array
from featurestore._base.threads import thread_count
from featurestore._errors import FeatureStoreError
from featurestore._format.codecs import FormatError, is_intact
from featurestore._format.loading import load_chunks
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader, Trailer
from featurestore._read import remote
from featurestore._storage.base import Storage, storage_error
from featurestore._storage.remote import RemoteStorage

CACHE_BYTES = 32 << 20
# Each thread has at most this many shards open, and all of them this share of the process's limit.
_MOST_OPEN_SHARDS = 16
_OPEN_FILES_SHARE = 8

# Decodes chunks of one array, each into its row of an array from `as_chunks`.
Decode: TypeAlias = Callable[[Sequence[int], Array], None]


class ChunkError(Exception):
    """Entries `start` to `stop` of an array cannot be read."""

    def __init__(self, storage: Storage, spec: ArraySpec, chunks: Sequence[int], reason: str):
        super().__init__(reason)
        self.storage, self.spec, self.reason = storage, spec, reason
        self.start = chunks[0] * spec.chunk_rows
        self.stop = min((chunks[-1] + 1) * spec.chunk_rows, spec.length)


def new_chunks(spec: ArraySpec, count: int) -> Array:
    return np.empty((count * spec.chunk_rows, *spec.row_shape), spec.dtype)


def as_chunks(spec: ArraySpec, rows: Array) -> Array:
    """View C-ordered rows as one flat buffer a chunk, the form that the codecs fill."""
    flat = rows.reshape(-1, spec.chunk_rows * spec.row_items)
    return flat if spec.is_text else flat.view(np.uint8)


class Trailers:
    """The trailers of full shards that a reader has met, until they fill `room` bytes."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: dict[tuple[str, bytes, int, int], Trailer] = {}

    def open(self, storage: Storage, spec: ArraySpec, number: int) -> ShardReader:
        key = storage.location, spec.id, spec.author_of(number), number
        known = self._known.get(key)
        reader = ShardReader(storage, spec, number, known)
        if known is None and self._room > 0 and spec.rows_in(number) == spec.shard_rows:
            self._known[key] = reader.trailer
            self._room -= spec.index_bytes * 5 // 4 + 1024
        return reader


def decode_chunks(
    storage: Storage,
    spec: ArraySpec,
    chunks: Sequence[int],
    out: Array,
    trailers: Trailers | None = None,
) -> None:
    """Decode chunks, given in any order, each into its row of `out` (see `as_chunks`)."""
    if isinstance(storage, RemoteStorage):
        for at, chunk in enumerate(chunks):
            fetch_chunks(storage, spec, [chunk])([chunk], out[at : at + 1])
        return
    numbers = {chunk // spec.shard_chunks for chunk in chunks}
    if len(numbers) == 1 or len(numbers) <= _most_open_shards():
        open_shard = ShardReader if trailers is None else trailers.open
        shards: dict[int, ShardReader] = {}
        try:
            for number in numbers:
                shards[number] = open_shard(storage, spec, number)
            load_chunks(spec, shards, chunks, out)
            return
        except FormatError as error:
            if len(chunks) == 1 and trailers is None:
                raise ChunkError(storage, spec, chunks, str(error)) from None
            trailers = None
        except FeatureStoreError:
            raise
        except OSError as error:
            raise storage_error(error, storage.location, f"read {spec.name!r}") from error
        finally:
            for reader in shards.values():
                reader.blob.close()
    # Halves touch fewer shards, and lead to the chunk that is at fault.
    half = (len(chunks) + 1) // 2
    for part in (slice(half), slice(half, None)):
        if chunks[part]:
            decode_chunks(storage, spec, chunks[part], out[part], trailers)


def _most_open_shards() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return min(limit // _OPEN_FILES_SHARE // thread_count(), _MOST_OPEN_SHARDS)


def fetch_chunks(storage: RemoteStorage, spec: ArraySpec, chunks: Sequence[int]) -> Decode:
    """Fetch ascending chunks of one shard, and return the function that decodes any of them."""
    size = spec.shard_chunks
    try:
        fetched = remote.fetch(storage, spec, chunks[0] // size, [chunk % size for chunk in chunks])
    except FormatError as error:
        raise ChunkError(storage, spec, chunks, str(error)) from None
    stored = dict(zip(chunks, fetched, strict=True))

    def decode(wanted: Sequence[int], out: Array) -> None:
        for chunk, row in zip(wanted, out, strict=True):
            try:
                if not is_intact(stored[chunk]):
                    raise FormatError("a chunk fails its checksum")
                spec.codec.decode(stored[chunk][:-4], row)
            except FormatError as error:
                raise ChunkError(storage, spec, [chunk], str(error)) from None

    return decode


class _ChunkCache(LRUCache):
    """The chunks most recently used, for callers that ask for a few rows at a time."""

    def chunk(self, storage: Storage, spec: ArraySpec, chunk: int) -> Array:
        """Return a decoded chunk. It is shared, so copy what you take from it."""
        # The author tells copies of a store apart, and the length its commits.
        key = (spec.id, spec.length, spec.authors[-1][1], chunk)
        rows: Array | None = self.get(key)
        if rows is not None:
            return rows
        rows = new_chunks(spec, 1)
        decode_chunks(storage, spec, [chunk], as_chunks(spec, rows))
        size = 512 + (sum(64 + len(text) for text in rows.flat) if spec.is_text else rows.nbytes)
        return self.setdefault(key, rows, size)


cache = _ChunkCache(CACHE_BYTES)
