"""Passes over the data on a dask cluster: each task streams its own partition of the rows."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.threads import limit_threads
from featurestore._compute.data import Data


def split(data: Data, count: int) -> list[Data]:
    """Return at most `count` partitions of about equal length, none of them empty."""
    bounds = np.linspace(0, len(data), min(count, len(data)) + 1).astype(np.int64).tolist()
    return [data.partition(start, stop) for start, stop in pairwise(bounds)]


def on_partitions(
    client: Any, function: Callable[..., Any], data: Data, *arguments: Any, label: str | None
) -> Generator[Any, None, None]:
    """Yield `function(partition, *arguments)`, with a partition for each thread of the cluster.

    The results come in order, so that a sum of them is rounded alike on every run.
    """
    from dask.delayed import delayed

    partitions = split(data, max(sum(client.nthreads().values()), 1))
    # As a task, and not scattered, it can be sent again when a worker dies.
    shared = delayed(Opaque((function, arguments)), pure=False, traverse=False)
    futures = client.compute(
        [delayed(_run, pure=False)(shared, Opaque(each)) for each in partitions]
    )
    try:
        with progress_bar(label or "", len(data), enabled=bool(label)) as advance:
            for partition, future in zip(partitions, futures, strict=True):
                yield future.result()
                advance(len(partition))
    finally:
        client.cancel(futures)


class Opaque:
    """Keeps dask from looking into a value, and from computing the arrays that it finds."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run(call: Opaque, partition: Opaque) -> Any:
    from distributed import worker_client

    (function, arguments), data = call.value, partition.value
    # Persisted blocks come through other tasks, so this one must give up its place on the worker.
    with worker_client() if data.is_persisted else nullcontext(), limit_threads(1):
        return function(data, *arguments)
