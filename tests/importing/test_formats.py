"""Each format, against the library that wrote the file."""

import collections
import pickle
import zipfile
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_holds, assert_same, shard_files

import featurestore as fst
from featurestore._sources.formats import lazy
from featurestore._sources.resolve import resolve
from featurestore._write.options import WriteOptions

T = torch.from_numpy


def rows_of(data, start=0, **options):
    """Read a source in tiny batches, without the cost of a store."""
    batches = list(resolve(data).batches(start, WriteOptions.check(**{"memory": 4096} | options)))
    return {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}


def rezip(name, change=lambda member, data: data, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(name) as old:
        members = {member: old.read(member) for member in old.namelist()}
    with zipfile.ZipFile(name, "w", compression) as new:
        for member, data in members.items():
            new.writestr(member, change(member, data))


def save_pt(name, x, y, **options):
    torch.save({"x": T(x), "y": T(y)}, name, **options)


def save_deflated(name, x, y):
    save_pt(name, x, y)
    rezip(name)


def save_h5(name, x, y, **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("x", data=x, **options)
        file["y"] = y


def save_zarr(name, x, y, version):
    group = zarr.open_group(name, mode="w", zarr_format=version)
    group.create_array("x", data=x, chunks=(7, 2, 5))
    group.create_array("y", data=y, chunks=(16,))


def save_parquet(name, x, y):
    values = pa.array(x.tolist(), pa.list_(pa.list_(pa.float32())))
    pq.write_table(pa.table({"x": values, "y": y}), name, row_group_size=13)


def save_pickles(name, x, y, protocol, wrap=np.asarray):
    with open(name, "wb") as file:
        pickle.dump(len(x), file, protocol)
        for i in range(0, len(x), 16):
            pickle.dump((wrap(x[i : i + 16]), wrap(y[i : i + 16])), file, protocol)


SAVERS = {
    "zip.pt": save_pt,
    "protocol4.pth": lambda *a: save_pt(*a, pickle_protocol=4),
    "legacy.pt": lambda *a: save_pt(*a, _use_new_zipfile_serialization=False),
    "deflated.pt": save_deflated,
    "numpy_inside.pt": lambda name, x, y: torch.save((x, y.tolist()), name),
    "plain.npz": lambda name, x, y: np.savez(name, x=x, y=y),
    "fortran.npz": lambda name, x, y: np.savez_compressed(name, x=np.asfortranarray(x), y=y),
    "plain.h5": save_h5,
    "chunked.hdf5": lambda *a: save_h5(*a, chunks=(9, 1, 5), compression="gzip"),
    "a.safetensors": lambda name, x, y: safetensors.torch.save_file({"x": T(x), "y": T(y)}, name),
    "lists.parquet": save_parquet,
    "protocol2.pkl": lambda *a: save_pickles(*a, 2),
    "protocol5.pkl": lambda *a: save_pickles(*a, 5),
    "tensors.pkl": lambda *a: save_pickles(*a, 4, T),
    "v2.zarr": lambda *a: save_zarr(*a, 2),
    "v3.zarr": lambda *a: save_zarr(*a, 3),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_reads_from_any_row(name, path, x, y):
    SAVERS[name](name, x, y)
    store = fst.write(path, name)
    assert_holds(store, {"x": x, "y": y})
    assert (store["x"].dtype, store["y"].dtype) == (x.dtype, y.dtype)
    for start in (0, 1, 16, 39):
        found = rows_of(name, start)
        assert_same(found["x"], x[start:])
        assert_same(found["y"], y[start:])


@pytest.mark.parametrize("name", [name for name in SAVERS if not name.endswith("zarr")])
def test_a_truncated_file_is_an_error_that_names_it(name, path, x, y):
    SAVERS[name](name, x, y)
    data = Path(name).read_bytes()
    for size in [*range(0, len(data), len(data) // 40), len(data) - 1]:
        Path(name).write_bytes(data[:size])
        with pytest.raises(fst.SourceError, match=name):
            rows_of(name)
    with pytest.raises(fst.SourceError, match=name):
        fst.write(path, name)
    assert not path.exists() or not fst.open(path).complete


@pytest.mark.parametrize("name", ["zip.pt", "deflated.pt", "plain.npz", "fortran.npz"])
def test_a_flipped_bit_in_a_zip_is_an_error_or_harmless(name, x, y):
    SAVERS[name](name, x, y)
    data = Path(name).read_bytes()
    for place in range(0, len(data), 23):
        Path(name).write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            found = rows_of(name)
        except fst.SourceError as error:
            assert name in str(error)
        else:
            assert_same(found["x"], x)
            assert_same(found["y"], y)


@pytest.mark.parametrize("legacy", [False, True])
def test_torch_dtypes(legacy):
    values = torch.tensor([[0, 1.5, 3.25], [100, 7, 0.001]])
    names = "bool uint8 int8 int16 int32 int64 float16 float64 complex64 bfloat16"
    tensors = {name: values.to(getattr(torch, name)) for name in names.split()}
    tensors["uint16"] = values.to(torch.uint16)
    torch.save(tensors, "a.pt", _use_new_zipfile_serialization=not legacy)
    for name, found in rows_of("a.pt").items():
        expected = tensors[name].float() if name == "bfloat16" else tensors[name]
        np.testing.assert_array_equal(found, expected.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_narrow_floats_widen_exactly(dtype):
    values = torch.arange(256).to(torch.uint8).view(dtype)
    torch.save(values, "a.pt")
    safetensors.torch.save_file({"x": values}, "a.safetensors", metadata={"a": "b"})
    for name in ("a.pt", "a.safetensors"):
        assert_same(rows_of(name)["x"], values.float().numpy())


def test_views_parameters_and_lazy_flags(x):
    base = T(x)
    noted = base.clone()
    noted.note = "an attribute"
    complex_ = torch.complex(base, base + 1)
    for tensor in (
        base[5:20],
        base.permute(2, 0, 1),
        base[::3, 1, ::2],
        base[:, :1].expand(40, 4, 5),
        base.clone().requires_grad_() * 2,
        torch.nn.Parameter(base),
        noted,
        complex_.conj(),
        complex_.conj().imag,
        base[:0],
    ):
        torch.save(tensor, "a.pt")
        assert_same(rows_of("a.pt")["x"], tensor.numpy(force=True))


@settings(max_examples=60)
@given(data=st.data())
def test_any_strides_read_as_numpy_reads_them(data, monkeypatch):
    monkeypatch.setattr(lazy, "_SCRATCH_BYTES", 64)
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    strides = [data.draw(st.integers(0, 40)) for _ in shape]
    tensor = torch.arange(1000.0).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    torch.save(tensor, "a.pt")
    start = data.draw(st.integers(0, shape[0] - 1))
    assert_same(rows_of("a.pt", start, memory=256)["x"], tensor.numpy()[start:])


def test_a_large_compressed_array_in_fortran_order(rng):
    x = np.asfortranarray(rng.integers(0, 9, (3000, 100)))
    np.savez_compressed("a.npz", x=x)
    assert_same(rows_of("a.npz", memory="4MB")["x"], x)


@pytest.mark.parametrize("legacy", [False, True])
def test_tensors_saved_from_cuda(legacy, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(T(x), "a.pt", _use_new_zipfile_serialization=not legacy)
        Path("a.pkl").write_bytes(pickle.dumps(T(x)))
        Path("b.pkl").write_bytes(pickle.dumps(collections.UserDict(x=T(x))))
    assert b"cuda:0" in Path("a.pt").read_bytes()
    for source in ("a.pt", "a.pkl", fst.files("b.pkl", trust=True)):
        assert_same(rows_of(source)["x"], x)


def test_a_pt_file_from_a_big_endian_machine(x):
    torch.save(T(x), "a.pt")
    changes = {"a/byteorder": b"big", "a/data/0": x.astype(">f4").tobytes()}
    rezip("a.pt", changes.get, zipfile.ZIP_STORED)
    assert_same(rows_of("a.pt")["x"], x)


def test_a_pt_file_saved_without_checksums(x):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(T(x), "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(rows_of("a.pt")["x"], x)


def test_several_saves_to_one_handle(x):
    with open("a.npy", "wb") as npy, open("a.pt", "wb") as legacy, open("b.pt", "wb") as zipped:
        for part in np.split(x, [3, 30]):
            np.save(npy, part)
            torch.save(T(part.copy()), legacy, _use_new_zipfile_serialization=False)
            torch.save(T(part.copy()), zipped)
    assert_same(rows_of("a.npy", 5)["x"], x[5:])
    assert_same(rows_of("a.pt", 5)["x"], x[5:])
    with pytest.raises(fst.SourceError, match=r"b\.pt"):
        rows_of("b.pt")


def test_npy_byte_orders_text_and_fields(path, x):
    records = np.array([(1, b"a", "é"), (2, b"bc", "")], [("n", ">i2"), ("b", "S3"), ("u", "U2")])
    np.save("a.npy", records)
    assert_holds(fst.write(path, "a.npy"), {"n": [1, 2], "b": ["a", "bc"], "u": ["é", ""]})
    np.save("b.npy", x.astype(">f8"))
    assert_same(fst.write("b.zarr", "b.npy")["x"][:], x)
    Path("b.npy").write_bytes(Path("b.npy").read_bytes()[:-1])
    with pytest.raises(fst.SourceError, match=r"b\.npy is cut short"):
        rows_of("b.npy")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_fields_named_in_any_script():
    np.save("a.npy", np.array([(1, 2)], [("größe", "i4"), ("重さ", "i4")]))
    assert tuple(rows_of("a.npy")) == np.load("a.npy").dtype.names


def test_hdf5_strings_groups_and_keys(path, x, y):
    names = [f"née {i}" for i in range(40)]
    with h5py.File("a.h5", "w") as file:
        file["train/images"], file["train/names"], file["version"] = x, names, 3
        file["train/loop"] = file["train"]
    source = fst.files("a.h5", key={"x": "/train/images", "id": "train/names"})
    assert_holds(fst.write(path, source), {"x": x, "id": names})
    assert set(rows_of(fst.files("a.h5", key="train"))) == {"images", "names"}
    with pytest.raises(fst.SourceError, match=r"'version'.*no rows.*key="):
        rows_of("a.h5")
    with pytest.raises(fst.SourceError, match=r"no entry 'test'.*'train', 'version'"):
        rows_of(fst.files("a.h5", key="test"))


def test_hdf5_with_a_missing_virtual_part(x):
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "x", x.shape)
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(fst.SourceError, match=r"part\.h5, which is missing"):
        rows_of("a.h5")
    with h5py.File("part.h5", "w") as file:
        file["other"] = x
    with pytest.raises(fst.SourceError, match=r"'x' in part\.h5, which is missing"):
        rows_of("a.h5")
    save_h5("part.h5", x, x)
    assert_same(rows_of("a.h5")["x"], x)


def test_parquet_types(path, clips):
    table = pa.table(
        {
            "fixed": pa.FixedSizeListArray.from_arrays(pa.array(np.arange(20, dtype="f4")), 2),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(60).reshape(10, 2, 3)),
            "clip": pa.array([clip.tolist() for clip in clips]),
            "label": pa.array(["NA", "007"] * 5).dictionary_encode(),
        }
    )
    pq.write_table(table, "a.parquet", row_group_size=4)
    expected = {
        "fixed": np.arange(20).reshape(10, 2),
        "tensor": np.arange(60).reshape(10, 2, 3),
        "clip": clips,
        "label": ["NA", "007"] * 5,
    }
    assert_holds(fst.write(path, "a.parquet", ragged="clip"), expected)
    assert_holds(fst.write("b.zarr", "a.parquet", ragged="clip", memory=2048), expected)
    with pytest.raises(fst.SourceError, match=r"'clip'.*ragged="):
        rows_of("a.parquet")


@pytest.mark.parametrize("values", [[1, None, 3], ["a", None, "c"], [[1.0], None, [2.0]]])
def test_a_null_in_parquet_names_its_row(values):
    pq.write_table(pa.table({"v": values}), "a.parquet")
    with pytest.raises(fst.SourceError, match="column 'v' at row 1"):
        rows_of("a.parquet")


def test_a_zarr_array_and_an_xarray_dataset(path, x):
    zarr.create_array("array.zarr", data=x, chunks=(40, 3, 5))
    assert_same(rows_of("array.zarr/")["x"], x)
    times = pd.date_range("2024-01-01", periods=40).to_numpy("datetime64[s]")
    dataset = xarray.Dataset({"x": (("row", "a", "b"), x)}, {"a": [1, 2, 3]}, {"model": "m"})
    dataset.to_zarr("x.zarr", consolidated=False)
    zarr.open_group("x.zarr").create_array("time", data=times)
    store = fst.write(path, "x.zarr")
    assert_holds(store, {"x": x, "time": np.datetime_as_string(times)})
    assert store.attrs == {"model": "m"}


def test_zarr_chunks_that_are_pickles_need_trust(monkeypatch):
    # Newer releases of zarr and numcodecs have guards of their own, and this is a test of ours.
    monkeypatch.setattr(numcodecs.pickles, "ALLOW_UNSAFE_PICKLE_DECODE", True, raising=False)
    x = np.array(["a", "b"])
    zarr.create_array("a.zarr", shape=2, dtype=str, zarr_format=2, compressors=numcodecs.Pickle())[
        :
    ] = x
    with pytest.raises(fst.SourceError, match="trust=True"):
        rows_of("a.zarr")
    with zarr.config.set({"array.allow_unsafe_pickle_decode": True}):
        assert_same(rows_of(fst.files("a.zarr", trust=True))["x"], x)


@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"shards": (16, 3, 5)}])
def test_a_truncated_zarr_chunk(options, x):
    zarr.create_array("a.zarr", data=x, chunks=(8, 3, 5), **options)
    chunk = Path("a.zarr/c/1/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-5])
    with pytest.raises(fst.SourceError, match=r"a\.zarr is cut short"):
        rows_of("a.zarr")


def test_a_feature_store_by_its_path(path, clips):
    columns = {"x": clips, "id": list("abcdefghij")}
    fst.write("old.zarr", columns, ragged="x", attrs={"model": "m"})
    store = fst.write(path, "old.zarr")
    assert_holds(store, columns)
    assert store.attrs == {"model": "m"}
    assert_holds(fst.write(path, "old.zarr"), columns)
    twice = fst.write("twice.zarr", fst.files(["old.zarr", path], key="x"))
    assert_holds(twice, {"x": clips + clips})


@pytest.mark.damages_store
def test_a_damaged_feature_store_is_not_read_as_zeros(path, x):
    fst.write("old.zarr", {"x": x})
    shard_files("old.zarr", "x")[0].unlink()
    with pytest.raises(fst.CorruptStoreError):
        fst.write(path, "old.zarr")
    root = Path("old.zarr/zarr.json")
    root.write_text(root.read_text().replace('"rows": 40', '"rows": 41'))
    with pytest.raises(fst.SourceError, match="missing"):
        fst.write(path, "old.zarr")


@pytest.mark.damages_store
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("tool", ["assign", "append", "new array", "attributes", "xarray"])
def test_a_feature_store_that_another_tool_wrote_to(tool, path, clips):
    y = np.arange(10)
    expected = {"y": y} if tool in ("append", "xarray") else {"x": clips, "y": y}
    fst.write("old.zarr", expected, ragged=expected.keys() & {"x"})
    group = zarr.open_group("old.zarr", use_consolidated=False)
    if tool == "assign":
        group["y"][3] = y[3] = 99
    elif tool == "append":
        group["y"].append(y)
    elif tool == "new array":
        expected["z"] = group.create_array("z", data=y * 2)[:]
    elif tool == "attributes":
        group.attrs.put({"note": 1})
    else:
        xarray.Dataset({"y": ("row", y)}).to_zarr("old.zarr", append_dim="row")
    if tool in ("append", "xarray"):
        expected["y"] = np.tile(y, 2)
    assert_holds(fst.write(path, "old.zarr", memory=2048), expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x1f\x8b\x08", "Decompress"),
        (b"<html>Not found</html>", "no format"),
    ],
)
def test_files_that_are_not_data(data, message):
    Path("a.pt").write_bytes(data)
    with pytest.raises(fst.SourceError, match=rf"a\.pt .*{message}"):
        rows_of("a.pt")
