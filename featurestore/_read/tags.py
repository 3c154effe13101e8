"""Finding a store's tags. Each is a whole store in `.fst-tags/<name>`, made of hard links.

A tag exists for as long as its root does.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._errors import (
    ArgumentError,
    CorruptStoreError,
    SchemaError,
    StoreNotFoundError,
    UnknownTagError,
)
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import ROOT_KEY, read_document
from featurestore._format.schema import refuse_unsafe_names
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._storage.base import Storage, explain_failures, is_url, tail_if_present
from featurestore._storage.cache import DiskCache
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import RemoteStorage
from featurestore._storage.swap import Swap

TAGS = ".fst-tags"
# In a tag's folder: a number that is larger for each later tag. A copy would not keep file times.
ORDER_KEY = ".fst-tag"
# In the folder of all tags, on an object store: their names, for readers that cannot list keys.
NAMES_KEY = ".fst-names"


def check_tag(name: Any) -> None:
    try:
        refuse_unsafe_names([name], "")
    except SchemaError:
        raise ArgumentError(
            f"{name!r:.80} cannot name a tag, as it becomes a folder's name. Use text such as "
            '"v1", without any of / \\ : * ? " < > |, and with no "." at its start or end.'
        ) from None


def is_tag(storage: Storage) -> bool:
    return os.path.basename(os.path.dirname(storage.location)) == TAGS


def tag_order(storage: Storage) -> dict[str, int]:
    """Return a store's tags, oldest first, with their numbers. A tag gives those of its store."""
    if is_tag(storage):
        store = os.path.dirname(os.path.dirname(storage.location))
        storage = (
            replace(storage, location=store)
            if isinstance(storage, RemoteStorage)
            else LocalStorage(store)
        )
    order = {}
    with explain_failures(storage.location, "list the tags"):
        for name in sorted(_names(storage)):
            folder = f"{TAGS}/{name}"
            if not name.startswith(".") and tail_if_present(storage, f"{folder}/{ROOT_KEY}", 1):
                try:
                    order[name] = int(read_document(storage, f"{folder}/{ORDER_KEY}"))
                except (FileNotFoundError, FormatError, TypeError, ValueError):
                    order[name] = 0
    return dict(sorted(order.items(), key=lambda item: item[1]))


def _names(storage: Storage) -> set[str]:
    """Return the names in the folder of tags, and perhaps some that are not there."""
    if not isinstance(storage, RemoteStorage):
        return set(storage.list_folder(TAGS) or ())
    names: set[str] = set()
    folder = replace(storage, location=storage.url(TAGS))
    with contextlib.suppress(FileNotFoundError, PermissionError):
        try:
            names.update(read_document(folder, NAMES_KEY))
            refuse_unsafe_names(list(names), folder.location)
        except (FormatError, SchemaError, TypeError):
            raise CorruptStoreError(
                f"{folder.url(NAMES_KEY)} is not a list of tags. Delete it; no tag is lost."
            ) from None
    with contextlib.suppress(PermissionError):
        names.update(filter(None, folder.sizes(deep=False)))
    return names


def open_tag(
    path: PathLike,
    name: str,
    storage_options: Mapping[str, Any] | None = None,
    cache: DiskCache | None = None,
) -> Snapshot:
    """Return a tag's state. The store's own root is not needed, and may be damaged."""
    check_tag(name)
    if is_url(path):
        folders = [os.fsdecode(path).strip().rstrip("/")]
    else:
        # A crash may have come between the two renames of a swap.
        swap = Swap(LocalStorage.at(path).location)
        folders = [swap.store, *[swap.successor] * swap.interrupted()]
    for folder in folders:
        with contextlib.suppress(StoreNotFoundError):
            return open_snapshot(f"{folder}/{TAGS}/{name}", storage_options, cache)
    raise unknown_tag_error(open_snapshot(path, storage_options, cache), name)


def unknown_tag_error(snapshot: Snapshot, name: str) -> UnknownTagError:
    known = listing(tag_order(snapshot.storage))
    return UnknownTagError(f"{snapshot.location} has no tag {name!r}. Its tags are: {known}.")


def held_bytes(storage: Storage) -> tuple[dict[str, int], int]:
    """Return the bytes of each tag that the store does not share, and those of all together."""
    tags = f"{storage.location}/{TAGS}"
    if not os.path.isdir(tags) or not (names := tag_order(storage)):
        return {}, 0
    arrays = [name for name in storage.list_folder("") or () if not name.startswith(".")]
    shared = dict(item for name in arrays for item in _files(f"{storage.location}/{name}"))
    each: dict[str, int] = {}
    together: dict[int, int] = {}
    for name in names:
        unshared = {inode: size for inode, size in _files(f"{tags}/{name}") if inode not in shared}
        each[name] = sum(unshared.values())
        together |= unshared
    return each, sum(together.values())


def _files(folder: str) -> Iterator[tuple[int, int]]:
    """Yield the inode and size of each file under a folder, which a writer may be changing."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(f"{parent}/{name}")
                yield status.st_ino, status.st_size
