"""What the `x`, `y` and `sample_weight` of a learner's call stand for: columns or arrays."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from featurestore._base.optional import is_instance
from featurestore._column import Column
from featurestore._compute.batches import require_weights
from featurestore._compute.data import ArrayData, ColumnData, Data, as_blocks, plain_dtype
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._format.schema import BYTES
from featurestore._plan.budget import array_block_bytes, resident_bytes
from featurestore._plan.view import View
from featurestore._read.alignment import require_same_order
from featurestore._read.blocks import align, check_lengths
from featurestore._read.pairing import in_view_order
from featurestore._store import Store, view_of


def has_column(data: Any, name: Any) -> bool:
    """Whether an argument that names a column, or is an array, stands for any values."""
    if isinstance(name, str):
        return isinstance(data, Store) and name in data
    return name is not None


def resolve(data: Any, memory: int, *, x: Any, **others: Any) -> Data:
    """Return what a call's arguments stand for. Roles that are None are left out.

    `data` is a Store, in which each role is a column's name or an array, or it is the features.
    """
    roles = {"x": x if isinstance(data, Store) else data}
    roles |= {role: value for role, value in others.items() if value is not None}
    if isinstance(data, Store):
        rows = _from_view(view_of(data, "data"), roles, memory)
    elif isinstance(data, Column) and not any(isinstance(value, str) for value in roles.values()):
        rows = _from_view(data._view, roles, memory)
    else:
        rows = _from_arrays(roles, memory)
    for role in roles.keys() - {"x", "y"}:
        if rows.width(role) != 1:
            raise SchemaError(f"{rows.where}: {role} needs one value in each row.")
    if "y" in rows and rows.empty("y").dtype.kind in "mM":
        rows.require_numbers("y")
    if "sample_weight" in rows:
        rows.require_numbers("sample_weight")
        require_weights(rows, memory)
    return rows


def resolve_held_out(given: Any, what: str, memory: int, **roles: Any) -> Data:
    """Return validation data: a Store with the same columns, or arrays in the order of `roles`."""
    if isinstance(given, tuple | list) and 0 < len(given) <= len(roles):
        arrays = dict(zip(roles, given, strict=False))
        if isinstance(given[0], Store) and isinstance(roles["x"], str):
            arrays["x"] = roles["x"]
        return resolve(given[0], memory, **arrays)
    if isinstance(given, Store) and all(isinstance(roles[r], str | None) for r in ("x", "y")):
        kept = {
            role: name
            for role, name in roles.items()
            if role != "sample_weight" or (isinstance(name, str) and name in given)
        }
        return resolve(given, memory, **kept)
    raise ArgumentTypeError(
        f"{what} must be a Store where x and y name columns, or else a pair of arrays (x, y)."
    )


def _from_view(view: View, roles: Mapping[str, Any], memory: int) -> Data:
    roles = {role: in_view_order(view, value, role, memory) for role, value in roles.items()}
    x = roles["x"]
    if (
        isinstance(x, list | tuple)
        and x
        and all(isinstance(n, str) and n in view.columns for n in x)
    ):
        raise ArgumentTypeError(
            f"{view.location}: x names one column. To learn from several, join them into one "
            "array, as in x=dask.array.hstack(store.to_dask('a', 'b'))."
        )
    names = {role: view.spec(name).name for role, name in roles.items() if isinstance(name, str)}
    for role, value in roles.items():
        # A Column that is one of the view's own, though perhaps not selected, is read with it.
        if isinstance(value, Column) and all(value.name in s.by_name for s in view.snapshots):
            wider = replace(view, columns=tuple(dict.fromkeys([*view.columns, value.name])))
            if wider.select([value.name]).fingerprint == value._view.fingerprint:
                view, names[role] = wider, value.name
    for name in names.values():
        if view.spec(name).values.data_type == BYTES and name == names.get("y"):
            raise SchemaError(
                f"{view.location}: column {name!r} holds bytes, but a target is numbers or text. "
                "Pass y as an array of those."
            )
        if view.spec(name).is_ragged:
            raise ArgumentError(
                f"{view.location}: column {name!r} is ragged, and a model needs rows of one "
                f"shape. Pass store[{name!r}].pool('mean') in its place."
            )
    others = {role: _array(role, v, memory) for role, v in roles.items() if role not in names}
    columns = ColumnData(view, names).arrays(memory) if names and others else {}
    if "x" not in names or not all(_fits(array, memory) for array in others.values()):
        rows = _from_arrays({**roles, **columns}, memory)
        # Arrays of another length are not the view's rows.
        origin = view if len(rows) == len(view) else None
        return replace(rows, view=origin, names=tuple(ColumnData(view, names).feature_names))
    require_same_order(columns | others)
    # Only an array in memory can follow the store's own shuffle, which visits rows everywhere.
    in_memory = {role: np.asarray(array) for role, array in others.items()}
    check_lengths({"x": view} | in_memory)
    plain = {
        role: rows.astype(plain_dtype(rows.dtype), copy=False) for role, rows in in_memory.items()
    }
    return ColumnData(view, names, plain)


def _fits(array: Any, memory: int) -> bool:
    """Whether an array is in memory, has one value a row, or is as small as a resident column."""
    narrow = isinstance(array, np.ndarray) or math.prod(array.shape[1:]) == 1
    return narrow or bool(array.nbytes <= resident_bytes(memory))


def _from_arrays(roles: Mapping[str, Any], memory: int) -> ArrayData:
    arrays = {role: _array(role, value, memory) for role, value in roles.items()}
    require_same_order(arrays)
    for role, array in arrays.items():
        if isinstance(array, np.ndarray):
            rows = max(max(array_block_bytes(memory), 4096) // max(array[:1].nbytes, 1), 1)
            arrays[role] = as_blocks(
                array.astype(object) if array.dtype.kind in "UT" else array, rows
            )
    return ArrayData(align(arrays))


def _array(role: str, value: Any, memory: int) -> Any:
    """Return an argument as a dask or NumPy array."""
    if isinstance(value, Column):
        return value.to_dask(memory=memory)
    if isinstance(value, str) and role != "x":
        raise ArgumentTypeError(
            f"{role}={value!r} names a column, but the data is an array and not a Store. Pass "
            f"{role} as an array too."
        )
    if isinstance(value, list) or is_instance(value, "pandas", "Series"):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray | da.Array) or not value.ndim:
        raise ArgumentTypeError(
            f"Expected a Store from fst.open(path), a column's name, or a dask or NumPy array for "
            f"{role}, not {value!r:.60}."
        )
    return value
