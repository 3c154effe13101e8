"""Rows that are kept between a solver's passes."""

import tracemalloc

import numpy as np
import pytest
from linear_oracle import counting_passes

import featurestore as fst
from featurestore._compute.passes import Passes
from featurestore._format import kernel
from featurestore._roles import resolve


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize(
    ("dtype", "density"), [("float32", 0.1), ("float32", 1), ("float64", 0.5), ("int16", 0.01)]
)
def test_repeated_passes_give_the_rows_and_keep_what_fits(
    monkeypatch, tmp_path, rng, dtype, density
):
    monkeypatch.setattr("featurestore._plan.budget._LEAST_TO_KEEP", 0)
    shape = (2000, 4096 // np.dtype(dtype).itemsize)
    x = np.where(rng.random(shape) < density, 1 + rng.random(shape), 0).astype(dtype)
    store, memory = fst.write(tmp_path / "s.zarr", {"x": x}, chunk_size="128KB"), x.nbytes // 2
    passes = Passes(resolve(store, memory, x="x"), memory, progress=False)

    def compare(batches):
        return [sum((batch.x == x[batch.positions]).all(1).sum() for batch in batches)]

    tracemalloc.start()
    with passes.repeated():
        assert passes.sum(compare, "", width=shape[1]) == [len(x)]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        with counting_passes(store) as count:
            for _ in range(8):
                assert passes.sum(compare, "", width=shape[1]) == [len(x)]
    assert held < 0.6 * memory
    share = 0.25 / (density + 1 / 32 if kernel.in_use and density < 1 else 1)
    assert count() == pytest.approx(8 * max(1 - share, 0), abs=1)
