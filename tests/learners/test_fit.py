"""`fst.sklearn.fit`, against scikit-learn in memory."""

import pickle
import subprocess
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from oracles import open_files, our_threads
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.cluster import DBSCAN, KMeans, MiniBatchKMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, FastICA, IncrementalPCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    StandardScaler,
)
from sklearn.utils.validation import has_fit_parameter

import featurestore as fst
from featurestore.sklearn import fit, partial_fit

SMALL = {"memory": "384KB", "seed": 0}
X, Y = load_digits(return_X_y=True)
X, Y = X[np.argsort(Y, kind="stable")] / 16, np.sort(Y)
NAMES = np.array([f"digit {y}" for y in Y])
WEIGHTS = np.linspace(0.5, 2, len(Y))


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """In class order."""
    columns = {"x": X.reshape(-1, 8, 8), "y": Y, "name": NAMES, "w": WEIGHTS}
    columns["row"] = np.arange(len(Y))
    return fst.write(tmp_path_factory.mktemp("fit") / "s.zarr", columns, chunk_size="4KB")


class Spy(BaseEstimator):
    def __init__(self):
        self.calls = []

    def partial_fit(self, x, y=None, sample_weight=None):
        self.calls.append((x.copy(), None if y is None else y.copy(), sample_weight))

    def column(self, number):
        return np.concatenate([call[number] for call in self.calls])


def sources(digits):
    x, row, w = digits.to_dask("x", "row", "w", memory="32KB")
    return {
        "store": (digits, {"y": "row", "sample_weight": "w"}),
        "dask": (x.rechunk((50, 4, 8)), {"y": row.rechunk(333), "sample_weight": w}),
        "numpy": (X, {"y": np.arange(len(X)), "sample_weight": list(WEIGHTS)}),
        "mixed": (digits, {"x": x + 0, "y": "row", "sample_weight": digits["w"]}),
    }


@pytest.mark.parametrize("source", ["store", "dask", "numpy", "mixed"])
@pytest.mark.parametrize("batch_size", [None, 7, 700])
def test_each_epoch_holds_every_row_once_and_aligned(digits, source, batch_size):
    data, options = sources(digits)[source]
    spy = fit(Spy(), data, epochs=2, batch_size=batch_size, **options, **SMALL)
    rows = spy.column(1)
    first, second = np.split(rows, 2)
    assert sorted(first) == sorted(second) == list(range(len(X)))
    assert (first != second).mean() > 0.9
    # A window holds two or so of the user's own blocks, but many chunks of a store.
    assert len(set(Y[first[:60]])) >= (5 if source in ("store", "numpy") else 2)
    np.testing.assert_array_equal(spy.column(0), X[rows])
    np.testing.assert_array_equal(spy.column(2), WEIGHTS[rows])
    if batch_size:
        assert {len(call[0]) for call in spy.calls} == {batch_size, len(X) % batch_size}


def test_seeds_and_stored_order(digits):
    def order(**options):
        return fit(Spy(), digits, y="row", **options).column(1).tolist()

    assert order(seed=1) == order(seed=1, batch_size=100) != order(seed=2)
    assert order() != order()
    assert order(shuffle=False) == list(range(len(X)))


@pytest.mark.parametrize("shuffle", [False, True])
def test_dask_arrays_that_are_sorted_by_class_are_learned(digits, shuffle):
    options = {"memory": "256KB", "seed": 0}
    x, y = digits.to_dask("x", "y", shuffle=shuffle, **options)
    model = fit(SGDClassifier(random_state=0), x * 2, y=y, epochs=1, batch_size=100, **options)
    assert model.score(X * 2, Y) > 0.7


def test_a_boolean_index_of_dask_arrays(digits):
    x, y = digits.to_dask("x", "y", memory="64KB")
    spy = fit(Spy(), x[y > 6], y=y[y > 6], shuffle=False)
    np.testing.assert_array_equal(spy.column(0), X[Y > 6])


def test_sgd_on_class_sorted_fashion_mnist(fashion_mnist, tmp_path_factory):
    images, labels, test_images, test_labels = fashion_mnist
    order = np.argsort(labels, kind="stable")
    x, y = images[order], labels[order]

    def scale(rows):
        return rows / np.float32(255)

    def new(seed):
        return SGDClassifier(learning_rate="constant", eta0=0.001, random_state=seed)

    def in_memory(seed, rows):
        model = new(seed)
        for batch in np.array_split(rows, 60):
            model.partial_fit(scale(x[batch]), y[batch], classes=range(10))
        return model.score(scale(test_images), test_labels)

    full = np.mean([in_memory(s, np.random.default_rng(s).permutation(len(x))) for s in range(3)])
    blocks = np.random.default_rng(0).permutation(np.arange(len(x)).reshape(-1, 500))
    assert full > 0.75
    assert in_memory(0, blocks.ravel()) < full - 0.1
    for chunk_size in ("64KB", "512KB"):
        path = tmp_path_factory.mktemp("fashion") / "s.zarr"
        store, scores = fst.write(path, {"x": x, "y": y}, chunk_size=chunk_size), []
        for seed in range(3):
            model = make_pipeline(FunctionTransformer(scale), new(seed))
            partial_fit(model, store, memory=x.nbytes // 10, seed=seed, batch_size=1000)
            scores.append(model.score(test_images, test_labels))
        assert np.mean(scores) > full - 0.03, chunk_size


@pytest.mark.parametrize(
    ("estimator", "attributes"),
    [
        (StandardScaler(), ["mean_", "var_", "n_samples_seen_"]),
        (MinMaxScaler(), ["data_min_", "scale_"]),
        (MaxAbsScaler(), ["scale_"]),
        (GaussianNB(var_smoothing=1e-12), ["theta_", "var_", "class_prior_"]),
        (MultinomialNB(), ["feature_log_prob_", "classes_"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_exact_learners_equal_their_fit_in_memory(digits, estimator, attributes):
    weighted = has_fit_parameter(estimator, "sample_weight")
    for weights in [{}, {"sample_weight": WEIGHTS}] if weighted else [{}]:
        expected = clone(estimator).fit(X, Y, **weights)
        found = fit(
            clone(estimator), digits, batch_size=200, **dict.fromkeys(weights, "w"), **SMALL
        )
        for name in attributes:
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-9)


def test_float16_is_widened_and_needs_no_target(path):
    x = np.full((500, 3), 60_000, np.float16) * np.array([1, -1, 0.5], np.float16)
    store = fst.write(path, {"x": x})
    assert fit(Spy(), store).column(0).dtype == np.float32
    np.testing.assert_array_equal(fit(StandardScaler(), store).mean_, x[0])
    with pytest.raises(fst.SchemaError, match="no column 'y'"):
        fit(SGDClassifier(), store)


@pytest.mark.parametrize(
    "estimator",
    [
        SGDClassifier(random_state=0),
        MLPClassifier((32,), learning_rate_init=0.01, random_state=0),
        OneVsRestClassifier(SGDClassifier(random_state=0)),
        MultinomialNB(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_classifiers_with_string_labels(digits, estimator):
    model = fit(estimator, digits, y="name", epochs=5, **SMALL)
    assert model is estimator
    assert list(model.classes_) == sorted(set(NAMES))
    assert model.score(X, NAMES) > 0.85


def test_numpy_string_dtype_labels():
    labels = NAMES.astype(np.dtypes.StringDType())
    assert list(fit(GaussianNB(), X, y=labels).classes_) == sorted(set(NAMES))


def test_classes_are_those_of_the_views_or_the_ones_given(digits):
    low, high = digits.filter(Y < 2), digits.filter(Y == 2)
    assert list(partial_fit(SGDClassifier(), low).classes_) == [0, 1]
    assert list(partial_fit(SGDClassifier(), low, val=high).classes_) == [0, 1, 2]
    with pytest.raises(fst.SchemaError, match=r"holds 2, but the classes are 0, 1.*classes="):
        partial_fit(partial_fit(SGDClassifier(), low), high)
    with pytest.raises(fst.SchemaError, match="only the class 2"):
        fit(SGDClassifier(), high)
    model = partial_fit(fit(MultinomialNB(), low, classes=[2, 1, 0]), high)
    expected = MultinomialNB().fit(X[Y < 3], Y[Y < 3])
    np.testing.assert_allclose(model.feature_log_prob_, expected.feature_log_prob_)


def test_balanced_class_weights(digits):
    rows = np.flatnonzero((Y == 3) | ((Y == 8) & (np.arange(len(Y)) % 9 == 0)))
    options = {"shuffle": False, "max_iter": 1, "tol": None, "class_weight": "balanced"}
    model = fit(SGDClassifier(**options), digits.take(rows), y="name", shuffle=False, batch_size=50)
    expected = SGDClassifier(**options).fit(X[rows], NAMES[rows])
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert model.class_weight == "balanced"


def test_batches_whose_weights_are_all_zero():
    model = fit(StandardScaler(), X, sample_weight=Y > 4, shuffle=False, batch_size=100)
    np.testing.assert_allclose(model.mean_, X[Y > 4].mean(0))


def test_several_targets(path, rng):
    x = rng.standard_normal((1500, 4))
    columns = {"x": x, "y": x[:, :2] * 3, "tags": x[:, :3] > 0, "one": x[:, :1]}
    store = fst.write(path, columns)
    for model, y in [
        (MultiOutputRegressor(SGDRegressor()), "y"),
        (MLPRegressor(hidden_layer_sizes=(16,), learning_rate_init=0.03, random_state=0), "y"),
        (MultiOutputClassifier(SGDClassifier("log_loss", random_state=0)), "tags"),
        (OneVsRestClassifier(SGDClassifier("log_loss", random_state=0)), "tags"),
        (MLPClassifier((16,), learning_rate_init=0.03, random_state=0), "tags"),
        (SGDRegressor(), "one"),
    ]:
        expected = fit(model, store, y=y, epochs=10, seed=0).score(x, columns[y])
        assert expected > 0.9
        assert fst.sklearn.score(model, store, y=y, memory="8KB") == pytest.approx(expected)
    with pytest.raises(fst.SchemaError, match="MultiOutputClassifier"):
        fit(SGDClassifier(), store, y="tags")
    with pytest.raises(fst.SchemaError, match="MultiOutputRegressor"):
        fit(SGDRegressor(), store)


def test_minimum_batch_sizes(digits):
    model = fit(IncrementalPCA(40), digits, batch_size=8, **SMALL)
    exact = PCA(40).fit(X).explained_variance_.sum()
    assert model.n_samples_seen_ == len(X)
    assert model.explained_variance_.sum() > 0.98 * exact
    assert fit(IncrementalPCA(), digits, batch_size=8).n_components_ == 64
    clusters = fit(MiniBatchKMeans(10, random_state=0), digits, batch_size=3, epochs=1)
    assert clusters.cluster_centers_.shape == (10, 64)
    with pytest.raises(fst.FeatureStoreError, match=r"5 rows.*at least 10"):
        fit(MiniBatchKMeans(10), digits.take(range(5)))


def test_clusters_are_about_as_good_as_in_memory(digits):
    model = fit(MiniBatchKMeans(10, batch_size=256, random_state=0), digits, epochs=3, **SMALL)
    assert model.score(X) > 1.1 * KMeans(10, random_state=0).fit(X).score(X)


def test_the_steps_of_a_pipeline_are_fitted_in_turn(digits):
    inner = make_pipeline(Normalizer(), StandardScaler())
    steps = [("a", inner), ("b", "passthrough"), ("c", MinMaxScaler()), ("d", MultinomialNB())]
    expected = clone(Pipeline(steps)).fit(X, Y, d__sample_weight=WEIGHTS)
    model = fit(Pipeline(steps), digits, sample_weight="w", **SMALL)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)
    again = fit(make_pipeline(StandardScaler(), SGDClassifier()), digits, epochs=3)
    assert again[0].n_samples_seen_ == len(X)


def test_fitted_and_random_steps(digits):
    reduce, scale = fst.sklearn.pca(digits, 20), StandardScaler().fit(X[:50])
    components, mean = reduce.components_.copy(), scale.mean_.copy()
    kernel = RBFSampler(gamma=0.1, n_components=300, random_state=0)
    model = make_pipeline(FrozenEstimator(reduce), kernel, SGDClassifier(random_state=0))
    assert fit(model, digits, epochs=3, seed=0).score(X, Y) > 0.9
    fit(make_pipeline(FrozenEstimator(scale), GaussianNB()), digits)
    np.testing.assert_array_equal(reduce.components_, components)
    np.testing.assert_array_equal(scale.mean_, mean)


def test_a_column_of_text(path):
    store = fst.write(path, {"x": ["good film", "bad film"] * 20, "y": [True, False] * 20})
    model = fit(make_pipeline(HashingVectorizer(n_features=64), SGDClassifier()), store)
    assert fst.sklearn.predict(model, store).tolist() == [True, False] * 20
    with pytest.raises(fst.SchemaError, match="strings"):
        fit(SGDClassifier(), store)


def test_a_step_that_works_in_place_leaves_the_users_array_alone():
    x = X.copy()
    model = make_pipeline(StandardScaler(copy=False), GaussianNB())
    fit(model, da.from_array(x, chunks=(300, -1)), y=Y, shuffle=False)
    fst.sklearn.transform(model[0], x).compute()
    np.testing.assert_array_equal(x, X)


class Scripted(ClassifierMixin, BaseEstimator):
    def partial_fit(self, x, y, classes=None):
        self.classes_, self.rows_ = classes, getattr(self, "rows_", 0) + len(x)


def test_stopping_early_keeps_the_best_epoch(digits):
    def scoring(model, x, y):
        return [0.1, 0.5, 0.4, 0.7, 0.7, 0.6, 0.9][model.rows_ // len(X) - 1]

    model = fit(Scripted(), digits, val=digits, scoring=scoring, epochs=7, patience=2)
    assert model.validation_scores_ == [0.1, 0.5, 0.4, 0.7, 0.7, 0.6]
    assert model.rows_ == 4 * len(X)
    assert fit(Scripted(), digits, val=digits, scoring=scoring, epochs=3).rows_ == 3 * len(X)
    assert not our_threads()


def test_validation_scores_are_sklearns(digits, capsys):
    train, val = digits.split([0.8, 0.2])
    x, y = X[val.indices], Y[val.indices]
    sgd = SGDClassifier(early_stopping=True, n_iter_no_change=2, random_state=0)
    model = fit(make_pipeline(StandardScaler(), sgd), train, val=(x, y), epochs=50, seed=0)
    assert len(model.validation_scores_) == np.argmax(model.validation_scores_) + 3
    assert model.score(x, y) == max(model.validation_scores_)
    assert sgd.early_stopping is True
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (RandomForestClassifier(), {}, "fst.xgboost.train"),
        (DBSCAN(), {}, "Use KMeans"),
        (make_pipeline(FastICA(), SGDClassifier()), {}, "FastICA has no partial_fit.*PCA.*Frozen"),
        (MLPClassifier(solver="lbfgs"), {}, "solver='adam'"),
        (SGDClassifier, {}, "not a class"),
        ("sgd", {}, "must be an estimator"),
        (SGDClassifier(early_stopping=True), {}, "val="),
        (SGDClassifier(), {"y": None}, "needs a target"),
        (SGDClassifier(), {"y": "w"}, "no class label"),
        (SGDClassifier(), {"y": Y[:5]}, "equally many rows"),
        (SGDClassifier(), {"x": "z"}, "no column 'z'"),
        (SGDClassifier(), {"epochs": 0}, "epochs"),
        (SGDClassifier(), {"batch_size": 0}, "batch_size"),
        (SGDClassifier(), {"val": (X, Y), "scoring": "best"}, "get_scorer_names"),
        (SGDClassifier(), {"val": (X[:, :5], Y)}, "5 features"),
        (SGDClassifier(), {"val": (X, NAMES)}, "strings"),
        (SGDClassifier(), {"val": X}, "pair of arrays"),
        (SGDClassifier(), {"sample_weight": "x"}, "one value"),
        (SGDRegressor(), {"y": "name"}, "real numbers"),
        (MinMaxScaler(), {"sample_weight": "w"}, "takes no sample_weight"),
        (OneVsRestClassifier(SGDClassifier(class_weight="balanced")), {}, "as a dict"),
    ],
)
def test_refusals(digits, estimator, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fit(estimator, digits, **options)


def test_data_that_cannot_be_learned(tmp_path):
    x = X.copy()
    x[1234, 5] = np.nan
    columns = {"x": x, "y": Y, "clip": [np.ones((y, 2)) for y in Y]}
    store = fst.write(tmp_path / "s.zarr", columns, ragged=["clip"])
    with pytest.raises(fst.SchemaError, match="column 'x' holds nan in row 1,234"):
        fit(SGDClassifier(), store, **SMALL)
    assert not our_threads()
    assert not open_files(tmp_path)
    np.testing.assert_allclose(fit(StandardScaler(), store).mean_, np.nanmean(x, 0))
    with pytest.raises(fst.FeatureStoreError, match="pool"):
        fit(SGDClassifier(), store, x="clip")
    assert fit(MaxAbsScaler(), store, x=store["clip"].pool("sum")).scale_.tolist() == [9, 9]
    with pytest.raises(fst.FeatureStoreError, match="no rows"):
        fit(SGDClassifier(), store.take([]))
    with pytest.raises(fst.FeatureStoreError, match="y as an array"):
        fit(SGDClassifier(), X)


def test_it_holds_no_more_than_the_budget(tmp_path_factory, rng):
    columns = {"x": rng.random((40_000, 1024), np.float32).astype(np.float16)}
    columns["y"] = np.arange(40_000) % 2
    store = fst.write(tmp_path_factory.mktemp("budget") / "s.zarr", columns)
    partial_fit(SGDClassifier(), store.take(range(10)))
    tracemalloc.start()
    try:
        fit(SGDClassifier(), store, memory="32MB", epochs=2)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_results_load_without_this_package(digits):
    model = make_pipeline(fst.sklearn.pca(digits, 10), StandardScaler(), SGDClassifier())
    fit(model, digits, y="name", val=digits, epochs=2, patience=1)
    code = (
        "import pickle, sys; sys.modules['featurestore'] = None;"
        "model, x = pickle.load(sys.stdin.buffer); print(model.predict(x)[0])"
    )
    sent = pickle.dumps((model, X[:1]))
    done = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True)
    assert done.stdout.decode().strip() == model.predict(X[:1])[0]


def test_a_target_column_whose_name_only_one_part_has(tmp_path, rng):
    x, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    first = fst.write(tmp_path / "a.zarr", {"x": x[:20], "y": np.zeros(20, int)})
    both = fst.concat([first.select("x"), fst.write(tmp_path / "b.zarr", {"x": x[20:]})])
    model = fst.sklearn.fit(GaussianNB(), both, y=fst.write(tmp_path / "y.zarr", {"y": y})["y"])
    np.testing.assert_allclose(model.theta_, GaussianNB().fit(x, y).theta_)


def test_val_pairs_a_store_with_labels_in_memory(path, rng):
    x, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    store = fst.write(path, {"acts": x})
    train, val = store.take(slice(30)), store.take(slice(30, None))
    model = fst.sklearn.fit(GaussianNB(), train, x="acts", y=y[:30], val=(val, y[30:]))
    assert model.validation_scores_ == [model.score(x[30:], y[30:])]


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_gap_among_text_labels_is_named(rng, gap):
    y = np.array(["a", "b", gap, "a"], object)
    with pytest.raises(fst.SchemaError, match=f"y holds {gap}, .* without a label"):
        fst.sklearn.fit(SGDClassifier(), rng.normal(size=(4, 3)), y=y)
