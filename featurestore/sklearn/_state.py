"""What a model has learned: forgotten before a fit, and given back if that fit does not end."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import clone

from featurestore._base.interrupts import check_interrupt
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._incremental.schedules import restart


@contextmanager
def refitting(estimator: Any, *, afresh: bool) -> Iterator[None]:
    """Let the block fit an estimator's steps in place. If it raises, they are as they were."""
    every = list(estimators.steps_of(estimator))
    steps = list(filter(_is_ours_to_fit, every))
    saved = [(each, dict(vars(each))) for each in (estimator, *steps) if hasattr(each, "__dict__")]
    try:
        getattr(estimator, "__dict__", {}).pop("validation_scores_", None)
        for step in filter(_has_learned, steps):
            if step is every[-1] and estimators.starts_afresh(step):
                continue  # Its solver replaces the old fit, and may need to look at it.
            if afresh and not getattr(step, "warm_start", False):
                _reset(step)
            elif estimators.learns_in_batches(step):
                # `partial_fit` changes arrays in place, so it gets copies.
                vars(step).update(copy.deepcopy(vars(step)) | _parameters(step))
                if afresh:
                    restart(step)
        yield
        check_interrupt()
    except BaseException:
        for each, state in saved:
            each.__dict__ = state
        raise


def unfitted(estimator: Any) -> Any:
    """Return a clone. `clone` alone keeps all that a step without `get_params` has learned."""
    fresh = clone(estimator, safe=False)
    for step in filter(_is_ours_to_fit, estimators.steps_of(fresh)):
        if not hasattr(step, "get_params"):
            estimators.forget(step)
    return fresh


def _is_ours_to_fit(step: Any) -> bool:
    return estimators.can_fit(step) and not estimators.is_frozen(step)


def _has_learned(step: Any) -> bool:
    return any(name.endswith("_") for name in vars(step)) or estimators.is_fitted(step)


def _parameters(step: Any) -> dict[str, Any]:
    names = step.get_params(deep=False) if hasattr(step, "get_params") else ()
    return {name: value for name, value in vars(step).items() if name in names}


def _reset(step: Any) -> None:
    if hasattr(step, "get_params"):
        # A clone also lacks private state, such as an MLP's optimizer.
        step.__dict__ = vars(clone(step)) | _parameters(step)
    else:
        estimators.forget(step)
