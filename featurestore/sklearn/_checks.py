"""Refusals that come before any row is read."""

from collections.abc import Sequence
from typing import Any

from sklearn import get_config
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from featurestore._compute.data import Data
from featurestore._errors import ArgumentError, SchemaError
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._advice import refusal
from featurestore.sklearn._boosting import check_boosting
from featurestore.sklearn._linear.parameters import check_linear
from featurestore.sklearn._options import Options
from featurestore.sklearn._scoring import scorers_of


def check_models(
    models: Sequence[Any], data: Data, options: Options, before: Sequence[Any] = ()
) -> None:
    """Check an estimator, or a search's candidates. A search checks those when it makes them."""
    for model in models:
        steps = list(estimators.steps_of(model))
        check_steps(steps, weighted="sample_weight" in data)
        if not options.goes_on:
            _require_plain_fit(model)
        if not estimators.is_search(steps[-1]):
            _check_fit(model, data, options)
    _check_options(models, options, before)


def check_steps(steps: Sequence[Any], *, weighted: bool) -> None:
    """Refuse steps that cannot be fitted out of core."""
    if not steps:
        raise ArgumentError("The Pipeline has no step to fit.")
    learning, last = any(map(estimators.learns, steps)), steps[-1]
    for step in steps:
        if not (estimators.can_fit(step) or (learning and estimators.stays_fitted(step))):
            raise refusal(step)
    takes_weights = estimators.accepts(estimators.learner_of(last), "sample_weight")
    if weighted and estimators.is_pca(last):
        raise ArgumentError("PCA takes no sample_weight. Leave it out.")
    if weighted and not (takes_weights or estimators.starts_afresh(last)):
        raise ArgumentError(
            f"{type(last).__name__} takes no sample_weight when it learns in batches."
        )


def _check_fit(estimator: Any, data: Data, options: Options) -> None:
    """Refuse data and options that do not suit the estimator, before any step is fitted."""
    steps = list(estimators.steps_of(estimator))
    last = steps[-1]
    check_linear(last)
    if (
        estimators.learns(steps[0])
        and estimators.kind_of(steps[0])
        and not estimators.is_calibration(last)
    ):
        data.require_numbers("x")
    if estimators.kind_of(last) == "regressor":
        data.require_numbers("y")
    if estimators.is_boosting(last):
        check_boosting(last, options)
    elif estimators.learns_in_batches(last):
        _check_incremental(estimator, last, data, options)
    elif estimators.learns(last) and (options.held_out or options.scoring or options.patience):
        raise ArgumentError(
            f"{type(last).__name__} has no epochs to validate. Leave val, scoring and patience "
            "out, and score it with fst.sklearn.score."
        )


def _check_incremental(estimator: Any, last: Any, data: Data, options: Options) -> None:
    regressor = estimators.kind_of(last) == "regressor"
    if regressor and data.width("y") > 1 and estimators.takes_one_target(last):
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {data.width('y')} targets in a row, and "
            f"{type(last).__name__} learns one. Wrap it in MultiOutputRegressor."
        )
    early = getattr(last, "early_stopping", False)
    if options.held_out is not None:
        scorers_of(options.scoring, estimator, options.held_out)
    elif early or options.patience is not None or options.scoring is not None:
        raise ArgumentError(
            "patience, scoring and an estimator's early_stopping=True need rows to score on. Pass "
            "val=, for example from train, val = store.split([0.9, 0.1])."
        )


def _check_options(models: Sequence[Any], options: Options, before: Sequence[Any]) -> None:
    """Refuse the options of `partial_fit` for exact models and trees, if no step has a use."""
    pipelines = [list(estimators.steps_of(model)) for model in models]
    trees = all(estimators.is_boosting(steps[-1]) for steps in pipelines)
    if not (trees or all(estimators.is_exact(steps[-1]) for steps in pipelines)):
        return
    steps = [step for each in [before, *pipelines] for step in each]
    learners = list(filter(estimators.learns_in_batches, steps))
    unused = {
        "epochs": options.epochs not in (None, 1)
        and not any(map(estimators.is_iterative, learners)),
        "batch_size": options.batch_size is not None and not learners,
        "classes": options.classes is not None and not trees,
    }
    if names := [name for name, is_unused in unused.items() if is_unused]:
        how = "in n_estimators rounds, to" if trees else "exactly, to"
        raise ArgumentError(
            f"{type(pipelines[0][-1]).__name__} is fitted {how} all its rows at once, and has no "
            f"use for {' or '.join(names)}. Leave that out."
        )


def require_frozen(value: Any) -> None:
    """Refuse a fitted step that every fold would share, in an estimator or in a search's grid."""
    if isinstance(value, Pipeline) or estimators.is_search(value):
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            require_frozen(each)
    elif not isinstance(value, FrozenEstimator) and estimators.stays_fitted(value):
        what = "its estimator" if estimators.selects_by_fitted_model(value) else "it"
        raise ArgumentError(
            f"{type(value).__name__} cannot be fitted again in each fold, and would leak any "
            f"held-out rows that it has seen. To use it as it is, wrap {what} in FrozenEstimator."
        )


def _require_plain_fit(estimator: Any) -> None:
    """Refuse a subclass whose own `fit` would be passed over."""
    for each in [estimator, *estimators.steps_of(estimator)]:
        for step in estimators.wrapped_in(each):
            ours = isinstance(step, Pipeline) or estimators.learns(step)
            if ours and estimators.replaces_fit(step):
                advice = " To train it through its partial_fit, call fst.sklearn.partial_fit."
                raise ArgumentError(
                    f"{type(step).__name__} has a fit of its own, which cannot run out of core. "
                    "Use the class that it extends, with any preprocessing in a Pipeline."
                    + advice
                    * estimators.learns_in_batches(step)
                )


def require_no_routing(estimator: Any) -> None:
    """Refuse weights where scikit-learn's metadata routing would decide who gets them."""
    routes = any(hasattr(estimator, n) for n in ("steps", "estimator", "cv", "_metadata_request"))
    if routes and get_config()["enable_metadata_routing"]:
        raise ArgumentError(
            "Metadata routing is enabled, but sample_weight goes to the last step here, whatever "
            "is requested. If that is what you want, make this call within "
            "sklearn.config_context(enable_metadata_routing=False)."
        )
