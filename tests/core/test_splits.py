import hashlib
import itertools
import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same, splitmix
from sklearn.model_selection import StratifiedGroupKFold

import featurestore as fst
from featurestore._plan import splits

WEIGHTS = st.lists(st.integers(0, 12), min_size=1, max_size=7).filter(any)


def shares_of(weights):
    return [Fraction(weight, sum(weights)) for weight in weights]


def joined(blocks):
    return np.concatenate([np.empty(0, int), *blocks]).astype(int)


@settings(max_examples=60)
@given(rows=st.integers(0, 3000), weights=WEIGHTS, seed=st.integers(0, 2**70))
def test_a_random_split_cuts_the_rows_in_hash_order(rows, weights, seed):
    parts = joined(splits.random_parts(splits.Cohort(rows), shares_of(weights), seed))
    by_hash = sorted(range(rows), key=lambda row: splitmix(row, f"split/{seed}"))
    assert (np.diff(parts[by_hash]) >= 0).all()
    for part, share in enumerate(shares_of(weights)):
        assert abs(int((parts == part).sum()) - share * rows) < 1


@settings(max_examples=400)
@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=25), weights=WEIGHTS)
def test_stratified_parts_and_each_class_in_them_are_within_a_row(sizes, weights):
    codes = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    parts = joined(splits.stratified_parts(codes, shares_of(weights), 0))
    for part, share in enumerate(shares_of(weights)):
        counts = np.bincount(codes[parts == part], minlength=len(sizes)).tolist()
        assert abs(sum(counts) - share * len(codes)) < 1
        assert all(abs(count - share * size) < 1 for count, size in zip(counts, sizes, strict=True))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    ids = np.arange(1000)
    data = {
        "id": ids,
        "name": [f"n{i}" for i in ids],
        "y": np.array(["cat", "dog", "eel"])[(ids > 700).astype(int) + (ids > 960)],
        "speaker": ids % 97,
        "x": np.ones((1000, 2)),
    }
    return fst.write(tmp_path_factory.mktemp("splits") / "store.zarr", data)


WAYS = [{}, {"stratify": "y"}, {"groups": "speaker"}, {"key": "id"}, {"key": "name"}]


BOTH = {"stratify": "y", "groups": "speaker"}


@pytest.mark.parametrize("way", [*WAYS, BOTH], ids=str)
def test_parts_cover_the_view_once_and_keep_its_order(store, rng, way):
    ids = rng.permutation(1000)[:900]
    view, place = store.take(ids), dict(zip(ids, itertools.count()))
    parts = view.split([0.6, 0.3, 0.1], **way)
    assert sorted(np.concatenate([part["id"][:] for part in parts])) == sorted(ids)
    for part, share in zip(parts, [0.6, 0.3, 0.1], strict=True):
        assert (np.diff([place[i] for i in part.indices]) > 0).all()
        assert abs(len(part) / 900 - share) < 0.05
    assert_same(view.split([0.6, 0.3, 0.1], memory="4KB", **way)[1].indices, parts[1].indices)
    assert set(view.split([0.6, 0.3, 0.1], seed=1, **way)[1].indices) != set(parts[1].indices)


@pytest.mark.parametrize("way", [*WAYS, BOTH], ids=str)
@pytest.mark.parametrize("rows", [1000, 997])
def test_folds(store, way, rows):
    pairs = store.take(range(rows)).folds(5, **way)
    assert sorted(np.concatenate([val.indices for _, val in pairs])) == list(range(rows))
    for train, val in pairs:
        assert sorted([*train.indices, *val.indices]) == list(range(rows))


def test_membership_never_changes(store):
    """These digests are a promise to users. A change that alters one is a bug."""
    found = []
    for way in WAYS:
        parts = [*store.split([0.8, 0.1, 0.1], **way), *(val for _, val in store.folds(3, **way))]
        text = repr([part.indices.tolist() for part in parts])
        found.append(hashlib.sha256(text.encode()).hexdigest()[:12])
    assert found == ["b881e6d28837", "00d9eac3a779", "07d29620ea13", "c786e44a4b4d", "dda220873cb4"]


def test_stratified_parts_share_each_class(store):
    train, val = store.split([0.8, 0.2], stratify="y")
    assert np.unique(val["y"][:], return_counts=True)[1].tolist() == [140, 52, 8]
    assert len(train) == 800


def test_a_group_stays_on_one_side(store, path):
    parts = store.split([0.5, 0.3, 0.2], groups="speaker")
    assert sum(len(part["speaker"].unique()) for part in parts) == 97
    lopsided = fst.write(path, {"g": [0] * 98 + [1, 2]})
    for seed in range(6):
        assert all(map(len, lopsided.split([0.9, 0.05, 0.05], groups="g", seed=seed)))
    with pytest.raises(ValueError, match="only 3 groups"):
        lopsided.folds(4, groups="g")


def test_stratified_groups_never_change(store):
    parts = [*store.split([0.8, 0.1, 0.1], **BOTH), *(val for _, val in store.folds(3, **BOTH))]
    text = repr([part.indices.tolist() for part in parts])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == "b8eca6a65f11"


@pytest.mark.parametrize("purity", [0, 0.8, 1])
@pytest.mark.parametrize(("groups", "classes"), [(30, 2), (200, 10), (1000, 200)])
def test_stratified_groups_are_as_even_as_sklearns(path, rng, purity, groups, classes):
    speaker = np.repeat(np.arange(groups), rng.geometric(0.05, groups))
    y = (rng.random((2, len(speaker))) ** 2 * classes).astype(int)
    y = np.where(rng.random(len(speaker)) < purity, y[0][speaker], y[1])
    y = np.unique(y, return_inverse=True)[1]
    store = fst.write(path, {"y": y, "speaker": speaker})

    def unevenness(parts):
        counts = np.array([np.bincount(y[part], minlength=y.max() + 1) for part in parts])
        return (counts / np.bincount(y)).std(0).mean()

    ours = [val.indices for _, val in store.folds(5, **BOTH)]
    assert sum(len(set(speaker[part])) for part in ours) == groups
    with warnings.catch_warnings(action="ignore"):
        theirs = [val for _, val in StratifiedGroupKFold(5).split(y, y, speaker)]
    assert unevenness(ours) < 1.25 * unevenness(theirs) + 0.1 / groups
    sizes = [len(part) / len(y) for part in store.split([0.8, 0, 0.2], **BOTH)]
    np.testing.assert_allclose(sizes, [0.8, 0, 0.2], atol=0.02)


def test_every_part_gets_a_group_and_rare_classes_do_not_overfill_one(path):
    store = fst.write(path, {"y": np.arange(300) // 3, "speaker": np.arange(300) // 3})
    assert [len(part) for part in store.take(range(9)).split([0.9, 0.05, 0.05], **BOTH)] == [3] * 3
    assert len(store.split([0.8, 0.2], **BOTH)[1]) == pytest.approx(60, abs=3)
    assert [len(part) for part in store.take([]).split([0.5, 0.5], **BOTH)] == [0, 0]
    with pytest.raises(ValueError, match="only 3 groups"):
        store.take(range(9)).folds(4, **BOTH)


@pytest.mark.parametrize("key", ["id", "name"])
def test_appending_moves_no_row_of_a_keyed_split(store, key):
    before = store.take(slice(599, None, -1)).split([0.7, 0.3], key=key)
    for old, new in zip(before, store.split([0.7, 0.3], key=key), strict=True):
        assert sorted(old.indices) == [i for i in new.indices if i < 600]


def test_a_split_longer_than_one_block(path):
    store = fst.write(path, {"id": np.arange(600_001, dtype="i4")}, chunk_size="1MB")
    parts = store.split([0.8, 0.1, 0.1])
    assert [len(part) for part in parts] == [480_001, 60_000, 60_000]
    keyed = store.split([0.5, 0.5], key="id")[0].indices
    assert_same(
        store.take(slice(500_000, None)).split([0.5, 0.5], key="id")[0].indices,
        keyed[keyed >= 500_000],
    )


def test_row_counts_and_thirds(store):
    assert [len(part) for part in store.split([990, 0, 10])] == [990, 0, 10]
    assert [len(part) for part in store.split([1 / 3] * 3)] == [333, 334, 333]


def test_bad_splits_are_refused(store):
    for fractions in ([0.5, 0.4], [80, 20], [1.5, -0.5], [], 0.8, [np.nan, 1], "ab"):
        with pytest.raises(ValueError, match="sum to 1"):
            store.split(fractions)
    for options, message in [
        ({"stratify": "y", "key": "id"}, "at most one"),
        ({"stratify": "x"}, "one value in each row"),
        ({"stratify": "label"}, "no column 'label'"),
    ]:
        with pytest.raises(fst.FeatureStoreError, match=message):
            store.split([0.5, 0.5], **options)
    for k in (1, 1001):
        with pytest.raises(fst.FeatureStoreError):
            store.folds(k)
