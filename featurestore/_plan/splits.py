"""Which part of a split each row belongs to.

Membership is a promise: it is the same in every release, so it rests on our own hash and on exact
arithmetic. Each function yields part numbers for consecutive positions, `BLOCK` at a time.
"""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._errors import ArgumentError
from featurestore._plan.hashing import derive, hash_text, mix, mix_range
from featurestore._plan.rowset import BLOCK

Shares = Sequence[Fraction]

_BUCKET_SHIFT = np.uint64(48)
# A stratified split counts rows in about this many buckets, over all classes.
_BUCKETS = 1 << 20
# Stands for 1 in fixed-point arithmetic, which gives the same result on every machine.
_ONE = 1 << 64


def check_shares(values: Any, rows: int) -> Shares:
    """Return fractions that sum to exactly one, from fractions or from row counts."""
    parts = list(values) if isinstance(values, Iterable) else []
    if parts and all(isinstance(p, numbers.Real) and 0 <= float(p) < math.inf for p in parts):
        shares = [Fraction(float(part)).limit_denominator(10**9) for part in parts]
        total = sum(shares)
        counts = total == rows > 0 and all(share.denominator == 1 for share in shares)
        if counts or math.isclose(total, 1, abs_tol=1e-6):
            return [share / total for share in shares]
    raise ArgumentError(
        "split needs fractions that sum to 1, such as [0.8, 0.1, 0.1], or row counts that sum to "
        f"{rows:,}; got {values!r:.200}."
    )


def _cuts(shares: Shares, total: int) -> list[int]:
    """Return where each part but the last ends."""
    return [math.floor(s * total + Fraction(1, 2)) for s in itertools.accumulate(shares[:-1])]


def _in_blocks(parts: Array) -> Iterator[Array]:
    return (parts[start : start + BLOCK] for start in range(0, len(parts), BLOCK))


def _counts(codes: Indices) -> Indices:
    """Count each code. `np.bincount` would first widen them all to eight bytes."""
    counts = np.zeros(int(codes.max(initial=-1)) + 1, np.int64)
    for block in _in_blocks(codes):
        np.add.at(counts, block, 1)
    return counts


def random_parts(rows: int, shares: Shares, seed: int) -> Iterator[Array]:
    """Order the positions by their hash, and cut. No array as long as the view is made."""
    key = derive("split", seed)

    def hashes() -> Iterator[Array]:
        for start in range(0, rows, BLOCK):
            yield mix_range(start, min(start + BLOCK, rows), key)

    # The hash at each cut is found in two passes: its top 16 bits by counting, and the rest by
    # sorting the few hashes that share those bits.
    counts = np.zeros(1 << 16, np.int64)
    for block in hashes():
        counts += np.bincount((block >> _BUCKET_SHIFT).view(np.int64), minlength=len(counts))
    cuts = np.array([cut for cut in _cuts(shares, rows) if cut < rows], np.int64)
    buckets = np.cumsum(counts).searchsorted(cuts, "right")
    wanted = np.zeros(len(counts), bool)
    wanted[buckets] = True
    near = [block[wanted[(block >> _BUCKET_SHIFT).view(np.int64)]] for block in hashes()]
    skipped = np.cumsum(counts * ~wanted)[buckets]
    thresholds = np.sort(np.concatenate([np.empty(0, np.uint64), *near]))[cuts - skipped]
    return (_count_reached(block, thresholds) for block in hashes())


def _count_reached(hashes: Array, thresholds: Array) -> Array:
    if len(thresholds) > 32:
        return thresholds.searchsorted(hashes, "right")
    parts = np.zeros(len(hashes), np.uint8)
    for threshold in thresholds:
        parts += hashes >= threshold
    return parts


def keyed_parts(keys: Iterable[Array], shares: Shares, seed: int) -> Iterator[Array]:
    """Assign by a hash of each key alone, so that a row's part never depends on other rows."""
    key = derive("key", seed)
    thresholds = np.array([cut for cut in _cuts(shares, 2**64) if cut < 2**64], np.uint64)
    for block in keys:
        if block.dtype == object:
            block = np.fromiter(map(hash_text, block), np.uint64, len(block))  # noqa: PLW2901
        yield _count_reached(mix(block, key), thresholds)


def grouped_parts(
    codes: Indices, shares: Shares, seed: int, repeats: Indices | None = None
) -> Iterator[Array]:
    """Order the groups by hash, and cut between them as near to each share as they allow.

    With `repeats`, each code stands for that many rows.
    """
    sizes = _counts(codes) if repeats is None else np.bincount(codes, repeats).astype(np.int64)
    rows = int(sizes.sum())
    order = np.argsort(mix(np.arange(len(sizes)), derive("groups", seed)))
    ends = bounds_of(sizes[order])
    needed = _parts_to_fill(len(sizes), shares)
    part_of = np.empty(len(sizes), np.min_scalar_type(len(shares)))
    done = 0
    for part, target in enumerate([*_cuts(shares, rows), rows]):
        if shares[part]:
            needed -= 1
            nearest = int(np.abs(ends - target).argmin())
            # Every part that has a share gets a group, however large the others are.
            stop = min(max(nearest, done + 1), len(sizes) - needed)
            part_of[order[done:stop]] = part
            done = stop
    return (part_of[block] for block in _in_blocks(codes))


def _parts_to_fill(groups: int, shares: Shares) -> int:
    needed = sum(share > 0 for share in shares)
    if 0 < groups < needed:
        raise ArgumentError(
            f"There are only {groups} groups, too few for {needed} parts. Ask for fewer parts."
        )
    return needed


def stratified_group_parts(
    classes: Indices, groups: Indices, shares: Shares, seed: int
) -> Iterator[Array]:
    """Give each group in turn to the part where it adds least to a chi-squared distance.

    That is the distance of the parts' counts from their shares: of each class, and of all rows.
    Large groups go first, so that small ones can even out what they leave.
    """
    sizes, totals = _counts(groups), _counts(classes).tolist()
    _parts_to_fill(len(sizes), shares)
    if not len(sizes):
        return iter(())
    owners, labels, counts = _cells(groups, classes, len(totals))
    bounds = owners.searchsorted(np.arange(len(sizes) + 1))
    commonest = labels[np.lexsort((counts, owners))[bounds[1:] - 1]]
    # Sizes within a factor of 1.4 count as equal, which leaves the seed a say. Among those, one
    # class follows another, so that evening out the rows also evens out each class.
    order = np.lexsort(
        (
            mix(np.arange(len(sizes)), derive("groups", seed)),
            mix(commonest, derive("classes", seed)),
            -np.frexp(sizes**2)[1],
        )
    )
    # A class of few groups leans toward the largest part, and many such would overfill it. So the
    # count of all rows, which comes last, weighs more the fewer groups each class has.
    squares = np.zeros(len(totals), np.int64)
    np.add.at(squares, labels, counts**2)
    leaning = sum(_ONE * int(square) // n**2 for square, n in zip(squares, totals, strict=True))
    weights = [_ONE // total for total in totals] + [(_ONE // 10 + leaning // 2) // len(groups)]
    scales = {part: int(_ONE / share) for part, share in enumerate(shares) if share}
    held = {part: [0] * len(weights) for part in scales}
    part_of, empty = np.empty(len(sizes), np.min_scalar_type(len(shares))), list(scales)
    for done, group in enumerate(map(int, order)):
        own = slice(bounds[group], bounds[group + 1])
        cells = [*zip(labels[own].tolist(), counts[own].tolist(), strict=True)]
        cells.append((-1, int(sizes[group])))
        # Every part that has a share gets a group, however large the others are.
        _, part = min(
            (scales[p] * sum([weights[c] * n * (2 * held[p][c] + n) for c, n in cells]), p)
            for p in (empty if len(empty) == len(sizes) - done else scales)
        )
        for label, count in cells:
            held[part][label] += count
        part_of[group] = part
        if part in empty:
            empty.remove(part)
    return (part_of[block] for block in _in_blocks(groups))


def _cells(groups: Indices, classes: Indices, width: int) -> tuple[Indices, Indices, Indices]:
    """Return the group, the class and the rows of each pair that occurs, in order of group."""
    found = [
        np.unique(some.astype(np.int64) * width + labels, return_counts=True)
        for some, labels in zip(_in_blocks(groups), _in_blocks(classes), strict=True)
    ]
    keys, inverse = np.unique(np.concatenate([keys for keys, _ in found]), return_inverse=True)
    counts = np.zeros(len(keys), np.int64)
    np.add.at(counts, inverse, np.concatenate([counts for _, counts in found]))
    return keys // width, keys % width, counts


def stratified_parts(codes: Indices, shares: Shares, seed: int) -> Iterator[Array]:
    """Order each class by hash, and cut it.

    Rows are counted in buckets, by class and by the top bits of their hash. Most buckets lie wholly
    in one part, so only the rows of those that a cut falls into are sorted.
    """
    sizes, key = _counts(codes), derive("split", seed)
    by_hash = np.argsort(mix(np.arange(len(sizes)), derive("classes", seed)))
    table = np.empty((len(sizes), len(shares)), np.int64)
    table[by_hash] = _apportion(sizes[by_hash].tolist(), shares)
    ends = np.cumsum(table.ravel())
    bits = max((min(_BUCKETS, len(codes)) // max(len(sizes), 1)).bit_length() - 1, 1)

    def buckets_of(positions: Indices) -> Indices:
        top = (mix(positions, key) >> np.uint64(64 - bits)).view(np.int64)
        found: Indices = codes[positions].astype(np.int64) << bits | top
        return found

    def blocks() -> Iterator[Indices]:
        return (np.arange(i, min(i + BLOCK, len(codes))) for i in range(0, len(codes), BLOCK))

    counts = np.zeros(len(sizes) << bits, np.int64)
    for positions in blocks():
        np.add.at(counts, buckets_of(positions), 1)
    starts = bounds_of(counts)
    first = ends.searchsorted(starts[:-1], "right")
    is_cut = first < ends.searchsorted(starts[1:] - 1, "right")
    part_of = (first % len(shares)).astype(np.min_scalar_type(len(shares)))

    parts, undecided = np.empty(len(codes), part_of.dtype), [np.empty(0, np.int64)]
    for positions in blocks():
        buckets = buckets_of(positions)
        parts[positions] = part_of[buckets]
        undecided.append(positions[is_cut[buckets]])
    positions = np.concatenate(undecided)
    positions = positions[np.lexsort((mix(positions, key), codes[positions]))]
    ranks = expand_ranges(starts[:-1][is_cut], counts[is_cut])
    parts[positions] = ends.searchsorted(ranks, "right") % len(shares)
    return _in_blocks(parts)


def _apportion(sizes: list[int], shares: Shares) -> Indices:
    """Share out each class, so that every cell and every part's total is its share, rounded."""
    whole = math.lcm(*(share.denominator for share in shares))
    weights = [int(share * whole) for share in shares]
    parts = range(len(shares))
    table = np.empty((len(sizes), len(shares)), np.int64)
    fractional, raised = np.zeros(table.shape, bool), np.zeros(table.shape, bool)
    owed = [0] * len(shares)  # In units of 1 / whole rows.
    for row, size in enumerate(sizes):
        floors, rests = zip(*(divmod(size * weight, whole) for weight in weights), strict=True)
        table[row], fractional[row] = floors, [rest > 0 for rest in rests]
        owed = [debt + rest for debt, rest in zip(owed, rests, strict=True)]
        neediest = sorted((p for p in parts if rests[p]), key=owed.__getitem__, reverse=True)
        for part in neediest[: size - sum(floors)]:
            raised[row, part] = True
            owed[part] -= whole

    def pass_on(
        giving: Array, taking: Array, debts: list[int], start: int
    ) -> list[tuple[int, ...]]:
        """Find a chain of classes that moves one row from `start` to a part that is owed some."""
        chains: dict[int, list[tuple[int, ...]]] = {start: []}
        queue = [start]
        while debts[giver := queue.pop(0)] <= 0:
            links = giving[:, [giver]] & taking
            for taker in np.flatnonzero(links.any(axis=0)).tolist():
                if taker not in chains:
                    chains[taker] = [*chains[giver], (int(links[:, taker].argmax()), giver, taker)]
                    queue.append(taker)
        return chains[giver]

    # The greedy pass can leave a part a whole row off. A rounding that does not always exists.
    for sign in (1, -1):
        while min(debts := [sign * debt for debt in owed]) <= -whole:
            sides = (raised, fractional & ~raised)[::sign]
            for row, giver, taker in pass_on(sides[0], sides[1], debts, debts.index(min(debts))):
                raised[row, [giver, taker]] ^= True
                owed[giver] += sign * whole
                owed[taker] -= sign * whole
    return table + raised


def pack_parts(blocks: Iterable[Array], rows: int, count: int) -> list[Array]:
    """Return one packed mask for each part."""
    masks = [np.zeros(-(-rows // 8), np.uint8) for _ in range(count)]
    for number, block in enumerate(blocks):
        for part, mask in enumerate(masks):
            packed = np.packbits(block == part, bitorder="little")
            mask[number * BLOCK // 8 :][: len(packed)] = packed
    return masks
