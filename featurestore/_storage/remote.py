"""A store under a prefix of an object store."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from featurestore._errors import ArgumentError, ArgumentTypeError, StorageError
from featurestore._storage.base import Buffer, Read, shown_url
from featurestore._storage.cache import DiskCache
from featurestore._storage.clients import Part, call, client_for
from featurestore._storage.credentials import StorageOptions

# Marks a prefix as taken by a write, finished or not.
CLAIM_KEY = ".fst-claim"
_COMPARE_BYTES = 8 << 20


class ObjectChangedError(StorageError):
    """An object was replaced between two reads of one blob."""


class RemoteBlob:
    """An object, pinned to the version that the first read finds. It holds no connection."""

    descriptor = None

    def __init__(self, storage: "RemoteStorage", key: str) -> None:
        self._storage, self._key = storage, key
        self._version: str | None = None

    def tail(self, length: int) -> tuple[bytes, int]:
        data, size, _ = self._get(-length, length)
        return data, size

    def read(self, offset: int, length: int) -> bytes:
        data = self._get(offset, length).data if length else b""
        if len(data) < length:
            raise EOFError
        return data

    def read_ready(self, reads: list[Read]) -> list[Read]:
        return reads

    def read_into(self, offset: int, length: int, buffers: Sequence[Buffer]) -> None:
        data = memoryview(self.read(offset, length))
        for buffer in buffers:
            memoryview(buffer)[:] = data[: len(buffer)]
            data = data[len(buffer) :]

    def close(self) -> None:
        pass

    def _get(self, offset: int, length: int) -> Part:
        location, key, pinned = self._storage.location, self._key, self._version
        url = self._storage.url(key)
        part = call(
            self._storage.options, f"read {key}", lambda c: c.get(url, offset, length, pinned)
        )
        if pinned not in (None, part.version) or (part.size and offset < 0 and not part.data):
            raise ObjectChangedError(
                f"{location}: {key} was replaced while it was being read. Try again once nothing "
                "is writing there."
            )
        self._version = part.version
        return part


@dataclass(frozen=True)
class RemoteStorage:
    """It reads, and puts new keys. Nothing here changes or deletes data."""

    location: str
    options: StorageOptions
    cache: DiskCache | None = None
    is_remote = True

    @classmethod
    def at(
        cls, path: Any, options: Mapping[str, Any] | None, cache: DiskCache | None = None
    ) -> Self:
        url = os.fsdecode(path).strip()
        shown = shown_url(url)
        protocol, slashes, rest = url.partition("://")
        if shown != url:
            raise ArgumentError(
                f"{shown}: a store's URL cannot hold a password or a query, since it appears in "
                "messages. Pass credentials in storage_options."
            )
        if "::" in protocol:
            raise ArgumentError(
                f"{url}: chained URLs are not supported. For a local cache, pass cache_dir=."
            )
        if not slashes or not rest.strip("/"):
            raise ArgumentError(
                f"{url} is not a whole URL such as 's3://bucket/acts.zarr'. Pass a URL as text, "
                "since a Path drops one of its slashes. For a local folder, start with './'."
            )
        if not isinstance(options, Mapping | None):
            raise ArgumentTypeError(
                f"storage_options must be a dict, not a {type(options).__name__}."
            )
        location = f"{protocol.lower()}://{rest.rstrip('/')}"
        storage = cls(location, StorageOptions.of(location, options or {}), cache)
        client_for(storage.options)
        return storage

    def url(self, key: str) -> str:
        # A column's name may hold "#" or "%". Other file systems take a key as it is.
        is_web = self.location.startswith(("http://", "https://"))
        return f"{self.location}/{quote(key) if is_web else key}"

    def open(self, key: str) -> RemoteBlob:
        return RemoteBlob(self, key)

    def list_folder(self, key: str) -> None:
        return None

    def temporary_file(self, key: str, mark: str) -> str:
        raise StorageError(f"{self.location}: a store on an object store cannot be changed.")

    def publish(self, file: str, key: str) -> None:
        raise StorageError(f"{self.location}: a store on an object store cannot be changed.")

    def sizes(self, *, deep: bool) -> dict[str, int]:
        """Return the size of every key; or else of each name at the top of the prefix."""
        return call(self.options, "list its keys", lambda c: c.sizes(self.location, deep=deep))

    def matching_folders(self) -> list[str]:
        """Return the URLs of the prefixes that the location matches as a glob."""
        return call(self.options, "list its keys", lambda c: c.folders(self.location))

    def put_once(self, key: str, file: str, *, look_first: bool = False) -> bool:
        """Put a file at a key unless that is taken. Return whether the key holds the file's bytes.

        A key may be taken by this very call, if the answer to its first attempt was lost.
        """
        url = self.url(key)
        if look_first:
            try:
                return self._holds(key, file)
            except FileNotFoundError:
                pass
        try:
            call(self.options, f"write {key}", lambda c: c.put_new(url, file))
        except FileExistsError:
            return self._holds(key, file)
        except FileNotFoundError:
            raise StorageError(
                f"{self.location}: could not write {key}, as the bucket does not exist. Check the "
                "URL, or create the bucket."
            ) from None
        return True

    def require_conditional_puts(self, key: str, file: str) -> None:
        """Put a claim for a second time, which a server that keeps writers apart refuses."""
        url = self.url(key)
        if call(self.options, f"write {key}", lambda c: c.ignores_conditions(url, file)):
            self.withdraw_claim(key)
            raise StorageError(
                f"{self.location}: the server ignores If-None-Match, so two writers could "
                "overwrite each other's rows. Nothing was written. Upgrade the server; or write "
                "the store to a disk, and upload its folder with another tool."
            )

    def duplicate(self, original: str, key: str) -> bool:
        """Have the server copy one key to another, if it can.

        This is not conditional, so it is only for keys to which all writers give the same content.
        """
        urls = self.url(original), self.url(key)
        return call(self.options, f"write {key}", lambda c: c.duplicate(*urls))

    def withdraw_claim(self, key: str = CLAIM_KEY) -> None:
        """Delete a claim, if these credentials allow it."""
        url = self.url(key)
        with contextlib.suppress(OSError):
            call(self.options, "delete its claim", lambda c: c.fs.rm_file(url))

    def _holds(self, key: str, file: str) -> bool:
        url = self.url(key)
        if call(self.options, f"check {key}", lambda c: c.has_digest(url, file)):
            return True
        blob = self.open(key)
        if blob.tail(1)[1] != os.path.getsize(file):
            return False
        with open(file, "rb") as ours:
            while data := ours.read(_COMPARE_BYTES):
                if blob.read(ours.tell() - len(data), len(data)) != data:
                    return False
        return True
