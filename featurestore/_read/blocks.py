"""Views as dask arrays, a window to a block; and any dask arrays, one block after another."""

import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Rows, bounds_of, dense
from featurestore._base.threads import limit_threads, prefetch, thread_count
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.plan import Plan, Window
from featurestore._read.windows import WindowReader

# The names of a graph's layers tell `alignment.py` which order an array's rows are in.
PLAN_KEY = "featurestore-plan-"
SHUFFLED_KEY = "featurestore-shuffled-"
_READER_KEY = "featurestore-reader-"
# dask computes blocks only roughly in order, so a reader keeps this many stages on the disk.
_STAGES = 4


def to_dask(plan: Plan) -> tuple[Any, ...]:
    """Return a dask array for each column of a plan, with equal row blocks."""
    view = plan.view
    for spec in map(view.spec, view.columns):
        if spec.is_ragged:
            raise ArgumentError(
                f"{view.location}: column {spec.name!r} is ragged, and a dask array cannot be. "
                f"Use store[{spec.name!r}].pool('mean'), or batches."
            )
    return tuple(
        map_windows(plan, spec.name, dense, (), np.dtype(object))
        if spec.name in plan.packed
        else map_windows(plan, spec.name, dense, spec.values.row_shape, spec.dtype)
        for spec in map(view.spec, view.columns)
    )


def epoch_blocks(plan: Plan, epochs: int) -> Iterator[Callable[[], list[Array]]]:
    """Yield a function for each block of each epoch, which gives its positions and its columns.

    One graph serves all epochs. Its inputs are the epoch's plan, and a reader that they all share.
    """
    positions = map_windows(plan, None, dense, (), np.dtype(np.int64))
    blocks = Blocks([positions, *to_dask(plan)], has_inputs=True)
    token = _token(plan)
    with closing(_BlockReader(plan.order.memory)) as reader:
        for epoch in range(epochs):
            inputs = {
                PLAN_KEY + token: replace(plan, order=replace(plan.order, epoch=epoch)),
                _READER_KEY + token: reader,
            }
            yield from (functools.partial(blocks.block, n, inputs) for n in range(len(blocks)))


def _token(plan: Plan) -> str:
    from dask.base import tokenize

    locations = [snapshot.location for snapshot in plan.view.snapshots]
    order = repr(plan.order), plan.extra_bytes, plan.short_run, plan.stages
    return tokenize(plan.view.fingerprint, locations, order, plan.packed)


def map_windows(
    plan: Plan,
    column: str | None,
    function: Callable[[Rows], Array],
    row_shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Any:
    """Return the dask array whose blocks are a function of one column of each window.

    The graph holds the plan once, and no data. The reader is a task too, so that all the blocks of
    one computation share it, and what it keeps is freed with them.
    """
    import dask.array as da
    from dask.base import tokenize
    from dask.delayed import delayed

    meta = np.empty((0, *row_shape), dtype)
    if not plan.rows:
        return da.from_array(meta, chunks=-1)
    token, prefix = _token(plan), "featurestore-"
    if plan.order.shuffle:
        # Two calls give one order if their views are equally long and their first windows agree.
        # A copy is asked, or what the plan caches would be sent with the graph.
        prefix = f"{SHUFFLED_KEY}{tokenize(plan.rows, replace(plan).window(0).output)}-"
    return da.map_blocks(
        _block,
        delayed(plan, name=PLAN_KEY + token, traverse=False),
        delayed(_BlockReader)(plan.order.memory, (), _STAGES, dask_key_name=_READER_KEY + token),
        column=column,
        function=function,
        name=prefix + tokenize(token, column, function),
        chunks=(tuple(np.diff(plan.bounds).tolist()), *((size,) for size in row_shape)),
        dtype=dtype,
        meta=meta,
    )


class _BlockReader(WindowReader):
    """Remembers the last window, since each of its columns is a task that needs its permutation."""

    _last: tuple[Plan, int, Window] | None = None

    def column(self, plan: Plan, number: int, name: str | None) -> Rows:
        """Return a column of a window, or its positions. Rows are decoded into their places."""
        if (last := self._last) is None or last[0] is not plan or last[1] != number:
            last = self._last = plan, number, plan.window(number)
        return last[2].output if name is None else self.read_column(plan, last[2], name)


def _block(
    plan: Plan,
    reader: _BlockReader,
    column: str | None,
    function: Callable[[Rows], Array],
    block_id: tuple[int, ...],
) -> Array:
    # dask runs a task on each core, so a block takes one thread unless `Blocks` offers more.
    with limit_threads(thread_count(default=1)):
        return function(reader.column(plan, block_id[0], column))


def active_client() -> Any:
    """Return the `distributed.Client` that dask would compute on now, or None."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)
    return client if is_instance(client, "distributed", "Client") else None


def is_persisted(arrays: Iterable[Any]) -> bool:
    """Whether any of the arrays draws on blocks that are held by a cluster."""
    distributed = sys.modules.get("distributed")
    return distributed is not None and bool(distributed.futures_of(list(arrays)))


def align(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return dask arrays with whole rows in a block, all cut at the same rows as the widest."""
    for name, array in arrays.items():
        if array.ndim == 0:
            raise SchemaError(f"{name!r} is a single value, but rows are needed.")
    if any(np.isnan(array.shape).any() for array in arrays.values()):
        # After a boolean index, only computing the blocks tells how long they are.
        arrays = {name: array.copy().compute_chunk_sizes() for name, array in arrays.items()}
    check_lengths(arrays)
    widest = max(arrays.values(), key=lambda array: array.nbytes)
    return {
        name: array.rechunk((widest.chunks[0], *(-1,) * (array.ndim - 1))) if len(array) else array
        for name, array in arrays.items()
    }


def check_lengths(arrays: Mapping[str, Any]) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(array):,}" for name, array in arrays.items())
        raise SchemaError(f"The arrays need equally many rows, but {lengths}.")


class Blocks:
    """The row blocks of aligned dask arrays, computed one at a time in this process.

    Results that every block needs, such as the mean in `x - x.mean(0)`, are computed once. A graph
    that `has_inputs` is left as it is, and `block` is given the values of some of its keys.
    """

    def __init__(self, arrays: Sequence[Any], *, has_inputs: bool = False) -> None:
        from dask.base import optimize

        self.lengths: tuple[int, ...] = arrays[0].chunks[0] if len(arrays[0]) else ()
        self.bounds = bounds_of(self.lengths)
        # Such blocks can only be had through the client, and `optimize` would drop their futures.
        self._persisted = not has_inputs and is_persisted(arrays)
        optimized = arrays if self._persisted or has_inputs else optimize(*arrays)
        self._graph = {key: task for array in optimized for key, task in array.dask.items()}
        self._keys = [
            [(array.name, number, *(0,) * (array.ndim - 1)) for array in optimized]
            for number in range(len(self.lengths))
        ]
        self._culled: dict[Any, dict[Any, Any]] = {}
        self._shared_done = has_inputs or len(self.lengths) < 3

    def __len__(self) -> int:
        return len(self.lengths)

    def block(self, number: int, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """Return one block of every array."""
        self._compute_shared()
        return self._get(self._keys[number], inputs or {})

    def compute(self) -> Generator[list[Any], None, None]:
        """Yield one block of every array at a time, while the next is computed on a thread."""
        return prefetch(map(self.block, range(len(self))))

    def _get(self, keys: list[Any], inputs: Mapping[str, Any]) -> list[Any]:
        from dask.local import get_sync
        from dask.optimization import cull

        if (wanted := tuple(keys)) not in self._culled:
            self._culled[wanted] = cull(self._graph, keys)[0]
        graph = self._culled[wanted] | _as_tasks(inputs)
        if self._persisted:
            return list(sys.modules["distributed"].get_client().get(graph, keys))
        with limit_threads(thread_count()):
            return list(get_sync(graph, keys))

    def _compute_shared(self) -> None:
        from dask.optimization import cull

        if self._shared_done:
            return
        first, last = (cull(self._graph, self._keys[number])[1] for number in (0, -1))
        common = first.keys() & last.keys()

        def inputs(needs: Mapping[Any, Any]) -> set[Any]:
            return set(itertools.chain.from_iterable(needs[k] for k in needs.keys() - common))

        if shared := list(common & inputs(first) & inputs(last)):
            self._graph |= _as_tasks(dict(zip(shared, self._get(shared, {}), strict=True)))
        self._shared_done = True


def _as_tasks(values: Mapping[Any, Any]) -> dict[Any, Any]:
    from dask.task_spec import DataNode

    return {key: DataNode(key, value) for key, value in values.items()}
