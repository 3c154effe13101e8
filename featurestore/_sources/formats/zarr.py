"""Zarr arrays and groups, of version 2 or 3. An intact feature store is read by our own reader."""

import base64
import functools
import math
import os
from collections.abc import Generator
from typing import Any

import numpy as np

from featurestore._base.rows import Ragged
from featurestore._errors import CorruptStoreError, StoreNotFoundError
from featurestore._format.arrays import OURS, is_marked
from featurestore._format.schema import offsets_name
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._sources.file_errors import FileProblemError, UntrustedError, damaged
from featurestore._sources.formats import anndata, limits, netcdf
from featurestore._sources.formats.lazy import Chunked, Entries, Lazy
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


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    if (view := intact_store(path)) is not None:
        attrs = view.snapshots[0].attrs
        yield Entries(view.columns, lambda name: _Column(view.select([name])), lambda: attrs)
        return
    import zarr

    try:
        # Consolidated metadata is often older than the arrays that it describes.
        root = zarr.open(path, mode="r", use_consolidated=False)
        yield _array(root, trust) if isinstance(root, zarr.Array) else _tree(root, trust)
    except ValueError as error:
        raise FileProblemError(
            f"has metadata that zarr cannot use ({error!s:.300}). If it is not damaged, save it "
            "again with a data type and codecs that zarr knows"
        ) from error


def _attributes(node: Any) -> dict[str, Any]:
    return {name: value for name, value in netcdf.described(node.attrs).items() if name != OURS}


def _tree(group: Any, trust: bool) -> Entries:
    import zarr

    nodes = dict(sorted(group.members()))
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    axes = {name: own for name, array in arrays.items() if (own := _axes(array))}
    safe = {name: own for name, own in arrays.items() if trust or not _has_pickles(own)}
    ragged = {name for name in arrays if _is_ragged(arrays[name]) and offsets_name(name) in arrays}

    def open_entry(name: str) -> Any:
        if name not in arrays:
            entry = anndata.decoded(nodes[name], _tree(nodes[name], trust))
        elif name in ragged:
            entry = _RaggedArray(*(_array(arrays[n], trust) for n in (name, offsets_name(name))))
        else:
            entry = _array(arrays[name], trust)
            if all(axes.get(name, [None])):
                entry.axes = functools.partial(netcdf.labelled_axes, axes[name], safe)
        return anndata.with_genes(name, entry, tree)

    inner = {n for n in nodes if netcdf.labels_an_inner_axis(n, axes)} | {
        *map(offsets_name, ragged)
    }
    tree = Entries((n for n in nodes if n not in inner), open_entry, lambda: _attributes(group))
    return tree


def _is_ragged(array: Any) -> bool:
    return isinstance(ours := array.attrs.get(OURS), dict) and ours.get("kind") == "ragged"


def _axes(array: Any) -> tuple[str, ...]:
    names = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _array(array: Any, trust: bool) -> Lazy:
    # We write every shard, so that plain zarr's fill value can only stand for lost rows.
    if is_marked(array.attrs) and array.shards and (number := _missing_shard(array)) is not None:
        raise FileProblemError(
            f"is missing shard {number} of {array.path!r}. Restore it; or, if its rows really "
            "are zeros, pass dict(zarr.open_group(this_path).arrays()) to fst.write"
        )
    if not trust and _has_pickles(array):
        raise UntrustedError("an array whose chunks are pickles")
    if (size := limits.array_bytes(array.shape, array.dtype.itemsize)) > limits.FREE_BYTES:
        # A chunk that was never written takes no room, so each file counts for what it can hold.
        files = sum(len(names) for *_, names in os.walk(os.path.join(array.store.root, array.path)))
        stored = (files - 1) * math.prod(array.shards or array.chunks) * array.dtype.itemsize
        limits.check_expansion(size, stored, "chunks that were never written")
    if is_marked(array.attrs) or not _axes(array):
        return Chunked(array, lambda: _attributes(array))
    return netcdf.variable(array.path, array, _attributes(array) | _fill_value(array))


def _fill_value(array: Any) -> dict[str, Any]:
    """Return the value that marks a gap, from where xarray keeps it in each version of Zarr."""
    if array.metadata.zarr_format == 3:
        if isinstance(fill := array.attrs.get("_FillValue"), str) and array.dtype.kind == "f":
            return {"_FillValue": np.frombuffer(base64.b64decode(fill), "<f8")[0]}
        return {}
    # Zero is also what zarr chooses by itself, and then it is a value like any other.
    fill = array.fill_value
    scaled = any(key in array.attrs for key in netcdf.SCALING)
    return {"_FillValue": fill} if fill is not None and (fill or scaled) else {}


def _missing_shard(array: Any) -> int | None:
    folder, zeros = os.path.join(array.store.root, array.path, "c"), ["0"] * (array.ndim - 1)
    numbers = range(-(-array.shape[0] // array.shards[0]))
    return next(
        (n for n in numbers if not os.path.exists(os.path.join(folder, str(n), *zeros))), None
    )


def _has_pickles(array: Any) -> bool:
    # In version 3, describing all of the metadata makes zarr warn of some data types.
    if array.metadata.zarr_format == 3:
        return "pickle" in str([codec.to_dict() for codec in array.metadata.codecs])
    metadata = array.metadata.to_dict()
    return "pickle" in str([metadata.get(key) for key in ("filters", "compressor")])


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
