"""What an earlier release left unfinished is continued, and not begun again or refused."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from frozen.unfinished import ARCHIVE, IMPORTS, ROWS, UPLOADS, X, Y, as_frozen, extract, write
from oracles import assert_holds, tree

import featurestore as fst


@pytest.fixture(autouse=True)
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfinished")
    shutil.unpack_archive(ARCHIVE, folder)
    with as_frozen(folder):
        yield


def assert_finished(store, name, expected):
    assert store.complete
    store.verify()
    if name == "shuffled":
        assert store["y"][:].tolist() != Y.tolist()
        store = store.take(np.argsort(store["y"][:]))
    assert_holds(store, expected)


@pytest.mark.parametrize("name", IMPORTS)
def test_a_killed_import_resumes(name):
    before, first = fst.open(name), Path(name, "x/c/0/0")
    assert not before.complete
    assert (0 < len(before) < ROWS) == (name != "shuffled")
    inode = first.stat().st_ino
    assert_finished(write(IMPORTS[name], name), name, IMPORTS[name][2])
    assert name == "shuffled" or first.stat().st_ino == inode
    assert not list(Path(name).rglob(".fst*"))


def test_a_finished_shuffled_import_is_recognised():
    before = tree("shuffled and finished")
    assert len(write(IMPORTS["shuffled"], "shuffled and finished")) == ROWS
    assert tree("shuffled and finished") == before


@pytest.mark.parametrize("name", UPLOADS)
def test_a_claim_on_an_object_store_is_continued(name):
    fs, before = fsspec.filesystem("memory"), tree(f"uploads/{name}")
    assert {Path(".fst-claim"), Path("x/c/0/0")} <= before.keys()
    fs.pipe({f"/frozen/{key}": data for key, data in before.items()})
    try:
        assert_finished(write(UPLOADS[name], "memory://frozen"), name, UPLOADS[name][2])
        assert fs.cat("/frozen/x/c/0/0") == before[Path("x/c/0/0")]
    finally:
        fs.rm("/frozen", recursive=True)


@pytest.mark.parametrize(
    ("name", "missing"),
    [("extraction", range(16, ROWS)), ("ranks", [*range(16, 24), *range(32, ROWS)])],
)
def test_an_extraction_computes_only_the_missing_rows(name, missing):
    store, seen = extract(name)
    assert_finished(store, name, {"x": 2 * X, "y": Y})
    assert set(missing) <= set(seen)
    # A few stored rows may be computed again, to recognise the model.
    assert len(seen) <= len(missing) + 8
    assert not Path(f"{name}.fst-parts").exists()
