"""Whole chunks of one array, checked and decoded, and a small cache of them."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array
from featurestore._format.codecs import FormatError
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader
from featurestore._read import remote
from featurestore._read.recent import Recent
from featurestore._storage.base import Storage, storage_error
from featurestore._storage.remote import RemoteStorage
from featurestore.errors import FeatureStoreError

CACHE_BYTES = 32 << 20

# Decodes ascending chunks of one array into flat buffers.
Decode: TypeAlias = Callable[[Sequence[int], Sequence[Array] | Array], None]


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


def decode_chunks(
    storage: Storage, spec: ArraySpec, chunks: Sequence[int], outs: Sequence[Array] | Array
) -> None:
    """Decode ascending chunks into flat buffers, opening each shard once."""
    done, size = 0, spec.shard_chunks
    for shard, group in itertools.groupby(chunks, lambda chunk: chunk // size):
        slots = [chunk % size for chunk in group]
        part = slice(done, done + len(slots))
        try:
            if isinstance(storage, RemoteStorage):
                fetch_chunks(storage, spec, chunks[part])(chunks[part], outs[part])
            else:
                with ShardReader(storage, spec, shard) as reader:
                    reader.decode(slots, list(outs[part]))
        except FormatError as error:
            raise ChunkError(storage, spec, chunks[part], str(error)) from None
        except FeatureStoreError:
            raise
        except OSError as error:
            raise storage_error(error, storage.location, f"read {spec.shard_key(shard)}") from error
        done = part.stop


def fetch_chunks(storage: RemoteStorage, spec: ArraySpec, chunks: Sequence[int]) -> Decode:
    """Fetch ascending chunks of one shard, and return the function that decodes any of them."""
    size = spec.shard_chunks
    try:
        fetched = remote.fetch(storage, spec, chunks[0] // size, [chunk % size for chunk in chunks])
    except FormatError as error:
        raise ChunkError(storage, spec, chunks, str(error)) from None
    stored = dict(zip(chunks, fetched, strict=True))

    def decode(wanted: Sequence[int], outs: Sequence[Array] | Array) -> None:
        for chunk, out in zip(wanted, outs, strict=True):
            try:
                spec.codec.decode(stored[chunk], out)
            except FormatError as error:
                raise ChunkError(storage, spec, [chunk], str(error)) from None

    return decode


class _ChunkCache(Recent):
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
