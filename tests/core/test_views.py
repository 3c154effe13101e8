"""Any composition of views, read in any way, against the same operations on row numbers."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_other_tools_agree, assert_same

import featurestore as fst
from featurestore._format import schema

SIZES = {300: 256, 1: 64, 170: 32, 0: 64, 700: 4096}


def rows_of(ids):
    """Every column follows from a row's id, so a misaligned row shows."""
    return {
        "id": ids,
        "x": (ids[:, None] * 10 + np.arange(8)).astype("f4"),
        "label": np.array([f"class {i % 5}" for i in ids], object),
        "clip": [np.full((i % 4 * (i % 7), 2), i, "i2") for i in ids],
    }


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Stores with different sizes and chunks, each with its ids."""
    folder, found, start = tmp_path_factory.mktemp("views"), [], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "SHARD_BYTES", 2048)
        for rows, chunk_size in SIZES.items():
            ids, path = np.arange(start, start + rows), folder / f"{rows}.zarr"
            store = (
                fst.write(path, rows_of(ids), ragged="clip", chunk_size=chunk_size)
                if rows
                else None
            )
            if rows:
                assert_other_tools_agree(path)
            else:
                store = fst.write(path, found[0][0].take([]))
            found.append((store, ids))
            start += rows
    return found


def draw_view(data, stores, depth=3):
    store, ids = data.draw(st.sampled_from(stores))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    steps = ["slice", "take", "sorted", "filter", "split", "concat", "pickle"]
    for step in data.draw(st.lists(st.sampled_from(steps), max_size=max(depth, 0))):
        count = len(ids)
        if step == "slice":
            key = data.draw(st.slices(count))
            store, ids = store.take(key), ids[key]
        elif step in ("take", "sorted") and count:
            key = rng.integers(-count, count, data.draw(st.integers(0, 400)))
            key = np.unique(key % count) if step == "sorted" else key
            store, ids = store.take(key), ids[key]
        elif step == "filter":
            mask = rng.random(count) < data.draw(st.sampled_from([0.01, 0.3, 0.9, 1]))
            store, ids = store.filter(mask), ids[mask]
        elif step == "split":
            parts = store.split([0.7, 0.3])
            assert sum(map(len, parts)) == count
            # Rows that repeat may fall on both sides, so the part says which it has.
            store, left = parts[0], iter(ids.tolist())
            ids = store["id"][:]
            assert all(kept in left for kept in ids.tolist())
        elif step == "concat":
            other, more = draw_view(data, stores, depth - 2)
            store, ids = fst.concat([store, other]), np.concatenate([ids, more])
        elif step == "pickle":
            store = pickle.loads(pickle.dumps(store))
    return store, ids


def assert_aligned(batch, columns):
    assert list(batch) == columns
    expected = rows_of(batch["id"])
    for name in columns:
        assert_same(batch[name], expected[name])


COLUMNS = st.sampled_from([["id"], ["x", "id"], ["id", "label", "x"], ["clip", "id", "x"]])
MEMORY = st.sampled_from(["2KB", "10KB", "60KB", "256MB"])


@settings(max_examples=150)
@given(data=st.data())
def test_views_compose(stores, data):
    store, ids = draw_view(data, stores)
    assert len(store) == len(ids)
    assert_aligned({name: store[name][:] for name in store.columns}, list(store.columns))
    assert_same(store["id"][:], ids)
    for position in range(0, len(ids), 37):
        assert store["id"][position] == ids[position]
        assert_same(store["clip"][position], rows_of(ids[[position]])["clip"][0])


@settings(max_examples=250)
@given(
    data=st.data(), columns=COLUMNS, memory=MEMORY, size=st.integers(1, 400), shuffle=st.booleans()
)
def test_an_epoch_holds_every_row_once(stores, data, columns, memory, size, shuffle):
    store, ids = draw_view(data, stores)
    options = {"shuffle": shuffle, "seed": 3, "memory": memory}
    options["bucket"] = "clip" in columns and data.draw(st.booleans())
    batches = store.select(columns).batches(size, **options)
    assert len(batches) == -(-len(ids) // size)
    batches = list(batches)
    sizes = [len(batch["id"]) for batch in batches]
    assert sizes == [size] * (len(ids) // size) + [len(ids) % size] * bool(len(ids) % size)
    for batch in batches:
        assert_aligned(batch, columns)
    seen = np.concatenate([ids[:0], *(batch["id"] for batch in batches)])
    if shuffle or options["bucket"]:
        seen, ids = np.sort(seen), np.sort(ids)
    assert_same(seen, ids)


@settings(max_examples=60)
@given(data=st.data(), memory=MEMORY, shuffle=st.booleans(), size=st.integers(1, 99))
def test_dask_and_every_batch_size_share_one_order(stores, data, memory, shuffle, size):
    store, ids = draw_view(data, stores)
    options = {"shuffle": shuffle, "seed": 5, "epoch": 2, "memory": memory}
    x, lazy_ids = store.to_dask("x", "id", **options)
    assert x.chunks[0] == lazy_ids.chunks[0]
    order = lazy_ids.compute(scheduler="sync")
    assert_aligned({"x": x.compute(scheduler="sync"), "id": order}, ["x", "id"])
    assert_same(np.sort(order), np.sort(ids))
    batches = store.select("x", "id").batches(size, drop_last=True, **options)
    seen = np.concatenate([ids[:0], *(batch["id"] for batch in batches)])
    assert_same(seen, order[: len(ids) - len(ids) % size])


def test_indices_count_stored_rows_end_to_end(stores):
    (a, _), _, (b, _), *_ = stores
    assert_same(a.take([9, 2, 9]).take([1, 2]).indices, [2, 9])
    assert_same(fst.concat([a.take([5]), b.take([1, 0]), a.take([6])]).indices, [5, 301, 300, 476])


def test_a_view_keeps_no_reference_to_its_index(stores):
    index = np.array([3, 1, 2])
    view = stores[0][0].take(index)
    index[:] = 0
    view.indices[:] = 0
    assert_same(view["id"][:], [3, 1, 2])


def test_views_longer_than_one_block(path, rng):
    count = 700_001
    store = fst.write(path, {"id": np.arange(count, dtype="i4")}, chunk_size="1MB")
    first, second = rng.random(count) < 0.8, rng.random(count) < 0.5
    view, ids = store.filter(first), np.flatnonzero(first)
    assert len(pickle.dumps(store)) < 2048
    assert len(pickle.dumps(view)) < 2048 + count / 8
    view, ids = view.filter(second[: len(ids)]), ids[second[: len(ids)]]
    assert_same(view.take(slice(5, None, 3)).indices, ids[5::3])
    assert_same(fst.concat([view, view])["id"][:], np.tile(ids, 2))
    picks = rng.integers(0, len(ids), 500)
    assert_same(view["id"][picks], ids[picks])


def test_bad_views_are_refused(stores, path):
    store = stores[0][0]
    for call, message in [
        (lambda: store.take([300]), "out of range"),
        (lambda: store.take([-301]), "out of range"),
        (lambda: store.take(np.ones(300, bool)), "use filter"),
        (lambda: store.take([[1]]), "flat list"),
        (lambda: store.filter(np.ones(299, bool)), "300 rows"),
        (lambda: store.filter(np.ones(300, int)), "use take"),
    ]:
        with pytest.raises(IndexError, match=message):
            call()
    with pytest.raises(fst.SchemaError, match="same columns"):
        fst.concat([store, store.select("x")])
    with pytest.raises(fst.SchemaError, match=r"float32.*float64"):
        fst.concat([store.select("x"), fst.write(path, np.ones((2, 8)))])
    for stores_ in ([], store, ["a.zarr"]):
        with pytest.raises(fst.FeatureStoreError):
            fst.concat(stores_)


def test_a_view_is_no_index(path):
    store = fst.write(path, np.arange(5))
    with pytest.raises(fst.FeatureStoreError, match=r"view\.indices"):
        store.take(store.take([1, 2]))
