"""Splits of a view: reads the column that a split rests on, for the planner to choose by."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from featurestore._base.rows import Array, dense
from featurestore._errors import ArgumentError
from featurestore._plan import splits
from featurestore._plan.plan import Order, Plan
from featurestore._plan.rowset import BLOCK
from featurestore._plan.view import View
from featurestore._read.scan import check_labels, read_codes
from featurestore._read.stream import SlotRange, read_batches


@dataclass(frozen=True)
class Splitter:
    seed: int
    memory: int
    stratify: str | None = None
    groups: str | None = None
    key: str | None = None

    def masks(self, view: View, shares: splits.Shares) -> list[Array]:
        """Return a packed mask of the view's positions for each share."""
        return splits.pack_parts(self._parts(view, shares), len(view), len(shares))

    def _parts(self, view: View, shares: splits.Shares) -> Iterator[Array]:
        if sum(name is not None for name in (self.stratify, self.groups, self.key)) > 1:
            raise ArgumentError("Give at most one of stratify, groups and key.")
        if self.stratify is not None:
            codes = read_codes(view, self.stratify, self.memory, "stratify")
            return splits.stratified_parts(codes, shares, self.seed)
        if self.groups is not None:
            codes = read_codes(view, self.groups, self.memory, "groups")
            return splits.grouped_parts(codes, shares, self.seed)
        if self.key is not None:
            return splits.keyed_parts(self._keys(view, self.key), shares, self.seed)
        return splits.random_parts(len(view), shares, self.seed)

    def _keys(self, view: View, name: str) -> Iterator[Array]:
        check_labels(view, name, "key")
        if view.spec(name).dtype.kind not in "iuO":
            raise ArgumentError(
                f"{view.location}: key needs a column of integers or strings, but {name!r} holds "
                f"{view.spec(name).describe()}."
            )
        plan = Plan(view.select([name]), Order(self.memory))
        with closing(read_batches([SlotRange(plan, 0, len(view), BLOCK)])) as batches:
            for batch in batches:
                yield dense(batch[name]).ravel()
