"""An LRU cache on disk, with a size limit, that any number of processes share.

A key's bytes are immutable, so no entry ever needs invalidating. Reading takes no lock: an entry
ends in a checksum over its key and bytes, and one that is torn or damaged counts as absent. Writers
hold a lock, and count an entry before they write it, so a crash can only overstate the total.
"""

import contextlib
import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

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

_log = logging.getLogger("featurestore")
# By process id, since another thread may hold one at the moment of a fork.
_thread_locks: dict[int, threading.Lock] = {}
_reported: set[str] = set()


@dataclass(frozen=True)
class DiskCache:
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

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            data = memoryview(path.read_bytes())
        except OSError:
            return None
        if data[-4:] != _checksum(key, [data[:-4]]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data[:-4]

    def put(self, entries: Mapping[str, Sequence[Buffer]]) -> None:
        """Keep entries, each given in parts. A cache that cannot be written only costs time."""
        sealed = {key: [*parts, _checksum(key, parts)] for key, parts in entries.items()}
        try:
            with self._locked():
                for key, parts in sealed.items():
                    if self._reserve(_on_disk(sum(map(len, parts)))):
                        with self._path(key).open("wb") as file:
                            file.writelines(parts)
        except (OSError, NotImplementedError) as error:
            if self.folder not in _reported:
                _reported.add(self.folder)
                _log.warning("Reading on without adding to the cache %s: %s", self.folder, error)

    def _path(self, key: str) -> Path:
        return Path(self.folder, hashlib.sha256(ascii(key).encode()).hexdigest()[:40])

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


def _checksum(key: str, parts: Sequence[Buffer]) -> bytes:
    value = crc32c(ascii(key).encode())
    for part in parts:
        value = crc32c(part, value)
    return value.to_bytes(4, "little")
