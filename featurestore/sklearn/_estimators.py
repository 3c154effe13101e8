"""What each kind of estimator needs in order to learn in batches."""

import inspect
import numbers
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.feature_selection import SelectFromModel, chi2, f_classif, f_regression, r_regression
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentTypeError

_LINEAR = (
    LinearDiscriminantAnalysis,
    LinearSVC,
    linear_model.ElasticNet,
    linear_model.LinearRegression,
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    linear_model.Ridge,
    linear_model.RidgeCV,
    linear_model.RidgeClassifier,
    linear_model.RidgeClassifierCV,
)

_EPOCHS = ("max_iter", "n_iter")

# The `fit` of these looks only at the number of features, unless a parameter has the value given.
_SHAPE_ONLY = {
    "GaussianRandomProjection": ("n_components", "auto"),
    "PolynomialCountSketch": None,
    "PolynomialFeatures": None,
    "RBFSampler": ("gamma", "scale"),
    "SkewedChi2Sampler": None,
    "SparseRandomProjection": ("n_components", "auto"),
}


def steps_of(estimator: Any) -> Iterator[Any]:
    """Yield the steps of a Pipeline, however nested, or else the estimator itself."""
    if isinstance(estimator, type):
        raise ArgumentTypeError(f"Pass an estimator, such as {estimator.__name__}(), not a class.")
    if isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            if step is not None and step != "passthrough":
                yield from steps_of(step)
    else:
        yield estimator


def kind_of(estimator: Any) -> str | None:
    """Return "classifier", "regressor" and so on, or None if the estimator does not say."""
    if isinstance(estimator, BaseEstimator):
        kind: str | None = get_tags(estimator).estimator_type
        return kind
    return None


def learns_in_batches(step: Any) -> bool:
    return hasattr(step, "partial_fit") and not (is_frozen(step) or selects_by_fitted_model(step))


def is_frozen(step: Any) -> bool:
    return isinstance(step, FrozenEstimator)


def selects_by_fitted_model(step: Any) -> bool:
    """Whether a step is a `SelectFromModel` whose model is given to it fitted."""
    return isinstance(step, SelectFromModel) and (step.prefit or is_frozen(step.estimator))


def is_linear(step: Any) -> bool:
    """Whether a step is a linear model that has an exact solver."""
    return _fits_as(step, _LINEAR) or is_per_label(step)


def is_per_label(step: Any) -> bool:
    """Whether a step fits a linear classifier for each label or class."""
    is_wrapper = _fits_as(step, (MultiOutputClassifier, OneVsRestClassifier))
    return is_wrapper and _fits_as(step.estimator, (linear_model.LogisticRegression, LinearSVC))


def is_pca(step: Any) -> bool:
    return _fits_as(step, (PCA,))


def is_kmeans(step: Any) -> bool:
    return _fits_as(step, (KMeans,))


def is_exact(step: Any) -> bool:
    """Whether a step is fitted to all its rows by a solver of ours."""
    return is_linear(step) or is_pca(step) or is_kmeans(step)


def is_search(step: Any) -> bool:
    return _fits_as(step, (GridSearchCV, RandomizedSearchCV))


def _fits_as(step: Any, kinds: tuple[Any, ...]) -> bool:
    """A subclass that replaces `fit` may mean another model."""
    return any(isinstance(step, kind) and type(step).fit is kind.fit for kind in kinds)


def starts_afresh(step: Any) -> bool:
    """Whether a step is fitted to all its rows at once, and so cannot go on learning."""
    return is_exact(step) or is_search(step) or is_boosting(step) or is_calibration(step)


def learns(step: Any) -> bool:
    """Whether a step can learn from rows that do not fit in memory."""
    return learns_in_batches(step) or is_selector(step) or starts_afresh(step)


def can_fit(step: Any) -> bool:
    return learns(step) or is_stateless(step)


def stays_fitted(step: Any) -> bool:
    """Whether a step is a fitted transformer that could not be fitted again, such as an ICA."""
    is_transformer = hasattr(step, "transform") and not isinstance(step, type)
    if selects_by_fitted_model(step):
        return not is_frozen(step.estimator)
    return is_transformer and not can_fit(step) and is_fitted(step)


def forget(step: Any) -> None:
    """Remove a step's fitted attributes."""
    for name in [name for name in vars(step) if name.endswith("_")]:
        delattr(step, name)


def is_booster(model: Any) -> bool:
    return is_instance(model, "xgboost", "Booster")


def is_boosting(step: Any) -> bool:
    return any(is_instance(step, "xgboost", name) for name in ("XGBClassifier", "XGBRegressor"))


def is_calibration(step: Any) -> bool:
    """Whether a step calibrates a model that is fitted already."""
    return isinstance(step, CalibratedClassifierCV) and isinstance(step.estimator, FrozenEstimator)


def is_selector(step: Any) -> bool:
    """Whether a step selects features by a univariate score that one pass can compute."""
    function = vars(step).get("score_func") if isinstance(step, BaseEstimator) else None
    return function in (f_classif, chi2, f_regression, r_regression)


def learner_of(step: Any) -> Any:
    """Return the estimator whose `partial_fit` gets a step's batches and options as they are."""
    if isinstance(step, SelectFromModel) and not selects_by_fitted_model(step):
        return getattr(step, "estimator_", step.estimator)
    return step


def wrapped_in(step: Any) -> Iterator[Any]:
    """Yield a step and the estimators that it wraps and trains, as the user gave them."""
    yield step
    inner = getattr(step, "estimator", None)
    if learns_in_batches(inner) and not getattr(step, "prefit", False):
        yield from wrapped_in(inner)


def fitted_within(step: Any, y: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yield the learners that a step trains, such as one for each class, each with its part of `y`.

    A wrapper has none before its first batch. NaN marks the rows that a learner does not get.
    """
    if len(list(wrapped_in(step))) == 1:
        yield step, y
    elif isinstance(step, OneVsRestClassifier | MultiOutputClassifier | MultiOutputRegressor):
        if y is not None and hasattr(step, "label_binarizer_"):
            y = step.label_binarizer_.transform(y).toarray()
        for number, inner in enumerate(getattr(step, "estimators_", ())):
            yield from fitted_within(inner, None if y is None else y[:, number % y.shape[1]])
    elif hasattr(step, "estimator_"):
        yield from fitted_within(step.estimator_, y)
    elif isinstance(step, OneVsOneClassifier) and hasattr(step, "estimators_"):
        for inner, pair in zip(step.estimators_, combinations(step.classes_, 2), strict=True):
            yield inner, None if y is None else np.select([y == c for c in pair], [0, 1], np.nan)


def is_default(step: Any, name: str) -> bool:
    """Whether the user left a parameter alone, or the step has none of that name."""
    parameter = inspect.signature(type(step)).parameters.get(name)
    return parameter is None or getattr(step, name, parameter.default) == parameter.default


# Their tags in scikit-learn 1.6 do not say that they need no fit.
_HASHERS = (FeatureHasher, HashingVectorizer)


def is_stateless(step: Any) -> bool:
    """Whether `fit` on any one batch gives the same result as on all rows."""
    name = type(step).__name__
    if name in _SHAPE_ONLY:
        exception = _SHAPE_ONLY[name]
        return exception is None or getattr(step, exception[0]) != exception[1]
    # A Gaussian process requires no fit either, since it can predict from its prior.
    return (
        isinstance(step, _HASHERS)
        or selects_by_fitted_model(step)
        or (isinstance(step, BaseEstimator) and not (get_tags(step).requires_fit or kind_of(step)))
    )


def is_fitted(step: Any) -> bool:
    try:
        check_is_fitted(step)
    except (NotFittedError, TypeError, AttributeError):
        return isinstance(step, _HASHERS)
    return True


def own_epochs(step: Any) -> int | None:
    """Return the most epochs that a step's own `fit` makes, if it has such a parameter."""
    limits = (getattr(each, name, None) for each in wrapped_in(step) for name in _EPOCHS)
    return next((int(limit) for limit in limits if isinstance(limit, numbers.Integral)), None)


def is_iterative(step: Any) -> bool:
    """Whether more passes help. A scaler, say, is exact after one."""
    return any(hasattr(each, name) for each in wrapped_in(step) for name in _EPOCHS)


def replaces_fit(step: Any) -> bool:
    """Whether a subclass has its own `fit` in place of the library's, and no `partial_fit`."""
    added: set[str] = set()
    for kind in type(step).__mro__:
        if kind.__module__.startswith(("sklearn.", "xgboost.")) and hasattr(kind, "fit"):
            return "fit" in added and "partial_fit" not in added
        added.update(vars(kind))
    return False


def accepts(step: Any, parameter: str) -> bool:
    return learns_in_batches(step) and parameter in inspect.signature(step.partial_fit).parameters


def takes_target(step: Any) -> bool:
    names = list(inspect.signature(step.partial_fit).parameters)
    return len(names) > 1 and names[1] not in ("sample_weight", "kwargs")


def needs_target(step: Any) -> bool:
    if not learns_in_batches(step):
        predicts = kind_of(step) in ("classifier", "regressor")
        return predicts or (is_selector(step) and not is_fitted(step))
    if kind_of(learner_of(step)) in ("classifier", "regressor"):
        return True
    second = list(inspect.signature(step.partial_fit).parameters.values())[1:2]
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in second)


def takes_one_target(step: Any) -> bool:
    # The tags cannot tell: MLPs take several targets without saying so.
    return type(step).__module__.startswith(("sklearn.linear_model", "sklearn.naive_bayes"))


def least_rows(step: Any, width: int, rows: int) -> int:
    """Return the fewest rows that a batch may hold."""
    if type(step).__name__ == "IncrementalPCA":
        # With n_components=None, the first batch decides how many there are.
        return int(step.n_components or min(width, rows))
    clusters = getattr(step, "n_clusters", None)
    return clusters if isinstance(clusters, int) else 1


def own_batch_size(step: Any) -> int | None:
    """Return the estimator's `batch_size` where a call to `partial_fit` makes just one update."""
    size = getattr(step, "batch_size", None)
    return size if isinstance(size, int) and not type(step).__name__.startswith("MLP") else None
