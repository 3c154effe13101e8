import numpy as np
import pytest
import torch
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._plan.plan import Order
from featurestore._read.scan import make_plan


@pytest.fixture
def clips(rng):
    lengths = rng.integers(0, 40, 90)
    lengths[[0, 17, 18, 89]] = 0
    return [rng.standard_normal((length, 3), "f4") for length in lengths]


@pytest.fixture
def store(path, clips, small_shards):
    return fst.write(path, {"x": clips, "i": np.arange(90)}, ragged=["x"], chunk_size=512)


def test_indexing(store, clips):
    x = store["x"]
    assert (x.shape, x.dtype) == ((90, None, 3), "f4")
    assert_same(x.lengths, [len(clip) for clip in clips])
    assert_same(store.take([5, 0, 5])["x"].lengths, [len(clips[i]) for i in (5, 0, 5)])
    assert_same(x[0], np.empty((0, 3)))
    assert_same(x[-2], clips[-2])
    assert_same(x[[7, 3, 7]], [clips[7], clips[3], clips[7]])
    assert_same(x[80:10:-9], clips[80:10:-9])
    assert_same(x[x.lengths > 30], [clip for clip in clips if len(clip) > 30])
    assert_same(x[3, :2, 1], clips[3][:2, 1])
    assert_same(x[:4, ..., 0], [clip[:, 0] for clip in clips[:4]])
    assert_same(list(x), clips)
    with pytest.raises(IndexError):
        x[90]


def test_appends_reopening_and_copies(path, tmp_path, clips, small_shards):
    with fst.writer(path, ragged="x", chunk_size=512) as writer:
        writer.append(x=[[]])
        writer.commit()
        writer.append(x=[torch.from_numpy(clip) for clip in clips[1:30]])
    with fst.writer(path, mode="a") as writer:
        writer.append(x=clips[30:])
        writer.append(x=np.ones((2, 5, 3), "f4"))
    expected = [*clips, *np.ones((2, 5, 3))]
    assert_holds(fst.open(path), {"x": expected})
    copy = fst.write(tmp_path / "copy.zarr", {"z": fst.open(path)["x"]}, memory="8KB")
    assert_holds(copy, {"z": expected})


def test_tokens_and_words(path):
    data = {"tokens": [[5, 1], [], [7]], "words": [["a", "bé"], [], ["c"]]}
    store = fst.write(path, data, ragged=list(data))
    assert store["tokens"].dtype == "i8"
    assert {name: [row.tolist() for row in store[name][:]] for name in data} == data
    assert next(store.select("words").batches(3, pad=""))["words"][2].tolist() == ["c", ""]


def test_rows_that_do_not_fit_append_nothing(path, store, clips):
    with fst.writer(path, mode="a") as writer:
        for bad in ([np.ones((2, 4), "f4")], [np.ones((1, 3)) / 3], [1.0], np.float32(1)):
            with pytest.raises(fst.SchemaError):
                writer.append(x=bad, i=[0])
    assert_holds(fst.open(path), {"x": clips, "i": np.arange(90)})


def test_the_offsets_name_is_taken(path):
    with pytest.raises(fst.SchemaError, match="x_offsets"):
        fst.write(path, {"x": [[1]], "x_offsets": [1]}, ragged="x")


@pytest.mark.parametrize("max_length", [None, 9])
def test_padding(store, clips, max_length):
    for batch in store.batches(16, shuffle=True, pad=-1.5, max_length=max_length, memory="20KB"):
        rows = [torch.from_numpy(clips[i][:max_length]) for i in batch["i"]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1.5)
        assert_same(batch["x"], padded.numpy())
        assert_same(batch["x_lengths"], [len(row) for row in rows])
    assert_same(
        next(store.batches(90, max_length=max_length))["x"], [c[:max_length] for c in clips]
    )


def test_a_pad_value_must_fit(path):
    store = fst.write(path, {"x": [np.ones(2, "u1")]}, ragged="x")
    for pad in (-1, 0.5, np.nan, "a"):
        with pytest.raises(ValueError, match="cannot be padded"):
            store.batches(1, pad=pad)


def test_buckets_cut_padding_and_stay_shuffled(store):
    def widths(**options):
        return [b["x"].shape[1] for b in store.batches(6, shuffle=True, seed=0, pad=0, **options)]

    bucketed = widths(bucket=True)
    assert sum(bucketed) < 0.7 * sum(widths())
    assert bucketed != sorted(bucketed)


@pytest.mark.parametrize("shuffle", [False, True])
def test_windows_are_budgeted_by_bytes(path, shuffle):
    lengths = np.r_[np.full(500, 1), np.full(40, 1000)]
    store = fst.write(path, {"x": [np.ones(n, "f4") for n in lengths]}, ragged="x")
    plan = make_plan(store._view, Order(60_000, shuffle))
    sizes = [4 * lengths[plan.window(i).output].sum() for i in range(len(plan))]
    assert max(sizes) <= 20_000 + 4_000


@pytest.mark.parametrize("how", ["mean", "sum", "max", "min"])
def test_pool(store, clips, how):
    empty = np.zeros(3) if how == "sum" else np.full(3, np.nan)
    expected = [getattr(clip.astype("f8"), how)(axis=0) if len(clip) else empty for clip in clips]
    pooled = store.take(slice(None, None, -1))["x"].pool(how, memory="10KB")
    assert pooled.numblocks[0] > 1
    np.testing.assert_allclose(pooled.compute(), expected[::-1], rtol=1e-6)


def test_pooling_float16_and_integers(path):
    data = {"h": [np.full(9, 60_000, "f2"), np.ones(1, "f2")], "n": [[1, 2], []]}
    store = fst.write(path, data, ragged=["h", "n"])
    assert store["h"].pool("sum").compute().tolist() == [540_000, 1]
    assert_same(store["n"].pool("mean").compute(), [1.5, np.nan])
    with pytest.raises(ValueError, match="empty rows"):
        store["n"].pool("max")


def test_calls_for_the_other_kind_of_column_say_what_to_use(store):
    for call in (store["x"].to_dask, lambda: np.asarray(store["x"])):
        with pytest.raises(fst.FeatureStoreError, match="pool"):
            call()
    for call in (store["i"].pool, lambda: store["i"].lengths):
        with pytest.raises(fst.FeatureStoreError, match="ragged"):
            call()


@pytest.mark.parametrize(("item", "pad"), [("a", "\0"), (b"a", b"\0")])
def test_strings_are_padded_with_a_nul(path, item, pad):
    store = fst.write(path, {"x": [[item], [item, item]]}, ragged="x")
    assert next(store.batches(2, pad=pad))["x"].tolist() == [[item, pad], [item, item]]
