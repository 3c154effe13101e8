"""Changes to a store's set of columns and its attrs. None writes a shard of another column."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._errors import SchemaError
from featurestore._format.schema import ColumnSpec, check_names, offsets_name, refuse_unsafe_names
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._storage.local import PathLike
from featurestore._write.options import WriteOptions
from featurestore._write.resume import refuse_unfinished_job
from featurestore._write.transaction import Change


def add(change: Change, batches: Iterable[Mapping[str, Any]], *, overwrite: bool) -> None:
    """Write the columns, for the caller to commit."""
    old = change.state
    pending = iter(batches)
    first = next(pending, {})
    replaced = [name for name in first if name in old.by_name]
    if replaced and not overwrite:
        raise SchemaError(
            f"{old.location} already has {listing(replaced)}. Pass overwrite=True to replace "
            f"{'it' if len(replaced) == 1 else 'them'}, or choose another name. To match the rows "
            "by a key, name it with on=."
        )
    change.target.refuse_strays([*map(str, first), *map(offsets_name, first)])
    change.touch(replaced, "overwriting its columns")
    if replaced:
        # A column's folder has the column's name, so old and new cannot lie side by side. The old
        # store stays readable meanwhile, which lets a column be computed from itself.
        change.stage()
    kept = [column for column in old.columns if column.name not in replaced]
    change.columns = change.new_columns(array.name for column in kept for array in column.arrays)

    def limited(batches: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        for batch in batches:
            yield batch
            if change.rows > old.rows:
                raise length_error(old, f"at least {change.rows:,}")

    change.write(limited(itertools.chain([first], pending)))
    if change.rows != old.rows:
        raise length_error(old, f"{change.rows:,}")


def length_error(snapshot: Snapshot, given: str) -> SchemaError:
    return SchemaError(
        f"{snapshot.location} has {snapshot.rows:,} rows, but the new values have {given}. Nothing "
        "was added. Give one value for each row, or join by a key with on=."
    )


def drop(path: PathLike, names: Sequence[str], options: WriteOptions) -> Snapshot:
    """Commit a root without the columns. Their files go as leftovers."""
    with Change(path, options) as change:
        old = change.state
        View.of(old).select(names)
        kept = tuple(column for column in old.columns if column.name not in names)
        if old.columns and not kept:
            raise SchemaError(
                f"{old.location}: dropping {listing(names)} would leave no column. Nothing was "
                "dropped. To be rid of the whole store, delete its folder."
            )
        change.touch(names, "dropping its columns")
        change.state = replace(change.state, columns=kept)
        return change.close()


def rename(path: PathLike, names: Mapping[str, str], options: WriteOptions) -> Snapshot:
    """Link the same shards under other names. They hold their array's id, and not its name."""
    with Change(path, options) as change:
        old = change.state
        View.of(old).select(names)
        if moved := {name: new for name, new in names.items() if name != new}:
            check_names(list(moved.values()), old.location)
            columns = tuple(_named(c, moved.get(c.name, c.name)) for c in old.columns)
            new = replace(old, columns=columns)
            refuse_unsafe_names([array.name for array in new.arrays], old.location)
            refuse_unfinished_job(old, "renaming its columns")
            change.touch(moved, "renaming its columns")
            change.target.refuse_collisions(new)
            change.stage()
            change.state = replace(change.state, columns=columns)
        return change.close()


def _named(column: ColumnSpec, name: str) -> ColumnSpec:
    offsets = column.offsets and replace(column.offsets, name=offsets_name(name))
    return replace(column, values=replace(column.values, name=name), offsets=offsets)


def update_attrs(path: PathLike, options: WriteOptions) -> Snapshot:
    with Change(path, options) as change:
        change.state = replace(change.state, attrs=change.state.attrs | options.attrs)
        return change.close()
