"""Loader states and an exported learner that release 0.1 made.

`freeze`, below, wrote the folder `loaders` under that release. It is never written again.
"""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import featurestore as fst

FOLDER = Path(__file__).parent / "loaders"
STORE = "rows.zarr"
ROWS = 203
DONE = 3

SHUFFLED = {"shuffle": True, "seed": 1, "memory": "12KB", "columns": ("x", "y"), "world_size": 1}
RAGGED = SHUFFLED | {"columns": ("clip", "y"), "pad": 0.0, "max_length": 6}
CASES = {
    "stored order": {"columns": ("x", "y"), "world_size": 2},
    "shuffled": SHUFFLED,
    "one window": SHUFFLED | {"memory": "256MB"},
    "a row a chunk": SHUFFLED | {"columns": ("wide", "y")},
    "workers and ranks": SHUFFLED | {"num_workers": 2, "world_size": 2},
    "balance": SHUFFLED | {"balance": "name", "drop_last": True, "world_size": 2},
    "max_length": RAGGED,
    "bucket": RAGGED | {"bucket": True, "num_workers": 2, "world_size": 2},
    "bucket in stored order": RAGGED | {"bucket": True, "shuffle": False, "world_size": 2},
}


def train_rows(store):
    return store.split([0.9, 0.1], stratify="name")[0]


def ranks_of(options):
    return range(options["world_size"])


def rows_of(batches):
    return [batch[-1].tolist() for batch in batches]


def values_of(batches):
    return [[item.tolist() for item in batch] for batch in batches]


def freeze():
    from fastai.learner import Learner

    FOLDER.mkdir()
    os.chdir(FOLDER)
    i = np.arange(ROWS)
    data = {
        "x": np.arange(8, dtype="f4") + i[:, None].astype("f4"),
        "wide": np.arange(32, dtype="f4") + i[:, None].astype("f4"),
        "clip": [np.full((n % 11, 2), n, "f2") for n in i],
        "name": np.where(i < 20, "rare", "common"),
        "y": i,
    }
    store = fst.write(STORE, data, ragged="clip", chunk_size=128)
    train, expected = train_rows(store), {}

    for name, options in CASES.items():
        case = expected[name] = {"seen": [], "rest": [], "next": []}
        for rank in ranks_of(options):
            with fst.torch.loader(train, 16, rank=rank, **options) as loader:
                loader.set_epoch(2)
                batches = iter(loader)
                case["seen"].append(rows_of(itertools.islice(batches, DONE)))
                case["state"] = loader.state_dict()
                case["rest"].append(rows_of(batches))
                case["next"].append(rows_of(loader))

    torch.manual_seed(0)
    learn = Learner(fst.fastai.dataloaders(train, train, y="name", bs=16), torch.nn.Linear(8, 2))
    learn.fit(1)
    learn.export("learner.pkl")
    expected["learner"] = learn.get_preds()[0][:4].tolist()
    Path("expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


@pytest.fixture
def expected(monkeypatch):
    monkeypatch.chdir(FOLDER)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def train():
    return train_rows(fst.open(FOLDER / STORE))


@pytest.mark.parametrize("name", CASES)
def test_a_state_resumes_with_the_very_batches(train, expected, name):
    case, options = expected[name], CASES[name]
    for rank in ranks_of(options):
        with fst.torch.loader(train, 16, rank=rank, **options | {"seed": 99}) as loader:
            loader.load_state_dict(case["state"])
            assert loader.state_dict() == case["state"]
            assert rows_of(loader) == case["rest"][rank]
            assert rows_of(loader) == case["next"][rank]
            loader.set_epoch(2)
            assert rows_of(loader) == case["seen"][rank] + case["rest"][rank]


@pytest.mark.parametrize("name", ["stored order", "workers and ranks", "bucket"])
def test_a_state_resumes_on_another_layout(train, expected, name):
    options = CASES[name] | {"world_size": 1, "num_workers": 0, "memory": "1MB"}
    with fst.torch.loader(train, 7, **options) as loader:
        loader.load_state_dict(expected[name]["state"])
        rows = [*np.ravel(expected[name]["seen"]), *itertools.chain(*rows_of(loader))]
    assert sorted(rows) == train.indices.tolist()


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_exported_learner_predicts(train, expected):
    learn = pytest.importorskip("fastai.learner").load_learner("learner.pkl")
    scores = torch.tensor(expected["learner"])
    torch.testing.assert_close(learn.get_preds(dl=learn.dls.test_dl(train))[0][:4], scores)
    label, _, found = learn.predict(train["x"][3])
    assert label == ["common", "rare"][scores[3].argmax()]
    torch.testing.assert_close(found, scores[3])
