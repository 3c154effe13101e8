"""The widget, while its store is corrected round by round. Rows lie on a line, in order."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import featurestore as fst

ROWS = 200


@pytest.fixture
def store(path):
    line = np.arange(ROWS)
    columns = {"x": np.c_[line, line % 2] * 1.0, "other": np.c_[-line, line % 3] * 1.0}
    return fst.write(path, columns | {"y": [f"c{i % 4}" for i in line], "id": line + 1000})


@pytest.fixture
def doubt(rng):
    return pd.Series(rng.permutation(ROWS) / ROWS, name="doubt")


def explore(store, **options):
    return store.explore(reducer=lambda rows: rows, metric="l2", k=2, **options)


def table(explorer, title):
    rows = re.findall(r"<tr.*?</tr>", explorer._table.value, re.S)
    cells = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.S) for row in rows]
    texts = [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]
    return [row[texts[0].index(title)] for row in texts[1:]]


def lasso_all(explorer):
    corners = [[-9, -9], [9, -9], [9, 9], [-9, 9]]
    content = {"version": explorer._scatter.version, "tool": "lasso", "corners": corners}
    explorer._on_mouse(None, content, [])


def shown(explorer):
    return sum(shade < 255 for shade in explorer._scatter.colors)


def test_it_follows_an_update_a_delete_and_a_restore(store, path):
    fst.tag(path, "start")
    explorer = explore(store)
    explorer._on_action("class", "1")
    explorer._on_action("select", "")
    explorer._on_action("page", "1")
    rows, fitted = list(range(1, ROWS, 4)), explorer._scatter.saved["points"]["fitted"]

    fst.update(path, {"y": ["a"] * 30}, rows=explorer.selection.take(slice(30)))
    assert explorer.selection["y"][:].tolist() == ["a"] * 30 + ["c1"] * 20
    assert table(explorer, "y") == ["a"] * 5 + ["c1"] * 20 and shown(explorer) == 20

    fst.delete(path, [1000, 1005, 1197], on="id")
    fst.write(path, fst.open(path).take([0]), mode="a")
    left = [row for row in rows if row not in (5, 197)]
    assert explorer.positions.tolist() == left
    assert (explorer.selection["id"][:] - 1000).tolist() == left
    assert table(explorer, "row") == list(map(str, left[25:])) and shown(explorer) == 19
    assert "2 since deleted" in explorer._table.value and len(explorer._scatter.points) == ROWS - 3
    with pytest.raises(IndexError, match="row 5 has been deleted"):
        explorer.pick(5)
    explorer.pick(6)
    assert explorer.positions.tolist() == [6, 7, 4] and "Row 6 and" in explorer._table.value
    explorer._on_action("back", "")

    fst.restore(path, "start")
    assert explorer.positions.tolist() == rows and table(explorer, "y") == ["c1"] * 25
    assert shown(explorer) == 50 and len(explorer._scatter.points) == ROWS
    assert explorer._scatter.saved["points"]["fitted"] == fitted


@pytest.mark.parametrize("rows", [slice(None, None, -1), [7, 3, 3, 90, 12]])
def test_given_values_stay_with_their_rows(store, path, doubt, rows):
    view = store.take(rows)
    doubt = doubt[: len(view)]
    explorer, by_id = explore(view, color=doubt), view["id"][:]
    fst.delete(path, [1003], on="id")
    lasso_all(explorer)
    order = doubt[by_id != 1003].sort_values(ascending=False)
    assert explorer.positions.tolist() == order.index.tolist()
    assert explorer.selection["id"][:].tolist() == by_id[order.index].tolist()
    assert list(map(float, table(explorer, "doubt"))) == order[:25].tolist()


def test_it_follows_changed_features_and_columns(store, path):
    explorer = explore(store)
    explorer.pick(9)
    fst.update(path, {"x": [[900.0, 0.0]]}, rows=[0])
    fst.add_columns(path, {"z": np.arange(ROWS) / 2})
    assert "z" in explorer.selection and "z" in dict(explorer._color.options)
    assert explorer._map.positions[explorer._scatter.points[:, 0].argmax()] == 0
    fst.drop_columns(path, ["x", "y"])
    assert explorer.positions.tolist() == [9, 8, 10] and explorer._column.value == "other"


def test_it_follows_the_items_of_deleted_rows(path):
    clips = [np.full((3, 2), float(i)) for i in range(4)]
    store = fst.write(path, {"x": clips, "id": np.arange(4)}, ragged="x")
    explorer = explore(store.explode())
    lasso_all(explorer)
    fst.delete(path, [1], on="id")
    assert explorer.positions.tolist() == [0, 1, 2, *range(6, 12)]
    assert explorer.selection["id"][:].tolist() == [0] * 3 + [2] * 3 + [3] * 3


def test_a_selection_stays_until_the_user_chooses_again(store, doubt):
    explorer = explore(store, color=doubt)
    explorer._on_action("low", "0.9")
    lasso_all(explorer)
    rows, heading = (
        doubt.nlargest(20).index.tolist(),
        "20 plotted rows in the lasso with doubt from 0.9",
    )

    def assert_kept():
        assert explorer.positions.tolist() == explorer.selection.indices.tolist() == rows
        assert table(explorer, "row") == list(map(str, rows)) and heading in explorer._table.value

    explorer._column.value = "other"
    assert_kept()
    assert shown(explorer) == 20 and explorer._scatter.marks["outline"] == []
    explorer._color.value = "y"
    explorer._on_action("class", "2")
    assert_kept()
    for row in (rows[3], 0):
        explorer._on_action("pick", str(row))
        assert explorer.positions[0] == row and "Back to 20 rows" in explorer._table.value
    explorer._on_action("back", "")
    assert_kept()


def test_an_outlier_leaves_the_scale_useful_and_a_limit_can_be_typed(path):
    size = np.r_[np.arange(ROWS - 1) / 10, 1e9].astype("f4")
    days = np.datetime64("2024-01-01") + np.arange(ROWS).astype("m8[D]")
    explorer = fst.write(path, {"x": np.eye(ROWS), "size": size, "day": days}).explore(color="size")
    assert len(set(explorer._scatter.colors)) > 190
    explorer._on_action("from", "125")
    assert 95 < shown(explorer) < 105
    for action, text, count in (("low", "0.1", 199), ("high", " 0.3 ", 3), ("high", "", 199)):
        explorer._on_action(action, text)
        assert shown(explorer) == count
    explorer._on_action("low", "many")
    assert "Type a value such as" in explorer._key.value and shown(explorer) == 199
    explorer._color.value = "day"
    explorer._on_action("high", "2024-01-31")
    assert shown(explorer) == 31


def test_a_hidden_class_stays_in_the_legend(store):
    explorer = store.explore(color="id")
    explorer._on_action("class", "150", True)
    assert re.search(r'aria-pressed="false" title="1150"', explorer._key.value)


def test_a_new_class_is_shown_once_the_filter_is_off(store, path):
    explorer = explore(store)
    for action in ("class", "select", "all"):
        explorer._on_action(action, "1")
    fst.update(path, {"y": ["new"] * 50}, rows=explorer.selection)
    assert len(explorer.positions) == 50 and shown(explorer) == ROWS


def test_every_plotted_row_can_be_deleted(store, path):
    explorer = explore(store, sample=100)
    for left in (100, 0):
        explorer._on_action("select", "")
        fst.delete(path, explorer.selection)
        assert len(explorer.selection) == 0 and len(explorer._scatter.points) == left


def test_positions_name_their_own_rows_in_a_change_after_a_delete(store, path):
    explorer = explore(store)
    fst.delete(path, [0])
    explorer.pick(10)
    fst.update(path, {"y": ["q", "q"]}, rows=explorer.positions[:2])
    assert explorer.selection["y"][:].tolist() == ["q", "q", "c3"]
    assert {1009, 1010, 1011}.isdisjoint(fst.delete(path, explorer.positions)["id"][:])


@pytest.mark.parametrize("sample", [5000, None])
def test_the_map_and_distances_change_only_with_the_features(store, path, sample, monkeypatch):
    monkeypatch.setattr("featurestore._explore.stats.embedding._FITTED_ROWS", 20)
    explorer = explore(store.take(slice(100)), sample=sample)
    explorer.pick(9)
    fitted = explorer._scatter.saved["points"]["fitted"]
    fst.delete(path, [150, 50])
    assert len(explorer.positions) == 3 and explorer._scatter.saved["points"]["fitted"] == fitted
    fst.update(path, {"x": [[909.0, 1.0]]}, rows=[8])
    fst.delete(path, [60])
    assert explorer.positions.tolist() == [9, 8, 10] and table(explorer, "distance")[1] == "900"
    assert explorer._map.positions[explorer._scatter.points[:, 0].argmax()] == 8


def test_a_click_on_a_legend_that_is_out_of_date_filters_nothing(store, path):
    explorer = explore(store, color=pd.Series(np.zeros(ROWS, int), name="z"))
    explorer._color.value = "y"
    fst.update(path, {"y": ["a"]}, rows=[0])
    fst.add_columns(path, {"z": np.ones(ROWS, int)})
    explorer._reacting(explorer._on_action)("class", "1")
    assert shown(explorer) == ROWS
    explorer.pick(0)
    assert (table(explorer, "z")[0], table(explorer, "z (given)")[0]) == ("1", "0")
