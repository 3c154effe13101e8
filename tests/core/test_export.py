"""`export` and the Arrow stream, read back by pyarrow, NumPy, DuckDB and Polars."""

import json
import resource
import signal
import subprocess
import sys
import tracemalloc
import warnings

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from oracles import our_threads, shard_files, wait_until
from pyarrow import parquet

import featurestore as fst
from featurestore._export import arrow

ROWS = 300
RNG = np.random.default_rng(0)
DAYS = np.where(np.arange(ROWS) == 7, "NaT", "2024-02-28").astype("M8[D]")
DAYS += np.arange(ROWS).astype("m8[D]")
FIXED = {
    "id": np.arange(ROWS),
    "x": RNG.standard_normal((ROWS, 2, 3), np.float32),
    "half": RNG.standard_normal((ROWS, 4)).astype(np.float16),
    "flag": RNG.random((ROWS, 3)) < 0.5,
    "big": np.full(ROWS, 2**64 - 1, np.uint64),
    "day": DAYS,
    "hour": DAYS.astype("M8[h]"),
    "when": DAYS.astype("M8[us]") + np.timedelta64(5, "us"),
    "wait": np.arange(ROWS).astype("m8[m]"),
    "name": np.array([f"é\0{'🦉' * (n % 9)}." for n in range(ROWS)], object),
    "pair": np.array([["a", ""]] * ROWS, object),
}
COLUMNS = FIXED | {
    "blob": np.array([bytes([n % 256, 0]) for n in range(ROWS)], object),
    "clip": [RNG.standard_normal((n % 4, 2)) for n in range(ROWS)],
    "words": [np.array(["w"] * (n % 3), object) for n in range(ROWS)],
}
ORDER = [*RNG.permutation(ROWS)[:200].tolist(), 7, 7]


def as_lists(name, rows):
    return [np.asarray(COLUMNS[name][row : row + 1]).tolist()[0] for row in rows]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "s.zarr"
    return fst.write(path, COLUMNS, ragged=["clip", "words"], attrs={"model": "a"}, chunk_size=512)


@pytest.mark.parametrize("rows", [range(ROWS), ORDER, []], ids=len)
def test_parquet_and_the_stream_hold_every_value(store, tmp_path, rows):
    view = store.take(rows)
    view.export(tmp_path / "new" / "out.parquet", memory="256KB")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["out.parquet"]
    for table in (parquet.read_table(tmp_path / "new" / "out.parquet"), pa.table(view)):
        table.validate(full=True)
        assert table.to_pydict() == {name: as_lists(name, rows) for name in COLUMNS}
        assert table["x"].type == pa.list_(pa.list_(pa.float32(), 3), 2)
        assert table["clip"].type == pa.list_(pa.list_(pa.float64(), 2))
        assert json.loads(table.schema.metadata[b"featurestore.attrs"]) == {"model": "a"}


def test_parquet_can_be_imported_again(store, path, tmp_path):
    store.select("id", "x", "half", "name", "clip").export(tmp_path / "out.parquet")
    again = fst.write(path, tmp_path / "out.parquet", ragged=["clip"])
    assert pa.table(again).to_pydict() == {n: as_lists(n, range(ROWS)) for n in again.columns}
    assert [again[n].dtype for n in again.columns] == [store[n].dtype for n in again.columns]


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("rows", [ORDER, []], ids=len)
def test_npy(store, tmp_path, name, rows):
    store.take(rows)[name].export(tmp_path / "out.NPY", memory="8KB")
    found, expected = np.load(tmp_path / "out.NPY"), FIXED[name][rows]
    assert (found.tolist(), found.shape) == (expected.tolist(), expected.shape)
    assert found.dtype == expected.dtype or (found.dtype.kind, expected.dtype) == ("U", object)


def test_duckdb_and_polars_query_a_store_and_its_export(store, tmp_path):
    store.export(file := tmp_path / "out.parquet")
    names = [name for name in COLUMNS if name != "wait"]  # Parquet itself has no durations.
    expected = {name: as_lists(name, range(ROWS)) for name in names}
    for frame in (pl.DataFrame(store), pl.read_parquet(file)):
        assert frame.select(names).to_dict(as_series=False) == expected
    for source in ("store", f"'{file}'"):
        table = duckdb.sql(f"select {', '.join(map(json.dumps, names))} from {source} order by id")
        assert pa.table(table).to_pydict() == expected
    assert duckdb.sql("select count(*) from store a join store b using (id)").fetchall() == [
        (ROWS,)
    ]
    assert duckdb.sql("select id from store limit 1").fetchall() == [(0,)]
    wait_until(lambda: not our_threads())


def test_a_stream_that_is_dropped_or_left_open_holds_nothing_up(path):
    store = fst.write(path, {"x": np.zeros((40_000, 1024), np.uint8)})
    reader = pa.RecordBatchReader.from_stream(store)
    assert 0 < len(reader.read_next_batch()) < len(store)
    del reader
    assert not our_threads()
    code = (
        "import sys, pyarrow as pa, featurestore as fst; store = fst.open(sys.argv[1]);"
        "reader = pa.RecordBatchReader.from_stream(store); print(next(reader)['x'][0][0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, path], capture_output=True, timeout=100, check=True
    )
    assert done.stdout.strip() == b"0"


@pytest.mark.parametrize(
    ("columns", "name", "message"),
    [
        (["x", "id"], "out.npy", "one column"),
        (["clip"], "out.npy", "ragged.*parquet"),
        (["blob"], "out.npy", "bytes.*parquet"),
        (["x"], "out.csv", r"\.parquet or \.npy"),
        (["x"], "s3://bucket/out.npy", "local file"),
        (["x"], "folder.npy", "is a folder"),
    ],
)
def test_refusals(store, tmp_path, monkeypatch, columns, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.npy").mkdir()
    with pytest.raises(fst.FeatureStoreError, match=message):
        store.select(columns).export(name)
    assert [file.name for file in tmp_path.iterdir()] == ["folder.npy"]


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        (np.array([1j]), "out.parquet", "complex128.*npy"),
        (np.array([1], "m8[Y]"), "out.parquet", "timedelta64.*npy"),
        (np.array([2**31], "M8[D]"), "out.parquet", "beyond Arrow's range"),
        (np.array([-(2**31) - 1], "M8[D]"), "out.parquet", "beyond Arrow's range"),
        (np.array([2**60], "M8[h]"), "out.parquet", "beyond Arrow's range"),
        (["a\0"], "out.npy", "NUL"),
    ],
)
def test_values_that_a_format_cannot_hold(path, tmp_path, values, name, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.write(path, {"x": values}).export(tmp_path / name)


def test_the_first_and_last_of_arrows_dates(path):
    days = [-(2**31), 2**31 - 1]
    table = pa.table(fst.write(path, {"x": np.array(days, "M8[D]")}))
    assert table["x"].cast(pa.int32()).to_pylist() == days


@pytest.mark.damages_store
@pytest.mark.parametrize("name", ["out.parquet", "out.npy"])
def test_a_failure_leaves_the_old_file_and_nothing_else(path, tmp_path, small_shards, name):
    store = fst.write(path, {"x": RNG.random((ROWS, 32))}, chunk_size=256)
    out = tmp_path / "out" / name
    store.take([0]).export(out)
    out.chmod(0o640)
    old, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(fst.FeatureStoreError, match="File too large"):
            store.export(out, memory="64KB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    shard_files(path, "x")[-1].write_bytes(b"")
    with pytest.raises(fst.CorruptStoreError):
        store.export(out, memory="64KB")
    with pytest.raises((OSError, pa.ArrowException), match="CorruptStoreError"):
        pa.table(store)
    assert [file.read_bytes() for file in out.parent.iterdir()] == [old]
    store.take([0, 1]).export(out)
    assert out.read_bytes() != old
    assert out.stat().st_mode & 0o777 == 0o640


def test_ctrl_c_leaves_nothing(store, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_widened", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        store.export(tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())
    assert not our_threads()


@pytest.mark.parametrize("name", ["out.parquet", "out.npy"])
def test_it_keeps_to_the_budget(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("budget")
    store = fst.write(folder / "s.zarr", {"x": np.zeros((20_000, 512), np.float32)})
    store.take([0]).export(folder / name)
    tracemalloc.start()
    try:
        store.export(folder / name, memory="8MB")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_store_named_like_a_file_gets_a_warning(store, tmp_path):
    with pytest.warns(UserWarning, match=r"Zarr folder.*store\.export"):
        fst.write(tmp_path / "out.parquet", store.select("id"))
    with warnings.catch_warnings(action="error"):
        assert len(fst.write(tmp_path / "out.parquet", store.select("id"), mode="a")) == 2 * ROWS


@pytest.mark.parametrize("dtype", ["M8[10s]", "M8[2D]", "m8[15m]", "m8[20ms]"])
def test_a_unit_with_a_multiple_keeps_its_times(path, dtype):
    times = np.array([3, -7], dtype)
    assert pa.table(fst.write(path, {"t": times}))["t"].to_pylist() == times.tolist()
