"""scikit-learn's private API, which any of its releases may change.

Only `_incremental/` uses more of it: the attributes in which estimators keep their schedules.
"""

import copy
import inspect
from typing import Any

import sklearn
from sklearn.decomposition._pca import _infer_dimension
from sklearn.linear_model._ridge import _IdentityClassifier, _IdentityRegressor
from sklearn.linear_model._stochastic_gradient import BaseSGD
from sklearn.model_selection import GridSearchCV

from featurestore._base.rows import Array

# Early versions of scikit-learn give a search's weights to its fits alone.
SEARCHES_WEIGH_SCORES = hasattr(GridSearchCV, "_check_scorers_accept_sample_weight")

_RELEASE = tuple(map(int, sklearn.__version__.split(".")[:2]))

# SGD's test of convergence looks at the loss alone before scikit-learn 1.8.
SGD_WATCHES_PENALTY = _RELEASE >= (1, 8)

# Whether k-means++ sums its distances in float64: for their running sum, and for their total.
SEEDING_SUMS_IN_FLOAT64 = not (1, 8) <= _RELEASE < (1, 10), _RELEASE >= (1, 10)

# Since scikit-learn 1.10, LogisticRegressionCV's `C_` is a property that gives this attribute.
CHOSEN_C = "_C_"


def is_sgd(learner: Any) -> bool:
    return isinstance(learner, BaseSGD)


def validate_parameters(estimator: Any) -> None:
    estimator._validate_params()


def likeliest_components(variances: Array, rows: int) -> int:
    """Return PCA's choice for `n_components="mle"`."""
    return int(_infer_dimension(variances, rows))


def identity_model(classes: Array | None) -> Any:
    """Return a classifier, or else a regressor, whose outputs are its inputs."""
    return _IdentityRegressor() if classes is None else _IdentityClassifier(classes)


def named_scorers(scorer: Any) -> dict[str | None, Any] | None:
    """Return the parts of a scorer of several metrics."""
    return getattr(scorer, "_scorers", None)


def metric_of(scorer: Any) -> Any:
    """Return the function that gets a scorer's options."""
    return getattr(scorer, "_score_func", scorer)


def with_classes(scorer: Any, classes: Array) -> Any:
    """Return a scorer as LogisticRegressionCV uses it: with all classes, and the last positive."""
    parameters = inspect.signature(metric_of(scorer)).parameters
    if metric_of(scorer) is scorer:
        return scorer
    options = {"labels": classes} if "labels" in parameters else {}
    if len(classes) == 2 and "pos_label" in parameters:
        options["pos_label"] = classes[-1]
    scorer = copy.copy(scorer)
    scorer._kwargs = options | scorer._kwargs
    return scorer


def search_scorer(search: Any) -> tuple[Any, str]:
    """Return a search's `scorer_`, and the name of the metric that chooses."""
    scorer, metric = search._get_scorers()
    return named_scorers(scorer) or scorer, metric


def search_results(search: Any, candidates: list[Any], splits: int, results: list[Any]) -> Any:
    """Return a search's `cv_results_`."""
    return search._format_results(candidates, splits, results)


def check_refit(search: Any, scores: dict[str, float]) -> None:
    search._check_refit_for_multimetric(scores)


def best_index(search: Any, metric: str, table: Any) -> Any:
    return search._select_best_index(search.refit, metric, table)
