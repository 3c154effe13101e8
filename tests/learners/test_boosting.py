"""`fst.xgboost`, against xgboost in memory."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from oracles import our_threads, shard_files

import featurestore as fst
from featurestore.xgboost import _budget, _matrix, matrix, predict, train

RNG = np.random.default_rng(0)
CODES = np.sort(RNG.integers(0, 3, 3000))
X = RNG.standard_normal((3000, 8), np.float32)
X[:, :3] += 2 * np.eye(3, dtype=np.float32)[CODES]
X[:, 7] = np.maximum(X[:, 7] - 1, 0)
COLUMNS = {
    "x": X.reshape(-1, 2, 4),
    "y": CODES,
    "name": np.array(["ant", "bée", "cat"])[CODES],
    "value": X[:, 0] * X[:, 1],
    "w": RNG.random(3000, np.float32),
    "query": np.arange(3000) // 70,
}
# One thread: these matrices are too small to share.
BASE = {"max_depth": 3, "nthread": 1}
MULTI = BASE | {"objective": "multi:softprob"}
BINARY = BASE | {"objective": "binary:logistic"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fst.write(tmp_path_factory.mktemp("boosting") / "s.zarr", COLUMNS, chunk_size="2KB")


@pytest.fixture(autouse=True)
def caches(monkeypatch, tmp_path_factory):
    """Several pages for even these few rows; and no test may leave a cache or a thread."""
    folder = tmp_path_factory.mktemp("caches")
    monkeypatch.setattr(_budget, "_BATCH_BYTES", (16 << 10, 16 << 10))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("FEATURESTORE_THREADS", "1")
    monkeypatch.chdir(folder)
    yield folder
    assert not list(folder.iterdir())
    assert not our_threads()


def in_memory(params, x, y, rounds=10, **options):
    data = xgb.QuantileDMatrix(x, y, max_bin=params.get("max_bin"), nthread=1, **options)
    return xgb.train(params, data, rounds)


def test_class_sorted_fashion_mnist(fashion_mnist, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(_budget, "_BATCH_BYTES", (16 << 20, 16 << 20))
    images, labels, test_images, test_labels = fashion_mnist
    order = np.argsort(labels, kind="stable")
    x, y = images[order], labels[order]
    store = fst.write(tmp_path_factory.mktemp("fashion") / "s.zarr", {"x": x, "y": y})
    params = MULTI | {"max_bin": 16, "eta": 0.5}
    booster = train(params, store, num_boost_round=3, memory=x.nbytes // 10)
    expected = in_memory(params | {"num_class": 10}, x, y, 3).inplace_predict(test_images)
    accuracy = (predict(booster, test_images, labels=True) == test_labels).mean()
    assert accuracy > 0.7
    assert accuracy == pytest.approx((expected.argmax(1) == test_labels).mean(), abs=0.01)


@pytest.mark.parametrize("max_bin", [2, 16, 256, 5000])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_of_all_rows_gives_the_model_in_memory(store, max_bin, weighted):
    params = MULTI | {"max_bin": max_bin}
    booster = train(params, store, sample_weight="w" if weighted else None, memory="32KB")
    weight = COLUMNS["w"] if weighted else None
    expected = in_memory(params | {"num_class": 3}, X, CODES, weight=weight)
    assert type(booster) is xgb.Booster
    assert "num_class" not in params
    np.testing.assert_allclose(predict(booster, store), expected.inplace_predict(X), atol=1e-5)


def test_missing_values_and_other_byte_orders():
    x = np.where((CODES[:, None] == 2) & (RNG.random(X.shape) < 0.5), np.nan, X)
    x[:, 4] = np.nan
    expected = in_memory(MULTI | {"num_class": 3}, x, CODES).inplace_predict(x)
    swapped = da.from_array(x.astype(">f8"), (700, 3))
    booster = train(MULTI, swapped, y=CODES.astype(">i4"))
    np.testing.assert_allclose(predict(booster, swapped), expected, atol=1e-5)


def test_a_value_in_one_row_gets_a_bin():
    x = np.zeros((16385, 1))
    x[16383] = 1
    booster = train(BASE | {"eta": 1, "lambda": 0}, x, y=100 * x[:, 0], num_boost_round=1)
    np.testing.assert_allclose(predict(booster, x), 100 * x[:, 0], atol=1e-3)


@pytest.mark.parametrize("common", [0, np.nan, CODES])
def test_rare_values_get_the_bins_that_they_do_in_memory(common):
    x = np.zeros((3000, 2), np.float32)
    x[:, 1] = common
    x[1500:1600, 1] = X[:100, 3]
    y = np.nan_to_num(100 * np.sin(5 * x[:, 1]))
    expected = in_memory(BASE, x, y).inplace_predict(x)
    np.testing.assert_allclose(predict(train(BASE, x, y=y, sketch_rows=10), x), expected, atol=1e-3)


def test_bins_follow_a_few_heavy_rows():
    x, y = X[:, 3:4], np.sin(9 * X[:, 3])
    weights = np.where(abs(x[:, 0] - 1) < 0.02, 1e6, 1)
    y[weights > 1] = 100 * np.sin(300 * x[weights > 1, 0])
    params = BASE | {"max_bin": 32, "max_depth": 6, "eta": 1}
    expected = in_memory(params, x, y, weight=weights).inplace_predict(x)
    found = predict(train(params, x, y=y, sample_weight=weights, sketch_rows=300), x)
    errors = [np.average(abs(each - y), weights=weights) for each in (found, expected)]
    assert errors[0] < errors[1] + 1


@pytest.mark.parametrize("kind", ["long tail", "nearly always missing"])
@pytest.mark.parametrize("max_bin", [4, 256])
def test_values_beyond_the_sample_are_not_predicted_as_missing(kind, max_bin):
    present = np.arange(3000) % 3 > 0 if kind == "long tail" else np.arange(3000) // 3 == 500
    x, y = np.where(present, np.exp(3 * X[:, 3]) + 1, np.nan)[:, None], present * 100.0
    params = BASE | {"max_bin": max_bin}
    booster = train(params, x, y=y, num_boost_round=5, sketch_rows=10)
    expected = in_memory(params, x, y).inplace_predict(x, iteration_range=(0, 5))
    np.testing.assert_allclose(predict(booster, x), expected, atol=1e-3)
    booster = train(params, x, y=y, num_boost_round=5, sketch_rows=10, xgb_model=booster)
    expected = in_memory(params, x, y).inplace_predict(x)
    np.testing.assert_allclose(predict(booster, x), expected, atol=1e-3)


def test_evals_share_the_bins_and_predictions_stop_at_the_best_round(store):
    part, val = store.split([0.7, 0.3])
    x, y, history = X[val.indices], CODES[val.indices], {}
    booster = train(
        MULTI | {"eta": 1},
        part,
        evals=[(part, "train"), ((x, y), "arrays"), (val, "val")],
        num_boost_round=100,
        early_stopping_rounds=3,
        evals_result=history,
        sketch_rows=300,
    )
    assert booster.num_boosted_rounds() == booster.best_iteration + 4 < 100
    assert history["arrays"] == history["val"] != history["train"]
    loss = -np.log(predict(booster, val)[np.arange(len(y)), y]).mean()
    assert loss == pytest.approx(min(history["val"]["mlogloss"]), rel=1e-5)
    np.testing.assert_array_equal(
        predict(booster, val, iteration_range=(0, 0), output_margin=True),
        booster.predict(xgb.DMatrix(x), output_margin=True),
    )
    more = train(MULTI, part, xgb_model=booster, num_boost_round=2)
    np.testing.assert_array_equal(predict(more, val), more.inplace_predict(x))
    assert booster.attr("best_iteration") is not None


def test_string_labels_are_kept_in_the_saved_model(store, tmp_path):
    stop = xgb.callback.EarlyStopping(rounds=2, save_best=True)
    booster = train(MULTI, store, y="name", evals=[(store, "train")], callbacks=[stop])
    booster.save_model(tmp_path / "model.json")
    expected = np.array(["ant", "bée", "cat"])[booster.inplace_predict(X).argmax(1)]
    assert (expected == COLUMNS["name"]).mean() > 0.85
    assert b"featurestore." not in pickle.dumps(booster)
    for loaded in (
        xgb.Booster(model_file=tmp_path / "model.json"),
        pickle.loads(pickle.dumps(booster)),
    ):
        assert predict(loaded, store, labels=True).tolist() == expected.tolist()
    assert predict(booster, store.take([]), labels=True).shape == (0,)


@pytest.mark.parametrize("y", ["y", "name"])
def test_views_that_lack_a_class_agree_on_codes(store, y):
    for absent in range(3):
        view = store.filter(absent != CODES)
        found = predict(train(MULTI, view, y=y, evals=[(store, "all")]), view)
        alone = predict(train(MULTI, view, y=y), view)
        np.testing.assert_array_equal(found, alone)
        assert found.shape[1] == 3
        assert (found.argmax(1) == CODES[absent != CODES]).mean() > 0.9
        for params in (BINARY, MULTI | {"num_class": 2}):
            labels = predict(train(params, view, y=y), view, labels=True)
            assert (labels == view[y][:]).mean() > 0.9


@pytest.mark.parametrize(
    ("params", "labels"),
    [
        (MULTI, [1, 2, 3]),
        (MULTI | {"num_class": 3}, [1, 2, 3]),
        (MULTI | {"num_class": 7}, ["a", "b", "c"]),
        (MULTI, [-1, 0, 2**40]),
        (MULTI, [0.0, 1.0, 2.0]),
        (BASE | {"objective": "multi:softmax"}, [10, 200, 3000]),
        (BINARY, [False, False, True]),
        (BINARY, [-1.0, -1.0, 1.0]),
        (BASE | {"objective": "binary:hinge"}, [0, 0, 1]),
    ],
)
def test_any_labels_come_back_as_they_went_in(params, labels):
    y = np.array(labels)[CODES]
    found = predict(train(params, X, y=y), X, labels=True)
    assert (found == y).mean() > 0.85
    assert type(found.tolist()[0]) is type(labels[0])


def test_several_targets_and_a_custom_objective(store):
    expected = in_memory(BASE, X, X[:, :2]).inplace_predict(X)
    np.testing.assert_allclose(predict(train(BASE, store, y=X[:, :2]), store), expected, atol=1e-4)

    def squared(found, data):
        return found - data.get_label(), np.ones_like(found)

    params = BASE | {"base_score": 0}
    expected = in_memory(params, X, CODES).inplace_predict(X)
    np.testing.assert_allclose(
        predict(train(params, store, obj=squared), store), expected, atol=1e-4
    )


def test_queries_that_straddle_batches_stay_whole(store):
    params, y = BASE | {"objective": "rank:pairwise"}, np.digitize(X[:, 3], [0, 1])
    expected = in_memory(params, X, y, qid=COLUMNS["query"]).inplace_predict(X)
    booster = train(params, store, y=y, qid="query")
    np.testing.assert_allclose(predict(booster, store), expected, atol=1e-4)
    with pytest.raises(fst.SchemaError, match="must lie together"):
        train(params, store.take([0, 100, 1]), qid="query")


def test_continued_training_equals_uninterrupted(store, tmp_path):
    params = MULTI | {"max_bin": 32}
    expected = predict(train(params, store, y="name", num_boost_round=6), store)
    first = train(params, store, y="name", num_boost_round=3)
    first.save_model(tmp_path / "first.ubj")
    for given, model in [({"nthread": 1}, first), (params, tmp_path / "first.ubj")]:
        booster = train(given, store, y="name", num_boost_round=3, xgb_model=model)
        np.testing.assert_allclose(predict(booster, store), expected, atol=1e-5)
    assert first.num_boosted_rounds() == 3
    with pytest.raises(fst.SchemaError, match="'ant', which is not among the model's classes"):
        train({}, store, y="name", xgb_model=train(BINARY, store.filter(CODES > 0), y="name"))


def test_continuing_on_other_rows_sees_the_old_trees_exactly(store):
    params, history = BASE | {"max_bin": 32}, {}
    first = train(params, store.filter(CODES == 0), y="value")
    rest = store.filter(CODES > 0)
    booster = train(
        params, rest, y="value", xgb_model=first, evals=[(rest, "rest")], evals_result=history
    )
    error = np.sqrt(np.mean((predict(booster, rest) - rest["value"][:]) ** 2))
    assert history["rest"]["rmse"][-1] == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize("sketch_rows", [10, 3000, None])
@pytest.mark.parametrize("source", ["array", "frame"])
def test_continuing_keeps_categories_and_names(source, sketch_rows):
    codes = np.arange(3000) * 7 % 40
    x, y = np.stack([codes, CODES], 1), X[codes, 3] + CODES
    if source == "frame":
        frame = pd.DataFrame({"site": pd.Categorical([f"s{n:02}" for n in codes]), "age": CODES})
        data = xgb.DMatrix(frame, y, enable_categorical=True)
    else:
        data = xgb.DMatrix(x, y, feature_types=["c", "q"], enable_categorical=True)
    params = BASE | {"max_bin": 16}
    first = xgb.train(params, data, 2)
    expected = xgb.train(params, data, 10, xgb_model=first).predict(data)
    booster = train(params, x, y=y, xgb_model=first, sketch_rows=sketch_rows)
    np.testing.assert_allclose(booster.predict(data), expected, atol=1e-4)
    np.testing.assert_allclose(predict(booster, x), expected, atol=1e-4)
    if source == "frame" and hasattr(booster, "get_categories"):
        frame["site"] = frame["site"].cat.reorder_categories(frame["site"].cat.categories[::-1])
        np.testing.assert_allclose(booster.inplace_predict(frame), expected, atol=1e-4)


@pytest.mark.skipif(not hasattr(xgb.Booster, "get_categories"), reason="it stores no categories")
def test_numbers_as_categories_could_be_codes_and_are_refused():
    def go_on(column):
        data = xgb.DMatrix(column.to_frame("site"), X[:, 0], enable_categorical=True)
        return train(BASE, CODES[:, None], y=X[:, 0], xgb_model=xgb.train(BASE, data, 1))

    column = pd.Series(CODES + 1, dtype="category")
    with pytest.raises(fst.FeatureStoreError, match=r"cat\.codes"):
        go_on(column)
    assert go_on(column.cat.codes.astype("category")).num_boosted_rounds() == 11


def test_matrix_serves_xgboosts_own_api(store, tmp_path):
    part, val, history = store.filter(CODES != 1), store.filter(CODES > 0), {}
    with (
        matrix(part, y="name", max_bin=32, cache_dir=tmp_path / "new") as dtrain,
        matrix(val, y="name", ref=dtrain) as dval,
    ):
        assert isinstance(dtrain, xgb.ExtMemQuantileDMatrix)
        assert any(file.stat().st_size for file in tmp_path.rglob("cache*"))
        np.testing.assert_array_equal(dtrain.get_label(), CODES[CODES != 1])
        np.testing.assert_array_equal(dval.get_label(), CODES[CODES > 0])
        params = MULTI | {"num_class": 3, "max_bin": 32}
        booster = xgb.train(params, dtrain, evals=[(dval, "val")], evals_result=history)
        np.testing.assert_array_equal(booster.predict(dval), predict(booster, val))
    assert not list((tmp_path / "new").iterdir())
    with pytest.raises(fst.FeatureStoreError, match="inside its `with` block"):
        dtrain.num_row()
    with matrix(store, y=None, sketch_rows=None) as unlabelled:
        assert (unlabelled.num_row(), len(unlabelled.get_label())) == (3000, 0)


def test_default_options_take_a_few_thousand_features_but_not_any_number():
    x = RNG.standard_normal((300, 2048), np.float32)
    assert fst.xgboost.train({}, x, y=x[:, 0], num_boost_round=1).num_boosted_rounds() == 1
    with pytest.raises(MemoryError, match="max_depth"):
        fst.xgboost.train({"max_depth": 12, "nthread": 256}, x, y=x[:, 0])


def test_histograms_that_cannot_fit_are_refused_with_advice_that_works(monkeypatch):
    monkeypatch.setattr(_budget, "_BATCH_BYTES", (16 << 20, 16 << 20))
    x = RNG.standard_normal((300, 2500), np.float32)
    options, params = {"y": x[:, 0], "num_boost_round": 0, "memory": "256MB"}, {"nthread": 1}
    with pytest.raises(MemoryError, match=r"2,500 features.*fst\.sklearn\.pca") as caught:
        train(params, x, **options)
    assert isinstance(caught.value, fst.FeatureStoreError)
    advice = re.search(r"memory='(\w+)'.*max_bin=(\d+).*max_depth=(\d+)", str(caught.value))
    capped = train(params, x, **options | {"memory": advice[1]})
    assert 0 < int(re.search(r'"max_cached_hist_node":"(\d+)', capped.save_config())[1]) < 63
    train(params | {"max_bin": int(advice[2])}, x, **options)
    train(params | {"max_depth": int(advice[3])}, x, **options)


def test_capping_the_histogram_cache_leaves_the_model_alone(store, monkeypatch):
    params = MULTI | {"max_depth": 6}
    expected = predict(train(params, store), store)
    monkeypatch.setattr(_budget.Footprint, "cached_nodes", lambda *_: 2)
    np.testing.assert_allclose(predict(train(params, store), store), expected, atol=1e-6)


@pytest.mark.parametrize("missing", [False, True])
def test_the_disk_estimate_is_near_the_cache_and_is_checked(store, caches, monkeypatch, missing):
    x, params = np.where((X > 3) & missing, np.nan, X), MULTI | {"max_bin": 16}
    with matrix(store, x=x, max_bin=16):
        size = sum(file.stat().st_size for file in caches.rglob("cache*"))
    usage = shutil.disk_usage(caches)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(1.5 * size)))
    train(params, store, x=x, num_boost_round=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.7 * size)))
    with pytest.raises(OSError, match="cache_dir="):
        train(params, store, x=x)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (BASE, {}, "looks like class labels"),
        (BASE | {"objective": "reg:squarederror"}, {"y": "name"}, "looks like class labels"),
        (BINARY, {}, r"3 classes \(0, 1, 2\), but the parameters allow 2"),
        (MULTI, {"y": "value"}, "no class label"),
        (MULTI, {"y": "x"}, "one label"),
        (MULTI, {"y": None}, "needs a target"),
        (MULTI, {"x": "name"}, "strings"),
        (MULTI, {"x": np.where(np.arange(3000)[:, None] == 2500, -np.inf, X)}, "-inf in row 2,500"),
        (MULTI, {"x": X.astype(np.float64) * 1e300}, "in row 0"),
        (BASE, {"y": np.where(np.arange(3000) == 999, np.nan, 1)}, "nan in row 999"),
        (MULTI, {"sample_weight": -COLUMNS["w"]}, "sample_weight holds -"),
        (MULTI, {"sample_weight": np.zeros(3000)}, "weight zero"),
        (MULTI, {"y": np.where(CODES == 1, "", COLUMNS["name"])}, "missing label"),
        (BINARY, {"y": np.where(CODES > 0, "", COLUMNS["name"])}, "missing label"),
        (MULTI, {"y": np.full(3000, "")}, "missing label"),
        (MULTI, {"early_stopping_rounds": 2}, "evals="),
        (MULTI, {"evals": (X, "val")}, "list of"),
        (MULTI, {"evals": [((X[:, :3], CODES), "val")]}, "3 features"),
        (MULTI, {"xgb_model": "absent.json"}, "not a file"),
        (MULTI, {"client": "cluster"}, "distributed.Client"),
        (MULTI, {"cache_dir": __file__}, "cache_dir"),
        (MULTI | {"tree_method": "exact"}, {}, "hist"),
        (MULTI | {"n_estimators": 5}, {}, "num_boost_round"),
        (MULTI | {"eta": -1}, {}, "xgboost failed.*learning_rate"),
        (MULTI | {"max_depth": "deep"}, {}, "max_depth"),
        ({"objective": "rank:ndcg"}, {}, "qid="),
        (xgb.XGBClassifier, {}, "dict"),
    ],
)
def test_refusals(store, params, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        train(params, store, **options)


def test_rows_without_a_label_outside_the_view_make_no_class(path):
    store = fst.write(path, {"x": X, "y": np.where(CODES == 1, "", COLUMNS["name"])})
    assert predict(train(MULTI, store.filter(CODES != 1), num_boost_round=1), X).shape == (3000, 2)


def test_named_features_in_another_order_are_refused(path):
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    store = fst.write(path, {"x": frame, "y": X[:, 0]})
    other = fst.write(path.with_name("other.zarr"), {"x": frame[["b", "a"]], "y": X[:, 0]})
    booster = train(BASE, store, num_boost_round=1)
    np.testing.assert_array_equal(predict(booster, store), booster.inplace_predict(X[:, :2]))
    with matrix(store) as ref:
        for call in (
            lambda: predict(booster, other),
            lambda: train(BASE, other, xgb_model=booster),
            lambda: train(BASE, store, evals=[(other, "other")]),
            matrix(other, ref=ref).__enter__,
        ):
            with pytest.raises(fst.SchemaError, match="another order"):
                call()


def test_predict_refusals(store):
    booster = train(BASE, store, y="value")
    with pytest.raises(fst.FeatureStoreError, match="needs a classifier"):
        predict(booster, store, labels=True)
    with pytest.raises(fst.SchemaError, match="1 features"):
        predict(booster, store, x="w")


@pytest.mark.damages_store
def test_damage_during_a_pass_is_an_error_and_not_the_end_of_the_data(path, small_shards):
    store = fst.write(path, {"x": X[:1000], "y": CODES[::3]}, chunk_size=256)
    shard_files(path, "x")[-2].write_bytes(b"")
    with pytest.raises(fst.CorruptStoreError):
        train(MULTI, store, sketch_rows=None, memory="32KB")


def test_ctrl_c_while_binning_stops_it(store, monkeypatch):
    reset = _matrix._Batches.reset

    def interrupted(self):
        if self._done:
            os.kill(os.getpid(), signal.SIGINT)
        reset(self)

    monkeypatch.setattr(_matrix._Batches, "reset", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(MULTI, store)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_cache_of_a_killed_process_goes_and_a_live_one_stays(store, tmp_path):
    code = (
        "import os, sys, numpy as np, featurestore as fst\n"
        "with fst.xgboost.matrix(np.eye(9), y=None, cache_dir=sys.argv[1]): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (stale,) = tmp_path.iterdir()
    with matrix(store, cache_dir=tmp_path) as live:
        assert not stale.exists()
        train(MULTI, store, cache_dir=tmp_path)
        assert xgb.train(BASE, live, 2).num_boosted_rounds() == 2
    assert not list(tmp_path.iterdir())
