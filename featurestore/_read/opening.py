"""Finding the store at a path."""

import os

from featurestore._format.metadata import load_snapshot
from featurestore._format.snapshot import Snapshot
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.siblings import Siblings
from featurestore.errors import StoreNotFoundError


def open_snapshot(path: PathLike) -> Snapshot:
    """Return the committed state of the store at `path`."""
    storage = LocalStorage.at(path)
    siblings = Siblings(storage.location)
    if siblings.interrupted():
        return load_snapshot(LocalStorage(siblings.swap))
    if not os.path.exists(storage.location):
        raise StoreNotFoundError(
            f"{storage.location} does not exist. Check the path, or create a store there with "
            "fst.write or fst.writer."
        )
    if not os.path.isdir(storage.location):
        raise StoreNotFoundError(
            f"{storage.location} is a file, and a feature store is a folder. To import the file, "
            "call fst.write(new_path, this_path)."
        )
    return load_snapshot(storage)
