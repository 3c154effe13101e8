"""`predict`, `score`, `transform` and `pca`, against scikit-learn in memory."""

import dask.array as da
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeClassifier
from sklearn.metrics import check_scoring, f1_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, StandardScaler

import featurestore as fst
from featurestore._compute import batches
from featurestore.sklearn import pca, predict, score, transform

RNG = np.random.default_rng(0)
X = RNG.standard_normal((900, 6))
X = X[np.argsort(X[:, 0])]
COLUMNS = {
    "x": X.reshape(-1, 2, 3),
    "y": np.array(["a", "bb", "cccc"])[np.digitize(X[:, 0] + RNG.normal(0, 0.5, 900), [-1, 1])],
    "flag": X[:, 0] + RNG.normal(0, 1, 900) > 0,
    "value": X[:, 0] + RNG.normal(0, 0.5, 900),
    "tags": X[:, :2] + RNG.normal(0, 1, (900, 2)) > 0,
    "w": RNG.random(900),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("predict") / "s.zarr", COLUMNS, chunk_size=512)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", (4096, 1 << 20))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_predictions_come_in_view_order(store, method):
    model = LogisticRegression().fit(X, COLUMNS["y"])
    rows = RNG.integers(0, 900, 700)
    expected = getattr(model, method)(X[rows])
    for data in (store.take(rows), da.from_array(X[rows], (64, 2))):
        found = predict(model, data, method=method, memory="16KB")
        assert found.ravel().tolist() == pytest.approx(expected.ravel().tolist())
    assert predict(model, store.take([]), method=method).shape == expected[:0].shape


def test_probabilities_of_several_targets(store):
    model = MultiOutputClassifier(LogisticRegression()).fit(X, COLUMNS["tags"])
    found = predict(model, store, method="predict_proba", memory="16KB")
    np.testing.assert_allclose(found, np.stack(model.predict_proba(X), 1))


@pytest.mark.parametrize(
    ("model", "y", "scorings"),
    [
        (LogisticRegression(), "y", [None, "f1_macro", "neg_log_loss", "roc_auc_ovr"]),
        (LogisticRegression(), "y", [make_scorer(f1_score, average="weighted", pos_label=None)]),
        (LogisticRegression(), "y", [["accuracy", "balanced_accuracy"]]),
        (LogisticRegression(), "flag", ["roc_auc", "average_precision", "neg_brier_score"]),
        (make_pipeline(StandardScaler(), RidgeClassifier()), "flag", [None, "roc_auc"]),
        (Ridge(), "value", [None, "neg_median_absolute_error"]),
        (GridSearchCV(Ridge(), {"alpha": [1]}), "value", [None]),
        (MultiOutputClassifier(LogisticRegression()), "tags", ["f1_micro", "roc_auc"]),
        (KMeans(3, random_state=0), "flag", [None]),
    ],
)
def test_scores_equal_sklearns_on_the_whole_set(store, model, y, scorings):
    model.fit(X, COLUMNS[y])
    for scoring in scorings:
        scorer = check_scoring(model, scoring)
        found = score(model, store, y=y, scoring=scoring, memory="16KB")
        assert found == pytest.approx(scorer(model, X, COLUMNS[y]))
        if not isinstance(model, GridSearchCV):
            found = score(model, store, y=y, scoring=scoring, sample_weight="w", memory="16KB")
            assert found == pytest.approx(scorer(model, X, COLUMNS[y], sample_weight=COLUMNS["w"]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegressionCV(Cs=1, cv=2),
        make_pipeline(StandardScaler(), LogisticRegressionCV(Cs=1, cv=2, scoring="neg_log_loss")),
        GridSearchCV(LogisticRegressionCV(cv=2, scoring="roc_auc"), {"Cs": [1]}, cv=2),
        GridSearchCV(RidgeClassifier(), {"alpha": [1]}, scoring="roc_auc"),
        GridSearchCV(RidgeClassifier(), {"alpha": [1]}, scoring=["f1", "recall"], refit="recall"),
    ],
)
def test_the_default_score_is_the_metric_that_the_model_chose(store, model):
    expected = model.fit(X, COLUMNS["flag"]).score(X, COLUMNS["flag"])
    assert score(model, store, y="flag", memory="16KB") == pytest.approx(expected)


def test_a_classifiers_own_score_is_not_taken_for_accuracy(store):
    class ByF1(RidgeClassifier):
        def score(self, x, y):
            return f1_score(y, self.predict(x))

    model = ByF1().fit(X, COLUMNS["flag"])
    with pytest.raises(fst.FeatureStoreError, match=r"ByF1.*scoring="):
        score(model, store, y="flag")
    expected = model.score(X, COLUMNS["flag"])
    assert score(model, store, y="flag", scoring="f1") == pytest.approx(expected)


def test_scores_with_no_target(store):
    for model in (PCA(2).fit(X), KMeans(2).fit(X)):
        assert score(model, store.select("x"), memory="16KB") == pytest.approx(model.score(X))


def test_transform_is_lazy_and_keeps_the_model_as_it_was(store, path):
    model = StandardScaler().fit(X)
    expected = model.transform(X[::-1])
    found = transform(model, store.take(slice(None, None, -1)), memory="16KB")
    model.fit(X + 5)
    assert isinstance(found, da.Array)
    assert found.numblocks[0] > 5
    np.testing.assert_allclose(fst.write(path, {"z": found})["z"][:], expected)
    assert transform(model, store.take([])).compute().shape == (0, 6)


def test_a_transform_keeps_strings_that_are_longer_than_its_first():
    model = FunctionTransformer(lambda rows: np.array([["a" * n] for n in rows[:, 0]]))
    found = transform(model, np.arange(1, 4)[:, None])
    assert found.compute().tolist() == [["a"], ["aa"], ["aaa"]]


def test_blocks_of_a_transform_that_widens_stay_in_the_budget(store):
    for model in (RBFSampler(n_components=600).fit(X), KBinsDiscretizer(10).fit(X)):
        found, expected = transform(model, store, memory="256KB"), model.transform(X)
        assert found.blocks[0].nbytes <= 256 * 1024 / 3
        dense = expected if isinstance(expected, np.ndarray) else expected.toarray()
        np.testing.assert_allclose(found.compute(), dense, atol=1e-12)


def test_refusals(store):
    with pytest.raises(NotFittedError, match=r"fst\.sklearn\.fit") as caught:
        predict(Ridge(), store)
    assert isinstance(caught.value, fst.FeatureStoreError)
    model = Ridge().fit(X, COLUMNS["value"])
    for call, message in [
        (lambda: predict(model, store, method="predict_proba"), "It has: predict"),
        (lambda: predict(model, store, x="tags"), "2 features.*takes 6"),
        (lambda: predict(model, store, x="y"), "1 features"),
        (lambda: predict(model, "s.zarr"), "fst.open"),
        (lambda: predict(store, model), "Store"),
        (lambda: transform(model, store), "no method 'transform'"),
        (lambda: score(model, store.take([]), y="value"), "no rows"),
        (lambda: score(model, store, y=None), "needs a target"),
        (lambda: score(StandardScaler().fit(X), store), "scoring="),
        (lambda: pca(store, 7), "7 components of 900 rows with 6"),
        (lambda: pca(store, 0.95), "whole number"),
        (lambda: pca(store, 1, x="y"), "strings"),
        (lambda: pca(np.where(np.arange(900)[:, None] == 77, np.inf, X), 2), "inf in row 77"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()


@pytest.mark.parametrize("whiten", [False, True])
def test_pca_of_narrow_rows_is_sklearns(store, whiten):
    found, expected = pca(store, 4, whiten=whiten, memory="16KB"), PCA(4, whiten=whiten).fit(X)
    assert type(found) is PCA
    for name, value in vars(expected).items():
        if name.endswith("_"):
            np.testing.assert_allclose(getattr(found, name), value, atol=1e-9, err_msg=name)
    np.testing.assert_allclose(found.transform(X), expected.transform(X), atol=1e-9)
    assert found.score(X) == pytest.approx(expected.score(X))


def wide(kind, rng):
    x = rng.standard_normal((700, 1200), np.float32)
    return {
        "noise": x,
        "decaying": x * np.arange(1, 1201, dtype=np.float32) ** -0.5,
        "far from zero": np.maximum(x[:, :50] @ x[:50], 0) + 10_000,
        "low rank": x[:, :3] @ x[:3],
        "one huge feature": x * np.where(np.arange(1200), 1, 1e5).astype(np.float32),
        "rare features": np.hstack([x[:, :1190], 1000 * np.eye(700, 10, -300, np.float32)]),
        "few rows": x[:25].astype(np.float64),
        "float16": (x * 10_000).astype(np.float16),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "noise",
        "decaying",
        "far from zero",
        "low rank",
        "one huge feature",
        "rare features",
        "few rows",
        "float16",
    ],
)
def test_pca_of_wide_rows_explains_what_the_exact_one_does(rng, kind):
    x = wide(kind, rng)
    model = pca(da.from_array(x, (150, -1)), 20)
    x = x.astype(np.float64)
    centred = x - x.mean(0)
    exact = np.linalg.eigvalsh(centred @ centred.T)[::-1] / (len(x) - 1)
    components = model.components_.astype(np.float64)
    explained = (centred @ components.T).var(0, ddof=1)
    assert explained.sum() >= 0.99 * exact[:20].sum()
    np.testing.assert_allclose(components @ components.T, np.eye(20), atol=1e-4)
    np.testing.assert_allclose(
        model.explained_variance_, explained, rtol=0.02, atol=1e-4 * exact[0]
    )
    np.testing.assert_allclose(model.mean_, x.mean(0), rtol=1e-5, atol=1e-5 * x.std())
    ratio = model.explained_variance_ratio_.sum()
    assert ratio == pytest.approx(explained.sum() / exact.sum(), rel=0.005)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("scale", [1e3, 1e4, 1e6])
@pytest.mark.parametrize("features", [1, 50])
def test_pca_finds_the_components_after_a_huge_one(rng, dtype, scale, features):
    axes = np.linalg.qr(rng.normal(size=(1100, 6)))[0].T
    x = rng.normal(size=(200, 1100)) + rng.normal(size=(200, 6)) * [16, 12, 9, 6, 4, 3] @ axes
    x[:, :features] += rng.normal(size=(200, 1)) * scale
    x = x.astype(dtype)
    model, exact = pca(x, 4), PCA(4, svd_solver="full").fit(x.astype(np.float64))
    assert model.components_.dtype == dtype
    assert np.abs(np.vecdot(model.components_, exact.components_)).min() > 0.99
    np.testing.assert_allclose(model.explained_variance_, exact.explained_variance_, rtol=0.02)
    assert model.noise_variance_ == pytest.approx(exact.noise_variance_, rel=0.02)


@pytest.mark.parametrize("width", [6, 1100])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_pca_names_a_row_that_is_not_finite(rng, width, value):
    x = rng.standard_normal((12, width), np.float32)
    x[7, 3] = value
    with pytest.raises(fst.SchemaError, match=f"{value} in row 7"):
        pca(x, 2)


def test_pca_of_constant_rows_and_its_seed(rng):
    model = pca(np.ones((40, 1100), np.float32), 3)
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(3), atol=1e-5)
    assert not model.explained_variance_.any()
    x = wide("noise", rng)
    first, again, other = (pca(x, 3, seed=seed, passes=2).components_ for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_pca_of_class_sorted_fashion_mnist(fashion_mnist):
    _, _, images, labels = fashion_mnist
    x = images[np.argsort(labels, kind="stable")]
    found = pca(x, 50, memory="64MB").explained_variance_
    np.testing.assert_allclose(found, PCA(50).fit(x).explained_variance_, rtol=1e-6)
