"""What the `x`, `y` and `sample_weight` of a learner's call stand for: columns or arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._column import Column
from featurestore._compute.batches import require_weights
from featurestore._compute.data import ArrayData, ColumnData, Data, Layout, as_blocks, plain_dtype
from featurestore._compute.stacks import Field, StackedData, stack_features, stack_targets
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


def resolve(data: Any, memory: int, *, x: Any, layout: Layout | None = None, **others: Any) -> Data:
    """Return what a call's arguments stand for. Roles that are None are left out.

    `data` is a Store, in which each role is a column's name or an array, or it is the features.
    `x` and `y` may be lists of those. `layout` is that of a fitted model's `x`. With None, these
    are the training rows, and give the categories.
    """
    roles = {"x": x if isinstance(data, Store) else data}
    roles |= {role: value for role, value in others.items() if value is not None}
    if isinstance(data, Store):
        rows = _from_store(view_of(data, "data"), roles, layout, memory)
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


def resolve_held_out(given: Any, what: str, train: Data, memory: int, **roles: Any) -> Data:
    """Return validation data: a Store with the same columns, or arrays in the order of `roles`."""
    if isinstance(given, tuple | list) and 0 < len(given) <= len(roles):
        arrays = dict(zip(roles, given, strict=False))
        if isinstance(given[0], Store) and _are_names(roles["x"]):
            arrays["x"] = roles["x"]
        return resolve(given[0], memory, layout=train.layout, **arrays)
    if isinstance(given, Store) and all(_are_names(roles[role]) for role in ("x", "y")):
        kept = {
            role: name
            for role, name in roles.items()
            if role != "sample_weight" or (isinstance(name, str) and name in given)
        }
        return resolve(given, memory, layout=train.layout, **kept)
    raise ArgumentTypeError(
        f"{what} must be a Store where x and y name columns, or else a pair of arrays (x, y)."
    )


def _are_names(value: Any) -> bool:
    if isinstance(value, list | tuple) or is_instance(value, "pandas", "Index"):
        return all(isinstance(each, str) for each in value) and len(set(value)) == len(value)
    return isinstance(value, str | None)


def _lists_columns(view: View, value: Any) -> bool:
    """Whether an argument is a list of columns, and not a list with a value for each row.

    Names are distinct, are the view's, and are not as many as its rows. Any two of those will do.
    """
    if not isinstance(value, list | tuple):
        return False
    names = [each for each in value if isinstance(each, str)]
    if len(names) == len(value):
        signs = [_are_names(names), set(names) <= set(view.columns), len(names) != len(view)]
        return sum(signs) >= 2
    if names:
        return any(getattr(each, "shape", ()) for each in value)
    return any(isinstance(each, Column | da.Array) for each in value)


def _from_store(view: View, roles: Mapping[str, Any], layout: Layout | None, memory: int) -> Data:
    """Give each column of a list a role of its own, such as "x[0]", and then stack those."""
    roles = {r: list(v) if is_instance(v, "pandas", "Index") else v for r, v in roles.items()}
    lists: dict[str, dict[str, Any]] = {}
    for role in [role for role in "xy" if _lists_columns(view, roles.get(role))]:
        items = roles.pop(role)
        if not items:
            raise ArgumentError(f"{role} must name at least one column.")
        is_plain = isinstance(items[0], str) and view.spec(items[0]).dtype.kind in "biuf"
        if len(items) == 1 and (is_plain or role == "y"):
            roles[role] = items[0]
        else:
            lists[role] = {f"{role}[{place}]": item for place, item in enumerate(items)}
            roles |= lists[role]
    source = _from_view(view, roles, memory)
    fields = {role: _fields(view, source, items) for role, items in lists.items()}
    if layout:
        _require_columns(source, fields.get("x"), layout)
    stacks = {"y": stack_targets(source, fields["y"])} if "y" in fields else {}
    if "x" in fields:
        stacks["x"] = stack_features(source, fields["x"], layout, memory)
    return StackedData(source, stacks) if stacks else source


def _fields(view: View, source: Data, items: Mapping[str, Any]) -> list[Field]:
    """An array has no name, and is called by its place, as is a second column of one name."""
    fields: dict[str, Field] = {}
    for role, item in items.items():
        name, features = role, []
        if isinstance(item, str | Column):
            spec = view.spec(item) if isinstance(item, str) else item._spec
            name, features = role if spec.name in fields else spec.name, spec.values.feature_names()
        fields[name] = Field(role, name, source.empty(role), features)
    return list(fields.values())


def _require_columns(source: Data, fields: Sequence[Field] | None, layout: Layout) -> None:
    """Refuse another list than the model's. One column of its width goes by its features' names."""
    if fields is None:
        width = sum(n if isinstance(n, int) else sum(map(len, n)) for n in layout.values())
        if source.width() == width and source.empty("x").dtype.kind in "biuf":
            return
    elif [field.name for field in fields] == list(layout):
        return
    given = source.name("x") if fields is None else f"[{listing(field.name for field in fields)}]"
    raise SchemaError(
        f"{source.where}: x is {given}, but the model was fitted on x=[{listing(layout)}]. Pass "
        "those columns, in that order."
    )


def _from_view(view: View, roles: Mapping[str, Any], memory: int) -> Data:
    roles = {role: in_view_order(view, value, role, memory) for role, value in roles.items()}
    names = {role: view.spec(name).name for role, name in roles.items() if isinstance(name, str)}
    for role, value in roles.items():
        # A Column that is one of the view's own, though perhaps not selected, is read with it.
        if isinstance(value, Column) and all(value.name in s.by_name for s in view.snapshots):
            wider = replace(view, columns=tuple(dict.fromkeys([*view.columns, value.name])))
            if wider.select([value.name]).fingerprint == value._view.fingerprint:
                view, names[role] = wider, value.name
    for role, name in names.items():
        if view.spec(name).values.data_type == BYTES and role.startswith(("y", "x[")):
            raise SchemaError(
                f"{view.location}: column {name!r} holds bytes, but {role} is numbers or text. "
                "Pass an array of those in its place."
            )
        if view.spec(name).is_ragged:
            raise ArgumentError(
                f"{view.location}: column {name!r} is ragged, and a model needs rows of one "
                f"shape. Pass store[{name!r}].pool('mean') in its place."
            )
    others = {role: _array(role, v, memory) for role, v in roles.items() if role not in names}
    columns = ColumnData(view, names).arrays(memory) if names and others else {}
    stored = [role for role in names if role.startswith("x")]
    if not stored or not all(_fits(array, memory) for array in others.values()):
        rows = _from_arrays({**roles, **columns}, memory)
        # Arrays of another length are not the view's rows.
        origin = view if len(rows) == len(view) else None
        return replace(rows, view=origin, names=tuple(ColumnData(view, names).feature_names))
    require_same_order(columns | others)
    # Only an array in memory can follow the store's own shuffle, which visits rows everywhere.
    in_memory = {role: np.asarray(array) for role, array in others.items()}
    check_lengths({stored[0]: view} | in_memory)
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
