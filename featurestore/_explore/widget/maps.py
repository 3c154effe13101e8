"""Each column's embedding, which is kept while the store changes, so that points stay in place."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from featurestore._base.rows import Indices
from featurestore._compute.matrices import is_numeric
from featurestore._compute.passes import map_rows
from featurestore._explore.stats.embedding import Embedding, standardizer
from featurestore._explore.widget.following import FollowedRows, is_rewritten
from featurestore._plan.view import View


class Maps:
    """Gives a column's embedding, with positions in the followed view as it now is."""

    def __init__(
        self, rows: FollowedRows, embed: Callable[[View, str], Embedding], memory: int
    ) -> None:
        self._rows, self._embed, self._memory = rows, embed, memory
        # By column: an embedding with the rows' numbers, and the rows that were gone by then.
        self._numbered: dict[str, tuple[Embedding, Indices]] = {}
        self._current: dict[str, Embedding] = {}

    def __getitem__(self, name: str) -> Embedding:
        rows = self._rows
        if name not in self._numbered:
            placed = self._embed(rows.view, name)
            if placed.points.dtype != np.float32:
                placed = replace(placed, points=standardizer(placed.points)(placed.points))
            if len(rows.gone):
                numbers = rows.numbers(placed.positions), rows.numbers(placed.sample)
                placed = replace(placed, positions=numbers[0], sample=numbers[1])
            self._numbered[name] = placed, rows.gone
        if name not in self._current:
            placed, _ = self._numbered[name]
            if len(rows.gone):
                left, sample = rows.are_left(placed.positions), placed.sample
                placed = replace(
                    placed,
                    positions=rows.positions(placed.positions[left]),
                    points=placed.points[left],
                    traces=placed.traces[left],
                    sample=rows.positions(sample[rows.are_left(sample)]),
                    note=f"{placed.note}; {len(rows.gone):,} deleted",
                )
            self._current[name] = placed
        return self._current[name]

    def __contains__(self, name: str) -> bool:
        return name in self._numbered

    def follow(self, before: View) -> None:
        """Drop those that no longer show the rows as they are, or lack rows that have come back."""
        self._current.clear()
        for name, (_, absent) in list(self._numbered.items()):
            if self._rows.are_left(absent).any() or not self._holds(name, before):
                del self._numbered[name]
                self._current.pop(name, None)

    def _holds(self, name: str, before: View) -> bool:
        """Whether a column's points are still right, as they are after a delete."""
        view, placed = self._rows.view, self[name]
        if name not in view.columns or not is_numeric(view.spec(name)) or not len(placed.points):
            return False
        if not is_rewritten(before, name):
            return True
        order = np.argsort(placed.positions)
        # A trace of rows of another width may fail.
        with suppress(ValueError):
            now = map_rows(view.take(placed.positions[order]), name, placed.trace, self._memory)
            then = placed.traces[order]
            return bool(np.allclose(now, then, 1e-5, 1e-5 * np.median(np.abs(then))))
        return False
