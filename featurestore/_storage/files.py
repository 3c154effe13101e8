"""Durable changes to local files and folders, from which commits and swaps are made."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence

from featurestore._storage.base import Buffer

BINARY = getattr(os, "O_BINARY", 0)
# Linux allows 1,024 buffers a call.
MOST_BUFFERS = 512
_LINUX = sys.platform == "linux"
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)
# Windows' codes for a file that another program has open, as a virus scanner does for a moment.
_IN_USE = (5, 32)
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1)


def write_at(path: str, offset: int, buffers: Sequence[Buffer], *, final: bool = False) -> None:
    """Write byte buffers at `offset`. With `final`, the file ends after them."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | BINARY, 0o666)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        end = offset
        for first in range(0, len(buffers), MOST_BUFFERS):
            end += _write(descriptor, buffers[first : first + MOST_BUFFERS])
        if final:
            os.ftruncate(descriptor, end)
        elif hasattr(os, "posix_fadvise"):
            # On Linux this starts writeback, so that the fsync finds little left to do.
            os.posix_fadvise(descriptor, offset, end - offset, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _write(descriptor: int, buffers: Sequence[Buffer]) -> int:
    total = sum(map(len, buffers))
    done = os.writev(descriptor, buffers) if hasattr(os, "writev") else 0
    if done < total:
        rest = memoryview(b"".join(buffers))[done:]
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    return total


def sync_file(path: str) -> None:
    _sync(os.open(path, os.O_WRONLY | BINARY))


def sync_folder(path: str) -> None:
    """Make the names in a folder durable."""
    if sys.platform == "win32":  # Windows cannot open a folder.
        return
    try:
        _sync(os.open(path, os.O_RDONLY))
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _sync(descriptor: int) -> None:
    try:
        if sys.platform == "darwin":
            import fcntl

            # There fsync leaves the data in the drive's cache. Network mounts have only fsync.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):
                    raise
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folders(path: str) -> None:
    """Create a folder and its missing parents, durably."""
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) == path:
            raise FileNotFoundError(errno.ENOENT, "No such drive or share", path)
        make_folders(parent)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise
        sync_folder(parent)


def rename(source: str, target: str) -> None:
    """Rename a file or folder, durably."""
    for pause in (*_PAUSES, None):
        try:
            os.replace(source, target)
            break
        except OSError as error:
            if pause is None or getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(pause)
    sync_folder(os.path.dirname(target))


def exchange(first: str, second: str) -> bool:
    """Swap two folders atomically. Return False where the system cannot."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if _LINUX else None
    if swap is None:
        return False
    at_cwd, rename_exchange = -100, 2
    if swap(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), rename_exchange):
        code = ctypes.get_errno()
        if code in _UNSUPPORTED:
            return False
        raise OSError(code, os.strerror(code), first)
    sync_folder(os.path.dirname(second))
    return True


def link_all(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Hard-link files and whole folders. Return the files that cannot be linked."""
    pending, unlinked = list(pairs), []
    # Synced together at the end, which a journalling file system does in one write.
    changed: set[str] = set()

    def make_folder(path: str) -> None:
        if not os.path.isdir(path):
            make_folder(os.path.dirname(path))
            os.mkdir(path)
            changed.add(os.path.dirname(path))

    for old, new in pending:
        make_folder(folder := os.path.dirname(new))
        changed.add(folder)
        if os.path.islink(old):
            os.symlink(os.readlink(old), new)
        elif os.path.isdir(old):
            make_folder(new)
            pending += [(os.path.join(old, n), os.path.join(new, n)) for n in os.listdir(old)]
        else:
            try:
                os.link(old, new)
            except OSError as error:
                if error.errno not in (*_UNSUPPORTED, errno.EMLINK, errno.EXDEV):
                    raise
                unlinked.append((old, new))
    for folder in sorted(changed):
        sync_folder(folder)
    return unlinked


def copy_all(pairs: Sequence[tuple[str, str]]) -> None:
    """Copy files into folders that exist, durably."""
    for old, new in pairs:
        shutil.copyfile(old, new)
        sync_file(new)
    for folder in {os.path.dirname(new) for _, new in pairs}:
        sync_folder(folder)


def copy_permissions(source: str, target: str) -> None:
    """Do what the file system allows: some have no permissions, and the source may be gone."""
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def remove(path: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
