"""Chunks from an object store: few requests, many at once, and the caches in front of them.

Every cache here is keyed by the array's id and the shard's author and rows. What those name is
immutable, whatever is at the URL later, so no entry ever has to be invalidated.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from featurestore._base.lru import LRUCache
from featurestore._base.rows import Indices
from featurestore._format.codecs import FormatError
from featurestore._format.decoder import Loaded
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader, Trailer
from featurestore._plan.requests import (
    INDEX_CACHE_BYTES,
    cut_requests,
    cut_spans,
    is_like_labels,
    page_chunks,
    stored_chunk_bytes,
)
from featurestore._read.stages import Stage, current_stage
from featurestore._storage.cache import PageFolder
from featurestore._storage.remote import ObjectChangedError, RemoteStorage
from featurestore._storage.spool import Spool

_MOST_REQUESTS = 32
# Answers on their way may take this much, or a quarter of the rows that they are for.
_FLIGHT_BYTES = 12 << 20
_PAGE_CACHE_BYTES = 16 << 20


@dataclass
class RemoteChunks:
    """The chunks of an array on an object store. A task is one request, or a few spans."""

    storage: RemoteStorage
    spec: ArraySpec
    stage: Stage | None = field(init=False)

    def __post_init__(self) -> None:
        # Labels stay in memory, and dask reads their blocks in an order of its own.
        self.stage = None if is_like_labels(self.spec) else current_stage()

    def cut(self, chunks: Indices) -> list[tuple[int, int, int]]:
        spec = self.spec
        # The chunks that are fetched together even if only one is wanted.
        page = page_chunks(spec) if self.storage.cache or is_like_labels(spec) else 1
        if span := self._span:
            bounds = cut_spans(spec, chunks, span)
            return [
                (first, stop, (stop - first + span) * stored_chunk_bytes(spec))
                for first, stop in itertools.pairwise(bounds)
            ]
        return [
            (first, stop, int(chunks[stop - 1] - chunks[first] + page) * stored_chunk_bytes(spec))
            for first, stop in itertools.pairwise(cut_requests(spec, chunks, page))
        ]

    def open(self, chunks: Indices, *, afresh: bool) -> contextlib.nullcontext[Loaded]:
        storage, spec, span = self.storage, self.spec, self._span
        number, slots = int(chunks[0]) // spec.shard_chunks, (chunks % spec.shard_chunks).tolist()
        pages = _Pages(storage, spec, number, page_chunks(spec), storage.cache)
        if not span:
            stored = pages.fetch(slots)
        else:
            if self._spool:
                pages = replace(pages, size=span, folder=self._spool)
            spans = itertools.groupby(slots, lambda slot: slot // span)
            stored = [chunk for _, some in spans for chunk in pages.fetch_span(list(some), span)]
        return contextlib.nullcontext(Loaded.join([chunk[:-4] for chunk in stored]))

    @property
    def _spool(self) -> Spool | None:
        return self.stage.spool if self.stage else None

    @property
    def _span(self) -> int:
        """The chunks that are fetched together for a stage, or 0."""
        spec = self.spec
        if not self.stage or not (self._spool or self.storage.cache):
            return 0
        entries = self.stage.span_entries.get(spec.name, 0)
        page = 1 if self._spool else page_chunks(spec)
        return -(-entries // (spec.chunk_rows * page)) * page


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


@dataclass(frozen=True)
class _Pages:
    """A shard as pages of `size` chunks, which are kept in `folder` and, if small, in memory."""

    storage: RemoteStorage
    spec: ArraySpec
    number: int
    size: int
    folder: PageFolder | None

    def fetch(self, slots: Sequence[int]) -> list[memoryview]:
        """Return the stored bytes of ascending chunks, with one request at most for data."""
        if not self.folder and not is_like_labels(self.spec):
            return self._shard.fetch(slots)
        chunks = self._kept(slots)
        chunks |= self._fetch_pages(slot for slot in slots if slot not in chunks)
        return [chunks[slot] for slot in slots]

    def fetch_span(self, slots: Sequence[int], span: int) -> list[memoryview]:
        """Return chunks that lie in one span, and keep all of it for the windows to come."""
        assert self.folder is not None
        first = slots[0] - slots[0] % span
        if len(chunks := self._kept(slots)) == len(slots):
            return [chunks[slot] for slot in slots]
        if not self.folder.has_room():
            return _copies(self._shard.fetch(slots))
        with self.folder.fetching(self._key(first)):
            if len(chunks := self._kept(slots)) < len(slots):
                chunks = self._fetch_pages(range(first, min(first + span, self._chunks)))
        return _copies(chunks[slot] for slot in slots)

    def _kept(self, slots: Sequence[int]) -> dict[int, memoryview]:
        """Return those of the chunks that need no request."""
        chunks: dict[int, memoryview] = {}
        for first, group in itertools.groupby(slots, lambda slot: slot - slot % self.size):
            key, page, wanted = self._key(first), self._page(first), list(group)
            if is_like_labels(self.spec):
                parts = _pages.get((self.storage, key))
                if parts is None and self.folder:
                    parts = self.folder.get(key, len(page), range(len(page)))
                    self._remember(key, parts)
                wanted = list(page)
            else:
                parts = self.folder and self.folder.get(key, len(page), [s - first for s in wanted])
            if parts:
                chunks.update(zip(wanted, parts, strict=True))
        return chunks

    def _fetch_pages(self, slots: Iterable[int]) -> dict[int, memoryview]:
        """Fetch and keep the pages that hold these chunks."""
        pages = list(map(self._page, dict.fromkeys(slot - slot % self.size for slot in slots)))
        if not (wanted := [slot for page in pages for slot in page]):
            return {}
        chunks = dict(zip(wanted, self._shard.fetch(wanted), strict=True))
        entries = {self._key(page[0]): [chunks[slot] for slot in page] for page in pages}
        if self.folder:
            self.folder.put(entries)
        for key, parts in entries.items() if is_like_labels(self.spec) else ():
            self._remember(key, parts)
        return chunks

    def _remember(self, key: str, parts: list[memoryview] | None) -> None:
        if parts:
            size = sum(len(part) + 256 for part in parts) + 1024
            _pages.setdefault((self.storage, key), _copies(parts), size)

    def _page(self, first: int) -> range:
        return range(first, min(first + self.size, self._chunks))

    def _key(self, first: int) -> str:
        return f"{self._name} {first}+{self.size}"

    @property
    def _chunks(self) -> int:
        return -(-self.spec.rows_in(self.number) // self.spec.chunk_rows)

    @property
    def _name(self) -> str:
        spec, number = self.spec, self.number
        author, rows = spec.author_of(number), spec.rows_in(number)
        return f"{self.storage.location} {spec.id.hex()} {number} {author} {rows}"

    @property
    def _shard(self) -> _Shard:
        shard = _Shard(self.storage, self.spec, self.number)
        size = Trailer.memory(self.spec.shard_chunks)
        return _shards.setdefault((self.storage, self._name), shard, size)


def _copies(chunks: Iterable[memoryview]) -> list[memoryview]:
    """A view would keep the whole of its request alive."""
    return [memoryview(bytes(chunk)) for chunk in chunks]
