"""Learners on a real cluster of processes."""

import os
import pickle
import signal

import dask.array as da
import numpy as np
import pytest
import xgboost as xgb
from distributed import Client, LocalCluster
from oracles import wait_until
from sklearn.cluster import KMeans
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import featurestore as fst

PARAMS = {"objective": "multi:softprob", "max_depth": 3, "max_bin": 32}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        worker_dashboard_address=None,
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        connected.wait_for_workers(2)
        yield connected


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Sorted by class, so that each worker lacks one."""
    rng = np.random.default_rng(0)
    codes = np.sort(rng.integers(0, 3, 3000))
    x = rng.standard_normal((3000, 12), np.float32)
    x[:, :3] += 2 * np.eye(3, dtype=np.float32)[codes]
    columns = {"x": x, "y": np.array(["ant", "bee", "cat"])[codes], "code": codes}
    return fst.write(tmp_path_factory.mktemp("cluster") / "s.zarr", columns, chunk_size="4KB")


def worker_pids(client):
    return set(client.run(os.getpid).values())


def test_graphs_are_small_and_hold_no_data(path, rng):
    store = fst.write(path, {"x": rng.standard_normal((20_000, 100), np.float32)})
    train, _ = store.split([0.8, 0.2])
    x = train.to_dask("x", shuffle=True, seed=0, memory="256KB")
    assert x.numblocks[0] > 50
    assert len(pickle.dumps(x)) < 20_000


def test_predict_and_transform_run_on_the_workers(client, store):
    x = store["x"][:]
    model = Ridge().fit(x, store["code"][:])
    np.testing.assert_allclose(fst.sklearn.predict(model, store), model.predict(x), atol=1e-5)
    assert fst.sklearn.score(model, store, y="code") == pytest.approx(
        model.score(x, store["code"][:])
    )

    where = FunctionTransformer(lambda rows: np.full((len(rows), 1), os.getpid()))
    pids = worker_pids(client)
    assert set(fst.sklearn.predict(where, store, method="transform").flat) <= pids
    assert set(fst.sklearn.transform(where, store, memory="64KB").compute().flat) <= pids


def test_pca_on_the_workers_equals_pca_here(cluster, path, rng):
    x = (rng.standard_normal((300, 8)) * 3) @ rng.standard_normal((8, 1100))
    store = fst.write(path, {"x": x + rng.standard_normal(x.shape)})
    here = fst.sklearn.pca(store, 5)
    with Client(cluster) as client:
        before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        there = fst.sklearn.pca(store, 5)
        after = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert after - before >= 6
    np.testing.assert_allclose(there.components_, here.components_, atol=1e-8)


def test_kmeans_on_the_workers_equals_its_own_fit(client, store):
    model = fst.sklearn.fit(KMeans(3, n_init=2, max_iter=3, random_state=0), store)
    expected = KMeans(**model.get_params()).fit(store["x"][:])
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-4)
    np.testing.assert_array_equal(model.labels_, expected.labels_)


def test_arrays_that_are_persisted_on_the_cluster(client, store):
    x, y = store.to_dask("x", "code", shuffle=True, seed=0, memory="128KB")
    held_x, held_y = client.persist([x * 2, y])
    for labels in (store["code"][:], client.persist(store["code"].to_dask())):
        with pytest.raises(fst.FeatureStoreError, match="would not belong together"):
            fst.sklearn.fit(SGDRegressor(), client.persist(x), y=labels)
    model = fst.sklearn.fit(SGDRegressor(random_state=0), held_x, y=held_y, epochs=1, seed=0)
    same = fst.sklearn.fit(SGDRegressor(random_state=0), x * 2, y=y, epochs=1, seed=0)
    np.testing.assert_array_equal(model.coef_, same.coef_)
    expected = model.predict((x * 2).compute())
    np.testing.assert_allclose(fst.sklearn.predict(model, held_x), expected, atol=1e-5)
    booster = fst.xgboost.train(PARAMS, held_x, y=held_y, num_boost_round=3, client=client)
    assert (fst.xgboost.predict(booster, held_x, labels=True) == y.compute()).mean() > 0.8


def test_workers_train_the_model_that_one_machine_does(client, store, tmp_path):
    train, val = store.split([0.8, 0.2])
    options = {"evals": [(train, "train"), (val, "val")], "num_boost_round": 5}
    alone, together = {}, {}
    expected = fst.xgboost.train(PARAMS, train, evals_result=alone, **options)
    booster = fst.xgboost.train(
        PARAMS, train, evals_result=together, client=client, cache_dir=tmp_path, **options
    )
    assert type(booster) is xgb.Booster
    np.testing.assert_allclose(together["val"]["mlogloss"], alone["val"]["mlogloss"], rtol=1e-4)
    np.testing.assert_allclose(
        fst.xgboost.predict(booster, val), expected.inplace_predict(val["x"][:]), atol=1e-4
    )
    assert (fst.xgboost.predict(booster, val, labels=True) == val["y"][:]).mean() > 0.8
    assert not list(tmp_path.iterdir())


def test_workers_find_the_rare_values_of_their_rows(client):
    x = np.zeros((600, 1))
    x[[7, 299, 590], 0] = [2, 1, 3]
    params = {"eta": 1, "lambda": 0, "nthread": 1}
    y = 100 * (x[:, 0] % 2)
    booster = fst.xgboost.train(params, x, y=y, num_boost_round=1, sketch_rows=5, client=client)
    np.testing.assert_allclose(booster.inplace_predict(x), y, atol=1e-3)


def test_early_stopping_with_a_full_sketch_and_a_client_that_is_not_the_default(cluster, store):
    train, val = store.split([0.8, 0.2])
    with Client(cluster, set_as_default=False) as client:
        booster = fst.xgboost.train(
            PARAMS | {"eta": 1.0},
            train,
            evals=[(val, "val")],
            num_boost_round=100,
            early_stopping_rounds=2,
            sketch_rows=None,
            client=client,
        )
    assert booster.best_iteration + 3 == booster.num_boosted_rounds() < 100


def test_cv_and_estimators_train_on_the_active_client(cluster, store):
    def rank(found, data):
        return "rank", xgb.collective.get_rank()

    def run():
        model = make_pipeline(SelectKBest(k=5), xgb.XGBClassifier(n_estimators=2, max_bin=32))
        table = fst.xgboost.cv(PARAMS, store, num_boost_round=2, nfold=2, custom_metric=rank)
        return fst.sklearn.fit(model, store, y="code").predict_proba(store["x"][:]), table

    here, alone = run()
    with Client(cluster):
        there, together = run()
    np.testing.assert_allclose(there, here, atol=1e-4)
    np.testing.assert_allclose(together.filter(like="loss"), alone.filter(like="loss"), atol=1e-4)
    assert (alone["test-rank-mean"][0], together["test-rank-mean"][0]) == (0, 0.5)


def test_a_list_of_columns_has_the_same_categories_on_every_worker(client, store):
    x, y = np.c_[store["x"][:], np.eye(3)[store["code"][:]]], store["code"][:] ** 2.0
    model = fst.sklearn.fit(Ridge(), store, x=["x", "y"], y=y)
    expected = Ridge().fit(x, y).predict(x)
    np.testing.assert_allclose(fst.sklearn.predict(model, store, x=["x", "y"]), expected, atol=1e-4)
    params = {"eta": 1, "lambda": 0}
    booster = fst.xgboost.train(params, store, x=["x", "y"], y=y, num_boost_round=1, client=client)
    np.testing.assert_allclose(fst.xgboost.predict(booster, store, x=["x", "y"]), y, atol=1e-4)
    with pytest.raises(fst.SchemaError, match=r"x\[1\] holds nan in row 2,999"):
        fst.sklearn.fit(Ridge(), store, x=["y", np.r_[y[1:], np.nan]], y=y)


def test_a_probe_of_neighbours_on_the_workers_equals_one_here(cluster, store):
    parts = store.split([0.8, 0.2])
    here = fst.sklearn.probe(*parts, model="knn")
    with Client(cluster):
        assert fst.sklearn.probe(*parts, model="knn").equals(here)


def test_fewer_rows_than_workers(client, store):
    evals = [(store.take([0]), "one")]
    booster = fst.xgboost.train(PARAMS, store, evals=evals, num_boost_round=1, client=client)
    assert booster.num_boosted_rounds() == 1


@pytest.mark.timeout(90)
def test_bad_rows_on_one_worker_are_named(client, store, tmp_path):
    x = store["x"][:]
    x[2900, 1] = np.inf
    with pytest.raises(fst.SchemaError, match="inf in row 2,900"):
        fst.xgboost.train(
            PARAMS, da.from_array(x, (500, -1)), y=store["code"], client=client, cache_dir=tmp_path
        )
    assert not list(tmp_path.iterdir())
    assert fst.xgboost.train(PARAMS, store, num_boost_round=1, client=client).num_features() == 12


@pytest.mark.timeout(90)
def test_ctrl_c_stops_the_workers_too(client, store, tmp_path):
    caller = os.getpid()

    class Press(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 1 and xgb.collective.get_rank() == 0:
                os.kill(caller, signal.SIGINT)

    options = {"callbacks": [Press()], "client": client, "cache_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fst.xgboost.train(PARAMS, store, num_boost_round=10**6, **options)
    wait_until(lambda: not any(client.processing().values()) and not list(tmp_path.iterdir()))


@pytest.mark.timeout(120)
def test_a_killed_worker_is_an_error_and_not_a_hang(client, store, tmp_path):
    class Kill(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 2 and xgb.collective.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return False

    pids = worker_pids(client)
    with pytest.raises(fst.FeatureStoreError, match="worker") as caught:
        fst.xgboost.train(
            PARAMS, store, num_boost_round=50, callbacks=[Kill()], client=client, cache_dir=tmp_path
        )
    assert isinstance(caught.value, RuntimeError)

    # The cluster is usable again, and the dead worker's cache does not stay.
    wait_until(lambda: len(client.nthreads()) == 2, 60)
    assert len(worker_pids(client) - pids) == 1
    booster = fst.xgboost.train(PARAMS, store, num_boost_round=1, client=client, cache_dir=tmp_path)
    assert booster.num_boosted_rounds() == 1
    assert not list(tmp_path.iterdir())
