"""A place that one writer holds: the lock, what each mode means, and the final swap."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from featurestore._base.arguments import listing
from featurestore._errors import StoreExistsError, StoreNotFoundError
from featurestore._format.metadata import ROOT_KEY, load_snapshot
from featurestore._format.snapshot import Snapshot
from featurestore._storage import files
from featurestore._storage.local import DRAFT_PREFIX, LocalStorage
from featurestore._storage.lock import WriteLock
from featurestore._storage.siblings import Siblings
from featurestore._write.commit import commit
from featurestore._write.options import WriteOptions
from featurestore._write.recover import is_litter, survey

# Whether a store that is already there is this very job's earlier run.
Recognise = Callable[[Snapshot], bool]


class Site(Protocol):
    """`snapshot` is the committed state that the writer continues. Its storage takes the shards."""

    location: str
    snapshot: Snapshot
    full_bytes: Mapping[str, int]

    def finish(self, snapshot: Snapshot) -> Snapshot:
        """Put a store that has had its last commit in its place, and return it as found there."""

    def release(self, *, discard: bool) -> None:
        """Clear up and let go. With `discard`, also remove a store that this writer started.

        It is called again if it raises.
        """


class LocalSite:
    def __init__(
        self, storage: LocalStorage, options: WriteOptions, recognise: Recognise | None = None
    ) -> None:
        self.location = storage.location
        self.full_bytes: Mapping[str, int] = {}
        self.siblings = Siblings(self.location)
        self._strays: list[str] = []
        self._home = self._storage = storage
        self._created = self._had_folder = self._released = False
        self._lock = WriteLock(self.location) if options.lock else None
        try:
            self.snapshot = self._prepare(options, recognise)
        except BaseException:
            self._unlock()
            raise

    def _prepare(self, options: WriteOptions, recognise: Recognise | None) -> Snapshot:
        location, mode = self.location, options.mode
        self.siblings.settle()
        if mode == "a" and os.path.lexists(self.siblings.new):
            raise StoreExistsError(
                f"{location}: a replacement for this store was started and not finished, so "
                f'this call would change the old data. Start again with mode="w"; or delete '
                f"{self.siblings.new} to keep the old data; or, to carry on with the new, move "
                "that folder into the store's place."
            )
        if self._is_vacant():
            if mode == "w":
                self.siblings.discard(self.siblings.new)
            return self._create(self._home, options)
        existing = self._existing(mode, recognise)
        found = survey(self._home, existing)
        self._strays = found.strays
        if mode != "w":
            self.full_bytes = found.full_bytes
            found.repair()
            restart = mode == "x" and _is_blank(existing)
            return self._create(self._home, options) if restart else existing
        self.refuse_strays()
        self.siblings.check_swappable()
        self.siblings.discard(self.siblings.new)
        self._storage = LocalStorage(self.siblings.new)
        return self._create(self._storage, options)

    def refuse_strays(self, arrays: Iterable[str] | None = None) -> None:
        """Refuse to write over other people's files: in these arrays' folders, or in any."""
        strays = self._strays
        if arrays is not None:
            folders = {name.casefold() for name in arrays}
            strays = [key for key in strays if key.split("/")[0].casefold() in folders]
        if strays:
            raise StoreExistsError(
                f"{self.location} holds files that are not part of the store, and this would "
                f"delete or displace them: {listing(strays)}. Move them out first."
            )

    def _is_vacant(self) -> bool:
        if not os.path.isdir(self.location):
            return not os.path.lexists(self.location)
        names = os.listdir(self.location)
        return all(is_litter(name) or name.startswith(DRAFT_PREFIX) for name in names)

    def _existing(self, mode: str, recognise: Recognise | None) -> Snapshot:
        try:
            existing = load_snapshot(self._home)
        except StoreNotFoundError:
            raise StoreExistsError(
                f"{self.location} exists and is not a feature store, so it is left alone, even "
                'with mode="w". Choose another path, or delete it yourself.'
            ) from None
        except OSError:
            if mode != "x":
                raise
            raise exists_error(self.location, "a store that cannot be read") from None
        if mode == "x" and not (_is_blank(existing) or (recognise and recognise(existing))):
            other = recognise and existing.origin
            what = "a store made from other inputs or options" if other else "a store"
            raise exists_error(self.location, f"{what}, with {existing.rows:,} rows")
        return existing

    def _create(self, storage: LocalStorage, options: WriteOptions) -> Snapshot:
        """Commit a store of no rows. A new folder appears with its root already in it."""
        snapshot = Snapshot(storage, attrs=options.attrs)
        self._created, self._had_folder = True, os.path.isdir(storage.location)
        if self._had_folder:
            commit(snapshot)
        else:
            commit(replace(snapshot, storage=LocalStorage(self.siblings.swap)))
            files.rename(self.siblings.swap, storage.location)
        return snapshot

    def finish(self, snapshot: Snapshot) -> Snapshot:
        if snapshot.storage == self._home:
            return snapshot
        self.siblings.swap_in(snapshot.location)
        self._storage, self._created = self._home, False
        return replace(snapshot, storage=self._home)

    def release(self, *, discard: bool) -> None:
        try:
            if not self._released:
                self._released = True
                # Whatever cannot be cleared now, the next writer clears.
                with contextlib.suppress(OSError):
                    self._clear(discard)
        finally:
            self._unlock()

    def _clear(self, discard: bool) -> None:
        self.siblings.settle()
        # The root on disk decides: an interrupted commit may or may not have replaced it.
        snapshot = load_snapshot(self._storage)
        replacing = self._storage != self._home
        empty = not snapshot.rows
        unwanted = (replacing or empty) if discard else (replacing and empty)
        if not (self._created and unwanted):
            survey(self._storage, snapshot).repair()
        elif self._had_folder:
            commit(blank := Snapshot(self._storage))
            survey(self._storage, blank).repair()
            files.remove(self._storage.path(ROOT_KEY))
        else:
            self.siblings.discard(self._storage.location)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()


def _is_blank(snapshot: Snapshot) -> bool:
    """Whether a store's writer stopped before it committed a batch, so there is nothing to lose."""
    return not snapshot.columns and not snapshot.complete


def exists_error(location: str, what: str) -> StoreExistsError:
    return StoreExistsError(
        f'{location} already holds {what}. Pass mode="w" to replace it or mode="a" to append to '
        "it, or choose another path."
    )
