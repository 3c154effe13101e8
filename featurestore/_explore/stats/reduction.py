"""One pass that sums up a view, on threads or on the user's dask scheduler."""

import copy
import functools
import secrets
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol, Self, TypeVar

import dask.base
import dask.config
from dask.task_spec import DataNode, Task, TaskRef

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Batch, Indices
from featurestore._base.threads import limit_threads, run_all, thread_count
from featurestore._plan.budget import memory_for_window, reduction_shares
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.rows import read
from featurestore._read.scan import make_plan

# The most windows in a thread's task, which Ctrl-C waits for.
_THREAD_WINDOWS = 8
# The most in a dask task, so that a terabyte is a few thousand tasks.
_DASK_WINDOWS = 32
_LEAST_DASK_TASKS = 16


class Accumulator(Protocol):
    """What is known of the rows so far."""

    def add(self, batch: Batch, positions: Indices, room: int) -> None:
        """Take in rows that follow all earlier ones, with temporaries of about `room` bytes."""

    def merge(self, other: Self, room: int) -> None:
        """Take in what another knows of other rows, and leave that one as it is."""


A = TypeVar("A", bound=Accumulator)


def reduce_rows(
    view: View, empty: Callable[[], A], size: int, memory: int, *, window: int, label: str | None
) -> A:
    """Return an accumulator of all rows. Each takes `size` bytes, and a window at most `window`."""
    if not len(view):
        return empty()
    threads, share = reduction_shares(memory, size, thread_count())
    plan = make_plan(view, Order(memory_for_window(min(share, window))))
    # Asked with none set, dask would import all of distributed to look for a client.
    if dask.config.get("scheduler", None):
        return _on_scheduler(plan, empty)
    threads = min(threads, len(plan))
    totals = [empty() for _ in range(threads)]
    # Which accumulator gets a window does not depend on timing, so neither does the rounding.
    tasks = _ranges(plan, threads, _THREAD_WINDOWS)
    with progress_bar(label or "", len(view), enabled=bool(label)) as advance:
        for first in range(0, len(tasks), threads):
            pairs = list(zip(totals, tasks[first : first + threads], strict=False))
            run_all(lambda pair: _add(pair[0], plan, pair[1]), pairs, threads)
            advance(sum(int(plan.bounds[r.stop] - plan.bounds[r.start]) for _, r in pairs))
    while len(totals) > 1:
        totals[0].merge(totals.pop(), plan.window_bytes)
    return totals[0]


def _ranges(plan: Plan, tasks: int, longest: int) -> list[range]:
    step = min(-(-len(plan) // tasks), longest)
    return [range(a, b) for a, b in pairwise([*range(0, len(plan), step), len(plan)])]


def _add(total: Accumulator, plan: Plan, windows: range) -> None:
    for number in windows:
        positions = plan.window(number).output
        with limit_threads(1):
            total.add(read(plan.view, positions), positions, plan.window_bytes)


def _on_scheduler(plan: Plan, empty: Callable[[], A]) -> A:
    name = f"reduce-{secrets.token_hex(8)}"
    graph: dict[Any, Any] = {name: DataNode(name, (plan, empty))}
    level = []
    for windows in _ranges(plan, _LEAST_DASK_TASKS, _DASK_WINDOWS):
        level.append(key := (name, 0, windows.start))
        graph[key] = Task(key, _leaf, TaskRef(name), windows)
    join = functools.partial(_join, room=plan.window_bytes)
    while len(level) > 1:
        groups = [level[start : start + 2] for start in range(0, len(level), 2)]
        level = [(name, level[0][1] + 1, group[0][2]) for group in groups]
        for key, group in zip(level, groups, strict=True):
            graph[key] = Task(key, join, *map(TaskRef, group))
    total: A
    (total,) = dask.base.get_scheduler()(graph, level)
    return total


def _leaf(job: tuple[Plan, Callable[[], A]], windows: range) -> A:
    plan, empty = job
    _add(total := empty(), plan, windows)
    return total


def _join(first: A, *others: A, room: int) -> A:
    # A scheduler may run a task again, so its inputs must stay as they are.
    total = copy.deepcopy(first)
    for other in others:
        total.merge(other, room)
    return total
