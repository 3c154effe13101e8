"""What a loader reads and in what order, epoch after epoch. It is the same in every process."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from featurestore._base.rows import Batch
from featurestore._plan.budget import loader_queue_bytes
from featurestore._plan.ranks import Layout, Slots, cut, joined, size_of
from featurestore._read.epochs import Epochs
from featurestore._read.stream import SlotRange, read_batches
from featurestore.torch._loader.position import Position
from featurestore.torch._seeds import seeded
from featurestore.torch._tensors import Converter, Transform

# Small batches are gathered, and sent between processes, several at a time: as a parcel.
_PARCEL_BYTES = 1 << 20
_PARCEL_BATCHES = 64
_HANDFUL_BYTES = 8 << 20


class Parcel(NamedTuple):
    """The rows of some consecutive batches."""

    rows: Batch
    slots: Slots
    seed: int
    epoch: int


class Prepared(NamedTuple):
    """A batch that still needs its transforms, and the key for their random numbers."""

    batch: Any
    key: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Reader:
    epochs: Epochs
    converter: Converter
    batch_transform: Transform | None
    batch_size: int
    workers: int

    @property
    def has_transforms(self) -> bool:
        return self.converter.transform is not None or self.batch_transform is not None

    @property
    def handful(self) -> int:
        """The batches that reach the training thread at once. Waking a thread is not free."""
        if self.workers and self.has_transforms:
            return 1  # These may be slow to make, and of any size.
        room = min(_HANDFUL_BYTES, loader_queue_bytes(self.epochs.memory) // 4)
        return max(min(room // self._batch_bytes, _PARCEL_BATCHES), 1)

    @property
    def handfuls_ahead(self) -> int:
        """Two more are alive: the one in use, and the one before it."""
        fitting = loader_queue_bytes(self.epochs.memory) // (self.handful * self._batch_bytes)
        return max(min(fitting - 2, max(2 * self.workers, 2)), 1)

    def start_of(self, seed: int, epoch: int, layout: Layout) -> Position:
        slots = joined([(0, len(self.epochs.view))])
        return Position(self.epochs.order(seed, epoch), layout, slots)

    def after(self, position: Position) -> Position:
        return self.start_of(position.order.seed, position.order.epoch + 1, position.layout)

    def turns(self, position: Position, rank: int) -> Iterator[int]:
        """Yield the worker that makes each of the epoch's remaining batches."""
        numbers = range(position.done, position.layout.batches(position.slots, rank))
        workers = self.workers or 1
        if position.order.shuffle:
            return (number % workers for number in numbers)
        stripe = self._stripe
        return ((number - position.done) // stripe % workers for number in numbers)

    def parcels(self, first: Position, rank: int, worker: int) -> Generator[Parcel, None, None]:
        """Yield a worker's rows from a position on, through all later epochs."""
        size = self._parcel_batches * self.batch_size

        def stretches() -> Iterator[SlotRange]:
            for order, runs in itertools.groupby(work(), lambda item: item[0].order):
                plan = self.epochs.plan_for(order)
                for _, run in runs:
                    for number, (start, stop) in enumerate(run, 1):
                        yield SlotRange(plan, start, stop, size, continues=number < len(run))

        def work() -> Iterator[tuple[Position, Slots]]:
            position = first
            while True:
                yield from ((position, run) for run in self._runs(position, rank, worker))
                position = self.after(position)
                if not any(self._runs(position, rank, worker)):
                    return

        with closing(read_batches(stretches())) as batches:
            for position, run in work():
                order = position.order
                for start in range(0, size_of(run), size):
                    slots = cut(run, start, start + size)
                    yield Parcel(next(batches), slots, order.seed, order.epoch)

    def unpack(self, parcel: Parcel) -> list[Any]:
        """Return a parcel's batches. With transforms they are `Prepared`, and need `finish`."""
        size, batches = self.batch_size, []
        for start in range(0, size_of(parcel.slots), size):
            batch: Any = {name: rows[start : start + size] for name, rows in parcel.rows.items()}
            if self.converter.transform is None:
                batch = self.converter.batch(batch)
            if self.has_transforms:
                # A batch's first slot tells it from all others, on whichever rank or worker.
                slot = cut(parcel.slots, start)[0][0]
                batch = Prepared(batch, (parcel.seed, parcel.epoch, slot))
            batches.append(batch)
        return batches

    def finish(self, prepared: Prepared) -> Any:
        """Run the transforms. No other thread may be drawing from the global generators."""
        batch = prepared.batch
        with seeded(*prepared.key):
            if self.converter.transform is not None:
                batch = self.converter.batch(batch)
            return batch if self.batch_transform is None else self.batch_transform(batch)

    def _runs(self, position: Position, rank: int, worker: int) -> Iterator[Slots]:
        """Yield a worker's remaining slots of an epoch. Only a run's last batch can be short."""
        lanes = position.layout.split(position.slots, rank, position.done)
        if position.order.shuffle or self.workers <= 1:
            # One contiguous lane each, or every worker would decode every window.
            yield from filter(None, [lanes[worker][1]])
            return
        # Stored order must come out as it is, so workers take short stripes in turn.
        left, size = lanes[0][1], self._stripe * self.batch_size
        for start in range(worker * size, size_of(left), self.workers * size):
            yield cut(left, start, start + size)

    @property
    def _stripe(self) -> int:
        return 1 if self.has_transforms else self._parcel_batches

    @property
    def _batch_bytes(self) -> int:
        view, columns = self.epochs.view, self.epochs.columns
        widened = sum(view.row_bytes(n) * (1 + (view.spec(n).dtype == "f2")) for n in columns)
        return max(self.batch_size * widened, 1)

    @property
    def _parcel_batches(self) -> int:
        room = min(
            _PARCEL_BYTES, loader_queue_bytes(self.epochs.memory) // (8 * (self.workers or 1))
        )
        return max(min(room // self._batch_bytes, _PARCEL_BATCHES), 1)
