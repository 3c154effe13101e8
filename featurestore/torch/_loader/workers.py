"""Persistent worker processes. Each reads its own share of epoch after epoch.

A job has a socket pair of its own. A full socket holds the worker back, and shutting it down ends
the job, so no stale batch can ever reach a later one.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from multiprocessing import reduction
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import torch

from featurestore._base.threads import limit_threads, thread_count
from featurestore._errors import ArgumentTypeError, FeatureStoreError
from featurestore.torch._loader import wire
from featurestore.torch._loader.position import Position
from featurestore.torch._loader.reader import Reader
from featurestore.torch._portable import portable

Messages = Generator[list[Any], None, None]

# How long workers get to end by themselves, and how often they look whether their parent lives.
_GRACE_SECONDS = 1.0


class WorkerError(FeatureStoreError, RuntimeError):
    """A worker process ended without being asked to."""


class Workers:
    def __init__(self, reader: Reader, context: Any) -> None:
        self._location = reader.epochs.view.location
        self._processes: list[Any] = []
        self._controls: list[Any] = []
        forked = context.get_start_method() == "fork"
        pickled = b"" if forked else _pickled(reader)
        threads = max(thread_count() // reader.workers, 1)
        try:
            for number in range(reader.workers):
                ours, theirs = context.Pipe()
                self._controls.append(ours)
                arguments = theirs, reader if forked else None, number, threads
                with theirs:
                    process = context.Process(target=_serve, args=arguments, daemon=True)
                    process.start()
                self._processes.append(process)
            # Sent only now, so that the workers import torch side by side.
            for number, control in enumerate(() if forked else self._controls):
                with self._noticing_death(number):
                    control.send_bytes(pickled)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def start(self, number: int, position: Position, rank: int) -> socket.socket:
        """Give a worker a job, and return the socket on which its results come."""
        ours, theirs = socket.socketpair()
        with theirs, self._noticing_death(number):
            ours.setblocking(True)
            control = self._controls[number]
            control.send((position, rank))
            if sys.platform == "win32":
                control.send(theirs)
            else:
                reduction.send_handle(control, theirs.fileno(), self._processes[number].pid)
        return ours

    def receive(self, number: int, channel: socket.socket) -> Any:
        with self._noticing_death(number):
            if channel not in wait([channel, self._processes[number].sentinel]):
                raise EOFError
            message = wire.receive(channel)
        if isinstance(message, BaseException):
            raise message
        return message

    def close(self) -> None:
        for control in self._controls:
            with contextlib.suppress(OSError), control:
                control.send(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()

    @contextlib.contextmanager
    def _noticing_death(self, number: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise WorkerError(
                f"{self._location}: worker {number} (process {self._processes[number].pid}) ended "
                "unexpectedly. If the system ran out of memory, lower num_workers or memory, "
                "which counts for each worker. With spawned workers, a script must start its work "
                'under `if __name__ == "__main__":`.'
            ) from None


def _pickled(reader: Reader) -> bytes:
    # cloudpickle also takes lambdas, and functions that were defined in a notebook.
    try:
        return bytes(cloudpickle.dumps(reader))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"Workers that are not forked need transforms that can be pickled: {error}."
        ) from error


def _serve(control: Any, reader: Reader | None, number: int, threads: int) -> None:
    # Ctrl-C reaches the whole process group, and the loader decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # More threads would also hang in the OpenMP pool that a forked worker inherits.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError), limit_threads(threads):
        given = reader or control.recv_bytes()
        while (job := control.recv()) is not None:
            if sys.platform == "win32":
                channel = control.recv()
            else:
                channel = socket.socket(fileno=reduction.recv_handle(control))
            position, rank = job
            _send(channel, _messages(given, position, rank, number))


def _send(channel: socket.socket, messages: Messages) -> None:
    with channel, contextlib.closing(messages), contextlib.suppress(OSError):
        channel.setblocking(True)
        # The loader never writes, so a readable socket is a job that it has given up.
        if not wait([channel], 0):
            for buffer in itertools.chain.from_iterable(messages):
                channel.sendall(buffer)


def _messages(given: Reader | bytes, position: Position, rank: int, number: int) -> Messages:
    """Yield packed parcels; or with transforms, finished batches in lists of one; or an error."""
    try:
        reader = given if isinstance(given, Reader) else pickle.loads(given)
        with contextlib.closing(reader.parcels(position, rank, number)) as parcels:
            for parcel in parcels:
                if reader.has_transforms:
                    for prepared in reader.unpack(parcel):
                        yield wire.pack([reader.finish(prepared)])
                else:
                    yield wire.pack(parcel)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        copy = portable(error)
        copy.add_note(f"In worker {number}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        yield wire.pack(copy)


def _end_with_parent() -> None:
    parent, pid = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    # Each sign can fail: other forks keep the parent's pipe open, and a fork server outlives it.
    while parent.is_alive() and os.getppid() == pid:
        parent.join(_GRACE_SECONDS)
    os._exit(1)
