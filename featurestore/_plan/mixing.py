"""Whether a shuffled window is a fair sample of the classes.

A window is made of runs of stored rows. If those are sorted by class, and there are more classes
than runs, each window dwells on a few classes, and SGD forgets the others.
"""

import math
from collections.abc import Iterable

import numpy as np

from featurestore._base.rows import Array

# How much likelier than in a full shuffle two rows of a window may be to share a class.
_TOLERANCE = 1.5
_STANDARD_ERRORS = 5
# Enough to tell how often two rows share one of 20,000 classes.
SAMPLE_ROWS = 2048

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
    expected, triple = _agreement(every, 2), _agreement(every, 3)
    # The variance of a U-statistic, with a floor so that a few pairs by chance do not count.
    variance = 4 * max(triple - expected**2, 0) / rows + (2 * expected + 8 / rows**2) / rows**2
    return _agreement(some, 2) > _TOLERANCE * expected + _STANDARD_ERRORS * math.sqrt(variance)


def _agreement(counts: Array, rows: int) -> float:
    """Return the chance that this many distinct rows all have one class."""
    chances = [np.maximum(counts - taken, 0) / (counts.sum() - taken) for taken in range(rows)]
    return float(np.prod(chances, axis=0).sum())
