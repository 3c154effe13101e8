"""Sequences of stored row numbers, in the smallest form that holds them.

A position is a place in the sequence; a row is the number found there.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, bounds_of

# Long sequences are handled this many positions at a time.
BLOCK = 1 << 18

_ONE = np.uint64(1)


@dataclass(frozen=True)
class Range:
    """Consecutive rows."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def at(self, positions: Indices) -> Indices:
        return positions + self.start if self.start else positions

    def row(self, position: int) -> int:
        return self.start + position

    def rank(self, rows: Indices) -> Indices:
        """Return how many members lie below each row."""
        return np.clip(rows - self.start, 0, len(self))


@dataclass(frozen=True, eq=False)
class Bitmap:
    """Ascending rows, at one bit for each stored row. The last word is empty."""

    words: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return Bitmap, (self.words,)  # Without the table of counts.

    @cached_property
    def _before(self) -> Indices:
        """The members before each word."""
        return bounds_of(np.bitwise_count(self.words))

    def __len__(self) -> int:
        return int(self._before[-1])

    def at(self, positions: Indices) -> Indices:
        if len(positions) > BLOCK:
            starts = range(0, len(positions), BLOCK)
            return np.concatenate([self.at(positions[i : i + BLOCK]) for i in starts])
        if not len(positions):
            return positions
        first, last = self._before.searchsorted([positions.min(), positions.max()], "right") - 1
        if 8 * (last - first) <= len(positions):
            bits = np.unpackbits(self.words[first : last + 1].view(np.uint8), bitorder="little")
            members = np.flatnonzero(bits.view(bool))
            rows: Indices = members[positions - self._before[first]] + 64 * first
            return rows
        # A select query: find each position's word, and then its bit by binary search.
        index = self._before.searchsorted(positions, "right") - 1
        word, skip, rows = self.words[index], positions - self._before[index], 64 * index
        for width in (32, 16, 8, 4, 2, 1):
            low = np.bitwise_count(word & np.uint64((1 << width) - 1))
            higher = skip >= low
            skip -= low * higher
            step = higher * np.uint8(width)
            word >>= step
            rows += step
        return rows

    def row(self, position: int) -> int:
        index = int(self._before.searchsorted(position, "right")) - 1
        word = int(self.words[index])
        for _ in range(position - int(self._before[index])):
            word &= word - 1
        return 64 * index + (word & -word).bit_length() - 1

    def rank(self, rows: Indices) -> Indices:
        """Return how many members lie below each row."""
        index = np.minimum(rows >> 6, len(self.words) - 1)
        below = self.words[index] & ((_ONE << (rows & 63).astype(np.uint64)) - _ONE)
        ranks: Indices = self._before[index] + np.bitwise_count(below)
        return ranks


@dataclass(frozen=True, eq=False)
class Listed:
    """Any rows, in any order, with repeats."""

    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, positions: Indices) -> Indices:
        return self.rows[positions]

    def row(self, position: int) -> int:
        return int(self.rows[position])

    @cached_property
    def ascends(self) -> bool:
        return bool((self.rows[1:] > self.rows[:-1]).all())

    def rank(self, rows: Indices) -> Indices:
        """Return how many members lie below each row. The rows must ascend."""
        return self.rows.searchsorted(rows)


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive rows, in any order, of which no two overlap.

    `find(*arguments)` returns their starts and lengths. It is called on first use, so a pickle
    holds the call and not its result.
    """

    find: Callable[..., tuple[Indices, Indices]]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self.find, self.arguments)

    @cached_property
    def extents(self) -> tuple[Indices, Indices]:
        """The starts and lengths of the runs that are not empty."""
        starts, lengths = self.find(*self.arguments)
        return starts[lengths > 0], lengths[lengths > 0]

    @cached_property
    def _merged(self) -> tuple[Indices, Indices]:
        """The starts and the positions' bounds of as few runs as possible."""
        starts, lengths = self.extents
        apart = np.ones(len(starts) + 1, bool)
        apart[1:-1] = starts[1:] != (starts + lengths)[:-1]
        return starts[apart[:-1]], bounds_of(lengths)[apart]

    def __len__(self) -> int:
        return int(self._merged[1][-1])

    def at(self, positions: Indices) -> Indices:
        starts, bounds = self._merged
        run = 0 if len(starts) == 1 else bounds[1:].searchsorted(positions, "right")
        rows: Indices = positions + (starts[run] - bounds[run])
        return rows

    def row(self, position: int) -> int:
        return int(self.at(np.array([position]))[0])

    @cached_property
    def ascends(self) -> bool:
        return bool((np.diff(self._merged[0]) > 0).all())

    def rank(self, rows: Indices) -> Indices:
        """Return how many members lie below each row. The runs must ascend."""
        starts, bounds = self._merged
        if not len(starts):
            return np.zeros_like(rows)
        run = starts[1:].searchsorted(rows, "right")
        ranks: Indices = np.clip(rows - starts[run] + bounds[run], bounds[run], bounds[run + 1])
        return ranks

    def sorted(self) -> tuple["Runs", "Runs"]:
        """Return the rows in ascending order, and the positions that they have here."""
        order = np.argsort(self.extents[0])
        return Runs(_picked, (self, order)), Runs(_picked_positions, (self, order))

    def keep(self, packed: Array) -> "Runs":
        """Return the runs that are set in a packed mask, with a bit for each of `extents`."""
        return Runs(_kept, (self, packed))


def extents(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    return starts, lengths


def _picked(runs: Runs, key: Array) -> tuple[Indices, Indices]:
    return runs.extents[0][key], runs.extents[1][key]


def _picked_positions(runs: Runs, key: Array) -> tuple[Indices, Indices]:
    return bounds_of(runs.extents[1])[key], runs.extents[1][key]


def _kept(runs: Runs, packed: Array) -> tuple[Indices, Indices]:
    count = len(runs.extents[0])
    return _picked(runs, np.unpackbits(packed, count=count, bitorder="little").view(bool))


def _between(runs: Runs, start: int, stop: int) -> tuple[Indices, Indices]:
    bounds = bounds_of(runs.extents[1])
    kept = np.clip(bounds, start, stop)
    return runs.extents[0] + (kept - bounds)[:-1], np.diff(kept)


def _end_to_end(sets: Sequence[Runs], offsets: list[int]) -> tuple[Indices, Indices]:
    starts = [runs.extents[0] + offset for runs, offset in zip(sets, offsets, strict=False)]
    return np.concatenate(starts), np.concatenate([runs.extents[1] for runs in sets])


RowSet: TypeAlias = Range | Bitmap | Listed | Runs


def ascends(rows: RowSet) -> bool:
    """Whether each row is greater than the one before."""
    return rows.ascends if isinstance(rows, Listed | Runs) else True


def blocks(rows: RowSet) -> Iterator[Indices]:
    """Yield all rows in order, a bounded number at a time."""
    for start in range(0, len(rows), BLOCK):
        yield rows.at(np.arange(start, min(start + BLOCK, len(rows))))


def from_rows(rows: Indices) -> RowSet:
    """Return the smallest row set with these rows. It may keep the array."""
    listed = Listed(rows)
    if not len(rows):
        return Range(0, 0)
    if not listed.ascends:
        return listed
    first, stop = int(rows[0]), int(rows[-1]) + 1
    if stop - first == len(rows):
        return Range(first, stop)
    return listed if 64 * len(rows) <= stop else _from_blocks(blocks(listed), stop)


def from_blocks(rows: Iterable[Indices], like: RowSet, stop: int) -> RowSet:
    """Return a set of rows below `stop`, which ascend if those of `like` do."""
    if ascends(like):
        return _from_blocks(rows, stop)
    return from_rows(np.concatenate([np.empty(0, np.int64), *rows]))


def _from_blocks(ascending: Iterable[Indices], stop: int) -> RowSet:
    words = _empty_words(stop)
    for rows in ascending:
        if not len(rows):
            continue
        first, last = int(rows[0]) >> 6, int(rows[-1]) >> 6
        if last - first > len(rows):
            np.bitwise_or.at(words, rows >> 6, _ONE << (rows & 63).astype(np.uint64))
        else:
            bits = np.zeros(64 * (last + 1 - first), bool)
            bits[rows - 64 * first] = True
            words[first : last + 1] |= np.packbits(bits, bitorder="little").view("<u8")
    return _smallest(Bitmap(words))


def _empty_words(stop: int) -> Array:
    return np.zeros(stop // 64 + 2, "<u8")


def _smallest(bitmap: Bitmap) -> RowSet:
    count = len(bitmap)
    if count and bitmap.row(count - 1) - bitmap.row(0) == count - 1:
        return Range(bitmap.row(0), bitmap.row(0) + count)
    if count < len(bitmap.words):
        return Listed(bitmap.at(np.arange(count))) if count else Range(0, 0)
    return bitmap


def sliced(rows: RowSet, key: slice) -> RowSet:
    """Return the rows at a slice of positions."""
    positions = range(len(rows))[key]
    if not positions:
        return Range(0, 0)
    if positions.step == 1 and isinstance(rows, Range):
        return Range(rows.start + positions.start, rows.start + positions.stop)
    if positions.step == 1 and isinstance(rows, Runs):
        return Runs(_between, (rows, positions.start, positions.stop))
    if positions.step < 0 or isinstance(rows, Listed) or not ascends(rows):
        return from_rows(rows.at(np.arange(positions.start, positions.stop, positions.step)))
    parts = (positions[i : i + BLOCK] for i in range(0, len(positions), BLOCK))
    kept = (rows.at(np.arange(part.start, part.stop, part.step)) for part in parts)
    return _from_blocks(kept, rows.row(positions[-1]) + 1)


def masked(rows: RowSet, packed: Array) -> RowSet:
    """Return the rows whose positions are set in a mask from `np.packbits(bitorder="little")`."""
    if not len(rows):
        return rows
    if isinstance(rows, Range) and rows.start == 0:
        words = _empty_words(rows.stop)
        words.view(np.uint8)[: len(packed)] = packed
        return _smallest(Bitmap(words))

    def kept() -> Iterator[Indices]:
        for number, block in enumerate(blocks(rows)):
            part = packed[number * BLOCK // 8 : (number + 1) * BLOCK // 8]
            yield block[np.unpackbits(part, count=len(block), bitorder="little").view(bool)]

    if isinstance(rows, Listed) or not ascends(rows):
        return from_rows(np.concatenate(list(kept())))
    return _from_blocks(kept(), rows.row(len(rows) - 1) + 1)


def concatenate(sets: Sequence[RowSet], sizes: Sequence[int]) -> RowSet:
    """Return the sets end to end, where each is drawn from its own range of `sizes` rows."""
    if all(rows == Range(0, size) for rows, size in zip(sets, sizes, strict=True)):
        return Range(0, sum(sizes))
    offsets = bounds_of(sizes).tolist()
    if all(isinstance(rows, Runs) for rows in sets):
        return Runs(_end_to_end, (tuple(sets), offsets))
    shifted = (
        block + offset
        for rows, offset in zip(sets, offsets, strict=False)
        for block in blocks(rows)
    )
    if all(map(ascends, sets)):
        return _from_blocks(shifted, sum(sizes))
    return Listed(np.concatenate(list(shifted)))


def digest(rows: RowSet) -> bytes:
    """Return a digest of the rows in order, whichever form holds them."""
    count = len(rows)
    if not count or (ascends(rows) and rows.row(count - 1) - rows.row(0) == count - 1):
        return hashlib.sha256(f"{rows.row(0) if count else 0}+{count}".encode()).digest()
    total = hashlib.sha256()
    for block in blocks(rows):
        total.update(block.data)
    return total.digest()
