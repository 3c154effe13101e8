"""Batches from plans, with the next window decoded in the background."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from featurestore._base.rows import Batch, Indices, join_rows, take_rows
from featurestore._base.threads import run_ahead
from featurestore._plan.budget import read_ahead_bytes, window_bytes
from featurestore._plan.plan import Plan, Window
from featurestore._read.windows import WindowReader, spare_bytes

# A direct plan is read in pieces of whole batches: about this large, and at most this many ahead.
_PIECE_BYTES = 8 << 20
_PIECES = 4


@dataclass(frozen=True)
class Stretch:
    """Slots `start` to `stop` of a plan, in batches. Only the last batch may be short.

    With `runs_on`, that batch is filled up from the next stretch.
    """

    plan: Plan
    start: int
    stop: int
    batch_size: int
    runs_on: bool = False


@dataclass(frozen=True)
class _Load:
    """Rows in memory. They come out in `order`, or else as they lie."""

    rows: Batch
    order: Indices | None
    count: int
    batch_size: int
    ends_stretch: bool

    def cut(self, start: int, stop: int) -> Batch:
        """Return a stretch of the output, in memory of its own."""
        if self.order is not None:
            return {
                name: take_rows(rows, self.order[start:stop]) for name, rows in self.rows.items()
            }
        if stop - start == self.count:
            return self.rows
        return {name: rows[start:stop].copy() for name, rows in self.rows.items()}


def read_batches(stretches: Iterable[Stretch]) -> Generator[Batch, None, None]:
    """Yield the batches of each stretch in turn. Close the generator to stop its threads.

    `stretches` is consumed on the background thread and may be endless. Reading ahead runs on from
    one stretch into the next, so there is no pause between them.
    """
    held: list[Batch] = []
    missing = 0
    with closing(run_ahead(_jobs(stretches), 1)) as loads:
        for load in loads:
            done = 0
            while done < load.count:
                missing = missing or load.batch_size
                stop = min(done + missing, load.count)
                held.append(load.cut(done, stop))
                missing, done = missing - (stop - done), stop
                if not missing or (load.ends_stretch and done == load.count):
                    missing = 0
                    yield _drain(held)
            del load


def _drain(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts.pop()
    batch = {name: join_rows([part[name] for part in parts]) for name in parts[0]}
    parts.clear()
    return batch


def _jobs(stretches: Iterable[Stretch]) -> Iterator[tuple[float, Callable[[], _Load]]]:
    """Yield each load's share of the room for reading ahead, and the function that reads it."""
    reader = None
    # Several stretches in a row may lie in one window.
    window_of = functools.lru_cache(1)(Plan.window)
    for stretch in stretches:
        plan = stretch.plan
        reader = reader or WindowReader(plan.order.memory)
        room = read_ahead_bytes(plan.order.memory) + (0 if plan.is_direct else spare_bytes(plan))
        for stop, share, locate in _pieces(stretch, window_of):
            last = stop == stretch.stop and not stretch.runs_on
            yield share / room, functools.partial(_load, reader, stretch, locate, last)


def _load(
    reader: WindowReader, stretch: Stretch, locate: Callable[[], Window], last: bool
) -> _Load:
    window = locate()
    rows = reader.read(stretch.plan, window.positions)
    return _Load(rows, window.order, len(window.positions), stretch.batch_size, last)


def _pieces(
    stretch: Stretch, window_of: Callable[[Plan, int], Window]
) -> Iterator[tuple[int, float, Callable[[], Window]]]:
    """Cut a stretch into loads: their last slots, their bytes, and how to find their rows."""
    plan = stretch.plan
    if stretch.start >= stretch.stop:
        return
    if plan.is_direct:
        least = read_ahead_bytes(plan.order.memory) / _PIECES
        # An object store answers slowly, so there a piece should hold as many requests as it can.
        piece = least if plan.is_remote else min(least, _PIECE_BYTES)
        batches = int(piece) // (plan.row_cost * stretch.batch_size)
        step = max(batches, 1) * stretch.batch_size
        for start in range(stretch.start, stretch.stop, step):
            stop = min(start + step, stretch.stop)
            cost = max((stop - start) * plan.row_cost, least)
            yield stop, cost, functools.partial(plan.stretch, start, stop)
        return

    def part(number: int, start: int, stop: int) -> Window:
        return window_of(plan, number).part(start, stop)

    first, last = plan.bounds.searchsorted([stretch.start, stretch.stop - 1], "right") - 1
    for number in range(first, last + 1):
        low, high = plan.bounds[number : number + 2].tolist()
        start, stop = max(low, stretch.start), min(high, stretch.stop)
        # A window counts as full even when it is small, or a small store would be read many
        # epochs ahead.
        least = 0.25 if len(plan) == 1 else 0
        cost = window_bytes(plan.order.memory) * max((stop - start) / (high - low), least)
        yield stop, cost, functools.partial(part, number, start - low, stop - low)
