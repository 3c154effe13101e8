"""Arrow arrays as NumPy rows. A list gives a vector, and a list of lists a matrix."""

import json
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Ragged
from featurestore._sources.file_errors import FileProblemError, too_long_for_gaps
from featurestore._write.values import as_tensors


@dataclass(frozen=True)
class Conversion:
    """From a column's Arrow arrays to rows.

    With `gaps`, null becomes NaN, or empty text, bytes or lists. `text` makes numbers text.
    `keep_types` leaves dates and durations as they are, unless they have a time zone.
    """

    name: str
    gaps: bool = False
    text: bool = False
    keep_types: bool = False

    def rows(self, values: Any, rows: Array, *, outer: bool = False) -> Any:
        """`rows` has the row that each value is in, for messages."""
        import pyarrow
        from pyarrow import compute, types

        kind = values.type
        if isinstance(kind, pyarrow.FixedShapeTensorType):
            return as_tensors(self.rows(values.storage, rows), kind)
        is_naive = types.is_timestamp(kind) and not kind.tz
        is_time = is_naive or types.is_date(kind) or types.is_duration(kind)
        if is_time and self.keep_types and not self.text:
            return values.to_numpy(zero_copy_only=False)
        if types.is_interval(kind) or getattr(kind, "vendor_name", None) == "Parquet":
            return self.rows(self._durations(values, rows), rows, outer=outer)
        if (plain := _plainer(values)) is not None:
            return self.rows(plain, rows, outer=outer)
        is_text = kind in ("string", "large_string", "binary", "large_binary")
        is_whole = types.is_integer(kind) or types.is_boolean(kind)
        is_list = hasattr(kind, "value_field") and not types.is_map(kind)
        if self.text and outer and (is_whole or types.is_floating(kind)):
            cells = [None if n is None or n != n else str(n) for n in values.to_pylist()]
            return self.rows(pyarrow.array(cells, "string"), rows)
        if self.gaps and is_text:
            values = values.fill_null("")
        elif self.gaps and is_whole:
            try:
                values = values.cast("float64")
            except pyarrow.ArrowInvalid:
                raise too_long_for_gaps(self.name) from None
        elif (
            values.null_count
            and not types.is_floating(kind)
            and not (self.gaps and is_list and outer)
        ):
            row = rows[values.is_null().to_numpy(zero_copy_only=False).argmax()]
            allow = f", or read it with fst.table(..., optional=[{self.name!r}])"
            allow += f" and ragged=[{self.name!r}], which makes it an empty list" * is_list
            raise FileProblemError(
                f"has no value in column {self.name!r} at row {row:,}. Fill it in, leave the "
                f"column out{allow * (is_text or is_whole or (is_list and outer))}"
            )
        if is_list:
            lengths = compute.list_value_length(values).fill_null(0).to_numpy()
            items = self.rows(values.flatten(), np.repeat(rows, lengths))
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


def _plainer(values: Any) -> Any:
    """Return the values with one layer of encoding taken off, or None if they have none."""
    import pyarrow
    from pyarrow import compute, types

    kind = values.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            ids = [raw and str(uuid.UUID(bytes=raw)) for raw in values.storage.to_pylist()]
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
    if types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return values.cast("large_binary")
    return None


def periods_as_text(values: Any, field: Any) -> Any:
    """Spell out pandas' periods. Until pandas has used their type, only the field has it."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        frequency, values = field.type.freq, values.storage
    elif (metadata := field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return values
    import pandas
    import pyarrow

    ordinals = values.to_pylist()
    texts = [n if n is None else str(pandas.Period(ordinal=n, freq=frequency)) for n in ordinals]
    return pyarrow.array(texts, pyarrow.string())
