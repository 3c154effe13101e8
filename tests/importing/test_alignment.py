"""Values keep their shapes, and stay with their rows and features, whatever library holds them."""

import dask.dataframe as dd
import datasets
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.numpy
import scipy.io
import torch
import xarray
from oracles import assert_holds

import featurestore as fst
from featurestore._sources import files, metadata

# xarray saves labels in a data type that zarr warns of.
pytestmark = pytest.mark.filterwarnings("ignore:The data type .FixedLengthUTF32")


def labelled(values, features):
    return xarray.DataArray(np.array(values, float), {"f": features}, ("n", "f"))


def test_a_data_array_is_one_column_with_named_features(path):
    first, second = labelled([[1, 2], [3, 4]], ["a", "b"]), labelled([[6, 5]], ["b", "a"])
    fst.write(path, first)
    expected = xarray.concat([first, second], "n", join="outer")
    assert_holds(fst.write(path, {"x": second}, mode="a"), {"x": expected})


SAVERS = {
    ".nc": lambda array, name: array.to_netcdf(name, engine="h5netcdf"),
    ".3.nc": lambda array, name: array.to_netcdf(name, engine="scipy"),
    ".zarr": lambda array, name: array.to_zarr(name, mode="w", consolidated=False),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_files_whose_axes_or_labels_have_moved(suffix, path):
    def write(*arrays):
        for number, array in enumerate(arrays):
            SAVERS[suffix](array, f"part{number}{suffix}")
        return fst.write(path, f"part?{suffix}", mode="w")

    x = [[1, 2], [3, 4]]
    named, numbered = labelled(x, ["a", "b"]), labelled(x, [0, 1])
    assert_holds(write(named, named), {"x": x + x})
    assert_holds(write(numbered, labelled(x, [1, 2])), {"x": x + x})
    for pair in (
        (named, labelled(x, ["b", "a"])),
        (named, labelled(x, ["b", "c"])),
        (numbered, labelled(x, [1, 0])),
        (named.drop_vars("f"), named.drop_vars("f").T),
    ):
        with pytest.raises(
            fst.SourceError, match=r"part1.* axes or labels .*part0.*xarray\.concat"
        ):
            write(*pair)


def test_entries_are_not_paired_across_their_names(path):
    x, y = {"b": np.zeros(2), "a": np.ones(2)}, {"b": np.array([0]), "a": np.array([1])}
    np.savez("x.npz", **x)
    np.savez("y.npz", **y)
    np.savez("other.npz", p=0, q=1)
    safetensors.numpy.save_file(y, "y.safetensors")
    names = "x.npz", "y.npz", "other.npz", "y.safetensors"
    features, same, other, swapped = (fst.files(name, entries="rows") for name in names)
    expected = {"x": list(x.values()), "y": list(y.values())}
    assert_holds(fst.write("same.zarr", {"x": features, "y": same}), expected)
    assert fst.write("other.zarr", {"x": features, "y": other})["y"][:].tolist() == [0, 1]
    with pytest.raises(fst.SchemaError, match=r"row 0 .* 'b' and 'a'.*on='id'"):
        fst.write(path, {"x": features, "y": swapped})
    assert not path.exists()

    fst.write(path, features)
    with pytest.raises(fst.SchemaError, match=r"row 0 .* 'b' and 'a'.*on='id'"):
        fst.add_columns(path, {"y": swapped})
    fst.add_columns(path, {"y": swapped, "id": swapped}, on="id")
    store = fst.add_columns(path, {"z": same})
    assert_holds(store, {"x": expected["x"], "id": ["b", "a"], "y": [[0], [1]], "z": [[0], [1]]})


def test_the_index_of_a_pickled_series_is_a_column(path):
    pd.Series([1.5, 2.5], ["a", "b"]).to_pickle("a.pkl")
    source = fst.files("a.pkl", trust=True)
    assert_holds(fst.write(path, source), {"x": [1.5, 2.5], "index": ["a", "b"]})
    assert_holds(fst.write("b.zarr", {"v": source}), {"v": [1.5, 2.5]})


def test_pickled_pandas_objects_are_paired_by_label(path):
    u, v = pd.Series([1, 2, 3], list("abc")), pd.Series([30, 10, 20], list("cab"))
    source = fst.files("a.pkl", trust=True)
    pd.to_pickle({"u": u, "t": v.to_frame("v")}, "a.pkl")
    expected = {"u": [1, 2, 3], "t_v": [10, 20, 30], "t_index": list("abc")}
    assert_holds(fst.write(path, source), expected)
    pd.to_pickle({"u": [u], "v": [v]}, "a.pkl")
    batches = fst.files("a.pkl", trust=True, concat=True)
    assert_holds(fst.write("b.zarr", batches), {"u": [1, 2, 3], "v": [10, 20, 30]})
    pd.to_pickle({"u": u, "v": v, "w": np.arange(3)}, "a.pkl")
    with pytest.raises(fst.SourceError, match=r"a\.pkl has rows that do not line up.*one index"):
        fst.write("c.zarr", source)


def test_pickled_rows_whose_labels_have_moved(path):
    rows = [pd.Series([1, 2], list(labels)) for labels in ("ab", "ab", "ba")]
    for number, row in enumerate(rows):
        row.to_pickle(f"{number}.pkl")
    pd.to_pickle(rows, "list.pkl")
    assert len(fst.write("b.zarr", fst.files("[01].pkl", stack=True, trust=True))) == 2
    for source in (fst.files("?.pkl", stack=True, trust=True), fst.files("list.pkl", trust=True)):
        with pytest.raises(fst.SourceError, match="same labels in one order"):
            fst.write(path, source)


def test_labels_along_a_ragged_axis_may_be_in_any_order(path):
    for number, words in enumerate((["the", "cat"], ["cat", "the"], ["a", "big", "cat"])):
        SAVERS[".zarr"](labelled([range(len(words))], words), f"part{number}.zarr")
    assert fst.write(path, "part?.zarr", ragged="x")["x"].lengths.tolist() == [2, 2, 3]


@pytest.mark.parametrize(("node", "key"), [("y", "names"), ("y", "units"), ("/", "classes")])
def test_files_whose_values_mean_different_things(node, key, path):
    for name, meaning in (("a.h5", "m"), ("b.h5", "km")):
        with h5py.File(name, "w") as file:
            file["y"] = [0, 1]
            file[node].attrs[key] = meaning
    name = "y" if node == "y" else key
    with pytest.raises(fst.SourceError, match=rf"{key} 'm' .*'km' in .*b\.h5.*attrs=.'{name}'"):
        fst.write(path, "*.h5")
    assert not path.exists()
    with pytest.warns(UserWarning, match="not stored"):
        assert fst.write(path, "*.h5", attrs={name: "m"}).attrs == {name: "m"}


@pytest.mark.parametrize("where", ["files", "late files", "fields", "entries"])
@pytest.mark.filterwarnings("ignore:The attributes 'cat', 'dog'", "ignore:The attributes 'names'")
def test_enums_that_number_their_classes_differently(where, path, monkeypatch):
    if where == "late files":
        for module in (files, metadata):
            monkeypatch.setattr(module, "MOST_SURVEYED", 1)
    for name, codes in (("a", {"cat": 0, "dog": 1}), ("b", {"dog": 0, "cat": 1})):
        dtype = h5py.enum_dtype(codes, "i1")
        with h5py.File("a.h5" if where == "entries" else f"{name}.h5", "a") as file:
            labels = np.zeros(2, [("y", dtype)] if where == "fields" else dtype)
            file[name if where == "entries" else "y"] = labels
    with pytest.raises(fst.SourceError, match="would not mean the same"):
        fst.write(path, fst.files("*.h5", entries="rows" if where == "entries" else "columns"))
    assert not path.exists()


def test_columns_of_arrow_and_polars_in_a_dict(path, x):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(x)
    columns = {"a": tensors, "b": pa.chunked_array([tensors[:7], tensors[7:]])}
    assert_holds(fst.write(path, columns), {"a": x, "b": x})
    with fst.writer(path, mode="a") as writer:
        writer.append(**columns)
    assert_holds(fst.open(path), {"a": [*x, *x], "b": [*x, *x]})
    with pytest.raises(fst.SchemaError, match="9007199254740993"):
        fst.write("b.zarr", {"x": pl.Series([{"a": 2**53 + 1, "b": 0.5}])})
    zoned = pa.array([0], pa.timestamp("ms", "Asia/Tokyo"))
    for column in (zoned, pl.Series(zoned)):
        with pytest.raises(fst.SchemaError, match=r"time zone \(Asia/Tokyo\)"):
            fst.write("b.zarr", {"at": column})


def test_polars_types_that_arrow_lacks(path):
    frame = pl.DataFrame({"a": pl.Series([torch.ones(2), torch.zeros(2)], dtype=pl.Object)})
    wide = pl.DataFrame({"a": pl.Series([[1]], dtype=pl.List(pl.Int128))})
    for table in (frame, frame.lazy(), wide):
        with pytest.raises(fst.SourceError, match="in column 'a', which Arrow cannot"):
            fst.write(path, table)
    assert_holds(fst.write(path, frame.to_dict(as_series=False)), {"a": [[1, 1], [0, 0]]})


def test_a_hugging_face_dataset_that_formats_some_columns_or_is_on_disk(path):
    columns = {"v": [[0.5], [1.5]], "y": [0, 1]}
    dataset = datasets.Dataset.from_dict(columns)
    formatted = dataset.with_format("numpy", columns=["v"], output_all_columns=True)
    assert_holds(fst.write(path, formatted), columns)
    dataset.save_to_disk("saved")
    with pytest.raises(fst.SourceError, match="load_from_disk"):
        fst.write("b.zarr", "saved")


def test_a_nested_tensor_in_a_file(path, clips):
    torch.save(torch.nested.nested_tensor(clips, layout=torch.jagged), "a.pt")
    assert_holds(fst.write(path, fst.files("a.pt", trust=True), ragged="x"), {"x": clips})


def test_refusals_that_name_their_cause(path):
    for number, rows in enumerate((3, 1)):
        scipy.io.savemat(f"{number}.mat", {"X": np.ones((rows, 4))})
    with pytest.raises(fst.SourceError, match=r"1\.mat .* equally many axes"):
        fst.write(path, "*.mat")
    np.save("0.npy", [1])
    np.save("1.npy", [0.5])
    with pytest.raises(fst.SourceError, match=r"Save them all with one dtype\.$"):
        fst.write("b.zarr", "*.npy")


def test_only_the_labels_along_a_ragged_axis_may_move(path):
    def save(name, steps, features):
        labels = {"step": list(steps), "f": list(features)}
        array = xarray.DataArray(np.ones((1, 2, 2)), labels, ("n", "step", "f"))
        SAVERS[".nc"](array, name)
        return name

    first = save("a.nc", "uv", "ab")
    assert len(fst.write(path, [first, save("b.nc", "vu", "ab")], ragged="x")) == 2
    with pytest.raises(fst.SourceError, match="would not line up"):
        fst.write(path, [first, save("c.nc", "uv", "ba")], mode="a")


def test_a_file_whose_own_column_has_a_ragged_ones_name(clips, x, path):
    np.savetxt("y.txt", x[:10, 0])
    store = fst.write(path, {"x": clips, "y": "y.txt"}, ragged="x")
    assert_holds(store, {"x": clips, "y": x[:10, 0].astype(float)})


@pytest.mark.parametrize("suffix", SAVERS)
def test_variables_whose_rows_lie_on_each_others_axes(suffix, path):
    square = np.array([[1.0, 2], [3, 4]])
    SAVERS[suffix](xarray.Dataset({"u": (("t", "f"), square), "v": (("f", "t"), square.T)}), "a")
    with pytest.raises(fst.SourceError, match=r"Transpose one.*key="):
        fst.write(path, "a")
    assert_holds(fst.write(path, fst.files("a", key="u")), {"x": square})


def test_a_partition_chosen_for_one_column(path):
    pd.DataFrame({"v": [0.5, 1.5], "y": [3, 4]}).to_parquet("parts", partition_cols=["y"])
    source = {"x": fst.files("parts", key="v"), "label": fst.files("parts", key="y")}
    assert_holds(fst.write(path, source), {"x": [0.5, 1.5], "label": [3, 4]})


def test_a_dask_frame(path):
    frame = pd.DataFrame({"id": [2**53 + 1, 2, 3], "v": [0.5, 1, 2], "y": ["a", "b", "c"]})
    lazy = dd.from_pandas(frame, 3)
    assert_holds(fst.write(path, lazy[lazy["id"] != 2]), dict(frame.iloc[[0, 2]].items()))
    with pytest.raises(fst.FeatureStoreError, match="to_dask_array"):
        fst.write("b.zarr", {"x": lazy["v"]})


def test_refusals_name_the_way_out(path):
    np.savez("a.npz", **{"sp|P69905|HBA_HUMAN": np.ones(3)}, b=np.ones(3))
    for data, advice in (
        ("a.npz", 'entries="rows"'),
        ({"x": path.parent.glob("*.npz")}, r"fst\.files"),
        ({"x": pd.array([2**53 + 1, None], "Int64")}, "missing values among integers"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=advice):
            fst.write(path, data)


def test_an_append_need_not_say_again_what_is_ragged(clips, path):
    fst.write(path, {"x": clips}, ragged="x")
    torch.save(list(map(torch.from_numpy, clips)), "clips.pt")
    fst.write(path, "clips.pt", mode="a")
    store = fst.write(path, {"x": [clip.tolist() for clip in clips]}, mode="a")
    assert_holds(store, {"x": clips * 3})
