"""PCA as a step, and the steps that are fitted already, against scikit-learn in memory."""

import numpy as np
import pytest
from linear_oracle import assert_same_fit, counting_passes, make_columns
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectFromModel, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featurestore as fst
from featurestore._solvers import problems
from featurestore.sklearn import cross_validate, fit, partial_fit

COLUMNS = make_columns()
X, Y = COLUMNS["x"], COLUMNS["value"]
SHUFFLED = selection.KFold(3, shuffle=True, random_state=0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("pca") / "s.zarr", {"x": X, "y": Y})


@pytest.mark.parametrize("count", [None, 0, 3, 0.8, "mle"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_pca_is_that_of_its_own_fit(count, dtype):
    x, model = (X * 3).astype(dtype), PCA(count, whiten=True, svd_solver="full")
    expected = clone(model).fit(x)
    assert_same_fit(fit(model, x), expected)
    np.testing.assert_allclose(model.transform(x), expected.transform(x), atol=1e-3)


def test_steps_that_give_frames(store):
    model = make_pipeline(StandardScaler(), PCA(4), KMeans(3, random_state=0))
    expected = clone(model.set_output(transform="pandas")).fit(X)
    assert_same_fit(fit(model, store), expected)
    assert model.transform(X).columns.tolist() == ["kmeans0", "kmeans1", "kmeans2"]


def test_folds_and_candidates_share_a_pass(store):
    grid = {"pca__n_components": [1, 0.9, None], "pca__whiten": [False, True]}
    search = selection.GridSearchCV(make_pipeline(PCA(), Ridge(100)), grid, cv=3, refit=False)
    expected = clone(search).fit(X, Y).cv_results_["mean_test_score"]
    with counting_passes(store) as count:
        fit(search, store, memory="32KB")
    assert count() == 3  # For PCA, for ridge and to score.
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected)


def test_rows_too_wide_for_the_covariance(rng, monkeypatch):
    monkeypatch.setattr(problems, "NARROW_FEATURES", 100)
    x = rng.normal(size=(150, 4)) * [9, 7, 5, 3] @ rng.normal(size=(4, 1100))
    x += rng.normal(size=x.shape)
    for count in (3, 0.9):
        model = make_pipeline(StandardScaler(), PCA(count, random_state=0))
        expected = clone(model).fit(x)
        assert_same_fit(fit(model, x, memory="2MB")[-1], expected[-1])
    with pytest.raises(fst.FeatureStoreError, match=r"a whole number.*raise memory to 2MB"):
        fit(model, x, memory="1MB")


@pytest.mark.parametrize(
    "step", [PCA(2), KMeans(3, random_state=0), StandardScaler(), SelectKBest(k=2)]
)
def test_a_fitted_step_is_fitted_again_unless_frozen_or_going_on(store, step):
    y = COLUMNS["code"]
    seen = clone(step).fit(X[::9], y[::9]).transform(X)
    model = make_pipeline(step.fit(X[::9], y[::9]), Ridge())
    expected = selection.cross_val_score(model, X, y, cv=SHUFFLED)
    np.testing.assert_allclose(cross_validate(model, X, y=y, cv=SHUFFLED)["test_score"], expected)
    fit(make_pipeline(FrozenEstimator(step), Ridge()), store)
    if not hasattr(step, "partial_fit"):
        partial_fit(make_pipeline(step, SGDRegressor()), store)
    np.testing.assert_array_equal(step.transform(X), seen)
    assert_same_fit(fit(model, X, y=y), clone(model).fit(X, y))


class Counter:
    """It has no `get_params`, so `clone` copies what it has learned."""

    def partial_fit(self, x):
        self.rows_ = getattr(self, "rows_", 0) + len(x)

    def transform(self, x):
        return x


def test_a_step_that_cannot_be_cloned_starts_afresh_in_each_fold(store):
    model = make_pipeline(fit(Counter(), store), Ridge())
    folds = cross_validate(model, store, cv=2, return_estimator=True)["estimator"]
    assert sum(each[0].rows_ for each in folds) == model[0].rows_ == len(X)
    search = fit(selection.GridSearchCV(model, {}, cv=2), store)
    assert search.best_estimator_[0].rows_ == len(X)


def test_a_selectors_fitted_model_must_be_frozen_and_then_stays(store):
    sgd = SGDRegressor(random_state=0).fit(X[:300], Y[:300])
    coef, leaky = sgd.coef_.copy(), make_pipeline(SelectFromModel(sgd, prefit=True), Ridge())
    with pytest.raises(fst.FeatureStoreError, match="wrap its estimator in FrozenEstimator"):
        cross_validate(leaky, store)
    frozen = make_pipeline(SelectFromModel(FrozenEstimator(sgd), prefit=True), Ridge())
    expected = selection.cross_val_score(frozen, X, Y)
    for model in (frozen, clone(frozen).set_params(selectfrommodel__prefit=False)):
        np.testing.assert_allclose(cross_validate(model, store)["test_score"], expected)
    assert_same_fit(fit(leaky, store)[-1], frozen.fit(X, Y)[-1])
    np.testing.assert_array_equal(sgd.coef_, coef)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PCA(99), {}, "cannot find 99 components"),
        (PCA("mle"), {"x": X[:3], "y": None}, "as many rows as features"),
        (PCA(), {"sample_weight": Y**2}, "takes no sample_weight"),
        (PCA(), {"epochs": 3}, "no use for epochs"),
        (PCA(), {"x": np.where(X[7, 1] == X, np.nan, X)}, "nan in row 7"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(model, options.pop("x", X), **options)
