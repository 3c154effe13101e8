"""Which slots of an epoch go to which rank and worker, and which are left after some batches.

Ranks move in lockstep, so one count of batches says what all of them have seen.
"""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self, TypeAlias

# Ranges of slots, as (start, stop). They are read as one sequence, end to end.
Slots: TypeAlias = tuple[tuple[int, int], ...]

# The names of a layout's fields in a loader's state, which is a stored format.
_STORED_KEYS = ("batch_size", "ranks", "lanes", "equal", "drop_last", "unit")


def size_of(slots: Slots) -> int:
    return sum(stop - start for start, stop in slots)


def cut(slots: Slots, start: int, stop: int | None = None) -> Slots:
    """Return a slice of the sequence."""
    ranges, before = [], 0
    for first, end in slots:
        low = first + max(start - before, 0)
        high = end if stop is None else min(first + stop - before, end)
        if low < high:
            ranges.append((low, high))
        before += end - first
    return tuple(ranges)


def coalesced(ranges: Iterable[tuple[int, int]]) -> Slots:
    """Return the same sequence in the fewest ranges."""
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start < stop:
            touches = merged and merged[-1][1] == start
            merged.append((merged.pop()[0] if touches else start, stop))
    return tuple(merged)


def without(slots: Slots, removed: Iterable[tuple[int, int]]) -> Slots:
    for low, high in removed:
        sides = (((a, min(b, low)), (max(a, high), b)) for a, b in slots)
        slots = tuple((a, b) for pair in sides for a, b in pair if a < b)
    return slots


@dataclass(frozen=True)
class Layout:
    """How slots become batches. A rank takes batches from its `workers` round-robin.

    With `equal`, all ranks get equally many rows. Otherwise every slot is used, and a rank starts
    at a multiple of `alignment`.
    """

    batch_size: int
    ranks: int = 1
    workers: int = 1
    equal: bool = False
    drop_last: bool = False
    alignment: int = 1

    def to_state(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS, astuple(self), strict=True))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(*(state[key] for key in _STORED_KEYS))

    def share(self, slots: Slots, rank: int) -> Slots:
        """Return a rank's slots. No rank has more batches than rank 0."""
        count = size_of(slots)
        if not (self.equal or self.drop_last):
            each, extra = divmod(-(-count // self.alignment), self.ranks)
            start, stop = (self.alignment * (r * each + min(r, extra)) for r in (rank, rank + 1))
            return cut(slots, start, stop)
        # Whole batches first, so that they start where the plan's buckets do.
        whole = count // (self.ranks * self.batch_size) * self.batch_size
        short = 0 if self.drop_last else count // self.ranks - whole
        tail = self.ranks * whole + rank * short
        return coalesced(
            cut(slots, rank * whole, (rank + 1) * whole) + cut(slots, tail, tail + short)
        )

    def batches(self, slots: Slots, rank: int) -> int:
        return -(-size_of(self.share(slots, rank)) // self.batch_size)

    def split(self, slots: Slots, rank: int, done: int) -> list[tuple[Slots, Slots]]:
        """Return what each of a rank's workers has given after `done` batches, and has left."""
        share, total, size = self.share(slots, rank), self.batches(slots, rank), self.batch_size
        shares, start = {}, 0
        # The worker whose turn comes last takes the end of the share, where a batch may be short.
        for worker in ((total + step) % self.workers for step in range(self.workers)):
            middle = start + len(range(worker, min(done, total), self.workers)) * size
            stop = start + len(range(worker, total, self.workers)) * size
            shares[worker], start = (cut(share, start, middle), cut(share, middle, stop)), stop
        return [shares[worker] for worker in range(self.workers)]

    def unseen(self, slots: Slots, done: int) -> Slots:
        """Return the slots that no rank has given out after `done` batches."""
        shares = (share for rank in range(self.ranks) for share in self.split(slots, rank, done))
        return without(slots, coalesced(sorted(span for seen, _ in shares for span in seen)))
