"""One progress bar, for terminals and notebooks."""

import functools
import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Work that ends sooner than this shows no bar.
DELAY_SECONDS = 0.5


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
    """Yield a function that advances a bar. Nothing is shown when stderr is piped.

    In a notebook the bar ends red if the block raises or `is_done` denies it, and otherwise green.
    """
    if not enabled or not _is_watched():
        yield lambda count: None
        return
    bar, done = _LateBar(label, total, unit, initial), False
    try:
        yield bar.advance
        done = is_done()
    finally:
        bar.close(done=done)


class _LateBar:
    """A tqdm bar that is made only once it is due.

    tqdm's own delay only hides a bar. Its widgets would stay in the kernel and the saved notebook.
    """

    def __init__(self, label: str, total: int | None, unit: str, initial: int) -> None:
        self._label, self._total, self._unit, self._initial = label, total, unit, initial
        self._start, self._lock = time.monotonic(), threading.RLock()
        self._bar: Any = None
        self._waiting, self._is_closed = 0, False

    def advance(self, count: int) -> None:
        with self._lock:
            self._waiting += count
            if self._bar is None:
                if self._is_closed or time.monotonic() - self._start < DELAY_SECONDS:
                    return
                self._show()
            count, self._waiting = self._waiting, 0
            self._bar.update(count)

    def close(self, *, done: bool) -> None:
        with self._lock:
            self._is_closed = True
            if self._bar is None:
                return
            self._bar.close()
            # tqdm goes by the count, which says nothing without a total or after early stopping.
            if hasattr(self._bar, "container"):
                self._bar.container.children[1].bar_style = "success" if done else "danger"

    def _show(self) -> None:
        notebook, elapsed = _in_notebook(), time.monotonic() - self._start
        widgets = notebook and importlib.util.find_spec("ipywidgets") is not None
        self._bar = bar = _bar_class(widgets)(
            desc=self._label,
            total=self._total,
            initial=self._initial,
            unit=f" {self._unit}",
            unit_scale=self._total is None or self._total >= 10_000,
            delay=DELAY_SECONDS,
            dynamic_ncols=not notebook,
        )
        # The time and the rate count from the start of the work.
        bar.start_t = bar.last_print_t = bar.start_t - elapsed


def note(text: str) -> None:
    """Show a line wherever a bar would show, without breaking up a bar that is there."""
    if _in_notebook():
        print(text)  # A notebook shows stderr as an error.
    elif _is_watched():
        _bar_class(False).write(text, file=sys.stderr)


def _is_watched() -> bool:
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@functools.cache
def _bar_class(widgets: bool) -> Any:
    base = importlib.import_module("tqdm.notebook" if widgets else "tqdm.std").tqdm
    # tqdm's monitor thread and process lock would outlive the work.
    bar: Any = type("Bar", (base,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar
