"""Arrow streams and Parquet datasets, against what their own libraries give back."""

import datetime
import decimal
import json
import os
import pickle
import uuid
from pathlib import Path

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._sources.resolve import resolve
from featurestore._write.options import WriteOptions

COLUMNS = {
    "id": [2**53 + 1, 2**53 + 3, 5],
    "score": [0.5, 0.25, 1.0],
    "y": ["cat", "", "cat"],
    "x": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
}
TABLE = pa.table(COLUMNS)
STREAMS = {
    "table": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "reader": lambda: pa.RecordBatchReader.from_batches(
        TABLE.schema, [TABLE.to_batches()[0][:0], *TABLE.to_batches(2)]
    ),
    "iterator": lambda: iter(TABLE.to_batches(2)),
    "dataset": lambda: pyarrow.dataset.dataset(TABLE),
    "polars": lambda: pl.DataFrame(COLUMNS).cast(
        {"y": pl.Categorical, "x": pl.Array(pl.Float64, 2)}
    ),
    "polars query": lambda: pl.LazyFrame(COLUMNS),
    "polars columns": lambda: pl.DataFrame(COLUMNS).to_dict(),
    "duckdb": lambda: duckdb.connect().from_arrow(TABLE),
    "hugging face": lambda: datasets.Dataset.from_dict(COLUMNS),
    "hugging face stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_an_arrow_stream_gives_its_columns_exactly(kind, path):
    store = fst.write(path, STREAMS[kind]())
    assert {name: store[name][:].tolist() for name in store.columns} == COLUMNS
    assert store["id"].dtype == np.int64


def test_a_stream_is_read_in_batches_and_its_errors_stay_its_own(path):
    asked = []

    def batches():
        for number in range(50):
            asked.append(number)
            yield pa.record_batch({"x": np.full(1000, number)})
        raise KeyError("mine")

    def stream():
        return pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())

    next(resolve(stream()).batches(0, WriteOptions.check(memory="64KB")))
    assert len(asked) < 5
    with pytest.raises(KeyError, match="mine"):
        fst.write(path, stream())
    assert not path.exists()


def test_a_hugging_face_dataset_as_it_is_seen(path):
    features = datasets.Features(
        x=datasets.Array2D((2, 2), "float32"), y=datasets.ClassLabel(names=["cat", "dog"])
    )
    x, y = np.arange(24, dtype="f4").reshape(6, 2, 2), np.arange(6) % 2
    whole = datasets.Dataset.from_dict({"x": x, "y": y}, features)
    store = fst.write(path, whole.select([4, 1, 3]))
    assert_holds(store, {"x": x[[4, 1, 3]], "y": [0, 1, 1]})
    assert store.attrs == {"y": {"names": ["cat", "dog"]}}
    assert_holds(fst.write("b.zarr", whole.with_format("numpy", columns=["y"])), {"y": y})
    assert_holds(fst.write("c.zarr", {"x": whole["x"], "y": whole["y"]}), {"x": x, "y": y})
    doubled = whole.with_transform(lambda batch: {"z": [2 * n for n in batch["y"]]})
    assert_holds(fst.write("d.zarr", doubled), {"z": 2 * y})
    with pytest.raises(fst.FeatureStoreError, match=r"data\['train'\]"):
        fst.write("e.zarr", datasets.DatasetDict(train=whole))


def test_arrow_types_that_are_more_than_their_cells(path):
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    query = f"""select * from (values
        (1.10::decimal(5, 2), '{ids[0]}'::uuid, {{'a': 1, 'b': {{'c': 'u'}}}}, [['a'], ['b']]),
        (2.25, '{ids[1]}', {{'a': 2, 'b': {{'c': 'v'}}}}, [['c'], ['d']])) t(price, id, s, words)"""
    expected = {
        "price": ["1.10", "2.25"],
        "id": list(map(str, ids)),
        "s_a": [1, 2],
        "s_b_c": ["u", "v"],
        "words": np.array([[["a"], ["b"]], [["c"], ["d"]]]),
    }
    connection = duckdb.connect()
    with pytest.raises(fst.SourceError, match=r"decimals in 'price'.*text=\['price'\]"):
        fst.write(path, connection.sql(query))
    assert_holds(fst.write(path, fst.table(connection.sql(query), text="price")), expected)
    connection.sql(query).write_parquet("a.parquet")
    assert_holds(fst.write("b.zarr", "a.parquet"), expected)


def through_parquet(relation):
    relation.write_parquet("a.parquet")
    return "a.parquet"


@pytest.mark.parametrize("saved", [through_parquet, lambda relation: relation])
def test_uuids_and_intervals_at_any_depth(path, saved):
    query = """select id, [id, id] ids, {'n': 1, 'id': id, 'took': took} s, took, [took] laps,
        null::interval never from (values
        (uuid '00000000-0000-0000-0000-000000000041', interval 3 day),
        (uuid 'ffffffff-0000-0000-0000-000000000042', interval '1 day 2 hours 3 ms')) t(id, took)"""
    connection = duckdb.connect()
    frame = connection.sql(query).df()
    ids, took = list(map(str, frame["id"])), frame["took"].to_numpy()
    names = ["id", "ids", "s_id", "s_took", "took", "laps"]
    source = fst.table(saved(connection.sql(query)), columns=names, keep_types=True)
    expected = ids, np.transpose([ids, ids]), ids, took, took, took[:, None]
    assert_holds(fst.write(path, source), dict(zip(names, expected, strict=True)))

    source = fst.table(saved(connection.sql(query)), columns=["took", "never"], optional=["never"])
    text = fst.write("text.zarr", source)
    assert list(map(pd.Timedelta, text["took"][:])) == list(frame["took"])
    assert text["never"][:].tolist() == ["", ""]

    months = saved(connection.sql("select unnest([interval 1 day, interval 1 month]) term"))
    with pytest.raises(fst.SourceError, match=r"column 'term' at row 1 .* months"):
        fst.write("months.zarr", months)


def test_nulls_in_a_stream(path):
    table = pa.table({"n": [1, None], "v": [None, 0.5]})
    with pytest.raises(fst.SourceError, match=r"column 'n' at row 1.*optional=\['n'\]"):
        fst.write(path, table)
    source = fst.table(table, optional=["n", "v"])
    assert_holds(fst.write(path, source), {"n": [1, np.nan], "v": [np.nan, 0.5]})


@pytest.mark.parametrize(
    "column",
    [
        pa.array,
        lambda values: pa.chunked_array([values]),
        lambda values: pa.array(values).dictionary_encode(),
        lambda values: pa.array([[value] for value in values]),
        lambda values: pa.table({"a": values}),
        pd.Categorical,
        lambda values: pd.Series(pd.Categorical(values)),
        lambda values: pd.array(values, "Int64"),
        lambda values: pd.DataFrame({"a": pd.array(values, "int64[pyarrow]")}),
        pl.Series,
    ],
)
def test_integers_are_not_rounded_to_make_room_for_gaps(column, path):
    with pytest.raises(fst.SchemaError, match=r"(?i)column 'x'.*(missing|masked)"):
        fst.write(path, {"x": column([2**53 + 1, None])})
    exact = fst.write(path, {"x": column([2**53 + 1, 1])})
    assert exact["x"][:].ravel().tolist() == [2**53 + 1, 1]


def test_ragged_lists_from_arrow(path, clips):
    column = pa.array([clip.tolist() for clip in clips], pa.list_(pa.list_(pa.float32())))
    assert_holds(fst.write(path, pa.table({"x": column}), ragged="x"), {"x": clips})
    tokens = [[1, 2], [], [3]]
    for own in (pa.array(tokens), pl.Series(tokens)):
        assert_holds(fst.write(path, {"x": own}, ragged="x", mode="w"), {"x": tokens})
    with pytest.raises(fst.SourceError, match=r"ragged=\['x'\]"):
        fst.write("b.zarr", pa.table({"x": column}))


@pytest.mark.parametrize(
    "labels",
    [
        [0, 10, 2, 0],
        ["007", "7", "a b/c=d", "007"],
        ["1", "2", "1", "2"],
        [True, False, True, True],
        [0.5, 1.0, 0.5, 2.0],
        pd.Categorical(["cat", "owl", "cat", "cat"]),
    ],
)
def test_partitions_are_columns(labels):
    frame = pd.DataFrame({"id": np.arange(4), "y": labels, "fold": [1, 1, 2, 2]})
    frame.to_parquet("lr=0.1", partition_cols=["y", "fold"])
    Path("lr=0.1/_SUCCESS").touch()
    listed = fst.files(Path("lr=0.1").rglob("*.parquet"))
    for source in ("lr=0.1", "lr=0.1/**/*.parquet", listed, fst.table("lr=0.1")):
        store = fst.write("a.zarr", source, mode="w")
        found = store.take(np.argsort(store["id"][:]))
        assert {name: found[name][:].tolist() for name in store.columns} == frame.to_dict("list")
        assert store["y"].dtype == frame["y"].to_numpy().dtype


def test_partitions_beside_other_options(path):
    table = pa.table({"v": [[1.0], [2.0], [3.0]], "y": ["a", None, "b"]})
    pq.write_to_dataset(table, "d", partition_cols=["y"])
    with pytest.raises(fst.SourceError, match=r"no value in column 'y'.*optional="):
        fst.write(path, "d")
    source = fst.table("d", columns={"x": "v", "label": "y"}, optional="y")
    assert_holds(fst.write(path, source, mode="w"), {"x": [[2], [1], [3]], "label": ["", "a", "b"]})
    assert_holds(fst.write("b.zarr", {"x": "d/*/*.parquet"}), {"x": [[2], [1], [3]]})
    assert fst.write("c.zarr", "d/y=a/*.parquet").columns == ("v",)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(10, 16, 2, name="id"), {"id": [10, 12, 14]}),
        (pd.Index([7, 1, 3], name="id"), {"id": [7, 1, 3]}),
        (pd.Index(["ant", "bee", "cat"]), {"index": ["ant", "bee", "cat"]}),
        (pd.MultiIndex.from_arrays([[1, 1, 2], list("abc")], names=["n", None]), None),
        (pd.Index([7, 1, 3]), {}),
    ],
)
def test_an_index_is_a_column_unless_it_only_numbers_the_rows(index, expected):
    expected = {"n": [1, 1, 2], "index": list("abc")} if expected is None else expected
    frame = pd.DataFrame({"v": [0.5, 1.5, 2.5]}, index)
    frame.to_parquet("a.parquet")
    frame.to_pickle("a.pkl")
    sources = ["a.parquet", fst.table("a.parquet"), fst.files("a.pkl", trust=True)]
    for source in (*sources, frame, fst.table(frame), pa.Table.from_pandas(frame)):
        assert_holds(fst.write("a.zarr", source, mode="w"), {"v": [0.5, 1.5, 2.5], **expected})


@pytest.mark.parametrize(
    ("saved", "column"),
    [
        ({"name": "__index_level_0__"}, "index"),
        ({"name": None}, "index"),
        ({"name": "id", "field_name": "__index_level_0__"}, "id"),
        (None, "index"),
    ],
)
def test_an_index_as_old_releases_of_pandas_saved_it(saved, column, path):
    table = pa.table({"v": [0.5, 1.5], "__index_level_0__": ["ant", "bee"]})
    if saved:
        pandas = {"index_columns": ["__index_level_0__"], "columns": [{"name": "v"}, saved]}
        table = table.replace_schema_metadata({"pandas": json.dumps(pandas)})
    pq.write_table(table, "a.parquet")
    assert_holds(fst.write(path, "a.parquet"), {"v": [0.5, 1.5], column: ["ant", "bee"]})


@pytest.mark.parametrize("kind", [pa.list_(pa.int8()), pa.list_(pa.int8(), 2), "frame"], ids=str)
def test_the_advice_for_null_lists_works(kind, path):
    lists = [[1, 2], None, [3, 4]]
    if kind == "frame":
        table = pd.DataFrame({"v": lists})
    else:
        table = pa.table({"v": pa.array(lists, kind)})
        with pytest.raises(fst.SourceError, match=r"row 1.*optional=\['v'\].*ragged=\['v'\]"):
            fst.write(path, table)
    store = fst.write(path, fst.table(table, optional="v"), ragged="v")
    assert [row.tolist() for row in store["v"][:]] == [[1, 2], [], [3, 4]]


@pytest.mark.damages_store
@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2)], ids=str)
def test_the_advice_for_null_bytes_works(kind, path):
    pq.write_table(pa.table({"v": pa.array([b"ab", None], kind)}), "a.parquet")
    with pytest.raises(fst.SourceError, match=r"row 1.*optional=\['v'\]"):
        fst.write(path, "a.parquet")
    assert fst.write(path, fst.table("a.parquet", optional="v"))["v"][:].tolist() == ["ab", ""]
    source = fst.table("a.parquet", optional="v", keep_types=True)
    assert fst.write("b.zarr", source)["v"][:].tolist() == [b"ab", b""]


def test_no_option_is_advised_for_a_null_that_none_allows(path):
    with pytest.raises(fst.SourceError, match=r"row 1.*leave the column out\.$"):
        fst.write(path, pa.table({"v": [[[1]], [None]]}))


def test_parquet_files_take_the_options_of_other_files(path):
    x = np.arange(12.0).reshape(6, 2)
    for name, rows in (("ant", x[:2]), ("bee", x[2:])):
        gaps = pa.nulls(len(rows), pa.int8())
        pq.write_table(pa.table({"v": rows.tolist(), "gaps": gaps}), f"{name}.parquet")
        np.save(f"{name}.npy", rows[:, 0])
    labelled = fst.write(path, fst.files("*.parquet", key="v", label="stem"))
    assert_holds(labelled, {"x": x, "y": ["ant"] * 2 + ["bee"] * 4})
    paired = {"x": fst.files("*.parquet", key="v"), "y": "*.npy"}
    assert_holds(fst.write("paired.zarr", paired), {"x": x, "y": x[:, 0]})
    stacked = fst.write("stacked.zarr", fst.files("*.parquet", key="v", stack=True), ragged="x")
    assert_holds(stacked, {"x": [x[:2], x[2:]]})
    np.save("ant.npy", x[:3, 0])
    np.save("bee.npy", x[3:, 0])
    with pytest.raises(fst.SourceError, match="equally many rows in each pair"):
        fst.write("uneven.zarr", paired)


def test_features_are_gathered_by_name_from_each_file(path):
    pq.write_table(pa.table({"f0": [0], "f1": [1]}), "a.parquet")
    pq.write_table(pa.table({"f1": [3], "f0": [2]}), "b.parquet")
    assert_holds(
        fst.write(path, fst.table("*.parquet", gather={"x": "f*"})), {"x": [[0, 1], [2, 3]]}
    )
    column = {"z": fst.table("*.parquet", gather={"x": "f*"})}
    assert_holds(fst.write("b.zarr", column), {"z": [[0, 1], [2, 3]]})


def test_times_and_decimals_become_text_that_loses_nothing():
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["2024-03-30 12:00", "2024-03-31 12:00"]).tz_localize("CET"),
            "took": pd.to_timedelta(["1.5s", "2 days"]).as_unit("ms"),
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "day": [datetime.date(2024, 1, 2), datetime.date(1900, 1, 1)],
            "price": [decimal.Decimal("0.10"), decimal.Decimal("12345678901234567890.25")],
        }
    )
    frame.attrs["model"] = "m"
    frame.to_parquet("a.parquet")
    Path("a.pkl").write_bytes(pickle.dumps(frame))
    for source in ("a.parquet", fst.table(frame), fst.files("a.pkl", trust=True)):
        store = fst.write("a.zarr", source, mode="w")
        assert list(map(pd.Timestamp, store["at"][:])) == frame["at"].tolist()
        assert list(map(pd.Timedelta, store["took"][:])) == frame["took"].tolist()
        for name in ("month", "day", "price"):
            assert store[name][:].tolist() == list(map(str, frame[name]))
    assert fst.write("b.zarr", "a.parquet").attrs == {"model": "m"}


@pytest.mark.damages_store
def test_dates_and_bytes_keep_their_types_when_asked():
    at = np.array(["2024-01-02T03:04:05", "NaT"], "M8[ms]")
    columns = {"at": at, "took": at - at[0], "raw": np.array([b"\xff\0", b"a"], object)}
    pq.write_table(table := pa.table(columns), "a.parquet")
    with pytest.raises(fst.SourceError, match="keep_types=True"):
        fst.write("a.zarr", fst.files("a.parquet", key="raw"))
    options = {"keep_types": True, "optional": ["at", "took"]}
    sources = [fst.table(own, **options) for own in ("a.parquet", pd.DataFrame(columns))]
    for source in (table, fst.files("a.parquet", keep_types=True), *sources):
        store = fst.write("a.zarr", source, mode="w")
        assert_holds(store, columns)
        assert store["at"].dtype == at.dtype
    np.save("a.npy", at)
    assert_same(fst.write("b.zarr", fst.files("a.npy", keep_types=True))["x"][:], at)


def test_a_footer_that_counts_too_few_rows(path):
    pq.write_table(pa.table({"v": np.arange(60)}), "a.parquet", row_group_size=20)
    data = Path("a.parquet").read_bytes()
    # In Thrift's compact form, the next field as an i64, with twice its value.
    for old, new, count in ((b"\x16\x78", b"\x16\x50", 1), (b"\x16\x28\x26", b"\x16\x14\x26", 3)):
        assert data.count(old) == count
        changed = data.replace(old, new)
        Path("a.parquet").write_bytes(changed.replace(b"\x16\x78", b"\x16\x3c"))
        for source in ("a.parquet", fst.table("a.parquet")):
            with pytest.raises(fst.SourceError, match=r"a\.parquet .*damaged.*counts"):
                fst.write(path, source)


@pytest.mark.parametrize("read", [fst.files, fst.table])
@pytest.mark.parametrize("nested", [False, True])
def test_long_strings_in_a_dictionary_come_within_memory(read, nested):
    values = pa.DictionaryArray.from_arrays(np.arange(600) % 2, ["a" * 100_000, "b"])
    if nested:
        values = pa.ListArray.from_arrays(np.arange(601), values)
    pq.write_table(pa.table({"v": values}), "a.parquet", store_schema=False)
    batches = resolve(read("a.parquet")).batches(0, WriteOptions.check(memory="8MB"))
    sizes = [sum(map(len, batch["v"].flat)) for batch in batches]
    assert sum(sizes) == 300 * 100_001
    assert max(sizes) < 2 << 20


def test_a_table_of_several_files_resumes_from_any_row():
    os.mkdir("d")
    for number, rows in enumerate(np.split(np.arange(30), [7, 7, 20])):
        pq.write_table(pa.table({"v": rows}), f"d/{number}.parquet", row_group_size=4)
    for start in (0, 3, 7, 20, 29):
        batches = resolve(fst.table("d")).batches(start, WriteOptions.check(memory=1024))
        assert_same(np.concatenate([batch["v"] for batch in batches]), np.arange(start, 30))
    pq.write_table(pa.table({"v": [1], "w": [2]}), "d/9.parquet")
    with pytest.raises(fst.SourceError, match=r"9\.parquet has a column 'w'"):
        fst.write("a.zarr", fst.table("d"))
