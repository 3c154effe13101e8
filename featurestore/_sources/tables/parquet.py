"""Parquet files, and the columns that are kept in the names of their folders."""

import collections
import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from featurestore._base.optional import require
from featurestore._sources.file_errors import damaged
from featurestore._sources.formats.lazy import MOST_UNEVEN_ROWS, STRING_BYTES
from featurestore._sources.paths import folder_of
from featurestore._sources.tables.arrow import ArrowReader
from featurestore._sources.tables.base import TableOptions

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BUFFER_BYTES = 1 << 20
# pyarrow holds a page of each column in any case, and each batch costs time for each column.
_WIDE_COLUMNS, _LEAST_WIDE_ROWS = 1000, 128


def _open(path: str, **options: Any) -> Any:
    parquet = require("pyarrow.parquet", "Importing Parquet")
    # With a buffer, pyarrow reads a page at a time and not a row group.
    return parquet.ParquetFile(
        path,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


class ParquetReader(ArrowReader):
    """It holds neither the file nor its footer between reads, as there may be thousands."""

    def __init__(
        self, path: str, partition: Mapping[str, Any] | None, options: TableOptions
    ) -> None:
        self._path, self._retyped = path, {}
        with _open(path) as file:
            metadata, schema, leaves = file.metadata, file.schema_arrow, _leaves(file)
        rows = sum(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
        if rows != metadata.num_rows:
            raise damaged(f"its footer counts {metadata.num_rows:,} rows, and its groups {rows:,}")
        for place, field in enumerate(schema):
            if any(map(_meaning, kinds := leaves[field.name].values())):
                self._retyped[field.name] = kind = _with_meanings(field.type, iter(kinds))
                schema = schema.set(place, field.with_type(kind))
        super().__init__(schema, rows, partition or {}, options)

    def record_batches(self, fields: Sequence[str], start: int, size: int) -> Iterator[Any]:
        with _open(self._path) as file:
            by_field = _leaves(file)
            leaves = {leaf: kind for field in fields for leaf, kind in by_field[field].items()}
            is_uneven = any(
                kind.physical_type == "BYTE_ARRAY" or kind.max_repetition_level
                for kind in leaves.values()
            )
            for number in range(file.num_row_groups):
                if start >= (rows := file.metadata.row_group(number).num_rows):
                    start -= rows
                    continue
                decoded = sum(self._decoded_bytes(file, number, *leaf) for leaf in leaves.items())
                # A column that is not stored may be text.
                step = max(size // (decoded // rows or STRING_BYTES), 1)
                if is_uneven:
                    step = min(step, MOST_UNEVEN_ROWS)
                elif len(fields) > _WIDE_COLUMNS:
                    step = max(step, _LEAST_WIDE_ROWS)
                count = 0
                for batch in file.reader.iter_batches(step, [number], [*leaves], use_threads=False):
                    count += len(batch)
                    yield self._retype(batch[start:] if start else batch)
                    start = max(start - len(batch), 0)
                if count != rows:
                    raise damaged(f"a group counts {rows:,} rows, and has {count:,}")

    def _decoded_bytes(self, file: Any, number: int, leaf: int, kind: Any) -> int:
        """Return what a leaf of a row group takes while it is decoded."""
        group = file.metadata.row_group(number)
        chunk = group.column(leaf)
        if chunk.num_values != group.num_rows and not kind.max_repetition_level:
            raise damaged(f"a group counts {group.num_rows:,} rows, and has {chunk.num_values:,}")
        # pyarrow holds each value twice, with the levels of the lists around it.
        each = 24
        if "BYTE" in kind.physical_type:
            each = STRING_BYTES + 2 * max(kind.length or 0, 0)
        if kind.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            each += 2 * self._longest_in_dictionary(file.metadata, number, leaf)
        return int(chunk.total_uncompressed_size + chunk.num_values * each)

    def _longest_in_dictionary(self, metadata: Any, number: int, leaf: int) -> int:
        """A dictionary holds a string once, so the stored size says nothing of the decoded one."""
        from pyarrow import compute

        if (size := metadata.row_group(number).column(leaf).total_uncompressed_size) < 1024:
            return int(size)
        with _open(self._path, metadata=metadata, read_dictionary=[leaf]) as file:
            batches = file.reader.iter_batches(1, [number], [leaf], use_threads=False)
            values = next(batches).column(0)
        while not hasattr(values, "dictionary"):
            if hasattr(values, "storage"):
                values = values.storage
            elif hasattr(values, "values"):
                values = values.values
            elif hasattr(values, "field"):
                values = values.field(0)
            else:
                return 0
        # The dictionary comes with the first value that is not null.
        if not len(values.dictionary):
            return min(int(size), 1 << 14)
        return int(compute.max(compute.binary_length(values.dictionary)).as_py())

    def _retype(self, batch: Any) -> Any:
        for name, kind in self._retyped.items():
            if (place := batch.schema.get_field_index(name)) >= 0:
                batch = batch.set_column(place, name, batch[name].cast(kind))
        return batch


def _leaves(file: Any) -> dict[str, dict[int, Any]]:
    """Return each column's leaves by number. Parquet stores each leaf as a column of its own."""
    leaves: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for leaf, (names, kind) in enumerate(zip(file.reader.column_paths, file.schema, strict=True)):
        leaves[names[0]][leaf] = kind
    return leaves


def _meaning(leaf: Any) -> Any:
    """Return the Arrow type of what pyarrow gives as bytes: intervals, and UUIDs before 21."""
    if leaf.physical_type != "FIXED_LEN_BYTE_ARRAY":
        return None
    import pyarrow

    if leaf.converted_type == "INTERVAL":
        return pyarrow.opaque(pyarrow.binary(12), "interval", "Parquet")
    return pyarrow.uuid() if leaf.logical_type.type == "UUID" else None


def _with_meanings(kind: Any, leaves: Iterator[Any]) -> Any:
    """Return a column's type with the `_meaning` of each of its leaves, which come in order."""
    import pyarrow

    storage = getattr(kind, "storage_type", kind)
    if not storage.num_fields:
        return _meaning(next(leaves)) or kind
    fields = map(storage.field, range(storage.num_fields))
    inner = [field.with_type(_with_meanings(field.type, leaves)) for field in fields]
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(inner)
    return pyarrow.list_(inner[0]) if pyarrow.types.is_list(kind) else kind


def partitions(patterns: Sequence[Any], paths: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return, for each folder, the Arrow scalars that names such as `y=0` stand for.

    Only folders count that `patterns` leave open: `lr=0.1/*.parquet` has no column `lr`.
    """
    with _open(paths[0]) as file:
        saved = {c["name"]: c for c in (file.schema_arrow.pandas_metadata or {}).get("columns", ())}
    root = os.path.commonpath([os.path.normpath(folder_of(pattern)) for pattern in patterns])
    folders = dict.fromkeys(map(os.path.dirname, paths))
    texts: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for folder in folders:
        for name in os.path.relpath(folder, root).split(os.sep):
            key, sign, value = map(urllib.parse.unquote, name.partition("="))
            if key and sign:
                texts[key][folder] = value
    scalars: dict[str, dict[str, Any]] = {folder: {} for folder in folders}
    for key, by_folder in texts.items():
        for folder, scalar in zip(
            by_folder, _typed([*by_folder.values()], saved.get(key)), strict=True
        ):
            scalars[folder][key] = scalar
    return scalars


def _typed(texts: Sequence[str], saved: Mapping[str, str] | None) -> Any:
    """Return the values in the type that pandas saved, or else in one that spells them alike."""
    import pyarrow

    values = pyarrow.array([None if text == _NULL_PARTITION else text for text in texts], "string")
    if saved and (saved["pandas_type"] == "unicode" or saved["numpy_type"].startswith("str")):
        return values
    if saved and re.fullmatch(r"bool|u?int[0-9]+|float(32|64)", saved["pandas_type"]):
        with contextlib.suppress(pyarrow.ArrowInvalid):
            return values.cast(saved["pandas_type"])
    for kind in ("int64", "uint64", "bool", "float64"):
        with contextlib.suppress(pyarrow.ArrowInvalid):
            # 007 is a name, and 1.10 may be a version.
            pairs = zip(texts, values.cast(kind).to_pylist(), strict=True)
            if all(n is None or str(n).lower() in (text.lower(), f"{text}.0") for text, n in pairs):
                return values.cast(kind)
    return values
