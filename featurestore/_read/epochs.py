"""What `batches` and the torch loader share: plans for epoch after epoch, and padding."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size, whole_number
from featurestore._base.caching import cached_property
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Batch, Indices, Ragged, lengths_name
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._format.schema import ArraySpec
from featurestore._format.times import TimeError, in_unit
from featurestore._plan.draws import Draw, drawn_bytes
from featurestore._plan.plan import Order, Plan, balanced_positions, weighted_positions
from featurestore._plan.view import View
from featurestore._read.in_place import InPlace
from featurestore._read.labels import check_labels, read_labels
from featurestore._read.pairing import in_view_order
from featurestore._read.rows import read_lengths
from featurestore._read.scan import ragged_bytes, scan_values
from featurestore._read.sorted_labels import made_fair

# Drawing from fixed rows is worth a warning if it leaves this much of each unused.
_WASTED_ROW_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class Epochs:
    """Makes plans over `columns` of a view. The `balance` column need not be one of them.

    Lengths and labels are read once, when the first plan is made.
    """

    view: View
    columns: tuple[str, ...]
    memory: int
    shuffle: bool = False
    balance: str | None = None
    bucket: int = 0
    max_length: int | None = None
    packed: tuple[str, ...] = ()
    weights: Array | None = None
    draws: tuple[Draw, ...] = ()
    # The `short_run` and `stages` of each `memory`. As a field, it is sent on to workers.
    runs: dict[int, tuple[int, int]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.balance is not None and self.weights is not None:
            raise ArgumentError(
                f"{self.view.location}: give balance or weights, but not both. To combine them, "
                "divide each row's weight by the total weight of its class."
            )
        if self.balance is not None:
            check_labels(self.view, self.balance, "balance")
        if self.bucket and not any(self.view.spec(name).is_ragged for name in self.columns):
            raise ArgumentError(f"{self.view.location}: bucket needs a ragged column to sort by.")
        for draw in self.draws:
            _check_draw(self.view, draw)

    def order(self, seed: int, epoch: int) -> Order:
        shuffle = self.shuffle or self.balance is not None or self.weights is not None
        return Order(self.memory, shuffle, seed, epoch, self.bucket)

    def plan(self, seed: int, epoch: int) -> Plan:
        return self.plan_for(self.order(seed, epoch))

    def plan_for(self, order: Order) -> Plan:
        """Take an order as it is. That of a resumed epoch may have another budget or bucket."""
        short_run, stages = self.fair_runs(order)
        return replace(self.usual_plan(order), short_run=short_run, stages=stages)

    def fair_runs(self, order: Order, ranks: int = 1) -> tuple[int, int]:
        """Return what sorted labels need. It is found once, and holds for every seed and epoch."""
        if order.shuffle and order.memory not in self.runs:
            plan = made_fair(self.usual_plan(replace(order, seed=0, epoch=0)), ranks=ranks)
            self.runs[order.memory] = plan.short_run, plan.stages
        return self.runs[order.memory] if order.shuffle else (0, 0)

    def usual_plan(self, order: Order) -> Plan:
        """Return the plan that takes no notice of sorted labels."""
        view, sizes = self._selected, self._ragged_bytes
        if (drawn := self._drawn(order)) is not None:
            view, sizes = view.take(drawn), None if sizes is None else sizes[drawn]
        fixed = [name for name in self.columns if not view.spec(name).is_ragged]
        unread = sum(view.row_bytes(name) - self.row_bytes(name) for name in fixed)
        return Plan(view, order, sizes, -unread, max_length=self.max_length, packed=self.packed)

    def row_bytes(self, name: str) -> int:
        """Return the memory that a row of a column takes as it is read; about the mean."""
        spec, size = self.view.spec(name), drawn_bytes(self.view, name, self.draws)
        if spec.is_ragged and self.max_length is not None:
            return min(size, self.max_length * spec.values.row_bytes)
        return size

    def _drawn(self, order: Order) -> Indices | None:
        if self.weights is not None:
            return weighted_positions(self.weights, order)
        return None if self.balance is None else balanced_positions(self._codes, order)

    @cached_property
    def _selected(self) -> View:
        return self.view.select(self.columns)

    @cached_property
    def _ragged_bytes(self) -> Indices | None:
        return ragged_bytes(self._selected, self.draws)

    @cached_property
    def _codes(self) -> Indices:
        assert self.balance is not None
        return read_labels(self.view, self.balance, self.memory, "balance")[1]


def _check_draw(view: View, draw: Draw) -> None:
    def lengths(name: str) -> Indices:
        length = view.spec(name).row_shape[0]
        return read_lengths(view, name) if length is None else np.broadcast_to(length, len(view))

    for first, second in pairwise(draw.columns):
        ours, theirs = lengths(first), lengths(second)
        if len(unequal := np.flatnonzero(ours != theirs)):
            row = unequal[0]
            raise SchemaError(
                f"{view.location}: row {row} has {ours[row]} items in {first!r}, but {theirs[row]} "
                f"in {second!r}, so they cannot go in step; {len(unequal):,} of the {len(view):,} "
                "rows differ. Filter them out, or give each column a key of its own."
            )
    for name in draw.columns:
        size, drawn = view.row_bytes(name), drawn_bytes(view, name, [draw])
        if not view.spec(name).is_ragged and size - drawn >= max(_WASTED_ROW_BYTES, drawn):
            advice = f"copy the store with fst.write(new_path, store, ragged={name!r})"
            if isinstance(view.snapshots[0].storage, InPlace):
                advice = f"pass ragged={name!r} to fst.open"
            warn(
                f"{view.location}: column {name!r} is not ragged, so all {format_size(size)} of a "
                f"row are read for {draw.count:,} of its items. To read only those, {advice}."
            )


def row_weights(view: View, given: Any, memory: int) -> Array | None:
    """Return a checked copy of the weights in a column or an array, scaled to at most 1."""
    if given is None:
        return None
    what, given = "weights", in_view_order(view, given, "weights", memory)
    if isinstance(given, str):
        check_labels(view, given, "weights")
        what = f"the weights in column {given!r}"
        with closing(scan_values(view, given, memory)) as blocks:
            given = np.concatenate([np.empty(0, view.spec(given).dtype), *map(np.ravel, blocks)])
    weights = np.asarray(given.detach().cpu() if is_instance(given, "torch", "Tensor") else given)
    if weights.shape != (len(view),) or weights.dtype.kind not in "biuf":
        raise ArgumentError(
            f"{view.location}: {what} must be one number for each of the {len(view):,} rows, not "
            f"{weights.dtype} of shape {weights.shape}. For a weight by class, index it with the "
            "labels, as in by_class[store['y'][:]]."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ArgumentError(
            f"{view.location}: {what} must be finite and not negative, but row {bad[0]} has "
            f"{weights[bad[0]]}. To leave a row out, give it the weight 0."
        )
    if len(view) and not weights.any():
        raise ArgumentError(f"{view.location}: {what} are all 0, so there is no row to draw.")
    scaled: Array = np.divide(weights, weights.max(initial=0), dtype=np.float64)
    return scaled


@dataclass(frozen=True)
class Padding:
    """How ragged rows are handed out: cut at `max_length`, and padded unless `pad` is None."""

    pad: Any = None
    max_length: int | None = None

    def check(self, view: View) -> None:
        ragged = [spec for spec in map(view.spec, view.columns) if spec.is_ragged]
        if self.max_length is not None:
            whole_number(self.max_length, "max_length", minimum=1)
        if not ragged and (self.pad is not None or self.max_length is not None):
            raise ArgumentError(f"{view.location}: pad and max_length need a ragged column.")
        for spec in ragged if self.pad is not None else ():
            if lengths_name(spec.name) in view.columns:
                raise ArgumentError(
                    f"{view.location}: padding adds {lengths_name(spec.name)!r} to each batch, but "
                    "a column has that name. Leave it out with select."
                )
            if not _holds(spec.values, self.pad):
                raise ArgumentError(
                    f"{view.location}: column {spec.name!r} holds {spec.values.data_type}, which "
                    f"cannot be padded with {self.pad!r}."
                )

    def apply(self, batch: Batch) -> dict[str, Any]:
        """Turn ragged rows into lists of arrays, or into one array followed by the lengths."""
        out: dict[str, Array | list[Array]] = {}
        for name, rows in batch.items():
            if not isinstance(rows, Ragged):
                out[name] = rows
            elif self.pad is None:
                out[name] = rows.tolist(self.max_length)
            else:
                out[name], out[lengths_name(name)] = rows.padded(self.pad, self.max_length)
        return out


def _holds(spec: ArraySpec, value: Any) -> bool:
    dtype = spec.dtype
    if spec.is_text or isinstance(value, str | bytes):
        return spec.is_text and isinstance(value, type(spec.blank))
    if dtype.kind in "mM":
        if not isinstance(value, dtype.type):
            return False
        try:
            in_unit(np.array([value]), dtype)
        except TimeError:
            return False
        return True
    try:
        with np.errstate(all="raise", under="ignore"):
            cast = np.asarray(value).astype(dtype)
    except (TypeError, ValueError, ArithmeticError):
        return False
    return cast.ndim == 0 and (dtype.kind in "fc" or bool(cast == value))
