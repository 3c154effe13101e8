"""The pickle of a Store, Column, Dataset or loader: a versioned dict of plain values and arrays.

An object becomes a dict of its fields under the name of its kind, so classes are free to move. A
new field of a dataclass needs no change here, and a new class needs a line in `_KINDS`. What the
user gave, such as a transform, is left for pickle.
"""

import functools
import pkgutil
from collections.abc import KeysView
from types import FunctionType
from typing import Any, SupportsIndex

from featurestore._errors import ArgumentError

# Raise it when a field changes its meaning. A state with other fields is refused in any case.
VERSION = 1

# The classes and functions that a state may name, by the module that has them.
_KINDS = {
    "_store": ("Store",),
    "_column": ("Column",),
    "_storage.cache": ("DiskCache",),
    "_storage.credentials": ("StorageOptions",),
    "_storage.local": ("LocalStorage",),
    "_storage.remote": ("RemoteStorage",),
    "_storage.swap": ("SwappingStorage",),
    "_format.codecs": ("Codec",),
    "_format.history": ("History",),
    "_format.precision": ("KeepBits",),
    "_format.records": ("RecordFormat",),
    "_format.schema": ("ArraySpec", "ColumnSpec"),
    "_format.snapshot": ("Origin", "Snapshot"),
    "_plan.draws": ("Draw",),
    "_plan.items": ("Items", "Items.extents", "ItemSnapshot"),
    "_plan.plan": ("Order",),
    "_plan.ranks": ("Layout",),
    "_plan.rowset": (
        "Range",
        "Bitmap",
        "Listed",
        "Runs",
        "extents",
        "_kept",
        "_between",
        "_end_to_end",
    ),
    "_plan.view": ("View",),
    "_read.epochs": ("Epochs", "Padding"),
    "_read.rows": ("read_lengths",),
    "_sources.in_place.arrays": ("FileArray", "HeldArray", "Stamps"),
    "_sources.in_place.forms": ("Form",),
    "_sources.in_place.storage": ("FileStorage",),
    "torch._classes": ("Encoder",),
    "torch._dataset": ("Dataset",),
    "torch._tensors": ("Converter", "Field"),
    "torch._loader.cursor": ("Cursor",),
    "torch._loader.loader": ("Loader", "Progress"),
    "torch._loader.reader": ("Reader",),
}
_PATHS = {
    name.lstrip("_"): f"featurestore.{module}:{name}"
    for module, names in _KINDS.items()
    for name in names
}
_NAMES = {path: kind for kind, path in _PATHS.items()}
_SCALARS = {type(None), bool, int, float, str, bytes}


class PickledAsState:
    """A user's subclass is pickled as any Python object is, so that its own hooks work."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if _kind_of(type(self)) is None:
            return super().__reduce_ex__(protocol)
        return restore, ({"version": VERSION, "object": _encode(self, {})},)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if _kind_of(type(self)) is not None:
            raise _other_release()
        vars(self).update(attributes)


def restore(state: dict[str, Any]) -> Any:
    """Return the object that a state stands for. Pickles name this function, so it cannot move."""
    if state["version"] != VERSION:
        raise _other_release()
    return _decode(state["object"], {})


def _encode(value: Any, memo: dict[int, Any]) -> Any:
    """`memo` keeps what is shared, such as the snapshots of two views, shared."""
    cls = type(value)
    if cls is tuple:
        return tuple([item if type(item) in _SCALARS else _encode(item, memo) for item in value])
    if cls is dict:
        return {"kind": "dict", "items": value}
    if cls is FunctionType:
        return {"kind": kind} if (kind := _kind_of(value)) else value
    if (kind := _kind_of(cls)) is None:
        return value
    if id(value) not in memo:
        attributes = value.__getstate__()
        names = _declared_fields(cls) or [name for name in attributes if not _is_cache(cls, name)]
        fields = {
            name: item if type(item := attributes[name]) in _SCALARS else _encode(item, memo)
            for name in names
        }
        memo[id(value)] = {"kind": kind, "fields": fields}
    return memo[id(value)]


def _decode(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is tuple:
        return tuple([item if type(item) in _SCALARS else _decode(item, memo) for item in value])
    if type(value) is not dict:
        return value
    if (fields := value.get("fields")) is None:
        return value["items"] if value["kind"] == "dict" else _resolve(value["kind"])
    if id(value) not in memo:
        cls = _resolve(value["kind"])
        if (declared := _declared_fields(cls)) and declared != fields.keys():
            raise _other_release()
        memo[id(value)] = instance = object.__new__(cls)
        for name, item in fields.items():
            instance.__dict__[name] = item if type(item) in _SCALARS else _decode(item, memo)
    return memo[id(value)]


def _kind_of(named: Any) -> str | None:
    return _NAMES.get(f"{named.__module__}:{named.__qualname__}")


@functools.cache
def _resolve(kind: str) -> Any:
    if kind not in _PATHS:
        raise _other_release()
    return pkgutil.resolve_name(_PATHS[kind])


def _declared_fields(cls: type) -> KeysView[str]:
    return getattr(cls, "__dataclass_fields__", {}).keys()


def _is_cache(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)


def _other_release() -> ArgumentError:
    return ArgumentError(
        "This pickle holds a Store, Column, Dataset or loader from another release of "
        "featurestore. Workers need the same release as their caller. For a saved file, load it "
        "with the release that made it, and save it again with the store's path and "
        "loader.state_dict() in place of these objects."
    )
