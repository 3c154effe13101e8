"""Chunks from an object store: few requests, many at once, and the caches in front of them.

Every cache here is keyed by the array's id and the shard's author and rows. What those name is
immutable, whatever is at the URL later, so no entry ever has to be invalidated.
"""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.lru import LRUCache
from featurestore._base.rows import Indices
from featurestore._format.codecs import FormatError
from featurestore._format.decoder import Loaded
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader, Trailer
from featurestore._plan.requests import (
    INDEX_CACHE_BYTES,
    cut_requests,
    is_like_labels,
    page_chunks,
    stored_chunk_bytes,
)
from featurestore._storage.remote import ObjectChangedError, RemoteStorage

_MOST_REQUESTS = 32
# Answers on their way may take this much, or a quarter of the rows that they are for.
_FLIGHT_BYTES = 12 << 20
_PAGE_CACHE_BYTES = 16 << 20


@dataclass(frozen=True)
class RemoteChunks:
    """The chunks of an array on an object store. A task is one request."""

    storage: RemoteStorage
    spec: ArraySpec

    def cut(self, chunks: Indices) -> list[tuple[int, int, int]]:
        spec = self.spec
        # The chunks that are fetched together even if only one is wanted.
        page = page_chunks(spec) if self.storage.cache or is_like_labels(spec) else 1
        return [
            (first, stop, int(chunks[stop - 1] - chunks[first] + page) * stored_chunk_bytes(spec))
            for first, stop in itertools.pairwise(cut_requests(spec, chunks, page))
        ]

    def open(self, chunks: Indices, *, afresh: bool) -> contextlib.nullcontext[Loaded]:
        number, slots = divmod(chunks, self.spec.shard_chunks)
        stored = _fetch(self.storage, self.spec, int(number[0]), slots.tolist())
        return contextlib.nullcontext(Loaded.join([chunk[:-4] for chunk in stored]))


def request_threads(sizes: Sequence[int], result_bytes: int) -> int:
    """Return how many requests to have under way, which does not depend on the CPUs."""
    room = max(_FLIGHT_BYTES, result_bytes // 4)
    largest = sorted(sizes, reverse=True)[:_MOST_REQUESTS]
    return max(sum(total <= room for total in itertools.accumulate(largest)), 2)


_shards, _pages = LRUCache(INDEX_CACHE_BYTES), LRUCache(_PAGE_CACHE_BYTES)


def forget() -> None:
    """Empty this process's caches of shards, so that a test can count a first read's requests."""
    _shards.reset()
    _pages.reset()


class _Shard:
    """A shard's index, fetched once however many threads want it, and only for its own version."""

    def __init__(self, storage: RemoteStorage, spec: ArraySpec, number: int) -> None:
        self._place = storage, spec, number
        self._reader: ShardReader | None = None
        self._lock = threading.Lock()

    def fetch(self, slots: Sequence[int]) -> list[memoryview]:
        # The object may have been replaced by one that also holds these rows, as when a store that
        # grew is copied up again. Or the bytes were damaged on their way.
        with contextlib.suppress(FormatError, ObjectChangedError):
            return self._fetch(slots)
        self._reader = None
        return self._fetch(slots)

    def _fetch(self, slots: Sequence[int]) -> list[memoryview]:
        with self._lock:
            reader = self._reader = self._reader or ShardReader(*self._place)
        return reader.read_span(slots)


def _fetch(
    storage: RemoteStorage, spec: ArraySpec, number: int, slots: Sequence[int]
) -> list[memoryview]:
    """Return the stored bytes of ascending chunks of a shard, with one request at most for data."""
    rows = spec.rows_in(number)
    name = f"{storage.location} {spec.id.hex()} {number} {spec.author_of(number)} {rows}"
    shard = _shards.setdefault(
        (storage, name), _Shard(storage, spec, number), Trailer.memory(spec.shard_chunks)
    )
    if not storage.cache and not is_like_labels(spec):
        return shard.fetch(slots)
    size, end = page_chunks(spec), -(-rows // spec.chunk_rows)
    pages = {
        f"{name} {first}+{size}": range(first, min(first + size, end))
        for first in dict.fromkeys(slot - slot % size for slot in slots)
    }
    chunks: dict[int, memoryview] = {}
    missing = {}
    for key, page in pages.items():
        if (data := _cached(storage, spec, key)) is None:
            missing[key] = page
        else:
            chunks.update(zip(page, _split_page(data, len(page)), strict=True))
    if missing:
        wanted = [slot for page in missing.values() for slot in page]
        chunks.update(zip(wanted, shard.fetch(wanted), strict=True))
        entries = {
            key: _page_parts([chunks[slot] for slot in page]) for key, page in missing.items()
        }
        if storage.cache:
            storage.cache.put(entries)
        for key, parts in entries.items() if is_like_labels(spec) else ():
            _keep(storage, key, memoryview(b"".join(parts)))
    return [chunks[slot] for slot in slots]


def _cached(storage: RemoteStorage, spec: ArraySpec, key: str) -> memoryview | None:
    data: memoryview | None = _pages.get((storage, key))
    if data is None and storage.cache:
        data = storage.cache.get(key)
        if data is not None and is_like_labels(spec):
            _keep(storage, key, data)
    return data


def _keep(storage: RemoteStorage, key: str, data: memoryview) -> None:
    _pages.setdefault((storage, key), data, len(data) + 1024)


def _page_parts(chunks: list[memoryview]) -> list[Any]:
    """Return a page in parts: where each chunk ends, and then the chunks."""
    return [np.cumsum([len(chunk) for chunk in chunks]).astype("<u8").tobytes(), *chunks]


def _split_page(page: memoryview, count: int) -> list[memoryview]:
    ends, data = np.frombuffer(page, "<u8", count).tolist(), page[8 * count :]
    return [data[start:stop] for start, stop in itertools.pairwise([0, *ends])]
