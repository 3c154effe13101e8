"""Each column's embedding, which is kept while the store changes, so that points stay in place."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from featurestore._base.rows import Indices
from featurestore._explore.stats.embedding import Embedding, standardizer
from featurestore._explore.widget.following import FollowedRows, is_rewritten
from featurestore._plan.view import View


class Maps:
    """Gives a column's embedding, with positions in the followed view as it now is."""

    def __init__(self, rows: FollowedRows, embed: Callable[[View, str], Embedding]) -> None:
        self._rows, self._embed = rows, embed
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
                    sample=rows.positions(sample[rows.are_left(sample)]),
                    note=f"{placed.note}; {len(rows.gone):,} deleted",
                )
            self._current[name] = placed
        return self._current[name]

    def __contains__(self, name: str) -> bool:
        return name in self._numbered

    def follow(self, before: View, gone_before: Indices) -> None:
        """Drop those whose values have changed, or that lack rows which have come back."""
        rows = self._rows
        # Deleting or restoring rows writes every column anew, and changes no value.
        same_rows = np.array_equal(gone_before, rows.gone)
        self._current.clear()
        for name, (_, absent) in list(self._numbered.items()):
            if (same_rows and is_rewritten(before, name)) or rows.are_left(absent).any():
                del self._numbered[name]
