"""Warnings for files that import with no error, but hardly as their owner meant."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import warn
from featurestore._sources.formats.arrow import ArrowColumn
from featurestore._sources.formats.lazy import Field
from featurestore._sources.reading import Reading

# This many records settle a doubt, so that a long import is warned early.
_ENOUGH_RECORDS = 8
# More arrays of one shape than this are likelier samples than columns. Matrices may be layers.
_MOST_VECTORS, _MOST_MATRICES = 4, 100
_OF_TABLES = (ArrowColumn, Field)


def warn_of_indices(columns: Mapping[str, Any]) -> None:
    """pandas would align its objects by their index, and columns are joined by position."""
    indices = {
        name: value.index
        for name, value in columns.items()
        if any(is_instance(value, "pandas", kind) for kind in ("DataFrame", "Series"))
    }
    for (first, ours), (name, theirs) in itertools.pairwise(indices.items()):
        if not ours.equals(theirs) and len(ours) == len(theirs) and theirs.isin(ours).all():
            warn(
                f"Columns {first!r} and {name!r} have the same index in another order, and are "
                "matched by position. Align them with .loc, or pass .to_numpy() if that is meant."
            )


class Doubts:
    """Records are seen on the threads that read them, and warnings issued on the caller's."""

    def __init__(self, origin: str, reading: Reading, ragged: Iterable[str]) -> None:
        self._origin, self._chosen = origin, reading.selection.keys is not None
        self._shapes: dict[str, list[tuple[int, ...]]] = {name: [] for name in ragged}
        self._first: dict[str, tuple[int, ...]] | None = None

    def see(self, columns: Mapping[str, Any]) -> None:
        """Note the shapes in a record that is taken as a batch."""
        if self._first is None:
            self._first = {
                name: tuple(leaf.shape)
                for name, leaf in columns.items()
                if hasattr(leaf, "shape")
                and not (isinstance(leaf, _OF_TABLES) or is_instance(leaf, "pandas", "Series"))
            }
        for name, shapes in self._shapes.items():
            if len(shapes) < _ENOUGH_RECORDS:
                shapes.append(tuple(getattr(columns.get(name), "shape", ())))

    def warn(self, *, finished: bool) -> None:
        if self._first:
            self._warn_of_entries(self._first)
            self._first = {}
        for name, shapes in self._shapes.items():
            if shapes and (finished or len(shapes) >= _ENOUGH_RECORDS):
                self._shapes = {own: seen for own, seen in self._shapes.items() if own != name}
                self._warn_of_frames(name, shapes[:])

    def _warn_of_entries(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        shape, *others = set(shapes.values())
        most = _MOST_VECTORS if len(shape) == 1 else _MOST_MATRICES
        if not self._chosen and not others and len(shapes) > most:
            warn(
                f"{self._origin} has {len(shapes):,} arrays of shape {shape}, and each becomes a "
                f"column: {listing(shapes, 3)}. If each is one sample, pass "
                'fst.files(..., entries="rows"). If they are columns, list them in key=.'
            )

    def _warn_of_frames(self, name: str, shapes: list[tuple[int, ...]]) -> None:
        row, *others = {shape[1:] for shape in shapes}
        if row and not others and max(shape[0] for shape in shapes) > 1:
            warn(
                f"Column {name!r} is ragged, but its rows from {self._origin} all have length "
                f"{row[0]:,}: an array of shape {shapes[0]} is taken as {shapes[0][0]:,} rows. If "
                "each array is one row, pass stack=True to fst.files."
            )
