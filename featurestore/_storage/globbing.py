"""Finding local files and folders by a pattern, and putting them in natural order."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from featurestore._errors import StoragePermissionError

_NUMBER = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")


def natural_order(path: str) -> tuple[list[list[Any]], str]:
    """A sort key that puts `tensor_2.pt` before `tensor_10.pt`."""
    names = [_NUMBER.split(name) for name in path.split(os.sep)]
    return [[int(p) if i % 2 else p for i, p in enumerate(name)] for name in names], path


def is_glob(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def glob(pattern: Any) -> list[str]:
    """Return the absolute paths of the files and folders that match.

    Python's own `glob` takes a folder that it cannot read for an empty one, which would lose rows.
    """
    try:
        return list(_matches(*split_glob(pattern), ()))
    except PermissionError as error:
        raise StoragePermissionError(
            f"{error.filename} cannot be read, so files that match {os.fsdecode(pattern)} may be "
            "missed. Get permission to read it, or use a pattern that leaves it out."
        ) from error


def split_glob(pattern: Any) -> tuple[str, list[str]]:
    """Return the folder before a glob's first wildcard, and the names from there on."""
    # The working directory is no part of the pattern, whatever brackets its name has.
    folder = os.path.expanduser(os.fsdecode(pattern).removeprefix("file://"))
    names: list[str] = []
    while _WILDCARD.search(folder) and (split := os.path.split(folder))[0] != folder:
        folder, names = split[0], [split[1], *names]
    return os.path.join(os.getcwd(), folder), names


def _matches(folder: str, names: Sequence[str], above: tuple[str, ...]) -> Iterator[str]:
    if not names:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.lstat(folder)
            yield folder
        return
    name, *rest = names
    if not is_glob(name):
        yield from _matches(os.path.join(folder, name), rest, above)
        return
    if not os.path.isdir(folder) or (name == "**" and (real := os.path.realpath(folder)) in above):
        return
    if name == "**":
        yield from _matches(folder, rest, above)
    with os.scandir(folder) as scan:
        # At the top of a disk, lost+found is closed to users and holds none of their files.
        entries = [(entry.name, entry.is_dir()) for entry in scan if entry.name != "lost+found"]
    for entry, is_folder in entries:
        path = os.path.join(folder, entry)
        if (entry.startswith(".") and not name.startswith(".")) or (rest and not is_folder):
            continue
        if name == "**" and is_folder:
            yield from _matches(path, names, (*above, real))
        elif fnmatch.fnmatch(entry, name):
            yield from _matches(path, rest, above) if rest else [path]
