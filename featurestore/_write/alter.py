"""Adding and dropping columns. Each is one commit, and leaves the other columns' shards alone."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._errors import SchemaError
from featurestore._format.metadata import ROOT_KEY
from featurestore._format.schema import ColumnSpec, offsets_name
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._storage import files
from featurestore._storage.base import explain_failures
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write.appender import Appender
from featurestore._write.columns import Columns
from featurestore._write.commit import commit
from featurestore._write.options import WriteOptions
from featurestore._write.site import LocalSite

_ADVICE = "The store is as it was before, or has the whole change."


@contextlib.contextmanager
def altering(path: PathLike, options: WriteOptions) -> Iterator[LocalSite]:
    """Lock a store that exists, and read its root afresh."""
    open_snapshot(path)
    storage = LocalStorage.at(path)
    with explain_failures(storage.location, "open the store for writing"):
        site = LocalSite(storage, replace(options, mode="a"))
    try:
        yield site
    finally:
        site.release(discard=True)


def add(
    site: LocalSite, batches: Iterable[Mapping[str, Any]], options: WriteOptions, *, overwrite: bool
) -> Snapshot:
    old, location = site.snapshot, site.location
    pending = iter(batches)
    first = next(pending, {})
    replaced = [name for name in first if name in old.by_name]
    if replaced and not overwrite:
        raise SchemaError(
            f"{location} already has {listing(replaced)}. Pass overwrite=True to replace "
            f"{'it' if len(replaced) == 1 else 'them'}, or choose another name."
        )
    kept = [column for column in old.columns if column.name not in replaced]
    taken = tuple(array.name for column in kept for array in column.arrays)
    storage = old.storage
    site.refuse_strays([*map(str, first), *map(offsets_name, first)])

    def failures() -> contextlib.AbstractContextManager[None]:
        return explain_failures(location, "add columns", _ADVICE)

    if replaced:
        # A column's folder has the column's name, so old and new cannot lie side by side. The old
        # store stays readable meanwhile, which lets a column be computed from itself.
        site.siblings.check_swappable()
        storage = LocalStorage(site.siblings.swap)
        without = {ROOT_KEY, *(array.name for array in old.arrays)} - set(taken)
        with failures():
            files.link_tree(location, storage.location, without=without)
    columns = Columns.new(storage, options, location, taken)
    for batch in itertools.chain([first], pending):
        with failures():
            columns = columns.extended(batch)
            columns = columns.map(operator.methodcaller("with_full_published", keep=1))
        if columns.rows > old.rows:
            raise length_error(old, f"at least {columns.rows:,}")
    if columns.rows != old.rows:
        raise length_error(old, f"{columns.rows:,}")
    with failures():
        added = columns.map(Appender.published).specs
        merged = old.by_name | {column.name: column for column in added}
        new = replace(_with_columns(old, merged.values(), replaced), storage=storage)
        commit(new, added)
        return site.finish(new)


def length_error(snapshot: Snapshot, given: str) -> SchemaError:
    return SchemaError(
        f"{snapshot.location} has {snapshot.rows:,} rows, but the new values have {given}. Nothing "
        "was added. Give one value for each row, or join by a key with on=."
    )


def drop(site: LocalSite, names: Sequence[str]) -> Snapshot:
    """Commit a root without the columns. Their files go when the site is released."""
    old = site.snapshot
    View.of(old).select(names)
    kept = [column for column in old.columns if column.name not in names]
    if old.columns and not kept:
        raise SchemaError(
            f"{site.location}: dropping {listing(names)} would leave no column. Nothing was "
            "dropped. To be rid of the whole store, delete its folder."
        )
    new = _with_columns(old, kept, names)
    with explain_failures(site.location, "drop columns", _ADVICE):
        commit(new)
    return new


def _with_columns(old: Snapshot, columns: Iterable[ColumnSpec], lost: Sequence[str]) -> Snapshot:
    """An import still counts as done for as long as the columns that it wrote are there."""
    intact = old.origin is not None and old.complete and not set(lost) & set(old.origin.columns)
    return replace(old, columns=tuple(columns), origin=old.origin if intact else None)
