import dask
import numpy as np
import pytest
from oracles import our_threads

import featurestore as fst


def assert_top(found, x, k, positions=None):
    # Extended precision holds every int64, and a stable sort puts NaN last and ties in order.
    x = x.reshape(len(x), -1).T
    order = np.argsort(-x.astype(np.longdouble), kind="stable")[:, :k]
    np.testing.assert_array_equal(found[0], order if positions is None else positions[order])
    np.testing.assert_array_equal(found[1], np.take_along_axis(x, order, 1), strict=True)


def awkward(rng, dtype, rows=1500):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        pool = np.array([np.nan, -np.nan, -np.inf, -2, -1e-7, -0.0, 0, 1e-7, 1, np.inf], dtype)
    elif dtype.kind == "b":
        pool = np.array([False, True])
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([low, low + 1, 1, high - 2, high - 1, high], dtype)
    # In each, one value is the best, and it is either common or rarer than k.
    features = []
    for last in range(len(pool)):
        features.append(pool[rng.integers(0, last + 1, rows)])
        features.append(pool[np.where(rng.random(rows) < 0.003, last, max(last - 1, 0))])
    noise = rng.uniform(0, 120, rows)
    trends = [noise, np.sort(noise), np.sort(noise)[::-1]]
    return np.stack([*features, *(trend.astype(dtype) for trend in trends)], 1)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "u8", "?"])
@pytest.mark.parametrize(("k", "memory"), [(1, "1MB"), (10, "128KB"), (10, "256MB"), (400, "1MB")])
def test_it_agrees_with_a_stable_sort(path, rng, dtype, k, memory):
    x = awkward(rng, dtype)
    assert_top(fst.write(path, {"x": x}, chunk_size=1024)["x"].top(k, memory=memory), x, k)


@pytest.mark.parametrize("k", [3, 200])
def test_ties_between_tasks_keep_view_order(path, rng, k):
    x = awkward(rng, "f4")
    with dask.config.set(scheduler=dask.get):
        assert_top(fst.write(path, {"x": x})["x"].top(k, memory="64KB"), x, k)


def test_wide_packed_rows_on_several_threads(path, rng, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_THREADS", "3")
    x = np.zeros((250, 30_000), "f4")
    x[rng.integers(0, 250, 50_000), rng.integers(0, 30_000, 50_000)] = rng.normal(size=50_000)
    assert_top(fst.write(path, {"x": x}, compression="packed")["x"].top(3), x, 3)
    assert not our_threads()


def test_views_shapes_and_few_rows(path, rng):
    x = rng.normal(size=(200, 2, 3))
    store, rows = fst.write(path, {"x": x, "y": x[:, 0, 0]}), rng.integers(0, 400, 150)
    view = fst.concat([store, store]).take(rows)
    assert_top(view["x"].top(memory="8KB"), x[rows % 200], 10)
    assert_top(view["y"].top(4), x[rows % 200, 0, 0], 4)
    assert_top(view["x"].top(10**12), x[rows % 200], 150)
    assert [part.shape for part in store.take([])["x"].top()] == [(6, 0), (6, 0)]


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_ragged_row_counts_by_its_largest_item(path, rng, dtype):
    clips = [(rng.normal(size=(i % 5, 3)) * 50).astype(dtype) for i in range(100)]
    if dtype == "f4":
        clips[1][:], clips[2][0] = np.nan, np.nan
    store = fst.write(path, {"x": clips}, ragged=["x"])
    filled = np.flatnonzero(np.arange(100) % 5)
    largest = np.stack([np.fmax.reduce(clips[row]) for row in filled])
    for k in (4, 100):
        assert_top(store["x"].top(k, memory="4KB"), largest, k, filled)
    assert_top(store.explode()["x"].top(4), np.concatenate(clips), 4)
    assert store.take([0, 5])["x"].top()[0].shape == (3, 0)


def test_refusals(path, monkeypatch):
    store = fst.write(path, {"x": np.ones((100, 100)), "name": ["a"] * 100})
    with pytest.raises(TypeError, match=r"top needs real numbers.*'name'"):
        store["name"].top()
    for k in (0, -1, 2.5):
        with pytest.raises(ValueError, match="k must be"):
            store["x"].top(k)
    monkeypatch.setattr("featurestore._explore.stats.top.machine_memory", lambda: 100_000)
    with pytest.raises(MemoryError, match="smaller k"):
        store["x"].top(100)
