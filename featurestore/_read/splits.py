"""Splits of a view: reads the column that a split rests on, for the planner to choose by."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._errors import ArgumentError
from featurestore._plan import identity, rowset, splits
from featurestore._plan.group_splits import grouped_parts, stratified_group_parts
from featurestore._plan.items import ROW, is_repeated
from featurestore._plan.rounding import Shares
from featurestore._plan.rowset import Listed, Range, RowSet, Runs
from featurestore._plan.splits import Cohort
from featurestore._plan.view import View
from featurestore._read.labels import check_labels, read_labels
from featurestore._read.scan import scan_values


@dataclass(frozen=True)
class Splitter:
    seed: splits.Seed
    memory: int
    stratify: str | None = None
    groups: str | Literal[False] | None = None
    key: str | None = None
    # Whether the parts must have exactly their shares. The view is then split by position.
    is_exact: bool = False

    def split(self, view: View, fractions: Any) -> list[View]:
        shares, are_counts = splits.check_shares(fractions, len(view))
        masks, keep = replace(self, is_exact=are_counts)._masks(view, shares)
        return list(map(keep, masks))

    def folds(self, view: View, count: int) -> list[tuple[View, View]]:
        """Return each of `count` equal parts, after the rest of the view."""
        leaves_one_out = replace(self, is_exact=count == len(view))
        masks, keep = leaves_one_out._masks(view, [Fraction(1, count)] * count)
        if not all(mask.any() for mask in masks):
            raise ArgumentError(
                f"{view.location}: one of the {count} folds would be empty, since keys and small "
                "writes fall into folds at random. Ask for fewer folds, or pass another seed."
            )
        whole = functools.reduce(np.bitwise_or, masks)
        return [(keep(whole ^ mask), keep(mask)) for mask in masks]

    def _masks(self, view: View, shares: Shares) -> tuple[list[Array], Callable[[Array], View]]:
        """Return a packed mask for each share, and the function that makes a view of one."""
        groups = None if self.groups is False else self.groups
        if self.key is not None and (self.stratify, groups) != (None, None):
            raise ArgumentError(
                "Give at most one of key and stratify, or of key and groups: a key's part cannot "
                "depend on other rows. A key that rows share keeps them together, as groups does."
            )
        if self.groups is None and self.key is None and is_repeated(view, ROW):
            groups = ROW
        # A part's hashes are all on one side of a cut, so splitting it alike needs other hashes.
        kind = f"{self.seed}/{self.key}/{groups}"
        depth = 0 if self.is_exact and self.key is None else view.splits.count(kind)
        chooser = replace(self, groups=groups, seed=f"{self.seed}/{depth}" if depth else self.seed)
        marked, runs = replace(view, splits=(*view.splits, kind)), view.rows
        if groups and not self.stratify and isinstance(runs, Runs) and is_repeated(view, groups):
            # Each run is the items of one row, and so in one group. Its first item speaks for it.
            lengths = runs.extents[1]
            parts = chooser._parts(view.take(bounds_of(lengths)[:-1]), shares, lengths)
            masks = splits.pack_parts(parts, len(lengths), len(shares))
            return masks, lambda mask: marked.with_rows(runs.keep(mask))
        masks = splits.pack_parts(chooser._parts(view, shares), len(view), len(shares))
        return masks, marked.filter_packed

    def _parts(self, view: View, shares: Shares, repeats: Indices | None = None) -> Iterator[Array]:
        if self.key is not None:
            return splits.keyed_parts(self._keys(view, self.key), len(view), shares, self.seed)
        if self.is_exact or rowset.ascends(view.rows):
            return self._in_stored_order(view, shares, repeats)
        rows = view.rows.at(np.arange(len(view)))
        order, parts = np.argsort(rows, kind="stable"), np.empty(len(rows), np.int64)
        ascending = view.with_rows(Listed(rows[order]))
        blocks = self._in_stored_order(
            ascending, shares, None if repeats is None else repeats[order]
        )
        parts[order] = np.concatenate(list(blocks))
        return splits.in_blocks(parts)

    def _in_stored_order(
        self, view: View, shares: Shares, repeats: Indices | None
    ) -> Iterator[Array]:
        cohorts = [(Cohort(len(view)), None)] if self.is_exact else list(_cohorts(view))
        own = [cohort for cohort, _ in cohorts]
        if self.stratify is not None:
            codes = read_labels(view, self.stratify, self.memory, "stratify")[1]
            if self.groups is not None:
                return stratified_group_parts(codes, self._groups(view)[1], own, shares, self.seed)
            pieces = np.split(codes, np.cumsum([cohort.rows for cohort in own], dtype=np.int64))
            return itertools.chain.from_iterable(
                splits.stratified_parts(piece, shares, self.seed, cohort)
                for piece, cohort in zip(pieces, own, strict=False)
            )
        if self.groups is not None:
            return grouped_parts(*self._groups(view), own, shares, self.seed, repeats)
        # Under a nested split's hash the whole store is never cut, so there is no drift to follow.
        is_nested = isinstance(self.seed, str)
        return itertools.chain.from_iterable(
            splits.random_parts(cohort, shares, self.seed, None if is_nested else whole)
            for cohort, whole in cohorts
        )

    def _groups(self, view: View) -> tuple[Array, Indices]:
        """Return the groups' values, and each row's code among them."""
        name: Any = self.groups
        if name != ROW or not is_repeated(view, ROW):
            return read_labels(view, name, self.memory, "groups")
        # The column itself holds positions, which change when earlier rows are deleted.
        none = np.empty(0, np.uint64)
        ids = np.unique(np.concatenate([none, *map(np.unique, identity.row_ids(view))]))
        dtype = np.min_scalar_type(-len(ids) - 1)
        codes = (ids.searchsorted(block).astype(dtype) for block in identity.row_ids(view))
        return ids, np.concatenate([np.empty(0, dtype), *codes])

    def _keys(self, view: View, name: str) -> Iterator[Array]:
        if name == ROW and is_repeated(view, ROW):
            yield from identity.row_ids(view)
            return
        check_labels(view, name, "key")
        if view.spec(name).dtype.kind not in "iuO":
            raise ArgumentError(
                f"{view.location}: key needs a column of integers or strings, but {name!r} holds "
                f"{view.spec(name).describe()}."
            )
        with closing(scan_values(view, name, self.memory)) as blocks:
            for block in blocks:
                yield from splits.in_blocks(block.ravel())


def _cohorts(view: View) -> Iterator[tuple[Cohort, tuple[Cohort, Cohort] | None]]:
    """Yield a sorted view's rows by generation, each with `random_parts`' `whole`."""

    def cohort(generation: identity.Generation, rows: RowSet, first: int, stop: int) -> Cohort:
        def ids(low: int, high: int) -> Array:
            return generation.ids(rows.at(np.arange(first + low, first + high)))

        return Cohort(stop - first, ids, generation.first_id)

    every = list(identity.generations(view))
    stops = view.rows.rank(np.array([each.rows.stop for each in every], np.int64)).tolist()
    for each, first, stop in zip(every, [0, *stops], stops, strict=False):
        if first == stop:
            continue
        whole = None
        if len(each.rows) < len(each.born) and each.snapshot is identity.stored(each.snapshot):
            born = functools.partial(_id_range, np.uint64(each.first_id))
            live = cohort(each, Range(0, each.rows.stop), each.rows.start, each.rows.stop)
            whole = Cohort(len(each.born), born), live
        yield cohort(each, view.rows, first, stop), whole


def _id_range(first: np.uint64, start: int, stop: int) -> Array:
    return np.arange(start, stop, dtype=np.uint64) + first
