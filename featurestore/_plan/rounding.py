"""Controlled rounding: rows of each class for each part, with every cell and total within a row."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._plan.hashing import hash_text

Shares: TypeAlias = Sequence[Fraction]


def round_evenly(sizes: list[int], shares: Shares) -> Indices:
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


def round_at_random(sizes: list[int], shares: Shares, seed: str) -> list[list[int]]:
    """As `round_evenly`, but each cell is its share on average, however small the classes are.

    This is Cox's unbiased rounding. Each step moves a fraction of a row around a cycle of cells
    that are not whole, one way or the other, until one of them is. No total changes.
    """
    whole = math.lcm(*(share.denominator for share in shares))
    weights = [int(share * whole) for share in shares]
    # In units of 1 / whole rows. A last line makes each part's total whole.
    table = [[size * weight for weight in weights] for size in sizes]
    table.append([-sum(sizes) * weight % whole for weight in weights])
    # The lines and the parts, which are negative, as a graph of the cells that are not whole.
    edges: dict[int, dict[int, None]] = {}
    for line, part in itertools.product(range(len(table)), range(len(shares))):
        if table[line][part] % whole:
            edges.setdefault(line, {})[~part] = edges.setdefault(~part, {})[line] = None
    for step in itertools.count():
        if not edges:
            break
        path = [len(table), next(reversed(edges))]
        while (node := next(n for n in reversed(edges[path[-1]]) if n != path[-2])) not in path:
            path.append(node)
        cycle = itertools.pairwise([*path[path.index(node) :], node])
        cells = [(max(a, b), ~min(a, b), 1 if a > b else -1) for a, b in cycle]
        up = min(-sign * table[line][part] % whole for line, part, sign in cells)
        down = min(sign * table[line][part] % whole for line, part, sign in cells)
        change = up if hash_text(f"{seed}/{step}") * (up + down) < down << 64 else -down
        for line, part, sign in cells:
            table[line][part] += sign * change
            for a, b in () if table[line][part] % whole else ((line, ~part), (~part, line)):
                del edges[a][b]
                if not edges[a]:
                    del edges[a]
    return [[cell // whole for cell in line] for line in table[:-1]]
