"""One epoch over a view, as a sequence of windows that each fit in memory.

A slot is a place in the epoch. Which row fills which slot depends on the view, its labels and the
`Order`, and never on ranks, workers, threads or (unless rows are bucketed) the batch size.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import INDEX_BYTES, window_bytes
from featurestore._plan.deal import Deal, StagedDeal, StoredOrder
from featurestore._plan.hashing import derive, permute
from featurestore._plan.requests import is_like_labels, requests_for_run
from featurestore._plan.view import View

# In stored order a larger window gains nothing.
_SEQUENTIAL_BYTES = 32 << 20
# To give a window this many runs, a chunk is split into several, and then decoded once for each.
_LEAST_RUNS = 64
_MOST_SPLIT = 16
# On an object store a shuffle deals runs of chunks, each one request. The pairs are a run's stored
# bytes and the runs that a window must hold to afford that size.
_REMOTE_RUNS = ((3 << 20, 64), (3 << 19, 8))
# Where labels need runs of fewer stored bytes, up to twice this is fetched to a disk at a time.
_SPAN_BYTES = 768 << 10


@dataclass(frozen=True)
class Order:
    """How to walk a view. With `bucket`, each batch of that size holds rows of similar length."""

    memory: int
    shuffle: bool = False
    seed: int = 0
    epoch: int = 0
    bucket: int = 0

    def generator(self, purpose: str, number: int = 0) -> np.random.Generator:
        return np.random.default_rng(int(derive(purpose, self.seed, self.epoch, number)))


@dataclass(frozen=True)
class Window:
    """Positions of a view in an order fit for reading, and how to put them in output order."""

    positions: Indices
    order: Indices | None = None
    # The stage of the plan that it lies in.
    stage: int = 0

    @property
    def output(self) -> Indices:
        return self.positions if self.order is None else self.positions[self.order]

    def part(self, start: int, stop: int) -> "Window":
        """Return the window that holds only this range of the output."""
        if self.order is None:
            return Window(self.positions[start:stop])
        if stop - start == len(self.order):
            return self
        wanted = np.zeros(len(self.order), bool)
        wanted[self.order[start:stop]] = True
        order = (np.cumsum(wanted) - 1)[self.order[start:stop]]
        return Window(self.positions[wanted], order, self.stage)


@dataclass(frozen=True, eq=False)
class Plan:
    """The windows of one epoch."""

    view: View
    order: Order
    # For each position of the view, the bytes of its ragged columns.
    ragged_bytes: Indices | None = None
    # The bytes a row of arrays that stand in for columns, so that both give the same order.
    extra_bytes: int = 0
    # Ragged rows are read only this far. The windows stay those of the whole rows.
    max_length: int | None = None
    # Columns whose rows are left as packed records. The windows stay those of the expanded rows.
    packed: tuple[str, ...] = ()
    # What `fairness.py` finds that sorted labels need: the rows in a run, in place of `usual_run`,
    # and on an object store the stages. Each is some windows that draw on the same spans.
    short_run: int = 0
    stages: int = 0

    @property
    def rows(self) -> int:
        return len(self.view)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def widest(self) -> str:
        """The column with most of the bytes, whose chunks the shuffle follows."""
        return max(self.view.columns, key=self.view.row_bytes)

    @cached_property
    def row_cost(self) -> int:
        """The memory that a row takes in a window; the mean where rows differ."""
        if self.ragged_bytes is None:
            return self._fixed_cost
        return self._fixed_cost + math.ceil(int(self.ragged_bytes.sum()) / max(self.rows, 1))

    @cached_property
    def window_bytes(self) -> int:
        size = window_bytes(self.order.memory)
        return size if self.order.shuffle else min(size, _SEQUENTIAL_BYTES)

    @cached_property
    def is_remote(self) -> bool:
        """Whether any of the rows are on an object store, which changes the shuffled order."""
        return any(snapshot.storage.is_remote for snapshot in self.view.snapshots)

    @cached_property
    def is_direct(self) -> bool:
        """Whether any range of slots can be read by itself, at no cost beyond its own rows."""
        if self.ragged_bytes is not None:
            return False
        return not self.order.shuffle or not self.rows or self._least_read == 1

    @cached_property
    def bounds(self) -> Indices:
        """The first slot of each window, followed by the number of rows."""
        if not self.rows:
            return np.zeros(1, np.int64)
        if self.ragged_bytes is not None:
            sizes = self.ragged_bytes
            if self.order.shuffle:
                sizes = sizes[self.stored_order.positions(self.deal.sequence())]
            ends = np.cumsum(sizes + self._fixed_cost)
            cuts = ends.searchsorted(np.linspace(0, ends[-1], self.windows + 1)[:-1], "right")
            return np.union1d(cuts, self.staged.stage_bounds if self.stages else [self.rows])
        if self.order.shuffle:
            return self.equal_bounds
        step, chunk = self._most_rows, self.view.spec(self.widest).chunk_rows
        step -= step % chunk if step > chunk else 0
        return np.append(np.arange(0, self.rows, step), self.rows)

    @cached_property
    def equal_bounds(self) -> Indices:
        """Equal windows: a tiny last one would be a poor sample, and SGD would end on it."""
        size, extra = divmod(self.rows, self.windows)
        return bounds_of(size + (np.arange(self.windows) < extra))

    def window(self, number: int) -> Window:
        start, stop = self.bounds[number : number + 2].tolist()
        if self.is_direct:
            return self.slots(start, stop)
        if self.order.shuffle:
            positions = self.stored_order.positions(self.deal.indices(start, stop))
            order = self.order.generator("window", number).permutation(stop - start)
        else:
            positions, order = np.arange(start, stop), None
        if self.order.bucket:
            order = self._bucketed(positions, order, number)
        return Window(positions, order, self.staged.stage_of(start) if self.stages else 0)

    def slots(self, start: int, stop: int) -> Window:
        """Return any range of the slots of a direct plan."""
        slots = np.arange(start, stop)
        if not self.order.shuffle:
            return Window(slots)
        return Window(permute(slots, self.rows, derive("rows", self.order.seed, self.order.epoch)))

    @cached_property
    def usual_run(self) -> int:
        """The rows in a run of a shuffle, unless labels are sorted: about a chunk, or a request."""
        chunk, request = int(self._chunk_rows.max()), self._remote_run_rows
        run = max(chunk, request - request % chunk)
        smallest = max(run // _MOST_SPLIT, request, 1)
        while run // 2 >= smallest and self.rows // self.windows < _LEAST_RUNS * run:
            run //= 2
        return run

    @cached_property
    def span_rows(self) -> int:
        """The rows that are fetched together for a stage: a power of two, or on a disk 0."""
        if not (stored := self._remote_row_bytes):
            return 0
        least = max(math.ceil(_SPAN_BYTES / stored), int(self._chunk_rows.max()))
        return 1 << (least - 1).bit_length()

    @cached_property
    def stored_order(self) -> StoredOrder:
        return StoredOrder(self.view)

    @cached_property
    def deal(self) -> Deal | StagedDeal:
        if self.stages:
            return self.staged
        return self._dealt(self.short_run or self.usual_run, self.windows, self._chunk_rows)

    @cached_property
    def staged(self) -> StagedDeal:
        # Runs of ragged rows start within a span, which two stages then fetch, so they are longer.
        run = self.span_rows * (4 if self.view.spec(self.widest).is_ragged else 1)
        long_runs = self._dealt(run, self.stages, np.full_like(self._chunk_rows, self.span_rows))
        return StagedDeal(long_runs, self.short_run, self.equal_bounds)

    def _dealt(self, run: int, windows: int, chunk_rows: Indices) -> Deal:
        """Return a deal that puts no chunk into two runs, if they are long enough for that."""
        align = None
        if run >= chunk_rows.max() > 1 and not self.view.spec(self.widest).is_ragged:
            align = functools.partial(self.stored_order.chunk_starts, chunk_rows)
        key = derive("deal", self.order.seed, self.order.epoch)
        return Deal(self.rows, run, windows, key, align)

    def _bucketed(self, positions: Indices, order: Indices | None, number: int) -> Indices:
        """Sort the window's whole batches by length. Batches start at multiples of their size."""
        assert self.ragged_bytes is not None
        size = self.order.bucket
        order = np.arange(len(positions)) if order is None else order
        sizes = self.ragged_bytes[positions]
        head = min(-int(self.bounds[number]) % size, len(order))
        tail = (len(order) - head) % size
        # The epoch's last rows may be dropped, so they must not always be the shortest.
        spare = tail if self.order.shuffle and number == len(self) - 1 else 0
        order, last, tail = order[spare:], order[:spare], tail - spare
        # A batch that straddles two windows takes the shortest rows of both.
        by_length = order[np.argsort(sizes[order], kind="stable")]
        batches = by_length[head + tail :].reshape(-1, size)
        if self.order.shuffle:
            batches = self.order.generator("batches", number).permutation(batches)
        ends = by_length[head : head + tail], last
        return np.concatenate([by_length[:head], batches.ravel(), *ends])

    @cached_property
    def _fixed_cost(self) -> int:
        view, skip = self.view, self.ragged_bytes is not None
        names = [name for name in view.columns if not (skip and view.spec(name).is_ragged)]
        return INDEX_BYTES + self.extra_bytes + sum(map(view.row_bytes, names))

    @property
    def _most_rows(self) -> int:
        return max(self.window_bytes // self.row_cost, 1)

    @property
    def windows(self) -> int:
        """The windows that the rows need. Ragged rows may be cut into a few more or fewer."""
        return -(-self.rows // self._most_rows)

    @cached_property
    def _least_read(self) -> int:
        """The fewest consecutive rows that are worth a read."""
        return max(int(self._chunk_rows.max()), self._remote_run_rows)

    @cached_property
    def _chunk_rows(self) -> Indices:
        return np.array([part.by_name[self.widest].chunk_rows for part in self.view.snapshots])

    @cached_property
    def _remote_run_rows(self) -> int:
        """The rows that make a request worth its latency, as far as the window allows."""
        if not (stored := self._remote_row_bytes):
            return 0
        window = self.rows // self.windows
        return max(1, *(min(math.ceil(size / stored), window // n) for size, n in _REMOTE_RUNS))

    @cached_property
    def _remote_row_bytes(self) -> float:
        remote = [s for s in self.view.snapshots if s.rows and s.storage.is_remote]
        return min(map(self._row_bytes_a_request, remote), default=0)

    def _row_bytes_a_request(self, snapshot: Snapshot) -> float:
        """Each column takes requests of its own, unless it is small enough to stay in memory."""
        arrays = [snapshot.by_name[name].values for name in self.view.columns]
        arrays = [
            array for array in arrays if array.name == self.widest or not is_like_labels(array)
        ]
        stored = max(sum(array.stored_bytes for array in arrays), 1)
        return stored / snapshot.rows / sum(map(requests_for_run, arrays))


def balanced_positions(codes: Indices, order: Order) -> Indices:
    """Draw `len(codes)` positions, equally from each class, with as few repeats as that allows."""
    generator = order.generator("balance")
    counts = np.bincount(codes)
    if not len(counts):
        return np.empty(0, np.int64)
    share, extra = divmod(len(codes), len(counts))
    quotas = share + (generator.permutation(len(counts)) < extra)
    shuffled = generator.permutation(len(codes))
    members = shuffled[np.argsort(codes[shuffled], kind="stable")]
    turns = np.arange(len(codes)) - np.repeat(bounds_of(quotas)[:-1], quotas)
    drawn: Indices = members[
        np.repeat(bounds_of(counts)[:-1], quotas) + turns % np.repeat(counts, quotas)
    ]
    return drawn


def weighted_positions(weights: Array, order: Order) -> Indices:
    """Draw `len(weights)` positions, each as often as its share of the weight, rounded at random.

    This is systematic sampling. The rows are permuted first, or weights that repeat along the
    store would all be rounded the same way.
    """
    generator, count = order.generator("weights"), len(weights)
    if not count:
        return np.empty(0, np.int64)
    members = generator.permutation(np.flatnonzero(weights))
    ends = np.cumsum(weights[members])
    points = (np.arange(count) + generator.random()) * (ends[-1] / count)
    return np.sort(members[ends[:-1].searchsorted(points, "right")])
