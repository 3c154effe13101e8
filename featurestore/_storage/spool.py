"""Temporary folders in which a shuffle keeps what it has fetched from an object store.

All of a user's processes that ask for the same name share a folder. Each holds a shared `flock` on
it, which ends with the process, and a folder that none holds is deleted by the next to come or go.
"""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

from featurestore._storage.cache import Entries, PageFolder

if sys.platform != "win32":
    import fcntl

_PREFIX = "featurestore-spool-"


class Spool(PageFolder):
    """Evicts nothing, and leaves `reserve` bytes of the disk free. It ends with its last user."""

    def __init__(self, name: str, reserve: int) -> None:
        remove_unused()
        self.folder, descriptor = _join(name)
        self._reserve, self._has_failed = reserve, False
        self.close = weakref.finalize(self, _leave, self.folder, descriptor, os.getpid())

    def has_room(self) -> bool:
        with contextlib.suppress(OSError):
            return not self._has_failed and shutil.disk_usage(self.folder).free > self._reserve
        return False

    def put(self, entries: Entries) -> None:
        try:
            for key, parts in entries.items():
                self._write(key, parts)
        except OSError:
            self._has_failed = True


def free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def remove_unused() -> None:
    """Delete the folders that no process holds, such as those of one that was killed."""
    if sys.platform == "win32":
        return
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{os.getuid()}-*"):
            with contextlib.suppress(OSError):
                descriptor = _hold(str(folder), fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    shutil.rmtree(folder)
                finally:
                    _release(descriptor)


def _join(name: str) -> tuple[str, int | None]:
    if sys.platform == "win32":
        return tempfile.mkdtemp(prefix=_PREFIX), None
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
    folder = os.path.join(tempfile.gettempdir(), f"{_PREFIX}{os.getuid()}-{digest}")
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        # Until it is held, another process may delete it.
        with contextlib.suppress(FileNotFoundError):
            return folder, _hold(folder, fcntl.LOCK_SH)


def _hold(folder: str, lock: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # Anyone can guess the name, and make a folder of their own first.
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        fcntl.flock(descriptor, lock)
        if not os.path.samestat(os.fstat(descriptor), os.lstat(folder)):
            raise FileNotFoundError(folder)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _release(descriptor: int) -> None:
    # Closing is not enough, since a forked child may have the descriptor too.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _leave(folder: str, descriptor: int | None, process: int) -> None:
    if descriptor is None:
        shutil.rmtree(folder, ignore_errors=True)
    elif process == os.getpid():
        _release(descriptor)
        remove_unused()
