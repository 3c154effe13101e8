"""Which items of a row `draw` and `crop` give: a pure function of the seed, epoch and row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.arguments import listing, whole_number
from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._plan import rowset
from featurestore._plan.budget import DRAWN_INDEX_BYTES
from featurestore._plan.hashing import derive, mix
from featurestore._plan.view import View

# A `draw` or `crop` as users give it.
Counts = Mapping[str, int] | Mapping[tuple[str, ...], int] | Mapping[str | tuple[str, ...], int]


class Ranges(NamedTuple):
    """Runs of items, counted from the start of their row. Row `i` has those in `bounds[i:i+2]`."""

    starts: Indices
    lengths: Indices
    bounds: Indices

    @classmethod
    def one_each(cls, starts: Indices, lengths: Indices) -> "Ranges":
        return cls(starts, lengths, np.arange(len(starts) + 1))


@dataclass(frozen=True)
class Draw:
    """`count` items of each row, the same in all `columns`. Those of a crop are consecutive."""

    columns: tuple[str, ...]
    count: int
    is_crop: bool

    def ranges(self, keys: Array, lengths: Indices) -> Ranges:
        """Choose the items of rows with these random keys and lengths."""
        taken = np.minimum(lengths, self.count)
        if self.is_crop or self.count == 1:
            return Ranges.one_each(_below(keys, lengths - taken + 1), taken)
        is_long = lengths > self.count
        bounds = bounds_of(np.where(is_long, self.count, 1))
        starts, sizes = np.zeros(bounds[-1], np.int64), np.ones(bounds[-1], np.int64)
        sizes[bounds[:-1][~is_long]] = lengths[~is_long]
        if is_long.any():
            places = bounds[:-1][is_long, None] + np.arange(self.count)
            starts[places] = _sample(keys[is_long], lengths[is_long], self.count)
        return Ranges(starts, sizes, bounds)

    def take(self, keys: Array, rows: Array) -> Array:
        """Return the chosen items of whole rows that are equally long."""
        starts, lengths, _ = self.ranges(keys, np.full(len(rows), rows.shape[1]))
        items = expand_ranges(starts, lengths).reshape(len(rows), -1)
        return rows[np.arange(len(rows))[:, None], items]

    def item_bytes(self, view: View, name: str) -> int:
        """Return the memory that an item takes while it is read."""
        spec = view.spec(name)
        if not spec.is_ragged:
            return math.ceil(view.row_bytes(name) / spec.values.row_shape[0])
        return spec.values.row_bytes + (0 if self.is_crop else DRAWN_INDEX_BYTES)


class Choice(NamedTuple):
    """A draw for the rows of one read. Those of a fixed column are read `room` bytes at a time."""

    draw: Draw
    keys: Array
    room: int


@dataclass(frozen=True, eq=False)
class RowKeys:
    """The random key of each row in one epoch, from its stored number.

    A row that the view holds again, as under `balance`, gets another key each time.
    """

    view: View
    seed: int
    epoch: int

    def at(self, positions: Indices, number: int) -> Array:
        """Return the keys for the draw with this number. Two draws are independent."""
        keys = mix(self.view.rows.at(positions), derive("draw", self.seed, self.epoch, number))
        return mix(np.zeros_like(keys) if self._copies is None else self._copies[positions], keys)

    @cached_property
    def _copies(self) -> Indices | None:
        """How often the row at each position has come before."""
        if rowset.ascends(self.view.rows):
            return None
        rows = self.view.rows.at(np.arange(len(self.view)))
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        copies = np.empty_like(rows)
        copies[order] = np.arange(len(rows)) - rows.searchsorted(rows)
        return copies


def drawn_bytes(view: View, name: str, draws: Sequence[Draw]) -> int:
    """Return the memory that a row of a column takes once it is drawn; about the mean."""
    sizes = [draw.count * draw.item_bytes(view, name) for draw in draws if name in draw.columns]
    return min([view.row_bytes(name), *sizes])


def draws_of(view: View, draw: Counts | None, crop: Counts | None) -> tuple[Draw, ...]:
    """Check both options against the columns to read. The order in which they come is dropped."""
    draws = []
    for option, given in (("draw", draw), ("crop", crop)):
        if not isinstance(given, Mapping | None):
            raise ArgumentTypeError(
                f"{option} is a number of items by column, as in {option}={{'x': 512}} or "
                f"{option}={{('x', 'coords'): 512}}, not {given!r:.60}."
            )
        for key, count in (given or {}).items():
            names: tuple[Any, ...] = key if isinstance(key, tuple) and key else (key,)
            for name in names:
                if name not in view.columns:
                    raise ArgumentError(
                        f"{view.location}: {option} names {name!r:.80}, but the columns to load "
                        f"are {listing(view.columns)}."
                    )
                if not view.spec(name).row_shape:
                    raise ArgumentError(
                        f"{view.location}: {option} takes some of a row's items, but column "
                        f"{name!r} has one value a row. Leave it out of {option}."
                    )
            # No row is longer, and NumPy takes no larger number.
            most = min(whole_number(count, f"{option}[{key!r}]", minimum=1), 1 << 62)
            draws.append(Draw(tuple(sorted(names)), most, option == "crop"))
    named = [name for each in draws for name in each.columns]
    if twice := sorted({name for name in named if named.count(name) > 1}):
        raise ArgumentError(
            f"{view.location}: draw and crop name {listing(twice)} more than once. Keep one."
        )
    return tuple(sorted(draws, key=lambda each: each.columns))


def _below(keys: Array, limits: Indices) -> Indices:
    below: Indices = (keys % limits.astype(np.uint64)).view(np.int64)
    return below


def _sample(keys: Array, lengths: Indices, count: int) -> Indices:
    """Return a sorted sample of `range(length)`, without replacement, for each key.

    This is Floyd's algorithm: a step picks a number up to its own limit, and takes that limit if
    the number is taken. The cost does not depend on the lengths, and all steps are made at once.
    """
    steps = np.arange(count)
    limits = (lengths - count)[:, None] + steps
    picks = _below(mix(np.broadcast_to(steps, limits.shape), keys[:, None]), limits + 1)
    # A number is taken if an earlier step picked it,
    ascending, step_of = np.divmod(np.sort(picks * count + steps), count)
    rows, places = np.nonzero(ascending[:, 1:] == ascending[:, :-1])
    is_taken = np.zeros(limits.shape, bool)
    is_taken[rows, step_of[rows, places + 1]] = True
    # or if it is the limit of an earlier step whose own pick was taken.
    rows, later = np.nonzero(picks >= limits[:, :1])
    earlier = picks[rows, later] - limits[rows, 0]
    while (follows := is_taken[rows, earlier] & ~is_taken[rows, later]).any():
        is_taken[rows[follows], later[follows]] = True
    return np.sort(np.where(is_taken, limits, picks))
