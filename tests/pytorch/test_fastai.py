import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import featurestore as fst

pytest.importorskip("fastai")

import fastai.callback.schedule  # noqa: F401  It adds fit_one_cycle.
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")

NAMES = ["NA", "cat", "dog"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_learner_fits_predicts_and_exports_from_a_table_of_files(tmp_path, path):
    codes = np.arange(120) // 40
    rows = (torch.randn(120, 6) + 5 * torch.eye(6)[codes]).half()
    for number, row in enumerate(rows):
        torch.save(row.clone(), tmp_path / f"{number}.pt")
    table = {"file": [f"{number}.pt" for number in range(120)], "y": np.array(NAMES)[codes]}
    pd.DataFrame(table).to_csv(tmp_path / "labels.csv", index=False)
    store = fst.write(path, fst.table(tmp_path / "labels.csv", files={"x": "file"}, root=tmp_path))
    train, val = store.split([0.8, 0.2], stratify="y")

    dls = fst.fastai.dataloaders(train, val, bs=16, path=tmp_path)
    assert (list(dls.vocab), dls.c) == (NAMES, 3)
    learn = Learner(dls, torch.nn.Linear(6, dls.c), metrics=accuracy)
    learn.fit_one_cycle(4, 0.1)
    assert learn.validate()[1] > 0.9
    probabilities, targets = learn.get_preds()
    assert targets.tolist() == codes[val.indices].tolist()
    with torch.no_grad():
        torch.testing.assert_close(probabilities, learn.model(rows[val.indices].float()).softmax(1))
    assert learn.get_preds(0)[1].tolist() == codes[train.indices].tolist()
    for labelled in (False, True):
        again = learn.get_preds(dl=dls.test_dl(val, with_labels=labelled))
        torch.testing.assert_close(again, (probabilities, targets if labelled else None))

    learn.export("model.pkl")
    shutil.rmtree(path)
    assert str(path).encode() not in (tmp_path / "model.pkl").read_bytes()
    loaded = load_learner(tmp_path / "model.pkl")
    for item in (rows[50], rows[50].double().numpy(), (rows[50],)):
        for learner in (learn, loaded):
            label, code, scores = learner.predict(item)
            assert (label, code.item(), scores.argmax().item()) == ("cat", 1, 1)
    assert loaded.get_preds(dl=loaded.dls.test_dl(rows))[0].shape == (120, 3)


def test_integer_classes_need_not_be_codes_and_stores_may_differ(tmp_path, rng):
    def write(name, labels):
        return fst.write(tmp_path / name, {"x": rng.normal(size=(len(labels), 2)), "y": labels})

    dls = fst.fastai.dataloaders(write("a", [10, 30, 30]), write("b", [20, 30]), num_workers=2)
    assert list(dls.vocab) == [10, 20, 30]
    assert len(dls.train) == 1
    x, y = next(iter(dls.valid))
    assert (x.dtype, y.tolist()) == (torch.float32, [1, 2])
    learn = Learner(dls, torch.nn.Linear(2, 3))
    label, code, _ = learn.predict([0.5, 1.0])
    assert label == [10, 20, 30][code]
    with pytest.raises(fst.SchemaError, match="label 40 is not one of"):
        dls.test_dl(write("c", [40]), with_labels=True, num_workers=0).one_batch()


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_regression(path, rng, dtype):
    x = rng.integers(-3, 4, size=(200, 3)).astype("f4")
    train, val = fst.write(path, {"x": x, "y": x.sum(1).astype(dtype)}).split([0.8, 0.2])
    options = {"dtypes": {"y": torch.float32}} if dtype == "i8" else {}
    learn = Learner(fst.fastai.dataloaders(train, val, bs=16, **options), torch.nn.Linear(3, 1))
    learn.fit_one_cycle(6, 0.2)
    assert learn.predict(torch.ones(3))[0].item() == pytest.approx(3, abs=0.3)


class Pooling(torch.nn.Linear):
    def forward(self, frames, lengths):
        return super().forward(frames.sum(1) / lengths[:, None])


def test_ragged_inputs_are_padded(path):
    clips = [np.full((1 + row % 4, 2), row % 2 * 2 - 1, "f4") for row in range(40)]
    store = fst.write(path, {"x": clips, "y": ["no", "yes"] * 20}, ragged="x")
    with pytest.raises(ValueError, match=r"pass pad=0\.0"):
        fst.fastai.dataloaders(store)
    learn = Learner(fst.fastai.dataloaders(store, store, bs=8, pad=0.0), Pooling(2, 2))
    learn.fit(3, 0.2)
    assert learn.predict(np.ones((9, 2)))[0] == "yes"


def test_no_validation_set_and_no_target(path, rng):
    store = fst.write(path, {"x": rng.normal(size=(9, 2)), "y": np.arange(9) % 2})
    learn = Learner(fst.fastai.dataloaders(store, bs=4), torch.nn.Linear(2, 2))
    before = learn.model.weight.clone()
    learn.fit(1)
    assert not torch.equal(learn.model.weight, before)
    assert learn.predict([0.0, 1.0])[0] in (0, 1)
    (x,) = fst.fastai.dataloaders(store, y=None, bs=4).one_batch()
    assert x.shape == (4, 2)
