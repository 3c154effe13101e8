"""The one pass runner and the one reader of labels, against NumPy."""

import dask
import numpy as np
import pytest
from oracles import assert_same

from featurestore._compute.passes import partition_bounds, run_pass
from featurestore._read.labels import Tally, TooManyValuesError


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"on_dask": True}], ids=str)
def test_a_pass_gives_every_row_once_and_in_order(rows, options):
    bounds = partition_bounds(rows, 7)
    with dask.config.set(scheduler="threads"):
        parts = list(run_pass(lambda a, b, advance: np.arange(a, b), bounds, None, **options))
    assert len(parts) == min(rows, 7)
    assert_same(np.concatenate(parts), np.arange(rows))


@pytest.mark.parametrize("dtype", ["i8", "f4", "bool", "M8[s]", "O"])
def test_a_tally_of_parts_equals_that_of_the_whole(rng, dtype):
    values = rng.integers(0, 300, 2000).astype(dtype)
    if values.dtype.kind in "fM":
        values[::7] = "NaN" if dtype == "f4" else "NaT"
    tally = Tally(values.dtype)
    for part in np.split(values, np.sort(rng.integers(0, 2000, 30))):
        tally.add(part)
    for ours, theirs in zip(tally.result(), np.unique(values, return_counts=True), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("values", [np.arange(4), np.array(["a" * 400], object)])
def test_a_tally_gives_up_past_its_limit(values):
    Tally(values.dtype, most=4).add(values)
    with pytest.raises(TooManyValuesError):
        Tally(values.dtype, most=3).add(values)
