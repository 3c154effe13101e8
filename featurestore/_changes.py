"""The functions that change a store. Each is all or nothing, and returns a new Store."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._api import as_source
from featurestore._base.arguments import DEFAULT_MEMORY, Size, names_of
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, ArgumentTypeError, RowIndexError
from featurestore._format.metadata import check_attrs
from featurestore._plan.view import View, index_array
from featurestore._read.keys import key_array, locate
from featurestore._read.pairing import in_view_order, is_named_as_key
from featurestore._read.refresh import PositionsIn, stored_numbers
from featurestore._sources import joins, keyed
from featurestore._storage.base import refuse_url
from featurestore._storage.local import PathLike
from featurestore._store import Store
from featurestore._write import alter, rewrite, tags
from featurestore._write.options import CompressionOption, PrecisionOption, WriteOptions
from featurestore._write.transaction import Change


@one_bar
def update(
    path: PathLike,
    data: Any,
    *,
    rows: Any = None,
    on: str | None = None,
    insert: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Give stored rows new values in some of their columns.

    Only the shards that hold those values are written anew, with the columns' own precision and
    compression. A ragged row whose length changes moves the column's later rows, as `delete` does.

    Parameters
    ----------
    data
        Anything that `fst.write` takes. Each value must fit its column, as in an append.
    rows
        A view of the store, with a row for each of `data`, in its order. Its rows are changed
        wherever they now are, and one that has been deleted is an error. A Series or DataFrame
        whose index is named after a stored column goes by that key. Stored row numbers and masks
        are taken too, but name other rows after a `delete`.
    on
        A key column that both the store and `data` have, in place of `rows`. An unknown or
        repeated key is an error. The keys of `data` are held in memory.
    insert
        With `on`, append the rows whose keys are new. They need every column.
    memory, progress, lock
        As in `fst.write`.

    Examples
    --------
    >>> wrong = store.take([3, 9])
    >>> fst.update("acts.zarr", {"y": [1, 0]}, rows=wrong)["y"][[3, 9]].tolist()
    [1, 0]
    """
    checked = _checked(path, "update", memory=memory, progress=progress, lock=lock)
    if (rows is None) == (on is None):
        raise ArgumentError(
            "update needs either rows= (a view of the store) or on= (a key column), not both. To "
            "replace a whole column, call fst.add_columns with overwrite=True."
        )
    if insert and on is None:
        raise ArgumentError("insert=True appends the rows whose keys are new, so it needs on=.")
    with Change(path, checked) as change:
        stored = View.of(change.state)
        if on is not None:
            source = as_source(keyed.with_key(data, on))
            return Store(View.of(joins.update_keys(change, source, on, insert=insert)))
        chosen = _chosen_rows(stored, rows, checked.memory)
        numbers = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if len(gone := np.flatnonzero(numbers < 0)):
            raise RowIndexError(
                f"{stored.location}: {len(gone):,} of the view's rows are gone from the store, the "
                f"first at position {gone[0]:,}. Nothing was changed. view.refresh() leaves them "
                "out; give values for the rest."
            )
        source = as_source(keyed.in_order_of(stored.take(numbers), data, checked.memory))
        return Store(View.of(joins.update_rows(change, source, numbers)))


@one_bar
def delete(
    path: PathLike,
    rows: Any,
    *,
    on: str | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Remove rows. Later ones move up, so each column is written anew from the first one's shard.

    Parameters
    ----------
    rows
        A view of the store, or with `on`, keys. A view's rows are deleted wherever they now are,
        so deleting them again changes nothing. Stored row numbers and masks are taken too, but
        name other rows after a `delete`.
    on
        The column that holds the keys. A key that no row holds, or several do, is an error. To
        delete every row with some value, pass a view.
    memory, progress, lock
        As in `fst.write`.

    Examples
    --------
    >>> len(store) - len(fst.delete("acts.zarr", store["id"][:2], on="id"))
    2
    """
    checked = _checked(path, "delete", memory=memory, progress=progress, lock=lock)
    with Change(path, checked) as change:
        stored, memory = View.of(change.state), change.options.memory
        if on is None:
            chosen = _chosen_rows(stored, rows, memory)
            chosen = chosen if chosen.dtype == bool else chosen[chosen >= 0]
        else:
            keys = key_array(rows[on] if isinstance(rows, Store) else rows)
            advice = (
                "Nothing was deleted. To delete every row that holds them, call "
                f"fst.delete(path, store.filter(store[{on!r}].isin(keys)))."
            )
            chosen = locate(stored, on, keys, memory, where=stored.location, if_repeated=advice)
        return Store(View.of(rewrite.delete(change, chosen)))


def _chosen_rows(stored: View, rows: Any, memory: int) -> Array:
    """Return a user's choice of rows as a mask, or as stored numbers with -1 for a row gone."""
    if isinstance(rows, Store):
        return stored_numbers(rows._view, stored.snapshots[0])
    if isinstance(rows, PositionsIn) and rows.view_of_rows and rows.dtype.kind == "i":
        return stored_numbers(rows.view_of_rows.take(np.ravel(rows)), stored.snapshots[0])
    if isinstance(rows, slice):
        return np.arange(*stored.check_slice(rows).indices(len(stored)))
    chosen, name = np.atleast_1d(stored.index_array(rows)), getattr(rows, "name", None)
    if chosen.dtype != bool:
        is_key = is_named_as_key(name) and name in stored.columns
        if is_key or (chosen.size and chosen.dtype.kind in "OUTM"):
            raise RowIndexError(
                f"{stored.location}: {rows!r:.60} looks like keys, and not row numbers. Nothing "
                "was changed. Name their column with on=, or pass a view such as "
                "store.lookup(keys)."
            )
        return stored.check_positions(chosen)
    chosen = np.atleast_1d(index_array(in_view_order(stored, rows, "The mask", memory)))
    if chosen.shape != (len(stored),):
        raise RowIndexError(
            f"{stored.location}: a mask needs one bool for each of the {len(stored):,} stored "
            f"rows, but this has shape {chosen.shape}. For a view's rows, pass view.filter(mask)."
        )
    return chosen


@one_bar
def add_columns(
    path: PathLike,
    data: Any,
    *,
    on: str | None = None,
    fill: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    compression: CompressionOption = "auto",
    precision: PrecisionOption = None,
    chunk_size: Size | None = None,
    ragged: str | Iterable[str] | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Add columns. The values are streamed, and the other columns' shards are not touched.

    Parameters
    ----------
    data
        Anything that `fst.write` takes, with one row for each stored row. A Series or DataFrame
        whose index is named after a stored column goes by that key.
    on
        A key column that both the store and `data` have. Rows are then matched by key and not by
        position. Stored keys may repeat, and those of `data` may not. Rows of `data` with other
        keys are left out. Beyond `memory`, it takes up to 5 bytes for each stored row, and 30 for
        each of `data`.
    fill
        With `on`, each new column's value for the stored keys that `data` lacks. Without it, such
        a key is an error.
    overwrite
        Replace columns of the same name. The values may be computed lazily from the old column.
    compression, precision, chunk_size, ragged, memory, progress, lock
        As in `fst.write`.

    Examples
    --------
    >>> scores = {"id": store["id"][:2], "p": [0.5, 0.25]}
    >>> fst.add_columns("acts.zarr", scores, on="id", fill={"p": np.nan})["p"][:3].tolist()
    [0.5, 0.25, nan]
    """
    checked = _checked(
        path,
        "add_columns",
        compression=compression,
        precision=precision,
        chunk_size=chunk_size,
        ragged=ragged,
        memory=memory,
        progress=progress,
        lock=lock,
    )
    if fill is not None and (on is None or not isinstance(fill, Mapping)):
        raise ArgumentError(
            "fill gives a value by column for the keys that a join lacks, as in "
            "on='id', fill={'p': np.nan}."
        )
    with Change(path, checked) as change:
        if on is None:
            data = keyed.in_order_of(View.of(change.state), data, checked.memory)
        else:
            data = keyed.with_key(data, on)
        added = joins.add_columns(change, as_source(data), on=on, overwrite=overwrite, fill=fill)
        return Store(View.of(added))


def drop_columns(path: PathLike, columns: str | Iterable[str], *, lock: bool = True) -> Store:
    """Delete columns. Tags keep theirs.

    `lock` is as in `fst.write`.
    """
    checked = _checked(path, "drop_columns", lock=lock)
    return Store(View.of(alter.drop(path, names_of(columns), checked)))


def rename_columns(path: PathLike, names: Mapping[str, str], *, lock: bool = True) -> Store:
    """Rename columns, from each key of `names` to its value. No shard is written.

    `lock` is as in `fst.write`.

    Examples
    --------
    >>> fst.rename_columns("acts.zarr", {"x": "layer4"}).columns
    ('layer4', 'y', 'id')
    """
    checked = _checked(path, "rename_columns", lock=lock)
    if not isinstance(names, Mapping):
        raise ArgumentTypeError("rename_columns takes a dict of new names, as in {'x': 'layer4'}.")
    return Store(View.of(alter.rename(path, names, checked)))


def update_attrs(path: PathLike, attrs: Mapping[str, Any], *, lock: bool = True) -> Store:
    """Store these attributes, which are JSON values. Those of other names stay.

    `lock` is as in `fst.write`.

    Examples
    --------
    >>> fst.update_attrs("acts.zarr", {"note": "relabelled"}).attrs["note"]
    'relabelled'
    """
    checked = _checked(path, "update_attrs", lock=lock)
    return Store(View.of(alter.update_attrs(path, replace(checked, attrs=check_attrs(attrs)))))


def tag(path: PathLike, name: str, *, lock: bool = True) -> Store:
    """Keep the store as it is now under a name, for `fst.open(path, tag=name)` and `restore`.

    A tag shares the store's shards by hard links, so it takes room only for what later changes.
    Where there are no hard links, a warning gives the size before they are copied. `lock` is as in
    `fst.write`.

    Examples
    --------
    >>> fst.tag("acts.zarr", "v1").tags
    ('v1',)
    """
    return Store(View.of(tags.tag(path, name, _checked(path, "tag", lock=lock))))


def untag(path: PathLike, name: str, *, lock: bool = True) -> Store:
    """Remove a tag, and free the room that only it took.

    `lock` is as in `fst.write`.
    """
    return Store(View.of(tags.untag(path, name, _checked(path, "untag", lock=lock))))


def restore(path: PathLike, name: str, *, lock: bool = True) -> Store:
    """Put back a tag's rows, columns and attrs. All tags stay, and so do your own files.

    The state that it replaces is gone, unless that has a tag too. `lock` is as in `fst.write`.
    """
    return Store(View.of(tags.restore(path, name, _checked(path, "restore", lock=lock))))


@one_bar
def build_index(
    path: PathLike,
    column: str = "x",
    *,
    metric: str = "cosine",
    explode: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Index a column for `nearest(exact=False)`, `audit` and `explore`. It needs faiss.

    The index is kept in the store, and replaces the column's earlier one for this metric. It is
    never stale: rows that are appended or changed later are searched exactly.

    Parameters
    ----------
    metric
        `"cosine"`, `"l2"` or `"dot"`, as in `Column.nearest`.
    explode
        Index the items of a ragged column, for views from `Store.explode`, and not each row's mean.
    memory, progress, lock
        As in `fst.write`. Beyond `memory`, tuning holds the index twice, at most 140 bytes a row.

    Examples
    --------
    >>> x = fst.build_index("acts.zarr", "x")["x"]
    >>> indices, distances = x.nearest(x[5], k=3, exact=False)
    >>> int(indices[0])
    5
    """
    from featurestore._search import index_builder

    checked = _checked(path, "build_index", memory=memory, progress=progress, lock=lock)
    with Change(path, checked) as change:
        index_builder.build(change, column, metric, items=explode)
        return Store(View.of(change.close()))


def drop_index(path: PathLike, column: str = "x", *, lock: bool = True) -> Store:
    """Remove a column's indexes, if it has any. Tags keep theirs.

    `lock` is as in `fst.write`.
    """
    from featurestore._search import index_builder

    with Change(path, _checked(path, "drop_index", lock=lock)) as change:
        index_builder.drop(change, column)
        return Store(View.of(change.close()))


def _checked(path: PathLike, action: str, **options: Any) -> WriteOptions:
    refuse_url(path, action)
    return WriteOptions.check(**options)
