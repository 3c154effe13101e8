"""The running part of a loader: its threads, its workers, and the batches that are ready."""

import collections
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from featurestore._base.threads import prefetch
from featurestore.torch._loader.position import Position
from featurestore.torch._loader.reader import Parcel, Reader
from featurestore.torch._loader.workers import WorkerError, Workers

Lists = Generator[list[Any], None, None]


class Pipeline:
    """Gives batches from a position on, through later epochs, to one pass at a time.

    Nothing here refers to the loader, so dropping a loader ends its pipelines.
    """

    def __init__(self, reader: Reader, context: Any, pin: bool) -> None:
        self._reader, self._context, self._pin = reader, context, pin
        self.process = os.getpid()
        self.busy = False
        # The position and rank that it has read ahead for, between two passes.
        self.waits_at: tuple[Position, int] | None = None
        self._workers: Workers | None = None
        self._channels: list[socket.socket] = []
        self._lists: Lists | None = None
        self._ready: collections.deque[Any] = collections.deque()
        # Transforms draw from global generators. On a thread of their own they would race with
        # the model's dropout, and neither would repeat.
        self._finishes_late = reader.has_transforms and not reader.workers

    @property
    def running(self) -> bool:
        return self._lists is not None

    def start(self, position: Position, rank: int) -> None:
        self.stop()
        reader = self._reader
        if reader.workers:
            if self._workers is not None and not self._workers.alive:
                self.close()
            workers = self._workers = self._workers or Workers(reader, self._context)
            try:
                for number in range(reader.workers):
                    self._channels.append(workers.start(number, position, rank))
            except BaseException:
                self.close()  # A worker may be left with half a job.
                raise
            channels = self._channels
            lists = _in_turn(reader, position, rank, lambda n: workers.receive(n, channels[n]))
        else:
            lists = _from_threads(reader, position, rank)
        if self._pin and not self._finishes_late:
            lists = _pinned(lists, torch.accelerator.current_device_index())
        ahead = reader.handfuls_ahead
        self._lists = prefetch(_freed_here(lists, ahead), ahead)

    def take(self) -> Any:
        if not self._ready:
            assert self._lists is not None
            try:
                self._ready.extend(next(self._lists))
            except WorkerError:
                self.close()
                raise
        if not self._finishes_late:
            return self._ready.popleft()
        batch = self._reader.finish(self._ready.popleft())
        return _pin(batch) if self._pin else batch

    def stop(self) -> None:
        """Stop reading, and drop what was read ahead. Workers stay, idle."""
        self._end(None)

    def close(self) -> None:
        workers, self._workers = self._workers, None
        self._end(workers)

    def _end(self, workers: Workers | None) -> None:
        if self.process != os.getpid():
            return  # The threads, sockets and workers are those of the process that forked us.
        lists, channels = self._lists, self._channels
        self._lists, self._channels, self.waits_at = None, [], None
        self._ready.clear()

        def end() -> None:
            for channel in channels:
                with contextlib.suppress(OSError):
                    channel.shutdown(socket.SHUT_RDWR)
            if lists is not None:
                lists.close()
            for channel in channels:
                channel.close()
            if workers is not None:
                workers.close()

        _off_reading_threads(end)


def _off_reading_threads(work: Callable[[], None]) -> None:
    """The garbage collector may end a pipeline on one of the very threads that must be joined."""
    if threading.current_thread().name.startswith("featurestore"):
        threading.Thread(target=work, name="featurestore", daemon=True).start()
    else:
        work()


def _from_threads(reader: Reader, position: Position, rank: int) -> Lists:
    with contextlib.closing(reader.parcels(position, rank, 0)) as parcels:
        yield from _in_turn(reader, position, rank, lambda _: next(parcels))


def _in_turn(reader: Reader, position: Position, rank: int, fetch: Callable[[int], Any]) -> Lists:
    """Yield batches in their order, a handful at a time. `fetch` gives a worker's next message."""
    held: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
    size = reader.handful
    while position.done < position.layout.batches(position.slots, rank):
        batches: list[Any] = []
        for number in reader.turns(position, rank):
            try:
                if not held[number]:
                    message = fetch(number)
                    held[number] += reader.unpack(message) if type(message) is Parcel else message
                    del message
            except Exception:
                if batches:
                    yield batches
                raise
            batches.append(held[number].popleft())
            if len(batches) == size:
                yield batches
                batches = []
        if batches:
            yield batches
        position = reader.after(position)


def _freed_here(lists: Lists, ahead: int) -> Lists:
    """Outlast the caller's hold on each batch, so that the training loop does not free it."""
    recent: collections.deque[list[Any]] = collections.deque(maxlen=ahead + 1)
    with contextlib.closing(lists):
        for batches in lists:
            yield batches
            recent.append(batches)


def _pinned(lists: Lists, device: int) -> Lists:
    # A new thread starts on device 0, where every rank would otherwise open a context.
    torch.accelerator.set_device_index(device)
    with contextlib.closing(lists):
        for batches in lists:
            yield list(map(_pin, batches))


def _pin(batch: Any) -> Any:
    # torch would turn the tuple into a list.
    return tuple(map(pin_memory, batch)) if type(batch) is tuple else pin_memory(batch)
