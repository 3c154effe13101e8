"""Folds that are given as pairs of stores, such as those of `Store.folds`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from featurestore._base.rows import Indices
from featurestore._errors import ArgumentError
from featurestore._plan.view import View
from featurestore._read.refresh import stored_numbers
from featurestore._store import Store, view_of
from featurestore.sklearn._context import Context, Fold, pick


def folds_of(cv: Any, rows: Indices | None, estimator: Any, context: Context) -> list[Fold]:
    """Return the folds of these rows. Within an outer fold, stores give only their rows in it."""

    def positions(part: Any) -> Any:
        if not isinstance(part, Store):
            return part
        return np.flatnonzero(pick(_members(view_of(part, "cv"), context), rows))

    if isinstance(cv, Iterable) and not isinstance(cv, str) and not hasattr(cv, "split"):
        cv = [cv] if isinstance(cv, Store) else list(cv)
        if any(isinstance(pair, Store) for pair in cv):
            raise ArgumentError("cv takes pairs of stores: store.folds(5), or [(train, val)].")
        cv = [tuple(map(positions, pair)) if isinstance(pair, Iterable) else pair for pair in cv]
    return context.folds(cv, rows, estimator)


def _members(part: View, context: Context) -> Any:
    """Return a mask of the data's rows that a part of a fold holds."""
    view = context.data.origin
    if view is None:
        raise ArgumentError("cv holds stores, so pass their store as the data, and an array as x=.")
    numbers = part.rows.at(np.arange(len(part)))
    if list(map(id, part.snapshots)) != list(map(id, view.snapshots)):
        if len(view.snapshots) == 1 and part.whole().fingerprint != view.whole().fingerprint:
            numbers = stored_numbers(part, view.snapshots[0])
            numbers = numbers[numbers >= 0]
        elif part.select(view.columns).whole().fingerprint != view.whole().fingerprint:
            numbers = numbers[:0]
    members = np.isin(view.rows.at(np.arange(len(view))), numbers)
    if not len(numbers) or members.sum() != len(numbers):
        raise ArgumentError(
            f"{view.location}: a store in cv has rows that the data lacks, or has more than once. "
            "Make the folds of the data itself, as in cv=data.folds(5)."
        )
    return members
