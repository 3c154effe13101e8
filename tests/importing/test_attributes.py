"""What a file says beyond its cells is stored, or else a warning or an error names it."""

import json
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from oracles import assert_holds

import featurestore as fst


def save_h5(name, column="z", unit="logit", **attributes):
    with h5py.File(name, "w") as file:
        file.attrs.update(attributes)
        file["id"] = [0, 1]
        file.create_dataset(column, data=[0.5, 1.5]).attrs["unit"] = unit
    return name


def save_labels(name, classes, **metadata):
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": classes}}
    metadata["huggingface"] = json.dumps({"info": {"features": {"y": feature}}})
    pq.write_table(pa.table({"y": [[0, 1]]}, metadata=metadata), name)
    return name


@pytest.mark.parametrize("on", [None, "id"])
def test_added_columns_bring_their_attributes(on, path):
    fst.write(path, {"id": [0, 1]}, attrs={"note": "ours"})
    key = ["z", "id"] if on else ["z"]
    store = fst.add_columns(path, fst.files(save_h5("a.h5", model="m"), key=key), on=on)
    assert store.attrs == {"note": "ours", "model": "m", "z": {"unit": "logit"}}
    again = fst.files(save_h5("b.h5", unit="probit", model="n"), key=key)
    with pytest.warns(UserWarning, match="'model' is 'n' there, and 'm' in the store"):
        fst.add_columns(path, again, on=on, overwrite=True)
    assert fst.open(path).attrs == {"note": "ours", "model": "m", "z": {"unit": "probit"}}


@pytest.mark.parametrize(
    "change",
    [lambda *given: fst.write(*given, mode="a"), lambda *given: fst.update(*given, on="id")],
)
def test_attributes_of_only_some_rows_are_reported(change, path):
    attrs = fst.write(path, save_h5("a.h5", model="m")).attrs
    with pytest.warns(UserWarning, match="so 'part' of the new data will not be stored"):
        assert change(path, save_h5("b.h5", model="m", part=2)).attrs == attrs
    with pytest.raises(fst.SchemaError, match="other unit, 'logit' and 'probit'"):
        change(path, save_h5("c.h5", unit="probit", model="m"))


def test_attributes_that_agree_or_are_given_need_no_word(path):
    fst.write(path, save_h5("a.h5", model="m"))
    fst.write(path, "a.h5", mode="a")
    store = fst.write(path, save_h5("b.h5", model="n"), mode="a", attrs={"model": "both"})
    assert (len(store), store.attrs["model"]) == (6, "both")


@pytest.mark.parametrize("read", [fst.files, fst.table])
def test_the_metadata_of_parquet_files(read, path):
    save_labels("0.parquet", ["cat", "dog"], model="m")
    names = {"names": ["cat", "dog"]}
    assert fst.write(path, read("0.parquet")).attrs == {"model": "m", "y": names}
    assert fst.write("z.zarr", {"z": read("0.parquet")}).attrs == {"z": {"model": "m"} | names}
    save_labels("1.parquet", ["dog", "cat"], model="m")
    with pytest.raises(fst.SourceError, match=r"names \['cat', 'dog'\].*\['dog', 'cat'\]"):
        fst.write("both.zarr", read("*.parquet"))


def test_stores_side_by_side(path):
    for name in "ab":
        fst.write(name, {name: [1]}, attrs={"model": name})
    assert fst.write(path, {"z": "a"}).attrs == {"z": {"model": "a"}}
    with pytest.warns(UserWarning, match="'model'"):
        assert "model" not in fst.write("c", {"a": "a", "b": "b"}).attrs


def test_attributes_of_a_pickled_frame_and_of_fields(path):
    frame = pd.DataFrame({"a": [1]})
    frame.attrs["model"] = "m"
    frame.to_pickle("a.pkl")
    assert fst.write(path, fst.files("a.pkl", trust=True)).attrs == {"model": "m"}
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("t", data=np.zeros(2, [("a", "i8")])).attrs["unit"] = "s"
    assert fst.write("t.zarr", "a.h5").attrs == {"t_a": {"unit": "s"}}


@pytest.mark.parametrize(("chunks", "written"), [((2,), 2), (None, 0)])
def test_hdf5_that_a_job_did_not_fill(chunks, written, path):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (5,), "f4", chunks=chunks)[:written] = 1
    for source in ("a.h5", fst.files("a.h5", entries="rows")):
        with pytest.raises(fst.SourceError, match=r"a\.h5 .*'/x' that were never written.*h5py"):
            fst.write(path, source)
    with h5py.File("a.h5") as file:
        assert fst.write(path, {"x": file["/x"]})["x"][:].sum() == written
    with h5py.File("a.h5", "a") as file:
        file["x"][:] = 0
    fst.write("full.zarr", "a.h5")


def test_a_delta_table_is_more_than_its_files(path):
    os.makedirs("delta/_delta_log")
    pq.write_table(pa.table({"a": [1]}), "delta/deleted.parquet")
    for source in ("delta", fst.table("delta")):
        with pytest.raises(fst.SourceError, match="Delta table"):
            fst.write(path, source)


def test_sound_files_that_cannot_be_read_are_not_called_damaged(path):
    with h5py.File("a.h5", "w") as file:
        file["café".encode("latin-1")] = [1]
    with zipfile.ZipFile("a.npz", "w") as file:
        file.writestr("x.npy", bytes(100))
        # Deflate64, which Windows chooses for large files.
        file.getinfo("x.npy").compress_type = 9
    for name, cause in (("a.h5", "not UTF-8"), ("a.npz", "compression method")):
        with pytest.raises(fst.SourceError, match=cause) as caught:
            fst.write(path, name)
        assert "damaged" not in str(caught.value).replace(os.getcwd(), "")


def test_names_of_files_beside_their_labels(path):
    np.save("a.npy", np.zeros((2, 3)))
    with pytest.raises(fst.SchemaError, match=r"'features': fst\.files\(names\)"):
        fst.write(path, {"features": ["a.npy"], "y": np.arange(2)})


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_group_that_holds_only_settings(name, path):
    root = h5py.File(name, "w") if name.endswith(".h5") else zarr.open_group(name, mode="w")
    root["x"] = np.ones((2, 2))
    config = root.create_group("config")
    config.attrs["lr"] = 0.5
    config.create_group("model").attrs["layers"] = 3
    getattr(root, "close", bool)()
    expected = {"config": {"lr": 0.5}, "config_model": {"layers": 3}}
    assert dict(fst.write(path, name).attrs) == expected


def test_groups_whose_attributes_are_too_many_or_have_a_name_that_is_taken(path):
    with h5py.File("a.h5", "w") as file:
        file["x"], file.attrs["config"] = [1, 2], "v1"
        file.create_group("config").attrs["lr"] = 0.5
    with pytest.warns(UserWarning, match="'config' of .* not stored"):
        assert dict(fst.write(path, "a.h5").attrs) == {"config": "v1"}
    with h5py.File("a.h5", "a") as file:
        for epoch in range(9):
            file.create_group(f"log{epoch}").attrs["loss"] = np.ones(5000)
    with pytest.warns(UserWarning, match="'log0'.* not stored"):
        assert dict(fst.write(path, "a.h5", mode="w").attrs) == {"config": "v1"}


def test_what_the_source_of_a_virtual_dataset_lacks(path):
    def virtual(name, source, rows=4):
        layout = h5py.VirtualLayout((rows, 2), "f8")
        layout[:4] = h5py.VirtualSource(source, "x", (4, 2))
        with h5py.File(name, "w") as file:
            file.create_virtual_dataset("x", layout)
        return name

    with h5py.File("part.h5", "w") as file:
        file.create_dataset("x", (4, 2), "f8", chunks=(2, 2))[:2] = 1
    with pytest.raises(fst.SourceError, match="never written"):
        fst.write(path, virtual("b.h5", virtual("a.h5", "part.h5")))

    layout = h5py.VirtualLayout((2, 2), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "x", (4, 2))[:2]
    with h5py.File("written.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_holds(fst.write(path, "written.h5", mode="w"), {"x": np.ones((2, 2))})

    Path("x.raw").touch()
    with h5py.File("part.h5", "w") as file:
        file.create_dataset("x", data=np.ones((4, 2)), external=[("x.raw", 0, 64)])
    assert_holds(fst.write(path, "b.h5", mode="w"), {"x": np.ones((4, 2))})
    with pytest.raises(fst.SourceError, match="never written"):
        fst.write(path, virtual("c.h5", "part.h5", rows=5), mode="w")
    os.truncate("x.raw", 24)
    with pytest.raises(fst.SourceError, match=r"x\.raw, which is cut short"):
        fst.write(path, "b.h5", mode="w")


def test_settings_that_are_named_like_meanings_do_not_stop_an_append(path):
    for classes in (10, 100):
        fst.write(f"{classes}.zarr", {"y": [0]}, attrs={"model": {"classes": classes}})
    fst.write(path, "10.zarr")
    with pytest.warns(UserWarning, match="'model'"):
        assert len(fst.write(path, "100.zarr", mode="a")) == 2
