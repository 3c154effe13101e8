"""Creating a store on an object store: the claim, the shards, each array's metadata, the root.

Every key is put only if it is absent, and a key that is present must equal what would have been
put. So whoever puts the root has seen to every byte under it, whatever other writers do. For the
same reason a failed write deletes no shard: another writer may be counting on it.
"""

import collections
import contextlib
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from featurestore._base.arguments import listing
from featurestore._base.threads import ordered_map
from featurestore._errors import StorageError, StoreExistsError
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import ROOT_KEY, read_document
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._read.tags import NAMES_KEY, ORDER_KEY, TAGS
from featurestore._storage import files
from featurestore._storage.base import Storage
from featurestore._storage.outbox import Outbox
from featurestore._storage.remote import CLAIM_KEY, RemoteStorage
from featurestore._write.appender import Appender
from featurestore._write.claim import Claim
from featurestore._write.commit import commit, put
from featurestore._write.target import Target

# Shards stream from temporary files, so these take disk and not memory.
_UPLOADS = 4
_ADVICE = (
    'Choose another prefix, or delete this one and all that is under it; mode="w" replaces only '
    "local stores."
)


@dataclass(frozen=True)
class _Uploader:
    """Puts keys of a claimed store, from any process."""

    storage: RemoteStorage
    # Whether an earlier run may have put some, which then need not be sent again.
    resuming: bool

    def workspace(self) -> contextlib.AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix="featurestore-")

    def accept(self, key: str, file: str) -> None:
        """Make a key hold a file's bytes, and delete the file."""
        if not self.storage.put_once(key, file, look_first=self.resuming):
            raise _other_write(self.storage, f"its {key} holds other values")
        os.unlink(file)


def _other_write(storage: RemoteStorage, difference: str) -> StoreExistsError:
    return StoreExistsError(
        f"{storage.location} holds part of another write, which is still running or was "
        f"interrupted: {difference}. Only the same rows and options continue it. {_ADVICE}"
    )


class RemoteTarget(Target):
    """A new store at an empty prefix, or the rest of an unfinished one. It has one commit.

    A rerun starts at the first row, since the shards of narrow columns are put last.
    """

    storage: Outbox

    def __init__(self, storage: RemoteStorage, fingerprint: str | None) -> None:
        self.location, self.snapshot, self._storage = storage.location, Snapshot(storage), storage
        earlier = self._earlier_claim(fingerprint)
        self._uploader = _Uploader(storage, resuming=earlier is not None)
        self._present = storage.sizes(deep=True) if earlier else {}
        self.claim = earlier or Claim.new(fingerprint)
        self._begun = {key.partition("/")[0] for key in self._present}
        self._amendments = [key for key in self._present if key.endswith(f"/{CLAIM_KEY}")]
        for claim in map(self._read_claim, self._amendments):
            self.claim = replace(self.claim, arrays={**self.claim.arrays, **claim.arrays})
        # The arrays that this run has met, which are claimed before the first of them is put.
        self._met, self._claimed = replace(self.claim, arrays={}), False
        # The layouts that a rerun would find claimed.
        self._layouts = dict(self.claim.arrays)
        self._uploads: collections.deque[Future[None]] = collections.deque()
        self._pool = ThreadPoolExecutor(_UPLOADS, thread_name_prefix="featurestore")
        self._folder = tempfile.TemporaryDirectory(prefix="featurestore-")
        self.storage = Outbox(self._folder.name)
        self.advice = f"Shards pass through {tempfile.gettempdir()}, which TMPDIR chooses."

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
        claim = self._read_claim(CLAIM_KEY)
        if claim.fingerprint != fingerprint:
            raise _other_write(self._storage, "it has other inputs or options")
        return claim

    def _read_claim(self, key: str) -> Claim:
        try:
            return Claim.parse(read_document(self._storage, key))
        except (FormatError, FileNotFoundError):
            raise _other_write(self._storage, "its claim cannot be read") from None

    def rechunk_to(self, appender: Appender) -> Storage | None:
        """No key is put twice, so an array's first one fixes its layout."""
        is_fixed = appender.shard.number or appender.spec.name in self._begun
        return None if is_fixed else self.storage

    def collect(self, appenders: Iterable[Appender]) -> None:
        self._met = self._met.covering(appenders)
        for key, file in self.storage.take():
            self.deliver(key, file)

    @contextlib.contextmanager
    def inbox(self) -> Iterator[_Uploader]:
        self._put_claim()
        yield self._uploader

    def deliver(self, key: str, file: str) -> None:
        self._put_claim()
        self._amend_claim(key.partition("/")[0])
        if key in self._present:
            # At once, so that other rows are refused before they add to the earlier run's shards.
            self._uploader.accept(key, file)
            return
        self._wait(_UPLOADS - 1)
        self._uploads.append(self._pool.submit(_Uploader(self._storage, False).accept, key, file))

    def _put_claim(self) -> None:
        if self._claimed:
            return
        if self._uploader.resuming:
            ids = [{n: array.id for n, array in c.arrays.items()} for c in (self._met, self.claim)]
            if ids[0] != ids[1]:
                raise _other_write(self._storage, "it has other columns")
            self._storage.require_conditional_puts(CLAIM_KEY, self._file_of(CLAIM_KEY, self.claim))
        else:
            self._put_once(CLAIM_KEY, self._met)
            self._layouts = dict(self._met.arrays)
            # A whole write may have come and gone, with its claim, since the prefix was empty.
            if self._storage.sizes(deep=False).keys() - {CLAIM_KEY}:
                self._storage.withdraw_claim()
                raise StoreExistsError(f"{self.location} was written to meanwhile. {_ADVICE}")
        self._claimed = True

    def _amend_claim(self, name: str) -> None:
        """An array that was rechunked after the claim says so, in a claim in its own folder."""
        layout = self._met.arrays.get(name)
        if layout is not None and layout.chunking != self._layouts[name].chunking:
            self._amendments.append(key := f"{name}/{CLAIM_KEY}")
            self._put_once(key, replace(self._met, arrays={name: layout}))
            self._layouts[name] = layout

    def _file_of(self, key: str, claim: Claim) -> str:
        file = self.storage.temporary_file(key, "")
        files.write_at(file, 0, [claim.encode()], final=True)
        return file

    def _put_once(self, key: str, claim: Claim) -> None:
        if not self._storage.put_once(key, file := self._file_of(key, claim)):
            raise _other_write(self._storage, "it began at the same time as this one")
        if key == CLAIM_KEY:
            self._storage.require_conditional_puts(key, file)

    def _wait(self, most: int) -> None:
        while len(self._uploads) > most or (self._uploads and self._uploads[0].done()):
            self._uploads.popleft().result()

    def commit(self, snapshot: Snapshot, changed: Sequence[ColumnSpec]) -> None:
        self._put_claim()
        self._wait(0)
        self._check_shards(snapshot)
        commit(replace(snapshot, storage=self.storage), changed)
        self._put_metadata()
        # Left behind, it could lend this store's ids to other rows once the store is deleted.
        for key in CLAIM_KEY, *self._amendments:
            self._storage.withdraw_claim(key)

    def _put_metadata(self, prefix: str = "") -> None:
        """Put what is in the outbox, and a root only once all else has arrived."""
        for key, file in self.storage.take():
            if key == ROOT_KEY:
                self._wait(0)
                self._uploader.accept(prefix + key, file)
            else:
                self.deliver(prefix + key, file)

    def _check_shards(self, snapshot: Snapshot) -> None:
        """List the prefix, to check that it holds these shards and no others."""
        sizes = self._storage.sizes(deep=True)
        for spec in snapshot.arrays:
            keys = map(spec.shard_key, range(spec.shard_count))
            if sum(sizes.pop(key, 0) for key in keys) != spec.stored_bytes:
                raise self._lost(f"shards of {spec.name!r}")
            sizes.pop(f"{spec.name}/{ROOT_KEY}", None)
        if extra := sorted(sizes.keys() - {CLAIM_KEY, ROOT_KEY, *self._amendments}):
            raise _other_write(self._storage, f"it also has {listing(extra)}")

    def _lost(self, what: str) -> StorageError:
        return StorageError(
            f"{self.location}: {what} were written but are not there, so no store was made. Check "
            "that nothing deletes from the prefix, and that all workers reach the same object "
            "store under this URL."
        )

    def release(self, *, discard: bool) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._folder.cleanup()


class RemoteCopy(RemoteTarget):
    """A copy, whose keys are known at its start. The methods match those of `LocalCopy`."""

    _keys: Collection[str] = ()

    def expect(self, keys: Collection[str]) -> Collection[str]:
        self._keys = keys
        self._refuse_others(self._present)
        return self._present

    def share(self, originals: Mapping[str, str]) -> list[str]:
        """Only a tag's key can have an original, and the claim's fingerprint fixes its content."""
        self._wait(0)
        keys = [key for key in originals if key not in self._present]
        done = ordered_map(lambda key: self._storage.duplicate(originals[key], key), keys, _UPLOADS)
        with contextlib.closing(done):
            return [key for key, is_done in zip(keys, done, strict=True) if not is_done]

    def commit_tags(self, tags: Mapping[str, Snapshot]) -> None:
        self._put_claim()
        for number, (name, tag) in enumerate(tags.items(), 1):
            put(self.storage, ORDER_KEY, b"%d" % number)
            commit(replace(tag, storage=self.storage), tag.columns)
            self._put_metadata(f"{TAGS}/{name}/")
        if tags:
            put(self.storage, NAMES_KEY, json.dumps(list(tags)).encode())
            self._put_metadata(f"{TAGS}/")

    def _check_shards(self, snapshot: Snapshot) -> None:
        sizes = self._storage.sizes(deep=True)
        if lost := [key for key in self._keys if key not in sizes]:
            raise self._lost(listing(lost))
        self._refuse_others(sizes)

    def _refuse_others(self, keys: Iterable[str]) -> None:
        metadata = CLAIM_KEY, ROOT_KEY, ORDER_KEY, NAMES_KEY
        others = (key for key in keys if key.rpartition("/")[2] not in metadata)
        if extra := sorted(key for key in others if key not in self._keys):
            raise _other_write(self._storage, f"it also has {listing(extra)}")
