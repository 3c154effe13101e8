"""Several stores as one, from a glob or a list: the parts that separate jobs wrote."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeAlias

from featurestore._base.arguments import listing
from featurestore._base.threads import ordered_map
from featurestore._errors import ArgumentError, PlainFilesError, StoreNotFoundError, warn
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View, concat
from featurestore._read.opening import UnstartedError
from featurestore._storage.base import is_url
from featurestore._storage.globbing import glob, is_glob, natural_order
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import RemoteStorage
from featurestore._storage.swap import Swap

Opener: TypeAlias = Callable[[Any], Snapshot]

# The folders that a writer keeps beside a store.
_SWAP_SUFFIX = re.compile(r"\.fst-[a-z]+$")
# Opening a remote part mostly waits.
_REMOTE_THREADS = 16


def open_view(
    paths: PathLike | Iterable[PathLike], opener: Opener, options: Mapping[str, Any] | None
) -> View:
    """Return the store at a path, or else the parts that a glob or a list names, end to end."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        if (matches := _matches(paths, opener, options)) is None:
            return View.of(opener(paths))
    else:
        matches = [match for path in paths for match in _matches(path, opener, options) or [path]]
        if not matches:
            raise ArgumentError("The list of stores to open is empty.")

    def open_part(path: Any) -> Snapshot:
        try:
            return opener(path)
        except UnstartedError as error:
            return Snapshot(error.storage)

    threads = _REMOTE_THREADS if any(map(is_url, matches)) else 1
    parts = list(ordered_map(open_part, matches, threads))
    view = concat([View.of(replace(part, is_later_part=n > 0)) for n, part in enumerate(parts)])
    if unfinished := [part.location for part in parts if not part.complete]:
        warn(
            f"{len(unfinished):,} of the {len(parts):,} parts are unfinished, so rows are probably "
            f"missing: {listing(unfinished)}. Wait for their writers, or run them again."
        )
    _warn_of_conflicts(view.snapshots)
    return view


def _matches(path: Any, opener: Opener, options: Mapping[str, Any] | None) -> list[Any] | None:
    """Return the stores that a glob matches, in natural order, or None if it is no glob."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not is_glob(text):
        return None
    folders = _remote_folders(text, opener, options) if is_url(text) else _local_folders(text)
    if folders is None:
        return None
    # With `**`, the folders of a store's own columns match too.
    tops = set(map(PurePath, folders))
    outer = [match for match in folders if tops.isdisjoint(PurePath(match).parents)]
    if not outer and not is_url(text) and glob(text):
        raise PlainFilesError(f"{text} matches only files, and a feature store is a folder.")
    if not outer:
        raise StoreNotFoundError(
            f"{text} does not exist, and no store matches it as a pattern. Check the path."
        )
    return sorted(outer, key=natural_order)


def _remote_folders(
    url: str, opener: Opener, options: Mapping[str, Any] | None
) -> list[str] | None:
    try:
        opener(url)
    except UnstartedError:
        pass
    except StoreNotFoundError:
        return RemoteStorage.at(url, options).matching_folders()
    return None


def _local_folders(text: str) -> list[str] | None:
    location = LocalStorage.at(text).location
    if os.path.lexists(location) or Swap(location).interrupted():
        return None
    pattern = text.rstrip("/" + os.sep)
    # While a store is being swapped in, only its successor may be there.
    folders = [
        _SWAP_SUFFIX.sub("", match)
        for each in (pattern, Swap(pattern).successor)
        for match in glob(each)
        if os.path.isdir(match) and (each != pattern or not _SWAP_SUFFIX.search(match))
    ]
    # A link such as "latest" must not give a part's rows twice.
    folders.sort(key=lambda match: (not os.path.islink(match), match))
    return list({os.path.realpath(match): match for match in folders}.values())


def _warn_of_conflicts(parts: Sequence[Snapshot]) -> None:
    first: dict[str, Snapshot] = {}
    conflicts: dict[str, Snapshot] = {}
    for part in parts:
        for key, value in part.attrs.items():
            if first.setdefault(key, part).attrs[key] != value:
                conflicts.setdefault(key, part)
    if conflicts:
        key, other = next(iter(conflicts.items()))
        warn(
            f"The parts disagree on the attrs {listing(conflicts)}: {key!r} is "
            f"{first[key].attrs[key]!r:.80} in {first[key].location}, but {other.attrs[key]!r:.80} "
            f"in {other.location}. store.attrs gives those of the first part."
        )
