"""Arrays, and containers of them, that stay in their files until they are asked for."""

import abc
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Ragged
from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.formats.limits import array_bytes, check_expansion
from featurestore._sources.problems import damaged

# Gaps between wanted values are read along with them, up to this much at a time.
_SCRATCH_BYTES = 1 << 20
_ALWAYS_WORTH_READING = 32 << 10
# A mean size misleads where long strings follow short ones, so few are read at once.
MOST_UNEVEN_ROWS = 1024
# What a string takes beyond its text, as a Python object and while it is decoded.
STRING_BYTES = 128


class Lazy(abc.ABC):
    """An array whose rows are read in order, from any row on."""

    shape: tuple[int, ...]
    # The memory that a value takes once it is read.
    itemsize: int
    # The names of a structured array's fields.
    fields: Sequence[str] = ()
    # Whether `Ragged` rows are a fixed-shape column, unless the user names it as ragged.
    lists_may_be_regular = False
    # Whether rows differ in size, so that `row_bytes` is only an estimate.
    uneven = False
    # Whether the file implies the column without holding it, as it does an index.
    implied = False
    # Gives each axis's name, if it has one, and the labels along those inside a row.
    axes: Callable[[], Mapping[str, Sequence[Any]]] = dict

    def attributes(self) -> Mapping[str, Any]:
        return {}

    def has_unwritten_values(self) -> bool:
        """Whether the file shows that room was made for values that never came."""
        return False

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
        self._whole, self._name = whole, name
        self.shape, self.itemsize = whole.shape, whole.itemsize

    def attributes(self) -> Mapping[str, Any]:
        return self._whole.attributes()

    def read(self, start: int, stop: int) -> Any:
        return self._whole.read(start, stop)[self._name]

    def load(self) -> Any:
        return self._whole.load()[self._name]


class Held(Lazy):
    """An array that is in memory already."""

    def __init__(self, array: Array) -> None:
        self._array, self.dtype = array, array.dtype
        self.shape, self.itemsize = array.shape, array.itemsize

    def read(self, start: int, stop: int) -> Array:
        return self._array[start:stop]

    def load(self) -> Array:
        return self._array


class Unreadable(Lazy):
    """An entry that is an error to choose, and that does not keep the others from being read."""

    def __init__(self, error: Exception) -> None:
        self.error, self.shape, self.itemsize = error, (0,), 0

    def read(self, start: int, stop: int) -> Any:
        raise self.error


# Yields each entry's name, and a function that opens it.
Scan: TypeAlias = Callable[[], Iterator[tuple[str, Callable[[], Any]]]]


class Entries(Mapping[str, Any]):
    """A container whose entries are opened one at a time, as there may be millions."""

    # Whether the entries are a table's columns.
    is_table = False

    def __init__(self, count: int, scan: Scan, attributes: Mapping[str, Any] | None = None) -> None:
        self._count, self._scan, self._attributes = count, scan, attributes or {}

    @classmethod
    def of(cls, entries: Mapping[str, Any], attributes: Mapping[str, Any]) -> "Entries":
        return _HeldEntries(entries, attributes)

    def attributes(self) -> Mapping[str, Any]:
        return self._attributes

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._scan())

    def __contains__(self, name: object) -> bool:
        return any(name == own for own in self)

    def __getitem__(self, name: str) -> Any:
        for own, open_entry in self._scan():
            if own == name:
                return open_entry()
        raise KeyError(name)

    def items(self) -> Any:
        return ((name, open_entry()) for name, open_entry in self._scan())

    def held_if_few(self, *, by_name: bool = False) -> "Entries":
        """Open every entry now, which finds damage early, unless they are too many for columns."""
        if len(self) > MAX_COLUMNS:
            return self
        held = dict(self.items())
        return Entries.of(dict(sorted(held.items())) if by_name else held, self._attributes)


class _HeldEntries(Entries):
    def __init__(self, entries: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
        self._entries, self._count, self._attributes = entries, len(entries), attributes

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def items(self) -> Any:
        return self._entries.items()


class Span:
    """A range of a file's bytes."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self.size = file, offset, size

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file.seek(self._offset + offset)
        fill(self._file, out)

    def read(self, offset: int, size: int) -> bytearray:
        if offset + size > self.size:
            raise damaged("it ends too early")
        self.read_into(offset, memoryview(out := bytearray(size)))
        return out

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


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Strided(Lazy):
    """Raw values in a span, in any layout. `offset` is in bytes, and `strides` in values.

    They are read rather than mapped: mapped pages count as the process's memory, and a file that
    shrinks under a map kills the process.
    """

    def __init__(
        self,
        span: Span,
        offset: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int],
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        numbers = (offset, *shape, *strides)
        if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise damaged("an array has an impossible layout")
        if dtype.hasobject:
            raise damaged("an array of objects is stored as raw bytes")
        self._span, self._offset, self._dtype, self._convert = span, offset, dtype, convert
        self._strides = tuple(stride * dtype.itemsize for stride in strides)
        self.shape, self.fields = tuple(shape), dtype.names or ()
        self.itemsize = dtype.itemsize if convert is None else dtype.itemsize + 4
        if math.prod(shape) and offset + self._extent(shape) > span.size:
            raise damaged(f"an array of shape {self.shape} runs past the end of its data")
        check_expansion(array_bytes(shape, dtype.itemsize), span.size, "repeating values")

    def read(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[1:])
        return self._values(shape, self._offset + start * self._strides[0], stop == self.shape[0])

    def load(self) -> Array:
        return self._values(self.shape, self._offset, last=True)

    def _values(self, shape: tuple[int, ...], offset: int, last: bool) -> Array:
        out = np.empty(shape, self._dtype)
        if out.nbytes:
            self._gather(out, offset)
        if last:
            self._span.verify()
        if out.dtype == bool:
            np.not_equal(out.view(np.uint8), 0, out=out)
        return out if self._convert is None else self._convert(out)

    def _extent(self, shape: Sequence[int]) -> int:
        reach = sum((n - 1) * stride for n, stride in zip(shape, self._strides, strict=True))
        return reach + self._dtype.itemsize

    def _gather(self, out: Array, offset: int) -> None:
        axes = [axis for axis, n in enumerate(out.shape) if n > 1]
        if out.flags.c_contiguous and all(out.strides[a] == self._strides[a] for a in axes):
            self._span.read_into(offset, out.reshape(-1).view(np.uint8).data)
            return
        extent = self._extent(out.shape)
        if extent <= min(max(8 * out.nbytes, _ALWAYS_WORTH_READING), _SCRATCH_BYTES) or not axes:
            data = self._span.read(offset, extent)
            out[...] = np.ndarray(out.shape, out.dtype, data, strides=self._strides)
            return
        # Halving the axis with the longest stride keeps the reads in the file's order.
        axis = max(axes, key=self._strides.__getitem__)
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        self._gather(out[(*before, slice(half))], offset)
        self._gather(out[(*before, slice(half, None))], offset + half * self._strides[axis])


class Streamed(Lazy):
    """An array that is decoded in runs of rows of its own length, each of them once."""

    _stream: Iterator[Any] | None = None
    _held: Any = ()
    _place = 0

    @abc.abstractmethod
    def runs(self, start: int, rows: int) -> Iterator[Any]:
        """Yield the rows from `start` on, about `rows` at a time, and at least one run."""

    def read(self, start: int, stop: int) -> Any:
        if self._stream is None or start != self._place or start == stop:
            self._stream = self.runs(start, max(stop - start, 1))
            self._held = next(self._stream)
        parts, wanted = [], stop - start
        while len(self._held) < wanted:
            parts += [self._held] * bool(len(self._held))
            wanted -= len(self._held)
            if (run := next(self._stream, None)) is None:
                raise damaged("it has fewer rows than it says")
            self._held = run
        parts.append(self._held[:wanted])
        self._held, self._place = self._held[wanted:], stop
        return parts[0] if len(parts) == 1 else _join(parts)


def _join(parts: list[Any]) -> Any:
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    # Rows that are all empty say nothing of the shape of an item.
    values = [part.values for part in parts if len(part.values)] or [parts[0].values]
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged.from_lengths(np.concatenate(values), lengths)


class Chunked(Streamed):
    """An array of h5py or zarr, read up to the ends of its chunks where memory allows."""

    def __init__(self, array: Any, attributes: Callable[[], Mapping[str, Any]] = dict) -> None:
        self._array, self.shape, self._attributes = array, tuple(array.shape), attributes
        dtype = array.dtype
        self.itemsize = dtype.itemsize + STRING_BYTES * (dtype.kind in "OTSMm")
        self.fields, self.uneven = dtype.names or (), dtype.kind in "OT"

    def attributes(self) -> Mapping[str, Any]:
        return self._attributes()

    @cached_property
    def row_bytes(self) -> int:
        size = math.prod(self.shape[1:]) * self.itemsize
        if not self.uneven or not self.shape or not math.prod(self.shape):
            return size
        first = self._array[: min(self.shape[0], 16)]
        return size + sum(map(sys.getsizeof, first.flat)) // len(first)

    def load(self) -> Any:
        return self._array[:] if self.shape else np.asarray(self._array[()])

    def runs(self, start: int, rows: int) -> Iterator[Any]:
        chunk = self._array.chunks or (1, *self.shape[1:])
        # One chunk is decoded whole in any case. A band of narrow chunks can be far larger.
        fits = max(2 * rows, 2 * math.prod(chunk) // max(math.prod(self.shape[1:]), 1))
        step = max(rows // chunk[0], 1) * chunk[0] if chunk[0] <= fits else rows
        while True:
            stop = min(start - start % step + step, self.shape[0])
            yield self._array[start:stop]
            if (start := stop) == self.shape[0]:
                return
