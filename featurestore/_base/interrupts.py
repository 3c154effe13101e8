"""Ctrl-C that is never lost, and that waits where an exception would do harm.

Python raises KeyboardInterrupt in whatever code is running. A destructor or a callback from C then
drops it, and some learners catch it and return as if they had finished.
"""

import _thread
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Handler:
    """Wraps the program's SIGINT handler, and remembers what that raises."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.deferring = True
        self._pending = False
        self.raised: BaseException | None = None

    def __call__(self, *_: object) -> None:
        self._pending = True
        if not self.deferring:
            self.deliver()

    def deliver(self) -> None:
        if self._pending:
            self._pending = False
            try:
                self.original(signal.SIGINT, None)
            except BaseException as error:
                self.raised = error
                raise
        if self.raised is not None:
            raise self.raised


def _installed() -> Any:
    """Return the SIGINT handler, or None on a thread that gets no signals."""
    main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if main else None


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Keep Ctrl-C until the block ends, or until it calls `check_interrupt`."""
    previous = _installed()
    if not callable(previous):
        yield
        return
    handler = previous if isinstance(previous, _Handler) else _Handler(previous)
    before, handler.deferring = handler.deferring, True
    if handler is not previous:
        signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if handler is not previous:
            if signal.getsignal(signal.SIGINT) is handler:
                signal.signal(signal.SIGINT, previous)
            try:
                handler.deliver()
            finally:
                handler.raised = None  # Its traceback would form a reference cycle.
        elif not before:
            handler.deferring = False
            handler.deliver()


def interruptible(function: Callable[P, R]) -> Callable[P, R]:
    """Make Ctrl-C raise at once in a function, and again at its end if something caught it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with defer_interrupts():
            if not isinstance(handler := _installed(), _Handler):
                return function(*args, **kwargs)
            try:
                handler.deferring = False
                handler.deliver()
                return function(*args, **kwargs)
            finally:
                handler.deferring = True

    return call


def check_interrupt() -> None:
    """Raise a Ctrl-C that was deferred, or that was caught inside an `interruptible` function."""
    if isinstance(handler := _installed(), _Handler):
        handler.deliver()


class _InterruptWhenDropped:
    # A function in C, so that no Python code of ours is left to be interrupted.
    __del__ = _thread.interrupt_main


def run_in_destructor(clean_up: Callable[[], object]) -> object:
    """Run a clean-up that can be run twice, in a place where Python would drop Ctrl-C.

    The destructor must hold the result to its end, or return it: dropping it presses Ctrl-C again.
    """
    try:
        clean_up()
    except KeyboardInterrupt as error:
        error.__traceback__ = None  # An outer handler may keep it, and so the result, alive.
        clean_up()
        return _InterruptWhenDropped()
    return None
