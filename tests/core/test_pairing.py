"""Values that name their rows go to those rows, or are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import tree
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold

import featurestore as fst

IDS, NAMES = list("dbca"), list("DBCA")
BY_ID = pd.Series(list("ABCD"), pd.Index(list("abcd"), name="id"), name="k")


@pytest.fixture
def store(path):
    return fst.write(path, {"id": IDS, "patient": [7, 8, 7, 9], "k": [""] * 4})


def refused(path, call, message):
    before = tree(path)
    with pytest.raises(fst.SchemaError, match=message):
        call()
    assert tree(path) == before


@pytest.mark.parametrize(
    "data",
    [
        BY_ID.to_frame,
        lambda: {"k": BY_ID},
        lambda: {"k": BY_ID[IDS]},
        lambda: {"k": pd.concat([BY_ID, BY_ID.rename(str.upper)])},
        lambda: {"k": BY_ID.set_axis(BY_ID.index.astype("category"))},
        lambda: {"k": xr.DataArray(BY_ID.to_numpy(), {"id": list("abcd")})},
        lambda: BY_ID.to_frame().set_index(pd.Index([9, 8, 7, 7], name="patient"), append=True),
        lambda: iter([{"k": BY_ID[["b", "d"]]}, BY_ID[["a", "c"]].to_frame()]),
    ],
)
def test_an_index_of_stored_keys_places_new_values(path, store, data):
    updated = fst.update(path, data(), rows=store)
    assert (updated["id"][:].tolist(), updated["k"][:].tolist()) == (IDS, NAMES)
    fst.drop_columns(path, "k")
    added = fst.add_columns(path, data())
    assert (added.columns, added["k"][:].tolist()) == (store.columns, NAMES)


def test_keys_in_an_index_may_be_named_and_stored_ones_may_repeat(path, store):
    assert fst.update(path, {"k": BY_ID[:2]}, on="id")["k"][:].tolist() == ["", "B", "", "A"]
    ages = pd.Series([90, 80, 70], pd.Index([9, 8, 7], name="patient"))
    fst.add_columns(path, {"a": ages, "b": ages[[7, 8, 7, 9]]})
    new = fst.add_columns(path, {"c": ages}, on="patient")
    assert [new[name][:].tolist() for name in "abc"] == [[70, 80, 70, 90]] * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"z": BY_ID.rename({"a": "e"})}, r"no row has 'id' equal to 'a'.*to_numpy"),
        ({"z": BY_ID.rename({"a": "b"})}, "duplicate keys"),
        ({"z": BY_ID, "w": [1, 2, 3, 4]}, "'w' has no such index"),
        ({"z": BY_ID.rename_axis(None)}, r"rename_axis\('id'\)"),
        (BY_ID.rename_axis("name").to_frame(), r"rename_axis\('id'\)"),
        (BY_ID.reset_index(), "pass on='id'"),
        (
            BY_ID.to_frame().set_index(pd.Index([7, 7, 8, 9], name="patient"), append=True),
            "differ in 'patient'",
        ),
    ],
)
def test_labels_that_do_not_settle_the_rows_are_refused(path, store, data, message):
    refused(path, lambda: fst.add_columns(path, data, overwrite=True), message)


def test_a_key_column_is_not_moved_to_other_rows_unless_it_comes_alone(path, store):
    refused(path, lambda: fst.update(path, BY_ID.reset_index(), rows=store), "pass on='id'")
    fst.update(path, BY_ID[IDS].reset_index(), rows=store)
    fst.update(path, {"id": ["new"], "patient": [8]}, rows=store.take([0]))
    new = fst.update(path, {"id": ["a", "c"]}, rows=store.take([2, 3]))
    assert (new["id"][:].tolist(), new["k"][:].tolist()) == (["new", "b", "a", "c"], NAMES)


def test_the_row_numbers_of_a_frame_are_no_keys(path, rng):
    frame = pd.DataFrame({"id": np.arange(1, 51), "v": np.arange(50)}).iloc[rng.permutation(50)]
    fst.write(path, frame)
    positions = frame["v"].rename_axis("position")
    new = fst.add_columns(path, {"w": frame["v"], "p": positions})
    assert new["w"][:].tolist() == new["p"][:].tolist() == frame["v"].tolist()
    by_id = pd.Series(range(50), range(1, 51))
    refused(path, lambda: fst.add_columns(path, {"z": by_id}), "rename_axis")


def test_columns_of_other_rows_are_refused(path, tmp_path, store):
    other = fst.write(tmp_path / "other", BY_ID.to_frame())
    for data in {"z": other["k"]}, other.select("k"), {"z": store.take([1, 0, 2, 3])["patient"]}:
        refused(path, lambda: fst.add_columns(path, data, overwrite=True), "other rows")  # noqa: B023
    assert fst.add_columns(path, {"z": other.lookup(store["id"])["k"]})["z"][:].tolist() == NAMES

    bare = fst.drop_columns(path, "id")
    first, last = bare.take([0, 1]), bare.take([2, 3])
    refused(path, lambda: fst.update(path, {"k": last["z"]}, rows=first), "other rows")
    assert fst.update(path, {"k": first["z"]}, rows=first)["k"][:2].tolist() == NAMES[:2]
    assert fst.add_columns(path, {"w": other["k"]})["w"][:].tolist() == list("ABCD")

    old = fst.open(path, tag=fst.tag(path, "v1").tags[0])
    rows = fst.delete(path, bare.take([0])).take([0, 1])
    refused(path, lambda: fst.update(path, {"k": old.take([0, 1])["z"]}, rows=rows), "other rows")
    assert fst.update(path, {"k": old.take([1, 2])["z"]}, rows=rows)["k"][:2].tolist() == ["B", "C"]


def test_a_models_record_follows_its_values(path, tmp_path, store):
    def made_by(model):
        source = fst.write(tmp_path / model, {"id": IDS[::-1], "x": np.ones((4, 2))})._view
        snapshot = source.snapshots[0].with_provenance({"x": {"model": model}})
        return fst.Store(type(source).of(snapshot))

    assert fst.add_columns(path, made_by("m"), on="id")._view.provenance("x") == {"model": "m"}
    refused(path, lambda: fst.update(path, made_by("n"), on="id"), "different models")


def test_masks_and_weights_go_by_key(path, store):
    mask = BY_ID == "A"
    assert store.select("patient").filter(mask)["patient"][:].tolist() == [9]
    assert set(next(store.batches(4, weights=mask))["id"]) == {"a"}
    assert fst.delete(path, mask)["id"][:].tolist() == ["d", "b", "c"]


def test_a_learners_series_go_by_key(path, rng):
    x, ids = rng.normal(size=(60, 3)), pd.Index(rng.permutation(60), name="id")
    table = pd.DataFrame({"y": x @ [1, 2, 3] + rng.normal(size=60), "w": rng.random(60)}, ids)
    table["group"] = np.arange(60) // 10
    store, given = fst.write(path, {"x": x, "id": ids.to_numpy()}), table.sort_index()
    model = fst.sklearn.fit(Ridge(), store.take(slice(40)), y=given.y, sample_weight=given.w)
    expected = Ridge().fit(x[:40], table.y.iloc[:40], table.w.iloc[:40])
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-4)
    ours, theirs = (
        fst.sklearn.cross_validate(Ridge(), store, y=y, groups=groups, cv=GroupKFold(3))
        for y, groups in [(given.y, given.group), (table.y.to_numpy(), table.group.to_numpy())]
    )
    np.testing.assert_allclose(ours["test_score"], theirs["test_score"])
    with pytest.raises(fst.SchemaError, match="other rows"):
        fst.sklearn.fit(Ridge(), store.take(slice(30)), y=store.take(slice(30, 60))["id"])


def test_colors_go_by_key(path, rng):
    ids = rng.permutation(20)
    store = fst.write(path, {"x": rng.normal(size=(20, 3)), "id": ids})
    table = pd.DataFrame({"id": ids[::-1], "v": ids[::-1] / 2})
    for color in table, table.set_index("id"), table.set_index("id")["v"]:
        explorer = store.explore(color=color)
        assert np.array_equal(explorer._sources["v"].values, ids / 2)
        explorer.close()
