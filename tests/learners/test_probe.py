"""`probe`, against scikit-learn in memory."""

import pickle

import numpy as np
import pytest
from linear_oracle import counting_passes
from sklearn.base import clone, is_regressor
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featurestore as fst
from featurestore._compute.penalty import penalty_parameter
from featurestore.sklearn import _probe, probe

RNG = np.random.default_rng(0)
X, Y = load_digits(return_X_y=True)
X, Y = X[np.argsort(Y, kind="stable")].astype(np.float32), np.sort(Y)
COLUMNS = {
    "noise": RNG.standard_normal((len(Y), 5), np.float32),
    "x": X,
    # Scaled and shifted, so that only a probe that standardises can use it.
    "top": (X[:, :24] * np.logspace(-2, 2, 24) + 1000).reshape(-1, 3, 8),
    "clip": [np.tile(row, (1 + n % 3, 1)) for n, row in enumerate(X)],
    "y": np.array([f"digit {y}" for y in Y]),
    "is_zero": Y == 0,
    "ink": X[:, :30].sum(1) / 7 + RNG.standard_normal(len(Y)),
}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "s.zarr"
    return fst.write(path, COLUMNS, ragged=["clip"], chunk_size="8KB")


@pytest.fixture(scope="module")
def parts(store):
    return store.split([0.7, 0.3], stratify="y")


def rows(part, name, y="y"):
    return part[name][:].reshape(len(part), -1), part[y][:]


def knn(k, kind=KNeighborsClassifier):
    return make_pipeline(StandardScaler(), kind(k, weights="distance", metric="cosine"))


@pytest.mark.parametrize("model", ["logistic", "ridge", "knn"])
def test_the_table_ranks_columns_and_holds_what_sklearn_finds(parts, model):
    train, test = parts
    table = probe(train, test, x=["noise", "x", "top"], model=model)
    assert (list(table.index), list(table)) == (
        ["noise", "x", "top"],
        ["score", "setting", "estimator"],
    )
    assert table.score["noise"] < 0.2 < 0.55 < table.score["top"] < 0.92 < table.score["x"]
    for name in ("x", "top"):
        score, setting, estimator = table.loc[name]
        if model == "knn":
            assert estimator is None
            expected = knn(setting)
        else:
            assert b"featurestore" not in pickle.dumps(estimator)
            assert estimator.score(*rows(test, name)) == score
            last = estimator[-1]
            if model == "ridge":
                assert setting == last.alpha_
            elif hasattr(last, "alpha"):
                assert 1 / setting == last.alpha
            else:
                assert setting == last.C
            expected = clone(estimator)
            if model == "logistic":
                expected[-1].set_params(solver="newton-cholesky", tol=1e-6)
        expected.fit(*rows(train, name))
        assert score == pytest.approx(expected.score(*rows(test, name)), abs=0.006)


@pytest.mark.parametrize("model", ["logistic", "ridge", "knn"])
def test_the_test_rows_have_no_say_in_the_setting(parts, model):
    train, test = parts
    found = [probe(train, each, x="top", model=model) for each in (test, test.take([0, 1]))]
    assert found[0].setting["top"] == found[1].setting["top"]


def test_knn_chooses_by_leaving_one_out_and_ignores_memory(parts):
    train, test = parts
    x, y = rows(train, "top")
    x = StandardScaler().fit_transform(x)
    scores = {k: (knn(k)[-1].fit(x, y).predict(None) == y).mean() for k in _probe._KS}
    table = probe(train, test, x="top", model="knn")
    assert scores[table.setting["top"]] > max(scores.values()) - 0.002
    assert probe(train, test, x="top", model="knn", memory="64KB").equals(table)


def test_quantities_are_regressed(parts):
    train, test = parts
    score, k, _ = probe(train, test, y="ink", model="knn").loc["x"]
    expected = knn(k, KNeighborsRegressor).fit(*rows(train, "x", "ink"))
    assert score == pytest.approx(expected.score(*rows(test, "x", "ink")), abs=1e-4)
    score, _, estimator = probe(train, test, y="ink", model="ridge").loc["x"]
    expected = clone(estimator).fit(*rows(train, "x", "ink"))
    assert score == pytest.approx(expected.score(*rows(test, "x", "ink")), abs=1e-4)


def test_ragged_rows_are_pooled_and_wide_ones_get_folds(parts, monkeypatch):
    monkeypatch.setattr(_probe, "_NARROW", 10)
    table = probe(*parts, x=["x", "clip"], model="ridge")
    assert table.score["x"] == table.score["clip"] > 0.92
    assert table.estimator["x"][-1].cv == 5


@pytest.mark.parametrize("model", ["logistic", "ridge", "knn"])
def test_classes_with_one_row_or_none(store, model):
    train = store.take([*range(0, 360, 20), 1000])
    assert probe(train, store.take([1, 301, 1500]), model=model).score["x"] == 2 / 3


@pytest.mark.parametrize(("model", "memory", "passes"), [("ridge", "512KB", 2), ("knn", "1MB", 2)])
def test_passes(store, model, memory, passes):
    with counting_passes(store) as count:
        probe(store, store.take([0]), model=model, memory=memory)
    assert count() == pytest.approx(passes, abs=0.01)


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Rows of a patient are near copies, so that a model can learn patients by heart."""
    rng, patient = np.random.default_rng(0), np.arange(600) // 6
    y, x = rng.integers(0, 2, 100), rng.standard_normal((100, 60))
    x += 0.2 * y[:, None]
    columns = {
        "x": x[patient] + rng.normal(0, 0.01, (600, 60)),
        "y": np.array(["well", "ill"])[y[patient]],
        "age": np.round(50 + 10 * x[patient, 0]).astype(int),
        "patient": [f"p{number}" for number in patient],
    }
    store = fst.write(tmp_path_factory.mktemp("patients") / "s.zarr", columns)
    return store.split([0.7, 0.3], groups="patient")


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        ("logistic", "neg_log_loss"),
        ("ridge", make_scorer(f1_score, pos_label="ill")),
        ("knn", "roc_auc"),
    ],
)
def test_groups_and_scoring_choose_as_a_search_in_memory(patients, model, scoring, monkeypatch):
    (train, test), tasks, run = patients, [], _probe._MODELS[model]
    monkeypatch.setitem(_probe._MODELS, model, lambda *given: tasks.append(given) or run(*given))
    table = probe(train, test, model=model, groups="patient", scoring=scoring)
    (score, setting, estimator), folds = table.loc["x"], tasks[0][0].folds
    groups, scorer, (x, y) = train["patient"][:], get_scorer(scoring), rows(train, "x")
    assert sorted(np.concatenate([held_out for _, held_out in folds])) == list(range(len(y)))
    assert all(set(groups[fitted]).isdisjoint(groups[held_out]) for fitted, held_out in folds)

    def candidate(value):
        if model == "logistic":
            return make_pipeline(StandardScaler(), LogisticRegression(**penalty_parameter(value)))
        return knn(value) if model == "knn" else RidgeClassifier(value)

    values = {"logistic": _probe._C_GRIDS[0][0], "ridge": _probe._ALPHAS, "knn": _probe._KS}[model]
    seen = StandardScaler().fit_transform(x) if model == "ridge" else x
    means = {
        v: cross_val_score(candidate(v), seen, y, cv=folds, scoring=scorer).mean() for v in values
    }
    assert means[setting] == pytest.approx(max(means.values()), abs=1e-3)
    expected = knn(setting).fit(x, y) if model == "knn" else estimator
    assert score == pytest.approx(scorer(expected, *rows(test, "x")), abs=1e-3)
    if model == "logistic":
        assert probe(train, test, scoring=scoring).setting["x"] > 10 * setting


def test_a_group_on_both_sides_is_refused(patients):
    train, test = patients[0].split([0.8, 0.2], groups=False)
    with pytest.raises(fst.SchemaError, match=r"test shares \d+ of its \d+ groups.*'p\d+'"):
        probe(train, test, model="ridge", groups="patient")
    assert probe(train, test, model="ridge", groups=train["patient"][:]).score["x"] > 0.5
    assert probe(train, patients[1].select("x", "y"), model="ridge", groups="patient").size


@pytest.mark.parametrize("model", ["ridge", "knn"])
def test_a_regression_metric_regresses_whole_numbers(patients, model):
    train, test = patients
    options = {"y": "age", "model": model, "scoring": "neg_mean_absolute_error"}
    score, setting, estimator = probe(train, test, **options).loc["x"]
    expected = knn(setting, KNeighborsRegressor) if model == "knn" else clone(estimator)
    errors = expected.fit(*rows(train, "x", "age")).predict(test["x"][:]) - test["age"][:]
    assert is_regressor(expected)
    assert score == pytest.approx(-np.abs(errors).mean(), abs=1e-3)


def test_the_items_of_a_row_are_a_group(parts):
    train, test = (part.take(slice(None, None, 10)).explode("clip") for part in parts)
    options = {"x": "clip", "model": "ridge"}
    default, by_row, by_item = (
        probe(train, test, groups=groups, **options) for groups in (None, train["row"][:], False)
    )
    scores = [table.estimator["clip"][-1].best_score_ for table in (default, by_row, by_item)]
    assert scores[0] == scores[1] != scores[2]


def test_refusals(parts, path):
    train, test = parts
    for options, message in [
        ({"model": "svm"}, "'logistic', 'ridge', 'knn'"),
        ({"x": ["x", "layer9"]}, "no column 'layer9'"),
        ({"x": []}, "at least one"),
        ({"x": "y"}, "strings"),
        ({"y": "ink"}, "model='ridge'"),
        ({"y": Y}, "name of a column"),
        ({"groups": np.zeros(len(train))}, "one group"),
        ({"groups": train["y"][:] == "digit 0", "y": "is_zero"}, "No fold leaves two classes"),
        ({"scoring": ["accuracy", "f1_macro"]}, "one metric"),
        ({"scoring": "acuracy"}, "not a scorer"),
        ({"x": "noise", "scoring": "roc_auc"}, "cannot score .* multi"),
        ({"x": "noise", "scoring": "neg_log_loss", "model": "ridge"}, "predict_proba"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            probe(train, test, **options)
    with pytest.raises(fst.FeatureStoreError, match="one value in all"):
        probe(train.take(slice(50)), test)
    with pytest.raises(fst.FeatureStoreError, match="no rows"):
        probe(train, test.take([]))
    other = fst.write(path, {"x": np.where(Y[:, None] == 1, np.nan, X), "y": COLUMNS["y"]})
    for model in ("knn", "ridge"):
        for pair in [(other, test), (train, other)]:
            with pytest.raises(fst.SchemaError, match="nan in row 178"):
                probe(*pair, model=model)
