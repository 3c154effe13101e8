"""`fst.copy`, between disks and object stores."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from oracles import (
    assert_holds,
    assert_same,
    our_threads,
    peak_of,
    read_with_zarr,
    shard_files,
    tree,
)
from safety import faults

import featurestore as fst
from featurestore._cli import main
from featurestore._format import schema
from featurestore._storage import clients
from featurestore._write import copy

pytestmark = pytest.mark.usefixtures("small_shards")


def rows(start, stop):
    numbers = np.arange(start, stop)
    x = np.sin(np.outer(numbers + 1, np.arange(1, 33))).astype("float32")
    return {
        "x": x,
        "int8": x,
        "packed": np.maximum(x, 0),
        "clip": [x[row, : number % 4] for row, number in enumerate(numbers)],
        "name": [f"n{number}" for number in numbers],
        "y": numbers,
    }


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source.zarr"
    options = {"precision": {"int8": "int8"}, "compression": {"packed": "packed"}, "ragged": "clip"}
    fst.write(path, rows(0, 21), chunk_size=256, attrs={"layer": 4}, **options)
    return path


@pytest.fixture
def tagged(tmp_path, data):
    """Two tags, whose order is not that of their names, and which share shards with the store."""
    path = tmp_path / "tagged.zarr"
    fst.write(path, {name: values[:10] for name, values in data.items()}, chunk_size=256)
    fst.tag(path, "old")
    fst.update(path, {"y": [-1]}, rows=[3])
    fst.tag(path, "new")
    fst.delete(path, [9])
    return path


def assert_copied(source, destination, options=None):
    """Plain zarr reads the same from both, and from each tag."""
    tags = fst.open(source).tags
    assert fst.open(destination, storage_options=options).tags == tags
    for folder in ("", *(f"/.fst-tags/{tag}" for tag in tags)):
        ours = zarr.open_group(f"{destination}{folder}", mode="r", storage_options=options)
        theirs = zarr.open_group(f"{source}{folder}", mode="r")
        assert ours.metadata == theirs.metadata
        for name, array in theirs.arrays():
            assert_same(ours[name][...], array[...])


def before_file(number, action, monkeypatch):
    """Call `action` once a copy has begun this many files."""
    fetch, count = copy._Copier._fetch, itertools.count()

    def hooked(*arguments):
        if next(count) == number:
            action()
        fetch(*arguments)

    monkeypatch.setattr(copy, "_THREADS", 1)
    monkeypatch.setattr(copy._Copier, "_fetch", hooked)


def interrupt():
    raise KeyboardInterrupt


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def test_there_and_back_every_byte_is_the_same(source, place, tmp_path):
    fst.tag(source, "v1")
    fst.write(source, rows(21, 30), mode="a")
    fst.rename_columns(source, {"x": "z"})
    fst.delete(source, [28])
    there = fst.copy(source, place.url, place.options)
    there.verify()
    assert_holds(there, read_with_zarr(source))
    back = fst.copy(place.url, tmp_path / "back.zarr", place.options)
    assert tree(tmp_path / "back.zarr") == tree(source) and not our_threads()
    splits = (store.split([0.5, 0.5])[0]["y"][:] for store in (back, there, fst.open(source)))
    assert len(set(map(tuple, splits))) == 1
    shards = [tmp_path / "back.zarr" / key for key in ("z/c/0/0", ".fst-tags/v1/x/c/0/0")]
    assert shards[0].samefile(shards[1]) and not shards[0].samefile(source / "z/c/0/0")
    assert_holds(fst.restore(tmp_path / "back.zarr", "v1").select(["y"]), {"y": np.arange(21)})


@pytest.mark.parametrize("name", ["v1", "v2", "v3", "indexed"])
def test_stores_of_each_format_keep_every_byte(name, memory, path):
    frozen = Path(__file__).parents[1] / "frozen" / f"{name}.zarr"
    fst.copy(frozen, memory.url)
    fst.copy(memory.url, path)
    assert tree(path) == tree(frozen)


def test_a_store_with_no_rows(place, tmp_path):
    fst.writer(tmp_path / "empty.zarr").close()
    assert not len(fst.copy(tmp_path / "empty.zarr", place.url, place.options))


def test_shared_shards_are_sent_and_fetched_once(tagged, bucket, s3, path, monkeypatch):
    sent, put_new = [], clients.S3Client.put_new
    monkeypatch.setattr(clients.S3Client, "put_new", lambda *a: (sent.append(a[1]), put_new(*a)))
    fst.copy(tagged, bucket.url, s3.options)
    distinct = len({file.stat().st_ino for file in tagged.rglob("c/**/*") if file.is_file()})
    assert sum("/c/" in url for url in sent) == distinct
    assert sent[0].endswith(".fst-claim") and sent[-1] == f"{bucket.url}/zarr.json"
    assert_copied(tagged, bucket.url, s3.options)
    s3.reset()
    fst.copy(bucket.url, path, s3.options)
    assert len({seen.key for seen in s3.seen if seen.is_data}) == distinct
    assert_copied(tagged, path)


def test_between_urls_that_can_neither_list_nor_duplicate(tagged, memory, monkeypatch):
    monkeypatch.setattr(clients.Client, "duplicate", lambda *_: False)
    fst.copy(tagged, f"{memory.url}/a")
    fst.copy(f"{memory.url}/a", f"{memory.url}/b")
    monkeypatch.setattr(clients.Client, "sizes", lambda *_, deep: {})
    assert_copied(tagged, f"{memory.url}/b")


def test_a_source_whose_swap_was_interrupted(tagged, path):
    expected = tree(tagged)
    (tagged / ".fst-finished").touch()
    tagged.rename(f"{tagged}.fst-swap")
    fst.copy(tagged, path)
    assert tree(path) == expected
    shutil.rmtree(f"{tagged}.fst-swap")


def test_one_tag_becomes_a_store(tagged, path, data):
    result = CliRunner().invoke(main, ["copy", str(tagged), str(path), "--tag", "old"])
    assert result.exit_code == 0 and "10 rows" in result.output
    assert_holds(fst.open(path), {name: values[:10] for name, values in data.items()})
    assert fst.open(path).tags == ()


def test_only_the_same_copy_may_be_there(tagged, place, source):
    def run(path=tagged):
        return fst.copy(path, place.url, place.options)

    assert run().tags == run().tags == ("old", "new")
    with pytest.raises(FileExistsError, match="not a whole copy"):
        run(source)
    with pytest.raises(FileExistsError, match="is the source"):
        run(place.url)
    with pytest.raises(FileExistsError, match="inside it"):
        fst.copy(place.url, f"{place.url}/x/c/9", place.options)
    shard = place.get(key := ".fst-tags/old/y/c/0")
    place.delete(key)
    with pytest.raises(FileExistsError, match="not a whole copy"):
        run()
    place.set(key, shard)
    fst.update_attrs(tagged, {"a": 1})
    with pytest.raises(FileExistsError, match="not a whole copy"):
        run()


def test_other_peoples_files_stay_where_they_are(source, place, tmp_path):
    place.set("notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="empty"):
        fst.copy(source, place.url, place.options)
    assert place.listing() == ["notes.txt"]
    place.delete()
    (source / "README.md").write_text("mine")
    with pytest.warns(UserWarning, match=r"leaves them out: 'README\.md'"):
        store = fst.copy(source, place.url, place.options)
    assert "README.md" not in place.listing()
    with pytest.raises(TypeError, match=r"fst\.write"):
        fst.copy(store, tmp_path / "other.zarr")


@pytest.mark.parametrize("stop", [22, 70])
def test_rows_appended_meanwhile_are_left_out(source, place, stop, monkeypatch):
    before = tree(source)
    before_file(0, lambda: fst.write(source, rows(21, stop), mode="a"), monkeypatch)
    fst.copy(source, place.url, place.options)
    assert len(fst.open(source)) == stop
    assert {Path(key): place.get(key) for key in place.listing()} == before


@pytest.mark.parametrize(
    "change",
    [
        lambda path: fst.update(path, {"x": np.ones((2, 32), "float32")}, rows=[0, 20]),
        lambda path: fst.delete(path, [0]),
        lambda path: fst.rename_columns(path, {"y": "z"}),
        lambda path: fst.write(path, {"x": np.arange(3)}, mode="w"),
    ],
)
def test_a_change_meanwhile_is_no_damage_and_no_mix(source, path, change, monkeypatch):
    before_file(2, lambda: change(source), monkeypatch)
    with pytest.raises(fst.StaleStoreError, match="Run the copy again"):
        fst.copy(source, path)
    assert not path.exists()
    fst.copy(source, path)
    assert tree(path) == tree(source)


def test_an_upload_continues_after_an_append_but_not_an_update(source, memory, monkeypatch):
    for name in "ab":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_file(6, interrupt, patch)
            fst.copy(source, f"{memory.url}/{name}")
    fst.write(source, rows(21, 30), mode="a")
    assert_holds(fst.copy(source, f"{memory.url}/a"), read_with_zarr(source))
    fst.update(source, {"x": np.ones((1, 32), "float32")}, rows=[0])
    with pytest.raises(FileExistsError, match="x/c/0/0 holds other values"):
        fst.copy(source, f"{memory.url}/b")
    assert "b/zarr.json" not in memory.listing()


@pytest.mark.damages_store
@pytest.mark.parametrize(
    "damage", [lambda file: flip(file, 3), lambda file: flip(file, -9), os.remove]
)
def test_damage_is_not_copied(source, place, damage):
    damage(shard_files(source, "x")[1])
    with pytest.raises(fst.CorruptStoreError, match="x/c/1/0 is damaged") as caught:
        fst.copy(source, place.url, place.options)
    assert not isinstance(caught.value, fst.StaleStoreError) and not our_threads()
    with pytest.raises(FileNotFoundError):
        place.open()


def test_a_damaged_index_is_not_copied(tmp_path, path):
    source = shutil.copytree(Path(__file__).parents[1] / "frozen/indexed.zarr", tmp_path / "a.zarr")
    flip(source / "x/.fst-index-cosine", 100)
    with pytest.raises(fst.CorruptStoreError, match=r"fst\.drop_index"):
        fst.copy(source, path)
    fst.drop_index(source, "x")
    fst.copy(source, path)
    assert tree(path) == tree(source)


def test_a_rerun_keeps_sound_shards_and_replaces_others(source, path, monkeypatch):
    before_file(4, interrupt, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        fst.copy(source, path)
    sound, damaged = shard_files(f"{path}.fst-copy", "x")
    os.link(sound, kept := path.with_name("kept"))
    flip(damaged, 3)
    fst.copy(source, path)
    assert tree(path) == tree(source) and kept.samefile(path / "x/c/0/0")


def test_a_kill_at_any_step_leaves_all_or_nothing(tagged, path):
    expected = tree(tagged)
    for step in itertools.count(0, 3):

        def job(step=step):
            copy._THREADS = 1
            with faults.intercepted(faults.AtCall(step, faults.kill)):
                fst.copy(tagged, path)

        was_killed = faults.was_killed(faults.start(job))
        assert not path.exists() or tree(path) == expected
        with faults.intercepted(faults.unhindered):
            fst.copy(tagged, path)
        assert tree(path) == expected and not list(path.parent.glob("*.fst-*"))
        if not was_killed:
            break
        shutil.rmtree(path)
    assert step > 30
    assert_copied(tagged, path)


def test_killed_uploads_and_downloads_continue(tagged, bucket, s3, path, tmp_path):
    environment = os.environ | {
        "AWS_ACCESS_KEY_ID": s3.options["key"],
        "AWS_SECRET_ACCESS_KEY": s3.options["secret"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": s3.options["endpoint_url"],
        "FSSPEC_S3_ENDPOINT_URL": s3.options["endpoint_url"],
        "TMPDIR": str(tmp_path),
    }

    def kill_at(method, key, *paths):
        def fault(seen):
            if seen.method == method and seen.key.endswith(key):
                child.kill()
                return 503
            return None

        s3.fault = fault
        command = [sys.executable, "-m", "featurestore", "copy", *paths, "--memory", "1KB"]
        child = subprocess.Popen(command, env=environment)
        assert child.wait() == -signal.SIGKILL
        s3.reset()

    for key in ("store.zarr/x/c/2/0", "new/zarr.json"):
        kill_at("PUT", key, tagged, bucket.url)
        with pytest.raises(FileNotFoundError, match="not finished"):
            bucket.open()
    there = {key for key in bucket.listing() if "/c/" in key}
    fst.copy(tagged, bucket.url, s3.options)
    assert there and not [seen for seen in s3.seen if seen.method == "PUT" and seen.is_data]
    assert_copied(tagged, bucket.url, s3.options)

    kill_at("GET", "store.zarr/y/c/0", bucket.url, path)
    assert not path.exists()
    fst.copy(bucket.url, path, s3.options)
    assert not [seen for seen in s3.seen if seen.key.endswith("store.zarr/x/c/0/0")]
    assert_copied(tagged, path)


def test_it_keeps_to_memory(path, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 4 << 20)
    fst.write(tmp_path / "large.zarr", {"x": rng.random((4096, 512))})
    assert peak_of(lambda: fst.copy(tmp_path / "large.zarr", path, memory="2MB")) < 2 << 20
