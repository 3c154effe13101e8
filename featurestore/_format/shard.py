"""The bytes of a shard: chunks, then authors, the chunks' checksums, the stamp and Zarr's index."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._format import limits
from featurestore._format.codecs import FormatError, checksum, is_intact
from featurestore._format.decoder import Located, Output, Selection, decode_chunks, new_chunks
from featurestore._format.schema import ArraySpec
from featurestore._storage.base import Blob, Buffer, Storage

_STAMP = struct.Struct("<16sQQ")
_STAMP_BYTES = _STAMP.size + 4
_PAIR = struct.Struct("<QQ")
_COUNT_BYTES = 4 + 4
_ABSENT = 2**64 - 1
_MOST_STORED_BYTES = 2 * limits.MAX_CHUNK_BYTES
# Room for a few authors, so that one read nearly always gets the whole trailer.
_USUAL_AUTHORS = 8


class Stamp(NamedTuple):
    """Whose a shard is, where it belongs, and how many rows it holds."""

    id: bytes
    number: int
    rows: int


# (author, rows): the shard's first `rows` rows are as that writer knew them.
Authors = tuple[tuple[int, int], ...]


def build_trailer(
    spec: ArraySpec, number: int, sizes: Sequence[int], checksums: bytes, authors: Authors
) -> bytes:
    """Return all that follows chunks of these stored sizes, which end in these checksums."""
    index = np.full((spec.shard_chunks, 2), _ABSENT, "<u8")
    index[: len(sizes), 1] = sizes
    index[: len(sizes), 0] = np.cumsum(sizes) - sizes
    parts = (
        b"".join(_PAIR.pack(*author) for author in authors) + len(authors).to_bytes(4, "little"),
        checksums.ljust(4 * spec.shard_chunks, b"\0"),
        _STAMP.pack(spec.id, number, authors[-1][1]),
        index.tobytes(),
    )
    return b"".join(part + checksum(part) for part in parts)


def _index_bytes(shard_chunks: int) -> int:
    return _PAIR.size * shard_chunks + 4


def _parse_stamp(data: Buffer) -> Stamp | None:
    return Stamp(*_STAMP.unpack_from(data)) if is_intact(data) else None


def identify(blob: Blob) -> tuple[Stamp | None, bool]:
    """Return the stamp of a shard of unknown layout, and whether another tool wrote the shard.

    Other tools leave no room between the chunks and the index. A damaged stamp still takes room.
    """
    tail, size = blob.tail(_index_bytes(limits.MAX_SHARD_CHUNKS) + _STAMP_BYTES)
    data = memoryview(tail)
    for power in reversed(range(limits.MAX_SHARD_CHUNKS.bit_length())):
        start = len(data) - _index_bytes(1 << power)
        if start >= 0 and is_intact(data[start:]):
            chunks = sum(n for _, n in _PAIR.iter_unpack(data[start:-4]) if n != _ABSENT)
            if size == chunks + _index_bytes(1 << power):
                return None, True
            return _parse_stamp(data[start - _STAMP_BYTES : start]), False
    return None, False


def trailer_bytes(spec: ArraySpec) -> int:
    """Return the size of a shard's trailer, without its authors."""
    checksums = 4 * spec.shard_chunks + 4
    return _COUNT_BYTES + checksums + _STAMP_BYTES + _index_bytes(spec.shard_chunks)


@contextmanager
def missing_is_damage() -> Iterator[None]:
    """Report a shard that is absent, or that ends too soon, as a FormatError."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise FormatError("its shard is missing") from None
    except EOFError:
        raise FormatError("its shard is cut short") from None


class Trailer:
    """The end of a shard, which has proved that it holds the rows that `spec` expects of it.

    Raises FormatError for anything that is wrong with the bytes. With `chunks`, it can locate only
    that many, and takes less memory.
    """

    __slots__ = ("_entries", "authors", "size")

    def __init__(self, blob: Blob, spec: ArraySpec, number: int, chunks: int | None = None) -> None:
        index_bytes, fixed = _index_bytes(spec.shard_chunks), trailer_bytes(spec)
        tail, self.size = blob.tail(fixed + _PAIR.size * _USUAL_AUTHORS)
        data = memoryview(tail)
        if len(data) < index_bytes or not is_intact(data[-index_bytes:]):
            raise FormatError("its shard is cut short, or the shard's index fails its checksum")
        stamp_at = len(data) - index_bytes - _STAMP_BYTES
        _check_stamp(data[stamp_at:-index_bytes] if len(data) >= fixed else b"", spec, number)
        authors_end = len(data) - fixed + _COUNT_BYTES
        checksums = data[authors_end:stamp_at]
        if not is_intact(checksums):
            raise FormatError("its shard's list of checksums is damaged")
        self.authors, data_end = _read_authors(
            blob, spec, number, self.size - fixed + _COUNT_BYTES, data[:authors_end]
        )
        count = spec.shard_chunks if chunks is None else chunks
        index = data[-index_bytes:][: _PAIR.size * count]
        self._entries = _entries(index, checksums[: 4 * count], data_end)

    @staticmethod
    def memory(chunks: int) -> int:
        """Return the bytes that it takes to keep a trailer of this many chunks."""
        return 24 * chunks + 1024

    def checksums(self, count: int) -> bytes:
        """Return the checksums of the first chunks, end to end."""
        return self._entries[:count, 2].astype("<u4").tobytes()

    def locate(self, slots: Sequence[int] | Indices) -> Indices:
        """Return, for each chunk, its offset, its stored size and the checksum that it ends in."""
        return _present(self._entries.take(slots, axis=0))


def locate_few(blob: Blob, spec: ArraySpec, number: int, slots: Indices) -> Indices:
    """Return what `Trailer.locate` would, from only the stamp, the authors and these entries.

    That leaves the index and the list of checksums unchecked. But a chunk that is found by the one
    must match the other, so damage to either still shows.
    """
    size = blob.tail(0)[1]
    checksums_at = size - trailer_bytes(spec) + _COUNT_BYTES
    index_at = size - _index_bytes(spec.shard_chunks)
    if checksums_at < _COUNT_BYTES:
        raise FormatError("its shard is cut short")
    _check_stamp(blob.read(index_at - _STAMP_BYTES, _STAMP_BYTES), spec, number)
    length = min(_COUNT_BYTES + _PAIR.size, checksums_at)
    before = memoryview(blob.read(checksums_at - length, length))
    data_end = _read_authors(blob, spec, number, checksums_at, before)[1]
    bounds = [0, *((slots[1:] != slots[:-1] + 1).nonzero()[0] + 1).tolist(), len(slots)]
    runs = [(int(slots[first]), stop - first) for first, stop in pairwise(bounds)]
    index, checksums = (
        b"".join([blob.read(start + each * slot, each * count) for slot, count in runs])
        for start, each in ((index_at, _PAIR.size), (checksums_at, 4))
    )
    return _present(_entries(index, checksums, data_end))


def _check_stamp(data: Buffer, spec: ArraySpec, number: int) -> None:
    stamp, rows = _parse_stamp(data), spec.rows_in(number)
    if stamp is None:
        raise FormatError("its shard has no valid stamp, as if another tool had written it")
    if stamp.id != spec.id:
        raise FormatError("its shard belongs to another store or column")
    if stamp.number != number:
        raise FormatError(f"shard {stamp.number} is in the place of shard {number}")
    if stamp.rows < rows:
        raise FormatError(f"its shard is out of date, with {stamp.rows:,} of {rows:,} rows")


def _read_authors(
    blob: Blob, spec: ArraySpec, number: int, end: int, before: memoryview
) -> tuple[Authors, int]:
    """Return the checked authors that end at offset `end`, and the offset at which they start.

    `before` is what has been read so far of the bytes up to `end`.
    """
    count = int.from_bytes(before[-_COUNT_BYTES:-4], "little")
    size = _PAIR.size * count + _COUNT_BYTES
    if count > limits.MAX_SHARD_AUTHORS or size > end:
        raise FormatError("its shard's list of authors is damaged")
    table = before[-size:] if size <= len(before) else memoryview(blob.read(end - size, size))
    if not is_intact(table):
        raise FormatError("its shard's list of authors is damaged")
    authors: Authors = tuple(_PAIR.iter_unpack(table[:-_COUNT_BYTES]))
    if dict(authors).get(spec.author_of(number), 0) < spec.rows_in(number):
        raise FormatError("its shard comes from another copy of the store, or an earlier run")
    return authors, end - size


def _entries(index: Buffer, checksums: Buffer, data_end: int) -> Indices:
    """Return rows of offset, size and checksum. A chunk that lies outside the data gets size 0."""
    entries = np.empty((len(checksums) // 4, 3), np.int64)
    # Capped, so that no sum overflows.
    entries[:, :2] = np.minimum(np.frombuffer(index, "<u8"), data_end + 1).reshape(-1, 2)
    entries[:, 2] = np.frombuffer(checksums, "<u4")
    sizes = entries[:, 1]
    sizes[sizes > np.minimum(data_end - entries[:, 0], _MOST_STORED_BYTES)] = 0
    return entries


def _present(entries: Indices) -> Indices:
    if min(entries[:, 1].tolist(), default=4) < 4:
        raise FormatError("a chunk is missing from its shard")
    return entries


class ShardReader:
    """An open shard, whose whole trailer has been checked.

    The trailer and the chunks come through one blob, so a commit that replaces the file cannot come
    between them.
    """

    __slots__ = ("_number", "_spec", "blob", "trailer")

    def __init__(self, storage: Storage, spec: ArraySpec, number: int) -> None:
        self._spec, self._number = spec, number
        with missing_is_damage():
            self.blob = storage.open(spec.shard_key(number))
            try:
                self.trailer = Trailer(self.blob, spec, number)
            except BaseException:
                self.blob.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.blob.close()

    def decode(self, slots: range) -> Array:
        """Return the rows of consecutive chunks, with those that pad the array's last one."""
        spec, out = self._spec, new_chunks(self._spec, len(slots))
        first = self._number * spec.shard_chunks + slots.start
        chunks = Located([(self.blob, self.trailer.locate(slots))])
        with missing_is_damage():
            decode_chunks(
                spec, Output(spec, out), chunks, Selection.of_chunks(spec, first, len(slots))
            )
        return out

    def read_span(self, slots: Sequence[int]) -> list[memoryview]:
        """Return the checked, stored bytes of chunks, from one read that skips no gap."""
        offsets, sizes, listed = self.trailer.locate(slots).T
        start, ends = int(offsets.min()), offsets + sizes
        with missing_is_damage():
            data = memoryview(self.blob.read(start, int(ends.max()) - start))
        stored = [data[a:b] for a, b in np.c_[offsets - start, ends - start].tolist()]
        endings = [int.from_bytes(chunk[-4:], "little") for chunk in stored]
        if endings != listed.tolist() or not all(map(is_intact, stored)):
            raise FormatError("a chunk fails its checksum")
        return stored
