"""Passes over rows: on this thread, on several, or on the user's dask scheduler or cluster.

`run_pass` runs them all. The functions below it say how the rows are divided and read.
"""

import functools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from featurestore._base import rows as base
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, Ragged, Rows
from featurestore._base.threads import check_stopped, limit_threads, ordered_map, thread_count
from featurestore._compute.batches import Advance, as_dense, batch_rows, collect, scan, through
from featurestore._compute.data import POSITION, Block, Data
from featurestore._compute.kept import KeptBatches
from featurestore._plan import budget
from featurestore._plan.plan import Order
from featurestore._plan.view import View
from featurestore._read.blocks import active_client
from featurestore._read.page_cache import direct_reads
from featurestore._read.rows import read
from featurestore._read.scan import make_plan

T = TypeVar("T")

# Each batch reads and writes a whole matrix of sums, which fewer rows would not repay.
MATRIX_ROWS = 256
# A solver's step uses each batch several times, so this many values should stay in the CPU's cache.
_STEP_VALUES = 1 << 19


def run_pass(
    work: Callable[[int, int, Advance], T],
    bounds: Sequence[int],
    label: str | None,
    *,
    threads: int = 1,
    on_dask: bool = False,
) -> Generator[T, None, None]:
    """Yield `work(start, stop, advance)` for each range of rows between `bounds`.

    Results come in order, so that their sum is rounded alike on every run. `work` tells `advance`
    of the rows that it has done, which a bar shows if there is a `label`. Close it to stop early.
    """
    ranges = list(pairwise(bounds))
    with progress_bar(label or "", bounds[-1], enabled=bool(label)) as advance:
        if not on_dask:
            yield from ordered_map(lambda each: work(*each, advance), ranges, threads)
            return
        from dask.base import compute
        from dask.delayed import delayed

        # As a task, and not scattered, it can be sent again when a worker dies.
        shared = delayed(Opaque(work), pure=False, traverse=False)
        tasks = [delayed(_task, pure=False)(shared, *each) for each in ranges]
        if (client := active_client()) is None:
            yield from compute(*tasks)
            return
        futures = client.compute(tasks)
        try:
            for (start, stop), future in zip(ranges, futures, strict=True):
                yield future.result()
                advance(stop - start)
        finally:
            client.cancel(futures)


class Opaque:
    """Keeps dask from looking into a value, and from computing the arrays that it finds."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _task(work: Opaque, start: int, stop: int) -> Any:
    with limit_threads(1):
        return work.value(start, stop, lambda rows: None)


def partition_bounds(count: int, threads: int = 1, client: Any = None) -> list[int]:
    """Divide `count` evenly among the threads, or among a client's. No partition is empty."""
    threads = threads if client is None else max(sum(client.nthreads().values()), 1)
    return [*map(int, np.linspace(0, count, min(threads, count) + 1))]


def blas_threads(most: int | None) -> AbstractContextManager[Any]:
    """Keep BLAS's threads from fighting ours for the cores. Finding them takes a millisecond."""
    if most is None:
        return nullcontext()
    blas = ThreadpoolController().select(user_api="blas")
    allowed = [library["num_threads"] for library in blas.info()]
    limits: AbstractContextManager[Any] = blas.limit(limits=min([max(most, 1), *allowed]))
    return limits


# ---- Search and statistics: each thread reads small windows of a view, and uses them itself.


def as_matrix(rows: Rows) -> Array:
    """Return one flat row for each row. A ragged row gives its mean, or NaN if it is empty."""
    if isinstance(rows, Ragged):
        means = np.full((len(rows), *rows.values.shape[1:]), np.nan)
        bounds = rows.bounds.tolist()
        with np.errstate(invalid="ignore", over="ignore"):
            for row in np.flatnonzero(rows.lengths).tolist():
                means[row] = rows.values[bounds[row] : bounds[row + 1]].mean(0, np.float64)
        rows = means
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


def map_matrices(
    view: View,
    name: str,
    work: Callable[[Array, int], T],
    memory: int,
    label: str | None = None,
    *,
    multiplies: bool = True,
) -> Generator[T, None, None]:
    """Yield `work(matrix, position of its first row)` for each window of a column, in order."""
    threads, window = budget.matrix_shares(memory, thread_count())
    plan = make_plan(view.select([name]), Order(budget.memory_for_window(window)))
    threads = min(threads, max(len(plan), 1))
    direct = direct_reads(plan, memory, threads)

    def use(start: int, stop: int, advance: Advance) -> T:
        with limit_threads(1):
            rows = read(plan.view, np.arange(start, stop), direct=direct)[name]
        result = work(as_matrix(rows), start)
        advance(stop - start)
        return result

    with blas_threads(1 if multiplies and threads > 1 else None):
        yield from run_pass(use, plan.bounds.tolist(), label, threads=threads)


def map_rows(
    view: View, name: str, work: Callable[[Array], Array], memory: int, label: str | None = None
) -> Array:
    """Return what `work` makes of each row, in one array. The view must have rows."""
    with closing(map_matrices(view, name, lambda rows, _: work(rows), memory, label)) as results:
        return collect(results, len(view))


class Accumulator(Protocol):
    """What is known of the rows so far. Its temporaries may take about `room` bytes."""

    def add(self, batch: base.Batch, positions: Indices, room: int) -> None:
        """Take in rows that follow all earlier ones."""

    def merge(self, other: Self, room: int) -> None:
        """Take in what another knows of later rows."""


A = TypeVar("A", bound=Accumulator)


def reduce_rows(
    view: View, empty: Callable[[], A], size: int, memory: int, *, window: int, label: str | None
) -> A:
    """Return an accumulator of all rows. Each takes `size` bytes, and a window at most `window`."""
    import dask.config

    threads, share = budget.reduction_shares(memory, size, thread_count())
    plan = make_plan(view, Order(budget.memory_for_window(min(share, window))))
    direct = direct_reads(plan, memory, threads)

    def accumulate(start: int, stop: int, advance: Advance) -> A:
        total = empty()
        for number in range(*plan.bounds.searchsorted([start, stop])):
            check_stopped()
            positions = plan.window(number).output
            with limit_threads(1):
                total.add(read(plan.view, positions, direct=direct), positions, plan.window_bytes)
            advance(len(positions))
        return total

    if not len(view):
        return empty()
    bounds = plan.bounds[partition_bounds(len(plan), threads, active_client())].tolist()
    on_dask = bool(dask.config.get("scheduler", None))
    totals = run_pass(accumulate, bounds, label, threads=min(threads, len(plan)), on_dask=on_dask)
    with closing(totals):
        total = next(totals)
        for other in totals:
            total.merge(other, plan.window_bytes)
    return total


# ---- Learners: minibatches of dask blocks, here or in a partition for each thread of a cluster.


def map_partitions(
    data: Data,
    work: Callable[[Data, Iterator[Block]], T],
    memory: int,
    label: str | None,
    *,
    size: int | None = None,
) -> Generator[T, None, None]:
    """Yield `work(partition, its batches)` in order. With no active client, all rows are one."""
    client = active_client()
    # Persisted blocks come through other tasks, so this one must give up its place on the worker.
    secedes = client is not None and data.is_persisted

    def stream(start: int, stop: int, advance: Advance) -> T:
        partition, place = data.partition(start, stop), nullcontext
        if secedes:
            from distributed import worker_client as place  # type: ignore[assignment]
        with place(), scan(partition, memory, size=size, advance=advance) as batches:
            return work(partition, batches)

    bounds = partition_bounds(len(data), client=client)
    return run_pass(stream, bounds, label, on_dask=client is not None)


def pack(sizes: Iterable[tuple[T, float]], most: int) -> Iterator[list[T]]:
    """Yield runs of items that can share a pass: as many as take `most` bytes, and at least one."""
    group: list[T] = []
    held = 0.0
    for item, size in sizes:
        if group and held + size > most:
            yield group
            group, held = [], 0
        group.append(item)
        held += size
    if group:
        yield group


class Batch(NamedTuple):
    """Consecutive rows. `positions` indexes arrays with a value for each row of the data.

    Other models, and perhaps other passes, get the same arrays, so they must not be changed.
    """

    positions: slice
    x: Array
    y: Array | None

    def among(self, positions: Indices) -> Indices:
        """Return where in the batch those of the ascending `positions` lie that it holds."""
        start, stop = self.positions.start, self.positions.stop
        return np.asarray(positions[slice(*positions.searchsorted([start, stop]))] - start)


Work: TypeAlias = Callable[[Iterator[Batch]], T]


@dataclass(frozen=True, eq=False)
class Features:
    """What a model sees of the rows: the output of these fitted transformers."""

    steps: Sequence[Any]
    width: int
    dtype: np.dtype[Any]

    def __call__(self, rows: Array) -> Array:
        return as_dense(through(self.steps, rows, copy=True))

    @property
    def float_type(self) -> np.dtype[Any]:
        """The dtype in which scikit-learn would work on them."""
        return np.dtype(np.float32 if self.dtype == np.float32 else np.float64)


class Passes:
    """Repeated passes over the same data, which is read only once if it is small."""

    def __init__(self, data: Data, memory: int, *, progress: bool) -> None:
        self.data, self.memory, self._progress = data, memory, progress
        self._kept: dict[tuple[int, bool], list[Batch]] = {}
        self._repeated: KeptBatches | None = None

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Keep rows between the passes in this block. They take `memory`, so read nothing else."""
        self._repeated = KeptBatches(self.data, self.memory)
        try:
            yield
        finally:
            self._repeated = None

    def sum(
        self, work: Work[list[T]], label: str, *, width: int, columns: int = 1, y: bool = False
    ) -> list[T]:
        """Make one pass, and add up the lists that `work` returns for its partitions, item by item.

        `width` is that of the widest rows that it makes, and `columns` that of a matrix which it
        adds to for each batch. Batches have targets only if `y` is set.
        """
        data, memory = self.data.only("x", "y") if y else self.data.only("x"), self.memory
        size = batch_rows(max(width, columns, data.width()), memory)
        size = max(size, min(columns, MATRIX_ROWS))
        if (kept := self._repeated) is not None:
            size = min(size, max(_STEP_VALUES // width, MATRIX_ROWS))
        shown = label if self._progress else None

        def numbered(block: Block) -> Batch:
            start = int(block[POSITION][0]) - data.first_row
            return Batch(slice(start, start + len(block["x"])), block["x"], block.get("y"))

        def run(work: Work[list[Any]]) -> list[Any]:
            results = map_partitions(
                data, lambda _, blocks: work(map(numbered, blocks)), memory, shown, size=size
            )
            return functools.reduce(lambda a, b: list(map(operator.iadd, a, b)), results)

        if active_client() is not None:
            return run(work)
        if not self._fits(data):
            # BLAS threads spin between the short products of a pass, and would starve the reader.
            with blas_threads(None if kept and kept.is_complete else thread_count() // 2):
                if kept is None or y:
                    return run(work)
                with closing(kept.batches(size, shown)) as batches:
                    return work(Batch(slice(at, at + len(x)), x, None) for at, x in batches)
        if (size, y) not in self._kept:
            self._kept.clear()
            self._kept[size, y] = run(list)
        return work(iter(self._kept[size, y]))

    def _fits(self, data: Data) -> bool:
        empties = [data.empty(role) for role in ("x", "y") if role in data]
        # Values of float16 are widened, and the size of texts is unknown.
        size = sum(max(empty.itemsize, 4) * np.prod(empty.shape[1:]) for empty in empties)
        numbers = all(empty.dtype.kind in "biuf" for empty in empties)
        return numbers and bool(len(data) * size <= budget.kept_rows_bytes(self.memory))
