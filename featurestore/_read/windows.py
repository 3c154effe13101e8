"""The rows of a plan's windows. `batches`, the torch loader and dask blocks all get them here."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.rows import Array, Batch, Indices, Ragged, Rows, dense, join_rows, take_rows
from featurestore._base.threads import thread_count
from featurestore._format.decoder import BFLOAT16_BITS, uses_kernel
from featurestore._format.kernel import decompressors
from featurestore._format.schema import ArraySpec
from featurestore._plan.budget import (
    long_text_bytes,
    resident_bytes,
    shard_index_bytes,
    undrawn_bytes,
)
from featurestore._plan.draws import Choice, Draw, RowKeys, drawn_bytes
from featurestore._plan.plan import Plan, Window
from featurestore._plan.rowset import BLOCK
from featurestore._plan.view import View
from featurestore._read.chunks import Trailers
from featurestore._read.page_cache import direct_reads
from featurestore._read.recycling import Recycler
from featurestore._read.rows import read
from featurestore._read.stages import Stages

# The reading threads scatter rows straight into their batches, if both are at least this large.
# Smaller ones are gathered faster than they are scattered.
_PLACED_ROW_BYTES = 128
_PLACED_BATCH_BYTES = 64 << 10


class WindowRows(NamedTuple):
    """A window in memory, to be cut into batches."""

    # The rows of these come out in `order`, or else as they lie.
    columns: Batch
    order: Indices | None
    # The other columns, as an array for each batch.
    placed: dict[str, list[Array]]
    # The calls that have yet to fill in their values.
    pending: list[Callable[[], None]]


class WindowReader:
    """Keeps what one window leaves to the next: buffers, shards' indices and resident columns.

    A chunk of labels spans many chunks of features, so every window of a shuffle would decode all
    the labels. Such columns stay resident, as far as they fit. Threads may share a reader.
    """

    def __init__(
        self,
        memory: int,
        draws: tuple[Draw, ...] = (),
        stages: int = 1,
        narrow: tuple[str, ...] = (),
    ) -> None:
        """A caller that reads windows out of order should keep several `stages`.

        The `narrow` columns come as `BFLOAT16_BITS`, unless they are resident.
        """
        self._narrow, self._direct_reads = narrow, functools.lru_cache(1)(direct_reads)
        self._memory, self._draws, self._stages = memory, draws, Stages(stages)
        self._drawn = {name for draw in draws for name in draw.columns}
        self._row_keys = functools.lru_cache(1)(RowKeys)
        self._recycler, self._trailers = Recycler(), Trailers(shard_index_bytes(memory))
        self._residents: tuple[View | None, dict[str, Rows | None]] = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._memory, self._draws, self._stages.most, self._narrow)

    def close(self) -> None:
        """Delete what was spooled from an object store. Dropping the reader does that too."""
        self._stages.close()

    def read(
        self, plan: Plan, window: Window, lengths: list[int], batch_size: int, pad: Any = None
    ) -> WindowRows:
        """Return the plan's columns for a window that will be cut into batches of these lengths.

        Plans know only the mean length of strings. If these are far longer, TextLimitError asks
        for fewer rows. `pad` is as in `read`, for a window that is one whole batch.
        """
        view, positions, limit = plan.view, window.positions, None
        text = [spec for spec in map(view.spec, view.columns) if spec.values.is_text]
        # Fewer rows would save little, as a chunk is decoded whole for each part of it.
        if text and len(positions) > max(min(spec.chunk_rows for spec in text) // 8, 1):
            expected = len(positions) * sum(drawn_bytes(view, s.name, self._draws) for s in text)
            limit = expected + long_text_bytes(self._memory)
        placed = {
            spec.name: self._recycler.batches(
                lengths,
                batch_size,
                spec.row_shape,
                BFLOAT16_BITS if spec.name in self._narrow else spec.dtype,
            )
            for spec in _placed_arrays(plan, batch_size)
            if spec.name not in self._drawn and (len(lengths) > 1 or window.order is not None)
        }
        order = window.order if placed else None
        pending: list[Callable[[], None]] = []
        with self._stages.reading(plan, window.stage):
            columns = self._read(plan, positions, view.columns, limit, order, placed, pending, pad)
        return WindowRows(columns, None if placed else window.order, placed, pending)

    def read_column(self, plan: Plan, window: Window, name: str) -> Rows:
        """Return one column of a window, in output order."""
        with self._stages.reading(plan, window.stage):
            return self._read(plan, window.positions, [name], order=window.order)[name]

    def _read(
        self,
        plan: Plan,
        positions: Indices,
        columns: Sequence[str],
        text_limit: int | None = None,
        order: Indices | None = None,
        into: Mapping[str, list[Array]] | None = None,
        later: list[Callable[[], None]] | None = None,
        pad: Any = None,
    ) -> Batch:
        view = plan.view
        kept = {
            name: self._resident(view, name, size)
            for name, size in _resident_columns(plan).items()
            if name in columns and name not in self._drawn
        }
        resident = {name: values for name, values in kept.items() if values is not None}
        rows = read(
            view.select(name for name in columns if name not in resident),
            positions,
            recycler=self._recycler,
            trailers=self._trailers,
            max_length=plan.max_length,
            pad=pad,
            choices=dict(self._choices(plan, Window(positions, order))),
            text_limit=text_limit,
            packed=plan.packed,
            order=order,
            into=into,
            narrow=self._narrow,
            direct=self._direct_reads(plan, self._memory, thread_count()),
            later=later,
        )
        output = positions if order is None or not resident else positions[order]
        for name, values in resident.items():
            taken, dtype = take_rows(values, output), view.spec(name).dtype
            rows[name] = taken if isinstance(taken, Ragged) else taken.astype(dtype, copy=False)
        return rows

    def _choices(self, plan: Plan, window: Window) -> Iterator[tuple[str, Choice]]:
        for number, draw in enumerate(self._draws):
            row_keys = self._row_keys(plan.view, plan.order.seed, plan.order.epoch)
            choice = Choice(draw, row_keys.at(window.output, number), undrawn_bytes(self._memory))
            yield from ((name, choice) for name in draw.columns)

    def _resident(self, view: View, name: str, row_bytes: int) -> Rows | None:
        """Return all of a column, unless its rows cannot be kept in this many bytes each."""
        owner, columns = self._residents
        if owner is not view:
            self._residents = view, (columns := {})
        if name not in columns:
            # In blocks, as row numbers for all rows would outweigh the labels themselves.
            column, count = view.select([name]), len(view)
            ranges = (np.arange(i, min(i + BLOCK, count)) for i in range(0, count, BLOCK))
            blocks = (read(column, positions)[name] for positions in ranges)
            fits = row_bytes == view.row_bytes(name)
            columns[name] = join_rows([*blocks]) if fits else _as_small(blocks, count, row_bytes)
        return columns[name]


def _as_small(blocks: Iterator[Rows], count: int, size: int) -> Array | None:
    """Join integers as unsigned ones of this size, or return None if any would change."""
    small, done = np.empty(count, f"u{size}"), 0
    for block in map(dense, blocks):
        if block.min() < 0 or block.max() > np.iinfo(small.dtype).max:
            return None
        small[done : (done := done + len(block))] = block
    return small


def spare_bytes(plan: Plan) -> float:
    """Return the bytes of their share that the resident columns do not need."""
    used = len(plan.view) * sum(_resident_columns(plan).values())
    return resident_bytes(plan.order.memory) - used


def _placed_arrays(plan: Plan, batch_size: int) -> Iterator[ArraySpec]:
    others = {*plan.packed, *_resident_columns(plan)}
    for column in map(plan.view.spec, plan.view.columns):
        spec = column.values
        is_large = spec.row_bytes >= max(_PLACED_ROW_BYTES, _PLACED_BATCH_BYTES / batch_size)
        # A later snapshot may be compressed where the first is not.
        can_place = uses_kernel(spec) and bool(decompressors()) and not column.is_ragged
        if is_large and can_place and spec.name not in others:
            yield spec


def _resident_columns(plan: Plan) -> dict[str, int]:
    """Return the bytes that a row of each may take. Labels seldom need all of their own."""
    sizes: dict[str, int] = {}
    if not plan.order.shuffle or len(plan) == 1:
        return sizes
    view, room = plan.view, int(resident_bytes(plan.order.memory) / max(plan.rows, 1))
    for name in sorted(view.columns, key=lambda name: (view.row_bytes(name), name != "y")):
        spec, size = view.spec(name), view.row_bytes(name)
        if size > room > 0 and spec.dtype.kind in "iu" and not spec.row_shape:
            size = 1 << room.bit_length() - 1
        if size <= room and spec.chunk_rows > view.spec(plan.widest).chunk_rows:
            sizes[name], room = size, room - size
    return sizes
