"""Snapshots to `zarr.json` documents and back.

The documents are built here and not by zarr, so that a new release of zarr cannot change the
format. Parsing takes the fields that vary, builds the document again, and requires it to match.
It accepts only what the store's own version allows (see `versions.py`).
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size
from featurestore._base.checksums import crc32c
from featurestore._errors import ArgumentError, CorruptStoreError, SchemaError, StoreNotFoundError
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
    refuse_unsafe_names,
    without_unit,
)
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._format.versions import FORMATS, Format, possible_codecs, version_of
from featurestore._storage.base import Storage, explain_failures

# The newest version. A store is written in the oldest that can hold it.
VERSION = max(FORMATS)
ROOT_KEY = "zarr.json"
OURS = "featurestore"
_PROVENANCE = "featurestore_provenance"

Document = dict[str, Any]

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# zarr-python 3.1.0 knows the type only by this name, and not yet as "bytes".
_ZARR_BYTES = "variable_length_bytes"
IMPORT_ADVICE = "To use its data, import it into a new store: fst.write(new_path, this_path)."


def check_attrs(attrs: Mapping[str, Any]) -> Document:
    """Return a copy of a user's attributes as JSON will give them back."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"{type(value).__name__} is not a JSON type")

    if not isinstance(attrs, Mapping) or OURS in attrs:
        raise ArgumentError(f"attrs must be a dict without the key {OURS!r}, which is reserved.")
    _refuse_runaway(attrs)
    try:
        text = json.dumps(dict(attrs), allow_nan=False, default=plain, indent=1)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"attrs must be strict JSON (text, finite numbers, lists and dicts): {error}."
        ) from error
    if len(text) > limits.MAX_ATTRS_BYTES:
        raise ArgumentError(
            f"attrs take {format_size(len(text))}, over the limit of "
            f"{format_size(limits.MAX_ATTRS_BYTES)}. Keep data of that size in a column."
        )
    copy: Document = json.loads(text)
    return copy


def _refuse_runaway(attrs: Mapping[str, Any]) -> None:
    """Refuse attributes that nest or repeat past the limits, before spelling them out as JSON."""
    room = limits.MAX_ATTRS_BYTES

    def visit(value: Any, depth: int) -> None:
        nonlocal room
        # Each value takes at least a line, which is indented by its depth.
        room -= 1 + depth + (len(value) if isinstance(value, str) else 0)
        if isinstance(value, np.ndarray):
            room -= value.size
        if room < 0:
            raise ArgumentError(
                f"attrs are over the limit of {format_size(limits.MAX_ATTRS_BYTES)}. Keep data of "
                "that size in a column."
            )
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.reshape(-1).tolist()
        if isinstance(value, dict | list | tuple):
            if depth > limits.MAX_ATTRS_DEPTH:
                raise ArgumentError(
                    f"attrs are nested deeper than the limit of {limits.MAX_ATTRS_DEPTH} levels, "
                    "or hold themselves. Flatten them."
                )
            for item in value.values() if isinstance(value, dict) else value:
                visit(item, depth + 1)

    visit(dict(attrs), 0)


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
    scale = _within(value["configuration"]["scale_factor"], 1, 2**31 - 1, "a unit's factor")
    return f"{kind}[{scale if scale > 1 else ''}{unit}]"


def _chunk_codecs(data_type: str, codec: Codec) -> list[Document]:
    if codec.records is not None:
        return [codec.records.to_json(), *codec.to_json(1), _CRC]
    if data_type in (TEXT, BYTES):
        name = "vlen-utf8" if data_type == TEXT else "vlen-bytes"
        return [{"name": name, "configuration": {}}, *codec.to_json(1), _CRC]
    itemsize = np.dtype(data_type).itemsize
    return [_LITTLE_ENDIAN if itemsize > 1 else {"name": "bytes"}, *codec.to_json(itemsize), _CRC]


def describes(found: Any, expected: Document) -> bool:
    """Whether an array's own `zarr.json` is the expected one. A writer may have it further on."""
    try:
        rows, *row_shape = found["shape"]
        same = all(found[key] == value for key, value in expected.items() if key != "shape")
        return bool(same and rows >= expected["shape"][0] and row_shape == expected["shape"][1:])
    except (LookupError, TypeError, ValueError):
        return False


def _all_documents(snapshot: Snapshot) -> dict[str, Document]:
    return {
        name: document
        for column in snapshot.columns
        for name, document in array_documents(column).items()
    }


def _our_attributes(snapshot: Snapshot, documents: dict[str, Document]) -> Document:
    origin = snapshot.origin
    ours = {
        "version": version_of(*snapshot.arrays),
        "rows": snapshot.rows,
        "complete": snapshot.complete,
        "columns": [column.name for column in snapshot.columns],
        "arrays": {
            array.name: {
                "stored_bytes": array.stored_bytes,
                "text_bytes": array.text_bytes,
                "authors": [[shard, f"{author:016x}"] for shard, author in array.authors],
            }
            for array in snapshot.arrays
        },
        "source": origin and {**asdict(origin), "columns": list(origin.columns)},
    }
    canonical = json.dumps([ours, documents], sort_keys=True, separators=(",", ":"))
    return {**ours, "checksum": f"{crc32c(canonical.encode()):08x}"}


def encode_document(document: Document) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode()


def encode_root(snapshot: Snapshot) -> bytes:
    documents = _all_documents(snapshot)
    consolidated: Document = {"kind": "inline", "must_understand": False, "metadata": documents}
    # Version 1 takes no new key of ours in `attributes`, and any other key there is the user's.
    if made := {a.id.hex(): json.loads(a.provenance) for a in snapshot.arrays if a.provenance}:
        consolidated[_PROVENANCE] = made
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**snapshot.attrs, OURS: _our_attributes(snapshot, documents)},
        "consolidated_metadata": consolidated,
    }
    try:
        data = encode_document(root)
    except ValueError:
        raise SchemaError(
            f"{snapshot.location}: another tool has put NaN or infinity into the store's attrs, "
            "which must be strict JSON. Give those keys other values with attrs=."
        ) from None
    if len(data) > limits.MAX_ROOT_BYTES:
        raise SchemaError(
            f"{snapshot.location}: the metadata would pass the limit of "
            f"{format_size(limits.MAX_ROOT_BYTES)}. Use fewer columns or smaller attrs."
        )
    return data


def read_document(storage: Storage, key: str) -> Any:
    """Return the JSON at a key. Raise FileNotFoundError if it is absent, else FormatError."""
    try:
        blob = storage.open(key)
        try:
            data, size = blob.tail(1 << 16)
            if size > limits.MAX_ROOT_BYTES:
                raise FormatError(f"it is over the limit of {format_size(limits.MAX_ROOT_BYTES)}")
            return json.loads(data if size == len(data) else blob.read(0, size))
        finally:
            blob.close()
    except (NotADirectoryError, IsADirectoryError) as error:
        raise FileNotFoundError(key) from error
    except (ValueError, RecursionError, EOFError) as error:
        raise FormatError("it is not valid JSON") from error


def load_snapshot(storage: Storage) -> Snapshot:
    """Read a store's root. Raise StoreNotFoundError if there is none, or another tool's."""
    location = storage.location
    try:
        with explain_failures(location, f"read {ROOT_KEY}"):
            try:
                root = read_document(storage, ROOT_KEY)
            except FileNotFoundError:
                raise StoreNotFoundError(
                    f"There is no feature store at {location}: it has no {ROOT_KEY}. Check the "
                    "path, or create a store with fst.write."
                ) from None
        if isinstance(root, dict) and "zarr_format" in root and not _was_ours(root):
            raise StoreNotFoundError(
                f"{location} is Zarr data, but not a feature store. {IMPORT_ADVICE}"
            )
        return _parse_root(storage, root)
    except FormatError as error:
        raise CorruptStoreError(f"{location}: cannot use {ROOT_KEY}: {error}.") from error


def our_marks(document: Any) -> Document | None:
    """Return what we put in a root's or an array's attributes, but not a user's namesake."""
    try:
        marks = document["attributes"][OURS]
        ours = {"version", "checksum"} <= marks.keys() or {"version", "id", "kind"} <= marks.keys()
    except (LookupError, TypeError, AttributeError):
        return None
    return dict(marks) if ours else None


def _was_ours(root: Document) -> bool:
    """Whether we wrote a document. Where damage has hit a root's marks, its arrays' still tell."""
    try:
        arrays = [
            document
            for name, document in root["consolidated_metadata"]["metadata"].items()
            # A group of the user's may hold whole stores.
            if "/" not in name and document["node_type"] == "array"
        ]
    except (LookupError, TypeError, AttributeError):
        arrays = []
    return any(map(our_marks, [root, *arrays]))


def _parse_root(storage: Storage, root: Any) -> Snapshot:
    remedy = (
        "it is damaged, or another tool has written to the store. Restore it from a backup; or, "
        "if plain zarr reads the store, import it with fst.write(new_path, this_path)"
    )
    try:
        if root["node_type"] == "array":
            raise StoreNotFoundError(
                f"{storage.location} is one array of a feature store. Open the folder above it, "
                "and take the column by name."
            )
        attrs = dict(root["attributes"])
        ours = attrs.pop(OURS)
        if ours["version"] > VERSION:
            raise FormatError(
                f"it has format version {ours['version']}, and this release reads up to version "
                f"{VERSION}. Upgrade featurestore"
            )
        known = FORMATS[ours["version"]]
        names, source = ours["columns"], ours["source"]
        _within(len(names), 0, limits.MAX_COLUMNS, "the number of columns")
        documents = root["consolidated_metadata"]["metadata"]
        snapshot = Snapshot(
            storage,
            tuple(_parse_column(known, name, documents, ours["arrays"]) for name in names),
            complete=ours["complete"] is True,
            attrs=attrs,
            origin=None
            if source is None
            else Origin(
                str(source["fingerprint"]),
                _within(source["first_row"], 0, ours["rows"]),
                tuple(map(str, source["columns"])),
            ),
        )
        refuse_unsafe_names([array.name for array in snapshot.arrays], storage.location)
        if version_of(*snapshot.arrays) != known.version:
            raise FormatError(
                f"it claims format version {known.version}, but uses nothing that this release "
                "knows of that version. Upgrade featurestore, if a newer release wrote it. "
                f"Otherwise {remedy}"
            )
        rebuilt = _all_documents(snapshot)
        if (
            ours != _our_attributes(snapshot, rebuilt)
            or any(column.rows != snapshot.rows for column in snapshot.columns)
            or any(documents[n][key] != doc[key] for n, doc in rebuilt.items() for key in doc)
        ):
            raise FormatError(f"it fails its checksum, so {remedy}")
        made = root["consolidated_metadata"].get(_PROVENANCE, {})
        return snapshot.with_provenance(
            {column.name: made.get(column.values.id.hex()) for column in snapshot.columns}
        )
    except StoreNotFoundError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(remedy) from error


def _parse_column(known: Format, name: str, documents: Document, records: Document) -> ColumnSpec:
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


def _parse_codec(
    known: Format, data_type: str, row_shape: tuple[int, ...], precision: Precision, chain: Any
) -> Codec | None:
    for codec in possible_codecs(data_type, row_shape, precision):
        if known.has_codec(codec) and _chunk_codecs(data_type, codec) == chain:
            return codec
    return None


def _parse_array(
    known: Format, name: str, document: Document, record: Document, precision: Precision
) -> ArraySpec:
    data_type = _data_type_from_json(document["data_type"])
    sharding = document["codecs"][0]["configuration"]
    if not known.has_type(data_type):
        raise FormatError(f"array {name!r:.80} has the unknown data type {data_type!r:.80}")
    length, *row_shape = document["shape"]
    _within(len(row_shape), 0, limits.MAX_ROW_DIMENSIONS, "the number of dimensions")
    chunk_shape = [sharding["chunk_shape"][0], *row_shape]
    items = math.prod(_within(size, 1, limits.MAX_CHUNK_BYTES, "an axis") for size in chunk_shape)
    itemsize = 64 if data_type in (TEXT, BYTES) else np.dtype(data_type).itemsize
    _within(items * itemsize, 1, limits.MAX_CHUNK_BYTES, "the size of a chunk")
    codec = _parse_codec(known, data_type, tuple(row_shape), precision, sharding["codecs"])
    if codec is None:
        raise FormatError(
            f"array {name!r:.80} has an unknown codec chain, {sharding['codecs']!r:.300}. If a "
            "newer release wrote the store, upgrade featurestore"
        )
    shard_chunks = document["chunk_grid"]["configuration"]["chunk_shape"][0] // chunk_shape[0]
    authors = tuple(
        (_within(shard, 0, limits.MAX_ROWS), int(author, 16)) for shard, author in record["authors"]
    )
    spec = ArraySpec(
        name,
        bytes.fromhex(document["attributes"][OURS]["id"]),
        data_type,
        tuple(row_shape),
        chunk_shape[0],
        _within(shard_chunks, 1, limits.MAX_SHARD_CHUNKS, "the number of chunks in a shard"),
        codec,
        _within(length, 0, limits.MAX_ROWS, "the number of rows"),
        authors,
        _within(record["stored_bytes"], 0, 2**63),
        _within(record["text_bytes"], 0, 2**63),
    )
    if length and (not authors or authors[0][0] != 0):
        raise ValueError("every shard has an author")
    # Each shard ends in an index, so the rows that a store claims are bounded by its size.
    if spec.shard_count * spec.index_bytes > spec.stored_bytes:
        raise FormatError(f"array {name!r:.80} claims more rows than its size on disk could hold")
    return spec


def _within(value: Any, low: int, high: int, what: str = "a count") -> int:
    if type(value) is not int or not low <= value <= high:
        raise FormatError(f"{what} is {value!r:.40}, outside the limits of {low} to {high:,}")
    return value
