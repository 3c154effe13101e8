"""Progress, for terminals and notebooks: one bar for a call, however many steps it takes."""

import collections
import contextvars
import functools
import html
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Work that ends sooner than this shows no bar.
DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.25

_call: contextvars.ContextVar["_Bar | None"] = contextvars.ContextVar("bar", default=None)


def one_bar(function: Callable[P, R]) -> Callable[P, R]:
    """Have all the steps of a call share a bar, which also runs while a step reports nothing."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with shared_bar():
            return function(*args, **kwargs)

    return call


@contextmanager
def shared_bar() -> Iterator[None]:
    """What `one_bar` does, for a block."""
    if _call.get() is not None or not _is_watched():
        yield
        return
    bar, done = _Bar(ticks=True), False
    token = _call.set(bar)
    try:
        yield
        done = True
    finally:
        _call.reset(token)
        bar.close(done=done)


@contextmanager
def progress_bar(
    label: str,
    total: int | None,
    *,
    enabled: bool,
    unit: str = "rows",
    initial: int = 0,
    is_done: Callable[[], bool] = lambda: True,
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a step: of the call's bar, or else of one of its own.

    The bar follows the outermost step, and names the others. With no `unit`, a step has no count.
    Nothing is shown when stderr is piped.
    """
    if not enabled or not _is_watched():
        yield lambda count: None
        return
    shared, step, done = _call.get(), _Step(label, total, unit, initial), False
    bar = shared or _Bar(ticks=False)
    try:
        bar.begin(step)
        yield functools.partial(bar.advance, step)
        done = is_done()
    finally:
        bar.end(step)
        if shared is None:
            bar.close(done=done)


def note(text: str) -> None:
    """End the call's bar with this text, from now on."""
    if (bar := _call.get()) is not None:
        bar.note = text


@dataclass(eq=False)
class _Step:
    label: str
    total: int | None
    unit: str
    initial: int
    added: int = 0
    start: float = 0

    @property
    def share(self) -> float | None:
        return min((self.initial + self.added) / self.total, 1) if self.total else None

    def __str__(self) -> str:
        total = f" of {self.total:,}" if self.total else ""
        count = f"{self.initial + self.added:,}{total} {self.unit}" if self.unit else ""
        return ": ".join(filter(None, (self.label, count)))


class _Bar:
    """With `ticks`, a thread redraws it. Otherwise `advance` does, as it may outlive a cell."""

    def __init__(self, *, ticks: bool) -> None:
        self.note, self._ticks, self._process = "", ticks, os.getpid()
        self._steps: list[_Step] = []
        # What is shown between two steps, and at the end.
        self._last: _Step | None = None
        self._passes = collections.Counter[tuple[object, ...]]()
        self._start = time.monotonic()
        self._due = self._start + DELAY_SECONDS
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._ticker: threading.Thread | None = None
        self._output: _Notebook | _Terminal | None = None

    def begin(self, step: _Step) -> None:
        # Passes are counted anew whenever the enclosing step has moved on.
        key = step.label, *(outer.added for outer in self._steps)
        step.start, self._passes[key] = time.monotonic(), self._passes[key] + 1
        if step.label and step.unit == "rows" and (number := self._passes[key]) > 1:
            step.label += f", pass {number}"
        self._steps.append(step)
        if self._ticks and self._ticker is None:
            # A kernel knows from the context which cell an output belongs to.
            run = contextvars.copy_context().run
            self._ticker = threading.Thread(target=run, args=(self._tick,), daemon=True)
            self._ticker.start()

    def advance(self, step: _Step, count: int) -> None:
        # A forked child must not wait for a lock that its parent's thread held.
        if os.getpid() == self._process:
            with self._lock:
                step.added += count
            self._draw_if_due()

    def end(self, step: _Step) -> None:
        self._steps, self._last = [other for other in self._steps if other is not step], step

    def close(self, *, done: bool) -> None:
        self._closed.set()
        if self._ticker is not None and self._ticker.is_alive():
            self._ticker.join()
        if os.getpid() == self._process and self._last and self._output:
            with self._lock:
                self._draw([self._last], done)

    def _tick(self) -> None:
        while not self._closed.wait(_REDRAW_SECONDS):
            self._draw_if_due()

    def _draw_if_due(self) -> None:
        with self._lock:
            steps = list(self._steps) or ([self._last] if self._last else [])
            if steps and time.monotonic() >= self._due and not self._closed.is_set():
                self._draw(steps, None)
                self._due = time.monotonic() + _REDRAW_SECONDS

    def _draw(self, steps: list[Any], done: bool | None) -> None:
        from tqdm.std import tqdm

        outer, now = steps[0], time.monotonic()
        times = tqdm.format_interval(now - self._start)
        is_even = outer.unit not in ("steps", "columns")
        if done is None and is_even and outer.added and 0 < (outer.share or 0) < 1:
            left = (outer.total - outer.initial - outer.added) * (now - outer.start) / outer.added
            times += f", {tqdm.format_interval(left)} left"
        parts = [*map(str, steps), self.note, times + ", stopped" * (done is False)]
        self._output = self._output or (_Notebook() if _in_notebook() else _Terminal())
        self._output.show(1 if done else outer.share, " · ".join(filter(None, parts)), done)


class _Notebook:
    """Plain HTML, which a saved notebook can show without a kernel, as it cannot a widget."""

    _handle: Any = None

    def show(self, share: float | None, text: str, done: bool | None) -> None:
        from IPython.display import DisplayHandle

        color = {None: "#1976d2", True: "#388e3c", False: "#d32f2f"}[done]
        value = "" if share is None and done is None else f' value="{share or 0:.3f}"'
        markup = (
            '<div class="featurestore-progress tex2jax_ignore mathjax_ignore">'
            f'<progress{value} style="accent-color: {color}; vertical-align: middle"></progress> '
            f"{html.escape(text)}</div>"
        )
        is_new, self._handle = self._handle is None, self._handle or DisplayHandle()
        send = self._handle.display if is_new else self._handle.update
        send({"text/html": markup, "text/plain": text}, raw=True)


class _Terminal:
    """A line of tqdm's, so that it makes room for the user's own bars."""

    def __init__(self) -> None:
        from tqdm.std import tqdm

        # tqdm's monitor thread and process lock would outlive the work.
        kind: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
        kind.set_lock(threading.RLock())
        self._line = kind(total=1, bar_format="{desc}", dynamic_ncols=True)

    def show(self, share: float | None, text: str, done: bool | None) -> None:
        line = self._line
        line.bar_format = "{desc}" if share is None else "{percentage:3.0f}%|{bar:10}| {desc}"
        line.n, line.desc = share or 0, text
        line.refresh() if done is None else line.close()


def _is_watched() -> bool:
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
