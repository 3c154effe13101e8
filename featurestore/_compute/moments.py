"""Weighted means and scatter matrices, for many sets of rows in one pass."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from featurestore._base.rows import Array
from featurestore._compute.batches import require_finite
from featurestore._compute.passes import MATRIX_ROWS, Batch, Features, Passes
from featurestore._errors import SchemaError


@dataclass(frozen=True, eq=False)
class Targets:
    """What a linear model is fitted to: the data's own `y`, or a class number for each row.

    Classes become a column each, of 1 and -1. Two classes ratio one column. Codes with two
    axes are tags, of which a row may have several.
    """

    width: int
    codes: Array | None = None

    def __call__(self, batch: Batch) -> Array:
        if self.codes is None:
            assert batch.y is not None
            return batch.y.reshape(len(batch.y), -1).astype(np.float64)
        return self.signs(self.codes[batch.positions])

    def signs(self, codes: Array) -> Array:
        if codes.ndim == 1:
            codes = codes[:, None] == (np.arange(self.width) if self.width > 1 else 1)
        return np.where(codes, 1.0, -1.0)


@dataclass(frozen=True)
class Moments:
    """Sums of products about the means: of features with features, and with targets.

    `scatter` is the diagonal alone, or a matrix of which only the upper triangle is filled.
    """

    weight: float
    mean: Array
    scatter: Array
    target_mean: Array
    cross: Array

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        gap, target_gap = other.mean - self.mean, other.target_mean - self.target_mean
        between = self.weight * other.weight / weight
        return Moments(
            weight,
            self.mean + gap * (other.weight / weight),
            add_square(self.scatter + other.scatter, between, gap),
            self.target_mean + target_gap * (other.weight / weight),
            self.cross + other.cross + np.outer(between * gap, target_gap),
        )

    def with_weight(self, weight: float) -> "Moments":
        """Return the moments of the same rows, with their weights scaled to this total."""
        ratio = float(weight / self.weight)
        return replace(self, weight=weight, scatter=self.scatter * ratio, cross=self.cross * ratio)

    @property
    def variance(self) -> Array:
        squares = self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()
        return np.asarray(np.maximum(squares, 0) / self.weight)


def add_square(scatter: Array, weight: float, vector: Array) -> Array:
    """Add a vector's weighted square to a scatter. It works in place where it can."""
    if scatter.ndim == 1:
        return np.asarray(scatter + weight * vector**2)
    syr = linalg.get_blas_funcs("syr", [scatter])
    return np.asarray(syr(weight, vector, a=scatter, overwrite_a=True))


@dataclass(frozen=True, eq=False)
class Request:
    """`weights` has a value for each row. `matrix` is the scatter's dtype; None, its diagonal."""

    features: Features
    weights: Array
    targets: Targets | None = None
    matrix: Any = None


def find_moments(
    passes: Passes, requests: Sequence[Request], label: str
) -> dict[Request, Callable[[], Moments]]:
    """Make one pass, and return a function for each request that puts its moments together.

    The training rows of k folds are made of k sets that do not overlap. Each is summed once, so
    that all folds together cost what one fit does.
    """
    groups = defaultdict(list)
    for request in requests:
        groups[request.features, request.targets, request.matrix].append(request)
    summed: list[Request] = []
    members: dict[Request, Array] = {}
    for group in groups.values():
        weights, uses = _disjoint([request.weights for request in group])
        members |= {r: len(summed) + np.flatnonzero(u) for r, u in zip(group, uses, strict=True)}
        summed += [replace(group[0], weights=each) for each in weights]
    width = max(request.features.width for request in requests)
    targets = [request.targets for request in requests if request.targets is not None]
    found = passes.sum(
        functools.partial(_sum, summed),
        label,
        width=width,
        columns=width if any(r.matrix for r in requests) else max([1] + [t.width for t in targets]),
        y=any(each.codes is None for each in targets),
    )
    for moments in found:
        _require_finite(passes, moments)
    return {
        request: functools.partial(functools.reduce, operator.add, [found[n] for n in numbers])
        for request, numbers in members.items()
    }


def _disjoint(weightings: list[Array]) -> tuple[list[Array], Array]:
    """Return weightings to sum, and a row for each given one that marks those it is made of."""
    base = functools.reduce(np.maximum, weightings)
    cells = np.zeros(len(base), np.intp)
    for weights in weightings:
        used = weights > 0
        _, firsts, cells = np.unique(2 * cells + used, return_index=True, return_inverse=True)
        if len(firsts) > len(weightings) + 1 or (weights != base)[used].any():
            return weightings, np.eye(len(weightings), dtype=bool)
    firsts = firsts[base[firsts] > 0]
    uses = np.array([weights[firsts] > 0 for weights in weightings])
    return [base * (cells == cells[first]) for first in firsts], uses


def _sum(requests: list[Request], batches: Iterator[Batch]) -> list[Moments]:
    totals = [
        Sums(r.features.width, r.targets.width if r.targets else 0, r.matrix) for r in requests
    ]
    for batch in batches:
        for request, sums in zip(requests, totals, strict=True):
            weights = request.weights[batch.positions]
            if weights.any():
                used: Any = slice(None) if weights.all() else weights > 0
                y = request.targets(batch)[used] if request.targets else None
                sums.add(request.features(batch.x[used]), weights[used], y)
    return [sums.finish() for sums in totals]


class Sums:
    """Sums over rows less a shift near their mean, so that a large mean costs no digits."""

    def __init__(self, width: int, targets: int, matrix: Any) -> None:
        self._dtype = matrix or np.float64
        self._weight = 0.0
        self._shift, self._sum = np.zeros((2, width))
        self._target_shift, self._target_sum = np.zeros((2, targets))
        self._scatter: Array = np.zeros((width, width) if matrix else width, self._dtype, "F")
        self._cross = np.zeros((width, targets))
        self._pending: list[Array] = []

    def add(self, rows: Array, weights: Array, y: Array | None = None) -> None:
        weights, y = weights.astype(np.float64), np.empty((len(rows), 0)) if y is None else y
        with np.errstate(all="ignore"):  # Values that are not finite are reported after the pass.
            if not self._weight:
                # A median is one of the values, so a constant feature sums to exactly zero.
                self._shift, self._target_shift = _middle(rows, self._dtype), _middle(y, np.float64)
            self._weight += weights.sum()
            rows, y = np.subtract(rows, self._shift, dtype=self._dtype), y - self._target_shift
            self._sum += weights.astype(self._dtype) @ rows
            self._target_sum += weights @ y
            self._cross += rows.T @ (weights[:, None] * y)
            if (weights != 1).any():
                rows *= np.sqrt(weights).astype(self._dtype)[:, None]
            if self._scatter.ndim == 1:
                self._scatter += np.einsum("ij,ij->j", rows, rows)
            else:
                self._pending.append(rows)
                if sum(map(len, self._pending)) >= min(MATRIX_ROWS, len(self._scatter)):
                    self._flush()

    def _flush(self) -> None:
        if self._pending:
            rows = np.concatenate(self._pending) if len(self._pending) > 1 else self._pending[0]
            syrk = linalg.get_blas_funcs("syrk", dtype=self._dtype)
            syrk(1, rows.T, beta=1, c=self._scatter, overwrite_c=True)
            self._pending = []

    def finish(self) -> Moments:
        self._flush()
        mean, target_mean = self._sum / (self._weight or 1), self._target_sum / (self._weight or 1)
        with np.errstate(all="ignore"):
            return Moments(
                self._weight,
                self._shift + mean,
                add_square(self._scatter, -self._weight, mean),
                self._target_shift + target_mean,
                self._cross - np.outer(self._sum, target_mean),
            )


def _middle(rows: Array, dtype: Any) -> Array:
    few = np.sort(rows[:9].astype(dtype), axis=0)
    return np.array(few[len(few) // 2])


def _require_finite(passes: Passes, moments: Moments) -> None:
    data = passes.data
    if not np.isfinite(moments.target_mean).all():
        require_finite(data, "y", passes.memory)
    if moments.weight and not np.isfinite(moments.variance).all():
        if data.empty("x").dtype.kind == "f":
            require_finite(data, "x", passes.memory)
        raise SchemaError(
            f"{data.where}: the features that reach the model are NaN, infinite or too large to "
            "square. Check the steps before it, or scale the values down."
        )
