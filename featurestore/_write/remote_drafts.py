"""Shards that are encoded in one place and put in another."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._storage.base import Blob, explain_failures
from featurestore._write.appender import Appender
from featurestore._write.columns import Columns
from featurestore._write.remote_claim import Claim


class Drafts:
    """A storage that only collects finished files in a folder, which it does not create."""

    def __init__(self, folder: str) -> None:
        self.location = folder
        # Two attempts at one shard may run at once, and must not share a file.
        self._attempt = secrets.token_hex(8)
        self._finished: list[tuple[str, str]] = []

    def open(self, key: str) -> Blob:
        raise FileNotFoundError(key)

    def draft(self, key: str, tag: str) -> str:
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        return os.path.join(self.location, f"{self._attempt}-{name}")

    def publish(self, draft: str, key: str) -> None:
        self._finished.append((key, draft))

    def take(self) -> Iterator[tuple[str, str]]:
        """Hand over each finished file with its key, oldest first."""
        while self._finished:
            yield self._finished.pop(0)


class Creation(Protocol):
    """A new store whose shards are each delivered once, and which is committed once."""

    location: str
    claim: Claim
    drafts: Drafts

    def reserve(self, appenders: Iterable[Appender]) -> None:
        """Fix the claim to these arrays, unless that is done. It comes before any delivery."""

    def deliver(self, key: str, file: str) -> None:
        """Take over a finished shard. It may still be on its way when this returns."""

    def commit(self, columns: Sequence[ColumnSpec], attrs: Mapping[str, Any]) -> Snapshot: ...


def write_columns(
    creation: Creation,
    columns: Columns,
    batches: Iterable[Mapping[str, Any]],
    others: Sequence[Appender] = (),
) -> tuple[ColumnSpec, ...]:
    """Deliver every shard of these rows. `others` are the arrays that someone else writes."""

    def deliver() -> None:
        for key, file in creation.drafts.take():
            creation.reserve([*others, *columns.appenders])
            creation.deliver(key, file)

    action = f"prepare a shard in {creation.drafts.location}"
    for batch in batches:
        with explain_failures(creation.location, action):
            columns = columns.extended(batch).map(Appender.with_full_published)
            del batch
            deliver()
    with explain_failures(creation.location, action):
        columns = columns.map(Appender.published)
        creation.reserve([*others, *columns.appenders])
        deliver()
    return columns.specs
