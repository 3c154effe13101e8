"""The rows of a plan's windows. `batches`, the torch loader and dask blocks all get them here."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from featurestore._base.rows import Batch, Indices, Rows, join_rows, take_rows
from featurestore._plan.budget import long_text_bytes, resident_bytes, shard_index_bytes
from featurestore._plan.plan import Plan
from featurestore._plan.rowset import BLOCK
from featurestore._plan.view import View
from featurestore._read.chunks import Trailers
from featurestore._read.recycling import Recycler
from featurestore._read.rows import read


class WindowReader:
    """Keeps what one window leaves to the next: buffers, shards' indices and resident columns.

    A chunk of labels spans many chunks of features, so every window of a shuffle would decode all
    the labels. Such columns stay resident, as far as they fit. Threads may share a reader.
    """

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._recycler, self._trailers = Recycler(), Trailers(shard_index_bytes(memory))
        self._residents: tuple[View | None, Batch] = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowReader, (self._memory,)

    def read(self, plan: Plan, positions: Indices) -> Batch:
        """Return the plan's columns at positions of its view.

        Plans know only the mean length of strings. If these are far longer, TextLimitError asks
        for fewer rows.
        """
        view, limit = plan.view, None
        text = [spec for spec in map(view.spec, view.columns) if spec.values.is_text]
        # Fewer rows would save little, as a chunk is decoded whole for each part of it.
        if text and len(positions) > max(min(spec.chunk_rows for spec in text) // 8, 1):
            expected = len(positions) * sum(view.row_bytes(spec.name) for spec in text)
            limit = expected + long_text_bytes(self._memory)
        return self._read(plan, positions, view.columns, limit)

    def read_column(self, plan: Plan, positions: Indices, name: str) -> Rows:
        return self._read(plan, positions, [name], None)[name]

    def _read(
        self, plan: Plan, positions: Indices, columns: Sequence[str], text_limit: int | None
    ) -> Batch:
        view = plan.view
        resident = [name for name in _resident_columns(plan) if name in columns]
        rows = read(
            view.select(name for name in columns if name not in resident),
            positions,
            recycler=self._recycler,
            trailers=self._trailers,
            max_length=plan.max_length,
            text_limit=text_limit,
            packed=plan.packed,
        )
        rows |= {name: take_rows(self._resident(view, name), positions) for name in resident}
        return {name: rows[name] for name in columns}

    def _resident(self, view: View, name: str) -> Rows:
        owner, columns = self._residents
        if owner is not view:
            self._residents = view, (columns := {})
        if name not in columns:
            # In blocks, as row numbers for all rows would outweigh the labels themselves.
            column, count = view.select([name]), len(view)
            blocks = (np.arange(i, min(i + BLOCK, count)) for i in range(0, count, BLOCK))
            columns[name] = join_rows([read(column, positions)[name] for positions in blocks])
        return columns[name]


def spare_bytes(plan: Plan) -> float:
    """Return the bytes of their share that the resident columns do not need."""
    used = len(plan.view) * sum(map(plan.view.row_bytes, _resident_columns(plan)))
    return resident_bytes(plan.order.memory) - used


def _resident_columns(plan: Plan) -> Iterator[str]:
    if not plan.order.shuffle or len(plan) == 1:
        return
    view, room = plan.view, resident_bytes(plan.order.memory)
    for name in sorted(view.columns, key=view.row_bytes):
        room -= len(view) * view.row_bytes(name)
        if room >= 0 and view.spec(name).chunk_rows > view.spec(plan.widest).chunk_rows:
            yield name
