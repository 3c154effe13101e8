"""A Column against the NumPy array with the same values."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from oracles import assert_other_tools_agree, assert_same

import featurestore as fst

X = np.arange(37 * 3 * 4).reshape(37, 3, 4)
DATA = {"x": X, "y": X[:, 0, 0], "s": np.array([f"row {i}" for i in range(37)], object)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("indexing") / "store.zarr"
    store = fst.write(path, DATA, chunk_size=400)
    assert_other_tools_agree(path)
    return store


PARTS = st.one_of(
    st.integers(-4, 3),
    st.integers(-39, 38),
    st.slices(37),
    st.slices(3),
    st.sampled_from([None, ..., True, False, np.int8(1), np.array(2)]),
    st.lists(st.integers(-3, 2), max_size=3),
    st.lists(st.integers(-38, 37), max_size=3),
    arrays.arrays("i4", st.sampled_from([(2, 1), (1, 2), (2,)]), elements=st.integers(-3, 2)),
    arrays.arrays(bool, st.sampled_from([(37,), (3,), (4,), (37, 3), (3, 4)])),
)


@settings(max_examples=1200)
@given(
    name=st.sampled_from(["x", "x", "x", "y", "s"]),
    key=PARTS | st.lists(PARTS, max_size=4).map(tuple),
)
def test_any_index_agrees_with_numpy(store, name, key):
    try:
        expected = DATA[name][key]
    except IndexError:
        with pytest.raises(IndexError) as caught:
            store[name][key]
        assert isinstance(caught.value, fst.FeatureStoreError)
        return
    try:
        found = store[name][key]
    except IndexError:
        # NumPy lets an out-of-range row pass when the result is empty.
        assert not np.size(expected)
        return
    assert type(found) is type(expected)
    assert_same(found, expected)


def test_results_are_fresh_and_writable(store):
    for key in (3, slice(2, 9), [3, 3], (3, 0)):
        store["x"][key][...] = -1
        assert_same(store["x"][key], X[key])


def test_a_column_works_where_an_array_does(store):
    column = store["x"]
    assert (column.shape, column.ndim, column.dtype, len(column)) == (X.shape, 3, X.dtype, 37)
    assert_same(np.asarray(column, "f4"), X)
    assert_same(np.array(list(column)), X)
    assert_same(column[torch.tensor([5, 1])], X[[5, 1]])
    assert_same(column[range(3)], X[:3])
    assert list(store["s"]) == list(DATA["s"])


def test_comparisons_give_masks(store):
    y = DATA["y"]
    assert_same(store["y"] == 24, y == 24)
    assert_same(store["y"] != y[::-1], y != y[::-1])
    assert_same((store["y"] > 20) & (store["y"] <= 60), (y > 20) & (y <= 60))
    assert store.filter(store["s"] == "row 7").indices.tolist() == [7]


@pytest.mark.parametrize("key", [1.0, "a", [0.5], slice(0, 1.5), slice(None, None, 0), 2**70, {}])
def test_what_is_no_index_is_refused(store, key):
    with pytest.raises(fst.FeatureStoreError):
        store["x"][key]


def test_unique(path, rng):
    data = {
        "ints": rng.integers(-50, 50, 5000),
        "floats": rng.choice([np.nan, 0.5, -1], 5000),
        "text": rng.choice(["b", "a", "é", "", "B"], 5000),
        "grid": rng.integers(0, 9, (5000, 2)),
    }
    store = fst.write(path, data)
    for name, values in data.items():
        assert_same(store[name].unique(memory="8KB"), np.unique(values))
        assert_same(store.take([7, 2])[name].unique(), np.unique(values[[7, 2]]))


def test_isin(path):
    days = np.array(["2024-01-01", "NaT", "2024-01-03"], "M8[D]")
    columns = {"name": ["cat", "owl", "cat\0"], "n": np.array([0, 44, 255], "u1"), "day": days}
    columns |= {"f": np.array([[0.1, np.nan], [np.inf, 1], [2, 3]], "f4"), "b": [b"a", b"a\0", b""]}
    store = fst.write(path, columns)
    for name, values, expected in [
        ("name", ["cat", "dog"], [1, 0, 0]),
        ("name", "owl", [0, 1, 0]),
        ("name", {"owl", "cat\0"}, [0, 1, 1]),
        ("name", store.take([0])["name"], [1, 0, 0]),
        ("name", [], [0, 0, 0]),
        ("n", [300, -1, 0.5], [0, 0, 0]),
        ("n", range(1, 256), [0, 1, 1]),
        ("n", np.array(44.0), [0, 1, 0]),
        ("f", (0.1, np.nan, 1e300, 3), [[1, 0], [0, 0], [0, 1]]),
        ("day", ["2024-01-03", "2024-01-01T12", "NaT"], [0, 0, 1]),
        ("b", [b"a\0"], [0, 1, 0]),
    ]:
        mask = store[name].isin(values, memory=64)
        assert (mask.dtype, mask.tolist()) == (bool, expected), (name, values)
    for name, values in [("n", ["44"]), ("name", [1]), ("name", ["cat", None])]:
        with pytest.raises(fst.FeatureStoreError, match=f"column '{name}'"):
            store[name].isin(values)
