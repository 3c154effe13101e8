"""Batches from plans, with the next window read in the background."""

import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from featurestore._base.rows import Batch, Indices, Ragged, join_rows, lengths_name, take_rows
from featurestore._base.threads import Pool, run_ahead, thread_count
from featurestore._plan.budget import least_block_bytes, read_ahead_bytes, window_bytes
from featurestore._plan.plan import Plan, Window
from featurestore._read.rows import TextLimitError
from featurestore._read.windows import WindowReader, WindowRows, spare_bytes

# A direct plan is read in small windows of whole batches: about this large for each two threads,
# and this many ahead.
_DIRECT_BYTES = 8 << 20
_DIRECT_AHEAD = 4
# Rows of this size are read as fast one by one as together.
_LONG_ROW_BYTES = 2 << 20


@dataclass(frozen=True)
class SlotRange:
    """Slots `start` to `stop` of a plan, in batches. Only the last batch may be short.

    If it `continues`, that batch is filled up from the next range. If it `is_loose`, a batch that
    long strings cut short is not filled up, so it stays about as large as was planned.
    With `pad`, a batch that is read by itself may come padded: see `rows.read`.
    """

    plan: Plan
    start: int
    stop: int
    batch_size: int
    continues: bool = False
    is_loose: bool = False
    pad: Any = None


@dataclass(frozen=True)
class _Batches:
    """A window's rows, cut at `bounds`. Its first and last batches may lie partly in others."""

    names: list[str]
    rows: WindowRows
    bounds: list[int]
    ends_batch: bool
    wait: Callable[[], None]

    def cut(self, number: int) -> Batch:
        """Return the next batch, in memory of its own."""
        columns, order, placed, _ = self.rows
        start, stop = self.bounds[number : number + 2]
        if order is not None:
            columns = {name: take_rows(rows, order[start:stop]) for name, rows in columns.items()}
        elif len(self.bounds) > 2:
            columns = {name: rows[start:stop].copy() for name, rows in columns.items()}
        return {n: placed[n].pop(0) if n in placed else columns[n] for n in self.names}


@dataclass
class _Cutter:
    """Where batches end, from one window to the next."""

    # The rows that the batch under way still lacks.
    missing: int = 0

    def bounds(self, count: int, batch_size: int) -> list[int]:
        return [0, *range(self.missing or batch_size, count, batch_size), count]

    def advance(self, count: int, batch_size: int) -> None:
        first = self.missing or batch_size
        self.missing = first - count if first > count else (first - count) % batch_size


def read_batches(
    ranges: Iterable[SlotRange], reader: WindowReader | None = None, *, ahead: bool = True
) -> Generator[Batch, None, None]:
    """Yield the batches of each range in turn. Closing ends its threads, and closes `reader`.

    `ranges` is consumed on the background thread and may be endless. Reading ahead goes on from
    one range into the next, so there is no pause between them. A window is planned while the
    pool still decodes the one before. Without `ahead`, each is read only when it is needed.
    """
    held: list[Batch] = []
    jobs = _jobs(ranges, reader, pool := Pool())
    with (
        closing(reader) if reader else nullcontext(),
        closing(pool),
        closing(run_ahead(jobs, 1) if ahead else (job() for _, job in jobs)) as windows,
    ):
        for window in windows:
            window.wait()
            last = len(window.bounds) - 2
            for number in range(last + 1):
                held.append(window.cut(number))
                if number < last or window.ends_batch:
                    yield _drain(held)
            del window


def _drain(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts.pop()
    batch = {name: join_rows([part[name] for part in parts]) for name in parts[0]}
    parts.clear()
    return batch


def _jobs(
    ranges: Iterable[SlotRange], reader: WindowReader | None, pool: Pool
) -> Iterator[tuple[float, Callable[[], _Batches]]]:
    """Yield each window's fraction of the room for reading ahead, and the function to read it."""
    # Several ranges in a row may lie in one window.
    window_of, cutter = functools.lru_cache(1)(Plan.window), _Cutter()
    for slots in ranges:
        plan = slots.plan
        reader = reader or WindowReader(plan.order.memory)
        is_direct = _is_direct(slots)
        room = read_ahead_bytes(plan.order.memory) + (0 if is_direct else spare_bytes(plan))
        for start, stop, cost, locate in _windows(slots, window_of, is_direct):
            window = _UnreadWindow(reader, pool, cutter, slots, locate, start, stop)
            while window.start < stop:
                yield cost / room, window.read


@dataclass
class _UnreadWindow:
    """Slots `start` to `stop`. One call reads them all, unless their strings are too long."""

    reader: WindowReader
    pool: Pool
    cutter: _Cutter
    slots: SlotRange
    locate: Callable[[int, int], Window]
    start: int
    stop: int
    most_rows: int = sys.maxsize

    def read(self) -> _Batches:
        plan, size, cutter = self.slots.plan, self.slots.batch_size, self.cutter
        while True:
            count = min(self.stop - self.start, self.most_rows)
            window, bounds = self.locate(self.start, self.start + count), cutter.bounds(count, size)
            lengths = [b - a for a, b in pairwise(bounds)]
            ends = self.start + count == self.slots.stop and not self.slots.continues
            is_one_batch = not cutter.missing and (count == size or (ends and count < size))
            pad = self.slots.pad if is_one_batch else None
            try:
                rows = self.reader.read(plan, window, lengths, size, pad)
                break
            except TextLimitError:
                self.most_rows = count // 2
        self.start, self.most_rows = self.start + count, 2 * count
        cutter.advance(count, size)
        if self.slots.is_loose or ends:
            cutter.missing = 0
        wait = self.pool.submit(rows.pending)
        names: list[str] = []
        for name in plan.view.columns:
            is_padded = plan.view.spec(name).is_ragged and not isinstance(
                rows.columns[name], Ragged
            )
            names += [name, lengths_name(name)] if is_padded else [name]
        return _Batches(names, rows, bounds, not cutter.missing, wait)


def _is_direct(slots: SlotRange) -> bool:
    """Whether to read whole batches, whichever of the plan's windows their rows belong to.

    Long rows gain nothing from being read with their window, and a batch that spans windows would
    be in memory twice while it is joined. But on an object store the gaps between a batch's short
    rows are fetched too.
    """
    plan = slots.plan
    spec = plan.view.spec(plan.widest)
    is_long = spec.chunk_rows == 1 and plan.view.row_bytes(plan.widest) >= _LONG_ROW_BYTES
    is_large = slots.batch_size * plan.row_cost >= max(plan.window_bytes, _LONG_ROW_BYTES)
    return plan.is_direct or is_long or (is_large and not plan.is_remote)


def _read_bytes(slots: SlotRange, positions: Indices) -> int:
    """Return the memory that these rows take as they are read."""
    plan = slots.plan
    if plan.ragged_bytes is None:
        return len(positions) * plan.row_cost
    view, sizes = plan.view, plan.ragged_bytes[positions]
    ragged = [spec for spec in map(view.spec, view.columns) if spec.is_ragged]
    if plan.max_length is not None:
        sizes = np.minimum(sizes, plan.max_length * sum(spec.values.row_bytes for spec in ragged))
    if slots.pad is not None and len(positions) <= slots.batch_size:
        sizes = np.broadcast_to(sizes.max(), sizes.shape)
    fixed = view.row_bytes() - sum(view.row_bytes(spec.name) for spec in ragged)
    return int(sizes.sum()) + len(positions) * (fixed + plan.extra_bytes)


def _windows(
    slots: SlotRange, window_of: Callable[[Plan, int], Window], is_direct: bool
) -> Iterator[tuple[int, int, float, Callable[[int, int], Window]]]:
    """Cut a range into windows: their slots, their bytes, and how to find the rows of slots."""
    plan = slots.plan
    if slots.start >= slots.stop:
        return

    def spans(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield each of the plan's windows that holds some of these slots, and those slots."""
        first, last = plan.bounds.searchsorted([start, stop - 1], "right") - 1
        for number in range(first, last + 1):
            low, high = plan.bounds[number : number + 2].tolist()
            yield number, max(low, start), min(high, stop)

    def part(number: int, start: int, stop: int) -> Window:
        low = int(plan.bounds[number])
        return window_of(plan, number).part(start - low, stop - low)

    @functools.lru_cache(1)
    def joined(start: int, stop: int) -> Window:
        if plan.is_direct:
            return plan.slots(start, stop)
        parts = [part(*span) for span in spans(start, stop)]
        return Window(np.concatenate([each.output for each in parts]), stage=parts[0].stage)

    if is_direct:
        room = read_ahead_bytes(plan.order.memory)
        least = room / _DIRECT_AHEAD
        # An object store answers slowly, so there a window should hold as many requests as it can.
        size = least if plan.is_remote else min(least, _DIRECT_BYTES * -(-thread_count() // 2))
        size = max(size, least_block_bytes(len(plan.view.columns)))
        step = max(int(size) // (plan.row_cost * slots.batch_size), 1) * slots.batch_size
        for start in range(slots.start, slots.stop, step):
            stop = min(start + step, slots.stop)
            # Ragged rows may be far longer here than on average.
            fits = _read_bytes(slots, joined(start, stop).positions) <= 2 * max(least, size)
            cuts = range(start, stop, step if fits else slots.batch_size)
            for low, high in pairwise([*cuts, stop]):
                cost = max(_read_bytes(slots, joined(low, high).positions), least)
                # One batch comes on top of `memory`, so any that fits may be read beside another.
                yield low, high, cost if cost > room else min(cost, room / 2), joined
        return
    for number, start, stop in spans(slots.start, slots.stop):
        low, high = plan.bounds[number : number + 2].tolist()
        # A window counts as full even when it is small, or a small store would be read many
        # epochs ahead.
        least = 0.25 if len(plan) == 1 else 0
        cost = window_bytes(plan.order.memory) * max((stop - start) / (high - low), least)
        yield start, stop, cost, functools.partial(part, number)
