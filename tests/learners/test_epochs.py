"""How long `fit` trains, and what it keeps, against the estimator's own `fit`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from linear_oracle import counting_passes
from sklearn.base import clone
from sklearn.cluster import Birch, MiniBatchKMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import MiniBatchDictionaryLearning, MiniBatchNMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import Perceptron, Ridge, SGDClassifier, SGDOneClassSVM, SGDRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import all_estimators, get_tags

import featurestore as fst
from featurestore.sklearn import fit, partial_fit
from featurestore.sklearn._incremental.objectives import sgd_objectives

X, Y = load_digits(return_X_y=True)
X, Y = X[Y < 3] / 16, Y[Y < 3]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("epochs") / "s.zarr", {"x": X, "y": Y})


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::RuntimeWarning", "ignore::UserWarning"
)
def test_every_estimator_is_refused_with_advice_or_matches_its_own_fit(rng):
    y = np.arange(90) % 3
    x = rng.random((90, 4)) + np.eye(4)[y]
    matched = 0
    for name, kind in all_estimators():
        try:
            model = kind()
            get_tags(model)
        except (TypeError, AttributeError):
            continue  # It wraps another.
        model.set_params(**{"random_state": 0} if "random_state" in model.get_params() else {})
        expected = clone(model)
        try:
            fit(model, x, y=y, shuffle=False)
        except fst.FeatureStoreError as error:
            advice = str(error)
            assert any(word in advice for word in ("Use ", "Fit it")), (name, advice)
            continue
        if name in ("FeatureHasher", "HashingVectorizer", "PatchExtractor"):
            continue  # They transform text or images.
        method = "predict" if hasattr(model, "predict") else "transform"
        outputs = getattr(expected.fit(x, y), method)(x)
        found = getattr(model, method)(x)
        if name == "IncrementalPCA":
            found, outputs = abs(found), abs(outputs)
        np.testing.assert_allclose(found, outputs, atol=1e-6, err_msg=name)
        matched += 1
    assert matched > 30


@pytest.mark.parametrize("epochs", [None, 3])
def test_rows_that_fit_in_memory_are_read_once(store, epochs):
    with counting_passes(store) as count:
        fit(SGDRegressor(), store, epochs=epochs)
    assert count() == 1


@pytest.mark.parametrize("rate", ["adaptive", "constant", "invscaling", "optimal"])
def test_sgd_in_batches_keeps_its_schedule_and_stops(rate):
    model = SGDRegressor(
        "huber", learning_rate=rate, alpha=1, tol=1e9, n_iter_no_change=2, shuffle=False
    )
    expected = clone(model).fit(X, Y)
    fit(model, X, y=Y, batch_size=200, shuffle=False)
    assert (model.n_iter_, model.get_params()) == (expected.n_iter_, expected.get_params())
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [SGDClassifier(loss, penalty=None) for loss in SGDClassifier.loss_functions]
    + [Perceptron(), SGDRegressor(penalty=None, average=True)],
)
def test_sgds_losses_are_those_that_it_reports(model, capsys):
    model.set_params(
        eta0=1e-3, **{} if type(model) is Perceptron else {"learning_rate": "constant"}
    )
    model.set_params(max_iter=1, tol=None).fit(X, Y % 2)
    expected = sgd_objectives(model, X, Y % 2) / len(X)
    model.set_params(verbose=1, eta0=1e-30).partial_fit(X, Y % 2)
    reported = capsys.readouterr().out.split("Avg. loss: ")[1].split()[0].rstrip(",")
    assert expected == pytest.approx([float(reported)], abs=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        SGDClassifier(random_state=0),
        OneVsRestClassifier(SGDClassifier(tol=0.1, random_state=0)),
        OneVsOneClassifier(SGDClassifier(tol=0.1, average=True, random_state=0)),
    ],
)
def test_classifiers_in_batches_converge(store, model):
    fit(model, store, batch_size=180, seed=0)
    assert all(5 < each.n_iter_ < 60 for each in getattr(model, "estimators_", [model]))
    assert model.score(X, Y) > 0.99


def test_sgd_in_few_batches_is_not_stopped_by_their_noise():
    x, y = load_digits(return_X_y=True)
    x, y = x[:600] + 8, y[:600] % 2
    models = [SGDClassifier(random_state=seed) for seed in range(6)]
    expected = np.mean([model.fit(x, y).n_iter_ for model in models])
    epochs = [fit(m, x, y=y, batch_size=300, seed=m.random_state).n_iter_ for m in models]
    assert 0.75 < np.mean(epochs) / expected < 2


def test_one_class_in_batches_stops_as_its_own_fit_does():
    model = SGDOneClassSVM(tol=0.01, shuffle=False)
    expected = clone(model).fit(X).n_iter_
    assert fit(model, X, batch_size=60, shuffle=False).n_iter_ == pytest.approx(expected, abs=2)


def test_an_mlp_in_batches_stops_where_its_own_fit_does():
    model = MLPClassifier(8, batch_size=100, tol=0.03, n_iter_no_change=2, shuffle=False)
    expected = clone(model.set_params(learning_rate_init=0.02, random_state=0)).fit(
        X[:400], Y[:400]
    )
    fit(model, X[:400], y=Y[:400], batch_size=200, shuffle=False)
    np.testing.assert_allclose(model.loss_curve_, expected.loss_curve_)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fit(model.set_params(max_iter=2), X[:400], y=Y[:400], batch_size=200)
    assert model.n_iter_ == 2


@pytest.mark.parametrize("width", [300, 2000])
def test_an_mlp_keeps_its_minibatches_at_any_memory(rng, width):
    x, y = rng.random((500, width)), np.arange(500) % 2
    model = MLPClassifier(4, max_iter=2, shuffle=False, random_state=0)
    expected = clone(model).fit(x, y)
    fit(model, x, y=y, memory="1MB", shuffle=False)
    np.testing.assert_allclose(model.coefs_[0], expected.coefs_[0], atol=1e-9)


@pytest.mark.parametrize("kind", [MiniBatchNMF, MiniBatchDictionaryLearning])
def test_factors_in_batches_are_as_good(kind):
    def error(model):
        return np.linalg.norm(X - model.transform(X) @ model.components_)

    model = kind(3, batch_size=90, tol=0.01, random_state=0)
    expected = clone(model).fit(X)
    fit(model, X, batch_size=90, seed=0)
    assert model.n_iter_ < 30
    assert error(pickle.loads(pickle.dumps(model))) < 1.03 * error(expected)


def test_clusters_describe_all_rows(store):
    weights = np.linspace(1, 2, len(X))
    model = MiniBatchKMeans(3, batch_size=50, n_init=3, random_state=0)
    expected = clone(model).fit(X, sample_weight=weights)
    fit(model, store, sample_weight=weights, batch_size=50, seed=0)
    assert (model.n_init, model.init) == (3, "k-means++")
    assert model.n_iter_ < 20
    assert model.inertia_ == pytest.approx(-model.score(X, sample_weight=weights))
    assert model.inertia_ < 1.02 * expected.inertia_
    for each in (model, fit(Birch(threshold=2), store, batch_size=200)):
        np.testing.assert_array_equal(each.labels_, each.predict(X))


@pytest.mark.parametrize("last", [GaussianNB(), MLPClassifier(4, random_state=0)])
def test_fit_starts_afresh_and_partial_fit_goes_on(store, last):
    first, second = store.split([0.5, 0.5])
    options = {"epochs": 1, "seed": 0}
    model = make_pipeline(SelectKBest(chi2), StandardScaler(), last)
    expected = fit(clone(model), second, **options).predict_proba(X)
    fit(fit(model, first, val=second, **options), second, **options)
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    assert model[-1] is last
    assert not hasattr(model, "validation_scores_")
    assert partial_fit(model, first)[1].n_samples_seen_ == len(X)
    with pytest.raises(fst.FeatureStoreError, match=r"cannot go on.*fst\.sklearn\.fit"):
        partial_fit(Ridge(), store)


def test_going_on_needs_the_features_in_their_order(tmp_path):
    frame = pd.DataFrame(X[:, 2:5], columns=list("abc"))
    first, other = (
        fst.write(tmp_path / f"{order}.zarr", {"x": frame[list(order)], "y": Y})
        for order in ("abc", "cba")
    )
    model = fit(make_pipeline(StandardScaler(), GaussianNB()), first)
    for call in (
        lambda: partial_fit(model, other),
        lambda: fst.sklearn.score(model, other),
        lambda: fit(model, first, val=other),
    ):
        with pytest.raises(fst.SchemaError, match="order"):
            call()
    assert fit(model, other).featurestore_features_ == list("cba")


def test_a_warm_start_is_that_of_its_own_fit():
    model = SGDRegressor(warm_start=True, max_iter=2, tol=None, shuffle=False)
    expected = clone(model).fit(X, Y).fit(X, -Y)
    for y in (Y, -Y):
        fit(model, X, y=y, batch_size=200, shuffle=False)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "last"),
    [
        (fit, SGDRegressor()),
        (partial_fit, SGDRegressor()),
        (fit, SGDRegressor(warm_start=True)),
        (fit, Ridge()),
        (fit, GridSearchCV(Ridge(), {"alpha": [1]}, cv=2, error_score="raise")),
    ],
)
def test_a_fit_that_fails_leaves_the_model_as_it_was(call, last):
    model = fit(make_pipeline(MinMaxScaler(), last), X, y=Y)
    expected, x = model.predict(X), X * 2
    x[-1, 0] = np.nan
    with pytest.raises(ValueError, match=r"(?i)nan"):
        call(model, x, y=Y, batch_size=100, shuffle=False)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_a_subclasss_own_fit_is_not_passed_over():
    class Shifted(SGDRegressor):
        def fit(self, x, y):
            return super().fit(x, y - 1)

    for call in (fit, fst.sklearn.cross_validate):
        with pytest.raises(fst.FeatureStoreError, match=r"a fit of its own.*partial_fit"):
            call(make_pipeline(StandardScaler(), Shifted()), X, y=Y)
    assert partial_fit(Shifted(), X, y=Y).t_ == len(X) + 1


def test_weights_that_routing_would_direct_are_refused():
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(StandardScaler().set_fit_request(sample_weight=True), Ridge())
        with pytest.raises(fst.FeatureStoreError, match="enable_metadata_routing=False"):
            fit(model, X, y=Y, sample_weight=Y + 1)
        fit(model, X, y=Y)
        with sklearn.config_context(enable_metadata_routing=False):
            fit(model, X, y=Y, sample_weight=Y + 1)
