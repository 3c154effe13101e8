"""One pass over a column as matrices, each of which is read and used on one thread."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._base.threads import limit_threads, ordered_map, thread_count
from featurestore._plan.budget import equal_share, memory_for_window, threads_within
from featurestore._plan.plan import Order
from featurestore._plan.view import View
from featurestore._read.rows import read
from featurestore._read.scan import make_plan
from featurestore._search.features import as_matrix

T = TypeVar("T")

WINDOW_BYTES = 8 << 20
# A thread's memory, in windows: the rows, widened copies, scores and candidates.
_THREAD_WINDOWS = 8


def _threads(memory: int) -> int:
    return threads_within(memory, _THREAD_WINDOWS * WINDOW_BYTES // 2, thread_count())


def window_size(memory: int) -> int:
    return min(equal_share(memory, _threads(memory) * _THREAD_WINDOWS), WINDOW_BYTES)


def one_blas_thread(wanted: bool) -> AbstractContextManager[Any]:
    """BLAS's threads under each of ours would fight for the same cores. It takes a millisecond."""
    limits: AbstractContextManager[Any] = threadpool_limits(1, "blas") if wanted else nullcontext()
    return limits


def map_windows(
    view: View,
    name: str,
    work: Callable[[Array, int], T],
    memory: int,
    label: str | None = None,
    *,
    multiplies: bool = True,
) -> Generator[T, None, None]:
    """Yield `work(rows, position of the first)` in order. With a `label`, show progress."""
    plan = make_plan(view.select([name]), Order(memory_for_window(window_size(memory))))
    threads = min(_threads(memory), max(len(plan), 1))

    def run(number: int) -> tuple[T, int]:
        start, stop = plan.bounds[number : number + 2].tolist()
        with limit_threads(1):
            rows = read(plan.view, np.arange(start, stop))[name]
        return work(as_matrix(rows), start), stop - start

    results = ordered_map(run, range(len(plan)), threads)
    bar = progress_bar(label or "", len(view), enabled=bool(label))
    with one_blas_thread(multiplies and threads > 1), closing(results), bar as advance:
        for result, count in results:
            yield result
            advance(count)


def map_rows(
    view: View, name: str, work: Callable[[Array], Array], memory: int, label: str | None = None
) -> Array:
    """Return what `work` makes of each row, in one array. The view must have rows."""
    out, done = None, 0
    with closing(map_windows(view, name, lambda rows, _: work(rows), memory, label)) as results:
        for rows in results:
            out = np.empty((len(view), *rows.shape[1:]), rows.dtype) if out is None else out
            out[done : done + len(rows)] = rows
            done += len(rows)
    assert out is not None
    return out[:done]
