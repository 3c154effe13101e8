"""Globs and lists of URLs."""

import re

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import featurestore as fst


@pytest.mark.parametrize("kind", ["bucket", "memory"])
def test_a_glob_of_urls(kind, request):
    place = request.getfixturevalue(kind)
    options = {"storage_options": place.options}
    for number in (10, 2, 1):
        fst.write(f"{place.url}/p{number}.zarr", {"id": np.array([number])}, **options)
    place.set("p0.zarr.log", b"done")
    assert fst.open(f"{place.url}/p*", **options)["id"][:].tolist() == [1, 2, 10]
    listed = [f"{place.url}/p2.zarr", f"{place.url}/p1*.zarr"]
    assert fst.open(listed, **options)["id"][:].tolist() == [2, 1, 10]
    with pytest.raises(FileNotFoundError, match="no store matches"):
        fst.open(f"{place.url}/q*", **options)

    place.set("p3.zarr/.fst-claim", b"{}")
    with pytest.warns(UserWarning, match="1 of the 4 parts.*p3.zarr"):
        assert not fst.open(f"{place.url}/*.zarr", **options).complete
    fst.write(f"{place.url}/p[12].zarr", {"id": np.array([7])}, **options)
    assert fst.open(f"{place.url}/p[12].zarr", **options)["id"][:].tolist() == [7]


def test_a_glob_in_the_long_form_of_azure(memory):
    class LikeAzure(MemoryFileSystem):
        """As in adlfs, a name starts with the container and leaves out the account."""

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(re.sub(r"abfss://([^@]*)@[^/]*", r"/\1", path))

    fsspec.register_implementation("abfss", LikeAzure, clobber=True)
    for number in (1, 2):
        fst.write(f"{memory.url}/p{number}.zarr", {"id": np.array([number])})
    container, _, rest = f"{memory.url}/p*.zarr".removeprefix("memory://").partition("/")
    store = fst.open(f"abfss://{container}@account.invalid/{rest}")
    assert store["id"][:].tolist() == [1, 2]
