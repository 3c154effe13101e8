"""Refusals and warnings that come before any row is read."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore._compute.data import ColumnData, Data
from featurestore._errors import ArgumentError, warn
from featurestore._plan import rowset
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._linear import check_linear
from featurestore.sklearn._options import Options
from featurestore.sklearn._steps import check_fit, check_steps
from featurestore.sklearn._trials import is_kept

# The rows that each estimator last learned from. They are kept here, and not in an attribute, so
# that its pickle stays plain scikit-learn.
_LEARNED_FROM: weakref.WeakKeyDictionary[Any, tuple[int, str | None]] = weakref.WeakKeyDictionary()


def check_estimator(estimator: Any, data: Data, options: Options) -> None:
    """A search's candidates are checked when they are made."""
    steps = list(estimators.steps_of(estimator))
    check_steps(steps, weighted="sample_weight" in data)
    if not estimators.is_search(steps[-1]):
        check_linear(steps[-1])
        check_fit(estimator, data, options)


def check_options(models: Sequence[Any], options: Options, before: Sequence[Any] = ()) -> None:
    """Refuse the options of `partial_fit` for exact models and trees, if no step has a use."""
    pipelines = [list(estimators.steps_of(model)) for model in models]
    trees = all(estimators.is_boosting(steps[-1]) for steps in pipelines)
    if not (trees or all(estimators.is_linear(steps[-1]) for steps in pipelines)):
        return
    steps = [step for each in [before, *pipelines] for step in each]
    learners = list(filter(estimators.learns_in_batches, steps))
    unused = {
        "epochs": options.epochs != 1 and not any(map(estimators.is_iterative, learners)),
        "batch_size": options.batch_size is not None and not learners,
        "classes": options.classes is not None and not trees,
    }
    if names := [name for name, is_unused in unused.items() if is_unused]:
        how = "in n_estimators rounds, to" if trees else "exactly, to the classes or targets in"
        raise ArgumentError(
            f"{type(pipelines[0][-1]).__name__} is fitted {how} all its rows at once, and has no "
            f"use for {' or '.join(names)}. Leave that out."
        )


def warn_of_kept_steps(models: Sequence[Any]) -> None:
    steps = (step for model in models for step in estimators.steps_of(model))
    names = {type(step).__name__ for step in steps if is_kept(step)}
    for name in sorted(names):
        warn(
            f"{name} cannot be fitted again in batches, so every fold uses it as it is. If it has "
            "seen the rows that are held out, the scores may be too good. To say that this is "
            "meant, wrap it in FrozenEstimator."
        )


def warn_if_rows_differ(steps: Sequence[Any], data: Data) -> None:
    """Warn if a step is about to go on learning, from other rows than it last did."""
    rows, names = _identity(data), []
    for step in filter(estimators.learns_in_batches, steps):
        with contextlib.suppress(TypeError):  # Not every object can be a weak key.
            count, digest = _LEARNED_FROM.get(step, rows)
            differs = count != rows[0] or (digest and rows[1] and digest != rows[1])
            if differs and estimators.is_fitted(step):
                names.append(type(step).__name__)
            _LEARNED_FROM[step] = rows
    if names and not estimators.starts_afresh(steps[-1]):
        warn(
            f"{names[-1]} was fitted on other rows, and goes on learning: it keeps what it knows "
            "of those. In a loop over folds, that leaks the held-out rows. For a new start, pass "
            "sklearn.clone(estimator), or use fst.sklearn.cross_validate."
        )


def _identity(data: Data) -> tuple[int, str | None]:
    """Return the number of rows and, for a store, a digest of which they are, in any order."""
    if not isinstance(data, ColumnData) or "x" not in data.columns:
        return len(data), None
    view = data.view.select([data.columns["x"]])
    if not rowset.ascends(view.rows):
        view = view.take(np.argsort(view.rows.at(np.arange(len(view)))))
    return len(data), view.fingerprint
