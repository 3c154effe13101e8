import threading
import time
import tracemalloc
from concurrent.futures import CancelledError
from contextlib import suppress

import numpy as np
import pytest
from oracles import our_threads
from search.brute_force import distances_to

import featurestore as fst
from featurestore._base.threads import check_stopped
from featurestore._search import exact

METRICS = pytest.mark.parametrize("metric", ["cosine", "l2"])


def assert_exact(column, x, queries, k, metric, **options):
    indices, distances = column.nearest(queries, k=k, metric=metric, **options)
    assert indices.shape == distances.shape == (len(queries), min(k, len(x)))
    for query, found, reported in zip(queries, indices, distances, strict=True):
        true = distances_to(x, query, metric)
        close = {"rtol": 1e-6, "atol": 2e-18 if metric == "cosine" else 0}
        np.testing.assert_allclose(reported, np.sort(true)[:k], **close)
        np.testing.assert_allclose(reported, true[found], **close)
        assert len(set(found)) == len(found)


@pytest.mark.parametrize("metric", ["cosine", "l2", "dot"])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("f4", 1, 0),
        ("f2", 1, 0),
        ("f2", 5000, 30_000),
        ("f2", 1e-6, 0),
        ("f4", 1, 1e5),
        ("f8", 1, 1e6),
        ("f4", 1e25, 0),
        ("f4", 1e-25, 0),
        ("f4", 1e-42, 0),
        ("i8", 1e3, 1e9),
        ("u1", 20, 128),
    ],
)
def test_it_agrees_with_numpy(path, rng, metric, dtype, scale, offset):
    x = (rng.normal(size=(1500, 24)) * scale + offset).astype(dtype)
    queries = np.concatenate([x[[1, 1400]], np.zeros_like(x[:1]), x[20:30]])
    x[[3, 700]] = 0
    if x.dtype.kind == "f":
        x[0, 5], x[900], x[901, 2], x[902, 0] = np.nan, np.nan, np.inf, -np.inf
    column = fst.write(path, {"x": x}, chunk_size=1024)["x"]
    assert_exact(column, x, queries, 7, metric, memory="256KB")
    assert_exact(column, x, queries[3:], 7, metric)
    assert_exact(column, x, queries[:1], 1, metric, memory="64KB")
    assert_exact(column, x, queries[1:3], 2000, metric, memory="256KB")
    assert not our_threads()


@METRICS
def test_near_duplicates_are_told_apart(path, rng, metric):
    x = (rng.normal(size=300) + 1e-5 * rng.normal(size=(800, 300))).astype("f4")
    assert_exact(fst.write(path, {"x": x})["x"], x, x[:300:100], 10, metric, memory="1MB")


@METRICS
def test_more_queries_than_one_group(path, rng, metric):
    x = rng.normal(size=(300, 5)).astype("f4")
    assert_exact(fst.write(path, {"x": x})["x"], x, rng.normal(size=(600, 5)), 3, metric)


@METRICS
def test_ties_come_in_view_order(path, rng, metric):
    x = rng.normal(size=(50, 8)).astype("f4")
    rows = rng.integers(0, 50, 2000)
    column = fst.write(path, {"x": x}).take(rows)["x"]
    indices, distances = column.nearest(x[9], k=20, metric=metric, memory="64KB")
    assert indices.tolist() == np.flatnonzero(rows == 9)[:20].tolist()
    assert not distances.any()


def test_the_forms_of_a_query(path, rng):
    import torch

    x = rng.normal(size=(40, 2, 3)).astype("f4")
    store = fst.write(path, {"x": x, "y": np.arange(40)})
    column = store["x"]
    for one in (x[5], x[5].ravel(), x[5].tolist(), torch.tensor(x[5], requires_grad=True)):
        assert column.nearest(one, k=1)[0].tolist() == [5]
    for many in (x[5:7], x[5:7].reshape(2, 6), list(x[5:7]), store.take([5, 6])["x"]):
        assert column.nearest(many, k=1)[0].tolist() == [[5], [6]]
    assert store["y"].nearest(6.9, k=3, metric="l2")[0].tolist() == [7, 6, 8]
    assert column.nearest(x[:0])[0].shape == (0, 10)
    assert store.take([])["x"].nearest(x[:2])[1].shape == (2, 0)


def test_ragged_rows_are_compared_by_their_means(path, rng):
    clips = [rng.normal(size=(i % 6, 4)) for i in range(120)]
    means = np.array([clip.mean(0) if len(clip) else [np.nan] * 4 for clip in clips])
    column = fst.write(path, {"x": clips}, ragged=["x"])["x"]
    expected = np.argsort(distances_to(means, means[9], "cosine"), kind="stable").tolist()
    assert column.nearest(clips[9], k=120, memory="32KB")[0].tolist() == expected
    assert column.nearest(means[9], k=5)[0].tolist() == expected[:5]
    assert column.nearest([clips[9], clips[1]], k=1)[0].tolist() == [[9], [1]]
    with pytest.raises(ValueError, match="query 0 is empty"):
        column.nearest(clips[0])


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        (np.ones(5), {}, r"shape \(3,\), but the query has shape \(5,\)"),
        (2, {}, r"the query has shape \(\)"),
        ([[1, 2, 3], [1, np.nan, 3]], {}, "query 1 .* NaN"),
        (["a", "b", "c"], {}, "not real numbers"),
        (None, {}, "the query"),
        (np.ones(3), {"k": 0}, "k must be at least 1"),
        (np.ones(3), {"metric": "l1"}, "'cosine', 'l2', 'dot'"),
    ],
)
def test_bad_arguments(path, query, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.write(path, {"x": np.ones((4, 3))})["x"].nearest(query, **options)


def test_many_queries_on_narrow_rows_stay_within_memory(path, rng):
    x = rng.normal(size=(12_000, 4)).astype("f4")
    column = fst.write(path, {"x": x})["x"]
    tracemalloc.start()
    try:
        indices = column.nearest(x[:3000], metric="l2", memory="16MB")[0]
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert indices[:, 0].tolist() == [*range(3000)]


def test_a_search_that_is_cut_short_does_not_finish_its_windows(path, rng, monkeypatch):
    column = fst.write(path, {"x": rng.normal(size=(40_000, 64)).astype("f4")})["x"]
    screen, begun, ended = exact.Search.screen, threading.Event(), []

    def interrupted(self, rows, start):
        if not start:
            begun.wait(30)
            raise KeyboardInterrupt
        begun.set()
        # Until the caller has heard of it, which takes however long it takes.
        with suppress(CancelledError):
            for _ in range(3000):
                check_stopped()
                time.sleep(0.01)
        ended.append(screen(self, rows, start))

    monkeypatch.setenv("FEATURESTORE_THREADS", "2")
    monkeypatch.setattr(exact.Search, "screen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        column.nearest(column[:3])
    assert begun.is_set()
    assert not ended
    assert not our_threads()
