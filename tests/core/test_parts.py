"""`fst.open` of a glob or a list."""

import pickle
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest

import featurestore as fst

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def part(path, number, **options):
    return fst.write(path, {"id": np.arange(3) + 3 * number, "x": np.eye(3)}, **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        part(f"parts/p{number}.zarr", number, attrs={"model": "a"})
    return tmp_path / "parts"


@pytest.mark.parametrize("pattern", ["parts/*.zarr", "parts/*", "parts/p*/", "**/*.zarr", "p*/p*"])
def test_a_glob_opens_its_matches_in_natural_order(folder, pattern):
    (folder / "p3.log").write_text("done")
    (folder / "p_latest.zarr").symlink_to("p2.zarr")
    (folder / "p5.zarr.fst-old").mkdir()
    store = pickle.loads(pickle.dumps(fst.open(pattern)))
    assert store["id"][:].tolist() == list(range(36))
    assert (store.complete, store.attrs) == (True, {"model": "a"})


def test_a_list_keeps_its_order_and_may_hold_globs(folder):
    store = fst.open([folder / "p2.zarr", folder / "p1?.zarr", "parts/p0.zarr"])
    assert store["id"][::3].tolist() == [6, 30, 33, 0]
    assert len(fst.open(folder.glob("*.zarr"))) == 36


def test_a_path_that_exists_is_never_a_glob(folder):
    part("parts/p[12].zarr", 50)
    assert fst.open("parts/p[12].zarr")["id"][:].tolist() == [150, 151, 152]
    assert len(fst.open("parts/p[123].zarr")) == 9


def test_unfinished_parts_are_named(folder):
    (folder / "p14.zarr").mkdir()
    with fst.writer("parts/p12.zarr") as some, fst.writer("parts/p13.zarr"):
        some.append(id=np.arange(36, 39), x=np.eye(3))
        some.commit()
        with pytest.warns(UserWarning, match="3 of the 15.*p12.zarr.*p13.zarr.*p14.zarr") as caught:
            store = fst.open("parts/*.zarr")
        assert caught[0].filename == __file__
        assert (len(store), store.complete) == (39, False)
        with pytest.warns(UserWarning, match="p13"):
            store = fst.open(["parts/p13.zarr", "parts/p0.zarr"])
    for view in (store, store.take([0]), store.select("x"), fst.concat([store, store])):
        assert not view.complete
    assert "incomplete" in repr(store)
    assert store.attrs == {"model": "a"}


@pytest.mark.damages_store
def test_a_part_that_is_being_swapped_in_is_not_missed(folder):
    (folder / "p4.zarr").rename(folder / "p4.zarr.fst-swap")
    with pytest.warns(UserWarning, match="p4.zarr"):
        assert len(fst.open("parts/*.zarr")) == 33
    (folder / "p4.zarr.fst-swap" / ".fst-finished").touch()
    assert fst.open("parts/*")["id"][:].tolist() == list(range(36))


def test_conflicting_attrs_get_a_warning(folder):
    part("parts/p12.zarr", 12, attrs={"note": "late"})
    assert len(fst.open("parts/*")) == 39
    part("parts/p13.zarr", 13, attrs={"model": "b"})
    with pytest.warns(UserWarning, match="'model' is 'a' in .*p0.zarr, but 'b' in .*p13.zarr"):
        assert fst.open("parts/*").attrs == {"model": "a"}


@pytest.mark.damages_store
def test_parts_that_cannot_be_used_are_errors_and_never_skipped(folder):
    with pytest.raises(FileNotFoundError, match="no store matches"):
        fst.open("parts/q*")
    with pytest.raises(FileNotFoundError, match=r"p99\.zarr does not exist"):
        fst.open(["parts/p0.zarr", "parts/p99.zarr"])
    for bad in ([], [3], None):
        with pytest.raises(fst.FeatureStoreError):
            fst.open(bad)
    fst.write("parts/p12.zarr", {"id": [1], "x": np.ones((1, 4))})
    with pytest.raises(fst.SchemaError, match=r"p12\.zarr"):
        fst.open("parts/*")
    shutil.rmtree(folder / "p12.zarr")
    (folder / "p7.zarr" / "zarr.json").unlink()
    with pytest.raises(fst.FeatureStoreError, match=r"p7\.zarr"):
        fst.open("parts/*")


def test_one_unfinished_store_opens_without_a_warning(path):
    with fst.writer(path), warnings.catch_warnings(action="error"):
        assert not fst.open(path).complete


def test_feature_names_are_compared(tmp_path):
    def named(number, names):
        x = pd.DataFrame([[ord(name) for name in names]], columns=list(names))
        return fst.write(tmp_path / f"{number}.zarr", {"x": x, "y": [number]})

    plain = fst.write(tmp_path / "0.zarr", {"x": [[1, 2, 3]], "y": [0]})
    first, same, swapped, other = map(named, (1, 2, 3, 4), ("abc", "abc", "acb", "abd"))
    assert len(fst.concat([plain, first, same])) == 3
    assert len(fst.concat([first.select("y"), swapped.select("y")])) == 2
    message = r"'x' has the feature 'b' in .*2.zarr where .*3.zarr has 'c'"
    with pytest.raises(fst.SchemaError, match=message):
        fst.concat([fst.concat([plain, same]), swapped])
    with pytest.raises(fst.SchemaError, match=message):
        fst.open(str(tmp_path / "*.zarr"))
    with pytest.raises(fst.SchemaError, match=r"feature 'c' in .* has 'd'"):
        fst.concat([first, other])
    aligned = fst.write(tmp_path / "1.zarr", swapped, mode="a")
    assert aligned["x"][:].tolist() == [[97, 98, 99]] * 2
