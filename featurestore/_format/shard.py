"""The bytes of a shard: chunks, then authors, the chunks' checksums, the stamp and Zarr's index."""

import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from featurestore._format import limits
from featurestore._format.codecs import FormatError, checksum, is_intact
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


class Trailer:
    """The end of a shard, which has proved that it holds the rows that `spec` expects of it.

    Raises FormatError for anything that is wrong with the bytes.
    """

    __slots__ = ("_data_end", "_offsets", "_sizes", "authors", "checksums", "size")

    def __init__(self, blob: Blob, spec: ArraySpec, number: int) -> None:
        index_bytes = _index_bytes(spec.shard_chunks)
        checksum_bytes = 4 * spec.shard_chunks + 4
        fixed = index_bytes + _STAMP_BYTES + checksum_bytes + _COUNT_BYTES
        tail, self.size = blob.tail(fixed + _PAIR.size * _USUAL_AUTHORS)
        data = memoryview(tail)
        if len(data) < index_bytes or not is_intact(data[-index_bytes:]):
            raise FormatError("its shard is cut short, or the shard's index fails its checksum")
        index = data[-index_bytes:-4].cast("Q")
        self._offsets, self._sizes = index[::2], index[1::2]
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
        if not is_intact(data[authors_end:stamp_at]):
            raise FormatError("its shard's list of checksums is damaged")
        self.checksums = data[authors_end : stamp_at - 4].cast("I")

        count = int.from_bytes(data[authors_end - _COUNT_BYTES : authors_end - 4], "little")
        table_bytes = _PAIR.size * count + _COUNT_BYTES
        self._data_end = self.size - fixed - _PAIR.size * count
        if count > limits.MAX_SHARD_AUTHORS or self._data_end < 0:
            raise FormatError("its shard's list of authors is damaged")
        if table_bytes <= authors_end:
            table = data[authors_end - table_bytes : authors_end]
        else:
            table = memoryview(blob.read(self._data_end, table_bytes))
        if not is_intact(table):
            raise FormatError("its shard's list of authors is damaged")
        self.authors: Authors = tuple(_PAIR.iter_unpack(table[:-_COUNT_BYTES]))
        if dict(self.authors).get(spec.author_of(number), 0) < rows:
            raise FormatError("its shard comes from another copy of the store, or an earlier run")

    def locate(self, slots: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """Return chunks' offsets, their stored sizes, and the checksums that they must end in."""
        offsets = list(map(self._offsets.__getitem__, slots))
        sizes = list(map(self._sizes.__getitem__, slots))
        end = max(map(operator.add, offsets, sizes))
        if end > self._data_end or min(sizes) < 4 or max(sizes) > _MOST_STORED_BYTES:
            raise FormatError("a chunk is missing from its shard")
        return offsets, sizes, list(map(self.checksums.__getitem__, slots))


class ShardReader:
    """An open shard.

    The trailer and the chunks come through one descriptor, so a commit that replaces the file
    cannot come between them. No commit replaces a full shard, so its `trailer` may be an earlier
    reader's. Should the file be another all the same, its chunks do not have the listed checksums.
    """

    __slots__ = ("blob", "trailer")

    def __init__(
        self, storage: Storage, spec: ArraySpec, number: int, trailer: Trailer | None = None
    ) -> None:
        try:
            self.blob = storage.open(spec.shard_key(number))
            try:
                self.trailer = trailer or Trailer(self.blob, spec, number)
            except BaseException:
                self.blob.close()
                raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise FormatError("its shard is missing") from None
        except EOFError:
            raise FormatError("its shard is cut short") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.blob.close()

    def read_span(self, slots: Sequence[int]) -> list[memoryview]:
        """Return the checked, stored bytes of chunks, from one read that skips no gap."""
        offsets, sizes, listed = self.trailer.locate(slots)
        ends = list(map(operator.add, offsets, sizes))
        start, stop = min(offsets), max(ends)
        try:
            data = memoryview(self.blob.read(start, stop - start))
        except FileNotFoundError:
            raise FormatError("its shard is missing") from None
        except EOFError:
            raise FormatError("its shard is cut short") from None
        stored = [data[a - start : b - start] for a, b in zip(offsets, ends, strict=True)]
        endings = [int.from_bytes(chunk[-4:], "little") for chunk in stored]
        if endings != listed or not all(map(is_intact, stored)):
            raise FormatError("a chunk fails its checksum")
        return stored
