"""The running part of a loader: its threads, its workers, and the batches that are ready."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Generator
from typing import Any

import torch

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.threads import prefetch
from featurestore._errors import WorkerError
from featurestore.torch._loader.cursor import Cursor
from featurestore.torch._loader.reader import RawBatches, Reader
from featurestore.torch._loader.workers import Workers
from featurestore.torch._pinning import pinned

Lists = Generator[list[Any], None, None]


class Pipeline:
    """Gives batches from a cursor on, through later epochs, to one pass at a time.

    Nothing here refers to the loader, so dropping a loader ends its pipelines.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._workers = reader, Workers(reader)
        self._pin = reader.pin_memory and torch.cuda.is_available()
        self._process = os.getpid()
        self.busy = False
        # The cursor and rank that it has read ahead for, between two passes.
        self.waits_at: tuple[Cursor, int] | None = None
        self._lists: Lists | None = None
        self._ready: collections.deque[Any] = collections.deque()
        # Transforms draw from global generators. On a thread of their own they would race with
        # the model's dropout, and neither would repeat.
        self._transforms_here = reader.has_transforms and not reader.workers

    @property
    def running(self) -> bool:
        return self._lists is not None

    @property
    def inherited(self) -> bool:
        """Whether its threads and workers are those of the process that forked this one."""
        return self._process != os.getpid()

    def start(self, cursor: Cursor, rank: int) -> None:
        """Call this only while it is not running."""
        reader = self._reader
        if reader.workers:
            self._workers.assign(cursor, rank)
            lists = _round_robin(reader, cursor, rank, self._workers.receive)
        else:
            lists = _from_threads(reader, cursor, rank)
        if self._pin and not self._transforms_here:
            lists = _pinned(lists, torch.accelerator.current_device_index())
        ahead = reader.lists_ahead
        self._lists = prefetch(_freed_off_thread(lists, ahead), ahead) if ahead else lists

    def take(self) -> Any:
        if not self._ready:
            assert self._lists is not None
            try:
                self._ready.extend(next(self._lists))
            except WorkerError:
                self.close()
                raise
        if not self._transforms_here:
            return self._ready.popleft()
        batch = self._reader.transform(self._ready.popleft())
        return pinned(batch) if self._pin else batch

    def close(self) -> None:
        self.stop(keep_workers=False)

    def stop(self, *, keep_workers: bool = True) -> None:
        """Stop reading, and drop what was read ahead."""
        if self.inherited:
            return
        lists, workers = self._lists, self._workers

        def end() -> None:
            workers.cancel()
            if lists is not None:
                lists.close()
            workers.close_channels() if keep_workers else workers.close()

        with defer_interrupts():
            self._lists, self.waits_at = None, None
            self._ready.clear()
            # The garbage collector may end a pipeline on one of the threads that must be joined.
            if threading.current_thread().name.startswith("featurestore"):
                keep_workers, self._workers = False, Workers(self._reader)
                threading.Thread(target=end, name="featurestore", daemon=True).start()
            else:
                end()


def _from_threads(reader: Reader, cursor: Cursor, rank: int) -> Lists:
    with contextlib.closing(reader.read(cursor, rank, 0)) as raw:
        yield from _round_robin(reader, cursor, rank, lambda _: next(raw))


def _round_robin(reader: Reader, cursor: Cursor, rank: int, receive: Callable[[int], Any]) -> Lists:
    """Yield lists of batches in their order. `receive` gives a worker's next message."""
    held: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
    size = reader.batches_per_list
    while cursor.done < cursor.layout.batches(cursor.slots, rank):
        batches: list[Any] = []
        for worker in reader.turns(cursor, rank):
            try:
                if not held[worker]:
                    message = receive(worker)
                    is_raw = type(message) is RawBatches
                    held[worker] += reader.convert(message) if is_raw else message
                    del message
            except Exception:
                if batches:
                    yield batches
                raise
            batches.append(held[worker].popleft())
            if len(batches) == size:
                yield batches
                batches = []
        if batches:
            yield batches
        cursor = reader.next_epoch(cursor)


def _freed_off_thread(lists: Lists, ahead: int) -> Lists:
    """Hold the last reference to each batch, so that freeing it costs the training loop nothing."""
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
            batches[:] = map(pinned, batches)
            yield batches
            del batches
