"""Arrays, and containers of them, that stay in their files until they are asked for."""

import abc
import functools
import io
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array
from featurestore._sources.file_errors import damaged
from featurestore._sources.formats.limits import array_bytes, check_expansion, checked_shape

# Gaps between wanted values are read along with them, up to this much at a time.
_SCRATCH_BYTES = 1 << 20
_ALWAYS_WORTH_READING = 32 << 10
# A mean size misleads where long strings follow short ones, so few are read at once.
MOST_UNEVEN_ROWS = 1024
# What a string takes beyond its text, as a Python object and while it is decoded.
STRING_BYTES = 128

Attributes: TypeAlias = Callable[[], Mapping[str, Any]]


class Lazy(abc.ABC):
    """An array whose rows are read in order, from any row on."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] = np.dtype(object)
    # The memory that a value takes once it is read.
    itemsize: int
    # Whether rows differ in size, so that `row_bytes` is only an estimate.
    uneven = False
    # Gives each axis's name, if it has one, and the labels along those inside a row.
    axes: Callable[[], Mapping[str, Sequence[Any]]] = dict
    attributes: Attributes = dict

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.itemsize

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Return rows. Any checksum is verified before the last row is handed over."""

    def load(self) -> Any:
        return self.read(0, self.shape[0])


class Field(Lazy):
    """One field of a structured array."""

    def __init__(self, whole: Lazy, name: str) -> None:
        self.whole, self.name, self.dtype = whole, name, whole.dtype[name]
        self.shape, self.itemsize, self.attributes = whole.shape, whole.itemsize, whole.attributes

    def read(self, start: int, stop: int) -> Any:
        return self.whole.read(start, stop)[self.name]

    def load(self) -> Any:
        return self.whole.load()[self.name]


class Held(Lazy):
    """An array that is in memory already."""

    def __init__(self, array: Array) -> None:
        self._array, self.dtype = array, array.dtype
        self.shape, self.itemsize = array.shape, array.itemsize

    def read(self, start: int, stop: int) -> Array:
        return self._array[start:stop]

    def load(self) -> Array:
        return self._array


class Entries(Mapping[str, Any]):
    """A container that opens an entry when it is asked for.

    So there may be millions, and one that cannot be read does not keep `key=` from the others.
    """

    def __init__(
        self, names: Iterable[str], open_entry: Callable[[str], Any], attributes: Attributes = dict
    ) -> None:
        self._names, self._open, self.attributes = dict.fromkeys(names), open_entry, attributes

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._open(name)


class SmallFile(io.BytesIO):
    """All of a file's bytes, read with one call."""


class Span:
    """A range of a file's bytes."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def read_into(self, offset: int, out: memoryview) -> None:
        self.file.seek(self.offset + offset)
        fill(self.file, out)

    def read(self, offset: int, size: int) -> bytearray:
        if offset + size > self.size:
            raise damaged("it ends too early")
        self.read_into(offset, memoryview(out := bytearray(size)))
        return out

    def file_offset(self) -> int | None:
        """Return where the bytes start on disk, unless they are compressed or inside a pickle."""
        return self.offset if isinstance(self.file, SmallFile | io.BufferedReader) else None

    def verify(self) -> None:
        """Check the bytes against their checksum, if they have one."""


def fill(file: Any, out: memoryview) -> None:
    if file.readinto(out) != len(out):
        raise damaged("it ends too early")


def whole_file(file: BinaryIO) -> Span:
    place = file.tell()
    size = file.seek(0, 2)
    file.seek(place)
    return Span(file, 0, size)


def row_major(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.cache
def named_dtype(name: str) -> np.dtype[Any]:
    """Return the little-endian dtype that torch calls by this name."""
    if "float8" not in name and name != "bfloat16":
        return np.dtype(name).newbyteorder("<")
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether this is bfloat16 or a float8, which NumPy itself lacks."""
    return dtype.type.__module__ == "ml_dtypes"


def decoded(raw: Array) -> Array:
    """Return the values that a file's stand for. `raw` is used up."""
    if raw.dtype.kind == "b":
        np.not_equal(raw.view(np.uint8), 0, out=raw)
    return raw.astype(np.float32) if is_narrow(raw.dtype) else raw


class Strided(Lazy):
    """Raw values in a span, as a header describes them. `offset` and `strides` are in bytes.

    Making one reads no values. They are read rather than mapped: mapped pages count as the
    process's memory, and a file that shrinks under a map kills the process.
    """

    def __init__(
        self,
        span: Span,
        offset: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self.span, self.offset, self.dtype = span, offset, dtype
        self.shape, self.strides = checked_shape(shape), checked_shape(strides)
        self.itemsize = dtype.itemsize + 4 * is_narrow(dtype)
        if dtype.hasobject or offset < 0 or len(shape) != len(strides):
            raise damaged("an array has an impossible layout")
        if math.prod(shape) and offset + self._extent(shape) > span.size:
            raise damaged(f"an array of shape {self.shape} runs past the end of its data")
        check_expansion(array_bytes(shape, dtype.itemsize), span.size, "repeating values")

    def read(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[1:])
        return self._values(shape, self.offset + start * self.strides[0], stop == self.shape[0])

    def load(self) -> Array:
        return self._values(self.shape, self.offset, last=True)

    def file_offset(self) -> int | None:
        """Return where the values start on disk, if `decoded` is all that they need."""
        start = self.span.file_offset()
        return None if start is None else start + self.offset

    def _values(self, shape: tuple[int, ...], offset: int, last: bool) -> Array:
        out = np.empty(shape, self.dtype)
        if out.nbytes:
            self._gather(out, offset)
        if last:
            self.span.verify()
        return self._decoded(out)

    def _decoded(self, raw: Array) -> Array:
        return decoded(raw)

    def _extent(self, shape: Sequence[int]) -> int:
        return sum(map(operator.mul, shape, self.strides)) - sum(self.strides) + self.dtype.itemsize

    def _gather(self, out: Array, offset: int) -> None:
        axes = [axis for axis, n in enumerate(out.shape) if n > 1]
        if out.flags.c_contiguous and all(out.strides[a] == self.strides[a] for a in axes):
            self.span.read_into(offset, out.reshape(-1).view(np.uint8).data)
            return
        extent = self._extent(out.shape)
        if extent <= min(max(8 * out.nbytes, _ALWAYS_WORTH_READING), _SCRATCH_BYTES) or not axes:
            data = self.span.read(offset, extent)
            out[...] = np.ndarray(out.shape, out.dtype, data, strides=self.strides)
            return
        # Halving the axis with the longest stride keeps the reads in the file's order.
        axis = max(axes, key=self.strides.__getitem__)
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        self._gather(out[(*before, slice(half))], offset)
        self._gather(out[(*before, slice(half, None))], offset + half * self.strides[axis])


class Chunked(Lazy):
    """An array of h5py, zarr or xarray. Reads go on to a chunk's end, so it is decoded once."""

    def __init__(self, array: Any, attributes: Attributes = dict) -> None:
        self.array, self.attributes = array, attributes
        self.shape, self.dtype = tuple(array.shape), array.dtype
        self.itemsize = self.dtype.itemsize + STRING_BYTES * (self.dtype.kind in "OTSMm")
        self.uneven = self.dtype.kind in "OT"
        # The rows from `_next` on that were read ahead.
        self._ahead: Any = ()
        self._next = 0

    @cached_property
    def row_bytes(self) -> int:
        size = math.prod(self.shape[1:]) * self.itemsize
        if not self.uneven or not self.shape or not math.prod(self.shape):
            return size
        first = np.asarray(self.array[: min(self.shape[0], 16)])
        return size + sum(map(sys.getsizeof, first.flat)) // len(first)

    def load(self) -> Any:
        return np.asarray(self.array[slice(None) if self.shape else ()])

    def read(self, start: int, stop: int) -> Any:
        held, count = self._ahead if start == self._next else (), stop - start
        if len(held) < max(count, 1):
            chunk = self.array.chunks or (1, *self.shape[1:])
            # One chunk is decoded whole in any case. A band of narrow chunks can be far larger.
            fits = max(2 * count, 2 * math.prod(chunk) // max(math.prod(self.shape[1:]), 1))
            end = min(stop + (-stop % chunk[0] if chunk[0] <= fits else 0), self.shape[0])
            fresh = np.asarray(self.array[start + len(held) : end])
            held = np.concatenate([held, fresh]) if len(held) else fresh
        self._ahead, self._next = held[count:] if len(held) > count else (), stop
        return held[:count]
