"""Window after window, with what is worth keeping from one to the next."""

from collections.abc import Iterator

import numpy as np

from featurestore._base.rows import Batch, Indices, Rows, join_rows, take_rows
from featurestore._plan.budget import resident_bytes, shard_index_bytes
from featurestore._plan.plan import Plan
from featurestore._plan.rowset import BLOCK
from featurestore._plan.view import View
from featurestore._read.chunks import Trailers
from featurestore._read.recycling import Recycler
from featurestore._read.rows import read


class WindowReader:
    """Keeps spare memory, the shards' trailers and, during a shuffle, the narrow columns.

    A chunk of labels spans many chunks of features, so every window would decode all the labels.
    """

    def __init__(self, memory: int) -> None:
        self._recycler, self._trailers = Recycler(), Trailers(shard_index_bytes(memory))
        self._view: View | None = None
        self._residents: Batch = {}

    def read(self, plan: Plan, positions: Indices) -> Batch:
        view = plan.view
        if not plan.order.shuffle or len(positions) == len(view):
            return self._read(view, positions)
        if view is not self._view:
            self._residents = {}
            self._residents = {name: _whole_column(view, name) for name in _residents_of(plan)}
            self._view = view
        others = view.select(name for name in view.columns if name not in self._residents)
        rows = self._read(others, positions)
        rows |= {name: take_rows(values, positions) for name, values in self._residents.items()}
        return {name: rows[name] for name in view.columns}

    def _read(self, view: View, positions: Indices) -> Batch:
        return read(view, positions, recycler=self._recycler, trailers=self._trailers)


def spare_bytes(plan: Plan) -> float:
    """Return the bytes of their share that the resident columns do not need."""
    used = len(plan.view) * sum(map(plan.view.row_bytes, _residents_of(plan)))
    return resident_bytes(plan.order.memory) - used


def _residents_of(plan: Plan) -> Iterator[str]:
    view = plan.view
    room = resident_bytes(plan.order.memory)
    for name in sorted(view.columns, key=view.row_bytes):
        room -= len(view) * view.row_bytes(name)
        if room >= 0 and view.spec(name).chunk_rows > view.spec(plan.widest).chunk_rows:
            yield name


def _whole_column(view: View, name: str) -> Rows:
    """Read a block at a time: row numbers for all rows would outweigh the labels themselves."""
    column, count = view.select([name]), len(view)
    blocks = (np.arange(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK))
    return join_rows([read(column, positions)[name] for positions in blocks])
