"""The folder for xgboost's pages, which goes away however training ends."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from featurestore._storage.base import storage_error
from featurestore._storage.local import PathLike

_PREFIX = "featurestore-xgboost-"


def cache_parent(cache_dir: PathLike | None) -> str:
    """Return the folder that caches go in, after removing those that killed processes left."""
    parent = Path(tempfile.gettempdir() if cache_dir is None else cache_dir).expanduser().absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise storage_error(error, str(parent), "create cache_dir") from error
    for folder in parent.glob(f"{_PREFIX}*"):
        # "pages" is made under the lock, so a free lock beside it means that its owner is dead.
        with suppress(OSError, NotImplementedError):
            if not folder.is_symlink() and (folder / "pages").is_dir():
                with _lock(folder):
                    shutil.rmtree(folder)
    return str(parent)


@contextmanager
def cache_folder(parent: str) -> Iterator[str]:
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise storage_error(error, parent, "create xgboost's cache") from error
    lock, pages = _lock(folder), folder / "pages"
    try:
        try:
            lock.acquire()
        except (OSError, NotImplementedError):
            # With no locks on this file system, no other process may take the folder for stale.
            pages = folder / "unlocked"
        pages.mkdir()
        yield os.fspath(pages)
    finally:
        shutil.rmtree(pages, ignore_errors=True)
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _lock(folder: Path) -> FileLock:
    return FileLock(folder / "lock", blocking=False, thread_local=False, fallback_to_soft=False)
