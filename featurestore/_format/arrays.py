"""Columns to the `zarr.json` documents of their arrays, and back.

Parsing accepts only what the store's own version allows (see `versions.py`). It takes the fields
that vary; `metadata.py` then builds the documents again, and requires them to match.
"""

import math
from typing import Any

import numpy as np

from featurestore._format import limits
from featurestore._format.codecs import Codec, FormatError
from featurestore._format.precision import (
    Precision,
    precision_from_json,
    precision_to_json,
    stored_dtype,
)
from featurestore._format.schema import (
    BYTES,
    TEXT,
    TIME_TYPES,
    ArraySpec,
    ColumnSpec,
    offsets_name,
    without_unit,
)
from featurestore._format.versions import Format, possible_codecs, version_of

OURS = "featurestore"

Document = dict[str, Any]

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# Zarr has registered the type as "bytes", but zarr-python reads that name only from 3.1.4 on.
_ZARR_BYTES = "variable_length_bytes"


def is_marked(attributes: Any) -> bool:
    """Whether a root's or an array's attributes hold our entry, and not just a user's namesake."""
    try:
        keys = attributes[OURS].keys()
    except (LookupError, TypeError, AttributeError):
        return False
    return bool({"version", "checksum"} <= keys or {"version", "id", "kind"} <= keys)


def array_documents(column: ColumnSpec) -> dict[str, Document]:
    """Return the `zarr.json` of each of a column's arrays, by name."""
    name, precision = column.name, precision_to_json(column.precision)
    if column.offsets is None:
        return {name: _array_document(column.values, "row", "fixed", precision)}
    return {
        name: _array_document(column.values, f"{name}_item", "ragged", precision),
        column.offsets.name: _array_document(column.offsets, "row", "offsets", None),
    }


def _array_document(spec: ArraySpec, axis: str, kind: str, precision: Any) -> Document:
    fill = {"O": "", "b": False, "f": 0.0, "c": [0.0, 0.0]}.get(spec.dtype.kind, 0)
    sharding = {
        "chunk_shape": [spec.chunk_rows, *spec.row_shape],
        "codecs": _chunk_codecs(spec.data_type, spec.codec),
        "index_codecs": [_LITTLE_ENDIAN, _CRC],
        "index_location": "end",
    }
    ours = {"version": version_of(spec), "id": spec.id.hex(), "kind": kind, "precision": precision}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [spec.length, *spec.row_shape],
        "data_type": _data_type_to_json(spec.data_type),
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [spec.shard_rows, *spec.row_shape]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": [axis, *(f"{spec.name}_{i + 1}" for i in range(len(spec.row_shape)))],
        "attributes": {OURS: ours},
    }


def _data_type_to_json(data_type: str) -> Any:
    if (kind := without_unit(data_type)) not in TIME_TYPES:
        return _ZARR_BYTES if data_type == BYTES else data_type
    unit, scale = np.datetime_data(data_type)
    return {"name": f"numpy.{kind}", "configuration": {"unit": unit, "scale_factor": scale}}


def _data_type_from_json(value: Any) -> str:
    if isinstance(value, str):
        return BYTES if value == _ZARR_BYTES else value
    kind, unit = value["name"].removeprefix("numpy."), value["configuration"]["unit"]
    scale = within(value["configuration"]["scale_factor"], 1, 2**31 - 1, "a unit's factor")
    return f"{kind}[{scale if scale > 1 else ''}{unit}]"


def _chunk_codecs(data_type: str, codec: Codec) -> list[Document]:
    if codec.records is not None:
        return [codec.records.to_json(), *codec.to_json(1), _CRC]
    if data_type in (TEXT, BYTES):
        name = "vlen-utf8" if data_type == TEXT else "vlen-bytes"
        return [{"name": name, "configuration": {}}, *codec.to_json(1), _CRC]
    itemsize = np.dtype(data_type).itemsize
    return [_LITTLE_ENDIAN if itemsize > 1 else {"name": "bytes"}, *codec.to_json(itemsize), _CRC]


def describes(document: Any, expected: Document) -> bool:
    """Whether an array's own `zarr.json` is the expected one. A writer may have it further on."""
    try:
        rows, *row_shape = document["shape"]
        same = all(document[key] == value for key, value in expected.items() if key != "shape")
        return bool(same and rows >= expected["shape"][0] and row_shape == expected["shape"][1:])
    except (LookupError, TypeError, ValueError):
        return False


def parse_column(known: Format, name: str, documents: Document, records: Document) -> ColumnSpec:
    ours = documents[name]["attributes"][OURS]
    precision = precision_from_json(ours["precision"])
    values, offsets = _parse_array(known, name, documents[name], records[name], precision), None
    if values.codec.records and values.dtype != stored_dtype(values.dtype, precision):
        raise ValueError("records are widened to the dtype of their precision")
    if ours["kind"] == "ragged":
        other = offsets_name(name)
        offsets = _parse_array(known, other, documents[other], records[other], None)
        if offsets.data_type != "int64" or offsets.row_shape:
            raise ValueError("offsets are one int64 a row")
    return ColumnSpec(values, offsets, precision)


def _parse_array(
    known: Format, name: str, document: Document, record: Document, precision: Precision
) -> ArraySpec:
    data_type = _data_type_from_json(document["data_type"])
    sharding = document["codecs"][0]["configuration"]
    if not known.has_type(data_type):
        raise FormatError(f"array {name!r:.80} has the unknown data type {data_type!r:.80}")
    length, *row_shape = document["shape"]
    within(len(row_shape), 0, limits.MAX_ROW_DIMENSIONS, "the number of dimensions")
    chunk_shape = [sharding["chunk_shape"][0], *row_shape]
    items = math.prod(within(size, 1, limits.MAX_CHUNK_BYTES, "an axis") for size in chunk_shape)
    itemsize = 64 if data_type in (TEXT, BYTES) else np.dtype(data_type).itemsize
    within(items * itemsize, 1, limits.MAX_CHUNK_BYTES, "the size of a chunk")
    allowed = filter(known.has_codec, possible_codecs(data_type, tuple(row_shape), precision))
    codec = next((c for c in allowed if _chunk_codecs(data_type, c) == sharding["codecs"]), None)
    if codec is None:
        raise FormatError(
            f"array {name!r:.80} has an unknown codec chain, {sharding['codecs']!r:.300}. If a "
            "newer release wrote the store, upgrade featurestore"
        )
    shard_chunks = document["chunk_grid"]["configuration"]["chunk_shape"][0] // chunk_shape[0]
    authors = tuple(
        (within(shard, 0, limits.MAX_ROWS), int(author, 16)) for shard, author in record["authors"]
    )
    spec = ArraySpec(
        name,
        bytes.fromhex(document["attributes"][OURS]["id"]),
        data_type,
        tuple(row_shape),
        chunk_shape[0],
        within(shard_chunks, 1, limits.MAX_SHARD_CHUNKS, "the number of chunks in a shard"),
        codec,
        within(length, 0, limits.MAX_ROWS, "the number of rows"),
        authors,
        within(record["stored_bytes"], 0, 2**63),
        within(record["text_bytes"], 0, 2**63),
    )
    within(len(spec.id), 16, 16, "the length of an array's id")
    if length and (not authors or authors[0][0] != 0):
        raise ValueError("every shard has an author")
    # Each shard ends in an index, so the rows that a store claims are bounded by its size.
    if spec.shard_count * spec.index_bytes > spec.stored_bytes:
        raise FormatError(f"array {name!r:.80} claims more rows than its size on disk could hold")
    return spec


def within(value: Any, low: int, high: int, what: str = "a count") -> int:
    if type(value) is not int or not low <= value <= high:
        raise FormatError(f"{what} is {value!r:.40}, outside the limits of {low} to {high:,}")
    return value
