"""A Store in place does what the imported one does, or refuses and says how to import it."""

import json
import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from importing.test_in_place import FORMATS, X, Y, contents, eleven_files, save_parts
from oracles import assert_same, open_files
from sklearn.linear_model import Ridge

import featurestore as fst
from featurestore._cli import main

EACH_FORMAT = [
    "a.npy",
    "a.npz",
    "a.pt",
    "a.safetensors",
    "a.h5",
    "gzip.h5",
    "two.zarr",
    "three.zarr",
]


def every_format():
    """Return a Store with a column from each format, and `y`."""
    columns = {name.replace(".", "_"): save_parts(name) for name in EACH_FORMAT}
    keyed = {n: path if "npy" in n else fst.files(path, key="x") for n, path in columns.items()}
    return fst.open(keyed | {"y": np.arange(len(X))})


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_read_every_format(context, workers):
    store = every_format()
    # The parent has used each library before it forks.
    store.head()
    options = {"shuffle": True, "num_workers": workers, "multiprocessing_context": context}
    batches = list(fst.torch.loader(store, 32, columns=store.columns, **options))
    *columns, rows = map(torch.cat, zip(*batches, strict=True))
    assert sorted(rows.tolist()) == list(range(len(X)))
    for column in columns:
        assert np.array_equal(column, X[rows])
    assert not open_files(Path.cwd())


def test_fit_reads_every_format():
    store, expected = every_format(), Ridge().fit(X, np.arange(len(X)))
    for name in store.columns[:-1]:
        model = fst.sklearn.fit(Ridge(), store, x=name)
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [7, 1024])
def test_the_loader_gives_bfloat16(saved, size, each_decoder):
    torch.save(x := torch.from_numpy(np.tile(X, (10, 1))).to(saved), "x.pt")
    store = fst.open({"x": "x.pt", "y": np.arange(len(x))})
    for rows, numbers in fst.torch.loader(store, size, shuffle=True, dtypes={"x": torch.bfloat16}):
        assert torch.equal(rows, x[numbers].bfloat16())


def test_a_loader_resumes_on_the_same_files_only():
    data = eleven_files()

    def new_loader():
        return fst.torch.loader(fst.open(data), 32, shuffle=True, seed=1)

    first, second = new_loader(), new_loader()
    next(batches := iter(first))
    second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert [x.tolist() for x, _ in second] == [x.tolist() for x, _ in batches]
    torch.save(-torch.load("tensor_3.pt"), "tensor_3.pt")
    with pytest.raises(fst.FeatureStoreError, match="state"):
        new_loader().load_state_dict(state)


def test_many_files_need_few_descriptors():
    for number, row in enumerate(X):
        np.save(f"{number}.npy", row)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 24, limits[1]))
    try:
        (batch,) = fst.open(fst.files("*.npy", stack=True)).batches(len(X))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(batch["x"], X)


def exported(store):
    store.export("out.parquet")
    return np.stack(pd.read_parquet("out.parquet")["x"])


USES = {
    "filter": lambda store: store.filter(store["y"] == 1)["x"][:],
    "folds": lambda store: store.folds(3, groups="y")[0][1].indices,
    "concat": lambda store: fst.concat([store, fst.open("imported.zarr")])["x"][290:310],
    "balance": lambda store: np.bincount(next(store.batches(300, balance="y"))["y"]),
    "sparse": lambda store: next(store.batches(9, sparse="x"))["x"].toarray(),
    "dask": lambda store: store.to_dask("x").mean(0).compute(),
    "describe": lambda store: store["x"].describe().to_numpy(),
    "nearest": lambda store: store["x"].nearest(X[3], k=4)[0],
    "audit": lambda store: store.audit(y="y")["outlier"].to_numpy(),
    "export": exported,
    "write": lambda store: fst.write("new.zarr", store, mode="w", shuffle=True, seed=0)["x"][:],
    "tags": lambda store: np.array(store.tags),
}


def test_each_use_gives_what_the_imported_store_does():
    store = fst.open(data := eleven_files())
    stored = fst.write("imported.zarr", data)
    for use in USES.values():
        assert_same(use(store), use(stored))
    assert "in place" in repr(store)
    assert "no checksums" in store._repr_html_()
    both = fst.concat([store, stored])
    both.verify()
    assert contents(pickle.loads(pickle.dumps(both)).refresh()) == contents(both)


CHANGES = [
    lambda path: fst.update(path, {"x": X[:1]}, rows=[0]),
    lambda path: fst.delete(path, [0]),
    lambda path: fst.add_columns(path, {"z": Y}),
    lambda path: fst.drop_columns(path, "x"),
    lambda path: fst.rename_columns(path, {"x": "z"}),
    lambda path: fst.update_attrs(path, {"a": 1}),
    lambda path: fst.tag(path, "v1"),
    lambda path: fst.untag(path, "v1"),
    lambda path: fst.restore(path, "v1"),
    fst.build_index,
    fst.drop_index,
    lambda path: fst.copy(path, "copy.zarr"),
]


@pytest.mark.parametrize("name", ["a.pt", "two.zarr", "three.zarr"])
def test_each_change_is_refused_with_the_call_that_imports(name):
    FORMATS[name](name, X)
    store, before = fst.open(name), sorted(Path().rglob("*"))
    for path in (name, "*" + name, store, {"x": name}, fst.files(name)):
        for change in CHANGES:
            with pytest.raises(fst.FeatureStoreError, match=r"fst\.write\("):
                change(path)
    with pytest.raises(fst.FeatureStoreError, match=r"fst\.write\(.*build_index"):
        store["x"].nearest(X[0], exact=False)
    assert sorted(Path().rglob("*")) == before
    assert np.array_equal(store.refresh()["x"][:], X)


def test_the_command_line_reads_files():
    eleven_files()

    def run(*arguments):
        return CliRunner().invoke(main, arguments)

    assert "300 rows" in run("info", "tensor_*.pt").output
    assert "only their own checksums" in run("verify", "tensor_*.pt").output
    assert run("export", "tensor_*.pt", "all.npy").exit_code == 0
    assert np.array_equal(np.load("all.npy"), X)
    refused = run("tag", "all.npy", "v1")
    assert (refused.exit_code, "fst.write(" in refused.output) == (2, True)
