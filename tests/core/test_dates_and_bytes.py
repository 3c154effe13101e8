"""Columns of dates, durations and bytes. Every store here is also read by plain zarr and xarray."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from oracles import assert_holds, assert_same

import featurestore as fst

WHEN = np.array(["2024-02-29T12:00:00.123456789", "NaT", "1900-01-01", "2024-03-01"], "M8[ns]")
BLOBS = [b"\x89PNG\r\n\xff" * 9, b"", b"a\0\0", b"a"]
DATA = {"when": WHEN, "blob": np.array(BLOBS, object), "x": np.eye(4, dtype="f4")}


@pytest.fixture
def store(path):
    return fst.write(path, DATA | {"blob": BLOBS})


@pytest.mark.parametrize(
    "dtype", ["M8[Y]", "M8[D]", "M8[s]", ">M8[us]", "M8[15m]", "m8[ns]", "m8[h]"]
)
def test_times_keep_their_unit_and_nat(path, dtype):
    times = np.arange(-30, 30).astype(dtype).reshape(20, 3)
    times[::3, 1] = "NaT"
    data = {
        "one": times[:, 1],
        "three": times,
        "some": [row[: n % 4] for n, row in enumerate(times)],
    }
    options = {"ragged": "some", "chunk_size": 64, "compression": "packed"}
    fst.write(path, {name: rows[:7] for name, rows in data.items()}, **options)
    store = fst.write(path, {name: rows[7:] for name, rows in data.items()}, mode="a")
    assert {store[name].dtype for name in data} == {times.dtype.newbyteorder("=")}
    assert_holds(store, data)
    assert_same(store["three"][[19, 0, 0], 1], times[[19, 0, 0], 1])
    assert store["one"][1] == times[1, 1]
    assert str(times[0, 0])[:10] in repr(store.select("three").head())
    assert_same(store.to_pandas()["one"].to_numpy(), times[:, 1])


def test_an_array_of_either_has_version_2(tmp_path):
    for name in ("when", "blob"):
        fst.write(tmp_path / name, {name: DATA[name]})
        root = json.loads((tmp_path / name / name / "zarr.json").read_text())
        assert root["attributes"]["featurestore"]["version"] == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([datetime.date(2024, 2, 29), pd.NaT], np.array(["2024-02-29", "NaT"], "M8[D]")),
        ([datetime.datetime(1, 1, 1, 0, 0, 0, 5)], np.array(["0001-01-01T00:00:00.000005"], "M8")),
        (list(map(pd.Timestamp, WHEN)), WHEN),
        (pd.Series(WHEN), WHEN),
        ([pd.NaT, datetime.timedelta(seconds=1)], np.array(["NaT", 10**6], "m8[us]")),
        ([np.datetime64("1970"), np.datetime64(5, "s")], np.array([0, 5], "M8[s]")),
        (np.array([b"ab", b"c"]), np.array([b"ab", b"c"], object)),
        (pd.Series(BLOBS), DATA["blob"]),
        ([BLOBS[:2], BLOBS[2:]], DATA["blob"].reshape(2, 2)),
    ],
)
def test_they_are_taken_as_python_pandas_and_numpy_give_them(path, given, expected):
    column = fst.write(path, {"c": given})["c"]
    assert column.dtype == expected.dtype
    assert_same(column[:], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"day": WHEN[:1]}, "cannot hold 2024-02-29T12"),
        ({"when": np.array(["9999-01-01"], "M8[D]")}, "cannot hold 9999"),
        ({"when": pd.Series(WHEN[:1]).dt.tz_localize("UTC")}, "time zone.*tz_convert"),
        ({"when": [1]}, "holds int64"),
        ({"when": np.ones(1, "m8[s]")}, "holds timedelta64"),
        ({"when": ["2024-01-01"]}, "holds string"),
        ({"when": [None]}, "NaT"),
        ({"blob": ["text"]}, "Encode"),
        ({"blob": b"a"}, "put it in a list"),
        ({"blob": [[b"a", "b"]]}, "both text and bytes"),
    ],
)
def test_what_would_change_on_the_way_in_is_refused(path, change, message):
    good = {"day": WHEN[3:].astype("M8[D]"), "when": WHEN[3:], "blob": [b"a"]}
    with fst.writer(path) as writer:
        writer.append(good)
        with pytest.raises(fst.SchemaError, match=message):
            writer.append(good | change)
        writer.append(good | {"day": good["when"], "when": good["day"]})
    assert_holds(fst.open(path), {name: [rows[0]] * 2 for name, rows in good.items()})


def test_batches_copies_and_dask_keep_them(store, tmp_path):
    (batch,) = store.batches(4)
    arrays = dict(zip(store.columns, store.to_dask(), strict=True))
    for name, values in DATA.items():
        assert_same(batch[name], values)
        assert_same(arrays[name].compute(), values)
    assert [type(row) for row in store["blob"]] == [bytes] * 4
    for number, source in enumerate([store, store._view.location, arrays]):
        assert_holds(fst.write(tmp_path / f"copy{number}", source), DATA)
    shuffled = fst.write(tmp_path / "shuffled", store, shuffle=True, seed=0)
    assert_holds(shuffled.take(shuffled["x"][:].argmax(0)), DATA)
    fst.write(tmp_path / "grown", store.take([]))
    assert_holds(fst.write(tmp_path / "grown", store, mode="a"), DATA)
    store.verify()


def test_ragged_rows_of_them_can_be_padded(path):
    data = {"when": [WHEN[:1], WHEN[2:]], "blob": [BLOBS[:1], BLOBS[2:]]}
    store = fst.write(path, data, ragged=list(data))
    for name, pad in (("when", np.datetime64("NaT", "s")), ("blob", b"")):
        (batch,) = store.select(name).batches(2, pad=pad)
        assert_same(batch[name].ravel(), DATA[name])
        with pytest.raises(ValueError, match="cannot be padded"):
            store.select(name).batches(2, pad=0)
        with pytest.raises(ValueError, match="cannot be pooled"):
            store[name].pool()


def test_they_can_be_compared_and_looked_up(store):
    assert (store["blob"] == b"a\0\0").tolist() == [False, False, True, False]
    assert store.lookup([b"a", b"a\0\0"], column="blob").indices.tolist() == [3, 2]
    for day in ("2024-03-01", datetime.date(2024, 3, 1), pd.Timestamp(2024, 3, 1), WHEN[3]):
        assert (store["when"] < day).tolist() == [True, False, True, False]
        assert store.lookup(day, column="when").indices.tolist() == [3]
    assert store.lookup([pd.Timestamp(WHEN[0])], column="when").indices.tolist() == [0]
    with pytest.raises(ValueError, match="cannot hold 9999"):
        store.filter(store["when"] < "9999-12-31")
    for name, key in (("blob", "a"), ("blob", b"a\0"), ("when", 5), ("when", "2024-02-29")):
        with pytest.raises(KeyError, match=name):
            store.lookup([key], column=name)


def test_they_can_be_counted_and_split_by(path):
    data = {"day": np.repeat(WHEN.astype("M8[D]"), 10), "blob": np.repeat(DATA["blob"], 10)}
    store = fst.write(path, data)
    assert store["blob"].unique().tolist() == sorted(BLOBS)
    assert_same(store["day"].unique(), np.unique(data["day"]))
    for name in data:
        assert store[name].value_counts().tolist() == [10] * 4
        for part in store.split([0.5, 0.5], groups=name):
            assert part[name].value_counts().tolist() == [10, 10]
    assert {len(part) % 10 for part in store.split([0.5, 0.5], key="blob")} == {0}


def test_frames_and_summaries_show_them(store):
    frame = store.to_pandas()
    pd.testing.assert_series_equal(frame["when"], pd.Series(WHEN, name="when"))
    assert frame["blob"].tolist() == BLOBS
    head = store.select("when", "blob").head()
    for shown in (repr(head), head._repr_html_()):
        assert "(63 B)" in shown and "NaT" in shown
    assert "datetime64[ns]" in repr(store) and "bytes" in store._repr_html_()
    for name in ("when", "blob"):
        with pytest.raises(fst.FeatureStoreError, match="needs real numbers"):
            store[name].describe()


def test_neither_is_a_target(store):
    from sklearn.linear_model import SGDClassifier

    for name in ("when", "blob"):
        with pytest.raises(fst.SchemaError, match=f"column '{name}' holds"):
            fst.sklearn.fit(SGDClassifier(), store, y=name)


def test_torch_gets_bytes_as_they_are_and_dates_only_as_counts(store):
    import torch

    with pytest.raises(ValueError, match=r"'when' holds datetime64.*torch\.int64"):
        fst.torch.Dataset(store)
    options = {"columns": ["when", "blob"], "dtypes": {"when": torch.int64}}
    assert fst.torch.Dataset(store, **options)[2] == (WHEN.view("i8")[2], b"a\0\0")
    with pytest.raises(fst.SchemaError, match="holds NaT"):
        list(fst.torch.loader(store, 4, shuffle=False, **options))
    known = np.flatnonzero(~np.isnat(WHEN))
    ((when, blobs),) = fst.torch.loader(store.take(known), 4, shuffle=False, **options)
    assert (when.tolist(), blobs) == (WHEN[known].view("i8").tolist(), [BLOBS[n] for n in known])
