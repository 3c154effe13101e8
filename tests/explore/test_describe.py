import shutil
import tracemalloc
import warnings

import dask
import numpy as np
import pandas as pd
import pytest
from oracles import our_threads

import featurestore as fst


def assert_describes(frame, values):
    values = np.asarray(values).astype(np.longdouble).reshape(len(values), -1)
    finite = np.where(np.isfinite(values), values, np.nan)
    assert list(frame.columns) == ["mean", "std", "min", "max", "zeros", "missing"]
    with warnings.catch_warnings(action="ignore"):
        for name in ("mean", "std", "min", "max"):
            expected = getattr(np, f"nan{name}")(finite, axis=0).astype("f8")
            np.testing.assert_allclose(frame[name], expected, rtol=1e-9, atol=1e-13, err_msg=name)
    np.testing.assert_array_equal(frame["zeros"], (values == 0).sum(0))
    np.testing.assert_array_equal(frame["missing"], np.isnan(finite).sum(0))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("f4", 1, 0),
        ("f2", 3000, 40_000),
        ("f4", 1, 1e6),
        ("f8", 1e-3, 1e9),
        ("i8", 100, 1e14),
        ("u1", 20, 128),
        ("?", 1, 0),
    ],
)
@pytest.mark.parametrize("memory", ["64KB", "256MB"])
def test_it_agrees_with_numpy(path, rng, dtype, scale, offset, memory):
    x = rng.normal(size=(3000, 6)) * scale + offset
    x = x > 0 if dtype == "?" else x.astype(dtype)
    x[:, 0], x[:, 1] = 0, x[0, 1]
    if x.dtype.kind == "f":
        x[:1500, 2], x[:, 3], x[5, 4], x[2900, 4] = np.nan, np.nan, np.inf, -np.inf
    frame = fst.write(path, {"x": x}, chunk_size=1024)["x"].describe(memory=memory)
    assert_describes(frame, x)
    assert frame.query("std == 0").index.tolist() == [0, 1]
    assert not our_threads()


def test_views_shapes_and_ragged_rows(path, rng):
    x, clips = rng.normal(size=(200, 2, 3)), [rng.normal(size=(i % 9, 4)) for i in range(200)]
    store = fst.write(path, {"x": x, "y": x[:, 0, 0], "clip": clips}, ragged=["clip"])
    rows = rng.integers(0, 400, 150)
    view = fst.concat([store, store]).take(rows)
    assert_describes(view["x"].describe(memory="4KB"), x[rows % 200])
    assert view["x"].describe().loc[(1, 2), "max"] == x[rows % 200, 1, 2].max()
    assert_describes(view["y"].describe(), x[rows % 200, 0, 0])
    frames = np.concatenate([clips[row % 200] for row in rows])
    assert_describes(view["clip"].describe(memory="4KB"), frames)
    for empty in (store.take([])["x"].describe(), store.take([0])["clip"].describe()):
        assert empty["mean"].isna().all() and not empty["missing"].any()


def test_it_runs_on_the_users_scheduler(path, rng):
    x, graphs = rng.normal(size=(2000, 4)), []

    def scheduler(graph, keys):
        graphs.append(graph)
        return dask.get(graph, keys)

    store = fst.write(path, {"x": x})
    with dask.config.set(scheduler=scheduler):
        assert_describes(store["x"].describe(memory="64KB"), x)
    assert len(graphs) == 1


def test_it_runs_on_a_cluster(path, rng):
    from distributed import Client

    x = rng.normal(size=(2000, 4))
    y = rng.integers(0, 3, len(x))
    store = fst.write(path, {"x": x, "y": y})
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=False, protocol="tcp://", **options):
        assert_describes(store["x"].describe(memory="64KB"), x)
        assert_describes_by(store["x"].describe(by="y", memory="64KB"), x, y)
        indices, _ = store["x"].top(7, memory="64KB")
    np.testing.assert_array_equal(indices, np.argsort(-x.T)[:, :7])


def test_text_and_complex_numbers_are_refused(path):
    store = fst.write(path, {"name": ["a"], "z": [1j]})
    for name in store.columns:
        with pytest.raises(TypeError, match=f"needs real numbers.*{name!r}"):
            store[name].describe()


@pytest.mark.parametrize(("dtype", "width"), [("f2", 512), ("u1", 4), ("f4", 16_384)])
def test_describe_and_nearest_keep_to_the_budget(path, rng, dtype, width):
    block = (rng.random(((1 << 20) // width, width)) * 200).astype(dtype)
    store = fst.write(path, {"x": block, "y": rng.integers(0, 3, len(block))})
    column = fst.concat([store] * (4 if width == 4 else 24))["x"]
    store.take([0])["x"].describe()
    store.take([0])["x"].top()
    store.take([0])["x"].nearest(block[:3])
    for call in (
        lambda: column.describe(memory="12MB"),
        lambda: column.describe(by="y", memory="12MB"),
        lambda: column.top(memory="12MB"),
        lambda: column.nearest(block[0], memory="12MB"),
        lambda: column.nearest(block[:12], metric="l2", memory="12MB"),
    ):
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 12 << 20


def assert_describes_by(frame, values, labels):
    codes, classes = pd.factorize(np.asarray(labels), sort=True, use_na_sentinel=False)
    width = len(frame) // len(classes)
    found = frame.index.get_level_values(0)[::width]
    assert len(found) == len(classes)
    assert ((found == classes) | (pd.isna(found) & pd.isna(classes))).all()
    for code in range(len(classes)):
        assert_describes(frame.iloc[code * width : (code + 1) * width], values[codes == code])


LABELS = {
    "integers beyond float64": lambda codes: codes + 2**60,
    "text": lambda codes: np.array(["", "owl", "猫", "cat", "nan", "Cat"], object)[codes],
    "NaN": lambda codes: np.array([0.5, np.nan, -1, 0, 3, np.inf], "f2")[codes],
    "NaT": lambda codes: np.array([5, "NaT", 1, 2, 3, 4], "M8[s]")[codes],
    "bool": lambda codes: codes > 2,
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("memory", ["64KB", "256MB"])
def test_each_class_agrees_with_numpy(path, rng, kind, memory):
    x = rng.normal(size=(1500, 2, 3)) * 1e-3 + 1e9
    x[:700, 0, 0], x[5, 0, 1], x[::3, 1, 1] = np.nan, np.inf, 0
    y = LABELS[kind](np.minimum(rng.geometric(0.5, len(x)) - 1, 5))
    frame = fst.write(path, {"x": x, "y": y}, chunk_size=1024)["x"].describe(by="y", memory=memory)
    assert frame.index.names == ["y", "x_1", "x_2"]
    assert_describes_by(frame, x, y.astype("f4") if y.dtype == "f2" else y)
    assert not our_threads()


def test_many_classes_agree_with_pandas(path, rng):
    x, y = rng.normal(size=(30_000, 3)).astype("f4"), rng.integers(0, 5000, 30_000)
    frame = fst.write(path, {"x": x, "y": y})["x"].describe(by="y", memory="1MB")
    groups = pd.DataFrame(x.astype("f8")).groupby(y)
    expected = {"mean": groups.mean(), "std": groups.std(ddof=0), "max": groups.max()}
    for name, table in expected.items():
        assert frame[name].unstack().index.equals(table.index)
        np.testing.assert_allclose(frame[name].unstack(), table, atol=1e-12)


def test_classes_of_views_ragged_rows_and_items(path, rng):
    clips, y = [rng.normal(size=(i % 9, 4)) for i in range(200)], rng.integers(0, 4, 200)
    store = fst.write(path, {"clip": clips, "y": y}, ragged=["clip"])
    rows = rng.integers(0, 200, 150)
    view, items = store.take(rows), np.concatenate([clips[row] for row in rows])
    labels = y[rows].repeat(rows % 9)
    for column in (view["clip"], view.explode()["clip"]):
        assert_describes_by(column.describe(by="y", memory="8KB"), items, labels)
    assert_describes_by(view["y"].describe(by="y"), y[rows], y[rows])
    empty = store.take([])["clip"].describe(by="y")
    assert empty.empty and empty.index.names == ["y", "feature"]
    with pytest.raises(ValueError, match="by needs a column with one value in each row"):
        store["y"].describe(by="clip")
    with pytest.raises(KeyError, match="no column 'z'"):
        store["y"].describe(by="z")


@pytest.mark.damages_store
@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [(100_001, 1, "more than 100,000 classes"), (200, 30_000, "186 classes.*larger memory=")],
)
def test_too_many_classes_are_refused_before_a_feature_is_read(path, rows, width, message):
    store = fst.write(path, {"x": np.zeros((rows, width), "u1"), "y": np.arange(rows)})
    shutil.rmtree(path / "x" / "c")
    with pytest.raises(fst.FeatureStoreError, match=message):
        store["x"].describe(by="y")
