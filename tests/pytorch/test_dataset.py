import pickle

import numpy as np
import pytest
import torch
from oracles import shard_files
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

import featurestore as fst

ROWS = 101


@pytest.fixture
def data(rng):
    return {
        "x": rng.normal(size=(ROWS, 2, 3)).astype("f4"),
        "y": np.arange(ROWS, dtype="i2"),
        "half": rng.normal(size=(ROWS, 2)).astype("f2"),
        "pixels": rng.integers(256, size=(ROWS, 4), dtype="u1"),
        "flag": np.arange(ROWS) % 2 == 0,
        "name": [("owl", "cat", "dog")[3 * row // ROWS] for row in range(ROWS)],
    }


@pytest.fixture
def store(path, data):
    return fst.write(path, data, chunk_size=256)


@pytest.fixture
def clips(rng):
    return [rng.normal(size=(length, 2)).astype("f2") for length in (3, 0, 5, 1, 4)]


@pytest.fixture
def ragged(path, clips):
    return fst.write(path, {"x": clips, "y": np.arange(5)}, ragged=["x"])


def rows_of(batches, data):
    """Check that x and y are aligned, and return the rows seen."""
    x, y = map(torch.cat, zip(*batches, strict=True))
    np.testing.assert_array_equal(x, data["x"][y])
    return y.tolist()


def test_every_way_to_read_gives_the_same_values_and_dtypes(store, data):
    dataset = fst.torch.Dataset(store, columns=store.columns)
    dtypes = [torch.float32, torch.int64, torch.float32, torch.uint8, torch.bool]
    for sample in (
        dataset[7],
        dataset[7 - ROWS],
        dataset[np.uint8(7)],
        dataset[torch.tensor(7)],
        dataset.__getitems__([90, 7])[1],
        tuple(column[1] for column in dataset[6:9]),
    ):
        assert type(sample) is tuple
        *tensors, name = sample
        assert [tensor.dtype for tensor in tensors] == dtypes
        assert type(name) is str
        for item, values in zip(sample, data.values(), strict=True):
            np.testing.assert_array_equal(item, values[7], strict=False)
            assert np.shape(item) == np.shape(values[7])


def test_columns_default_to_x_and_y_or_else_to_all(store):
    assert len(fst.torch.Dataset(store)[0]) == 2
    assert len(fst.torch.Dataset(store.select("x", "flag", "name"))[0]) == 3
    assert fst.torch.Dataset(store, columns="name")[0] == ("owl",)


def test_dtypes_override(store):
    dtypes = {"half": torch.float16, "y": "int32", "pixels": np.float64, "x": "bfloat16"}
    sample = fst.torch.Dataset(store, columns=dtypes, dtypes=dtypes)[0]
    assert [t.dtype for t in sample] == [torch.float16, torch.int32, torch.float64, torch.bfloat16]


def test_an_integer_past_int64_is_not_wrapped(path):
    store = fst.write(path, {"id": np.array([1, 2**63 + 5], "u8")})
    with pytest.raises(fst.FeatureStoreError, match="too large for int64"):
        fst.torch.Dataset(store)[1]
    assert fst.torch.Dataset(store, dtypes={"id": torch.uint64})[1][0].item() == 2**63 + 5


def test_views_agree_on_codes(store):
    owls = fst.torch.Dataset(store.take(slice(5)), columns="name", encode="name")
    assert owls[0][0].item() == 2
    assert owls[0][0].dtype == torch.int64
    assert owls[:2][0].tolist() == [2, 2]


def test_samples_own_their_memory(store, data):
    dataset = fst.torch.Dataset(store)
    dataset[3][0].zero_()
    dataset.__getitems__([3])[0][0].zero_()
    np.testing.assert_array_equal(dataset[3][0], data["x"][3])
    for tensor in dataset.__getitems__(list(range(64)))[5]:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_samplers_subsets_and_concatenation(store, data):
    dataset = fst.torch.Dataset(store)
    everything = list(range(ROWS))
    assert sorted(rows_of(DataLoader(dataset, 16, shuffle=True), data)) == everything
    assert rows_of(DataLoader(Subset(dataset, [5, 3, 5]), 2), data) == [5, 3, 5]
    assert rows_of(DataLoader(Subset(dataset, torch.tensor([9, 1])), 2), data) == [9, 1]
    for part in random_split(dataset, [0.7, 0.3]):
        assert rows_of(DataLoader(part, 8), data) == part.indices
    assert rows_of(DataLoader(ConcatDataset([dataset, dataset]), 32), data) == everything * 2
    weighted = WeightedRandomSampler([float(row == 4) for row in everything], 6)
    assert rows_of(DataLoader(dataset, 4, sampler=weighted), data) == [4] * 6
    second = DistributedSampler(dataset, 2, 1, shuffle=False, drop_last=True)
    assert rows_of(DataLoader(dataset, 8, sampler=second), data) == everything[1::2]
    whole = BatchSampler(SequentialSampler(dataset), 8, drop_last=False)
    assert rows_of(DataLoader(dataset, None, sampler=whole), data) == everything
    assert len(list(dataset)) == ROWS


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_model_trains_through_a_stock_loader_with_two_workers(path, rng, start):
    y = np.arange(600) // 200
    x = (rng.normal(size=(600, 8)) + 4 * np.eye(8)[y]).astype("f2")
    store = fst.write(path, {"x": x, "y": np.array(["a", "b", "c"])[y]}, chunk_size=256)
    train, val = store.split([0.8, 0.2])
    dataset = fst.torch.Dataset(train, encode="y")
    dataset[:]  # The parent has used its threads and its cache before the workers start.
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for inputs, targets in DataLoader(
        dataset, 16, shuffle=True, num_workers=2, multiprocessing_context=start
    ):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    inputs, targets = fst.torch.Dataset(val, encode="y")[:]
    assert (model(inputs).argmax(1) == targets).float().mean() > 0.95


def test_it_pickles_to_a_few_kilobytes_and_a_split_to_a_bit_a_row(path):
    rows = 400_000
    store = fst.write(path, {"x": np.zeros((rows, 2), "u1"), "y": np.zeros(rows, "u1")})
    for view, most in ((store, 4096), (store.split([0.8, 0.2])[0], 4096 + rows // 8)):
        dataset = fst.torch.Dataset(view, encode="y")
        dataset[5], dataset[:100]
        assert len(pickle.dumps(dataset)) < most
        assert len(pickle.loads(pickle.dumps(dataset))) == len(view)


def test_transform_takes_the_whole_sample(store, data):
    dataset = fst.torch.Dataset(
        store, transform=lambda sample: {"sum": sample[0].sum() + sample[1]}
    )
    expected = data["x"].sum((1, 2)) + data["y"]
    np.testing.assert_allclose(dataset[4]["sum"], expected[4], rtol=1e-5)
    np.testing.assert_allclose(next(iter(DataLoader(dataset, 8)))["sum"], expected[:8], rtol=1e-5)


def test_ragged_rows_keep_their_lengths(ragged, clips):
    dataset = fst.torch.Dataset(ragged, max_length=4)
    for samples in (list(dataset), dataset.__getitems__(range(5))):
        for (x, _), clip in zip(samples, clips, strict=True):
            np.testing.assert_array_equal(x, clip[:4].astype("f4"), strict=True)


@pytest.mark.parametrize(("max_length", "width"), [(None, 5), (2, 2), (7, 7)])
def test_padded_rows_stack_under_the_default_collate(ragged, clips, max_length, width):
    dataset = fst.torch.Dataset(ragged, pad=-1.0, max_length=max_length)
    expected = np.full((5, width, 2), -1, "f4")
    for row, clip in zip(expected, clips, strict=True):
        row[: len(clip)] = clip[:width]
    for x, lengths, y in (next(iter(DataLoader(dataset, 5))), dataset[:]):
        np.testing.assert_array_equal(x, expected, strict=True)
        assert lengths.tolist() == [min(len(clip), width) for clip in clips]
        assert y.tolist() == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["x", "label"]}, "no column 'label'"),
        ({"columns": []}, "no column to load"),
        ({"encode": "name"}, "encode names 'name'"),
        ({"dtypes": {"z": torch.float32}}, "dtypes names 'z'"),
        ({"dtypes": torch.float32}, "by column"),
        ({"dtypes": {"x": "tensor"}}, "such as torch.float16"),
        ({"columns": "name", "dtypes": {"name": torch.int64}}, "pass encode='name'"),
        ({"pad": 0}, "need a ragged column"),
        ({"transform": 3}, "must be a function"),
    ],
)
def test_bad_options(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.torch.Dataset(store, **options)


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1, [0, ROWS], 1.5, "x", True])
def test_bad_indices(store, index):
    with pytest.raises(IndexError):
        fst.torch.Dataset(store)[index]


@pytest.mark.damages_store
def test_damage_is_reported_through_stock_workers(path, store):
    shard = shard_files(path, "x")[0]
    damaged = bytearray(shard.read_bytes())
    damaged[10] ^= 1
    shard.write_bytes(damaged)
    batches = iter(DataLoader(fst.torch.Dataset(store), 16, num_workers=2))
    with pytest.raises(fst.CorruptStoreError, match="column 'x'"):
        next(batches)
    batches._shutdown_workers()  # Left to the garbage collector, torch takes ten seconds.
