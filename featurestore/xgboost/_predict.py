"""`predict`: a booster over every row."""

import functools
from typing import Any

import xgboost as xgb

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.rows import Array
from featurestore._compute.apply import Function, apply
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import resolve
from featurestore.xgboost import _labels
from featurestore.xgboost._errors import plain_errors
from featurestore.xgboost._estimator import BoosterClassifier, as_estimator


@interruptible
def predict(
    booster: xgb.Booster,
    data: Any,
    *,
    x: Any = "x",
    labels: bool = False,
    output_margin: bool = False,
    pred_contribs: bool = False,
    iteration_range: tuple[int, int] | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Array:
    """Return a booster's predictions as a NumPy array in view order.

    It reads the stored values and not their bins, and runs on the active dask client, if there is
    one. The result is held in memory, on top of `memory`.

    Parameters
    ----------
    data, x
        As in `train`.
    labels
        Return each row's most likely class, as it was stored, in place of probabilities.
    output_margin
        Return raw scores, as `Booster.predict` does.
    pred_contribs
        Return each feature's SHAP value and then the bias, as `Booster.predict` does. That is
        `(rows, features + 1)`, or `(rows, classes, features + 1)`: larger than the data itself.
    iteration_range
        The rounds to use. By default it is those up to the best, after early stopping, or else all.
    """
    if not isinstance(booster, xgb.Booster):
        raise ArgumentTypeError(
            f"The first argument must be an xgboost.Booster, not a {type(booster).__name__}. For "
            "an XGBClassifier or XGBRegressor, use fst.sklearn.predict."
        )
    budget = parse_size(memory)
    rows = resolve(data, budget, x=x)
    rows.require_numbers("x")
    rows.require_features(booster.num_features())
    if labels + output_margin + pred_contribs > 1:
        raise ArgumentError("Ask for only one of labels, output_margin and pred_contribs.")
    model = as_estimator(booster, iteration_range)
    if labels and not isinstance(model, BoosterClassifier):
        objective = _labels.objective_of(booster)[0]
        raise ArgumentError(f"labels=True needs a classifier, but the objective is {objective}.")
    function: Function = functools.partial(model.output, margin=output_margin)
    if labels or pred_contribs:
        function = model.predict if labels else model.contributions
    with plain_errors(rows.where):
        return apply(function, rows, budget, label="Predicting" if progress else None)
