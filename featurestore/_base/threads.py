"""Work on threads that end with the call that started them.

No pool outlives its loop, so a forked child inherits none that could hang. Callers wait only on
locks and queues that are written in C: Ctrl-C can leave a `Future` or an `Event` locked for good.
"""

import collections
import contextvars
import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, Generic, TypeAlias, TypeVar

from featurestore._base.arguments import whole_number
from featurestore._base.interrupts import defer_interrupts
from featurestore._errors import ArgumentError

T = TypeVar("T")
R = TypeVar("R")

# A result in a list of its own, or the error that came in its place.
_Results: TypeAlias = "queue.SimpleQueue[list[Any] | BaseException]"


class _Stop:
    is_set = False


# The result of a job after which `run_ahead` yields no more.
_END = object()
_VARIABLE = "FEATURESTORE_THREADS"
_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("limit", default=None)
# The stop signals of every `run_ahead` and `ordered_map` that the current work serves.
_stops: contextvars.ContextVar[tuple[_Stop, ...]] = contextvars.ContextVar("stops", default=())


def thread_count(default: int | None = None) -> int:
    """Return how many threads the current call may use.

    A surrounding `limit_threads` decides, then `default`, then the environment variable, and last
    the number of CPUs that this process may use.
    """
    if count := _limit.get() or default:
        return count
    if text := os.environ.get(_VARIABLE):
        if not text.isdecimal() or int(text) < 1:
            raise ArgumentError(f"{_VARIABLE} must be a whole number from 1 up, not {text!r}.")
        return int(text)
    return _usable_cpus(os.getpid())


@functools.cache
def _usable_cpus(pid: int) -> int:
    # joblib follows both the affinity mask and a container's CPU quota.
    import joblib

    return int(joblib.cpu_count())


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Use `count` threads for the reads and writes that start inside the block."""
    token = _limit.set(whole_number(count, "threads", minimum=1))
    try:
        yield
    finally:
        _limit.reset(token)


class _Threads:
    """Threads that Ctrl-C cannot orphan, provided that `join` is called in a `finally`."""

    def __init__(self) -> None:
        self._started: list[tuple[threading.Thread, threading.Lock, _Stop]] = []
        self._process = os.getpid()

    def start(self, target: Callable[[], None], count: int = 1) -> None:
        def run(running: threading.Lock, ended: _Stop) -> None:
            try:
                target()
            finally:
                ended.is_set = True
                running.release()

        with defer_interrupts():
            for _ in range(count):
                (running := threading.Lock()).acquire()
                thread = threading.Thread(
                    target=run, args=(running, ended := _Stop()), name="featurestore", daemon=True
                )
                thread.start()
                self._started.append((thread, running, ended))

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise ArgumentError(
                "This loop was started before the process forked, and its threads stayed with the "
                "parent. Start a new loop in the child, for example with store.batches(...)."
            )

    def join(self) -> None:
        """Wait for the threads. Ctrl-C waits too, unless it is pressed again."""
        # The garbage collector may end a loop on one of its own threads, or in a forked child. It
        # also does at exit, when the threads have been frozen and will never end.
        if self._process != os.getpid() or sys.is_finalizing():
            return
        try:
            self._wait()
        except BaseException:
            self._wait()
            raise

    def _wait(self) -> None:
        for thread, running, ended in self._started:
            if thread is not threading.current_thread():
                # An interrupted `Thread.join` takes its thread for ended, up to Python 3.12. The
                # flag comes first, in case an earlier wait was interrupted while it held the lock.
                if not ended.is_set:
                    with running:
                        pass
                thread.join()


def check_stopped() -> None:
    """Raise if the `run_ahead` or `ordered_map` that this thread works for has been closed."""
    if any(stop.is_set for stop in _stops.get()):
        raise CancelledError


class Background(Generic[R]):
    """One call at a time on a thread of its own. The owner has to `join` it in a `finally`."""

    def __init__(self) -> None:
        self._threads = _Threads()
        self._outcomes: list[list[R] | BaseException] = []

    def start(self, work: Callable[[], R]) -> None:
        def run() -> None:
            try:
                self._outcomes.append([work()])
            except BaseException as error:
                self._outcomes.append(error)

        self._threads = _Threads()
        self._threads.start(run)

    def join(self) -> None:
        self._threads.join()

    def take(self) -> R | None:
        """Wait, and then return the call's result or raise its error, once. Otherwise give None."""
        self.join()
        return _unpack(self._outcomes.pop()) if self._outcomes else None


def run_all(work: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Call `work` on every item, on this thread and helpers. The first error ends the rest."""
    stops = _stops.get()
    pending = iter(items)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in pending:
                if errors:
                    return
                if any(stop.is_set for stop in stops):
                    raise CancelledError
                work(item)
        except BaseException as error:
            errors.append(error)

    count = min(threads, len(items))
    helpers = _Threads()
    try:
        if count > 1:
            helpers.start(drain, count - 1)
        drain()
    except BaseException as error:
        errors.append(error)
    finally:
        helpers.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # Or the traceback would keep buffers alive in a reference cycle.


class Pool:
    """Threads for the length of one loop, so that its steps need neither start any nor wait.

    The owner has to `close` it in a `finally`, once nothing can submit any more.
    """

    def __init__(self) -> None:
        self._threads, self._count = _Threads(), 0
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, calls: list[Callable[[], None]]) -> Callable[[], None]:
        """Queue calls, which act as in `run_all`. Return a function that waits for them, once."""
        stops, count, finished = _stops.get(), len(calls), itertools.count(1)
        errors: list[BaseException] = []
        result: _Results = queue.SimpleQueue()

        def run_next() -> None:
            try:
                if errors or any(stop.is_set for stop in stops):
                    raise CancelledError
                # Nothing may refer to a call's buffers once the waiting thread is told.
                calls.pop()()
            except BaseException as error:
                errors.append(error)
            if next(finished) == count:
                calls.clear()
                result.put(errors[0] if errors else [None])
                errors.clear()

        calls.reverse()
        for _ in range(count):
            self._calls.put(run_next)
        if (missing := min(thread_count(), self._calls.qsize()) - self._count) > 0:
            self._count += missing
            self._threads.start(self._serve, missing)
        return (lambda: _unpack(result.get())) if count else lambda: None

    def close(self) -> None:
        self._calls.put(None)
        self._threads.join()

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            call()
        self._calls.put(None)


def run_in_order(
    work: Callable[[T], R], consume: Callable[[list[R]], object], items: Sequence[T], threads: int
) -> None:
    """Call `work` as `run_all` does, and `consume` on its results in order, some at a time.

    Only the calling thread consumes, between items of its own, since a helper may outlast a call
    that Ctrl-C ends. No helper waits for it, so all the results may be held at once.
    """
    results: dict[int, R] = {}
    caller, done = threading.get_ident(), 0

    def consume_ready() -> None:
        nonlocal done
        ready = itertools.takewhile(results.__contains__, itertools.count(done))
        some = list(map(results.pop, ready))
        done += len(some)
        consume(some)

    def run(number: int) -> None:
        results[number] = work(items[number])
        if threading.get_ident() == caller:
            consume_ready()

    run_all(run, range(len(items)), threads)
    consume_ready()


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], threads: int, *, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `work(item)` in order, with at most `ahead` results waiting. Close it to stop early."""
    if threads == 1:
        yield from map(work, items)
        return
    pending = iter(items)
    # Each item goes out with the queue on which its result, or its error, comes back.
    tasks: queue.SimpleQueue[tuple[T, _Results] | None] = queue.SimpleQueue()
    awaited: collections.deque[_Results] = collections.deque()
    stop = _Stop()

    def serve() -> None:
        _stops.set((*_stops.get(), stop))
        while (task := tasks.get()) is not None and not stop.is_set:
            try:
                task[1].put([work(task[0])])
            except BaseException as error:
                task[1].put(error)
            del task
        tasks.put(None)

    def submit(count: int) -> None:
        for item in itertools.islice(pending, count):
            awaited.append(queue.SimpleQueue())
            tasks.put((item, awaited[-1]))

    workers = _Threads()
    try:
        submit(ahead or 2 * threads)
        workers.start(serve, min(threads, len(awaited)))
        while awaited:
            workers.check_process()
            yield _unpack(awaited.popleft().get())
            submit(1)
    finally:
        stop.is_set = True
        tasks.put(None)
        workers.join()


def _unpack(result: list[Any] | BaseException) -> Any:
    """Raise a thread's error, or take its result, which is then freed when the caller lets go."""
    if isinstance(result, list):
        return result.pop()
    try:
        raise result
    finally:
        del result  # Or the traceback would keep buffers alive in a reference cycle.


def run_ahead(
    jobs: Iterator[tuple[float, Callable[[], R]]], budget: float
) -> Generator[R, None, None]:
    """Run `(cost, job)` pairs in order on a background thread, and yield their results.

    A result counts against `budget` from the start of its job until the caller asks for the next
    one. A job that costs more than the budget runs alone. Closing the generator stops the thread,
    and cuts short any `run_all` inside a job.
    """
    results: _Results = queue.SimpleQueue()
    released: queue.SimpleQueue[None] = queue.SimpleQueue()
    stop = _Stop()

    def produce() -> None:
        _stops.set((*_stops.get(), stop))
        costs: collections.deque[float] = collections.deque()
        try:
            for cost, job in jobs:
                while costs and sum(costs) + cost > budget and not stop.is_set:
                    released.get()
                    costs.popleft()
                if stop.is_set:
                    return
                costs.append(cost)
                if (result := [job()])[0] is _END:
                    break
                results.put(result)
            results.put([_END])
        except BaseException as error:
            results.put(error)
        finally:
            if isinstance(jobs, Generator):
                jobs.close()

    producer = _Threads()
    try:
        producer.start(functools.partial(contextvars.copy_context().run, produce))
        while (held := [_unpack(results.get())])[0] is not _END:
            yield held.pop()
            producer.check_process()
            released.put(None)
    finally:
        stop.is_set = True
        released.put(None)
        producer.join()


def prefetch(items: Iterable[T], ahead: int = 1) -> Generator[T, None, None]:
    """Yield `items`, which a background thread produces up to `ahead` items early."""

    def jobs() -> Iterator[tuple[float, Callable[[], Any]]]:
        pending = iter(items)
        try:
            yield from itertools.repeat((1, functools.partial(next, pending, _END)))
        finally:
            if isinstance(pending, Generator):
                pending.close()

    return run_ahead(jobs(), ahead + 1)
