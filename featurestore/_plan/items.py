"""Views with a row for each item of a ragged column.

A ragged column's items are already the entries of one array. So an item view is a `View` over
snapshots in which that array is a fixed column, and it is planned and read like any other.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.caching import cached_property
from featurestore._base.rows import Indices, bounds_of
from featurestore._errors import ArgumentError, SchemaError
from featurestore._format.codecs import Codec
from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan import rowset
from featurestore._plan.view import View

ROW, POSITION = "row", "position"

# Returns the length of each row of a ragged column. The planner reads nothing itself.
ReadLengths = Callable[[View, str], Indices]


def explode(view: View, names: tuple[str, ...], read_lengths: ReadLengths) -> View:
    """Return the items of some ragged columns; with no names, of all."""
    ragged = tuple(name for name in view.columns if view.spec(name).is_ragged)
    names = view.select(names).columns or ragged
    if not names or not set(names) <= set(ragged):
        raise ArgumentError(
            f"{view.location}: explode takes ragged columns, and this store has "
            f"{listing(ragged) if ragged else 'none'}. To make one, write it with ragged=."
        )
    kept = tuple(name for name in view.columns if name in names or name not in ragged)
    if taken := [name for name in kept if name in (ROW, POSITION)]:
        raise SchemaError(
            f"{view.location}: explode adds the columns {ROW!r} and {POSITION!r}, but the store "
            f"has {listing(taken)} already. Leave that out with select, or rename it."
        )
    items = Items(view.select(kept), names, read_lengths)
    items.check_lengths()
    parts = [items.snapshot(part) for part in range(len(view.snapshots))]
    copies = range(int(items.copies().max(initial=0)) + 1)
    snapshots = tuple(replace(part, copy=copy) for copy in copies for part in parts)
    rows = rowset.Runs(Items.extents, (items,))
    return View(snapshots, rows, (*kept, ROW, POSITION), view.lacks_parts, True, view.splits)


@dataclass(frozen=True, eq=False)
class Items:
    """The items of the `parent`'s columns `names`. They are numbered as the first stores them."""

    parent: View
    names: tuple[str, ...]
    read_lengths: ReadLengths

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (self.parent, self.names, self.read_lengths)  # Without the bounds.

    @cached_property
    def bounds(self) -> list[dict[str, Indices]]:
        """Where each stored row's items start, by snapshot. Columns that agree share one array."""
        by_snapshot = []
        for view in map(View.of, self.parent.snapshots):
            bounds = {name: bounds_of(self.read_lengths(view, name)) for name in self.names}
            first = bounds[self.names[0]]
            by_snapshot.append(
                bounds | {n: first for n in bounds if np.array_equal(bounds[n], first)}
            )
        return by_snapshot

    def check_lengths(self) -> None:
        lengths = self._lengths(self.names[0])[self._rows()]
        for name in self.names[1:]:
            others = self._lengths(name)[self._rows()]
            if len(unequal := np.flatnonzero(others != lengths)):
                row = unequal[0]
                raise SchemaError(
                    f"{self.parent.location}: row {row} has {lengths[row]} items in "
                    f"{self.names[0]!r}, but {others[row]} in {name!r}; {len(unequal):,} of the "
                    f"{len(lengths):,} rows differ. Filter them out, or explode one column."
                )

    def extents(self) -> tuple[Indices, Indices]:
        """Return the number of the first item of each of the parent's rows, and how many it has.

        A row that the parent holds again counts as a row of a further copy of the stores, so that
        an item's number tells which of the parent's positions it belongs to.
        """
        rows, lengths = self._rows(), self._lengths(self.names[0])
        bounds = bounds_of(lengths)
        return bounds[rows] + self.copies() * bounds[-1], lengths[rows]

    def copies(self) -> Indices:
        """Return, for each of the parent's positions, how often its row came before."""
        copies = np.zeros(len(self.parent), np.int64)
        if not rowset.ascends(self.parent.rows):
            rows, positions = self._sorted
            copies[positions] = np.arange(len(rows)) - rows.searchsorted(rows)
        return copies

    def positions(self, rows: Indices, copy: int) -> Indices:
        """Return where the parent holds stored rows. One that it lacks gets a neighbour's place."""
        last = max(len(self.parent) - 1, 0)
        if rowset.ascends(self.parent.rows):
            return np.minimum(self.parent.rows.rank(rows), last)
        known, positions = self._sorted
        return positions[np.minimum(known.searchsorted(rows) + copy, last)]

    def snapshot(self, part: int) -> "ItemSnapshot":
        stored = self.parent.snapshots[part]
        first = stored.by_name[self.names[0]].values
        count = int(self.bounds[part][self.names[0]][-1])

        def column(spec: ColumnSpec) -> ColumnSpec:
            values = spec.values
            # Whichever column is the widest, a shuffle should follow the items' chunks.
            chunk_rows = values.chunk_rows if spec.is_ragged else first.chunk_rows
            # Repeating a row must not change the mean size of its text or its packed record.
            growth = count / max(values.length, 1)
            values = replace(
                values,
                length=count,
                chunk_rows=chunk_rows,
                text_bytes=round(values.text_bytes * growth),
                stored_bytes=round(values.stored_bytes * (growth if values.codec.records else 1)),
            )
            return replace(spec, values=values, offsets=None)

        computed = (
            ColumnSpec(ArraySpec(name, b"", "int64", (), first.chunk_rows, 1, Codec("none"), count))
            for name in (ROW, POSITION)
        )
        columns = *(column(stored.by_name[name]) for name in self.parent.columns), *computed
        given = {field.name: getattr(stored, field.name) for field in fields(Snapshot)}
        given["columns"] = columns
        return ItemSnapshot(**given, items=self, part=part, copy=0)

    @cached_property
    def rows_digest(self) -> bytes:
        return rowset.digest(self.parent.rows)

    @cached_property
    def _sorted(self) -> tuple[Indices, Indices]:
        """The parent's rows in ascending order, and their positions."""
        rows = self._rows()
        positions = np.argsort(rows, kind="stable")
        return rows[positions], positions

    def _rows(self) -> Indices:
        return self.parent.rows.at(np.arange(len(self.parent)))

    def _lengths(self, name: str) -> Indices:
        """Return the length of each stored row."""
        return np.concatenate([np.diff(bounds[name]) for bounds in self.bounds])


@dataclass(frozen=True, kw_only=True)
class ItemSnapshot(Snapshot):
    """The parent's snapshot number `part`, with a row for each stored item.

    Its specs are for planning. Only `locate` gives arrays that can be read.
    """

    items: Items
    part: int
    copy: int

    @property
    def stored(self) -> Snapshot:
        return self.items.parent.snapshots[self.part]

    def locate(self, name: str, rows: Indices) -> tuple[ArraySpec | None, Indices]:
        by_name = self.items.bounds[self.part]
        bounds, offsets = by_name[self.items.names[0]], by_name.get(name)
        array = None if name in (ROW, POSITION) else self.stored.by_name[name].values
        if offsets is bounds:
            return array, rows
        holders, counts = _counted_holders(bounds, rows)
        if name == ROW:
            offset = self.items.parent.bounds[self.part]
            return None, self.items.positions(holders + offset, self.copy).repeat(counts)
        if name == POSITION:
            return None, rows - bounds[holders].repeat(counts)
        holders = holders.repeat(counts)
        if offsets is None:
            return array, holders
        # This column's lengths differ from the first's, though only in rows that the parent lacks.
        entries = np.minimum(offsets[holders] + rows - bounds[holders], offsets[holders + 1] - 1)
        return array, np.maximum(entries, 0)

    def stored_rows(self, name: str, entries: Indices) -> Indices:
        """Return the stored rows that hold these entries of a column's array."""
        bounds = self.items.bounds[self.part].get(name)
        return entries if bounds is None else _holders(bounds, entries)

    def digest(self, name: str) -> bytes:
        total = hashlib.sha256(self.stored.digest(self.items.names[0]))
        if name == ROW:
            offset = self.items.parent.bounds[self.part]
            total.update(self.items.rows_digest + f"{offset}/{self.copy}".encode())
        total.update(name.encode() if name in (ROW, POSITION) else self.stored.digest(name))
        return total.digest()


def _holders(bounds: Indices, items: Indices) -> Indices:
    return bounds[1:].searchsorted(items, "right")


def _counted_holders(bounds: Indices, items: Indices) -> tuple[Indices, Indices | int]:
    """Return rows, and how many of the sorted items each holds. It searches for the fewer."""
    first, last = _holders(bounds, items[[0, -1]]).tolist()
    if last - first > len(items):
        return _holders(bounds, items), 1
    return np.arange(first, last + 1), np.diff(items.searchsorted(bounds[first : last + 2]))


def is_repeated(view: View, name: str) -> bool:
    """Whether this is a view of items, and the column has one value for all items of a row."""
    return all(
        isinstance(snapshot, ItemSnapshot) and name not in (*snapshot.items.names, POSITION)
        for snapshot in view.snapshots
    )


def rows_behind(view: View) -> View:
    """Return the stored rows and columns that a view's items come from. Rows are themselves.

    If the view joins items and stored rows, some snapshots may lack some of the result's columns.
    """
    if not any(isinstance(snapshot, ItemSnapshot) for snapshot in view.snapshots):
        return view
    stored = tuple(s.stored if isinstance(s, ItemSnapshot) else s for s in view.snapshots)
    used = [np.zeros(snapshot.rows, bool) for snapshot in stored]
    for block in rowset.blocks(view.rows):
        parts = _holders(view.bounds, block)
        for part in np.unique(parts).tolist():
            snapshot, rows = view.snapshots[part], block[parts == part] - view.bounds[part]
            if isinstance(snapshot, ItemSnapshot):
                rows = snapshot.stored_rows(snapshot.items.names[0], rows)
            used[part][rows] = True
    # A store that was written from items holds these two, which a view of items computes.
    computed = (ROW, POSITION) if all(isinstance(s, ItemSnapshot) for s in view.snapshots) else ()
    columns = tuple(name for name in view.columns if name not in computed)
    return View(stored, rowset.from_rows(np.flatnonzero(np.concatenate(used))), columns)
