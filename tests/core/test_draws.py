"""`draw` and `crop`. Each item holds its own row and place, so a batch shows what was chosen."""

import itertools
from collections import Counter

import h5py
import numpy as np
import pytest
from oracles import assert_same, peak_of
from scipy.stats import chisquare

import featurestore as fst
from featurestore._plan import draws
from featurestore._plan.hashing import mix

MB = 1 << 20
LENGTHS = np.arange(60) * 7 % 41
OPTIONS = ["draw", "crop"]


def items(row, length, width=2):
    values = np.full((length, width), row, "f4")
    values[:, 1] = np.arange(length)
    return values


@pytest.fixture
def path(tmp_path_factory):
    """Not under `tmp_path`, whose stores are read again by zarr, which is slow on tiny chunks."""
    return tmp_path_factory.mktemp("draws") / "store.zarr"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("draws") / "store.zarr"
    data = {
        "x": [items(*pair) for pair in enumerate(LENGTHS)],
        "words": [[f"{row}/{n}" for n in range(length)] for row, length in enumerate(LENGTHS)],
        "fixed": np.stack([items(row, 12, 40) for row in range(len(LENGTHS))]),
        "i": np.arange(len(LENGTHS)),
        "rare": np.arange(len(LENGTHS)) == 5,
    }
    return fst.write(path, data, ragged=["x", "words"], chunk_size=64)


def bags(view, size=7, column="x", **options):
    """Return the row and the places of the items in each bag of an epoch, sorted."""
    chosen = []
    for batch in view.select(column, "i").batches(size, **options):
        for row, bag in zip(batch["i"].tolist(), batch[column], strict=True):
            assert (bag[:, 0] == row).all()
            chosen.append((row, tuple(bag[:, 1].astype(int).tolist())))
    return sorted(chosen)


@pytest.mark.parametrize("count", [1, 9, 10**30])
@pytest.mark.parametrize("column", ["x", "fixed"])
@pytest.mark.parametrize("option", OPTIONS)
def test_a_bag_has_distinct_items_in_order(store, each_decoder, option, column, count):
    chosen = bags(store, column=column, shuffle=True, **{option: {column: count}})
    assert [row for row, _ in chosen] == list(range(len(store)))
    for row, places in chosen:
        length = int(LENGTHS[row]) if column == "x" else 12
        assert len(places) == min(count, length)
        assert list(places) == sorted(set(places) & set(range(length)))
        assert option == "draw" or set(np.diff(places)) <= {1}


@pytest.mark.parametrize("column", ["x", "fixed"])
@pytest.mark.parametrize("option", OPTIONS)
def test_only_the_seed_epoch_and_row_decide(store, option, column):
    options = {option: {column: 5}, "column": column, "seed": 3}
    expected = bags(store, **options)
    for size, memory, shuffle in [(1, "1KB", True), (16, "20KB", True), (9, "9KB", False)]:
        assert bags(store, size, memory=memory, shuffle=shuffle, **options) == expected
    assert bags(store.take(slice(None, None, -2)), **options) == expected[1::2]
    assert bags(store, epoch=1, **options) != expected
    assert bags(store, **options | {"seed": 4}) != expected
    assert bags(store, **options | {"seed": None}) != bags(store, **options | {"seed": None})


def test_the_choice_is_pinned(store):
    assert bags(store, draw={"x": 4}, seed=0)[5] == (5, (3, 9, 13, 22))
    assert bags(store, crop={"x": 2}, seed=0)[5] == (5, (26, 27))


@pytest.mark.parametrize(("length", "count"), [(5, 1), (6, 3), (9, 8), (40, 2)])
@pytest.mark.parametrize("option", OPTIONS)
def test_every_choice_is_equally_likely(path, option, length, count):
    store = fst.write(path, {"x": np.tile(np.arange(length), (8000, 1))}, ragged="x")
    (batch,) = store.batches(len(store), seed=0, pad=0, **{option: {"x": count}})
    seen = Counter(map(tuple, batch["x"].tolist()))
    possible = set(itertools.combinations(range(length), count))
    assert set(seen) == {p for p in possible if option == "draw" or p[-1] - p[0] == count - 1}
    assert chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize("length", [201, 260, 10**12])
def test_the_sample_is_floyds(length):
    keys = mix(np.arange(20), np.uint64(1))
    for key, sample in zip(keys, draws._sample(keys, np.full(20, length), 200), strict=True):
        expected = set()
        for limit, number in enumerate(mix(np.arange(200), key).tolist(), length - 200):
            pick = number % (limit + 1)
            expected.add(limit if pick in expected else pick)
        assert sample.tolist() == sorted(expected)


@pytest.mark.parametrize("option", OPTIONS)
def test_columns_in_a_tuple_go_in_step_and_others_do_not(store, option):
    def places(counts):
        batch = next(store.batches(60, shuffle=True, seed=1, **{option: counts}))
        return [
            [[f"{row:.0f}/{place:.0f}" for row, place in bag] for bag in batch["x"]],
            [bag.tolist() for bag in batch["words"]],
        ]

    x, words = places({("x", "words"): 4})
    assert x == words == places({"x": 4})[0] == places({("words", "x"): 4})[1]
    x, words = places({"x": 4, "words": 4})
    assert x != words


def test_a_fixed_and_a_ragged_column_go_in_step_if_their_lengths_agree(store):
    options = {"draw": {("x", "fixed"): 3}, "pad": 0.0}
    with pytest.raises(fst.SchemaError, match="row 0 has 12 items in 'fixed', but 0 in 'x'"):
        store.select("x", "fixed").batches(4, **options)
    batch = next(store.select("x", "fixed").filter(LENGTHS == 12).batches(4, **options))
    assert_same(batch["x"], batch["fixed"][..., :2])


@pytest.mark.parametrize("repeats", [{"balance": "rare"}, {"weights": np.arange(60) == 5}, {}])
def test_a_row_that_comes_again_gets_another_bag(store, repeats):
    view, options = store if repeats else store.take([5] * 30), {"draw": {"x": 9}, "seed": 0}

    def of_rare_row(memory):
        batches = view.batches(8, memory=memory, **repeats, **options)
        return sorted(
            tuple(x[:, 1])
            for b in batches
            for x, rare in zip(b["x"], b["rare"], strict=True)
            if rare
        )

    chosen = of_rare_row("1MB")
    assert len(set(chosen)) == len(chosen) >= 30
    assert of_rare_row("100KB") == chosen


def test_padding_and_buckets_follow_the_draw(store):
    view, options = store.select("x", "i"), {"draw": {"x": 9}, "seed": 0}
    expected = dict(bags(store, **options))
    for batch in view.batches(8, pad=-1.0, max_length=6, **options):
        assert_same(batch["x_lengths"], np.minimum(LENGTHS[batch["i"]], 6))
        for row, x in zip(batch["i"], batch["x"][..., 1].tolist(), strict=True):
            assert x == [*expected[row][:6], *[-1] * 6][: len(x)]
    order = np.concatenate([batch["i"] for batch in view.batches(6, bucket=True, **options)])
    assert_same(order, np.argsort(np.minimum(LENGTHS, 9), kind="stable"))


def test_parts_and_precisions_give_the_stored_items(tmp_path, rng):
    rows = np.maximum(rng.normal(size=(9, 30, 64)), 0).astype("f4")
    data = {"x": rows, "fixed": rows, "place": np.tile(np.arange(30), (9, 1))}
    for number, options in enumerate([{"compression": "packed"}, {"precision": {"x": "int8"}}]):
        fst.write(tmp_path / f"{number}.zarr", data, ragged="x", **options)
    view = fst.open(f"{tmp_path}/*.zarr").take(rng.permutation(18))
    batch = next(view.batches(18, draw={("x", "fixed", "place"): 7}))
    for name in ("x", "fixed"):
        for bag, whole, places in zip(batch[name], view[name][:], batch["place"], strict=True):
            assert_same(bag, whole[places])


@pytest.mark.parametrize("option", OPTIONS)
def test_only_the_chunks_of_the_chosen_items_are_read(path, option):
    store = fst.write(
        path, {"x": [items(7, 500)], "i": [7]}, ragged="x", chunk_size=8, compression="none"
    )
    options = {option: {"x": 20}, "seed": 0}
    ((_, places),) = bags(store, **options)
    (shard,) = (file for file in (path / "x" / "c").rglob("*") if file.is_file())
    data = bytearray(shard.read_bytes())

    def damage(place):
        data[data.index(items(7, 500)[place].tobytes()) + 3] ^= 1

    for place in set(range(500)) - set(places):
        damage(place)
    shard.write_bytes(data)
    assert bags(store, **options) == [(7, places)]
    damage(places[3])
    shard.write_bytes(data)
    with pytest.raises(fst.CorruptStoreError, match="rows 0:1"):
        bags(store, **options)


@pytest.mark.parametrize("ragged", [[], ["x"]])
def test_plans_count_the_drawn_size(path, ragged):
    rows = np.zeros((48, 256, 256), "f4")
    store = fst.write(path, {"x": rows, "i": np.arange(48)}, ragged=ragged, compression="none")
    small = fst.write(
        f"{path}2", {"x": rows[:, :4], "i": np.arange(48)}, ragged=ragged, chunk_size="4KB"
    )
    options, order = {"shuffle": True, "seed": 0, "memory": "2MB"}, []
    batches = store.batches(48, draw={"x": 4}, **options)
    assert peak_of(lambda: order.extend(batch["i"] for batch in batches)) < 2 * MB
    assert_same(order, [batch["i"] for batch in small.batches(48, **options)])


@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"max_length": 3}, {"draw": {"x": 9}}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_long_rows_are_read_by_batch_in_the_order_of_windows(store, monkeypatch, shuffle, options):
    def epoch():
        batches = store.select("x", "i").batches(
            7, shuffle=shuffle, seed=0, memory="9KB", pad=0, **options
        )
        return [(batch["i"].tolist(), batch["x"].tolist()) for batch in batches]

    expected = epoch()
    monkeypatch.setattr("featurestore._read.stream._LONG_ROW_BYTES", 1)
    assert epoch() == expected


def test_large_fixed_rows_get_advice_that_works(path):
    store = fst.write(path, {"x": items(0, 3000, 1024)[None], "i": [0]})
    with pytest.warns(UserWarning, match=r"fst.write\(new_path, store, ragged='x'\)"):
        expected = bags(store, draw={"x": 8}, seed=0)
    assert bags(fst.write(f"{path}2", store, ragged="x"), draw={"x": 8}, seed=0) == expected
    np.savez(file := f"{path}.npz", x=store["x"][:], i=[0])
    with pytest.warns(UserWarning, match="pass ragged='x' to fst.open"):
        assert bags(fst.open(file), draw={"x": 8}, seed=0) == expected
    assert bags(fst.open(file, ragged="x"), draw={"x": 8}, seed=0) == expected


@pytest.mark.parametrize("chunks", [None, (3, 2)])
def test_files_in_place_give_the_bags_of_a_store(tmp_path, each_decoder, chunks):
    rows = [items(*pair) for pair in enumerate([30, 4, 17])]
    for number, row in enumerate(rows):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=row, chunks=chunks)
    files = fst.open(fst.files(f"{tmp_path}/*.h5", stack=True))
    store = fst.write(tmp_path / "store.zarr", {"x": rows}, ragged="x")
    for option in OPTIONS:
        options = {option: {"x": 9}, "seed": 0, "pad": 0, "weights": [1, 0, 2]}
        ours, theirs = (next(view.batches(3, **options))["x"] for view in (files, store))
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draw": 512}, "by column"),
        ({"crop": {"nothing": 2}}, "crop names 'nothing'"),
        ({"draw": {(): 2}}, r"names \(\)"),
        ({"draw": {"i": 2}}, "one value a row"),
        ({"draw": {"x": 0}}, "at least 1"),
        ({"draw": {"x": 0.5}}, "whole number"),
        ({"draw": {"x": 2}, "crop": {("x", "words"): 2}}, "'x' more than once"),
        ({"draw": {"fixed": 2}, "sparse": "fixed"}, "sparse flattens"),
    ],
)
def test_bad_options(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        store.batches(4, **options)
