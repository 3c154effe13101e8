"""Pairing a view's rows with values that name their own: by a pandas index, or as a Column does."""

from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.arguments import DEFAULT_MEMORY, parse_size
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array
from featurestore._errors import SchemaError
from featurestore._plan import identity, rowset
from featurestore._plan.items import rows_behind
from featurestore._plan.view import View
from featurestore._read.keys import absent_error, first_mismatches, isin, keys_at, match

# The name of an index that holds positions in a view, as that of `Store.audit` does.
POSITIONS = "position"
# Labels with another name are looked for among the texts and dates of this many rows.
_SAMPLE_ROWS = 1000


def in_view_order(view: View, values: Any, what: str, memory: int | None = None) -> Any:
    """Return values with a row for each of the view's, in its order, or refuse them.

    Those that a stored key labels go by that key. Any that need no moving are returned themselves.
    """
    memory = memory or parse_size(DEFAULT_MEMORY)
    if isinstance(other := getattr(values, "_view", None), View):
        _require_same_rows(view, other, what, memory)
    if (index := index_of(values)) is None:
        return values
    if index.name == POSITIONS and numbers_rows(index, view):
        return values
    if not (names := key_levels(view, index)):
        _refuse_unnamed_keys(view, index, what, memory)
        return values
    try:
        positions = _positions(view, index, names, f"{what} for {view.location}", memory)
    except SchemaError as error:
        raise type(error)(
            f"{error} The rows go by their index, which is named after a stored column. To pair "
            "them by position, pass .to_numpy()."
        ) from None
    return values if positions is None else getattr(values, "iloc", values)[positions]


def index_of(values: Any) -> Any:
    """Return the labels that pandas or xarray gives to rows, or None."""
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "DataFrame"):
        return values.index
    if is_instance(values, "xarray", "DataArray") and values.ndim:
        return values.indexes.get(values.dims[0])
    return None


def key_levels(view: View, index: Any) -> list[str]:
    """Return the levels of an index that are named after stored columns."""
    return [name for name in index.names if key_kind(view, name)]


def key_kind(view: View, name: Any) -> str | None:
    """Return which keys a stored column could equal, or None if it has not one value a row.

    The view need not have selected the column.
    """
    if not all(name in snapshot.by_name for snapshot in view.snapshots):
        return None
    spec = view.snapshots[0].by_name[name]
    if spec.is_ragged or spec.values.row_items != 1:
        return None
    return spec.values.data_type if spec.values.is_text else spec.dtype.kind.replace("u", "i")


def is_named_as_key(name: Any) -> bool:
    return str(name).lower().rpartition("_")[2] == "id"


def numbers_rows(index: Any, view: View) -> bool:
    """Whether an index holds each position in a view once."""
    return index.dtype.kind in "iu" and np.array_equal(np.sort(index), np.arange(len(view)))


def _column(view: View, name: str) -> View:
    return replace(view, columns=(name,))


def _positions(view: View, index: Any, names: list[str], where: str, memory: int) -> Array | None:
    """Return where the index has each row's key, or None if that is at the row's own position."""

    def disagreeing(index: Any) -> list[str]:
        levels = {name: np.asarray(index.get_level_values(name)) for name in names}
        return [n for n in names if len(first_mismatches(_column(view, n), levels[n], memory))]

    if len(index) == len(view) and not disagreeing(index):
        return None
    name = next((name for name in names if index.get_level_values(name).is_unique), names[0])
    stored = _column(view, name)
    positions = match(stored, np.asarray(index.get_level_values(name)), memory, where=where)
    if (absent := positions < 0).any():
        raise absent_error(where, name, keys_at(stored.filter(absent), slice(_SAMPLE_ROWS)))
    if len(names) > 1 and (others := disagreeing(index[positions])):
        raise SchemaError(f"{where}: rows with the same {name!r} differ in {others[0]!r}.")
    return positions


def _refuse_unnamed_keys(view: View, index: Any, what: str, memory: int) -> None:
    """Labels that are stored keys in another order may or may not be meant as those keys."""
    if len(index) != len(view) or index.nlevels > 1 or index.name == POSITIONS:
        return
    labels, suspects = np.asarray(index), []
    kind = {"string": "string", "datetime64": "M", "integer": "i"}.get(index.inferred_type)
    if index.dtype == "category":
        kind = "string" if index.categories.inferred_type == "string" else None
    elif getattr(index, "tz", None):
        kind = None  # Stored dates have no time zone.
    # A default index only counts rows.
    if kind is None or index.hasnans or np.array_equal(labels, np.arange(len(view))):
        return
    for name in view.snapshots[0].by_name:
        if key_kind(view, name) != kind or (kind == "i" and not is_named_as_key(name)):
            continue
        stored = _column(view, name)
        if not len(first_mismatches(stored, labels, memory)):
            return
        # The row numbers that a sorted or filtered DataFrame keeps equal some ids by chance.
        if kind == "i":
            shared = index.is_unique and isin(stored, name, labels, memory).all()
        else:
            shared = isin(stored.take(slice(_SAMPLE_ROWS)), name, labels, memory).any()
        suspects += [name] if shared else []
    if suspects:
        raise SchemaError(
            f"{what} for {view.location}: the index holds keys of the column {suspects[0]!r}, but "
            f"not in the rows' order. To go by that key, pass .rename_axis({suspects[0]!r}). To "
            "pair the rows by position, pass .to_numpy()."
        )


def _require_same_rows(view: View, other: View, what: str, memory: int) -> None:
    """Compare the rows by `id`, or else by their row ids, if both views are of one store."""
    if len(view) != len(other):
        return  # The caller names the two lengths.
    if key_kind(view, "id") and key_kind(view, "id") == key_kind(other, "id"):
        ours, theirs = _column(view, "id"), _column(other, "id")
        same = ours.fingerprint == theirs.fingerprint
        same = same or not len(first_mismatches(ours, theirs, memory))
        advice = "Choose the same rows first, as in other.lookup(view['id'])"
    else:
        same = not _moved_within_a_store(view, other)
        advice = "Take the values from the same view"
    if not same:
        raise SchemaError(
            f"{what} for {view.location}: these come from other rows of {other.location}, or from "
            f"the same in another order. {advice}. To pair the rows by position all the same, "
            "pass column[:] or column.to_dask()."
        )


def _moved_within_a_store(view: View, other: View) -> bool:
    """Whether views of the same stores, perhaps at different times, hold different rows."""
    histories = [
        [identity.stored(part).history for part in each.snapshots] for each in (view, other)
    ]
    pairs = list(zip(*histories, strict=False))
    if len(view.snapshots) != len(other.snapshots) or not all(a.shared_ids(b) for a, b in pairs):
        return False
    if all(a.deleted == b.deleted for a, b in pairs):
        return rowset.digest(view.rows) != rowset.digest(other.rows)
    ours, theirs = (
        np.concatenate([np.empty(0, np.uint64), *identity.row_ids(rows_behind(each))])
        for each in (view, other)
    )
    return not np.array_equal(ours, theirs)
