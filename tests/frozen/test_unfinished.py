"""Running again what release 0.2 began. Extractions go on; imports may have been misread."""

import shutil
import sys
from pathlib import Path

import fsspec
import pytest
from frozen.unfinished import (
    ARCHIVE,
    COMMITTED,
    EXTRACTIONS,
    IMPORTS,
    ON_RANKS,
    PYTHON,
    ROWS,
    UPLOADS,
    as_frozen,
    extract,
    write,
)
from oracles import assert_holds, tree

import featurestore as fst

# So many stored rows are computed again, to recognise the model.
RECHECKED = 4
SAME_PYTHON = pytest.mark.skipif(sys.version_info[:2] != PYTHON, reason="the bytecode differs")


def cases(names):
    return [pytest.param(name, marks=[SAME_PYTHON] * (name == "functions")) for name in names]


@pytest.fixture(autouse=True)
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfinished")
    shutil.unpack_archive(ARCHIVE, folder)
    with as_frozen(folder):
        yield


def assert_finished(store, expected):
    assert store.complete
    store.verify()
    assert_holds(store, expected)


@pytest.mark.parametrize("name", [*IMPORTS, "finished"])
def test_an_import_opens_and_is_run_again_only_with_mode_w(name):
    job, path = IMPORTS.get(name, IMPORTS["globs"]), f"imports/{name}"
    earlier, files = fst.open(path), tree(path)
    assert len(earlier) > 0
    assert earlier.complete == (len(earlier) == ROWS) == (name == "finished")
    earlier.verify()
    assert_holds(earlier, {column: rows[: len(earlier)] for column, rows in job[2].items()})
    with pytest.raises(FileExistsError, match='mode="w"'):
        write(job, path)
    assert tree(path) == files
    assert_finished(write(job, path, mode="w"), job[2])
    assert not list(Path(path).rglob(".fst*"))


@pytest.fixture
def upload(request):
    fs, files = fsspec.filesystem("memory"), tree(f"uploads/{request.param}")
    assert {Path(".fst-claim"), Path("x/c/0/0")} <= files.keys()
    fs.pipe({f"/frozen/{key}": data for key, data in files.items()})
    yield fs, UPLOADS[request.param], files[Path("x/c/0/0")]
    fs.rm("/frozen", recursive=True)


@pytest.mark.parametrize("upload", ["arrays"], indirect=True)
def test_an_upload_of_arrays_is_continued(upload):
    fs, job, shard = upload
    assert_finished(write(job, "memory://frozen"), job[2])
    assert fs.cat("/frozen/x/c/0/0") == shard


@pytest.mark.parametrize("upload", ["globs"], indirect=True)
def test_an_upload_of_files_is_run_again_once_its_prefix_is_deleted(upload):
    fs, job, shard = upload
    with pytest.raises(FileExistsError, match="delete this one"):
        write(job, "memory://frozen")
    assert fs.cat("/frozen/x/c/0/0") == shard
    fs.rm("/frozen", recursive=True)
    assert_finished(write(job, "memory://frozen"), job[2])


@pytest.mark.parametrize("name", cases(name for name in EXTRACTIONS if name != "append"))
def test_a_finished_extraction_is_returned(name):
    files = tree(f"finished/{name}")
    store, seen = extract(name, f"finished/{name}")
    assert_finished(store, EXTRACTIONS[name][2])
    assert len(seen) <= RECHECKED
    assert tree(f"finished/{name}") == files


def assert_resumes(name, path, missing):
    store, seen = extract(name, path)
    assert_finished(store, EXTRACTIONS[name][2])
    assert seen >= set(missing)
    assert len(seen) <= len(missing) + RECHECKED
    assert not Path(f"{path}.fst-parts").exists()


@pytest.mark.parametrize("name", cases(EXTRACTIONS))
def test_a_stopped_extraction_computes_only_the_missing_rows(name):
    assert_resumes(name, f"stopped/{name}", range(COMMITTED, ROWS))


def test_so_does_one_that_was_killed():
    assert_resumes("plain", "killed/plain", range(COMMITTED, ROWS))


@pytest.mark.parametrize("name", ON_RANKS)
def test_so_does_one_of_two_ranks(name):
    assert_resumes(name, f"ranks/{name}", [*range(16, 24), *range(32, ROWS)])


@pytest.mark.parametrize(("path", "store"), [("extraction", ""), ("ranks", ".fst-parts/0")])
def test_an_extraction_of_release_0_1_opens_and_is_run_again_only_with_mode_w(path, store):
    path, expected = f"0.1/{path}", EXTRACTIONS["plain"][2]
    assert_holds(fst.open(path + store), {n: rows[:COMMITTED] for n, rows in expected.items()})
    files = tree("0.1")
    with pytest.raises(FileExistsError, match=r'release 0\.1.*mode="w"'):
        extract("plain", path)
    assert tree("0.1") == files
    assert_finished(extract("plain", path, mode="w")[0], expected)
