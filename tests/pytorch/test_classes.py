"""A label keeps its code, or the program is told."""

import gc
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import featurestore as fst
from featurestore.torch import Dataset, loader

DAYS = np.array(["2020-01-02", "NaT", "2020-01-01"], "M8[ns]")


@pytest.fixture
def write(tmp_path):
    def write(name, *writes):
        for labels in writes:
            store = fst.write(tmp_path / name, {"y": labels}, mode="a")
        return store

    return write


def codes(batches):
    return [code for (y,) in batches for code in y.tolist()]


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a"],
        [b"b", b"a"],
        [7, -1],
        [True, False],
        np.array([2**63 + 1, 2**63], "u8"),
        np.array([0.3, 0.1], "f4"),
        DAYS[::2],
    ],
)
def test_classes_can_be_given_again(write, labels):
    trained = loader(write("a", labels), 2, encode="y")
    assert trained.classes == {"y": sorted(labels)}
    assert codes(trained) == [1, 0]
    again = Dataset(write("b", labels[:1]), encode=trained.classes)
    assert (again[0][0].item(), again.classes) == (1, trained.classes)


@pytest.mark.parametrize("given", [list, np.array, torch.tensor, iter])
def test_given_classes_keep_their_order(write, rng, given):
    masks = rng.choice([3, 5, 9], (4, 30, 30)).astype("u1")
    store, classes = write("a", masks), [9, 300, 3, 5]
    dataset = Dataset(store, encode={"y": given(classes)})
    assert json.dumps(dataset.classes) == '{"y": [9, 300, 3, 5]}'
    np.testing.assert_array_equal(np.array(classes)[dataset[:][0]], masks)
    fitting = Dataset(store, encode={"y": given([9, 3, 5])})
    np.testing.assert_array_equal(np.array([9, 3, 5])[fitting[:][0]], masks)
    with pytest.raises(fst.SchemaError, match="label 5 is not one of the classes, 9, 3"):
        Dataset(store, encode={"y": [9, 3]})[0]


def test_an_unknown_label_is_an_error_until_it_is_filtered_out(write):
    store, classes = write("a", ["owl", "ant", "cat"]), ["owl", "cat"]
    with pytest.raises(fst.SchemaError, match=r"'ant' is not .*store\['y'\].isin\(classes\)"):
        codes(loader(store, 2, encode={"y": classes}))
    assert codes(loader(store.filter(store["y"].isin(classes)), 2, encode={"y": classes})) == [0, 1]


@pytest.mark.parametrize("classes", ["ab", {"a", "b"}, {"a": 1, "b": 0}, 2, [["a"]], ["a", "a"]])
def test_classes_must_say_each_code(write, classes):
    with pytest.raises(fst.FeatureStoreError, match="the classes of 'y'"):
        Dataset(write("a", ["a"]), encode={"y": classes})


def test_a_subclass_keeps_classes_of_its_own(write):
    class Digits(Dataset):
        classes = ("zero", "one")

    assert Digits(write("a", [0, 1]), encode="y").classes == ("zero", "one")


def test_a_later_write_that_renumbers_is_refused(write):
    store = write("a", ["cat", "owl"], ["ant"])
    for view in (store, store.take([0])):
        with pytest.raises(fst.SchemaError, match=r"encode=\{'y': \['cat', 'owl', 'ant'\]\}"):
            loader(view, 2, encode="y")
    assert codes(loader(store, 2, encode={"y": ["cat", "owl", "ant"]})) == [0, 1, 2]
    assert codes(loader(store, 2, encode={"y": store["y"].unique()})) == [1, 2, 0]


def test_a_store_is_refused_just_when_a_code_has_changed(write, rng):
    outcomes = set()
    for case in range(12):
        writes = [rng.choice(["", "a", "b", "c"], (2, 1 + case % 2)) for _ in range(3)]
        seen = [sorted(set(np.ravel(writes[:count])) - {""}) for count in (1, 2, 3)]
        store = write(str(case), *writes)
        outcomes.add(steady := all(seen[-1][: len(earlier)] == earlier for earlier in seen))
        if steady:
            assert Dataset(store, encode="y").classes == {"y": seen[-1]}
        else:
            with pytest.raises(fst.SchemaError, match="later write"):
                Dataset(store, encode="y")
    assert outcomes == {True, False}


def test_one_writer_may_go_class_by_class(path):
    with fst.writer(path) as writer:
        for label in ("owl", "cat", "ant"):
            writer.append({"y": [label]})
            writer.commit()
    assert codes(loader(fst.open(path), 2, encode="y")) == [2, 1, 0]


def test_the_parts_of_a_glob_are_writes_but_those_of_concat_are_not(write, tmp_path):
    parts = write("part-0", ["cat", "owl"]), write("part-1", ["ant"])
    for store in (glob := fst.open(tmp_path / "part-*"), glob.refresh()):
        with pytest.raises(fst.SchemaError, match="later write or part"):
            Dataset(store, encode="y")
    both = fst.concat(parts)
    train, test = (loader(both.take(rows), 2, encode="y") for rows in ([0, 1], [2]))
    assert (codes(train), codes(test)) == ([1, 2], [0])
    with pytest.raises(fst.SchemaError, match="later write"):
        Dataset(fst.concat([parts[0], write("grown", ["owl"], ["bee"])]), encode="y")


def test_items_belong_to_the_write_of_their_row(path):
    fst.write(path, {"y": [np.array([5, 3, 1]), np.array([2])]}, ragged="y")
    items = fst.write(path, {"y": [np.array([6, 1])]}, mode="a").explode()
    assert Dataset(items, encode="y").classes == {"y": [1, 2, 3, 5, 6]}
    with pytest.raises(fst.SchemaError, match="added the label 4"):
        Dataset(fst.write(path, {"y": [np.array([4])]}, mode="a").explode(), encode="y")


@pytest.fixture
def stores(write):
    return write("train", ["gnu", "hen", "yak"]), write("test", ["hen", "yak"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_test_store_that_lacks_a_class_is_refused_until_it_is_given_them(stores, workers):
    train, test = (loader(store, 2, encode="y", num_workers=workers) for store in stores)
    for _ in range(2):
        with pytest.raises(fst.SchemaError, match=r"lacks 'gnu'.*encode=train_loader\.classes"):
            codes(test)
    with train, loader(stores[1], 2, encode=train.classes) as cured:
        assert (codes(train), codes(cured)) == ([0, 1, 2], [1, 2])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_that_only_workers_read_is_refused_too(stores, start):
    train, test = (Dataset(store, encode="y") for store in stores)
    with pytest.raises(fst.SchemaError, match="disagree"):
        codes(DataLoader(test, num_workers=1, multiprocessing_context=start))
    assert train.classes != test.classes


def test_only_live_originals_that_found_their_classes_count(stores, write, path):
    train = Dataset(stores[0], encode="y")
    copied, dropped = pickle.loads(pickle.dumps(train)), weakref.ref(train)
    others = [
        Dataset(stores[0], encode=train.classes),
        Dataset(write("overlapping", ["gnu", "hen"]), encode="y"),
        Dataset(fst.write(path, {"z": ["gnu", "hen", "yak"]}), encode="z"),
    ]
    assert others[1][1][0] == train[1][0] == 1
    test = Dataset(stores[1], encode="y")
    gc.disable()
    try:
        train.cycle = train
        del train
        assert (test[0][0], copied[1][0], dropped()) == (0, 1, None)
    finally:
        gc.enable()


@pytest.mark.parametrize("labels", [["b", "", "a"], [b"b", b"", b"a"], [5, np.nan, 2], DAYS])
def test_a_missing_label_is_no_class(write, labels):
    store = write("a", labels)
    for encode in ("y", {"y": store["y"].unique()}):
        with pytest.raises(fst.SchemaError, match="no class") as caught:
            codes(loader(store, 3, encode=encode))
    advice = str(caught.value).partition("as in ")[2].partition(", or fill")[0]
    kept = loader(eval(advice), 3, encode="y")
    assert (codes(kept), kept.classes) == ([1, 0], {"y": [labels[2], labels[0]]})


@pytest.mark.parametrize("labels", [[5, np.nan, 2], [5, np.inf, 2], DAYS])
def test_a_missing_value_becomes_no_integer(write, labels):
    store, dtypes = write("a", labels), {"y": torch.long}
    for read in (lambda rows: rows[1], lambda rows: rows[:], lambda rows: codes(DataLoader(rows))):
        with pytest.raises(fst.SchemaError, match=r"filter\(np.isfinite\(store\['y'\]\)\)"):
            read(Dataset(store, dtypes=dtypes))
    kept = store.filter(np.isfinite(store["y"]))
    assert codes(loader(kept, 2, dtypes=dtypes)) == np.array(labels[::2]).astype("i8").tolist()
