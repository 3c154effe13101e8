"""build_index, and nearest(exact=False)."""

import functools
import itertools
import json
import multiprocessing
import os
import re
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from oracles import our_threads, tree
from safety.faults import AtCall, intercepted, kill, start, was_killed
from search.brute_force import clusters, recall

import featurestore as fst
from featurestore._base.checksums import crc32c
from featurestore._cli import main
from featurestore._format import schema
from featurestore._search import approximate, exact, index

KEY = "x/.fst-index-cosine"


@pytest.fixture
def x(rng):
    return clusters(rng, 3000)


@pytest.fixture
def queries(rng):
    return clusters(rng, 12)


@pytest.fixture
def store(path, x, monkeypatch):
    """Shards of 256 rows, the last of which is not full."""
    monkeypatch.setattr(schema, "SHARD_BYTES", 1 << 15)
    fst.write(path, {"x": x, "y": np.arange(len(x))}, chunk_size="2KB")
    return fst.build_index(path)


@pytest.fixture
def rows_read(monkeypatch):
    """The sizes of the views that are searched exactly, in place of an index."""
    sizes = []

    def search(view, *rest):
        sizes.append(len(view))
        return exact.search(view, *rest)

    # Only this module's calls count. A build searches exactly too.
    monkeypatch.setattr(approximate, "exact", SimpleNamespace(**vars(exact) | {"search": search}))
    return sizes


@pytest.mark.parametrize(
    ("metric", "dtype", "scale", "offset"),
    [
        ("cosine", "f4", 1, 0),
        ("cosine", "f2", 1, 20),
        ("cosine", "f4", 1e-25, 0),
        ("l2", "f4", 1e25, 0),
        ("l2", "f8", 1, 1e9),
        ("l2", "u1", 10, 128),
        ("dot", "f4", 1, 0),
        ("dot", "f4", 1e10, 3e10),
    ],
)
def test_it_finds_the_nearest_at_any_scale(path, rng, rows_read, metric, dtype, scale, offset):
    x, queries = np.split((clusters(rng, 6020).astype("f8") * scale + offset).astype(dtype), [6000])
    x[[3, 700]] = 0
    if x.dtype.kind == "f":
        x[0, 5], x[901, 2], x[902] = (
            np.nan,
            np.inf,
            np.finfo(dtype).max / 2 if metric == "cosine" else 0,
        )
    fst.write(path, {"x": x})
    column = fst.build_index(path, "x", metric=metric, memory="8MB")["x"]
    assert recall(column, x, queries, metric=metric) >= 0.95
    assert recall(column, x, queries[:3], 300, metric, memory="64KB") >= 0.95
    assert not rows_read
    assert not our_threads()


def test_real_pictures(path, fashion_mnist):
    x, queries = fashion_mnist[0][:10_000], fashion_mnist[2][:100]
    fst.write(path, {"x": x.reshape(-1, 28, 28)})
    column = fst.build_index(path, metric="l2")["x"]
    true = column.nearest(queries, metric="l2")[0]
    found = column.nearest(queries, metric="l2", exact=False)[0]
    assert (found[:, :, None] == true[:, None]).sum() >= 0.95 * true.size
    assert column.nearest(queries[7], metric="l2", exact=False)[0].tolist() == found[7].tolist()


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (20, 5), (40, 700)])
def test_tiny_stores(path, rng, shape):
    x = rng.normal(size=shape)
    fst.write(path, {"x": x})
    assert recall(fst.build_index(path, metric="l2")["x"], x, x[:3], metric="l2") == 1


def test_rows_in_no_list_are_found_when_they_are_the_nearest(path, rng):
    x = np.abs(clusters(rng, 300))
    x[[5, 9]], x[7] = 0, np.nan
    fst.write(path, {"x": x})
    column = fst.build_index(path)["x"]
    assert column.nearest(-x[0], k=2, exact=False)[0].tolist() == [5, 9]
    assert column.nearest(x[5], k=2, exact=False)[0].tolist() == [0, 1]
    assert column.nearest(x[0], k=500, exact=False)[0][-3:].tolist() == [5, 9, 7]
    assert column.nearest(x[:0], exact=False)[0].shape == (0, 10)


def test_views_are_honoured(store, x, queries, rng, rows_read):
    # The far side holds none of the lists that a query would scan first.
    far = np.flatnonzero(x @ queries[0] < np.quantile(x @ queries[0], 0.2))
    half = store.split([0.5, 0.5])[0].indices
    for rows in (
        far,
        half,
        rng.integers(0, 3000, 4000),
        np.arange(3000)[::-1],
        [7, 7, 2],
        range(9, 99),
    ):
        assert recall(store.take(rows)["x"], x[rows], queries) >= 0.95
    assert not rows_read
    assert store.take([])["x"].nearest(queries, exact=False)[0].shape == (12, 0)
    assert store.take([4, 8] * 50)["x"].nearest(x[8], 3, exact=False)[0].tolist() == [1, 3, 5]


@pytest.mark.filterwarnings("ignore:.*index")
def test_a_tight_crowd_does_not_spoil_the_codes_of_other_rows(path, x, queries, rng):
    crowd = x[0] + rng.normal(0, 1e-3, (7000, 32)).astype("f4")
    fst.write(path, {"x": np.concatenate([x, crowd])})
    assert recall(fst.build_index(path).take(slice(3000))["x"], x, queries) >= 0.95


def test_parts_with_and_without_an_index(store, x, queries, tmp_path, rows_read):
    other = fst.write(tmp_path / "other.zarr", {"x": queries})
    whole = fst.concat([other, store.select("x").take(slice(1500)), store.select("x")])
    assert recall(whole["x"], np.concatenate([queries, x[:1500], x]), queries) >= 0.95
    assert rows_read == [12]


@pytest.mark.parametrize(
    ("change", "uncovered"),
    [
        (lambda path, new: fst.write(path, {"x": new, "y": np.arange(12)}, mode="a"), 12),
        (lambda path, new: fst.update(path, {"x": new}, rows=np.arange(300, 312)), 256),
        (lambda path, new: fst.update(path, {"y": [1]}, rows=[0]), 0),
        (lambda path, new: fst.delete(path, [2600]), 2999 - 2560),
        (lambda path, new: fst.delete(path, [0]), 2999),
        (lambda path, new: fst.delete(path, slice(2816, None)), 0),
        (lambda path, new: fst.add_columns(path, {"y": np.zeros(3000)}, overwrite=True), 0),
        (lambda path, new: fst.drop_columns(path, "y"), 0),
    ],
)
def test_it_is_right_after_a_change(path, store, queries, rows_read, change, uncovered):
    store["x"].nearest(queries, exact=False)
    changed = change(path, queries)
    assert recall(changed["x"], zarr.open_array(path / "x")[:], queries) >= 0.95
    assert sum(rows_read) == uncovered
    fst.build_index(path)["x"].nearest(queries, exact=False)
    assert sum(rows_read) == uncovered


def test_copies_that_grew_apart_do_not_share_rows(path, tmp_path, store, x, queries, rows_read):
    shutil.copytree(path, copy := tmp_path / "copy.zarr")
    fst.write(path, {"x": -queries, "y": np.arange(12)}, mode="a")
    fst.write(copy, {"x": queries, "y": np.arange(12)}, mode="a")
    fst.build_index(path)
    shutil.copyfile(path / KEY, copy / KEY)
    assert fst.open(copy)["x"].nearest(queries, 1, exact=False)[0].ravel().tolist() == [
        *range(3000, 3012)
    ]
    # A Store from before the append uses the newer index, and sees none of the newer rows.
    rows_read.clear()
    assert recall(store["x"], x, -queries) >= 0.9
    assert not rows_read


def test_a_much_changed_store_says_to_rebuild(path, store, x, monkeypatch):
    monkeypatch.setattr(approximate, "_UNNOTICED_BYTES", 0)
    with pytest.warns(
        UserWarning, match=r"2,999 of these 2,999 rows.*Rebuild it with fst.build_index"
    ):
        assert fst.delete(path, [0])["x"].nearest(x[9], exact=False)[0][0] == 8


def test_it_follows_its_column_through_tags_and_renames(path, store, x, queries, rows_read):
    fst.tag(path, "v1")
    assert recall(fst.rename_columns(path, {"x": "z"})["z"], x, queries) >= 0.95
    fst.build_index(path, "z", metric="dot")
    restored = fst.restore(path, "v1")
    assert recall(restored["x"], x, queries, metric="dot") >= 0.95
    with pytest.raises(ValueError, match="no index"):
        fst.drop_index(path)["x"].nearest(queries, exact=False)
    assert recall(fst.open(path, tag="v1")["x"], x, queries) >= 0.95
    assert not rows_read


@pytest.mark.parametrize(
    "change",
    [
        lambda path, x: fst.write(path, {"x": x}, mode="w"),
        lambda path, x: fst.add_columns(path, {"x": x}, overwrite=True),
        lambda path, x: fst.drop_columns(path, "x") and fst.add_columns(path, {"x": x}),
    ],
)
def test_it_ends_with_its_column(path, store, x, change):
    data = (path / KEY).read_bytes()
    change(path, -x)
    assert not list(path.rglob(".fst-index*"))
    (path / KEY).write_bytes(data)
    with pytest.raises(
        ValueError, match=r"no index .* fst.build_index\(path, 'x', metric='cosine'\)"
    ):
        fst.open(path)["x"].nearest(x[0], exact=False)


def test_ragged_rows_by_their_means_and_by_their_items(path, x, queries, rng, rows_read):
    clips = np.split(x, np.sort(rng.integers(0, 3000, 499)))
    fst.write(path, {"x": clips}, ragged="x")
    store = fst.build_index(path)
    with pytest.raises(ValueError, match="explode=True"):
        store.explode()["x"].nearest(queries, exact=False)
    fst.build_index(path, explode=True)
    for _ in range(2):
        means = np.array([clip.mean(0, "f8") if len(clip) else [np.nan] * 32 for clip in clips])
        found = store["x"].nearest([*queries[:, None]], 1, exact=False)[0]
        assert found.tolist() == store["x"].nearest([*queries[:, None]], 1)[0].tolist()
        assert np.isfinite(means[found]).all()
        rows = [*range(len(clips) - 1, 100, -1), 400]
        items = np.concatenate([clips[row] for row in rows])
        assert recall(store.take(rows).explode()["x"], items, queries) >= 0.95
        clips.append(queries[:1])
        store = fst.write(path, {"x": clips[-1:]}, mode="a")
    assert rows_read == [1, 1]


def test_the_command_and_the_summary(path, x):
    fst.write(path, {"x": x})
    assert CliRunner().invoke(main, ["index", str(path), "--metric", "l2"]).exit_code == 0
    assert re.search(r"Indexes: x \(l2, [\d.]+ KB\)", repr(fst.open(path)))
    assert CliRunner().invoke(main, ["index", str(path), "x", "--drop"]).exit_code == 0
    assert "Indexes" not in repr(fst.open(path))


def test_zarr_does_not_notice_it(path, store):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sorted(zarr.open_group(path, mode="r", use_consolidated=False).keys()) == ["x", "y"]


def test_a_damaged_file_is_refused_before_faiss_sees_it(path, store, x, rng, monkeypatch):
    data = (path / KEY).read_bytes()
    store["x"].nearest(x[0], exact=False)
    length = int.from_bytes(data[-8:-4], "little")

    def with_footer(**changes):
        footer = json.dumps(json.loads(data[-8 - length : -8]) | changes).encode()
        return sealed(data[: -8 - length] + footer + len(footer).to_bytes(4, "little"))

    def sealed(body):
        return body + crc32c(body).to_bytes(4, "little")

    flips = [*rng.integers(0, len(data), 20), *range(len(data) - 9, len(data))]
    damaged = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in flips]
    damaged += [b"", data[:5], data[:-1], data[: len(data) // 2], data + b"\0", bytes(len(data))]
    damaged += [sealed(data[1:-4]), sealed(b"\xff" * 64 + data[64:-4]), sealed(b"\xff" * 4)]
    fields = [("lists", 9), ("lists", 1 << 40), ("code_bytes", 0), ("candidates", 1 << 50)]
    fields += [("version", 2), ("arrays", [{}]), ("scanned", "all")]
    damaged += [with_footer(**{key: value}) for key, value in fields]
    monkeypatch.setattr(index, "Codes", None)
    for number, each in enumerate(damaged):
        (path / KEY).write_bytes(each)
        os.utime(path / KEY, ns=(number, number))
        with pytest.raises(fst.CorruptStoreError, match=r"is damaged.*Rebuild it"):
            store["x"].nearest(x[0], exact=False)
    monkeypatch.undo()
    assert store["x"].nearest(x[4])[0][0] == 4
    assert fst.build_index(path)["x"].nearest(x[4], exact=False)[0][0] == 4


def test_a_failed_build_leaves_the_old_index_or_the_new(path, x, queries):
    def fail(name, call, args):
        raise OSError(28, "No space left on device")

    fst.write(path, {"x": x[:300]})
    fst.build_index(path)
    names = tree(path).keys()
    for step in itertools.count():
        hook = AtCall(step, fail)
        try:
            with intercepted(hook):
                fst.build_index(path)
        except fst.FeatureStoreError as error:
            assert "No space left" in str(error)
        assert recall(fst.open(path)["x"], x[:300], queries) >= 0.95
        assert tree(path).keys() == names
        if hook.calls <= step:
            break
    assert step > 5


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_killed_build_loses_nothing_and_the_next_clears_up(path, x, queries, rebuilt):
    def build(step):
        with intercepted(AtCall(step, kill)):
            fst.build_index(path)

    fst.write(path, {"x": (x := x[:300])})
    fst.build_index(path)
    names = tree(path).keys()
    for step in itertools.count():
        if not rebuilt:
            fst.drop_index(path, "x")
        if not was_killed(start(functools.partial(build, step))):
            break
        np.testing.assert_array_equal(fst.open(path)["x"][:], x)
        if rebuilt or (path / KEY).exists():
            assert recall(fst.open(path)["x"], x, queries) >= 0.95
        fst.build_index(path)
        assert tree(path).keys() == names
    assert step > 5


def test_a_forked_child_can_search(store, x):
    def child():
        sys.exit(store["x"].nearest(x[:200], 1, exact=False)[0].ravel().tolist() != [*range(200)])

    store["x"].nearest(x[:200], exact=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0


def test_a_frozen_index_still_opens(rows_read):
    path = Path(__file__).parents[1] / "frozen/indexed.zarr"
    x = zarr.open_array(path / "x", mode="r")[:]
    assert recall(fst.open(path)["x"], x, x[:20], 3) >= 0.95
    assert not rows_read


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "z"}, "no column 'z'"),
        ({"column": "text"}, "needs real numbers"),
        ({"column": "zeros"}, "nothing to index"),
        ({"metric": "L2"}, "metric must be one of"),
        ({"explode": True}, "takes ragged columns"),
    ],
)
def test_bad_arguments_change_nothing(path, x, arguments, message):
    fst.write(path, {"x": x[:9], "zeros": 0 * x[:9], "text": ["a"] * 9})
    before = tree(path)
    with pytest.raises(fst.FeatureStoreError, match=message):
        fst.build_index(path, **arguments)
    assert tree(path) == before


def test_it_names_the_missing_package(path, x, monkeypatch):
    fst.write(path, {"x": x})
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ImportError, match="pip install faiss-cpu"):
        fst.build_index(path)


def test_poor_recall_is_a_warning_and_keeps_the_index_out_of_audits(path, rng):
    store = fst.write(path, {"x": clusters(rng, 5000) * np.exp(3 * rng.normal(size=(5000, 1)))})
    expected = store.audit(metric="l2")
    with pytest.warns(UserWarning, match=r"finds only \d+% of the ten nearest"):
        store = fst.build_index(path, metric="l2", progress=False)
    assert store.audit(metric="l2").equals(expected)
    assert store["x"].nearest(store["x"][7], metric="l2", exact=False)[0].shape == (10,)


def test_a_store_from_before_a_replacement_is_told_to_refresh(path, store, x):
    fst.write(path, {"x": x[:300]}, mode="w")
    fst.build_index(path)
    with pytest.raises(fst.StaleStoreError, match="refresh"):
        store["x"].nearest(x[0], exact=False)


def test_an_index_of_items_is_listed_and_serves_only_them(path, x):
    fst.write(path, {"x": np.split(x[:90], 9), "z": x[:9]}, ragged="x")
    fst.build_index(path, "z")
    store = fst.build_index(path, explode=True)
    assert "x (items, cosine," in repr(store)
    with pytest.raises(ValueError, match="Search before explode"):
        store.explode()["z"].nearest(x[0], exact=False)


def test_any_sequence_of_changes_finds_the_rows_that_they_wrote(path, rng, monkeypatch):
    monkeypatch.setattr(schema, "SHARD_BYTES", 1 << 13)
    fst.write(path, {"x": clusters(rng, 300)}, chunk_size="1KB")
    fst.build_index(path)
    fst.tag(path, "0")
    tags = ["0"]

    def check():
        x, column = zarr.open_array(path / "x")[:], fst.open(path)["x"]
        assert column.nearest(x, 1, exact=False)[0].ravel().tolist() == [*range(len(x))]

    for step in rng.permutation(24).tolist():
        rows, new = rng.choice(len(fst.open(path)), 2, replace=False), clusters(rng, 40)
        if step % 6 == 0:
            with fst.writer(path, mode="a") as writer:
                for some in np.split(new, 2):
                    writer.append({"x": some})
                    writer.commit()
                    check()
        elif step % 6 == 1:
            fst.update(path, {"x": new[:2]}, rows=rows)
        elif step % 6 == 2:
            fst.delete(path, [rows.max()])
        elif step % 6 == 3:
            tags.append(str(step))
            fst.tag(path, tags[-1])
        elif step % 6 == 4:
            fst.restore(path, str(rng.choice(tags)))
        else:
            fst.build_index(path)
        check()
