"""How an array lies in its file, as plain values from which any process can read it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array
from featurestore._format.arrays import is_marked
from featurestore._format.schema import NUMBER_TYPES
from featurestore._sources.formats import hdf5
from featurestore._sources.formats.lazy import (
    Chunked,
    Field,
    Strided,
    is_narrow,
    row_major,
    whole_file,
)
from featurestore._sources.paths import Stamp, is_same_file, stamp_of

# Takes a piece's offset, a start and a stop, and the shape of a row.
ReadRows: TypeAlias = Callable[[int, int, int, tuple[int, ...]], Array]

# An array in Fortran order takes a read for each feature, so a run of rows is at least this long.
_PAGE_BYTES = 4096


class ChangedError(Exception):
    """A file is not as it was when the Store was opened."""


@dataclass(frozen=True)
class Form:
    """`dtype` is the file's. Raw values have `strides`; an array of a library has a `name`."""

    dtype: np.dtype[Any]
    strides: tuple[int, ...] = ()
    library: Literal["h5py", "zarr"] | None = None
    name: str = ""
    # The rows that cost no more to read together than one of them does.
    chunk_rows: int = 1
    # Zarr's chunks are files of their own. The stamp of its metadata, then `_zarr_stamps`.
    stamps: bytes = b""
    # Whether each row's values lie end to end, so that the kernel can read them.
    is_dense: bool = False
    # Whether all of a library's array is one row.
    is_one_row: bool = False

    @property
    def value_dtype(self) -> np.dtype[Any]:
        return np.dtype("float32" if is_narrow(self.dtype) else self.dtype.name)


class Address(NamedTuple):
    """An array of numbers in a file. Raw values start at byte `offset`."""

    form: Form
    shape: tuple[int, ...]
    offset: int = 0

    @classmethod
    def raw(
        cls, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> "Address":
        axes = list(zip(shape, strides, row_major(shape, dtype.itemsize), strict=True))
        is_dense = all(stride == dense for size, stride, dense in axes[1:] if size > 1)
        chunk_rows = 1 if is_dense else max(_PAGE_BYTES // (strides[0] or 1), 1)
        return cls(Form(dtype, strides, chunk_rows=chunk_rows, is_dense=is_dense), shape, offset)

    def as_one_row(self) -> "Address":
        form, shape = self.form, (1, *self.shape)
        if form.library:
            return Address(replace(form, chunk_rows=1, is_one_row=True), shape)
        return Address.raw(form.dtype, shape, (_PAGE_BYTES, *form.strides), self.offset)


def address_of(leaf: Any, path: str) -> Address | None:
    """Return where an importer's array lies in this file, if its rows can be read at random."""
    whole = leaf.whole if isinstance(leaf, Field) else leaf
    if not isinstance(whole, Strided | Chunked):
        return None
    dtype, inner = leaf.dtype.subdtype or (leaf.dtype, ())
    if dtype.name not in NUMBER_TYPES and not is_narrow(dtype):
        return None
    if isinstance(whole, Strided):
        if (offset := whole.file_offset()) is None:
            return None
        offset += 0 if leaf is whole else whole.dtype.fields[leaf.name][1]  # type: ignore[index]
        strides = *whole.strides, *row_major(inner, dtype.itemsize)
        return Address.raw(dtype, (*whole.shape, *inner), strides, offset)
    if leaf is not whole or inner:
        return None
    array, shape = whole.array, whole.shape
    # An array of ours is met here only if its store's root is lost, with the count of its rows.
    if is_instance(array, "zarr", "Array") and not is_marked(array.attrs):
        metadata = _zarr_metadata_stamp(os.path.join(path, array.path))
        stamps = np.array([metadata, *_zarr_stamps(array, 0, (*shape, 1)[0])], "<i8").tobytes()
        return Address(Form(dtype, (), "zarr", array.path, (*array.chunks, 1)[0], stamps), shape)
    # A change to another file, from which the dataset takes its values, would go unnoticed.
    if not is_instance(array, "h5py", "Dataset") or not hdf5.lies_in(array, path):
        return None
    if (offset := hdf5.raw_offset(array)) is not None:
        return Address.raw(np.dtype(dtype.str), shape, row_major(shape, dtype.itemsize), offset)
    return Address(
        Form(np.dtype(dtype.str), (), "h5py", array.name, (array.chunks or [1])[0]), shape
    )


@contextlib.contextmanager
def opened(path: str, form: Form, stamp: Stamp) -> Iterator[ReadRows]:
    """Yield the reader of an array that is not dense, and raise ChangedError if the file changes.

    Nothing stays open afterwards, so no handle crosses a fork and no lock keeps a writer out.
    """

    def compare() -> None:
        if not is_same_file(stamp, stamp_of(path)):
            raise ChangedError

    if form.library == "zarr":
        import zarr

        folder = os.path.join(path, form.name)
        # zarr would run the codecs of whatever has taken the array's place.
        if _zarr_metadata_stamp(folder) != int.from_bytes(form.stamps[:8], "little", signed=True):
            raise ChangedError
        array = zarr.open_array(folder, mode="r")
        yield lambda _, start, stop, shape: _zarr_rows(array, form, start, stop)
        return
    compare()
    if form.library == "h5py":
        with hdf5.opened(path) as file:
            dataset = file[form.name]
            yield lambda _, start, stop, shape: _rows(dataset, form, start, stop)
    else:
        with open(path, "rb") as raw:
            span = whole_file(raw)
            yield lambda offset, start, stop, shape: Strided(
                span, offset, form.dtype, (stop, *shape), form.strides
            ).read(start, stop)
    compare()


def _rows(array: Any, form: Form, start: int, stop: int) -> Array:
    return np.asarray(array[()])[np.newaxis] if form.is_one_row else np.asarray(array[start:stop])


def _zarr_rows(array: Any, form: Form, start: int, stop: int) -> Array:
    """Compare the stamps after the read, so that a change during it counts too."""
    first, last = (0, (*array.shape, 1)[0]) if form.is_one_row else (start, stop)
    try:
        return _rows(array, form, start, stop)
    finally:
        known = np.frombuffer(form.stamps, "<i8")[1 + first // _zarr_grid(array)[0] :]
        if (stamps := _zarr_stamps(array, first, last)) != known[: len(stamps)].tolist():
            raise ChangedError


def _zarr_grid(array: Any) -> tuple[int, ...]:
    return array.shards or array.chunks or (1,)


def _zarr_stamps(array: Any, start: int, stop: int) -> list[int]:
    """Return a stamp for each band of files in a range of rows."""
    folder, (rows, *others) = os.path.join(array.store.root, array.path), _zarr_grid(array)
    inner = [range(-(-size // step)) for size, step in zip(array.shape[1:], others, strict=True)]
    bands = (
        itertools.product(*[[band], *inner][: array.ndim])
        for band in range(start // rows, -(-stop // rows))
    )
    return [_stamp(folder, map(array.metadata.encode_chunk_key, chunks)) for chunks in bands]


def _zarr_metadata_stamp(folder: str) -> int:
    return _stamp(folder, ("zarr.json", ".zarray"))


def _stamp(folder: str, keys: Iterable[str]) -> int:
    """Hash some files' sizes and times, and which are missing: zarr reads those as zeros."""
    total = 0
    for key in keys:
        try:
            status = os.stat(os.path.join(folder, key))
            total = hash((total, status.st_size, status.st_mtime_ns))
        except FileNotFoundError:
            total = hash((total,))
    return total
