"""Members of a zip file as spans, with their checksums verified as they are read."""

import contextlib
import shutil
import struct
import tempfile
import zipfile
import zlib
from typing import IO, BinaryIO

from featurestore._ingest.formats.lazy import Span, fill
from featurestore._ingest.problems import FileProblemError, damaged

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STEP_BYTES = 1 << 20


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        try:
            self.zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise damaged("the index at the end of the zip is missing or wrong") from error
        self.members = {info.filename: info for info in self.zip.infolist() if not info.is_dir()}
        self.resources = contextlib.ExitStack()
        # zipfile would read the last of several archives, and pass over the others in silence.
        if min((info.header_offset for info in self.zip.infolist()), default=0):
            raise FileProblemError(
                "is damaged, or holds several zip archives end to end. Save each to a file of its "
                "own"
            )

    def span(self, name: str) -> Span:
        if (info := self.members.get(name)) is None:
            raise damaged(f"its member {name!r:.80} is missing")
        if info.flag_bits & 1:
            raise FileProblemError("is encrypted. Unpack it first")
        if info.compress_type == zipfile.ZIP_STORED:
            return _Stored(self.file, info)
        return _Compressed(self, info)

    def read(self, name: str) -> bytearray:
        span = self.span(name)
        data = span.read(0, span.size)
        span.verify()
        return data

    def close(self) -> None:
        self.resources.close()
        self.zip.close()


class _Stored(Span):
    def __init__(self, file: BinaryIO, info: zipfile.ZipInfo) -> None:
        file.seek(info.header_offset)
        magic, name, extra = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if magic != b"PK\x03\x04" or file.read(name).decode(_charset(info)) != info.orig_filename:
            raise damaged(f"the header of {info.filename!r:.80} is wrong")
        super().__init__(file, file.tell() + extra, info.file_size)
        self._info = info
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
        if self._info.CRC:
            self._sum_up_to(self.size)
            if self._crc != self._info.CRC:
                raise damaged(f"{self._info.filename!r:.80} fails its checksum")


def _charset(info: zipfile.ZipInfo) -> str:
    return "utf-8" if info.flag_bits & 0x800 else "cp437"


class _Compressed(Span):
    """Inflated as it is read. zipfile verifies the checksum when it comes to the end."""

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        self._archive, self._info, self.size = archive, info, info.file_size
        self._stream: IO[bytes] | None = None
        self._copy: IO[bytes] | None = None
        self._place = 0

    def read_into(self, offset: int, out: memoryview) -> None:
        # Going back means inflating from the start, so a large member is then unpacked, once.
        if offset < self._place and self._copy is None and self.size > _STEP_BYTES:
            self._copy = self._archive.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with self._archive.zip.open(self._info) as stream:
                shutil.copyfileobj(stream, self._copy)
        if self._copy is not None:
            self._copy.seek(offset)
            fill(self._copy, out)
            return
        if self._stream is None or offset < self._place:
            self._stream, self._place = self._archive.zip.open(self._info), 0
        while self._place < offset:
            self.read(self._place, min(offset - self._place, _STEP_BYTES))
        for first in range(0, len(out), _STEP_BYTES):
            fill(self._stream, out[first : first + _STEP_BYTES])
        self._place += len(out)

    def verify(self) -> None:
        if self._copy is None and self._place < self.size:
            self.read(self.size - 1, 1)
        self._stream = None
