"""What every learner refuses: features in another order, missing labels, and no weight."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featurestore as fst
from featurestore.sklearn import cross_validate, fit, predict, probe, score, transform

FRAME = pd.DataFrame(np.random.default_rng(0).standard_normal((60, 3)), columns=["a", "b", "c"])
Y = (FRAME["a"] > 0).to_numpy().astype(int)
TEXT = np.where(np.arange(60) % 9 == 8, "", np.array(["no", "yes"])[Y])
OTHER_ORDER = "has the feature 'c' where .* has 'a'. They are in another order"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, rest = tmp_path_factory.mktemp("named"), {"y": Y, "text": TEXT, "zero": np.zeros(60)}
    frames = {"abc": FRAME, "cba": FRAME[["c", "b", "a"]]}
    return [fst.write(folder / f"{name}.zarr", {"x": x} | rest) for name, x in frames.items()]


def test_applying_a_model_to_features_in_another_order(stores):
    store, other = stores
    folds = cross_validate(RidgeClassifier(), store, cv=2, return_estimator=True)
    by_name = make_pipeline(make_column_transformer(("passthrough", ["a"])), RidgeClassifier())
    for model in (pickle.loads(pickle.dumps(folds["estimator"][0])), by_name.fit(FRAME, Y)):
        assert score(model, store) > 0.8
        for call in (predict, score):
            with pytest.raises(fst.SchemaError, match=OTHER_ORDER):
                call(model, other)
        assert len(predict(model, other, x=other["x"].to_dask())) == 60
    pca = fst.sklearn.pca(store, 2)
    for call in (
        lambda: transform(pca, other),
        lambda: cross_validate(make_pipeline(FrozenEstimator(pca), Ridge()), other),
        lambda: probe(store, other),
    ):
        with pytest.raises(fst.SchemaError, match=OTHER_ORDER):
            call()


def test_a_missing_label_is_no_class(stores):
    store = stores[0]
    labelled = store.filter(store["text"][:] != "")
    model = fit(RidgeClassifier(), labelled, y="text")
    assert model.classes_.tolist() == ["no", "yes"]
    for call in (
        lambda: fit(LogisticRegression(), store, y="text"),
        lambda: fit(SGDClassifier(), store, y="text"),
        lambda: score(model, store, y="text"),
        lambda: probe(labelled, store, y="text", model="knn"),
    ):
        with pytest.raises(fst.SchemaError, match="'', a missing label"):
            call()
    params = {"objective": "multi:softprob"}
    with pytest.raises(fst.SchemaError, match="holds ''"):
        fst.xgboost.train(params, store, y="text")
    assert fst.xgboost.predict(fst.xgboost.train(params, labelled, y="text"), store).shape[1] == 2


def test_weights_that_are_all_zero(stores):
    calls = [(score, fit(Ridge(), stores[0])), (fit, SGDClassifier()), (fst.xgboost.train, {})]
    for call, first in calls:
        with pytest.raises(fst.SchemaError, match="weight zero"):
            call(first, stores[0], sample_weight="zero")


def test_fitted_models_carry_their_names(stores, tmp_path):
    store, other = stores
    search = GridSearchCV(make_pipeline(StandardScaler(), RidgeClassifier()), {}, cv=2)
    estimators = [search, SGDClassifier(), xgboost.XGBClassifier(n_estimators=2)]
    models = [fit(each, store) for each in estimators]
    for model in (*models, search.best_estimator_):
        assert np.mean(model.predict(FRAME.to_numpy()) == Y) > 0.8
    fst.xgboost.train({"objective": "binary:logistic"}, store).save_model(tmp_path / "model.json")
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    assert len(booster.inplace_predict(FRAME.to_numpy())) == 60
    for call in (
        *(functools.partial(score, m, other) for m in (*models, search.best_estimator_, booster)),
        lambda: fst.xgboost.predict(booster, other),
        lambda: fit(SGDClassifier(), store, val=other),
        lambda: fst.sklearn.partial_fit(models[1], other),
    ):
        with pytest.raises(fst.SchemaError, match=OTHER_ORDER):
            call()
    for model in models:
        assert score(fit(model, other), other) > 0.8
