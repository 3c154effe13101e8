"""How files become rows and columns: globs, keys, stacking, labels, pickles and trust."""

import collections
import itertools
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import assert_holds, assert_same, open_files, our_threads

import featurestore as fst
from featurestore._sources import files, formats

T = torch.tensor


def dump(name, *records):
    with open(name, "wb") as file:
        for record in records:
            pickle.dump(record, file)


def save_parts(pattern, array, cuts):
    for number, part in enumerate(np.split(array, cuts)):
        torch.save(T(part), pattern.format(number))


def test_parallel_globs_in_natural_order(path, x, y):
    cuts = [0, *range(3, 36, 3)]
    save_parts("tensor_{}.pt", x, cuts)
    save_parts("target_{}.pt", y, cuts)
    Path("._tensor_1.pt").write_bytes(b"litter")
    store = fst.write(path, {"x": "*tensor_*.pt", "y": Path("target_*.pt")}, memory="8KB")
    assert_holds(store, {"x": x, "y": y})
    assert_holds(fst.add_columns(path, {"z": "target_*.pt"}), {"x": x, "y": y, "z": y})


def test_lists_keep_their_order_and_brackets_are_not_patterns(path, x, monkeypatch):
    os.mkdir("run[1]")
    monkeypatch.chdir("run[1]")
    save_parts("a[{}].pt", x, [10])
    assert_same(fst.write(path, ["a[1].pt", "a[0].pt"])["x"][:], np.roll(x, -10, axis=0))
    assert_same(fst.write("b.zarr", "*.pt")["x"][:], x)


def test_parallel_globs_are_checked_file_by_file(path, x, y):
    save_parts("x{}.pt", x, [10, 20])
    save_parts("y{}.pt", y, [10, 21])
    columns = {"x": "x*.pt", "y": "y*.pt"}
    with pytest.raises(fst.SourceError, match=r"x1\.pt has 10 and .*y1\.pt has 11"):
        fst.write(path, columns)
    save_parts("y{}.pt", y, [10, 20])
    os.rename("y2.pt", "y3.pt")
    with pytest.raises(fst.SourceError, match=r"pair .*x2\.pt with .*y3\.pt"):
        fst.write(path, columns)
    os.remove("y3.pt")
    with pytest.raises(fst.SourceError, match=r"3 files .* and 2 "):
        fst.write(path, columns)
    with pytest.raises(fst.SchemaError, match=r"'x' has 40, 'y' has 39"):
        fst.write(path, {"x": "x*.pt", "y": y[1:]})
    assert not path.exists()
    assert_holds(fst.write(path, {"x": "x*.pt", "y": y}), {"x": x, "y": y})


@pytest.mark.parametrize("name", ["layer2_{}.pt", "{}_layer2.pt", "run{0}/layer2_{0}.pt"])
def test_a_number_in_every_name_does_not_hide_a_files_own(name, path, x, y):
    other = name.replace("layer2", "labels")
    for number in range(4):
        os.mkdir(f"run{number}")
    save_parts(name, x, [10, 20, 30])
    save_parts(other, y, [10, 20, 30])
    assert_holds(fst.write(path, {"x": name.format("*"), "y": other.format("*")}), {"x": x, "y": y})


def test_parallel_files_whose_names_differ_in_length(path, x, y):
    for name, rows in (("cat_2", slice(10)), ("sea_lion_1", slice(10, 40))):
        np.save(f"layer2_{name}.npy", x[rows])
        np.save(f"labels_{name}.npy", y[rows])
    columns = {"x": "layer2_*.npy", "y": "labels_*.npy"}
    assert_holds(fst.write(path, columns), {"x": x, "y": y})
    os.rename("labels_sea_lion_1.npy", "labels_sea_cow_1.npy")
    with pytest.raises(fst.SourceError, match="would pair"):
        fst.write(path, columns, mode="w")


def test_parallel_pickles_are_checked_too(path, x, y):
    for number, (a, b) in enumerate([(slice(10), slice(11)), (slice(10, 40), slice(11, 40))]):
        dump(f"x{number}.pkl", x[a])
        dump(f"y{number}.pkl", y[b])
    with pytest.raises(fst.SourceError, match=r"x0\.pkl has 10"):
        fst.write(path, {"x": "x*.pkl", "y": "y*.pkl"})


Sample = collections.namedtuple("Sample", "image label")


@pytest.mark.parametrize(
    ("build", "options", "names"),
    [
        (lambda x, y: (x, y), {}, "x y"),
        (lambda x, y: [x, y], {}, "x y"),
        (lambda x, y: [y, x], {"key": {"x": 1, "y": -2}}, "x y"),
        (lambda x, y: (y, x), {"key": 1}, "x"),
        (lambda x, y: {"a": x, "b": y.tolist()}, {}, "a b"),
        (lambda x, y: {"a": x, "b": y, "epoch": 3}, {"key": ["a", "b"]}, "a b"),
        (lambda x, y: {"a": {"b": x}, "c": y, "d": None}, {}, "a_b c"),
        (lambda x, y: {"a": {"b": x}, "c": y}, {"key": "a/b"}, "x"),
        (lambda x, y: list(x), {}, "x"),
        (lambda x, y: x.unbind(), {}, "x"),
        (lambda x, y: list(zip(x, y.tolist(), strict=True)), {}, "x y"),
        (lambda x, y: [{"a": a, "b": b} for a, b in zip(x, y, strict=True)], {}, "a b"),
        (lambda x, y: list(zip(x, y, strict=True)), {"key": "x"}, "x"),
        (lambda x, y: list(x.split(16)), {"concat": True}, "x"),
        (lambda x, y: {"a": list(x.split(16)), "b": list(y.split(16))}, {"concat": True}, "a b"),
        (lambda x, y: list(zip(x.split(16), y.split(16), strict=True)), {"concat": True}, "x y"),
        (torch.utils.data.TensorDataset, {"trust": True}, "x y"),
        (Sample, {"trust": True}, "image label"),
    ],
)
def test_what_a_pt_file_may_hold(build, options, names, path, x, y):
    torch.save(build(T(x), T(y)), "a.pt")
    store = fst.write(path, fst.files("a.pt", **options), memory="16KB")
    assert_holds(store, dict(zip(names.split(), (x, y), strict=False)))


@pytest.mark.parametrize("key", [["a/b", "a_b"], {"a": "a", "a_b": "a_b"}])
def test_keys_that_give_one_column_twice(key, path, x, y):
    dump("a.pkl", {"a": {"b": x, "c": y}, "a_b": -x})
    with pytest.raises(fst.FeatureStoreError, match="column 'a_b'"):
        fst.write(path, fst.files("a.pkl", key=key))


def test_a_column_needs_one_array(path, x, y):
    np.savez("a.npz", x=x, y=y)
    with pytest.raises(fst.SourceError, match=r"a\.npz holds 'x', 'y'.*'z' needs one.*key="):
        fst.write(path, {"z": "a.npz"})
    assert_holds(
        fst.write(path, {"y": "a.npz", "z": fst.files("a.npz", key="x")}), {"y": y, "z": x}
    )


@pytest.mark.parametrize("suffix", ["pt", "npy", "pkl"])
def test_one_file_is_one_row(suffix, path, x):
    save = {"pt": lambda n, a: torch.save(T(a), n), "npy": np.save, "pkl": dump}[suffix]
    for number, row in enumerate(x):
        save(f"{number}.{suffix}", row)
    assert_holds(fst.write(path, fst.files(f"*.{suffix}", stack=True)), {"x": x})


@pytest.mark.parametrize("wait", [0, 1000])
def test_many_tiny_files_go_to_threads_once_reading_waits(wait, path, monkeypatch):
    threads, records = set(), formats.records

    def noting(*arguments):
        threads.add(threading.get_ident())
        return records(*arguments)

    for number in range(300):
        np.savez(f"{number}.npz", x=[number])
    clock = itertools.count(step=wait)
    monkeypatch.setattr(formats, "records", noting)
    monkeypatch.setattr(
        files, "time", SimpleNamespace(perf_counter=clock.__next__, thread_time=int)
    )
    assert_holds(fst.write(path, fst.files("*.npz", stack=True)), {"x": np.arange(300)[:, None]})
    assert (len(threads) > 1) == bool(wait)


def test_a_file_for_each_label(path):
    for number, label in enumerate([5, 0, 9]):
        dump(f"{number}.pkl", label)
    assert_holds(fst.write(path, {"y": fst.files("*.pkl", stack=True)}), {"y": [5, 0, 9]})


def test_a_sample_with_its_label(path, x, y):
    for number in range(40):
        torch.save({"x": T(x[number]), "y": int(y[number]), "id": f"n{number}"}, f"{number}.pt")
    store = fst.write(path, fst.files("*.pt", stack=True))
    assert_holds(store, {"x": x, "y": y, "id": [f"n{n}" for n in range(40)]})


def test_a_file_for_each_class(path, x):
    os.mkdir("train")
    for name, rows in (("007", x[:5]), ("NA", x[5:5]), ("st. bernard", x[5:])):
        torch.save(T(rows), f"train/{name}.pt")
    labels = ["007"] * 5 + ["st. bernard"] * 35
    assert_holds(fst.write(path, fst.files("train/*.pt", label="stem")), {"x": x, "y": labels})
    by_folder = fst.write("b.zarr", fst.files("**/*.pt", label="parent"))
    assert by_folder["y"].unique().tolist() == ["train"]


def test_ragged_imports(clips):
    for number, clip in enumerate(clips):
        torch.save(T(clip), f"{number}.pt")
    torch.save([T(clip) for clip in clips], "list.pth")
    dump("rows.pkl", len(clips), *map(T, clips))
    dump("batches.pkl", *(clip[None] for clip in clips))
    dump("lists.pkl", clips[:3], clips[3:])
    stacked = [fst.files(name, stack=True) for name in ("*.pt", "rows.pkl")]
    for number, source in enumerate([*stacked, "list.pth", "batches.pkl", "lists.pkl"]):
        columns = {"audio": source, "y": np.arange(10)}
        store = fst.write(f"{number}.zarr", columns, ragged=["audio"], memory="8KB")
        assert_holds(store, {"audio": clips, "y": np.arange(10)})
        with pytest.raises(fst.SourceError, match="ragged="):
            fst.write("refused.zarr", columns)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            np.zeros((2, 4), "f4"),
            r"1\.npy has rows of shape \(4,\).*0\.npy has rows of shape \(3,\)",
        ),
        (np.full((2, 3), 0.1), r"1\.npy does not fit.*float32.*0\.1"),
        (np.full((2, 3), "a"), r"1\.npy has string.*0\.npy has float32"),
    ],
)
def test_a_file_that_does_not_fit_is_named(second, message, path):
    np.save("0.npy", np.zeros((2, 3), "f4"))
    np.save("1.npy", second)
    with pytest.raises(fst.SourceError, match=message):
        fst.write(path, "*.npy")
    assert not our_threads()
    assert not open_files(path.parent)


def test_a_list_that_cannot_be_stored_is_named(path):
    dump("a.pkl", {"x": np.zeros(2), "tags": [["a"], ["b", "c"]]})
    with pytest.raises(fst.SourceError, match="column 'tags'"):
        fst.write(path, "a.pkl")


def test_dtypes_may_differ_where_nothing_is_lost_or_rounding_is_asked_for(path):
    np.save("0.npy", np.array([1.5], "f4"))
    np.save("1.npy", np.array([2], "i8"))
    assert fst.write(path, "*.npy")["x"][:].tolist() == [1.5, 2]
    np.save("2.npy", np.array([0.1]))
    store = fst.write("b.zarr", "*.npy", precision={"x": "float16"})
    assert_same(store["x"][:], np.array([1.5, 2, 0.1], "f2"))
    mixed = fst.write("c.zarr", "*.npy", precision={"x": "float16"}, shuffle=True)
    assert_same(np.sort(mixed["x"][:]), np.array([0.1, 1.5, 2], "f2"))


@pytest.mark.parametrize("head", [(), (3,), (40,), (np.int64(40),)])
def test_appended_pickles_with_or_without_a_count(head, path, x):
    dump("a.pkl", *head, *np.split(x, [1, 30]))
    assert_holds(fst.write(path, "a.pkl"), {"x": x})


def test_pickles_cut_between_records(path, x):
    dump("a.pkl", 3, *np.split(x, [30]))
    for _ in range(2):
        with pytest.raises(fst.SourceError, match=r"a\.pkl starts with a count of 3.*2 records"):
            fst.write(path, "a.pkl")
    assert not path.exists() or not fst.open(path).complete
    assert_holds(fst.write(path, fst.files("a.pkl", counted=False), mode="w"), {"x": x})


@pytest.mark.parametrize("stack", [False, True])
def test_pickles_that_several_runs_appended_to(stack, path, clips):
    records = clips if stack else [clip[None] for clip in clips]
    source = fst.files("a.pkl", stack=stack)
    with warnings.catch_warnings(action="error"):
        dump("a.pkl", 0, 4, *records[:4], 0, 6, *records[4:])
        assert_holds(fst.write(path, source, ragged="x"), {"x": clips})
    dump("a.pkl", 5, *records[:4], 6, *records[4:])
    with pytest.raises(fst.SourceError, match=r"count of 5.*4 records.*counted=False"):
        fst.write(path, source, ragged="x", mode="w")
    unchecked = fst.files("a.pkl", stack=stack, counted=False)
    assert_holds(fst.write(path, unchecked, ragged="x", mode="w"), {"x": clips})


def test_labels_that_several_runs_appended(path):
    dump("a.pkl", 2, 7, 1, 3, 0, 2, 2)
    store = fst.write(path, fst.files("a.pkl", stack=True, counted=True))
    assert store["x"][:].tolist() == [7, 1, 0, 2, 2]


@pytest.mark.parametrize("count", [3, 10])
def test_counted_clips_are_rows_of_a_ragged_column(count, path, clips):
    clips = clips[:count]
    dump("a0.pkl", count, *clips)
    assert_holds(fst.write(path, "a0.pkl", ragged="x"), {"x": clips})
    dump("a1.pkl", 2, *clips[:2])
    dump("y0.pkl", np.arange(count))
    dump("y1.pkl", np.arange(2))
    store = fst.write("b.zarr", {"x": "a?.pkl", "y": "y?.pkl"}, ragged="x")
    assert_holds(store, {"x": clips + clips[:2], "y": [*range(count), 0, 1]})


def test_arrays_that_could_be_clips_or_batches(path, clips):
    def write(source):
        return fst.write(path, source, ragged="x", mode="w")

    frames = list(np.concatenate(clips))
    dump("a.pkl", *clips)
    for number, clip in enumerate(clips):
        np.save(f"{number}.npy", clip)
    for name in ("a.pkl", "*.npy"):
        with pytest.raises(fst.SourceError, match=r"3 rows of length 4.*stack=True.*stack=False"):
            write(name)
        assert_holds(write(fst.files(name, stack=True)), {"x": clips})
        assert_holds(write(fst.files(name, stack=False)), {"x": frames})
    # A count of rows settles it, as do rows whose lengths vary.
    dump("b.pkl", len(frames), *clips)
    assert_holds(write("b.pkl"), {"x": frames})
    dump("c.pkl", 8, *(clip.T for clip in clips[2:]))
    assert_holds(write("c.pkl"), {"x": [row for clip in clips[2:] for row in clip.T]})


def test_lists_of_file_names_point_to_files(path, x, y):
    save_parts("tensor_{}.pt", x, [10])
    save_parts("target_{}.pt", y, [10])
    names = {"x": ["tensor_0.pt", "tensor_1.pt"], "y": ["target_0.pt", "target_1.pt"]}
    with pytest.raises(fst.SchemaError, match=r"fst\.files"):
        fst.write(path, names)
    assert_holds(fst.write(path, fst.table(pd.DataFrame(names))), names)
    for columns in ({"x": list(map(Path, names["x"]))}, {"x": [Path("no.pt")]}, names | {"y": y}):
        with pytest.raises(fst.SchemaError, match=r"fst\.files\((names|paths)\)"):
            fst.write("b.zarr", columns)
    with warnings.catch_warnings(action="error"):
        fst.write("b.zarr", {"x": x[:2], "path": names["x"]})
        fst.write("c.zarr", {"x": ["absent.pt"] * 2})
        fst.add_columns("c.zarr", {"path": names["x"]})


def test_each_record_has_a_memo_of_its_own(path):
    dump("a.pkl", *({"y": word, "again": word} for word in ("cat", "dog", "owl")))
    store = fst.write(path, fst.files("a.pkl", stack=True))
    assert store["again"][:].tolist() == ["cat", "dog", "owl"]


def test_pickled_integers_that_may_be_a_count(path):
    def labels(*records, **options):
        dump("a.pkl", *records)
        source = fst.files("a.pkl", stack=True, **options)
        return fst.write(path, source, mode="w")["x"][:].tolist()

    assert labels(3, 7, 0, 1) == [7, 0, 1]
    assert labels(1, 7, 0, 1) == [1, 7, 0, 1]
    assert labels(3, 7, 0, 1, counted=False) == [3, 7, 0, 1]
    for cut_short in ((100, 7, 0, 1), (100,)):
        with pytest.raises(fst.SourceError, match="counted=False"):
            labels(*cut_short)
    with pytest.raises(fst.SourceError, match="count of 1"):
        labels(1, 7, 0, 1, counted=True)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class InsideATensor:
    """A pickled tensor's storage is itself a file for torch.load."""

    def __reduce__(self):
        torch.save(MakesAFolder(), "inner", _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (Path("inner").read_bytes(),)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pkl", dump),
        ("a.pkl", lambda name, thing: dump(name, np.zeros(1), InsideATensor())),
        ("a.pt", lambda name, thing: torch.save({"x": torch.zeros(1), "z": thing}, name)),
        ("a.pt", lambda name, thing: torch.save(thing, name, _use_new_zipfile_serialization=False)),
        ("a.npy", lambda name, thing: np.save(name, np.array([thing]))),
        ("a.npz", lambda name, thing: np.savez(name, x=np.array([thing]))),
    ],
)
def test_no_code_runs_without_trust(name, save, path):
    save(name, MakesAFolder())
    with pytest.raises(fst.SourceError, match=rf"{name} holds .* run any code.*trust=True"):
        fst.write(path, name)
    assert not os.path.exists("ran")


def test_what_trust_allows(path, x, y, clips):
    dump("frame.pkl", pd.DataFrame({"y": y, "name": ["a", "b"] * 20}))
    store = fst.write(path, fst.files("frame.pkl", trust=True))
    assert_holds(store, {"y": y, "name": ["a", "b"] * 20})
    np.save("dict.npy", {"x": x, "y": y})
    assert_holds(fst.write("b.zarr", fst.files("dict.npy", trust=True)), {"x": x, "y": y})
    np.savez("a.npz", clips=np.array(clips, object), y=y)
    source = fst.files("a.npz", key="clips", trust=True)
    assert_holds(fst.write("c.zarr", source, ragged="x"), {"x": clips})
    assert_holds(fst.write("d.zarr", fst.files("a.npz", key="y")), {"x": y})
    assert_holds(fst.write("f.zarr", {"y": "a.npz"}), {"y": y})
    torch.save(T(x).to_sparse(), "sparse.pt")
    assert_holds(fst.write("e.zarr", fst.files("sparse.pt", trust=True)), {"x": x})


def test_a_tensor_dataset_inside_a_dict(path, x, y):
    torch.save({"train": torch.utils.data.TensorDataset(T(x), T(y))}, "a.pt")
    assert_holds(fst.write(path, fst.files("a.pt", key="train", trust=True)), {"x": x, "y": y})


def test_pt_files_import_without_torch(path, x):
    torch.save(T(x).bfloat16(), "a.pt")
    code = (
        "import sys, featurestore as fst; fst.write(sys.argv[1], 'a.pt');"
        "assert not {'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert_same(fst.open(path)["x"][:], T(x).bfloat16().float().numpy())


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", lambda name, x: torch.save(T(x), name)),
        ("a.pt", lambda name, x: torch.save(T(x).T, name, _use_new_zipfile_serialization=False)),
        ("a.npz", lambda name, x: np.savez_compressed(name, x=x)),
        ("a.pkl", lambda name, x: dump(name, *np.split(x, 64))),
    ],
)
def test_files_are_streamed(name, save, path):
    x = np.zeros((4096, 2048), np.float32)
    save(name, x)
    tracemalloc.start()
    try:
        store = fst.write(path, name, memory="8MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.prod(store["x"].shape) == x.size
    assert peak < 8 << 20


def test_only_empty_files_give_an_empty_store(path, x):
    np.save("a.npy", x[:0])
    store = fst.write(path, "a.npy")
    assert (store["x"].shape, store["x"].dtype) == ((0, 3, 5), np.float32)


def test_paths_that_name_nothing(path):
    os.mkdir("folder")
    with pytest.raises(FileNotFoundError, match=r"No file matches .*tensor_\*\.pt") as caught:
        fst.write(path, {"x": "tensor_*.pt"})
    assert isinstance(caught.value, fst.SourceError)
    with pytest.raises(fst.SourceError, match=r"is a folder.*fst\.folders"):
        fst.write(path, "folder")
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"key": 1.5},
        {"key": []},
        {"label": "name"},
        {"trust": "no"},
        {"counted": "no"},
        {"paths": []},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(fst.FeatureStoreError, match=r"must be|takes a path"):
        fst.files(**{"paths": "a.pt", **options})
