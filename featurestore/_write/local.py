"""A store in a local folder as a target: the lock, what each mode means, and the final swap."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from featurestore._base.arguments import listing
from featurestore._errors import ArgumentError, StorageError, StoreExistsError, StoreNotFoundError
from featurestore._format.metadata import IMPORT_ADVICE, ROOT_KEY, load_snapshot
from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._read.tags import ORDER_KEY, TAGS
from featurestore._storage import files
from featurestore._storage.base import Storage, explain_failures
from featurestore._storage.local import TEMPORARY_PREFIX, LocalStorage
from featurestore._storage.lock import WriteLock
from featurestore._storage.swap import Swap
from featurestore._write.appender import Appender
from featurestore._write.claim import Claim
from featurestore._write.commit import commit, put
from featurestore._write.links import index_links, link, shard_links
from featurestore._write.options import WriteOptions
from featurestore._write.recover import is_litter, survey
from featurestore._write.resume import has_unfinished_job, is_own
from featurestore._write.target import Target

# The names that an array takes, from its folder down.
_ARRAY_KEY = re.compile(r"|zarr\.json|c(/[0-9]+)*")


class LocalTarget(Target):
    """Holds the store's lock, and has recovered from whatever the last writer left."""

    advice = 'Committed rows are safe. Reopen with mode="a" to continue at committed_rows.'
    storage: LocalStorage

    def __init__(
        self, home: LocalStorage, options: WriteOptions, fingerprint: str | None = None
    ) -> None:
        self.location, self.swap = home.location, Swap(home.location)
        self.claim = Claim.new()
        if TAGS in self.location.split(os.sep):
            raise ArgumentError(
                f"{self.location} is in a store's tags, which are never changed. Put the tag back "
                "with fst.restore, or copy it with fst.copy(path, new_path, tag=name)."
            )
        self.keeps_progress = options.mode != "w"
        self._home = self.storage = home
        # The store whose shards a staged successor shares.
        self._shared: Snapshot | None = None
        self._strays: list[str] = []
        self._created = self._had_folder = self._released = False
        with explain_failures(self.location, "open the store for writing"):
            self._lock = WriteLock(self.location) if options.lock else None
            try:
                self.snapshot = self._prepare(options, fingerprint)
            except BaseException:
                self._unlock()
                raise

    def _prepare(self, options: WriteOptions, fingerprint: str | None) -> Snapshot:
        mode = options.mode
        self._settle()
        if mode == "a" and os.path.lexists(self.swap.new):
            raise StoreExistsError(
                f"{self.location}: a replacement for this store was started and not finished, so "
                f'this call would change the old data. Start again with mode="w"; or delete '
                f"{self.swap.new} to keep the old data; or, to carry on with the new at its "
                "committed_rows, move that folder into the store's place."
            )
        if self._is_vacant():
            if mode == "w":
                self.swap.discard(self.swap.new)
            return self._create(options)
        existing = self._existing(mode)
        # With no columns, a store has nothing to lose.
        restart = not existing.columns and (fingerprint is not None or not existing.complete)
        if mode == "x" and not restart and not is_own(existing, fingerprint):
            raise _exists_error(existing, fingerprint)
        contents = survey(self._home, existing)
        self._strays = contents.strays
        if mode != "w":
            self.full_bytes = contents.full_bytes
            contents.repair()
            return self._create(options) if mode == "x" and restart else existing
        self._refuse(self._strays)
        self.swap.check_swappable()
        self.swap.discard(self.swap.new)
        self.storage = LocalStorage(self.swap.new)
        return self._create(options)

    def _settle(self) -> None:
        # A replacement is swapped too, when one of its columns is rechunked.
        Swap(self.swap.new).settle()
        self.swap.settle()
        files.remove(self.swap.temporary)

    def _is_vacant(self) -> bool:
        if not os.path.isdir(self.location):
            return not os.path.lexists(self.location)
        names = os.listdir(self.location)
        return all(is_litter(name) or name.startswith(TEMPORARY_PREFIX) for name in names)

    def _existing(self, mode: str) -> Snapshot:
        try:
            return load_snapshot(self._home)
        except StoreNotFoundError:
            raise StoreExistsError(
                f"{self.location} exists and is not a feature store, so it is left alone, even "
                f'with mode="w". Choose another path, or delete it yourself. {IMPORT_ADVICE}'
            ) from None
        except OSError as error:
            if mode != "x":
                raise
            raise StoreExistsError(
                f"{self.location} already holds a store that cannot be read. Choose another path. "
                f"{error}"
            ) from None

    def _create(self, options: WriteOptions) -> Snapshot:
        """Commit a store of no rows. A new folder appears with its root already in it."""
        snapshot = Snapshot(self.storage, attrs=options.attrs)
        self._created, self._had_folder = True, os.path.isdir(snapshot.location)
        if self._had_folder:
            commit(snapshot)
        else:
            first = LocalStorage(self.swap.successor)
            # A replacement has the tags from its start, so they last whatever becomes of it.
            if os.path.lexists(tags := self._home.path(TAGS)):
                link([(tags, first.path(TAGS))], self.location)
            commit(replace(snapshot, storage=first))
            files.rename(self.swap.successor, snapshot.location)
        return snapshot

    def refuse_strays(self, arrays: Iterable[str]) -> None:
        """Refuse to write these arrays into folders that hold other people's files."""
        folders = {name.casefold() for name in arrays}
        self._refuse([key for key in self._strays if key.split("/")[0].casefold() in folders])

    def refuse_collisions(self, new: Snapshot) -> None:
        """Refuse to link these arrays in where other people's files have their names."""
        arrays = {array.name for array in new.arrays}
        folders = {name.casefold() for name in arrays}

        def collides(folder: str, _: str, rest: str) -> bool:
            if folder in arrays:
                return _ARRAY_KEY.fullmatch(rest) is not None
            return folder.casefold() in folders

        self._refuse([key for key in self._strays if collides(*key.partition("/"))])

    def _refuse(self, strays: list[str]) -> None:
        if strays:
            raise StoreExistsError(
                f"{self.location} holds files that are not part of the store, and this would "
                f"delete or displace them: {listing(strays)}. Move them out first."
            )

    def stage(self, shared: Snapshot) -> None:
        """Write to a successor that `finish` swaps in, while the store stays as it is.

        The commit links in each shard of `shared` that the successor needs and lacks.
        """
        self.swap.check_swappable()
        self.storage, self._shared = LocalStorage(self.swap.successor), shared

    def rechunk_to(self, appender: Appender) -> Storage | None:
        """Shards that a root has shown must stay, so their new ones go to a successor."""
        if appender.storage != self.storage or not (appender.spec.length or appender.spec.emptied):
            return appender.storage
        swap = Swap(self.storage.location)
        try:
            swap.check_swappable()
        except StorageError:
            return None
        return LocalStorage(swap.successor)

    @contextlib.contextmanager
    def inbox(self) -> Iterator["_SharedFolder"]:
        folder = self.storage.path(f"{TEMPORARY_PREFIX}{self.claim.author:016x}")
        with explain_failures(self.location, "open the store for writing"):
            files.make_folders(folder)
        try:
            yield _SharedFolder(self.location, folder)
        finally:
            # Renamed first, or a task that is still running could add a file during the removal.
            with contextlib.suppress(OSError):
                files.rename(folder, gone := f"{folder}-gone")
                files.remove(gone)

    def commit(self, snapshot: Snapshot, changed: Sequence[ColumnSpec]) -> None:
        if self._shared is not None:
            _link_rest(self.snapshot, self._strays, self._shared, snapshot)
            changed = snapshot.columns
        commit(snapshot, changed)

    def swap_in(self, snapshot: Snapshot, rechunked: Collection[str]) -> None:
        swap = Swap(self.storage.location)
        successor = LocalStorage(swap.successor)
        # An interrupted attempt may have linked shards that have been replaced since.
        for name in set(os.listdir(successor.location)).difference(rechunked):
            files.remove(successor.path(name))
        strays = survey(self.storage, load_snapshot(self.storage)).strays
        strays = [key for key in strays if not os.path.lexists(successor.path(key))]
        _link_rest(snapshot, strays, snapshot, new := replace(snapshot, storage=successor))
        commit(new, new.columns)
        swap.put_in(successor.location)

    def finish_swap(self, rechunked: ArraySpec) -> bool:
        swap = Swap(self.storage.location)
        if swap.interrupted() or rechunked.id in {a.id for a in load_snapshot(self.storage).arrays}:
            swap.settle()
            return True
        return False

    def finish(self, snapshot: Snapshot) -> Snapshot:
        if self.storage != self._home:
            self.swap.put_in(self.storage.location)
            self.storage, self._created = self._home, False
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
        self._settle()
        storage = self.storage if self._shared is None else self._home
        # The root on disk decides: an interrupted commit may or may not have replaced it.
        snapshot = load_snapshot(storage)
        replacing, empty = storage != self._home, not snapshot.rows
        unwanted = (replacing or empty) if discard else (replacing and empty)
        if not (self._created and unwanted):
            survey(storage, snapshot).repair()
        elif self._had_folder:
            commit(blank := Snapshot(storage))
            survey(storage, blank).repair()
            files.remove(storage.path(ROOT_KEY))
        else:
            self.swap.discard(storage.location)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()


class LocalCopy(LocalTarget):
    """A copy grows in a folder beside its place, which a rerun takes over, and is renamed last."""

    def _prepare(self, options: WriteOptions, fingerprint: str | None) -> Snapshot:
        self._settle()
        if not self._is_vacant():
            raise StoreExistsError(
                f"{self.location} exists, and a copy needs a new path or an empty folder. Give the "
                "copy's own name, and not that of a folder to put it in."
            )
        if os.path.isdir(self.location):
            self.swap.check_swappable()
        self.storage = LocalStorage(f"{self.location}.fst-copy")
        self.advice = f"Run it again to continue; what it has so far is in {self.storage.location}."
        return Snapshot(self.storage)

    def expect(self, keys: Collection[str]) -> Collection[str]:
        """Return which of these keys an earlier run has left, and remove all else that it has."""
        paths, present = {os.path.normpath(self.storage.path(key)): key for key in keys}, set()
        # First, so that the folder never passes for a store that lacks files.
        files.remove(self.storage.path(ROOT_KEY))
        for folder, _, names in os.walk(self.storage.location, topdown=False):
            for path in (os.path.join(folder, name) for name in names):
                if path in paths:
                    present.add(paths[path])
                else:
                    files.remove(path)
            if not os.listdir(folder):
                os.rmdir(folder)
        return present

    def share(self, originals: Mapping[str, str]) -> list[str]:
        """Give keys the content of delivered ones. Return those that have to be delivered too."""
        path = self.storage.path
        for key in originals:
            files.remove(path(key))
        link([(path(original), path(key)) for key, original in originals.items()], self.location)
        return []

    def commit_tags(self, tags: Mapping[str, Snapshot]) -> None:
        for number, (name, tag) in enumerate(tags.items(), 1):
            storage = LocalStorage(self.storage.path(f"{TAGS}/{name}"))
            put(storage, ORDER_KEY, b"%d" % number)
            commit(replace(tag, storage=storage), tag.columns)

    def finish(self, snapshot: Snapshot) -> Snapshot:
        if os.path.isdir(self.location) and self._is_vacant():
            files.copy_permissions(self.location, self.storage.location)
            files.remove(self.location)
        files.rename(self.storage.location, self.location)
        return replace(snapshot, storage=self._home)

    def _clear(self, discard: bool) -> None:
        """What is there is kept for a rerun."""


@dataclass(frozen=True)
class _SharedFolder:
    """Workers leave their shards in one folder of the store, and removing it fences them off."""

    location: str
    folder: str

    def workspace(self) -> contextlib.AbstractContextManager[str]:
        if not os.path.isdir(self.folder):
            raise StorageError(
                f"{self.location}: a worker does not see this folder. Write to a disk that every "
                "worker has under the same path, or to an object store."
            )
        return contextlib.nullcontext(self.folder)

    def accept(self, key: str, file: str) -> str:
        files.sync_file(file)
        return file


def _link_rest(old: Snapshot, strays: list[str], shared: Snapshot, successor: Snapshot) -> None:
    """Give a successor the shards of `shared` that it lacks, and all else in the old folder."""
    arrays = {array.name for array in old.arrays}
    others = set(os.listdir(old.location)) - arrays - {ROOT_KEY}
    others |= {key for key in strays if key.split("/")[0] in arrays}
    links = [(f"{old.location}/{key}", f"{successor.location}/{key}") for key in sorted(others)]
    links += index_links([shared, old], successor)
    link([*links, *shard_links(shared, successor)], old.location)


def _exists_error(existing: Snapshot, fingerprint: str | None) -> StoreExistsError:
    what, advice = "a store", 'or mode="a" to append to it, or choose another path.'
    if fingerprint is not None and existing.origin is not None:
        what = "a store made from other inputs or options"
    elif has_unfinished_job(existing):
        what, advice = "an unfinished import or extraction", "or run that again to finish it."
    elif not existing.complete:
        what = "an unfinished store"
        advice = (
            'or continue it: open fst.writer with mode="a", and start your loop at the '
            "writer's committed_rows. Starting at 0 would store the first rows twice."
        )
    return StoreExistsError(
        f'{existing.location} already holds {what}, with {existing.rows:,} rows. Pass mode="w" to '
        f"replace it {advice}"
    )
