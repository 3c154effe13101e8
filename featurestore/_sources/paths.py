"""Finding files, putting them in order, and noticing when they change."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from stat import S_ISDIR, S_ISREG
from typing import Any, TypeAlias

from featurestore._errors import ArgumentTypeError, SourceError
from featurestore._sources.file_errors import FileProblemError, MissingFileError, blaming
from featurestore._sources.formats import is_zarr
from featurestore._storage.globbing import glob, split_glob
from featurestore._storage.globbing import natural_order as natural_order

_PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
# The folder that `save_to_disk` makes has one of these.
_HUGGING_FACE = ("dataset_info.json", "dataset_dict.json")

# A file's size, time of modification, inode and time of status change. Times are in nanoseconds.
Stamp: TypeAlias = Sequence[int]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def absolute(path: Any) -> str:
    if not is_path(path):
        raise ArgumentTypeError(f"A path must be text or a Path, not {path!r:.80}.")
    text = os.fsdecode(path).removeprefix("file://")
    if re.match(r"\w\w+://", text):
        raise SourceError(
            f"{text} is not a local path. Download the files first. If it is a feature store, "
            "download it with fst.copy(url, path), or pass fst.open(url) in its place."
        )
    # Not abspath, which takes "link/.." for the folder that holds the link.
    return os.path.join(os.getcwd(), os.path.expanduser(text))


def expand(pattern: Any) -> list[str]:
    """Return the file that a path names, or those of a glob or of a Parquet dataset's folder.

    They are in natural order.
    """
    path = absolute(pattern)
    if os.path.lexists(path):
        return parquet_dataset(path) or [path]
    with blaming(path):
        found = [match for match in glob(pattern) if not os.path.isdir(match) or is_zarr(match)]
    if not found:
        raise MissingFileError(
            f"No file matches {path}. Check the path or pattern. (Text that stands for data is "
            "taken as a path. A column of text is a list.)"
        )
    return sorted(set(found), key=natural_order)


def folder_of(pattern: Any) -> str:
    """Return the deepest folder that a path or a glob names, and does not just match."""
    if not os.path.lexists(path := absolute(pattern)):
        return split_glob(pattern)[0]
    return path if os.path.isdir(path) else os.path.dirname(path)


def _listed(folder: str) -> list[tuple[str, bool]]:
    """Return the names in a folder, and whether each is a folder."""
    with blaming(folder), os.scandir(folder) as scan:
        return [(entry.name, entry.is_dir()) for entry in scan]


def parquet_dataset(folder: str) -> list[str]:
    """Return a folder's files if they are all Parquet, in it or in partitions such as `y=0`."""

    def under(parent: str) -> Iterator[str | None]:
        for name, is_folder in _listed(parent):
            path = os.path.join(parent, name)
            # Spark and dask leave such files as _SUCCESS and _metadata.
            if name.startswith((".", "_")) and "=" not in name:
                continue
            if is_folder and "=" in name:
                yield from under(path)
            else:
                yield path if not is_folder and name.lower().endswith(_PARQUET_SUFFIXES) else None

    if os.path.isdir(os.path.join(folder, "_delta_log")):
        raise SourceError(
            f"{folder} is a Delta table, whose files also hold rows that were deleted or replaced. "
            "Pass deltalake.DeltaTable(path).to_pyarrow_dataset() to fst.write."
        )
    found = []
    for path in under(folder) if os.path.isdir(folder) else ():
        if path is None:
            return []
        found.append(path)
    return sorted(found, key=natural_order)


@dataclass(frozen=True)
class Listing:
    """Files as they were at one moment."""

    paths: Sequence[str]
    sizes: Sequence[int]
    stamps: Sequence[Stamp]
    # Changes with any file's place, size or time of modification.
    digest: str
    # What to call the i-th file in a message.
    name: Callable[[int], str]

    @classmethod
    def of(cls, paths: Sequence[str], name: Callable[[int], str] | None = None) -> "Listing":
        name = name or paths.__getitem__
        total, stamps = hashlib.sha256(), []
        folders: dict[str, str] = {}
        for index, path in enumerate(paths):
            folder, base = os.path.split(path.rstrip(os.sep))
            if folder not in folders:
                folders[folder] = os.path.realpath(folder)
            # A context manager for each file would take as long as the system call.
            try:
                stamp, contents = _stamped(path)
            except Exception:
                with blaming(name(index)):
                    raise
            stamps.append(stamp)
            total.update(ascii((folders[folder], base, contents)).encode())
        return cls(paths, [stamp[0] for stamp in stamps], stamps, total.hexdigest(), name)


def stamp_of(path: str) -> Stamp:
    """Zarr data has its files' total size and their latest time of modification."""
    return _stamped(path)[0]


def stamp_from(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino % 2**63, status.st_ctime_ns


def is_same_file(old: Stamp, new: Stamp) -> bool:
    """Files that were saved or unpacked together can share a size and a time of modification.

    A new inode alone proves nothing, as FUSE renumbers files. Nor does the status time alone,
    which chmod and backups move.
    """
    return old[0] == new[0] and old[1] == new[1] and (old[2] == new[2] or old[3] == new[3])


def _stamped(path: str) -> tuple[Stamp, list[tuple[str, int, int]]]:
    """Return a path's stamp, and the name, size and time of modification of each file in it."""
    status = os.stat(path)
    if S_ISREG(status.st_mode):
        return stamp_from(status), [("", status.st_size, status.st_mtime_ns)]
    if not S_ISDIR(status.st_mode):
        raise FileProblemError("is not a regular file. Save its contents to one first")
    if not is_zarr(path):
        if any(os.path.exists(os.path.join(path, own)) for own in _HUGGING_FACE):
            raise FileProblemError(
                "is a Hugging Face dataset. Pass datasets.load_from_disk(path), or one of its "
                "splits, to fst.write"
            )
        raise FileProblemError(
            "is a folder, and not Zarr data. Name its files with a pattern, such as "
            f"{os.path.join(path, '*.pt')!r}; or, for a folder per class, use fst.folders"
        )
    contents = []
    for inner in sorted(files_under(path, hidden=True)):
        status = os.stat(os.path.join(path, inner))
        contents.append((inner, status.st_size, status.st_mtime_ns))
    _, sizes, times = zip(*contents, strict=True)
    return (sum(sizes), max(times), 0, 0), contents


def files_under(folder: str, *, hidden: bool, above: Iterable[str] = ()) -> Iterator[str]:
    """Yield paths relative to a folder, through links but not around their loops."""
    if (real := os.path.realpath(folder)) in above:
        return
    for name, is_folder in _listed(folder):
        if not hidden and (name.startswith(".") or name == "__MACOSX"):
            continue
        if is_folder:
            inner = files_under(os.path.join(folder, name), hidden=hidden, above=(*above, real))
            yield from (os.path.join(name, path) for path in inner)
        else:
            yield name
