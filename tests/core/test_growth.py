"""Chunks follow the values, and memory and time follow the work."""

import os
from dataclasses import replace

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import peak_of

import featurestore as fst
from featurestore._format import limits
from featurestore._format.codecs import RAW
from featurestore._format.schema import BYTES, ArraySpec
from featurestore._read.scan import scan, scan_values
from featurestore._sources.base import Source
from featurestore._write import appender, chunking

MB = 1 << 20
SHORT = [f"row {n}" for n in range(600)]
LONG = [f"{n:03}" * 100_000 for n in range(40)]


def chunk_rows(path, name="s"):
    return zarr.open_array(path / name, mode="r").chunks[0]


def in_fours(values):
    return ({"s": values[start : start + 4]} for start in range(0, len(values), 4))


def one_writer(path, mode="x"):
    with fst.writer(path, mode=mode) as writer:
        writer.append(s=SHORT)
        writer.commit()
        for batch in in_fours(LONG):
            writer.append(batch)


def replacing(path):
    fst.write(path, {"old": [1]})
    one_writer(path, "w")


def sessions(path):
    fst.write(path, {"s": SHORT})
    for batch in in_fours(LONG):
        fst.write(path, batch, mode="a")


def resumed_import(path):
    class Files(Source):
        fails = True

        def fingerprint(self):
            return "the same files"

        def batches(self, start, options):
            yield from [{"s": SHORT}] * (not start)
            if self.fails:
                raise KeyboardInterrupt
            yield from in_fours(LONG)

    with pytest.raises(KeyboardInterrupt):
        fst.write(path, Files())
    assert len(fst.open(path)) == len(SHORT)
    Files.fails = False
    fst.write(path, Files())


def added(path):
    fst.write(path, {"n": np.arange(len(SHORT + LONG))})
    fst.add_columns(path, iter([{"s": SHORT}, *in_fours(LONG)]))


def updated(path):
    fst.write(path, {"s": SHORT + [""] * len(LONG)})
    fst.update(path, in_fours(LONG), rows=slice(len(SHORT), None))


def upserted(path):
    fst.write(path, {"s": SHORT, "id": np.arange(len(SHORT))})
    fst.update(path, {"s": LONG, "id": 1000 + np.arange(len(LONG))}, on="id", insert=True)


@pytest.mark.parametrize(
    "write", [one_writer, replacing, sessions, resumed_import, added, updated, upserted]
)
def test_long_values_after_short_ones_get_small_chunks(path, write):
    write(path)
    assert fst.open(path)["s"][:].tolist() == SHORT + LONG
    assert chunk_rows(path) * len(LONG[0]) < 5 * MB
    assert sorted(os.listdir(path.parent)) == [f".{path.name}.lock", path.name]
    assert fst.open(path)._view.spec("s").raw_bytes == sum(map(len, SHORT + LONG))


def test_ragged_bytes_follow_too(path):
    rows = [[b"a", b"b"]] * 300 + [[text.encode() for text in LONG]]
    fst.write(path, {"s": rows[:-1]}, ragged=["s"])
    store = fst.write(path, {"s": rows[-1:]}, mode="a")
    assert [row.tolist() for row in store["s"][:]] == rows
    assert chunk_rows(path) <= 16


def test_tags_and_files_last_and_earlier_stores_need_a_refresh(path):
    old = fst.write(path, {"s": SHORT, "n": np.arange(len(SHORT))})
    fst.tag(path, "v1")
    test = old.split([0.8, 0.2])[1]
    expected = test["s"][:].tolist()
    with fst.writer(path, mode="a") as writer:
        (path / "s" / "notes.txt").write_text("mine")
        writer.append(s=LONG, n=np.arange(len(LONG)))
    with pytest.raises(fst.StaleStoreError, match="refresh"):
        next(test.batches(8))
    assert old["n"][:].tolist() == list(range(len(SHORT)))
    assert test.refresh()["s"][:].tolist() == expected
    assert fst.open(path, tag="v1")["s"][:].tolist() == SHORT
    assert (path / "s" / "notes.txt").read_text() == "mine"
    assert fst.restore(path, "v1")["s"][:].tolist() == SHORT


def test_a_refused_batch_leaves_the_layout_alone(path):
    old = fst.write(path, {"s": SHORT, "n": np.arange(len(SHORT))})
    with fst.writer(path, mode="a") as writer:
        with pytest.raises(fst.SchemaError):
            writer.append(s=LONG, n=np.full(len(LONG), 0.5))
        writer.append(s=["last"], n=[0])
    assert next(old.batches(1000))["s"].tolist() == SHORT
    assert fst.open(path)["s"][:].tolist() == [*SHORT, "last"]


def test_one_long_value_changes_nothing(path):
    old = fst.write(path, {"s": SHORT * 20})
    fst.write(path, {"s": ["x" * 5 * MB]}, mode="a")
    assert next(old.batches(len(SHORT)))["s"].tolist() == SHORT


def test_short_values_after_long_ones_get_large_shards(path):
    with fst.writer(path) as writer:
        writer.append(s=LONG[:1])
        for _ in range(20):
            writer.append(s=SHORT)
    assert len(os.listdir(path / "s" / "c")) <= 2
    assert fst.open(path)["s"][:].tolist() == LONG[:1] + SHORT * 20


def test_growing_values_are_written_about_twice_at_most(path, monkeypatch):
    copied, rechunked = [], appender.Appender.rechunked

    def counted(self, *args):
        copied.append(self.text_bytes)
        return rechunked(self, *args)

    monkeypatch.setattr(appender.Appender, "rechunked", counted)
    sizes = (1.02 ** np.arange(650)).astype(int)
    with fst.writer(path) as writer:
        for size in sizes:
            writer.append(s=[b"x" * size])
    assert 0 < sum(copied) < sizes.sum()


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 29)), min_size=1, max_size=4),
    st.sampled_from([256, 1 << 16, 1 << 26, 1 << 30]),
)
def test_a_new_layout_needs_no_other(runs, chunk_size):
    """Otherwise each append would write the column anew."""
    blocks = [np.full(count, 1 << power) for count, power in runs]
    sizes = np.concatenate(blocks)
    spec = chunking.fitted(ArraySpec("s", b"", BYTES, (), 1, 1, RAW), blocks, chunk_size)
    spec = replace(spec, length=len(sizes), text_bytes=int(sizes.sum()))
    assert not chunking.has_heavy_chunk(spec, sizes, chunk_size)
    assert not chunking.mean_has_drifted(spec)
    chunks = np.split(sizes, range(spec.chunk_rows, len(sizes), spec.chunk_rows))
    assert max(map(sum, chunks)) < limits.MAX_CHUNK_BYTES


def test_a_mount_point_keeps_its_chunks_and_says_so(path, monkeypatch):
    fst.write(path, {"s": SHORT})
    monkeypatch.setattr(os.path, "ismount", lambda folder: folder == str(path))
    with pytest.warns(UserWarning, match="outgrown its chunks"):
        assert fst.write(path, {"s": LONG}, mode="a")["s"][:].tolist() == SHORT + LONG


@pytest.mark.damages_store
def test_a_damaged_column_refuses_only_the_values_that_need_it_anew(path):
    fst.write(path, {"s": SHORT * 2})
    shard = path / "s" / "c" / "0"
    with fst.writer(path, mode="a") as writer:
        writer.append(s=["kept"])
        shard.write_bytes(b"\xff" + shard.read_bytes()[1:])
        with pytest.raises(fst.CorruptStoreError, match=r"written anew.*Nothing was appended"):
            writer.append(s=LONG)
        shard.write_bytes(b"\x28" + shard.read_bytes()[1:])
    assert fst.open(path)["s"][-1] == "kept"


def test_a_huge_chunk_size_costs_nothing_on_little_data(path, rng):
    x = rng.random((300, 32), np.float32)
    assert peak_of(lambda: fst.write(path, {"x": x}, chunk_size="1GB")["x"][5]) < 30 * MB
    np.testing.assert_array_equal(fst.write(path, {"x": x}, mode="a")["x"][:], np.r_[x, x])


def test_a_huge_chunk_size_holds_where_the_rows_fill_it(path):
    x = np.arange(5 << 18)
    with fst.writer(path, chunk_size="8MB", compression="none") as writer:
        for part in np.split(x, 10):
            writer.append(x=part)
    assert chunk_rows(path, "x") == 1 << 20
    np.testing.assert_array_equal(fst.open(path)["x"][:], x)


def test_long_bags_get_small_raw_chunks_by_default(tmp_path, rng):
    bags = {"x": [rng.random((4096, 256), np.float32)]}
    default = fst.write(tmp_path / "a", bags, ragged="x")._view.spec("x").values
    assert (default.chunk_rows, default.codec.compressor) == (4, "none")
    fst.write(tmp_path / "b", bags, ragged="x", chunk_size="64KB")
    fst.write(tmp_path / "c", {"x": [bags["x"][0][:100]]}, ragged="x")
    assert chunk_rows(tmp_path / "b", "x") == chunk_rows(tmp_path / "c", "x") == 64


def test_a_split_by_long_keys_holds_few_of_them(path):
    # The mean length says that all of the long ones fit in one block.
    store = fst.write(path, {"s": SHORT * 4 + LONG * 5}, compression="fast")
    assert peak_of(lambda: store.split([0.5, 0.5], key="s")) < 200 * len(LONG[0]) * 0.8
    blocks = list(scan_values(store._view, "s", 16 * MB))
    assert max(sum(map(len, block)) for block in blocks) < 5 * MB
    assert np.concatenate(blocks).tolist() == SHORT * 4 + LONG * 5


@pytest.mark.parametrize("ragged", [False, True])
def test_blocks_keep_their_rows_with_many_columns(wide_store, ragged):
    """Each block costs some time for each column, so their number must not grow too."""
    store = wide_store.select(wide_store.columns[: None if ragged else -1])
    blocks = list(scan(store._view, MB // 4))
    assert len(blocks) <= 3
    assert np.concatenate([block["c7"] for block in blocks]).tolist() == list(range(7, 2007))


@pytest.fixture(scope="module")
def wide_store(tmp_path_factory):
    data = {f"c{n}": np.arange(n, n + 2000, dtype=np.int32) for n in range(64)}
    path = tmp_path_factory.mktemp("wide") / "store.zarr"
    return fst.write(path, data | {"r": [[1]] * 2000}, ragged="r", compression="none")


def test_a_shuffle_of_many_columns_has_the_same_order(wide_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shuffled")
    options = {"shuffle": True, "seed": 1, "compression": "none"}
    wide = fst.write(folder / "wide", wide_store, memory="256KB", **options)
    narrow = fst.write(folder / "narrow", wide_store.select("c0"), **options)
    np.testing.assert_array_equal(wide["c63"][:], narrow["c0"][:] + 63)


@pytest.mark.parametrize("huge", [range(10**12), range(10**30), range(10**12, 0, -1)])
def test_a_huge_range_is_refused_at_once(path, huge):
    store = fst.write(path, {"x": np.zeros((5, 2)), "id": np.arange(5)})
    for take in store.take, store.filter, store["x"].__getitem__:
        with pytest.raises(IndexError, match="out of range for 5 rows"):
            take(huge)
    for call in (
        lambda: store["x"][huge, 0],
        lambda: store.lookup(huge),
        lambda: store["id"].isin(huge),
        lambda: fst.delete(path, huge),
        lambda: fst.delete(path, huge, on="id"),
        lambda: fst.update(path, {"id": [1]}, rows=huge),
        lambda: fst.add_columns(path, {"n": huge}),
        lambda: fst.write(path.with_name("other"), {"n": huge}),
    ):
        with pytest.raises(fst.FeatureStoreError, match=r"too many numbers|out of range"):
            call()
    assert store.take(range(3, -1, -2))["id"][:].tolist() == [3, 1]
    assert len(store.take(range(9, 9))) == 0
