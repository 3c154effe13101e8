"""Real runs of Hugging Face's Trainer and of accelerate, stopped and resumed in mid-epoch."""

import itertools
import os

import numpy as np
import pytest
import torch

import featurestore as fst

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore")

# On two ranks, an epoch is four batches of five on each.
ROWS = 40
OPTIONS = {"columns": ("x", "labels", "row"), "as_dict": True}
SHUFFLED = OPTIONS | {"shuffle": True, "memory": "3KB"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.seen = torch.nn.Linear(4, 2), []

    def forward(self, x, labels, row):
        self.seen.append(row.tolist())
        logits = self.linear(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("f4")
    data = {"x": x, "labels": (x[:, 0] > 0).astype(int), "row": np.arange(ROWS)}
    return fst.write(tmp_path_factory.mktemp("hf") / "store.zarr", data, chunk_size=32)


@pytest.fixture
def launched(on_ranks):
    """accelerate keeps its state in globals, so even one rank gets a process of its own."""

    def run(size, work):
        def set_up(rank):
            # A rank inherits those globals from any earlier test that used accelerate.
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
            # On several ranks a Trainer loads its state to "cpu:0", which torch 2.6 does not know.
            torch.serialization.register_package(
                99, lambda storage: None, lambda storage, to: storage if to == "cpu:0" else None
            )
            return work()

        return on_ranks(size, set_up, group=False)

    return run


def assert_whole_epochs(seen_by_rank, epochs):
    by_epoch = np.hstack([np.reshape(seen, (epochs, -1)) for seen in seen_by_rank])
    assert np.sort(by_epoch).tolist() == [list(range(ROWS))] * epochs
    assert len(np.unique(by_epoch, axis=0)) == epochs


@pytest.mark.parametrize(("source", "ranks"), [("dataset", 2), ("loader", 1), ("loader", 2)])
def test_a_trainer_resumes_in_mid_epoch(store, tmp_path, launched, source, ranks):
    class LoaderTrainer(Trainer):
        def get_train_dataloader(self):
            return fst.torch.loader(store, 5, seed=self.args.seed, **SHUFFLED)

    def train(checkpoint=None):
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=5,
            num_train_epochs=3,
            save_strategy="no" if checkpoint else "steps",
            save_steps=step,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        model, dataset = Model(), fst.torch.Dataset(store, **OPTIONS)
        kind = Trainer if source == "dataset" else LoaderTrainer
        trainer = kind(model, arguments, train_dataset=dataset)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return model.seen, model.linear.weight.tolist()

    step = 8 // ranks + 2  # In the second epoch.
    runs = launched(ranks, lambda: (train(), train(str(tmp_path / f"checkpoint-{step}"))))
    assert_whole_epochs([seen for (seen, _), _ in runs], 3)
    for (seen, weights), resumed in runs:
        assert resumed == (seen[step:], weights)


@pytest.mark.parametrize("resuming", ["state", "skip"])
def test_accelerate_leaves_the_shares_alone_and_resumes(store, tmp_path, launched, resuming):
    def train(resume):
        accelerator, model = accelerate.Accelerator(cpu=True), Model()
        seed = None if resuming == "state" else 0
        batches = fst.torch.loader(store, 5, seed=seed, num_workers=2, **SHUFFLED)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        prepared, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        if resuming == "state":
            accelerator.register_for_checkpointing(batches)
        if resume:
            accelerator.load_state(tmp_path)
        for epoch in range(resume, 3):
            batches.set_epoch(epoch)
            skips = resume and epoch == 1 and resuming == "skip"
            for batch in accelerator.skip_first_batches(batches, 2) if skips else batches:
                optimizer.zero_grad()
                accelerator.backward(prepared(**batch)["loss"])
                optimizer.step()
                if len(model.seen) == 6 and not resume:
                    accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        batches.close()
        return model.seen, model.linear.weight.tolist()

    runs = launched(2, lambda: (train(False), train(True)))
    assert_whole_epochs([seen for (seen, _), _ in runs], 3)
    for (seen, weights), resumed in runs:
        assert resumed == (seen[6:], weights)


def test_skipping_keeps_the_transforms_random_numbers_and_needs_a_seed(store):
    def values(batches):
        return [batch["x"].tolist() for batch in batches]

    def loader(seed):
        noisy = {"batch_transform": lambda batch: {"x": batch["x"] + torch.rand(())}}
        return fst.torch.loader(store, 6, seed=seed, **SHUFFLED, **noisy)

    unbroken = loader(0)
    expected = values(itertools.chain(unbroken, unbroken))
    for skipped in (0, 3, 7):
        batches = loader(0)
        rest = accelerate.skip_first_batches(batches, skipped)
        assert len(rest) == 7 - skipped
        assert values(itertools.chain(rest, batches)) == expected[skipped:]
    with pytest.raises(fst.FeatureStoreError, match="drawn a new seed"):
        list(accelerate.skip_first_batches(loader(None), 3))


def test_a_second_sharding_is_refused(store):
    rest = accelerate.skip_first_batches(fst.torch.loader(store, 5, **OPTIONS), 1)
    options = {"num_processes": 2, "process_index": 0, "even_batches": False}
    with pytest.raises(fst.FeatureStoreError, match="would drop rows"):
        list(accelerate.data_loader.prepare_data_loader(rest, **options))
