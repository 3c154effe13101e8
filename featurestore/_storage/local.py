"""A store in a local folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from featurestore._errors import ArgumentTypeError
from featurestore._storage import files
from featurestore._storage.base import Buffer, Read, refuse_url

TEMPORARY_PREFIX = ".fst-draft-"

PathLike = str | os.PathLike[str]


class LocalBlob:
    """An open file. Files are only ever replaced by renaming, so a descriptor pins a version."""

    __slots__ = ("descriptor",)

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | files.BINARY)

    def tail(self, length: int) -> tuple[bytes, int]:
        size = os.fstat(self.descriptor).st_size
        length = min(length, size)
        return self.read(size - length, length), size

    def read(self, offset: int, length: int) -> bytes:
        data = _read_at(self.descriptor, length, offset)
        while len(data) < length:
            more = _read_at(self.descriptor, length - len(data), offset + len(data))
            if not more:
                raise EOFError
            data += more
        return data

    def read_ready(self, reads: list[Read]) -> list[Read]:
        if not hasattr(os, "RWF_NOWAIT"):
            return reads
        descriptor, rest = self.descriptor, []
        for read in reads:
            offset, length, buffers = read
            try:
                if os.preadv(descriptor, buffers, offset, os.RWF_NOWAIT) == length:
                    continue
            except OSError:
                pass  # Not in the page cache, or the file system cannot tell. A fault shows later.
            rest.append(read)
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
        return rest

    def read_into(self, offset: int, length: int, buffers: Sequence[Buffer]) -> None:
        for first in range(0, len(buffers), files.MOST_BUFFERS):
            some = buffers[first : first + files.MOST_BUFFERS]
            size = sum(map(len, some))
            if not _HAS_PREADV or os.preadv(self.descriptor, some, offset) != size:
                data = memoryview(self.read(offset, size))
                for buffer in some:
                    buffer[:], data = data[: len(buffer)], data[len(buffer) :]
            offset += size

    def close(self) -> None:
        os.close(self.descriptor)


def _seek_and_read(descriptor: int, length: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, length)


_HAS_PREADV = hasattr(os, "preadv")
_read_at = getattr(os, "pread", _seek_and_read)


@dataclass(frozen=True)
class LocalStorage:
    location: str
    is_remote = False

    @classmethod
    def at(cls, path: PathLike) -> "LocalStorage":
        """Resolve a path once, so that changing directory or a link does not move the store."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            given = "empty text" if isinstance(path, str) else f"a {type(path).__name__}"
            raise ArgumentTypeError(
                f"This takes the store's path, as text or a Path, not {given}. To make a store of "
                "files, or of a Store that reads them in place, call fst.write(new_path, data)."
            )
        refuse_url(path, "this call")
        text = os.fsdecode(path).removeprefix("file://")
        return cls(os.path.realpath(os.path.expanduser(text)))

    def path(self, key: str) -> str:
        return f"{self.location}/{key}"

    def open(self, key: str) -> LocalBlob:
        return LocalBlob(self.path(key))

    def list_folder(self, key: str) -> list[str]:
        try:
            return os.listdir(self.path(key))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def temporary_file(self, key: str, mark: str) -> str:
        # In the key's top folder, so that giving it up leaves no folder in a shard's way.
        top, *rest = key.split("/")
        folder = self.path(top) if rest else self.location
        files.make_folders(folder)
        return os.path.join(folder, f"{TEMPORARY_PREFIX}{mark}-{'.'.join(rest) or top}")

    def publish(self, file: str, key: str) -> None:
        files.make_folders(os.path.dirname(self.path(key)))
        files.sync_file(file)
        files.rename(file, self.path(key))
