"""Matching the rows of a source to the stored rows that they change or add columns to."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError, MissingKeyError, SchemaError
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import rewrite_rows
from featurestore._plan.view import View, concat
from featurestore._read.keys import absent_error, check_distinct, find, keys_at, match
from featurestore._read.labels import check_labels
from featurestore._read.rows import read
from featurestore._read.scan import scan_values
from featurestore._sources.arrays import Iterated, Viewed
from featurestore._sources.base import Batches, Source
from featurestore._sources.keyed import refuse_moved_keys
from featurestore._sources.paired import check_same_order
from featurestore._sources.spooling import adopted, conformed, read_source, spooled
from featurestore._storage.local import PathLike
from featurestore._write import alter, rewrite
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Change


def update_rows(change: Change, source: Source, numbers: Indices) -> Snapshot:
    _refuse_shuffled(source, change.state)
    stored = View.of(change.state)
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) < len(numbers):
        raise SchemaError(
            f"{stored.location}: rows names {listing(distinct[counts > 1].tolist(), 5)} more "
            "than once. Nothing was changed. Give each row one new value."
        )
    with conformed(source, change) as values:
        if len(values) != len(numbers):
            raise SchemaError(
                f"{stored.location}: rows names {len(numbers):,} rows, but the new values have "
                f"{len(values):,}. Nothing was changed. Rows lie on the first axis."
            )
        refuse_moved_keys(stored.take(numbers), values, change.options.memory)
        return rewrite.update(change, values, numbers, None)


def update_keys(change: Change, source: Source, on: str, *, insert: bool) -> Snapshot:
    stored, options = View.of(change.state), change.options
    check_labels(stored, on, "on")
    with conformed(source, change) as values:
        where = _check_columns(stored, values, on, least=min(len(stored.columns), 2))
        keys = keys_at(values.select([on]), slice(None))
        check_distinct(keys, on, where)
        advice = f"To change several rows, pass a view of them as rows=, and leave out {on!r}."
        numbers = find(stored, on, keys, options.memory, where=stored.location, if_repeated=advice)
        if (new := numbers < 0).any():
            _check_insert(stored, values, on, keys[new], insert=insert)
            numbers[new] = len(stored) + np.arange(new.sum())
        return rewrite.update(change, values, numbers, on)


def add_columns(
    change: Change,
    source: Source,
    *,
    on: str | None = None,
    overwrite: bool = False,
    fill: Mapping[str, Any] | None = None,
) -> Snapshot:
    stored, options, offered = change.state, change.options, source.attrs()
    view, records = View.of(stored), source.provenance
    change.provenance = lambda: {name: made for name, made in records().items() if name != on}
    with contextlib.ExitStack() as stack:
        if on is not None:
            source = stack.enter_context(_joined(view, source, on, fill or {}, options))
        elif "id" in stored.by_name and source.entry_names():
            check_same_order(functools.partial(_ids, view, options.memory), source.entry_names)
        _refuse_shuffled(source, stored)
        if (count := source.count()) not in (None, stored.rows):
            raise alter.length_error(stored, f"{count:,}")
        batches = stack.enter_context(contextlib.closing(read_source(source, options, "Adding")))
        first = list(itertools.islice(batches, 1))
        names = [name for batch in first for name in batch]
        # What a file says of a column replaces what was said of the one that it overwrites.
        renewed = {name: offered[name] for name in names if overwrite and name in offered}
        change.state = adopted(
            replace(stored, attrs=stored.attrs | renewed), offered, all_rows=True
        )
        alter.add(change, itertools.chain(first, batches), overwrite=overwrite)
        if overwrite and on is None:
            refuse_moved_keys(view, View.of(change.flush()).select(names), options.memory)
        return change.close()


def _ids(stored: View, memory: int) -> Iterator[Any]:
    return itertools.chain.from_iterable(scan_values(stored, "id", memory))


def _refuse_shuffled(source: Source, stored: Snapshot) -> None:
    """Rows that are paired with stored ones by position must not have been shuffled."""
    if shuffled := source.shuffled_columns():
        raise ArgumentError(
            f"{stored.location}: {shuffled[0]!r} comes from to_dask(shuffle=True), so by position "
            "its values would land in the wrong rows. Nothing was changed. Leave out shuffle=True; "
            "or take a key column from the same call, and name it with on=."
        )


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


class _Gathered(Source):
    """A view's rows at some positions, which are widened to row numbers only a part at a time."""

    def __init__(self, view: View, positions: Array) -> None:
        self._view, self._positions = view, positions

    def count(self) -> int:
        return len(self._positions)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        step = rewrite_rows(options.memory)
        for first in range(start, max(self.count(), 1), step):
            part = self._view.take(self._positions[first : first + step])
            yield from Viewed(part).batches(0, options)


@contextlib.contextmanager
def _joined(
    stored: View, source: Source, on: str, fill: Mapping[str, Any], options: WriteOptions
) -> Iterator[Source]:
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
        check_labels(values, on, "on")
        keys = stored.select([on])
        positions = match(keys, values.select([on]), options.memory, where=where)
        values = values.select(names)
        if (absent := positions < 0).any():
            if unfilled := [name for name in names if name not in fill]:
                advice = f"Or give {listing(unfilled)} a value for such rows, with fill=."
                raise absent_error(where, on, keys_at(keys.filter(absent), slice(1000)), advice)
            filler = stack.enter_context(_filler(values, fill, stored.location, options))
            # The position of an absent key is -1, which is the last row.
            values = concat([values, filler]) if len(values) else filler
        yield _Gathered(values, positions)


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
            f"{listing(values.columns)}. If the key is an index, name it with rename_axis({on!r})."
        )
    return where
