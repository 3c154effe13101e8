"""One progress bar, for terminals and notebooks."""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Work that ends sooner than this shows no bar.
DELAY_SECONDS = 0.5


@contextmanager
def progress_bar(
    label: str, total: int | None, *, enabled: bool, unit: str = "rows", initial: int = 0
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar. Nothing is shown when stderr is piped."""
    if not enabled or not _is_watched():
        yield lambda count: None
        return
    notebook = _in_notebook()
    widgets = notebook and importlib.util.find_spec("ipywidgets") is not None
    with _bar_class(widgets)(
        desc=label,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total is None or total >= 10_000,
        delay=DELAY_SECONDS,
        dynamic_ncols=not notebook,
    ) as bar:
        yield bar.update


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
