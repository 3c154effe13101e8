"""HDF5, netCDF, MATLAB, sparse matrices and joblib, and files with an entry for each row."""

import gzip
import pickle
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import anndata
import h5py
import hdf5storage
import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import torch
import xarray
import zarr
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._sources.resolve import resolve
from featurestore._write.options import WriteOptions


def rows_of(data, start=0):
    batches = list(resolve(data).batches(start, WriteOptions.check(memory=4096)))
    return {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}


def save_h5(name, entries, **options):
    with h5py.File(name, "w", **options) as file:
        file.update(entries)


SAVERS = {
    "a.h5": save_h5,
    "tracked.h5": lambda name, entries: save_h5(name, entries, track_order=True),
    "a.npz": lambda name, entries: np.savez(name, **entries),
    "packed.npz": lambda name, entries: np.savez_compressed(name, **entries),
    "a.safetensors": lambda name, entries: safetensors.numpy.save_file(entries, name),
    "a.pkl": lambda name, entries: Path(name).write_bytes(pickle.dumps(entries)),
    "a.pt": lambda name, entries: torch.save(
        {k: torch.tensor(v) for k, v in entries.items()}, name
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_an_entry_for_each_row(name, path, x, clips, monkeypatch):
    ids = [f"P{number:02}é" for number in range(40)]
    SAVERS[name](name, dict(zip(ids, x[:, 0].copy(), strict=True)))
    source = fst.files(name, entries="rows")
    assert_holds(fst.write(path, source), {"x": x[:, 0], "id": ids})
    with pytest.raises(fst.SourceError, match=r'40 arrays .* entries="rows".*entries="columns"'):
        rows_of(name)
    assert list(rows_of(fst.files(name, entries="columns"))) == ids
    assert rows_of(source, 33)["id"].tolist() == ids[33:]
    assert_same(rows_of({"z": source})["z"], x[:, 0])

    SAVERS[name](name, dict(zip(ids, clips, strict=False)))
    with pytest.raises(fst.SourceError, match=r'unequal length.*entries="rows"'):
        rows_of(name)
    with pytest.raises(fst.SourceError, match=r"Entry P01é .*ragged=\['x'\]"):
        rows_of(source)
    assert_holds(fst.write("b.zarr", source, ragged="x"), {"x": clips, "id": ids[:10]})


def test_entries_in_a_group_or_with_several_arrays(x):
    torch.save({7: {"emb": x[0], "y": 1}, 3: {"emb": x[1], "y": 0}}, "a.pt")
    found = rows_of(fst.files("a.pt", entries="rows"))
    assert (found["id"].tolist(), found["y"].tolist()) == ([7, 3], [1, 0])
    assert_same(rows_of(fst.files("a.pt", entries="rows", key="emb"))["x"], x[:2])
    save_h5("a.h5", {"train/b": x[0], "train/a": x[1], "note": 1})
    assert_same(rows_of(fst.files("a.h5", entries="rows", key="train"))["x"], x[[1, 0]])


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_large_dict_of_tensors(protocol):
    x = torch.arange(2500.0 * 4).reshape(2500, 4)
    # Views, and a late object that is used again.
    entries = {f"{n:0500}": row if n % 2 else row.clone() for n, row in enumerate(x)}
    entries["again"] = entries[f"{1200:0500}"]
    torch.save(entries, "a.pt", pickle_protocol=protocol)
    found = rows_of(fst.files("a.pt", entries="rows"), 2400)
    assert found["id"].tolist() == list(entries)[2400:]
    assert_same(found["x"], x[[*range(2400, 2500), 1200]])
    torch.save((dict(list(entries.items())[:200]), 1), "b.pt")
    assert_same(rows_of(fst.files("b.pt", key=f"0/{7:0500}"))["x"], x[7])


def test_more_entries_than_a_store_has_columns(monkeypatch):
    names = [f"{'long' * 60}{number}" for number in range(4200)]
    # Offsets and sizes as in an archive of over 4 GB.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    np.savez("a.npz", **dict(zip(names, np.arange(4200), strict=True)))
    with pytest.raises(fst.SchemaError, match=r'4,096 columns.*entries="rows"'):
        rows_of("a.npz")
    found = rows_of(fst.files("a.npz", entries="rows"), 4190)
    assert (found["id"].tolist(), found["x"].tolist()) == (names[4190:], list(range(4190, 4200)))


def test_hdf5_attributes_are_kept_or_reported(path, x, y):
    for name, part in (("a.h5", 0), ("b.h5", 1)):
        with h5py.File(name, "w") as file:
            file.attrs.update(model="m", layers=[3, 4], part=part, tag=np.bytes_("v1"))
            file.create_dataset("x", data=x).attrs["unit"] = "logit"
            file.create_dataset("y", data=y, dtype=h5py.enum_dtype({"cat": 0}, "i8"))
    common = {"model": "m", "layers": [3, 4], "tag": "v1", "x": {"unit": "logit"}}
    common["y"] = {"names": {"cat": 0}}
    with warnings.catch_warnings(action="error"):
        assert fst.write(path, "a.h5").attrs == common | {"part": 0}
        assert fst.write("z.zarr", {"z": fst.files("a.h5", key="x")}).attrs["z"]["unit"] == "logit"
    with pytest.warns(UserWarning, match="attributes 'part' .* not stored"):
        assert fst.write("both.zarr", "*.h5").attrs == common
    with h5py.File("a.h5", "a") as file:
        file.attrs.update(link=file["x"].ref, bad=np.nan)
        file["x"].attrs["scale_factor"] = 2
    with pytest.raises(fst.SourceError, match=r"scale_factor.*attrs=\{'x'"):
        fst.write("c.zarr", "a.h5")
    with pytest.warns(UserWarning, match="'bad', 'link'"):
        assert_same(fst.write("c.zarr", "a.h5", attrs={"x": {"scale_factor": 2}})["x"][:], x)


def test_hdf5_whose_values_are_in_a_file_that_is_cut_short(x):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=x, external=[("0.raw", 8, 400), ("1.raw", 0, 10**6)])
    assert_same(rows_of("a.h5")["x"], x)
    Path("1.raw").write_bytes(Path("1.raw").read_bytes()[:-1])
    with pytest.raises(fst.SourceError, match=r"1\.raw, which is cut short"):
        rows_of("a.h5")
    Path("0.raw").unlink()
    with pytest.raises(fst.SourceError, match=r"0\.raw, which is missing"):
        rows_of("a.h5")
    for rows in (slice(None), slice(5, 40)):
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[rows] = h5py.VirtualSource("part.h5", "x", x.shape)[rows]
        with h5py.File("b.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
        save_h5("part.h5", {"x": x[:30]})
        with pytest.raises(fst.SourceError, match=r"part\.h5, which is too short"):
            rows_of("b.h5")


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:Consolidated metadata")
@pytest.mark.filterwarnings("ignore:The 'future.infer_string' option")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata(suffix, layout, path, x, y):
    def save(name, genes):
        labels = {"y": pd.Categorical(names), "n": pd.array(y, "Int64")}
        labels["gaps"] = pd.Categorical([None, *names[1:]])
        data = anndata.AnnData(layout(dense), pd.DataFrame(labels, ids), pd.DataFrame(index=genes))
        data.obsm["pca"] = x[:, 1]
        (data.write_zarr if suffix == "zarr" else data.write_h5ad)(f"{name}.{suffix}")

    dense, names, ids = np.maximum(x[:, 0], 0), [f"type {n}" for n in y], list(map(str, range(40)))
    # anndata 0.12 cannot write the text of pandas 3.
    with pd.option_context("future.infer_string", False):
        for name, genes in (("a", "pqrst"), ("b", "pqrst"), ("c", "qprst")):
            save(name, list(genes))
    key = {"x": "X", "y": "obs/y", "n": "obs/n", "id": "obs/_index", "pca": "obsm/pca"}
    expected = {"x": dense, "y": names, "n": y, "id": ids, "pca": x[:, 1]}
    assert_holds(fst.write(path, fst.files(f"a.{suffix}", key=key), memory="16KB"), expected)
    assert_same(rows_of(fst.files(f"[ab].{suffix}", key="X"), 47)["x"], dense[7:])
    with pytest.raises(fst.SourceError, match=r"has the axes or labels 'q', 'p'.*anndata"):
        rows_of(fst.files(f"?.{suffix}", key="X"))
    with pytest.raises(fst.SourceError, match="has gaps in '/obs/gaps'"):
        rows_of(fst.files(f"a.{suffix}", key="obs/gaps"))


def test_hdf5_of_pandas_and_unknown_filters():
    with h5py.File("a.h5", "w") as file:
        file.create_group("frame").attrs["pandas_type"] = "frame"
        file.create_dataset("z", (3,), "f4", compression=32999, allow_unknown_filter=True)
    for key, message in (("frame", "pandas.read_hdf"), ("z", "filter 32999.*hdf5plugin")):
        with pytest.raises(fst.SourceError, match=message):
            rows_of(fst.files("a.h5", key=key))


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
@pytest.mark.parametrize("name", ["4.nc", "3.nc", "2.zarr", "3.zarr"])
def test_what_xarray_would_give_back(name, path, rng):
    x = rng.normal(size=(5, 5)).round(2)
    x[2, 3] = np.nan
    dataset = xarray.Dataset(
        {
            "x": (("row", "feature"), x, {"unit": "logit"}),
            "gaps": ("row", [1.5, np.nan, 0, 3, 4]),
            "y": ("row", np.array([0, 1, 0, 2, 0], "i4")),
            "seen": ("row", np.arange(5) > 1),
            "name": ("row", np.array(["a", "bc", "é", "", "d"], object)),
        },
        {"feature": np.arange(5) * 10, "time": ("row", pd.date_range("2024-01-01", periods=5))},
        {"model": "m"},
    )
    packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -9999}
    encoding = {"x": packed, "gaps": {"_FillValue": -1.0}}
    if name.endswith("zarr"):
        dataset.to_zarr(name, zarr_format=int(name[0]), encoding=encoding)
    else:
        dataset.to_netcdf(name, engine="h5netcdf" if name == "4.nc" else "scipy", encoding=encoding)
    with xarray.open_dataset(name, engine="zarr" if name.endswith("zarr") else None) as back:
        expected = {key: own.values for key, own in back.variables.items() if key != "feature"}
    np.testing.assert_allclose(expected["x"], x, atol=1e-9)
    expected["time"] = np.datetime_as_string(expected["time"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        store = fst.write(path, name, memory="8KB")
    assert_holds(store, expected)
    assert (store["seen"].dtype, store["y"].dtype) == (bool, np.int32)
    assert store.attrs == {"model": "m", "x": {"unit": "logit"}}


def test_a_zero_that_zarr_chose_as_the_fill_value_is_no_gap():
    group = zarr.open_group("a.zarr", zarr_format=2)
    group.create_array("y", data=np.arange(3), attributes={"_ARRAY_DIMENSIONS": ["row"]})
    assert rows_of("a.zarr")["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_sparse_npz(kind, x):
    dense = np.where(x > 0.5, x, 0).reshape(40, 15)
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(dense).asformat(kind))
    for start in (0, 17):
        assert_same(rows_of("a.npz", start)["x"], dense[start:])
    if kind in ("csr", "csc"):
        arrays = dict(np.load("a.npz"))
        arrays["indices"][5] = 10**6
        np.savez("a.npz", **arrays)
        with pytest.raises(fst.SourceError, match="damaged"):
            rows_of("a.npz")


def test_masked_values_are_not_taken_for_their_raw_ones():
    pd.to_pickle(np.ma.masked_equal([1.0, -9.0], -9), "a.pkl")
    for stack in (False, True):
        with pytest.raises(fst.SourceError, match="masked"):
            rows_of(fst.files("a.pkl", trust=True, stack=stack))


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab(version, path, x, y, clips):
    def save(variables):
        Path("a.mat").unlink(missing_ok=True)
        if version == "5":
            scipy.io.savemat("a.mat", variables, do_compression=True)
        else:
            hdf5storage.savemat("a.mat", variables, store_python_metadata=False)

    names = np.array([f"née {n}" for n in y], object)
    columns = {"x": x, "m": x[:, 0], "y": y, "seen": y > 2, "z": y + 1j, "names": names}
    save(columns | {"down": y[:, None] * 1.0, "s": {"a": x[:, 1], "b": y > 3}})
    store = fst.write(path, "a.mat", memory="16KB")
    assert_holds(store, columns | {"down": y, "s_a": x[:, 1], "s_b": y > 3})
    assert [store[name].dtype for name in ("x", "seen", "s_b")] == [np.float32, bool, bool]
    assert_same(rows_of(fst.files("a.mat", key="x"), 33)["x"], x[33:])
    clips = [clip for clip in clips if len(clip)]
    save({"clips": np.fromiter(clips, object), "rate": 16.0})
    with pytest.raises(fst.SourceError, match=r"single value as 'rate'.*key="):
        rows_of("a.mat")
    assert_holds(fst.write("b.zarr", fst.files("a.mat", key="clips"), ragged="x"), {"x": clips})


def test_matlab_4_and_sparse_matrices(x):
    dense = np.maximum(x[:, 0], 0).astype(float)
    matrix = scipy.sparse.csc_array(dense)
    for version in ("4", "5"):
        scipy.io.savemat("a.mat", {"x": dense, "s": matrix}, format=version)
        assert all(np.array_equal(rows, dense) for rows in rows_of("a.mat").values())
    hdf5storage.savemat("b.mat", {"x": dense}, store_python_metadata=False)
    with h5py.File("b.mat", "a") as file:
        file.update({"s/data": matrix.data, "s/ir": matrix.indices, "s/jc": matrix.indptr})
        file["s"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=40)
        file.create_dataset("t", data=[[1]]).attrs["MATLAB_class"] = np.bytes_("table")
    assert_same(rows_of(fst.files("b.mat", key="s"))["x"], dense)
    with pytest.raises(fst.SourceError, match="table2array"):
        rows_of("b.mat")


def mat_element(kind, *parts):
    data = b"".join(parts)
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_matlab_object_beside_an_array(compressed, x):
    def flags(matlab_class):
        return mat_element(6, struct.pack("<II", matlab_class, 0))

    # A string array, as MATLAB saves one: its name, its class, and a number that refers to it.
    shape = mat_element(5, struct.pack("<ii", 1, 1))
    number = mat_element(14, flags(13), shape, mat_element(1), mat_element(6, bytes(4)))
    texts = (mat_element(1, text) for text in (b"names", b"MCOS", b"string"))
    opaque = mat_element(14, flags(17), *texts, number)
    if compressed:
        opaque = struct.pack("<II", 15, len(packed := zlib.compress(opaque))) + packed
    scipy.io.savemat("a.mat", {"x": x}, do_compression=compressed)
    data = Path("a.mat").read_bytes()
    Path("a.mat").write_bytes(data[:128] + opaque + data[128:] + opaque)
    assert_same(rows_of(fst.files("a.mat", key="x"))["x"], x)
    for key in (None, "names"):
        with pytest.raises(fst.SourceError, match=r"'names' as an object.*key="):
            rows_of(fst.files("a.mat", key=key))


def test_appended_pickles_that_were_compressed(x):
    Path("a.pkl.gz").write_bytes(gzip.compress(pickle.dumps(x[:7]) + pickle.dumps(x[7:])))
    assert_same(rows_of(fst.files("a.pkl.gz", trust=True))["x"], x)


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz", "lzma"])
def test_joblib_needs_trust(compress, x, y):
    joblib.dump({"x": x, "y": y}, "a.pkl", compress=compress)
    with pytest.raises(fst.SourceError, match=r"joblib.*trust=True"):
        rows_of("a.pkl")
    assert_same(rows_of(fst.files("a.pkl", trust=True))["x"], x)
