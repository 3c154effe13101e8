"""The file of an index, and which of a store's rows it still covers.

The file holds plain arrays, so it outlasts versions of faiss, and faiss parses none of it.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from featurestore._base.checksums import crc32c
from featurestore._base.lru import LRUCache
from featurestore._base.memory import machine_memory
from featurestore._base.rows import Array
from featurestore._errors import CorruptStoreError
from featurestore._format import limits
from featurestore._format.arrays import within
from featurestore._format.codecs import FormatError
from featurestore._format.schema import ArraySpec, index_keys
from featurestore._format.shard import ShardReader
from featurestore._format.snapshot import Snapshot
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.view import View
from featurestore._search.projection import Projection
from featurestore._search.quantizer import (
    BITS,
    MOST_CODE_BYTES,
    NO_LIST,
    VALUES_PER_BYTE,
    Codes,
    Quantizer,
    record_type,
)
from featurestore._storage.base import Blob, Storage, explain_failures

# An index with less recall serves only searches that ask for it.
LEAST_RECALL = 0.9
_VERSION = 1
# The footer's length, and the crc32c of all that comes before this checksum.
_END = struct.Struct("<II")
_READ_BYTES = 16 << 20
_CACHE_BYTES = int(min(machine_memory() / 4, 1 << 40))

_cache = LRUCache(_CACHE_BYTES)

# Gives the bytes at an offset, of a length.
Read: TypeAlias = Callable[[int, int], bytes]


class Source(NamedTuple):
    """An array as it was when its entries were indexed. Its authors tell whether it still is."""

    id: str
    length: int
    authors: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Effort:
    """How many rows a search for ten scans and rescores, and the recall that this reached."""

    scanned: int
    candidates: int
    recall: float


@dataclass(frozen=True, eq=False)
class Index:
    codes: Codes
    sources: tuple[Source, ...]
    effort: Effort
    # Stands for this index where a reference would keep it in memory.
    token: object = field(default_factory=object)

    def current(self, storage: Storage, arrays: tuple[ArraySpec, ...]) -> Array:
        """Return a mask of the indexed rows that the arrays still hold, in the same place."""
        mask = np.zeros(len(self.codes.lists), bool)
        kept = [_kept_entries(storage, *pair) for pair in zip(arrays, self.sources, strict=True)]
        if len(arrays) == 1:
            for number, count in enumerate(kept[0]):
                mask[number * arrays[0].shard_rows :][:count] = True
        else:
            # Which ragged rows lie in a shard is not known without reading.
            mask[:] = list(map(sum, kept)) == [source.length for source in self.sources]
        return mask


def _kept_entries(storage: Storage, array: ArraySpec, source: Source) -> list[int]:
    """Return how many of each shard's first entries are those that were indexed."""
    then, kept = replace(array, length=source.length, authors=source.authors), []
    for number in range(min(array.shard_count, then.shard_count)):
        author, count = then.author_of(number), then.rows_in(number)
        same = array.author_of(number) == author
        if not same:
            # An append keeps a shard's earlier authors, and any other change drops them.
            with (
                suppress(FormatError),
                explain_failures(storage.location, f"read {array.name!r}"),
                ShardReader(storage, array, number) as shard,
            ):
                same = dict(shard.trailer.authors).get(author, 0) >= count
        kept.append(min(count, array.rows_in(number)) if same else 0)
    return kept


def indexed_arrays(snapshot: Snapshot, name: str) -> tuple[ArraySpec, ...]:
    """Return the arrays that hold a column's rows, if an index can. The last has an entry a row."""
    if not isinstance(snapshot, ItemSnapshot):
        return snapshot.by_name[name].arrays
    bounds = snapshot.items.bounds[snapshot.part]
    is_items = bounds.get(name) is bounds[snapshot.items.names[0]]
    return (snapshot.stored.by_name[name].values,) if is_items else ()


@contextmanager
def _if_present(storage: Storage) -> Iterator[None]:
    """End the block quietly if the index that it reads is not there."""
    # To a reader who may not list a bucket, a missing key is denied.
    absent = (FileNotFoundError, PermissionError) if storage.is_remote else (FileNotFoundError,)
    with explain_failures(storage.location, "read an index"), suppress(*absent):
        yield


def has_index(view: View, name: str, metric: str) -> bool:
    """Whether any of a view's stores has a file for this index. It is not read."""
    for snapshot in view.snapshots:
        for array in indexed_arrays(snapshot, name)[-1:]:
            key = index_keys(array.name)[metric]
            with _if_present(snapshot.storage), closing(snapshot.storage.open(key)) as blob:
                blob.tail(1)
                return True
    return False


def head(quantizer: Quantizer) -> bytes:
    """Return the bytes before the records."""
    projection = quantizer.projection
    arrays = projection.mean, projection.scale, projection.matrix, quantizer.centroids
    types = [dtype for dtype, _ in _layout(1, 1, 1)]
    parts = zip((*arrays, quantizer.codebook), types, strict=True)
    return b"".join(array.astype(dtype).tobytes() for array, dtype in parts)


def tail(quantizer: Quantizer, arrays: Iterable[ArraySpec], effort: Effort, crc: int) -> bytes:
    """Return the bytes after the records. `crc` is that of all before."""
    footer = {
        "version": _VERSION,
        "metric": quantizer.projection.metric,
        "lists": len(quantizer.centroids),
        "code_bytes": len(quantizer.codebook) // 2,
        "arrays": [Source(a.id.hex(), a.length, a.authors)._asdict() for a in arrays],
        **asdict(effort),
    }
    data = json.dumps(footer).encode()
    data += len(data).to_bytes(4, "little")
    return data + crc32c(data, crc).to_bytes(4, "little")


def _layout(width: int, lists: int, size: int) -> list[tuple[str, tuple[int, ...]]]:
    """Return the dtype and shape of the mean, scale, matrix, centroids and codebook."""
    values = size * VALUES_PER_BYTE
    return [
        ("<f8", (width,)),
        ("<f8", (width,)),
        ("<f2", (width, values)),
        ("<f2", (lists, values)),
        ("<f4", (values // 2, 2**BITS, 2)),
    ]


def read_records(read: Read, start: int, rows: int, record: np.dtype[Any]) -> Iterator[Array]:
    step = _READ_BYTES // record.itemsize
    for at in range(0, rows, step):
        size = min(step, rows - at) * record.itemsize
        yield np.frombuffer(read(start + at * record.itemsize, size), record)


def open_index(storage: Storage, arrays: tuple[ArraySpec, ...], metric: str) -> Index | None:
    """Return the index of these arrays, if they have one. A process keeps what it has loaded."""
    key = index_keys(arrays[-1].name)[metric]
    try:
        with _if_present(storage), closing(storage.open(key)) as blob:
            return _cached(blob, arrays, metric)
    except (FormatError, EOFError, LookupError, TypeError, ValueError, RecursionError) as error:
        reason = error if isinstance(error, FormatError) else "it is not laid out as an index is"
        raise CorruptStoreError(
            f"{storage.location}: the index {key!r} is damaged: {reason}. No row is lost. Rebuild "
            "it with fst.build_index, remove it with fst.drop_index, or search with exact=True."
        ) from None
    return None


def _cached(blob: Blob, arrays: tuple[ArraySpec, ...], metric: str) -> Index | None:
    end, size = blob.tail(_END.size)
    changed = None if blob.descriptor is None else os.fstat(blob.descriptor).st_mtime_ns
    key = (*(array.id for array in arrays), metric, end, size, changed)
    index: Index | None = _cache.get(key)
    if index is None and (index := _load(blob, size, arrays, metric)) is not None:
        # An index that is larger than the cache stays too, until another is used.
        index = _cache.setdefault(key, index, min(index.codes.nbytes, _CACHE_BYTES))
    return index


def _downloaded(blob: Blob, size: int) -> Read:
    """An index is read twice, to check it and then to load it. One download serves both."""
    if size > machine_memory():
        raise FormatError("it is larger than this machine's memory")
    data = bytearray()
    for at in range(0, size, _READ_BYTES):
        data += blob.read(at, min(_READ_BYTES, size - at))
    return lambda offset, length: bytes(memoryview(data)[offset : offset + length])


def _load(blob: Blob, size: int, arrays: tuple[ArraySpec, ...], metric: str) -> Index | None:
    if size < _END.size:
        raise FormatError("it is cut short")
    read = blob.read if blob.descriptor is not None else _downloaded(blob, size)
    length, expected = _END.unpack(read(size - _END.size, _END.size))
    crc = 0
    for at in range(0, size - 4, _READ_BYTES):
        crc = crc32c(read(at, min(_READ_BYTES, size - 4 - at)), crc)
    if crc != expected:
        raise FormatError("it fails its checksum")
    within(length, 0, min(size - _END.size, limits.MAX_ROOT_BYTES), "its footer's length")
    footer = json.loads(read(size - _END.size - length, length))
    if footer["version"] != _VERSION:
        raise FormatError("another release wrote it")
    sources = tuple(map(_source, footer["arrays"]))
    if footer["metric"] != metric or [s.id for s in sources] != [a.id.hex() for a in arrays]:
        return None
    lists = within(footer["lists"], 1, NO_LIST)
    record = record_type(within(footer["code_bytes"], 1, MOST_CODE_BYTES))
    layout = _layout(arrays[0].row_items, lists, footer["code_bytes"])
    sizes = [np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout]
    rows = sources[-1].length
    if sum(sizes) + rows * record.itemsize + length + _END.size != size:
        raise FormatError("its size is not what its footer says")
    parts, at = [], 0
    for (dtype, shape), count in zip(layout, sizes, strict=True):
        part = np.frombuffer(read(at, count), dtype).reshape(shape)
        parts.append(part.astype(np.promote_types(dtype, np.float32)))
        at += count
    if not all(np.isfinite(part).all() for part in parts):
        raise FormatError("it holds numbers that are not finite")
    quantizer = Quantizer(Projection(metric, *parts[:3]), *parts[3:])
    scanned, candidates = (within(footer[key], 1, rows) for key in ("scanned", "candidates"))
    codes = Codes(quantizer, read_records(read, at, rows, record))
    return Index(codes, sources, Effort(scanned, candidates, float(footer.get("recall", 1))))


def _source(document: dict[str, Any]) -> Source:
    authors = tuple((int(shard), int(author)) for shard, author in document["authors"])
    length = within(document["length"], 0, limits.MAX_ROWS)
    if length and authors[0][0] != 0:
        raise ValueError("every shard has an author")
    return Source(document["id"], length, authors)
