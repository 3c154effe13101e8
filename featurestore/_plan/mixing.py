"""Whether a shuffled window is a fair sample of the classes.

A window is made of runs of stored rows. If those are sorted by class, and there are more classes
than runs, each window dwells on a few classes, and SGD forgets the others.
"""

import math
from collections.abc import Iterable

import numpy as np

from featurestore._base.rows import Array

# The ratio that is allowed between a window's collision probability and a full shuffle's.
_TOLERANCE = 1.5
_STANDARD_ERRORS = 5
# Enough to tell how often two rows share one of 20,000 classes.
SAMPLE_ROWS = 2048
# Each sampled row may cost a read. This many are enough to clear a shuffle of up to 100 classes.
FIRST_SAMPLE_ROWS = 256

REMEDY = (
    "Write a shuffled copy once, with fst.write(new_path, store, shuffle=True), and train on that. "
    "More memory may not help."
)


def is_unmixed(window: Iterable[int], whole: Iterable[int]) -> bool:
    """Compare the rows in each class of a window with those of all the data, or samples of them."""
    some, every = (np.fromiter(counts, np.float64) for counts in (window, whole))
    rows = min(some.sum(), every.sum())
    if rows < 30:
        return False
    limit = _TOLERANCE * _collision(every, 2) + _STANDARD_ERRORS * _standard_error(every, rows)
    return _collision(some, 2) > limit


def is_clearly_mixed(window: Iterable[int], whole: Iterable[int]) -> bool:
    """Whether larger samples than these are most unlikely to be found unmixed."""
    some, every = (np.fromiter(counts, np.float64) for counts in (window, whole))
    if min(some.sum(), every.sum()) < 30:
        return False
    most = _collision(some, 2) + 3 * _standard_error(some, some.sum())
    return most < _TOLERANCE * (_collision(every, 2) - 3 * _standard_error(every, every.sum()))


def _standard_error(counts: Array, rows: float) -> float:
    """Return the standard error of the collision probability, in a sample of this many rows."""
    pair, triple = _collision(counts, 2), _collision(counts, 3)
    # The variance of a U-statistic, with a floor so that a few pairs by chance do not count.
    return math.sqrt(4 * max(triple - pair**2, 0) / rows + (2 * pair + 8 / rows**2) / rows**2)


def _collision(counts: Array, rows: int) -> float:
    """Return the collision probability: that this many distinct rows all have one class."""
    chances = [np.maximum(counts - taken, 0) / (counts.sum() - taken) for taken in range(rows)]
    return float(np.prod(chances, axis=0).sum())
