"""Every error that this package raises on purpose, and its warnings.

Each is a `FeatureStoreError` and also the built-in that fits. Each can be rebuilt from its message
alone, which is how torch and dask carry an error out of a worker.
"""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple


class FeatureStoreError(Exception):
    """The base of every error that featurestore raises on purpose."""


class SchemaError(FeatureStoreError, ValueError):
    """Data does not fit a store's columns: their names, shapes, dtypes or lengths."""


class Damage(NamedTuple):
    """Rows `start` to `stop` (exclusive) of a stored column cannot be read."""

    path: str
    column: str
    start: int
    stop: int
    reason: str


class CorruptStoreError(FeatureStoreError, OSError):
    """Stored bytes are damaged or missing, or belong to another store.

    `damage` lists the rows concerned, as tuples with the fields `path`, `column`, `start`, `stop`
    (exclusive) and `reason`. It is empty when the store's metadata is at fault.
    """

    damage: Sequence[Damage] = ()


class StaleStoreError(CorruptStoreError):
    """A store is sound, but has changed since this Store was opened. See `Store.refresh`."""


class StoreLockedError(FeatureStoreError, OSError):
    """Another writer has the store open."""


class SourceError(FeatureStoreError, ValueError):
    """A file, table or dataset cannot be imported."""


# Tracebacks and pickles give the names that users import.
for _kind in (
    FeatureStoreError,
    SchemaError,
    CorruptStoreError,
    StaleStoreError,
    StoreLockedError,
    SourceError,
):
    _kind.__module__ = "featurestore"

# Users catch the kinds below as FeatureStoreError or as the built-in, so the names are not public.


class ArgumentError(FeatureStoreError, ValueError):
    """An argument has a value that is not allowed."""


class ArgumentTypeError(FeatureStoreError, TypeError, ValueError):
    """An argument is of a type that is not allowed."""


class RowIndexError(FeatureStoreError, IndexError):
    """An index is out of range, or is no index."""


class MissingKeyError(SchemaError, KeyError):
    """A store has no column of that name, or no row with that key."""

    def __str__(self) -> str:
        # KeyError would show the message as a quoted repr.
        return Exception.__str__(self)


class StoreNotFoundError(FeatureStoreError, FileNotFoundError, ValueError):
    """There is no feature store at a path."""


class PlainFilesError(StoreNotFoundError):
    """A local path names files or Zarr data that are no feature store. `fst.open` may read them."""


class UnknownTagError(StoreNotFoundError, KeyError):
    """A store has no tag of that name."""


class StoreExistsError(FeatureStoreError, FileExistsError):
    """Something is at a path already, and writing there would harm it."""


class StorageError(FeatureStoreError, OSError):
    """The disk or object store failed. `errno` is that of the cause."""


class StoragePermissionError(StorageError, PermissionError):
    """The disk or object store denied access."""


# MemoryError has its own allocator, and so has to come first.
class TooLargeError(MemoryError, FeatureStoreError, ValueError):
    """A result would not fit in memory."""


class WorkerError(FeatureStoreError, RuntimeError):
    """A worker of a loader or a cluster died, failed, or did not answer in time."""


class MissingDependencyError(FeatureStoreError, ImportError):
    """An optional dependency is not installed."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the user's own line, however deep in the package it arises."""
    frame, level = sys._getframe(), 1
    ours = os.path.dirname(__file__) + os.sep, contextlib.__file__, functools.__file__
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
