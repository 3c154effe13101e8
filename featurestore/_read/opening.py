"""Finding the store at a path."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from featurestore._errors import PlainFilesError, StoreNotFoundError
from featurestore._format.metadata import IMPORT_ADVICE, ROOT_KEY, load_snapshot
from featurestore._format.snapshot import Snapshot
from featurestore._storage.base import Storage, is_url
from featurestore._storage.cache import DiskCache
from featurestore._storage.globbing import is_glob
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import CLAIM_KEY, RemoteStorage
from featurestore._storage.swap import Swap, SwappingStorage


class UnstartedError(StoreNotFoundError):
    """A job has taken a store's place, and has committed nothing there yet."""

    storage: Storage

    @classmethod
    def at(cls, storage: Storage, message: str) -> "UnstartedError":
        error = cls(message)
        error.storage = storage
        return error


def open_snapshot(
    path: PathLike,
    storage_options: Mapping[str, Any] | None = None,
    cache: DiskCache | None = None,
) -> Snapshot:
    """Return the committed state of the store at a path or URL."""
    if is_url(path):
        return _open_remote(RemoteStorage.at(path, storage_options, cache))
    storage = LocalStorage.at(path)
    if Swap(storage.location).interrupted():
        return load_snapshot(SwappingStorage(storage.location))
    if _is_unstarted(storage.location):
        raise UnstartedError.at(
            storage,
            f"There is no feature store at {storage.location} yet: it has no zarr.json. Check the "
            "path, or create a store with fst.write.",
        )
    if not os.path.exists(storage.location):
        advice = "Check the path, or create a store there with fst.write or fst.writer."
        if is_glob(os.fspath(path)):
            advice = f"This call takes one store, and no pattern. {IMPORT_ADVICE}"
        raise StoreNotFoundError(f"{storage.location} does not exist. {advice}")
    if not os.path.isdir(storage.location):
        raise PlainFilesError(
            f"{storage.location} is a file, and a feature store is a folder. To import the file, "
            "call fst.write(new_path, this_path)."
        )
    if any(os.path.exists(storage.path(key)) for key in (".zgroup", ".zarray")):
        with contextlib.suppress(StoreNotFoundError):
            return load_snapshot(storage)
        raise PlainFilesError(
            f"{storage.location} is Zarr data, but not a feature store. {IMPORT_ADVICE}"
        )
    return load_snapshot(storage)


def _is_unstarted(location: str) -> bool:
    """Whether a folder holds only temporary files, or a writer is about to put it in place."""
    try:
        with os.scandir(location) as entries:
            is_bare = all(entry.name.startswith((".fst-", ".DS_Store")) for entry in entries)
        # The folder may have been swapped out and emptied while it was listed.
        return is_bare and not os.path.exists(os.path.join(location, ROOT_KEY))
    except OSError:
        return not os.path.lexists(location) and os.path.isdir(Swap(location).successor)


def _open_remote(storage: RemoteStorage) -> Snapshot:
    try:
        return load_snapshot(storage)
    except StoreNotFoundError:
        claimed = False
        with contextlib.suppress(OSError):
            claimed = storage.open(CLAIM_KEY).tail(1)[1] > 0
        if not claimed:
            raise
    raise UnstartedError.at(
        storage,
        f"There is no feature store at {storage.location} yet: a write there has started and not "
        "finished. Wait for it, or run it again.",
    )
