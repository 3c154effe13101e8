"""`SelectKBest` and its kin: univariate scores from the sums of one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, special, stats
from sklearn.feature_selection import chi2, f_classif, f_regression, r_regression

from featurestore._base.rows import Array
from featurestore._compute.apply import first_rows, summed, through, widest_stage
from featurestore._compute.batches import batch_rows, require_finite, scan
from featurestore._compute.data import Data
from featurestore._compute.labels import count_labels, label_array
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore.sklearn._options import Options


def fit_selector(step: Any, before: Sequence[Any], data: Data, options: Options) -> None:
    """Fit a univariate selector. It holds a float64 for each feature and class."""
    data, memory, function = data.only("x", "y"), options.memory, step.score_func
    if "y" not in data:
        raise ArgumentError(f"{type(step).__name__} needs a target. Pass y=.")
    if data.width("y") > 1:
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {data.width('y')} targets in a row, and "
            f"{function.__name__} takes one."
        )
    if not before:
        data.require_numbers("x")
    classes = None
    if function in (f_classif, chi2):
        classes = label_array(count_labels(data, memory, progress=options.progress)[0], data)
    else:
        data.require_numbers("y")
    with scan(data.take(slice(1)), memory) as found:
        target = next(found)["y"][0]
    stored = first_rows(data, memory)
    first = through(before, stored)
    # Sums are taken about the first row, so that a large mean costs no digits.
    shift = None if function is chi2 or sparse.issparse(first) else np.array(first, np.float64)[0]
    size = batch_rows(widest_stage(before, stored), memory)
    label = type(step).__name__ if options.progress else None
    arguments = (before, shift, classes, target, size, memory)
    gram, sums, squares, negative = summed(_sums, data, *arguments, label=label)
    if not (np.isfinite(squares).all() and np.isfinite(gram).all()):
        for role in ("x", "y"):
            if data.empty(role).dtype.kind == "f":
                require_finite(data, role, memory)
        raise SchemaError(f"{data.where}: {label or 'the selector'} got NaN or infinite features.")
    if function is chi2 and negative:
        raise SchemaError(
            f"{data.where}: chi2 takes non-negative features, but {negative:,} values are "
            "negative. Use f_classif, or put a MinMaxScaler before it."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = _SCORES[function](gram, sums, squares)
    # The selector's own `fit` checks its parameters, and sets every attribute.
    step.score_func = lambda x, y: scores
    try:
        step.fit(first, np.zeros(first.shape[0]))
    finally:
        step.score_func = function


def _sums(
    data: Data,
    before: Sequence[Any],
    shift: Array | None,
    classes: Array | None,
    target: Any,
    size: int,
    memory: int,
    label: str | None = None,
) -> tuple[Any, ...]:
    """Return T'T, T'X, each feature's sum of squares, and how many values are negative.

    T has a column for each class, and only its diagonal is kept. Or it is ones beside the targets.
    """
    gram: Any = 0
    sums: Any = 0
    squares: Any = 0
    negative = 0
    with scan(data, memory, size=size, label=label) as batches, np.errstate(all="ignore"):
        for batch in batches:
            x, y = through(before, batch["x"]), batch["y"]
            x = (sparse.csr_array if sparse.issparse(x) else np.array)(x, dtype=np.float64)
            negative += int((x < 0).sum())
            if shift is not None:
                x -= shift
            if classes is None:
                left = np.stack([np.ones(len(y)), y.astype(np.float64) - float(target)])
                gram += left @ left.T
            else:
                places = (classes.searchsorted(y), np.arange(len(y)))
                left = sparse.csr_array((np.ones(len(y)), places), shape=(len(classes), len(y)))
                gram += left.sum(1)
            product = left @ x
            sums += product.toarray() if sparse.issparse(product) else product
            squares += (x * x).sum(0)
    return gram, sums, squares, negative


def _anova(counts: Array, sums: Array, squares: Array) -> tuple[Array, Array]:
    rows, groups = counts.sum(), len(counts)
    explained = np.einsum("cf,cf,c->f", sums, sums, 1 / counts)
    between = np.maximum(explained - sums.sum(0) ** 2 / rows, 0) / (groups - 1)
    within = np.maximum(squares - explained, 0) / (rows - groups)
    if (constant := np.flatnonzero((within == 0) & (between == 0))).size:
        warn(f"Features {constant} are constant.")
    return between / within, special.fdtrc(groups - 1, rows - groups, between / within)


def _chi_squared(counts: Array, sums: Array, squares: Array) -> tuple[Array, Array]:
    expected = np.outer(counts / counts.sum(), sums.sum(0))
    scores = ((sums - expected) ** 2 / expected).sum(0)
    return scores, special.chdtrc(len(counts) - 1, scores)


def _correlation(gram: Array, sums: Array, squares: Array) -> Array:
    (rows, total), (_, total_squares) = gram
    spread = (squares - sums[0] ** 2 / rows) * (total_squares - total**2 / rows)
    found = (sums[1] - sums[0] * total / rows) / np.sqrt(spread)
    return np.where(np.isfinite(found), found, 0).clip(-1, 1)


def _regression(gram: Array, sums: Array, squares: Array) -> tuple[Array, Array]:
    explained, freedom = _correlation(gram, sums, squares) ** 2, gram[0, 0] - 2
    scores = explained / (1 - explained) * freedom
    return np.nan_to_num(scores), np.nan_to_num(stats.f.sf(scores, 1, freedom), nan=1)


_SCORES: dict[Any, Any] = {
    f_classif: _anova,
    chi2: _chi_squared,
    f_regression: _regression,
    r_regression: _correlation,
}
