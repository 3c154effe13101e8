"""Learning from packed columns, against the same learners in memory."""

import numpy as np
import pytest
import xgboost as xgb
from scipy.sparse import csr_array
from sklearn.linear_model import SGDClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

import featurestore as fst


@pytest.fixture
def data(rng):
    x = np.maximum(rng.normal(size=(600, 4, 10)) - 0.8, 0).astype("f4")
    return {"x": x, "y": x[:, :3, 0].argmax(axis=1)}


@pytest.mark.parametrize("given", ["packed", "auto", "array"])
def test_sparse_fit_is_partial_fit_on_csr_batches(path, data, given):
    store = fst.write(path, data, compression="auto" if given == "array" else given, chunk_size=999)
    rows, y = (data["x"], data["y"]) if given == "array" else (store, "y")
    ours = make_pipeline(MaxAbsScaler(), SGDClassifier(random_state=0))
    fst.sklearn.partial_fit(
        ours, rows, y=y, sparse=True, shuffle=False, batch_size=100, memory="80KB"
    )
    x = MaxAbsScaler().fit_transform(csr_array(data["x"].reshape(600, -1)))
    theirs = SGDClassifier(random_state=0)
    for start in range(0, 600, 100):
        theirs.partial_fit(x[start : start + 100], data["y"][start : start + 100], [0, 1, 2])
    np.testing.assert_array_equal(ours[-1].coef_, theirs.coef_)
    np.testing.assert_array_equal(ours[-1].intercept_, theirs.intercept_)


def test_a_shuffled_sparse_fit_sees_each_row_with_its_label_and_weight(path, data, rng):
    store, weights = fst.write(path, data, compression="packed", chunk_size=999), rng.random(600)
    ours = fst.sklearn.fit(
        MultinomialNB(), store, sample_weight=weights, sparse=True, memory="80KB"
    )
    theirs = MultinomialNB().fit(data["x"].reshape(600, -1), data["y"], weights)
    np.testing.assert_allclose(ours.feature_count_, theirs.feature_count_, rtol=1e-5)


def test_what_cannot_be_learned_from_sparse_batches_is_explained(path, data):
    data["bad"] = data["x"].copy()
    data["bad"][77, 1, 2] = np.nan
    store = fst.write(path, data, compression="packed")
    for estimator in (GaussianNB(), make_pipeline(StandardScaler(), SGDClassifier())):
        with pytest.raises(fst.FeatureStoreError, match="Leave out sparse=True"):
            fst.sklearn.fit(estimator, store, sparse=True)
    with pytest.raises(fst.SchemaError, match="row 77"):
        fst.sklearn.fit(SGDClassifier(), store, x="bad", sparse=True)


def test_xgboost_tells_the_zeros_of_a_packed_column_from_its_missing_values(path, rng):
    x = rng.choice([0, np.nan, 1], (300, 8), p=[0.6, 0.3, 0.1]).astype("f4")
    y = np.isnan(x[:, 0]).astype(int)
    store = fst.write(path, {"x": x, "y": y}, compression="packed")
    model = fst.sklearn.fit(xgb.XGBClassifier(n_estimators=5), store, sparse=True)
    assert (model.predict(x) == y).all()
    booster = fst.xgboost.train({"objective": "binary:logistic"}, store, num_boost_round=5)
    assert ((fst.xgboost.predict(booster, store) > 0.5) == y).all()
