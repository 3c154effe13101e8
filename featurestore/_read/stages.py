"""Where the windows of a stage keep the spans that they fetch from an object store.

A cache that can hold all of the columns serves. A smaller one would evict spans that are still
needed, so they go to a spool then.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from featurestore._plan.items import ItemSnapshot
from featurestore._plan.plan import Plan
from featurestore._storage.remote import RemoteStorage
from featurestore._storage.spool import Spool, free_bytes


@dataclass(frozen=True)
class Stage:
    """`span_entries` has the entries in a span of each array. Without a spool, the cache serves."""

    span_entries: Mapping[str, int]
    spool: Spool | None


class _Entered(threading.local):
    """Not a context variable, of which an open connection would keep a copy, and so the spool."""

    hold: Callable[[], Stage] | None = None


_entered = _Entered()


def current_stage() -> Stage | None:
    """Return the stage of the window for which this thread is making tasks, and hold its spool."""
    return _entered.hold() if _entered.hold else None


class Stages:
    """Holds the spools of the `most` stages last read. Threads may share it."""

    def __init__(self, most: int) -> None:
        self.most, self._lock = most, threading.Lock()
        self._held: dict[str, Stage] = {}
        self._reserve: int | None = None

    @contextlib.contextmanager
    def reading(self, plan: Plan, number: int) -> Iterator[None]:
        _entered.hold = functools.partial(self._stage, plan, number) if plan.stages else None
        try:
            yield
        finally:
            _entered.hold = None

    def close(self) -> None:
        """Give up the spools at once, though a traceback may still refer to them."""
        while self._held:
            if spool := self._held.popitem()[1].spool:
                spool.close()

    def _stage(self, plan: Plan, number: int) -> Stage:
        # A lone stage is the same in every epoch, so its spans are fetched only in the first.
        name = plan.view.location + (f" {plan.order} {number}" if plan.stages > 1 else "")
        with self._lock:
            stage = self._held.pop(name, None)
            while len(self._held) >= self.most:
                del self._held[next(iter(self._held))]
            self._held[name] = stage or Stage(_span_entries(plan), self._spool(plan, name))
            return self._held[name]

    def _spool(self, plan: Plan, name: str) -> Spool | None:
        if _is_cached_whole(plan):
            return None
        with contextlib.suppress(OSError):
            self._reserve = self._reserve or free_bytes() // 2
            return Spool(name, self._reserve)
        return None


def _span_entries(plan: Plan) -> dict[str, int]:
    """A ragged column has several entries for a row, and a view of items has it the other way."""
    part = max(plan.view.snapshots, key=lambda snapshot: snapshot.rows)
    stored = part.stored if isinstance(part, ItemSnapshot) else part
    return {array.name: -(-array.length * plan.span_rows // part.rows) for array in stored.arrays}


def _is_cached_whole(plan: Plan) -> bool:
    view = plan.view
    parts = [part for part in view.snapshots if isinstance(part.storage, RemoteStorage)]
    size = sum(part.by_name[name].stored_bytes for part in parts for name in view.columns)
    caches = (getattr(part.storage, "cache", None) for part in parts)
    return all(cache and cache.size >= size for cache in caches)
