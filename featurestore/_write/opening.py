"""Starting a session at a path."""

from featurestore._storage.base import explain_failures
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write.options import WriteOptions
from featurestore._write.session import Session
from featurestore._write.site import LocalSite, Recognise


def open_session(
    path: PathLike, options: WriteOptions, recognise: Recognise | None = None
) -> Session:
    storage = LocalStorage.at(path)
    with explain_failures(storage.location, "open the store for writing"):
        return Session(LocalSite(storage, options, recognise), options)
