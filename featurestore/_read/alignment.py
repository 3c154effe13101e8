"""Refusing to pair the rows of `to_dask(shuffle=True)` with rows that are in another order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import dense
from featurestore._errors import ArgumentError
from featurestore._plan.plan import Plan
from featurestore._read.blocks import PLAN_KEY, SHUFFLED_KEY, is_persisted
from featurestore._read.windows import WindowReader


def require_same_order(arrays: Mapping[str, Any]) -> None:
    """Raise if one array is shuffled, and another is not known to be shuffled alike."""
    orders = {name: _shuffles(array) for name, array in arrays.items()}
    name = next((name for name, tokens in orders.items() if tokens), None)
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
    return {name.removeprefix(SHUFFLED_KEY).partition("-")[0] for name in names}


def _equals_a_column(shuffled: Any, values: Any) -> bool:
    """Whether values equal a column in the shuffled order, as those of `y.compute()` do.

    All rows are compared, since the first ones of a rare class's labels are equal in any order.
    """
    layers = _layers(shuffled)
    tasks = (layers[name][name] for name in layers if str(name).startswith(PLAN_KEY))
    plans: list[Plan] = [getattr(task, "value", task) for task in tasks]
    plan = next((replace(plan, packed=()) for plan in plans if plan.order.shuffle), None)
    shape = (len(values),) if isinstance(values, list) else getattr(values, "shape", ())
    # A dask array's length is NaN after a boolean index.
    if plan is None or not shape or not isinstance(shape[0], int):
        return False
    reader, view = WindowReader(plan.order.memory), plan.view

    def equals(name: str) -> bool:
        for number, start in enumerate(
            plan.bounds[plan.bounds < min(shape[0], plan.rows)].tolist()
        ):
            stored = dense(reader.read_column(plan, plan.window(number), name))[: shape[0] - start]
            given = np.asarray(values[start : start + len(stored)])
            are_floats = stored.dtype.kind == given.dtype.kind == "f"
            if not np.array_equal(stored, given, equal_nan=are_floats):
                return False
        return True

    return any(equals(name) for name in view.columns if view.spec(name).row_shape == shape[1:])
