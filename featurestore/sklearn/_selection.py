"""`SelectKBest` and its kin: univariate scores from the moments of one pass."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse, special, stats
from sklearn.feature_selection import chi2, f_classif, f_regression, r_regression

from featurestore._base.rows import Array
from featurestore._compute.apply import first_rows, widest_stage
from featurestore._compute.batches import batch_rows, through
from featurestore._compute.data import Block, Data
from featurestore._compute.labels import count_classes
from featurestore._compute.moments import Moments, Sums, require_finite_moments, sum_pass
from featurestore._errors import ArgumentError, SchemaError
from featurestore._read.labels import encode_labels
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
        classes = count_classes(data, memory, progress=options.progress)[0].values
    else:
        data.require_numbers("y")
    stored = first_rows(data, memory)
    first = through(before, stored)
    work = functools.partial(_sums, before, first.shape[1], classes)
    size = batch_rows(widest_stage(before, stored), memory)
    label = type(step).__name__ if options.progress else None
    moments, target, negative = sum_pass(data, work, memory, label, size)
    require_finite_moments(moments, data, memory)
    if function is chi2 and negative:
        raise SchemaError(
            f"{data.where}: chi2 takes non-negative features, but {negative:,} values are "
            "negative. Use f_classif, or put a MinMaxScaler before it."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = _SCORES[function](moments, target)
    # The selector's own `fit` checks its parameters, and sets every attribute.
    step.score_func = lambda x, y: scores
    try:
        step.fit(first, np.zeros(first.shape[0]))
    finally:
        step.score_func = function


def _sums(
    before: Sequence[Any], width: int, classes: Array | None, batches: Iterator[Block]
) -> list[Any]:
    """Return the features' moments, a quantity target's own, and how many values are negative.

    Classes are one-hot targets, so `cross` has each class's sum of deviations from the mean.
    """
    sums, target, negative = Sums(width, 1 if classes is None else len(classes)), Sums(1), 0
    for batch in batches:
        x, y = through(before, batch["x"]), batch["y"]
        x = x if sparse.issparse(x) else np.asarray(x, np.float64)
        negative += int((x < 0).sum())
        if classes is None:
            target.add(y[:, None])
            sums.add(x, y=y[:, None])
        else:
            ones = np.ones(len(y)), (np.arange(len(y)), encode_labels(y, classes))
            sums.add(x, y=sparse.csr_array(ones, shape=(len(y), len(classes))))
    return [sums.finish(), target.finish(), negative]


def _between_classes(moments: Moments) -> Array:
    """Return each feature's sum of squares between the classes."""
    sizes = moments.target_mean * moments.weight
    return np.asarray(np.einsum("fc,fc,c->f", moments.cross, moments.cross, 1 / sizes))


def _anova(moments: Moments, _: Moments) -> tuple[Array, Array]:
    between, classes = _between_classes(moments), len(moments.target_mean)
    within = np.maximum(moments.scatter - between, 0) / (moments.weight - classes)
    scores = between / (classes - 1) / within
    return scores, special.fdtrc(classes - 1, moments.weight - classes, scores)


def _chi_squared(moments: Moments, _: Moments) -> tuple[Array, Array]:
    # A class's expected sum is its size times the mean, and `cross` is the observed one less that.
    scores = _between_classes(moments) / moments.mean
    return scores, special.chdtrc(len(moments.target_mean) - 1, scores)


def _correlation(moments: Moments, target: Moments) -> Array:
    pearson = moments.cross[:, 0] / np.sqrt(moments.scatter * target.scatter)
    return np.where(np.isfinite(pearson), pearson, 0).clip(-1, 1)


def _regression(moments: Moments, target: Moments) -> tuple[Array, Array]:
    explained, freedom = _correlation(moments, target) ** 2, moments.weight - 2
    scores = explained / (1 - explained) * freedom
    return np.nan_to_num(scores), np.nan_to_num(stats.f.sf(scores, 1, freedom), nan=1)


_SCORES: dict[Any, Any] = {
    f_classif: _anova,
    chi2: _chi_squared,
    f_regression: _regression,
    r_regression: _correlation,
}
