"""The widget's map of all rows, its legend and its table, without a browser."""

import html
import io
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ipywidgets.embed import dependency_state
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

import featurestore as fst
from featurestore._explore.plots import colors
from featurestore._explore.stats import embedding
from featurestore._explore.widget import explorer as widget
from featurestore._explore.widget import neighbors

ROWS = 600
EVERYWHERE = [[-99, -99], [99, -99], [99, 99], [-99, 99]]


@pytest.fixture(autouse=True)
def small_fit(monkeypatch):
    monkeypatch.setattr(embedding, "_FITTED_ROWS", 200)


@pytest.fixture
def x(rng):
    return rng.normal(size=(ROWS, 12)) * np.r_[30, 10, np.ones(10)]


@pytest.fixture
def store(path, x):
    return fst.write(path, {"x": x, "y": [f"c{i % 40:02}" for i in range(ROWS)]})


@pytest.fixture
def audit(rng):
    table = {"duplicate_of": -1, "leak": -1, "outlier": rng.random(ROWS), "doubt": rng.random(ROWS)}
    table = pd.DataFrame(table | {"suggested": "c07"}).rename_axis("position")
    table.loc[[30, 90], "duplicate_of"] = 0, 4
    table.loc[5, "doubt"] = np.nan
    return table


def by_position(explorer, values):
    return np.asarray(values)[np.argsort(explorer._map.positions)]


def shades(explorer):
    return by_position(explorer, list(explorer._scatter.colors))


def lasso(explorer, corners):
    content = {"version": explorer._scatter.version, "tool": "lasso", "corners": corners}
    explorer._on_mouse(None, content, [])


def table(explorer):
    """Return the text of each of the table's columns."""
    rows = re.findall(r"<tr.*?</tr>", explorer._table.value, re.S)
    cells = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.S) for row in rows]
    texts = [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]
    return {title: list(column) for title, *column in zip(*texts, strict=True)}


def assert_same_map(found, expected):
    for ours, theirs in zip(found.T, expected.T, strict=True):
        assert abs(np.corrcoef(ours, theirs)[0, 1]) > 0.9999


@pytest.mark.parametrize(("dtype", "offset"), [("f2", 0), ("f4", 3), ("f4", 1e6), ("f8", 1e12)])
@pytest.mark.parametrize("reducer", [None, PCA(2, svd_solver="full")])
def test_every_finite_row_is_projected_as_the_sample_is(path, x, dtype, offset, reducer):
    x = (x + offset).astype(dtype)
    x[3::50, 5], x[9, 0] = np.nan, np.inf
    view, x = fst.write(path, {"x": x}).take(slice(None, None, -1)), x[::-1].astype("f8") - offset
    explorer = view.explore(sample=None, reducer=reducer, memory="64KB")
    found, finite = explorer._map, np.isfinite(x).all(1)
    assert sorted(found.positions) == np.flatnonzero(finite).tolist()
    assert "600 rows, fitted to" in explorer._key.value and "13 not finite" in explorer._key.value
    assert_same_map(found.points, PCA(2).fit(x[found.sample]).transform(x[found.positions]))


def test_ragged_and_exploded_rows(path, rng):
    clips = [rng.normal(size=(i % 4, 2)) for i in range(ROWS)]
    store = fst.write(path, {"clip": clips, "y": np.arange(ROWS) % 3}, ragged="clip")
    explorer = store.explore(sample=None, reducer=lambda rows: rows)
    means = np.array([clip.mean(0) for clip in clips if len(clip)])
    assert_same_map(by_position(explorer, explorer._scatter.points), means)

    items = store.filter(np.arange(ROWS) % 3 > 0).explode()
    explorer = items.explore(sample=None, reducer=lambda rows: rows, metric="l2", k=2)
    assert_same_map(by_position(explorer, explorer._scatter.points), items["clip"][:])
    assert shades(explorer).tolist() == items["y"][:].tolist()
    explorer._color.value = "row"
    explorer.pick(11)
    expected = items["clip"].nearest(items["clip"][11], k=3, metric="l2")[0]
    assert table(explorer)["position"] == list(map(str, items["position"][expected]))


def test_the_pass_stays_within_memory(path, rng):
    store = fst.concat([fst.write(path, {"x": rng.random((2000, 512), "f4")})] * 25)
    store.take(slice(300)).explore(sample=None)
    tracemalloc.start()
    store.explore(sample=None, memory="8MB")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < (1 << 20) + 25 * len(store) and peak < (8 << 20) + 40 * len(store)


def test_a_reducer_must_be_able_to_place_other_rows(store, monkeypatch):
    tsne = TSNE(perplexity=5, max_iter=250, method="exact")
    with pytest.raises(fst.FeatureStoreError, match=r"TSNE cannot place.*sample= a number"):
        store.explore(sample=None, reducer=tsne)
    with pytest.raises(fst.FeatureStoreError, match="elsewhere"):
        store.explore(sample=None, reducer=lambda rows: rows.argsort(0).argsort(0))
    with pytest.raises(fst.FeatureStoreError, match="NaN or infinity for every row"):
        store.explore(reducer=lambda rows: rows * np.nan)
    assert len(store.take(slice(20)).explore(sample=None, reducer=tsne)._scatter.points) == 20
    monkeypatch.setattr(embedding, "_MOST_POINTS", 500)
    with pytest.raises(fst.FeatureStoreError, match="at most 500 points"):
        store.explore(sample=None)


def test_a_saved_notebook_holds_a_sample_of_the_points(path, rng):
    explorer = fst.write(path, {"x": rng.random((200_000, 2), "f4")}).explore(sample=None)
    sent = []
    explorer._scatter.send = lambda content, buffers: sent.append(buffers[0].nbytes)
    lasso(explorer, EVERYWHERE)
    assert len(explorer.selection) == 200_000 and "1 to 25 of 200,000" in explorer._table.value
    assert len(json.dumps(dependency_state(explorer))) < 350_000 and not sent
    explorer._scatter._on_request(None, {"attach": True}, [])
    assert sent == [8 * 200_000, 200_000]
    explorer.close()
    assert explorer._scatter.comm is None


def test_a_lasso_takes_the_shown_rows_inside_it(store):
    explorer = store.explore(sample=None)
    across, up = by_position(explorer, explorer._scatter.points).T
    inside = (across > -0.1) & (up > -0.1) & (across + up < 0.4)
    lasso(explorer, [[-0.1, -0.1], [0.5, -0.1], [-0.1, 0.5]])
    rows = np.flatnonzero(inside).tolist()
    assert explorer.selection.indices.tolist() == explorer.positions.tolist() == rows
    explorer._on_action("page", "1")
    assert table(explorer)["row"] == list(map(str, rows[25:50]))

    y = np.arange(ROWS) % 40
    for action, value, shift, shown in (
        ("class", "3", False, y == 3),
        ("class", "5", False, (y == 3) | (y == 5)),
        ("all", "", False, y >= 0),
        ("class", "5", True, y != 5),
    ):
        explorer._on_action(action, value, shift)
        assert (shades(explorer) < 255).tolist() == shown.tolist()
        assert explorer.positions.tolist() == rows
        lasso(explorer, [[-0.1, -0.1], [0.5, -0.1], [-0.1, 0.5]])
        assert explorer.positions.tolist() == (rows := np.flatnonzero(inside & shown).tolist())
    explorer._on_action("clear", "")
    assert len(explorer.selection) == 0


@pytest.mark.parametrize("sample", [10, None])
def test_the_legend_counts_the_view_and_finds_any_class(store, sample, monkeypatch):
    explorer = store.take(slice(5, None)).explore(sample=sample)
    assert "40 classes" in explorer._key.value and "c01" not in explorer._key.value
    explorer._on_action("find", "C01")
    assert re.findall(r"<bdi>(.*?)</bdi> <small.*?>(\d+)", explorer._key.value) == [("c01", "14")]
    monkeypatch.setattr(colors, "_MOST_CLASSES", 30)
    assert "too many classes" in store.explore(sample=sample)._key.value


def test_an_audit_colours_the_map_and_joins_the_table(store, audit):
    explorer = store.explore(sample=None, color=audit.sort_values("doubt"))
    assert [name for name, _ in explorer._color.options] == ["(none)", "y", *audit.columns]
    assert explorer._color.value == "doubt" and "1 unknown" in explorer._key.value
    heights = np.array([style[1] for style in explorer._scatter.saved["colors"]["styles"]])
    order = np.argsort(audit["doubt"].fillna(-1).to_numpy())
    assert (np.diff(heights[shades(explorer)][order]) >= 0).all() and heights.max() == 1

    explorer._on_action("from", "225")
    explorer._on_action("select", "")
    low, high = audit["doubt"].min(), audit["doubt"].max()
    top = audit[audit["doubt"] >= round(low + 0.9 * (high - low), 3)]
    assert explorer.positions.tolist() == top.sort_values("doubt").index[::-1].tolist()
    assert table(explorer)["row"] == list(map(str, top.nlargest(25, "doubt").index))

    explorer._color.value = "duplicate_of"
    assert np.flatnonzero(shades(explorer)).tolist() == [30, 90]
    lasso(explorer, EVERYWHERE)
    assert table(explorer)["duplicate_of"][:3] == ["0", "4", ""]
    explorer._color.value = "suggested"
    assert set(shades(explorer)) == {7}


def test_given_colours_are_checked_and_keep_their_own_name(store, audit):
    explorer = store.explore(color=pd.Series(np.arange(ROWS), name="y"))
    assert explorer._color.value == "y (given)" and "600 classes" in explorer._key.value
    explorer._on_action("switch", "")
    assert 'value="599"' in explorer._key.value
    assert "3 classes" in store.explore(color=["a", None, np.nan] * 200)._key.value
    for color, message in (
        (audit[:10], "each of the 600 rows"),
        (audit.rename_axis(None).sort_values("doubt"), "sort_index"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=message):
            store.explore(color=color)


def test_the_table_shows_every_value_whole(path, rng):
    text = "A <long> text\u00a0می\u200cشود\n" * 200
    Image.new("RGB", (300, 200), "red").save(jpeg := io.BytesIO(), "jpeg")
    columns = {f"n{i}": [i, i] for i in range(9)} | {
        "x": rng.random((2, 20)),
        "wide": rng.random((2, 30)),
        "time": [1700000000.25, 1700000000.5],
        "single": np.array([0.1, 1 / 3], "f4"),
        "when": np.array(["2024-01-01T00:00:00.000000001"] * 2, "M8[ns]"),
        "text": [text, "\x1b" + "a" * 100_004],
        "words": [["one", "two"], []],
        "photo": [jpeg.getvalue(), jpeg.getvalue()[:40]],
    }
    explorer = fst.write(path, columns, ragged="words").explore()
    explorer.pick(0)
    shown = table(explorer)
    assert set(shown) == {"row", "distance", *columns} - {"wide"}
    assert "Not shown: wide" in explorer._table.value
    assert list(map(float, shown["time"])) == columns["time"]
    assert shown["single"] == ["0.1", "0.33333334"] and shown["words"] == ["one two", ""]
    assert shown["when"][0] == "2024-01-01T00:00:00.000000001" and shown["text"][0] == text
    assert shown["text"][1].startswith(r"\x1ba") and "5 more characters" in shown["text"][1]
    assert explorer._table.value.count('class="picture"') == 1


@pytest.mark.damages_store
def test_a_click_uses_an_index_if_there_is_a_sound_one(store, path, x, monkeypatch):
    monkeypatch.setattr(widget, "_QUICK_BYTES", 100)
    explorer = store.take(slice(100, None)).explore(sample=None, k=3, metric="l2")
    explorer.pick(7)
    assert "a sample of 200 of 500" in explorer._table.value
    assert "fst.build_index" in explorer._table.value

    before = set(path.rglob("*"))
    fst.build_index(path, "x", metric="l2")
    explorer.pick(7)
    assert "all 500 rows (by the index)" in explorer._table.value
    expected = np.linalg.norm(x[100:] - x[107], axis=1).argsort()[:4]
    assert explorer.positions.tolist() == expected.tolist()

    explorer._everywhere.value, explorer._metric.value = True, "dot"
    assert "by dot, in all 500 rows (exact)" in explorer._table.value
    assert float(table(explorer)["distance"][0]) == pytest.approx(-x[107] @ x[107], rel=1e-3)

    for file in filter(Path.is_file, set(path.rglob("*")) - before):
        file.write_bytes(b"damaged" * 100)
    explorer._metric.value = "l2"
    assert "index was not used" in explorer._table.value
    assert explorer.positions.tolist() == expected.tolist()


def test_an_interrupt_leaves_no_waiting_message(store, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    explorer = store.explore()
    with monkeypatch.context() as patch:
        patch.setattr(neighbors, "nearest", interrupt)
        with pytest.raises(KeyboardInterrupt):
            explorer.pick(0)
        assert "Interrupted" in explorer._table.value
        explorer._on_action("clear", "")
        explorer._on_mouse(None, {"version": explorer._scatter.version, "point": 0}, [])
        assert "Interrupted" in explorer._table.value and len(explorer.selection) == 0
    explorer.pick(0)
    assert len(explorer.selection) == 9
