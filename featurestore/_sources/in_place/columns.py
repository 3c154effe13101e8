"""The columns of a Store in place: pieces of files end to end, or values in memory."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.rows import Array, Indices, Ragged, Rows, bounds_of
from featurestore._errors import SchemaError
from featurestore._format.codecs import Codec
from featurestore._format.schema import BYTES, ArraySpec, ColumnSpec, choose_layout, offsets_name
from featurestore._sources import batching
from featurestore._sources.arrays import Arrays
from featurestore._sources.files import Files
from featurestore._sources.in_place.arrays import FileArray, HeldArray, Stamps
from featurestore._sources.in_place.forms import Address, Form
from featurestore._sources.in_place.survey import Record
from featurestore._write.options import WriteOptions
from featurestore._write.values import convert, data_type_of


class Column(NamedTuple):
    """`arrays` has the values of each of `spec.arrays`."""

    spec: ColumnSpec
    arrays: tuple[FileArray | HeldArray, ...]


def held_column(
    name: str, rows: Rows, options: WriteOptions, bounds: Indices | None = None
) -> Column:
    """With `bounds`, each of the rows is repeated, as in `HeldArray`."""
    if isinstance(rows, Ragged):
        return _with_offsets(held_column(name, rows.values, options), rows.bounds, options)
    data_type = data_type_of(rows)
    repeats = np.ones(len(rows), np.int64) if bounds is None else np.diff(bounds)
    identity = Arrays({name: rows}).digest().encode() + repeats.tobytes()
    spec = _spec(name, identity, data_type, rows.shape[1:], int(repeats.sum()))
    values = convert(rows, spec.dtype, None)
    if spec.is_text:
        sizes = np.fromiter(map(len, values.flat), np.int64, values.size)
        spec = replace(spec, text_bytes=int(sizes @ repeats.repeat(spec.row_items)))
    return Column(ColumnSpec(_laid_out(spec, options)), (HeldArray(values, bounds),))


def file_column(
    name: str,
    files: Files,
    stamps: Stamps,
    records: Sequence[tuple[int, Record]],
    options: WriteOptions,
) -> Column | None:
    """Return a column of some files, or None if only reading it all would give its values."""
    # Files with equal headers share one record, so most of the work is done once for them all.
    distinct: dict[int, tuple[int, Record]] = {}
    for pair in records:
        distinct.setdefault(id(pair[1]), pair)
    if any(record.columns[name] is None for _, record in distinct.values()):
        return None
    # Matrices in a list could as well be batches, so they are ragged only if the user says so.
    is_ragged = name in options.ragged or (files.stacks and _heights_vary(name, distinct.values()))
    forms: dict[Form, int] = {}
    # The first file with each dtype and shape; and each record's pieces, and its rows' lengths.
    kinds: dict[tuple[np.dtype[Any], tuple[int, ...]], int] = {}
    pieces: dict[int, list[tuple[int, int, int]]] = {}
    lengths: dict[int, list[int]] = {}
    first = None
    for index, record in distinct.values():
        pieces[id(record)], lengths[id(record)] = [], []
        for address in record.columns[name] or ():
            if (entries := _entries(address, name in record.single, is_ragged)) is None:
                return None
            form, (count, *shape), offset = entries
            kind = form.value_dtype, tuple(shape)
            first = first or kind
            if is_ragged:
                rows = 1 if name in record.single else address.shape[0]
                lengths[id(record)] += [count // max(rows, 1)] * rows
            if count:
                kinds.setdefault(kind, index)
                pieces[id(record)].append((forms.setdefault(form, len(forms)), offset, count))
    if first is None:
        return None
    dtype, row_shape = next(iter(kinds), first)
    if len({shape for _, shape in kinds}) > 1:
        samples = (
            (files.listing.name(index), {name: _stand_in(shape, is_ragged)})
            for (_, shape), index in kinds.items()
        )
        batching.check_fit(samples, options)
    if not all(_holds_every_value(dtype, other) for other, _ in kinds):
        return None
    rows_of_table = [(index, *piece) for index, record in records for piece in pieces[id(record)]]
    table = np.array(rows_of_table, np.int64).reshape(-1, 4)
    array = FileArray(stamps, tuple(forms), table[:, :3].copy(), bounds_of(table[:, 3]))
    identity = f"{files.fingerprint()} {is_ragged}".encode()
    spec = _laid_out(_spec(name, identity, dtype.name, row_shape, int(array.bounds[-1])), options)
    # A shuffle reads runs of a chunk's rows, which gains nothing past the end of a piece.
    chunk_rows = max([spec.chunk_rows, *(form.chunk_rows for form in forms)])
    itemsizes = np.array([form.dtype.itemsize for form in forms], np.int64)[table[:, 1]]
    spec = replace(
        spec,
        chunk_rows=min(chunk_rows, int(table[:, 3].max(initial=1))),
        stored_bytes=int(itemsizes @ table[:, 3]) * spec.row_items,
    )
    column = Column(ColumnSpec(spec), (array,))
    if not is_ragged:
        return column
    bounds = bounds_of([length for _, record in records for length in lengths[id(record)]])
    return _with_offsets(column, bounds, options)


def _heights_vary(name: str, records: Iterable[tuple[int, Record]]) -> bool:
    """Whether rows are matrices of unequal height. Unequal vectors may be a mix of two models."""
    shapes = {address.shape for _, record in records for address in record.columns[name] or ()}
    tails = {shape[1:] for shape in shapes}
    return len(shapes) > 1 and len(tails) == 1 and () not in tails


def _entries(address: Address, is_one_row: bool, is_ragged: bool) -> Address | None:
    """Return an array with the column's entries on its first axis: rows, or ragged rows' items."""
    if not is_ragged:
        return address.as_one_row() if is_one_row else address
    if len(address.shape) < (1 if is_one_row else 2):
        return None
    if is_one_row:
        return address
    form, (rows, length, *shape), offset = address
    if form.library or (rows > 1 and form.strides[0] != length * form.strides[1]):
        return None
    return Address.raw(form.dtype, (rows * length, *shape), form.strides[1:], offset)


def _stand_in(shape: tuple[int, ...], is_ragged: bool) -> Rows:
    entry: Array = np.broadcast_to(0, (1, *shape))
    return Ragged.from_lengths(entry, [1]) if is_ragged else entry


def _holds_every_value(dtype: np.dtype[Any], other: np.dtype[Any]) -> bool:
    # NumPy calls it safe to round int64 to float64.
    rounds = other.kind in "iu" and other.itemsize == 8 and dtype.kind in "fc"
    return np.can_cast(other, dtype) and not rounds


def _with_offsets(items: Column, bounds: Indices, options: WriteOptions) -> Column:
    offsets = held_column(offsets_name(items.spec.name), bounds[1:], options)
    return Column(ColumnSpec(items.spec.values, offsets.spec.values), items.arrays + offsets.arrays)


def _spec(
    name: str, identity: bytes, data_type: str, row_shape: tuple[int, ...], length: int
) -> ArraySpec:
    if 0 in row_shape:
        raise SchemaError(
            f"Column {name!r} has rows of shape {row_shape}, and a row has at least one value. "
            "Leave it out with key=."
        )
    array_id = hashlib.sha256(ascii(name).encode() + identity).digest()[:16]
    codec = Codec("none", holds_bytes=data_type == BYTES)
    return ArraySpec(name, array_id, data_type, row_shape, 1, 1, codec, length)


def _laid_out(spec: ArraySpec, options: WriteOptions) -> ArraySpec:
    """Give an array the chunks of an uncompressed store, by which reads are planned."""
    chunk_rows, shard_chunks = choose_layout(spec.row_bytes, options.chunk_size)
    return replace(
        spec, chunk_rows=chunk_rows, shard_chunks=shard_chunks, stored_bytes=spec.raw_bytes
    )
