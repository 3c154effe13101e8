"""Which steps can be fitted out of core, and the fitting of those that have no exact solver."""

from collections.abc import Sequence
from typing import Any

from featurestore._base.interrupts import interruptible
from featurestore._compute.apply import first_rows, through
from featurestore._compute.data import Data
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._advice import refusal
from featurestore.sklearn._boosting import check_boosting, fit_boosting
from featurestore.sklearn._calibration import fit_calibration
from featurestore.sklearn._incremental import Trainer, fit_incrementally, scorer_for
from featurestore.sklearn._options import Options
from featurestore.sklearn._selection import fit_selector


@interruptible
def fit_step(
    step: Any, before: Sequence[Any], data: Data, options: Options, model: Any = None
) -> None:
    """Fit a step on the output of those before it. `model` is the estimator that it ends, if so."""
    if estimators.learns_in_batches(step):
        fit_incrementally(Trainer(step, before, data, options, model), options)
    elif estimators.is_boosting(step):
        fit_boosting(step, before, data, options)
    elif estimators.is_calibration(step):
        fit_calibration(step, before, data, options)
    elif estimators.is_selector(step):
        # In a Pipeline that goes on learning, a fitted selector stays as it is.
        starts_afresh = model is not None and not any(map(estimators.learns_in_batches, before))
        if starts_afresh or not estimators.is_fitted(step):
            fit_selector(step, before, data, options)
    elif estimators.is_stateless(step) and not hasattr(step, "n_features_in_"):
        step.fit(through(before, first_rows(data, options.memory)))


def check_steps(steps: Sequence[Any], *, weighted: bool) -> None:
    """Refuse steps that cannot be fitted out of core."""
    if not steps:
        raise ArgumentError("The Pipeline has no step to fit.")
    learning = any(map(_learns, steps))
    for step in steps:
        stays_fitted = learning and hasattr(step, "transform") and estimators.is_fitted(step)
        if not (can_fit(step) or stays_fitted):
            raise refusal(step)
    last = steps[-1]
    if weighted and not (
        estimators.accepts(estimators.learner_of(last), "sample_weight")
        or estimators.starts_afresh(last)
    ):
        raise ArgumentError(
            f"{type(last).__name__} takes no sample_weight when it learns in batches."
        )


def _learns(step: Any) -> bool:
    return (
        estimators.learns_in_batches(step)
        or estimators.is_selector(step)
        or estimators.starts_afresh(step)
    )


def can_fit(step: Any) -> bool:
    return _learns(step) or estimators.is_stateless(step)


def check_fit(estimator: Any, data: Data, options: Options) -> None:
    """Refuse data and options that do not suit the estimator, before any step is fitted."""
    steps = list(estimators.steps_of(estimator))
    last = steps[-1]
    if _learns(steps[0]) and estimators.kind_of(steps[0]) and not estimators.is_calibration(last):
        data.require_numbers("x")
    if estimators.kind_of(last) == "regressor":
        data.require_numbers("y")
    if estimators.is_boosting(last):
        check_boosting(last, options)
    elif estimators.learns_in_batches(last):
        _check_incremental(estimator, last, data, options)
    elif _learns(last) and (options.held_out or options.scoring or options.patience):
        raise ArgumentError(
            f"{type(last).__name__} has no epochs to validate. Leave val, scoring and patience "
            "out, and score it with fst.sklearn.score."
        )
    for step in filter(estimators.learns_in_batches, steps):
        _warn_of_ignored_parameters(step, options.epochs)


def _check_incremental(estimator: Any, last: Any, data: Data, options: Options) -> None:
    regressor = estimators.kind_of(last) == "regressor"
    if regressor and data.width("y") > 1 and estimators.takes_one_target(last):
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {data.width('y')} targets in a row, and "
            f"{type(last).__name__} learns one. Wrap it in MultiOutputRegressor."
        )
    early = getattr(last, "early_stopping", False)
    if options.held_out is not None:
        scorer_for(estimator, options.held_out, options)
    elif early or options.patience is not None or options.scoring is not None:
        raise ArgumentError(
            "patience, scoring and an estimator's early_stopping=True need rows to score on. Pass "
            "val=, for example from train, val = store.split([0.9, 0.1])."
        )


def _warn_of_ignored_parameters(step: Any, epochs: int) -> None:
    """Some parameters steer only an estimator's own loop, in its `fit`."""
    for learner in estimators.wrapped_in(step):
        name = type(learner).__name__
        for parameter in ("max_iter", "n_iter"):
            value = getattr(learner, parameter, 1)
            if epochs == 1 != value and not estimators.is_default(learner, parameter):
                warn(
                    f"{name} has {parameter}={value}, which partial_fit ignores, so it gets one "
                    f"epoch. Pass epochs={value} to fit, and val= with patience= to stop early."
                )
        linear = type(learner).__module__.startswith("sklearn.linear_model")
        if linear and getattr(learner, "learning_rate", None) == "adaptive":
            warn(
                f"{name} has learning_rate='adaptive', which partial_fit keeps at eta0. Use "
                "'invscaling' or 'optimal' for a rate that falls."
            )
