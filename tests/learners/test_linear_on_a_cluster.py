"""The exact models, searches and cross-validation on a real cluster of processes."""

import numpy as np
import pytest
from distributed import Client, LocalCluster
from linear_oracle import assert_same_fit, counting_passes, make_columns
from sklearn import linear_model as linear
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import featurestore as fst

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# The rows are sorted by class, so each partition lacks some.
COLUMNS = make_columns(width=4)
X = COLUMNS["x"]
FOLDS = selection.KFold(3, shuffle=True, random_state=0)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=3,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            worker_dashboard_address=None,
        ) as cluster,
        Client(cluster) as connected,
    ):
        yield connected


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("cluster") / "s.zarr", COLUMNS, chunk_size="4KB")


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (linear.LinearRegression(), "values"),
        (make_pipeline(Normalizer(), StandardScaler(), linear.Ridge(30)), "value"),
        (linear.RidgeClassifier(class_weight="balanced"), "y"),
        (linear.RidgeCV([1, 100], store_cv_results=True), "values"),
        (linear.RidgeClassifierCV([1, 100], cv=3), "y"),
        (make_pipeline(StandardScaler(), linear.LogisticRegression(tol=1e-7)), "y"),
        (linear.LogisticRegressionCV(Cs=[1e-3, 0.1], cv=2, tol=1e-7), "flag"),
        (selection.GridSearchCV(linear.Ridge(), {"alpha": [1, 1e3]}, cv=FOLDS), "value"),
    ],
)
def test_the_workers_find_scikit_learns_fit(client, store, model, target):
    with counting_passes(store) as passes_here:
        found = fst.sklearn.fit(clone(model), store, y=target)
    assert passes_here() == 0
    assert_same_fit(found, clone(model).fit(X, COLUMNS[target]))


def test_wide_rows(client, rng):
    x, y = rng.standard_normal((12, 4200)), rng.standard_normal(12)
    found = fst.sklearn.fit(linear.Ridge(100), x, y=y, memory="8MB")
    assert_same_fit(found, linear.Ridge(100).fit(x, y), tolerance=1e-6)


@pytest.mark.parametrize("model", [linear.RidgeClassifier(), GaussianNB()])
def test_cross_validation(client, store, model):
    found = fst.sklearn.cross_validate(model, store, cv=FOLDS)["test_score"]
    np.testing.assert_allclose(found, selection.cross_val_score(model, X, COLUMNS["y"], cv=FOLDS))
    np.testing.assert_array_equal(
        fst.sklearn.cross_val_predict(model, store, cv=FOLDS),
        selection.cross_val_predict(model, X, COLUMNS["y"], cv=FOLDS),
    )


def test_a_bad_row_on_a_worker_is_named(client):
    x = X.copy()
    x[555, 1] = np.inf
    with pytest.raises(fst.SchemaError, match="inf in row 555"):
        fst.sklearn.fit(linear.LogisticRegression(), x, y=COLUMNS["y"])
