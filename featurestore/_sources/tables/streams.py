"""Tables of other libraries, as Arrow batches: pyarrow, Polars, DuckDB and Hugging Face."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from featurestore._base.optional import is_instance, require
from featurestore._errors import ArgumentError
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats.lazy import MOST_UNEVEN_ROWS, STRING_BYTES
from featurestore._sources.tables.arrow import ArrowReader
from featurestore._sources.tables.base import TableOptions
from featurestore._write.values import labels_of


def is_table(data: Any) -> bool:
    """Whether Arrow can give an object's columns. One column, such as a Series, is no table."""
    if is_instance(data, "datasets", "Dataset"):
        return not needs_decoding(data)
    if is_instance(data, "polars", "LazyFrame") or is_instance(data, "pyarrow.dataset", "Dataset"):
        return True
    # By the class, as some objects answer for any attribute, and DuckDB runs a query for its shape.
    kind = type(data)
    one_column = kind.__name__ in ("Series", "ChunkedArray", "DataArray")
    pandas = any(is_instance(data, "pandas", name) for name in ("DataFrame", "Series"))
    has_columns = pandas or isinstance(data, Mapping)
    return hasattr(kind, "__arrow_c_stream__") and not one_column and not has_columns


def needs_decoding(data: Any) -> bool:
    """Whether a Hugging Face dataset gives other samples than it stores, as it does for images."""
    if not is_instance(data, "datasets", "Dataset"):
        return False
    decoded = any(getattr(feature, "decode", False) for feature in data.features.values())
    return decoded or data.format["type"] == "custom"


class StreamReader(ArrowReader):
    """A table that is read once, from its first row."""

    def __init__(self, data: Any, options: TableOptions) -> None:
        if options.files:
            raise ArgumentError(
                "With files=, fst.table reads its table twice, so it takes a path or a pandas "
                f"DataFrame, not a {type(data).__name__}. Convert it, or save it as Parquet."
            )
        pyarrow = require("pyarrow", f"Writing a {type(data).__name__}")
        self._batches: Iterable[Any]
        # DuckDB runs no other query while a stream of ours is open, and a traceback would keep it.
        rows, self._opened = None, contextlib.ExitStack()
        if is_instance(data, "datasets", "Dataset"):
            if not data.format["output_all_columns"]:
                data = data.select_columns(data.format["columns"] or data.column_names)
            # Its own table lacks the order that shuffle, select and filter have given it.
            tables = data.with_format("arrow").iter(MOST_UNEVEN_ROWS)
            schema, rows = data.features.arrow_schema, len(data)
            self._batches = (batch for table in tables for batch in table.to_batches())
        elif is_instance(data, "pyarrow.dataset", "Dataset"):
            schema = data.schema
            self._batches = data.to_batches(batch_readahead=1, fragment_readahead=1)
        else:
            if any(is_instance(data, "polars", name) for name in ("DataFrame", "LazyFrame")):
                _check_polars(data.collect_schema())
            if is_instance(data, "polars", "LazyFrame"):
                data = data.collect_batches()
            if not isinstance(data, pyarrow.RecordBatchReader):
                rows = None if labels_of(data) is None else len(data)
                data = self._opened.enter_context(pyarrow.RecordBatchReader.from_stream(data))
            schema, self._batches = data.schema, data
        with self._opened:
            super().__init__(schema, rows, {}, options)
            self._refuse_decimals(schema)
            self._opened = self._opened.pop_all()

    def _refuse_decimals(self, schema: Any) -> None:
        # In SQL, 0.5 and a sum of integers are decimals, although nobody asked for one.
        decimals = {field.name for field in schema if re.search(r"decimal\d+\(", str(field.type))}
        for place in set(self.kept.values()) - self.text:
            if (name := self.names[place]) in decimals:
                raise FileProblemError(
                    f"has decimals in {name!r}, and a float may not hold all their digits. Cast "
                    f"them to a float or an integer, or pass text=[{name!r}] to fst.table"
                )

    def record_batches(self, fields: Sequence[str], start: int, size: int) -> Iterator[Any]:
        import pyarrow

        with self._opened:
            for whole in self._batches:
                batch = whole.select(fields)
                sizes = [_decoded_bytes(column) for column in batch.columns]
                step = max(size * len(batch) // max(sum(sizes), 1), 1)
                if not all(map(pyarrow.types.is_primitive, batch.schema.types)):
                    step = min(step, MOST_UNEVEN_ROWS)
                for first in range(0, len(batch), step):
                    yield batch.slice(first, step)


def _check_polars(schema: Mapping[str, Any]) -> None:
    """Arrow has neither type. It would get the addresses of the objects, as bytes."""
    for name, kind in schema.items():
        if re.search(r"(^|\(|: )(Object|U?Int128)\b", str(kind)):
            raise FileProblemError(
                f"holds {kind} in column {name!r}, which Arrow cannot. Drop that column, or cast "
                "it. For arrays or tensors, pass a dict of lists: frame.to_dict(as_series=False)"
            )


def _decoded_bytes(values: Any) -> int:
    import pyarrow

    if pyarrow.types.is_dictionary(values.type):
        each = _nbytes(values.dictionary) // max(len(values.dictionary), 1)
        return len(values) * (STRING_BYTES + 2 * each)
    # Arrow may share memory between rows, and each value is converted with its row's number.
    per_row = 8 if pyarrow.types.is_primitive(values.type) else STRING_BYTES
    return 3 * _nbytes(values) + per_row * len(values)


def _nbytes(values: Any) -> int:
    try:
        return int(values.nbytes)
    except TypeError:
        # An older pyarrow cannot tell how much of their buffers views use.
        return int(values.get_total_buffer_size())
