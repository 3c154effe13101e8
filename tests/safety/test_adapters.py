"""Damage reaches torch's workers and xgboost's iterator as CorruptStoreError too."""

import numpy as np
import pytest
from oracles import shard_files
from safety.damage import DAMAGE, ROWS, damage, numbers_in, store_to_damage, undamaged_rows
from safety.jobs import OPTIONS, rows

import featurestore as fst

pytestmark = pytest.mark.usefixtures("small_shards")


def damaged_stores(scratch, names):
    """Return one store with each kind of damage, which goes to each of these arrays in turn."""
    stores = []
    for number, kind in enumerate(DAMAGE):
        path = store_to_damage(scratch / kind)
        damage(path, names[number % len(names)], kind)
        stores.append(fst.open(path))
    return stores


def as_lists(samples):
    x, r, s = zip(*samples, strict=True)
    return {"x": [row.tolist() for row in x], "r": [row.tolist() for row in r], "s": list(s)}


def test_a_torch_dataset_in_workers(scratch):
    torch = pytest.importorskip("torch")
    stores = damaged_stores(scratch, ["x", "r", "s", "r_offsets", "x"])
    good = np.concatenate([undamaged_rows(store) for store in stores])
    # For each store a batch of all its rows, then one of those that verify did not name.
    parts = np.arange(len(good)).reshape(-1, ROWS)
    requests = [rows.tolist() for part in parts for rows in (part, part[good[part]]) if len(rows)]
    dataset = fst.torch.Dataset(fst.concat(stores), columns=("x", "r", "s"))
    batches = iter(
        torch.utils.data.DataLoader(
            dataset, batch_sampler=requests, collate_fn=as_lists, num_workers=2
        )
    )
    for request in requests:
        if good[request].all():
            assert numbers_in(next(batches)) == [row % ROWS for row in request]
        else:
            with pytest.raises(fst.CorruptStoreError):
                next(batches)
    assert next(batches, None) is None


@pytest.mark.parametrize("workers", [0, 2])
def test_the_torch_loader(scratch, workers):
    pytest.importorskip("torch")
    for store in damaged_stores(scratch, ["x", "s"])[:: 4 if workers else 1]:
        options = {"columns": ("x", "s"), "shuffle": True, "seed": 0, "num_workers": workers}
        with pytest.raises(fst.CorruptStoreError):
            for x, s in fst.torch.loader(store, 16, **options):
                assert [f"röw {int(row[0])}" for row in x] == list(s)


def test_xgboost(scratch):
    pytest.importorskip("xgboost")
    params = {"objective": "binary:logistic", "nthread": 1}
    labels = {"y": np.arange(ROWS) % 2}
    intact = fst.write(scratch / "intact", rows(0, ROWS) | labels, **OPTIONS)
    booster = fst.xgboost.train(params, intact, num_boost_round=1)
    for store in damaged_stores(scratch, ["x"]):
        with (
            pytest.raises(fst.CorruptStoreError),
            fst.xgboost.matrix(store, y=None, sketch_rows=None, cache_dir=scratch),
        ):
            pass
        with pytest.raises(fst.CorruptStoreError):
            fst.xgboost.predict(booster, store)
    for name in ("x", "y"):
        file = shard_files(scratch / "intact", name)[-1]
        file.rename(scratch / "aside")
        with pytest.raises(fst.CorruptStoreError, match=f"column '{name}'"):
            fst.xgboost.train(params, intact, num_boost_round=1)
        (scratch / "aside").rename(file)
