"""Telling a store that has changed since it was opened from one that is damaged."""

from contextlib import suppress

from featurestore._errors import StaleStoreError
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import load_snapshot
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._storage.base import Storage

ADVICE = (
    "store.refresh() gives the same rows as they now are. For a run that has to outlast changes, "
    "call fst.tag(path, name) first, and read fst.open(path, tag=name)."
)


def current(storage: Storage) -> Snapshot:
    return load_snapshot(storage) if storage.is_remote else open_snapshot(storage.location)


def stale_error(storage: Storage, old: ArraySpec) -> StaleStoreError | None:
    """Return an error if a writer has replaced some of an array since. Appends do not count."""
    try:
        now = current(storage)
    except OSError:
        return None
    new = next((array for array in now.arrays if array.name == old.name), None)

    def opens(spec: ArraySpec, number: int) -> bool:
        with suppress(FormatError, OSError), ShardReader(now.storage, spec, number):
            return True
        return False

    if new is not None and new.id == old.id and new.length >= old.length:
        shards = range(old.shard_count) if old.authors != new.authors else ()
        # An append gives the last shard another author too, but that shard still lists the old one.
        if not any(
            old.rows_in(n) == new.rows_in(n) or (opens(new, n) and not opens(old, n))
            for n in shards
            if old.author_of(n) != new.author_of(n)
        ):
            return None
    return StaleStoreError(
        f"{storage.location} has changed since this Store was opened, so its column {old.name!r} "
        f"is out of date. {ADVICE}"
    )
