"""update and delete."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracles import assert_holds
from safety.jobs import LAYOUT, OPTIONS, assert_tidy, changed, contents, listing, plain, rows

import featurestore as fst
from featurestore._format import schema

pytestmark = pytest.mark.usefixtures("small_shards")

ROWS = 36
OLD, NEW = rows(0, ROWS), rows(0, ROWS, version=1)


@pytest.fixture
def store(path):
    return fst.write(path, OLD, attrs={"model": "m"}, **OPTIONS)


def pick(columns, positions, names="xrs"):
    return {
        name: [columns[name][n] for n in positions] if name == "r" else columns[name][positions]
        for name in names
    }


def shards_written(path, change):
    def inodes():
        files = [file for file in path.glob("*/c/**/*") if file.is_file()]
        return {file.relative_to(path).as_posix(): file.stat().st_ino for file in files}

    # The tag keeps the old files, so that no new one can get the number of one.
    fst.tag(path, "old")
    before = inodes()
    change()
    return sorted(key for key, inode in inodes().items() if before.get(key) != inode)


def assert_sizes_are_true(path, tmp_path):
    store = fst.open(path)
    copy = fst.write(tmp_path / "copy", store)._view.snapshots[0]
    for ours, theirs in zip(store._view.snapshots[0].arrays, copy.arrays, strict=True):
        files = [file for file in (path / ours.name).glob("c/**/*") if file.is_file()]
        assert ours.stored_bytes == sum(file.stat().st_size for file in files)
        assert ours.text_bytes == theirs.text_bytes


@pytest.mark.parametrize("positions", [[0], [35], [33, 7, 8, 18], [-1, 2], list(range(ROWS)), []])
def test_update_by_row(path, tmp_path, store, positions):
    values = pick(NEW, np.arange(len(positions)))
    new = fst.update(path, values, rows=positions)
    assert contents(new) == changed(OLD, np.array(positions) % ROWS if positions else [], values)
    assert (new.attrs, new.complete) == ({"model": "m"}, True)
    assert_tidy(path)
    assert_sizes_are_true(path, tmp_path)


def test_update_by_mask_with_values_computed_lazily_from_the_store(path, store):
    mask = np.arange(ROWS) % 5 == 0
    new = fst.update(path, {"x": -store.filter(mask)["x"].to_dask()}, rows=pd.Series(mask))
    assert contents(new) == plain(OLD | {"x": np.where(mask[:, None], -OLD["x"], OLD["x"])})


def test_only_the_shards_that_change_are_written(path, store):
    def change():
        fst.update(path, pick(NEW, [0, 1], "x"), rows=[30, 9])
        fst.update(path, pick(NEW, [3], "r"), rows=[15])  # Both have three items.

    assert shards_written(path, change) == ["r/c/1/0", "r_offsets/c/0", "x/c/1/0", "x/c/3/0"]


def test_update_by_key_leaves_the_keys_alone(path, store):
    values = {"s": OLD["s"][[20, 3]], "x": NEW["x"][:2]}
    assert shards_written(path, lambda: fst.update(path, values, on="s")) == ["x/c/0/0", "x/c/2/0"]
    assert contents(fst.open(path)) == changed(OLD, [20, 3], values)


@pytest.mark.parametrize("count", [0, 32, ROWS])
def test_insert_appends_new_keys_in_their_order(path, tmp_path, count):
    typed = fst.write(tmp_path / "all", OLD, **OPTIONS)
    fst.write(path, typed.take(slice(count)), **LAYOUT)
    values = pick(NEW, np.arange(12)) | {"s": np.array([*NEW["s"][:11], OLD["s"][31]], object)}
    values = pick(values, [0, 11, *range(1, 11)])
    places = [count, 31, *range(count + 1, count + 11)] if count else range(12)
    for _ in range(2):
        new = fst.update(path, values, on="s", insert=True)
        assert contents(new) == changed(rows(0, count), places, values)
    assert_sizes_are_true(path, tmp_path)


def test_a_frame_with_keys_of_another_dtype(path):
    fst.write(path, {"id": np.array([7, 8, 9], "u1"), "y": np.array([0, 0, 0], "i2")})
    new = fst.update(path, pd.DataFrame({"y": [1.0, 2.0], "id": [9, 7]}, index=[5, 4]), on="id")
    assert (new["y"][:].tolist(), new["y"].dtype) == ([2, 0, 1], "i2")


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": {"x": "float16"}, "compression": "small"},
        {"precision": {"x": fst.KeepBits(3)}, "compression": "fast"},
        {"precision": {"x": "int8"}},
        {"compression": "packed"},
    ],
    ids=["float16", "bits", "int8", "packed"],
)
def test_every_kind_of_column_keeps_its_settings_and_its_other_bits(path, tmp_path, rng, settings):
    def data(count, first):
        return {
            "x": np.maximum(rng.normal(size=(count, 32)), 0).astype("f4"),
            "p": rng.random(count),
            "day": np.datetime64("2020-01-01") + np.arange(first, first + count).astype("m8[D]"),
            "png": np.array([b"%d\0" % n * (n % 3) for n in range(count)], object),
        }

    def settings_of(store):
        columns = store._view.snapshots[0].columns
        blank = {"length": 0, "authors": (), "stored_bytes": 0, "text_bytes": 0}
        return [replace(column, values=replace(column.values, **blank)) for column in columns]

    old, values = fst.write(path, data(30, 0), **settings, **LAYOUT), data(3, 28)
    written = fst.write(tmp_path / "new", values, **settings)
    expected = {n: np.concatenate([old[n][1:28], written[n][:]]) for n in old.columns}
    fst.update(path, values, on="day", insert=True)
    assert_holds(new := fst.delete(path, 0), expected)
    assert settings_of(new) == settings_of(old)
    assert_holds(fst.rename_columns(path, {"x": "z"}).select("z"), {"z": expected["x"]})
    assert_sizes_are_true(path, tmp_path)


ONE, TWO = NEW["x"][:1], NEW["x"][:2]


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ({"x": ONE}, {}, ValueError, "either rows="),
        ({"x": ONE}, {"rows": [0], "on": "s"}, ValueError, "not both"),
        ({"x": ONE}, {"rows": [0], "insert": True}, ValueError, "needs on="),
        ({"x": ONE}, {"rows": [ROWS]}, IndexError, "out of range"),
        ({"x": ONE}, {"rows": [0.5]}, IndexError, "integers"),
        ({"x": ONE}, {"rows": [True]}, IndexError, "each of the 36 stored rows"),
        ({"x": TWO}, {"rows": [35, -1]}, fst.SchemaError, "35 more than once"),
        ({"x": TWO}, {"rows": [0]}, fst.SchemaError, "names 1 rows.*have 2"),
        ({"x": ONE[:, :5]}, {"rows": [0]}, fst.SchemaError, r"shape \(32,\).*Nothing was changed"),
        ({"x": ONE + np.float64(0.1)}, {"rows": [0]}, fst.SchemaError, "exactly"),
        ({"s": [1]}, {"rows": [0]}, fst.SchemaError, "holds string"),
        ({"r": [np.ones((2, 3), int)]}, {"rows": [0]}, fst.SchemaError, "shape"),
        ({"q": [1]}, {"rows": [0]}, KeyError, "no column 'q'"),
        ({"x": ONE, "s": ["röw"]}, {"on": "s"}, KeyError, "equal to 'röw'.*insert=True"),
        ({"x": TWO, "s": ["röw 1"] * 2}, {"on": "s"}, fst.SchemaError, "duplicate keys"),
        ({"x": ONE, "s": ["new"]}, {"on": "s", "insert": True}, fst.SchemaError, "lack 'r'"),
        ({"x": ONE}, {"on": "s"}, fst.SchemaError, "need the key column"),
        ({"x": ONE}, {"on": "x"}, ValueError, "one value in each row"),
    ],
)
def test_a_refused_update_changes_nothing(path, store, data, options, error, message):
    before = listing(path.parent)
    with pytest.raises(error, match=message) as caught:
        fst.update(path, data, **options)
    assert isinstance(caught.value, fst.FeatureStoreError)
    assert listing(path.parent) == before


def test_a_key_that_names_no_single_row_is_refused(path):
    fst.write(path, {"id": [1.0, 1.0, 2.0], "y": [0, 0, 0]})
    with pytest.raises(fst.SchemaError, match="duplicate keys"):
        fst.update(path, {"id": [1], "y": [5]}, on="id")
    with pytest.raises(KeyError, match="no value for the key"):
        fst.update(path, {"id": [np.nan], "y": [5]}, on="id", insert=True)
    assert fst.update(path, {"id": [2], "y": [5]}, on="id")["y"][:].tolist() == [0, 0, 5]


@pytest.mark.parametrize(
    "which", [0, -1, [20, 3, 20], slice(32, None), slice(None), [], np.arange(ROWS) % 2 == 1]
)
def test_delete_is_numpys_and_rows_can_follow(path, tmp_path, store, which):
    kept = np.delete(np.arange(ROWS), which)
    assert contents(fst.delete(path, which, memory=4096)) == plain(pick(OLD, kept))
    assert_tidy(path)
    assert_sizes_are_true(path, tmp_path)
    more = fst.write(path, rows(ROWS, 40), mode="a")
    assert contents(more) == plain(pick(rows(0, 40), [*kept, *range(ROWS, 40)]))


@pytest.fixture
def numbered(path):
    return fst.write(path, {"id": np.arange(40), "y": np.zeros(40, int), "of": np.arange(40) // 2})


def test_a_view_names_its_own_rows_wherever_they_are(path, numbered):
    bad, wrong = numbered.lookup([10, 20, 30]), numbered.lookup([33, 5])
    fst.delete(path, bad)
    before = listing(path)
    fst.delete(path, bad)
    assert listing(path) == before
    kept = np.delete(np.arange(40), [10, 20, 30])
    new = fst.update(path, {"y": [33, 5]}, rows=wrong)
    assert_holds(new.select("id", "y"), {"id": kept, "y": kept * np.isin(kept, [5, 33])})
    with pytest.raises(IndexError, match=r"1 of the view's rows are gone.*refresh"):
        fst.update(path, {"y": [1, 1]}, rows=(mixed := numbered.take([0, 10])))
    assert fst.update(path, {"y": [1]}, rows=mixed.refresh())["y"][:2].tolist() == [1, 0]


def test_delete_by_key(path, tmp_path, numbered):
    fst.delete(path, [30, 0, 30], on="id")
    fst.delete(path, {7}, on="id")
    fst.delete(path, fst.write(tmp_path / "other", {"id": [9, 8]}), on="id")
    store = fst.delete(path, [], on="id")
    store = fst.delete(path, store.filter(store["of"].isin([19])))
    assert store["id"][:].tolist() == sorted(set(range(38)) - {0, 7, 8, 9, 30})


def test_a_delete_that_names_no_certain_rows_deletes_none(path, tmp_path, numbered):
    other, before = fst.write(tmp_path / "other", {"id": [1]}), listing(path)
    for which, on, message in [
        ([1, 40], "id", "no row has 'id' equal to 40"),
        ([3], "of", r"duplicate keys.*store.filter\(store\['of'\].isin"),
        (numbered.take([3])["id"], None, "looks like keys.*on="),
        (pd.Series([3], name="id"), None, "looks like keys.*on="),
        (["a"], None, "looks like keys.*on="),
        (other, None, "store"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            fst.delete(path, which, on=on)
    assert listing(path) == before


def test_delete_writes_nothing_before_the_first_deleted_rows_shard(path):
    fst.write(path, {"x": OLD["x"]}, **LAYOUT)
    assert shards_written(path, lambda: fst.delete(path, [30, 17])) == [
        f"x/c/{number}/0" for number in (2, 3, 4)
    ]


def test_deleted_values_are_gone_from_the_disk(path):
    fst.write(path, {"name": ["public", "secret"]}, compression="none")
    fst.delete(path, [1])
    assert not any(b"secret" in data for data in listing(path.parent).values())


def test_rows_in_a_damaged_chunk_can_be_deleted_and_no_others_pass_as_good(path):
    fst.write(path, {"x": OLD["x"]}, compression="none", **LAYOUT)
    (path / "x/c/1/0").write_bytes(b"\xff" + (path / "x/c/1/0").read_bytes()[1:])
    with pytest.raises(fst.CorruptStoreError, match="8:12"):
        fst.delete(path, [0])
    assert_holds(fst.delete(path, range(8, 12)), {"x": np.delete(OLD["x"], range(8, 12), 0)})


def test_a_column_on_another_disk_is_not_changed_in_place(path, tmp_path, store):
    (path / "x").rename(tmp_path / "elsewhere")
    (path / "x").symlink_to(tmp_path / "elsewhere")
    before = listing(tmp_path / "elsewhere")
    assert contents(fst.update(path, {"x": ONE}, rows=[9])) == changed(OLD, [9], {"x": ONE})
    assert listing(tmp_path / "elsewhere") == before


def test_delete_keeps_to_memory(scratch, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 4 << 20)
    path, y = scratch / "store", np.arange(2_000_000)
    fst.write(path, {"y": y}, compression="none")
    mask = y % 3 == 0
    tracemalloc.start()
    try:
        store = fst.delete(path, mask, memory="2MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20  # Of 16 MB.
    assert np.array_equal(store["y"][:], y[~mask])
