"""`predict`, `transform` and `score`: a fitted model over every row."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import has_column, resolve
from featurestore._training.apply import apply, apply_lazily
from featurestore._training.batches import features, gather, scan
from featurestore._training.data import POSITION, Data
from featurestore.sklearn import _estimators as estimators

_RESPONSES = ("predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples")


class _NotFittedError(ArgumentError, NotFittedError):  # type: ignore[misc]
    """scikit-learn's error, as one of ours."""


@interruptible
def predict(
    model: Any,
    data: Any,
    *,
    x: Any = "x",
    method: str = "predict",
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Array:
    """Return a fitted model's output for every row, as a NumPy array in view order.

    Any fitted model will do, with or without `partial_fit`. An `xgboost.Booster` acts as a
    classifier or a regressor, by its objective. It runs on the active dask client, if there is
    one. The result is held in memory, on top of `memory`.

    Parameters
    ----------
    data, x
        As in `fit`.
    method
        The model's method to call, such as `"predict_proba"` or `"decision_function"`. Where that
        gives a list, one array for each target, they are stacked on axis 1.
    """
    budget = parse_size(memory)
    rows = resolve(data, budget, x=x)
    function = bound(_as_estimator(model), method, rows)
    return apply(function, rows, budget, label="Predicting" if progress else None)


def transform(
    model: Any, data: Any, *, x: Any = "x", method: str = "transform", memory: Size = DEFAULT_MEMORY
) -> Any:
    """Return a fitted model's output as a lazy dask array, in view order.

    The array keeps a copy of the model as it is now. Sparse output is made dense. A block is at
    most a third of `memory`, and dask holds one or more for each of its threads.

    Parameters
    ----------
    data, x, method
        As in `predict`.

    Examples
    --------
    >>> pca = fst.sklearn.pca(store, 2)
    >>> store = fst.add_columns("acts.zarr", {"pca": fst.sklearn.transform(pca, store)})
    """
    budget = parse_size(memory)
    rows = resolve(data, budget, x=x)
    return apply_lazily(bound(_as_estimator(copy.deepcopy(model)), method, rows), rows, budget)


@interruptible
def score(
    model: Any,
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    scoring: Any = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Any:
    """Return the score that scikit-learn gives on all the rows at once.

    Features are streamed. Targets and predictions are held in memory, on top of `memory`, so
    metrics such as R² and ROC AUC are exact and not means over batches.

    Parameters
    ----------
    data, x, y, sample_weight
        As in `fit`.
    scoring
        A scorer or its name, such as `"f1_macro"`; by default the model's own `score`. Several,
        in a list or dict, give a dict.
    """
    budget, model = parse_size(memory), _as_estimator(model)
    supervised = scoring is not None or estimators.kind_of(model) in ("classifier", "regressor")
    if y is None and estimators.kind_of(model) in ("classifier", "regressor"):
        raise ArgumentError(f"Scoring a {type(model).__name__} needs a target, but y is None.")
    if not supervised and not has_column(data, y):
        y = None
    rows = resolve(data, budget, x=x, y=y, sample_weight=sample_weight)
    rows.require_rows("score")
    if not any(hasattr(model, name) for name in (*_RESPONSES, "score", "transform")):
        raise ArgumentTypeError(
            f"The first argument must be a fitted estimator, not a {type(model).__name__}."
        )
    _check_model(model, rows)
    return make_scorer(model, rows, scoring, budget, progress=progress)()


def make_scorer(
    model: Any, data: Data, scoring: Any, memory: int, *, progress: bool
) -> Callable[[], Any]:
    """Return a function that scores the model as it then is. Bad arguments are refused now."""
    label, refit = "Scoring" if progress else None, None
    if scoring is None:
        *_, last = estimators.steps_of(model)
        while hasattr(last, "best_estimator_") and last.scoring is None:
            *_, last = estimators.steps_of(last.best_estimator_)
        scoring, refit = _own_metric(last, data), getattr(last, "refit", None)
        if scoring is None:
            mean = not type(last).__name__.endswith(("KMeans", "KernelDensity"))
            if mean and not _scores_a_mean(last):
                raise ArgumentError(
                    f"{type(last).__name__} has no score that can be found in batches. Name a "
                    "metric with scoring=."
                )
            return functools.partial(_sum_scores, model, data, memory, label, mean=mean)
    try:
        scorer = check_scoring(scoring=scoring)
    except (ValueError, TypeError) as error:
        raise ArgumentError(
            f"scoring={scoring!r:.80} is not a scorer or the name of one. "
            "sklearn.metrics.get_scorer_names() lists the names."
        ) from error

    def run() -> Any:
        x = data.only("x").arrays(memory)["x"]
        target = gather(data, "y", memory) if "y" in data else None
        weights = {role: gather(data, role, memory) for role in ["sample_weight"] if role in data}
        found = scorer(_Streamed(model, data, x, memory, label), x, target, **weights)
        if not isinstance(found, dict):
            return float(found)
        # A search with several metrics scores by the one that chose its best model.
        return float(found[refit]) if isinstance(refit, str) else found

    return run


def _own_metric(step: Any, data: Data) -> Any:
    """Return the `scoring` that equals a fitted step's `score`, or None if none is known to."""
    if hasattr(step, "best_estimator_"):
        return step.scoring
    # "warn" stands for a default that is about to change, and means accuracy.
    if isinstance(step, LogisticRegressionCV) and step.scoring not in (None, "warn"):
        return step.scoring
    if getattr(type(step), "score", None) is RegressorMixin.score:
        return "r2"
    one_target = "y" in data and data.width("y") == 1
    return "accuracy" if one_target and _scores_accuracy(step) else None


def _scores_accuracy(step: Any) -> bool:
    """Whether a step is a classifier that has not replaced scikit-learn's `score`."""
    method = getattr(type(step), "score", ClassifierMixin.score)
    return estimators.kind_of(step) == "classifier" and method.__module__.startswith("sklearn.")


def _scores_a_mean(step: Any) -> bool:
    """Whether a step's `score` is a mean over rows: an accuracy or a log-likelihood."""
    if estimators.kind_of(step) == "classifier":
        return _scores_accuracy(step)
    return hasattr(step, "score") and hasattr(step, "score_samples")


def _sum_scores(model: Any, data: Data, memory: int, label: str | None, *, mean: bool) -> float:
    """Combine a score that is a sum or a mean over rows."""
    total = weight = 0.0
    with scan(data, memory, label=label) as batches:
        for batch in batches:
            del batch[POSITION]
            rows, target = batch.pop("x"), batch.pop("y", None)
            if share := float(batch["sample_weight"].sum()) if batch else len(rows):
                total += float(model.score(rows, target, **batch)) * (share if mean else 1)
                weight += share
    return total / weight if mean else total


class _Streamed:
    """Stands in for a model before a scorer, and streams the rows that it is asked about."""

    def __init__(self, model: Any, data: Data, x: Any, memory: int, label: str | None) -> None:
        self._model, self._data, self._x, self._memory, self._label = model, data, x, memory, label

    def __sklearn_tags__(self) -> Any:
        # A model from another library may have none.
        return get_tags(
            self._model if hasattr(self._model, "__sklearn_tags__") else BaseEstimator()
        )

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if name not in _RESPONSES:
            return found

        def respond(x: Any) -> Any:
            if x is not self._x:
                return found(features(np.asarray(x)))
            function = functools.partial(_call, self._model, name)
            out = apply(function, self._data, self._memory, label=self._label)
            return list(out.swapaxes(0, 1)) if out.ndim == 3 else out

        respond.__name__ = name  # Scorers tell probabilities from margins by this.
        return respond


def _as_estimator(model: Any) -> Any:
    if not estimators.is_booster(model):
        return model
    from featurestore.xgboost._estimator import as_estimator

    return as_estimator(model)


def _check_model(model: Any, data: Data) -> None:
    steps = list(estimators.steps_of(model))
    for step in steps:
        known = type(step).__module__.startswith(("sklearn.", "xgboost."))
        if isinstance(step, BaseEstimator) and known and not estimators.is_fitted(step):
            raise _NotFittedError(
                f"This {type(step).__name__} is not fitted yet. Train it with fst.sklearn.fit."
            )
    data.require_features(getattr(model, "n_features_in_", None))


def bound(model: Any, method: str, data: Data) -> Callable[[Array], Array]:
    if not isinstance(method, str) or not callable(getattr(model, method, None)):
        offered = [name for name in (*_RESPONSES, "transform") if hasattr(model, name)]
        advice = f"It has: {', '.join(offered)}." if offered else "Pass a fitted estimator first."
        raise ArgumentTypeError(f"This {type(model).__name__} has no method {method!r}. {advice}")
    _check_model(model, data)
    return functools.partial(_call, model, method)


def _call(model: Any, method: str, rows: Array) -> Array:
    out = getattr(model, method)(rows)
    if isinstance(out, list) and np.ndim(out[0]) == 2:
        if len({part.shape for part in out}) > 1:
            raise ArgumentError(
                f"The targets have different numbers of classes, so {method} is not one array. "
                "Call it for each of model.estimators_."
            )
        return np.stack(out, axis=1)
    return np.asarray(out.toarray() if sparse.issparse(out) else out)
