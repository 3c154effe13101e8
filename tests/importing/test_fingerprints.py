"""An import is recognised by its files and options, and by nothing that a refactoring changes."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import featurestore as fst
from featurestore._sources import base
from featurestore._sources.resolve import resolve


@pytest.fixture(autouse=True)
def inputs():
    np.savez("a.npz", v=[0.5, 1.5], y=[0, 1])
    Path("a.csv").write_text("v,y\n0.5,a\n1.5,b\n")


def test_a_fingerprint_is_a_hash_of_versioned_canonical_json():
    document = b'{"kind": "files", "state": {"a": null, "b": [1, "x"]}, "version": 1}'
    found = base.import_fingerprint("files", b=[1, "x"], a=None)
    assert found == hashlib.sha256(document).hexdigest()


def test_each_option_that_decides_the_rows_gives_another_fingerprint():
    for_files = [
        {},
        {"key": "v"},
        {"key": ["v", "y"]},
        {"key": ["y", "v"]},
        {"stack": True},
        {"concat": True},
        {"label": "stem"},
        {"counted": False},
        {"entries": "rows"},
        {"keep_types": True},
    ]
    for_tables = [
        {},
        {"gather": {"x": "v"}},
        {"columns": ["v", "y"]},
        {"columns": ["y", "v"]},
        {"text": "v"},
        {"optional": "v"},
        {"quoting": False},
        {"quoting": True},
        {"header": True},
    ]
    sources = [fst.files("a.npz", **options) for options in for_files]
    sources += [fst.table("a.csv", **options) for options in for_tables]
    assert len({resolve(source).fingerprint() for source in sources}) == len(sources)


def test_trust_does_not_change_the_import():
    assert resolve(fst.files("a.npz", trust=True)).fingerprint() == resolve("a.npz").fingerprint()


@pytest.mark.parametrize("name", ["a.npz", "a.csv"])
def test_a_store_from_an_earlier_version_is_not_returned_as_finished(name, monkeypatch):
    fst.write("store", name)
    assert len(fst.write("store", name)) == 2
    monkeypatch.setattr(base, "_FINGERPRINT_VERSION", 2)
    with pytest.raises(FileExistsError, match='mode="w"'):
        fst.write("store", name)
    assert fst.write("store", name, mode="w")["v"][:].tolist() == [0.5, 1.5]
