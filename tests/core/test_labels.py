"""Values in memory stay with their rows and features, or are refused."""

import errno
import os

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray
from oracles import assert_holds

import featurestore as fst


def by_writer(path, columns):
    with fst.writer(path) as writer:
        writer.append(**columns)
    return fst.open(path)


WAYS = pytest.mark.parametrize(
    "write", [fst.write, by_writer, lambda path, columns: fst.write(path, iter([columns]))]
)


@WAYS
@pytest.mark.parametrize("labels", [pd.Index(list("abc")), pd.date_range("2024", periods=3)])
def test_columns_with_the_same_labels_are_aligned(write, labels, path):
    u, v = pd.Series([1, 2, 3], labels), pd.Series([30, 10, 20], labels[[2, 0, 1]])
    columns = {"u": u, "v": v, "m": v.to_frame(), "a": xarray.DataArray(v)}
    v = pd.DataFrame({"u": u, "v": v})["v"].to_numpy()
    assert_holds(write(path, columns), {"u": [1, 2, 3], "v": v, "m": v[:, None], "a": v})


@WAYS
@pytest.mark.parametrize(
    ("ours", "theirs", "others"),
    [
        ("abc", "bcd", {}),
        ("aab", "aba", {}),
        ([2, 0, 1], [0, 1, 2], {}),
        ([5, 7, 9], [9, 5, 8], {}),
        ("abc", "cab", {"w": [0, 0, 1]}),
        ("abc", "cab", {"w": pd.Series([0, 0, 1])}),
    ],
)
def test_labels_that_leave_the_pairs_in_doubt(write, ours, theirs, others, path):
    u, v = pd.Series([1, 2, 3], list(ours)), pd.Series([4, 5, 6], list(theirs))
    with pytest.raises(fst.SchemaError, match=r"'u' and 'v' disagree.*\.loc.*to_numpy"):
        write(path, {"u": u, "v": v} | others)
    store = fst.write(path, {"u": u, "v": v.to_numpy()}, mode="w")
    assert_holds(store, {"u": [1, 2, 3], "v": [4, 5, 6]})


@pytest.mark.parametrize("kind", [pd.Index, pd.CategoricalIndex])
@pytest.mark.parametrize("theirs", ["cab", "bcd"])
def test_later_columns_that_disagree_with_each_other(kind, theirs, path):
    u, v = (pd.Series([1, 2, 3], kind(list(labels))) for labels in ("abc", theirs))
    with pytest.raises(fst.SchemaError, match="'u' and 'v' disagree: row 0"):
        fst.write(path, {"w": pd.Series([0, 0, 1]), "u": u, "v": v})


@pytest.mark.parametrize(
    ("ours", "theirs"), [([7, 0, 5], range(3)), ("abc", range(3)), ("abc", "def"), ("aab", "aab")]
)
def test_indexes_that_say_nothing_against_position(ours, theirs, path):
    columns = {"u": pd.Series([1, 2, 3], list(ours)), "v": pd.Series([4, 5, 6], list(theirs))}
    assert_holds(fst.write(path, columns), {"u": [1, 2, 3], "v": [4, 5, 6]})


@pytest.mark.parametrize("write", [fst.write, lambda path, frame: fst.write(path, iter([frame]))])
def test_the_index_of_a_frame_is_stored_unless_it_only_numbers_rows(write, tmp_path):
    for number, (index, stored) in enumerate(
        [
            (pd.Index([7, 8], name="id"), {"id": [7, 8]}),
            (pd.Index(["u", "v"]), {"index": ["u", "v"]}),
            (pd.Index([7, 8]), {}),
        ]
    ):
        store = write(tmp_path / str(number), pd.DataFrame({"a": [0, 1]}, index))
        assert_holds(store, stored | {"a": [0, 1]})


def test_the_coordinates_of_a_dataset_are_stored(path):
    dataset = xarray.Dataset({"x": (("n", "f"), np.eye(2))}, {"n": [7, 8], "f": ["a", "b"]})
    assert_holds(fst.write(path, dataset), {"x": np.eye(2), "n": [7, 8]})


def test_other_features_are_not_appended(path):
    fst.write(path, {"x": pd.DataFrame({"age": [30.0], "height": [1.8]})})
    other = pd.DataFrame({"price": [9.0], "tax": [0.2]})
    for value in (other, pl.from_pandas(other), [other.iloc[0]]):
        with pytest.raises(fst.SchemaError, match=r"'age' where this batch has 'price'.*to_numpy"):
            fst.write(path, {"x": value}, mode="a")
    fst.write(path, {"x": other.to_numpy()}, mode="a")
    store = fst.write(path, {"x": pd.DataFrame([[1.0, 2.0]])}, mode="a")
    assert_holds(store, {"x": [[30, 1.8], [9, 0.2], [1, 2]]})


ROWS = {
    "Series": lambda frame: frame.iloc[0],
    "DataFrame": lambda frame: frame,
    "Polars": pl.from_pandas,
    "DataArray": xarray.DataArray,
}


class Samples(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index]}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("last", ["cab", "abd"])
def test_rows_whose_own_labels_differ(kind, last, rng, path):
    frames = [pd.DataFrame(rng.random((2, 3)), columns=list(own)) for own in ("abc", "abc", last)]
    rows = list(map(ROWS[kind], frames))
    for data, shuffle in (
        ({"x": rows}, False),
        (({"x": [row]} for row in rows), False),
        (({"x": [row]} for row in rows), True),
        *[(Samples(rows), False)] * (kind in ("Series", "DataArray")),
    ):
        with pytest.raises(fst.FeatureStoreError, match="to_numpy"):
            fst.write(path, data, shuffle=shuffle)
    fst.write(path, {"x": rows[:2]})
    with pytest.raises(fst.SchemaError, match="to_numpy"):
        fst.write(path, {"x": rows[2:]}, mode="a")
    store = fst.write(path, {"x": [rows[2].to_numpy()]}, mode="a")
    assert_holds(store, {"x": np.array(list(map(np.asarray, rows)))})


def test_the_features_of_ragged_rows_may_not_move_but_their_items_may(path):
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(fst.SchemaError, match="'a', 'b', and others with 'b', 'a'"):
        fst.write(path, {"x": [[], frame, frame[["b", "a"]]]}, ragged="x")
    store = fst.write(path, {"x": [[], frame]}, ragged="x")
    assert_holds(
        fst.write(path.with_name("copy"), store, shuffle=True, seed=0).explode("x").select("x"),
        {"x": [[1, 2]]},
    )
    words = [pd.Series([1, 2], ["the", "cat"]), pd.Series([3, 4], ["cat", "the"])]
    store = fst.write(path, {"x": words}, ragged="x", mode="w")
    assert [row.tolist() for row in store["x"][:]] == [[1, 2], [3, 4]]


def test_numbers_along_a_row_name_no_features(path):
    rows = [pd.Series([0.0, 1.0], [0, 1]), pd.Series([2.0, 3.0], [1, 0])]
    assert_holds(fst.write(path, {"x": rows}), {"x": [[0, 1], [2, 3]]})


@pytest.mark.parametrize(
    ("key", "ours", "theirs"), [("names", ["cat", "dog"], ["dog", "cat"]), ("units", "m", "km")]
)
def test_values_that_mean_other_things_are_not_joined(key, ours, theirs, tmp_path):
    a, b = (
        fst.write(tmp_path / f"{name}.zarr", {"y": [0, 1]}, attrs={"y": {key: meaning}})
        for name, meaning in (("a", ours), ("b", theirs))
    )
    for join in (
        lambda: fst.concat([a, b]),
        lambda: fst.open(tmp_path / "*.zarr"),
        lambda: fst.write(tmp_path / "a.zarr", b, mode="a"),
        lambda: fst.update(tmp_path / "a.zarr", b, rows=[0, 1]),
    ):
        with pytest.raises(fst.SchemaError, match=f"column 'y' other {key}"):
            join()
    b = fst.update_attrs(tmp_path / "b.zarr", a.attrs)
    assert len(fst.write(tmp_path / "a.zarr", b, mode="a")) == 4


@pytest.mark.parametrize("call", ["scandir", "lstat"])
def test_a_glob_does_not_pass_over_a_folder_that_it_cannot_read(call, tmp_path, monkeypatch):
    for name in ("a", "closed", "lost+found"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", [1])
    real = getattr(os, call)

    def denied(path, **options):
        if "/closed" in os.fspath(path):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path, **options)

    pattern = tmp_path / ("*/*.npy" if call == "scandir" else "*/x.npy")
    with (
        monkeypatch.context() as patch,
        pytest.raises(PermissionError, match="closed"),
    ):
        patch.setattr(os, call, denied)
        fst.write(tmp_path / "store", pattern)
    assert len(fst.write(tmp_path / "store", pattern)) == 2
