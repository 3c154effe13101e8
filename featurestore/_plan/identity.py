"""The ids and generations of a view's rows, by which they outlast appends and deletions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._format.history import History, end_to_end
from featurestore._format.snapshot import Snapshot
from featurestore._plan import rowset
from featurestore._plan.hashing import derive, mix
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.rowset import Bitmap, Range
from featurestore._plan.view import View

_BLOCK = 1 << 14


def live_ids(history: History) -> Range | Bitmap:
    """Return the ids of a store's rows: `at` takes stored numbers to ids, and `rank` back."""
    return _live_bitmap(history) if history.deleted else Range(0, history.rows)


@functools.lru_cache(4)
def _live_bitmap(history: History) -> Bitmap:
    words = np.zeros(history.born // 64 + 2, "<u8")
    words[:-2], words[-2] = ~np.uint64(0), (1 << history.born % 64) - 1
    deleted = history.deleted_bits()
    words.view(np.uint8)[: len(deleted)] &= ~deleted
    return Bitmap(words)


def without(history: History, rows: Array) -> History:
    """Return the history after deleting the rows of a mask, or those with these numbers."""
    bits, live = history.deleted_bits(), live_ids(history)
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        ids = live.at(np.flatnonzero(block) + start if rows.dtype == bool else block)
        np.bitwise_or.at(bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return History.of(history.table, bits)


def followed(rows: Indices, old: History, new: History) -> Indices:
    """Return the stored numbers that rows of one state have in another, or -1 if they have none."""
    ids, live = live_ids(old).at(rows), live_ids(new)
    ids = np.where(ids < old.shared_ids(new), ids, new.born)
    numbers = live.rank(ids)
    return np.where(live.rank(ids + 1) > numbers, numbers, -1)


def stored(snapshot: Snapshot) -> Snapshot:
    return snapshot.stored if isinstance(snapshot, ItemSnapshot) else snapshot


def _shifts(view: View) -> Array:
    """Return what each snapshot adds to its ids, so that the parts of a glob split differently."""
    parts: dict[str, int] = {}
    numbers = [parts.setdefault(snapshot.location, len(parts)) for snapshot in view.snapshots]
    return mix(np.array(numbers), np.uint64(0))


def inherited_history(view: View, token: int) -> History | None:
    """Return the history for a copy of a view, if that is all the rows of its stores."""
    is_stored = not any(isinstance(snapshot, ItemSnapshot) for snapshot in view.snapshots)
    if not is_stored or view.rows != Range(0, int(view.bounds[-1])):
        return None
    return end_to_end([snapshot.history for snapshot in view.snapshots], _shifts(view), token)


@dataclass(frozen=True)
class Generation:
    """The rows of one write, in a snapshot whose own start at the view's stored number `offset`."""

    snapshot: Snapshot
    offset: int
    # The ids that it gave, and the stored numbers of those that are left.
    born: range
    rows: range
    shift: int

    @property
    def first_id(self) -> int:
        return (self.born.start + self.shift) % 2**64

    def row_ids(self, rows: Indices) -> Array:
        """Return the id, as splits hash it, of each stored row, or of the row of each item."""
        rows = rows - self.offset if self.offset else rows
        if isinstance(self.snapshot, ItemSnapshot):
            rows = self.snapshot.stored_rows(self.snapshot.items.names[0], rows)
        ids = live_ids(stored(self.snapshot).history).at(rows).view(np.uint64)
        return ids + np.uint64(self.shift) if self.shift else ids

    def ids(self, rows: Indices) -> Array:
        """As `row_ids`, but an item has an id of its own: from its row's, and its place there."""
        ids = self.row_ids(rows)
        if isinstance(self.snapshot, ItemSnapshot):
            places = self.snapshot.locate("position", rows - self.offset)[1]
            return mix(ids, derive("items")) + places.view(np.uint64)
        return ids


def generations(view: View) -> Iterator[Generation]:
    """Yield the generations of all of a view's snapshots, in the order of their rows."""
    offsets, shifts = view.bounds.tolist(), _shifts(view).tolist()
    for snapshot, offset, shift in zip(view.snapshots, offsets, shifts, strict=False):
        history = stored(snapshot).history
        writes = history.table
        firsts = np.flatnonzero(np.r_[1, writes["ends"]][:-1])
        ids = history.bounds[[*firsts, -1]]
        rows = live_ids(history).rank(ids)
        if isinstance(snapshot, ItemSnapshot):
            rows = snapshot.items.bounds[snapshot.part][snapshot.items.names[0]][rows]
        ids, rows = ids.tolist(), (rows + offset).tolist()
        for n, own in enumerate(writes["shift"][firsts].tolist()):
            born, kept = range(*ids[n : n + 2]), range(*rows[n : n + 2])
            yield Generation(snapshot, offset, born, kept, (own + shift) % 2**64)


def generation_bounds(view: View) -> Indices:
    """Return the stored number at which each generation starts, followed by their total."""
    return np.array([*(each.rows.start for each in generations(view)), view.bounds[-1]])


def row_ids(view: View) -> Iterator[Array]:
    """Yield `Generation.row_ids` of a view's rows, a block at a time."""
    every = list(generations(view))
    stops = np.array([each.rows.stop for each in every])
    for rows in rowset.blocks(view.rows):
        numbers, ids = stops.searchsorted(rows, "right"), np.empty(len(rows), np.uint64)
        order = np.argsort(numbers, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            ids[places] = every[numbers[places[0]]].row_ids(rows[places])
        yield ids
