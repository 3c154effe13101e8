"""Files that are opened in place give what their own library reads, and what an import stores."""

import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from safetensors.torch import save_file
from scipy import sparse

import featurestore as fst
from featurestore._sources.in_place import arrays, opening

X = np.random.default_rng(0).standard_normal((300, 40), np.float32)
Y = np.arange(300) % 3


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(arrays, "_LEAST_TASK_BYTES", 4096)


def values(batch):
    return {name: [np.asarray(row).tolist() for row in rows] for name, rows in batch.items()}


def contents(store):
    return values({name: store[name][:] for name in store.columns})


def opened_as_imported(data, **options):
    """Open data in place, and compare each way of reading it with the store that it imports to."""
    store = fst.open(data, **options)
    stored = fst.write("oracle.zarr", data, mode="w", **options)
    assert (store.columns, store.attrs) == (stored.columns, stored.attrs)
    for name in store.columns:
        assert (store[name].shape, store[name].dtype) == (stored[name].shape, stored[name].dtype)
    expected = contents(stored)
    assert contents(store) == contents(pickle.loads(pickle.dumps(store))) == expected
    if len(store):
        rows = np.random.default_rng(0).integers(len(store), size=50)
        assert contents(store.take(rows)) == contents(stored.take(rows))
        last = values({name: [store[name][-1]] for name in store.columns})
        assert last == {name: rows[-1:] for name, rows in expected.items()}
        store.verify()
    return store


def save_h5(path, x, file_options=(), **options):
    with h5py.File(path, "w", **dict(file_options)) as file:
        file.create_dataset("x", data=x, **options).attrs["units"] = "m"
        file["y"] = Y[: len(x)]


def save_zarr(path, x, zarr_format=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    # Given the data at once, zarr 3.1.1 loses chunks of a shard.
    group.create_array("x", shape=x.shape, dtype=x.dtype, **options)[:] = x
    group.create_array("y", data=Y[: len(x)])


def save_pt(path, x, **options):
    torch.save({"x": torch.as_tensor(x), "y": torch.from_numpy(Y[: len(x)])}, path, **options)


def save_records(path, x):
    records = np.empty(len(x), [("y", "i8"), ("x", "f4", x.shape[1:])])
    records["x"], records["y"] = x, Y[: len(x)]
    np.save(path, records)


FORMATS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "big_endian.npy": lambda path, x: np.save(path, x.astype(">f4")),
    "a.npz": lambda path, x: np.savez(path, x=x, y=Y[: len(x)]),
    "a.pt": save_pt,
    "legacy.pt": lambda path, x: save_pt(path, x, _use_new_zipfile_serialization=False),
    "view.pt": lambda path, x: save_pt(path, torch.from_numpy(np.stack([-x, x], 1))[:, 1]),
    "rows.pt": lambda path, x: torch.save([row.clone() for row in torch.from_numpy(x)], path),
    "a.safetensors": lambda path, x: save_file({"x": torch.from_numpy(x)}, path, {"by": "me"}),
    "a.h5": save_h5,
    "user_block.h5": lambda path, x: save_h5(path, x, {"userblock_size": 512}),
    "gzip.h5": lambda path, x: save_h5(
        path, x, chunks=(16, 20), maxshape=(None, 40), compression="gzip"
    ),
    "two.zarr": lambda path, x: save_zarr(path, x, 2, chunks=(64, 20)),
    "three.zarr": lambda path, x: save_zarr(path, x, chunks=(32, 40), shards=(64, 40)),
    "array.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(64, 40), overwrite=True),
}


def save_parts(name):
    for number, rows in ((1, slice(0, 99)), (2, slice(99, 102)), (10, slice(102, None))):
        FORMATS[name](f"{number}_{name}", X[rows])
    return f"*_{name}"


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_rows(name):
    store = opened_as_imported(save_parts(name))
    assert np.array_equal(store["x"][:], X)
    # Wide enough batches that rows are scattered straight into them.
    view = store.select("x").take(np.arange(1200) % 300)
    rows = np.concatenate([batch["x"] for batch in view.batches(512, shuffle=True, seed=0)])
    assert sorted(rows.tolist()) == sorted(X.tolist() * 4)


@pytest.mark.parametrize("name", ["a.pt", "view.pt", "big_endian.npy", "gzip.h5"])
def test_either_decoder_reads_them(name, each_decoder):
    train, _ = fst.open(save_parts(name)).split([0.8, 0.2])
    assert np.array_equal(train["x"][:], X[train.indices])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float16, torch.bool])
def test_torchs_dtypes(dtype):
    torch.save(x := torch.from_numpy(X.round()).to(dtype), "x.pt")
    assert np.array_equal(opened_as_imported("x.pt")["x"][:], x.float())


def test_hdf5_that_the_user_has_open_too():
    save_h5("a.h5", X, chunks=(16, 40))
    with h5py.File("a.h5") as file:
        assert np.array_equal(fst.open("a.h5")["x"][:], file["x"])


def test_a_tensor_from_a_gpu_needs_none(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(torch.from_numpy(X), "x.pt")
    assert b"cuda:3" in Path("x.pt").read_bytes()
    assert np.array_equal(fst.open("x.pt")["x"][:], X)


def test_fields_and_appended_arrays():
    save_records("records.npy", X)
    assert np.array_equal(opened_as_imported("records.npy")["x"][:], X)
    with open("appended.npy", "wb") as file:
        for part in (X[:0], X[:7], X[:0], X[7:].astype(np.float16)):
            np.save(file, part)
    assert opened_as_imported("appended.npy")["x"].dtype == np.float32
    np.save("empty.npy", X[:0])
    assert opened_as_imported("empty.npy")["x"].shape == (0, 40)


def eleven_files():
    for number, rows in enumerate(np.array_split(np.arange(300), 11)):
        torch.save(torch.from_numpy(X[rows]), f"tensor_{number}.pt")
        torch.save(torch.from_numpy(Y[rows]), f"target_{number}.pt")
    return {"x": "tensor_*.pt", "y": "target_*.pt"}


@pytest.mark.parametrize("options", [{}, {"stratify": "y"}, {"seed": 3}])
def test_splits_are_those_of_the_imported_store(options):
    store = fst.open(data := eleven_files())
    stores = store, fst.write("imported.zarr", data), fst.write("later.zarr", store)
    parts = [[p.indices.tolist() for p in s.split([0.8, 0.1, 0.1], **options)] for s in stores]
    assert parts[0] == parts[1] == parts[2]
    assert list(map(len, parts[0])) == [240, 30, 30]


def test_files_are_paired_as_in_an_import():
    data = eleven_files()
    torch.save(torch.zeros(27, dtype=torch.int64), "target_0.pt")
    torch.save(torch.zeros(28, dtype=torch.int64), "target_10.pt")
    with pytest.raises(fst.SchemaError, match=r"tensor_0.pt has 28 and .*target_0.pt has 27"):
        fst.open(data)
    with pytest.raises(fst.SchemaError, match="'x' has 300, 'y' has 299"):
        fst.open({"x": "tensor_*.pt", "y": Y[1:]})


def test_files_that_do_not_fit_are_named():
    np.save("1.npy", X), np.save("2.npy", X[:, :7])
    with pytest.raises(fst.SchemaError, match=r"2.npy has rows of shape \(7,\).*ragged="):
        fst.open("*.npy")
    assert opened_as_imported("*.npy", ragged="x")["x"].lengths.tolist() == [40] * 300 + [7] * 300
    np.savez("1.npz", x=X), np.savez("2.npz", x=X, y=Y)
    with pytest.raises(fst.SchemaError, match=r"2.npz has the columns 'x', 'y', but"):
        fst.open("*.npz")
    with pytest.raises(fst.SchemaError, match="no column 'z'"):
        fst.open("1.npy", ragged="z")


@pytest.mark.parametrize("suffix", ["npy", "pt", "safetensors"])
def test_a_table_names_a_file_for_each_row(suffix):
    """Files of one size and header are parsed once, so some differ in nothing but their header."""
    rows = [x.astype(np.float64) for x in X[:140]]
    rows[70], rows[131] = X[:2].ravel().astype(np.float32)[:40], Y[:40].astype(np.int32)
    rows[100] = X[100].astype(np.float32)
    names = [f"{number * 7}.{suffix}" for number in range(len(rows))]
    for name, row in zip(names, map(torch.from_numpy, rows), strict=True):
        save = {"npy": np.save, "pt": lambda path, x: torch.save(x, path)}
        save.get(suffix, lambda path, x: save_file({"x": x}, path))(name, row)
    table = pd.DataFrame({"path": names, "y": Y[:140], "f0": 1.5, "f1": X[:140, 0]})
    table.to_csv("labels.csv", index=False)
    data = fst.table("labels.csv", files={"x": "path"}, gather={"extra": "f*"})
    store = opened_as_imported(data)
    assert np.array_equal(store["x"][:], rows)
    assert store._view.spec("extra").values.feature_names() == ["f0", "f1"]


def test_a_file_or_a_folder_for_each_class():
    for name, rows in (("cat", X[:100]), ("ant", X[:0]), ("dog", X[100:])):
        np.save(f"{name}.npy", rows)
        Path("samples", name).mkdir(parents=True)
        for number, row in enumerate(rows[:3]):
            save_h5(f"samples/{name}/{number}.h5", row, chunks=(8,))
    store = opened_as_imported(fst.files("*.npy", label="stem"))
    assert store["y"][:].tolist() == ["cat"] * 100 + ["dog"] * 200
    folders = opened_as_imported(fst.folders("samples", key="x"))
    assert np.array_equal(folders["x"][:], X[[0, 1, 2, 100, 101, 102]])


def test_other_columns_are_held():
    np.save("x.npy", X)
    Path("y.pkl").write_bytes(pickle.dumps(Y))
    np.save("names.npy", Y.astype(str))
    np.save("small_1.npy", Y[:100].astype(np.int8)), np.save("small_2.npy", Y[100:])
    data = {"y": "y.pkl", "x": "x.npy", "name": "names.npy", "z": "small_*", "w": list(Y / 2)}
    opened_as_imported(data)
    torch.save({"x": torch.from_numpy(X), "y": Y, "id": list(map(str, Y))}, "all.pt")
    opened_as_imported("all.pt")


@pytest.mark.parametrize("name", ["a.npy", "fortran.npy", "view.pt", "gzip.h5", "two.zarr"])
def test_ragged_rows(name):
    slides = [X[:50], X[50:52], X[52:]]
    for number, slide in enumerate(slides):
        FORMATS[name](f"{number}_{name}", slide)
    data = fst.files(f"*_{name}", stack=True, key=None if "npy" in name else "x")
    store = opened_as_imported(data, ragged="x")
    assert contents(fst.open(data)) == contents(store) == values({"x": slides})
    assert np.array_equal(store.explode("x").take(slice(45, 60))["x"][:], X[45:60])
    for options in ({"draw": {"x": 9}}, {"crop": {"x": 9}}, {"max_length": 9}):
        ours, theirs = (
            values(next(each.batches(3, seed=0, **options)))
            for each in (store, fst.open("oracle.zarr"))
        )
        assert ours == theirs


def test_what_could_be_a_mistake_or_batches_is_ragged_only_if_asked():
    torch.save([torch.from_numpy(X[:2]), torch.from_numpy(X[2:5])], "list.pt")
    np.save("1.npy", X[0]), np.save("2.npy", X[0, :7])
    for data, lengths in (("list.pt", [2, 3]), (fst.files("*.npy", stack=True), [40, 7])):
        with pytest.raises(fst.SchemaError, match=r"ragged=\['x'\]"):
            fst.open(data)
        assert opened_as_imported(data, ragged="x")["x"].lengths.tolist() == lengths
    assert opened_as_imported(fst.files("list.pt", concat=True))["x"].shape == (5, 40)


def test_an_entry_for_each_row():
    entries = {f"P{n}": X[n : n + n % 4] for n in range(30, 0, -1)}
    np.savez("proteins.npz", **entries)
    with h5py.File("proteins.h5", "w") as file:
        for name, entry in entries.items():
            file.create_dataset(name, data=entry, chunks=(len(entry) == 3 or None))
    for path in ("proteins.npz", "proteins.h5"):
        store = opened_as_imported(fst.files(path, entries="rows"), ragged="x")
        assert np.array_equal(store.lookup("P7")["x"][0], X[7:10])


def save_linked(path):
    save_h5("source.h5", X)
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink("source.h5", "x")


UNREADABLE = {
    "a.pkl": lambda path: Path(path).write_bytes(pickle.dumps(torch.from_numpy(X))),
    "compressed.npz": lambda path: np.savez_compressed(path, features=X),
    "sparse.npz": lambda path: sparse.save_npz(path, sparse.csr_array(X), compressed=False),
    "numpy.pt": lambda path: torch.save({"x": X, "y": torch.from_numpy(Y)}, path),
    "conjugate.pt": lambda path: torch.save(torch.from_numpy(X * 1j).conj(), path),
    "a.parquet": lambda path: pd.DataFrame({"y": Y}).to_parquet(path),
    "a.csv": lambda path: pd.DataFrame({"y": Y}).to_csv(path, index=False),
    "linked.h5": save_linked,
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_refusal_gives_the_call_that_imports(name):
    UNREADABLE[name](name)
    with pytest.raises(fst.SourceError, match="cannot be opened in place") as caught:
        fst.open(name)
    assert len(eval(str(caught.value).rpartition("Import it with ")[2][:-1])) == 300


def test_features_are_never_held_and_other_columns_only_so_far(monkeypatch):
    np.save("y.npy", Y)
    np.savez_compressed("x.npz", X)
    np.save("1.npy", X.astype(np.float16)), np.save("2.npy", X)
    for x in ("x.npz", X, "[12].npy"):
        with pytest.raises(fst.SourceError, match=r"column 'x'.*fst.write\("):
            fst.open({"x": x, "y": "y.npy"})
    monkeypatch.setattr(opening, "MOST_HELD_BYTES", 1024)
    # No pickle at all, so that loading it would give another error.
    Path("x.pkl").write_bytes(b"\x80" * 2000)
    for features in ("x.npz", "x.pkl"):
        with pytest.raises(fst.SourceError, match=r"at most 1(.0)? KB are held.*fst.write\("):
            fst.open({"features": features, "y": "y.npy"})


def test_no_code_runs():
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"x": torch.from_numpy(X), "other": Planted()}, "x.pt")
    with pytest.raises(fst.SourceError, match="trust=True"):
        fst.open("x.pt")
    assert not os.path.exists("ran")


def remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


@pytest.mark.parametrize("name", ["a.npy", "fortran.npy", "a.pt", "a.h5", "gzip.h5", "two.zarr"])
@pytest.mark.parametrize("change", ["rewritten", "shorter", "gone"])
def test_a_changed_file_is_stale(name, change):
    store = fst.open(save_parts(name))
    assert np.array_equal(store.refresh()["x"][[0, 200]], X[[0, 200]])
    if change == "gone":
        remove(f"10_{name}")
    else:
        FORMATS[name](f"10_{name}", -X[102:] if change == "rewritten" else X[:5])
    for call in (lambda: store["x"][200], lambda: list(store.batches(64)), store.verify):
        with pytest.raises(fst.StaleStoreError, match=f"10_{name} has changed or gone"):
            call()
    for call in (store.refresh, lambda: store.indices):
        with pytest.raises(fst.StaleStoreError, match=r"fst\.open again"):
            call()
    assert np.array_equal(store["x"][:102], X[:102])


@pytest.mark.parametrize("name", ["a.npy", "fortran.npy"])
def test_another_file_of_the_same_size_and_time_is_stale(name):
    for path, x in ((name, X), ("other.npy", -X)):
        FORMATS[name](path, x)
        os.utime(path, (0, 0))
    store = fst.open(name)
    os.chmod(name, 0o600), os.link(name, "backup.npy")
    assert np.array_equal(store.refresh()["x"][:], X)
    os.replace("other.npy", name)
    for call in (lambda: store["x"][0], store.refresh):
        with pytest.raises(fst.StaleStoreError):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_that_overlap_or_go_backwards(dtype):
    x = torch.from_numpy(X[:20]).to(dtype)
    views = x[:1].expand(9, 40), x[:, :1].expand(20, 9), x.flatten().unfold(0, 12, 5), x.T
    for rows in (*views, list(x)[::-1] * 2, list(x.T)):
        torch.save(rows, "x.pt")
        assert np.array_equal(fst.open("x.pt")["x"][:], torch.stack(list(rows)).float())


@pytest.mark.parametrize("change", ["written", "deleted"])
def test_a_changed_chunk_of_zarr_is_stale(change):
    save_zarr("a.zarr", X, chunks=(100, 20))
    store = fst.open("a.zarr")
    # zarr deletes a chunk that holds only the fill value.
    zarr.open_array("a.zarr/x")[100:200, 20:] = change == "written"
    with pytest.raises(fst.StaleStoreError):
        store["x"][150]
    assert np.array_equal(store["x"][200:], X[200:])


def test_held_labels_outlast_their_file_until_a_refresh():
    np.save("x.npy", X)
    pd.DataFrame({"y": Y}).to_csv("y.csv", index=False)
    store = fst.open({"x": "x.npy", "y": "y.csv"})
    pd.DataFrame({"y": Y + 1}).to_csv("y.csv", index=False)
    assert np.array_equal(store["y"][:], Y)
    with pytest.raises(fst.StaleStoreError, match=r"y\.csv"):
        store.refresh()


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "gzip.h5"])
def test_verify_uses_the_files_own_checksums(name):
    FORMATS[name](name, X)
    data = bytearray(Path(name).read_bytes())
    data[len(data) // 2] ^= 1
    Path(name).write_bytes(data)
    with pytest.raises(fst.CorruptStoreError, match=f"{name} is cut short or damaged"):
        fst.open(name).verify()


def test_opening_reads_headers_and_a_pickle_holds_no_rows():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's count of the bytes read")
    torch.save(torch.zeros(1 << 20, 2), "x.pt")
    fst.open("x.pt")
    before = bytes_read()
    store = fst.open(fst.files("x.pt", label="stem"))
    assert bytes_read() - before < 200_000
    assert len(pickle.dumps(store)) < 4000
