"""Replacing a whole folder, so that a crash leaves the old or the new.

Five folders can appear beside a store:

`.fst-new`   A replacement that is being written. It may hold days of work.
`.fst-swap`  The store's successor, if the marker file is in it. Otherwise it is garbage.
`.fst-copy`  A copy on its way, which a rerun of `fst.copy` takes over.
`.fst-old`   Garbage, on its way out.
`.fst-temp`  Rows on their way into the store, as in a shuffle. Garbage once the lock is free.

The marker moves with the successor, which tells the two sides of an atomic exchange apart.
"""

import os
from dataclasses import dataclass

from featurestore._errors import StorageError, StoragePermissionError
from featurestore._storage import files
from featurestore._storage.local import LocalBlob, LocalStorage

_MARK = ".fst-finished"


@dataclass(frozen=True)
class Swap:
    store: str

    @property
    def new(self) -> str:
        return f"{self.store}.fst-new"

    @property
    def successor(self) -> str:
        return f"{self.store}.fst-swap"

    @property
    def old(self) -> str:
        return f"{self.store}.fst-old"

    @property
    def temporary(self) -> str:
        return f"{self.store}.fst-temp"

    def interrupted(self) -> bool:
        """Whether a finished store waits in `successor` to take the old one's place."""
        return os.path.lexists(os.path.join(self.successor, _MARK))

    def check_swappable(self) -> None:
        """Refuse now what would otherwise fail once the successor has been written."""
        if os.path.ismount(self.store):
            raise StorageError(
                f"{self.store} is a mount point, so it cannot be replaced. Write to a new path, "
                "such as a folder below a mount point."
            )
        if not os.access(self.store, os.W_OK):
            raise StoragePermissionError(
                f"{self.store} is write-protected, so it will not be replaced. Change its "
                "permissions, or choose another path."
            )

    def put_in(self, folder: str) -> None:
        """Put the finished store in `folder` (`new` or `successor`) in the old one's place."""
        files.copy_permissions(self.store, folder)
        files.write_at(os.path.join(folder, _MARK), 0, [], final=True)
        files.sync_folder(folder)
        if folder != self.successor:
            files.rename(folder, self.successor)
        self.settle()

    def settle(self) -> None:
        """Finish a swap, and delete what it leaves over."""
        if self.interrupted():
            if not os.path.isfile(os.path.join(self.store, "zarr.json")):
                # This fails, and so deletes nothing, if someone has put other files there.
                files.rename(self.successor, self.store)
            elif not files.exchange(self.successor, self.store):
                files.rename(self.store, self.old)
                files.rename(self.successor, self.store)
        if os.path.lexists(mark := os.path.join(self.store, _MARK)):
            # If it came back after a power cut, a later swap would be undone.
            files.remove(mark)
            files.sync_folder(self.store)
        files.remove(self.old)
        files.remove(self.successor)

    def discard(self, folder: str) -> None:
        """Delete a folder, without a moment at which half of it is left under its own name."""
        if os.path.lexists(folder):
            files.rename(folder, self.old)
            files.remove(self.old)


@dataclass(frozen=True)
class SwappingStorage(LocalStorage):
    """A store that was opened during a swap: read in the successor, until that is in place."""

    def path(self, key: str) -> str:
        swap = Swap(self.location)
        return f"{swap.successor if swap.interrupted() else self.location}/{key}"

    def open(self, key: str) -> LocalBlob:
        while True:
            path = self.path(key)
            # If the swap happened meanwhile, the file is the old store's, or has been deleted.
            try:
                blob = LocalBlob(path)
            except FileNotFoundError:
                if path == self.path(key):
                    raise
                continue
            if path == self.path(key):
                return blob
            blob.close()
