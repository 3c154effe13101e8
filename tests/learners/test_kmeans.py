"""KMeans from passes, against its own `fit`."""

from unittest import mock

import numpy as np
import pytest
from linear_oracle import assert_same_fit
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import featurestore as fst
from featurestore._compute.passes import Passes
from featurestore.sklearn import cross_validate, fit

X, Y = load_digits(return_X_y=True)
# Noise breaks the ties between distances, which rounding would decide.
X = X[Y.argsort()] + np.random.default_rng(0).random(X.shape)
WEIGHTS = np.arange(len(X)) % 4 / 2


def assert_same_clusters(model, expected):
    assert vars(model).keys() >= vars(expected).keys()
    assert model.n_iter_ == expected.n_iter_
    assert_same_fit(model, expected)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_init": 4, "tol": 0.1},
        {"init": "random", "max_iter": 3},
        {"init": X[:5], "n_clusters": 5, "tol": 0},
        {"n_clusters": 1},
    ],
)
def test_clusters_are_those_of_its_own_fit(options, weights):
    model = KMeans(random_state=1, **options)
    expected = clone(model).fit(X, sample_weight=weights)
    assert_same_clusters(fit(model, X, sample_weight=weights), expected)
    assert model.n_init == expected.n_init


def test_runs_share_their_passes_over_a_store(path):
    x = np.tile(X, 3).astype(np.float32) + 1000
    store, model = fst.write(path, {"x": x}), KMeans(4, n_init=3, max_iter=5, random_state=0)
    with mock.patch.object(Passes, "sum", autospec=True, side_effect=Passes.sum) as passes:
        fit(model, store, memory="1MB")
    assert passes.call_count == 1 + 4 + 5 + 1
    assert_same_clusters(model, clone(model).fit(x))


def test_seeds_are_its_own_where_rounding_decides_them(rng):
    x = rng.random((300_000, 2), np.float32) + 3
    model = KMeans(12, max_iter=1, random_state=0)
    expected = clone(model).fit(x).cluster_centers_
    np.testing.assert_allclose(fit(model, x).cluster_centers_, expected, atol=1e-3)


@pytest.mark.parametrize("weights", [None, WEIGHTS + 1])
def test_empty_clusters_take_the_farthest_rows(weights):
    model = KMeans(5, init=np.vstack([X[:3], X[:2] + 1000]))
    expected = clone(model).fit(X, sample_weight=weights)
    assert_same_clusters(fit(model, X, sample_weight=weights), expected)


def test_fewer_distinct_rows_than_clusters():
    x = np.repeat(X[:3].round(), 10, axis=0)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = fit(KMeans(5, random_state=0), x)
    np.testing.assert_allclose(model.cluster_centers_[model.labels_], x, atol=1e-9)
    assert model.n_iter_ < 4


def test_folds_keep_the_order_of_their_rows():
    model, cv = KMeans(3, random_state=0), selection.ShuffleSplit(2, random_state=0)
    options = {"cv": cv, "return_estimator": True}
    expected = selection.cross_validate(model, X, params={"sample_weight": WEIGHTS}, **options)
    folds = cross_validate(model, X, sample_weight=WEIGHTS, **options)
    np.testing.assert_allclose(folds["test_score"], expected["test_score"])
    assert_same_fit(folds["estimator"], expected["estimator"])


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (KMeans(), X[:5], "needs at least 8"),
        (KMeans(init=X[:3]), X, "8 centres of 64 features"),
        (KMeans(init=lambda x, count, random_state: x[:count]), X, "pass its centres as init"),
        (KMeans(), np.where(X[7, 1] == X, np.inf, X), "inf in row 7"),
    ],
)
def test_refusals(model, x, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(model, x)
