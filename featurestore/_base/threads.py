"""Work on threads that end with the call that started them.

Nothing here keeps a pool, so a forked child inherits none that could hang.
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
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from featurestore._base.arguments import whole_number
from featurestore._errors import ArgumentError

T = TypeVar("T")
R = TypeVar("R")

_VARIABLE = "FEATURESTORE_THREADS"
_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("limit", default=None)
# The stop signals of every `run_ahead` that the current work serves.
_stops: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "stops", default=()
)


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


def run_all(work: Callable[[T], object], items: Sequence[T], threads: int | None = None) -> None:
    """Call `work` on every item, on this thread and helpers. The first error ends the rest."""
    stops = _stops.get()
    pending = iter(items)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in pending:
                if errors:
                    return
                if any(stop.is_set() for stop in stops):
                    raise CancelledError
                work(item)
        except BaseException as error:
            errors.append(error)

    count = min(threads or thread_count(), len(items)) if len(items) > 1 else 1
    helpers = [threading.Thread(target=drain, name="featurestore") for _ in range(count - 1)]
    try:
        for helper in helpers:
            helper.start()
        drain()
    except BaseException as error:
        errors.append(error)
    for helper in helpers:
        if helper.ident is not None:
            helper.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # The traceback would otherwise keep this frame's buffers in a cycle.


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
    futures: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="featurestore")
    try:
        for item in itertools.islice(pending, ahead or 2 * threads):
            futures.append(pool.submit(work, item))
        while futures:
            yield futures.popleft().result()
            futures.extend(pool.submit(work, item) for item in itertools.islice(pending, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def run_ahead(
    jobs: Iterable[tuple[float, Callable[[], R]]], budget: float
) -> Generator[R, None, None]:
    """Run `(cost, job)` pairs in order on a background thread, and yield their results.

    A result counts against `budget` from the start of its job until the caller asks for the next
    one. A job that costs more than the budget runs alone. Closing the generator stops the thread,
    and cuts short any `run_all` inside a job.
    """
    results: queue.SimpleQueue[tuple[float, list[Any]] | BaseException | None] = queue.SimpleQueue()
    released: queue.SimpleQueue[float] = queue.SimpleQueue()
    stop = threading.Event()

    def produce() -> None:
        _stops.set((*_stops.get(), stop))
        held, count = 0.0, 0
        pending: Iterator[tuple[float, Callable[[], R]]] | None = None
        try:
            pending = iter(jobs)
            for cost, job in pending:
                while count and held + cost > budget and not stop.is_set():
                    held, count = held - released.get(), count - 1
                if stop.is_set():
                    return
                held, count = held + cost, count + 1
                results.put((cost, [job()]))
            results.put(None)
        except BaseException as error:
            results.put(error)
        finally:
            if isinstance(pending, Generator):
                pending.close()

    owner = os.getpid()
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(produce,), name="featurestore", daemon=True
    )
    thread.start()
    try:
        while (result := results.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            # Popped, so that the result is freed as soon as the caller lets go of it.
            yield result[1].pop()
            released.put(result[0])
    finally:
        result = None
        stop.set()
        released.put(0.0)
        # The garbage collector may close this generator from any thread, or in a forked child.
        # It also does at exit, when the thread has been frozen and will never end.
        ours = owner == os.getpid() and thread is not threading.current_thread()
        if ours and not sys.is_finalizing():
            thread.join()


def prefetch(items: Iterable[T], ahead: int = 1) -> Generator[T, None, None]:
    """Yield `items`, which a background thread produces up to `ahead` items early."""
    end = object()

    def jobs() -> Iterator[tuple[float, Callable[[], Any]]]:
        pending = iter(items)
        finished = False

        def advance() -> Any:
            nonlocal finished
            item = next(pending, end)
            finished = item is end
            return item

        try:
            while not finished:
                yield 1, advance
        finally:
            if isinstance(pending, Generator):
                pending.close()

    results = run_ahead(jobs(), ahead + 1)
    try:
        yield from itertools.takewhile(lambda item: item is not end, results)
    finally:
        results.close()
