"""How short a shuffle's runs must be, for each window to be a fair sample of the labels.

A window is made of runs of stored rows. If those are sorted by class, and there are more classes
than runs, each window dwells on a few classes, and SGD forgets the others. The measure of that is
the window's deficit: the entropy of the labels of as many random rows, less that of its own.

No sample here depends on a seed or an epoch, so every rank and every run gets the same answer.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from featurestore._base.rows import Array, Indices, expand_ranges
from featurestore._plan.hashing import derive, mix, permute
from featurestore._plan.plan import Plan

# Returns a number for each of some positions, which is equal for rows of the same class.
Labels: TypeAlias = Callable[[Indices], Array]

# In nats. A deficit of 0.1 costs one epoch of SGD about 0.005 of accuracy.
TOLERANCE = 0.05
_KEY = derive("mixing")
# The first look is at this many groups of neighbouring rows. Each group may cost a read.
_GROUPS, _GROUP_ROWS = 64, 32
# A deficit is the mean of enough windows to hold this many rows and runs. Large ones are sampled.
_LEAST_SAMPLE_ROWS, _LEAST_SAMPLE_RUNS, _MOST_SAMPLE_WINDOWS = 1 << 13, 128, 32
_MOST_SAMPLE_ROWS = 1 << 17
_LEAST_STAGE_RUNS = 256
# A regression target's classes are this many quantiles.
_QUANTILES = 16


def neighbors(rows: int) -> Indices:
    """Return groups of consecutive indices from all over a range, a group in each row."""
    groups = min(_GROUPS, max(rows // _GROUP_ROWS, 1))
    stride = rows // groups
    size = min(_GROUP_ROWS, stride)
    shifts = mix(np.arange(groups), _KEY) % np.uint64(stride - size + 1)
    starts = np.arange(groups) * stride + shifts.astype(np.int64)
    return expand_ranges(starts, np.full(groups, size)).reshape(groups, size)


def random_rows(rows: int, count: int, number: int = 0) -> Indices:
    """Return `count` of `range(rows)` in ascending order, or all. Each `number` gives others."""
    if count >= rows:
        return np.arange(rows)
    return np.sort(permute(np.arange(count), rows, derive(_KEY, number)))


def quantile_edges(sample: Array) -> Array:
    return np.sort(sample, axis=None)[np.arange(1, _QUANTILES) * sample.size // _QUANTILES]


def is_clustered(groups: Array) -> bool:
    """Whether two rows of a group share a class more often than chance explains."""
    codes = np.unique(groups, return_inverse=True)[1].reshape(groups.shape)
    size, within = groups.shape[1], codes + np.arange(len(groups))[:, None] * groups.size
    expected = _equal_pairs(codes) * (size - 1) / max(groups.size - 1, 1)
    return bool(_equal_pairs(within) > expected + 4 * math.sqrt(expected))


class Yardstick:
    """Measures the deficit of one label in windows, which are given as positions among `rows`."""

    def __init__(self, labels: Labels, rows: int) -> None:
        self._labels, self._rows = labels, rows
        self._random_entropy: dict[tuple[int, ...], float] = {}

    def deficit(self, windows: Iterable[Indices]) -> float:
        samples = [window[random_rows(len(window), _MOST_SAMPLE_ROWS)] for window in windows]
        if (sizes := tuple(map(len, samples))) not in self._random_entropy:
            fair = [random_rows(self._rows, size, number) for number, size in enumerate(sizes, 1)]
            self._random_entropy[sizes] = self._entropy(fair)
        return self._random_entropy[sizes] - self._entropy(samples)

    def _entropy(self, samples: Sequence[Indices]) -> float:
        """Return the mean entropy of the samples, which are read together."""
        cuts, total = np.cumsum([len(sample) for sample in samples])[:-1], 0.0
        for classes in np.split(self._labels(np.concatenate(samples)), cuts):
            shares = np.unique(classes, return_counts=True)[1] / len(classes)
            total -= float((shares * np.log(shares)).sum())
        return total / len(samples)


def windows_to_sample(rows: int, windows: int, run_rows: int) -> int:
    least = max(_LEAST_SAMPLE_ROWS, _LEAST_SAMPLE_RUNS * run_rows)
    return min(math.ceil(least * windows / rows), windows, _MOST_SAMPLE_WINDOWS)


def shortened(plan: Plan, labels: Sequence[Yardstick]) -> tuple[int, int]:
    """Return the `short_run` and `stages` of the longest runs that are fair to all the labels."""
    trial, run = replace(plan, order=replace(plan.order, seed=0, epoch=0)), plan.usual_run
    bounds = plan.equal_bounds[: windows_to_sample(plan.rows, plan.windows, run) + 1]
    for label in labels:
        while run > 1:
            dealt = itertools.starmap(trial.deal.indices, itertools.pairwise(bounds.tolist()))
            if (deficit := label.deficit(map(plan.stored_order.positions, dealt))) <= TOLERANCE:
                break
            # Halving the runs gains one bit at most.
            halvings = max(int(deficit / math.log(2)), 1)
            run = 1 << max((run - 1).bit_length() - halvings, 0)
            stages = (trial.stages or _stages(trial, labels)) if run < plan.span_rows else 0
            trial = replace(trial, short_run=run, stages=stages)
    return trial.short_run, trial.stages


def _stages(plan: Plan, labels: Sequence[Yardstick]) -> int:
    """Return the most stages that are each a fair sample, as more stages need less of the disk."""
    stages = min(plan.windows, plan.rows // (_LEAST_STAGE_RUNS * plan.span_rows))
    while stages > 1:
        deal = replace(plan, stages=stages).staged
        starts, lengths = deal.long_runs.runs(0, int(deal.stage_bounds[1]))
        # A stage has too many rows to list, so each of its runs stands for itself with a few.
        steps = (np.arange(_GROUP_ROWS) + 0.5) / _GROUP_ROWS
        indices = (starts[:, None] + lengths[:, None] * steps)[lengths > 0].astype(np.int64)
        sample = plan.stored_order.positions(np.unique(indices))
        if all(label.deficit([sample]) <= TOLERANCE / 2 for label in labels):
            return stages
        stages //= 2
    return 1


def _equal_pairs(codes: Array) -> float:
    counts = np.unique(codes, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / 2)
