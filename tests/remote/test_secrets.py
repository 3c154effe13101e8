"""No pickle holds a secret, and yet every kind of worker gets access. The server checks keys."""

import copy
import multiprocessing
import pickle
import secrets
import subprocess
import sys
from dataclasses import replace

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import torch
import yaml
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._storage import credentials


@pytest.fixture
def private(s3, bucket):
    """A bucket with new keys, which no process that is already running can have."""
    keys = {"key": f"dummy-{secrets.token_hex(8)}", "secret": f"dummy-{secrets.token_hex(8)}"}
    s3.accounts = {keys["key"]: keys["secret"]}
    return replace(bucket, options=bucket.options | keys)


def assert_has_no_keys(saved, place):
    saved = saved.encode() if isinstance(saved, str) else saved
    assert not [name for name in ("key", "secret") if place.options[name].encode() in saved]


def test_the_server_checks_the_secret(private, data):
    private.write(data)
    with pytest.raises(PermissionError):
        fst.open(private.url, storage_options=private.options | {"secret": "dummy-wrong"})


def test_no_serialiser_writes_a_secret_and_copies_in_this_process_read(private, data):
    store = private.write(data)
    # A later open with other keys must not take the place of a copy's own.
    with pytest.raises(PermissionError):
        fst.open(private.url, storage_options=private.options | {"secret": "dummy-wrong"})
    readers = [
        (store, lambda copied: copied["x"][:]),
        (store["x"], lambda copied: copied[:]),
        (store.to_dask("x"), lambda copied: copied.compute(scheduler="sync")),
        (fst.torch.Dataset(store), lambda copied: copied[:][0].numpy()),
        (fst.torch.loader(store, 100), lambda copied: next(iter(copied))[0].numpy()),
    ]
    for holder, read in readers:
        for pickled in (pickle.dumps(holder), cloudpickle.dumps(holder)):
            assert_has_no_keys(pickled, private)
            assert_same(read(pickle.loads(pickled)), data["x"])
        assert_same(read(copy.deepcopy(holder)), data["x"])
    assert_has_no_keys(yaml.dump([store, store["x"], store._view]), private)


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint_url": "http://name:dummy-hidden@127.0.0.1:9"},
        {"client_kwargs": {"endpoint_url": "http://127.0.0.1:9?token=dummy-hidden"}},
        {
            "client_kwargs": {
                "endpoint_url": "http://127.0.0.1:9",
                "aws_session_token": "dummy-hidden",
            }
        },
        {"endpoint_url": "http://127.0.0.1:9", "headers": {"host": "dummy-hidden"}},
        {"endpoint_url": "http://127.0.0.1:9", "host": "name:dummy-hidden@127.0.0.1"},
        {"endpoint_url": "http://127.0.0.1:9", "unheard_of": ["dummy-hidden"]},
    ],
)
def test_a_pickle_keeps_the_server_and_nothing_that_may_be_secret(options):
    pickled = pickle.dumps(credentials.StorageOptions.of("s3://bucket/store.zarr", options))
    assert b"http://127.0.0.1:9" in pickled and b"dummy-hidden" not in pickled
    assert pickle.loads(pickled).resolve()[1] == options


def test_options_that_the_caller_changes_later_stay_as_they_were():
    options = {"client_kwargs": {"aws_secret_access_key": "dummy-first"}}
    first = credentials.StorageOptions.of("s3://bucket/store.zarr", options)
    options["client_kwargs"]["aws_secret_access_key"] = "dummy-second"
    assert first.resolve()[1] == {"client_kwargs": {"aws_secret_access_key": "dummy-first"}}


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
def test_saved_files_hold_no_secret(private, data, tmp_path):
    lightning = pytest.importorskip("lightning")
    fastai_learner = pytest.importorskip("fastai.learner")

    class Model(lightning.LightningModule):
        def __init__(self, store):
            super().__init__()
            self.save_hyperparameters()
            self.linear = torch.nn.Linear(64, 1)

        def training_step(self, batch):
            return self.linear(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    store, folder = private.write(data), tmp_path / "saved"
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=logger, **quiet)
    with fst.torch.loader(store, 16) as loader:
        trainer.fit(Model(store), loader)
    torch.save(fst.torch.Dataset(store), folder / "dataset.pt")
    dls = fst.fastai.dataloaders(store, store, bs=4, path=folder)
    dls.valid_ds.items.to_pickle(folder / "items.pkl")
    fastai_learner.Learner(dls, torch.nn.Linear(64, dls.c)).export()

    saved = {file.name: file.read_bytes() for file in folder.rglob("*.*")}
    for name in ("hparams.yaml", "epoch=0-step=2.ckpt", "dataset.pt", "items.pkl"):
        assert private.options["endpoint_url"].encode() in saved[name]
    assert_has_no_keys(b"".join([saved["export.pkl"], *saved.values()]), private)


def test_another_process_is_told_how_to_give_the_secrets_and_that_works(s3, private, data):
    script = """
import pickle, sys, featurestore as fst
view, url, options = pickle.load(sys.stdin.buffer)
try:
    view["y"][:]
except PermissionError as error:
    print(error)
fst.open(url, storage_options=options)
print(view["y"][:])
"""
    sent = pickle.dumps((private.write(data).take([7, 2]), private.url, private.options))
    result = subprocess.run(
        [sys.executable, "-c", script], input=sent, capture_output=True, check=True
    )
    message, rows = result.stdout.decode().splitlines()
    assert f"Call fst.open({private.url!r}, storage_options=...)" in message
    assert rows == "[7 2]"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_workers_of_both_loaders_get_access(private, data, method):
    store = private.write(data)
    workers = {"num_workers": 1, "multiprocessing_context": method}
    ((x, _),) = torch.utils.data.DataLoader(fst.torch.Dataset(store), 100, **workers)
    assert_same(x.numpy(), data["x"])
    with fst.torch.loader(store, 100, **workers) as loader:
        ((x, _),) = loader
    assert_same(x.numpy(), data["x"])


def test_the_multiprocessing_scheduler_gets_access(private, data, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # Or dask sets it, for good.
    x = private.write(data).to_dask("x")
    assert_same(x.compute(scheduler="processes", num_workers=1), data["x"])


def test_a_cluster_gets_access_also_on_workers_that_join_later(s3, private, rng):
    distributed = pytest.importorskip("distributed")
    x = rng.normal(size=(200, 4)).astype("f4")
    data = {"x": x, "y": (x[:, 0] > 0).astype("i8")}

    def has_secrets():
        return bool(multiprocessing.current_process()._config.get("featurestore"))

    def add_worker():
        """Like one on another machine, it inherits nothing from this process."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(multiprocessing.current_process()._config, "featurestore", {})
            cluster.scale(len(cluster.workers) + 1)
            client.wait_for_workers(len(cluster.worker_spec))

    with (
        distributed.LocalCluster(
            n_workers=0,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        add_worker()
        store = private.write(data)
        with client.as_current():
            pickle.dumps(store)
        ((first, was_sent),) = client.run(has_secrets).items()
        assert not was_sent
        assert_same(client.compute(store.to_dask("x")).result(), x)

        add_worker()
        (second,) = set(client.nthreads()) - {first}
        assert_same(client.submit(np.asarray, store["x"], workers=[second]).result(), x)
        params = {"objective": "binary:logistic"}
        booster = fst.xgboost.train(params, store, num_boost_round=2, client=client)
        assert ((booster.inplace_predict(x) > 0.5) == data["y"]).mean() > 0.95

        # The cluster has these keys by now, so each further way to reach it gets others.
        def with_new_keys(url):
            s3.accounts[key := f"dummy-{secrets.token_hex(8)}"] = private.options["secret"]
            return replace(private, url=url, options=private.options | {"key": key})

        scattered = client.scatter([with_new_keys(private.url).open()["x"]])[0]
        assert_same(client.submit(np.asarray, scattered).result(), x)
        with dask.config.set(scheduler=client):
            written = with_new_keys(f"{private.url}-2").write({"x": da.from_array(x, chunks=50)})
        assert_holds(written, {"x": x})
