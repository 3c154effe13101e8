"""Creating a store on an object store: the claim, the shards, each array's metadata, the root.

Every key is put only if it is absent, and a key that is present must equal what would have been
put. So whoever puts the root has seen to every byte under it, whatever other writers do. For the
same reason a failed write deletes no shard: another writer may be counting on it.
"""

import collections
import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._errors import StorageError, StoreExistsError
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import ROOT_KEY, read_document
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._storage import files
from featurestore._storage.base import explain_failures
from featurestore._storage.remote import CLAIM_KEY, RemoteStorage
from featurestore._write.appender import Appender
from featurestore._write.commit import commit
from featurestore._write.remote_claim import Claim
from featurestore._write.remote_drafts import Drafts

# Shards stream from temporary files, so these take disk and not memory.
_UPLOADS = 4
_ADVICE = (
    'Choose another prefix, or delete this one and all that is under it; mode="w" replaces only '
    "local stores."
)


@dataclass(frozen=True)
class Uploader:
    """Puts keys of a claimed store, from any process."""

    storage: RemoteStorage
    # Whether an earlier run may have put some, which then need not be sent again.
    resuming: bool

    def put(self, key: str, file: str) -> None:
        """Make a key hold a file's bytes, and delete the file."""
        if not self.storage.put_once(key, file, look_first=self.resuming):
            raise _other_write(self.storage, f"its {key} holds other values")
        os.unlink(file)


def _other_write(storage: RemoteStorage, difference: str) -> StoreExistsError:
    return StoreExistsError(
        f"{storage.location} holds part of another write, which is still running or was "
        f"interrupted: {difference}. Only the same rows and options continue it. {_ADVICE}"
    )


class RemoteCreation:
    def __init__(
        self, storage: RemoteStorage, fingerprint: str | None, folder: str, pool: ThreadPoolExecutor
    ) -> None:
        self.location, self.drafts = storage.location, Drafts(folder)
        self._storage, self._pool = storage, pool
        self._uploads: collections.deque[Future[None]] = collections.deque()
        self._reserved = False
        earlier = self._earlier_claim(fingerprint)
        self.claim = earlier or Claim.new(fingerprint)
        self.uploader = Uploader(storage, resuming=earlier is not None)
        self._present = storage.sizes(deep=True) if earlier else {}

    def _earlier_claim(self, fingerprint: str | None) -> Claim | None:
        names = self._storage.sizes(deep=False)
        if ROOT_KEY in names:
            raise StoreExistsError(f"{self.location} already holds a store. {_ADVICE}")
        if CLAIM_KEY not in names:
            if names:
                held = "is an object" if "" in names else f"holds {listing(sorted(names))}"
                raise StoreExistsError(
                    f"{self.location} {held}, and a new store needs an empty prefix. {_ADVICE}"
                )
            return None
        try:
            claim = Claim.parse(read_document(self._storage, CLAIM_KEY))
        except (FormatError, FileNotFoundError):
            raise _other_write(self._storage, "its claim cannot be read") from None
        if claim.fingerprint != fingerprint:
            raise _other_write(self._storage, "it has other inputs or options")
        return claim

    def reserve(self, appenders: Iterable[Appender]) -> None:
        if self._reserved:
            return
        ours = self.claim.covering(appenders)
        if self.uploader.resuming:
            ids = [{n: array.id for n, array in c.arrays.items()} for c in (ours, self.claim)]
            if ids[0] != ids[1]:
                raise _other_write(self._storage, "it has other columns")
        else:
            file = self.drafts.draft(CLAIM_KEY, "")
            files.write_at(file, 0, [ours.encode()], final=True)
            if not self._storage.put_once(CLAIM_KEY, file):
                raise _other_write(self._storage, "it began at the same time as this one")
            # A whole write may have come and gone, with its claim, since the prefix was empty.
            if self._storage.sizes(deep=False).keys() - {CLAIM_KEY}:
                self._storage.withdraw_claim()
                raise StoreExistsError(f"{self.location} was written to meanwhile. {_ADVICE}")
        self.claim, self._reserved = ours, True

    def deliver(self, key: str, file: str) -> None:
        if key in self._present:
            # At once, so that other rows are refused before they add to the earlier run's shards.
            self.uploader.put(key, file)
            return
        self._wait(_UPLOADS - 1)
        self._uploads.append(self._pool.submit(Uploader(self._storage, False).put, key, file))

    def _wait(self, most: int) -> None:
        while len(self._uploads) > most or (self._uploads and self._uploads[0].done()):
            self._uploads.popleft().result()

    def commit(self, columns: Sequence[ColumnSpec], attrs: Mapping[str, Any]) -> Snapshot:
        fingerprint, names = self.claim.fingerprint, tuple(column.name for column in columns)
        origin = None if fingerprint is None else Origin(fingerprint, 0, names)
        snapshot = Snapshot(self._storage, tuple(columns), True, dict(attrs), origin)
        self._wait(0)
        self._check_shards(snapshot)
        with explain_failures(self.location, f"prepare the metadata in {self.drafts.location}"):
            commit(replace(snapshot, storage=self.drafts), columns)
            for key, file in self.drafts.take():
                if key == ROOT_KEY:
                    self._wait(0)
                    self.uploader.put(key, file)
                else:
                    self.deliver(key, file)
        # Left behind, it could lend this store's ids to other rows once the store is deleted.
        self._storage.withdraw_claim()
        return snapshot

    def _check_shards(self, snapshot: Snapshot) -> None:
        """See with this process's own eyes that the prefix holds these shards and no others."""
        found = self._storage.sizes(deep=True)
        for spec in snapshot.arrays:
            keys = map(spec.shard_key, range(spec.shard_count))
            if sum(found.pop(key, 0) for key in keys) != spec.stored_bytes:
                raise StorageError(
                    f"{self.location}: shards of {spec.name!r} were written but are not there, so "
                    "no store was made. Check that nothing deletes from the prefix, and that all "
                    "workers reach the same object store under this URL."
                )
            found.pop(f"{spec.name}/{ROOT_KEY}", None)
        if extra := sorted(found.keys() - {CLAIM_KEY, ROOT_KEY}):
            raise _other_write(self._storage, f"it also has {listing(extra)}")


@contextlib.contextmanager
def creating(storage: RemoteStorage, fingerprint: str | None) -> Iterator[RemoteCreation]:
    """Start a store at an empty prefix, or continue an unfinished one. Nothing is put yet."""
    with tempfile.TemporaryDirectory(prefix="featurestore-") as folder:
        pool = ThreadPoolExecutor(_UPLOADS, thread_name_prefix="featurestore")
        try:
            yield RemoteCreation(storage, fingerprint, folder, pool)
        finally:
            pool.shutdown(cancel_futures=True)
