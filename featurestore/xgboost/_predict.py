"""`predict`: a booster over every row."""

import functools
from typing import Any

import numpy as np
import xgboost as xgb

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import resolve
from featurestore._training.apply import apply
from featurestore.xgboost import _labels


def predict(
    booster: xgb.Booster,
    data: Any,
    *,
    x: Any = "x",
    labels: bool = False,
    output_margin: bool = False,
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
    if iteration_range is None:
        best = booster.attr("best_iteration")
        iteration_range = (0, 0 if best is None else int(best) + 1)
    if labels and output_margin:
        raise ArgumentError("Ask for labels or for output_margin, not both.")
    function = functools.partial(_predict, booster, iteration_range, labels or output_margin)
    if labels:
        objective, count = _labels.objective_of(booster)
        classes = _labels.saved_classes(booster)
        if not (classes or count or objective.startswith("binary:")):
            raise ArgumentError(
                f"labels=True needs a classifier, but the objective is {objective}."
            )
        known = classes or range(max(count, 2))
        names = np.array(known, object if isinstance(known[0], str) else None)
        function = functools.partial(_decode, function, names, bool(count))
    return apply(function, rows, budget, label="Predicting" if progress else None)


def _predict(booster: xgb.Booster, rounds: tuple[int, int], margin: bool, rows: Array) -> Array:
    return np.asarray(
        booster.inplace_predict(
            np.ascontiguousarray(rows, np.float32),
            iteration_range=rounds,
            predict_type="margin" if margin else "value",
            validate_features=False,
        )
    )


def _decode(margins: Any, names: Array, multiclass: bool, rows: Array) -> Array:
    found = margins(rows)
    # num_class may be more than the labels that were seen.
    codes = found[:, : len(names)].argmax(1) if multiclass else (found > 0).astype(np.intp)
    return np.asarray(names.take(codes, mode="clip"))
