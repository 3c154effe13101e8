import signal

import numpy as np
import pytest
from oracles import our_threads, peak_of
from search.brute_force import clusters, distances_to
from sklearn.datasets import load_digits, make_moons
from sklearn.neural_network import MLPClassifier

import featurestore as fst
from featurestore._search import audit, classifier

EITHER_WAY = pytest.mark.parametrize("indexed", [False, True])


def write(path, data, indexed, metric="cosine", **options):
    store = fst.write(path, data, **options)
    return fst.build_index(path, metric=metric) if indexed else store


@EITHER_WAY
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_duplicates_and_outliers_agree_with_numpy(path, rng, indexed, metric):
    x = clusters(rng, 700)
    # Crowds of near copies and of exact ones, larger than the ten that a row searches for.
    x[rng.choice(700, 40, replace=False)] = x[0] + rng.normal(0, 1e-3, (40, 32))
    x[rng.choice(700, 30, replace=False)] = x[1] + 1
    x[[20, 690]], x[333] = x[[500, 30]] + 1e-2, 10 * rng.normal(size=32)
    found = write(path, {"x": x}, indexed, metric).audit(metric=metric, memory="1MB")
    assert list(found.columns) == ["duplicate_of", "outlier"]
    assert found.index.tolist() == [*range(700)]

    distances = np.array([distances_to(x, row, metric) for row in x])
    distinct = np.unique(x, axis=0, return_index=True)[1]
    nearest = np.sort(distances[:, distinct])[:, 1:11]
    radius = np.median(nearest[distinct, 0]) * (0.15 if metric == "cosine" else 0.15**0.5)
    first = (distances <= radius).argmax(1)
    assert found["duplicate_of"].tolist() == np.where(first < np.arange(700), first, -1).tolist()
    assert (found["duplicate_of"] >= 0).sum() > 60
    expected = nearest.sum(1) / np.median(nearest[distinct].sum(1))
    np.testing.assert_allclose(found["outlier"], expected, *(0.1, 1e-5) if indexed else (1e-6, 0))
    assert found["outlier"].idxmax() == 333
    assert not our_threads()


def test_a_store_that_is_mostly_copies(path, rng):
    x = clusters(rng, 200)
    rows = np.r_[0:200, 0:200, 5, 5]
    found = fst.write(path, {"x": np.r_[x, x[[7]] * 1.001 + 1e-3]}).take(np.r_[rows, 200]).audit()
    assert found["duplicate_of"].tolist() == [-1] * 200 + [*range(200), 5, 5, 7]


@EITHER_WAY
def test_leaks_are_positions_in_the_other_view(path, rng, indexed):
    x = clusters(rng, 3000)
    x[[3, 10, 20, 2500]] = x[2000], x[2900] + 1e-3, np.zeros(32), np.zeros(32)
    store = write(path, {"x": x}, indexed)
    test, train = store.take(slice(30)), store.take(slice(None, 99, -1))
    expected = {3: 999, 10: 99, 20: 499}
    assert test.audit(against=train)["leak"].tolist() == [expected.get(i, -1) for i in range(30)]
    assert test.take([10]).audit(against=train)["leak"].tolist() == [99]
    assert test.audit(against=train.take([]))["leak"].tolist() == [-1] * 30
    leaks = train.audit(against=test)["leak"]
    assert leaks[leaks >= 0].to_dict() == {there: here for here, there in expected.items()}


@pytest.mark.parametrize(("indexed", "memory"), [(False, "256MB"), (True, "1MB")])
def test_changed_labels_of_real_digits_rank_first(path, rng, indexed, memory):
    x, truth = load_digits(return_X_y=True)
    changed, y = rng.choice(len(x), 18, replace=False), truth.copy()
    y[changed] = (y[changed] + rng.integers(1, 10, 18)) % 10
    names = np.array([*"abcdefghij"], object)
    found = write(path, {"x": x, "y": names[y]}, indexed).audit(y="y", memory=memory)
    assert list(found.columns) == ["duplicate_of", "outlier", "doubt", "suggested"]
    assert set(changed) <= set(found["doubt"].nlargest(54).index)
    assert (found["suggested"][changed] == names[truth[changed]]).sum() >= 17
    assert (found["suggested"] == names[truth]).mean() > 0.97
    assert found["doubt"].between(0, 1).all()


def test_curved_borders_rare_classes_and_missing_labels(path, monkeypatch):
    x, truth = make_moons(600, noise=0.05, random_state=0)
    x[:8], truth[:8] = 3 + x[:8] / 20, 2
    y = truth.astype(float)
    y[[50, 60]], y[70], y[80] = 1 - y[[50, 60]], np.nan, 9
    store = fst.write(path, {"x": x, "y": y})
    for most in (1000, 2):
        monkeypatch.setattr(classifier, "_MOST_CLASSES", most)
        found = store.audit(y="y", metric="l2")
        assert set(found["doubt"].nlargest(3).index) == {50, 60, 80}
        assert found["doubt"].isna().tolist() == np.isnan(y).tolist()
        assert found["suggested"].tolist() == truth.tolist()


def test_a_copy_does_not_vouch_for_a_wrong_label(path, rng):
    x = rng.normal(size=(200, 60))
    y = np.arange(200) % 2
    x[:, :8] += 3 * y[:, None]
    x[190:], y[190:] = x[0], 1
    found = fst.write(path, {"x": x, "y": y.astype(bool)}).audit(y="y")
    assert set(found["doubt"].nlargest(10).index) == set(range(190, 200))
    assert found["suggested"].dtype == bool


def test_ragged_rows_and_rows_that_are_not_finite(path, rng):
    clips = [rng.normal(size=(1 + i % 3, 16)) + 2 * (i % 2) for i in range(60)]
    clips[4], clips[6], clips[9], clips[50] = (
        clips[4][:0],
        clips[6][:0],
        clips[9] * np.inf,
        clips[2],
    )
    store = fst.write(path, {"x": clips, "y": np.arange(60) % 2}, ragged="x")
    found = store.audit(y="y", against=store.take([4, 3]))
    assert np.flatnonzero(np.isinf(found["outlier"])).tolist() == [4, 6, 9]
    assert np.flatnonzero(found["doubt"].isna()).tolist() == [4, 6, 9]
    assert found["suggested"][[4, 6, 9]].tolist() == [0, 0, 1]
    assert found.query("duplicate_of >= 0")["duplicate_of"].to_dict() == {50: 2}
    assert found.query("leak >= 0")["leak"].to_dict() == {3: 1}
    assert len(store.take([4, 9]).audit(y="y", against=store)) == 2
    assert len(store.take(slice(10, 20)).explode().audit(y="y")) == 20


@pytest.mark.parametrize("rows", [2, 3, 6, 12])
def test_a_few_rows(path, rng, rows):
    store = fst.write(path, {"x": rng.normal(size=(rows, 40)), "y": np.arange(rows) == 0})
    found = store.audit(y="y")
    assert (found["duplicate_of"] == -1).all()
    assert found["doubt"][0] > 0.9
    assert store.take([0, 0]).audit()["duplicate_of"].tolist() == [-1, 0]


def test_a_long_search_names_the_index_and_then_uses_it(path, rng, monkeypatch):
    store = fst.write(path, {"x": clusters(rng, 300)})
    monkeypatch.setattr(audit, "_SLOW_PRODUCTS", 0)
    with pytest.warns(UserWarning, match="fst.build_index"):
        store.audit()
    fst.build_index(path)
    monkeypatch.setattr(audit.exact, "search", None)
    assert len(store.audit()) == 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "text"}, "needs real numbers"),
        ({"y": "x"}, "one value in each row"),
        ({"y": "score"}, "holds quantities"),
        ({"y": "text"}, "fewer than two classes"),
        ({"y": np.arange(4)}, "name of a column"),
        ({"against": "test.zarr"}, "against must be a Store"),
        ({"metric": "dot"}, "needs a distance"),
        ({"threshold": 15}, "threshold must be"),
    ],
)
def test_bad_arguments(path, arguments, message):
    store = fst.write(path, {"x": np.eye(4), "text": ["a"] * 4, "score": np.arange(4) / 3})
    with pytest.raises(fst.FeatureStoreError, match=message):
        store.audit(**arguments)


def test_rows_of_another_width_are_refused(path, tmp_path):
    other = fst.write(tmp_path / "other.zarr", {"x": np.eye(3)})
    with pytest.raises(fst.SchemaError, match="cannot be compared"):
        fst.write(path, {"x": np.eye(4)}).audit(against=other)


def test_an_exact_leak_is_found_where_the_codes_are_too_coarse(path, tmp_path, rng):
    x = rng.normal(size=(6000, 1)).astype("f4")
    train = write(path, {"x": np.r_[x, x]}, True, "l2")
    test = fst.write(tmp_path / "test.zarr", {"x": x[::30].astype("f8")})
    leaks = test.audit(against=train, metric="l2")["leak"]
    assert leaks.tolist() == (x[::30] == x.T).argmax(1).tolist()


@pytest.mark.filterwarnings("error")
def test_classes_of_one_or_two_rows(path, rng):
    store = fst.write(path, {"x": clusters(rng, 60), "y": np.arange(60) % 45})
    assert store.audit(y="y")["doubt"].between(0, 1).all()


def test_it_holds_300_bytes_a_row_beyond_memory(path, rng):
    x = rng.normal(size=(40_000, 4)).astype("f4")
    store = write(path, {"x": x, "y": x[:, 0] > 0}, True, "l2")
    options = {"y": "y", "metric": "l2", "memory": "2MB", "progress": False}
    store.take(slice(100)).audit(**options)
    assert peak_of(lambda: store.audit(**options)) < (2 << 20) + 300 * len(x)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_border_that_neither_a_line_nor_the_neighbours_find(path, rng, classes):
    """The class depends on the signs of two features, among many that are noise."""
    x = rng.normal(size=(6000, 30)).astype("f4")
    y = (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0) * (classes == 4)
    found = fst.write(path, {"x": x, "y": y}).audit(y="y")
    assert (found["suggested"] == y).mean() > 0.85


def test_ctrl_c_is_not_swallowed_by_the_network(path, rng, monkeypatch):
    backprop = MLPClassifier._backprop

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return backprop(*arguments)

    monkeypatch.setattr(MLPClassifier, "_backprop", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fst.write(path, {"x": clusters(rng, 100), "y": np.arange(100) % 2}).audit(y="y")
