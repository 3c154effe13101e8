"""Labels stay with their rows."""

from contextlib import closing

import numpy as np
import pytest
from oracles import assert_same
from sklearn.linear_model import RidgeClassifier, SGDClassifier
from sklearn.naive_bayes import GaussianNB

import featurestore as fst
from featurestore._compute.batches import Stream
from featurestore._plan.plan import Order
from featurestore._roles import resolve

MEMORY = "256KB"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng, y = np.random.default_rng(0), np.arange(6000) // 1200
    x = (rng.normal(size=(6000, 32)) + 2 * np.eye(32)[y]).astype("f4")
    data = {"x": x, "y": y, "name": np.array(list("abcde"))[y], "w": rng.random(6000)}
    return fst.write(tmp_path_factory.mktemp("order") / "store.zarr", data, chunk_size="1KB")


def weights(data, **options):
    model = SGDClassifier(random_state=0)
    return fst.sklearn.fit(model, data, seed=0, epochs=2, memory=MEMORY, **options).coef_


FORMS = {
    "numpy": lambda column: column[:],
    "list": lambda column: column[:].tolist(),
    "column": lambda column: column,
    "dask": lambda column: column.to_dask(memory="16KB"),
}


@pytest.mark.parametrize("y", ["y", "name"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_array_gives_the_order_that_its_column_does(store, form, y):
    train = store.split([0.8, 0.2])[0]
    expected = weights(train, y=y, sample_weight="w")
    assert_same(weights(train, y=form(train[y]), sample_weight="w"), expected)
    assert_same(weights(train, y=y, sample_weight=form(train["w"])), expected)
    assert_same(weights(train["x"], y=form(train[y]), sample_weight=train["w"]), expected)


def test_a_column_of_other_rows_keeps_its_own_values(store):
    backwards = store.take(slice(None, None, -1))["y"]
    with pytest.raises(fst.SchemaError, match="in another order"):
        weights(store, y=backwards)
    assert_same(weights(store, y=backwards.to_dask()), weights(store, y=backwards[:]))
    with pytest.raises(fst.SchemaError, match="equally many rows"):
        weights(store, y=store["y"][:-1])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_block_carries_its_positions(store, lazy):
    source = store["x"].to_dask(memory="32KB") if lazy else store
    data = resolve(source, 1 << 18, x="x", y=store["y"][:]).partition(100, 5000)
    with closing(Stream(data.blocks(Order(1 << 18, shuffle=True)))) as stream:
        block = stream.take(len(data))
    assert_same(np.sort(block["position"]), np.arange(100, 5000))
    assert_same(block["x"], store["x"][block["position"]])
    assert_same(block["y"], store["y"][block["position"]])


def test_epochs_are_those_of_the_stores_own_shuffle(store):
    data = resolve(store, 1 << 18, x="x", y="name")
    with closing(Stream(data.blocks(Order(1 << 18, shuffle=True, seed=3), 3))) as stream:
        for epoch in range(3):
            batches = store.select("x", "name").batches(
                len(store), shuffle=True, seed=3, epoch=epoch, memory=1 << 18
            )
            (expected,), block = batches, stream.take(len(store))
            assert_same(block["x"], expected["x"])
            assert_same(block["y"], expected["name"])


def shuffled(store, *names):
    return store.to_dask(*names, shuffle=True, seed=0, memory=MEMORY)


TREES = {"objective": "multi:softmax", "max_depth": 1}
# Each takes the store, and features and labels that may not belong together.
CALLS = {
    "fit": lambda store, x, y: fst.sklearn.fit(RidgeClassifier(), x, y=y),
    "store": lambda store, x, y: fst.sklearn.fit(RidgeClassifier(), store, x=x, y=y),
    "val": lambda store, x, y: fst.sklearn.fit(GaussianNB(), store, val=(x, y)),
    "score": lambda store, x, y: fst.sklearn.score(fst.sklearn.fit(GaussianNB(), store), x, y=y),
    "cross_validate": lambda store, x, y: fst.sklearn.cross_validate(GaussianNB(), x, y=y, cv=2),
    "predict": lambda store, x, y: fst.sklearn.cross_val_predict(GaussianNB(), x, y=y, cv=2),
    "train": lambda store, x, y: fst.xgboost.train(TREES, x, y=y, num_boost_round=1),
    "evals": lambda store, x, y: fst.xgboost.train(TREES, store, evals=[((x, y), "val")]),
    "cv": lambda store, x, y: fst.xgboost.cv(TREES, x, y=y, num_boost_round=1, nfold=2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_learner_refuses_labels_in_another_order(store, call):
    x, y = shuffled(store, "x", "y")
    for pair in [(x, store["y"][:]), (store["x"].to_dask(), y)]:
        with pytest.raises(fst.FeatureStoreError, match="would not belong together"):
            call(store, *pair)
    call(store, x, y)


def test_every_role_is_checked(store, tmp_path):
    x, y = shuffled(store, "x", "y")
    for call in [
        lambda: weights(store, y=y),
        lambda: weights(store, x=x),
        lambda: weights(x, y=y, sample_weight=store["w"]),
        lambda: fst.sklearn.cross_validate(GaussianNB(), x, y=y, groups=store["name"][:]),
        lambda: fst.xgboost.train({"objective": "rank:pairwise"}, x, y=y, qid=store["y"][:]),
        lambda: fst.xgboost.matrix(x, y=store["y"]).__enter__(),
        lambda: fst.write(tmp_path / "wrong.zarr", {"x": x, "y": store["y"]}),
    ]:
        with pytest.raises(fst.FeatureStoreError, match="would not belong together"):
            call()


@pytest.mark.parametrize(
    "change",
    [lambda a: a * 1, lambda a: a[:3000], lambda a: a[1000::2], lambda a: a.persist()],
    ids=["arithmetic", "head", "slice", "persisted"],
)
def test_arrays_that_are_made_from_shuffled_ones_are_checked(store, change):
    x, y = map(change, shuffled(store, "x", "y"))
    for labels in (store["y"].to_dask(), shuffled(store, "y")):
        for wrong in (change(labels), change(labels).compute()):
            with pytest.raises(fst.FeatureStoreError, match="would not belong together"):
                fst.sklearn.fit(RidgeClassifier(), x, y=wrong)
    expected = RidgeClassifier().fit(x.compute(), y.compute()).coef_
    np.testing.assert_allclose(
        fst.sklearn.fit(RidgeClassifier(), x, y=y).coef_, expected, atol=1e-5
    )


def test_labels_that_were_computed_from_the_same_call_are_taken(store):
    x, y = shuffled(store, "x", "y")
    assert_same(weights(x, y=y.compute(), shuffle=False), weights(x, y=y, shuffle=False))


def test_computed_labels_are_compared_to_their_end(path):
    y = np.r_[np.zeros(19_998), 1, np.nan]
    store = fst.write(path, {"x": np.arange(20_000)[:, None], "y": y}, chunk_size="4KB")
    x, labels = store.to_dask("x", "y", shuffle=True, seed=0, memory="1MB")
    computed = labels.compute()
    assert not computed[:1000].any()
    with pytest.raises(ValueError, match="would not belong together"):
        fst.write(path, {"x": x, "y": y}, mode="w")
    copy = fst.write(path.with_name("copy"), {"x": x, "y": computed})
    np.testing.assert_array_equal(copy["y"][:], y[copy["x"][:, 0]])
