"""How many requests a read makes, and what happens when they fail."""

import collections
import socket
import traceback

import numpy as np
import pytest
from oracles import assert_holds, assert_same
from s3_server import SECRET

import featurestore as fst
from featurestore._format import schema
from featurestore._plan.plan import Order, Plan
from featurestore._read import remote

MB = 1 << 20


def features(rng, rows, width, zeros):
    x = rng.random((rows, width), "float32")
    x[rng.random(x.shape, "float32") < zeros] = 0
    return {"x": x, "y": np.arange(rows), "id": np.array([f"n{i}" for i in range(rows)], object)}


def epoch(store, data, **options):
    seen = []
    for batch in store.batches(256, shuffle=True, seed=0, **options):
        assert np.array_equal(batch["x"], data["x"][batch["y"]])
        seen += batch["y"].tolist()
    assert seen != sorted(seen) == store.indices.tolist()


@pytest.mark.parametrize(
    ("rows", "width", "zeros", "memory"),
    [(16_000, 768, 0, "48MB"), (24_000, 1024, 0.6, "96MB"), (400, 30_000, 0, "48MB")],
    ids=["raw", "compressed", "one row a chunk"],
)
def test_a_shuffled_epoch_makes_at_most_a_request_for_each_megabyte(
    s3, bucket, rng, rows, width, zeros, memory, monkeypatch, tmp_path
):
    # moto reads a whole object to answer any request for it.
    monkeypatch.setattr(schema, "SHARD_BYTES", 32 * MB)
    data = features(rng, rows, width, zeros)
    bucket.write(data)
    stored = bucket.fs.du(bucket.url)
    train, _ = bucket.open().split([0.8, 0.2])
    cached = bucket.open(cache_dir=tmp_path / "cache")
    for store in (bucket.open(), train, cached):
        remote.forget()
        s3.reset()
        s3.delay = 0.02
        epoch(store, data, memory=memory)
        fetched = sum(seen.size for seen in s3.seen)
        assert len(s3.seen) <= min(fetched, stored) / MB
        assert fetched <= 1.1 * stored
        assert s3.most_at_once >= 4
    remote.forget()
    s3.reset()
    epoch(bucket.open(cache_dir=tmp_path / "cache"), data, memory=memory, epoch=1)
    assert [seen.key for seen in s3.seen] == ["data/store.zarr/zarr.json"]
    bucket.delete()


def test_windows_of_runs_still_sample_the_whole_store(bucket, rng):
    view = bucket.write({"x": rng.random((8000, 256), "float32")})._view
    plan = Plan(view, Order(2 * MB, shuffle=True))
    windows = [plan.window(number).output for number in range(len(plan))]
    assert len(windows) > 10 and sorted(np.concatenate(windows)) == list(range(8000))
    assert all(len(set(window // 2000)) == 4 for window in windows)


def test_labels_are_fetched_once_for_all_windows(s3, bucket, rng):
    store = bucket.write(features(rng, 20_000, 64, 0))
    s3.reset()
    y = store.to_dask("x", "y", shuffle=True, seed=0, memory="1MB")[1]
    assert y.npartitions > 10
    assert sorted(y.compute(scheduler="sync")) == list(range(20_000))
    assert len(s3.seen) == 2


def test_near_rows_share_a_request_and_far_ones_do_not(s3, bucket, rng):
    x = rng.integers(0, 256, (64, 1 << 16), "uint8")
    store = bucket.write({"x": x})
    s3.reset()
    assert_same(store["x"][[63, 0, 2, 4, 60]], x[[63, 0, 2, 4, 60]])
    assert sorted(seen.size >> 16 for seen in s3.seen) == [0, 4, 5]


def first_attempts(fault, wanted, count=2):
    """Fail each distinct request a few times, and then let it through."""
    attempts = collections.Counter()

    def choose(seen):
        attempts[request := (seen.method, seen.key, seen.range)] += 1
        return fault if wanted(seen) and attempts[request] <= count else None

    return choose


def is_chunks(seen):
    return seen.is_data and seen.method == "GET" and not seen.range.startswith("bytes=-")


@pytest.mark.parametrize("fault", [500, 503, "drop", "cut", "short"])
def test_failed_reads_are_retried(s3, bucket, data, fault):
    bucket.write(data)
    s3.reset()
    s3.fault = first_attempts(fault, lambda seen: True)
    assert_holds(bucket.open(), data)
    assert len(s3.seen) == 3 * 5


@pytest.mark.parametrize("fault", ["flip", "other range"])
def test_wrong_bytes_are_fetched_again_and_never_cached(s3, bucket, data, fault, tmp_path):
    bucket.write(data)
    s3.fault = first_attempts(fault, is_chunks, count=1)
    assert_holds(bucket.open(cache_dir=tmp_path), data)
    remote.forget()
    s3.fault = lambda seen: 503 if seen.is_data else None
    assert_holds(bucket.open(cache_dir=tmp_path), data)


@pytest.mark.parametrize("fault", [503, "drop", "cut", "short", "other range", "ignore range"])
def test_a_lasting_failure_is_an_error_and_not_data_or_damage(s3, bucket, data, fault):
    store = bucket.write({"x": data["x"]})
    s3.fault = lambda seen: fault if is_chunks(seen) else None
    for read in (lambda: store["x"][:], store.verify):
        with pytest.raises(OSError, match=r"store\.zarr: could not read x/c/0/0 in 5") as caught:
            read()
        assert isinstance(caught.value, fst.FeatureStoreError)
        assert not isinstance(caught.value, fst.CorruptStoreError)
    s3.reset()
    assert_same(store["x"][:], data["x"])


@pytest.mark.parametrize("fault", [503, "drop", "lose answer"])
def test_failed_writes_are_retried(s3, bucket, data, fault):
    s3.fault = first_attempts(fault, lambda seen: True, count=1)
    bucket.write(data)
    s3.reset()
    assert_holds(bucket.open(), data)


def test_a_denied_request_is_not_retried(s3, bucket):
    s3.fault = lambda seen: 403
    with pytest.raises(PermissionError, match="credentials"):
        bucket.open()
    assert len(s3.seen) == 1


def test_a_server_that_is_down(s3, bucket):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        options = s3.options | {"endpoint_url": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with pytest.raises(fst.FeatureStoreError, match=r"in 5 attempts.*endpoint"):
            fst.open(bucket.url, storage_options=options)


@pytest.mark.parametrize("fault", [403, 503])
def test_credentials_are_never_shown(s3, bucket, data, fault):
    store = bucket.write(data)
    texts = [repr(store), repr(store["x"]), repr(store._view), repr(dict(store.to_dask("x").dask))]
    texts += [bucket.get(key).decode("latin1") for key in bucket.listing()]
    s3.fault = lambda seen: fault
    for call in (bucket.open, lambda: store["x"][:], lambda: bucket.write(data)):
        with pytest.raises(fst.FeatureStoreError) as caught:
            call()
        texts += traceback.format_exception(caught.value)
    assert not [text for text in texts if SECRET in text or s3.options["key"] in text]
