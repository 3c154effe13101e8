"""Shuffled dask arrays are matched to stored rows by a key, and never by position."""

import numpy as np
import pytest
from oracles import assert_holds

import featurestore as fst


def test_shuffled_values_need_a_key(path):
    columns = {"id": np.arange(50), "x": np.arange(50.0)}
    store = fst.write("source.zarr", columns)
    fst.write(path, columns)
    ids, x = store.to_dask("id", "x", shuffle=True, seed=0)
    for change in (
        lambda: fst.add_columns(path, {"z": 2 * x}),
        lambda: fst.add_columns(path, {"z": x.persist()}),
        lambda: fst.add_columns(path, {"z": x, "w": ids.compute()}),
        lambda: fst.update(path, {"x": x}, rows=slice(None)),
    ):
        with pytest.raises(ValueError, match=r"wrong rows.*on="):
            change()
    assert_holds(fst.open(path), columns)
    fst.add_columns(path, {"id": ids, "z": 2 * x}, on="id")
    fst.update(path, {"id": ids, "x": -x}, on="id")
    added = fst.add_columns(path, {"w": store["x"].to_dask()})
    assert_holds(added, {**columns, "x": -columns["x"], "z": 2 * columns["x"], "w": columns["x"]})
