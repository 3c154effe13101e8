"""Damaged shards give CorruptStoreError or the right rows, and verify names exactly the rest."""

import errno
import os

import numpy as np
import pytest
from oracles import read_with_zarr, shard_files
from safety.damage import (
    DAMAGE,
    ROWS,
    TRUTH,
    damage,
    flip,
    numbers_in,
    store_to_damage,
    swap,
    undamaged_rows,
)
from safety.jobs import LAYOUT, OPTIONS, contents, plain, rows

import featurestore as fst
from featurestore._read.chunks import cache
from featurestore._storage.local import LocalBlob

pytestmark = pytest.mark.usefixtures("small_shards")

ARRAYS = ["x", "s", "r", "r_offsets"]
each_damage = pytest.mark.parametrize("kind", DAMAGE)


@pytest.fixture
def path(scratch):
    return store_to_damage(scratch)


def read_slice(store):
    return numbers_in(contents(store))


def read_scattered(store):
    order = np.arange(len(store))[::-1]
    return numbers_in(plain({name: store[name][order] for name in store.columns}))


def read_batches(store, **options):
    return [n for batch in store.batches(7, **options) for n in numbers_in(plain(batch))]


def read_shuffled(store):
    return read_batches(store, shuffle=True, seed=0, memory="32KB")


def read_copy(store):
    target = f"{store._view.location}-copy"
    return read_slice(fst.write(target, store, mode="w"))


def read_dask(store):
    x, s = (a.compute(scheduler="sync") for a in store.to_dask("x", "s", memory="32KB"))
    sums = store["r"].pool("sum").compute(scheduler="sync")
    numbers = [int(text.split()[1]) for text in s]
    assert x.tolist() == [TRUTH["x"][n] for n in numbers]
    assert sums[:, 0].tolist() == [n * (n % 4) for n in numbers]
    return numbers


READERS = [read_slice, read_scattered, read_batches, read_shuffled, read_copy, read_dask]


@each_damage
@pytest.mark.parametrize("name", ARRAYS)
def test_every_read_path_refuses_damage_and_reads_the_rest(path, name, kind, each_decoder):
    damage(path, name, kind)
    store, column = fst.open(path), name.removesuffix("_offsets")
    bad = ~undamaged_rows(store)
    for read in READERS:
        with pytest.raises(fst.CorruptStoreError, match=str(path)):
            read(store)
        if not bad.all():
            assert sorted(read(store.filter(~bad))) == np.flatnonzero(~bad).tolist()
    for row in range(ROWS):
        try:
            value = np.asarray(store[column][row]).tolist()
        except fst.CorruptStoreError:
            assert bad[row]
        else:
            assert value == TRUTH[column][row]
            # An empty row between damaged ones has no bytes to lose.
            assert not bad[row] or value == []
    store.select([other for other in store.columns if other != column]).verify()


def test_no_flipped_bit_reads_as_other_data(scratch, each_decoder):
    """Every byte of a shard, raw and under each compressor."""
    x = np.arange(24, dtype=np.float32).reshape(6, 4)
    for compression in ("none", "fast", "small", "packed"):
        store = fst.write(scratch / compression, {"x": x}, compression=compression, chunk_size=128)
        (file,) = shard_files(scratch / compression, "x")
        for position in range(file.stat().st_size):
            flip(file, position, position % 8)
            cache.reset()
            with pytest.raises(fst.CorruptStoreError):
                store["x"][:]
            flip(file, position, position % 8)
        assert store["x"][:].tolist() == x.tolist()


def test_rows_that_a_killed_run_never_committed_are_refused(scratch):
    """The shard has the right id, number and row count, and is still not the committed one."""
    path = scratch / "store"
    fst.write(path, rows(0, 3), **OPTIONS)
    root = (path / "zarr.json").read_bytes()
    fst.write(path, rows(3, 7, version=1), mode="a")
    (path / "zarr.json").write_bytes(root)
    uncommitted = shard_files(path, "x")[0].read_bytes()
    store = fst.write(path, rows(3, 7), mode="a")
    shard_files(path, "x")[0].write_bytes(uncommitted)
    with pytest.raises(fst.CorruptStoreError, match="an earlier run"):
        store["x"][:]


@pytest.mark.parametrize("compression", ["none", "fast"])
def test_an_intact_chunk_in_the_place_of_another_is_refused(scratch, compression, each_decoder):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    store = fst.write(scratch / "store", {"x": x}, compression=compression, chunk_size=16)
    (file,), size = shard_files(scratch / "store", "x"), {"none": 20, "fast": 36}[compression]
    data = file.read_bytes()
    file.write_bytes(data[:size] * 2 + data[2 * size :])
    assert read_with_zarr(scratch / "store")["x"].tolist() == x[[0, 0, 2]].tolist()
    with pytest.raises(fst.CorruptStoreError):
        store["x"][:]
    assert undamaged_rows(store).tolist() == [True, False, True]


def test_a_shard_of_another_column_is_refused(scratch):
    store = fst.write(scratch / "store", {"a": np.arange(9), "b": -np.arange(9)})
    swap(*(shard_files(scratch / "store", name)[0] for name in "ab"))
    with pytest.raises(fst.CorruptStoreError, match="another store or column"):
        store["a"][:]


def test_a_shard_can_have_many_authors(scratch):
    path = scratch / "store"
    stores = [fst.write(path, {"y": [n]}, mode="a") for n in range(20)]
    for count, store in enumerate(stores, 1):
        assert store["y"][:].tolist() == list(range(count))


def test_verify_names_each_range_exactly(scratch, each_decoder):
    path = scratch / "store"
    store = fst.write(path, rows(0, 45), compression="none", **OPTIONS)
    x = shard_files(path, "x")  # Shards of 8 rows, in chunks of 4 rows and 516 bytes.
    flip(x[0], 516)
    x[2].unlink()
    x[3].unlink()
    os.truncate(x[5], 10)
    # Items 8 to 16. Rows 0 to 4 have 6 items, and rows 5, 6, 7, 8, 9, 10 have 1, 2, 3, 0, 1, 2.
    flip(shard_files(path, "r")[0], 516)
    with pytest.raises(fst.CorruptStoreError, match="4 places") as caught:
        store.verify()
    assert [found[:4] for found in caught.value.damage] == [
        (str(path), *where) for where in [("x", 4, 8), ("x", 16, 32), ("x", 40, 45), ("r", 6, 12)]
    ]
    store.take([0, 3, 12, 39]).verify()
    with pytest.raises(fst.CorruptStoreError) as caught:
        fst.concat([store.take([0]), store.take([41, 1])]).verify()
    assert [found[1:4] for found in caught.value.damage] == [("x", 40, 45)]


def test_verify_follows_damage_to_both_offsets_and_items(path):
    flip(shard_files(path, "r_offsets")[0], 20)
    shard_files(path, "r")[-1].unlink()
    store = fst.open(path)
    ends = np.cumsum(np.arange(ROWS) % 4)
    expected = np.arange(ROWS) <= 64  # A chunk holds 64 offsets.
    expected[np.flatnonzero(ends > (ends[-1] - 1) // 16 * 16)[0] :] = True
    assert (~undamaged_rows(store)).tolist() == expected.tolist()


def test_a_bad_sector_is_damage_to_verify_and_an_os_error_to_readers(path, monkeypatch):
    real = LocalBlob.tail
    inode = shard_files(path, "x")[1].stat().st_ino

    def tail(blob, length):
        if os.fstat(blob.descriptor).st_ino == inode:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(blob, length)

    monkeypatch.setattr(LocalBlob, "tail", tail)
    # The kernel would fail on that sector too, and leave the shard to Python.
    monkeypatch.setattr("featurestore._read.chunks.decode_shards", lambda *arguments: False)
    assert np.flatnonzero(~undamaged_rows(fst.open(path))).tolist() == list(range(8, 16))
    with pytest.raises(fst.FeatureStoreError) as caught:
        fst.open(path)["x"][:]
    assert caught.value.errno == errno.EIO


@pytest.mark.parametrize("spoil", [os.unlink, lambda file: flip(file, 0), lambda f: flip(f, 6)])
def test_a_writer_restores_an_arrays_metadata(path, spoil):
    spoil(path / "x" / "zarr.json")
    assert contents(fst.open(path)) == TRUTH
    with pytest.raises(fst.CorruptStoreError, match="affects no row"):
        fst.open(path).verify()
    fst.writer(path, mode="a").close()
    fst.open(path).verify()


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("kind", ["flipped index", "emptied", "missing"])
def test_a_damaged_tail_is_not_appended_to(path, name, kind):
    damage(path, name, kind)
    with pytest.raises(fst.CorruptStoreError, match="cannot append"):
        fst.writer(path, mode="a")


@pytest.mark.parametrize("position", [20, 600], ids=["a whole chunk", "the last chunk"])
def test_a_flipped_bit_in_the_tail_is_not_appended_to(scratch, position):
    fst.write(scratch / "store", {"x": rows(0, 7)["x"]}, compression="none", **LAYOUT)
    flip(shard_files(scratch / "store", "x")[0], position)
    with pytest.raises(fst.CorruptStoreError, match="cannot append"):
        fst.writer(scratch / "store", mode="a")


def test_a_tail_that_is_damaged_under_the_writer_gets_no_new_checksum(path):
    writer = fst.writer(path, mode="a")
    flip(shard_files(path, "x")[-1], 20)
    writer.append(rows(ROWS, ROWS + 1))
    with pytest.raises(fst.CorruptStoreError, match="changed under the writer"):
        writer.close()
    assert len(fst.open(path)) == ROWS


def test_damage_in_earlier_rows_does_not_stop_an_append(path):
    for file in shard_files(path, "x")[:-1]:
        file.unlink()
    fst.write(path, rows(ROWS, ROWS + 1), mode="a")
    assert contents(fst.open(path).take(slice(144, None))) == plain(rows(144, ROWS + 1))


@each_damage
def test_a_damaged_column_can_be_dropped_and_computed_again(path, kind):
    damage(path, "x", kind)
    fst.drop_columns(path, "x")
    assert not (path / "x").exists()
    assert contents(fst.add_columns(path, {"x": rows(0, ROWS)["x"]}, **LAYOUT)) == TRUTH


@each_damage
def test_a_damaged_column_can_be_overwritten(path, kind):
    damage(path, "r", kind)
    store = fst.add_columns(path, {"r": rows(0, ROWS)["r"]}, overwrite=True, **OPTIONS)
    assert contents(store) == TRUTH


@each_damage
def test_a_damaged_store_can_be_replaced(path, kind):
    damage(path, "r", kind)
    assert contents(fst.write(path, rows(0, 2), mode="w", **OPTIONS)) == plain(rows(0, 2))
