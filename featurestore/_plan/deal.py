"""The dealt shuffle: a sequence of a view's rows in which every window samples the whole store.

It is a stratified sample. The rows, in stored order, are cut into runs. With `k` windows, each `k`
consecutive runs are a stratum, which is dealt at random, one run to each window. The windows' runs
are then laid end to end. A row's index is its number in that stored order.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Indices, bounds_of, expand_ranges
from featurestore._plan import rowset
from featurestore._plan.hashing import derive, mix, permute
from featurestore._plan.view import View

_GOLDEN_STEP = 0.6180339887498949


@dataclass(frozen=True, eq=False)
class Deal:
    """A permutation of `range(rows)`. `align` moves the start of each run to a chunk's."""

    rows: int
    run_rows: int
    windows: int
    key: np.uint64
    align: Callable[[Indices], Indices] | None = None

    def indices(self, start: int, stop: int) -> Indices:
        """Return the indices in a range of the sequence, in ascending order."""
        return expand_ranges(*self.runs(start, stop))

    def runs(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """Return those indices as the starts and lengths of runs."""
        starts, lengths = self._runs_between(start, stop)
        by_start = np.argsort(starts)
        return starts[by_start], lengths[by_start]

    def sequence(self) -> Indices:
        return expand_ranges(*self._runs_between(0, self.rows))

    def _runs_between(self, start: int, stop: int) -> tuple[Indices, Indices]:
        first, last = self._window_bounds.searchsorted([start, stop - 1], "right") - 1
        starts, lengths = self._runs(int(first), int(last) + 1)
        bounds = bounds_of(lengths) + self._window_bounds[first]
        kept = np.clip(bounds, start, stop)
        return starts + (kept - bounds)[:-1], np.diff(kept)

    @property
    def _strata(self) -> int:
        return -(-self.rows // (self.run_rows * self.windows))

    @cached_property
    def _window_bounds(self) -> Indices:
        if self.align is None:
            # Only the last stratum has runs that are not full.
            whole = self._strata - 1
            last = self._deal(0, self.windows, np.array([whole]))[1]
            return bounds_of(whole * self.run_rows + last)
        step = max(rowset.BLOCK // self._strata, 1)
        sizes = [
            self._runs(first, min(first + step, self.windows))[1].reshape(-1, self._strata).sum(1)
            for first in range(0, self.windows, step)
        ]
        return bounds_of(np.concatenate(sizes))

    @cached_property
    def _stratum_order(self) -> Indices:
        """The strata in a low-discrepancy order, so that every range is spread over the store.

        Windows are equal but their runs are not, so a window may take a few runs of its neighbour.
        """
        return np.argsort(np.arange(self._strata) * _GOLDEN_STEP % 1)

    def _runs(self, first: int, stop: int) -> tuple[Indices, Indices]:
        """Return the starts and lengths of the runs of some windows."""
        if self.align is None or self._strata * self.windows > rowset.BLOCK:
            return self._deal(first, stop, self._stratum_order)
        part = slice(first * self._strata, stop * self._strata)
        return self._all_runs[0][part], self._all_runs[1][part]

    @cached_property
    def _all_runs(self) -> tuple[Indices, Indices]:
        return self._deal(0, self.windows, self._stratum_order)

    def _deal(self, first: int, stop: int, strata: Indices) -> tuple[Indices, Indices]:
        windows = np.repeat(np.arange(first, stop), len(strata))
        strata = np.tile(strata, stop - first)
        runs = strata * self.windows + permute(windows, self.windows, mix(strata, self.key))
        starts = self._start_of(runs)
        return starts, self._start_of(runs + 1) - starts

    def _start_of(self, runs: Indices) -> Indices:
        indices = np.minimum(runs * self.run_rows, self.rows)
        if self.align is None:
            return indices
        aligned = self.align(np.minimum(indices, self.rows - 1))
        return np.where(indices < self.rows, aligned, self.rows)


@dataclass(frozen=True, eq=False)
class StagedDeal:
    """Long runs are dealt to stages, and each stage is dealt to its own windows in short runs.

    `bounds` has the first slot of each window, followed by the number of rows.
    """

    long_runs: Deal
    run_rows: int
    bounds: Indices

    @cached_property
    def first_windows(self) -> Indices:
        stages = self.long_runs.windows
        return np.arange(stages + 1) * (len(self.bounds) - 1) // stages

    @cached_property
    def stage_bounds(self) -> Indices:
        return self.bounds[self.first_windows]

    def stage_of(self, slot: int) -> int:
        return int(self.stage_bounds.searchsorted(slot, "right")) - 1

    def indices(self, start: int, stop: int) -> Indices:
        """Return the indices in a range of the sequence that lies within one stage."""
        stage = self.stage_of(start)
        (members, deal), first = self._stage(stage), int(self.stage_bounds[stage])
        return members.at(deal.indices(start - first, stop - first))

    def sequence(self) -> Indices:
        stages = map(self._stage, range(self.long_runs.windows))
        return np.concatenate([members.at(deal.sequence()) for members, deal in stages])

    def _stage(self, stage: int) -> tuple[rowset.Runs, Deal]:
        start, stop = self.stage_bounds[stage : stage + 2].tolist()
        first, last = self.first_windows[stage : stage + 2].tolist()
        members = rowset.Runs(rowset.extents, self.long_runs.runs(start, stop))
        key = derive(self.long_runs.key, stage)
        return members, Deal(stop - start, self.run_rows, last - first, key)


@dataclass(frozen=True, eq=False)
class StoredOrder:
    """A view's rows in ascending order."""

    view: View

    @property
    def rows(self) -> rowset.RowSet:
        return self._sorted[0]

    def positions(self, indices: Indices) -> Indices:
        positions = self._sorted[1]
        return indices if positions is None else positions.at(indices)

    def chunk_starts(self, chunk_rows: Indices, indices: Indices) -> Indices:
        """Return where the view's rows begin in each one's chunk. Chunks differ by snapshot."""
        ascending, bounds = self._sorted[0], self.view.bounds
        rows = ascending.at(indices)
        stored = rows % bounds[-1]
        part = bounds.searchsorted(stored, "right") - 1
        return ascending.rank(rows - (stored - bounds[part]) % chunk_rows[part])

    @cached_property
    def _sorted(self) -> tuple[rowset.RowSet, rowset.RowSet | None]:
        """The rows, and the positions that they have in the view."""
        view = self.view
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
