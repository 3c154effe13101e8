"""Which part of a split each row belongs to.

Membership is a promise: it is the same in every release, so it rests on our own hash and on exact
arithmetic. Each generation is split by itself, so that later rows move no earlier one. Functions
yield part numbers for consecutive positions, a block at a time.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._errors import ArgumentError
from featurestore._plan.hashing import derive, hash_text, mix
from featurestore._plan.rounding import Shares, round_at_random, round_evenly
from featurestore._plan.rowset import BLOCK

Seed = int | str

# This many hashes stay in the CPU's cache, and are too few for malloc to map fresh pages.
_CACHED_ROWS = 16_000
_BUCKET_SHIFT = np.uint64(48)
# A stratified split counts rows in about this many buckets, over all classes.
_BUCKETS = 1 << 20
# The keys of about this many rows are checked against chance.
_SAMPLED_ROWS = 1 << 16
_HALF = Fraction(1, 2)


class Cohort(NamedTuple):
    """The rows that a view has of one generation. `ids` gives those of a range of them."""

    rows: int
    ids: Callable[[int, int], Array] = np.arange
    first_id: int = 0

    def hashes(self, key: np.uint64) -> Iterator[Array]:
        for start in range(0, self.rows, _CACHED_ROWS):
            yield mix(self.ids(start, min(start + _CACHED_ROWS, self.rows)), key)

    def rounding(self, seed: Seed) -> Fraction:
        """Return what is added to a cut before it is rounded down.

        After the first generation it is random, so that generations of one row fall at random.
        """
        if not self.first_id:
            return _HALF
        return Fraction(int(derive("rounding", seed, self.first_id)), 2**64)


def check_shares(values: Any, rows: int) -> tuple[Shares, bool]:
    """Return fractions that sum to exactly one, and whether they were given as row counts."""
    parts = list(values) if isinstance(values, Iterable) else []
    if parts and all(isinstance(p, numbers.Real) and 0 <= float(p) < math.inf for p in parts):
        shares = [Fraction(float(part)).limit_denominator(10**9) for part in parts]
        total = sum(shares)
        counts = total == rows > 0 and all(share.denominator == 1 for share in shares)
        if counts or math.isclose(total, 1, abs_tol=1e-6):
            return [share / total for share in shares], counts and rows > 1
    raise ArgumentError(
        "split needs fractions that sum to 1, such as [0.8, 0.1, 0.1], or row counts that sum to "
        f"{rows:,}; got {values!r:.200}."
    )


def cuts_of(shares: Shares, total: int, rounding: Fraction = _HALF) -> list[int]:
    """Return where each part but the last ends."""
    return [math.floor(share * total + rounding) for share in itertools.accumulate(shares[:-1])]


def in_blocks(parts: Array) -> Iterator[Array]:
    return (parts[start : start + BLOCK] for start in range(0, len(parts), BLOCK))


def tally(codes: Indices, repeats: Indices | None = None) -> tuple[Indices, Indices]:
    """Return the codes that occur, and the rows of each. A code may stand for `repeats` rows."""
    if len(codes) <= BLOCK or repeats is not None:
        distinct, inverse = np.unique(codes, return_inverse=True)
        return distinct, np.bincount(inverse, repeats).astype(np.int64)
    # `np.bincount` would first widen all the codes to eight bytes.
    counts = np.zeros(int(codes.max()) + 1, np.int64)
    for block in in_blocks(codes):
        np.add.at(counts, block, 1)
    return np.flatnonzero(counts), counts[counts > 0]


def random_parts(
    cohort: Cohort, shares: Shares, seed: Seed, whole: tuple[Cohort, Cohort] | None = None
) -> Iterator[Array]:
    """Order the ids by their hash, and cut. No array as long as the view is made.

    If the generation has lost rows, `whole` is all that it had and all that it has. Deleted ids
    keep their ranks, so its cuts drift from the shares. A view takes on that drift in proportion to
    its size: all of the rows are cut as they were before, and a few of them at the shares.
    """
    key, rounding = derive("split", seed), cohort.rounding(seed)
    cuts = np.array(cuts_of(shares, cohort.rows, rounding), np.int64)
    if whole is not None:
        born, live = whole
        thresholds = _select(born, key, np.array(cuts_of(shares, born.rows, rounding), np.int64))
        parts = (_count_reached(block, thresholds) for block in live.hashes(key))
        kept = np.cumsum(sum(np.bincount(block, minlength=len(shares)) for block in parts))[:-1]
        drift = (kept - cuts_of(shares, live.rows, rounding)) * min(cohort.rows / live.rows, 1)
        cuts = np.maximum.accumulate(np.maximum(cuts + np.rint(drift).astype(np.int64), 0))
    thresholds = _select(cohort, key, cuts)
    return (_count_reached(block, thresholds) for block in cohort.hashes(key))


def _select(cohort: Cohort, key: np.uint64, ranks: Indices) -> Array:
    """Return the hashes of these ranks, as far as there are such.

    Among many, the top 16 bits of each are found by counting, and the rest by sorting the few
    hashes that share those bits.
    """
    ranks, none = ranks[ranks < cohort.rows], np.empty(0, np.uint64)
    if cohort.rows <= BLOCK:
        return np.sort(np.concatenate([none, *cohort.hashes(key)]))[ranks]
    counts = np.zeros(1 << 16, np.int64)
    for block in cohort.hashes(key):
        np.add.at(counts, (block >> _BUCKET_SHIFT).view(np.int64), 1)
    buckets = np.cumsum(counts).searchsorted(ranks, "right")
    wanted = np.zeros(len(counts), bool)
    wanted[buckets] = True
    near = [block[wanted[(block >> _BUCKET_SHIFT).view(np.int64)]] for block in cohort.hashes(key)]
    skipped = np.cumsum(counts * ~wanted)[buckets]
    hashes: Array = np.sort(np.concatenate([none, *near]))[ranks - skipped]
    return hashes


def _count_reached(hashes: Array, thresholds: Array) -> Array:
    if len(thresholds) > 32:
        return thresholds.searchsorted(hashes, "right")
    parts = np.zeros(len(hashes), np.uint8)
    for threshold in thresholds:
        parts += hashes >= threshold
    return parts


def as_integers(values: Array) -> Array:
    """Return an integer to hash for each value, which no other value has a say in."""
    if values.dtype == object:
        return np.fromiter(map(hash_text, values), np.uint64, len(values))
    if values.dtype.kind in "fc":
        values = (values.real.astype(np.float64) + 0.0).view(np.int64)
    return values.view(np.int64) if values.dtype.kind in "mM" else values


def keyed_parts(keys: Iterable[Array], rows: int, shares: Shares, seed: Seed) -> Iterator[Array]:
    """Assign by a hash of each key alone, so that a row's part never depends on other rows."""
    key = derive("key", seed)
    thresholds = np.array([cut for cut in cuts_of(shares, 2**64) if cut < 2**64], np.uint64)
    sample = [np.empty(0, np.uint64)]
    for block in keys:
        hashes = mix(as_integers(block), key)
        sample.append(hashes[:: max(rows // _SAMPLED_ROWS, 1)].copy())
        yield _count_reached(hashes, thresholds)
    distinct = np.unique(np.concatenate(sample))
    counts = np.bincount(_count_reached(distinct, thresholds), minlength=len(shares))
    if _is_beyond_chance(counts, shares):
        raise ArgumentError(
            f"The keys fall into the parts as {counts.tolist()}, which chance cannot explain. They "
            "were probably chosen by an earlier split with this key and seed. Pass another seed."
        )


def _is_beyond_chance(counts: Indices, shares: Shares) -> bool:
    """By the Chernoff bound, fair counts are this far from a share less than once in a billion."""
    total = int(counts.sum())
    for count, share in zip(counts.tolist(), shares, strict=True):
        sides = (count, share), (total - count, 1 - share)
        if sum(n * math.log(n / (total * p)) for n, p in sides if n) > 22:
            return True
    return False


def stratified_parts(
    codes: Indices, shares: Shares, seed: Seed, cohort: Cohort | None = None
) -> Iterator[Array]:
    """Order each class by hash, and cut it.

    Rows are counted in buckets, by class and by the top bits of their hash. Most buckets lie wholly
    in one part, so only the rows of those that a cut falls into are sorted.
    """
    cohort, key = cohort or Cohort(len(codes)), derive("split", seed)
    # Classes go by their rank in this generation, which a class in a later one cannot change.
    classes, sizes = tally(codes)
    table = np.empty((len(sizes), len(shares)), np.int64)
    if cohort.first_id:
        table[:] = round_at_random(sizes.tolist(), shares, f"{seed}/{cohort.first_id}")
    else:
        by_hash = np.argsort(mix(np.arange(len(sizes)), derive("classes", seed)))
        table[by_hash] = round_evenly(sizes[by_hash].tolist(), shares)
    ends = np.cumsum(table.ravel())
    bits = max((min(_BUCKETS, len(codes)) // max(len(sizes), 1)).bit_length() - 1, 1)
    has_gaps = bool(len(classes)) and classes[-1] >= len(classes)

    def blocks() -> Iterator[tuple[int, Array, Indices]]:
        """Yield a position, and the hashes and the buckets of the rows from there on."""
        for start, hashes in zip(itertools.count(0, _CACHED_ROWS), cohort.hashes(key)):
            some = codes[start : start + len(hashes)]
            ranks = classes.searchsorted(some) if has_gaps else some.astype(np.int64)
            yield start, hashes, ranks << bits | (hashes >> np.uint64(64 - bits)).view(np.int64)

    counts = np.zeros(len(sizes) << bits, np.int64)
    for _, _, buckets in blocks():
        np.add.at(counts, buckets, 1)
    starts = bounds_of(counts)
    first = ends.searchsorted(starts[:-1], "right")
    is_cut = first < ends.searchsorted(starts[1:] - 1, "right")
    part_of = (first % len(shares)).astype(np.min_scalar_type(len(shares)))

    parts = np.empty(len(codes), part_of.dtype)
    undecided = [(np.empty(0, np.int64), np.empty(0, np.uint64))]
    for start, hashes, buckets in blocks():
        parts[start : start + len(buckets)] = part_of[buckets]
        places = np.flatnonzero(is_cut[buckets])
        undecided.append((start + places, hashes[places]))
    positions, hashes = map(np.concatenate, zip(*undecided, strict=True))
    positions = positions[np.lexsort((hashes, codes[positions]))]
    ranks = expand_ranges(starts[:-1][is_cut], counts[is_cut])
    parts[positions] = ends.searchsorted(ranks, "right") % len(shares)
    return in_blocks(parts)


def pack_parts(blocks: Iterable[Array], rows: int, count: int) -> list[Array]:
    """Return one packed mask for each part."""
    masks, done = [np.zeros(-(-rows // 8), np.uint8) for _ in range(count)], 0
    for block in blocks:
        whole = block
        if done % 8:
            # Filled out to the byte's start, with a part that does not exist.
            whole = np.concatenate([np.full(done % 8, count, np.min_scalar_type(count)), block])
        for part, mask in enumerate(masks):
            packed = np.packbits(whole == part, bitorder="little")
            mask[done // 8 : done // 8 + len(packed)] |= packed
        done += len(block)
    return masks
