"""Selectors, calibration, and learners whose `partial_fit` differs from their `fit`."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import feature_selection as selection
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, LatentDirichletAllocation, MiniBatchNMF
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import all_estimators

import featurestore as fst
from featurestore.sklearn import fit, partial_fit
from featurestore.sklearn._advice import refusal

X, Y = load_digits(return_X_y=True)
X = X / 16
NAMES = np.array([f"digit {y}" for y in Y])
COLUMNS = {"x": X, "y": Y, "name": NAMES, "odd": Y % 2 == 1, "w": np.linspace(0.5, 2, len(Y))}

pytestmark = pytest.mark.filterwarnings("ignore:Features .*", "ignore:invalid value")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("steps") / "s.zarr", COLUMNS, chunk_size="8KB")


@pytest.mark.parametrize("before", [None, FunctionTransformer(sparse.csr_matrix)])
@pytest.mark.parametrize(
    ("selector", "y"),
    [
        (selection.SelectKBest(k=20), "name"),
        (selection.SelectKBest(selection.chi2, k=20), "odd"),
        (selection.SelectKBest(selection.f_regression, k=20), "w"),
        (selection.SelectKBest(selection.r_regression, k=20), "y"),
        (selection.SelectPercentile(selection.chi2), "y"),
        (selection.SelectFdr(selection.f_regression), "y"),
    ],
)
def test_selectors_equal_their_own_fit(digits, selector, y, before):
    model = make_pipeline(before, selector)
    expected, found = clone(model).fit(X, COLUMNS[y])[-1], fit(clone(model), digits, y=y)[-1]
    assert vars(found).keys() == vars(expected).keys()
    assert found.score_func is expected.score_func
    np.testing.assert_allclose(found.scores_, expected.scores_, rtol=1e-7)
    if expected.pvalues_ is not None:
        np.testing.assert_allclose(found.pvalues_, expected.pvalues_, rtol=1e-5, atol=1e-300)
    np.testing.assert_array_equal(found.get_support(), expected.get_support())


@pytest.mark.parametrize("function", [selection.f_classif, selection.f_regression])
def test_a_large_mean_costs_a_selector_no_digits(function):
    x = np.tile(X, 4).astype(np.float32) + 10_000
    found = fit(selection.SelectKBest(function), x, y=Y, memory="1MB")
    np.testing.assert_allclose(found.scores_, function(np.tile(X, 4), Y)[0], rtol=1e-7)


def test_a_selector_as_a_step(digits):
    model = make_pipeline(selection.SelectKBest(selection.chi2, k=30), MultinomialNB())
    expected = clone(model).fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(fit(model, digits).predict_proba(X), expected, atol=1e-9)
    scores = model[0].scores_
    assert partial_fit(model, digits.take(slice(100)))[0].scores_ is scores


def test_a_selector_after_a_step_that_gives_frames(digits):
    model = make_pipeline(StandardScaler(), selection.SelectKBest()).set_output(transform="pandas")
    expected = clone(model).fit(X, Y)[-1]
    np.testing.assert_allclose(fit(model, digits)[-1].scores_, expected.scores_, rtol=1e-7)


@pytest.mark.parametrize(
    "step",
    [
        selection.SelectKBest(),
        selection.SelectFromModel(Ridge()),
        GridSearchCV(PCA(), {"n_components": [2]}, cv=2),
    ],
)
def test_a_fitted_step_stays_as_it_is_and_needs_no_target(digits, step):
    expected = step.fit(X[:200], Y[:200]).transform(X)
    scaler = partial_fit(make_pipeline(step, StandardScaler()), digits.select("x"))[-1]
    np.testing.assert_array_equal(step.transform(X), expected)
    np.testing.assert_allclose(scaler.mean_, expected.mean(0))


def test_a_fitted_selector_that_ends_a_pipeline(digits):
    selector = selection.SelectKBest().fit(X[:200], Y[:200])
    scores = selector.scores_
    assert partial_fit(make_pipeline(StandardScaler(), selector), digits)[-1].scores_ is scores
    with pytest.raises(fst.FeatureStoreError, match="needs a target"):
        fit(selector, digits, y=None)
    np.testing.assert_allclose(fit(selector, digits).scores_, selection.f_classif(X, Y)[0])


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (selection.SelectKBest(selection.chi2), {"x": X - 1}, "non-negative"),
        (selection.SelectKBest(), {"x": np.where(Y[:, None] == 7, np.nan, X)}, "nan in row 7"),
        (selection.SelectKBest(), {"y": None}, "needs a target"),
        (selection.SelectKBest(), {"y": "x"}, "takes one"),
        (selection.SelectKBest(selection.f_regression), {"y": "name"}, "real numbers"),
        (selection.SelectKBest(selection.mutual_info_classif), {}, "f_classif"),
        (CalibratedClassifierCV(SGDClassifier()), {}, "FrozenEstimator"),
        (CalibratedClassifierCV(FrozenEstimator(SGDClassifier())), {}, "not fitted"),
    ],
)
def test_refusals(digits, estimator, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(estimator, digits, **options)


@pytest.mark.filterwarnings("ignore:Since FrozenEstimator")
@pytest.mark.parametrize(
    ("inner", "y", "options", "weights"),
    [
        (SGDClassifier(max_iter=3, tol=None), "name", {}, {}),
        (SGDClassifier(max_iter=3, tol=None), "odd", {"ensemble": True, "cv": 2}, {}),
        (make_pipeline(StandardScaler(), GaussianNB()), "y", {"method": "isotonic"}, {}),
        (SGDClassifier("log_loss", alpha=1, max_iter=3, tol=None), "y", {"n_jobs": 2}, {}),
        (MultinomialNB(), "odd", {}, {"sample_weight": COLUMNS["w"]}),
    ],
)
def test_calibration_equals_its_own_fit(digits, inner, y, options, weights):
    model = CalibratedClassifierCV(FrozenEstimator(inner.fit(X[::2], COLUMNS[y][::2])), **options)
    expected = clone(model).fit(X, COLUMNS[y], **weights)
    saved = pickle.dumps(fit(model, digits, y=y, **weights))
    assert b"featurestore" not in saved
    assert vars(model).keys() == vars(expected).keys()
    assert model.n_features_in_ == 64
    found = pickle.loads(saved).predict_proba(X)
    np.testing.assert_allclose(found, expected.predict_proba(X), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("schedule", ["adaptive", "invscaling", "constant"])
@pytest.mark.parametrize("wrap", [lambda mlp: mlp, OneVsRestClassifier])
def test_an_mlp_keeps_the_schedule_of_its_own_fit(digits, schedule, wrap):
    options = {"solver": "sgd", "learning_rate_init": 0.05, "batch_size": 100, "shuffle": False}
    options |= {"max_iter": 6, "tol": 0.2, "n_iter_no_change": 1 if schedule == "adaptive" else 9}
    model = wrap(MLPClassifier((8,), learning_rate=schedule, random_state=0, **options))
    expected = clone(model).fit(X[:1000], Y[:1000] % 2)
    for epochs in (4, 2):
        partial_fit(model, X[:1000], y=Y[:1000] % 2, epochs=epochs, batch_size=200, shuffle=False)
    found, expected = (getattr(each, "estimators_", [each])[0] for each in (model, expected))
    np.testing.assert_allclose(found.loss_curve_, expected.loss_curve_)
    assert found._optimizer.learning_rate == expected._optimizer.learning_rate
    assert (found._optimizer.learning_rate < 0.05) == (schedule != "constant")
    assert (found.n_iter_, found.best_loss_) == (6, pytest.approx(expected.best_loss_))


def test_topics_are_scaled_to_the_rows_that_there_are():
    counts = X[:256] * 16
    model = LatentDirichletAllocation(3, learning_method="online", max_iter=2, random_state=0)
    expected = clone(model).fit(counts)
    fit(model, counts, epochs=2, shuffle=False)
    np.testing.assert_allclose(model.components_, expected.components_)
    given = fit(clone(model).set_params(total_samples=256_000), counts, epochs=2)
    assert given.components_.sum() > 500 * model.components_.sum()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_nmf_forgets_by_the_epoch():
    model = MiniBatchNMF(3, batch_size=100, max_iter=1, random_state=0)
    assert fit(clone(model), X[:500], epochs=1)._rho == model.fit(X[:500])._rho


@pytest.mark.parametrize("weights", [None, "w"])
def test_select_from_model_trains_its_classifier_as_fit_would(digits, weights):
    inner = SGDClassifier(penalty="l1", class_weight="balanced", random_state=0)
    options = {"y": "name", "epochs": 2, "seed": 0}
    expected = fit(clone(inner), digits, sample_weight=weights, **options)
    model = selection.SelectFromModel(inner)
    if weights:
        fit(model, digits, sample_weight=weights, **options)
    else:
        fit(make_pipeline(model, GaussianNB()), digits, **options)
    np.testing.assert_array_equal(model.estimator_.coef_, expected.coef_)
    assert inner.class_weight == model.estimator_.class_weight == "balanced"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_advice_suits_every_estimator():
    checked = 0
    for name, kind in all_estimators():
        try:
            step = kind()
            classifier, regressor = is_classifier(step), is_regressor(step)
        except (TypeError, AttributeError):
            continue  # It wraps another.
        advice = str(refusal(step)).removeprefix(name)
        assert classifier or "Classifier" not in advice, name
        assert regressor or "Regressor" not in advice, name
        assert not (classifier or regressor) or "Scaler" not in advice, name
        checked += 1
    assert checked > 150
