"""What netCDF and xarray mean by an array's attributes: scales, offsets, gaps, dates and bools.

xarray does the decoding, and is needed only for arrays that have such attributes.
"""

import contextlib
import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats.lazy import Chunked, Entries, Lazy

SCALING = ("scale_factor", "add_offset")
# What xarray calls a DataArray that has no name.
UNNAMED = "__xarray_dataarray_variable__"
_MOST_LABELS = 100_000
_GAPS = ("_FillValue", "missing_value")
_ENCODING = (*SCALING, *_GAPS, "_Unsigned", "_Encoding", "dtype", "calendar")
# These say how the file is laid out, and nothing of the values.
_STRUCTURE = {
    *("_ARRAY_DIMENSIONS", "coordinates", "_NCProperties", "_nc3_strict", "_Netcdf4Dimid"),
    *("_Netcdf4Coordinates", "CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST"),
    *("encoding-type", "encoding-version", "column-order"),
}


def described(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that are not about the file's own structure."""
    return {name: attributes[name] for name in attributes if name not in _STRUCTURE}


def variable(name: str, array: Any, attributes: Mapping[str, Any]) -> Lazy:
    """Return an array of h5py or zarr with the values that xarray gives for it."""
    given: dict[str, Any] = {
        key: value.decode() if isinstance(value, bytes) else value
        for key, value in described(attributes).items()
    }
    for key in (*SCALING, *_GAPS):
        if isinstance(given.get(key), np.ndarray) and given[key].size == 1:
            given[key] = given[key].flat[0]
    if not array.shape or not _is_encoded(array, given):
        return Chunked(array, lambda: {k: v for k, v in given.items() if k not in _ENCODING})
    decoded = _Decoded(name, array, given)
    return Chunked(decoded, lambda: decoded.attributes)


def _is_encoded(array: Any, attributes: Mapping[str, Any]) -> bool:
    if array.dtype == "S1":
        return len(array.shape) > 1
    if array.dtype.kind not in "iuf":
        return False
    gaps = [np.asarray(attributes[key], float) for key in _GAPS if key in attributes]
    return (
        not all(np.isnan(gap).all() for gap in gaps)
        or any(key in attributes for key in (*SCALING, "_Unsigned", "dtype"))
        or " since " in str(attributes.get("units"))
    )


class _Decoded:
    """An array whose slices xarray decodes."""

    def __init__(self, name: str, array: Any, attributes: Mapping[str, Any]) -> None:
        self._name, self._array, self._encoding = name, array, attributes
        first = self._decode(array[: min(array.shape[0], 1)])
        self.shape, self.dtype = (array.shape[0], *first.shape[1:]), first.dtype
        self.chunks = array.chunks and array.chunks[: len(self.shape)]
        self.attributes = first.attrs

    def __getitem__(self, rows: slice) -> Any:
        raw = self._array[rows]
        values = self._decode(raw).values
        exact = raw.dtype.kind in "iu" and not any(key in self._encoding for key in SCALING)
        if exact and values.dtype.kind == "f" and (abs(values) >= 2**53).any():
            raise FileProblemError(
                f"has integers in {self._name!r} that would be rounded, as its fill value makes it "
                "an array of floats. Save it without a _FillValue"
            )
        return values

    def _decode(self, raw: Array) -> Any:
        xarray = require("xarray", f"Decoding the scale, gaps or dates of {self._name!r}")
        axes = [f"axis_{n}" for n in range(raw.ndim)]
        try:
            return xarray.decode_cf(xarray.Dataset({"v": (axes, raw, self._encoding)}))["v"].load()
        except (ValueError, OverflowError) as error:
            raise FileProblemError(
                f"has attributes on {self._name!r} that xarray cannot apply ({error!s:.200}). "
                "Leave it out with key="
            ) from None


def labels_an_inner_axis(name: str, axes: Mapping[str, Sequence[str]]) -> bool:
    """xarray keeps the labels along an axis in an array of its name. Those are not rows."""
    return tuple(axes.get(name, ())) == (name,) and any(name in own[1:] for own in axes.values())


def labelled_axes(names: Sequence[str], arrays: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    """Return `Lazy.axes`. The labels along an axis are in the array of its name."""
    axes: dict[str, Sequence[Any]] = dict.fromkeys(names, ())
    for name in names[1:]:
        if name in arrays and arrays[name].ndim == 1:
            labels = np.asarray(arrays[name][:_MOST_LABELS]).tolist()
            axes[name] = [label.decode() if isinstance(label, bytes) else label for label in labels]
    return axes


def classic_records(path: str, trust: bool) -> Generator[Any, None, None]:
    """Yield the variables of a netCDF 3 file. Later versions are HDF5."""
    xarray = require("xarray", "Importing netCDF 3")
    with contextlib.closing(xarray.open_dataset(path, engine="scipy", cache=False)) as dataset:
        axes = {name: own.dims for name, own in dataset.variables.items()}
        arrays = {
            name: Chunked(own, own.attrs.copy)
            for name, own in dataset.variables.items()
            if not labels_an_inner_axis(name, axes)
        }
        for name, array in arrays.items():
            array.axes = functools.partial(labelled_axes, axes[name], dataset.variables)
        yield Entries(arrays, arrays.__getitem__, dataset.attrs.copy)
