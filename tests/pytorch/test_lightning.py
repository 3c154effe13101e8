import numpy as np
import pytest
import torch

import featurestore as fst

lightning = pytest.importorskip("lightning")

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = 61


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 1)
        self.trained, self.validated = [], []

    def training_step(self, batch):
        x, y, rows = batch
        self.trained.append((self.current_epoch, rows.tolist()))
        return torch.nn.functional.mse_loss(self.linear(x)[:, 0], y)

    def validation_step(self, batch):
        self.validated += batch[2].tolist()

    def predict_step(self, batch):
        return batch[2]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def store(path, rng):
    x = rng.normal(size=(ROWS, 4)).astype("f4")
    return fst.write(path, {"x": x, "y": x.sum(1), "row": np.arange(ROWS)}, chunk_size=64)


def loader(store, **options):
    return fst.torch.loader(store, 16, columns=store.columns, memory="6KB", **options)


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", max_epochs=3, default_root_dir=folder, **quiet, **options
    )


@pytest.mark.parametrize(
    ("workers", "when"),
    [(0, {"every_n_train_steps": 2}), (2, {"every_n_train_steps": 2}), (0, {"every_n_epochs": 1})],
)
def test_a_trainer_fits_and_resumes_from_any_checkpoint(store, tmp_path, workers, when):
    # Lightning restores a loader's state, and so a drawn seed, only from the middle of an epoch.
    shuffled = {"shuffle": True, "seed": 0 if "every_n_epochs" in when else None}

    def fit(checkpoint=None, **options):
        model = Model()
        with loader(store, num_workers=workers, **shuffled) as train, loader(store) as val:
            trainer(tmp_path, **options).fit(model, train, val, ckpt_path=checkpoint)
        return model

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = fit(callbacks=[saver])
    epochs = [
        [row for at, rows in unbroken.trained if at == epoch for row in rows] for epoch in range(3)
    ]
    assert all(sorted(epoch) == list(range(ROWS)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert unbroken.validated == [*range(32), *range(ROWS), *range(ROWS), *range(ROWS)]
    for step in (2, 4, 6, 8) if "every_n_train_steps" in when else (4, 8):
        resumed = fit(tmp_path / f"step={step}.ckpt", enable_checkpointing=False)
        assert resumed.trained == unbroken.trained[step:]
        assert torch.equal(resumed.linear.weight, unbroken.linear.weight)


def test_prediction_is_in_stored_order(store, tmp_path):
    with loader(store, num_workers=2) as batches:
        assert torch.cat(trainer(tmp_path).predict(Model(), batches)).tolist() == list(range(ROWS))


def test_a_loader_made_before_the_process_group_is_still_shared_out(store, tmp_path, on_ranks):
    def work(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCHELASTIC_RUN_ID", "test")
            patch.setenv("LOCAL_RANK", str(rank))
            model, batches = Model(), loader(store, shuffle=True)
            options = {"devices": 2, "strategy": "ddp", "enable_checkpointing": False}
            trainer(tmp_path, **options).fit(model, batches)
        return [row for at, rows in model.trained if at == 1 for row in rows]

    first, second = on_ranks(2, work, group=False)
    assert len(set(first + second)) == len(first + second) == ROWS - 1
