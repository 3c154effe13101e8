"""Snapshots to root `zarr.json` documents and back.

The documents are built here and not by zarr, so that a new release of zarr cannot change the
format. Parsing takes the fields that vary, builds the document again, and requires it to match.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size
from featurestore._base.checksums import crc32c
from featurestore._errors import (
    ArgumentError,
    CorruptStoreError,
    PlainFilesError,
    SchemaError,
    StoreNotFoundError,
)
from featurestore._format import limits
from featurestore._format.arrays import (
    OURS,
    Document,
    array_documents,
    is_marked,
    parse_column,
    within,
)
from featurestore._format.codecs import FormatError
from featurestore._format.history import History
from featurestore._format.schema import ColumnSpec, refuse_unsafe_names
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._format.versions import FORMATS, VERSION, version_of
from featurestore._storage.base import Storage, explain_failures

ROOT_KEY = "zarr.json"
_PROVENANCE = "featurestore_provenance"
_EMPTIED = "featurestore_emptied"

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


def _all_documents(snapshot: Snapshot) -> dict[str, Document]:
    return {
        name: document
        for column in snapshot.columns
        for name, document in array_documents(column).items()
    }


def _our_attributes(snapshot: Snapshot, documents: dict[str, Document]) -> Document:
    origin = snapshot.origin
    ours = {
        "version": snapshot.version,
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
    if snapshot.version >= 3:
        ours |= snapshot.history.to_json() | {"provenance": _provenance(snapshot)}
    canonical = json.dumps([ours, documents], sort_keys=True, separators=(",", ":"))
    return {**ours, "checksum": f"{crc32c(canonical.encode()):08x}"}


def _provenance(snapshot: Snapshot) -> Document:
    return {a.id.hex(): json.loads(a.provenance) for a in snapshot.arrays if a.provenance}


def encode_document(document: Document) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode()


def encode_root(snapshot: Snapshot) -> bytes:
    documents = _all_documents(snapshot)
    consolidated: Document = {"kind": "inline", "must_understand": False, "metadata": documents}
    # A tag or a copy of an older store keeps that store's version.
    if snapshot.version < 3 and (made := _provenance(snapshot)):
        consolidated[_PROVENANCE] = made
    if emptied := [a.id.hex() for a in snapshot.arrays if a.emptied and not a.length]:
        consolidated[_EMPTIED] = emptied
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
            raise (StoreNotFoundError if storage.is_remote else PlainFilesError)(
                f"{location} is Zarr data, but not a feature store. {IMPORT_ADVICE}"
            )
        return _parse_root(storage, root)
    except FormatError as error:
        raise CorruptStoreError(f"{location}: cannot use {ROOT_KEY}: {error}.") from error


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
    return any(is_marked(document.get("attributes")) for document in [root, *arrays])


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
        within(len(names), 0, limits.MAX_COLUMNS, "the number of columns")
        documents = root["consolidated_metadata"]["metadata"]
        snapshot = Snapshot(
            storage,
            tuple(parse_column(known, name, documents, ours["arrays"]) for name in names),
            complete=ours["complete"] is True,
            attrs=attrs,
            origin=None
            if source is None
            else Origin(
                str(source["fingerprint"]),
                within(source["first_row"], 0, ours["rows"]),
                tuple(map(str, source["columns"])),
            ),
            version=known.version,
        )
        refuse_unsafe_names([array.name for array in snapshot.arrays], storage.location)
        if known.version >= 3:
            made, history = ours["provenance"], History.from_json(ours, snapshot.rows)
        else:
            made, history = root["consolidated_metadata"].get(_PROVENANCE, {}), _one_write(snapshot)
        snapshot = replace(snapshot, history=history).with_provenance(
            {column.name: made.get(column.values.id.hex()) for column in snapshot.columns}
        )
        if known.version < 3 and version_of(*snapshot.arrays) != known.version:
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
        if emptied := root["consolidated_metadata"].get(_EMPTIED):
            snapshot = replace(
                snapshot, columns=tuple(_marked(c, emptied) for c in snapshot.columns)
            )
        return snapshot
    except StoreNotFoundError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(remedy) from error


def _one_write(snapshot: Snapshot) -> History:
    """Return the history of a store from before version 3: one generation, with nothing deleted.

    Any change by an older release gives another token, since it may have moved rows.
    """
    digest = hashlib.sha256(b"".join(map(snapshot.digest, snapshot.by_name))).digest()
    resumes = not snapshot.complete and snapshot.origin and not snapshot.origin.first_row
    return History().extended(snapshot.rows, int.from_bytes(digest[:8], "little"), ends=not resumes)


def _marked(column: ColumnSpec, emptied: list[str]) -> ColumnSpec:
    values, *offsets = (replace(a, emptied=a.id.hex() in emptied) for a in column.arrays)
    return replace(column, values=values, offsets=next(iter(offsets), None))
