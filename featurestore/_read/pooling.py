"""Pooling each row of a ragged column to a fixed shape."""

from functools import partial
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Ragged, Rows
from featurestore._errors import ArgumentError
from featurestore._plan.plan import Order
from featurestore._plan.view import View
from featurestore._read.blocks import map_windows
from featurestore._read.scan import make_plan

_WAYS = ("mean", "sum", "max", "min")


def pool(view: View, how: str, memory: int) -> Any:
    """Return a dask array with one pooled row for each row of the view's one ragged column."""
    spec = view.spec(view.columns[0])
    where = f"{view.location}: column {spec.name!r}"
    if how not in _WAYS:
        raise ArgumentError(f"pool takes one of {listing(_WAYS)}, not {how!r}.")
    if spec.dtype.kind not in "biufc":
        kind = "strings" if spec.values.is_text else "times"
        raise ArgumentError(f"{where} holds {kind}, which cannot be pooled.")
    plan, dtype = make_plan(view, Order(memory)), _pooled_dtype(spec.dtype, how)
    assert plan.ragged_bytes is not None
    if how != "sum" and dtype.kind not in "fc" and not plan.ragged_bytes.all():
        raise ArgumentError(
            f"{where} has empty rows, whose {how} cannot be NaN in {dtype}. Leave them out first, "
            f"with store.filter(store[{spec.name!r}].lengths > 0)."
        )
    return map_windows(plan, spec.name, partial(_pool, how), spec.values.row_shape, dtype)


def _pooled_dtype(dtype: np.dtype[Any], how: str) -> np.dtype[Any]:
    if how in ("max", "min"):
        return dtype
    # Sums of float16 overflow.
    wide = np.ones(1, np.float32 if dtype == np.float16 else dtype)
    pooled: np.dtype[Any] = getattr(wide, how)().dtype
    return pooled


def _pool(how: str, rows: Rows) -> Array:
    assert isinstance(rows, Ragged)
    values = rows.values
    out = np.zeros((len(rows), *values.shape[1:]), _pooled_dtype(values.dtype, how))
    if how != "sum" and not rows.lengths.all():
        out[rows.lengths == 0] = np.nan
    adds_floats = how in ("mean", "sum") and out.dtype.kind in "fc"
    exact = {"dtype": np.promote_types(out.dtype, "f8")} if adds_floats else {}
    bounds = rows.bounds.tolist()
    for row in np.flatnonzero(rows.lengths).tolist():
        out[row] = getattr(values[bounds[row] : bounds[row + 1]], how)(axis=0, **exact)
    return out
