"""What the SGD family minimises, which its own `fit` watches and `partial_fit` does not report."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import SGDOneClassSVM

from featurestore._base.rows import Array
from featurestore.sklearn._private import SGD_WATCHES_PENALTY

_OF_MARGINS: dict[str, Callable[[Array], Array]] = {
    "hinge": lambda z: np.maximum(1 - z, 0),
    "squared_hinge": lambda z: np.maximum(1 - z, 0) ** 2,
    "perceptron": lambda z: np.maximum(-z, 0),
    "log_loss": lambda z: np.logaddexp(0, -z),
    "modified_huber": lambda z: np.where(z < -1, -4 * z, np.maximum(1 - z, 0) ** 2),
}
_OF_ERRORS: dict[str, Callable[[Array, float], Array]] = {
    "squared_error": lambda r, _: r**2 / 2,
    "huber": lambda r, epsilon: np.where(r <= epsilon, r**2 / 2, epsilon * (r - epsilon / 2)),
    "epsilon_insensitive": lambda r, epsilon: np.maximum(r - epsilon, 0),
    "squared_epsilon_insensitive": lambda r, epsilon: np.maximum(r - epsilon, 0) ** 2,
}


def sgd_objectives(learner: Any, x: Any, y: Any) -> Array:
    """Return each class's loss and penalty, summed over rows. As in `fit`, with no weights."""
    averages = learner.average and hasattr(learner, "_standard_coef")
    coef = np.atleast_2d(learner._standard_coef if averages else learner.coef_)
    if one_class := isinstance(learner, SGDOneClassSVM):
        y, alpha, intercept = 1, learner.nu, 1 - learner.offset_
    else:
        y, alpha, intercept = y[:, None], learner.alpha, learner.intercept_
    intercept = learner._standard_intercept if averages else intercept
    if hasattr(learner, "classes_"):
        y = np.where(y == learner.classes_[-len(coef) :], 1, -1)
    with np.errstate(all="ignore"):  # `partial_fit` refuses what is not finite.
        scores = np.asarray(x @ coef.T + intercept, np.float64)
        if learner.loss in _OF_MARGINS:
            losses = _OF_MARGINS[learner.loss](scores * y)
        else:
            losses = _OF_ERRORS[learner.loss](np.abs(scores - y), learner.epsilon)
        penalty = 0
        is_penalised = learner.penalty is not None and learner.learning_rate not in ("pa1", "pa2")
        if is_penalised and SGD_WATCHES_PENALTY:
            l1 = {"l1": 1, "l2": 0}.get(learner.penalty, learner.l1_ratio)
            penalty = (1 - l1) / 2 * np.square(coef).sum(1) + l1 * np.abs(coef).sum(1)
            penalty = penalty + (intercept if one_class else 0)
        return np.asarray(losses.sum(0) + len(losses) * alpha * penalty)
