"""xgboost's estimators and `cv`, against xgboost in memory."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import featurestore as fst
from featurestore.sklearn import fit
from featurestore.xgboost import _params, cv

RNG = np.random.default_rng(0)
CODES = np.sort(RNG.integers(0, 3, 900))
# Few distinct values, so that every way to sketch them finds the same bins.
X = (RNG.standard_normal((900, 6)) + 2 * np.eye(3, 6)[CODES]).round(1).astype(np.float32)
COLUMNS = {
    "x": X,
    "y": CODES,
    "name": np.array(["ant", "bee", "cat"])[CODES],
    "flag": CODES == 1,
    "tags": (X[:, :2] > 1).astype(np.int8),
    "value": X[:, 0] * X[:, 1],
    "values": X[:, :2] * X[:, 2:4],
    "w": RNG.random(900, np.float32),
}
SMALL = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1}
MULTI = {"objective": "multi:softprob", "max_depth": 3, "nthread": 1}
# xgboost 3.5 deprecates its forests.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    FOREST = xgb.XGBRFRegressor(**SMALL, subsample=1, colsample_bynode=1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("boosted") / "s.zarr", COLUMNS, chunk_size="2KB")


def squared_error(y, found):
    return found - y, np.ones_like(y)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (xgb.XGBClassifier(**SMALL), "y"),
        (xgb.XGBClassifier(**SMALL, objective="multi:softmax"), "y"),
        (xgb.XGBClassifier(**SMALL, scale_pos_weight=3), "flag"),
        (xgb.XGBClassifier(**SMALL), "tags"),
        (xgb.XGBClassifier(**SMALL, missing=0.0), "y"),
        (xgb.XGBRegressor(**SMALL), "y"),
        (xgb.XGBRegressor(**SMALL), "values"),
        (xgb.XGBRegressor(**SMALL, objective=squared_error), "value"),
        (FOREST, "value"),
        (make_pipeline(StandardScaler(), SelectKBest(k=3), xgb.XGBClassifier(**SMALL)), "y"),
        (make_pipeline(FunctionTransformer(sparse.csr_matrix), xgb.XGBRegressor(**SMALL)), "y"),
    ],
)
@pytest.mark.filterwarnings("ignore:`XGBRFRegressor` is deprecated")
def test_estimators_equal_their_own_fit(store, estimator, y):
    expected, found = clone(estimator).fit(X, COLUMNS[y]), clone(estimator)
    assert fit(found, store, y=y, memory="64KB") is found
    assert b"featurestore." not in pickle.dumps(found)
    method = "predict_proba" if hasattr(found, "predict_proba") else "predict"
    np.testing.assert_allclose(getattr(found, method)(X), getattr(expected, method)(X), atol=1e-5)
    for name, value in vars(expected).items():
        assert (getattr(found, name, None) is None) == (value is None), name
    assert vars(found).keys() <= vars(expected).keys()
    assert getattr(found, "objective", None) == getattr(expected, "objective", None)
    assert fst.sklearn.score(found, store, y=y) == pytest.approx(expected.score(X, COLUMNS[y]))


def test_weights_validation_and_early_stopping(store):
    train, val = store.split([0.7, 0.3])
    options = {"n_estimators": 60, "learning_rate": 1, "eval_metric": ["merror", "mlogloss"]}
    estimator = xgb.XGBClassifier(**SMALL | options, early_stopping_rounds=3)
    rows, held_out = train.indices, [(X[val.indices], CODES[val.indices])]
    expected = clone(estimator).fit(
        X[rows], CODES[rows], sample_weight=COLUMNS["w"][rows], eval_set=held_out, verbose=False
    )
    found = fit(estimator, train, sample_weight="w", val=val)
    assert found.best_iteration == expected.best_iteration < 50
    assert found.best_score == pytest.approx(expected.best_score, rel=1e-4)
    assert list(found.evals_result()["validation_0"]) == ["merror", "mlogloss"]
    patient = xgb.XGBClassifier(**SMALL | options)
    fit(patient, train, sample_weight="w", val=val, patience=3)
    assert patient.best_iteration == expected.best_iteration


def test_searches_and_cross_validation(store):
    model = make_pipeline(SelectKBest(), xgb.XGBClassifier(**SMALL))
    search = GridSearchCV(model, {"selectkbest__k": [1, 3]}, cv=2, scoring="neg_log_loss")
    expected, found = clone(search).fit(X, CODES), fit(search, store)
    scores = found.cv_results_["mean_test_score"]
    np.testing.assert_allclose(scores, expected.cv_results_["mean_test_score"], rtol=1e-5)
    np.testing.assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    found = fst.sklearn.cross_val_predict(model[-1], store, cv=2)
    np.testing.assert_array_equal(found, cross_val_predict(model[-1], X, CODES, cv=2))


def test_a_pipeline_that_is_fitted_again_starts_afresh(store):
    model = fit(make_pipeline(StandardScaler(), xgb.XGBClassifier(**SMALL)), store.take([0, 400]))
    expected = clone(model[0]).fit(X).mean_
    np.testing.assert_allclose(fit(model, store)[0].mean_, expected, rtol=1e-6)


def test_functions_as_objective_and_metric(store):
    def weighted(y, found, sample_weight):
        return (found - y) * sample_weight, sample_weight

    model = xgb.XGBRegressor(**SMALL, objective=weighted, eval_metric=metrics.max_error)
    y, weights = COLUMNS["value"], COLUMNS["w"]
    expected = clone(model).fit(X, y, sample_weight=weights, eval_set=[(X, y)], verbose=False)
    found = fit(model, store, y="value", sample_weight="w", val=(X, y)).evals_result()
    scores = expected.evals_result()["validation_0"]
    assert found["validation_0"] == {key: pytest.approx(scores[key], 1e-4) for key in scores}


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_fit_keeps_the_earlier_model_and_the_next_starts_afresh(store, error):
    class Fail(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            raise error

    model = fit(xgb.XGBClassifier(**SMALL), store, val=store, patience=1)
    earlier = model.predict_proba(X)
    model.callbacks = [Fail()]
    with pytest.raises(error):
        fit(model, store, y="flag")
    np.testing.assert_array_equal(model.predict_proba(X), earlier)
    assert (model.n_classes_, model.objective) == (3, "multi:softprob")
    model.callbacks = None
    expected = xgb.XGBClassifier(**SMALL).fit(X, COLUMNS["flag"]).predict_proba(X)
    np.testing.assert_allclose(fit(model, store, y="flag").predict_proba(X), expected, atol=1e-5)
    assert not hasattr(model, "evals_result_")
    assert not hasattr(model, "best_iteration")


@pytest.mark.filterwarnings("ignore:.*gblinear` is deprecated")
def test_a_linear_booster_predicts(store):
    data = xgb.DMatrix(X, CODES)
    params = {"booster": "gblinear", "objective": "multi:softprob", "num_class": 3, "nthread": 1}
    booster = xgb.train(params, data, 3, evals=[(data, "all")], early_stopping_rounds=1)
    expected = booster.predict(data)
    np.testing.assert_array_equal(fst.xgboost.predict(booster, store), expected)
    np.testing.assert_array_equal(fst.sklearn.predict(booster, store), expected.argmax(1))
    assert fst.xgboost.predict(booster, store.take([])).shape == (0, 3)


def test_a_class_that_is_absent_can_be_named(store):
    model = fit(xgb.XGBClassifier(**SMALL), store.filter(CODES != 1), classes=[0, 1, 2])
    assert set(model.predict(X)) == {0, 2}


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (xgb.XGBClassifier(), {"y": "name"}, "'ant'.*fst.xgboost.train takes any labels"),
        (xgb.XGBClassifier(), {"y": CODES + 1}, "0, 1, …"),
        (xgb.XGBClassifier(early_stopping_rounds=2), {}, "val="),
        (xgb.XGBClassifier(), {"val": (X, CODES), "scoring": "f1_macro"}, "eval_metric"),
        (xgb.XGBClassifier(feature_types=["c"] * 6), {}, "feature_types"),
        (xgb.XGBRegressor(booster="gblinear"), {}, "Ridge"),
        (xgb.XGBRegressor(), {"y": "name"}, "real numbers"),
        (xgb.XGBRegressor(), {"epochs": 5}, "n_estimators"),
        (xgb.XGBRegressor(), {"sample_weight": np.zeros(900)}, "weight zero"),
        (xgb.XGBRanker(), {}, "qid="),
        (xgb.Booster(), {}, "fst.xgboost.train"),
    ],
)
def test_refusals(store, estimator, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(estimator, store, **options)


@pytest.mark.filterwarnings("ignore:.*(GPU|CUDA)")
def test_a_gpu_is_refused_only_where_xgboost_would_use_it(store, monkeypatch):
    params = MULTI | {"device": "cuda"}
    if _params._device_used("cuda") == "cpu":
        assert fst.xgboost.train(params, store, num_boost_round=1).num_boosted_rounds() == 1
    monkeypatch.setattr(_params, "_device_used", lambda device: "cuda:0")
    model = make_pipeline(StandardScaler(), xgb.XGBClassifier(device="cuda"))
    for call, first in [(fst.xgboost.train, params), (cv, params), (fit, model)]:
        with pytest.raises(fst.FeatureStoreError, match="device='cpu'"):
            call(first, store)
    assert not hasattr(model[0], "mean_")


def mean_error(found, data):
    return "mean-error", float(np.abs(found.argmax(1) - data.get_label()).mean())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nfold": 2, "seed": 5, "metrics": ["merror", "mlogloss"], "custom_metric": mean_error},
        {"shuffle": False},
        {"stratified": True, "seed": 1},
        {"folds": KFold(2, shuffle=True, random_state=0)},
        {"folds": [(np.arange(0, 900, 2), np.arange(1, 900, 2))]},
        {"num_boost_round": 60, "early_stopping_rounds": 2},
        {"callbacks": [xgb.callback.LearningRateScheduler([0.1, 0.5, 0.9])]},
    ],
)
def test_cv_equals_xgboosts(store, options):
    params, options = MULTI | {"eta": 0.9}, {"num_boost_round": 3} | options
    matrix = xgb.DMatrix(X, CODES, weight=COLUMNS["w"], nthread=1)
    expected = xgb.cv(params | {"num_class": 3}, matrix, **options)
    found = cv(params, store, y="name", sample_weight="w", **options)
    assert len(found) < 60
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def test_cv_keeps_queries_whole():
    params, queries = {"objective": "rank:pairwise", "nthread": 1}, np.arange(900) // 30
    y = np.digitize(X[:, 3] + X[:, 4], [0, 1])
    expected = xgb.cv(params, xgb.DMatrix(X, y, qid=queries, nthread=1), 2, as_pandas=False)
    found = cv(params, X, y=y, qid=queries, num_boost_round=2, as_pandas=False)
    assert found == {key: pytest.approx(values, abs=1e-3) for key, values in expected.items()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nfold": 1}, "at least 2"),
        ({"nfold": 901}, "only 900"),
        ({"folds": [([0, 1], [899])], "sample_weight": CODES}, "weight zero"),
        ({"folds": 5}, "nfold="),
        ({"folds": [([0, 1], [900])]}, "from 0 to 899"),
    ],
)
def test_cv_refusals(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        cv(MULTI, store, **options)


def test_cv_counts_the_histograms_of_every_fold():
    x, options = RNG.standard_normal((400, 1000), np.float32), {"memory": "256MB"}
    fst.xgboost.train({"nthread": 1}, x, y=x[:, 0], num_boost_round=0, **options)
    with pytest.raises(MemoryError, match="3 folds"):
        cv({"nthread": 1}, x, y=x[:, 0], **options)


@pytest.mark.parametrize(("params", "y"), [(MULTI, "name"), ({"nthread": 1}, "value")])
def test_contributions(store, params, y):
    booster = fst.xgboost.train(params, store, y=y, num_boost_round=3)
    found = fst.xgboost.predict(booster, store, pred_contribs=True, memory="16KB")
    np.testing.assert_array_equal(found, booster.predict(xgb.DMatrix(X), pred_contribs=True))
    assert (
        fst.xgboost.predict(booster, store.take([]), pred_contribs=True).shape[1:]
        == (found.shape[1:])
    )
    with pytest.raises(fst.FeatureStoreError, match="only one"):
        fst.xgboost.predict(booster, store, pred_contribs=True, labels=True)


@pytest.mark.parametrize(
    ("objective", "y"),
    [("multi:softprob", "name"), ("multi:softprob", "flag"), ("binary:logistic", "flag")],
)
def test_a_booster_is_applied_and_scored_as_a_classifier(store, objective, y):
    booster = fst.xgboost.train(MULTI | {"objective": objective}, store, y=y, num_boost_round=3)
    chances = booster.inplace_predict(X)
    chances = chances if chances.ndim == 2 else np.stack([1 - chances, chances], 1)
    labels = np.unique(COLUMNS[y])[chances.argmax(1)]
    assert fst.sklearn.predict(booster, store).tolist() == labels.tolist()
    lazy = fst.sklearn.transform(booster, store, method="predict_proba")
    np.testing.assert_allclose(lazy.compute(), chances, atol=1e-6)
    assert fst.sklearn.score(booster, store, y=y) == (labels == COLUMNS[y]).mean()
    scores = fst.sklearn.score(booster, store, y=y, scoring=["accuracy", "neg_log_loss"])
    assert -scores["neg_log_loss"] == pytest.approx(metrics.log_loss(COLUMNS[y], chances), 1e-5)


def test_a_booster_is_scored_as_a_regressor(store):
    booster = fst.xgboost.train({"nthread": 1}, store, y="value")
    expected = metrics.r2_score(COLUMNS["value"], booster.inplace_predict(X))
    assert fst.sklearn.score(booster, store, y="value") == pytest.approx(expected)
    with pytest.raises(fst.FeatureStoreError, match="not fitted"):
        fst.sklearn.predict(xgb.XGBRegressor(), store)
    with pytest.raises(fst.FeatureStoreError, match="fitted estimator"):
        fst.sklearn.score("model.json", store, scoring="accuracy")
