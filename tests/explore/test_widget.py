"""The widget's Python side. `test_jupyterlab.py` clicks it in a browser."""

import numpy as np
import pytest
from oracles import shard_files

import featurestore as fst
from featurestore._explore.widget import explorer as widget


@pytest.fixture
def data(rng):
    return {
        "x": rng.normal(size=(400, 6)),
        "clip": [rng.normal(size=(i % 4, 3)) for i in range(400)],
        "y": [f"<b>{i % 50}</b>" for i in range(400)],
        "weight": rng.random(400),
    }


@pytest.fixture
def store(path, data):
    return fst.write(path, data, ragged=["clip"])


def by_distance(x, row):
    return np.argsort(np.linalg.norm(x - x[row], axis=1))


def test_the_selection_is_the_row_and_its_neighbours(store, data):
    explorer = store.take(slice(100, None)).explore(k=4, metric="l2", sample=50)
    assert isinstance(explorer.selection, fst.Store) and len(explorer.selection) == 0
    explorer.pick(7)
    assert explorer.selection.indices.tolist() == list(100 + by_distance(data["x"][100:], 7)[:5])
    assert explorer.selection.columns == store.columns
    assert "in all 300 rows" in explorer._table.value
    for html in (explorer._table.value, explorer._key.value):
        assert "&lt;b&gt;" in html and "<b>" not in html


def test_a_large_column_is_searched_in_the_sample_until_asked(store, data, monkeypatch):
    monkeypatch.setattr(widget, "_QUICK_BYTES", 100)
    explorer = store.explore(k=4, metric="l2", sample=50)
    plotted = explorer._map.positions
    explorer.pick(plotted[0])
    near = plotted[by_distance(data["x"][plotted], 0)[:5]]
    assert explorer.selection.indices.tolist() == near.tolist()
    assert "a sample of 50 of 400 rows" in explorer._table.value
    explorer._everywhere.value = True
    assert explorer.selection.indices.tolist() == list(by_distance(data["x"], plotted[0])[:5])


def test_the_menus_keep_the_picked_row(store):
    explorer = store.explore(k=3)
    explorer.pick(5)
    colors, version = explorer._scatter.colors, explorer._scatter.version
    explorer._color.value = "weight"
    assert explorer._scatter.colors != colors
    explorer._column.value = "clip"
    assert "100 not finite" in explorer._key.value and len(explorer._scatter.points) == 300
    expected = store["clip"].nearest(store["clip"][5], k=4)[0].tolist()
    assert explorer.selection.indices.tolist() == expected
    explorer._on_mouse(None, {"version": version, "point": 0}, [])
    assert explorer.selection.indices.tolist() == expected
    explorer._metric.value = "l2"
    explorer._column.value = "weight"
    expected = by_distance(store["weight"][:][:, None], 5)[:4].tolist()
    assert explorer.selection.indices.tolist() == expected


def test_no_colour_is_a_choice_like_the_others(store):
    explorer = store.explore()
    explorer._color.index = 0
    assert explorer._color.label == "(none)" and len(set(explorer._scatter.colors)) == 1


def test_a_pick_that_fails_is_raised_and_shown(store):
    explorer = store.explore("clip")
    explorer.pick(1)
    with pytest.raises(fst.FeatureStoreError, match="empty"):
        explorer.pick(4)
    assert "empty" in explorer._table.value and len(explorer.selection) == 0


@pytest.mark.damages_store
def test_an_error_after_a_click_is_shown(store, path):
    explorer = store.explore()
    explorer.pick(0)
    shard_files(path, "x")[0].unlink()
    explorer._on_mouse(None, {"version": explorer._scatter.version, "point": 3}, [])
    assert "CorruptStoreError" in explorer._table.value and len(explorer.selection) == 0


def test_bad_arguments(store):
    for call, message in (
        (lambda: store.select("y").explore(), "column of numbers"),
        (lambda: store.explore("y"), "real numbers"),
        (lambda: store.explore(color="x"), "one value in each row"),
        (lambda: store.take([]).explore(), "needs rows"),
        (lambda: store.explore().pick(400), "out of range"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()
