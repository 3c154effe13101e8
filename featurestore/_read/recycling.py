"""Large arrays in memory that earlier ones have given back.

The system clears every page of a fresh allocation, which costs about as much as decoding LZ4.
"""

import math
import weakref
from typing import Any

import numpy as np

from featurestore._base.rows import Array

# malloc reuses smaller blocks by itself.
_LEAST_BYTES = 4 << 20
_MOST_SPARES = 3


class Recycler:
    """Memory comes back only when its array and every view of it are gone, so arrays are fresh."""

    def __init__(self) -> None:
        self._spares: list[Array] = []

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, or NumPy would make `memory` the base of every view, and not this.
        owner = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(owner, _give_back, weakref.ref(self), memory).atexit = False
        return owner.reshape(shape)

    def _take(self, size: int) -> Array:
        # Other threads only append, so a position in the list stays valid.
        for at, spare in enumerate(self._spares):
            if size <= len(spare) <= size + size // 8:
                return self._spares.pop(at)
        self._spares.clear()
        # A little more, since the next window may be a row longer.
        return np.empty(size + size // 64, np.uint8)


def _give_back(reference: "weakref.ref[Recycler]", memory: Array) -> None:
    if (recycler := reference()) is not None and len(recycler._spares) < _MOST_SPARES:
        recycler._spares.append(memory)
