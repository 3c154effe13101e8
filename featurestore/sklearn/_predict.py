"""`predict`, `transform` and `score`: a fitted model over every row."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array
from featurestore._compute.apply import apply, apply_lazily
from featurestore._compute.batches import require_finite
from featurestore._compute.data import Data
from featurestore._compute.names import layout_of, require_names
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import has_column, resolve
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._responses import RESPONSES, call, require_method
from featurestore.sklearn._scoring import score_model


class _NotFittedError(ArgumentError, NotFittedError):  # type: ignore[misc]
    """scikit-learn's error, as one of ours."""


@one_bar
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
    data, x, progress
        As in `fit`.
    method
        The model's method to call, such as `"predict_proba"` or `"decision_function"`. Where that
        gives a list, one array for each target, they are stacked on axis 1.
    """
    budget = parse_size(memory)
    rows = resolve(data, budget, x=x, layout=layout_of(model) or {})
    function = bound(_as_estimator(model), method, rows)
    with _naming_bad_rows(rows, budget):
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
    rows = resolve(data, budget, x=x, layout=layout_of(model) or {})
    return apply_lazily(bound(_as_estimator(copy.deepcopy(model)), method, rows), rows, budget)


@one_bar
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
    data, x, y, sample_weight, progress
        As in `fit`.
    scoring
        A scorer or its name, such as `"f1_macro"`; by default the model's own `score`. Several,
        in a list or dict, give a dict.
    """
    budget, model = parse_size(memory), _as_estimator(model)
    supervised = estimators.kind_of(model) in ("classifier", "regressor")
    if supervised and y is None:
        raise ArgumentError(f"Scoring a {type(model).__name__} needs a target, but y is None.")
    if not supervised and scoring is None and not has_column(data, y):
        y = None
    layout = layout_of(model) or {}
    rows = resolve(data, budget, x=x, y=y, sample_weight=sample_weight, layout=layout)
    rows.require_rows("score")
    if not any(hasattr(model, name) for name in (*RESPONSES, "score", "transform")):
        raise ArgumentTypeError(
            f"The first argument must be a fitted estimator, not a {type(model).__name__}."
        )
    check_model(model, rows)
    with _naming_bad_rows(rows, budget):
        return score_model(model, rows, scoring, budget, progress=progress)


@contextmanager
def _naming_bad_rows(data: Data, memory: int) -> Iterator[None]:
    """If a model refuses features that are not finite, say which row holds one."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("Input X contains") and data.empty("x").dtype.kind == "f":
            require_finite(data, "x", memory)
        raise


def _as_estimator(model: Any) -> Any:
    if not estimators.is_booster(model):
        return model
    from featurestore.xgboost._predict import as_estimator

    return as_estimator(model)


def check_model(model: Any, data: Data) -> None:
    steps = list(estimators.steps_of(model))
    for step in steps:
        known = type(step).__module__.startswith(("sklearn.", "xgboost."))
        if isinstance(step, BaseEstimator) and known and not estimators.is_fitted(step):
            raise _NotFittedError(
                f"This {type(step).__name__} is not fitted yet. Train it with fst.sklearn.fit."
            )
    data.require_features(getattr(model, "n_features_in_", None))
    require_names(model, data)


def bound(model: Any, method: str, data: Data) -> Callable[[Array], Array]:
    require_method(model, method)
    check_model(model, data)
    return functools.partial(call, model, method)
