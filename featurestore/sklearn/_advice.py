"""What to use in place of an estimator that cannot be fitted out of core."""

from typing import Any

from featurestore._errors import ArgumentTypeError
from featurestore.sklearn import _estimators as estimators

_TREES = ("Forest", "Tree", "Boost", "LGBM", "Bagging")
_ANY = ("",)

# By the kind of estimator, and then by a part of its class's name. The first match counts.
_ALTERNATIVES: dict[str | None, dict[tuple[str, ...], str]] = {
    "classifier": {
        ("MLP",): "solver='adam' or solver='sgd'",
        ("Calibrated",): "it on a fitted model, as CalibratedClassifierCV(FrozenEstimator(model))",
        _TREES: "XGBClassifier, or fst.xgboost.train",
        ("Discriminant",): "LinearDiscriminantAnalysis or GaussianNB",
        ("SVC",): "LinearSVC, after an RBFSampler for a kernel",
        ("Neighbors",): "fst.sklearn.probe(model='knn'), or store['x'].nearest",
        ("OneVs", "Output", "Chain"): (
            "OneVsRestClassifier or MultiOutputClassifier around a bare LogisticRegression, "
            "LinearSVC or SGDClassifier, with any scaler before the wrapper"
        ),
        _ANY: "LogisticRegression, RidgeClassifier, SGDClassifier, MLPClassifier or GaussianNB",
    },
    "regressor": {
        ("MLP",): "solver='adam' or solver='sgd'",
        _TREES: "XGBRegressor, or fst.xgboost.train",
        ("Lasso", "Lars", "ElasticNet", "Pursuit"): (
            "Lasso or ElasticNet, in a GridSearchCV to choose alpha"
        ),
        ("SVR",): "SGDRegressor(loss='epsilon_insensitive'), after an RBFSampler for a kernel",
        ("Kernel", "GaussianProcess"): "Ridge after an RBFSampler",
        ("Huber", "RANSAC", "TheilSen"): "SGDRegressor(loss='huber')",
        ("Quantile", "Poisson", "Gamma", "Tweedie"): "XGBRegressor with that objective",
        ("Neighbors",): "store['x'].nearest",
        _ANY: "Ridge, SGDRegressor, MLPRegressor or XGBRegressor",
    },
    "clusterer": {("Feature",): "PCA", _ANY: "KMeans, MiniBatchKMeans or Birch"},
    "density_estimator": {_ANY: "KMeans for clusters"},
    "outlier_detector": {_ANY: "SGDOneClassSVM"},
    None: {
        ("Ranker",): "fst.xgboost.train with qid=",
        ("TSNE", "UMAP", "MDS", "Isomap", "Embedding"): "store.explore() for a map of the rows",
        ("SparsePCA", "Dictionary"): "MiniBatchDictionaryLearning",
        ("PCA", "SVD", "ICA", "FactorAnalysis"): "PCA, after an RBFSampler for a kernel",
        ("NMF",): "MiniBatchNMF",
        ("Select", "RFE", "Threshold"): (
            "SelectKBest with f_classif, f_regression or chi2, or SelectFromModel of an estimator "
            "that has partial_fit"
        ),
        ("Neighbors",): "store['x'].nearest",
        ("Scaler", "Quantile", "Power"): "StandardScaler, MinMaxScaler or MaxAbsScaler",
        ("RBFSampler", "RandomProjection"): "numbers for gamma and n_components",
        ("Nystroem",): "RBFSampler",
        ("Vectorizer",): "HashingVectorizer",
    },
}


def refusal(step: Any) -> ArgumentTypeError:
    name = type(step).__name__
    if not hasattr(step, "fit"):
        trees = isinstance(step, dict) or estimators.is_booster(step)
        return ArgumentTypeError(
            f"The first argument must be an estimator, not a {name}."
            + " For xgboost's parameters or a Booster, use fst.xgboost.train." * trees
        )
    table = _ALTERNATIVES.get(estimators.kind_of(step), _ALTERNATIVES[None])
    matches = (text for parts, text in table.items() if any(part in name for part in parts))
    advice = f"Use {text}. Or fit" if (text := next(matches, None)) else "Fit"
    return ArgumentTypeError(
        f"{name} has no partial_fit, so it cannot learn in batches. {advice} it on rows that fit "
        "in memory, such as a sample from store.split."
        + " In a FrozenEstimator, it can then be a step of a Pipeline here."
        * hasattr(step, "transform")
    )
