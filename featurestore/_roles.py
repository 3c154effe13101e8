"""What the `x`, `y` and `sample_weight` of a learner's call stand for: columns or arrays."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np

from featurestore._base.optional import is_instance
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._plan.budget import array_block_bytes
from featurestore._read.blocks import align
from featurestore._store import Store, view_of
from featurestore._training.data import ArrayData, ColumnData, Data


def has_column(data: Any, name: Any) -> bool:
    """Whether an argument that names a column, or is an array, stands for any values."""
    if isinstance(name, str):
        return isinstance(data, Store) and name in data
    return name is not None


def resolve(data: Any, memory: int, *, x: Any, **others: Any) -> Data:
    """Return what a call's arguments stand for. Roles that are None are left out.

    `data` is a Store, in which each role is a column's name or an array, or it is the features.
    """
    roles = {"x": x} | {role: value for role, value in others.items() if value is not None}
    if isinstance(data, Store):
        view = view_of(data, "data")
        if isinstance(x, list | tuple) and x and all(isinstance(n, str) and n in data for n in x):
            raise ArgumentTypeError(
                f"{view.location}: x names one column. To learn from several, join them into one "
                "array, as in x=dask.array.hstack(store.to_dask('a', 'b'))."
            )
        names = {role: value for role, value in roles.items() if isinstance(value, str)}
        for name in names.values():
            if view.spec(name).is_ragged:
                raise ArgumentError(
                    f"{view.location}: column {name!r} is ragged, and a model needs rows of one "
                    f"shape. Pass store[{name!r}].pool('mean') in its place."
                )
        found: Data = ColumnData(view, names)
        if len(names) < len(roles):
            found = _from_arrays(roles | (found.arrays(memory) if names else {}), memory)
    else:
        found = _from_arrays(roles | {"x": data}, memory)
    for role in roles.keys() - {"x", "y"}:
        if found.width(role) != 1:
            raise SchemaError(f"{found.where}: {role} needs one value in each row.")
    if "sample_weight" in found:
        found.require_numbers("sample_weight")
    return found


def resolve_held_out(given: Any, what: str, memory: int, **roles: Any) -> Data:
    """Return validation data: a Store with the same columns, or arrays in the order of `roles`."""
    if isinstance(given, tuple | list) and 0 < len(given) <= len(roles):
        return resolve(given[0], memory, **dict(zip(roles, given, strict=False)))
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


def _from_arrays(roles: Mapping[str, Any], memory: int) -> Data:
    return ArrayData(align({role: _lazy(role, value, memory) for role, value in roles.items()}))


def _lazy(role: str, value: Any, memory: int) -> Any:
    if isinstance(value, da.Array):
        return value
    if isinstance(value, Column):
        return value.to_dask(memory=memory)
    if isinstance(value, str) and role != "x":
        raise ArgumentTypeError(
            f"{role}={value!r} names a column, but the data is an array and not a Store. Pass "
            f"{role} as an array too."
        )
    if isinstance(value, list) or is_instance(value, "pandas", "Series"):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise ArgumentTypeError(
            f"Expected a Store from fst.open(path), a column's name, or a dask or NumPy array for "
            f"{role}, not {value!r:.60}."
        )
    rows = max(max(array_block_bytes(memory), 4096) // max(value[:1].nbytes, 1), 1)
    if value.dtype.kind in "UT":
        value = value.astype(object)
    return da.from_array(value, chunks=(rows, *value.shape[1:]), name=False)
