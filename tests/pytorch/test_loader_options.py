"""Dict batches, and the options that people bring from DataLoader."""

import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import featurestore as fst

ROWS = 50


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    i = np.arange(ROWS)
    data = {"x": i[:, None] * np.ones(2, "f4"), "y": i, "name": i.astype(str)}
    data["clip"] = [np.full(n % 4, n, "f4") for n in i]
    return fst.write(tmp_path_factory.mktemp("loader") / "store.zarr", data, ragged="clip")


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("padding", [{}, {"pad": -1, "max_length": 2}])
@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"num_workers": 1}])
def test_dict_batches_are_those_of_the_store(store, padding, options):
    options = options | padding | {"columns": store.columns, "as_dict": True}
    with fst.torch.loader(store, 16, **options) as loader:
        assert plain(list(loader)) == plain(list(store.batches(16, **padding)))


def test_a_dataset_of_dicts(store):
    dataset = fst.torch.Dataset(store, columns=("clip", "name"), as_dict=True, pad=0)
    assert plain(dataset[6]) == {"clip": [6, 6, 0], "clip_lengths": 2, "name": "6"}
    expected = {"clip": [[0, 0, 0], [1, 0, 0]], "clip_lengths": [0, 1], "name": ["0", "1"]}
    assert plain(dataset[:2]) == plain(next(iter(DataLoader(dataset, 2)))) == expected
    assert plain(fst.torch.Dataset(store, as_dict=True)[[3]]) == {"x": [[3, 3]], "y": [3]}


def test_a_transform_may_add_to_a_dict_but_must_keep_its_ragged_columns(store):
    def first(transform):
        options = {"columns": ("clip", "y"), "as_dict": True, "pad": 0, "transform": transform}
        return plain(next(iter(fst.torch.loader(store, 2, **options))))

    relabelled = first(lambda sample: {"labels": -sample["y"], "clip": sample["clip"]})
    assert relabelled == {"labels": [0, -1], "clip": [[0], [1]], "clip_lengths": [0, 1]}
    with pytest.raises(ValueError, match="a dict that keeps 'clip'"):
        first(lambda sample: {"labels": sample["y"]})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloaders_options_give_its_batches(store, workers):
    options = {
        "batch_size": 8,
        "shuffle": None,
        "sampler": None,
        "batch_sampler": None,
        "num_workers": workers,
        "collate_fn": lambda samples: [(x.sum(), y) for x, y in samples],
        "drop_last": True,
        "timeout": 60 * workers,
        "prefetch_factor": 4 if workers else None,
        "persistent_workers": bool(workers),
        "pin_memory_device": "",
        "in_order": True,
    }
    with fst.torch.loader(store, **options) as loader:
        assert plain(list(loader)) == plain(list(DataLoader(fst.torch.Dataset(store), **options)))


@pytest.mark.parametrize("persistent", [True, False])
def test_each_worker_is_set_up_once_and_may_end_with_the_pass(store, persistent, new_children):
    calls = []
    options = {
        "num_workers": 2,
        "persistent_workers": persistent,
        "worker_init_fn": calls.append,
        "batch_transform": lambda _: (os.getpid(), *calls),
    }
    with fst.torch.loader(store, 10, **options) as loader:
        next(iter(loader))
        seen = {*loader, *loader}
        assert len(new_children()) == 2 * persistent
    assert len(seen) == (2 if persistent else 4)
    assert {found[1:] for found in seen} == {(0,), (1,)}


def test_a_failed_set_up_and_a_timeout_reach_the_loop(store):
    with pytest.raises(ZeroDivisionError):
        list(fst.torch.loader(store, 10, num_workers=1, worker_init_fn=lambda number: 1 / number))
    stalled = {"num_workers": 1, "batch_transform": lambda _: time.sleep(600)}
    with pytest.raises(RuntimeError, match=r"worker 0 .* within timeout=0\.1"):
        list(fst.torch.loader(store, 10, timeout=0.1, **stalled))


def test_a_generator_fixes_the_order(store):
    def order(seed):
        generator = torch.Generator().manual_seed(seed)
        return plain(list(fst.torch.loader(store, ROWS, shuffle=True, generator=generator)))

    assert order(0) == order(0) != order(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": range(3)}, "takes no sampler"),
        ({"batch_sampler": [[0]]}, "takes no sampler"),
        ({"collate_fn": list, "pad": 0, "columns": "clip"}, "not both"),
        ({"collate_fn": 1}, "must be a function"),
        ({"timeout": -1}, "timeout"),
        ({"prefetch_factor": 0}, "prefetch_factor"),
        ({"generator": 0}, "torch.Generator"),
    ],
)
def test_options_that_cannot_be_met(store, options, message):
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.torch.loader(store, 4, **options)
