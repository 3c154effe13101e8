"""Copying a store as it is stored: its shards, its search indexes and its tags.

The source is not locked. Each shard has to prove that it holds the rows of the root that was read
at the start, so the copy is of that one state. The same proof tells a rerun what it can keep.
"""

import hashlib
from collections.abc import Callable, Collection, Generator, Hashable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TypeAlias, TypeVar

from featurestore._base.arguments import listing
from featurestore._base.checksums import crc32c
from featurestore._base.progress import progress_bar
from featurestore._base.threads import check_stopped, ordered_map
from featurestore._errors import (
    CorruptStoreError,
    StaleStoreError,
    StoreExistsError,
    StoreNotFoundError,
    warn,
)
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import encode_root
from featurestore._format.schema import ArraySpec, index_keys
from featurestore._format.shard import ShardReader, build_trailer, missing_is_damage
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import equal_share, threads_within
from featurestore._read.opening import open_snapshot
from featurestore._read.tags import TAGS, is_tag, open_tag, tag_order
from featurestore._storage import files
from featurestore._storage.base import Buffer, Storage, explain_failures, is_url, tail_if_present
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.remote import RemoteStorage
from featurestore._write.local import LocalCopy
from featurestore._write.options import WriteOptions
from featurestore._write.recover import survey
from featurestore._write.remote import RemoteCopy

# Files in flight. They mostly wait, and those for an object store each take room in TMPDIR.
_THREADS = 8
_READ_BYTES = 8 << 20
# A thread holds the piece that it wrote last, the next one, and the client's buffer for that.
_PIECES_HELD = 3

R = TypeVar("R")
Pieces: TypeAlias = Generator[list[Buffer], None, None]


@dataclass(frozen=True)
class _Shard:
    # Named by its folder, which for a tag's array starts with the tag's.
    array: ArraySpec
    number: int

    @property
    def key(self) -> str:
        return self.array.shard_key(self.number)

    @property
    def content(self) -> Hashable:
        """A shard's author and its number of rows fix its values."""
        array, number = self.array, self.number
        return array.id, number, array.author_of(number), array.rows_in(number)

    def is_in(self, storage: Storage) -> bool:
        with suppress(FormatError), ShardReader(storage, self.array, self.number):
            return True
        return False

    def read(self, storage: Storage, piece_bytes: int) -> Pieces:
        """Yield the checked bytes of the shard as committed. Its file may have grown since."""
        array, number = self.array, self.number
        author, rows = array.author_of(number), array.rows_in(number)
        with ShardReader(storage, array, number) as reader:
            authors = reader.trailer.authors
            count, rest = divmod(rows, array.chunk_rows)
            if rest and authors[-1][1] == rows:
                count, rest = count + 1, 0
            sizes = reader.trailer.locate(range(count))[:, 1].tolist() if count else []
            checksums = reader.trailer.checksums(count)
            step = max(piece_bytes // max(sizes, default=1), 1)
            for start in range(0, count, step):
                yield reader.read_span(range(start, min(start + step, count)))
            if rest:
                # Later rows share this chunk, so it is the only one that has to be decoded.
                chunk = reader.decode(range(count, count + 1))
                chunk[rest:] = array.blank
                body, checksum = array.codec.encode(chunk)
                sizes, checksums = [*sizes, len(body) + 4], checksums + checksum
                yield [body, checksum]
        earlier = authors[: [each for each, _ in authors].index(author)]
        yield [build_trailer(array, number, sizes, checksums, (*earlier, (author, rows)))]


@dataclass(frozen=True)
class _Index:
    key: str
    # The crc32c that the file ends in, and the file's size.
    content: tuple[bytes, int]

    def is_in(self, storage: Storage) -> bool:
        return tail_if_present(storage, self.key, 4) == self.content

    def read(self, storage: Storage, piece_bytes: int) -> Pieces:
        (checksum, size), crc = self.content, 0
        with missing_is_damage(), closing(storage.open(self.key)) as blob:
            for start in range(0, size - 4, piece_bytes):
                data = blob.read(start, min(piece_bytes, size - 4 - start))
                crc = crc32c(data, crc)
                yield [data]
        if crc.to_bytes(4, "little") != checksum:
            raise FormatError("it fails its checksum")
        yield [checksum]


_File: TypeAlias = _Shard | _Index


@dataclass(frozen=True)
class _Contents:
    """What a copy holds of a store."""

    snapshot: Snapshot
    # Oldest first.
    tags: Mapping[str, Snapshot]
    # By key, in the order in which to copy them.
    files: Mapping[str, _File]

    @classmethod
    def read(cls, path: PathLike, options: WriteOptions) -> "_Contents":
        snapshot = open_snapshot(path, options.storage_options)
        names = _tag_names(snapshot)
        tags = {name: open_tag(path, name, options.storage_options) for name in names}
        if not is_url(path):
            # Unless a writer has made or removed a tag meanwhile, these belong to this root.
            snapshot = open_snapshot(path)
            if _tag_names(snapshot) != names:
                return cls.read(path, options)
        storage, arrays = snapshot.storage, list(snapshot.arrays)
        for name, tag in tags.items():
            arrays += [replace(array, name=f"{TAGS}/{name}/{array.name}") for array in tag.arrays]
        keys = [key for array in arrays for key in index_keys(array.name).values()]
        with explain_failures(storage.location, "read an index"):
            threads = _THREADS if storage.is_remote else 1
            ends = list(ordered_map(lambda key: tail_if_present(storage, key, 4), keys, threads))
        indexes = [_Index(key, end) for key, end in zip(keys, ends, strict=True) if end]
        shards = [_Shard(array, number) for array in arrays for number in range(array.shard_count)]
        # No key of an object store can be put twice, so the shards that an append changes go last.
        shards.sort(key=lambda shard: shard.array.rows_in(shard.number) < shard.array.shard_rows)
        ordered: list[_File] = [*indexes, *shards]
        return cls(snapshot, tags, {file.key: file for file in ordered})

    @property
    def roots(self) -> list[tuple[str, bytes]]:
        """The root of the store, and then those of its tags."""
        states = {"": self.snapshot, **self.tags}
        return [(name, encode_root(state)) for name, state in states.items()]

    def fingerprint(self) -> str:
        """Return text that stays the same through appends, and fixes what each tag's key holds."""
        ids = [array.id for array in self.snapshot.arrays]
        return hashlib.sha256(ascii(("copy", ids, self.roots[1:])).encode()).hexdigest()

    def originals(self) -> dict[str, str]:
        """Return, for each key, the first one with the same content."""
        first: dict[Hashable, str] = {}
        return {key: first.setdefault(file.content, key) for key, file in self.files.items()}


def _tag_names(snapshot: Snapshot) -> list[str]:
    return [] if is_tag(snapshot.storage) else list(tag_order(snapshot.storage))


def copy(
    source: PathLike, destination: PathLike, tag: str | None, options: WriteOptions
) -> Snapshot:
    if tag is not None:
        source = open_tag(source, tag, options.storage_options).location
    return _Copier(source, options).copy_to(destination)


class _Copier:
    def __init__(self, source: PathLike, options: WriteOptions) -> None:
        self._source, self._options = source, options
        self._contents = contents = _Contents.read(source, options)
        states = [contents.snapshot, *contents.tags.values()]
        chunk = max((array.chunk_bytes for state in states for array in state.arrays), default=1)
        self._threads = threads_within(options.memory, _PIECES_HELD * chunk, _THREADS)
        share = equal_share(options.memory, _PIECES_HELD * self._threads)
        self._piece_bytes = min(share, _READ_BYTES)

    def copy_to(self, destination: PathLike) -> Snapshot:
        contents, options = self._contents, self._options
        home: LocalStorage | RemoteStorage = (
            RemoteStorage.at(destination, options.storage_options)
            if is_url(destination)
            else LocalStorage.at(destination)
        )
        if PurePath(home.location).is_relative_to(contents.snapshot.location):
            raise StoreExistsError(
                f"{home.location} is the source, or inside it. Choose another destination."
            )
        if (finished := self._finished_copy(destination)) is not None:
            return finished
        target: LocalCopy | RemoteCopy = (
            RemoteCopy(home, contents.fingerprint())
            if isinstance(home, RemoteStorage)
            else LocalCopy(home, options)
        )
        try:
            _warn_of_strays(contents.snapshot)
            with explain_failures(target.location, "write the copy", target.advice):
                self._copy_files(target)
                target.commit_tags(contents.tags)
                snapshot = replace(contents.snapshot, storage=target.snapshot.storage)
                target.commit(snapshot, snapshot.columns)
                return target.finish(snapshot)
        finally:
            target.release(discard=False)

    def _finished_copy(self, destination: PathLike) -> Snapshot | None:
        """Return what an earlier run has finished. Refuse any other store."""
        ours = self._contents
        try:
            theirs = _Contents.read(destination, self._options)
        except StoreNotFoundError:
            return None
        except CorruptStoreError as error:
            raise StoreExistsError(
                f"The destination holds a store that cannot be read. Choose another. {error}"
            ) from None
        storage = theirs.snapshot.storage
        if theirs.roots == ours.roots:
            held = self._map(lambda file: self._holds(storage, file), ours.files, "Checking")
            with closing(held):
                if all(held):
                    return theirs.snapshot
        raise StoreExistsError(
            f"{storage.location} already holds a store, which is not a whole copy of "
            f"{ours.snapshot.location} as that is now. A copy replaces nothing: choose another "
            "destination, or delete this one."
        )

    def _copy_files(self, target: LocalCopy | RemoteCopy) -> None:
        contents = self._contents
        originals, present = contents.originals(), target.expect(contents.files.keys())

        def fetch(file: _File) -> tuple[str, str | None]:
            if file.key in present and self._holds(target.snapshot.storage, file):
                return file.key, None
            temporary = target.storage.temporary_file(file.key, "copy")
            self._fetch(file, temporary)
            return file.key, temporary

        def transfer(keys: list[str]) -> None:
            with closing(self._map(fetch, keys, "Copying")) as fetched:
                for key, temporary in fetched:
                    if temporary is not None:
                        target.deliver(key, temporary)

        transfer([key for key, first in originals.items() if key == first])
        transfer(target.share({key: first for key, first in originals.items() if key != first}))

    def _map(
        self, work: Callable[[_File], R], keys: Collection[str], label: str
    ) -> Generator[R, None, None]:
        chosen, threads = map(self._contents.files.__getitem__, keys), self._threads
        with (
            progress_bar(label, len(keys), enabled=self._options.progress, unit="files") as advance,
            closing(ordered_map(work, chosen, threads, ahead=threads)) as results,
        ):
            for result in results:
                yield result
                advance(1)

    def _holds(self, storage: Storage, file: _File) -> bool:
        """Whether a copy has this file. Only on a disk is it cheap to check all of its bytes."""
        if storage.is_remote:
            return file.is_in(storage)
        with suppress(FormatError), closing(self._read(storage, file)) as pieces:
            return all(pieces) and file.is_in(storage)
        return False

    def _read(self, storage: Storage, file: _File) -> Pieces:
        with explain_failures(storage.location, f"read {file.key}"):
            for piece in file.read(storage, self._piece_bytes):
                check_stopped()
                yield piece

    def _fetch(self, file: _File, temporary: str) -> None:
        offset = 0
        try:
            with closing(self._read(self._contents.snapshot.storage, file)) as pieces:
                for piece in pieces:
                    files.write_at(temporary, offset, piece)
                    offset += sum(map(len, piece))
        except FormatError as error:
            raise self._explained(file, error) from None

    def _explained(self, file: _File, error: FormatError) -> CorruptStoreError:
        """Tell damage from the work of a writer."""
        location, now = self._contents.snapshot.location, None
        with suppress(StoreNotFoundError):
            now = _Contents.read(self._source, self._options).files.get(file.key)
        if now is None or now.content != file.content:
            return StaleStoreError(
                f"{location} was changed while it was being copied, so no copy was made. Run the "
                "copy again. To copy beside a writer that updates or deletes rows, make a tag "
                "and pass its name as tag=."
            )
        if file.key.startswith(TAGS):
            advice = "Remove that tag with fst.untag"
        elif isinstance(file, _Index):
            advice = "Rebuild it with fst.build_index, or remove it with fst.drop_index"
        else:
            advice = "verify() lists the damaged rows. Repair the store"
        return CorruptStoreError(
            f"{location}: {file.key} is damaged, so no copy was made: {error}. {advice}, and run "
            "the copy again."
        )


def _warn_of_strays(snapshot: Snapshot) -> None:
    strays = []
    if isinstance(snapshot.storage, LocalStorage):
        # During a swap the files are not at the store's location.
        folder = LocalStorage(snapshot.storage.path("").removesuffix("/"))
        # A writer may remove a file during the survey.
        with suppress(OSError):
            strays = [key for key in survey(folder, snapshot).strays if not key.startswith(".fst-")]
    if strays:
        warn(
            f"{snapshot.location} holds files that are not part of the store, and the copy leaves "
            f"them out: {listing(strays)}."
        )
