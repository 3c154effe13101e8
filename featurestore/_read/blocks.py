"""Views as dask arrays, a window to a block; and any dask arrays, one block after another."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Rows, bounds_of, dense
from featurestore._base.threads import limit_threads, prefetch, thread_count
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.plan import Plan
from featurestore._read.windows import WindowReader

# The names of a graph's layers tell `alignment.py` which order an array's rows are in.
PLAN_KEY = "featurestore-plan-"
SHUFFLED_KEY = "featurestore-shuffled-"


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


def positions(plan: Plan) -> Any:
    """Return the dask array of each slot's position in the view."""
    return map_windows(plan, None, dense, (), np.dtype(np.int64))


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
    locations = [snapshot.location for snapshot in plan.view.snapshots]
    token = tokenize(
        plan.view.fingerprint, locations, repr(plan.order), plan.extra_bytes, plan.packed
    )
    prefix = "featurestore-"
    if plan.order.shuffle:
        # Two calls give one order if their views are equally long and their first windows agree.
        prefix = f"{SHUFFLED_KEY}{tokenize(plan.rows, plan.window(0).output)}-"
    return da.map_blocks(
        _block,
        delayed(plan, name=PLAN_KEY + token, traverse=False),
        delayed(WindowReader)(plan.order.memory, dask_key_name=f"featurestore-reader-{token}"),
        column=column,
        function=function,
        name=prefix + tokenize(token, column, function),
        chunks=(tuple(np.diff(plan.bounds).tolist()), *((size,) for size in row_shape)),
        dtype=dtype,
        meta=meta,
    )


def _block(
    plan: Plan,
    reader: WindowReader,
    column: str | None,
    function: Callable[[Rows], Array],
    block_id: tuple[int, ...],
) -> Array:
    slots = plan.window(block_id[0]).output
    # dask runs a task on each core, so a block takes one thread unless `Blocks` offers more.
    with limit_threads(thread_count(default=1)):
        return function(slots if column is None else reader.read_column(plan, slots, column))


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

    Results that every block needs, such as the mean in `x - x.mean(0)`, are computed once.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        from dask.base import optimize

        self.lengths: tuple[int, ...] = arrays[0].chunks[0] if len(arrays[0]) else ()
        self.bounds = bounds_of(self.lengths)
        # Such blocks can only be had through the client, and `optimize` would drop their futures.
        self._persisted = is_persisted(arrays)
        optimized = arrays if self._persisted else optimize(*arrays)
        self._graph = {key: task for array in optimized for key, task in array.dask.items()}
        self._keys = [
            [(array.name, number, *(0,) * (array.ndim - 1)) for array in optimized]
            for number in range(len(self.lengths))
        ]
        self._shared_done = len(self.lengths) < 3

    def __len__(self) -> int:
        return len(self.lengths)

    def block(self, number: int) -> list[Any]:
        """Return one block of every array."""
        self._compute_shared()
        return self._get(self._keys[number])

    def compute(self, numbers: Iterable[int] | None = None) -> Generator[list[Any], None, None]:
        """Yield one block of every array at a time, while the next is computed on a thread."""
        return prefetch(map(self.block, range(len(self)) if numbers is None else numbers))

    def _get(self, keys: list[Any]) -> list[Any]:
        from dask.local import get_sync
        from dask.optimization import cull

        graph = cull(self._graph, keys)[0]
        if self._persisted:
            return list(sys.modules["distributed"].get_client().get(graph, keys))
        with limit_threads(thread_count()):
            return list(get_sync(graph, keys))

    def _compute_shared(self) -> None:
        from dask.optimization import cull
        from dask.task_spec import DataNode

        if self._shared_done:
            return
        first, last = (cull(self._graph, self._keys[number])[1] for number in (0, -1))
        common = first.keys() & last.keys()

        def inputs(needs: Mapping[Any, Any]) -> set[Any]:
            return set(itertools.chain.from_iterable(needs[k] for k in needs.keys() - common))

        if shared := list(common & inputs(first) & inputs(last)):
            results = self._get(shared)
            self._graph |= {k: DataNode(k, value) for k, value in zip(shared, results, strict=True)}
        self._shared_done = True
