"""Parquet, through pyarrow. A list column gives vectors, and lists of lists give matrices."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array, Ragged
from featurestore._ingest.formats.lazy import Streamed
from featurestore._ingest.problems import FileProblemError, too_long_for_gaps

_BUFFER_BYTES = 1 << 20


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    with open_file(path) as file:
        yield {name: ParquetColumn(file, name) for name in column_names(file)}


def open_file(path: str) -> Any:
    parquet = require("pyarrow.parquet", "Importing Parquet")
    # With a buffer, pyarrow reads a page at a time and not a row group.
    return parquet.ParquetFile(
        path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def column_names(file: Any) -> list[str]:
    # pandas saves an index that has no name under this one.
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    if len(set(names)) < len(names):
        raise FileProblemError("has two columns of one name. Rename one")
    return names


def _batches(file: Any, name: str, start: int, rows: int) -> Iterator[Any]:
    """Yield one column from a row on, as Arrow arrays, and at least one."""
    import pyarrow

    first, skip = 0, start
    while first < file.num_row_groups and skip >= (size := file.metadata.row_group(first).num_rows):
        first, skip = first + 1, skip - size
    if first == file.num_row_groups:
        yield pyarrow.array([], file.schema_arrow.field(name).type)
    for group in range(first, file.num_row_groups):
        for batch in file.iter_batches(rows, [group], [name], use_threads=False):
            if skip < len(batch):
                yield batch.column(name)[skip:]
            skip = max(skip - len(batch), 0)


class ParquetColumn(Streamed):
    """With `gaps`, missing numbers become NaN and missing text ''. `text` makes numbers text."""

    # Nothing in the schema says whether the lists are all of one length.
    lists_may_be_regular = True

    def __init__(self, file: Any, name: str, *, gaps: bool = False, text: bool = False) -> None:
        self._file, self._name, self._gaps, self._text = file, name, gaps, text
        metadata = file.metadata
        self.shape = (metadata.num_rows,)
        leaves = [
            leaf
            for leaf in range(metadata.num_columns)
            if f"{metadata.schema.column(leaf).path}.".startswith(f"{name}.")
        ]
        parts = [
            metadata.row_group(group).column(leaf)
            for group in range(metadata.num_row_groups)
            for leaf in leaves
        ]
        # While it decodes, pyarrow holds each value twice, with the levels of the lists around it.
        size = sum(
            part.total_uncompressed_size
            + part.num_values * (24 + 104 * ("BYTE" in part.physical_type))
            for part in parts
        )
        self.itemsize = size // max(metadata.num_rows, 1)

    def pieces(self, start: int, rows: int) -> Iterator[Any]:
        for values in _batches(self._file, self._name, start, rows):
            yield self._convert(values, np.arange(start, start + len(values)), outer=True)
            start += len(values)

    def _convert(self, values: Any, rows: Array, *, outer: bool = False) -> Any:
        """`rows` has the row that each value is in, for messages."""
        import pyarrow
        from pyarrow import compute, types

        kind = values.type
        if isinstance(kind, pyarrow.FixedShapeTensorType):
            flat = self._convert(values.storage, rows)
            axes = kind.permutation or range(len(kind.shape))
            return flat.reshape(len(flat), *kind.shape).transpose(0, *(a + 1 for a in axes))
        if isinstance(kind, pyarrow.BaseExtensionType):
            return self._convert(values.storage, rows, outer=outer)
        if types.is_dictionary(kind):
            return self._convert(values.dictionary_decode(), rows, outer=outer)
        if types.is_temporal(kind) or types.is_decimal(kind):
            return self._convert(values.cast("string"), rows)
        is_text = types.is_string(kind) or types.is_large_string(kind) or kind == "string_view"
        is_whole = types.is_integer(kind) or types.is_boolean(kind)
        if self._text and outer and (is_whole or types.is_floating(kind)):
            cells = [None if n is None or n != n else str(n) for n in values.to_pylist()]
            return self._convert(pyarrow.array(cells, "string"), rows)
        if self._gaps and is_text:
            values = values.fill_null("")
        elif self._gaps and is_whole:
            try:
                values = values.cast("float64")
            except pyarrow.ArrowInvalid:
                raise too_long_for_gaps(self._name) from None
        elif values.null_count and not types.is_floating(kind):
            row = rows[values.is_null().to_numpy(zero_copy_only=False).argmax()]
            raise FileProblemError(
                f"has no value in column {self._name!r} at row {row:,}. Fill it in, leave the "
                f"column out, or read the file with fst.table(..., optional=[{self._name!r}])"
            )
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            lengths = compute.list_value_length(values).to_numpy()
            items = self._convert(values.flatten(), np.repeat(rows, lengths))
            if outer:
                return Ragged.from_lengths(items, lengths)
            if len(lengths) and (odd := lengths != lengths[0]).any():
                raise FileProblemError(
                    f"has inner lists of different lengths in column {self._name!r} at row "
                    f"{rows[odd.argmax()]:,}. Only the outer lists may differ: pad the others"
                )
            return items.reshape(
                len(lengths), *lengths[:1] if len(lengths) else (0,), *items.shape[1:]
            )
        if types.is_nested(kind):
            raise FileProblemError(
                f"holds {kind} in column {self._name!r}, which a store cannot. Leave it out, by "
                "choosing the other columns"
            )
        return values.to_numpy(zero_copy_only=False)
