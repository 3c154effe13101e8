import pickletools
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import featurestore as fst

pytest.importorskip("fastai")

import fastai.callback.schedule  # noqa: F401  It adds fit_one_cycle.
from fastai.data.transforms import Transform
from fastai.interpret import ClassificationInterpretation, Interpretation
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
    with zipfile.ZipFile(tmp_path / "model.pkl") as archive:
        opcodes = pickletools.genops(archive.read("model/data.pkl"))
        named = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    assert {name for name in named if "featurestore" in name} == {
        f"featurestore.fastai {name}" for name in ("_DataLoaders", "_DataLoader", "_Samples")
    }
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


@pytest.mark.filterwarnings("ignore:Your generator is empty")
def test_no_validation_set_and_no_target(path, rng):
    store = fst.write(path, {"x": rng.normal(size=(9, 2)), "y": np.arange(9) % 2})
    learn = Learner(fst.fastai.dataloaders(store, bs=4), torch.nn.Linear(2, 2))
    before = learn.model.weight.clone()
    learn.fit(1)
    assert not torch.equal(learn.model.weight, before)
    assert learn.predict([0.0, 1.0])[0] in (0, 1)
    (x,) = fst.fastai.dataloaders(store, y=None, bs=4).one_batch()
    assert x.shape == (4, 2)


@pytest.fixture
def relabelled(path):
    """A learner whose model is right by construction, and whose rows 3 and 25 have wrong labels."""
    codes = np.arange(30) // 10
    x = np.eye(3, dtype="f4")[codes] * np.arange(2, 32, dtype="f4")[:, None] / 8
    codes[[3, 25]] = 1
    ids = [f"file <{number}>.pt" for number in range(30)]
    store = fst.write(path, {"x": x, "y": np.array(NAMES)[codes], "id": ids})
    model = torch.nn.Linear(3, 3, bias=False)
    torch.nn.init.eye_(model.weight)
    val = store.take(slice(1, None, 2))
    return store, Learner(fst.fastai.dataloaders(store, val, bs=4), model)


def printed(capsys):
    """Return the lines without fastai's progress bars."""
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.strip(" █") and "|" not in line]


def test_an_interpretation_names_the_misclassified_files(relabelled, capsys):
    _, learn = relabelled
    assert learn.dls.valid_ds.items["id"].tolist() == [f"file <{n}>.pt" for n in range(1, 30, 2)]
    found = ClassificationInterpretation.from_learner(learn)
    _, positions, items = found.top_losses(2, items=True)
    assert positions.tolist() == [12, 1]
    assert items["id"].tolist() == ["file <25>.pt", "file <3>.pt"]
    assert sorted(found.most_confused()) == [("cat", "NA", 1), ("cat", "dog", 1)]
    for k, rows in ((2, 2), (range(1, 2), 1), (100, 15)):
        capsys.readouterr()
        found.plot_top_losses(k)
        header, *lines = printed(capsys)
        assert header.split() == ["y", "id", "predicted", "probability", "loss"]
        assert len(lines) == rows
        assert lines[rows > 1].split()[:5] == ["1", "cat", "file", "<3>.pt", "NA"]
    found.show_results([12])
    assert printed(capsys)[-1].split()[-2:] == ["cat", "dog"]
    learn.dls.show_batch(max_n=3)
    learn.show_results(max_n=2)
    assert len(printed(capsys)) == 4 + 3


def test_a_frame_is_predicted_with_its_own_labels(relabelled):
    store, learn = relabelled
    expected = torch.from_numpy(store["x"][:]).softmax(1)
    for frame in (store.to_pandas(), learn.dls.train_ds.items):
        chosen = frame.iloc[[25, 3, 4]].reset_index().assign(y=["dog", "NA", "NA"])
        scores, codes = learn.get_preds(dl=learn.dls.test_dl(chosen, with_labels=True))
        torch.testing.assert_close(scores, expected[[25, 3, 4]])
        assert codes.tolist() == [2, 0, 0]
        assert learn.predict(frame.iloc[25])[0] == "dog"
    with pytest.raises(fst.FeatureStoreError, match=r"no column 'x'.*store\.lookup"):
        learn.dls.test_dl(frame[["id", "y"]])


def test_tta_mixes_in_the_training_transforms(relabelled):
    class Negate(Transform):
        split_idx = 0

        def encodes(self, values):
            return -values if values.is_floating_point() else values

    store, learn = relabelled
    learn.dls = fst.fastai.dataloaders(store, store, bs=8, after_batch=Negate())
    x = torch.from_numpy(store["x"][:])
    (augmented, plain), _ = learn.tta(n=2, beta=None)
    torch.testing.assert_close((augmented, plain), ((-x).softmax(1), x.softmax(1)))


def test_the_worst_rows_of_a_regression_on_ragged_rows(path, capsys):
    clips = [np.ones((1 + row % 4, 2), "f4") for row in range(8)]
    y = np.zeros((8, 2))
    y[5] = 100
    store = fst.write(path, {"x": clips, "y": y}, ragged="x")
    learn = Learner(fst.fastai.dataloaders(store, store, bs=4, pad=0.0), Pooling(2, 2))
    Interpretation.from_learner(learn).plot_top_losses(1)
    assert printed(capsys)[1].split()[0] == "5"


def labelled(path, labels, **options):
    return fst.write(path, {"x": np.zeros((len(labels), 2)), "y": labels}, **options)


def test_a_vocab_keeps_the_codes_of_a_store_that_has_grown(path):
    old = fst.fastai.dataloaders(labelled(path, ["cat", "owl"])).vocab
    store = labelled(path, ["ant"], mode="a")
    with pytest.raises(fst.SchemaError, match=r"vocab=\['cat', 'owl', 'ant'\]"):
        fst.fastai.dataloaders(store)
    dls = fst.fastai.dataloaders(store, store, vocab=[*old, "ant"])
    assert (dls.c, dls.valid.one_batch()[1].tolist()) == (3, [0, 1, 2])
    with pytest.raises(fst.FeatureStoreError, match="vocab needs a y"):
        fst.fastai.dataloaders(store, y=None, vocab=old)


def test_loaders_that_disagree_on_the_vocab_are_refused(tmp_path):
    dls = fst.fastai.dataloaders(labelled(tmp_path / "a", ["ant", "bee", "elk"]))
    test = labelled(tmp_path / "b", ["bee", "elk"])
    with pytest.raises(fst.SchemaError, match=r"vocab=dls\.vocab"):
        fst.fastai.dataloaders(test, test).valid.one_batch()
    cured = fst.fastai.dataloaders(test, test, vocab=dls.vocab).valid
    for loader in (cured, dls.test_dl(test, with_labels=True)):
        assert loader.one_batch()[1].tolist() == [1, 2]


def test_a_missing_label_is_not_in_the_vocab(tmp_path):
    store = labelled(tmp_path / "a", ["yes", "", "no"])
    kept = store.filter(store["y"] != "")
    dls = fst.fastai.dataloaders(kept, kept)
    assert (list(dls.vocab), dls.valid.one_batch()[1].tolist()) == (["no", "yes"], [1, 0])
    for rows in (store, store.to_pandas()):
        with pytest.raises(fst.SchemaError, match="filter"):
            dls.test_dl(rows, with_labels=True).one_batch()

    store = labelled(tmp_path / "b", [0.3, np.nan, 0.1])
    kept = store.take([0, 2])
    dls = fst.fastai.dataloaders(kept, kept, vocab=[np.nan, 0.1, 0.3])
    assert dls.valid.one_batch()[1].tolist() == [2, 1]
    dls = fst.fastai.dataloaders(kept, dtypes={"y": torch.long})
    for rows in (store, store.to_pandas()):
        with pytest.raises(fst.SchemaError, match="filter"):
            dls.test_dl(rows, with_labels=True).one_batch()
