import multiprocessing
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import our_threads, tree, wait_until
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import featurestore as fst
from featurestore._write.transaction import Transaction

ROWS = 51


class Net(nn.Module):
    """It counts the rows that it has seen, and calls `at_limit` once they pass `limit`."""

    def __init__(self, seed=0, limit=None, error=KeyboardInterrupt):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)
        self.relu, self.drop, self.head = nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 16)
        self.spare = nn.Identity()
        self.seen, self.limit, self.error = 0, limit, error

    def forward(self, images):
        if self.limit is not None and self.seen >= self.limit:
            raise self.error("stopped")
        self.seen += len(images)
        return self.head(self.drop(self.relu(self.norm(self.conv(images)))).mean((2, 3)))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def images():
    return torch.randn(ROWS, 1, 5, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def dataset(images):
    return TensorDataset(images, torch.arange(ROWS))


def close(stored, expected):
    np.testing.assert_allclose(stored, expected.detach().numpy(), atol=1e-5, strict=True)


def assert_extracted(store, images):
    assert store.complete
    close(store["x"][:], Net().eval()(images))
    assert store["y"][:].tolist() == list(range(ROWS))


def test_output_and_targets_are_stored_and_the_model_is_left_as_found(path, dataset, images):
    model = Net()
    model.drop.eval()
    state = torch.get_rng_state()
    store = fst.torch.extract(model, dataset, path, batch_size=8, device="cpu")
    assert torch.equal(torch.get_rng_state(), state)
    assert_extracted(store, images)
    assert (model.training, model.norm.training, model.drop.training) == (True, True, False)
    assert model.norm.num_batches_tracked == 0
    assert torch.is_grad_enabled()
    assert not our_threads()


def test_layers_are_copied_before_the_next_one_overwrites_them(path, dataset, images):
    model = Net()
    layers = {"before": "norm", "after": model.relu, "flat": "conv", "top": "conv", "own": "conv"}
    pool = {"after": "mean", "flat": "flatten", "top": "max", "own": lambda t: t[:, :, 1, 2]}
    store = fst.torch.extract(model, dataset, path, layers=layers, pool=pool)
    assert not any(module._forward_hooks for module in model.modules())
    conv = model.eval().conv(images)
    assert store.columns == (*layers, "y")
    close(store["before"][:], model.norm(conv))
    close(store["after"][:], model.norm(conv).relu().mean((2, 3)))
    close(store["flat"][:], conv.flatten(1))
    close(store["top"][:], conv.amax((2, 3)))
    close(store["own"][:], conv[:, :, 1, 2])


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, path: DataLoader(TensorDataset(x, torch.arange(ROWS)), 7, num_workers=2),
        lambda x, path: [(image.numpy(), row) for row, image in enumerate(x)],
        lambda x, path: [{"images": image, "label": row, "n": 1} for row, image in enumerate(x)],
        lambda x, path: [{"pic": image, "y": row, "file": "a"} for row, image in enumerate(x)],
        lambda x, path: Streamed([(image, row) for row, image in enumerate(x)]),
        lambda x, path: fst.write(path, {"x": x, "y": np.arange(ROWS)}),
    ],
    ids=["loader", "arrays", "keywords", "one tensor in a dict", "iterable", "store"],
)
def test_forms_of_dataset(tmp_path, path, images, form):
    assert_extracted(fst.torch.extract(Net(), form(images, tmp_path / "in.zarr"), path), images)


def keep_own_share(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.samples = dataset.samples[worker::2]


def test_a_loader_keeps_the_function_that_shares_rows_among_workers(path, images):
    samples = Streamed([(image, row) for row, image in enumerate(images)])
    loader = DataLoader(samples, 7, num_workers=2, worker_init_fn=keep_own_share)
    assert sorted(fst.torch.extract(Net(), loader, path)["y"][:]) == list(range(ROWS))


def test_no_targets_text_targets_ids_and_several_inputs(tmp_path, images):
    assert fst.torch.extract(Net(), images, tmp_path / "a").columns == ("x",)
    samples = [{"x": image, "target": "cat", "id": f"00{row}"} for row, image in enumerate(images)]
    store = fst.torch.extract(Net(), samples, tmp_path / "b")
    assert (store["y"][7], store["id"][7]) == ("cat", "007")
    triples = [(image, 2 * image, [row, 1]) for row, image in enumerate(images)]
    store = fst.torch.extract(Apply(lambda a, b: (a + b, a)), triples, tmp_path / "c")
    close(store["x"][:], 3 * images)
    assert store["y"][7].tolist() == [7, 1]


def test_forward_may_return_columns(path, dataset, images):
    def forward(model, inputs):
        return {"conv": model.conv(inputs), "x": model(inputs)}

    store = fst.torch.extract(Net(), dataset, path, forward=forward, pool="mean")
    assert_extracted(store, images)
    close(store["conv"][:], Net().conv(images).mean((2, 3)))


def test_a_reused_output_buffer_and_autocast(tmp_path, images):
    buffer = torch.empty(1, 1, 5, 5)
    store = fst.torch.extract(Apply(buffer.copy_), images, tmp_path / "a", batch_size=1)
    close(store["x"][:], images)
    model = Net().eval()
    with torch.autocast("cpu", torch.bfloat16):
        store = fst.torch.extract(model, images, tmp_path / "b")
        close(store["x"][:], model(images).float())


def test_writing_overlaps_the_next_forward_pass(path, images, monkeypatch):
    model, append, threads = Net(), Transaction.append, set()

    def slow_append(transaction, batch, **options):
        threads.add(threading.current_thread())
        wait_until(lambda: model.seen >= min(transaction.rows + 20, ROWS))
        assert model.seen <= transaction.rows + 20
        append(transaction, batch, **options)

    monkeypatch.setattr(Transaction, "append", slow_append)
    assert len(fst.torch.extract(model, images, path, batch_size=10)) == ROWS
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_run_resumes_and_a_finished_one_returns(path, dataset, images, error):
    model = Net(limit=24, error=error)
    with pytest.raises(error, match="stopped"):
        fst.torch.extract(model, dataset, path, batch_size=8)
    assert model.training
    assert not our_threads()
    assert (len(fst.open(path)), fst.open(path).complete) == (24, False)
    model = Net()
    for _ in range(2):
        assert_extracted(fst.torch.extract(model, dataset, path, batch_size=5), images)
        assert model.seen == ROWS - 24


def test_a_killed_run_resumes(path, dataset, images, small_shards):
    options = {"chunk_size": 256, "memory": 1024}

    def run():
        model = Net(limit=45, error=lambda _: os.kill(os.getpid(), signal.SIGKILL))
        fst.torch.extract(model, dataset, path, batch_size=5, **options)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    committed, model = len(fst.open(path)), Net()
    assert committed > 0
    assert_extracted(fst.torch.extract(model, dataset, path, **options), images)
    assert model.seen == ROWS - committed


def scaled(factor):
    return lambda model, inputs: model(inputs) * factor


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["weights", "buffer", "row", "order", "layers", "forward"])
def test_anything_that_changes_the_rows_is_refused(path, dataset, change, finished):
    subset, options = Subset(dataset, list(range(ROWS))), {"forward": scaled(1), "batch_size": 8}
    if finished:
        fst.torch.extract(Net(), subset, path, **options)
    else:
        with pytest.raises(KeyboardInterrupt):
            fst.torch.extract(Net(limit=16), subset, path, **options)
    before, model = tree(path), Net(seed=change == "weights")
    if change == "buffer":
        model.norm.running_mean[0] = 1
    elif change == "row":
        dataset.tensors[0][40, 0, 2, 2] += 1
    elif change == "order":
        subset.indices[-2:] = subset.indices[:-3:-1]
    elif change != "weights":
        options |= {"layers": "head"} if change == "layers" else {"forward": scaled(2)}
    with pytest.raises(FileExistsError, match=r'mode="w".*same weights'):
        fst.torch.extract(model, subset, path, **options)
    assert tree(path) == before
    assert len(fst.torch.extract(model, subset, path, mode="w", **options)) == model.seen == ROWS


def test_random_augmentation_does_not_prevent_a_resume(path, images):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return images[row] + torch.rand(1) + np.random.rand()

    with pytest.raises(KeyboardInterrupt):
        fst.torch.extract(Net(limit=16), Noisy(), path, batch_size=8)
    model = Net()
    torch.seed()
    assert len(fst.torch.extract(model, Noisy(), path)) == ROWS
    assert model.seen == ROWS - 16


def test_a_dataset_is_known_by_the_arrays_and_file_names_that_it_holds(path, images):
    class Own(torch.utils.data.Dataset):
        def __init__(self):
            self.images, self.files = images.clone(), [Path(f"{row}.png") for row in range(ROWS)]
            self.cache = [None] * ROWS

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            self.cache[row] = self.images[row]
            return self.cache[row]

    used, edited, renamed = Own(), Own(), Own()
    edited.images[-1] += 1
    renamed.files[-1] = Path("other.png")
    for _ in range(2):
        assert len(fst.torch.extract(Net(), used, path)) == ROWS
    for other in (edited, renamed):
        with pytest.raises(FileExistsError):
            fst.torch.extract(Net(), other, path)


@pytest.mark.parametrize(
    "hold",
    [list, lambda y: [(f"{n}.png", n) for n in y], pd.Series, lambda y: pd.DataFrame({"y": y})],
    ids=["list", "pairs", "series", "frame"],
)
def test_a_dataset_is_known_by_the_labels_that_it_holds(path, images, hold):
    class Own(torch.utils.data.Dataset):
        def __init__(self, labels):
            self.labels = hold(labels)

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return images[row], int(np.asarray(self.labels)[row].flat[-1])

    for _ in range(2):
        assert_extracted(fst.torch.extract(Net(), Own(range(ROWS)), path), images)
    with pytest.raises(FileExistsError):
        fst.torch.extract(Net(), Own([*range(ROWS - 1), 0]), path)


def test_a_subset_of_a_tensor_is_known_by_its_values(path, images):
    fst.torch.extract(Net(), Subset(images, range(20)), path)
    images[19] += 1
    with pytest.raises(FileExistsError):
        fst.torch.extract(Net(), Subset(images, range(20)), path)


@pytest.mark.parametrize(
    "code",
    [
        "def forward(model, x, *, n=N): return model(x) * n",
        "def forward(model, x): return sum(model(x) * N for _ in range(2))",
        "SOME = (0, N)\ndef forward(model, x): return model(x)[:, SOME]",
        "def forward(model, x): return model(x) * (1 in {{0, {n}}})",
    ],
)
def test_forward_is_known_by_the_settings_that_it_reads(path, images, code):
    def extract(n):
        exec(code.format(n=n), names := {"N": n})
        return fst.torch.extract(Net(), images, path, forward=names["forward"])

    assert len(extract(1)) == len(extract(1)) == ROWS
    with pytest.raises(FileExistsError):
        extract(2)


def test_a_store_passes_on_its_ids(tmp_path, path, images):
    source = fst.write(tmp_path / "in.zarr", {"id": np.arange(ROWS), "x": images})
    store = fst.torch.extract(Net(), source, path, forward=scaled(1))
    assert store.columns == ("x", "id")
    close(store["x"][:], Net().eval()(images))


def test_a_failed_write_stops_the_model(path, images):
    model = Apply(lambda x: calls.append(1) or x * 1e9)
    calls = []
    with pytest.raises(fst.SchemaError, match="overflow"):
        fst.torch.extract(model, images, path, batch_size=1, precision={"x": "float16"})
    assert len(calls) <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "haed"}, "no layer 'haed'. Try 'head'"),
        ({"layers": "spare"}, "did not run"),
        ({"layers": {"y": "head"}}, "already gives the column 'y'"),
        ({"layers": "head", "forward": lambda m, x: (m(x), m(x))}, "more than once"),
        ({"pool": "median"}, "pool must be one of"),
        ({"pool": {"z": "mean"}}, "pool names 'z'"),
        ({"forward": lambda m, x: m(x).T}, "first axis"),
        ({"forward": lambda m, x: None}, "must return a tensor"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": len}, "torch.nn.Module"),
        ({"dataset": []}, "no samples"),
        ({"dataset": Streamed([])}, "no samples"),
        ({"dataset": "images/"}, "not a str"),
        ({"dataset": [(object(), 1)]}, "collate_fn"),
        ({"dataset": [(torch.ones(1, 5, 5), 1, 2)]}, "leaves 2 inputs"),
        ({"dataset": DataLoader([1, 2], shuffle=True)}, r"loader\.dataset"),
    ],
)
def test_bad_input_leaves_no_store(path, dataset, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.torch.extract(**{"model": Net(), "dataset": dataset, "path": path} | options)
    assert not path.exists()


@pytest.mark.parametrize("group", [True, False])
def test_ranks_share_the_rows_and_rank_0_merges_them(path, dataset, images, on_ranks, group):
    def work(rank):
        model = Net()
        wrapped = nn.parallel.DistributedDataParallel(model) if group else model
        model.norm.running_mean += rank * group  # As after a training step.
        for _ in range(2):
            assert_extracted(fst.torch.extract(wrapped, dataset, path, batch_size=5), images)
        assert torch.distributed.is_initialized() == group
        return model.seen

    assert on_ranks(2, work, group=group) == [25, 26]
    assert not list(path.parent.glob("*parts*"))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_failure_reaches_every_rank_and_any_number_resumes(
    path, dataset, images, on_ranks, ranks
):
    def fail(rank):
        model = Net(limit=(20, 10)[rank], error=ZeroDivisionError)
        with pytest.raises(ZeroDivisionError, match="stopped"):
            fst.torch.extract(model, dataset, path, batch_size=5)
        with pytest.raises(FileExistsError, match='mode="w"'):
            fst.torch.extract(Net(seed=1), dataset, path)
        with pytest.raises(ValueError, match="ranks differ"):
            fst.torch.extract(Net(seed=rank), dataset, path)

    def finish(rank):
        model = Net()
        assert_extracted(fst.torch.extract(model, dataset, path), images)
        with pytest.raises(FileExistsError, match='mode="w"'):
            fst.torch.extract(Net(seed=1), dataset, path)
        return model.seen

    on_ranks(2, fail)
    assert on_ranks(ranks, finish) == [(ROWS - 30) // ranks] * ranks


def test_ranks_continue_a_single_process_and_one_rank_may_work_alone(
    tmp_path, path, dataset, images, on_ranks
):
    with pytest.raises(KeyboardInterrupt):
        fst.torch.extract(Net(limit=15), dataset, path, batch_size=5)

    def work(rank):
        model = Net()
        if rank:
            fst.torch.extract(Net(), dataset, tmp_path / "alone.zarr", distributed=False)
        assert_extracted(fst.torch.extract(model, dataset, path), images)
        return model.seen

    assert on_ranks(2, work) == [18, 18]
    assert_extracted(fst.open(tmp_path / "alone.zarr"), images)


class TestHuggingFace:
    @pytest.fixture
    def transformers(self):
        return pytest.importorskip("transformers")

    def test_clips_of_different_lengths_are_not_padded(self, tmp_path, transformers):
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            conv_dim=(8, 8),
            conv_stride=(5, 2),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
        )
        model = transformers.Wav2Vec2Model(config)
        clips = [{"input_values": torch.randn(length)} for length in (200, 200, 330, 90, 200)]
        layers = {"x": "encoder", "layer": "encoder.layers.0", "projected": "feature_projection"}
        with pytest.raises(fst.SchemaError, match=r"ragged=\['x'\]"):
            fst.torch.extract(model, clips, tmp_path / "a")
        whole = fst.torch.extract(model, clips, tmp_path / "a", layers=layers, ragged=layers)
        pooled = fst.torch.extract(model, clips, tmp_path / "b", pool="mean")
        for row, clip in enumerate(clips):
            frames = model.eval()(clip["input_values"][None]).last_hidden_state[0]
            close(whole["x"][row], frames)
            close(whole["layer"][row], frames)
            assert whole["projected"][row].shape == frames.shape
            close(pooled["x"][row], frames.mean(0))
        nn.init.uniform_(model.masked_spec_embed)  # As each load of a real checkpoint does.
        assert len(fst.torch.extract(model, clips, tmp_path / "b", pool="mean")) == 5

    def test_padded_tokens_are_left_out(self, tmp_path, transformers):
        config = transformers.BertConfig(
            vocab_size=20,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
        )
        model = transformers.BertModel(config).eval()
        texts = [[3, 4, 5], [6], [7, 8, 9, 10]]
        samples = [{"input_ids": ids, "labels": len(ids)} for ids in texts]

        def collate(batch):
            ids = nn.utils.rnn.pad_sequence([torch.tensor(s["input_ids"]) for s in batch], True)
            labels = torch.tensor([sample["labels"] for sample in batch])
            data = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
            return transformers.BatchEncoding(data)

        def run(name, **options):
            return fst.torch.extract(model, samples, tmp_path / name, **options)

        tokens = run("a", collate_fn=collate, ragged="x")
        means, firsts = run("b", collate_fn=collate, pool="mean"), run("c", pool="first")
        assert tokens["y"][:].tolist() == firsts["y"][:].tolist() == [3, 1, 4]
        for row, ids in enumerate(texts):
            states = model(torch.tensor([ids])).last_hidden_state[0]
            close(tokens["x"][row], states)
            close(means["x"][row], states.mean(0))
            close(firsts["x"][row], states[0])
