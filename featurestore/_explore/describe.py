"""Statistics of every feature, in one pass through dask."""

import functools
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask.base
import dask.config
import dask.threaded
import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Ragged
from featurestore._base.threads import limit_threads, thread_count
from featurestore._plan.budget import equal_share, memory_for_window, threads_within
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.rows import read
from featurestore._read.scan import make_plan
from featurestore._search.features import as_matrix, numeric_spec, tiles

_WINDOW_BYTES = 8 << 20
# A task folds in this many windows at most, so that a terabyte is a few thousand tasks.
_TASK_WINDOWS = 32
# The partial results that a thread holds or leaves waiting, at 48 bytes a feature.
_PARTIALS = 12


@dataclass(frozen=True)
class _Moments:
    """Of each feature's finite values: their number, bounds, mean and sum of squared deviations.

    The mean is kept as its height above `low`, so that a large offset costs no precision.
    """

    items: int
    count: Array
    zeros: Array
    low: Array
    high: Array
    height: Array
    squares: Array

    @classmethod
    def empty(cls, width: int) -> "_Moments":
        none, nan = np.zeros(width, np.int64), np.full(width, np.nan)
        return cls(0, none, none, nan, nan, np.zeros(width), np.zeros(width))

    @classmethod
    def of(cls, tile: Array) -> "_Moments":
        values = tile.astype(np.float64)
        # NumPy compares float16 slowly, and other narrow types faster than float64.
        quick = values if tile.dtype == np.float16 else tile
        low, high = quick.min(0).astype(np.float64), quick.max(0).astype(np.float64)
        zeros = (quick == 0).sum(0, np.int32).astype(np.int64)
        count, absent = np.full(tile.shape[1], len(tile)), None
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            absent = ~np.isfinite(values)
            values[absent] = np.nan
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            count -= absent.sum(0)
        values -= low
        if absent is not None:
            values[absent] = 0
        height = values.sum(0) / np.maximum(count, 1)
        values -= height
        if absent is not None:
            values[absent] = 0
        return cls(
            len(tile), count, zeros, low, high, height, np.einsum("ij,ij->j", values, values)
        )

    @np.errstate(over="ignore", invalid="ignore")
    def merged(self, other: "_Moments") -> "_Moments":
        """Combine two parts, by the pairwise update of Chan, Golub and LeVeque."""
        count, low = self.count + other.count, np.fmin(self.low, other.low)
        # fmax makes 0 of the NaN that a part without values has for `low`.
        ours = np.fmax(self.low - low, 0) + self.height
        step = np.fmax(other.low - low, 0) + other.height - ours
        shift = step * (other.count / np.maximum(count, 1))
        return _Moments(
            self.items + other.items,
            count,
            self.zeros + other.zeros,
            low,
            np.fmax(self.high, other.high),
            ours + shift,
            self.squares + other.squares + self.count * shift * step,
        )


def describe(view: View, name: str, memory: int, *, progress: bool) -> pd.DataFrame:
    array = numeric_spec(view, name, "describe").values
    least = max(array.row_items * 48 * _PARTIALS, 4 * _WINDOW_BYTES)
    threads = threads_within(memory, least, thread_count())
    window = min(equal_share(memory, 4 * threads), _WINDOW_BYTES)
    plan = make_plan(view.select([name]), Order(memory_for_window(window)))
    total = _Moments.empty(array.row_items)
    if len(view):
        with progress_bar("Describing", len(view), enabled=progress) as advance:
            total = _compute(plan, threads, advance)
    index = pd.RangeIndex(array.row_items, name="feature")
    if len(array.row_shape) > 1:
        names = [f"{name}_{axis + 1}" for axis in range(len(array.row_shape))]
        index = pd.MultiIndex.from_product(list(map(range, array.row_shape)), names=names)
    columns = {
        "mean": total.low + total.height,
        "std": np.sqrt(total.squares / np.where(total.count, total.count, np.nan)),
        "min": total.low,
        "max": total.high,
        "zeros": total.zeros,
        "missing": total.items - total.count,
    }
    return pd.DataFrame(columns, index)


def _compute(plan: Plan, threads: int, advance: Callable[[int], object]) -> _Moments:
    """Reduce the plan's windows in a tree, on the user's dask scheduler if one is set."""
    name = f"describe-{secrets.token_hex(8)}"
    step = min(-(-len(plan) // (4 * threads)), _TASK_WINDOWS)
    graph: dict[Any, Any] = {name: DataNode(name, plan)}
    rows = {}
    for start, stop in pairwise([*range(0, len(plan), step), len(plan)]):
        key = (name, 0, start)
        graph[key] = Task(key, _reduce, TaskRef(name), start, stop)
        rows[key] = int(plan.bounds[stop] - plan.bounds[start])
    level = list(rows)
    while len(level) > 1:
        groups = [level[start : start + 2] for start in range(0, len(level), 2)]
        level = [(name, group[0][1] + 1, group[0][2]) for group in groups]
        for key, group in zip(level, groups, strict=True):
            graph[key] = Task(key, _merge, *map(TaskRef, group))

    def after_task(key: Any, *_: Any) -> None:
        advance(rows.get(key, 0))

    total: _Moments
    # Asked with none set, dask would import all of distributed to look for a client.
    if dask.config.get("scheduler", None):
        (total,) = dask.base.get_scheduler()(graph, level)
        return total
    # A pool of our own: dask's would outlive the call, and hang in a forked child.
    with ThreadPoolExecutor(threads, thread_name_prefix="featurestore") as pool:
        callbacks = [(None, None, None, after_task, None)]
        (total,) = dask.threaded.get(graph, level, pool=pool, callbacks=callbacks)
    return total


def _merge(*parts: _Moments) -> _Moments:
    return functools.reduce(_Moments.merged, parts)


@np.errstate(over="ignore", invalid="ignore")
def _reduce(plan: Plan, start: int, stop: int) -> _Moments:
    (name,) = plan.view.columns
    total = _Moments.empty(plan.view.spec(name).values.row_items)
    for number in range(start, stop):
        with limit_threads(1):
            rows = read(plan.view, plan.window(number).output)[name]
        items = as_matrix(rows.values if isinstance(rows, Ragged) else rows)
        for tile in tiles(items, plan.window_bytes // 2):
            total = total.merged(_Moments.of(tile))
    return total
