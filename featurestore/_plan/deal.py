"""The dealt shuffle: a sequence of a view's rows in which every window samples the whole store.

It is a stratified sample. The rows, in stored order, are cut into runs of about a chunk. With `k`
windows, each `k` consecutive runs are a stratum, which is dealt at random, one run to each window.
The windows' runs are then laid end to end.
"""

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Indices, bounds_of, expand_ranges
from featurestore._plan import rowset
from featurestore._plan.hashing import mix, permute
from featurestore._plan.view import View

# With fewer runs than this, a window of a store that is sorted by class is a poor sample of it.
MIN_RUNS = 64
# To reach that number a chunk is split into runs, and then decoded once for each of them.
MAX_SPLIT = 16
_GOLDEN_STEP = 0.6180339887498949


class Deal:
    """Runs follow the chunks of `column`, and are never split to fewer than `run_rows` rows."""

    def __init__(
        self, view: View, column: str, run_rows: int, windows: int, key: np.uint64
    ) -> None:
        self._view, self._windows, self._key = view, windows, key
        specs = [snapshot.by_name[column] for snapshot in view.snapshots]
        self._chunk_rows = np.array([spec.chunk_rows for spec in specs])
        chunk = int(self._chunk_rows.max())
        self._run_rows = max(chunk, run_rows - run_rows % chunk)
        smallest = max(self._run_rows // MAX_SPLIT, run_rows, 1)
        while self._run_rows // 2 >= smallest and len(view) // windows < MIN_RUNS * self._run_rows:
            self._run_rows //= 2
        self._aligned = self._run_rows >= chunk > 1 and not specs[0].is_ragged
        self._strata = -(-len(view) // (self._run_rows * windows))

    def positions(self, start: int, stop: int) -> Indices:
        """Return the view's positions at a range of the sequence, in an order fit for reading."""
        starts, lengths = self._runs_between(start, stop)
        by_start = np.argsort(starts)
        return self._to_positions(expand_ranges(starts[by_start], lengths[by_start]))

    def sequence(self) -> Indices:
        """Return the view's positions for the whole sequence, in its own order."""
        return self._to_positions(expand_ranges(*self._runs_between(0, len(self._view))))

    def _to_positions(self, places: Indices) -> Indices:
        positions = self._stored_order[1]
        return places if positions is None else positions.at(places)

    def _runs_between(self, start: int, stop: int) -> tuple[Indices, Indices]:
        first, last = self._window_bounds.searchsorted([start, stop - 1], "right") - 1
        starts, lengths = self._runs(int(first), int(last) + 1)
        bounds = bounds_of(lengths) + self._window_bounds[first]
        kept = np.clip(bounds, start, stop)
        return starts + (kept - bounds)[:-1], np.diff(kept)

    @cached_property
    def _window_bounds(self) -> Indices:
        step = max(rowset.BLOCK // self._strata, 1)
        sizes = [
            self._runs(first, min(first + step, self._windows))[1].reshape(-1, self._strata).sum(1)
            for first in range(0, self._windows, step)
        ]
        return bounds_of(np.concatenate(sizes))

    @cached_property
    def _stratum_order(self) -> Indices:
        """The strata in a low-discrepancy order, so that every range is spread over the store.

        Windows are equal but their runs are not, so a window may take a few runs of its neighbour.
        """
        return np.argsort(np.arange(self._strata) * _GOLDEN_STEP % 1)

    def _runs(self, first: int, stop: int) -> tuple[Indices, Indices]:
        """Return where the runs of some windows start in stored order, and their lengths."""
        if self._strata * self._windows > rowset.BLOCK:
            return self._deal(first, stop)
        part = slice(first * self._strata, stop * self._strata)
        return self._all_runs[0][part], self._all_runs[1][part]

    @cached_property
    def _all_runs(self) -> tuple[Indices, Indices]:
        return self._deal(0, self._windows)

    def _deal(self, first: int, stop: int) -> tuple[Indices, Indices]:
        windows = np.repeat(np.arange(first, stop), self._strata)
        strata = np.tile(self._stratum_order, stop - first)
        runs = strata * self._windows + permute(windows, self._windows, mix(strata, self._key))
        starts = self._start_of(runs)
        return starts, self._start_of(runs + 1) - starts

    def _start_of(self, runs: Indices) -> Indices:
        count = len(self._view)
        places = np.minimum(runs * self._run_rows, count)
        if not self._aligned:
            return places
        # Move back to the view's first row in that chunk, so that no chunk is in two runs.
        rows, bounds = self._stored_order[0], self._view.bounds
        first_rows = rows.at(np.minimum(places, count - 1))
        stored = first_rows % bounds[-1]
        part = bounds.searchsorted(stored, "right") - 1
        starts = rows.rank(first_rows - (stored - bounds[part]) % self._chunk_rows[part])
        return np.where(places < count, starts, count)

    @cached_property
    def _stored_order(self) -> tuple[rowset.RowSet, rowset.RowSet | None]:
        """The view's rows in ascending order, and the positions that they have in the view."""
        view = self._view
        if rowset.ascends(view.rows):
            return view.rows, None
        if isinstance(view.rows, rowset.Runs):
            return view.rows.sorted()
        rows = view.rows.at(np.arange(len(view)))
        positions = np.argsort(rows, kind="stable")
        rows = rows[positions]
        # The n-th copy of a row counts as a row of an n-th copy of the store. Copies then spread
        # over the windows like any other rows.
        rows += (np.arange(len(rows)) - rows.searchsorted(rows)) * view.bounds[-1]
        by_copy = np.argsort(rows, kind="stable")
        return rowset.Listed(rows[by_copy]), rowset.Listed(positions[by_copy])
