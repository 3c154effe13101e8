"""A row keeps its part and its views while its store grows, loses rows and is corrected."""

import pickle
import shutil
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import plain_split

import featurestore as fst
from featurestore._plan.rounding import round_at_random
from featurestore._storage.swap import Swap

THREE = [0.7, 0.2, 0.1]
BOTH = {"stratify": "y", "groups": "g"}
WAYS = [{}, {"stratify": "y"}, {"groups": "g"}, BOTH]


def rows(start, stop):
    ids = np.arange(start, stop)
    # Later rows bring a class and groups that sort first, and more rows of old groups.
    y = np.array(["cat", "dog", "ant"])[ids * 7 % (2 if start == 0 else 3)]
    groups = np.where(ids % 2, ids % 101, 5000 - ids // 20).astype(str)
    return {"id": ids, "y": y, "g": groups}


@pytest.fixture
def store(path):
    return fst.write(path, rows(0, 2000))


def parts_of(store, fractions=THREE, column="id", **way):
    parts = store.split(fractions, **way)
    return {key: n for n, part in enumerate(parts) for key in part[column][:].tolist()}


def moved(before, after):
    return sum(after.get(key, part) != part for key, part in before.items())


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_appending_moves_no_row(store, path, way):
    before = parts_of(store, **way)
    for start, stop in ((2000, 2700), (2700, 2701), (2701, 2900)):
        store = fst.write(path, rows(start, stop), mode="a")
        after = parts_of(store, **way)
        assert not moved(before, after)
        before = after
    np.testing.assert_allclose(np.bincount(list(before.values())) / 2900, THREE, atol=0.04)
    if "groups" in way:
        assert sum(len(part["g"].unique()) for part in store.split(THREE, **way)) == len(
            store["g"].unique()
        )


def test_deleting_moves_no_row_of_a_plain_split_or_fold(store, path, rng):
    store = fst.write(path, rows(2000, 2700), mode="a")
    expected = plain_split([range(2000), range(2000, 2700)], THREE)
    folds = [set(val["id"][:]) for _, val in store.folds(4)]
    for chosen in ([0], rng.random(2699) < 0.3, slice(1500, None)):
        store = fst.delete(path, chosen)
        left = store["id"][:]
        assert parts_of(store) == {i: expected[i] for i in left}
        assert [set(val["id"][:]) for _, val in store.folds(4)] == [f & set(left) for f in folds]


def test_deleting_moves_at_most_a_row_or_group_at_each_cut(store, path, rng):
    for row in rng.integers(0, 1900, 5):
        classes, groups = parts_of(store, stratify="y"), parts_of(store, column="g", groups="g")
        store = fst.delete(path, [row])
        assert moved(classes, parts_of(store, stratify="y")) <= 2 * 2
        assert moved(groups, parts_of(store, column="g", groups="g")) <= 2


@pytest.mark.parametrize("deleted", [0, 0.5])
def test_filtering_out_a_row_moves_at_most_one_at_each_cut(store, path, rng, deleted):
    store = fst.delete(path, rng.random(2000) < deleted)
    before = parts_of(store)
    for row in rng.integers(0, len(store), 10):
        assert moved(before, parts_of(store.filter(np.arange(len(store)) != row))) <= 2
    assert parts_of(store.take(rng.permutation(len(store)))) == before
    assert [len(part) for part in store.take(slice(10)).split(THREE)] == [7, 2, 1]
    assert [len(part) for part in store.split([len(store) - 7, 7])] == [len(store) - 7, 7]


@pytest.mark.parametrize("way", [{}, {"stratify": "y"}, {"groups": "id"}], ids=str)
def test_generations_of_one_row_fall_at_random_also_in_a_nested_split(store, way):
    one = store._view.snapshots[0].history
    history = type(one)()
    for count in range(1, 2001):
        history = history.extended(count, count, ends=True)
    object.__setattr__(store._view.snapshots[0], "history", history)
    train, test = store.split([0.8, 0.2], **way)
    assert len(test) == pytest.approx(400, abs=60)
    assert len(set(np.diff(test["id"][:]))) > 10
    assert len(train.split([0.9, 0.1], **way)[1]) == pytest.approx(160, abs=40)


@settings(max_examples=100)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=15),
    weights=st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any),
)
def test_random_rounding_is_within_a_row(sizes, weights):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    table, exact = np.array(round_at_random(sizes, shares, "0")), np.outer(sizes, shares)
    assert table.sum(1).tolist() == sizes
    assert (abs(table - exact) < 1).all() and (abs(table.sum(0) - exact.sum(0)) < 1).all()


def test_random_rounding_is_unbiased():
    sizes, shares = [1, 3, 7], [Fraction(n, 10) for n in (7, 2, 1)]
    mean = np.mean([round_at_random(sizes, shares, str(seed)) for seed in range(2000)], axis=0)
    np.testing.assert_allclose(mean, np.outer(sizes, THREE), atol=0.04)


def test_a_resumed_run_is_one_write_and_an_idle_one_reopens_nothing(store, path, tmp_path):
    with pytest.raises(KeyboardInterrupt), fst.writer(other := tmp_path / "b") as writer:
        writer.append(rows(0, 700))
        raise KeyboardInterrupt
    assert parts_of(fst.write(other, rows(700, 2000), mode="a")) == parts_of(store)
    with pytest.raises(KeyboardInterrupt), fst.writer(path, mode="a"):
        raise KeyboardInterrupt
    assert not moved(parts_of(store), parts_of(fst.write(path, rows(2000, 2700), mode="a")))


def test_a_keyed_part_splits_again(store, tmp_path):
    train, _ = store.split([0.8, 0.2], key="id")
    assert len(train.split([0.9, 0.1], key="id")[1]) == pytest.approx(160, abs=40)
    copy = fst.write(tmp_path / "train", train)
    with pytest.raises(ValueError, match=r"chance cannot explain.*another seed"):
        copy.split([0.9, 0.1], key="id")
    assert len(copy.split([0.9, 0.1], key="id", seed=1)[1]) == pytest.approx(160, abs=40)
    assert sorted(map(len, store.split([0.5, 0.5], key="y"))) in ([0, 2000], [1000, 1000])


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_whole_store_keeps_its_splits_in_a_tag_and_a_rewritten_copy(store, path, tmp_path, way):
    fst.write(path, rows(2000, 2700), mode="a")
    store = fst.delete(path, [0, 5, 2100])
    expected = parts_of(store, **way)
    fst.tag(path, "v1")
    columns = {"id": store["id"].to_dask() * 1, "y": store["y"], "g": store["g"]}
    for copy in (
        fst.open(path, tag="v1"),
        fst.write(tmp_path / "a", store, compression="small"),
        fst.write(tmp_path / "b", path),
        fst.write(tmp_path / "c", columns),
        fst.write(f"memory://{tmp_path.name}", store),
    ):
        assert parts_of(copy, **way) == expected


@pytest.mark.parametrize("way", WAYS[:3], ids=str)
def test_the_parts_of_a_glob_are_generations(tmp_path, way):
    for number in range(3):
        fst.write(tmp_path / f"{number}.zarr", rows(500 * number, 500 * number + 500))
    before = parts_of(glob := fst.open(tmp_path / "*.zarr"), **way)
    assert parts_of(fst.write(tmp_path / "all", glob), **way) == before
    assert [before[i] for i in range(500)] != [before[i] for i in range(500, 1000)]
    fst.write(tmp_path / "3.zarr", rows(1500, 1600))
    fst.write(tmp_path / ("2.zarr" if "groups" in way else "0.zarr"), rows(1600, 1700), mode="a")
    assert not moved(before, parts_of(fst.open(tmp_path / "*.zarr"), **way))


def test_every_fold_gets_a_group_when_each_write_is_one(tmp_path):
    parts = [fst.write(tmp_path / str(n), {"g": [n] * 5, "y": [0, 1, 0, 1, 1]}) for n in range(7)]
    for way in ({"groups": "g"}, BOTH):
        assert all(len(val) for _, val in fst.concat(parts).folds(5, **way))
    assert [len(val) for _, val in fst.concat(parts).folds(35)] == [1] * 35
    with pytest.raises(ValueError, match="would be empty"):
        fst.concat(parts).folds(34)


def documents(start, stop):
    return {
        "t": [[100 * n + k for k in range(n % 7)] for n in range(start, stop)],
        "id": range(start, stop),
    }


def test_an_exploded_view_is_split_by_row(path):
    tokens = fst.write(path, documents(1, 300), ragged="t").explode()
    before, by_item = parts_of(tokens), parts_of(tokens, column="t", groups=False)
    assert sum(len(part["id"].unique()) for part in tokens.select("id").split(THREE)) == len(before)
    assert parts_of(tokens, groups="row") == before
    assert len(tokens.split([0.5, 0.5], groups=False)[0]["id"].unique()) > 0.7 * len(before)
    tokens = fst.write(path, documents(300, 400), mode="a").explode()
    assert not moved(before, parts_of(tokens))
    assert not moved(by_item, parts_of(tokens, column="t", groups=False))
    keyed = parts_of(tokens, key="row")
    tokens = fst.delete(path, [0]).explode()
    assert moved(before, parts_of(tokens)) <= 2
    assert not moved(keyed, parts_of(tokens, key="row"))


def test_refresh_gives_the_same_rows(store, path, rng):
    order = rng.integers(0, 2000, 50)
    views = {
        "val": store.split([0.8, 0.2])[1],
        "taken": store.take(order).select("id"),
        "kept": store.filter(np.ones(2000, bool)),
        "joined": fst.concat([store.take([9, 3]), store.take(slice(5))]),
    }
    ids = {name: view["id"][:] for name, view in views.items()}
    fst.delete(path, gone := [3, int(order[0]), int(ids["val"][1])])
    fst.write(path, rows(2000, 2100), mode="a")
    now = fst.add_columns(path, {"z": fst.open(path)["id"][:] * 2})
    for name, view in views.items():
        fresh = pickle.loads(pickle.dumps(view)).refresh()
        assert fresh["id"][:].tolist() == [i for i in ids[name] if i not in gone]
        assert fresh.columns == (("id",) if name == "taken" else now.columns)
    assert (len(store.refresh()), store.select("y").refresh().columns) == (len(now), ("y",))
    with pytest.raises(KeyError, match=r"has changed.*refresh"):
        store["z"]

    fst.write(path, rows(0, 10), mode="w")
    assert len(store.refresh()) == 10
    with pytest.raises(fst.StaleStoreError, match="replaced"):
        views["val"].refresh()


def test_refresh_of_items(path):
    store = fst.write(path, documents(1, 60), ragged="t")
    tokens = store.explode()
    views = [
        tokens.split([0.5, 0.5])[1],
        tokens.filter(tokens["position"] > 1),
        tokens.take([40, 2, 2, 7]),
        store.take([9, 2, 4, 9]).explode().take(slice(1, -1)),
    ]
    items = [view["t"][:] for view in views]
    fst.delete(path, [1, 4, 30])
    now = fst.write(path, documents(60, 70), mode="a")
    for view, old in zip(views, items, strict=True):
        fresh = pickle.loads(pickle.dumps(view.refresh()))
        assert fresh["t"][:].tolist() == [t for t in old if t // 100 not in (2, 5, 31)]
    assert len(tokens.refresh()) == len(now.explode())
    fst.update(path, {"t": [[1]]}, rows=[1])
    with pytest.raises(fst.StaleStoreError, match="changed in length"):
        views[1].refresh()


def test_rows_after_a_restore_are_not_taken_for_those_before(store, path):
    fst.tag(path, "v1")
    newest = fst.write(path, rows(2000, 2100), mode="a").take(slice(1990, None))
    fst.restore(path, "v1")
    fst.write(path, rows(3000, 3100), mode="a")
    assert newest.refresh()["id"][:].tolist() == list(range(1990, 2000))


def test_indices_are_refused_once_their_rows_have_moved(store, path):
    early, late = store.take([10, 20]), store.take([1500])
    fst.write(path, rows(2000, 2100), mode="a")
    fst.update(path, {"y": ["owl"]}, rows=late.indices)
    fst.delete(path, [1000])
    assert early.indices.tolist() == [10, 20]
    fst.delete(path, [20])
    for view in (early, late):
        with pytest.raises(fst.StaleStoreError, match="rows have moved"):
            view.indices  # noqa: B018
    assert late.refresh().indices.tolist() == [1498]


def test_a_changed_store_is_stale_and_not_damaged(store, path):
    fst.update(path, {"y": ["owl"]}, rows=[3])
    for read in (lambda: next(store.batches(8)), store.verify, store["y"].to_dask().compute):
        with pytest.raises(fst.StaleStoreError, match=r"has changed.*refresh.*fst\.tag"):
            read()
    assert store.refresh()["y"][3] == "owl"


@pytest.mark.damages_store
def test_damage_after_an_append_is_not_called_a_change(store, path):
    fst.write(path, rows(2000, 2100), mode="a")
    (path / "y/c/0").write_bytes(b"")
    with pytest.raises(fst.CorruptStoreError) as caught:
        next(store.batches(8))
    assert not isinstance(caught.value, fst.StaleStoreError)


def test_a_store_opened_during_a_swap_reads_before_and_after_it(store, path, tmp_path):
    fst.write(tmp_path / "new", rows(0, 5))
    shutil.move(tmp_path / "new", (swap := Swap(str(path))).successor)
    open(f"{swap.successor}/.fst-finished", "w").close()
    opened = fst.open(path)
    assert next(opened.batches(8))["id"].tolist() == [0, 1, 2, 3, 4]
    swap.settle()
    assert next(pickle.loads(pickle.dumps(opened)).batches(8))["id"].tolist() == [0, 1, 2, 3, 4]


def test_a_reader_that_opens_in_a_loop_beside_updates(store, path):
    def update():
        for number in range(20):
            fst.update(path, {"y": [str(number)]}, rows=[0])

    (writer := threading.Thread(target=update)).start()
    opened = []
    while writer.is_alive():
        opened.append(fst.open(path))
    assert all(next(each.select("id").batches(4))["id"][3] == 3 for each in opened[-300:])
    assert {each._view.location for each in opened} == {str(path)}
