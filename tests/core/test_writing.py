"""Whatever goes in, the same values come out. A fixture also reads each store with other tools."""

import itertools
import os
import weakref

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from oracles import assert_holds, assert_same, shard_files, tree

import featurestore as fst

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def any_bits(rng, shape, dtype):
    if dtype == "?":
        return rng.random(shape) < 0.5
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(count), dtype).reshape(shape)


@pytest.mark.parametrize("compression", ["auto", "fast", "small", "none"])
def test_every_bit_of_every_dtype_comes_back(path, rng, compression):
    data = {np.dtype(dtype).name: any_bits(rng, (300, 5), dtype) for dtype in DTYPES}
    store = fst.write(path, data, compression=compression, chunk_size="2KB")
    for name, values in data.items():
        assert store[name].dtype == values.dtype
        assert store[name][:].tobytes() == values.tobytes()


LAYOUTS = {
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "reversed": lambda x: x[::-1, :, ::-1],
    "strided": lambda x: x[::2, ::2],
    "transposed": lambda x: x.transpose(0, 2, 1),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(x.shape),
    "matrix": lambda x: x[:, 0].view(np.matrix),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("memory", ["8KB", "256MB"])
def test_any_memory_layout(path, rng, layout, memory):
    x = LAYOUTS[layout](rng.random((400, 4, 6), "f4"))
    with fst.writer(path, chunk_size=1024, memory=memory) as writer:
        writer.append(x=x[:3])
        writer.append(x=x[3:])
    assert_holds(fst.open(path), {"x": np.asarray(x)})
    assert fst.open(path)["x"].dtype == np.dtype("=f4")


@pytest.mark.parametrize("row_shape", [(), (1,), (1, 1), (3, 1, 2, 2), (70_000,)])
def test_any_row_shape(path, rng, row_shape):
    x = rng.random((9, *row_shape), "f4")
    assert fst.write(path, x)["x"].shape == x.shape
    assert_holds(fst.open(path), {"x": x})


def test_appends_of_any_size_across_chunks_shards_and_commits(path, rng, small_shards):
    x, text = rng.random((600, 7), "f4"), np.array([f"é{i}" * (i % 4) for i in range(600)])
    cuts = [0, *np.sort(rng.integers(0, 600, 40)), 600]
    with fst.writer(path, chunk_size=256, memory="4KB") as writer:
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            writer.append({"x": x[start:stop]}, text=text[start:stop])
            if number % 7 == 0:
                writer.commit()
                assert writer.committed_rows == stop
                assert_holds(fst.open(path), {"x": x[:stop], "text": text[:stop]})
                assert not fst.open(path).complete
    assert len(shard_files(path, "x")) > 10
    assert fst.open(path).complete
    assert_holds(fst.open(path), {"x": x, "text": text})


@pytest.mark.parametrize("rows", [3, 5000])
@pytest.mark.parametrize("compression", ["auto", "none"])
def test_the_writer_keeps_no_buffer(path, rng, rows, compression):
    x = rng.random((4, rows, 300), "f4")
    with fst.writer(path, compression=compression) as writer:
        for batch in x:
            buffer = batch.copy()
            writer.append(x=buffer)
            buffer[:] = -1
            alive = weakref.ref(buffer)
            del buffer
            assert alive() is None
    assert_holds(fst.open(path), {"x": x.reshape(-1, 300)})


def test_strings(path):
    texts = ["", "a", "naïve", "日本語", "🙂", "trailing\0", " padded ", "NA", "007", "x" * 100_000]
    columns = {
        "list": texts,
        "objects": np.array(texts, object),
        "numpy2": np.array(texts, np.dtypes.StringDType()),
        "series": pd.Series(texts),
        "category": pd.Series(texts, dtype="category"),
    }
    store = fst.write(path, {**columns, "pairs": [[text, "b"] for text in texts]})
    for name in columns:
        assert store[name][:].tolist() == texts
        assert type(store[name][1]) is str
    assert store["pairs"][5].tolist() == ["trailing\0", "b"]


def test_tensors(path):
    base = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
    columns = {
        "grad": base.clone().requires_grad_() * 2,
        "bfloat16": base.bfloat16(),
        "half": base.half(),
        "transposed": base.T.contiguous().T,
        "sparse": base.to_sparse(),
        "conjugate": torch.complex(base, base).conj(),
        "rows": list(base),
        "scalars": list(torch.arange(20)),
    }
    store = fst.write(path, columns)
    x = base.numpy()
    expected = dict.fromkeys(["transposed", "sparse", "rows"], x) | {
        "grad": 2 * x,
        "bfloat16": base.bfloat16().float().numpy(),
        "half": x.astype("f2"),
        "conjugate": x - 1j * x,
        "scalars": np.arange(20),
    }
    assert_holds(store, expected)
    assert (store["bfloat16"].dtype, store["half"].dtype) == ("f4", "f2")


def test_pandas_lists_and_sparse_matrices(path, tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, np.nan, 2], "c": list("xyz")}, index=[9, 0, 4])
    assert_holds(fst.write(path, frame), {name: frame[name].to_numpy() for name in frame})
    columns = {
        "table": frame[["a", "b"]],
        "vectors": pd.Series(list(np.eye(3))),
        "nullable": pd.Series([1, 2, 3], dtype="Int64"),
        "mixed": [1, 2, 2.5],
        "nested": [[1, 2], [3, 4], [5, 6.5]],
        "huge": [0, 1, 2**64 - 1],
        "range": range(3),
        "sparse": scipy.sparse.csr_matrix(np.eye(3)),
    }
    expected = columns | {"table": frame[["a", "b"]].to_numpy(), "vectors": np.eye(3)}
    expected |= {"sparse": np.eye(3), "huge": np.array(columns["huge"], "u8")}
    assert_holds(fst.write(tmp_path / "other.zarr", columns, memory=100), expected)


def test_dask_arrays_columns_stores_and_iterators(path, tmp_path, rng):
    x, y = rng.random((500, 8), "f4"), np.arange(500)
    lazy = {"x": da.from_array(x, chunks=(64, 3)), "y": da.from_array(y, chunks=170)}
    store = fst.write(path, lazy, attrs={"layer": "fc"})
    assert_holds(store, {"x": x, "y": y})

    picks = rng.integers(0, 500, 120)
    copy = fst.write(tmp_path / "copy.zarr", store.take(picks), memory="16KB")
    assert_holds(copy, {"x": x[picks], "y": picks})
    assert copy.attrs == {"layer": "fc"}

    mixed = {"a": store["x"], "b": y, "c": store["x"].to_dask(memory="8KB") * 2, "d": store["y"]}
    written = fst.write(tmp_path / "mixed.zarr", mixed, memory="32KB")
    assert written.columns == ("a", "b", "c", "d")
    assert_holds(written, {"a": x, "b": y, "c": 2 * x, "d": y})

    kept = {name: array[lazy["y"] % 3 == 0] for name, array in lazy.items()}
    assert_holds(fst.write(tmp_path / "kept.zarr", kept), {"x": x[::3], "y": y[::3]})

    batches = ({"x": x[i : i + 70]} for i in range(0, 500, 70))
    assert_holds(fst.write(tmp_path / "batches.zarr", batches), {"x": x})


@pytest.mark.parametrize("from_store", [False, True])
def test_writing_shuffled(path, tmp_path, from_store):
    data = {"i": np.arange(3000), "x": np.arange(3000.0)[:, None].repeat(4, 1)}
    source = fst.write(path, data) if from_store else data
    first, second = (fst.write(tmp_path / name, source, shuffle=True, seed=1) for name in "ab")
    order = first["i"][:]
    assert sorted(order) == list(range(3000))
    assert abs(np.corrcoef(order, np.arange(3000))[0, 1]) < 0.1
    assert_holds(second, {"i": order, "x": data["x"][order]})
    assert not [name for name in os.listdir(tmp_path) if "fst-" in name]


def test_stores_of_no_rows(path, tmp_path):
    store = fst.write(path, {"x": np.empty((0, 3), "f2"), "y": np.empty(0, str)})
    assert (len(store), store["x"].shape, store["x"].dtype) == (0, (0, 3), "f2")
    assert list(store.batches(4, shuffle=True)) == []
    assert store["x"].to_dask().compute().shape == (0, 3)
    assert [len(part) for part in store.split([0.5, 0.5], stratify="y")] == [0, 0]
    assert fst.write(tmp_path / "copy.zarr", store)["x"].shape == (0, 3)
    more = {"x": np.ones((2, 3), "f2"), "y": ["a", "b"]}
    assert_holds(fst.write(path, more, mode="a"), more)

    with fst.writer(tmp_path / "nothing.zarr"):
        pass
    nothing = fst.open(tmp_path / "nothing.zarr")
    assert (len(nothing), nothing.columns, nothing.complete) == (0, (), True)
    assert list(nothing.batches(4)) == []


def test_an_empty_list_does_not_fix_a_columns_type(path):
    with fst.writer(path) as writer:
        writer.append(x=[], y=[])
        writer.commit()
        writer.append(x=np.ones((2, 3), "f4"), y=["a", "b"])
        writer.append(x=[], y=[])
    assert_holds(fst.open(path), {"x": np.ones((2, 3)), "y": np.array(["a", "b"])})


def test_another_dtype_is_taken_when_nothing_is_lost(path):
    with fst.writer(path) as writer:
        writer.append(x=np.ones(1, "f4"), y=np.ones(1, "u1"))
        writer.append(x=np.array([0.5, np.nan]), y=[2, 255])
        writer.append(x=np.array([3], "i8"), y=np.array([4.0]))
    store = fst.open(path)
    assert (store["x"].dtype, store["y"].dtype) == ("f4", "u1")
    assert_holds(store, {"x": np.array([1, 0.5, np.nan, 3]), "y": np.array([1, 2, 255, 4])})


GOOD = {"x": np.ones((2, 3), "f4"), "y": np.ones(2, "u1"), "s": np.array(["a", "b"])}
BAD = {
    "shape": ({"x": np.ones((2, 3, 1), "f4")}, r"\(3,\).*\(3, 1\)"),
    "lossy float": ({"x": np.full((2, 3), 0.1)}, "0.1"),
    "lossy integer": ({"x": np.full((2, 3), 2**24 + 1)}, "16777217"),
    "complex": ({"x": np.full((2, 3), 1j)}, "complex"),
    "too large": ({"y": [1, 256]}, "256"),
    "negative": ({"y": np.array([1, -1], "i1")}, "-1"),
    "fraction": ({"y": [1, 1.5]}, "1.5"),
    "nan": ({"y": [1, np.nan]}, "nan"),
    "text for numbers": ({"y": ["1", "2"]}, "string"),
    "numbers for text": ({"s": [1, 2]}, "int64"),
    "mixed": ({"s": ["a", 1]}, "both text and numbers"),
    "none": ({"s": ["a", None]}, "None"),
    "missing text": ({"s": pd.Series(["a", None])}, "missing"),
    "surrogate": ({"s": ["a", "\udc80"]}, "Unicode"),
    "bytes": ({"s": [b"a", b"b"]}, "Decode"),
    "dates": ({"y": np.zeros(2, "M8[s]")}, "int64"),
    "masked": ({"y": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
    "uneven rows": ({"x": [np.ones(3), np.ones(2)]}, "ragged"),
    "lengths": ({"y": [1]}, "equally many rows"),
    "scalar": ({"y": 1}, "put it in a list"),
    "extra": ({"z": [1, 2]}, "'z'"),
    "missing": ({"y": None}, "lacks 'y'"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_batch_appends_nothing(path, case):
    change, message = BAD[case]
    bad = {name: value for name, value in (GOOD | change).items() if value is not None}
    with fst.writer(path) as writer:
        writer.append(GOOD)
        with pytest.raises(fst.SchemaError, match=message) as caught:
            writer.append(bad)
        writer.append(GOOD)
    assert str(path) in str(caught.value)
    assert isinstance(caught.value, ValueError)
    assert_holds(fst.open(path), {name: np.concatenate([v, v]) for name, v in GOOD.items()})


def test_a_value_that_fails_late_in_a_long_batch_appends_nothing(path, rng, small_shards):
    x = rng.random((500, 4), "f4")
    bad = np.concatenate([x, np.full((1, 4), 0.1)])
    with fst.writer(path, chunk_size=256, memory="4KB") as writer:
        writer.append(i=np.arange(7), x=x[:7])
        with pytest.raises(fst.SchemaError):
            writer.append(i=-np.arange(501), x=bad)
        writer.append(i=np.arange(7, 50), x=x[7:50])
    assert_holds(fst.open(path), {"i": np.arange(50), "x": x[:50]})
    assert not list(path.rglob(".fst*"))


def test_a_failed_write_leaves_what_was_there(path, small_shards):
    x = np.ones((900, 4))
    x[-1] = 1e9
    options = {"precision": {"x": "float16"}, "chunk_size": 256, "memory": "4KB"}
    with pytest.raises(fst.SchemaError, match="overflow"):
        fst.write(path, {"x": x}, **options)
    assert not path.exists()
    fst.write(path, {"x": x[:128]}, **options)
    before = tree(path)
    for mode in "aw":
        with pytest.raises(fst.SchemaError, match="overflow"):
            fst.write(path, {"x": x}, mode=mode, **options)
        assert tree(path) == before


def test_unequal_lengths_write_nothing(path, tmp_path):
    column = fst.write(tmp_path / "other.zarr", {"x": np.ones(3)})["x"]
    for x in (np.ones(3), column, da.ones(3)):
        with pytest.raises(fst.SchemaError, match="'x' has 3"):
            fst.write(path, {"x": x, "y": np.ones(4)})
        assert not path.exists()


@pytest.mark.parametrize(
    "names", [["a/b"], ["zarr.json"], [""], [".."], ["__x"], ["a\n"], ["x" * 300], [0], ["x", "X"]]
)
def test_names_that_cannot_be_folders_are_refused(path, names):
    with pytest.raises(fst.SchemaError, match="Rename"):
        fst.write(path, dict.fromkeys(names, np.ones(2)))
    assert not path.exists()


def test_ordinary_names(path):
    names = ["layer4.1.conv", "größe (cm)", "row", "x", "x_1", "c", "batch", "featurestore"]
    data = {name: np.full((3, 2) if name == "x" else 3, i) for i, name in enumerate(names)}
    store = fst.write(path, data)
    assert store.columns == tuple(names)
    assert_holds(store, data)


def test_rows_of_no_values_are_refused(path):
    with pytest.raises(fst.SchemaError, match="at least one value"):
        fst.write(path, np.ones((3, 0)))


def test_attrs(path):
    store = fst.write(path, np.ones(1), attrs={"mean": np.float32(0.5), "shape": (1, 2)})
    store.attrs["shape"].append(3)
    assert store.attrs == fst.open(path).attrs == {"mean": 0.5, "shape": [1, 2]}
    assert fst.write(path, np.ones(1), mode="a", attrs={"mean": 1}).attrs["shape"] == [1, 2]
    assert fst.open(path).attrs["mean"] == 1


@pytest.mark.parametrize(
    "option",
    [
        {"mode": "r"},
        {"compression": "gzip"},
        {"compression": {"z": "fast"}},
        {"precision": "float16"},
        {"precision": {"x": "int4"}},
        {"precision": {"z": "float16"}},
        {"chunk_size": "lots"},
        {"chunk_size": "2GB"},
        {"memory": 0},
        {"ragged": ["z"]},
        {"attrs": {"a": np.nan}},
        {"attrs": {"a": {1}}},
        {"attrs": {"featurestore": 1}},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_leaves_no_store(path, option):
    with pytest.raises(fst.FeatureStoreError, match=next(iter(option))):
        fst.write(path, np.ones(2), **option)
    assert not path.exists()


def test_an_existing_store_is_not_overwritten_by_default(path):
    fst.write(path, np.ones(2))
    with pytest.raises(FileExistsError, match='mode="w"'):
        fst.write(path, np.zeros(2))
    assert_same(fst.open(path)["x"][:], np.ones(2))
