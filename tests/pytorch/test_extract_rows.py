"""Each stored row is the right tensor, of one sample, in the dataset's order."""

import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import featurestore as fst

X = torch.randn(10, 4, 4, generator=torch.Generator().manual_seed(0))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def close(stored, expected):
    np.testing.assert_allclose(stored, expected.detach().numpy(), atol=1e-5, strict=True)


def adding(features):
    features["out"] = 2 * features["a"]
    return features


@pytest.mark.parametrize("layers", [None, ""])
@pytest.mark.parametrize(
    "function",
    [
        adding,
        lambda batch: {key: value.clone() for key, value in batch.items()} | {"c": 2 * batch["a"]},
        lambda batch: batch | {"b": 2 * batch["a"]},
        lambda a, b: (b, a, 2 * a),
        lambda a, b: (a.mul_(2), b + 1),
    ],
    ids=["added", "copied", "replaced", "tuple", "in place"],
)
def test_inputs_that_are_handed_back_are_not_the_features(path, function, layers):
    samples = [{"a": x, "b": x + 1} for x in X]
    close(fst.torch.extract(Apply(function), samples, path, layers=layers)["x"][:], 2 * X)


def test_token_ids_and_masks_that_the_model_changes_are_not_the_features(path):
    def embed(batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return {"input_ids": ids + 1, "attention_mask": (mask - 1) * 1e4, "states": X[ids, 0]}

    samples = [{"input_ids": [row, 0], "attention_mask": [1, 0]} for row in range(10)]
    close(fst.torch.extract(Apply(embed), samples, path, pool="mean")["x"][:], X[:, 0])


def test_with_layers_what_forward_returns_is_not_stored(path):
    store = fst.torch.extract(
        nn.Sequential(nn.ReLU()), X, path, layers="0", forward=lambda m, x: {"extra": -m(x)}
    )
    assert store.columns == ("x",)
    close(store["x"][:], X.relu())


class Stream(IterableDataset):
    def __init__(self, noise=lambda: 0, share=lambda: slice(None)):
        self.noise, self.share = noise, share

    def __iter__(self):
        return ((X[row] + self.noise(), row) for row in range(10)[self.share()])


def own_share():
    return slice(get_worker_info().id, None, get_worker_info().num_workers)


@pytest.mark.parametrize(
    "dataset",
    [Stream(), Stream(lambda: torch.rand(1) / 1e7), Stream(share=own_share)],
    ids=["whole", "augmented", "shared"],
)
def test_workers_store_each_sample_of_an_iterable_once(path, dataset):
    store = fst.torch.extract(nn.Identity(), dataset, path, num_workers=2, batch_size=3)
    assert sorted(store["y"][:]) == list(range(10))
    close(store["x"][:], X[store["y"][:]])


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Stream(lambda: np.random.default_rng().random()), 3, num_workers=2),
        DataLoader(
            Stream(lambda: torch.rand(1)), 3, num_workers=2, worker_init_fn=torch.manual_seed
        ),
    ],
    ids=["a generator of its own", "only seeded"],
)
def test_workers_that_may_repeat_each_other_are_refused(path, loader):
    with pytest.raises(fst.SourceError, match=r"more than once\. Pass num_workers=1"):
        fst.torch.extract(nn.Identity(), loader, path)
    assert not path.exists()


@pytest.mark.parametrize(
    "model",
    [nn.GRU(4, 4), nn.BatchNorm1d(4, track_running_stats=False), Apply(lambda x: x.flip(0))],
    ids=["time first", "batch statistics", "reversed"],
)
def test_rows_that_depend_on_their_batch_are_run_alone(path, model):
    with pytest.warns(UserWarning, match="depends on the other samples"):
        store = fst.torch.extract(model, X, path, batch_size=4)
    alone = [model(x[None]) for x in X]
    close(store["x"][:], torch.cat([a[0] if isinstance(a, tuple) else a for a in alone]))


class TestInBatches:
    def test_rows_on_the_second_axis_of_as_many_steps(self, path):
        store = fst.torch.extract(Apply(lambda x: x.transpose(0, 1)), X, path, batch_size=4)
        close(store["x"][:], X)

    @pytest.mark.parametrize("shape", [(), (16,)])
    def test_a_model_that_squeezes(self, path, shape):
        model = Apply(lambda x: x.reshape(len(x), -1, 1)[:, : max(shape, default=1)].squeeze())
        close(fst.torch.extract(model, X, path, batch_size=3)["x"][:], model(X))

    def test_a_model_that_cannot_run_one_row(self, path):
        model = Apply(lambda x: x[:, 0].squeeze().softmax(1))
        close(fst.torch.extract(model, X, path, batch_size=5)["x"][:], model(X))

    def test_a_random_model_draws_what_it_would_without_the_checks(self, path):
        model = Apply(lambda x: x + torch.rand(x.shape))
        torch.manual_seed(0)
        store = fst.torch.extract(model, X, path, batch_size=5)
        torch.manual_seed(0)
        close(store["x"][:], torch.cat([model(X[:5]), model(X[5:])]))

    def test_a_dataset_that_makes_whole_batches(self, path):
        class Batched(TensorDataset):
            def __getitems__(self, rows):
                return X[rows]

        close(
            fst.torch.extract(nn.Tanh(), Batched(X), path, collate_fn=lambda b: b)["x"][:], X.tanh()
        )

    def test_a_lazy_model_that_collate_fn_calls_too(self, path):
        model = nn.Sequential(nn.Tanh(), nn.LazyLinear(2))
        options = {"collate_fn": lambda samples: model[0](torch.stack(samples)), "batch_size": 4}
        store = fst.torch.extract(model, X, path, layers=["0", "1"], **options)
        close(store["1"][:], model(X.tanh()))

    def test_batches_that_are_objects(self, path):
        def collate(samples):
            return types.SimpleNamespace(x=torch.stack(samples))

        store = fst.torch.extract(Apply(lambda b: b.x.sum(1)), X, path, collate_fn=collate)
        close(store["x"][:], X.sum(1))

    def test_autocast_inside_the_model_widens_the_tolerance(self, path):
        class Inside(nn.Sequential):
            def forward(self, x):
                with torch.autocast("cpu", torch.bfloat16):
                    return super().forward(x).float() * (1 + 3e-3 * (len(x) > 1))

        assert len(fst.torch.extract(Inside(nn.Linear(4, 4)), X, path)) == 10


def test_an_output_that_has_as_many_rows_as_the_batch_by_chance_is_refused(path):
    with pytest.raises(fst.SchemaError, match="one row for each"):
        fst.torch.extract(Apply(lambda x: torch.eye(5)), X, path, batch_size=5)


def test_a_collate_fn_that_sorts_leaves_the_rows_in_order(path):
    def collate(samples):
        samples.sort(key=lambda sample: -sample[1])
        return torch.utils.data.default_collate(samples)

    with pytest.warns(UserWarning, match="sort the batch"):
        dataset = TensorDataset(X, torch.arange(10))
        store = fst.torch.extract(nn.Identity(), dataset, path, collate_fn=collate, batch_size=4)
    assert store["y"][:].tolist() == list(range(10))
    close(store["x"][:], X)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_collate_fn_that_gives_targets_runs_in_batches(path, kind):
    def collate(rows):
        return X[rows], kind(rows)

    store = fst.torch.extract(nn.Identity(), range(10), path, collate_fn=collate)
    close(store["x"][:], X)
    assert store["y"][:].tolist() == list(range(10))


def test_a_collate_fn_that_squeezes(path):
    def collate(samples):
        return [torch.stack(values).squeeze() for values in zip(*samples, strict=True)]

    model, dataset = nn.Linear(4, 3), TensorDataset(X[:, :1], X[:, 1:2])
    for _ in range(2):
        store = fst.torch.extract(model, dataset, path, collate_fn=collate, batch_size=3)
    close(store["x"][:], model(X[:, 0]))
    close(store["y"][:], X[:, 1])


def test_a_model_that_squeezes_and_so_mistakes_a_batch_of_one(path):
    model = Apply(lambda x: x.squeeze().mean(1))
    close(fst.torch.extract(model, X[:, None, :3], path)["x"][:], X[:, :3].mean(1))


def test_samples_that_go_missing_are_refused(path):
    class Dropping(TensorDataset):
        def __getitems__(self, rows):
            return [self[row] for row in rows if row != 7]

    with pytest.raises(fst.SourceError, match="3 samples for the 4 rows from 4 on"):
        fst.torch.extract(nn.Identity(), Dropping(X), path, batch_size=4)
    with pytest.raises(fst.SchemaError, match="9 entries of 'y' for 10 samples"):
        fst.torch.extract(nn.Identity(), X, path, mode="w", collate_fn=lambda s: (X[1:], X[1:]))


def test_samples_may_hold_lists_of_words_of_any_length(path):
    samples = [{"input": x, "words": ["a"] * (1 + row // 4)} for row, x in enumerate(X)]
    close(fst.torch.extract(nn.Tanh(), samples, path)["x"][:], X.tanh())


def test_the_features_of_a_whole_store_split_as_it_does(path, tmp_path):
    for _ in range(2):
        fst.write(path, {"x": X}, mode="a")
    images = fst.delete(path, [0])
    features = fst.torch.extract(nn.ReLU(), images, tmp_path / "features")
    for seed in range(3):
        ours, theirs = (store.split([0.5, 0.5], seed=seed)[0] for store in (features, images))
        assert ours.indices.tolist() == theirs.indices.tolist()


def test_keep_takes_entries_of_dicts_tuples_and_stores(tmp_path):
    model = Apply(lambda image: 2 * image)
    samples = [{"weight": n / 2, "pic": x, "file": Path(f"{n}.png")} for n, x in enumerate(X)]
    store = fst.torch.extract(model, samples, tmp_path / "a", keep=["file", "weight"])
    assert (store.columns, store["file"][3], store["weight"][3]) == (
        ("x", "file", "weight"),
        "3.png",
        1.5,
    )
    again = fst.torch.extract(model, store, tmp_path / "b", keep="file", forward=lambda m, x: m(x))
    close(again["x"][:], 4 * X)
    assert again["file"][:].tolist() == store["file"][:].tolist()
    pairs = TensorDataset(X, torch.arange(10))
    close(fst.torch.extract(model, pairs, tmp_path / "c", keep="image")["image"][:], X)
    with pytest.raises(ValueError, match=r"keep names 'fiel'.*'file'"):
        fst.torch.extract(model, samples, tmp_path / "d", keep="fiel")
    with pytest.raises(FileExistsError):
        fst.torch.extract(model, samples, tmp_path / "a", keep="file")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_pass_stops_after_the_deepest_stored_layer(path, batch_size):
    class Careful(nn.Sequential):
        def forward(self, x):
            try:
                return super().forward(x)
            except Exception:
                pytest.fail("the model caught the signal to stop")

    rows = []
    model = Careful(nn.Tanh(), nn.ReLU(), Apply(lambda x: rows.append(len(x)) or x))
    store = fst.torch.extract(model, X, path, layers=["1", "0"], batch_size=batch_size)
    close(store["1"][:], X.tanh().relu())
    close(store["0"][:], X.tanh())
    # One row goes all the way, which shows that no stored layer runs twice.
    assert rows == [1]


def test_a_head_that_cannot_run_is_not_needed(path):
    model = nn.Sequential(nn.Tanh(), nn.Linear(99, 1))
    close(fst.torch.extract(model, X, path, layers="0")["x"][:], X.tanh())


@pytest.mark.filterwarnings("ignore:`torch.jit.*is deprecated")
def test_compiled_and_scripted_models(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, attention_mask):
            return 2 * x

    mask = (torch.arange(4) < 3).expand(10, 4)
    dataset = TensorDataset(X, mask, torch.arange(10))
    models = [torch.compile(Masked(), backend="eager")]
    # Newer releases of torch have no tracing.
    if hasattr(torch.jit, "trace"):
        models.append(torch.jit.trace(Masked(), (X, mask)))
    for number, model in enumerate(models):
        store = fst.torch.extract(model, dataset, tmp_path / str(number), pool="last")
        close(store["x"][:], 2 * X[:, 2])


def test_weights_without_values_are_refused(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    with pytest.raises(fst.FeatureStoreError, match=r"'1\.weight' is on the meta device"):
        fst.torch.extract(model, X, path)
    assert not path.exists()


def test_sharded_weights_are_refused_on_every_rank(path, on_ranks):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    def work(rank):
        first = fsdp.FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
        second = fsdp.fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        for model in (first, second):
            with pytest.raises(fst.FeatureStoreError, match=r"sharded over ranks.*plain copy"):
                fst.torch.extract(model, X, path)

    on_ranks(2, work)
    assert not path.exists()
