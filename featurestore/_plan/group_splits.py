"""Splits that keep groups together. A group belongs to the generation of its first row.

Only its rows in that generation count toward its size, so that later rows move no group.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._errors import ArgumentError
from featurestore._plan.hashing import derive, mix
from featurestore._plan.rounding import Shares
from featurestore._plan.splits import Cohort, Seed, as_integers, cuts_of, in_blocks, tally

# Stands for 1 in fixed-point arithmetic, which gives the same result on every machine.
_ONE = 1 << 64


def grouped_parts(
    values: Array,
    codes: Indices,
    cohorts: Sequence[Cohort],
    shares: Shares,
    seed: Seed,
    repeats: Indices | None = None,
) -> Iterator[Array]:
    """Order the groups by a hash of their values, and cut between them as the shares say.

    With `repeats`, each code stands for that many rows.
    """
    hashes = mix(as_integers(values), derive("groups", seed))
    part_of = np.full(len(values), len(shares), np.min_scalar_type(len(shares)))
    for rows, cohort in _generations(codes, len(values), cohorts, shares):
        groups, sizes = tally(codes[rows], None if repeats is None else repeats[rows])
        order = np.argsort(hashes[groups], kind="stable")
        order = order[part_of[groups[order]] == len(shares)]
        groups, sizes = groups[order], sizes[order]
        ends = bounds_of(sizes)
        if rows.start:
            # A group that a cut falls into goes to each side as often as it has rows there.
            cuts = [float(share * int(ends[-1])) for share in itertools.accumulate(shares[:-1])]
            points = ends[:-1] + float(cohort.rounding(seed)) * sizes
            part_of[groups] = np.searchsorted(cuts, points, "right")
            continue
        done, needed = 0, sum(share > 0 for share in shares)
        for part, target in enumerate([*cuts_of(shares, int(ends[-1])), ends[-1]]):
            if shares[part]:
                needed -= 1
                nearest = int(np.abs(ends - target).argmin())
                # Every part that has a share gets a group, however large the others are.
                stop = min(max(nearest, done + 1), len(sizes) - needed)
                part_of[groups[done:stop]] = part
                done = stop
    return (part_of[block] for block in in_blocks(codes))


def _generations(
    codes: Indices, groups: int, cohorts: Sequence[Cohort], shares: Shares
) -> Iterator[tuple[slice, Cohort]]:
    """Yield each generation's positions. The first are joined until each part can get a group."""
    needed = sum(share > 0 for share in shares)
    if 0 < groups < needed:
        raise ArgumentError(
            f"There are only {groups} groups, too few for {needed} parts. Ask for fewer parts."
        )
    start, stop, early = 0, 0, set[int]()
    for cohort in filter(lambda cohort: cohort.rows, cohorts):
        stop += cohort.rows
        if len(early) < needed and stop < len(codes):
            early.update(tally(codes[stop - cohort.rows : stop])[0][:needed].tolist())
            if len(early) < needed:
                continue
        yield slice(start, stop), cohort
        start = stop


def stratified_group_parts(
    classes: Indices, groups: Indices, cohorts: Sequence[Cohort], shares: Shares, seed: Seed
) -> Iterator[Array]:
    """Give each group in turn to the part where it adds least to a chi-squared distance.

    That is the distance of the parts' counts from their shares: of each class, and of all rows.
    Large groups go first, so that small ones can even out what they leave.
    """
    width, count = int(classes.max(initial=-1)) + 1, int(groups.max(initial=-1)) + 1
    part_of = np.full(count, len(shares), np.min_scalar_type(len(shares)))
    scales = {part: int(_ONE / share) for part, share in enumerate(shares) if share}
    # The rows of each class so far: in each part, and in all. Class -1 stands for all of them.
    held = {part: collections.defaultdict[int, int](int) for part in scales}
    totals, squares, empty = np.zeros(width + 1, np.int64), np.zeros(width, np.int64), list(scales)
    for rows, _ in _generations(groups, count, cohorts, shares):
        cells = _cells(groups[rows], classes[rows], width)
        owners, labels, counts = (own[part_of[cells[0]] == len(shares)] for own in cells)
        if not len(owners):
            continue
        # Groups and classes are hashed by their ranks here, which a later generation cannot change.
        new, firsts = np.unique(owners, return_index=True)
        present, ranks = np.unique(labels, return_inverse=True)
        bounds, sizes = np.append(firsts, len(owners)), np.add.reduceat(counts, firsts)
        commonest = ranks[np.lexsort((counts, owners))[bounds[1:] - 1]]
        # Sizes within a factor of 1.4 count as equal, which leaves the seed a say. Among those, one
        # class follows another, so that evening out the rows also evens out each class.
        order = np.lexsort(
            (
                mix(np.arange(len(new)), derive("groups", seed)),
                mix(commonest, derive("classes", seed)),
                -np.frexp(sizes**2)[1],
            )
        )
        np.add.at(totals, labels, counts)
        np.add.at(squares, labels, counts**2)
        totals[-1] += sizes.sum()
        # A class of few groups leans toward the largest part, and many such would overfill it. So
        # the count of all rows weighs more the fewer groups each class has.
        leaning = sum(_ONE * int(squares[c]) // int(totals[c]) ** 2 for c in present)
        weights = {c: _ONE // int(totals[c]) for c in present.tolist()}
        weights[-1] = (_ONE // 10 + leaning // 2) // int(totals[-1])
        for done, group in enumerate(map(int, order)):
            own = slice(bounds[group], bounds[group + 1])
            pairs = [*zip(labels[own].tolist(), counts[own].tolist(), strict=True)]
            pairs.append((-1, int(sizes[group])))
            # Every part that has a share gets a group, however large the others are.
            _, part = min(
                (scales[p] * sum([weights[c] * n * (2 * held[p][c] + n) for c, n in pairs]), p)
                for p in (empty if len(empty) == len(new) - done else scales)
            )
            for label, added in pairs:
                held[part][label] += added
            part_of[new[group]] = part
            if part in empty:
                empty.remove(part)
    return (part_of[block] for block in in_blocks(groups))


def _cells(groups: Indices, classes: Indices, width: int) -> tuple[Indices, Indices, Indices]:
    """Return the group, the class and the rows of each pair that occurs, in order of group."""
    blocks = [
        np.unique(some.astype(np.int64) * width + labels, return_counts=True)
        for some, labels in zip(in_blocks(groups), in_blocks(classes), strict=True)
    ]
    keys, inverse = np.unique(np.concatenate([keys for keys, _ in blocks]), return_inverse=True)
    counts = np.zeros(len(keys), np.int64)
    np.add.at(counts, inverse, np.concatenate([counts for _, counts in blocks]))
    return keys // width, keys % width, counts
