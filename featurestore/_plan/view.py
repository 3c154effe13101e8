"""A selection of rows and columns from snapshots. Nothing here reads a chunk."""

import contextlib
import difflib
import functools
import hashlib
import itertools
import json
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.caching import cached_property
from featurestore._base.memory import range_array
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingKeyError,
    RowIndexError,
    SchemaError,
)
from featurestore._format.meanings import check_meanings, feature_difference, joined_provenance
from featurestore._format.metadata import load_snapshot
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._plan import rowset
from featurestore._plan.rowset import Range, RowSet


@dataclass(frozen=True, eq=False)
class View:
    """`rows` numbers the rows of `snapshots`, laid end to end."""

    snapshots: tuple[Snapshot, ...]
    rows: RowSet
    columns: tuple[str, ...]
    # Whether `concat` left out a store whose writer has yet to give it columns.
    lacks_parts: bool = False
    # Whether no rows have been chosen, so that a refresh takes in new ones.
    is_whole: bool = False
    # The kind and seed of each split that led here. Splitting alike again needs another hash.
    splits: tuple[str, ...] = ()

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        return cls((snapshot,), Range(0, snapshot.rows), tuple(snapshot.by_name), is_whole=True)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def bounds(self) -> Indices:
        """Where each snapshot's rows start, followed by their total."""
        return bounds_of([snapshot.rows for snapshot in self.snapshots])

    @property
    def complete(self) -> bool:
        return not self.lacks_parts and all(snapshot.complete for snapshot in self.snapshots)

    @property
    def location(self) -> str:
        """What to call the view in a message."""
        first, *others = dict.fromkeys(snapshot.location for snapshot in self.snapshots)
        return f"{first} (and {len(others)} more)" if others else first

    @cached_property
    def fingerprint(self) -> str:
        """Equal for views of the same values in the same order, wherever the stores are."""
        total = hashlib.sha256(rowset.digest(self.rows) + repr(self.columns).encode())
        for snapshot in self.snapshots:
            for name in self.columns:
                total.update(snapshot.digest(name))
        return total.hexdigest()[:32]

    def spec(self, name: str, asker: str = "this") -> ColumnSpec:
        """Return a column's spec in the first snapshot. All agree on dtype and row shape."""
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"{self.location}: {asker} takes the name of a column ({listing(self.columns)}), "
                f"not a {type(name).__name__}. fst.add_columns makes a column of other values."
            )
        if name not in self._names:
            close = difflib.get_close_matches(name.lower(), self.columns, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "Use one of those."
            first = getattr(self.snapshots[0], "stored", self.snapshots[0])
            if name not in first.by_name and not first.storage.is_remote:
                with contextlib.suppress(OSError):
                    if name in load_snapshot(first.storage).by_name:
                        advice = (
                            "The store has changed since this Store was opened, and has it now. "
                            "store.refresh() gives the same rows with the new columns."
                        )
            raise MissingKeyError(
                f"{self.location} has no column {name!r:.80}. "
                f"Its columns are: {listing(self.columns)}. {advice}"
            )
        return self.snapshots[0].by_name[name]

    def row_bytes(self, name: str | None = None) -> int:
        """Return the memory that a row of one column takes, or of all; the mean where it varies."""
        if name is None:
            return sum(map(self.row_bytes, self.columns))
        # Kept, as a plan asks often, and a view may have thousands of snapshots.
        if name not in self._row_bytes:
            self._row_bytes[name] = max(s.by_name[name].row_bytes for s in self.snapshots)
        return self._row_bytes[name]

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.columns)

    @cached_property
    def _row_bytes(self) -> dict[str, int]:
        return {}

    def provenance(self, name: str) -> dict[str, Any] | None:
        """Return what made a column in all of the snapshots, or refuse two models."""
        distinct = {s.by_name[name].values.provenance: s for s in self.snapshots}.values()
        record = self.snapshots[0].provenance(name)
        for snapshot in distinct:
            where = f"{snapshot.location} and the stores before it"
            record = joined_provenance(record, snapshot.provenance(name), name, where)
        return record

    def whole(self) -> "View":
        """Return the same columns with every row of the underlying stores."""
        return replace(self, rows=Range(0, int(self.bounds[-1])))

    def select(self, names: Iterable[str]) -> "View":
        columns = tuple(dict.fromkeys(self.spec(name).name for name in names))
        if columns == self.columns:
            return self
        return View(
            self.snapshots, self.rows, columns, self.lacks_parts, self.is_whole, self.splits
        )

    def with_rows(self, rows: RowSet) -> "View":
        return replace(self, rows=rows, is_whole=False)

    def take(self, key: Any) -> "View":
        """Return the rows at a slice, or at positions that may repeat or count from the end."""
        if isinstance(key, slice):
            return self.with_rows(rowset.sliced(self.rows, self.check_slice(key)))
        return self.with_rows(rowset.from_rows(self.rows.at(self.check_positions(key))))

    def filter(self, mask: Array) -> "View":
        if mask.shape != (len(self),) or (mask.dtype != bool and len(self)):
            raise RowIndexError(
                f"{self.location}: a mask needs one bool for each of the {len(self):,} rows, but "
                f"this is {mask.dtype} of shape {mask.shape}. For row numbers, use take."
            )
        return self.filter_packed(np.packbits(mask.astype(bool, copy=False), bitorder="little"))

    def filter_packed(self, packed: Array) -> "View":
        return self.with_rows(rowset.masked(self.rows, packed))

    def check_slice(self, key: slice) -> slice:
        try:
            key.indices(len(self))
        except (TypeError, ValueError) as error:
            raise RowIndexError(f"{self.location}: cannot take rows {key}: {error}.") from None
        return key

    def index_array(self, key: Any) -> Array:
        """Like `index_array`, but a range past the rows is refused before it is spelled out."""
        if isinstance(key, range) and key:
            self.check_position(key[0])
            self.check_position(key[-1])
        return index_array(key)

    def check_positions(self, key: Any) -> Indices:
        """Return a new array of the positions, counted from the start."""
        positions, count = self.index_array(key), len(self)
        if positions.ndim != 1 or (positions.dtype.kind not in "iu" and positions.size):
            advice = " For a mask, use filter." if positions.dtype == bool else ""
            raise RowIndexError(
                f"{self.location}: row numbers must be a flat list of integers, not "
                f"{positions.dtype} of shape {positions.shape}.{advice}"
            )
        if not positions.size:
            return np.empty(0, np.int64)
        lowest = int(positions.min())
        self.check_position(lowest)
        self.check_position(int(positions.max()))
        positions = positions.astype(np.int64)
        if lowest < 0:
            positions[positions < 0] += count
        return positions

    def check_position(self, position: int) -> int:
        count = len(self)
        if not -count <= position < count:
            raise RowIndexError(
                f"{self.location}: row {position} is out of range for {count:,} rows."
            )
        return position % count


def index_array(key: Any) -> Array:
    """Return an index or a mask as an array, whichever library it came from."""
    if isinstance(key, range):
        return range_array(key)
    try:
        array = np.asarray(key.cpu() if is_instance(key, "torch", "Tensor") else key)
    except ValueError as error:
        raise RowIndexError(f"{key!r:.80} is not a valid index: {error}") from None
    except TypeError:
        raise RowIndexError(
            f"A {type(key).__name__} is not a valid index. Give row numbers or a mask; a view's "
            "row numbers are view.indices."
        ) from None
    # NumPy's own type for bytes drops their trailing zeros.
    return np.asarray(key, object) if array.dtype.kind == "S" else array


def concat(views: Sequence[View]) -> View:
    if not views:
        raise ArgumentError("concat needs at least one store.")
    lacking = any(view.lacks_parts or not (view.columns or view.complete) for view in views)
    # A store that nothing was ever appended to has no columns to agree on.
    views = [view for view in views if view.columns] or views[:1]
    first = views[0]
    for view in views[1:]:
        if set(view.columns) != set(first.columns):
            raise SchemaError(
                f"Cannot concat {first.location}, with columns {listing(first.columns)}, and "
                f"{view.location}, with {listing(view.columns)}. Select the same columns in both."
            )
        for name in first.columns:
            ours, theirs = first.spec(name).describe(), view.spec(name).describe()
            if ours != theirs:
                raise SchemaError(
                    f"Cannot concat: column {name!r} holds {ours} in {first.location}, but "
                    f"{theirs} in {view.location}. Leave it out with select, or rewrite it."
                )
    snapshots = tuple(snapshot for view in views for snapshot in view.snapshots)
    for name in first.columns:
        _compare_features(snapshots, name)
        described = {json.dumps(s.attrs[name]): s for s in snapshots if name in s.attrs}
        for a, b in itertools.combinations(described.values(), 2):
            check_meanings({name: a.attrs[name]}, b.attrs, f"{a.location} and {b.location}")
    rows = rowset.concatenate([v.rows for v in views], [int(v.bounds[-1]) for v in views])
    splits = functools.reduce(operator.or_, (Counter(view.splits) for view in views))
    is_whole = all(view.is_whole for view in views)
    view = View(snapshots, rows, first.columns, lacking, is_whole, tuple(splits.elements()))
    for name in view.columns:
        view.provenance(name)
    return view


def _compare_features(snapshots: Sequence[Snapshot], name: str) -> None:
    """Hold stores to the rule for appends, except that a view cannot reorder features."""
    # One store for each distinct record, since thousands of parts may name thousands of features.
    distinct = {s.by_name[name].values.provenance: s for s in snapshots}.values()
    known = {tuple(s.by_name[name].values.feature_names()): s.location for s in distinct}
    known.pop((), None)
    for (ours, here), (theirs, there) in itertools.combinations(known.items(), 2):
        if difference := feature_difference(ours, theirs):
            raise SchemaError(
                f"Cannot concat: column {name!r} has the feature {difference[0]!r} in {here} where "
                f"{there} has {difference[1]!r}. If only their order differs, append one store to "
                'the other with fst.write(path, store, mode="a"), which aligns features by name.'
            )
