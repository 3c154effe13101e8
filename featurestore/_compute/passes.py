"""Passes that serve many models at once, here or on the active dask cluster."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from featurestore._base.rows import Array
from featurestore._base.threads import thread_count
from featurestore._compute.batches import batch_rows, scan
from featurestore._compute.cluster import on_partitions
from featurestore._compute.data import POSITION, Data
from featurestore._plan.budget import kept_rows_bytes
from featurestore._read.blocks import active_client

T = TypeVar("T")

# Each batch reads and writes a whole matrix of sums, which fewer rows would not repay.
MATRIX_ROWS = 256


class Batch(NamedTuple):
    """Consecutive rows. `positions` indexes arrays with a value for each row of the data.

    Other models, and perhaps other passes, get the same arrays, so they must not be changed.
    """

    positions: slice
    x: Array
    y: Array | None


Work: TypeAlias = Callable[[Iterator[Batch]], T]


@dataclass(frozen=True, eq=False)
class Features:
    """What a model sees of the rows: the output of these functions, applied in turn."""

    functions: tuple[Callable[[Any], Any], ...]
    width: int
    dtype: np.dtype[Any]

    def __call__(self, rows: Array) -> Array:
        out = transformed(self.functions, rows)
        return np.asarray(out.toarray() if sparse.issparse(out) else out)


def transformed(functions: Sequence[Callable[[Any], Any]], rows: Array) -> Any:
    # A transformer with copy=False would change rows that other models have yet to see.
    out = rows.copy() if functions else rows
    for function in functions:
        out = function(out)
    return out


class Passes:
    """Runs functions over the batches of the data, in its own order."""

    def __init__(self, data: Data, memory: int, *, progress: bool) -> None:
        self.data, self.memory, self._progress = data, memory, progress
        self._kept: dict[tuple[int, bool], list[Batch]] = {}

    def map(
        self, work: Work[T], label: str, *, width: int, columns: int = 1, y: bool = False
    ) -> Iterator[T]:
        """Make one pass, and yield what `work` returns for each partition, in order.

        `width` is that of the widest rows that it makes, and `columns` that of a matrix which it
        adds to for each batch. Batches have targets only if `y` is set.
        """
        data = self.data.only("x", "y") if y else self.data.only("x")
        size = batch_rows(max(width, columns, data.width()), self.memory)
        size = max(size, min(columns, MATRIX_ROWS))
        shown = label if self._progress else None
        arguments = (data.first_row, self.memory, size)
        if (client := active_client()) is not None:
            yield from on_partitions(client, _run, data, work, *arguments, label=shown)
        elif self._fits(data):
            if (size, y) not in self._kept:
                self._kept.clear()
                self._kept[size, y] = _run(data, list, *arguments, shown)
            yield work(iter(self._kept[size, y]))
        else:
            with _leaving_cores_to_read():
                result = _run(data, work, *arguments, shown)
            yield result

    def sum(self, work: Work[list[T]], label: str, **options: Any) -> list[T]:
        """Make one pass, and add up the partitions' results item by item."""
        results = self.map(work, label, **options)
        total = next(results)
        for result in results:
            total = list(map(operator.iadd, total, result))
        return total

    def _fits(self, data: Data) -> bool:
        empties = [data.empty(role) for role in ("x", "y") if role in data]
        # Values of float16 are widened, and the size of texts is unknown.
        size = sum(max(empty.itemsize, 4) * np.prod(empty.shape[1:]) for empty in empties)
        numbers = all(empty.dtype.kind in "biuf" for empty in empties)
        return numbers and bool(len(data) * size <= kept_rows_bytes(self.memory))


def _leaving_cores_to_read() -> Any:
    """BLAS threads spin between the short products of a pass, and would starve the reader."""
    blas = ThreadpoolController().select(user_api="blas")
    allowed = [library["num_threads"] for library in blas.info()]
    return blas.limit(limits=min([max(thread_count() // 2, 1), *allowed]))


def _run(
    data: Data, work: Work[T], origin: int, memory: int, size: int, label: str | None = None
) -> T:
    def numbered() -> Any:
        with scan(data, memory, size=size, label=label) as batches:
            for batch in batches:
                start = int(batch[POSITION][0]) - origin
                yield Batch(slice(start, start + len(batch["x"])), batch["x"], batch.get("y"))

    with closing(numbered()) as batches:
        return work(batches)
