"""What a sample of the rows can miss, found in one pass over all of them.

That is each feature's extremes and, where the sample shows few distinct values, the rest of them.
These are kept as a bottom-k sketch: the k values with the least hashes. It holds every value of a
feature that has at most k, however rare, and otherwise a uniform sample of the distinct values.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import batch_rows, scan
from featurestore._compute.data import Block, Data
from featurestore._compute.passes import map_partitions

# Multiplying by an odd number can be undone, so a hash gives its value back.
_FACTOR = np.uint32(0x9E3779B1)
_INVERSE = np.uint32(pow(int(_FACTOR), -1, 1 << 32))
# NaN gets the greatest hash, and so fills out a sketch.
_NAN_HASH = np.uint32(0xFFFFFFFF)
_OFFSET = np.uint32((int(np.float32("nan").view(np.uint32)) + int(_INVERSE)) % (1 << 32))
_VALUES_AT_ONCE = 1 << 18
_LEAST_ROWS = 64


@dataclass
class Survey:
    """`hashes` has a row for each of the `discrete` features, which show few values in a sample."""

    lows: Array
    highs: Array
    has_missing: bool
    discrete: Indices
    hashes: Array

    @classmethod
    def of_sample(cls, values: Array, most: int) -> "Survey":
        """Start from a sample. Features with under `most` distinct values in it are discrete."""
        width = values.shape[1]
        extremes = np.full((2, width), np.nan, np.float32)
        hashes = np.full((width, most), _NAN_HASH)
        survey = cls(extremes[0], extremes[1], False, np.arange(width), hashes)
        survey.add(values)
        survey.discrete = np.flatnonzero(hashes[:, -1] == _NAN_HASH)
        survey.hashes = hashes[survey.discrete]
        return survey

    def add(self, rows: Array) -> None:
        self.lows = np.fmin(self.lows, np.fmin.reduce(rows))
        self.highs = np.fmax(self.highs, np.fmax.reduce(rows))
        self.has_missing = self.has_missing or bool(np.isnan(rows.min()))
        most = self.hashes.shape[1]
        step = max(_VALUES_AT_ONCE // (len(rows) + most), 1)
        for start in range(0, len(self.discrete), step):
            # Adding zero turns -0.0 into 0.0.
            values = rows.take(self.discrete[start : start + step], axis=1).T + np.float32(0)
            values[np.isnan(values)] = np.nan
            hashes = self.hashes[start : start + step]
            merged = np.empty((len(hashes), most + len(rows)), np.uint32)
            merged[:, :most], merged[:, most:] = (
                hashes,
                (values.view(np.uint32) - _OFFSET) * _FACTOR,
            )
            merged.sort()
            merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = _NAN_HASH
            merged.sort()
            hashes[:] = merged[:, :most]

    def rows(self, features: Indices) -> Array:
        """Return what is known of these features, as columns that are filled out with NaN."""
        rows = np.full((2 + self.hashes.shape[1], len(features)), np.nan, np.float32)
        rows[0], rows[1] = self.lows[features], self.highs[features]
        discrete = np.isin(features, self.discrete)
        hashes = self.hashes[self.discrete.searchsorted(features[discrete])]
        rows[2:, discrete] = (hashes * _INVERSE + _OFFSET).view(np.float32).T
        return rows

    def complete(self, data: Data, memory: int, label: str | None, *, on_cluster: bool) -> None:
        """Take in every row of the data."""
        data = data.only("x")
        # Each batch sorts the sketch again, which very few rows would not repay.
        size = max(batch_rows(data.width(), memory), _LEAST_ROWS)
        if not on_cluster:
            with scan(data, memory, size=size, label=label) as batches:
                self._read(batches)
            return
        start = copy.deepcopy(self)
        for part in map_partitions(
            data, lambda _, batches: copy.deepcopy(start)._read(batches), memory, label, size=size
        ):
            has_missing = self.has_missing or part.has_missing
            self.add(part.rows(np.arange(data.width())))
            self.has_missing = has_missing

    def _read(self, batches: Iterator[Block]) -> "Survey":
        for batch in batches:
            self.add(as_float32(batch["x"]))
        return self


def as_float32(rows: Array) -> Array:
    """Infinity becomes NaN. It is refused later, by the pass that knows its row's number."""
    with np.errstate(over="ignore"):
        values = rows.astype(np.float32, copy=False)
    values[np.isinf(values)] = np.nan
    return values
