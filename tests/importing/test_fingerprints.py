"""An import that the first release began is recognised, unless that release misread its input."""

import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray

import featurestore as fst
from featurestore._ingest.resolve import resolve

# What the first release gave, with # for each hash of files or of values.
FILES = (
    "('#', Reading(selection=Selection(keys={keys}, only={only}), stack=False, concat=False, "
    "label=None, counted=None, trust=False, single=False))"
)
PLAIN, KEYED = FILES.format(keys=None, only=None), FILES.format(keys={"x": "v"}, only=None)
TABLE = (
    "('#', TableOptions(files={}, columns=None, text=(), optional=(), separator=None, "
    "decimal=None, encoding='utf-8-sig'))"
)


def fingerprint(data):
    return re.sub("[0-9a-f]{64}", "#", resolve(data).fingerprint())


@pytest.fixture
def frame():
    frame = pd.DataFrame({"v": [0.5, 1.5], "y": ["a", "b"], "at": pd.to_datetime(["2024"] * 2)})
    frame.to_csv("a.csv")
    frame.to_parquet("a.parquet")
    frame.to_pickle("a.pkl")
    frame.to_parquet("parts", partition_cols=["y"])
    frame.set_index("y").to_parquet("named.parquet")
    frame.set_axis(["a", "b"]).to_parquet("index.parquet")
    frame.set_axis(["a", "b"]).to_pickle("index.pkl")
    frame.assign(took=pd.Timedelta("1s")).to_parquet("took.parquet")
    np.savez("a.npz", v=frame["v"])
    with h5py.File("a.h5", "w") as file:
        file["v"], file.attrs["model"] = frame["v"], "m"
    dataset = xarray.Dataset({"v": ("row", frame["v"])})
    dataset.to_zarr("a.zarr", consolidated=False)
    dataset.assign(at=("row", frame["at"])).to_zarr("dates.zarr", consolidated=False)
    dataset.to_netcdf("a.nc", engine="h5netcdf")
    return frame


def test_inputs_whose_rows_are_the_same_keep_their_fingerprints(frame):
    for name in ("a.npz", "a.h5", "a.zarr", "a.parquet", "named.parquet", "parts/y=a/*"):
        assert fingerprint(name) == PLAIN
    assert fingerprint(fst.files("a.pkl", trust=True, entries="columns")) == PLAIN
    assert fingerprint({"x": "a.npz"}) == FILES.format(keys=None, only="'x'")
    for name in ("parts/*/*", "index.parquet", "took.parquet", "dates.zarr", "a.nc"):
        assert fingerprint(fst.files(name, key="v")) == KEYED
    for table in ("a.csv", "a.parquet", frame):
        assert fingerprint(fst.table(table, gather={})) == TABLE


def test_corrected_inputs_and_new_options_have_others(frame):
    for name in ("parts/*/*", "index.parquet", "took.parquet", "dates.zarr", "a.nc", "index.pkl"):
        assert fingerprint(fst.files(name, trust=True)) != PLAIN
    Path("v.txt").write_text("ant 0.5 1\n")
    found = [fingerprint(fst.table(name)) for name in ("v.txt", "index.parquet", "took.parquet")]
    found += [fingerprint(fst.files("a.npz", **{k: v})) for k, v in FILE_OPTIONS]
    found += [fingerprint(fst.table("a.csv", **{k: v})) for k, v in TABLE_OPTIONS]
    assert len({*found, PLAIN, TABLE}) == len(found) + 2


FILE_OPTIONS = [("entries", "rows"), ("keep_types", True)]
TABLE_OPTIONS = [("gather", {"x": "v"}), ("quoting", False), ("quoting", True), ("header", True)]


def test_an_input_that_is_now_refused_has_no_fingerprint_to_be_recognised_by():
    Path("t.tsv").write_text('id\ts\na\t"one\nb\ttwo"\n')
    with pytest.raises(fst.SourceError, match="quoting="):
        fingerprint("t.tsv")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.ones(4), external=[("x.raw", 0, 32)])
    Path("x.raw").write_bytes(b"")
    with pytest.raises(fst.SourceError, match="cut short"):
        fingerprint("a.h5")
