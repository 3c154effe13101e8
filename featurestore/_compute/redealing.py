"""A full shuffle of dask blocks whose labels are sorted, by way of a temporary file.

A block can only be computed whole, so its rows cannot be dealt in short runs as a store's are.
"""

import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices, expand_ranges
from featurestore._base.threads import check_stopped
from featurestore._plan.fairness import TOLERANCE, neighbors, windows_to_sample
from featurestore._plan.hashing import derive, permute
from featurestore._plan.plan import Order
from featurestore._read.blocks import Blocks
from featurestore._read.sorted_labels import Candidate
from featurestore._storage.spool import free_bytes

_Rows: TypeAlias = dict[str, Array]


def is_unfair(y: Any, dealt: Sequence[Indices], memory: int) -> bool:
    """Whether windows of these blocks of a dask array are poor samples of its labels."""
    blocks = Blocks([y])
    bounds, block = blocks.bounds, functools.lru_cache(1)(blocks.block)

    def rows_at(positions: Indices) -> Array:
        parts = enumerate(np.split(positions, positions.searchsorted(bounds[1:-1])))
        return np.concatenate([block(n)[0][part - bounds[n]] for n, part in parts if len(part)])

    candidate = Candidate(rows_at, np.empty((0, *y.shape[1:]), y.dtype), memory, is_target=True)
    if (yardstick := candidate.yardstick(neighbors(len(y)), len(y))) is None:
        return False
    sampled = dealt[: windows_to_sample(len(y), len(dealt), max(blocks.lengths))]
    windows = (expand_ranges(bounds[numbers], np.diff(bounds)[numbers]) for numbers in sampled)
    return yardstick.deficit(windows) > TOLERANCE


def redealt(
    windows: Sequence[Callable[[], _Rows]],
    positions: Callable[[_Rows], Indices],
    rows: int,
    size: int,
    order: Order,
) -> Iterator[Callable[[], _Rows]]:
    """Yield functions for as many windows, with the rows in a random order. Call them in turn.

    `size` is the bytes of all rows. With no room for them, each new window computes all the old.
    """
    bounds = np.arange(len(windows) + 1) * rows // len(windows)
    key = derive("rows", order.seed, order.epoch)

    def pieces(window: Callable[[], _Rows], wanted: Indices) -> Iterator[tuple[Indices, _Rows]]:
        """Yield a window's rows for each range of slots, with their places in that range."""
        check_stopped()
        held = window()
        slots = permute(positions(held), rows, key)
        by_slot = np.argsort(slots)
        cuts = itertools.pairwise(slots[by_slot].searchsorted(wanted))
        for first, (start, stop) in zip(wanted, cuts, strict=False):
            part = by_slot[start:stop]
            yield slots[part] - first, {role: values[part] for role, values in held.items()}

    def joined(number: int) -> _Rows:
        wanted, out = bounds[number : number + 2], {}
        for old, window in enumerate(windows):
            if len(cursors) == len(windows):
                file.seek(cursors[old])
                places, piece = pickle.load(file)
                cursors[old] = file.tell()
            else:
                ((places, piece),) = pieces(window, wanted)
            for role, values in piece.items():
                if role not in out:
                    out[role] = np.empty((wanted[1] - wanted[0], *values.shape[1:]), values.dtype)
                out[role][places] = values
        return out

    # Where the next piece of each old window is in the file.
    cursors: list[int] = []
    with ExitStack() as stack:
        with suppress(OSError):
            if size < free_bytes() // 2:
                file = tempfile.TemporaryFile()  # noqa: SIM115
                stack.callback(_close, file)
                cursors = [_append(file, pieces(window, bounds)) for window in windows]
        yield from (functools.partial(joined, number) for number in range(len(windows)))


def _append(file: IO[bytes], pieces: Iterable[object]) -> int:
    start = file.tell()
    for piece in pieces:
        pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)
    file.flush()
    return start


def _close(file: IO[bytes]) -> None:
    # Closing tries once more to write what a full disk has refused.
    with suppress(OSError):
        file.close()
