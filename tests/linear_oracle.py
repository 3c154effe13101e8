"""Data and comparisons for the tests of the exact models and of searches."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from featurestore._compute.data import ColumnData


def make_columns(rows=600, width=12):
    """Correlated features away from the origin, in class order, with classes of unequal size."""
    rng = np.random.default_rng(0)
    code = np.sort(rng.choice(3, rows, p=[0.5, 0.3, 0.2]))
    z = rng.standard_normal((rows, width)) + np.eye(width)[code]
    x = z @ (np.eye(width) + 0.2 * rng.standard_normal((width, width))) + 2
    values = z @ rng.standard_normal((width, 3)) * [1, 0.1, 0.01] + rng.standard_normal((rows, 3))
    return {
        "x": x,
        "code": code,
        "y": np.array(["ant", "bee", "cat"], object)[code],
        "flag": values[:, 0] + 3 * rng.standard_normal(rows) > 1,
        "tags": (values > 0.3).astype(np.int8),
        "value": values[:, 0] + 5,
        "values": values + 5,
        "w": rng.uniform(0.2, 3, rows),
        "group": rng.integers(0, 9, rows),
    }


def assert_same_fit(found, expected, name="model", tolerance=1e-4):
    """Compare every attribute in type, shape and value. Times and counts of steps may differ."""
    if isinstance(expected, Pipeline):
        found, expected = dict(found.steps), dict(expected.steps)
    elif isinstance(expected, BaseEstimator):
        assert type(found) is type(expected), name
        found, expected = (
            {key: v for key, v in vars(model).items() if key.endswith("_") and key != "scorer_"}
            for model in (found, expected)
        )
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), name
        for key in expected:
            assert_same_fit(found[key], expected[key], f"{name}.{key}", tolerance)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_fit(ours, theirs, name, tolerance)
    else:
        ours, theirs = np.asarray(found), np.asarray(expected)
        # For alphas that are given as integers, only some releases of scikit-learn make it a float.
        if name.endswith(".alpha_") and theirs.dtype.kind == "i":
            ours, theirs = ours.astype(float), theirs.astype(float)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if name.endswith(("n_iter_", "_time", "_time_")):
            return
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert str(ours.tolist()) == str(theirs.tolist()), name


@contextmanager
def counting_passes(store):
    """Yield a function that says how often the features have been read, to the nearest pass."""
    rows, blocks = [], ColumnData.blocks

    def counted(self, order, epochs=1, **options):
        rows.append(epochs * len(self) * ("x" in self))
        return blocks(self, order, epochs, **options)

    with mock.patch.object(ColumnData, "blocks", counted):
        yield lambda: round(sum(rows) / len(store))
