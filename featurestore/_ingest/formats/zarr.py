"""Zarr arrays and groups, of version 2 or 3. An intact feature store is read by our own reader."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from featurestore._base.rows import Ragged
from featurestore._errors import ArgumentError, CorruptStoreError, StoreNotFoundError
from featurestore._format.metadata import OURS, ROOT_KEY, check_attrs
from featurestore._format.schema import offsets_name
from featurestore._ingest.formats.lazy import Chunked, Lazy, Unreadable
from featurestore._ingest.problems import FileProblemError, UntrustedError, damaged
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._storage.local import LocalStorage
from featurestore._write.recover import survey


def intact_store(path: str) -> View | None:
    """Return the feature store at a path, unless there is none or another tool has written to it.

    A damaged store counts as intact, so our reader reports what plain zarr would read as zeros.
    """
    try:
        snapshot = open_snapshot(path)
        survey(LocalStorage.at(snapshot.location), snapshot)
    except (StoreNotFoundError, CorruptStoreError):
        return None
    return View.of(snapshot)


def record(path: str, trust: bool) -> Any:
    if (view := intact_store(path)) is not None:
        return {name: _Column(view.select([name])) for name in view.columns}
    import zarr

    try:
        if _is_array(path):
            return _array(zarr.open_array(path, mode="r"), trust)
        # Consolidated metadata is often older than the arrays that it describes.
        return _tree(zarr.open_group(path, mode="r", use_consolidated=False), trust)
    except ValueError as error:
        raise FileProblemError(
            f"has metadata that zarr cannot use ({error!s:.300}). If it is not damaged, save it "
            "again with a data type and codecs that zarr knows"
        ) from error


def _is_array(path: str) -> bool:
    if not os.path.exists(root := os.path.join(path, ROOT_KEY)):
        return os.path.exists(os.path.join(path, ".zarray"))
    with open(root, "rb") as file:
        return bool(json.load(file)["node_type"] == "array")


def attributes(path: str) -> dict[str, Any]:
    """Return those of a node's attributes that a store can keep."""
    import zarr

    kept: dict[str, Any] = {}
    for name, value in zarr.open(path, mode="r").attrs.items():
        with contextlib.suppress(ArgumentError):
            kept |= check_attrs({name: value})
    return kept


def _tree(group: Any, trust: bool) -> dict[str, Any]:
    import zarr

    nodes = dict(sorted(group.members()))
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    # xarray keeps the labels along each axis as an array of the axis's name. Those are not rows.
    inner_axes = {axis for array in arrays.values() for axis in _axes(array)[1:]}
    tree: dict[str, Any] = {
        name: _array(node, trust) if name in arrays else _tree(node, trust)
        for name, node in nodes.items()
        if not (name in inner_axes and name in arrays and _axes(node) == (name,))
    }
    for name, array in arrays.items():
        ours = array.attrs.get(OURS)
        if isinstance(ours, dict) and ours.get("kind") == "ragged" and offsets_name(name) in tree:
            tree[name] = _RaggedArray(tree[name], tree.pop(offsets_name(name)))
    return tree


def _axes(array: Any) -> tuple[str, ...]:
    names = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _array(array: Any, trust: bool) -> Lazy:
    # We write every shard, so that plain zarr's fill value can only stand for lost rows.
    if OURS in array.attrs and array.shards and (number := _missing_shard(array)) is not None:
        return Unreadable(
            FileProblemError(
                f"is missing shard {number} of {array.path!r}. Restore it; or, if its rows really "
                "are zeros, pass dict(zarr.open_group(this_path).arrays()) to fst.write"
            )
        )
    if not trust and any("pickle" in name for name in _codec_names(array.metadata.to_dict())):
        return Unreadable(UntrustedError("an array whose chunks are pickles"))
    return Chunked(array)


def _missing_shard(array: Any) -> int | None:
    folder, zeros = os.path.join(array.store.root, array.path, "c"), ["0"] * (array.ndim - 1)
    numbers = range(-(-array.shape[0] // array.shards[0]))
    return next(
        (n for n in numbers if not os.path.exists(os.path.join(folder, str(n), *zeros))), None
    )


def _codec_names(document: Any) -> Iterator[str]:
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        if key in ("id", "name") and isinstance(value, str):
            yield value
        elif key != "attributes" and isinstance(value, dict | list | tuple):
            yield from _codec_names(value)


class _Column(Lazy):
    def __init__(self, view: View) -> None:
        self._view, self.shape, self.itemsize = view, (len(view),), view.row_bytes()

    def read(self, start: int, stop: int) -> Any:
        return read(self._view.take(slice(start, stop)))[self._view.columns[0]]


class _RaggedArray(Lazy):
    """A ragged column of a store that another tool has written to."""

    def __init__(self, values: Lazy, ends: Lazy) -> None:
        self._values, self._ends, self.shape = values, ends, ends.shape
        self.itemsize = 8 + values.row_bytes * values.shape[0] // max(ends.shape[0], 1)

    def read(self, start: int, stop: int) -> Ragged:
        bounds = self._ends.read(start - 1, stop) if start else np.r_[0, self._ends.read(0, stop)]
        if (np.diff(bounds) < 0).any() or bounds[-1] > self._values.shape[0]:
            raise damaged("the offsets of a ragged column do not fit its values")
        if stop == self.shape[0] and bounds[-1] < self._values.shape[0]:
            raise FileProblemError(
                "has a ragged column with values past its last offset. Append their offsets, or "
                "leave the column out with key="
            )
        return Ragged(self._values.read(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])
