"""Files that are written in one place and put at their keys in another."""

import hashlib
import os
import secrets
from collections.abc import Iterator

from featurestore._storage.base import Blob


class Outbox:
    """A storage that only collects finished files in a folder, which it does not create."""

    is_remote = False

    def __init__(self, folder: str) -> None:
        self.location = folder
        # Two attempts at one shard may run at once, and must not share a file.
        self._attempt = secrets.token_hex(8)
        self._finished: list[tuple[str, str]] = []

    def open(self, key: str) -> Blob:
        raise FileNotFoundError(key)

    def list_folder(self, key: str) -> None:
        return None

    def temporary_file(self, key: str, mark: str) -> str:
        name = hashlib.sha256(f"{mark}/{key}".encode()).hexdigest()[:32]
        return os.path.join(self.location, f"{self._attempt}-{name}")

    def publish(self, file: str, key: str) -> None:
        self._finished.append((key, file))

    def take(self) -> Iterator[tuple[str, str]]:
        """Hand over each finished file with its key, oldest first."""
        while self._finished:
            yield self._finished.pop(0)
