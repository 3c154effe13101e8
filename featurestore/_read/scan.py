"""One pass over a view in its own order, and what can be learned of a column in such a pass."""

from collections.abc import Generator
from contextlib import closing
from itertools import pairwise

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Batch, Indices, Ragged
from featurestore._errors import ArgumentError
from featurestore._plan.budget import scan_batch_bytes
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.gather import is_short_text
from featurestore._read.rows import read_lengths
from featurestore._read.stream import SlotRange, read_batches

_BLOCK_BYTES = 8 << 20


def ragged_bytes(view: View) -> Indices | None:
    """Return the bytes of each row's ragged columns, or None if the view has none."""
    sizes = None
    for spec in map(view.spec, view.columns):
        if spec.is_ragged:
            own = read_lengths(view, spec.name) * spec.values.row_bytes
            sizes = own if sizes is None else sizes + own
    return sizes


def make_plan(view: View, order: Order) -> Plan:
    return Plan(view, order, ragged_bytes(view))


def read_blocks(plan: Plan, start: int = 0) -> Generator[Batch, None, None]:
    """Yield a plan's rows from slot `start` on, in blocks of whatever size is efficient."""
    size = max(min(_BLOCK_BYTES, scan_batch_bytes(plan.order.memory)) // plan.row_cost, 1)
    if plan.ragged_bytes is None:
        view = plan.view
        is_remote = any(snapshot.storage.is_remote for snapshot in view.snapshots)
        ahead = is_remote or not all(is_short_text(view.spec(name).values) for name in view.columns)
        return read_batches([SlotRange(plan, start, plan.rows, size)], ahead=ahead)
    # Ragged rows are budgeted by window, so no block may reach past the end of one.
    bounds = np.maximum(plan.bounds, start).tolist()
    return read_batches(SlotRange(plan, a, b, size) for a, b in pairwise(bounds))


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


def unique(
    view: View, name: str, memory: int, *, label: str | None = None, most: float = np.inf
) -> Array:
    """Return a column's distinct values, sorted. It stops early once it has more than `most`."""
    spec = view.spec(name)
    with closing(scan_values(view, name, memory, label=label)) as blocks:
        if spec.values.is_text:
            texts: set[str] = set()
            for block in blocks:
                texts.update(block.flat)
                if len(texts) > most:
                    break
            return np.array(sorted(texts), object)
        found = [np.empty(0, spec.dtype)]
        for block in blocks:
            found.append(np.unique(block))
            # Merging only when the new values outnumber the old keeps the work near n log n.
            if sum(map(len, found[1:])) > len(found[0]):
                found = [np.unique(np.concatenate(found))]
                if len(found[0]) > most:
                    break
    return np.unique(np.concatenate(found))


def check_labels(view: View, name: str, purpose: str) -> None:
    """Refuse a column that does not hold one value a row."""
    spec = view.spec(name, purpose)
    if spec.is_ragged or spec.values.row_items != 1:
        raise ArgumentError(
            f"{view.location}: {purpose} needs a column with one value in each row, but {name!r} "
            f"holds {spec.describe()}."
        )


def encode_labels(values: Array, labels: Array) -> Indices:
    """Return the place of each value among the sorted `labels`, which must hold them all."""
    if labels.dtype != object:
        return labels.searchsorted(values)
    distinct = list(set(values.flat))
    codes = dict(zip(distinct, labels.searchsorted(np.array(distinct, object)), strict=True))
    found = np.fromiter(map(codes.__getitem__, values.flat), np.int64, values.size)
    return found.reshape(values.shape)


def read_codes(view: View, name: str, memory: int, purpose: str) -> Indices:
    """Return, for each row, the place of its label among the view's sorted labels."""
    check_labels(view, name, purpose)
    labels = unique(view, name, memory)
    codes, done = np.empty(len(view), np.min_scalar_type(-len(labels) - 1)), 0
    with closing(scan_values(view, name, memory)) as blocks:
        for block in blocks:
            codes[done : done + len(block)] = encode_labels(block.ravel(), labels)
            done += len(block)
    return codes
