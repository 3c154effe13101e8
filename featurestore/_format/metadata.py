"""Snapshots to `zarr.json` documents and back.

The documents are built here and not by zarr, so that a new release of zarr cannot change the
format. Parsing takes the fields that vary, builds the document again, and requires it to match.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size
from featurestore._errors import ArgumentError, CorruptStoreError, SchemaError, StoreNotFoundError
from featurestore._format import limits
from featurestore._format.codecs import CODECS, Codec, FormatError, crc32c
from featurestore._format.precision import precision_from_json, precision_to_json
from featurestore._format.schema import (
    DATA_TYPES,
    TEXT,
    ArraySpec,
    ColumnSpec,
    check_names,
    offsets_name,
)
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._storage.base import Storage, explain_failures

VERSION = 1
ROOT_KEY = "zarr.json"
OURS = "featurestore"

Document = dict[str, Any]

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
IMPORT_ADVICE = "To use its data, import it into a new store: fst.write(new_path, this_path)."


def check_attrs(attrs: Mapping[str, Any]) -> Document:
    """Return a copy of a user's attributes as JSON will give them back."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"{type(value).__name__} is not a JSON type")

    if not isinstance(attrs, Mapping) or OURS in attrs:
        raise ArgumentError(f"attrs must be a dict without the key {OURS!r}, which is reserved.")
    try:
        text = json.dumps(dict(attrs), allow_nan=False, default=plain, indent=1)
    except (TypeError, ValueError, RecursionError) as error:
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
    ours = {"version": VERSION, "id": spec.id.hex(), "kind": kind, "precision": precision}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [spec.length, *spec.row_shape],
        "data_type": spec.data_type,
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


def _chunk_codecs(data_type: str, codec: Codec) -> list[Document]:
    if data_type == TEXT:
        return [{"name": "vlen-utf8", "configuration": {}}, *codec.to_json(1), _CRC]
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
        "version": VERSION,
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
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**snapshot.attrs, OURS: _our_attributes(snapshot, documents)},
        "consolidated_metadata": {
            "kind": "inline",
            "must_understand": False,
            "metadata": documents,
        },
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
        if isinstance(root, dict) and "zarr_format" in root and OURS not in json.dumps(root):
            raise StoreNotFoundError(
                f"{location} is Zarr data, but not a feature store. {IMPORT_ADVICE}"
            )
        return _parse_root(storage, root)
    except FormatError as error:
        raise CorruptStoreError(f"{location}: cannot use {ROOT_KEY}: {error}.") from error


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
        names, source = ours["columns"], ours["source"]
        _within(len(names), 0, limits.MAX_COLUMNS, "the number of columns")
        documents = root["consolidated_metadata"]["metadata"]
        snapshot = Snapshot(
            storage,
            tuple(_parse_column(name, documents, ours["arrays"]) for name in names),
            complete=ours["complete"] is True,
            attrs=attrs,
            origin=source
            and Origin(
                str(source["fingerprint"]),
                _within(source["first_row"], 0, ours["rows"]),
                tuple(map(str, source["columns"])),
            ),
        )
        check_names([array.name for array in snapshot.arrays], storage.location)
        rebuilt = _all_documents(snapshot)
        if (
            ours != _our_attributes(snapshot, rebuilt)
            or any(column.rows != snapshot.rows for column in snapshot.columns)
            or any(documents[n][key] != doc[key] for n, doc in rebuilt.items() for key in doc)
        ):
            raise FormatError(f"it fails its checksum, so {remedy}")
    except StoreNotFoundError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(remedy) from error
    return snapshot


def _parse_column(name: str, documents: Document, records: Document) -> ColumnSpec:
    ours = documents[name]["attributes"][OURS]
    values, offsets = _parse_array(name, documents[name], records[name]), None
    if ours["kind"] == "ragged":
        other = offsets_name(name)
        offsets = _parse_array(other, documents[other], records[other])
        if offsets.data_type != "int64" or offsets.row_shape:
            raise ValueError("offsets are one int64 a row")
    return ColumnSpec(values, offsets, precision_from_json(ours["precision"]))


def _parse_array(name: str, document: Document, record: Document) -> ArraySpec:
    data_type, sharding = document["data_type"], document["codecs"][0]["configuration"]
    if data_type not in DATA_TYPES:
        raise FormatError(f"array {name!r:.80} has the unknown data type {data_type!r:.80}")
    codecs = [codec for codec in CODECS if _chunk_codecs(data_type, codec) == sharding["codecs"]]
    if not codecs:
        raise FormatError(
            f"array {name!r:.80} has an unknown codec chain, {sharding['codecs']!r:.300}. If a "
            "newer release wrote the store, upgrade featurestore"
        )
    length, *row_shape = document["shape"]
    _within(len(row_shape), 0, limits.MAX_ROW_DIMENSIONS, "the number of dimensions")
    chunk_shape = [sharding["chunk_shape"][0], *row_shape]
    items = math.prod(_within(size, 1, limits.MAX_CHUNK_BYTES, "an axis") for size in chunk_shape)
    itemsize = 64 if data_type == TEXT else np.dtype(data_type).itemsize
    _within(items * itemsize, 1, limits.MAX_CHUNK_BYTES, "the size of a chunk")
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
        codecs[0],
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
