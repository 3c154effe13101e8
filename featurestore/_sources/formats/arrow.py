"""Arrow tables, from Parquet files or from other libraries, as NumPy rows.

A list column gives vectors, lists of lists give matrices, and each field of a struct is a column.
"""

import abc
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Ragged
from featurestore._sources.formats.lazy import Streamed
from featurestore._sources.problems import FileProblemError, too_long_for_gaps
from featurestore._write.values import as_tensors

# The keys under which libraries keep their own notes in a schema.
_OF_LIBRARIES = re.compile(
    rb"pandas|PANDAS_ATTRS|huggingface|content_defined_chunking|r|geo|ARROW:.*"
    rb"|(org|com|parquet|writer|iceberg)\..*"
)


class ArrowTable(abc.ABC):
    """A table's columns by our names for them, with those that its metadata implies.

    `constants` has a scalar for each column that is the same in every row, as a partition's is.
    """

    def __init__(self, schema: Any, rows: int | None, constants: Mapping[str, Any]) -> None:
        import pyarrow

        self.schema, self.rows = schema, rows
        # The stored column that each comes from, and the way down through its structs.
        self._paths: dict[str, tuple[Any, ...]] = {}
        # Functions of a first row and a count, for the columns that are not stored.
        self._made: dict[str, Callable[[int, int], Any]] = {}
        self.implied: set[str] = set()
        pandas = schema.pandas_metadata or {}
        unnamed = {own.get("field_name") for own in pandas.get("columns", ()) if not own["name"]}
        stored = set(schema.names)
        for field in schema:
            # pandas saves an index that has no name under this one. Integers only number the rows.
            if not field.name.startswith("__index_level_"):
                self._add(field.name, (field.name,), field.type)
            elif field.name in unnamed and not pyarrow.types.is_integer(field.type):
                name = index_name(stored | self.implied)
                self.implied.add(name)
                self._add(name, (field.name,), field.type)
        for index in pandas.get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *stored):
                numbers = range(index["start"], index["stop"], index["step"])
                # The metadata outlives a filter, and then no longer fits the rows.
                if len(numbers) == rows:
                    self._made[str(index["name"])] = functools.partial(_numbers, numbers)
        for name, value in constants.items():
            if name not in stored:
                self._made[name] = functools.partial(_repeated, value)
        self.implied |= self._made.keys()
        self.names = [*self._paths, *self._made]

    def _add(self, name: str, path: tuple[Any, ...], kind: Any) -> None:
        import pyarrow

        if pyarrow.types.is_struct(kind := getattr(kind, "storage_type", kind)):
            for place, field in enumerate(kind):
                self._add(f"{name}_{field.name}", (*path, place), field.type)
        elif self._paths.setdefault(name, path) is not path:
            raise FileProblemError(f"has two columns called {name!r}. Rename one")

    @abc.abstractmethod
    def stored_batches(self, names: Sequence[str], start: int, size: int) -> Iterator[Any]:
        """Yield record batches that have these stored columns, of about `size` bytes as rows."""

    def stored_names(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self._paths[name][0] for name in names if name in self._paths))

    def batches(self, names: Sequence[str], start: int, size: int) -> Iterator[dict[str, Any]]:
        """Yield Arrow arrays by column, from a row on. If there are no rows, they are empty."""
        import pyarrow

        stored, first = self.stored_names(names), start
        periods = {n: found for n in stored if (found := _period(self.schema.field(n)))}

        def columns(batch: Any) -> dict[str, Any]:
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays |= {name: _period_text(arrays[name], own) for name, own in periods.items()}
            return {
                name: self._made[name](start, len(batch))
                if name in self._made
                else functools.reduce(_field, self._paths[name][1:], arrays[self._paths[name][0]])
                for name in names
            }

        for batch in self.stored_batches(stored, start, size):
            if len(batch):
                yield columns(batch)
                start += len(batch)
        if start == first:
            empty = {name: pyarrow.nulls(0, self.schema.field(name).type) for name in stored}
            yield columns(pyarrow.record_batch(empty))

    def attributes(self) -> dict[str, Any]:
        """Return a DataFrame's `attrs`, and whatever else the user put in the schema's metadata."""
        metadata = self.schema.metadata or {}
        own = {
            key.decode(errors="replace"): value
            for key, value in metadata.items()
            if not _OF_LIBRARIES.fullmatch(key)
        }
        pandas = (self.schema.pandas_metadata or {}).get("attributes", {})
        return own | dict(pandas) | dict(json.loads(metadata.get(b"PANDAS_ATTRS", "{}")))

    def attributes_of(self, name: str) -> dict[str, Any]:
        """Return the names of the classes, if Hugging Face saved the column as their numbers."""
        names = self._features.get(name, {})
        # A list of labels, such as the tags of a sentence's words.
        while isinstance(names, dict) and "feature" in names:
            names = names["feature"]
        return {"names": names["names"]} if isinstance(names, dict) and "names" in names else {}

    @cached_property
    def _features(self) -> dict[str, Any]:
        found = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        return dict(found.get("info", {}).get("features") or {})


def index_name(taken: Any) -> str:
    """Return the column for a DataFrame's index that has no name."""
    names = (f"index_{n}" if n else "index" for n in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def _numbers(numbers: range, start: int, count: int) -> Any:
    import pyarrow

    return pyarrow.array(numbers[start : start + count], pyarrow.int64())


def _repeated(value: Any, start: int, count: int) -> Any:
    import pyarrow

    return pyarrow.repeat(value, count)


def _field(values: Any, place: int) -> Any:
    return getattr(values, "storage", values).flatten()[place]


def _period(field: Any) -> str | None:
    """Return the frequency of pandas' periods. Their type is known only once pandas has used it."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    if (metadata := field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _period_text(values: Any, frequency: str) -> Any:
    import pandas
    import pyarrow

    ordinals = getattr(values, "storage", values).to_pylist()
    texts = [n if n is None else str(pandas.Period(ordinal=n, freq=frequency)) for n in ordinals]
    return pyarrow.array(texts, pyarrow.string())


@dataclass(frozen=True)
class Conversion:
    """From a column's Arrow arrays to rows.

    With `gaps`, missing numbers become NaN and missing text ''. `text` makes numbers text.
    `keep_types` leaves dates and durations as they are, unless they have a time zone.
    """

    name: str
    gaps: bool = False
    text: bool = False
    keep_types: bool = False

    def rows(self, values: Any, first: int) -> Any:
        return self._convert(values, np.arange(first, first + len(values)), outer=True)

    def _convert(self, values: Any, rows: Array, *, outer: bool = False) -> Any:
        """`rows` has the row that each value is in, for messages."""
        import pyarrow
        from pyarrow import compute, types

        kind = values.type
        if isinstance(kind, pyarrow.FixedShapeTensorType):
            return as_tensors(self._convert(values.storage, rows), kind)
        if self.keep_types and not self.text and _has_numpy_type(kind):
            return values.to_numpy(zero_copy_only=False)
        if types.is_interval(kind) or getattr(kind, "vendor_name", None) == "Parquet":
            return self._convert(self._durations(values, rows), rows, outer=outer)
        if (plain := _plainer(values)) is not None:
            return self._convert(plain, rows, outer=outer)
        is_text = types.is_string(kind) or types.is_large_string(kind)
        is_whole = types.is_integer(kind) or types.is_boolean(kind)
        if self.text and outer and (is_whole or types.is_floating(kind)):
            cells = [None if n is None or n != n else str(n) for n in values.to_pylist()]
            return self._convert(pyarrow.array(cells, "string"), rows)
        if self.gaps and is_text:
            values = values.fill_null("")
        elif self.gaps and is_whole:
            try:
                values = values.cast("float64")
            except pyarrow.ArrowInvalid:
                raise too_long_for_gaps(self.name) from None
        elif values.null_count and not types.is_floating(kind):
            row = rows[values.is_null().to_numpy(zero_copy_only=False).argmax()]
            allow = f", or read it with fst.table(..., optional=[{self.name!r}])" * (not self.gaps)
            raise FileProblemError(
                f"has no value in column {self.name!r} at row {row:,}. Fill it in, leave the "
                f"column out{allow}"
            )
        if hasattr(kind, "value_field") and not types.is_map(kind):
            lengths = compute.list_value_length(values).to_numpy()
            items = self._convert(values.flatten(), np.repeat(rows, lengths))
            if outer and len(lengths):
                return Ragged.from_lengths(items, lengths)
            if len(lengths) and (odd := lengths != lengths[0]).any():
                raise FileProblemError(
                    f"has inner lists of different lengths in column {self.name!r} at row "
                    f"{rows[odd.argmax()]:,}. Only the outer lists may differ: pad the others"
                )
            width = lengths[0] if len(lengths) else getattr(kind, "list_size", 0)
            if outer and not width:
                return Ragged.from_lengths(items, lengths)
            return items.reshape(len(lengths), width, *items.shape[1:])
        if types.is_nested(kind):
            raise FileProblemError(
                f"holds {kind} in column {self.name!r}, which a store cannot. Leave it out, by "
                "choosing the other columns"
            )
        return values.to_numpy(zero_copy_only=False)

    def _durations(self, intervals: Any, rows: Array) -> Any:
        """Return Arrow's or Parquet's months, days and ticks as durations, with 24 hours a day."""
        import pyarrow

        if pyarrow.types.is_interval(intervals.type):
            unit, day, layout = "ns", 86_400 * 10**9, "=i4,=i4,=i8"
        else:
            unit, day, layout = "ms", 86_400 * 10**3, "<u4,<u4,<u4"
        cells = intervals.view(pyarrow.binary(np.dtype(layout).itemsize)).to_pylist()
        ticks = []
        for row, cell in zip(rows, cells, strict=True):
            months, days, rest = np.frombuffer(cell, layout).item() if cell else (0, 0, 0)
            ticks.append(cell and days * day + rest)
            if months or abs(days * day + rest) >> 63:
                raise FileProblemError(
                    f"has an interval in column {self.name!r} at row {row:,} that is no duration: "
                    "it counts months, or is over 292 years. Save it as a number or as text"
                )
        return pyarrow.array(ticks, pyarrow.duration(unit))


def _has_numpy_type(kind: Any) -> bool:
    from pyarrow import types

    return bool(
        types.is_date(kind) or types.is_duration(kind) or (types.is_timestamp(kind) and not kind.tz)
    )


def _plainer(values: Any) -> Any:
    """Return the values with one layer of encoding taken off, or None if they have none."""
    import pyarrow
    from pyarrow import compute, types

    kind = values.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            ids = [own and str(uuid.UUID(bytes=own)) for own in values.storage.to_pylist()]
            return pyarrow.array(ids, "string")
        return (
            values.storage.cast("bool") if kind.extension_name == "arrow.bool8" else values.storage
        )
    if types.is_dictionary(kind):
        labels = _plainer(values.dictionary) if kind.value_type == "string_view" else None
        return (values.dictionary if labels is None else labels).take(values.indices)
    if types.is_run_end_encoded(kind):
        return compute.run_end_decode(values)
    if types.is_duration(kind):
        return compute.binary_join_element_wise(values.cast("string"), kind.unit, " ")
    if types.is_temporal(kind) or types.is_decimal(kind):
        return values.cast("string")
    if types.is_string_view(kind) or types.is_null(kind):
        return values.cast("large_string")
    return None


class ArrowColumn(Streamed):
    """One column of a table that can be read from any row."""

    # Nothing in the schema says whether the lists are all of one length.
    lists_may_be_regular = True

    def __init__(self, table: Any, name: str, *, keep_types: bool) -> None:
        self._conversion = Conversion(name, keep_types=keep_types)
        self._table, self._name, self.shape = table, name, (table.rows,)
        self.implied = name in table.implied
        self.uneven = table.is_uneven(table.stored_names([name]))

    @cached_property
    def row_bytes(self) -> int:
        return int(self._table.row_bytes(self._table.stored_names([self._name])))

    def attributes(self) -> Mapping[str, Any]:
        return dict(self._table.attributes_of(self._name))

    def runs(self, start: int, rows: int) -> Iterator[Any]:
        for batch in self._table.batches([self._name], start, rows * self.row_bytes):
            yield self._conversion.rows(batch[self._name], start)
            start += len(batch[self._name])
