"""Where a transaction's shards and commits go."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._storage import files
from featurestore._storage.base import Storage, explain_failures, is_url
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.swap import Swap
from featurestore._write.appender import Appender
from featurestore._write.claim import Claim


class Inbox(Protocol):
    """Takes shards from the workers of a cluster. It is pickled and sent to them."""

    def workspace(self) -> AbstractContextManager[str]:
        """Yield a folder in which to write a shard."""

    def accept(self, key: str, file: str) -> str | None:
        """Take a finished shard. Return its file if the coordinator still has to `deliver` it."""


class Target:
    """A place that one transaction holds. The methods are in the order of their use."""

    # What to call the store in a message, and what to do after an I/O error.
    location: str
    advice = ""
    # The committed state that the transaction starts from, and the size of its arrays' full shards.
    snapshot: Snapshot
    full_bytes: Mapping[str, int] = {}
    # Appenders publish their shards to `storage`, with the author and layouts of `claim`.
    storage: Storage
    claim: Claim
    # Whether a commit that is not the last keeps its rows for a later run.
    keeps_progress = False

    def rechunk_to(self, appender: Appender) -> Storage | None:
        """Return where an array can be written anew in another layout, or None if it cannot."""
        return appender.storage

    def collect(self, appenders: Iterable[Appender]) -> None:
        """Take over the shards that these appenders have published since the last call."""

    def inbox(self) -> AbstractContextManager[Inbox]:
        """Let workers hand in shards, until the block ends."""
        raise NotImplementedError

    def deliver(self, key: str, file: str) -> None:
        """Take over a finished shard."""
        self.storage.publish(file, key)

    def commit(self, snapshot: Snapshot, changed: Sequence[ColumnSpec]) -> None:
        """Write the metadata of the `changed` columns, and then the root."""

    def swap_in(self, snapshot: Snapshot, rechunked: Collection[str]) -> None:
        """Commit a snapshot with arrays that `rechunk_to` has sent to another storage."""
        raise NotImplementedError

    def finish_swap(self, rechunked: ArraySpec) -> bool:
        """Return whether `swap_in`, which may have been interrupted, has committed this array."""
        raise NotImplementedError

    def finish(self, snapshot: Snapshot) -> Snapshot:
        """Put a store that has had its last commit in its place, and return it as found there."""
        return snapshot

    def release(self, *, discard: bool) -> None:
        """Clear up and let go. With `discard`, also remove a store that the transaction created.

        It is called again if it raises.
        """


class TemporaryTarget(Target):
    """Shards that only this process reads, so they need no lock and no metadata."""

    def __init__(self, folder: str, location: str) -> None:
        self.location, self.storage, self.claim = location, LocalStorage(folder), Claim.new()
        self.snapshot = Snapshot(self.storage)
        self.advice = f"The rows pass through {os.path.dirname(folder)}, which needs room for them."

    @classmethod
    @contextlib.contextmanager
    def beside(cls, path: PathLike) -> Iterator["TemporaryTarget"]:
        """Yield a target for rows on their way to a store whose lock the caller holds."""
        if is_url(path):
            location, parent = os.fsdecode(path), tempfile.gettempdir()
        else:
            location = LocalStorage.at(path).location
            parent = Swap(location).temporary
        with explain_failures(location, f"make a folder in {parent}"):
            os.makedirs(parent, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="featurestore-", dir=parent)
        try:
            yield cls(folder, location)
        finally:
            with contextlib.suppress(OSError):
                files.remove(folder)
