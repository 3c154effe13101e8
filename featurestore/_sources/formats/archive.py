"""Members of a zip file as spans, with their checksums verified as they are read."""

import contextlib
import shutil
import struct
import tempfile
import zipfile
import zlib
from typing import IO, BinaryIO

from featurestore._sources.file_errors import FileProblemError, damaged
from featurestore._sources.formats.lazy import Span, fill, whole_file

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STEP_BYTES = 1 << 20


class Archive(contextlib.ExitStack):
    """Leaving it as a context removes the members that were unpacked."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self.file, self.whole = file, whole_file(file)
        self.zip = self.enter_context(zipfile.ZipFile(file))
        members = self.zip.infolist()
        # zipfile would read only the last archive, and take a damaged length for a long comment.
        if min((member.header_offset for member in members), default=0) or any(
            b"PK\x01\x02" in member.comment for member in members
        ):
            raise FileProblemError(
                "is damaged, or holds several zip archives end to end. Save each to its own file"
            )
        if any(member.flag_bits & 1 for member in members):
            raise FileProblemError("is encrypted. Unpack it first")
        self.members = {member.filename: member for member in members}

    def span(self, name: str) -> Span:
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return _Compressed(self, member)
        header = self.whole.read(member.header_offset, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if magic != b"PK\x03\x04" or start + member.file_size > self.whole.size:
            raise damaged(f"the header of {name!r:.80} is wrong")
        return _Stored(self.file, start, member)

    def read(self, name: str) -> bytearray:
        span = self.span(name)
        data = span.read(0, span.size)
        span.verify()
        return data


class _Stored(Span):
    """Read in any order, which zipfile does only by starting again or dropping the checksum."""

    def __init__(self, file: BinaryIO, start: int, member: zipfile.ZipInfo) -> None:
        super().__init__(file, start, member.file_size)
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
        if self._member.CRC:
            self._sum_up_to(self.size)
            if self._crc != self._member.CRC:
                raise damaged(f"{self._member.filename!r:.80} fails its checksum")


class _Compressed(Span):
    """Inflated as it is read. zipfile verifies the checksum when it comes to the end."""

    def __init__(self, archive: Archive, member: zipfile.ZipInfo) -> None:
        self._archive, self._member, self.size = archive, member, member.file_size
        self._stream: IO[bytes] | None = None
        self._is_unpacked = False
        # Deflate shrinks data 1,032 times at most, whatever the index claims.
        if member.compress_type == zipfile.ZIP_DEFLATED and self.size > 1040 * archive.whole.size:
            raise damaged(f"the size of {member.filename!r:.80} is wrong")

    def read_into(self, offset: int, out: memoryview) -> None:
        stream = self._stream = self._stream or self._archive.zip.open(self._member)
        # Going back means inflating from the start, so a large member is then unpacked, once.
        if offset < stream.tell() and self.size > _STEP_BYTES and not self._is_unpacked:
            stream.seek(0)
            copy = self._archive.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream, copy)
            stream, self._stream, self._is_unpacked = copy, copy, True
        stream.seek(offset)
        for first in range(0, len(out), _STEP_BYTES):
            fill(stream, out[first : first + _STEP_BYTES])

    def file_offset(self) -> None:
        return None

    def verify(self) -> None:
        if not self._is_unpacked:
            if self._stream is None or self._stream.tell() < self.size:
                self.read(self.size - 1, 1)
            self._stream = None
