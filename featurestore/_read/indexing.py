"""NumPy indexing over a stored column, reading only the rows that the index names."""

import math
import operator
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.arguments import DEFAULT_MEMORY, parse_size
from featurestore._base.rows import Array, Ragged, dense
from featurestore._errors import RowIndexError
from featurestore._plan.view import View, index_array
from featurestore._read.rows import check_fits, read, read_row
from featurestore._read.scan import scan_values


def index(view: View, key: Any) -> Any:
    """Return `array[key]`, where `array` is the view's one column."""
    (name,) = view.columns
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return read_row(view, view.check_position(int(key)))[name]
    key = view.index_array(key) if isinstance(key, range) else key
    items = [_normal(item) for item in (key if isinstance(key, tuple) else (key,))]
    spec = view.spec(name)
    if spec.is_ragged:
        return _index_ragged(view, items)
    shape = (len(view), *spec.values.row_shape)
    before, rows, after = _around_rows(view, items, shape)
    if isinstance(rows, slice):
        return _index_slice(view.take(rows), before, after)
    if isinstance(rows, int):
        return _apply(view, _rows(view, view.check_positions([rows])), (*before, 0, *after))
    positions = view.check_positions(rows.ravel())
    if not before and all(map(_is_basic, after)) and rows.ndim == 1:
        return (
            _index_slice(view.take(positions), before, after) if after else _rows(view, positions)
        )
    wanted, inverse = np.unique(positions, return_inverse=True)
    return _apply(view, _rows(view, wanted), (*before, inverse.reshape(rows.shape), *after))


def _rows(view: View, positions: Any = None) -> Array:
    return dense(read(view, positions)[view.columns[0]])


def _normal(item: Any) -> Any:
    """Return one part of an index as None, Ellipsis, a slice, an int or an array."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = index_array(item)
    if not array.size and not hasattr(item, "dtype"):
        return array.astype(np.int64)
    if array.dtype.kind not in "iub":
        raise RowIndexError(
            f"{item!r:.80} is not a valid index. Use integers, slices, ..., None, or arrays of "
            "integers or bools."
        )
    return operator.index(array) if array.ndim == 0 and array.dtype != bool else array


def _is_basic(item: Any) -> bool:
    return not isinstance(item, np.ndarray)


def _axes(item: Any) -> int:
    """Return how many axes a part of an index uses up."""
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _around_rows(
    view: View, items: list[Any], shape: tuple[int, ...]
) -> tuple[list[Any], Any, list[Any]]:
    """Split an index into the parts before the row axis, the one on it, and those after."""
    spare = len(shape) - sum(map(_axes, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise RowIndexError(f"{view.location}: too many indices for a column of shape {shape}.")
    for at, item in enumerate(items):
        if item is Ellipsis and spare:
            return items[:at], slice(None), items[at:]
        if not _axes(item):
            continue
        if not isinstance(item, np.ndarray) or item.dtype != bool:
            return items[:at], item, items[at + 1 :]
        if item.shape != shape[: item.ndim]:
            raise RowIndexError(
                f"{view.location}: a mask of shape {item.shape} does not fit the shape {shape}."
            )
        rows, *others = item.nonzero()
        return items[:at], rows, [*others, *items[at + 1 :]]
    return items, slice(None), []


def _index_slice(view: View, before: list[Any], after: list[Any]) -> Array:
    """Index all rows block by block, so that `x[:, 0]` needs memory for its result only."""
    if not before and all(item is Ellipsis for item in after):
        return _rows(view)
    key, spec = (*before, slice(None), *after), view.spec(view.columns[0])
    blank = np.broadcast_to(np.zeros((), bool), (2, *spec.values.row_shape))
    none, two = _apply(view, blank[:0], key).shape, _apply(view, blank, key).shape
    axis = next(axis for axis in range(len(two)) if none[axis] != two[axis])
    shape = (*two[:axis], len(view), *two[axis + 1 :])
    check_fits(view, math.prod(shape) * spec.dtype.itemsize)
    out = np.empty(shape, spec.dtype)
    rows_first, done = np.moveaxis(out, axis, 0), 0
    with closing(scan_values(view, spec.name, parse_size(DEFAULT_MEMORY))) as blocks:
        for block in blocks:
            rows_first[done : done + len(block)] = np.moveaxis(block[key], axis, 0)
            done += len(block)
    return out


def _apply(view: View, rows: Array, key: tuple[Any, ...]) -> Any:
    try:
        return rows[key]
    except (IndexError, TypeError, ValueError) as error:
        raise RowIndexError(f"{view.location}: column {view.columns[0]!r}: {error}.") from None


def _index_ragged(view: View, items: list[Any]) -> Any:
    """One row is an array and several are a list. The rest of the index applies to each row."""
    first, *rest = [slice(None), *items] if not items or items[0] is Ellipsis else items
    if isinstance(first, int):
        return _apply(view, index(view, first), tuple(rest))
    if first is None:
        raise RowIndexError(f"{view.location}: a ragged column takes no axis before its rows.")
    is_mask = isinstance(first, np.ndarray) and first.dtype == bool
    rows = read(view.filter(np.asarray(first)) if is_mask else view.take(first))[view.columns[0]]
    assert isinstance(rows, Ragged)
    return [_apply(view, row, tuple(rest)) for row in rows.tolist()] if rest else rows.tolist()
