"""The disk cache, and reading from several processes."""

import multiprocessing
import os
import shutil

import numpy as np
import pytest
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._read import remote
from featurestore._storage import cache as cache_module
from featurestore._storage.cache import DiskCache

MB = 1 << 20


def used(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def entries(folder):
    return [file for file in folder.rglob("*") if len(file.name) == 40]


@pytest.fixture
def wide(rng):
    return {"x": rng.random((1500, 1024), "float32"), "y": np.arange(1500)}


def test_a_store_written_anew_at_the_same_url_is_not_served_from_the_cache(bucket, data, tmp_path):
    for sign in (1, -1):
        new = data | {"x": sign * data["x"]}
        bucket.delete()
        bucket.write(new, compression="none")
        assert_holds(bucket.open(cache_dir=tmp_path), new)


def test_copies_that_grew_apart_are_told_apart(bucket, data, tmp_path):
    fst.write(tmp_path / "a", {"x": data["x"][:10]}, compression="none")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, sign in (("a", 1), ("b", -1)):
        home = fst.write(tmp_path / name, {"x": sign * data["x"][10:]}, mode="a")
        bucket.upload(tmp_path / name)
        assert_same(bucket.open(cache_dir=tmp_path / "cache")["x"][:], home["x"][:])


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "delete all"])
def test_a_damaged_cache_is_filled_again(s3, bucket, wide, tmp_path, damage):
    bucket.write(wide)
    store = bucket.open(cache_dir=tmp_path / "cache")
    assert_holds(store, wide)
    files = entries(tmp_path)
    contents = [file.read_bytes() for file in files]
    for file, own, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        flipped = own[:99] + bytes([own[99] ^ 1]) + own[100:]
        file.write_bytes({"flip": flipped, "cut": own[:-1], "swap": other}.get(damage, b""))
    if damage == "delete all":
        shutil.rmtree(tmp_path / "cache")
    for refilled in (False, True):
        remote.forget()
        s3.reset()
        assert_holds(store, wide)
        assert bool(s3.seen) != refilled


def test_verify_looks_at_the_bucket_and_not_the_cache(bucket, data, tmp_path):
    bucket.write(data)
    store = bucket.open(cache_dir=tmp_path)
    assert_holds(store, data)
    bucket.delete("x/c/0/0")
    with pytest.raises(fst.CorruptStoreError, match="missing"):
        store.verify()


@pytest.mark.parametrize("size", [100, 2 * MB])
def test_the_cap_holds_and_other_files_stay(bucket, wide, tmp_path, size):
    bucket.write(wide)
    (tmp_path / "mine").touch()
    assert_holds(bucket.open(cache_dir=tmp_path, cache_size=size), wide)
    assert size / 2 - 100 < used(tmp_path) <= size
    assert (tmp_path / "mine").exists()


def test_a_smaller_cap_applies_at_once(bucket, wide, tmp_path):
    bucket.write(wide)
    assert_holds(bucket.open(cache_dir=tmp_path), wide)
    bucket.open(cache_dir=tmp_path, cache_size="2MB")
    assert MB < used(tmp_path) <= 2 * MB


def test_the_least_recently_used_goes_first(tmp_path):
    cache = DiskCache.at(tmp_path, "400KB")
    cache.put({name: [name.encode() * 100_000] for name in "abc"})
    for age, name in enumerate("abc"):
        os.utime(cache._path(name), (age, age))
    assert cache.get("a", 1, [0]) == [b"a" * 100_000]
    cache.put({"d": [b"d" * 100_000]})
    assert [name for name in "abcd" if cache.get(name, 1, [0])] == ["a", "c", "d"]


def test_a_cache_that_cannot_be_written_does_not_stop_reading(
    bucket, data, tmp_path, monkeypatch, caplog
):
    import filelock

    bucket.write(data)
    store = bucket.open(cache_dir=tmp_path)
    monkeypatch.setattr(cache_module, "_LOCK_SECONDS", 0.01)
    with filelock.FileLock(tmp_path / "featurestore-cache" / "lock"):
        assert_holds(store, data)
    assert caplog.text.count("without adding to the cache") == 1


def test_bad_options(s3, bucket, tmp_path):
    (tmp_path / "file").touch()
    for options, message in (
        ({"cache_size": "1GB"}, "needs cache_dir"),
        ({"cache_dir": tmp_path, "cache_size": "lots"}, "cache_size must be"),
        ({"cache_dir": bucket.url}, "local folder"),
        ({"cache_dir": tmp_path / "file"}, "another cache_dir"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=message):
            bucket.open(**options)
    assert not s3.seen


def churn(cache, seed):
    for number in np.random.default_rng(seed).integers(0, 60, 300).tolist():
        value = bytes([number]) * (20_000 + number)
        if (found := cache.get(str(number), 1, [0])) is None:
            cache.put({str(number): [value]})
        else:
            assert found == [value]


def test_processes_share_a_cache_within_its_cap(tmp_path):
    cache = DiskCache.at(tmp_path, "500KB")
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=churn, args=(cache, seed)) for seed in range(4)]
    for worker in workers:
        worker.start()
    workers[0].kill()
    while any(worker.is_alive() for worker in workers):
        with cache._locked():
            assert used(tmp_path) <= cache.size
        workers[1].join(0.01)
    assert [worker.exitcode for worker in workers[1:]] == [0, 0, 0]
    assert cache.size / 2 < used(tmp_path) <= cache.size


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_read_and_fill_the_cache(s3, bucket, wide, tmp_path, start):
    torch = pytest.importorskip("torch")
    # The parent has a client with open connections, and uses it again afterwards.
    assert_same(bucket.write(wide)["x"][:3], wide["x"][:3])
    store = bucket.open(cache_dir=tmp_path)
    loader = torch.utils.data.DataLoader(
        fst.torch.Dataset(store),
        100,
        shuffle=True,
        num_workers=2,
        multiprocessing_context=start,
        timeout=200,
    )
    x, y = (torch.cat(parts).numpy() for parts in zip(*loader, strict=True))
    assert sorted(y) == list(range(1500))
    assert_same(x, wide["x"][y])
    s3.reset()
    assert_holds(store, wide)
    assert not s3.seen
    assert_holds(bucket.open(), wide)
