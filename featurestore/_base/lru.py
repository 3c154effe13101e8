"""A cache in memory that is capped in bytes."""

import collections
import os
import threading
from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class LRUCache:
    """Evicts the least recently used values past `capacity` bytes. A forked child starts empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.reset()
        if hasattr(os, "register_at_fork"):
            # Another thread may hold the lock at the moment of the fork.
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._values: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def setdefault(self, key: Hashable, value: T, size: int) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = (value, size)
                self._bytes += size
            self._values.move_to_end(key)
            kept: T = self._values[key][0]
            while self._bytes > self._capacity:
                self._bytes -= self._values.popitem(last=False)[1][1]
            return kept
