"""HDF5, through h5py."""

import contextlib
import os
from collections.abc import Generator
from typing import Any

from featurestore._base.optional import require
from featurestore._ingest.formats.lazy import Chunked, Lazy, Unreadable
from featurestore._ingest.problems import FileProblemError


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    h5py = require("h5py", "Importing HDF5")
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        if "lock" in str(error) or "already open" in str(error):
            raise FileProblemError("is open for writing. Close it first") from error
        raise
    with file:
        yield _tree(h5py, file, ())


def _tree(h5py: Any, group: Any, above: tuple[Any, ...]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, node in group.items():
        if node is None:
            tree[name] = Unreadable(FileProblemError(f"has a broken link, {name!r}. Restore it"))
        elif isinstance(node, h5py.Dataset):
            tree[name] = _array(h5py, node)
        elif isinstance(node, h5py.Group) and node not in (*above, group):
            tree[name] = _tree(h5py, node, (*above, group))
    return tree


def _array(h5py: Any, dataset: Any) -> Lazy | None:
    if dataset.shape is None:
        return None
    # HDF5 reads a virtual dataset's missing parts as its fill value, with no error.
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if not _has_part(h5py, dataset.file, source.file_name, source.dset_name):
            problem = (
                f"takes {dataset.name!r} from {source.dset_name!r} in {source.file_name}, which is "
                "missing or cannot be read. Restore it"
            )
            return Unreadable(FileProblemError(problem))
    return Chunked(dataset)


def _has_part(h5py: Any, whole: Any, file_name: str, name: str) -> bool:
    # A name with % is a pattern, which stands for as many parts as there are.
    if "%" in file_name + name:
        return True
    if file_name == ".":
        return name in whole
    for path in (os.path.join(os.path.dirname(whole.filename), file_name), file_name):
        with contextlib.suppress(OSError), h5py.File(path, "r") as file:
            return name in file
    return False
