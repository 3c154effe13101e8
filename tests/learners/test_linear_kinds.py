"""Discriminants, L1 penalties, SVMs and a model for each label, against scikit-learn's own fit."""

import numpy as np
import pytest
from linear_oracle import assert_same_fit, counting_passes, make_columns
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Lasso, LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import featurestore as fst
from featurestore._compute.penalty import penalty_parameter
from featurestore._solvers import logistic
from featurestore.sklearn import fit

COLUMNS = make_columns()
X, Y = COLUMNS["x"], COLUMNS["y"]
COUNTS = np.arange(len(X)) % 3
TIGHT = {"tol": 1e-9, "max_iter": 2000}
FOLDS = KFold(3, shuffle=True, random_state=0)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("more") / "s.zarr", COLUMNS, chunk_size="8KB")


def assert_same_discriminant(model, expected):
    """An axis has no sign of its own."""
    for each in (model, expected):
        last = each[-1] if hasattr(each, "steps") else each
        last.scalings_ *= np.sign(last.scalings_[0])
    assert_same_fit(model, expected)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (LinearDiscriminantAnalysis(store_covariance=True), "y"),
        (LinearDiscriminantAnalysis(priors=[0.9, 0.1]), "flag"),
        (LinearDiscriminantAnalysis(tol=0.5), "group"),
        (scaled(LinearDiscriminantAnalysis(n_components=1, priors=[0.1, 0.1, 0.8])), "code"),
    ],
)
def test_a_discriminant_is_scikit_learns(store, model, target):
    fitted, expected = fit(clone(model), store, y=target), clone(model).fit(X, COLUMNS[target])
    assert_same_discriminant(fitted, expected)
    np.testing.assert_allclose(fst.sklearn.transform(fitted, store), expected.transform(X))


@pytest.mark.parametrize("step", [1, 70])
def test_a_discriminant_of_dependent_constant_and_large_features(step):
    x = np.column_stack([X + 1e4, X[:, 0] - X[:, 1], np.ones(len(X)), COLUMNS["code"]])[::step]
    model, y = LinearDiscriminantAnalysis(), Y[::step]
    assert_same_discriminant(fit(clone(model), x, y=y), model.fit(x, y))


def test_weights_count_as_repeats_where_scikit_learn_takes_none():
    x, y, model = X.repeat(COUNTS, 0), Y.repeat(COUNTS), LinearDiscriminantAnalysis()
    assert_same_discriminant(fit(clone(model), X, y=Y, sample_weight=COUNTS), model.fit(x, y))
    model = OneVsRestClassifier(LogisticRegression(**TIGHT))
    assert_same_fit(fit(clone(model), X, y=Y, sample_weight=COUNTS), model.fit(x, y))


def test_a_discriminant_as_a_step_gets_no_weights_and_is_fitted_again(store):
    step = LinearDiscriminantAnalysis().fit(X[::9], Y[::9])
    fit(make_pipeline(step, RidgeClassifier()), store, sample_weight="w")
    assert_same_discriminant(step, clone(step).fit(X, Y))
    coef = step.coef_.copy()
    fst.sklearn.partial_fit(make_pipeline(step, SGDClassifier()), X[::2], y=Y[::2])
    np.testing.assert_array_equal(step.coef_, coef)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (OneVsRestClassifier(LogisticRegression(**TIGHT, class_weight="balanced")), Y),
        (OneVsRestClassifier(LogisticRegression(**TIGHT)), COLUMNS["flag"]),
        (scaled(OneVsRestClassifier(LinearSVC(**TIGHT, class_weight={1: 3}))), COLUMNS["tags"] > 0),
        (MultiOutputClassifier(LinearSVC(**TIGHT)), np.column_stack([Y, Y[::-1]])),
        (
            MultiOutputClassifier(LogisticRegression(**TIGHT)),
            np.column_stack([COLUMNS["code"] + 5, COLUMNS["flag"]]),
        ),
    ],
)
def test_a_model_for_each_label(model, y):
    fitted, expected = fit(clone(model), X, y=y), clone(model).fit(X, y)
    assert_same_fit(fitted, expected)
    assert_same_fit(fitted.predict(X), expected.predict(X))


def test_a_tag_that_no_row_has_is_never_predicted():
    model, y = OneVsRestClassifier(LogisticRegression(**TIGHT)), COLUMNS["tags"] * [0, 1, 1]
    with pytest.warns(UserWarning, match="Label not 0 is present"):
        fitted = fit(clone(model), X, y=y)
    with pytest.warns(UserWarning, match="Label not 0 is present"):
        assert_same_fit(fitted, model.fit(X, y))


def test_labels_share_passes(store):
    with counting_passes(store) as count:
        model = fit(OneVsRestClassifier(LogisticRegression()), store, y="group", memory="32KB")
    assert count() <= 4 + max(each.n_iter_[0] for each in model.estimators_)


@pytest.mark.parametrize(
    ("model", "grid", "target"),
    [
        (Lasso(), {"alpha": [1e-3, 0.1]}, "value"),
        (LinearSVC(**TIGHT), {"C": [1e-4, 0.1]}, "y"),
        (LinearDiscriminantAnalysis(), {"priors": [None, [0.1, 0.1, 0.8]]}, "y"),
        (OneVsRestClassifier(LinearSVC(**TIGHT)), {"estimator__C": [1e-4, 0.1]}, "y"),
        (
            MultiOutputClassifier(LogisticRegression(**TIGHT)),
            {"estimator__class_weight": [None, "balanced"]},
            "tags",
        ),
    ],
)
def test_searches_and_cross_validation(store, model, grid, target):
    model, y = scaled(model), COLUMNS[target]
    grid = {f"{model.steps[-1][0]}__{name}": values for name, values in grid.items()}
    search = GridSearchCV(model, grid, cv=FOLDS)
    scores = [fit(clone(search), store, y=target).cv_results_, search.fit(X, y).cv_results_]
    np.testing.assert_allclose(*(each["mean_test_score"] for each in scores))
    predictions = fst.sklearn.cross_val_predict(model, store, y=target, cv=FOLDS)
    assert_same_fit(predictions, cross_val_predict(model, X, y, cv=FOLDS))


def test_lasso_takes_one_pass_and_scikit_learns_steps(store):
    model = Lasso(0.01, warm_start=True)
    expected = clone(model).fit(X, COLUMNS["values"])
    with counting_passes(store) as count:
        fit(model, store, y="values", memory="32KB")
    assert (count(), model.n_iter_) == (1, expected.n_iter_)
    assert max(fit(model, store, y="values").n_iter_) <= 1 < min(expected.n_iter_)


def test_an_svm_far_from_the_origin_has_liblinears_penalty_on_its_intercept():
    x, y = (X + 300).astype(np.float32), COLUMNS["flag"]
    expected = LinearSVC(tol=1e-12, max_iter=10_000).fit(x, y).decision_function(x)
    np.testing.assert_allclose(fit(LinearSVC(), x, y=y).decision_function(x), expected, atol=0.01)


@pytest.mark.parametrize(
    "model", [LinearDiscriminantAnalysis(), LinearSVC(**TIGHT), Lasso(0.01)], ids=str
)
def test_boolean_features(model):
    x, y = X > 2, COLUMNS["flag"]
    assert_same_fit(fit(clone(model), x, y=y).coef_, model.fit(x, y).coef_)


@pytest.mark.parametrize("intercept", [True, False])
def test_diagonals_stand_in_for_blocks_and_save_steps(monkeypatch, rng, intercept):
    y = np.repeat(np.arange(6), 200)
    x = np.maximum(rng.standard_normal((1200, 80)) + rng.standard_normal((6, 80))[y] / 3 - 1, 0)
    model = LogisticRegression(
        **penalty_parameter(10), tol=1e-7, max_iter=500, fit_intercept=intercept
    )
    monkeypatch.setattr(logistic, "class_scatter_bytes", lambda memory: 0)
    fitted = fit(clone(model), x, y=y)
    expected = clone(model).set_params(solver="newton-cg", tol=1e-10).fit(x, y)
    np.testing.assert_allclose(fitted.predict_proba(x), expected.predict_proba(x), atol=1e-3)
    monkeypatch.setattr(logistic, "_RESCALE", ())
    assert fitted.n_iter_ < fit(model, x, y=y).n_iter_


def test_probabilities_of_each_label_in_cross_validation(store):
    model = MultiOutputClassifier(LogisticRegression(**TIGHT))
    options = {"cv": FOLDS, "method": "predict_proba"}
    expected = np.stack(cross_val_predict(model, X, COLUMNS["tags"], **options), axis=1)
    assert_same_fit(fst.sklearn.cross_val_predict(model, store, y="tags", **options), expected)
