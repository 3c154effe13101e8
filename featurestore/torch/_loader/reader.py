"""What a loader reads and in what order, epoch after epoch. It is the same in every process."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from featurestore._base.rows import Batch
from featurestore._plan.budget import loader_queue_bytes
from featurestore._plan.ranks import Layout, Slots, coalesced, cut, size_of
from featurestore._read.epochs import Epochs
from featurestore._read.stream import SlotRange, read_batches
from featurestore._read.windows import WindowReader
from featurestore.torch._loader.cursor import Cursor
from featurestore.torch._seeds import seeded
from featurestore.torch._tensors import Converter, Transform

# A message to another process or thread has a fixed cost, so it carries several small batches.
_MESSAGE_BYTES = 1 << 20
_LIST_BYTES = 8 << 20
_MOST_BATCHES = 64


class RawBatches(NamedTuple):
    """The rows of some consecutive batches, not yet tensors. A worker sends them as one message."""

    rows: Batch
    slots: Slots
    seed: int
    epoch: int


class Untransformed(NamedTuple):
    """A batch that still needs its transforms, and the key for their random numbers."""

    batch: Any
    key: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Reader:
    """A loader's checked options, and the batches that they make. A `timeout` of 0 is none."""

    epochs: Epochs
    converter: Converter
    batch_transform: Transform | None
    batch_size: int
    workers: int
    worker_init: Callable[[int], object] | None
    prefetch_factor: int
    rank: int | None
    ranks: int | None
    drop_last: bool
    pin_memory: bool
    start_method: str | None
    persistent_workers: bool
    timeout: float

    @property
    def has_transforms(self) -> bool:
        return self.converter.runs_user_code or self.batch_transform is not None

    @property
    def batches_per_list(self) -> int:
        """The batches that reach the training thread at once."""
        if self.workers and self.has_transforms:
            return 1  # These may be slow to make, and of any size.
        return self._batches_in(min(_LIST_BYTES, self._queue_bytes // 4))

    @property
    def lists_ahead(self) -> int:
        """The lists of batches that may wait. The one in use and the one before are alive too.

        None may if a batch is too large for the queue. Only its rows are then read ahead.
        """
        rows = self.batch_size * sum(map(self.epochs.row_bytes, self.epochs.columns))
        if rows > max(self._queue_bytes, _MESSAGE_BYTES):
            return 0
        fitting = self._queue_bytes // (self.batches_per_list * self._batch_bytes)
        return max(min(fitting - 2, self.prefetch_factor * (self.workers or 1)), 1)

    def start_of(self, seed: int, epoch: int, layout: Layout) -> Cursor:
        slots = coalesced([(0, len(self.epochs.view))])
        return Cursor(self.epochs.order(seed, epoch), layout, slots)

    def next_epoch(self, cursor: Cursor) -> Cursor:
        return self.start_of(cursor.order.seed, cursor.order.epoch + 1, cursor.layout)

    def turns(self, cursor: Cursor, rank: int) -> Iterator[int]:
        """Yield the worker that makes each of the epoch's remaining batches."""
        numbers = range(cursor.done, cursor.layout.batches(cursor.slots, rank))
        workers = self.workers or 1
        if cursor.order.shuffle:
            return (number % workers for number in numbers)
        size = self._batches_per_turn
        return ((number - cursor.done) // size % workers for number in numbers)

    def read(self, first: Cursor, rank: int, worker: int) -> Generator[RawBatches, None, None]:
        """Yield a worker's rows from a cursor on, through all later epochs."""
        size = self._batches_per_message * self.batch_size
        # Each batch is padded to its own longest row, and users' code gets rows as they are.
        can_pad = size == self.batch_size and not self.converter.runs_user_code
        pad = self.converter.padding.pad if can_pad else None

        def shares() -> Iterator[tuple[Cursor, Slots]]:
            cursor = first
            while True:
                yield from ((cursor, share) for share in self._shares(cursor, rank, worker))
                cursor = self.next_epoch(cursor)
                if not any(self._shares(cursor, rank, worker)):
                    return

        def ranges() -> Iterator[SlotRange]:
            for order, group in itertools.groupby(shares(), lambda pair: pair[0].order):
                plan = self.epochs.plan_for(order)
                for _, share in group:
                    for number, (start, stop) in enumerate(share, 1):
                        yield SlotRange(
                            plan, start, stop, size, continues=number < len(share), pad=pad
                        )

        reader = WindowReader(first.order.memory, self.epochs.draws, narrow=self._narrow)
        with closing(read_batches(ranges(), reader)) as batches:
            for cursor, share in shares():
                order = cursor.order
                for start in range(0, size_of(share), size):
                    slots = cut(share, start, start + size)
                    yield RawBatches(next(batches), slots, order.seed, order.epoch)

    def convert(self, raw: RawBatches) -> list[Any]:
        """Return the batches. With transforms they are `Untransformed`, and need `transform`."""
        size, batches = self.batch_size, []
        for start in range(0, size_of(raw.slots), size):
            batch: Any = {name: rows[start : start + size] for name, rows in raw.rows.items()}
            if not self.converter.runs_user_code:
                batch = self.converter.batch(batch)
            if self.has_transforms:
                # A batch's first slot tells it from all others, on whichever rank or worker.
                slot = cut(raw.slots, start)[0][0]
                batch = Untransformed(batch, (raw.seed, raw.epoch, slot))
            batches.append(batch)
        return batches

    def transform(self, untransformed: Untransformed) -> Any:
        """Run the user's code. No other thread may be drawing from the global generators."""
        batch = untransformed.batch
        with seeded(*untransformed.key):
            if self.converter.runs_user_code:
                batch = self.converter.batch(batch)
            return batch if self.batch_transform is None else self.batch_transform(batch)

    def _shares(self, cursor: Cursor, rank: int, worker: int) -> Iterator[Slots]:
        """Yield a worker's remaining slots of an epoch. Only a share's last batch can be short."""
        by_worker = cursor.layout.split(cursor.slots, rank, cursor.done)
        if cursor.order.shuffle or self.workers <= 1:
            # One contiguous share each, or every worker would decode every window.
            yield from filter(None, [by_worker[worker][1]])
            return
        # Stored order must come out as it is, so workers take short shares round-robin.
        left, size = by_worker[0][1], self._batches_per_turn * self.batch_size
        for start in range(worker * size, size_of(left), self.workers * size):
            yield cut(left, start, start + size)

    @property
    def _batches_per_turn(self) -> int:
        return 1 if self.has_transforms else self._batches_per_message

    @property
    def _batches_per_message(self) -> int:
        return self._batches_in(min(_MESSAGE_BYTES, self._queue_bytes // (8 * (self.workers or 1))))

    def _batches_in(self, size: int) -> int:
        return max(min(size // self._batch_bytes, _MOST_BATCHES), 1)

    @property
    def _queue_bytes(self) -> int:
        return loader_queue_bytes(self.epochs.memory)

    @property
    def _narrow(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.converter.fields if field.is_narrow)

    @property
    def _batch_bytes(self) -> int:
        """The size of a batch of tensors, in which float16 is widened."""
        epochs, narrow = self.epochs, self._narrow
        sizes = (
            epochs.row_bytes(n) * (1 + (epochs.view.spec(n).dtype == "f2")) // (1 + (n in narrow))
            for n in epochs.columns
        )
        return max(self.batch_size * sum(sizes), 1)
