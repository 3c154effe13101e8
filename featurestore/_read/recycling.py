"""Large arrays in memory that earlier ones have given back.

The system clears every page of a fresh allocation, which costs about as much as decoding LZ4.
"""

import collections
import math
import weakref
from typing import Any

import numpy as np

from featurestore._base.rows import Array

# malloc reuses smaller blocks by itself.
_LEAST_BYTES = 4 << 20
_MOST_BUFFERS = 12


class Recycler:
    """Memory is reused only when its array and every view of it are gone, so arrays are fresh.

    Threads may share one. It asks whether an array is gone and sets no callback, since Python
    drops a KeyboardInterrupt that is raised inside one.
    """

    def __init__(self) -> None:
        self._lent: collections.deque[tuple[weakref.ref[Array], Array]]
        self._lent = collections.deque(maxlen=_MOST_BUFFERS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        buffer = self._take(size)
        # Through a memoryview, or NumPy would make `buffer` the base of every view, and not this.
        owner = np.frombuffer(buffer.data[:size], np.uint8)
        self._lent.append((weakref.ref(owner), buffer))
        return owner.view(dtype).reshape(shape)

    def _take(self, size: int) -> Array:
        """Return a free buffer that fits. If there is none, free the others before making one."""
        free: list[tuple[weakref.ref[Array], Array]] = []
        for _ in range(len(self._lent)):
            try:
                entry = self._lent.popleft()
            except IndexError:  # Another thread is looking too.
                break
            if entry[0]() is not None:
                self._lent.append(entry)
            elif size <= len(entry[1]) <= size + size // 8:
                self._lent.extend(free)
                return entry[1]
            else:
                free.append(entry)
            del entry
        free.clear()
        # A little more, since the next window may be a row longer.
        return np.empty(size + size // 64, np.uint8)
