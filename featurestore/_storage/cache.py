"""An LRU cache on disk, with a size limit, that any number of processes share.

A key's bytes are immutable, so no entry ever needs invalidating. Reading takes no lock: each part
of an entry has a checksum over its key and bytes, and one that is torn or damaged counts as absent.
Writers hold a lock, and count an entry before they write it, so a crash only overstates the total.
"""

import contextlib
import hashlib
import logging
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from featurestore._base.arguments import Size, parse_size
from featurestore._base.checksums import crc32c
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._storage.base import Buffer, explain_failures, is_url

DEFAULT_SIZE = "10GB"

_FOLDER = "featurestore-cache"
_ENTRY = re.compile(r"[0-9a-f]{40}")
# Files take whole blocks of the disk.
_BLOCK = 4096
# Eviction lists the folder, so it frees more than is needed at once.
_KEPT_SHARE = 0.85
# A process that is suspended while it holds the lock must not stop the others from reading.
_LOCK_SECONDS = 2.0
_FETCH_SECONDS = 10.0
# A part takes its end in the entry's table, and its checksum.
_PART_BYTES = 8 + 4

# The parts of each entry, by key.
Entries: TypeAlias = Mapping[str, Sequence[Buffer]]

_log = logging.getLogger("featurestore")
# By process id, since another thread may hold one at the moment of a fork.
_thread_locks: dict[int, threading.Lock] = {}
_reported: set[str] = set()


class PageFolder(ABC):
    """A file for each entry: where each of its parts ends, and then the parts and checksums."""

    folder: str

    @abstractmethod
    def put(self, entries: Entries) -> None: ...

    @abstractmethod
    def has_room(self) -> bool:
        """Whether what is put is likely to be kept."""

    def get(self, key: str, count: int, numbers: Sequence[int]) -> list[memoryview] | None:
        """Return some of an entry's `count` parts, and read no others."""
        parts = []
        try:
            with open(path := self._path(key), "rb", buffering=0) as file:
                bounds = [8 * count, *np.frombuffer(file.read(8 * count), "<u8", count).tolist()]
                size = os.fstat(file.fileno()).st_size
                for number in numbers:
                    start, stop = bounds[number : number + 2]
                    if not start < stop <= size:
                        return None
                    file.seek(start)
                    part = memoryview(file.read(stop - start))
                    if part[-4:] != _checksum(key, number, part[:-4]):
                        return None
                    parts.append(part[:-4])
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return parts

    @contextlib.contextmanager
    def fetching(self, key: str) -> Iterator[None]:
        """Keep others from fetching the same entries meanwhile, as far as that can be done."""
        import filelock

        # Keys share 4,096 lock files, since a file that may be locked cannot be deleted safely.
        path = os.path.join(self.folder, f"lock-{os.path.basename(self._path(key))[:3]}")
        lock = filelock.FileLock(path, fallback_to_soft=False, preserve_lock_file=True)
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                held.enter_context(lock.acquire(_FETCH_SECONDS, poll_interval=0.005))
            yield

    def _write(self, key: str, parts: Sequence[Buffer]) -> None:
        ends = 8 * len(parts) + np.cumsum([len(part) + 4 for part in parts])
        with open(self._path(key), "wb") as file:
            file.write(ends.astype("<u8").tobytes())
            for number, part in enumerate(parts):
                file.writelines((part, _checksum(key, number, part)))

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(ascii(key).encode()).hexdigest()[:40])


@dataclass(frozen=True)
class DiskCache(PageFolder):
    folder: str
    size: int

    @classmethod
    def at(cls, cache_dir: Any, cache_size: Size | None) -> Self | None:
        """Return the cache that these options of `fst.open` ask for, if any."""
        if cache_dir is None:
            if cache_size is not None:
                raise ArgumentError("cache_size needs cache_dir, the folder for the cache.")
            return None
        if not isinstance(cache_dir, str | os.PathLike) or is_url(cache_dir):
            raise ArgumentTypeError("cache_dir must be the path of a local folder.")
        size = parse_size(DEFAULT_SIZE if cache_size is None else cache_size, "cache_size")
        folder = os.path.realpath(os.path.expanduser(os.fsdecode(cache_dir)))
        with explain_failures(folder, "create the cache", "Choose another cache_dir."):
            os.makedirs(os.path.join(folder, _FOLDER), exist_ok=True)
        cache = cls(os.path.join(folder, _FOLDER), size)
        # It may have been filled under a larger cap.
        with contextlib.suppress(OSError, NotImplementedError), cache._locked():
            cache._reserve(0)
        return cache

    def put(self, entries: Entries) -> None:
        """A cache that cannot be written only costs time."""
        try:
            with self._locked():
                for key, parts in entries.items():
                    if self._reserve(_on_disk(sum(len(part) + _PART_BYTES for part in parts))):
                        self._write(key, parts)
        except (OSError, NotImplementedError) as error:
            if self.folder not in _reported:
                _reported.add(self.folder)
                _log.warning("Reading on without adding to the cache %s: %s", self.folder, error)

    def has_room(self) -> bool:
        return self.folder not in _reported

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock

        os.makedirs(self.folder, exist_ok=True)
        lock = filelock.FileLock(
            os.path.join(self.folder, "lock"), fallback_to_soft=False, preserve_lock_file=True
        )
        with (
            _thread_locks.setdefault(os.getpid(), threading.Lock()),
            lock.acquire(_LOCK_SECONDS, poll_interval=0.002),
        ):
            yield

    def _reserve(self, size: int) -> bool:
        """Add to the total, after evicting if need be. Return False for what cannot fit."""
        room = self.size - _BLOCK - size
        if room < 0:
            return False
        descriptor = os.open(os.path.join(self.folder, "total"), os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b", buffering=0) as record:
            text = record.read(20)
            total = int(text) if len(text) == 20 and text.isdigit() else None
            if total is None or total > room:
                total = self._evict(room if total is None else int(room * _KEPT_SHARE))
            record.seek(0)
            record.write(b"%020d" % (total + size))
        return True

    def _evict(self, most: int) -> int:
        """Delete the entries least recently used until `most` bytes remain, and count the rest."""
        with os.scandir(self.folder) as files:
            stats = ((file.stat(), file.name) for file in files if _ENTRY.fullmatch(file.name))
            entries = sorted((s.st_mtime_ns, _on_disk(s.st_size), name) for s, name in stats)
        total = sum(size for _, size, _ in entries)
        for _, size, name in entries:
            if total <= most:
                break
            Path(self.folder, name).unlink(missing_ok=True)
            total -= size
        return total


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _checksum(key: str, number: int, part: Buffer) -> bytes:
    return crc32c(part, crc32c(ascii((key, number)).encode())).to_bytes(4, "little")
