"""Refusing to pair the rows of `to_dask(shuffle=True)` with rows that are in another order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import dense
from featurestore._errors import ArgumentError
from featurestore._plan.plan import Plan
from featurestore._read.blocks import PLAN_KEY, SHUFFLED_KEY, is_persisted
from featurestore._read.rows import read

_COMPARED_ROWS = 1000


def require_same_order(arrays: Mapping[str, Any]) -> None:
    """Raise if one array is shuffled, and another is not known to be shuffled alike."""
    orders = {name: _shuffles(array) for name, array in arrays.items()}
    name = next((name for name, own in orders.items() if own), None)
    if name is None:
        return
    for other, values in arrays.items():
        # Persisting `x * 2` forgets where it came from, as computing it would.
        is_untraced = not any(str(layer).startswith("featurestore-") for layer in _layers(values))
        if is_untraced and is_persisted([values]) and is_persisted([arrays[name]]):
            continue
        if orders[other] != orders[name] and not _equals_a_column(arrays[name], values):
            raise ArgumentError(
                f"{name!r} comes from to_dask(shuffle=True), but {other!r} does not come from the "
                "same call, so their rows would not belong together. Take both from one call, as "
                "in x, y = store.to_dask('x', 'y', shuffle=True), and keep them lazy; or leave out "
                "shuffle=True, since fit shuffles by itself and fst.write takes that option."
            )


def _layers(array: Any) -> Mapping[Any, Any]:
    return array.dask.layers if is_instance(array, "dask.array", "Array") else {}


def _shuffles(array: Any) -> set[str]:
    """Return a token for each shuffled order that an array is made from."""
    names = (name for name in _layers(array) if str(name).startswith(SHUFFLED_KEY))
    return {name.rpartition("-")[0] for name in names}


def _equals_a_column(shuffled: Any, values: Any) -> bool:
    """Whether values start as a column does in the shuffled order, as `y.compute()` would."""
    layers = _layers(shuffled)
    found = (layers[name][name] for name in layers if str(name).startswith(PLAN_KEY))
    plans: list[Plan] = [getattr(plan, "value", plan) for plan in found]
    plan = next((plan for plan in plans if plan.order.shuffle), None)
    shape = (len(values),) if isinstance(values, list) else getattr(values, "shape", ())
    if plan is None or not shape:
        return False
    first = plan.window(0).output[: min(shape[0], _COMPARED_ROWS)]
    alike = [name for name in plan.view.columns if plan.view.spec(name).row_shape == shape[1:]]
    columns = read(plan.view.select(alike), first).values()
    head = np.asarray(values[: len(first)])
    return any(np.array_equal(dense(rows), head) for rows in columns)
