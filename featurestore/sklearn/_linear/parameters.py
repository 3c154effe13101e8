"""Refusals of parameters that ask for another objective than the solvers have."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from featurestore._compute.penalty import is_given
from featurestore._errors import ArgumentError
from featurestore.sklearn._estimators import is_per_label


def check_linear(step: Any) -> None:
    step = step.estimator if is_per_label(step) else step
    for name, advice in _refused(step):
        raise ArgumentError(
            f"{type(step).__name__} cannot be fitted out of core with "
            f"{name}={getattr(step, name)!r}. {advice}"
        )


def _refused(step: Any) -> Iterator[tuple[str, str]]:
    """Yield the names of parameters that cannot be honoured, with advice."""
    if isinstance(step, LogisticRegression):
        yield from _refused_in_logistic(step)
    elif isinstance(step, LinearSVC):
        if step.penalty == "l1":
            yield "penalty", "Use SGDClassifier(loss='squared_hinge', penalty='l1')."
        if step.loss == "hinge":
            yield "loss", "Leave it out, or use SGDClassifier(loss='hinge')."
        if step.multi_class == "crammer_singer":
            yield "multi_class", "Leave it out, or use LogisticRegression for a joint loss."
    elif isinstance(step, LinearDiscriminantAnalysis):
        ridge = "For a regularised model, use RidgeClassifier."
        for name in ("shrinkage", "covariance_estimator"):
            if getattr(step, name) is not None:
                yield name, f"Leave it and solver out. {ridge}"
        if step.solver != "svd":
            yield "solver", "Leave it out."
        if step.store_covariance and step.priors is not None:
            yield "store_covariance", "Leave it or priors out."


def _refused_in_logistic(step: Any) -> Iterator[tuple[str, str]]:
    sgd = "Use SGDClassifier(loss='log_loss') with penalty='l1' or 'elasticnet'."
    if (penalty := getattr(step, "penalty", "deprecated")) in ("l1", "elasticnet"):
        yield "penalty", sgd
    for name in ("l1_ratio", "l1_ratios"):
        ratio = getattr(step, name) if penalty == "deprecated" and is_given(step, name) else 0
        if np.any(ratio) or np.size(ratio) > 1:
            yield name, sgd
    if step.solver == "liblinear":
        yield "solver", "It penalises the intercept and fits each class apart. Leave it out."
    if is_given(step, "dual") and step.dual:
        yield "dual", "Leave it out."
    if getattr(step, "multi_class", None) in ("ovr", "multinomial"):
        yield "multi_class", "Leave it out. For one against the rest, use OneVsRestClassifier."
