"""The explored rows, followed through changes to their store."""

import os

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._format.metadata import ROOT_KEY, encode_root
from featurestore._format.snapshot import Snapshot
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.view import View
from featurestore._read.changes import current, stale_error
from featurestore._read.in_place import InPlace
from featurestore._read.refresh import follow


class FollowedRows:
    """`view` has the rows that are left. A row's *number* is its position in the first view.

    Numbers do not move, so what the user holds for each row, such as an audit, still fits them.
    """

    def __init__(self, view: View) -> None:
        self.first = self.view = view
        # The numbers of the deleted rows, ascending.
        self.gone: Indices = np.empty(0, np.int64)
        self._stamps: list[object] | None = None

    def catch_up(self) -> bool:
        """Take in any change to the store, and return whether there was one."""
        snapshots = _changeable(self.view)
        try:
            files = [os.stat(f"{snapshot.location}/{ROOT_KEY}") for snapshot in snapshots]
        except OSError:  # Reading will say what has become of the store.
            return False
        stamps: list[object] = [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files]
        is_changed = stamps != self._stamps and any(
            encode_root(current(snapshot.storage)) != encode_root(snapshot)
            for snapshot in snapshots
        )
        if is_changed:
            self.view, self.gone = follow(self.first)
        self._stamps = stamps
        return is_changed

    def are_left(self, numbers: Indices) -> Array:
        return ~np.isin(numbers, self.gone)

    def positions(self, numbers: Indices) -> Indices:
        """Return where rows that are left are in `view`."""
        return numbers - self.gone.searchsorted(numbers) if len(self.gone) else numbers

    def numbers(self, positions: Indices) -> Indices:
        left_before = self.gone - np.arange(len(self.gone))
        return positions + left_before.searchsorted(positions, "right")


def is_rewritten(view: View, name: str) -> bool:
    """Whether some of a column has been written anew since the view was made."""
    columns = ((s.storage, s.by_name[name]) for s in _changeable(view) if name in s.by_name)
    return any(stale_error(storage, spec) for storage, column in columns for spec in column.arrays)


def _changeable(view: View) -> list[Snapshot]:
    stored = (s.stored if isinstance(s, ItemSnapshot) else s for s in view.snapshots)
    return [s for s in stored if not (s.storage.is_remote or isinstance(s.storage, InPlace))]
