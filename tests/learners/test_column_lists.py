"""Lists as `x` and `y`, against estimators in memory on np.hstack and OneHotEncoder."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LogisticRegression, Ridge, RidgeClassifier, SGDRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import BernoulliNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler

import featurestore as fst
from featurestore.sklearn import (
    cross_val_predict,
    cross_validate,
    fit,
    partial_fit,
    predict,
    score,
    transform,
)

RNG, ROWS = np.random.default_rng(0), 300
EMB = RNG.standard_normal((ROWS, 2, 3)).astype(np.float16)
AGE = RNG.integers(20, 80, ROWS)
# Names that xgboost would reject, a gap, and a value that only the last rows have.
SITE = RNG.choice(["Łódź", "a=b", "<5 [km]", ""], ROWS).astype(object)
SITE[-20::2] = "Berlin"
SCORE = EMB[:, 0, 0] + AGE / 30 + 2 * (SITE == "a=b") + RNG.normal(0, 0.3, ROWS)
Y = (SCORE > 2).astype(int)
COLUMNS = {
    "emb": EMB,
    "age": AGE,
    "site": SITE,
    "flag": AGE % 2 == 0,
    "stamp": 1_700_000_000 + 86_401 * RNG.permutation(ROWS),
    "day": np.datetime64("2024-01-01") + AGE.astype("m8[D]"),
    "gaps": np.where(np.arange(ROWS) == 7, np.nan, 1),
    "clip": [np.tile(row[0], (1 + n % 3, 1)) for n, row in enumerate(EMB)],
    "id": [f"row {n}" for n in range(ROWS)],
    "y": Y,
    "score": SCORE,
    "word": np.array(["no", "yes"])[Y],
}
X = ["emb", "age", "site", "flag"]
TRAIN, TEST = np.arange(250), np.arange(250, ROWS)
MSE = {"objective": "reg:squarederror", "max_depth": 3}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "s.zarr"
    return fst.write(path, COLUMNS, ragged=["clip"], chunk_size="1KB")


@pytest.fixture(scope="module")
def parts(store):
    return store.take(TRAIN), store.take(TEST)


def matrix(names=X, train=TRAIN):
    """Return the features of all rows, with the categories of the training rows."""
    columns = [COLUMNS[name].reshape(ROWS, -1) for name in names]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return np.hstack([encoder.fit(c[train]).transform(c) if c.dtype == "O" else c for c in columns])


def features(store, x):
    return transform(fit(FunctionTransformer(), store, x=x), store, x=x, memory="8KB").compute()


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (Ridge(), "score"),
        (make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)), "y"),
        (BernoulliNB(), "y"),
        (Lasso(0.05, tol=1e-10), "score"),
        (make_pipeline(PCA(4), LinearDiscriminantAnalysis()), "y"),
        (GridSearchCV(RidgeClassifier(), {"alpha": [1, 1e4]}, cv=2), "y"),
        (xgboost.XGBRegressor(n_estimators=3), "score"),
    ],
)
def test_models_equal_those_in_memory(parts, model, y):
    (train, test), x, target = parts, matrix(), COLUMNS[y]
    expected = clone(model).fit(x[TRAIN], target[TRAIN])
    model = pickle.loads(pickle.dumps(fit(clone(model), train, x=X, y=y, memory="16KB")))
    for found in (model.predict(x[TEST]), predict(model, test, x=X)):
        np.testing.assert_allclose(found, expected.predict(x[TEST]), atol=1e-5)
    assert score(model, test, x=X, y=y) == pytest.approx(expected.score(x[TEST], target[TEST]))
    assert model.featurestore_features_[5:] == [
        *("emb[5]", "age", "site=", "site=<5 [km]", "site=a=b", "site=Łódź", "flag")
    ]
    assert predict(model, test.take([]), x=X).shape == (0,)


def test_no_value_is_lost(store, path):
    for x, dtype in ((["emb", "stamp"], "f8"), (["emb", "flag", "site"], "f4"), (["site"], "f8")):
        found = features(store, x)
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, matrix(x, slice(None)))
    days = np.array(["1970-01-02", "NaT"], "M8[D]")
    times = {"day": days, "ns": days.astype("M8[ns]"), "wait": np.array([90, 1], "m8[m]")}
    expected = [[86400, 86400, 5400], [np.nan, np.nan, 60]]
    np.testing.assert_array_equal(features(fst.write(path, times), list(times)), expected)


def test_arrays_in_a_list(store):
    expected = np.hstack([EMB[:, 0], matrix(["site", "age"], slice(None))])
    for x in (
        [store["clip"].pool("mean"), "site", AGE],
        [EMB[:, 0], SITE.astype(str), store["age"]],
    ):
        np.testing.assert_array_equal(features(store, x), expected)
        model = fit(Ridge(), store, x=x, y="score", memory="4KB")
        np.testing.assert_allclose(model.coef_, Ridge().fit(expected, SCORE).coef_, atol=1e-6)


def test_names_that_collide_and_tables_of_text(path):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    texts = np.array([["p", "r"], ["q", "r"]])
    columns = {"left": frame, "right": -frame, "t": texts, "s": ["u", "v"], "s=u": [5, 6]}
    store, x = fst.write(path, columns), list(columns)
    expected = [[1, 3, -1, -3, 1, 0, 1, 1, 0, 5], [2, 4, -2, -4, 0, 1, 1, 0, 1, 6]]
    np.testing.assert_array_equal(features(store, x), expected)
    names = fit(StandardScaler(), store, x=x).featurestore_features_
    assert names[:7] == ["left[a]", "left[b]", "right[a]", "right[b]", "t[0]=p", "t[0]=q", "t[1]=r"]
    scaler = StandardScaler().fit(frame.assign(**{"s=u": [5, 6]}))
    assert transform(scaler, store, x=["left", "s=u"]).compute().tolist() == [[-1] * 3, [1] * 3]


def test_several_targets(store):
    x, y = matrix(X, slice(None)), np.c_[SCORE, AGE]
    model = fit(Ridge(), store, x=X, y=["score", "age"], memory="16KB")
    np.testing.assert_allclose(model.coef_, Ridge().fit(x, y).coef_, atol=1e-8)
    assert score(model, store, x=X, y=["score", "age"]) == pytest.approx(model.score(x, y))
    booster = fst.xgboost.train(MSE, store, x="emb", y=["score", "age"], num_boost_round=2)
    own = xgboost.train(MSE, xgboost.QuantileDMatrix(x[:, :6], y), 2)
    np.testing.assert_allclose(
        booster.inplace_predict(x[:, :6]), own.inplace_predict(x[:, :6]), 0.1
    )
    named = store.filter(SITE != "")
    labels = np.c_[COLUMNS["word"], SITE][SITE != ""]
    model = fit(MultiOutputClassifier(BernoulliNB()), named, x="emb", y=["word", "site"])
    rows = x[SITE != "", :6]
    assert (model.predict(rows) == clone(model).fit(rows, labels).predict(rows)).all()
    # Labels may be given as a list, even if they are the names of columns.
    labels = np.array(["age", "site"])[Y].tolist()
    assert fit(RidgeClassifier(), store, x=X, y=labels).classes_.tolist() == ["age", "site"]


def test_fitted_models_keep_their_categories(store, parts):
    (train, test), x = parts, matrix()
    model = partial_fit(BernoulliNB(), train, x=pd.Index(X), val=test)
    assert model.validation_scores_ == [pytest.approx(model.score(x[TEST], Y[TEST]))]
    partial_fit(model, test, x=X, sparse=True)
    np.testing.assert_array_equal(model.feature_count_, BernoulliNB().fit(x, Y).feature_count_)
    assert fit(CalibratedClassifierCV(FrozenEstimator(model)), test, x=X).n_features_in_ == 12
    assert "site=Berlin" in fit(model, store, x=X).featurestore_features_
    pca = fst.sklearn.pca(train, 3, x=X)
    np.testing.assert_allclose(
        transform(pca, store, x=X), PCA(3).fit(x[TRAIN]).transform(x), atol=1e-6
    )
    frozen = make_pipeline(FrozenEstimator(pca), RidgeClassifier())
    for model in (frozen, GridSearchCV(frozen, {}, cv=2)):
        assert fit(clone(model), test, x=X).score(x, Y) == clone(model).fit(x[TEST], Y[TEST]).score(
            x, Y
        )


def test_each_fold_has_its_own_categories(store):
    folds = list(KFold(3).split(Y))
    for model in (BernoulliNB(), make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8))):
        found = cross_validate(model, store, x=X, cv=folds, return_estimator=True)
        chances = cross_val_predict(model, store, x=X, cv=folds, method="predict_proba")
        for (train, test), fitted, value in zip(
            folds, found["estimator"], found["test_score"], strict=True
        ):
            x = matrix(X, train)
            expected = clone(model).fit(x[train], Y[train])
            np.testing.assert_allclose(chances[test], expected.predict_proba(x[test]), atol=1e-5)
            assert value == expected.score(x[test], Y[test]) == score(fitted, store.take(test), x=X)
    by_site = cross_validate(Ridge(), store, x=X, y="score", cv=GroupKFold(2), groups="site")
    assert np.isfinite(by_site["test_score"]).all()


def test_each_fold_of_a_search_has_its_own_categories(store):
    """A category that only held-out rows have would change their norms."""
    model = Pipeline([("unit", Normalizer()), ("ridge", Ridge(1e-3))])
    names, x = ["emb", "site"], matrix(["emb", "site"])
    expected = clone(model).fit(x[TRAIN], SCORE[TRAIN]).score(x[TEST], SCORE[TEST])

    def scoring(fitted, rows, y):
        assert rows.shape[1] == fitted["ridge"].n_features_in_ == x.shape[1]
        return r2_score(y, fitted.predict(rows))

    search = GridSearchCV(model, {}, cv=[(TRAIN, TEST)], scoring=scoring, error_score="raise")
    assert fit(search, store, x=names, y="score").best_score_ == pytest.approx(expected, abs=1e-4)
    assert search.n_features_in_ == x.shape[1] + 1


def test_boosters(store, parts, tmp_path):
    (train, test), x = parts, matrix()
    roles = {"x": X, "y": "score"}
    own, history = xgboost.train(MSE, xgboost.QuantileDMatrix(x[TRAIN], SCORE[TRAIN]), 4), {}
    saver = xgboost.callback.TrainingCheckPoint(tmp_path, interval=1)
    fst.xgboost.train(MSE, train, num_boost_round=2, callbacks=[saver], **roles)
    booster = fst.xgboost.train(
        MSE,
        train,
        num_boost_round=2,
        xgb_model=tmp_path / "model_1.ubj",
        evals=[(test, "test")],
        evals_result=history,
        **roles,
    )
    expected = own.inplace_predict(x[TEST])
    np.testing.assert_allclose(fst.xgboost.predict(booster, test, x=X), expected, atol=1e-5)
    error = np.sqrt(np.mean((expected - SCORE[TEST]) ** 2))
    assert history["test"]["rmse"][-1] == pytest.approx(error, rel=1e-4)
    assert fst.xgboost.train(MSE, test, xgb_model=booster, **roles).num_features() == 12
    with (
        fst.xgboost.matrix(train, **roles) as dtrain,
        fst.xgboost.matrix(test, ref=dtrain, **roles) as dtest,
    ):
        np.testing.assert_allclose(own.predict(dtest), expected, atol=1e-5)
    table = fst.xgboost.cv(MSE, store, num_boost_round=2, **roles)
    rows = xgboost.DMatrix(matrix(X, slice(None)), SCORE)
    np.testing.assert_allclose(table, xgboost.cv(MSE, rows, 2), atol=1e-4)

    fst.write(tmp_path / "test.zarr", test.select(X))
    booster.save_model(tmp_path / "model.json")
    code = (
        "import sys, numpy, xgboost, featurestore as fst\n"
        "booster = xgboost.Booster(model_file='model.json')\n"
        "test = fst.open('test.zarr')\n"
        "numpy.save('out.npy', fst.xgboost.predict(booster, test, x=sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", code, *X], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


def test_one_hot_rows_stay_within_memory(path):
    codes = np.arange(20_000) % 500
    store = fst.write(path, {"site": codes.astype(str), "y": codes % 2})
    tracemalloc.start()
    try:
        fit(SGDRegressor(), store, x=["site"], epochs=2, batch_size=256, memory="8MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20  # All the rows take 80 MB.


def test_refusals(store, path):
    model = fit(Ridge(), store, x=X)
    by_position = Ridge().fit(matrix(X, slice(None)), Y)
    other = fst.write(path, {"age": SITE, "site": AGE, "z": AGE * 1j, "raw": [b"a"] * ROWS, "y": Y})
    pair = fit(Ridge(), store, x=["age", "site"])
    for call, message in [
        (lambda: fit(Ridge(), store, x=["age", "id"]), "column 'id' has over 270 .* Leave it out"),
        (lambda: fit(Ridge(), store, x=["age", "clip"]), r"store\['clip'\].pool"),
        (lambda: fit(Ridge(), store, x=["site", "gaps"]), "column 'gaps' holds nan in row 7"),
        (lambda: fit(Ridge(), store, x=["age", "sight"]), "Did you mean 'site'"),
        (lambda: fit(Ridge(), store, x=[]), "at least one"),
        (lambda: fit(Ridge(), store, x="site"), r"as in x=\[name\]"),
        (lambda: fit(Ridge(), store, x=["age", AGE[1:]]), "equally many rows"),
        (lambda: fit(Ridge(), store, x=["age", np.where(Y, SITE, None)]), "not text"),
        (lambda: fit(Ridge(), store, x=X, y=["y", "word"]), "all numbers or all text"),
        (lambda: fit(Ridge(), other, x=["site", "z"]), "complex"),
        (lambda: fit(Ridge(), other, x=["site", "raw"]), "bytes"),
        (lambda: predict(model, store, x=X[::-1]), r"fitted on x=\['emb', 'age', 'site', 'flag'\]"),
        (lambda: predict(model, store, x="emb"), r"fitted on x=\['emb', "),
        (lambda: predict(pair, other, x=["age", "site"]), "'age' has 1 text"),
        (lambda: predict(by_position, store, x=X), "knows categories for 0"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()
