"""Rows as records: the `packed` and `int8` encodings of `docs/format.md`, in NumPy.

A record holds one row and needs nothing from its neighbours, so rows can be picked, shuffled and
turned into a sparse matrix while they are still packed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, Ragged, bounds_of
from featurestore._format import kernel
from featurestore._format.codecs import FormatError
from featurestore._format.precision import quantize

PACKED, INT8 = "featurestore.packed", "featurestore.int8"

Values: TypeAlias = Literal["same", "bfloat16", "int8"]

# The fields of a record, in order. It has a mask or positions or neither, never both.
_SCALE, _MASK, _POSITIONS, _VALUES = _FIELDS = range(4)
_END = np.dtype("<u4")
# The kernel stores whole vectors, which may reach this far past the last record.
_PACK_SLACK = 32


class _Entries(NamedTuple):
    """The values that records hold, row after row, with each one's place in its row."""

    counts: Indices
    columns: Indices
    values: Array


@dataclass(frozen=True)
class RecordFormat:
    """How rows of `width` values are stored. Only int8 values can do without being `packed`."""

    data_type: str
    width: int
    values: Values
    packed: bool

    def to_json(self) -> dict[str, Any]:
        if self.packed:
            return {"name": PACKED, "configuration": {"values": self.values}}
        return {"name": INT8, "configuration": {}}

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.data_type)

    @cached_property
    def value_bytes(self) -> int:
        return {"same": self.dtype.itemsize, "bfloat16": 2, "int8": 1}[self.values]

    @property
    def scale_bytes(self) -> int:
        return 4 if self.values == "int8" else 0

    @property
    def dense_bytes(self) -> int:
        """The size of a record that holds every value, which is the most that any takes."""
        return self.scale_bytes + self.width * self.value_bytes

    @property
    def _mask_bytes(self) -> int:
        return -(-self.width // 8)

    @property
    def _position(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.width <= 1 << 16 else "<u4")

    def layout(self, chunk_rows: int) -> kernel.Layout:
        encoding = kernel.Encoding.PACKED_RECORDS if self.packed else kernel.Encoding.DENSE_RECORDS
        values = kernel.VALUES.index(self.values)
        return kernel.Layout(encoding, values, self.dtype.itemsize, self.width, chunk_rows)

    def encode_chunks(self, chunks: Array) -> list[Array]:
        """Return what `encode` would for each row of a C-ordered array of flat chunks."""
        if not kernel.in_use:
            return list(map(self.encode, chunks))
        chunk_rows, ends = chunks.shape[1] // self.width, np.zeros(len(chunks) + 1, np.int64)
        most = len(chunks) * chunk_rows * (_END.itemsize + self.dense_bytes)
        out = np.empty(most + _PACK_SLACK, np.uint8)
        kernel.native.pack(self.layout(chunk_rows), chunks.view(np.uint8), out, ends[1:])
        return [out[start:stop] for start, stop in pairwise(ends.tolist())]

    def encode(self, rows: Array) -> Array:
        """Return the bytes of a chunk that holds these C-ordered rows."""
        scales, stored = self._narrowed(rows.reshape(-1, self.width))
        if not self.packed:
            return np.hstack([scales.view(np.uint8), stored.view(np.uint8)]).reshape(-1)
        kept = is_nonzero(stored)
        masks = np.packbits(kept, axis=1, bitorder="little")
        counts = np.bitwise_count(masks).sum(axis=1, dtype=np.int64)
        listed = counts * self._position.itemsize < self._mask_bytes
        heads = np.minimum(counts * self._position.itemsize, self._mask_bytes)
        dense = heads >= (self.width - counts) * self.value_bytes
        listed, masked = listed & ~dense, ~listed & ~dense
        kept[dense], counts[dense] = True, self.width
        sizes = self._field_sizes(counts, masked, listed)
        fields = (
            scales,
            masks[masked],
            (np.flatnonzero(kept[listed]) % self.width).astype(self._position),
            stored if dense.all() else stored.reshape(-1).take(np.flatnonzero(kept)),
        )
        table = np.cumsum(sizes.sum(axis=1)).astype(_END).view(np.uint8)
        body = np.empty(len(table) + sizes.sum(), np.uint8)
        body[: len(table)] = table
        field_of_byte = _field_of_each_byte(sizes)
        for field, content in enumerate(fields):
            if content.size:
                body[len(table) :][field_of_byte == field] = content.reshape(-1).view(np.uint8)
        return body

    def split(self, body: Any, count: int) -> Ragged:
        """Return the records of an uncompressed chunk of `count` rows, as a view of its bytes."""
        data = np.frombuffer(body, np.uint8)
        if not self.packed:
            bounds = np.arange(count + 1) * self.dense_bytes
        elif len(data) >= count * _END.itemsize:
            table, data = data[: count * _END.itemsize], data[count * _END.itemsize :]
            bounds = np.concatenate([np.zeros(1, np.int64), table.view(_END)])
        else:
            raise FormatError("a packed chunk is shorter than its table of rows")
        if bounds[-1] != len(data) or (bounds[1:] < bounds[:-1]).any():
            raise FormatError("a chunk's rows do not add up to its size")
        return Ragged(data, bounds)

    def pick(self, body: memoryview, count: int, rows: Iterable[int]) -> list[bytes]:
        """Return copies of some records of a packed chunk.

        A wide row has a chunk to itself, for which NumPy's calls would cost more than the copy.
        """
        table = count * _END.itemsize
        bounds = [0, *body[:table].cast("I")] if len(body) >= table else [0]
        if table + bounds[-1] != len(body) or bounds != sorted(bounds):
            raise FormatError("a chunk's rows do not add up to its size")
        return [bytes(body[table + bounds[row] : table + bounds[row + 1]]) for row in rows]

    def expand(self, records: Ragged, out: Array) -> None:
        """Write the rows of these records into `out`, which is C-ordered and of their size."""
        rows = out.reshape(-1).view(self.dtype).reshape(len(records), self.width)
        if (records.lengths == self.dense_bytes).all():
            table = records.values.reshape(len(records), self.dense_bytes)
            scales, stored = table[:, : self.scale_bytes], table[:, self.scale_bytes :]
            rows[:] = self._widened(stored, scales.view("<f4"))
            return
        counts, columns, values = self._entries(records)
        columns += np.repeat(np.arange(len(records)) * self.width, counts)
        rows.view(np.uint8)[:] = 0
        rows.reshape(-1)[columns] = values

    def nonzeros(self, records: Ragged) -> tuple[Array, Array, Indices]:
        """Return the `data`, `indices` and `indptr` of these rows as a CSR matrix."""
        if kernel.in_use:
            most, indptr = len(records.values) // self.value_bytes, np.zeros_like(records.bounds)
            data, indices = np.empty(most, self.dtype), np.empty(most, np.int32)
            matrix = data.view(np.uint8), indices, indptr[1:]
            stops = records.bounds[1:]
            if damage := kernel.native.nonzeros(self.layout(1), records.values, stops, *matrix):
                raise FormatError(damage)
            return data[: indptr[-1]], indices[: indptr[-1]], indptr
        counts, columns, values = self._entries(records)
        indptr = bounds_of(counts)
        # A dense record holds its zeros too.
        if (counts == self.width).any():
            kept = np.flatnonzero(is_nonzero(values))
            values, columns, indptr = values[kept], columns[kept], kept.searchsorted(indptr)
        return values, columns.astype(np.int32), indptr

    def _narrowed(self, rows: Array) -> tuple[Array, Array]:
        """Return the scales, which only int8 has, and the values as they are stored."""
        if self.values == "int8":
            return quantize(rows)
        if self.values == "bfloat16":
            rows = (rows.view(np.uint32) >> 16).astype("<u2")
        return np.empty(0, np.float32), rows

    def _widened(self, stored: Array, scales: Array) -> Array:
        """Return the values whose stored bytes lie along the last axis."""
        if self.values == "int8":
            with np.errstate(all="ignore"):
                scaled: Array = stored.view(np.int8) * scales
            return scaled
        if self.values == "bfloat16":
            return (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return stored.view(self.dtype)

    def _field_sizes(self, counts: Indices, masked: Array, listed: Array) -> Indices:
        sizes = np.empty((len(counts), len(_FIELDS)), np.int64)
        sizes[:, _SCALE] = self.scale_bytes
        sizes[:, _MASK] = masked * self._mask_bytes
        sizes[:, _POSITIONS] = listed * counts * self._position.itemsize
        sizes[:, _VALUES] = counts * self.value_bytes
        return sizes

    def _entries(self, records: Ragged) -> _Entries:
        width, value_bytes, mask_bytes = self.width, self.value_bytes, self._mask_bytes
        lengths, position_bytes = records.lengths - self.scale_bytes, self._position.itemsize
        dense = lengths == width * value_bytes
        masked = ~dense & (lengths >= mask_bytes + -(-mask_bytes // position_bytes) * value_bytes)
        listed = ~dense & ~masked
        counts, rest = np.divmod(
            lengths - masked * mask_bytes, value_bytes + listed * position_bytes
        )
        if rest.any() or (lengths < 0).any() or (lengths > width * value_bytes).any():
            raise FormatError("a packed row has an impossible size")
        field_of_byte = _field_of_each_byte(self._field_sizes(counts, masked, listed))

        def read(field: int) -> Array:
            content: Array = records.values[field_of_byte == field]
            return content

        columns = np.empty(counts.sum(), np.int64)
        if dense.any():
            columns[np.repeat(dense, counts)] = np.tile(np.arange(width), dense.sum())
        if masked.any():
            masks = read(_MASK).reshape(-1, mask_bytes)
            columns[np.repeat(masked, counts)] = _set_bits(masks, counts[masked], width)
        if listed.any():
            positions = read(_POSITIONS).view(self._position)
            _check_positions(positions, counts[listed], width)
            columns[np.repeat(listed, counts)] = positions
        scales = np.repeat(read(_SCALE).view("<f4"), counts) if self.scale_bytes else np.empty(0)
        return _Entries(counts, columns, self._widened(read(_VALUES), scales))


def is_nonzero(values: Array) -> Array:
    """Return where any bit of a C-ordered array's values is set, as it is in -0.0 and NaN."""
    words = values.view(f"u{min(values.itemsize, 8)}")
    nonzero: Array = words != 0
    return nonzero[..., ::2] | nonzero[..., 1::2] if values.itemsize == 16 else nonzero


def _field_of_each_byte(sizes: Indices) -> Array:
    return np.repeat(np.tile(np.array(_FIELDS, np.uint8), len(sizes)), sizes.reshape(-1))


def _set_bits(masks: Array, counts: Indices, width: int) -> Indices:
    """Return the places of each mask's set bits, of which there must be `counts`."""
    places = np.flatnonzero(np.unpackbits(masks, axis=1, count=width, bitorder="little").view(bool))
    if len(places) != counts.sum() or (np.bitwise_count(masks).sum(axis=1) != counts).any():
        raise FormatError("a packed row's mask does not match its values")
    places -= np.repeat(np.arange(len(masks)) * width, counts)
    return places


def _check_positions(positions: Array, counts: Indices, width: int) -> None:
    places = positions + np.repeat(np.arange(len(counts)) * width, counts)
    if (positions >= width).any() or (places[1:] <= places[:-1]).any():
        raise FormatError("a packed row's positions are out of order, or past its end")
