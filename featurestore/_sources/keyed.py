"""New values for stored rows, where the values say which rows they belong to."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array
from featurestore._errors import SchemaError
from featurestore._format.schema import TEXT
from featurestore._plan.view import View
from featurestore._read.keys import find, first_mismatches, keys_at
from featurestore._read.pairing import (
    in_view_order,
    index_of,
    is_named_as_key,
    key_kind,
    key_levels,
)
from featurestore._sources.base import batch_length
from featurestore._sources.resolve import with_coordinates
from featurestore._write.alignment import by_index
from featurestore._write.values import as_columns


def in_order_of(rows: View, data: Any, memory: int) -> Any:
    """Return a user's data in the order of some stored rows, without the keys that label it."""
    if isinstance(data, Iterator):
        return _each_in_order(rows, data, memory)
    if isinstance(data, Mapping):
        return _columns_in_order(rows, with_coordinates(data), memory)
    data = in_view_order(rows, data, "The new values", memory)
    if is_instance(data, "pandas", "DataFrame") and (keys := key_levels(rows, data.index)):
        return data.reset_index(keys, drop=True)
    return data


def _columns_in_order(rows: View, columns: Mapping[str, Any], memory: int) -> Mapping[str, Any]:
    ordered = {
        n: in_view_order(rows, v, f"The values of {n!r}", memory) for n, v in columns.items()
    }
    moved = [name for name in columns if ordered[name] is not columns[name]]
    for name, values in columns.items() if moved else ():
        index = index_of(values)
        if name not in moved and (index is None or not key_levels(rows, index)):
            raise SchemaError(
                f"{rows.location}: {moved[0]!r} goes by its index, which is not in the rows' "
                f"order, but {name!r} has no such index and may be in either. Nothing was changed. "
                "Give both that index, or pass each in a call of its own."
            )
    return ordered


def _each_in_order(rows: View, batches: Iterator[Any], memory: int) -> Iterator[Any]:
    start = 0
    for batch in batches:
        try:
            stop = start + batch_length(as_columns(batch) or {"x": ()})
        except TypeError:
            stop = start  # A batch with no rows to count is for the writer to refuse.
        yield in_order_of(rows.take(slice(start, stop)), batch, memory) if stop > start else batch
        start = stop
        del batch


def with_key(data: Any, on: str) -> Any:
    """Return Series that the key `on` labels as columns, with the key among them."""
    if not isinstance(data, Mapping) or not data or on in data:
        return data
    if any(on not in getattr(index_of(values), "names", ()) for values in data.values()):
        return data
    columns = by_index(data)
    first, *others = map(index_of, columns.values())
    if not all(map(first.equals, others)):
        return data
    return columns | {on: np.asarray(first.get_level_values(on))}


def refuse_moved_keys(rows: View, values: View, memory: int) -> None:
    """Refuse a table that is paired by position, if a key column in it names other stored rows."""
    for name in values.columns if len(values.columns) > 1 else ():
        kind = key_kind(rows, name)
        if not kind or kind != key_kind(values, name):
            continue
        if kind != TEXT and not is_named_as_key(name):
            continue
        stored, given = rows.select([name]), values.select([name])
        differing = first_mismatches(stored, given, memory)
        new, old = keys_at(given, differing), keys_at(stored, differing)
        if len(moved := np.flatnonzero(_name_rows(stored.whole(), new, old, memory))):
            theirs, ours = new[moved].tolist()[0], old[moved].tolist()[0]
            raise SchemaError(
                f"{rows.location}: by position, the values whose {name!r} is {theirs!r:.80} would "
                f"go to the row that has {ours!r:.80}. Nothing was changed. To match the rows by "
                f"that key, pass on={name!r}. To change the keys, pass that column alone."
            )


def _name_rows(stored: View, new: Array, old: Array, memory: int) -> Array:
    """Return a mask of the `new` values of a column that are the keys of stored rows.

    Where these or the `old` values repeat, as classes do, a column other than `id` is no key.
    """
    (name,) = stored.columns
    try:
        holders = find(stored, name, np.concatenate([new, old]), memory, where=stored.location)
    except SchemaError:
        return np.full(len(new), name == "id")
    return holders[: len(new)] >= 0
