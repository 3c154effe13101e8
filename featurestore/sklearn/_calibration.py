"""`CalibratedClassifierCV` over a frozen model: one pass for its responses, which are then held."""

from collections.abc import Sequence
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils.metaestimators import available_if

from featurestore._base.rows import Array
from featurestore._training.apply import apply
from featurestore._training.batches import gather
from featurestore._training.data import Data
from featurestore.sklearn._options import Options
from featurestore.sklearn._predict import bound


def fit_calibration(step: Any, before: Sequence[Any], data: Data, options: Options) -> None:
    """Let scikit-learn fit the calibrators, with the model's responses in place of the features."""
    frozen, memory = step.estimator, options.memory
    method = "decision_function" if hasattr(frozen, "decision_function") else "predict_proba"
    model = make_pipeline(*before, frozen.estimator) if before else frozen.estimator
    label = "Calibrating" if options.progress else None
    responses = apply(bound(model, method, data), data, memory, label=label)
    weights = {role: gather(data, role, memory) for role in ["sample_weight"] if role in data}
    fitted = clone(step).set_params(estimator=FrozenEstimator(_Echo(method, frozen.classes_)))
    fitted.fit(responses, gather(data, "y", memory), **weights)
    for calibrated in fitted.calibrated_classifiers_:
        calibrated.estimator = frozen
    vars(step).update(vars(fitted), estimator=frozen)
    if hasattr(frozen, "n_features_in_"):
        step.n_features_in_ = frozen.n_features_in_


class _Echo(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted classifier whose response, by one method, is its input."""

    def __init__(self, method: str, classes: Array) -> None:
        self.method, self.classes = method, classes
        self.classes_ = classes

    def fit(self, x: Array, y: Array) -> "_Echo":
        return self

    def predict_proba(self, x: Array) -> Array:
        return x

    predict = predict_proba  # scikit-learn only checks that it exists.

    @available_if(lambda self: self.method == "decision_function")  # type: ignore[untyped-decorator]
    def decision_function(self, x: Array) -> Array:
        return x
