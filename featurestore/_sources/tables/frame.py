"""A DataFrame as a table."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._sources.arrays import Arrays
from featurestore._sources.batching import is_written_as_text
from featurestore._sources.file_errors import too_long_for_gaps
from featurestore._sources.tables.base import ColumnBatches, Reader, TableOptions
from featurestore._write.alignment import index_columns
from featurestore._write.options import WriteOptions
from featurestore._write.values import as_array


class FrameReader(Reader):
    def __init__(self, frame: Any, options: TableOptions) -> None:
        index = index_columns(frame)
        super().__init__([*index, *frame.columns], options, list(map(str, index)))
        self._frame = frame.set_axis(range(len(index), len(self.names)), axis=1)
        for place, level in enumerate(index.values()):
            self._frame.insert(place, place, level.array)
        columns = {name: self._matrix(places) for name, places in self.gathered.items()}
        columns |= {name: self._values(place) for name, place in self.kept.items()}
        self._arrays = Arrays(columns or {"": np.empty(len(frame))})
        # What is to be text has been made so, and bytes stay bytes.
        self.options = replace(options, keep_types=True)

    def _values(self, place: int) -> Any:
        series = self._frame.iloc[:, place]
        if series.dtype == "category":
            series = series.astype(object)
        gaps, first = series.isna().to_numpy(), next(iter(series.dropna()), "")
        if gaps.any() and place not in self.optional:
            raise self.empty_cell(place, f"at row {gaps.argmax():,}")
        is_time = series.dtype.kind in "Mm"
        if is_time:
            is_text = not (self.options.keep_types and isinstance(series.dtype, np.dtype))
        else:
            is_text = is_written_as_text(first) or isinstance(first, str | os.PathLike)
        if is_text or place in self.text:
            values = np.array(list(map(str, series.tolist())), object)
            values[gaps] = ""
            self.refuse_gaps(values[:, None], [place])
            return values
        if not gaps.any() or is_time:
            return series
        if isinstance(first, bytes | list | tuple) or getattr(first, "ndim", 0) > 0:
            return [first[:0] if gap else row for gap, row in zip(gaps, series, strict=True)]
        if not isinstance(first, int | float | np.number | np.bool):
            return series
        values = series.to_numpy(float, na_value=np.nan)
        if isinstance(first, int | np.integer) and (abs(values) >= 2**53).any():
            raise too_long_for_gaps(self.names[place])
        return values

    def _matrix(self, places: list[int]) -> Any:
        frame = self._frame.iloc[:, places]
        for place, dtype, has_gaps in zip(places, frame.dtypes, frame.isna().any(), strict=True):
            if dtype.kind not in "biufc":
                raise self.not_a_number(place)
            if has_gaps and place not in self.optional:
                raise self.empty_cell(
                    place, f"at row {self._frame.iloc[:, place].isna().argmax():,}"
                )
        return as_array(frame)

    def digest(self) -> str:
        return self._arrays.digest()

    def count(self) -> int:
        return len(self._frame)

    def file_names(self, place: int) -> tuple[list[str], Sequence[int]]:
        return self._values(place).tolist(), range(len(self._frame))

    def batches(self, start: int, options: WriteOptions) -> ColumnBatches:
        return self._arrays.batches(start, options)
