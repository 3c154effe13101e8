"""Writing and reading on a real cluster of processes."""

import os
import shutil
import signal
import time

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from oracles import assert_holds, assert_same, wait_until

import featurestore as fst
from featurestore._format import schema
from featurestore._sources import cluster
from featurestore._write.local import LocalTarget

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def running():
    with (
        # On a busy machine a killed worker may take longer to come back than dask waits for it.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
        ) as local,
        distributed.Client(local) as client,
    ):
        yield client


@pytest.fixture
def client(running, monkeypatch):
    """Shards hold 16 rows of `x`, and only a worker can encode one."""
    monkeypatch.setattr(schema, "SHARD_BYTES", 4096)
    monkeypatch.setattr(cluster._Job, "_encode", None)
    running.wait_for_workers(2)
    return running


@pytest.fixture(params=["disk", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def x(rng):
    return rng.normal(size=(150, 64)).astype("float32")


def test_workers_write_blocks_that_do_not_follow_shards(client, place, x):
    data = {
        "y": np.arange(150),
        "x": x.reshape(150, 8, 8),
        "weight": np.linspace(0, 1, 150),
        "id": np.array([f"n{i}" for i in range(150)], object),
        "clip": [np.ones((i % 3, 2)) * i for i in range(150)],
    }
    lazy = {
        "x": da.from_array(data["x"], chunks=((0, 7, 100, 43), 4, 8)),
        "weight": da.from_array(data["weight"], chunks=11),
        "id": da.from_array(data["id"], chunks=50),
    }
    options = {"precision": {"x": "float16"}, "compression": {"y": "small"}, "ragged": "clip"}
    store = place.write(data | lazy, chunk_size=512, attrs={"layer": 4}, **options)
    assert store.columns == tuple(data) and store.complete and store.attrs == {"layer": 4}
    assert store._view.snapshots == place.open()._view.snapshots
    assert_holds(store, data | {"x": data["x"].astype("float16")})
    store.verify()
    assert not [key for key in place.listing() if ".fst" in key]
    specs = store._view.snapshots[0].by_name
    assert specs["x"].stored_bytes == sum(len(place.get(k)) for k in place.listing() if "x/c/" in k)
    assert specs["id"].values.text_bytes == sum(map(len, data["id"]))


def test_columns_from_one_random_computation_stay_aligned(client, disk):
    base = da.zeros((100, 64), chunks=(10, 64)).map_blocks(
        lambda block: np.random.default_rng().random(block.shape)
    )
    store = disk.write({"x": base * 2, "y": base[:, 0]}, chunk_size=512)
    assert_same(store["x"][:, 0], 2 * store["y"][:])


def test_persisted_filtered_and_empty_arrays(client, tmp_path, x):
    lazy = da.from_array(x, chunks=(40, 64)).persist()
    assert_holds(fst.write(tmp_path / "a", lazy), {"x": x})
    assert_holds(fst.write(tmp_path / "b", lazy[lazy[:, 0] > 0]), {"x": x[x[:, 0] > 0]})
    assert_holds(fst.write(tmp_path / "c", lazy[:0]), {"x": x[:0]})


def test_replacing_appending_and_shuffling(client, disk, x):
    store = disk.write({"x": da.from_array(x, chunks=40)}, chunk_size=512)
    store = disk.write({"x": store["x"].to_dask() * 2}, mode="w", chunk_size=512)
    store = disk.write({"x": da.from_array(x, chunks=40).persist()}, mode="a")
    assert_holds(store, {"x": np.concatenate([x * 2, x])})
    store = disk.write({"x": da.arange(99, chunks=9).persist()}, mode="w", shuffle=True, seed=0)
    assert store["x"][:].tolist() != sorted(store["x"][:]) == list(range(99))


def test_to_dask_reads_on_the_workers(client, place, x):
    store = place.write({"x": x, "y": np.arange(150)}, chunk_size=512)
    lazy = store.to_dask("x", "y", shuffle=True, seed=0, memory="32KB")
    assert len(cloudpickle.dumps(lazy)) < x.nbytes / 2
    rows, order = dask.compute(*lazy)
    assert sorted(order) == list(range(150))
    assert_same(rows, x[order])


def test_a_failure_leaves_no_store(client, place, x):
    x[140, 0] = 1e9
    with pytest.raises(fst.SchemaError, match="overflow"):
        place.write(da.from_array(x, chunks=20), chunk_size=512, precision={"x": "float16"})
    with pytest.raises(FileNotFoundError):
        place.open()


@pytest.mark.parametrize("rows", [19, 21])
def test_a_block_of_another_length_than_declared_is_refused(client, disk, x, rows):
    lazy = da.from_array(x, chunks=(20, 64)).map_blocks(
        lambda block, block_id: np.resize(block, (rows, 64)) if block_id[0] == 3 else block,
        meta=x[:0],
    )
    with pytest.raises(fst.SchemaError, match="declares 20 rows"):
        disk.write(lazy, chunk_size=512)
    assert not os.path.exists(disk.url)


def test_unequal_lengths_and_unknown_names_are_refused(client, disk, x):
    lazy = da.from_array(x, chunks=40)
    with pytest.raises(fst.SchemaError, match="equally many"):
        disk.write({"x": lazy, "y": np.arange(149)})
    with pytest.raises(fst.SchemaError, match="'z'"):
        disk.write({"x": lazy, "y": np.arange(150)}, precision={"z": "float16"})
    with pytest.raises(fst.SchemaError, match="share a folder"):
        disk.write({"x": lazy, "X": np.arange(150)})


def test_workers_that_see_another_store_are_found_out(client, memory, x):
    with pytest.raises(OSError, match="same object store"):
        memory.write(da.from_array(x, chunks=40))
    assert "zarr.json" not in memory.listing()


def test_a_task_that_outlives_its_write_leaves_nothing(client, path, tmp_path, x):
    started, go = tmp_path / "started", tmp_path / "go"

    def slow(block, block_id):
        if block_id[0] == 8:
            started.touch()
            while not go.exists():
                time.sleep(0.01)
        return block

    lazy = da.from_array(x, chunks=(16, 64)).map_blocks(slow, meta=x[:0])

    def interrupt(*_):
        wait_until(started.exists)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distributed, "as_completed", lambda *_, **__: interrupt())
        fst.write(path, lazy, chunk_size=512)
    go.touch()
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())
    )
    assert not path.exists()


def test_what_a_killed_caller_leaves_is_cleared_by_a_rerun(client, disk, x, tmp_path, monkeypatch):
    left, deliver = tmp_path / "left", LocalTarget.deliver

    def copy_and_deliver(target, key, file):
        if key == "x/c/9/0" and not left.exists():
            shutil.copytree(disk.url, left)
        deliver(target, key, file)

    monkeypatch.setattr(LocalTarget, "deliver", copy_and_deliver)
    disk.write(da.from_array(x, chunks=40), chunk_size=512)
    assert len(fst.open(left)) == 0 and list(left.glob(".fst-draft-*/*"))
    assert_holds(fst.write(left, da.from_array(x[:20], chunks=7), chunk_size=512), {"x": x[:20]})
    assert len([file for file in left.rglob("*") if file.is_file()]) == 2 + 2


def test_a_worker_killed_during_a_write_loses_and_duplicates_nothing(client, place, x, tmp_path):
    """It dies with a shard written and not yet reported, which is then written again."""
    mark = tmp_path / "killed"

    def arm():
        write = cluster._Job.write

        def write_and_die(job, rows, number):
            written = write(job, rows, number)
            if number == 5 and job.column.name == "x" and not mark.exists():
                mark.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        cluster._Job.write = write_and_die

    client.run(arm)
    lazy = {"x": da.from_array(x, chunks=(25, 64)) * 2, "y": da.arange(150, chunks=40)}
    place.write(lazy, chunk_size=512)
    assert int(mark.read_text()) not in client.run(os.getpid).values()
    assert_holds(place.open(), {"x": x * 2, "y": np.arange(150)})
    place.open().verify()
    assert len(place.listing()) == 10 + 1 + 3


def test_a_task_that_keeps_killing_workers_is_an_error(client, disk, x, monkeypatch):
    def deadly(block, block_id):
        if block_id[0] == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    lazy = da.from_array(x, chunks=(16, 64)).map_blocks(deadly, meta=x[:0])
    with pytest.raises(fst.FeatureStoreError, match="workers kept dying"):
        disk.write(lazy, chunk_size=512)
    assert not os.path.exists(disk.url)


def test_an_interrupted_write_to_a_bucket_resumes(client, s3, bucket, x):
    lazy = da.from_array(x, chunks=(25, 64))
    s3.fault = lambda seen: 403 if seen.method == "PUT" and "x/zarr" in seen.key else None
    with pytest.raises(PermissionError):
        bucket.write(lazy, chunk_size=512)
    s3.reset()
    with pytest.raises(FileExistsError, match="other values"):
        bucket.write(-lazy, chunk_size=512)
    assert_holds(bucket.write(lazy, chunk_size=512), {"x": x})
    assert not [seen for seen in s3.seen if seen.method == "PUT" and seen.is_data]


def test_workers_write_the_columns_of_format_2(client, place, x, tmp_path):
    rectified = np.maximum(x, 0)
    data = dict.fromkeys(["packed", "int8"], rectified) | {
        "day": np.arange(150).astype("M8[D]"),
        "blob": np.array([bytes(n % 4) for n in range(150)], object),
    }
    options = {
        "compression": {"packed": "packed"},
        "precision": {"int8": "int8"},
        "chunk_size": 1024,
    }
    store = place.write({n: da.from_array(v, chunks=37) for n, v in data.items()}, **options)
    with dask.config.set(scheduler="sync"):
        assert_holds(
            store, data | {"int8": fst.write(tmp_path / "here", data, **options)["int8"][:]}
        )
    (batch,) = store.batches(150, sparse="packed")
    assert_same(batch["packed"].toarray(), rectified)
    store.verify()
