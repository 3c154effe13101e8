"""The rows in which each feature is largest, from one pass."""

import functools

import numpy as np

from featurestore._base.arguments import format_size, whole_number
from featurestore._base.rows import Array, Batch, Indices, Ragged
from featurestore._compute.matrices import numeric_spec
from featurestore._compute.passes import as_matrix, reduce_rows
from featurestore._compute.top_k import TopK
from featurestore._errors import TooLargeError
from featurestore._plan.view import View
from featurestore._read.rows import machine_memory

_WINDOW_BYTES = 8 << 20


def top(view: View, name: str, k: int, memory: int, *, progress: bool) -> tuple[Indices, Array]:
    array = numeric_spec(view, name, "top").values
    k = min(whole_number(k, "k", minimum=1), len(view))
    size = 2 * k * array.row_items * (8 + array.dtype.itemsize)
    if size > machine_memory() / 2:
        raise TooLargeError(
            f"{view.location}: the top {k:,} rows for each of the {array.row_items:,} features of "
            f"column {name!r} would take {format_size(size)}, over half of this machine's memory. "
            "Pass a smaller k."
        )
    empty = functools.partial(_Ranking, array.row_items, k, array.dtype)
    label = "Ranking" if progress else None
    rows = view.select([name])
    return reduce_rows(rows, empty, size, memory, window=_WINDOW_BYTES, label=label).best()


class _Ranking(TopK):
    """Takes a store's rows. A ragged row competes with its largest item."""

    def add(self, batch: Batch, positions: Indices, room: int) -> None:
        (rows,) = batch.values()
        if isinstance(rows, Ragged):
            filled = np.flatnonzero(rows.lengths)
            rows, positions = np.fmax.reduceat(rows.values, rows.bounds[filled]), positions[filled]
        self.offer(as_matrix(rows), positions, room)
