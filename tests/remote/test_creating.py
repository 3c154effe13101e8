"""Creating a store on an object store, and all that is refused there."""

import json
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from oracles import assert_holds, assert_same, our_threads

import featurestore as fst
from featurestore._sources.arrays import Arrays
from featurestore._storage import clients
from featurestore._storage.base import is_url

pytestmark = pytest.mark.usefixtures("small_shards")


class Fingerprinted(Arrays):
    """Stands for files on disk."""

    def __init__(self, columns, fingerprint):
        super().__init__(columns)
        self.fingerprint = lambda: fingerprint


def puts(s3):
    return [seen.key.partition(".zarr/")[2] for seen in s3.seen if seen.method == "PUT"]


def interrupt(s3, bucket, source, at="x/c/3/0"):
    s3.fault = lambda seen: 403 if seen.method == "PUT" and seen.key.endswith(at) else None
    with pytest.raises(PermissionError):
        bucket.write(source, chunk_size=256)
    s3.reset()


def test_each_key_is_put_once_with_the_claim_first_and_the_root_last(s3, bucket, data):
    bucket.write(data, chunk_size=256)
    keys = puts(s3)
    # The second put of the claim shows that the server refuses it.
    assert keys[:2] == [".fst-claim"] * 2 and keys[-1] == "zarr.json"
    assert all(seen.conditional for seen in s3.seen if seen.method == "PUT")
    assert sorted(keys[2:]) == bucket.listing()
    group = zarr.open_group(bucket.url, mode="r", storage_options=s3.options)
    assert_same(group["x"][:], data["x"])


@pytest.mark.parametrize("at", [".fst-claim", "x/c/3/0", "y/zarr.json", "store.zarr/zarr.json"])
def test_a_rerun_sends_only_what_is_missing(s3, bucket, data, at, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data |= {"weight": np.linspace(0, 1, 22), "id": [f"n{i}" for i in range(22)]}
    interrupt(s3, bucket, data, at)
    assert not our_threads() and not os.listdir(tmp_path)
    there = bucket.listing()
    with pytest.raises(FileNotFoundError, match="not finished" if there else "no feature store"):
        bucket.open()
    assert_holds(bucket.write(data, chunk_size=256), data)
    assert set(puts(s3)) & set(there) <= {".fst-claim"}  # Which the server refuses.
    bucket.open().verify()


def test_a_rerun_compares_bytes_where_there_is_no_digest(s3, bucket, data, monkeypatch):
    monkeypatch.setattr(clients.S3Client, "has_digest", lambda *_: False)
    interrupt(s3, bucket, data)
    with pytest.raises(FileExistsError):
        bucket.write(data | {"x": -data["x"]}, chunk_size=256)
    assert_holds(bucket.write(data, chunk_size=256), data)


def test_a_rerun_keeps_the_claimed_codec(s3, bucket):
    data = {"x": np.zeros((200, 64), "float32")}
    interrupt(s3, bucket, data)
    claim = json.loads(bucket.get(".fst-claim"))
    assert claim["arrays"]["x"]["codec"] != "none"
    assert_holds(bucket.write(data, chunk_size=256, compression="none"), data)


@pytest.mark.parametrize("change", ["values", "columns", "shape", "fewer rows", "fingerprint"])
def test_other_rows_do_not_continue_an_unfinished_write(s3, bucket, data, change):
    data = {"x": data["x"]}
    interrupt(s3, bucket, data)
    there = bucket.listing()
    other = {
        "values": {"x": data["x"][::-1]},
        "columns": {"z": data["x"]},
        "shape": {"x": data["x"][:, :32]},
        "fewer rows": {"x": data["x"][:4]},
        "fingerprint": Fingerprinted(data, "files"),
    }[change]
    with pytest.raises(FileExistsError, match="another write"):
        bucket.write(other, chunk_size=256)
    assert bucket.listing() == there
    assert_holds(bucket.write(data, chunk_size=256), data)


def test_a_finished_import_is_recognised(s3, bucket, data):
    interrupt(s3, bucket, Fingerprinted(data, "one"))
    bucket.write(Fingerprinted(data, "one"), chunk_size=256)
    s3.reset()
    assert_holds(bucket.write(Fingerprinted(data, "one"), chunk_size=256), data)
    assert not puts(s3)
    with pytest.raises(FileExistsError):
        bucket.write(Fingerprinted(data, "two"), chunk_size=256)


def test_other_attrs_for_a_finished_import_are_not_dropped_silently(bucket, data):
    bucket.write(Fingerprinted(data, "one"), attrs={"a": 1})
    with pytest.raises(FileExistsError, match="other attrs"):
        bucket.write(Fingerprinted(data, "one"), attrs={"a": 2})
    assert bucket.open().attrs == {"a": 1}


def test_a_tag_that_was_copied_up_opens_by_name(bucket, data, path):
    fst.write(path, data)
    fst.tag(path, "v1")
    fst.delete(path, [0])
    bucket.upload(path)
    assert_holds(bucket.open(tag="v1"), data)
    assert bucket.open().tags == bucket.open(tag="v1").tags == ("v1",)
    with pytest.raises(KeyError, match="no tag 'v2'"):
        bucket.open(tag="v2")


@pytest.mark.parametrize("claim", [b"", b"{}", b'{"arrays": {"x": 1}}'])
def test_a_damaged_claim_is_refused(bucket, data, claim):
    bucket.set(".fst-claim", claim)
    with pytest.raises(FileExistsError, match="claim cannot be read"):
        bucket.write(data)


def test_of_writers_that_race_one_makes_the_whole_store(bucket, data):
    together = threading.Barrier(3)

    def write(number):
        def batches():
            together.wait()
            yield data | {"x": data["x"] + number}

        try:
            bucket.write(batches(), chunk_size=256)
        except FileExistsError:
            return None
        return number

    with ThreadPoolExecutor(3) as pool:
        [winner] = [number for number in pool.map(write, range(3)) if number is not None]
    assert_holds(bucket.open(), data | {"x": data["x"] + winner})


def test_a_write_that_came_and_went_is_not_added_to(bucket, data):
    def batches():
        bucket.write(data)
        yield {"z": data["x"]}

    with pytest.raises(FileExistsError, match="meanwhile"):
        bucket.write(batches())
    assert not [key for key in bucket.listing() if key.startswith(("z/", "."))]
    assert_holds(bucket.open(), data)


def test_a_shard_that_vanishes_is_not_committed(bucket, data):
    def batches():
        yield {"x": np.tile(data["x"], (4, 1))}
        bucket.delete("x/c/0/0")

    with pytest.raises(OSError, match="are not there"):
        bucket.write(batches(), chunk_size=256, memory="16KB")
    assert "zarr.json" not in bucket.listing()


def test_neighbours_and_folder_marks_are_not_in_the_way(bucket, data):
    bucket.fs.pipe_file(f"{bucket.url}2/zarr.json", b"{}")
    name, key, _ = bucket.fs.split_path(bucket.url)
    bucket.fs.call_s3("put_object", Bucket=name, Key=f"{key}/", Body=b"")
    assert_holds(bucket.write(data), data)


def test_an_object_or_a_missing_bucket(s3, bucket, data):
    bucket.fs.pipe_file(bucket.url, b"mine")
    with pytest.raises(FileExistsError, match="is an object"):
        bucket.write(data)
    with pytest.raises(fst.FeatureStoreError, match="bucket does not exist"):
        fst.write("s3://absent/store.zarr", data, storage_options=s3.options)


def test_changes_are_refused_before_any_request(s3, bucket, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in (bucket.url, Path(bucket.url)):
        for change in (
            lambda url: fst.write(url, data, mode="a", storage_options=s3.options),
            lambda url: fst.write(url, data, mode="w", storage_options=s3.options),
            lambda url: fst.writer(url, storage_options=s3.options),
            lambda url: fst.add_columns(url, {"z": data["y"]}),
            lambda url: fst.drop_columns(url, "y"),
            lambda url: fst.update(url, {"y": [0]}, rows=[0]),
            lambda url: fst.delete(url, [0]),
            lambda url: fst.rename_columns(url, {"y": "z"}),
            lambda url: fst.update_attrs(url, {"a": 1}),
            *(lambda url, verb=verb: verb(url, "v1") for verb in (fst.tag, fst.untag, fst.restore)),
        ):
            with pytest.raises(ValueError, match=r"needs a local store.*fst\.copy"):
                change(url)
    assert not s3.seen and not os.listdir()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (Path("s3://bucket/store.zarr"), "as text"),
        ("s3://", "whole URL"),
        ("s3://me:hunter2@bucket/store.zarr", "storage_options"),
        ("s3://me:hunter2/more@bucket/store.zarr", "storage_options"),
        ("s3://bucket/store.zarr?signature=hunter2", "storage_options"),
        ("simplecache::s3://bucket/store.zarr", "cache_dir"),
        ("s4://bucket/store.zarr", "protocol"),
    ],
)
def test_an_odd_url_is_never_a_local_path(s3, data, url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (fst.open, lambda url, **options: fst.write(url, data, **options)):
        with pytest.raises(fst.FeatureStoreError, match=message) as caught:
            call(url, storage_options=s3.options)
        assert "hunter2" not in str(caught.value)
    assert not s3.seen and not os.listdir()


def test_a_url_as_people_type_it(s3, bucket, data):
    fst.write(f" S3{bucket.url[2:]}/\n", data, storage_options=s3.options)
    assert_holds(bucket.open(), data)


@pytest.mark.parametrize("path", ["C:/data", "./s3://x", "file:///data", "/a/s3://b", "run:1"])
def test_local_paths_that_look_like_urls(path):
    assert not is_url(path)


def test_a_missing_extra_is_named(s3, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match="pip install s3fs"):
        fst.open(bucket.url, storage_options=s3.options | {"key": "another-dummy-key"})
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match="pip install aiohttp"):
        fst.open(f"{s3.options['endpoint_url']}/store.zarr")


@pytest.mark.parametrize("copies", [False, True])
def test_a_server_that_ignores_conditions_is_refused(bucket, s3, data, path, copies):
    fst.write(path, data)
    s3.fault = lambda seen: "ignore condition"
    with pytest.raises(OSError, match="ignores If-None-Match"):
        fst.copy(path, bucket.url, storage_options=s3.options) if copies else bucket.write(data)
    assert bucket.listing() == []


def test_such_a_server_is_refused_again_where_the_claim_cannot_be_deleted(bucket, s3, data):
    s3.fault = lambda seen: 403 if seen.method == "DELETE" else "ignore condition"
    for _ in range(2):
        with pytest.raises(OSError, match="ignores If-None-Match"):
            bucket.write(data)
    assert bucket.listing() == [".fst-claim"]
