"""What a writer finds in a store's folder: the store, our leftovers, and other people's files.

Looking comes first and changes nothing, so a store that another tool wrote to is refused whole.
"""

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from featurestore._errors import CorruptStoreError
from featurestore._format.arrays import OURS, array_documents
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import IMPORT_ADVICE, ROOT_KEY, read_document
from featurestore._format.schema import ArraySpec, ColumnSpec, index_keys
from featurestore._format.shard import ShardReader, Stamp, identify
from featurestore._format.snapshot import Snapshot
from featurestore._read.tags import ORDER_KEY, TAGS
from featurestore._storage import files
from featurestore._storage.local import TEMPORARY_PREFIX, LocalStorage
from featurestore._write.commit import write_array_metadata

# File managers drop these into any folder that they show, and NFS where an open file is replaced.
# A store that was copied from an object store brings its claim along, and a tag its number.
_LITTER = re.compile(
    r"\.fst-claim|\.DS_Store|\._.+|\.fst-tag|Thumbs\.db|desktop\.ini|\.nfs[0-9a-f]+"
)
_SHARD_KEY = re.compile(r"[^/]+/c/([0-9]+)(/[0-9]+)*")
_ZARR_DOCUMENTS = {ROOT_KEY, ".zarray", ".zgroup"}


def is_litter(name: str) -> bool:
    return _LITTER.fullmatch(name) is not None


@dataclass
class Survey:
    storage: LocalStorage
    # Keys of temporary files, and of shards, arrays and tags that were never committed or are gone.
    leftovers: list[str] = field(default_factory=list)
    # Keys of files that are neither ours nor Zarr's, such as a README.
    strays: list[str] = field(default_factory=list)
    # Columns whose own metadata differs from the root's.
    outdated: list[ColumnSpec] = field(default_factory=list)
    # The size of each array's full shards.
    full_bytes: dict[str, int] = field(default_factory=dict)

    def repair(self) -> None:
        write_array_metadata(self.storage, self.outdated)
        for key in self.leftovers:
            files.remove(self.storage.path(key))


def survey(storage: LocalStorage, snapshot: Snapshot) -> Survey:
    """Look through a store. Raise CorruptStoreError if another tool has written to it."""
    contents = Survey(storage)
    for column in snapshot.columns:
        current = [_check_metadata(storage, *item) for item in array_documents(column).items()]
        if not all(current):
            contents.outdated.append(column)
        for spec in column.arrays:
            _survey_array(contents, spec)
    known = {ROOT_KEY, *(spec.name for spec in snapshot.arrays)}
    ids = {spec.id.hex() for spec in snapshot.arrays}
    for name in sorted(set(os.listdir(storage.location)) - known):
        if name.startswith(TEMPORARY_PREFIX):
            contents.leftovers.append(name)
        elif name == TAGS:
            _survey_tags(contents)
        elif os.path.isdir(storage.path(name)) and not os.path.islink(storage.path(name)):
            _survey_unknown_folder(contents, name, ids)
        elif not is_litter(name):
            contents.strays.append(name)
    return contents


def _survey_tags(contents: Survey) -> None:
    """A tag's folder with no root was never finished, or is being removed."""
    storage = contents.storage
    keys = [f"{TAGS}/{name}" for name in storage.list_folder(TAGS)]
    for key in keys:
        folder = storage.path(key)
        is_folder = os.path.isdir(folder) and not os.path.islink(folder)
        if is_folder and not os.path.lexists(f"{folder}/{ROOT_KEY}"):
            with suppress(CorruptStoreError):
                inner = survey(tag := LocalStorage(folder), Snapshot(tag))
                contents.leftovers += [f"{key}/{name}" for name in inner.leftovers]
                contents.leftovers.append(f"{key}/{ORDER_KEY}" if inner.strays else key)
    if set(keys) <= set(contents.leftovers):
        contents.leftovers.append(TAGS)


def _foreign(storage: LocalStorage, key: str) -> CorruptStoreError:
    return CorruptStoreError(
        f"{storage.location}: another tool has written to this store ({key!r} is not as "
        f"featurestore left it), so it will not be changed. Nothing was deleted. {IMPORT_ADVICE}"
    )


def _keys(storage: LocalStorage, folder: str) -> Iterator[str]:
    for parent, _, names in os.walk(storage.path(folder)):
        prefix = parent[len(storage.location) + 1 :].replace(os.sep, "/")
        yield from (f"{prefix}/{name}" for name in names if not is_litter(name))


def _is_temporary(key: str) -> bool:
    return key.rpartition("/")[2].startswith(TEMPORARY_PREFIX)


def _document(storage: LocalStorage, key: str) -> Any:
    try:
        return read_document(storage, key)
    except (FileNotFoundError, FormatError):
        return None


def _identify(storage: LocalStorage, key: str) -> tuple[Stamp | None, bool]:
    with closing(storage.open(key)) as blob:
        return identify(blob)


def _check_metadata(storage: LocalStorage, name: str, expected: dict[str, Any]) -> bool:
    """Return whether an array's own `zarr.json` needs no repair."""
    key = f"{name}/{ROOT_KEY}"
    document = _document(storage, key)
    # Neither damage nor a crash reorders the keys. zarr and TensorStore do, whenever they save.
    whole = isinstance(document, dict) and document.keys() >= expected.keys()
    if whole and list(document) != list(expected):
        raise _foreign(storage, key)
    return bool(document == expected)


def _survey_array(contents: Survey, spec: ArraySpec) -> None:
    storage, contents.full_bytes[spec.name] = contents.storage, 0
    for key in _keys(storage, spec.name):
        if _is_temporary(key):
            contents.leftovers.append(key)
        elif not (shard := _SHARD_KEY.fullmatch(key)):
            if key not in (f"{spec.name}/{ROOT_KEY}", *index_keys(spec.name).values()):
                contents.strays.append(key)
        elif (number := int(shard[1])) < spec.shard_count and key == spec.shard_key(number):
            try:
                with ShardReader(storage, spec, number) as reader:
                    if spec.rows_in(number) == spec.shard_rows:
                        contents.full_bytes[spec.name] += reader.trailer.size
            except FormatError:
                # Mere damage is left for verify to report. It does not stand in a writer's way.
                if _identify(storage, key)[1]:
                    raise _foreign(storage, key) from None
        else:
            stamp = _identify(storage, key)[0]
            # An array with no rows yet may have been defined anew, with another id.
            if stamp is None or (stamp.id != spec.id and spec.length):
                raise _foreign(storage, key)
            contents.leftovers.append(key)
    # A root is refused if it claims more shards than its bytes could index, so lost ones count too.
    least = spec.length // spec.shard_rows * spec.index_bytes
    contents.full_bytes[spec.name] = max(contents.full_bytes[spec.name], least)


def _survey_unknown_folder(contents: Survey, name: str, live_ids: set[str]) -> None:
    """A folder that the root does not list is a leftover only if we wrote everything in it."""
    storage, own_document = contents.storage, f"{name}/{ROOT_KEY}"
    ours = _our_attributes(_document(storage, own_document))
    if ours is not None and ("id" not in ours or str(ours["id"]) in live_ids):
        # Someone keeps another store here, or a copy of a column.
        contents.strays.append(name)
        return
    written: list[str] = []
    strays: list[str] = []
    for key in _keys(storage, name):
        is_document = key.rpartition("/")[2] in _ZARR_DOCUMENTS
        if is_document and _our_attributes(_document(storage, key)) is None:
            raise _foreign(storage, key)
        if _SHARD_KEY.fullmatch(key):
            stamp, foreign = _identify(storage, key)
            if foreign:
                raise _foreign(storage, key)
            # A column may have been dropped because its shards are damaged.
            (strays if stamp is None and ours is None else written).append(key)
        elif key != own_document:
            is_ours = _is_temporary(key) or key in index_keys(name).values()
            (written if is_ours else strays).append(key)
    contents.strays += strays
    # The shards go first, while the metadata still says whose they are.
    if not strays:
        contents.leftovers += [*written, name]
    elif ours is not None:
        contents.leftovers += [*written, own_document]


def _our_attributes(document: Any) -> dict[str, Any] | None:
    try:
        return dict(document["attributes"][OURS])
    except (LookupError, TypeError, ValueError):
        return None
