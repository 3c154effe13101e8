"""Adding, dropping and renaming columns, attrs, and lookup."""

import copy
import errno
import os
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from oracles import shard_files
from safety.jobs import LAYOUT, OPTIONS, assert_tidy, contents, listing, plain, rows

import featurestore as fst
from featurestore._format import schema

pytestmark = pytest.mark.usefixtures("small_shards")

ROWS = 20
OLD, NEW = rows(0, ROWS), rows(0, ROWS, version=1)


@pytest.fixture
def store(path):
    return fst.write(path, OLD, attrs={"model": "m"}, **OPTIONS)


def identities(path, *columns):
    stats = [file.stat() for name in columns for file in shard_files(path, name)]
    return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]


def assert_refused(path, change, error, message):
    before = listing(path.parent)
    with pytest.raises(error, match=message) as caught:
        change()
    assert isinstance(caught.value, fst.FeatureStoreError)
    assert listing(path.parent) == before


def test_add_by_position_and_then_append(path, store):
    before = identities(path, "x", "r", "r_offsets", "s")
    added = {f"{name}2": values for name, values in NEW.items()}
    new = fst.add_columns(path, added, ragged=["r2"], **LAYOUT)
    assert contents(new) == contents(fst.open(path)) == plain(OLD | added)
    assert (new.attrs, new.complete, store.columns) == ({"model": "m"}, True, ("x", "r", "s"))
    assert identities(path, "x", "r", "r_offsets", "s") == before

    def both(start, stop):
        return rows(start, stop) | {f"{n}2": v for n, v in rows(start, stop, version=1).items()}

    assert contents(fst.write(path, both(ROWS, 30), mode="a")) == plain(both(0, 30))


def test_add_streams_its_input(scratch, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 1 << 20)
    fst.write(scratch / "store", {"y": np.arange(4000)})
    batches = ({"x": np.full((50, 1024), n, np.float32)} for n in range(80))
    tracemalloc.start()
    try:
        store = fst.add_columns(scratch / "store", batches, memory="2MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20  # Of 16 MB.
    assert store["x"][::50, 0].tolist() == list(range(80))


@pytest.mark.parametrize("count", [0, ROWS - 1, ROWS + 1])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", ["z", "x"])
def test_values_of_another_length_are_refused(path, store, count, lazy, name):
    values = {name: rows(0, count)["x"]}
    data = iter([values]) if lazy else values
    change = lambda: fst.add_columns(path, data, overwrite=True, **LAYOUT)  # noqa: E731
    assert_refused(path, change, fst.SchemaError, f"has {ROWS} rows.*{count}")


@pytest.mark.parametrize(
    ("name", "message"),
    [("x", "overwrite=True"), ("X", "share a folder"), ("r_offsets", "share"), ("../z", "name")],
)
def test_a_name_that_is_taken_or_unsafe_is_refused(path, store, name, message):
    values = {name: np.arange(ROWS)}
    assert_refused(path, lambda: fst.add_columns(path, values), fst.SchemaError, message)


def test_changing_a_store_that_is_not_there_creates_nothing(path):
    for change in (lambda: fst.add_columns(path, {"y": [1]}), lambda: fst.drop_columns(path, "y")):
        assert_refused(path, change, FileNotFoundError, "does not exist")


def test_overwrite_with_values_computed_lazily_from_the_column(path, store):
    before = identities(path, "s")
    lazy = {"x": store["x"].to_dask(memory="2KB") * 2, "r": store["r"].pool("sum")}
    new = fst.add_columns(path, lazy, overwrite=True, **LAYOUT)
    sums = np.stack([row.sum(0) for row in OLD["r"]])
    assert contents(new) == plain({"x": OLD["x"] * 2, "r": sums, "s": OLD["s"]})
    assert new.columns == ("x", "r", "s")
    assert identities(path, "s") == before
    assert_tidy(path)


def test_columns_can_trade_places(path, store):
    new = fst.add_columns(path, {"r": store["s"], "s": store["r"]}, overwrite=True)
    assert contents(new) == plain({"x": OLD["x"], "r": OLD["s"], "s": OLD["r"]})


def test_overwrite_copies_where_there_are_no_hard_links(path, store, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    with pytest.warns(UserWarning, match="no hard links"):
        new = fst.add_columns(path, {"x": NEW["x"]}, overwrite=True)
    assert contents(new) == plain(OLD | {"x": NEW["x"]})


def test_join_by_text_key_in_any_order_with_rows_to_spare(path, store, rng):
    order = rng.permutation(ROWS + 5)
    frame = pd.DataFrame({"s": rows(0, ROWS + 5)["s"], "y": np.arange(ROWS + 5)}).iloc[order]
    new = fst.add_columns(path, frame, on="s")
    assert contents(new) == plain(OLD | {"y": np.arange(ROWS)})
    assert_tidy(path)


def test_join_ragged_values_by_integer_keys_of_another_dtype(path, rng):
    ids, order = 2**60 + np.arange(ROWS), rng.permutation(ROWS)
    fst.write(path, {"id": ids})
    values = {"id": ids[order].astype(np.uint64), "r": [OLD["r"][n] for n in order]}
    new = fst.add_columns(path, values, on="id", ragged=["r"])
    assert contents(new) == plain({"id": ids, "r": OLD["r"]})


@pytest.mark.parametrize(
    ("stored", "given", "error", "message"),
    [
        ([1, 2, 3], {"id": [1, 3], "y": [0, 0]}, KeyError, "no row has 'id' equal to 2"),
        ([1, 2], {"id": [1, 2, 2], "y": [0, 0, 1]}, fst.SchemaError, "duplicate keys.*2"),
        (["a", "a"], {"id": ["a", "a"], "y": [0, 1]}, fst.SchemaError, "duplicate keys.*'a'"),
        ([1, 2], {"id": ["1", "2"], "y": [0, 0]}, KeyError, "same type"),
        ([1, 2], {"id": [1.0, 2.5], "y": [0, 0]}, KeyError, "equal to 2"),
        ([1, 2], {"key": [1, 2], "y": [0, 0]}, fst.SchemaError, "need the key column 'id'"),
        ([1, 2], {"id": [1, 2]}, fst.SchemaError, "at least one other"),
    ],
)
def test_a_join_without_one_new_row_for_each_key_is_refused(path, stored, given, error, message):
    fst.write(path, {"id": stored})
    assert_refused(path, lambda: fst.add_columns(path, given, on="id"), error, message)


@pytest.mark.parametrize("memory", ["256MB", "16KB"], ids=["texts", "digests"])
@pytest.mark.parametrize("spell", [int, "pä{}".format, lambda n: b"\0" * n])
def test_a_join_repeats_values_for_repeated_stored_keys(path, rng, spell, memory):
    slides, patients = rng.integers(0, 130, 1500).tolist(), rng.permutation(127).tolist()
    fst.write(path, {"patient": list(map(spell, slides))})
    table = {"patient": list(map(spell, patients)), "age": patients}
    twice = {name: values + values[:1] for name, values in table.items()}
    with pytest.raises(fst.SchemaError, match="duplicate keys"):
        fst.add_columns(path, twice, on="patient", memory=memory)
    new = fst.add_columns(path, table, on="patient", fill={"age": -1}, memory=memory)
    assert new["age"][:].tolist() == [n if n < 127 else -1 for n in slides]


def test_a_join_holds_no_text_keys(scratch, rng):
    keys = np.array([f"{n:0200}" for n in range(30_000)], object)
    order = rng.permutation(len(keys))
    fst.write(scratch / "store", {"id": keys})
    table = fst.write(scratch / "table", {"id": keys[order], "n": order})
    tracemalloc.start()
    try:
        store = fst.add_columns(scratch / "store", table, on="id", memory="1MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20  # Either side's keys take 7 MB.
    assert np.array_equal(store["n"], np.arange(len(keys)))


def test_fill_stands_in_for_the_keys_that_a_join_lacks(path):
    fst.write(path, {"id": ["a", "b", "c"]})
    given = {
        "p": np.array([0.5], "f4"),
        "wide": [[1, 2]],
        "pair": [[1, 2]],
        "name": ["bee"],
        "clip": [np.ones((2, 3))],
        "day": np.array(["2020-01-01"], "M8[D]"),
    }
    fill = {"p": 0.1, "wide": -1, "pair": [3, 4], "name": "", "clip": [], "day": pd.NaT}
    new = fst.add_columns(path, {"id": ["b"]} | given, on="id", fill=fill, ragged="clip")
    assert np.isnat(new["day"][:]).tolist() == [True, False, True]
    assert contents(new.select("p", "wide", "pair", "name", "clip")) == {
        "p": np.array([0.1, 0.5, 0.1], "f4").tolist(),
        "wide": [[-1, -1], [1, 2], [-1, -1]],
        "pair": [[3, 4], [1, 2], [3, 4]],
        "name": ["", "bee", ""],
        "clip": [[], [[1] * 3] * 2, []],
    }
    assert_tidy(path)


def test_a_fill_is_not_rounded_as_the_store_that_the_values_come_from(path, tmp_path):
    fst.write(path, {"id": [1, 2]})
    data = {"id": [2], "h": [1.0], "q": [[0.0, 0.0]]}
    given = fst.write(tmp_path / "given", data, precision={"h": "bfloat16", "q": "int8"})
    new = fst.add_columns(path, given, on="id", fill={"h": 999, "q": np.inf})
    assert contents(new.select("h", "q")) == {"h": [999, 1], "q": [[np.inf] * 2, [0, 0]]}


def test_a_join_and_a_copy_keep_the_names_of_features(path, tmp_path):
    table = pd.DataFrame({"u": [1, 1], "v": [2, 2]})
    fst.write(path, {"id": [1, 2]})
    joined = fst.add_columns(path, {"id": [2, 1], "x": table}, on="id")
    fst.write(tmp_path / "copy", joined)
    for each in path, tmp_path / "copy":
        new = fst.update(each, {"x": table[["v", "u"]]}, rows=[0, 1])
        assert new["x"][:].tolist() == [[1, 2], [1, 2]]


def test_a_fill_beside_items_or_no_rows(path, tmp_path):
    fst.write(path, {"id": [1, 2]})
    items = fst.write(tmp_path / "given", {"id": [2, 3], "t": [[5], []]}, ragged="t").explode()
    fst.add_columns(path, items, on="id", fill=dict.fromkeys(["t", "row", "position"], -1))
    new = fst.add_columns(path, {"id": [], "note": []}, on="id", fill={"note": ""})
    assert contents(new.select("t", "row")) == {"t": [-1, 5], "row": [-1, 0]}
    assert new["note"][:].tolist() == ["", ""]


def test_a_fill_of_floats_is_rounded_and_does_not_overflow(path):
    fst.write(path, {"id": [1, 2]})
    given = {"id": [2], "h": np.ones((1, 2), "f2")}
    with pytest.raises(fst.SchemaError, match="float16"):
        fst.add_columns(path, given, on="id", fill={"h": 1e9})
    new = fst.add_columns(path, given, on="id", fill={"h": [0.1, 0.2]})
    assert new["h"][0].tolist() == np.array([0.1, 0.2], "f2").tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fill": {"y": 0}}, KeyError, "equal to 2.*'z'.*fill="),
        ({"fill": {"y": np.nan, "z": 0}}, fst.SchemaError, "'y' holds int64.*nan"),
        ({"fill": {"y": [0, 0], "z": 0}}, fst.SchemaError, "shape"),
        ({"fill": {"q": 0}}, fst.SchemaError, "fill names 'q'"),
        ({"fill": 0}, ValueError, "by column"),
        ({"fill": {"y": 0}, "on": None}, ValueError, "on="),
    ],
)
def test_a_fill_that_does_not_fit_adds_nothing(path, options, error, message):
    fst.write(path, {"id": [1, 2]})
    given, options = {"id": [1], "y": [5], "z": [6]}, {"on": "id"} | options
    assert_refused(path, lambda: fst.add_columns(path, given, **options), error, message)


def test_rename_writes_no_shard_and_the_columns_go_on(path, store):
    before = identities(path, "x", "r", "r_offsets", "s")
    new = fst.rename_columns(path, {"x": "X", "r": "s", "s": "r_offsets"})
    assert new.columns == ("X", "s", "r_offsets") and new.attrs == {"model": "m"}
    assert identities(path, "X", "s", "s_offsets", "r_offsets") == before
    assert_tidy(path)

    def renamed(start, stop):
        return dict(zip(new.columns, rows(start, stop).values(), strict=True))

    assert contents(fst.write(path, renamed(ROWS, 30), mode="a")) == plain(renamed(0, 30))


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({"q": "z"}, KeyError, "no column 'q'"),
        ({"r_offsets": "z"}, KeyError, "no column"),
        ({"x": "s"}, fst.SchemaError, "share a folder"),
        ({"x": "z", "s": "z"}, fst.SchemaError, "share a folder"),
        ({"r": "z", "s": "z_offsets"}, fst.SchemaError, "share a folder"),
        ({"x": "../z"}, fst.SchemaError, "cannot name"),
        ({"x": None}, fst.SchemaError, "cannot name"),
        (["x", "z"], TypeError, "dict"),
    ],
)
def test_a_rename_that_cannot_be_done_renames_nothing(path, store, names, error, message):
    assert_refused(path, lambda: fst.rename_columns(path, names), error, message)


def test_update_attrs_keeps_the_others(path, store):
    assert fst.update_attrs(path, {"n": np.int64(3)}).attrs == {"model": "m", "n": 3}
    assert (fst.open(path).attrs, store.attrs) == ({"model": "m", "n": 3}, {"model": "m"})
    for attrs in ({"featurestore": 1}, {"a": np.nan}, None):
        assert_refused(path, lambda a=attrs: fst.update_attrs(path, a), ValueError, "attrs")


@pytest.mark.parametrize(
    "edit", ["a['note'] = 1", "a.update(b=1)", "del a['c']", "a['c']['layers'] = [2]"]
)
def test_attrs_refuse_a_change_that_would_not_be_stored(path, edit):
    store = fst.write(path, {"y": [0]}, attrs=(attrs := {"c": {"layers": [1]}}))
    with pytest.raises(TypeError, match="update_attrs"):
        exec(edit, {"a": store.attrs})
    assert store.attrs == attrs
    for own in (copy.deepcopy(store.attrs), pickle.loads(pickle.dumps(store.attrs))):
        exec(edit, {"a": own})
        assert own != attrs


def test_attrs_can_be_saved_wherever_a_dict_can(path, tmp_path):
    import torch
    import yaml

    store = fst.write(path, {"y": [0]}, attrs=(attrs := {"c": {"layers": [1]}}))
    torch.save([store.attrs, store.attrs["c"]["layers"]], tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True) == [attrs, [1]]
    assert yaml.safe_dump(store.attrs) == yaml.dump(store.attrs) == yaml.dump(attrs)


def test_drop_deletes_only_those_columns(path, store):
    before = identities(path, "x")
    assert contents(fst.drop_columns(path, ["r", "s"])) == plain({"x": OLD["x"]})
    assert sorted(os.listdir(path)) == ["x", "zarr.json"]
    assert identities(path, "x") == before


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [(["x", "q"], KeyError, "no column 'q'"), (["x", "r", "s"], ValueError, "leave no column")],
)
def test_a_drop_that_cannot_be_done_drops_nothing(path, store, names, error, message):
    assert_refused(path, lambda: fst.drop_columns(path, names), error, message)


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, lambda k: pd.Series(k, dtype=object)])
def test_lookup_gives_rows_in_the_order_asked(path, kind):
    store = fst.write(path, OLD | {"id": 100 - np.arange(ROWS)}, **OPTIONS)
    view = store.take(slice(2, None))
    for column, keys in [("s", ["röw 17", "röw 2", "röw 17"]), ("id", [83, 98, 83])]:
        found = view.lookup(kind(keys), column=column, memory="1KB")
        assert found.indices.tolist() == [17, 2, 17]
        assert len(view.lookup(kind([]), column=column)) == 0


@pytest.mark.parametrize(
    ("column", "keys"),
    [
        ("s", ["a", "A"]),
        ("s", [1]),
        ("s", ["a", None]),
        ("id", [257]),
        ("id", [-255]),
        ("id", [1.5]),
        ("id", [np.nan]),
        ("id", [2**70]),
        ("id", ["1"]),
        ("id", [b"1"]),
        ("id", [1, None]),
    ],
)
def test_lookup_of_an_absent_key_is_a_key_error(path, column, keys):
    store = fst.write(path, {"s": ["a", "1"], "id": np.array([0, 1], np.uint8)})
    with pytest.raises(KeyError, match=column) as caught:
        store.lookup(keys, column=column)
    assert isinstance(caught.value, fst.FeatureStoreError)


def test_lookup_refuses_only_the_keys_that_several_rows_hold(path):
    store = fst.write(path, {"id": ["a", "b", "a"]})
    assert store.lookup("b").indices.tolist() == [1]
    with pytest.raises(fst.SchemaError, match="duplicate"):
        store.lookup(["b", "a"])
