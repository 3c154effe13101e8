"""Passes over the data on a dask cluster: each task streams its own partition of the rows."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.threads import limit_threads
from featurestore._training.data import Data


def split(data: Data, count: int) -> list[Data]:
    """Return at most `count` partitions of about equal length, none of them empty."""
    bounds = np.linspace(0, len(data), min(count, len(data)) + 1).astype(np.int64).tolist()
    return [data.partition(start, stop) for start, stop in pairwise(bounds)]


def on_parts(
    client: Any, function: Callable[..., Any], data: Data, *arguments: Any, label: str | None
) -> Generator[tuple[int, Any], None, None]:
    """Yield `(number, function(partition, *arguments))` for a partition for each thread.

    They come in order, so that a sum of them is rounded alike on every run.
    """
    from dask.delayed import delayed

    parts = split(data, max(sum(client.nthreads().values()), 1))
    # As a task, and not scattered, it can be sent again when a worker dies.
    shared = delayed(_Job(function, arguments), pure=False, traverse=False)
    futures = client.compute([delayed(_run, pure=False)(shared, Opaque(part)) for part in parts])
    try:
        with progress_bar(label or "", len(data), enabled=bool(label)) as advance:
            for number, future in enumerate(futures):
                yield number, future.result()
                advance(len(parts[number]))
    finally:
        client.cancel(futures)


class Opaque:
    """Keeps dask from looking into a value, and from computing the arrays that it finds."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Job:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments


def _run(job: _Job, part: Opaque) -> Any:
    from distributed import worker_client

    # Persisted blocks come through other tasks, so this one must give up its place on the worker.
    with worker_client() if part.value.is_persisted else nullcontext(), limit_threads(1):
        return job.function(part.value, *job.arguments)
