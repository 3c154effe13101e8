"""The bytes of a shard: chunks, then authors, the chunks' checksums, the stamp and Zarr's index."""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from featurestore._base.rows import Array
from featurestore._format import limits
from featurestore._format.codecs import FormatError, checksum, checksums_of, is_intact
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


class ShardReader:
    """An open shard that has proved to hold the rows that `spec` expects of it.

    The index and the chunks come through one descriptor, so a commit that replaces the file cannot
    come between them. Raises FormatError for anything that is wrong with the bytes.
    """

    __slots__ = ("_blob", "_data_end", "_index", "_spec", "authors", "checksums", "size")

    def __init__(self, storage: Storage, spec: ArraySpec, number: int) -> None:
        self._spec = spec
        try:
            self._blob = storage.open(spec.shard_key(number))
            try:
                self._read_trailer(number)
            except BaseException:
                self._blob.close()
                raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise FormatError("its shard is missing") from None
        except EOFError:
            raise FormatError("its shard is cut short") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._blob.close()

    def _read_trailer(self, number: int) -> None:
        spec = self._spec
        index_bytes = _index_bytes(spec.shard_chunks)
        checksum_bytes = 4 * spec.shard_chunks + 4
        fixed = index_bytes + _STAMP_BYTES + checksum_bytes + _COUNT_BYTES
        tail, self.size = self._blob.tail(fixed + _PAIR.size * _USUAL_AUTHORS)
        data = memoryview(tail)
        self._index = data[-index_bytes:]
        if len(data) < index_bytes or not is_intact(self._index):
            raise FormatError("its shard is cut short, or the shard's index fails its checksum")
        stamp_at = len(data) - index_bytes - _STAMP_BYTES
        stamp = _parse_stamp(data[stamp_at:-index_bytes]) if len(data) >= fixed else None
        rows = spec.rows_in(number)
        if stamp is None:
            raise FormatError("its shard has no valid stamp, as if another tool had written it")
        if stamp.id != spec.id:
            raise FormatError("its shard belongs to another store or column")
        if stamp.number != number:
            raise FormatError(f"shard {stamp.number} is in the place of shard {number}")
        if stamp.rows < rows:
            raise FormatError(f"its shard is out of date, with {stamp.rows:,} of {rows:,} rows")

        authors_end = stamp_at - checksum_bytes
        self.checksums = data[authors_end:stamp_at]
        if not is_intact(self.checksums):
            raise FormatError("its shard's list of checksums is damaged")

        count = int.from_bytes(data[authors_end - _COUNT_BYTES : authors_end - 4], "little")
        table_bytes = _PAIR.size * count + _COUNT_BYTES
        self._data_end = self.size - fixed - _PAIR.size * count
        if count > limits.MAX_SHARD_AUTHORS or self._data_end < 0:
            raise FormatError("its shard's list of authors is damaged")
        if table_bytes <= authors_end:
            table = data[authors_end - table_bytes : authors_end]
        else:
            table = memoryview(self._blob.read(self._data_end, table_bytes))
        if not is_intact(table):
            raise FormatError("its shard's list of authors is damaged")
        self.authors: Authors = tuple(_PAIR.iter_unpack(table[:-_COUNT_BYTES]))
        if dict(self.authors).get(spec.author_of(number), 0) < rows:
            raise FormatError("its shard comes from another copy of the store, or an earlier run")

    def read_stored(self, slots: Sequence[int]) -> list[memoryview]:
        """Return the stored bytes of chunks, not yet checked. Neighbours come in one read."""
        stored: list[memoryview] = []
        read = self._blob.read
        try:
            for offset, size, sizes in self._runs(slots):
                data = memoryview(read(offset, size))
                if len(sizes) == 1:
                    stored.append(data)
                else:
                    stored += (data[a:b] for a, b in pairwise(accumulate(sizes, initial=0)))
        except EOFError:
            raise FormatError("its shard is cut short") from None
        self._check_places(slots, b"".join([chunk[-4:] for chunk in stored]))
        return stored

    def read_span(self, slots: Sequence[int]) -> list[memoryview]:
        """Return the stored bytes of chunks, not yet checked, from one read that skips no gap."""
        extents = self._extents(slots)
        start, stop = min(extents)[0], sum(max(extents))
        try:
            data = memoryview(self._blob.read(start, stop - start))
        except FileNotFoundError:
            raise FormatError("its shard is missing") from None
        except EOFError:
            raise FormatError("its shard is cut short") from None
        stored = [data[offset - start : offset - start + size] for offset, size in extents]
        self._check_places(slots, b"".join([chunk[-4:] for chunk in stored]))
        return stored

    def decode(self, slots: Sequence[int], outs: Sequence[Array]) -> None:
        """Check and decode chunks, each into its flat buffer (see `Codec.decode`)."""
        codec = self._spec.codec
        if codec.is_raw and not self._spec.is_text:
            self._read_raw(slots, outs)
            return
        for stored, out in zip(self.read_stored(slots), outs, strict=True):
            codec.decode(stored, out)

    def _read_raw(self, slots: Sequence[int], outs: Sequence[Array]) -> None:
        """Read straight into the buffers, with the chunks' checksums set aside."""
        size, count = self._spec.chunk_bytes + 4, len(slots)
        endings = memoryview(bytearray(4 * count))
        buffers: list[Buffer] = [None] * (2 * count)
        buffers[::2], buffers[1::2] = outs, [endings[i : i + 4] for i in range(0, 4 * count, 4)]
        runs, done, read_into = self._runs(slots), 0, self._blob.read_into
        if {each for _, _, sizes in runs for each in sizes} != {size}:
            raise FormatError("a chunk has the wrong size")
        try:
            for offset, total, sizes in runs:
                start, done = done, done + 2 * len(sizes)
                read_into(offset, total, buffers[start:done])
        except EOFError:
            raise FormatError("its shard is cut short") from None
        self._check_places(slots, endings)
        if checksums_of(outs) != endings:
            raise FormatError("a chunk fails its checksum")

    def _check_places(self, slots: Sequence[int], endings: Buffer) -> None:
        """Refuse a chunk that may be intact, but is not the one that was written at its slot."""
        listed = self.checksums
        if endings != b"".join([listed[4 * slot : 4 * slot + 4] for slot in slots]):
            raise FormatError("a chunk fails its checksum")

    def _extents(self, slots: Sequence[int]) -> list[tuple[int, int]]:
        """Return the offset and stored size of each chunk."""
        index, unpack = self._index, _PAIR.unpack_from
        extents = [unpack(index, 16 * slot) for slot in slots]
        for offset, size in extents:
            if offset + size > self._data_end or not 4 <= size <= _MOST_STORED_BYTES:
                raise FormatError("a chunk is missing from its shard")
        return extents

    def _runs(self, slots: Sequence[int]) -> list[list[Any]]:
        """Return the offset, size and chunk sizes of each stretch that is about to be read."""
        runs: list[list[Any]] = []
        end = -1
        for offset, size in self._extents(slots):
            if offset == end:
                runs[-1][1] += size
                runs[-1][2].append(size)
            else:
                runs.append([offset, size, [size]])
            end = offset + size
        if len(runs) > 1:
            self._blob.expect(runs)
        return runs
