"""What the reader and the writer need of a place that holds bytes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Protocol

from featurestore._errors import (
    ArgumentError,
    FeatureStoreError,
    StorageError,
    StoragePermissionError,
)

# NumPy's stubs declare the buffer protocol only from Python 3.12.
Buffer = Any
# An offset, a length, and byte buffers of that total length to fill.
Read = tuple[int, int, list[Buffer]]

# One letter is a Windows drive. One slash is what pathlib leaves of two. "::" chains fsspec's URLs.
_URL = re.compile(r"(?!file://)\s*(\w+::)*[a-zA-Z][\w+.-]+:/")


class Blob(Protocol):
    """One version of the bytes at a key: every read sees the same version, or fails."""

    @property
    def descriptor(self) -> int | None:
        """The open file, if it is one, for the kernel to read."""

    def tail(self, length: int) -> tuple[bytes, int]:
        """Return the last `length` bytes (all, if there are fewer) and the blob's size."""

    def read(self, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes. Raise EOFError if the blob ends before them."""

    def read_into(self, offset: int, length: int, buffers: Sequence[Buffer]) -> None:
        """Fill byte buffers of this total length. Raise EOFError if the blob ends first."""

    def read_ready(self, reads: list[Read]) -> list[Read]:
        """Make the reads that would not block. Return the others, which may be prefetching."""

    def close(self) -> None: ...


class Storage(Protocol):
    """A store's root. Implementations are small, hashable and picklable."""

    @property
    def location(self) -> str:
        """The resolved path or the URL."""

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request that mostly waits, as on an object store."""

    def open(self, key: str) -> Blob:
        """Open a key for reading. A missing key is a FileNotFoundError, here or on first use."""

    def list_folder(self, key: str) -> list[str] | None:
        """Return the names in a folder, or None where a reader may have no right to list them."""

    def temporary_file(self, key: str, mark: str) -> str:
        """Return the path of a local file in which to prepare `key`. `mark` sets it apart."""

    def publish(self, file: str, key: str) -> None:
        """Put a temporary file at `key`, durably and atomically. The file is gone afterwards."""


def tail_if_present(storage: Storage, key: str, length: int) -> tuple[bytes, int] | None:
    """Return `Blob.tail` of a key that need not be there."""
    # To a reader who may not list a bucket, a missing key is denied.
    absent = PermissionError if storage.is_remote else NotADirectoryError
    with suppress(FileNotFoundError, absent), closing(storage.open(key)) as blob:
        return blob.tail(length)
    return None


def is_url(path: object) -> bool:
    """Whether a path is meant as the URL of something that is not on the local disk."""
    return isinstance(path, str | os.PathLike) and _URL.match(os.fsdecode(path)) is not None


def refuse_url(path: Any, action: str) -> None:
    """Refuse an action that only a local store allows."""
    if is_url(path):
        raise ArgumentError(
            f"{shown_url(os.fsdecode(path))}: {action} needs a local store. One on an object store "
            "is created once and never changed, since no lock could keep a second writer out. "
            "Copy it down with fst.copy(url, path), change that, and copy it to a new prefix with "
            "fst.copy(path, new_url). fst.concat reads several as one."
        )


def shown_url(url: str) -> str:
    """Return a URL without the parts that can hold credentials."""
    # A bare name before "@" is a token on the web, and a container on Azure.
    url = re.sub(r"(?i)(https?:/+)[^/]*@", r"\1", url.strip())
    return re.sub(r"(:/+)[^/]*:.*@", r"\1", url).partition("?")[0]


@contextmanager
def explain_failures(location: str, action: str, advice: str = "") -> Iterator[None]:
    """Turn the system's I/O errors into ours, with the same errno."""
    try:
        yield
    except FeatureStoreError:
        raise
    except OSError as error:
        raise storage_error(error, location, action, advice) from error


def storage_error(error: OSError, location: str, action: str, advice: str = "") -> StorageError:
    """Return our error for one of the system's."""
    kind = StoragePermissionError if isinstance(error, PermissionError) else StorageError
    message = f"{location}: could not {action}: {error.strerror or error}. {advice}".rstrip()
    return kind(message) if error.errno is None else kind(error.errno, message)
