"""Functions of every row: applied at once, or as a lazy dask array."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.delayed import delayed

from featurestore._base.rows import Array
from featurestore._compute.batches import batch_rows, collect, features, scan
from featurestore._compute.data import ArrayData, Block, Data
from featurestore._compute.passes import map_partitions
from featurestore._plan.budget import input_memory
from featurestore._read.blocks import align

Function: TypeAlias = Callable[[Array], Array]


def first_rows(data: Data, memory: int) -> Array:
    """Return the features of up to two rows, as a batch holds them."""
    with scan(data.only("x").take(slice(2)), memory, size=2) as batches:
        return next(batches)["x"]


def widest_stage(steps: Sequence[Any], rows: Any) -> int:
    """Return the most values that a row has on its way through the steps."""
    stages = itertools.accumulate(steps, lambda x, step: step.transform(x), initial=rows)
    # Sparse rows count what is stored.
    return max(1, *(int(stage.size) // int(stage.shape[0]) for stage in stages))


def _no_rows(function: Function, data: Data, memory: int) -> Array:
    """Return an output with no rows, which has the right dtype and row shape."""
    empty = data.empty("x")
    if not len(data):
        row = np.full((1, *empty.shape[1:]), "" if empty.dtype == object else 1, empty.dtype)
        return function(features(row))[:0]
    return function(first_rows(data, memory))[:0]


def apply(function: Function, data: Data, memory: int, *, label: str | None) -> Array:
    """Return the function's rows in the data's order. It runs on the active client, if any."""
    if not len(data):
        return _no_rows(function, data, memory)

    def work(partition: Data, batches: Iterator[Block]) -> Array:
        return collect((function(batch["x"]) for batch in batches), len(partition))

    parts = list(map_partitions(data.only("x"), work, memory, label))
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def apply_lazily(function: Function, data: Data, memory: int) -> Any:
    """Return a dask array of the function's rows. Its graph holds the function once."""
    meta = _no_rows(function, data, memory)
    if meta.dtype.kind in "SU":  # Later rows may hold longer strings than the first.
        meta = meta.astype(object)
    if not len(data):
        return da.from_array(meta, chunks=-1)
    width = int(np.prod(meta.shape[1:]))
    size = batch_rows(max(width, data.width()), memory)
    growth = width * meta.itemsize / (data.width() * data.empty("x").itemsize)
    x = data.only("x").arrays(input_memory(memory, growth))["x"]
    token = uuid.uuid4().hex
    rows = "abcdefghijklm"[: x.ndim]
    new_axes = dict(zip("nopqrstuvwxyz", meta.shape[1:], strict=False))
    return da.blockwise(
        _apply_block,
        "a" + "".join(new_axes),
        x,
        rows,
        delayed((function, meta, size), name=f"featurestore-model-{token}", traverse=False),
        None,
        name=f"featurestore-transform-{token}",
        new_axes=new_axes,
        concatenate=True,
        meta=meta,
    )


def transformed_lazily(function: Function, data: Data, memory: int) -> Data:
    """Return the data with the function's rows as its features, computed as they are read."""
    x = apply_lazily(function, data, memory)
    others = data.only("y", "sample_weight").arrays(memory)
    return ArrayData(align({"x": x} | {r: a.rechunk({0: x.chunks[0]}) for r, a in others.items()}))


def _apply_block(block: Array, job: tuple[Function, Array, int]) -> Array:
    function, meta, size = job
    out = np.empty((len(block), *meta.shape[1:]), meta.dtype)
    for start in range(0, len(block), size):
        # Other tasks may use the block, and a model with copy=False would change it.
        out[start : start + size] = function(features(block[start : start + size].copy()))
    return out
