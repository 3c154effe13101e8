import tracemalloc
import warnings

import dask
import numpy as np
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
    store = fst.write(path, {"x": x})
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=False, protocol="tcp://", **options):
        assert_describes(store["x"].describe(memory="64KB"), x)


def test_text_and_complex_numbers_are_refused(path):
    store = fst.write(path, {"name": ["a"], "z": [1j]})
    for name in store.columns:
        with pytest.raises(TypeError, match=f"needs real numbers.*{name!r}"):
            store[name].describe()


@pytest.mark.parametrize(("dtype", "width"), [("f2", 512), ("u1", 4), ("f4", 16_384)])
def test_describe_and_nearest_keep_to_the_budget(path, rng, dtype, width):
    block = (rng.random(((1 << 20) // width, width)) * 200).astype(dtype)
    store = fst.write(path, {"x": block})
    column = fst.concat([store] * (4 if width == 4 else 24))["x"]
    store.take([0])["x"].describe()
    store.take([0])["x"].nearest(block[:3])
    for call in (
        lambda: column.describe(memory="12MB"),
        lambda: column.nearest(block[0], memory="12MB"),
        lambda: column.nearest(block[:12], metric="l2", memory="12MB"),
    ):
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 12 << 20
