"""A pickle of a Store, Column, Dataset or loader is one versioned dict of plain values."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import featurestore as fst


@pytest.fixture
def store(tmp_path, rng):
    np.save(tmp_path / "x.npy", rng.normal(size=(200, 4)))
    data = {
        "x": tmp_path / "x.npy",
        "sparse": np.eye(200, dtype="f4"),
        "clip": [np.full((n % 3, 2), n, "f4") for n in range(200)],
        "y": np.arange(200) % 4,
    }
    options = {"compression": {"sparse": "packed"}, "precision": {"x": fst.KeepBits(5)}}
    return fst.write(tmp_path / "a.zarr", data, ragged="clip", attrs={"kind": "View"}, **options)


def names_in(pickled):
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("featurestore")}


def test_it_names_one_function_and_none_of_our_classes(store, tmp_path):
    items = store.explode("clip")
    fst.write(f"memory://{tmp_path.name}/a.zarr", {"x": [1, 2]})
    remote = fst.open(f"memory://{tmp_path.name}/a.zarr", cache_dir=tmp_path / "cache")
    views = [
        store.take([3, 3, 1]),
        store.filter(store["y"] > 0),
        fst.concat([items.take(slice(3, 90)), items.split([0.5, 0.5], groups="row")[0]]),
        remote,
    ]
    with fst.torch.loader(store, 8, balance="y", encode="y") as loader:
        next(iter(loader))
        loader.state_dict()
        for holder in (store, store["x"], *views, loader.dataset, loader):
            assert names_in(pickle.dumps(holder)) == {"featurestore._state.restore"}
    for view in views:
        copied = pickle.loads(pickle.dumps(view))
        assert (copied._view.fingerprint, copied.attrs) == (view._view.fingerprint, view.attrs)


def test_a_column_keeps_the_labels_beside_it(store):
    column = pickle.loads(pickle.dumps(store["x"]))
    assert column.describe(by="y").equals(store["x"].describe(by="y"))


def test_another_version_or_other_fields_get_a_clear_error(store):
    restore, (state,) = store.__reduce_ex__(5)
    with pytest.raises(fst.FeatureStoreError, match="another release"):
        restore(state | {"version": state["version"] + 1})
    del state["object"]["fields"]["_view"]["fields"]["columns"]
    with pytest.raises(fst.FeatureStoreError, match="another release"):
        restore(state)
    # What a pickle of the class and its attributes does.
    with pytest.raises(fst.FeatureStoreError, match="another release"):
        fst.Store.__new__(fst.Store).__setstate__(vars(store))


class Scaled(fst.torch.Dataset):
    def __init__(self, store, factor):
        super().__init__(store, transform=self.scale)
        self.factor = factor

    def scale(self, sample):
        return sample[0] * self.factor


def test_a_users_subclass_and_attributes_survive(store):
    scaled, plain = Scaled(store, 2), fst.torch.Dataset(store)
    plain.classes = {"kind": ("cat", {"kind": "dog"})}
    for clone in (copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))):
        assert torch.equal(clone(scaled)[5], 2 * plain[5][0])
        assert clone(plain).classes == plain.classes


def test_a_copy_of_a_running_loader_has_its_own_place_and_threads(store):
    with fst.torch.loader(store, 50, shuffle=True, seed=0) as loader:
        next(batches := iter(loader))
        with copy.copy(loader) as copied:
            state = copied.state_dict()
            assert len(list(batches)) == 3
            assert copied.state_dict() == state != loader.state_dict()
            assert [y.tolist() for _, y in copied] == [y.tolist() for _, y in loader]
