"""What each kind of estimator needs in order to learn in batches."""

import inspect
from collections.abc import Iterator
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from featurestore._errors import ArgumentTypeError

# The `fit` of these looks only at the number of features, unless a parameter has the value given.
_SHAPE_ONLY = {
    "GaussianRandomProjection": ("n_components", "auto"),
    "PolynomialCountSketch": None,
    "PolynomialFeatures": None,
    "RBFSampler": ("gamma", "scale"),
    "SkewedChi2Sampler": None,
    "SparseRandomProjection": ("n_components", "auto"),
}

# By a part of the class's name. The first match counts.
_ALTERNATIVES = {
    ("SearchCV",): "a loop over the parameters with fst.sklearn.fit and fst.sklearn.score",
    ("Forest", "Tree", "Boost", "XGB", "LGBM", "Bagging"): "fst.xgboost.train",
    ("LogisticRegression",): "SGDClassifier(loss='log_loss')",
    ("OneClassSVM",): "SGDOneClassSVM",
    ("SVC",): "SGDClassifier(loss='hinge'), after an RBFSampler for a kernel",
    ("PCA", "SVD"): "fst.sklearn.pca, whose result can be a step of a Pipeline, or IncrementalPCA",
    ("KMeans", "Mixture", "DBSCAN", "Clustering"): "MiniBatchKMeans",
    ("NMF",): "MiniBatchNMF",
    ("KNeighbors",): "store['x'].nearest",
    ("Scaler", "Quantile", "Power"): "StandardScaler, MinMaxScaler or MaxAbsScaler",
    ("RBFSampler", "RandomProjection"): "numbers for gamma and n_components",
    ("Classifier", "Discriminant"): "SGDClassifier, MLPClassifier or GaussianNB",
    ("Regress", "Ridge", "Lasso", "ElasticNet", "SVR"): "SGDRegressor or MLPRegressor",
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
    return hasattr(step, "partial_fit") and not isinstance(step, FrozenEstimator)


def is_stateless(step: Any) -> bool:
    """Whether `fit` on any one batch gives the same result as on all rows."""
    name = type(step).__name__
    if name in _SHAPE_ONLY:
        exception = _SHAPE_ONLY[name]
        return exception is None or getattr(step, exception[0]) != exception[1]
    return isinstance(step, BaseEstimator) and not get_tags(step).requires_fit


def is_fitted(step: Any) -> bool:
    try:
        check_is_fitted(step)
    except (NotFittedError, TypeError, AttributeError):
        return False
    return True


def is_iterative(step: Any) -> bool:
    """Whether more passes help. A scaler, say, is exact after one."""
    return hasattr(step, "max_iter") or hasattr(step, "n_iter")


def accepts(step: Any, parameter: str) -> bool:
    return learns_in_batches(step) and parameter in inspect.signature(step.partial_fit).parameters


def takes_target(step: Any) -> bool:
    names = list(inspect.signature(step.partial_fit).parameters)
    return len(names) > 1 and names[1] not in ("sample_weight", "kwargs")


def needs_target(step: Any) -> bool:
    if kind_of(step) in ("classifier", "regressor"):
        return True
    if not learns_in_batches(step):
        return False
    second = list(inspect.signature(step.partial_fit).parameters.values())[1:2]
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in second)


def takes_one_target(step: Any) -> bool:
    # The tags cannot tell: MLPs take several targets without saying so.
    return type(step).__module__.startswith(("sklearn.linear_model", "sklearn.naive_bayes"))


def refusal(step: Any) -> ArgumentTypeError:
    """Return the error for an estimator that cannot learn in batches."""
    name = type(step).__name__
    if not hasattr(step, "fit"):
        return ArgumentTypeError(f"The first argument must be an estimator, not a {name}.")
    advice = "an estimator that has one, such as SGDClassifier, SGDRegressor or MiniBatchKMeans"
    if name.startswith("MLP"):
        advice = "solver='adam' or solver='sgd'"
    else:
        found = (text for parts, text in _ALTERNATIVES.items() if any(p in name for p in parts))
        advice = next(found, advice)
    return ArgumentTypeError(
        f"{name} has no partial_fit, so it cannot learn in batches. Use {advice}. Or fit it on "
        "rows that fit in memory; a fitted transformer can be a step of a Pipeline here."
    )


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
