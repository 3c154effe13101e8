"""Keys are found exactly, whatever their types."""

import numpy as np
import pandas as pd
import pytest

import featurestore as fst


@pytest.mark.parametrize("kind", [list, tuple, lambda keys: pd.Series(keys, dtype=object)])
def test_keys_never_pass_through_floats(kind, path):
    ids = np.array([2**63, 1, 2**63 + 1, 2**53, 2**53 + 1], np.uint64)
    store = fst.write(path, {"id": ids, "v": ids[[0, 1, 0, 3, 3]] * [1.0, 1, 2, 1, 3]})
    assert store.lookup(kind([2**63 + 1, 1])).indices.tolist() == [2, 1]
    assert store.lookup(kind([2**53 + 1, 1.0, np.int8(1)])).indices.tolist() == [4, 1, 1]
    assert store.lookup(kind([2**53]), column="v").indices.tolist() == [3]
    for column, key in (("id", 2**63 + 2), ("id", -1), ("id", 10**400), ("v", 2**53 + 1)):
        with pytest.raises(KeyError, match=str(key)):
            store.lookup(kind([key, 1]), column=column)


def test_arrays_of_keys_in_another_dtype(path):
    store = fst.write(path, {"v": [2.0**53, 1.0], "n": [2**53 + 1, -1], "s": ["1", "a\0"]})
    for column, keys in (
        ("v", np.array([2**53 + 1])),
        ("n", np.array([2.0**53])),
        ("n", np.array([2**64 - 1], np.uint64)),
        ("s", ["a\0", 1]),
    ):
        with pytest.raises(KeyError):
            store.lookup(keys, column=column)
    assert store.lookup(["a\0"], column="s").indices.tolist() == [1]
    with pytest.raises(KeyError):
        fst.add_columns(path, {"n": [2.0**53, -1.0], "z": [1, 2]}, on="n")
