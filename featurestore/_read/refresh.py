"""A view against its stores as they are now: whether they have changed, and where its rows are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from featurestore._base.rows import Indices, bounds_of
from featurestore._errors import ArgumentError, StaleStoreError
from featurestore._format.snapshot import Snapshot
from featurestore._plan import rowset
from featurestore._plan.identity import followed
from featurestore._plan.items import Items, ItemSnapshot, explode, rows_behind
from featurestore._plan.view import View, concat
from featurestore._read.changes import ADVICE, current
from featurestore._read.in_place import InPlace


class PositionsIn(np.ndarray):
    """Positions that know their view, so that a change cannot take them for stored numbers."""

    view_of_rows: View | None

    @classmethod
    def of(cls, view: View, positions: Indices) -> "PositionsIn":
        own = positions.view(cls)
        own.view_of_rows = view
        return own

    def __array_finalize__(self, source: object) -> None:
        self.view_of_rows = getattr(source, "view_of_rows", None)


def refresh(view: View) -> View:
    """Return the same rows in the stores as they now are. Only a whole store gains rows."""
    first = view.snapshots[0]
    if not any(isinstance(snapshot, ItemSnapshot) for snapshot in view.snapshots):
        fresh = _refreshed_rows(view)
    elif isinstance(first, ItemSnapshot) and all(
        getattr(snapshot, "items", None) is first.items for snapshot in view.snapshots
    ):
        fresh = _refreshed_items(view, first.items)
    else:
        raise ArgumentError(
            f"{view.location}: a concat of exploded views cannot be refreshed. Refresh each of "
            "them, and concat the results."
        )
    return replace(fresh, splits=view.splits)


def follow(view: View) -> tuple[View, Indices]:
    """Return a view's own rows as they now are, and the positions in it of those that are gone."""
    fresh, first = refresh(view), view.snapshots[0]
    if isinstance(first, ItemSnapshot):
        blocks: Iterator[Indices] = map(
            _moved_items(view, first.items)[1], rowset.blocks(view.rows)
        )
    else:
        blocks = _followed_blocks(view, fresh.snapshots)
    gone, done = [np.empty(0, np.int64)], 0

    def left(numbers: Indices) -> Indices:
        nonlocal done
        gone.append(done + np.flatnonzero(numbers < 0))
        done += len(numbers)
        return numbers[numbers >= 0]

    rows = rowset.from_blocks(map(left, blocks), view.rows, int(fresh.bounds[-1]))
    own = fresh.with_rows(rows)
    return fresh if len(own) == len(fresh) else own, np.concatenate(gone)


def _now(snapshot: Snapshot) -> Snapshot:
    """Files have no row ids, so their rows cannot be followed through a change."""
    if not isinstance(snapshot.storage, InPlace):
        return current(snapshot.storage)
    snapshot.storage.require_unchanged()
    return snapshot


def _has_all_columns(view: View) -> bool:
    return view.columns == tuple(view.snapshots[0].by_name)


def _refreshed_rows(view: View) -> View:
    now = (replace(_now(s), is_later_part=s.is_later_part) for s in view.snapshots)
    stores = list(map(View.of, now))
    if not _has_all_columns(view):
        stores = [store.select(view.columns) for store in stores]
    whole = concat(stores) if len(stores) > 1 else stores[0]
    whole = replace(whole, lacks_parts=whole.lacks_parts or view.lacks_parts)
    if view.is_whole:
        return whole
    blocks = _followed_blocks(view, [store.snapshots[0] for store in stores])
    rows = rowset.from_blocks((rows[rows >= 0] for rows in blocks), view.rows, len(whole))
    return whole.with_rows(rows)


def _refreshed_items(view: View, items: Items) -> View:
    if view.is_whole:
        return _all_items(view, items, refresh(items.parent))
    whole, moved = _moved_items(view, items)
    if isinstance(view.rows, rowset.Runs):
        firsts, counts = view.rows.extents
        firsts = moved(firsts)
        return whole.with_rows(rowset.Runs(rowset.extents, (firsts, counts * (firsts >= 0))))
    blocks = (numbers[numbers >= 0] for numbers in map(moved, rowset.blocks(view.rows)))
    return whole.with_rows(rowset.from_blocks(blocks, view.rows, int(whole.bounds[-1])))


def _all_items(view: View, items: Items, parent: View) -> View:
    whole = explode(parent, items.names, items.read_lengths)
    return whole if _has_all_columns(view) else whole.select(view.columns)


def _moved_items(view: View, items: Items) -> tuple[View, Callable[[Indices], Indices]]:
    """Return all items as they now are, and a function from stored items to the new ones, or -1."""
    whole = _all_items(view, items, parent := refresh(items.parent))
    # The position in the new parent of each row of the old one, or -1.
    places = np.concatenate([[-1], *_followed_blocks(items.parent, parent.snapshots)])[1:]
    if not parent.is_whole:
        places = np.where(places < 0, -1, np.cumsum(places >= 0) - 1)
    snapshot = whole.snapshots[0]
    assert isinstance(snapshot, ItemSnapshot)
    starts, lengths = items.extents()
    new_starts, new_lengths = (np.append(own, 0)[places] for own in snapshot.items.extents())
    order = np.lexsort((lengths, starts))
    sorted_starts = starts[order]

    def moved(numbers: Indices) -> Indices:
        rows = order[sorted_starts.searchsorted(numbers, "right") - 1]
        if ((places[rows] >= 0) & (new_lengths[rows] != lengths[rows])).any():
            raise StaleStoreError(
                f"{view.location}: rows of {items.names[0]!r} have changed in length, so these "
                "items are gone. Explode and split the refreshed store again."
            )
        return np.where(places[rows] < 0, -1, numbers - starts[rows] + new_starts[rows])

    return whole, moved


def _followed_blocks(
    view: View, snapshots: Sequence[Snapshot], offsets: Indices | None = None
) -> Iterator[Indices]:
    """Yield where a view's rows are, or -1, if its snapshots are now these, at these offsets."""
    offsets = bounds_of([snapshot.rows for snapshot in snapshots]) if offsets is None else offsets
    for rows in rowset.blocks(view.rows):
        parts, numbers = view.bounds[1:].searchsorted(rows, "right"), np.empty_like(rows)
        for part in np.unique(parts).tolist():
            old, new, here = view.snapshots[part], snapshots[part], parts == part
            if not old.history.shared_ids(new.history):
                raise _unrelated(old, new)
            local = followed(rows[here] - view.bounds[part], old.history, new.history)
            numbers[here] = np.where(local < 0, -1, local + offsets[part])
        yield numbers


def _unrelated(old: Snapshot, new: Snapshot) -> Exception:
    if old.location != new.location:
        return ArgumentError(
            f"The view has rows of {old.location}, which are not rows of {new.location}. To match "
            "the rows of two stores, use a key column."
        )
    return StaleStoreError(
        f"{new.location} has been replaced since this view was made, so the view's rows are gone. "
        "Open the store again, and choose the rows anew."
    )


def stored_numbers(view: View, snapshot: Snapshot) -> Indices:
    """Return where each of a view's rows is in a snapshot, or -1 if it is gone."""
    if any(isinstance(part, ItemSnapshot) for part in view.snapshots):
        raise ArgumentError(
            f"{snapshot.location}: an exploded view has items, and only whole rows can be changed. "
            "Pass a view of the rows, such as store.take(items['row'].unique())."
        )
    count = len(view.snapshots)
    blocks = _followed_blocks(view, [snapshot] * count, np.zeros(count, np.int64))
    return np.concatenate([np.empty(0, np.int64), *blocks])


def require_unmoved(view: View) -> None:
    """Raise if the stored numbers of a view's rows now stand for other rows, or for none."""

    def now(snapshot: Snapshot) -> Snapshot:
        # Stores on an object store never change, and one that is gone has no rows to mistake.
        with suppress(FileNotFoundError):
            return snapshot if snapshot.storage.is_remote else _now(snapshot)
        return snapshot

    snapshots = list(map(now, view.snapshots))
    if all(
        old.history.deleted == new.history.deleted
        and old.history.shared_ids(new.history) == old.history.born
        for old, new in zip(view.snapshots, snapshots, strict=True)
    ):
        return
    view = rows_behind(view)
    blocks = _followed_blocks(view, snapshots, view.bounds)
    if not all(map(np.array_equal, blocks, rowset.blocks(view.rows))):
        raise StaleStoreError(
            f"{view.location}: rows have moved since this view was made, so its indices would name "
            f"other rows. Pass the view itself to fst.update and fst.delete. {ADVICE}"
        )
