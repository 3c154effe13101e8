"""The dealt shuffle: a sequence of a view's rows in which every stretch samples the whole store.

The rows, in stored order, are cut into units of about a chunk. Each run of `piles` consecutive
units is dealt at random, one unit to each pile, and the piles are laid end to end.
"""

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Indices, bounds_of, expand_ranges
from featurestore._plan import rowset
from featurestore._plan.hashing import mix, permute
from featurestore._plan.view import View

# With fewer units than this, a window of a store that is sorted by class is a poor sample of it.
MIN_UNITS = 64
# To reach that number a chunk is split into units, and then decoded once for each of them.
MAX_SPLIT = 16
_GOLDEN_STEP = 0.6180339887498949


class Deal:
    """Units follow the chunks of `column`, and are never split to fewer than `run_rows` rows."""

    def __init__(self, view: View, column: str, run_rows: int, piles: int, key: np.uint64) -> None:
        self._view, self._piles, self._key = view, piles, key
        specs = [snapshot.by_name[column] for snapshot in view.snapshots]
        self._chunk_rows = np.array([spec.chunk_rows for spec in specs])
        chunk = int(self._chunk_rows.max())
        self._unit = max(chunk, run_rows - run_rows % chunk)
        smallest = max(self._unit // MAX_SPLIT, run_rows, 1)
        while self._unit // 2 >= smallest and len(view) // piles < MIN_UNITS * self._unit:
            self._unit //= 2
        self._aligned = self._unit >= chunk > 1 and not specs[0].is_ragged
        self._runs = -(-len(view) // (self._unit * piles))

    def positions(self, start: int, stop: int) -> Indices:
        """Return the view's positions at a stretch of the sequence, in an order fit for reading."""
        starts, lengths = self._stretch(start, stop)
        by_start = np.argsort(starts)
        return self._to_positions(expand_ranges(starts[by_start], lengths[by_start]))

    def sequence(self) -> Indices:
        """Return the view's positions for the whole sequence, in its own order."""
        return self._to_positions(expand_ranges(*self._stretch(0, len(self._view))))

    def _to_positions(self, places: Indices) -> Indices:
        positions = self._stored_order[1]
        return places if positions is None else positions[places]

    def _stretch(self, start: int, stop: int) -> tuple[Indices, Indices]:
        first, last = self._pile_bounds.searchsorted([start, stop - 1], "right") - 1
        starts, lengths = self._units(int(first), int(last) + 1)
        bounds = bounds_of(lengths) + self._pile_bounds[first]
        kept = np.clip(bounds, start, stop)
        return starts + (kept - bounds)[:-1], np.diff(kept)

    @cached_property
    def _pile_bounds(self) -> Indices:
        step = max(rowset.BLOCK // self._runs, 1)
        sizes = [
            self._units(first, min(first + step, self._piles))[1].reshape(-1, self._runs).sum(1)
            for first in range(0, self._piles, step)
        ]
        return bounds_of(np.concatenate(sizes))

    @cached_property
    def _run_order(self) -> Indices:
        """The runs, in an order of which every stretch is spread over the store.

        Piles differ in size, so a window may take only part of one.
        """
        return np.argsort(np.arange(self._runs) * _GOLDEN_STEP % 1)

    def _units(self, first: int, stop: int) -> tuple[Indices, Indices]:
        """Return where the units of some piles start in stored order, and their lengths."""
        if self._runs * self._piles > rowset.BLOCK:
            return self._deal(first, stop)
        part = slice(first * self._runs, stop * self._runs)
        return self._all_units[0][part], self._all_units[1][part]

    @cached_property
    def _all_units(self) -> tuple[Indices, Indices]:
        return self._deal(0, self._piles)

    def _deal(self, first: int, stop: int) -> tuple[Indices, Indices]:
        piles = np.repeat(np.arange(first, stop), self._runs)
        runs = np.tile(self._run_order, stop - first)
        units = runs * self._piles + permute(piles, self._piles, mix(runs, self._key))
        starts = self._start_of(units)
        return starts, self._start_of(units + 1) - starts

    def _start_of(self, units: Indices) -> Indices:
        count = len(self._view)
        places = np.minimum(units * self._unit, count)
        if not self._aligned:
            return places
        # Move back to the view's first row in that chunk, so that no chunk is in two units.
        rows, bounds = self._stored_order[0], self._view.bounds
        found = rows.at(np.minimum(places, count - 1))
        stored = found % bounds[-1]
        part = bounds.searchsorted(stored, "right") - 1
        starts = rows.rank(found - (stored - bounds[part]) % self._chunk_rows[part])
        return np.where(places < count, starts, count)

    @cached_property
    def _stored_order(self) -> tuple[rowset.RowSet, Indices | None]:
        """The view's rows in ascending order, and the positions that they have in the view."""
        view = self._view
        if rowset.ascends(view.rows):
            return view.rows, None
        rows = view.rows.at(np.arange(len(view)))
        positions = np.argsort(rows, kind="stable")
        rows = rows[positions]
        # The n-th copy of a row counts as a row of an n-th copy of the store. Copies then spread
        # over the piles like any other rows.
        rows += (np.arange(len(rows)) - rows.searchsorted(rows)) * view.bounds[-1]
        by_copy = np.argsort(rows, kind="stable")
        return rowset.Listed(rows[by_copy]), positions[by_copy]
