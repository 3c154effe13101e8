"""`CalibratedClassifierCV` over a frozen model: one pass for its responses, which are then held."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils.metaestimators import available_if

from featurestore._base.rows import Array
from featurestore._compute.apply import apply
from featurestore._compute.batches import gather
from featurestore._compute.data import Data
from featurestore._compute.labels import count_classes
from featurestore.sklearn._options import Options
from featurestore.sklearn._predict import bound, check_model


def fit_calibration(step: Any, before: Sequence[Any], data: Data, options: Options) -> None:
    """Let scikit-learn fit the calibrators, with the rows' positions in place of their features."""
    frozen, memory = step.estimator, options.memory
    model = make_pipeline(*before, frozen.estimator) if before else frozen.estimator
    label = "Calibrating" if options.progress else None
    check_model(model, data)
    count_classes(data, memory)  # It refuses missing labels.

    @functools.cache
    def responses(method: str) -> Array:
        return apply(bound(model, method, data), data, memory, label=label)

    weights = {role: gather(data, role, memory) for role in ["sample_weight"] if role in data}
    stand_in = FrozenEstimator(_StandIn(frozen, responses))
    # In other processes, each job would make its own pass.
    fitted = clone(step).set_params(estimator=stand_in, n_jobs=None)
    fitted.fit(np.arange(len(data))[:, None], gather(data, "y", memory), **weights)
    for calibrated in fitted.calibrated_classifiers_:
        calibrated.estimator = frozen
    vars(step).update(vars(fitted), estimator=frozen, n_jobs=step.n_jobs)
    if hasattr(frozen, "n_features_in_"):
        step.n_features_in_ = frozen.n_features_in_


class _StandIn(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Gives a model's responses by position. Releases of scikit-learn ask by different methods."""

    def __init__(self, model: Any, responses: Callable[[str], Array]) -> None:
        self.model, self.responses, self.classes_ = model, responses, model.classes_

    def fit(self, x: Array, y: Array) -> "_StandIn":
        return self

    predict = fit  # scikit-learn only checks that it exists.

    @available_if(lambda self: hasattr(self.model, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, positions: Array) -> Array:
        return self.responses("predict_proba").take(positions[:, 0], 0)

    @available_if(lambda self: hasattr(self.model, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, positions: Array) -> Array:
        return self.responses("decision_function").take(positions[:, 0], 0)
