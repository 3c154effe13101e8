"""The writer's lock: `flock` on a file beside the store.

The lock dies with its process. The file is never deleted, since two writers could then lock two
different files of the same name.
"""

import errno
import os
import weakref

from featurestore._base.interrupts import defer_interrupts
from featurestore._errors import StorageError, StoreLockedError
from featurestore._storage import files

_held: "weakref.WeakValueDictionary[tuple[int, str], WriteLock]" = weakref.WeakValueDictionary()


class WriteLock:
    """Takes the lock of the store at `location`, without waiting."""

    def __init__(self, location: str) -> None:
        import filelock

        folder, name = os.path.split(location)
        files.make_folders(folder)
        self._key = (os.getpid(), location)
        self._lock = filelock.FileLock(
            os.path.join(folder, f".{name}.lock"),
            thread_local=False,
            blocking=False,
            fallback_to_soft=False,
            preserve_lock_file=True,
        )
        try:
            # Ctrl-C between the two would leave a lock that `release` does not know of.
            with defer_interrupts():
                self._lock.acquire()
                _held[self._key] = self
        except KeyboardInterrupt:
            self.release()
            raise
        except filelock.Timeout:
            raise StoreLockedError(self._held_message(location)) from None
        except (OSError, NotImplementedError) as error:
            unsupported = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP
            if isinstance(error, OSError) and error.errno not in unsupported:
                raise
            raise StorageError(
                f"{location}: this file system has no locks, so a second writer could not be kept "
                "out. If you are sure that there is only one, pass lock=False."
            ) from error

    def _held_message(self, location: str) -> str:
        if self._key in _held:
            return (
                f"{location} is being written by this process: an earlier writer is still open, "
                "as happens when a notebook cell is run again. Call close() on that writer, and "
                "use a `with` block, which closes it for you."
            )
        return (
            f"{location} is being written by another process. Wait for it to finish, or stop it: "
            "the lock ends with the process, so there is no file to delete. If every rank of a "
            "distributed job makes this call, write on one rank only, or give each its own path."
        )

    def release(self) -> None:
        if self._key[0] == os.getpid() and _held.get(self._key) is self:
            del _held[self._key]
            self._lock.release()
