"""Writers delete nothing that they did not write."""

import os
import shutil

import numpy as np
import pytest
import zarr
from safety import faults
from safety.jobs import LAYOUT, OPTIONS, assert_tidy, contents, listing, plain, rows

import featurestore as fst
from featurestore._read.chunks import cache

pytestmark = pytest.mark.usefixtures("small_shards")

X = rows(0, 12)["x"]
MORE = np.full((9, 32), -1, np.float32)


def tensorstore_array(path):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/x"}}
    return tensorstore.open(spec).result()


def xarray_write(path, values, **options):
    import xarray

    xarray.Dataset({"x": (("row", "x_1"), values)}).to_zarr(path, **options)


def tensorstore_append(path):
    array = tensorstore_array(path).resize(exclusive_max=[21, 32]).result()
    array[12:] = MORE


def zarr_add_array(path, consolidate=False):
    group = zarr.open_group(path, mode="a", use_consolidated=False)
    group.create_array("z", data=np.arange(12))
    if consolidate:
        zarr.consolidate_metadata(path)


WRITES = {
    "zarr assigns": lambda path: zarr.open_array(path / "x").__setitem__(1, -1),
    "zarr assigns in the tail": lambda path: zarr.open_array(path / "x").__setitem__(11, -1),
    "zarr appends": lambda path: zarr.open_array(path / "x").append(MORE),
    "zarr grows": lambda path: zarr.open_array(path / "x").resize((30, 32)),
    "zarr shrinks": lambda path: zarr.open_array(path / "x").resize((4, 32)),
    "zarr annotates": lambda path: zarr.open_array(path / "x").attrs.update(unit="m"),
    "zarr adds an array": zarr_add_array,
    "zarr adds and consolidates": lambda path: zarr_add_array(path, consolidate=True),
    "zarr adds a group": lambda path: zarr.open_group(path, mode="a").create_group("g"),
    "xarray appends": lambda path: xarray_write(path, MORE, append_dim="row"),
    "xarray assigns": lambda path: xarray_write(path, MORE[:8], region={"row": slice(0, 8)}),
    "tensorstore assigns": lambda path: tensorstore_array(path).__setitem__(1, MORE[0]),
    "tensorstore appends": tensorstore_append,
    "tensorstore grows": lambda p: tensorstore_array(p).resize(exclusive_max=[30, 32]).result(),
}


@pytest.mark.damages_store
@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.parametrize("tool", WRITES)
def test_a_store_that_another_tool_wrote_to_is_refused_whole(path, tool):
    fst.write(path, {"x": X}, **LAYOUT)
    WRITES[tool](path)
    (path / "x" / ".fst-draft-0-c.9.0").write_bytes(b"a leftover")
    before = listing(path)
    for change in (
        lambda: fst.writer(path, mode="a"),
        lambda: fst.writer(path, mode="w"),
        lambda: fst.add_columns(path, {"y": np.arange(12)}),
        lambda: fst.drop_columns(path, "x"),
        lambda: fst.delete(path, [0]),
    ):
        with pytest.raises(fst.CorruptStoreError, match=r"another tool.*fst\.write\("):
            change()
    assert listing(path) == before
    cache.reset()
    for row in range(12):
        try:
            assert fst.open(path)["x"][row].tolist() == X[row].tolist()
        except fst.CorruptStoreError:
            assert "grows" not in tool


@pytest.mark.damages_store
@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.parametrize("tool", ["zarr appends", "xarray appends", "tensorstore appends"])
def test_the_advice_to_import_such_a_store_works(path, tool):
    fst.write(path, {"x": X}, **LAYOUT)
    WRITES[tool](path)
    store = fst.write(path.parent / "imported", path)
    assert store["x"][:].tolist() == X.tolist() + MORE.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
def test_attributes_that_zarr_sets_on_the_root_are_kept(path):
    fst.write(path, {"x": X[:5]}, attrs={"a": 1}, **LAYOUT)
    zarr.open_group(path, mode="a").attrs["b"] = 2
    store = fst.write(path, {"x": X[5:]}, mode="a")
    assert store.attrs == {"a": 1, "b": 2}
    assert store["x"][:].tolist() == X.tolist()


def make_file(path):
    path.write_text("mine")


def make_folder(path):
    path.mkdir()
    (path / "notes.txt").write_text("mine")


def make_zarr(path):
    zarr.open_group(path, mode="w").create_array("x", data=X)


def make_column(path):
    fst.write(path.parent / "other", {"x": X})
    shutil.copytree(path.parent / "other" / "x", path)


@pytest.mark.damages_store
@pytest.mark.parametrize("mode", "xaw")
@pytest.mark.parametrize("make", [make_file, make_folder, make_zarr, make_column])
def test_what_is_not_a_store_is_left_alone(path, make, mode):
    make(path)
    before = listing(path.parent)
    with pytest.raises(FileExistsError, match="not a feature store"):
        fst.write(path, {"x": X}, mode=mode)
    assert listing(path.parent) == before | {f".{path.name}.lock": b""}


def keep_text(path, key):
    (path / key).parent.mkdir(parents=True, exist_ok=True)
    (path / key).write_text("mine")


KEEPSAKES = {
    "a file": lambda path: keep_text(path, "README"),
    "a folder": lambda path: keep_text(path, "plots/c/1"),
    "a file in a column": lambda path: keep_text(path, "x/notes"),
    "a file among shards": lambda path: keep_text(path, "x/c/0/0.bak"),
    "a store": lambda path: fst.write(path / "subset.zarr", {"x": X}),
    "a store further down": lambda path: fst.write(path / "runs" / "1", {"x": X}, lock=False),
    "a copy of a column": lambda path: shutil.copytree(path / "x", path / "x_backup"),
}


@pytest.mark.parametrize("keepsake", KEEPSAKES)
def test_what_users_keep_inside_a_store_survives(path, keepsake):
    fst.write(path, rows(0, 8), **OPTIONS)
    ours = listing(path)
    KEEPSAKES[keepsake](path)
    theirs = {key: data for key, data in listing(path).items() if key not in ours}
    fst.write(path, rows(8, 12), mode="a")
    fst.add_columns(path, {"s": np.arange(12)}, overwrite=True)
    fst.tag(path, "v1")
    fst.update(path, {"x": MORE[:1]}, rows=[0])
    fst.delete(path, [1])
    fst.rename_columns(path, {"x": "z"})
    fst.restore(path, "v1")
    fst.untag(path, "v1")
    fst.drop_columns(path, "r")
    with pytest.raises(FileExistsError, match="Move them out"):
        fst.writer(path, mode="w")
    assert listing(path).items() >= theirs.items()


@pytest.mark.parametrize("key", ["x/notes", "x/c/0/0.bak"])
def test_a_users_file_outlives_the_column_that_it_lies_in(path, key):
    fst.write(path, rows(0, 12), **OPTIONS)
    keep_text(path, key)
    with pytest.raises(FileExistsError, match="Move them out"):
        fst.add_columns(path, {"x": np.arange(12)}, overwrite=True)
    fst.drop_columns(path, "x")
    assert [name for name in listing(path) if name.startswith("x/")] == [key]


def test_a_new_column_does_not_move_into_a_users_folder(path):
    fst.write(path, {"x": X})
    keep_text(path, "Plots/loss.txt")
    with pytest.raises(FileExistsError, match="Plots/loss"):
        fst.add_columns(path, {"plots": np.arange(12)})
    with pytest.raises(FileExistsError, match="Plots/loss"):
        fst.rename_columns(path, {"x": "plots"})


def test_the_litter_of_file_managers_is_ignored(path):
    fst.write(path, rows(0, 5), **OPTIONS)
    for key in (".DS_Store", "x/c/._0", "s/c/.nfs00000a12", "r/Thumbs.db"):
        keep_text(path, key)
    fst.write(path, rows(5, 9), mode="a")
    fst.write(path, rows(0, 2), mode="w", **OPTIONS)
    assert_tidy(path)


def test_the_old_store_stays_until_the_new_one_closes(path):
    old = fst.write(path, rows(0, 9), **OPTIONS)
    with fst.writer(path, mode="w", **OPTIONS) as writer:
        writer.append(rows(0, 20, version=1))
        writer.commit()
        assert contents(fst.open(path)) == contents(old) == plain(rows(0, 9))
    assert contents(fst.open(path)) == plain(rows(0, 20, version=1))
    assert_tidy(path)


def start_replacing(path):
    fst.write(path, rows(0, 9), **OPTIONS)
    with pytest.raises(KeyboardInterrupt), fst.writer(path, mode="w", **OPTIONS) as writer:
        writer.append(rows(0, 5, version=1))
        raise KeyboardInterrupt


def test_an_unfinished_replacement_blocks_appends_and_can_be_continued(path):
    start_replacing(path)
    assert contents(fst.open(path)) == plain(rows(0, 9))
    for change in (lambda: fst.writer(path, mode="a"), lambda: fst.drop_columns(path, "x")):
        with pytest.raises(FileExistsError, match=r"store\.zarr\.fst-new"):
            change()
    shutil.rmtree(path)
    os.rename(f"{path}.fst-new", path)
    assert contents(fst.write(path, rows(5, 7, version=1), mode="a")) == plain(rows(0, 7, 1))


def kill_replacing(path, at, *, exchange):
    def hook(name, call, args):
        return faults.kill(name, call, args) if at(name, args) else call()

    def replace():
        with faults.intercepted(hook, exchange=exchange):
            fst.write(path, rows(0, 5, version=1), mode="w", **OPTIONS)

    fst.write(path, rows(0, 9), **OPTIONS)
    assert faults.was_killed(faults.start(replace))


def test_a_finished_replacement_is_not_lost_just_before_the_exchange(path):
    kill_replacing(path, lambda name, args: name == "exchange", exchange=True)
    assert contents(fst.open(path)) == plain(rows(0, 5, version=1))
    assert contents(fst.write(path, rows(5, 7, version=1), mode="a")) == plain(rows(0, 7, 1))
    assert_tidy(path)


def test_a_folder_made_between_the_two_renames_loses_nothing(path):
    """Scripts often start with `os.makedirs(path, exist_ok=True)`."""
    kill_replacing(path, lambda name, args: args[1:] == (str(path),), exchange=False)
    make_folder(path)
    with pytest.raises(OSError, match="not empty"):
        fst.writer(path, mode="a")
    (path / "notes.txt").unlink()
    assert contents(fst.write(path, rows(5, 7, version=1), mode="a")) == plain(rows(0, 7, 1))
    assert_tidy(path)


SWAPS = [
    lambda path: fst.write(path, {"x": MORE}, mode="w"),
    lambda path: fst.add_columns(path, {"x": X + 1}, overwrite=True),
    lambda path: fst.delete(path, [0]),
]


@pytest.mark.parametrize("swap", SWAPS)
def test_a_private_store_stays_private(path, swap):
    fst.write(path, {"x": X})
    path.chmod(0o700)
    swap(path)
    assert path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("swap", SWAPS)
def test_a_folder_that_cannot_be_swapped_is_refused_before_the_work(scratch, swap, monkeypatch):
    path = scratch / "store"
    fst.write(path, {"x": X})
    before = listing(scratch)

    def as_nobody():
        faults.drop_privileges()
        with pytest.raises(PermissionError, match="write-protected"):
            swap(path)

    for entry, mode in [(scratch, 0o777), (scratch / ".store.lock", 0o666), (path, 0o555)]:
        entry.chmod(mode)
    faults.in_child(as_nobody)
    monkeypatch.setattr(os.path, "ismount", lambda found: found == str(path))
    with pytest.raises(fst.FeatureStoreError, match="mount point"):
        swap(path)
    assert listing(scratch) == before


def test_a_replacement_follows_a_link_to_the_store(path, tmp_path):
    fst.write(path, rows(0, 9), **OPTIONS)
    (link := tmp_path / "link").symlink_to(path)
    fst.write(link, rows(0, 2, version=1), mode="w", **OPTIONS)
    assert link.is_symlink()
    assert contents(fst.open(path)) == plain(rows(0, 2, version=1))
