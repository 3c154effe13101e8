"""Matching the rows of a source to the stored rows that they change or add columns to."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices, dense
from featurestore._errors import ArgumentError, MissingKeyError, RowIndexError, SchemaError
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View, concat, index_array
from featurestore._read.keys import absent_error, check_distinct, find
from featurestore._read.labels import check_labels
from featurestore._read.rows import read
from featurestore._sources.arrays import Iterated
from featurestore._sources.base import Source
from featurestore._sources.spooling import conformed, spooled
from featurestore._storage.local import PathLike
from featurestore._write import rewrite
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Change


def chosen_rows(stored: View, rows: Any) -> Array:
    """Return a user's choice of rows as a mask, or as row numbers from the start."""
    if isinstance(rows, slice):
        return np.arange(*stored.check_slice(rows).indices(len(stored)))
    chosen = np.atleast_1d(index_array(rows))
    if chosen.dtype != bool:
        return stored.check_positions(chosen)
    if chosen.shape != (len(stored),):
        raise RowIndexError(
            f"{stored.location}: a mask needs one bool for each of the {len(stored):,} stored "
            f"rows, but this has shape {chosen.shape}. For a view's rows, pass view.indices[mask]."
        )
    return chosen


def refuse_shuffled(source: Source, stored: Snapshot) -> None:
    """Rows that are paired with stored ones by position must not have been shuffled."""
    if shuffled := source.shuffled_columns():
        raise ArgumentError(
            f"{stored.location}: {shuffled[0]!r} comes from to_dask(shuffle=True), so by position "
            "its values would land in the wrong rows. Nothing was changed. Leave out shuffle=True; "
            "or take a key column from the same call, and name it with on=."
        )


def update_rows(path: PathLike, source: Source, rows: Any, options: WriteOptions) -> Snapshot:
    with Change(path, options) as change:
        refuse_shuffled(source, change.state)
        stored = View.of(change.state)
        numbers = chosen_rows(stored, rows)
        numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers
        distinct, counts = np.unique(numbers, return_counts=True)
        if len(distinct) < len(numbers):
            raise SchemaError(
                f"{stored.location}: rows names {listing(distinct[counts > 1].tolist(), 5)} more "
                "than once. Nothing was changed. Give each row one new value."
            )
        with conformed(source, stored, path, options) as values:
            if len(values) != len(numbers):
                raise SchemaError(
                    f"{stored.location}: rows names {len(numbers):,} rows, but the new values have "
                    f"{len(values):,}. Nothing was changed. Rows lie on the first axis."
                )
            return rewrite.update(change, values, numbers, None)


def update_keys(
    path: PathLike, source: Source, on: str, options: WriteOptions, *, insert: bool
) -> Snapshot:
    with Change(path, options) as change:
        stored = View.of(change.state)
        check_labels(stored, on, "on")
        with conformed(source, stored, path, options) as values:
            where = _check_columns(stored, values, on, least=min(len(stored.columns), 2))
            keys = _distinct_keys(values, on, where)
            numbers = find(stored, on, keys, options.memory, where=stored.location)
            if (new := numbers < 0).any():
                _check_insert(stored, values, on, keys[new], insert=insert)
                numbers[new] = len(stored) + np.arange(new.sum())
            return rewrite.update(change, values, numbers, on)


def _check_insert(stored: View, values: View, on: str, keys: Array, *, insert: bool) -> None:
    if not insert:
        raise absent_error(stored.location, on, keys, "To append such rows, pass insert=True.")
    if (keys != keys).any():
        raise MissingKeyError(
            f"{stored.location}: some new rows have no value for the key {on!r}. Nothing was "
            "changed. Leave them out, or give them keys."
        )
    if lacking := [name for name in stored.columns if name not in values.columns]:
        raise SchemaError(
            f"{stored.location}: the rows with new keys ({len(keys):,} of them) need every column, "
            f"but lack {listing(lacking)}. Nothing was changed."
        )


@contextlib.contextmanager
def join_by_key(
    stored: View, source: Source, on: str, fill: Mapping[str, Any], options: WriteOptions
) -> Iterator[View]:
    """Yield a source's other columns, in the order of the stored rows that have the same keys."""
    check_labels(stored, on, "on")
    with contextlib.ExitStack() as stack:
        values = stack.enter_context(spooled(source, stored.location, options))
        where = _check_columns(stored, values, on, least=2)
        names = [name for name in values.columns if name != on]
        if unknown := [name for name in fill if name not in names]:
            raise SchemaError(
                f"{stored.location}: fill names {listing(unknown)}, but the new columns are "
                f"{listing(names)}. Nothing was added. Correct the name."
            )
        _distinct_keys(values, on, where)
        keys = _distinct_keys(stored, on, stored.location)
        positions: Indices = find(values, on, keys, options.memory, where=where)
        values = values.select(names)
        if (absent := positions < 0).any():
            if unfilled := [name for name in names if name not in fill]:
                advice = f"Or give {listing(unfilled)} a value for such rows, with fill=."
                raise absent_error(where, on, keys[absent], advice)
            filler = stack.enter_context(_filler(values, fill, stored.location, options))
            values = concat([values, filler]) if len(values) else filler
            positions[absent] = len(values) - 1
        yield values.take(positions)


def _filler(
    values: View, fill: Mapping[str, Any], beside: PathLike, options: WriteOptions
) -> contextlib.AbstractContextManager[View]:
    """Return a view that ends in a row of `fill`. The first row of `values` sets its types."""
    row = {name: _one_row(values.spec(name), fill[name]) for name in values.columns}
    # Where the values come from a store, its precision is not that of the new columns.
    precision = {n: p for n, p in options.precision.items() if values.spec(n).precision == p}
    rows = Iterated([read(values.take(slice(1))), row])
    return spooled(rows, beside, replace(options, precision=precision, ragged=frozenset()))


def _one_row(column: ColumnSpec, value: Any) -> Any:
    """A single value fills a whole row, and a float need not be exact in the column's dtype."""
    if column.is_ragged:
        return [value]
    if column.dtype.kind == "f" and (given := np.asarray(value)).dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = given.astype(column.dtype)
        # One that would overflow is left as it is, for the column to refuse.
        value = rounded[()] if (np.isinf(rounded) == np.isinf(given)).all() else value
    if np.ndim(value):
        return [value]
    return np.full((1, *column.values.row_shape), np.array(value, object), object)


def _check_columns(stored: View, values: View, on: str, least: int) -> str:
    where = f"The new values for {stored.location}"
    if on not in values.columns or len(values.columns) < least:
        raise SchemaError(
            f"{where} need the key column {on!r} and at least one other, but have "
            f"{listing(values.columns)}. If the key is a DataFrame's index, call reset_index()."
        )
    return where


def _distinct_keys(view: View, on: str, where: str) -> Array:
    check_labels(view, on, "on")
    keys = dense(read(view.select([on]))[on]).ravel()
    check_distinct(keys, on, where)
    return keys
