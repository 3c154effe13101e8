"""Clones of an estimator, fitted and scored fold by fold. Searches and cross-validation use it."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dask.base import tokenize
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.pipeline import Pipeline

from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, warn
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._jobs import Fold, Job, Shared, raise_first_error
from featurestore.sklearn._scoring import Test, score_all
from featurestore.sklearn._steps import can_fit

FitAll: TypeAlias = Callable[[Sequence[Job], Shared], None]


def is_kept(step: Any) -> bool:
    """Whether a step is fitted, and could not be fitted again, such as a PCA."""
    if isinstance(step, FrozenEstimator | type) or not hasattr(step, "transform"):
        return False
    return not can_fit(step) and estimators.is_fitted(step)


def fresh(estimator: Any, parameters: Mapping[str, Any] | None = None) -> Any:
    """Return a clone with these parameters. Steps that cannot be fitted again stay fitted."""
    found = _clone(estimator)
    if not parameters:
        return found
    kept = [
        (step, tokenize(step.get_params())) for step in estimators.steps_of(found) if is_kept(step)
    ]
    try:
        found.set_params(**{name: _clone(value) for name, value in parameters.items()})
    except ValueError as error:
        raise ArgumentError(str(error)) from error
    for step, before in kept:
        if tokenize(step.get_params()) != before:
            raise ArgumentError(
                f"The search changes a parameter of {type(step).__name__}, which cannot be fitted "
                "again in batches. List fitted ones as the values of that step instead."
            )
    return found


def _clone(value: Any) -> Any:
    found = copy.copy(value) if is_kept(value) else clone(value, safe=False)
    if isinstance(value, Pipeline):
        found.steps = [(name, _clone(step)) for name, step in value.steps]
    elif estimators.is_search(value):
        found.estimator = _clone(value.estimator)
        for name in vars(value).keys() & {"param_grid", "param_distributions"}:
            setattr(found, name, getattr(value, name))
    return found


def candidates(search: Any) -> list[dict[str, Any]]:
    if hasattr(search, "param_grid"):
        return list(ParameterGrid(search.param_grid))
    sampler = ParameterSampler(
        search.param_distributions, search.n_iter, random_state=search.random_state
    )
    return list(sampler)


class Trial(NamedTuple):
    """A job on a fold's training rows, and how to score it."""

    job: Job
    fold: Fold
    scoring: Any
    weights: Array | None
    score_train: bool
    error_score: Any


def score_trials(trials: Sequence[Trial], shared: Shared) -> list[dict[str, Any]]:
    """Return a result for each fitted trial, in the form that scikit-learn's searches collect."""
    start = time.perf_counter()
    results: list[dict[str, Any]] = [{"fit_time": trial.job.seconds} for trial in trials]
    tests, places = [], []
    for trial, result in zip(trials, results, strict=True):
        for part in ("test", "train")[: 1 + trial.score_train]:
            if trial.job.error is None:
                rows = getattr(trial.fold, part)
                tests.append(Test(trial.job, rows, trial.scoring, trial.weights, trial.error_score))
                places.append((result, f"{part}_scores"))
    for (result, key), score in zip(places, score_all(tests, shared), strict=True):
        result[key] = score
    seconds = (time.perf_counter() - start) / len(trials)
    return [result | {"score_time": seconds} for result in results]


def settle_failures(trials: Sequence[Trial], results: Sequence[dict[str, Any]]) -> None:
    """Give `error_score` to the trials of one search that failed, or raise their error."""
    jobs, error_score = [trial.job for trial in trials], trials[0].error_score
    errors = Counter(repr(job.error) for job in jobs if job.error is not None)
    if error_score == "raise" or errors.total() == len(jobs):
        raise_first_error(jobs)
    if errors:
        warn(
            f"{errors.total()} fits failed out of a total of {len(jobs)}, and get the score "
            f"{error_score}. With error_score='raise', the first is raised.\n"
            + "\n".join(f"{count} failed with {text}" for text, count in errors.items()),
            FitFailedWarning,
        )
    named = next(
        (r["test_scores"] for r in results if isinstance(r.get("test_scores"), dict)), None
    )
    for result in results:
        for key in ("test_scores", "train_scores")[: 1 + trials[0].score_train]:
            score = result.setdefault(key, error_score)
            if named is not None and not isinstance(score, dict):
                result[key] = dict.fromkeys(named, score)
