import numpy as np
import pytest

import featurestore as fst

ROWS = 240
WEIGHTS = np.tile([0.0, 0.5, 0.5, 3.0], ROWS // 4)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    i = np.arange(ROWS)
    data = {"x": i[:, None] * np.ones(8), "row": i, "w": WEIGHTS, "name": i.astype(str)}
    data["clip"] = [np.full(n % 5, n) for n in i]
    path = tmp_path_factory.mktemp("weights") / "store.zarr"
    return fst.write(path, data, ragged="clip", chunk_size=256)


def epoch(store, weights, **options):
    batches = list(store.batches(32, weights=weights, **{"seed": 0} | options))
    for batch in batches:
        np.testing.assert_array_equal(batch["x"][:, 0], batch["row"])
    return np.concatenate([batch["row"] for batch in batches])


@pytest.mark.parametrize("memory", ["16KB", "64MB"])
def test_each_row_comes_as_often_as_its_weight_rounded(store, memory):
    epochs = [epoch(store, "w", epoch=number, memory=memory) for number in range(20)]
    counts = np.array([np.bincount(rows, minlength=ROWS) for rows in epochs])
    assert (counts.sum(1) == ROWS).all()
    assert ((counts == np.floor(WEIGHTS)) | (counts == np.ceil(WEIGHTS))).all()
    assert np.abs(counts.mean(0) - WEIGHTS).max() < 0.45
    # Rows that share a place in the weights' period are not rounded alike.
    assert np.abs(counts[:, 1::4].mean(1) - 0.5).max() < 0.3
    assert abs(np.corrcoef(epochs[0], np.arange(ROWS))[0, 1]) < 0.3


def test_a_column_and_any_array_of_its_values_give_one_order(store):
    expected = epoch(store, "w").tolist()
    for weights in (WEIGHTS, store["w"], (2 * WEIGHTS).astype("u1").tolist(), WEIGHTS * 2.0**1021):
        assert epoch(store, weights).tolist() == expected
    assert epoch(store, "w", seed=1).tolist() != expected
    assert sorted(epoch(store, np.ones(ROWS, bool))) == list(range(ROWS))
    assert not list(store.take(slice(0)).batches(4, weights="w"))


def test_stores_are_mixed_in_the_ratio_of_their_weights(store):
    small, large = store.take(slice(40)), store.take(slice(40, None))
    weights = np.repeat([0.75 / len(small), 0.25 / len(large)], [len(small), len(large)])
    assert (epoch(fst.concat([small, large]), weights) < 40).mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "one number for each of the 240 rows"),
        ({"weights": {"cat": 1}}, "weight by class"),
        ({"weights": "name"}, "column 'name' must be one number"),
        ({"weights": "x"}, "one value in each row"),
        ({"weights": "ww"}, "no column 'ww'"),
        ({"weights": WEIGHTS - 0.5}, "row 0 has -0.5"),
        ({"weights": np.where(WEIGHTS > 1, np.nan, 1)}, "row 3 has nan"),
        ({"weights": np.zeros(ROWS)}, "all 0"),
        ({"weights": "w", "balance": "name"}, "not both"),
    ],
)
def test_bad_weights_are_refused_at_once(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        store.batches(4, **options)
