"""tag, untag, restore and open(tag=)."""

import errno
import os
import re
import shutil
import warnings

import numpy as np
import pytest
from oracles import assert_other_tools_agree
from safety.jobs import OPTIONS, assert_tidy, contents, listing, plain, rows

import featurestore as fst

pytestmark = pytest.mark.usefixtures("small_shards")

OLD = rows(0, 20)


@pytest.fixture
def tagged(path):
    fst.write(path, OLD, attrs={"model": "m"}, **OPTIONS)
    assert fst.tag(path, "v1").tags == ("v1",)
    return fst.open(path, tag="v1")


def give_up_a_replacement_and_move_it_in(path):
    with pytest.raises(KeyboardInterrupt), fst.writer(path, mode="w") as writer:
        writer.append(y=[1])
        raise KeyboardInterrupt
    shutil.rmtree(path)
    os.rename(f"{path}.fst-new", path)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: fst.write(path, rows(20, 30), mode="a", attrs={"model": "n"}),
        lambda path: fst.write(path, {"y": [1]}, mode="w"),
        lambda path: fst.update(path, rows(0, 1, version=1), rows=[3]),
        lambda path: fst.delete(path, slice(None)),
        lambda path: fst.drop_columns(path, "x"),
        lambda path: fst.rename_columns(path, {"r": "clip"}),
        give_up_a_replacement_and_move_it_in,
    ],
)
def test_a_tag_is_plain_zarr_that_outlasts_a_change_and_undoes_it(path, tagged, change):
    before = listing(path / ".fst-tags")
    change(path)
    assert listing(path / ".fst-tags") == before
    assert_other_tools_agree(path / ".fst-tags/v1")
    for store in (tagged, fst.restore(path, "v1"), fst.open(path)):
        assert contents(store) == plain(OLD)
        assert (store.attrs, store.complete, store.tags) == ({"model": "m"}, True, ("v1",))
        store.verify()
    assert contents(fst.write(path, rows(20, 22), mode="a")) == plain(rows(0, 22))
    assert listing(path / ".fst-tags") == before
    assert_tidy(path)


def test_tags_are_listed_oldest_first_also_in_a_copy(path, tmp_path, tagged):
    for name in ("z", "10", "été 2", "a"):
        fst.tag(path, name)
    fst.untag(path, "z")
    fst.tag(path, "z")
    shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copyfile)
    assert fst.open(tmp_path / "copy").tags == ("v1", "10", "été 2", "a", "z")
    fst.untag(path, "10")
    assert fst.concat([fst.open(tmp_path / "copy"), fst.open(path)]).tags[:2] == ("v1", "été 2")


def test_the_summary_shows_what_each_tag_holds_beyond_the_store(path, rng):
    fst.write(path, {"x": rng.random((2, 2**17))}, compression="none")
    fst.tag(path, "b")
    fst.tag(path, "a&b")
    fst.update(path, {"x": np.zeros((1, 2**17))}, rows=[0])
    store = fst.tag(path, "new")
    assert re.search(r"b \(1.0 MB\), a&b \(1.0 MB\), new \(\d.\d KB\).* 1.0 MB", repr(store))
    assert "a&amp;b" in store._repr_html_()
    assert "a&b" not in repr(store["x"])


def test_a_view_does_not_change_what_a_tag_is_said_to_hold(path, tagged):
    store = fst.open(path)
    note = re.search("Tags: .*", repr(store))[0]
    assert note in repr(store.select("r").explode())


def test_untag_frees_the_room_and_leaves_what_is_not_ours(path, tagged):
    fst.untag(path, "v1")
    assert sorted(os.listdir(path)) == ["r", "r_offsets", "s", "x", "zarr.json"]
    fst.tag(path, "v1")
    for key in ("v1/README", "v1/x/notes", "plan.txt"):
        (path / ".fst-tags" / key).write_text("mine")
    assert fst.untag(path, "v1").tags == ()
    fst.delete(path, [0])
    assert sorted(listing(path / ".fst-tags")) == ["plan.txt", "v1/README", "v1/x/notes"]
    with pytest.raises(FileExistsError, match="Move them out"):
        fst.tag(path, "v1")


def test_a_tag_holds_no_file_of_the_users_and_restore_keeps_the_current_ones(path):
    fst.write(path, OLD, **OPTIONS)
    (path / "README").write_text("old")
    fst.tag(path, "v1")
    (path / "README").write_text("new")
    fst.drop_columns(path, "x")
    (path / "x").mkdir()
    (path / "x/c").write_text("mine")
    with pytest.raises(FileExistsError, match="x/c"):
        fst.restore(path, "v1")
    (path / "x/c").rename(path / "x/notes")
    fst.restore(path, "v1")
    assert [(path / key).read_text() for key in ("README", "x/notes")] == ["new", "mine"]
    assert not (path / ".fst-tags/v1/README").exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: fst.tag(path, "V1"), FileExistsError, "already has the tag 'v1'"),
        (lambda path: fst.tag(path, "../up"), ValueError, "cannot name a tag"),
        (lambda path: fst.tag(path, 2), ValueError, "cannot name a tag"),
        (lambda path: fst.untag(path, ".."), ValueError, "cannot name a tag"),
        (lambda path: fst.open(path, tag="../.."), ValueError, "cannot name a tag"),
        (lambda path: fst.open(path, tag="v2"), KeyError, "no tag 'v2'. Its tags are: 'v1'"),
        (lambda path: fst.untag(path, "v2"), KeyError, "no tag 'v2'"),
        (lambda path: fst.restore(path, "v2"), KeyError, "no tag 'v2'"),
        (lambda path: fst.open(f"{path}2", tag="v1"), FileNotFoundError, "does not exist"),
        (lambda path: fst.delete(path / ".fst-tags/v1", [0]), ValueError, "never changed"),
        (lambda path: fst.writer(path / ".fst-tags/v1", mode="w"), ValueError, "never changed"),
    ],
)
def test_a_mistake_changes_nothing(path, tagged, call, error, message):
    before = listing(path.parent)
    with pytest.raises(error, match=message) as caught:
        call(path)
    assert isinstance(caught.value, fst.FeatureStoreError)
    assert listing(path.parent) == before


def test_a_tag_mends_a_lost_shard_but_a_tag_that_lost_one_is_not_restored(path, tagged):
    (path / "x/c/1/0").unlink()
    assert contents(fst.restore(path, "v1")) == plain(OLD)
    (path / ".fst-tags/v1/x/c/1/0").unlink()
    with pytest.raises(fst.CorruptStoreError, match="Nothing was restored"):
        fst.restore(path, "v1")
    assert contents(fst.untag(path, "v1")) == plain(OLD)


@pytest.mark.damages_store
def test_a_tag_opens_when_the_stores_root_is_damaged(path, tagged):
    (path / "zarr.json").write_text("{")
    assert contents(fst.open(path, tag="v1")) == plain(OLD)


def test_without_hard_links_the_cost_is_told_before_the_copy(path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    fst.write(path, {"x": np.ones((2, 2**17))}, compression="none")
    monkeypatch.setattr(os, "link", link)
    with warnings.catch_warnings(action="error"), monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", None)
        with pytest.raises(UserWarning, match=r"no hard links.* 2\.0 MB"):
            fst.tag(path, "v1")
    assert sorted(os.listdir(path)) == ["x", "zarr.json"]
    with pytest.warns(UserWarning, match="no hard links"):
        fst.tag(path, "v1")
        fst.delete(path, [0])
    assert len(fst.open(path, tag="v1")["x"][:]) == 2
