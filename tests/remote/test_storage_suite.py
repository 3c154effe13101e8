"""What holds wherever a store is: on a disk, on S3, or on another fsspec file system."""

import pickle
from urllib.parse import urlsplit

import numpy as np
import pytest
from oracles import assert_holds, assert_same, our_threads, read_with_zarr

import featurestore as fst
from featurestore._format import schema
from featurestore._read import remote


@pytest.fixture
def mixed(rng, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 16 << 10)
    return {
        "x": np.maximum(rng.normal(size=(150, 8, 8)), 0).astype("float32"),
        "y": rng.integers(0, 5, 150),
        "weight": rng.random(150),
        "näme x": np.array([f"row {i}" for i in range(150)], object),
        "clip": [rng.normal(size=(i % 7, 4)) for i in range(150)],
    }


@pytest.mark.parametrize("compression", ["none", "auto"])
def test_every_kind_of_column_comes_back(place, mixed, compression, tmp_path):
    options = {"ragged": ["clip"], "chunk_size": 1024, "compression": compression}
    written = place.write(mixed, attrs={"layer": 4}, **options)
    store = pickle.loads(pickle.dumps(place.open()))
    assert written.complete and store.complete and store.attrs == {"layer": 4}
    assert store.columns == tuple(mixed)
    assert_holds(store, mixed)
    assert_holds(written, read_with_zarr(place.download(tmp_path / "copy")))
    store.verify()
    assert not our_threads()


def test_every_way_of_reading_agrees_with_numpy(place, mixed):
    store = place.write(mixed, ragged=["clip"], chunk_size=1024)
    rows = [149, 3, 3, 64, 0]
    assert_same(store["x"][rows], mixed["x"][rows])
    assert_same(store["x"][70], mixed["x"][70])
    assert_same(store["clip"][rows], [mixed["clip"][i] for i in rows])
    assert_same(store["x"].to_dask().compute(), mixed["x"])
    assert store.lookup(["row 9"], column="näme x").indices.tolist() == [9]
    train, _ = store.split([0.8, 0.2], stratify="y")
    seen = []
    for batch in train.batches(16, shuffle=True, seed=0, memory="96KB"):
        rows = [int(name[4:]) for name in batch["näme x"]]
        assert_same(batch["x"], mixed["x"][rows])
        assert_same(batch["clip"], [mixed["clip"][i] for i in rows])
        seen += rows
    assert seen != sorted(seen) == train.indices.tolist()


def test_a_store_of_no_rows(place):
    place.write({"x": np.empty((0, 3), "float32")})
    assert place.open()["x"][:].shape == (0, 3)


def test_a_root_of_more_than_one_request(place, data):
    place.write(data, attrs={"notes": "n" * 200_000})
    assert len(place.open().attrs["notes"]) == 200_000


def test_a_shuffled_copy_with_less_precision(place, data):
    store = place.write(data, shuffle=True, seed=0, precision={"x": "float16"})
    order = store["y"][:]
    assert order.tolist() != sorted(order) == list(range(22))
    assert_same(store["x"][:], data["x"][order].astype("float16"))


def test_nothing_there(place):
    with pytest.raises(FileNotFoundError, match=r"store\.zarr") as caught:
        place.open()
    assert isinstance(caught.value, fst.FeatureStoreError)


def test_a_store_is_not_written_over(place, data):
    place.write(data)
    with pytest.raises(FileExistsError, match='mode="w"'):
        place.write({"x": data["x"] + 1})
    assert_holds(place.open(), data)


def test_other_files_are_left_alone(place, data):
    place.set("notes.txt", b"mine")
    with pytest.raises(FileExistsError):
        place.write(data)
    assert place.listing() == ["notes.txt"]


def test_bad_rows_leave_nothing(place, data):
    with pytest.raises(fst.SchemaError):
        place.write(iter([data, {"x": data["x"]}]))
    assert place.listing() == []


@pytest.mark.damages_store
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "delete", "swap"])
def test_damage_is_named_and_other_rows_stay_readable(place, data, small_shards, damage):
    place.write(data, chunk_size=256)
    shard = place.get("x/c/1/0")
    if damage == "delete":
        place.delete("x/c/1/0")
    else:
        flipped = bytes([shard[0] ^ 1]) + shard[1:]
        damaged = {"flip": flipped, "cut": shard[:-9], "empty": b"", "swap": place.get("x/c/2/0")}
        place.set("x/c/1/0", damaged[damage])
    store = place.open()
    with pytest.raises(fst.CorruptStoreError, match="'x'"):
        store["x"][:]
    with pytest.raises(fst.CorruptStoreError) as caught:
        store.verify()
    assert [(d.start, d.stop) for d in caught.value.damage] == [(4, 5 if damage == "flip" else 8)]
    assert_same(store["x"][8:], data["x"][8:])


def test_a_known_index_is_never_used_on_a_replaced_shard(place, data, small_shards, tmp_path):
    """Raw chunks of the other store lie at the same offsets, and pass their checksums."""
    store = place.write(data, chunk_size=256, compression="none")
    assert_same(store["x"][0:2], data["x"][0:2])
    other = data | {"x": -data["x"]}
    fst.write(tmp_path / "other", other, chunk_size=256, compression="none")
    place.upload(tmp_path / "other")
    with pytest.raises(fst.StaleStoreError, match="has changed"):
        store["x"][2:4]
    assert_holds(place.open(), other)


def test_a_snapshot_outlives_a_copy_that_grew(place, data, small_shards, tmp_path):
    fst.write(tmp_path / "home", {"x": data["x"][:6]}, chunk_size=256)
    place.upload(tmp_path / "home")
    store = place.open()
    assert_same(store["x"][4:5], data["x"][4:5])
    fst.write(tmp_path / "home", {"x": data["x"][6:]}, mode="a")
    place.upload(tmp_path / "home")
    assert_holds(store, {"x": data["x"][:6]})
    assert_holds(place.open(), {"x": data["x"]})


def test_a_blob_gives_exact_ranges(place, data):
    storage = place.write(data)._view.snapshots[0].storage
    place.set("notes", b"0123456789")
    blob, buffers = storage.open("notes"), [bytearray(2), bytearray(3)]
    assert blob.tail(4) == (b"6789", 10) and blob.tail(99) == (b"0123456789", 10)
    assert blob.read(2, 3) == b"234" and blob.read(10, 0) == b""
    blob.read_into(1, sum(map(len, buffers)), buffers)
    assert buffers == [b"12", b"345"]
    for offset in (8, 10, 50):
        with pytest.raises(EOFError):
            blob.read(offset, 3)
    blob.close()
    place.delete("notes")
    with pytest.raises(FileNotFoundError):
        storage.open("notes").tail(1)


def test_stores_in_different_places_join(bucket, disk, data):
    both = fst.concat([bucket.write(data), disk.write(data)])
    remote.forget()
    rows = np.concatenate([b["y"] for b in both.batches(5, shuffle=True, seed=0, memory="8KB")])
    assert sorted(rows) == sorted([*data["y"], *data["y"]])


def test_one_path_on_two_hosts_is_two_stores(data):
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Hosted(MemoryFileSystem):
        """As with sftp:// and abfs://, the host is an option and no part of a path."""

        def __init__(self, host):
            super().__init__()
            self.store, self.pseudo_dirs = hosts[host], [""]

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": urlsplit(url).hostname}

        @classmethod
        def _strip_protocol(cls, url):
            return urlsplit(url).path

    hosts = {"one": {}, "two": {}}
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    fst.write("hosted://one/store.zarr", data)
    with pytest.raises(FileNotFoundError):
        fst.open("hosted://two/store.zarr")
    other = data | {"x": -data["x"]}
    fst.write("hosted://two/store.zarr", other)
    assert_holds(fst.open("hosted://one/store.zarr"), data)
    assert_holds(pickle.loads(pickle.dumps(fst.open("hosted://two/store.zarr"))), other)
    assert hosts["one"].keys() == hosts["two"].keys()
