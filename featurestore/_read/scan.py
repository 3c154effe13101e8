"""One pass over a view in its own order."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Batch, Indices, Ragged
from featurestore._plan.budget import least_block_bytes, memory_for_window, scan_batch_bytes
from featurestore._plan.draws import Draw
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.gather import is_short_text
from featurestore._read.rows import read_lengths
from featurestore._read.stream import SlotRange, read_batches

_BLOCK_BYTES = 8 << 20


def ragged_bytes(view: View, draws: Sequence[Draw] = ()) -> Indices | None:
    """Return the bytes of each row's ragged columns once drawn, or None if the view has none."""
    sizes, draw_of = None, {name: draw for draw in draws for name in draw.columns}
    for spec in map(view.spec, view.columns):
        if spec.is_ragged:
            lengths = read_lengths(view, spec.name)
            column = lengths * spec.values.row_bytes
            if draw := draw_of.get(spec.name):
                column = np.minimum(lengths, draw.count) * draw.item_bytes(view, spec.name)
            sizes = column if sizes is None else sizes + column
    return sizes


def make_plan(view: View, order: Order) -> Plan:
    return Plan(view, order, ragged_bytes(view))


def read_blocks(plan: Plan, start: int = 0) -> Generator[Batch, None, None]:
    """Yield a plan's rows from slot `start` on, in blocks of whatever size is efficient."""
    view, memory = plan.view, plan.order.memory
    least = least_block_bytes(len(view.columns))
    size = max(max(min(_BLOCK_BYTES, scan_batch_bytes(memory)), least) // plan.row_cost, 1)
    if plan.ragged_bytes is None:
        is_remote = any(snapshot.storage.is_remote for snapshot in view.snapshots)
        ahead = is_remote or not all(is_short_text(view.spec(name).values) for name in view.columns)
        return read_batches([SlotRange(plan, start, plan.rows, size, is_loose=True)], ahead=ahead)
    # Ragged rows are budgeted by window, so no block may reach past the end of one.
    plan = replace(plan, order=replace(plan.order, memory=max(memory, memory_for_window(least))))
    bounds = np.maximum(plan.bounds, start).tolist()
    return read_batches(SlotRange(plan, a, b, size, is_loose=True) for a, b in pairwise(bounds))


def scan(view: View, memory: int, *, label: str | None = None) -> Generator[Batch, None, None]:
    """Yield all rows in view order, in blocks. With a `label`, show progress."""
    blocks = read_blocks(make_plan(view, Order(memory)))
    with closing(blocks), progress_bar(label or "", len(view), enabled=bool(label)) as advance:
        for block in blocks:
            count = len(block[view.columns[0]])
            yield block
            advance(count)


def scan_values(
    view: View, name: str, memory: int, *, label: str | None = None
) -> Generator[Array, None, None]:
    """Yield one column in blocks. A ragged column gives its items, end to end."""
    with closing(scan(view.select([name]), memory, label=label)) as blocks:
        for block in blocks:
            rows = block[name]
            yield rows.values if isinstance(rows, Ragged) else rows
