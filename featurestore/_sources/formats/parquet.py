"""Parquet, through pyarrow."""

import collections
import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from featurestore._base.optional import require
from featurestore._sources.formats.arrow import ArrowColumn, ArrowTable
from featurestore._sources.formats.lazy import MOST_UNEVEN_ROWS, STRING_BYTES, Entries
from featurestore._sources.problems import damaged

_BUFFER_BYTES = 1 << 20
# pyarrow holds a page of each column in any case, and each batch costs time for each column.
_WIDE_COLUMNS, _LEAST_WIDE_ROWS = 1000, 128


def records(
    path: str, trust: bool, partition: Mapping[str, Any] | None = None, keep_types: bool = False
) -> Generator[Any, None, None]:
    with opened(path, partition or {}) as table:
        columns = {name: ArrowColumn(table, name, keep_types=keep_types) for name in table.names}
        record = Entries.of(columns, table.attributes())
        record.is_table = True
        yield record


@contextlib.contextmanager
def opened(path: str, partition: Mapping[str, Any]) -> Iterator["ParquetTable"]:
    with _open(path) as file:
        yield ParquetTable(path, file, partition)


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


class ParquetTable(ArrowTable):
    def __init__(self, path: str, file: Any, partition: Mapping[str, Any]) -> None:
        self._path, self._file, metadata = path, file, file.metadata
        self._groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        if (rows := sum(group.num_rows for group in self._groups)) != metadata.num_rows:
            raise damaged(f"its footer counts {metadata.num_rows:,} rows, and its groups {rows:,}")
        # Parquet stores each leaf of a nested column as a column of its own.
        self._leaves = collections.defaultdict(list)
        self._kinds = list(metadata.schema)
        for leaf, names in enumerate(file.reader.column_paths):
            self._leaves[names[0]].append(leaf)
        self._sizes: dict[tuple[str, ...], int] = {}
        schema, self._retyped = file.schema_arrow, {}
        for place, field in enumerate(schema):
            leaves = [self._kinds[leaf] for leaf in self._leaves[field.name]]
            if any(map(_meaning, leaves)):
                self._retyped[field.name] = kind = _with_meanings(field.type, iter(leaves))
                schema = schema.set(place, field.with_type(kind))
        super().__init__(schema, rows, partition)

    def is_uneven(self, names: Sequence[str]) -> bool:
        kinds = (self._kinds[leaf] for name in names for leaf in self._leaves[name])
        return any(own.physical_type == "BYTE_ARRAY" or own.max_repetition_level for own in kinds)

    def row_bytes(self, names: Sequence[str]) -> int:
        """Return what a row takes while it is decoded, in the row group where that is most."""
        if (key := tuple(names)) not in self._sizes:
            leaves = [leaf for name in names for leaf in self._leaves[name]]
            sizes = (
                sum(self._decoded_bytes(number, leaf) for leaf in leaves) // group.num_rows
                for number, group in enumerate(self._groups)
                if group.num_rows
            )
            # A column that is not stored may be text.
            self._sizes[key] = max(sizes, default=0) or STRING_BYTES
        return self._sizes[key]

    def _decoded_bytes(self, number: int, leaf: int) -> int:
        group, kind = self._groups[number], self._kinds[leaf]
        chunk = group.column(leaf)
        if chunk.num_values != group.num_rows and not kind.max_repetition_level:
            raise damaged(f"a group counts {group.num_rows:,} rows, and has {chunk.num_values:,}")
        # pyarrow holds each value twice, with the levels of the lists around it.
        each = 24
        if "BYTE" in kind.physical_type:
            each = STRING_BYTES + 2 * max(kind.length or 0, 0)
        if kind.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            each += 2 * self._longest_in_dictionary(number, leaf)
        return int(chunk.total_uncompressed_size + chunk.num_values * each)

    def _longest_in_dictionary(self, number: int, leaf: int) -> int:
        """A dictionary holds a string once, so the stored size says nothing of the decoded one."""
        from pyarrow import compute

        if (size := self._groups[number].column(leaf).total_uncompressed_size) < 1024:
            return int(size)
        with _open(self._path, metadata=self._file.metadata, read_dictionary=[leaf]) as file:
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

    def stored_batches(self, names: Sequence[str], start: int, size: int) -> Iterator[Any]:
        rows = max(size // self.row_bytes(names), 1)
        if self.is_uneven(names):
            rows = min(rows, MOST_UNEVEN_ROWS)
        elif len(names) > _WIDE_COLUMNS:
            rows = max(rows, _LEAST_WIDE_ROWS)
        leaves = [leaf for name in names for leaf in self._leaves[name]]
        for number, group in enumerate(self._groups):
            if start >= group.num_rows:
                start -= group.num_rows
                continue
            found = 0
            for batch in self._file.reader.iter_batches(rows, [number], leaves, use_threads=False):
                found += len(batch)
                if start < len(batch):
                    yield self._retype(batch[start:] if start else batch)
                start = max(start - len(batch), 0)
            if found != group.num_rows:
                raise damaged(f"a group counts {group.num_rows:,} rows, and has {found:,}")

    def _retype(self, batch: Any) -> Any:
        for name, kind in self._retyped.items():
            if (place := batch.schema.get_field_index(name)) >= 0:
                batch = batch.set_column(place, name, batch[name].cast(kind))
        return batch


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
