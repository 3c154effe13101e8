"""`predict`: a booster over every row, through the estimator that `fst.sklearn` scores too."""

import functools
import json
from typing import Any

import numpy as np
import xgboost as xgb
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array
from featurestore._compute.apply import Function, apply
from featurestore._compute.names import layout_of, require_names
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import resolve
from featurestore.xgboost import _labels
from featurestore.xgboost._errors import plain_errors


@one_bar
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
    data, x, progress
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
    rows = resolve(data, budget, x=x, layout=layout_of(booster))
    rows.require_numbers("x")
    rows.require_features(booster.num_features())
    require_names(booster, rows)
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


def as_estimator(booster: xgb.Booster, rounds: tuple[int, int] | None = None) -> "Model":
    """By default it uses the rounds up to the best, after early stopping, or else all."""
    if rounds is None:
        best = None if _is_linear(booster) else booster.attr("best_iteration")
        rounds = (0, 0 if best is None else int(best) + 1)
    objective, count = _labels.objective_of(booster)
    if _labels.saved_classes(booster) or count or objective.startswith("binary:"):
        return BoosterClassifier(booster, rounds)
    return BoosterRegressor(booster, rounds)


def _is_linear(booster: xgb.Booster) -> bool:
    """A linear booster keeps no earlier rounds, and cannot predict in place."""
    return bool(
        json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear"
    )


class Model(BaseEstimator):  # type: ignore[misc]
    """A Booster with scikit-learn's methods."""

    def __init__(self, booster: xgb.Booster, rounds: tuple[int, int]) -> None:
        self.booster, self.rounds = booster, rounds
        self.n_features_in_ = booster.num_features()
        self._linear = _is_linear(booster)

    def output(self, rows: Array, margin: bool = False) -> Array:
        if self._linear:
            return self._from_matrix(rows, output_margin=margin)
        return np.asarray(
            self.booster.inplace_predict(
                np.ascontiguousarray(rows, np.float32),
                iteration_range=self.rounds,
                predict_type="margin" if margin else "value",
                validate_features=False,
            )
        )

    def contributions(self, rows: Array) -> Array:
        return self._from_matrix(rows, pred_contribs=True)

    def _from_matrix(self, rows: Array, **options: Any) -> Array:
        return self.booster.predict(
            xgb.DMatrix(np.ascontiguousarray(rows, np.float32)),
            iteration_range=self.rounds,
            validate_features=False,
            **options,
        )


class BoosterRegressor(RegressorMixin, Model):  # type: ignore[misc]
    predict = Model.output


class BoosterClassifier(ClassifierMixin, Model):  # type: ignore[misc]
    def __init__(self, booster: xgb.Booster, rounds: tuple[int, int]) -> None:
        super().__init__(booster, rounds)
        self._count = _labels.objective_of(booster)[1]
        known = _labels.saved_classes(booster) or range(max(self._count, 2))
        self.classes_ = np.array(known, object if isinstance(known[0], str) else None)

    def decision_function(self, rows: Array) -> Array:
        margins = self.output(rows, margin=True)
        if not self._count:
            return margins
        # num_class may be more than the labels that were seen.
        margins = margins[:, : len(self.classes_)]
        return margins[:, 1] - margins[:, 0] if len(self.classes_) == 2 else margins

    def predict(self, rows: Array) -> Array:
        margins = self.decision_function(rows)
        several = self._count and margins.ndim > 1
        codes = margins.argmax(1) if several else (margins > 0).astype(np.intp)
        return np.asarray(self.classes_.take(codes, mode="clip"))

    def predict_proba(self, rows: Array) -> Array:
        margins = self.decision_function(rows)
        if margins.ndim == 1:
            return np.asarray(special.expit(np.stack([-margins, margins], axis=1)))
        return np.asarray(special.softmax(margins, 1) if self._count else special.expit(margins))
