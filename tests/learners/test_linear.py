"""The exact linear models, against scikit-learn's own fit."""

import pickle
import subprocess
import sys
import tracemalloc
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from linear_oracle import assert_same_fit, counting_passes, make_columns
from sklearn.base import clone
from sklearn.decomposition import TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

import featurestore as fst
from featurestore._solvers import preconditioners, problems
from featurestore.sklearn import fit

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

COLUMNS = make_columns()
X = COLUMNS["x"]
ALPHAS = np.logspace(-2, 4, 7)


def logistic(kind=LogisticRegression, **parameters):
    return kind(**{"tol": 1e-9, "max_iter": 2000} | parameters)


def scaled(model, **parameters):
    return make_pipeline(StandardScaler(**parameters), model)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("linear") / "s.zarr", COLUMNS, chunk_size="8KB")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("featurestore._compute.batches._BATCH_BYTES", (8192, 8192))


@pytest.fixture
def wide(monkeypatch):
    """No scatter matrix is formed, and the sample has 80 rows of 100 features."""
    monkeypatch.setattr(problems, "NARROW_FEATURES", 8)
    monkeypatch.setattr(problems, "scatter_bytes", lambda memory: 0)
    monkeypatch.setattr(preconditioners, "sketch_bytes", lambda memory: 64_000)


def own_fit(model, x, y, weights=None):
    name = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
    with np.errstate(divide="ignore"):  # scikit-learn 1.10 divides by a chosen alpha of 0.
        return clone(model).fit(
            x, y, **({} if weights is None else {f"{name}sample_weight": weights})
        )


CASES = [
    (LinearRegression(), "value"),
    (LinearRegression(fit_intercept=False), "values"),
    (LinearRegression(positive=True), "values"),
    (Ridge(30), "value"),
    (Ridge(0), "value"),
    (Ridge(np.array([1, 30, 1000])), "values"),
    (Ridge(30, fit_intercept=False), "values"),
    (Ridge(30, positive=True, tol=1e-12), "value"),
    (Ridge(30, solver="svd"), "code"),
    (scaled(Ridge(300)), "values"),
    (scaled(Ridge(300, fit_intercept=False), with_mean=False), "value"),
    (scaled(Ridge(300, fit_intercept=False), with_std=False), "value"),
    (make_pipeline(Normalizer(), MinMaxScaler(), StandardScaler(), Ridge()), "value"),
    (make_pipeline(SelectKBest(k=4), PolynomialFeatures(), RidgeClassifier()), "y"),
    (RidgeClassifier(), "y"),
    (RidgeClassifier(class_weight="balanced"), "flag"),
    (RidgeClassifier(class_weight={"bee": 5}, fit_intercept=False), "y"),
    (RidgeClassifier(class_weight="balanced"), "tags"),
    (RidgeCV(ALPHAS, store_cv_results=True), "value"),
    (RidgeCV(ALPHAS, alpha_per_target=True, store_cv_results=True), "values"),
    (RidgeCV(ALPHAS, alpha_per_target=True, scoring="neg_mean_absolute_error"), "values"),
    (RidgeCV(ALPHAS, scoring="r2", store_cv_results=True, fit_intercept=False), "value"),
    (scaled(RidgeCV(ALPHAS, cv=KFold(4, shuffle=True, random_state=0))), "values"),
    (scaled(RidgeClassifierCV(ALPHAS, store_cv_results=True)), "y"),
    (RidgeClassifierCV(ALPHAS, store_cv_results=True, class_weight="balanced"), "flag"),
    (RidgeClassifierCV(ALPHAS, scoring="accuracy"), "y"),
    (RidgeClassifierCV(ALPHAS, cv=3, class_weight="balanced"), "y"),
    (logistic(), "y"),
    (logistic(C=0.01, class_weight="balanced"), "flag"),
    (logistic(C=np.inf), "flag"),
    (logistic(fit_intercept=False, class_weight={0: 3, 2: 0.5}), "code"),
    (scaled(logistic(C=0.1, solver="newton-cg", class_weight="balanced")), "y"),
    (scaled(logistic(fit_intercept=False), with_mean=False), "flag"),
    (scaled(logistic(LogisticRegressionCV, Cs=3, cv=3, scoring="neg_log_loss")), "y"),
    (logistic(LogisticRegressionCV, Cs=[1e-3, 1], cv=2, class_weight="balanced"), "flag"),
    (logistic(LogisticRegressionCV, Cs=[1e-3, 1], cv=2, refit=False, fit_intercept=False), "y"),
    (Lasso(0.1), "value"),
    (Lasso(0.01, positive=True, precompute=True), "values"),
    (ElasticNet(0.1, fit_intercept=False, selection="random", random_state=0, tol=1e-9), "value"),
    (scaled(ElasticNet(0.05, l1_ratio=0.2)), "values"),
    (logistic(LinearSVC), "y"),
    (logistic(LinearSVC, C=0.01, class_weight="balanced", intercept_scaling=3), "y"),
    (logistic(LinearSVC, C=0.01, fit_intercept=False, class_weight={False: 3}), "flag"),
    (scaled(logistic(LinearSVC, C=0.001, dual=True, class_weight={1: 4})), "code"),
    (MultiOutputClassifier(logistic()), "tags"),
    (scaled(MultiOutputClassifier(logistic(C=0.1, class_weight="balanced"))), "tags"),
]
if "use_legacy_attributes" in LogisticRegressionCV().get_params():
    NEW = {"Cs": [1e-3, 1], "cv": 3, "l1_ratios": (0,), "scoring": "neg_log_loss"}
    CASES += [
        (logistic(LogisticRegressionCV, **NEW, use_legacy_attributes=legacy), target)
        for legacy, target in [(False, "y"), (False, "flag"), (True, "y")]
    ]
if "alpha" in LogisticRegression().get_params():
    CASES += [
        (logistic(alpha=30), "y"),
        (logistic(alpha=0), "flag"),
        (scaled(logistic(LogisticRegressionCV, alphas=3, cv=3, scoring="neg_log_loss")), "y"),
        (logistic(LogisticRegressionCV, alphas=[1e3, 1, 0], cv=2), "flag"),
        (logistic(LogisticRegressionCV, alphas=2, scoring="f1_macro", class_weight={0: 3}), "code"),
        (logistic(LogisticRegressionCV, alphas=[1e3, 1], cv=2, refit=False), "y"),
    ]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("model", "target"), CASES, ids=lambda v: " ".join(str(v).split())[:60])
def test_the_fit_is_scikit_learns(store, small_batches, model, target, weighted):
    expected = own_fit(model, X, COLUMNS[target], COLUMNS["w"] if weighted else None)
    found = clone(model)
    assert fit(found, store, y=target, sample_weight="w" if weighted else None) is found
    assert_same_fit(found, expected)
    np.testing.assert_equal(found.predict(X).dtype.kind, expected.predict(X).dtype.kind)


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8"])
@pytest.mark.parametrize("model", [RidgeClassifier(), RidgeClassifierCV(), LogisticRegression()])
def test_other_dtypes_with_the_default_tolerance(model, dtype):
    x, y = np.clip(X * 10 + 60, 0, 255).astype(dtype), COLUMNS["y"]
    found = fit(clone(model), x, y=y)
    exact = logistic(solver="newton-cg") if hasattr(model, "C") else clone(model)
    expected = exact.fit(x.astype(np.float64), y).decision_function(x)
    np.testing.assert_allclose(
        found.decision_function(x), expected, atol=0.05 if hasattr(model, "C") else 1e-4
    )
    widened = x.astype(np.float32) if dtype == "float16" else x
    # In scikit-learn 1.6, leaving one out makes every input float64.
    like = RidgeClassifier() if hasattr(model, "alphas") else model
    assert found.coef_.dtype == clone(like).fit(widened[::20] // 99, y[::20]).coef_.dtype


@pytest.mark.parametrize("model", [Ridge(), LinearRegression(), RidgeCV(), logistic(tol=1e-5)])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_large_mean_costs_no_digits(model, intercept):
    model = clone(model).set_params(fit_intercept=intercept)
    x, y = (X + 1000).astype(np.float32), COLUMNS["flag"]
    found = fit(clone(model), x, y=y)
    if hasattr(model, "C"):
        model.set_params(solver="newton-cholesky", tol=1e-10)
    expected = model.fit(x.astype(np.float64), y)
    method = "predict_proba" if hasattr(model, "C") else "predict"
    np.testing.assert_allclose(getattr(found, method)(x), getattr(expected, method)(x), atol=1e-3)


@pytest.mark.parametrize("rows", [8, 600])
def test_dependent_and_constant_features(rows):
    x = np.column_stack([X, X[:, 0] + X[:, 1], np.full(len(X), 0.1)])[:rows]
    y = COLUMNS["value"][:rows]
    for model in (LinearRegression(), scaled(Ridge()), scaled(RidgeCV())):
        assert_same_fit(fit(clone(model), x, y=y), own_fit(model, x, y))


def test_features_of_very_different_scales():
    x, y = (X * np.logspace(-3, 4, X.shape[1])).astype(np.float32), COLUMNS["y"]
    found = fit(LogisticRegression(), x, y=y)
    expected = logistic(solver="newton-cholesky").fit(x.astype(np.float64), y)
    np.testing.assert_allclose(found.predict_proba(x), expected.predict_proba(x), atol=0.01)


def test_separable_rows_without_a_penalty():
    y = X[:, 0] > 2
    found = fit(LogisticRegression(C=np.inf), X, y=y)
    assert found.score(X, y) == 1
    assert log_loss(y, found.predict_proba(X)) < 1e-3


def test_many_classes_in_class_order(rng):
    y = np.repeat(np.arange(140), 6)
    x = (rng.standard_normal((140, 16))[y] + rng.standard_normal((840, 16))).astype(np.float32)
    found = fit(LogisticRegression(C=0.1), x, y=y)
    expected = logistic(C=0.1).fit(x.astype(np.float64), y)
    np.testing.assert_allclose(found.predict_proba(x), expected.predict_proba(x), atol=0.01)


@pytest.mark.parametrize("intercept", [True, False])
def test_many_similar_classes_of_uneven_weight_take_few_steps(rng, intercept):
    y = np.concatenate([np.arange(150), rng.integers(0, 100, 350)])
    centres = 4 * rng.standard_normal((5, 12)).repeat(30, 0) + rng.standard_normal((150, 12))
    x, weights = centres[y] + rng.standard_normal((500, 12)) + 1, rng.uniform(0.5, 2, 500)
    model = LogisticRegression(C=0.1, fit_intercept=intercept)
    found = fit(clone(model), x, y=y, sample_weight=weights)
    expected = model.set_params(tol=1e-6, solver="newton-cg").fit(x, y, weights)

    def objective(model):
        loss = -weights @ model.predict_log_proba(x)[np.arange(len(y)), y]
        return loss + np.sum(model.coef_**2) / (2 * model.C)

    assert objective(found) < 1.003 * objective(expected)
    assert found.n_iter_[0] <= 20


@pytest.mark.parametrize("rows", [60, 300])
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (Ridge(np.array([1, 10, 100]), tol=1e-9), "values"),
        (scaled(RidgeClassifier(10, tol=1e-9, class_weight="balanced")), "y"),
        (Ridge(fit_intercept=False, tol=1e-9), "value"),
        (scaled(logistic()), "y"),
        (logistic(fit_intercept=False), "flag"),
        (logistic(LinearSVC, C=0.01), "y"),
    ],
)
def test_rows_too_wide_for_a_scatter_matrix(wide, rng, model, target, rows):
    picked = rng.permutation(len(X))[:rows]
    x = X[picked] @ rng.standard_normal((X.shape[1], 100)) / 9 + rng.standard_normal((rows, 100))
    y, weights = COLUMNS[target][picked], COLUMNS["w"][picked]
    found = fit(clone(model), x, y=y, sample_weight=weights)
    assert_same_fit(found, own_fit(model, x, y, weights))


def test_wide_rows_without_a_penalty_give_the_shortest_solution(wide, rng):
    x, y = rng.standard_normal((90, 120)) + 3, rng.standard_normal(90)
    found = fit(LinearRegression(), x, y=y)
    np.testing.assert_allclose(found.coef_, LinearRegression().fit(x, y).coef_, atol=1e-5)
    with pytest.warns(ConvergenceWarning):
        fit(Ridge(max_iter=1), x, y=y)
    for model, name in [
        (RidgeCV(), "cv=None.*cv=5"),
        (Ridge(positive=True), "positive=True"),
        (Lasso(), "SGDRegressor"),
        (LinearDiscriminantAnalysis(), "RidgeClassifier"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=name):
            fit(model, x, y=y > 0)


@pytest.mark.parametrize(
    ("model", "passes"),
    [
        (scaled(RidgeClassifier(class_weight="balanced")), 1),
        (scaled(RidgeClassifierCV(ALPHAS)), 2),
        (scaled(RidgeClassifierCV(ALPHAS, cv=7)), 3),
        (scaled(LinearDiscriminantAnalysis()), 1),
    ],
)
def test_passes_of_ridge(store, model, passes):
    with counting_passes(store) as count:
        fit(model, store, memory="32KB")
    assert count() == passes


def test_logistic_regression_streams_to_the_same_model(store):
    with counting_passes(store) as count:
        found = fit(scaled(LogisticRegression()), store, memory="32KB")
    assert found[-1].n_iter_[0] < count() <= 20
    assert_same_fit(found, fit(scaled(LogisticRegression()), store))


def test_missing_convergence_and_warm_start(store):
    model = logistic(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="after 2 iteration") as caught:
        fit(model, store)
    assert caught[0].filename == __file__
    assert model.n_iter_.tolist() == [2]
    fit(model.set_params(max_iter=500), store)
    assert fit(model.set_params(tol=1e-4), store).n_iter_.tolist() == [0]
    with pytest.raises(fst.FeatureStoreError, match="warm_start"):
        fit(model, store, y="flag")


@pytest.mark.filterwarnings("error")
def test_a_second_fit_forgets_the_first(store):
    model = fit(make_pipeline(MinMaxScaler(), StandardScaler(), RidgeClassifier()), store)
    x, y = X[::2, :5] / 2, COLUMNS["flag"][::2]
    assert_same_fit(fit(model, x, y=y), own_fit(model, x, y))


def test_fitted_steps_stay_as_they_are(store):
    pca, scaler = TruncatedSVD(5).fit(X[::7]), StandardScaler().fit(X[::5])
    for step, inner in [(pca, pca), (FrozenEstimator(scaler), scaler)]:
        expected = Ridge().fit(inner.transform(X), COLUMNS["value"])
        assert_same_fit(fit(make_pipeline(step, Ridge()), store, y="value")[-1], expected)


def test_steps_that_work_in_place_spoil_no_rows(store):
    model = make_pipeline(MinMaxScaler(copy=False), StandardScaler(copy=False), logistic())
    assert_same_fit(fit(clone(model), store), own_fit(model, X.copy(), COLUMNS["y"]))


def test_texts_and_dask_arrays(store):
    y = COLUMNS["y"]
    texts = np.array([f"{name} word{n % 7} other{n % 5}" for n, name in enumerate(y)], object)
    model = make_pipeline(HashingVectorizer(n_features=32), logistic())
    assert_same_fit(fit(clone(model), texts, y=y)[-1], own_fit(model, texts, y)[-1])
    lazy = da.tanh(store.to_dask("x", memory="32KB"))
    assert_same_fit(fit(RidgeClassifier(), lazy, y=y), RidgeClassifier().fit(np.tanh(X), y))


def test_folds_from_a_generator(store):
    y, groups = COLUMNS["y"], COLUMNS["group"]
    found, expected = (
        logistic(LogisticRegressionCV, Cs=2, cv=GroupKFold(2).split(X, y, groups)) for _ in range(2)
    )
    fit(found, store)
    np.testing.assert_allclose(
        found.predict_proba(X), expected.fit(X, y).predict_proba(X), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_ridge_on_features_of_very_different_scales():
    x, y = X * np.where(np.arange(X.shape[1]) == 1, 1e9, 1), COLUMNS["values"]
    search = GridSearchCV(Ridge(), {"alpha": np.logspace(-2, 2, 16)}, cv=2)
    found, expected = fit(clone(search), x, y=y).cv_results_, search.fit(x, y).cv_results_
    np.testing.assert_allclose(found["mean_test_score"], expected["mean_test_score"], atol=1e-8)
    each = np.array([1, 30, 1000])
    for model, alpha in [(Ridge(each), each), (RidgeCV([30]), 30)]:
        own = Ridge(alpha).fit(x, y).predict(x)
        np.testing.assert_allclose(fit(model, x, y=y).predict(x), own, atol=1e-6)


def test_groups_reach_the_splitter(store):
    y, groups = COLUMNS["value"], COLUMNS["group"]
    found = fit(RidgeCV(ALPHAS, cv=GroupKFold(3)), store, y="value", groups="group")
    assert_same_fit(found, RidgeCV(ALPHAS, cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y))


def test_models_unpickle_without_this_package(store):
    models = [
        fit(scaled(m), store) for m in (LogisticRegressionCV(Cs=2, cv=2), RidgeClassifierCV())
    ]
    code = (
        "import pickle, sys; sys.modules['featurestore'] = None\n"
        "models, x = pickle.load(sys.stdin.buffer); print(*(m.predict(x)[0] for m in models))"
    )
    given = pickle.dumps((models, X[:1]))
    out = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True, check=True)
    assert out.stdout.decode().split() == [model.predict(X[:1])[0] for model in models]


def with_value(values, row, value):
    values = values.astype(np.float64)
    values[row] = value
    return values


L1 = {"l1_ratio": 1} if LogisticRegression().l1_ratio == 0 else {"penalty": "l1"}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LogisticRegression(solver="saga", **L1), {}, f"{next(iter(L1))}=.*SGDClassifier"),
        (LogisticRegression(solver="liblinear"), {}, "solver='liblinear'"),
        (LogisticRegression(dual=True), {}, "dual=True"),
        (LogisticRegression(class_weight={"be": 2}), {}, "keys among 'ant'"),
        (LogisticRegression(), {"y": "tags"}, "3 targets.*MultiOutputClassifier"),
        (LinearSVC(), {"y": "tags"}, "3 targets"),
        (LinearSVC(loss="hinge"), {}, "loss='hinge'.*SGDClassifier"),
        (LinearSVC(multi_class="crammer_singer"), {}, "multi_class="),
        (OneVsRestClassifier(LinearSVC(penalty="l1")), {}, "penalty='l1'.*SGDClassifier"),
        (OneVsRestClassifier(scaled(LinearSVC())), {}, "scaler before the wrapper"),
        (OneVsRestClassifier(LinearSVC()), {"y": COLUMNS["tags"] * 2}, "Use MultiOutput"),
        (OneVsRestClassifier(LinearSVC()), {"y": COLUMNS["tags"] * 0}, "only the class 0"),
        (MultiOutputClassifier(LinearSVC()), {"y": COLUMNS["tags"] * [1, 0, 1]}, "only the class"),
        (LinearDiscriminantAnalysis("lsqr", "auto"), {}, "shrinkage='auto'.*RidgeClassifier"),
        (make_pipeline(LinearDiscriminantAnalysis("eigen"), LinearSVC()), {}, "solver='eigen'"),
        (LinearDiscriminantAnalysis(priors=[0.2, 0.3, 0.5], store_covariance=True), {}, "priors"),
        (LinearDiscriminantAnalysis(), {"sample_weight": np.arange(600) % 300 == 0}, "more rows"),
        (LogisticRegression(), {"y": "value"}, "no class label"),
        (LogisticRegression(), {"y": np.ones(len(X))}, "only the class 1"),
        (LogisticRegression(), {"y": None}, "needs a target"),
        (LogisticRegression(), {"x": "y"}, "real numbers"),
        (scaled(LogisticRegression()), {"epochs": 3}, "no use for epochs"),
        (LogisticRegression(), {"batch_size": 3, "classes": [0]}, "batch_size or classes"),
        (LogisticRegression(), {"patience": 3}, "patience"),
        (LogisticRegression(), {"groups": "group"}, "groups"),
        (RidgeClassifierCV(), {"groups": "group"}, "cv=GroupKFold"),
        (LogisticRegression(), {"x": with_value(X, 345, np.nan)}, "nan in row 345"),
        (scaled(Ridge()), {"x": with_value(X, 0, np.inf), "y": "value"}, "inf in row 0"),
        (Ridge(), {"y": with_value(X[:, 0], 77, np.nan)}, "y holds nan in row 77"),
        (Ridge(), {"x": X * 1e200, "y": "value"}, "too large"),
        (Ridge(), {}, "real numbers"),
        (RidgeClassifier(), {"sample_weight": with_value(COLUMNS["w"], 5, -1)}, "-1.0 in row 5"),
        (RidgeClassifier(), {"sample_weight": np.zeros(len(X))}, "weight zero"),
        (RidgeClassifierCV([0, 1]), {}, "above zero"),
        (RidgeClassifierCV(cv=3, store_cv_results=True), {}, "store_cv_results"),
        (RidgeClassifierCV(cv=GroupKFold()), {}, "Pass groups="),
    ],
)
def test_refusals(store, model, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(model, store, **options)


def test_scikit_learn_checks_the_parameters(store):
    with pytest.raises(ValueError, match="'C' parameter"):
        fit(LogisticRegression(C=-1), store)
    with pytest.raises(ValueError, match="Number of targets and number of penalties"):
        fit(Ridge(np.array([1, 2])), store, y="values")


@pytest.mark.parametrize("cv", [None, 3])
def test_a_penalty_that_scores_nan_is_not_chosen(store, cv):
    def scoring(model, x, y):
        predicted = model.predict(np.asarray(x))
        return np.nan if predicted.std() < 1e-4 else -np.mean((predicted - y) ** 2)

    model = RidgeCV([1, 1e15], fit_intercept=False, scoring=scoring, cv=cv)
    assert fit(model, store, y="value").alpha_ == 1
    with pytest.raises(fst.SchemaError, match="every candidate scores NaN"):
        fit(model.set_params(alphas=[1e15]), store, y="value")


@pytest.mark.parametrize("unit", [1, 1e9])
@pytest.mark.parametrize(
    "model",
    [
        Ridge(0),
        Ridge(0, fit_intercept=False),
        LinearRegression(),
        LinearRegression(positive=True),
        RidgeCV([1e-9, 1e6]),
    ],
    ids=str,
)
def test_a_timestamp_beside_small_features(rng, model, unit):
    small, years = rng.standard_normal((300, 40)), rng.uniform(0, 1, 300)
    signal = small @ rng.uniform(1, 2, 40) + 9 * years
    x = np.column_stack([small, (1.7e9 + 3e7 * years) * unit, small[:, 0], np.full(300, 0.1)])
    y = signal + 0.1 * rng.standard_normal(300)
    plain = np.column_stack([small, years])
    found = fit(clone(model), x, y=y)
    np.testing.assert_allclose(
        found.predict(x), LinearRegression().fit(plain, y).predict(plain), atol=1e-5
    )
    if not getattr(model, "positive", False):
        assert found.coef_[0] == pytest.approx(found.coef_[41], rel=0.01)  # The shortest solution.


@pytest.mark.parametrize("labels", [(1, 2), ("no", "yes")])
@pytest.mark.parametrize("scoring", ["f1", "recall", "neg_brier_score"])
def test_logistic_cv_scores_the_last_class(labels, scoring):
    model = logistic(LogisticRegressionCV, Cs=[1e-3, 1], cv=2, scoring=scoring)
    flags = COLUMNS["flag"].astype(int)
    found, expected = fit(clone(model), X, y=np.array(labels)[flags]), model.fit(X, flags)
    scores = [m.scores_ for m in (found, expected)]
    assert_same_fit(*([*s.values()] if isinstance(s, dict) else s for s in scores))
    assert_same_fit(found.coef_, expected.coef_)


@pytest.mark.parametrize("options", [{}, {"y": "text", "sample_weight": "w"}])
def test_labels_and_weights_take_few_bytes_a_row(tmp_path, rng, options):
    y = rng.integers(0, 2, 200_000)
    columns = {"x": y[:, None] + 0.5, "y": y, "text": np.array(["ant", "bee"])[y], "w": y + 1.0}
    store, peaks = fst.write(tmp_path / "s.zarr", columns, chunk_size="32KB"), []
    with mock.patch("featurestore._compute.batches._BATCH_BYTES", (65536, 65536)):
        for rows in (100_000, 200_000):
            tracemalloc.start()
            model = RidgeClassifier(class_weight="balanced" if options else None)
            fit(model, store.take(slice(rows)), memory="512KB", **options)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 30 * 200_000 + 2**20


@pytest.mark.parametrize("model", [Ridge(0), Ridge(), LinearRegression(), LogisticRegression()])
def test_a_timestamp_in_wide_rows(wide, rng, model):
    small, years = rng.standard_normal((400, 20)), rng.uniform(0, 1, 400)
    x, y = np.column_stack([small, 1.7e9 + 3e7 * years]), small.sum(1) + 9 * (years - 0.5)
    y = y > 0 if hasattr(model, "C") else y
    assert fit(model, x, y=y).score(x, y) > (0.97 if hasattr(model, "C") else 0.9999)
