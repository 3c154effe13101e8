"""Splits of a view: reads the column that a split rests on, for the planner to choose by."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from featurestore._base.rows import Array, bounds_of, dense
from featurestore._errors import ArgumentError
from featurestore._plan import splits
from featurestore._plan.items import is_repeated
from featurestore._plan.plan import Order, Plan
from featurestore._plan.rowset import BLOCK, Runs
from featurestore._plan.view import View
from featurestore._read.labels import check_labels, read_labels
from featurestore._read.stream import SlotRange, read_batches


@dataclass(frozen=True)
class Splitter:
    seed: int
    memory: int
    stratify: str | None = None
    groups: str | None = None
    key: str | None = None

    def split(self, view: View, shares: splits.Shares) -> list[View]:
        masks, keep = self._masks(view, shares)
        return list(map(keep, masks))

    def folds(self, view: View, count: int) -> list[tuple[View, View]]:
        """Return each of `count` equal parts, after the rest of the view."""
        masks, keep = self._masks(view, [Fraction(1, count)] * count)
        whole = functools.reduce(np.bitwise_or, masks)
        return [(keep(whole ^ mask), keep(mask)) for mask in masks]

    def _masks(
        self, view: View, shares: splits.Shares
    ) -> tuple[list[Array], Callable[[Array], View]]:
        """Return a packed mask for each share, and the function that makes a view of one."""
        if self.key is not None and (self.stratify, self.groups) != (None, None):
            raise ArgumentError(
                "Give at most one of key and stratify, or of key and groups: a key's part cannot "
                "depend on other rows. A key that rows share keeps them together, as groups does."
            )
        runs = view.rows
        if (
            self.groups is None
            or self.stratify is not None
            or not (isinstance(runs, Runs) and is_repeated(view, self.groups))
        ):
            masks = splits.pack_parts(self._parts(view, shares), len(view), len(shares))
            return masks, view.filter_packed
        # Each run is the items of one row, and so in one group. Its first item speaks for it.
        lengths = runs.extents[1]
        codes = read_labels(view.take(bounds_of(lengths)[:-1]), self.groups, self.memory, "groups")[
            1
        ]
        parts = splits.grouped_parts(codes, shares, self.seed, lengths)
        masks = splits.pack_parts(parts, len(lengths), len(shares))
        return masks, lambda mask: replace(view, rows=runs.keep(mask))

    def _parts(self, view: View, shares: splits.Shares) -> Iterator[Array]:
        if self.stratify is not None:
            codes = read_labels(view, self.stratify, self.memory, "stratify")[1]
            if self.groups is not None:
                groups = read_labels(view, self.groups, self.memory, "groups")[1]
                return splits.stratified_group_parts(codes, groups, shares, self.seed)
            return splits.stratified_parts(codes, shares, self.seed)
        if self.groups is not None:
            codes = read_labels(view, self.groups, self.memory, "groups")[1]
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
