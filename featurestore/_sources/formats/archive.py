"""Members of a zip file as spans, with their checksums verified as they are read.

The index is parsed here and not by `zipfile`, which holds about 500 bytes for every member.
"""

import array
import contextlib
import io
import itertools
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array
from featurestore._sources.formats.lazy import Span, fill, whole_file
from featurestore._sources.problems import FileProblemError, damaged

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INDEX_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s8xII2x")
# The end record of a large archive, and the locator that follows it.
_END_64 = struct.Struct("<4s36xQQ4s16x")
_LARGE = 0xFFFFFFFF
_MAX_COMMENT_BYTES = 0xFFFF
_STEP_BYTES = 1 << 20
# Past this many, a member is looked up in the file.
_MOST_HELD = 1000


class Member(NamedTuple):
    name: str
    flags: int
    method: int
    crc: int
    size: int
    compressed_size: int
    offset: int


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.whole = file, whole_file(file)
        self.resources = contextlib.ExitStack()
        start = max(self.whole.size - _END_64.size - _END.size - _MAX_COMMENT_BYTES, 0)
        tail = self.whole.read(start, self.whole.size - start)
        if (end := tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))) < 0:
            raise damaged("the index at the end of the zip is missing")
        _, size, offset = _END.unpack_from(tail, end)
        if end >= _END_64.size:
            magic, large_size, large_offset, locator = _END_64.unpack_from(tail, end - _END_64.size)
            if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
                size, offset, end = large_size, large_offset, end - _END_64.size
        if offset + size != start + end:
            raise FileProblemError(
                "is damaged, or holds several zip archives end to end. Save each to a file of its "
                "own"
            )
        self._index = Span(file, offset, size)

    def __iter__(self) -> Iterator[Member]:
        return (member for _, member in self._entries()) if self._few is None else iter(self._few)

    @cached_property
    def _few(self) -> list[Member] | None:
        """All the members, unless they are too many to hold."""
        first = [member for _, member in itertools.islice(self._entries(), _MOST_HELD + 1)]
        return first if len(first) <= _MOST_HELD else None

    def _entries(self) -> Iterator[tuple[int, Member]]:
        """Yield each member, with the place of its entry in the index."""
        place = 0
        while place < self._index.size:
            data = self._index.read(place, min(_STEP_BYTES, self._index.size - place))
            # An entry has three fields of up to 64 KB, so one that starts before this is whole.
            stop = len(data) if place + len(data) == self._index.size else len(data) - (1 << 18)
            at = 0
            while at < stop:
                member, end = _parse_entry(data, at)
                if not member.name.endswith("/"):
                    yield place + at, member
                at = end
            place += at

    def find(self, name: str) -> Member | None:
        if self._few is not None:
            return self._by_name.get(name)
        hashes, places = self._by_hash
        at = int(hashes.searchsorted(hash(name)))
        while at < len(hashes) and hashes[at] == hash(name):
            fixed = self._index.read(place := int(places[at]), _INDEX_ENTRY.size)
            size = _INDEX_ENTRY.size + sum(_INDEX_ENTRY.unpack(fixed)[6:9])
            if (member := _parse_entry(self._index.read(place, size), 0)[0]).name == name:
                return member
            at += 1
        return None

    @cached_property
    def _by_name(self) -> dict[str, Member]:
        return {member.name: member for member in self}

    @cached_property
    def _by_hash(self) -> tuple[Array, Array]:
        """The hashes of the members' names in order, and the places of their entries."""
        pairs = array.array("q")
        for place, member in self._entries():
            pairs.extend((hash(member.name), place))
        hashes, places = np.frombuffer(pairs, np.int64).reshape(-1, 2).T
        order = hashes.argsort()
        return hashes[order], places[order]

    def span(self, member: Member) -> Span:
        if member.flags & 1:
            raise FileProblemError("is encrypted. Unpack it first")
        magic, name, extra = _LOCAL_HEADER.unpack(
            self.whole.read(member.offset, _LOCAL_HEADER.size)
        )
        start = member.offset + _LOCAL_HEADER.size
        own_name = _decode(self.whole.read(start, name), member.flags)
        start += name + extra
        stored = member.method == zipfile.ZIP_STORED
        # Deflate shrinks data 1,032 times at most.
        most = member.compressed_size * {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1040}.get(
            member.method, member.size
        )
        fits = start + member.compressed_size <= self.whole.size and member.size <= most
        if magic != b"PK\x03\x04" or own_name != member.name or not fits:
            raise damaged(f"the header of {member.name!r:.80} is wrong")
        return _Stored(self.file, start, member) if stored else _Compressed(self, start, member)

    def read(self, member: Member) -> bytearray:
        span = self.span(member)
        data = span.read(0, span.size)
        span.verify()
        return data

    def open(self, member: Member) -> BinaryIO:
        """Return a member as a file, with its checksum verified."""
        if member.size <= _STEP_BYTES:
            return io.BytesIO(self.read(member))
        self.span(member).verify()
        return io.BufferedReader(_SpanFile(self.span(member)), 1 << 16)

    def close(self) -> None:
        self.resources.close()


def _parse_entry(data: bytearray, at: int) -> tuple[Member, int]:
    """Return the member whose entry in the index starts here, and where the next starts."""
    magic, flags, method, crc, packed, size, name, extra, comment, offset = (
        _INDEX_ENTRY.unpack_from(data, at)
    )
    at += _INDEX_ENTRY.size + name
    if magic != b"PK\x01\x02" or at + extra + comment > len(data):
        raise damaged("the index at the end of the zip is wrong")
    numbers, field = [size, packed, offset], at
    while _LARGE in numbers and field + 4 <= at + extra:
        kind, length = struct.unpack_from("<HH", data, field)
        if kind == 1:
            large = iter(struct.unpack_from(f"<{numbers.count(_LARGE)}Q", data, field + 4))
            numbers = [next(large) if n == _LARGE else n for n in numbers]
        field += 4 + length
    member = Member(_decode(data[at - name : at], flags), flags, method, crc, *numbers)
    return member, at + extra + comment


def _decode(name: bytearray, flags: int) -> str:
    return name.decode("utf-8" if flags & 0x800 else "cp437")


class _Stored(Span):
    def __init__(self, file: BinaryIO, start: int, member: Member) -> None:
        super().__init__(file, start, member.size)
        self._member = member
        # The checksum of the first `_summed` bytes.
        self._crc = self._summed = 0

    def read_into(self, offset: int, out: memoryview) -> None:
        self._sum_up_to(offset)
        super().read_into(offset, out)
        if offset + len(out) > self._summed:
            self._crc = zlib.crc32(out[self._summed - offset :], self._crc)
            self._summed = offset + len(out)

    def _sum_up_to(self, offset: int) -> None:
        while self._summed < offset:
            self.read(self._summed, min(offset - self._summed, _STEP_BYTES))

    def verify(self) -> None:
        # torch writes zero when it is told not to compute checksums.
        if self._member.crc:
            self._sum_up_to(self.size)
            if self._crc != self._member.crc:
                raise damaged(f"{self._member.name!r:.80} fails its checksum")


class _SpanFile(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span, self._place = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._span.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(self._span.size - self._place, 0)]
        self._span.read_into(self._place, out)
        self._place += len(out)
        return len(out)


class _Cursor:
    """A place of its own in a file that several members are read from."""

    def __init__(self, file: BinaryIO, place: int) -> None:
        self._file, self._place = file, place

    def read(self, size: int) -> bytes:
        self._file.seek(self._place)
        self._place += len(data := self._file.read(size))
        return data


class _Compressed(Span):
    """Inflated as it is read. zipfile verifies the checksum when it comes to the end."""

    def __init__(self, archive: Archive, start: int, member: Member) -> None:
        self._archive, self._start, self._member, self.size = archive, start, member, member.size
        self._stream: IO[bytes] | None = None
        self._copy: IO[bytes] | None = None
        self._place = 0

    def _inflated(self) -> Any:
        member = self._member
        info = zipfile.ZipInfo(member.name)
        info.compress_type, info.CRC = member.method, member.crc
        info.file_size, info.compress_size = member.size, member.compressed_size
        cursor: Any = _Cursor(self._archive.file, self._start)
        return zipfile.ZipExtFile(cursor, "r", info)

    def read_into(self, offset: int, out: memoryview) -> None:
        # Going back means inflating from the start, so a large member is then unpacked, once.
        if offset < self._place and self._copy is None and self.size > _STEP_BYTES:
            self._copy = self._archive.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with self._inflated() as stream:
                shutil.copyfileobj(stream, self._copy)
        if self._copy is not None:
            self._copy.seek(offset)
            fill(self._copy, out)
            return
        if self._stream is None or offset < self._place:
            self._stream, self._place = self._inflated(), 0
        while self._place < offset:
            self.read(self._place, min(offset - self._place, _STEP_BYTES))
        for first in range(0, len(out), _STEP_BYTES):
            fill(self._stream, out[first : first + _STEP_BYTES])
        self._place += len(out)

    def verify(self) -> None:
        if self._copy is None and self._place < self.size:
            self.read(self.size - 1, 1)
        self._stream = None
