"""Persistent worker processes. Each reads its own share of epoch after epoch.

A job has a socket pair of its own. A full socket gives backpressure, and shutting it down ends
the job, so no stale batch can ever reach a later one.

These are not DataLoader's workers, whose one queue is slower, whether it carries arrays or tensors
in shared memory. benchmarks/loader.py compares them.
"""

import contextlib
import functools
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
from collections.abc import Callable, Generator, Iterator
from multiprocessing import reduction
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import torch

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.threads import check_stopped, limit_threads, thread_count
from featurestore._errors import WorkerError
from featurestore._storage import spool
from featurestore.torch._loader import wire
from featurestore.torch._loader.cursor import Cursor
from featurestore.torch._loader.reader import Reader
from featurestore.torch._portable import portable

Messages = Generator[list[Any], None, None]

# How long workers get to end by themselves, and how often they look whether their parent lives.
_GRACE_SECONDS = 1.0
# How often a thread that waits for a worker looks whether Ctrl-C has ended the loop.
_POLL_SECONDS = 0.05


class Workers:
    """They start with the first job, and again after `close` or the death of one."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._processes: list[Any] = []
        self._controls: list[Any] = []
        self._channels: list[socket.socket] = []

    def assign(self, cursor: Cursor, rank: int) -> None:
        """Have each worker read its share from a cursor on."""
        try:
            if not (self._processes and all(process.is_alive() for process in self._processes)):
                self.close()
                self._start()
            for number, control in enumerate(self._controls):
                with contextlib.ExitStack() as stack, self._noticing_death(number):
                    with defer_interrupts():
                        ours, theirs = socket.socketpair()
                        self._channels.append(ours)
                        stack.enter_context(theirs)
                    ours.setblocking(True)
                    control.send((cursor, rank))
                    if sys.platform == "win32":
                        control.send(theirs)
                    else:
                        reduction.send_handle(control, theirs.fileno(), self._processes[number].pid)
        except BaseException:
            self.close()  # A worker may be left with half a job.
            raise

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(self._reader.start_method)
        reader, forked = self._reader, context.get_start_method() == "fork"
        # cloudpickle also takes lambdas, and functions that were defined in a notebook.
        pickled = b"" if forked else cloudpickle.dumps(reader)
        threads = max(thread_count() // reader.workers, 1)
        for number in range(reader.workers):
            with defer_interrupts():
                ours, theirs = context.Pipe()
                self._controls.append(ours)
                arguments = theirs, reader if forked else None, number, threads
                with theirs:
                    process = context.Process(target=_serve, args=arguments, daemon=True)
                    process.start()
                self._processes.append(process)
        # Only now, so that the workers import torch side by side.
        for number, control in enumerate(self._controls):
            with self._noticing_death(number):
                control.recv()  # From here on the worker survives Ctrl-C.
                control.send_bytes(pickled)

    def receive(self, number: int) -> Any:
        channel, asked = self._channels[number], time.monotonic()
        while not (ready := wait([channel, self._processes[number].sentinel], _POLL_SECONDS)):
            check_stopped()
            if 0 < (timeout := self._reader.timeout) < time.monotonic() - asked:
                raise self._error(number, f"sent no batch within timeout={timeout} seconds.")
        with self._noticing_death(number):
            if channel not in ready:
                raise EOFError
            message = wire.receive(channel)
        if isinstance(message, BaseException):
            raise message
        return message

    def cancel(self) -> None:
        """End the jobs, and wake a thread that is in `receive`."""
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)

    def close_channels(self) -> None:
        while self._channels:
            self._channels.pop().close()

    @defer_interrupts()
    def close(self) -> None:
        self.close_channels()
        for control in self._controls:
            with contextlib.suppress(OSError), control:
                control.send(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        if any(process.exitcode for process in self._processes):
            spool.remove_unused()
        # Their destructors run now, and not later where they could swallow Ctrl-C.
        self._controls, self._processes = [], []

    @contextlib.contextmanager
    def _noticing_death(self, number: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise self._error(
                number,
                "ended unexpectedly. If the system ran out of memory, lower num_workers or memory, "
                "which counts for each worker. With spawned workers, a script must start its work "
                'under `if __name__ == "__main__":`.',
            ) from None

    def _error(self, number: int, problem: str) -> WorkerError:
        location, process = self._reader.epochs.view.location, self._processes[number].pid
        return WorkerError(f"{location}: worker {number} (process {process}) {problem}")


def _serve(control: Any, inherited: Reader | None, number: int, threads: int) -> None:
    # Ctrl-C reaches the whole process group, and the loader decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # More threads would also hang in the OpenMP pool that a forked worker inherits.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    @functools.cache
    def set_up() -> Reader:
        """This runs in the first job, which has a socket on which to report an error."""
        reader = inherited or pickle.loads(pickled)
        if reader.worker_init is not None:
            reader.worker_init(number)
        return reader

    with contextlib.suppress(EOFError, ConnectionError), limit_threads(threads):
        control.send("ready")
        pickled = control.recv_bytes()
        while (job := control.recv()) and (channel := _receive_channel(control)):
            cursor, rank = job
            _send(channel, _messages(set_up, cursor, rank, number))


def _receive_channel(control: Any) -> Any:
    """Return a job's socket, or None if Ctrl-C made the loader close before it had sent one."""
    if sys.platform == "win32":
        return control.recv()
    try:
        return socket.socket(fileno=reduction.recv_handle(control))
    except RuntimeError:
        return None


def _send(channel: socket.socket, messages: Messages) -> None:
    with channel, contextlib.closing(messages), contextlib.suppress(OSError):
        channel.setblocking(True)
        # The loader never writes, so a readable socket is a job that it has given up.
        if not wait([channel], 0):
            for buffer in itertools.chain.from_iterable(messages):
                channel.sendall(buffer)
                del buffer  # Or it would stay in memory while the next batch is read.


def _messages(set_up: Callable[[], Reader], cursor: Cursor, rank: int, number: int) -> Messages:
    """Yield `RawBatches`; or with transforms, finished batches in lists of one; or an error."""
    try:
        reader = set_up()
        with contextlib.closing(reader.read(cursor, rank, number)) as rows:
            for raw in rows:
                if reader.has_transforms:
                    yield from (wire.pack([reader.transform(b)]) for b in reader.convert(raw))
                else:
                    yield wire.pack(raw)
                del raw
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        copy = portable(error)
        copy.add_note(f"In worker {number}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        yield wire.pack(copy)


def _end_with_parent() -> None:
    parent, pid = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    # Both checks, as other forks keep the parent's pipe open, and a fork server outlives it.
    while parent.is_alive() and os.getppid() == pid:
        parent.join(_GRACE_SECONDS)
    os._exit(1)
