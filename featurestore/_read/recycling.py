"""A buffer pool for large arrays.

The system zeroes every page of a fresh allocation, which costs about as much as decoding LZ4.
"""

import collections
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.rows import Array

# malloc reuses smaller blocks by itself.
_LEAST_BYTES = 4 << 20
_MOST_BUFFERS = 12
# Batches are carved from slabs, for which NumPy asks for huge pages. A batch that outlives its loop
# keeps its whole slab alive, so a slab is limited in bytes and in batches.
_SLAB_BYTES = 16 << 20
_SLAB_BATCHES = 64
_LEAST_CARVED_BYTES = 128 << 10
# The kernel writes fastest to whole cache lines.
_LINE_BYTES = 64

# A buffer, and the array that it was last lent as.
_Loan: TypeAlias = tuple["weakref.ref[Array]", Array]
# Stands for the last array of a buffer that is free.
_GONE = weakref.ref(np.empty(0))


class Recycler:
    """Memory is reused only when its array and every view of it are gone, so arrays are fresh.

    Threads may share one. It asks whether an array is gone and sets no callback, since Python
    drops a KeyboardInterrupt that is raised inside one.
    """

    def __init__(self) -> None:
        self._lent: collections.deque[_Loan] = collections.deque(maxlen=_MOST_BUFFERS)
        # By the size of a batch.
        self._batches: dict[int, list[_Loan]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        return _lend(self._take(size), shape, dtype, self._lent.append)

    def batches(
        self,
        lengths: Sequence[int],
        batch_size: int,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> list[Array]:
        """Return arrays of these lengths. Each full batch is reused by itself, once it is gone."""
        size = batch_size * math.prod(row_shape) * dtype.itemsize
        if size < _LEAST_CARVED_BYTES:
            return [np.empty((length, *row_shape), dtype) for length in lengths]
        size += -size % _LINE_BYTES
        held: list[_Loan] = []
        free: list[Array] = []
        for loan in self._batches.pop(size, []):
            if loan[0]() is None:
                free.append(loan[1])
            else:
                held.append(loan)
        while (missing := lengths.count(batch_size) - len(free)) > 0:
            count = min(missing, _SLAB_BATCHES, -(-_SLAB_BYTES // size))
            free += list(_aligned(count * size).reshape(count, size))
        arrays = [
            _lend(free.pop(), (length, *row_shape), dtype, held.append)
            if length == batch_size
            else np.empty((length, *row_shape), dtype)
            for length in lengths
        ]
        # A caller may keep any number of batches, or let them all go. Few are worth remembering.
        most = 4 * len(lengths) + 64
        self._batches[size] = held[-most:] + [(_GONE, buffer) for buffer in free[:most]]
        return arrays

    def _take(self, size: int) -> Array:
        """Return a free buffer that fits. If there is none, free the others before making one."""
        free: list[_Loan] = []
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
        return _aligned(size + size // 64)


def _aligned(size: int) -> Array:
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + size]


def _lend(
    buffer: Array, shape: tuple[int, ...], dtype: np.dtype[Any], note: Callable[[_Loan], None]
) -> Array:
    # Through a memoryview, or NumPy would make `buffer` the base of every view, and not this.
    owner = np.frombuffer(buffer.data, dtype, math.prod(shape))
    note((weakref.ref(owner), buffer))
    return owner.reshape(shape)
