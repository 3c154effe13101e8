"""A Booster with scikit-learn's methods, so that `fst.sklearn` can apply and score it."""

import numpy as np
import xgboost as xgb
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from featurestore._base.rows import Array
from featurestore.xgboost import _labels


def as_estimator(booster: xgb.Booster, rounds: tuple[int, int] | None = None) -> "Model":
    """By default it uses the rounds up to the best, after early stopping, or else all."""
    if rounds is None:
        best = booster.attr("best_iteration")
        rounds = (0, 0 if best is None else int(best) + 1)
    objective, count = _labels.objective_of(booster)
    if _labels.saved_classes(booster) or count or objective.startswith("binary:"):
        return BoosterClassifier(booster, rounds)
    return BoosterRegressor(booster, rounds)


class Model(BaseEstimator):  # type: ignore[misc]
    def __init__(self, booster: xgb.Booster, rounds: tuple[int, int]) -> None:
        self.booster, self.rounds = booster, rounds
        self.n_features_in_ = booster.num_features()

    def output(self, rows: Array, margin: bool = False) -> Array:
        return np.asarray(
            self.booster.inplace_predict(
                np.ascontiguousarray(rows, np.float32),
                iteration_range=self.rounds,
                predict_type="margin" if margin else "value",
                validate_features=False,
            )
        )

    def contributions(self, rows: Array) -> Array:
        return self.booster.predict(
            xgb.DMatrix(np.ascontiguousarray(rows, np.float32)),
            pred_contribs=True,
            iteration_range=self.rounds,
            validate_features=False,
        )


class BoosterRegressor(RegressorMixin, Model):  # type: ignore[misc]
    def predict(self, rows: Array) -> Array:
        return self.output(rows)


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
