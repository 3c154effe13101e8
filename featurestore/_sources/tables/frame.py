"""A DataFrame as a table."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore._sources.arrays import Arrays
from featurestore._sources.base import Batches
from featurestore._sources.batching import is_written_as_text
from featurestore._sources.problems import blaming, too_long_for_gaps
from featurestore._sources.tables.base import Table, TableOptions
from featurestore._write.alignment import index_columns
from featurestore._write.options import WriteOptions
from featurestore._write.values import as_array


def with_index(frame: Any) -> Any:
    """Return a DataFrame whose first columns are the levels of its index that hold data."""
    if index := index_columns(frame):
        frame = frame.reset_index(drop=True)
    for place, (name, level) in enumerate(index.items()):
        # No column holds periods, intervals or dates with a time zone.
        is_text = getattr(level.dtype, "tz", None) or level.dtype.name.startswith(("per", "inter"))
        frame.insert(place, name, (level.astype(str) if is_text else level).array)
    return frame


class Frame(Table):
    def __init__(self, frame: Any, options: TableOptions) -> None:
        self._frame, index = frame, index_columns(frame)
        self._index = list(index.values())
        super().__init__("the DataFrame", [*index, *frame.columns], options, list(map(str, index)))
        with blaming(self.where):
            columns = {name: self._gathered(places) for name, places in self.gathered.items()}
            columns |= {name: self._values(place) for name, place in self.kept.items()}
        self._arrays = Arrays(self.named(columns) or {"": np.empty(len(frame))})

    def _series(self, place: int) -> Any:
        levels = len(self._index)
        return self._index[place] if place < levels else self._frame.iloc[:, place - levels]

    def _values(self, place: int) -> Any:
        series = self._series(place)
        if series.dtype == "category":
            series = series.astype(object)
        first = next(iter(series.dropna()), "")
        is_date = series.dtype.kind in "Mm"
        if is_date and self.options.keep_types and isinstance(series.dtype, np.dtype):
            is_text = place in self.text
        else:
            spelled = is_date or is_written_as_text(first) or isinstance(first, str | os.PathLike)
            is_text = spelled or place in self.text
        gaps = series.isna().to_numpy()
        if is_text:
            values = np.array([str(value) for value in series], object)
            values[gaps] = ""
            gaps = values == ""
        if gaps.any() and place not in self.optional:
            raise self.empty_cell(place, self._at(int(gaps.argmax())))
        if is_text:
            return values
        # Only numbers have a value to fill a gap with. The writer refuses a gap among others.
        if not gaps.any() or is_date or not isinstance(first, int | float | np.number | np.bool):
            return series
        values = series.to_numpy(float, na_value=np.nan)
        if isinstance(first, int | np.integer) and (abs(values) >= 2**53).any():
            raise too_long_for_gaps(self.names[place])
        return values

    def _at(self, row: int) -> str:
        return f"at row {row:,} (index {self._frame.index[row]})"

    def _gathered(self, places: list[int]) -> Any:
        import pandas

        levels = len(self._index)
        if places[0] < levels:
            frame = pandas.concat(map(self._series, places), axis=1)
        else:
            frame = self._frame.iloc[:, [place - levels for place in places]]
        has_gaps = frame.isna().any().to_numpy()
        for place, dtype, gaps in zip(places, frame.dtypes, has_gaps, strict=True):
            if dtype.kind not in "biufc":
                raise self.not_a_number(place, "")
            if gaps and place not in self.optional:
                raise self.empty_cell(place, self._at(self._series(place).isna().argmax()))
        return as_array(frame)

    def fingerprint(self) -> str:
        return self.options.fingerprint(self._arrays.digest())

    def count(self) -> int:
        return len(self._frame)

    def named_files(self, place: int) -> tuple[Sequence[Any], Sequence[int]]:
        return self._values(place).tolist(), range(len(self._frame))

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self._arrays.batches(start, options)
