"""A Store keeps giving its own rows, or says to refresh, whatever writers do meanwhile."""

import contextlib
import os
import pickle
import resource
import shutil

import numpy as np
import pytest
from oracles import open_files
from safety import faults
from safety.jobs import LAYOUT, OPTIONS, contents, listing, plain, rows

import featurestore as fst
from featurestore._format import schema
from featurestore._read.chunks import cache

pytestmark = pytest.mark.usefixtures("small_shards")


def while_running(pid):
    while not (status := os.waitpid(pid, os.WNOHANG))[0]:
        yield
    assert status[1] == 0


def test_readers_keep_their_snapshots_while_another_process_appends(scratch):
    path = scratch / "store"
    first = fst.write(path, rows(0, 3), **OPTIONS)
    asked, ask = os.pipe()

    def append():
        for start in range(3, 63, 20):
            with fst.writer(path, mode="a") as writer:
                for row in range(start, start + 20):
                    if row % 4 == 0:
                        os.read(asked, 1)  # So that the reader sees many states, however slow.
                    writer.append(rows(row, row + 1))
                    writer.commit()

    seen = {3: first}
    for _ in while_running(faults.start(append)):
        os.write(ask, b".")
        store = fst.open(path)
        assert contents(store) == plain(rows(0, len(store)))
        cache.reset()
        assert contents(first) == plain(rows(0, 3))
        seen[len(store)] = pickle.loads(pickle.dumps(store))
    os.close(asked), os.close(ask)
    assert len(fst.open(path)) == 63
    for count, store in seen.items():
        assert contents(store) == plain(rows(0, count))
    first.verify()


@pytest.mark.parametrize("exchange", [True, False])
def test_readers_never_mix_two_stores_while_another_process_replaces(scratch, exchange):
    path = scratch / "store"
    fst.write(path, rows(0, 9), **OPTIONS)

    def replace():
        with faults.intercepted(faults.unhindered, exchange=exchange):
            for version in range(1, 16):
                fst.write(path, rows(0, 9, version), mode="w", **OPTIONS)

    versions = [plain(rows(0, 9, version)) for version in range(16)]
    for _ in while_running(faults.start(replace)):
        try:
            assert contents(fst.open(path)) in versions
        except fst.StaleStoreError as error:
            assert "refresh" in str(error)
        except (FileNotFoundError, fst.CorruptStoreError):
            assert not exchange  # The two renames can overtake a slow reader.
    assert contents(fst.open(path)) == versions[-1]


def replace(path):
    fst.write(path, rows(0, 20, version=1), mode="w", **OPTIONS)


def recreate(path):
    shutil.rmtree(path)
    fst.write(path, rows(0, 20, version=1), **OPTIONS)


def overwrite(path):
    fst.add_columns(path, rows(0, 20, version=1), overwrite=True, **OPTIONS)


def drop_and_add(path):
    fst.add_columns(path, {"keep": np.arange(20)})
    fst.drop_columns(path, ["x", "r", "s"])
    fst.add_columns(path, rows(0, 20, version=1), **OPTIONS)


def update(path):
    fst.update(path, rows(0, 20, version=1), rows=np.ones(20, bool))


def delete(path):
    fst.write(path, rows(0, 20, version=1), mode="a")
    fst.delete(path, range(20))


def restore(path):
    fst.tag(path, "first")
    update(path)
    fst.tag(path, "second")
    fst.restore(path, "first")
    fst.restore(path, "second")


CHANGES = [replace, recreate, overwrite, drop_and_add, update, delete, restore]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["x", "r", "s"])
def test_an_old_store_gives_its_own_rows_or_says_to_refresh(path, change, name):
    old = fst.write(path, rows(0, 20), **OPTIONS)
    pickled, lazy = pickle.dumps(old), old["x"].to_dask()
    own = np.asarray(old[name][1]).tolist()
    change(path)
    with contextlib.suppress(fst.CorruptStoreError):
        assert np.asarray(old[name][1]).tolist() == own  # It may come from the cache.
    assert contents(fst.open(path).select(name)) == plain({name: rows(0, 20, version=1)[name]})
    cache.reset()
    for store in (old, pickle.loads(pickled)):
        column = store[name]
        for read in (column.__iter__, store.batches(4).__iter__, lambda c=column: c[[1]]):
            with pytest.raises(fst.StaleStoreError, match="refresh"):
                list(read())
    for read in (old.verify, lazy.compute):
        with pytest.raises(fst.StaleStoreError, match="refresh"):
            read()


@pytest.mark.parametrize(
    "change",
    [
        *CHANGES,
        lambda path: fst.rename_columns(path, {"x": "z"}),
        lambda path: fst.delete(path, range(16, 20)),
        lambda path: fst.update(path, {"x": rows(0, 1)["x"]}, rows=[19]),
    ],
)
def test_verify_says_that_an_old_store_is_out_of_date(path, change):
    old = fst.write(path, rows(0, 20), **OPTIONS)
    change(path)
    with pytest.raises(fst.StaleStoreError, match="has changed") as caught:
        old.verify()
    assert "Found damage" not in str(caught.value)


@pytest.mark.damages_store
def test_verify_still_finds_damage_in_a_store_that_has_grown(path):
    old = fst.write(path, rows(0, 20), **OPTIONS)
    fst.write(path, rows(20, 22), mode="a")
    (path / "x/c/2/0").write_bytes(b"")
    with pytest.raises(fst.CorruptStoreError, match="Found damage"):
        old.verify()


@pytest.mark.parametrize("row", [1, 19])
def test_no_cache_mixes_the_rows_from_before_and_after_an_update(path, row):
    """Row 1 is in a full shard, and an update of it leaves the last shard's author alone."""
    old = fst.write(path, {"x": (x := rows(0, 20)["x"])}, **LAYOUT)
    assert old["x"][row].tolist() == x[row].tolist()
    assert fst.update(path, {"x": -x[:1]}, rows=[row])["x"][row].tolist() == (-x[0]).tolist()
    assert old["x"][row].tolist() == x[row].tolist()
    cache.reset()
    assert old["x"][8:16].tolist() == x[8:16].tolist()
    with pytest.raises(fst.StaleStoreError, match="refresh"):
        old["x"][row]


def test_a_pass_that_an_update_overtakes_gives_no_new_row(path):
    x = rows(0, 400)["x"]
    batches = fst.write(path, {"x": x}, **LAYOUT).batches(4, shuffle=True, memory="16KB")
    next(batches)
    fst.update(path, {"x": -1 - x}, rows=range(400))
    with pytest.raises(fst.StaleStoreError, match="refresh"):
        for batch in batches:
            assert (batch["x"] >= 0).all()


def test_an_old_store_still_reads_the_columns_that_were_not_overwritten(path):
    old = fst.write(path, rows(0, 20), **OPTIONS)
    fst.add_columns(path, {"x": np.arange(20)}, overwrite=True)
    assert contents(old.select("r", "s")) == plain({n: rows(0, 20)[n] for n in "rs"})


def test_copies_that_diverge_do_not_share_cached_rows(tmp_path):
    fst.write(tmp_path / "a", {"y": [0]})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    a, b = (fst.write(tmp_path / name, {"y": [n]}, mode="a") for n, name in enumerate("ab", 1))
    assert (a["y"][1], b["y"][1]) == (1, 2)


def test_reading_needs_no_write_permission(scratch):
    path = scratch / "store"
    fst.write(path, rows(0, 20), **OPTIONS)
    (scratch / ".store.lock").unlink()

    def read():
        store = fst.open(path)
        store.verify()
        assert contents(store) == plain(rows(0, 20))
        assert sum(len(batch["x"]) for batch in store.batches(3, shuffle=True)) == 20

    def read_as_nobody():
        faults.drop_privileges()
        cache.reset()
        read()
        for write in (lambda: fst.writer(path, mode="a"), lambda: fst.drop_columns(path, "x")):
            with pytest.raises(PermissionError, match=str(path)) as caught:
                write()
            assert isinstance(caught.value, fst.FeatureStoreError)

    read()  # Imports what it needs, which may lie where the other user cannot read.
    before = listing(scratch)
    for entry in [scratch, *scratch.rglob("*")]:
        entry.chmod(0o555 if entry.is_dir() else 0o444)
    faults.in_child(read_as_nobody)
    assert listing(scratch) == before


def test_thousands_of_shards_need_few_descriptors(scratch, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 8)
    path, y = scratch / "store", np.arange(2100)

    def work():
        spare = len(os.listdir("/dev/fd")) + 12
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare, spare))
        os.environ["FEATURESTORE_THREADS"] = "4"
        store = fst.write(path, {"y": y}, chunk_size=8)
        assert len(os.listdir(path / "y" / "c")) == len(y)
        assert store["y"][::-1].tolist() == y[::-1].tolist()
        batches = store.batches(500, shuffle=True)
        assert sorted(np.concatenate([batch["y"] for batch in batches])) == y.tolist()
        store.verify()
        assert not open_files(scratch)

    faults.in_child(work)


def test_a_store_holds_no_file_open(path):
    store = fst.write(path, rows(0, 20), ragged=["r"], **LAYOUT)
    contents(store)
    assert not open_files(path.parent)
