"""Searches and cross-validation, against scikit-learn's own."""

import numpy as np
import pytest
from linear_oracle import assert_same_fit, counting_passes, make_columns
from scipy import stats
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import (
    LogisticRegression,
    Ridge,
    RidgeClassifier,
    RidgeCV,
    SGDClassifier,
)
from sklearn.metrics import make_scorer, max_error
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from xgboost import XGBClassifier

import featurestore as fst
from featurestore._compute.penalty import penalty_parameter
from featurestore._solvers import problems
from featurestore.sklearn import cross_val_predict, cross_validate, fit

(PENALTY,) = penalty_parameter(1)


def penalties(*cs):
    return [penalty_parameter(c)[PENALTY] for c in cs]


COLUMNS = make_columns()
X, Y, GROUPS = COLUMNS["x"], COLUMNS["y"], COLUMNS["group"]
SHUFFLED = selection.KFold(3, shuffle=True, random_state=0)
LOGISTIC = LogisticRegression(tol=1e-9, max_iter=2000)
ALPHAS = {"model__alpha": [0.1, 100, 10_000]}


def scaled(model):
    return Pipeline([("scale", StandardScaler()), ("model", model)])


def margin(model, x, y):
    """A scorer that needs two of the model's outputs."""
    sure = model.predict_proba(x).max(1)
    return {"sure": sure.mean(), "right": np.mean((model.predict(x) == y) * sure)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("search") / "s.zarr", COLUMNS, chunk_size="8KB")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("featurestore._compute.batches._BATCH_BYTES", (16384, 16384))


SEARCHES = {
    "ridge": (GridSearchCV(scaled(Ridge()), ALPHAS, return_train_score=True), "values"),
    "balanced": (
        GridSearchCV(
            scaled(RidgeClassifier()),
            ALPHAS | {"model__class_weight": [None, "balanced"], "scale__with_std": [True, False]},
            scoring=["accuracy", "f1_macro"],
            refit="f1_macro",
            cv=SHUFFLED,
        ),
        "y",
    ),
    "logistic": (
        GridSearchCV(
            scaled(LOGISTIC),
            {f"model__{PENALTY}": penalties(1e-3, 1)},
            scoring="neg_log_loss",
            cv=3,
        ),
        "y",
    ),
    "random": (
        RandomizedSearchCV(
            Ridge(),
            {"alpha": stats.loguniform(1e-2, 1e4)},
            n_iter=20,
            random_state=0,
            cv=selection.ShuffleSplit(4, random_state=0),
        ),
        "value",
    ),
    "steps": (
        GridSearchCV(
            Pipeline([("scale", None), ("select", SelectKBest()), ("model", GaussianNB())]),
            {
                "scale": [MinMaxScaler(), "passthrough"],
                "select__k": [2, 8],
                "model": [GaussianNB(), RidgeClassifier(30)],
            },
            cv=2,
        ),
        "y",
    ),
    "own scorer": (
        GridSearchCV(LOGISTIC, {PENALTY: penalties(1e-3, 1)}, scoring=margin, refit="right", cv=2),
        "flag",
    ),
    "no refit": (GridSearchCV(Ridge(), {"alpha": [1, 1e3]}, refit=False), "value"),
    "own choice": (GridSearchCV(Ridge(), {"alpha": [1, 1e3]}, refit=lambda table: 1), "value"),
    "last step": (scaled(GridSearchCV(Ridge(), {"alpha": [1, 1e3]}, cv=SHUFFLED)), "value"),
    "repeated rows": (
        GridSearchCV(
            scaled(Ridge()), ALPHAS, cv=[(np.arange(900) % 400, np.arange(400, 800) // 2 + 200)]
        ),
        "value",
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_is_scikit_learns(store, name):
    search, target = SEARCHES[name]
    found = fit(clone(search), store, y=target)
    expected = clone(search).fit(X, COLUMNS[target])
    assert_same_fit(found, expected)
    if name not in ("no refit", "own scorer"):
        score = fst.sklearn.score(found, store, y=target)
        assert score == pytest.approx(expected.score(X, COLUMNS[target]), abs=1e-5)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_groups_and_weights(store, as_arrays):
    search = GridSearchCV(RidgeClassifier(), {"alpha": [1, 1e3]}, cv=selection.GroupKFold(3))
    given = {"groups": GROUPS, "sample_weight": COLUMNS["w"]}
    options = given if as_arrays else {"groups": "group", "sample_weight": "w"}
    assert_same_fit(fit(clone(search), store, **options), search.fit(X, Y, **given))


@pytest.mark.parametrize(
    ("model", "target", "options"),
    [
        (scaled(LOGISTIC), "y", {"scoring": ["accuracy", "roc_auc_ovr"], "cv": 3}),
        (scaled(Ridge(50)), "values", {"cv": selection.TimeSeriesSplit(3)}),
        (scaled(RidgeCV([1, 100])), "value", {"cv": SHUFFLED}),
        (scaled(RidgeCV([1, 100], cv=2)), "value", {"cv": SHUFFLED}),
        (GridSearchCV(scaled(Ridge()), ALPHAS, cv=2), "value", {"cv": SHUFFLED}),
        (scaled(GaussianNB()), "y", {"cv": selection.GroupKFold(3), "groups": GROUPS}),
        (RidgeClassifier(), "y", {"cv": selection.KFold(3)}),  # A fold lacks a class.
    ],
)
def test_cross_validate_is_scikit_learns(store, model, target, options):
    options |= {"return_train_score": True, "return_estimator": True, "return_indices": True}
    expected = selection.cross_validate(model, X, COLUMNS[target], **options)
    found = cross_validate(model, store, y=target, **options)
    assert list(found) == list(expected)
    assert_same_fit(found, expected)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    ("model", "target", "method", "cv"),
    [
        (scaled(LOGISTIC), "y", "predict", 3),
        (scaled(LOGISTIC), "y", "predict_proba", SHUFFLED),
        (LOGISTIC, "y", "predict_proba", selection.KFold(3)),
        (RidgeClassifier(), "flag", "decision_function", 4),
        (Ridge(), "values", "predict", SHUFFLED),
        (GaussianNB(), "code", "predict_log_proba", 3),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_cross_val_predict_is_scikit_learns(store, rng, model, target, method, cv):
    rows = np.arange(len(X))[::-1] if cv != 3 else rng.permutation(len(X))
    expected = selection.cross_val_predict(
        model, X[rows], COLUMNS[target][rows], cv=cv, method=method
    )
    found = cross_val_predict(model, store.take(rows), y=target, cv=cv, method=method)
    assert_same_fit(found, expected)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (scaled(SGDClassifier(random_state=0)), {"y": "y", "epochs": 3, "batch_size": 70}),
        (MiniBatchKMeans(3, random_state=0, batch_size=90), {"y": None, "epochs": 2}),
        (scaled(XGBClassifier(n_estimators=2, max_bin=8, n_jobs=1)), {"y": "code"}),
    ],
)
def test_each_fold_learns_as_it_would_alone(store, model, options):
    options |= {"shuffle": False, "seed": 0}
    found = cross_validate(model, store, cv=SHUFFLED, return_estimator=True, **options)
    for number, (train, test) in enumerate(SHUFFLED.split(X)):
        alone = fit(clone(model), store.take(train), **options)
        np.testing.assert_array_equal(found["estimator"][number].predict(X), alone.predict(X))
        score = fst.sklearn.score(alone, store.take(test), y=options["y"])
        assert found["test_score"][number] == pytest.approx(score)


def test_candidates_stop_early_each_for_itself(store):
    train, val = store.split([0.8, 0.2])
    search = scaled(GridSearchCV(SGDClassifier(random_state=0), {"alpha": [1e-2, 1e3]}, cv=2))
    fit(search, train, epochs=30, val=val, patience=2, seed=0)
    assert search[-1].best_params_ == {"alpha": 1e-2}
    assert search[-1].best_estimator_.t_ < 30 * len(train)


def test_candidates_and_folds_share_passes(store):
    def passes(model, **options):
        with counting_passes(store) as count:
            fit(model, store, memory="32KB", **options)
        return count()

    grid = {"model__alpha": np.logspace(-3, 3, 5)}
    assert (
        passes(
            GridSearchCV(
                scaled(RidgeClassifier()), grid, scoring=["accuracy", "f1_macro"], refit="accuracy"
            )
        )
        == 3
    )
    # The scalers, two epochs and the scores.
    assert passes(GridSearchCV(scaled(SGDClassifier()), grid, refit=False), epochs=2) == 4
    search = GridSearchCV(
        LogisticRegression(), {PENALTY: penalties(*np.logspace(-4, 3, 8))}, cv=3, refit=False
    )
    assert passes(search) <= 2 * passes(LogisticRegression(**penalty_parameter(1000)))


def test_models_beyond_the_budget_take_turns(store, monkeypatch):
    monkeypatch.setattr(problems, "joint_models_bytes", lambda memory: 4000)
    monkeypatch.setattr("featurestore.sklearn._scoring.joint_models_bytes", lambda memory: 4000)
    search = GridSearchCV(scaled(Ridge()), ALPHAS)
    with counting_passes(store) as count:
        found = fit(clone(search), store, y="value", memory="32KB")
    assert count() > 6
    assert_same_fit(found, search.fit(X, COLUMNS["value"]))


@pytest.mark.parametrize("model", [RidgeClassifier(), SGDClassifier()])
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_candidate_that_fails_gets_the_error_score(store, model):
    search = GridSearchCV(model, {"alpha": [-1, 1]}, cv=2, scoring=["accuracy"], refit="accuracy")
    with pytest.warns(FitFailedWarning, match="(?s)2 fits failed out of a total of 4.*'alpha'"):
        fit(search, store)
    assert np.isnan(search.cv_results_["mean_test_accuracy"]).tolist() == [True, False]
    assert search.best_params_ == {"alpha": 1}
    for changes in ({"error_score": "raise"}, {"param_grid": {"alpha": [-1]}}):
        with pytest.raises(ValueError, match="'alpha' parameter"):
            fit(clone(search).set_params(**changes), store)


def test_a_scorer_that_fails_gets_the_error_score(store):
    with pytest.warns(UserWarning, match="Scoring failed"):
        found = cross_validate(RidgeClassifier(), store, scoring=["accuracy", "f1"], error_score=-1)
    assert found["test_f1"].tolist() == [-1] * 5
    assert found["test_accuracy"].min() > 0.5


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_search_with_no_score_chooses_nothing(store):
    search = GridSearchCV(RidgeClassifier(), {"alpha": [1, 2]}, cv=2, scoring="f1")
    with (
        pytest.warns(UserWarning, match="Scoring failed"),
        pytest.raises(fst.SchemaError, match=r"every candidate scores NaN.*error_score='raise'"),
    ):
        fit(search, store)
    assert not hasattr(search, "cv_results_")
    with pytest.raises(ValueError, match=r"multiclass|not a valid label"):
        fit(search.set_params(error_score="raise"), store)


def test_a_step_that_cannot_be_fitted_again_must_be_frozen(store):
    svd = TruncatedSVD(4).fit(X)
    leaky, frozen = (make_pipeline(step, RidgeClassifier()) for step in (svd, FrozenEstimator(svd)))
    for call, model in [
        (cross_validate, leaky),
        (cross_val_predict, leaky),
        (fit, GridSearchCV(leaky, {})),
        (fit, GridSearchCV(frozen, {"frozenestimator": [svd]})),
        (cross_validate, GridSearchCV(leaky, {})),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=r"SVD cannot be fitted again.*Frozen"):
            call(model, store)
    expected = selection.cross_val_score(RidgeClassifier(), svd.transform(X), Y)
    np.testing.assert_allclose(cross_validate(frozen, store)["test_score"], expected)
    search = GridSearchCV(
        frozen, {"frozenestimator": [FrozenEstimator(TruncatedSVD(1).fit(X)), frozen[0]]}
    )
    assert fit(search, store).best_score_ == pytest.approx(expected.mean())


@pytest.mark.parametrize(
    ("call", "model", "options", "message"),
    [
        (fit, GridSearchCV(RandomForestClassifier(), {}), {}, "XGBClassifier"),
        (fit, GridSearchCV(LOGISTIC, {"solver": ["lbfgs", "liblinear"]}), {}, "liblinear"),
        (fit, GridSearchCV(LOGISTIC, {"c": [1]}), {}, "Invalid parameter 'c'"),
        (fit, GridSearchCV(LOGISTIC, {"C": [1]}), {"epochs": 2}, "epochs"),
        (fit, GridSearchCV(LOGISTIC, {}, cv=selection.GroupKFold()), {}, "Pass groups="),
        (cross_validate, RandomForestClassifier(), {}, "XGBClassifier"),
        (cross_validate, LOGISTIC, {"cv": 1}, "cv=1"),
        (cross_validate, LOGISTIC, {"cv": "five"}, "cv='five'"),
        (cross_validate, LOGISTIC, {"cv": []}, "no folds"),
        (cross_validate, LOGISTIC, {"scoring": "best"}, "get_scorer_names"),
        (cross_validate, LOGISTIC, {"groups": "groop"}, "no column 'groop'"),
        (cross_validate, LOGISTIC, {"groups": GROUPS[:9]}, "equally many rows"),
        (cross_validate, LOGISTIC, {"error_score": "ignore"}, "error_score"),
        (cross_validate, LOGISTIC, {"y": "value"}, "no class label"),
        (cross_val_predict, LOGISTIC, {"cv": selection.ShuffleSplit()}, "exactly one test fold"),
        (cross_val_predict, RidgeClassifier(), {"method": "predict_proba"}, "no method"),
    ],
)
def test_refusals(store, call, model, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        call(model, store, **options)


def test_folds_of_stores(store, rng):
    order = rng.permutation(len(X))[:400]
    data, x, y = store.take(order), X[order], Y[order]
    folds = data.folds(3, stratify="y")
    places = [[np.flatnonzero(np.isin(x[:, 0], p["x"][:][:, 0])) for p in pair] for pair in folds]
    expected = selection.cross_val_predict(RidgeClassifier(), x, y, cv=places)
    for given in (data, fst.open(store._view.location).take(order)):
        assert (cross_val_predict(RidgeClassifier(), given, cv=folds) == expected).all()
    assert (cross_val_predict(RidgeClassifier(), data, x=x, cv=folds) == expected).all()
    search = GridSearchCV(RidgeClassifier(), {"alpha": [1, 1e3]}, cv=folds)
    expected = clone(search).set_params(cv=places).fit(x, y)
    assert_same_fit(fit(search, data), expected)
    assert cross_validate(search, data, cv=2)["test_score"].min() > 0.5
    found = fit(RidgeCV(cv=folds), data, y="value")
    assert_same_fit(found, RidgeCV(cv=places).fit(x, COLUMNS["value"][order]))
    for cv, message in [(store.folds(3), "rows that the data lacks"), (folds[0], "pairs of")]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            cross_validate(RidgeClassifier(), data, cv=cv)


@pytest.mark.filterwarnings("ignore:The `numpy.may_share_memory` function:FutureWarning")
def test_scorers_that_look_into_the_model(store):
    def size(model, x, y):
        return np.abs(model[-1].coef_).sum() + len(model) + model[:-1].transform(x).max()

    model, y = scaled(Ridge()), COLUMNS["value"]
    found = cross_validate(model, store, y="value", cv=2, scoring=size)["test_score"]
    np.testing.assert_allclose(found, selection.cross_val_score(model, X, y, cv=2, scoring=size))
    model, options = MultiOutputClassifier(GaussianNB()), {"cv": 2, "scoring": "f1_macro"}
    found = cross_validate(model, store, y="tags", error_score="raise", **options)["test_score"]
    expected = selection.cross_val_score(model, X, COLUMNS["tags"], **options)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
@pytest.mark.parametrize("piped", [False, True])
def test_scores_are_weighted_where_scikit_learn_weighs_them(store, piped):
    worst = make_scorer(max_error, greater_is_better=False)
    model, prefix = (scaled(Ridge()), "model__") if piped else (Ridge(), "")
    for scoring in (None, worst, {"worst": worst, "r2": "r2"}):
        refit = "worst" if isinstance(scoring, dict) else True
        search = GridSearchCV(model, {f"{prefix}alpha": [1e4, 1]}, scoring=scoring, refit=refit)
        found = fit(clone(search), store, y="value", sample_weight="w")
        search.fit(X, COLUMNS["value"], **{f"{prefix}sample_weight": COLUMNS["w"]})
        assert_same_fit(found, search)
