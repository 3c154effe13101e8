"""Views of items, against the same items laid out by NumPy."""

import pickle
import tracemalloc

import numpy as np
import pytest
from oracles import shard_files
from sklearn.linear_model import SGDClassifier

import featurestore as fst

DOCS = 60


def documents(seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 12, DOCS) * (np.arange(DOCS) % 7 > 0)
    return {
        "x": [rng.normal(size=(n, 4)).astype("f4") for n in lengths],
        "y": np.arange(DOCS) % 3,
        "other": [np.zeros(2)] * DOCS,
        "ids": [rng.integers(100, size=n) for n in lengths],
        "pooled": rng.normal(size=(DOCS, 2)),
        "title": np.array([f"doc {seed}-{n}" for n in range(DOCS)], object),
    }


def write(path, data, **options):
    return fst.write(path, data, ragged=["x", "ids", "other"], chunk_size=128, **options)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explode")
    return [write(folder / f"{seed}.zarr", documents(seed)) for seed in range(2)]


PARENTS = {
    "whole": lambda a, b: a,
    "split": lambda a, b: a.split([0.7, 0.3])[0],
    "slice": lambda a, b: a.take(slice(10, 50)),
    "permuted": lambda a, b: a.take(np.random.default_rng(0).permutation(DOCS)),
    "repeats": lambda a, b: fst.concat([a, b]).take([5, 3, 5, 70, 5, 0, 71, 70, 9, 10, 11]),
    "concat": lambda a, b: fst.concat([b.take(slice(1, None, 2)), a]),
}


@pytest.fixture(params=PARENTS)
def docs(request, stores):
    return PARENTS[request.param](*stores)


def laid_out(docs):
    lengths = [len(row) for row in docs["x"][:]]
    found = {}
    for name in ("x", "y", "ids", "pooled", "title"):
        rows = docs[name][:]
        found[name] = np.concatenate(rows) if name in ("x", "ids") else rows.repeat(lengths, 0)
    found["row"] = np.arange(len(docs)).repeat(lengths)
    return found | {"position": np.concatenate([np.arange(n) for n in lengths])}


def assert_rows(store, expected, rows=slice(None)):
    assert store.columns == tuple(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(store[name][:], values[rows], strict=True)


def test_items_and_views_of_them(docs):
    tokens, expected = docs.explode("x", "ids"), laid_out(docs)
    assert tokens["x"].shape == expected["x"].shape
    assert_rows(pickle.loads(pickle.dumps(tokens)), expected)
    for rows in (slice(3, 20), slice(2, None, 3), slice(None, None, -1), [7, 2, 7, -1], slice(0)):
        assert_rows(pickle.loads(pickle.dumps(tokens.take(rows))), expected, rows)
    assert_rows(tokens.filter(tokens["position"] > 0), expected, expected["position"] > 0)
    for name, values in expected.items():
        np.testing.assert_array_equal(tokens[name][9], values[9])
    both = np.r_[3:20, : len(tokens)]
    assert_rows(fst.concat([tokens.take(slice(3, 20)), tokens]), expected, both)
    assert_rows(
        fst.concat([tokens.take(range(3, 20)).take([0]), tokens]), expected, [3, *both[17:]]
    )


@pytest.mark.parametrize("memory", ["16KB", "64MB"])
def test_a_shuffled_epoch_has_each_item_once(docs, memory):
    tokens, expected = docs.explode("x", "ids"), laid_out(docs)
    batches = list(tokens.batches(16, shuffle=True, seed=0, memory=memory))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in expected}
    order = np.lexsort((found["position"], found["row"]))
    assert (np.diff(order) != 1).mean() > 0.8
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name][order], values)


def test_splits_and_a_copy_are_those_of_the_same_rows_in_a_store(docs, path):
    tokens, expected = docs.explode("x", "ids"), laid_out(docs)
    copy = fst.write(path, tokens)
    assert_rows(copy, expected)
    for options in ({"groups": "title"}, {"groups": "ids"}, {"stratify": "y", "groups": False}):
        # Row counts go by position, in any view.
        ours, theirs = (store.split([len(store) - 9, 9], **options) for store in (tokens, copy))
        for part, twin in zip(ours, theirs, strict=True):
            assert_rows(pickle.loads(pickle.dumps(part)), expected, twin.indices)
    for view in (tokens, tokens.take(slice(2, -2)), tokens.filter(tokens["position"] != 1)):
        for parts in (view.split([0.7, 0.3]), view.folds(2)[1]):
            rows = [part["row"][:] for part in parts]
            assert set(rows[0]).isdisjoint(rows[1])
            assert sorted(np.concatenate(rows)) == view["row"][:].tolist()


def test_items_feed_statistics_dask_and_learners(stores):
    tokens = stores[0].split([0.7, 0.3])[0].explode("x", "ids")
    expected = laid_out(stores[0].split([0.7, 0.3])[0])
    np.testing.assert_allclose(tokens["x"].describe()["mean"], expected["x"].mean(0), rtol=1e-4)
    np.testing.assert_array_equal(tokens.to_dask("row", memory="4KB").compute(), expected["row"])
    assert tokens.head(3)["title"].tolist() == expected["title"][:3].tolist()
    assert tokens["x"].nearest(expected["x"][11], 1)[0].tolist() == [11]
    assert f"({len(tokens)}, 4)" in repr(tokens)
    model = fst.sklearn.fit(SGDClassifier(), tokens, y="y", epochs=1)
    assert model.classes_.tolist() == [0, 1, 2]
    found = fst.sklearn.predict(model, tokens)
    np.testing.assert_array_equal(found, model.predict(expected["x"]))
    tokens.verify()


def test_packed_items_come_dense_or_sparse(path):
    data = documents()
    data["x"] = [np.maximum(row, 0) for row in data["x"]]
    docs = write(path, data, compression={"x": "packed", "pooled": "packed"})
    expected = laid_out(docs)
    assert_rows(docs.explode("x", "ids"), expected)
    (batch,) = docs.explode("x").batches(1000, sparse=["x", "pooled"])
    for name in ("x", "pooled"):
        np.testing.assert_array_equal(batch[name].toarray(), expected[name])


def test_lengths_must_agree_in_the_rows_of_the_view(path):
    data = documents()
    data["ids"][3] = np.arange(50)
    docs = write(path, data)
    with pytest.raises(fst.SchemaError, match=r"row 3 has \d+ items in 'x', but 50 in 'ids'"):
        docs.explode("x", "ids")
    docs = docs.filter(docs["x"].lengths == docs["ids"].lengths)
    assert_rows(docs.explode("x", "ids"), laid_out(docs))


def test_what_cannot_be_exploded(stores, path):
    docs = stores[0]
    assert docs.select("y", "ids").explode().columns == ("y", "ids", "row", "position")
    assert len(docs.take(slice(0)).explode("x")) == len(docs.take([0]).explode("x")) == 0
    assert not list(docs.take([0]).explode("x").batches(4, shuffle=True))
    for store, name in ((docs, "y"), (docs.explode("x"), "x")):
        with pytest.raises(ValueError, match="takes ragged columns"):
            store.explode(name)
    with pytest.raises(KeyError, match="no column 'z'"):
        docs.explode("z")
    with pytest.raises(fst.SchemaError, match="has 'row' already"):
        fst.write(path, {"x": [[1], [2, 3]], "row": [0, 1]}, ragged="x").explode("x")


def test_views_that_differ_only_in_their_parents_positions_are_told_apart(stores):
    # Row 0 is empty, so these have the same items.
    one, other = (stores[0].take(slice(start, 5)).explode("x") for start in (0, 1))
    rows = [store.to_dask("row") for store in (one, other)]
    assert (rows[0] - rows[1]).compute().tolist() == [1] * len(one)


@pytest.mark.damages_store
def test_damage_is_named_in_stored_rows(path):
    docs = fst.write(
        path,
        {"x": [np.full((8, 4), n, "f4") for n in range(9)]},
        ragged="x",
        chunk_size=128,
        compression="none",
    )
    shard = shard_files(path, "x")[0]
    data = shard.read_bytes()
    shard.write_bytes(data.replace(np.float32(5).tobytes(), bytes(4), 1))
    tokens = docs.explode("x")
    for read in (tokens.verify, lambda: tokens["x"][:]):
        with pytest.raises(fst.CorruptStoreError) as caught:
            read()
        assert [(damage.start, damage.stop) for damage in caught.value.damage] == [(5, 6)]
    tokens.filter(tokens["row"] != 5).verify()


def test_memory_and_pickles_do_not_grow_with_the_items(tmp_path):
    def cost(length):
        data = {"x": [np.zeros(length, "u1")] * 2000, "y": np.arange(2000) % 2}
        docs = fst.write(tmp_path / f"{length}.zarr", data, ragged="x")
        tracemalloc.start()
        for parent in (docs.take(slice(None, None, -1)), docs):
            train, _ = parent.explode("x").split([0.8, 0.2], groups="row")
            next(train.take(slice(5, None)).batches(64, shuffle=True, seed=0, memory="4MB"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, len(pickle.dumps(train))

    (small, size), (large, other_size) = cost(1000), cost(20_000)
    assert large < small + 2_000_000  # A bit for each item would be 5 MB.
    assert other_size < size + 100 < 4000


@pytest.mark.damages_store
def test_verify_checks_the_stored_row_column_of_a_part_beside_items(tmp_path):
    items = fst.write(tmp_path / "docs.zarr", {"x": [[1], [2, 3]]}, ragged="x").explode()
    both = fst.concat([items, fst.write(tmp_path / "items.zarr", items)])
    both.verify()
    (tmp_path / "items.zarr/row/c/0").unlink()
    with pytest.raises(fst.CorruptStoreError) as caught:
        both.verify()
    assert [(d.column, d.start, d.stop) for d in caught.value.damage] == [("row", 0, 3)]
