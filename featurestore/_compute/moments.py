"""Means, variances and scatter matrices that can be merged, and a pass that finds many at once."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy  # Its subpackages load on first use, and `describe` needs none.

from featurestore._base.rows import Array
from featurestore._compute.batches import require_finite
from featurestore._compute.data import Block, Data
from featurestore._compute.passes import MATRIX_ROWS, Batch, Features, Passes, map_partitions
from featurestore._errors import SchemaError


@dataclass(frozen=True, eq=False)
class Targets:
    """What a linear model is fitted to: the data's own `y`, or a class number for each row.

    Classes are coded one-vs-rest, as 1 and -1, and two classes need only one column. Codes with
    two axes are a multilabel indicator matrix.

    `positive` is a class to tell from all others. With it and `class_weights`, which only the
    iterative classifiers follow, many binary problems need no array of their own for the rows.
    """

    width: int
    codes: Array | None = None
    positive: int | None = None
    class_weights: Array | None = None

    def __call__(self, batch: Batch) -> Array:
        if self.codes is None:
            assert batch.y is not None
            return batch.y.reshape(len(batch.y), -1).astype(np.float64)
        return self.signs(self.codes[batch.positions])

    def signs(self, codes: Array) -> Array:
        if codes.ndim == 1:
            codes = codes[:, None] == (np.arange(self.width) if self.width > 1 else 1)
        return np.where(codes, 1.0, -1.0)

    def labelled(self, weights: Array, positions: slice = slice(None)) -> tuple[Array, Array]:
        """Return these rows' class numbers, and their weights times those of their classes."""
        assert self.codes is not None
        codes, weights = self.codes[positions], weights[positions]
        if self.positive is not None:
            codes = (codes == self.positive).view(np.uint8)
        return codes, weights if self.class_weights is None else weights * self.class_weights[codes]

    def totals(self, weights: Array) -> Array:
        """Return the weight of each class."""
        return np.bincount(*self.labelled(weights), max(self.width, 2))

    def one_vs_rest(self) -> list["Targets"]:
        """Return a binary problem for each class. As in liblinear, the rest has no class weight."""
        if self.width == 1:
            return [self]
        each = np.ones(self.width) if self.class_weights is None else self.class_weights
        return [Targets(1, self.codes, n, np.array([1, weight])) for n, weight in enumerate(each)]


@dataclass(frozen=True)
class Moments:
    """Sums of products about the means: of features with features, and with targets.

    `scatter` is the diagonal alone, or a matrix of which only the upper triangle is filled.
    `weight` is a float, or where values may be missing, a count for each feature.
    """

    weight: Any
    mean: Array
    scatter: Array
    target_mean: Array = field(default_factory=lambda: np.empty(0))
    cross: Array = field(default_factory=lambda: np.empty(0))
    target_scatter: Array = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of_columns(cls, values: Array, missing: Array | None) -> "Moments":
        """Return each column's moments without its `missing` values. It overwrites `values`."""
        count = np.full(values.shape[1], len(values))
        if missing is not None:
            count -= missing.sum(0)
            values[missing] = 0
        values -= (mean := values.sum(0) / np.maximum(count, 1))
        if missing is not None:
            values[missing] = 0
        return cls(count, mean, np.einsum("ij,ij->j", values, values))

    def __add__(self, other: "Moments") -> "Moments":
        """Merge two sets of rows, by the pairwise update of Chan, Golub and LeVeque."""
        if not (np.any(self.weight) and np.any(other.weight)):
            return self if np.any(self.weight) else other
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight, weight, 1)
        between, target_mean, cross = self.weight * share, self.target_mean, self.cross
        squares = self.target_scatter
        if len(target_gap := other.target_mean - target_mean):
            squares = squares + other.target_scatter + between * target_gap**2
            target_mean = target_mean + target_gap * share
            cross = cross + other.cross + np.outer(between * gap, target_gap)
        scatter = add_square(self.scatter + other.scatter, between, gap)
        return Moments(weight, self.mean + gap * share, scatter, target_mean, cross, squares)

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
    syr = scipy.linalg.get_blas_funcs("syr", [scatter])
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
    totals = passes.sum(
        functools.partial(_sum, summed),
        label,
        width=width,
        columns=width if any(r.matrix for r in requests) else max([1] + [t.width for t in targets]),
        y=any(each.codes is None for each in targets),
    )
    for moments in totals:
        require_finite_moments(moments, passes.data, passes.memory)
    return {
        request: functools.partial(functools.reduce, operator.add, [totals[n] for n in numbers])
        for request, numbers in members.items()
    }


def _disjoint(weightings: list[Array]) -> tuple[list[Array], Array]:
    """Return weightings to sum, and a row for each given one that marks those it is made of."""
    as_given = weightings, np.eye(len(weightings), dtype=bool)
    if len(weightings) == 1:
        return as_given
    base = functools.reduce(np.maximum, weightings)
    # Rows that the same weightings use are in one cell. `numbers` keeps the cells consecutive.
    cells = np.zeros(len(base), np.min_scalar_type(2 * len(weightings) + 3))
    for weights in weightings:
        used = weights > 0
        cells = 2 * cells + used
        numbers = np.cumsum(np.bincount(cells) > 0)
        if numbers[-1] > len(weightings) + 1 or (weights != base)[used].any():
            return as_given
        cells = (numbers - 1).astype(cells.dtype)[cells]
    firsts = np.array([(cells == cell).argmax() for cell in range(numbers[-1])])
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
    """Accumulates the moments of batches, by the shifted-data algorithm.

    Dense rows are summed less a shift near their mean, so that a large mean costs no digits.
    `matrix` is the dtype of a full scatter matrix. With None only its diagonal is kept, and each
    batch is summed in `dtype`. Sparse rows or targets can have no weights, and no full matrix.
    """

    def __init__(
        self, width: int, targets: int = 0, matrix: Any = None, dtype: Any = np.float64
    ) -> None:
        self._weight = 0.0
        self._shift, self._sum = np.zeros(width, matrix or dtype), np.zeros(width)
        self._target_shift, self._target_sum, self._target_squares = np.zeros((3, targets))
        self._scatter: Array = np.zeros((width, width) if matrix else width, matrix, "F")
        self._cross = np.zeros((width, targets))
        self._pending: list[Array] = []

    @np.errstate(all="ignore")  # Values that are not finite are reported after the pass.
    def add(self, rows: Any, weights: Array | None = None, y: Any = None) -> None:
        rows = self._shifted(rows, self._shift)
        y = self._shifted(np.empty((rows.shape[0], 0)) if y is None else y, self._target_shift)
        weights = None if weights is None else weights.astype(np.float64)
        weighted = y if weights is None else y * weights[:, None]
        self._weight += rows.shape[0] if weights is None else weights.sum()
        self._sum += rows.sum(0) if weights is None else weights.astype(rows.dtype) @ rows
        if y.shape[1]:
            self._target_sum += weighted.sum(0)
            self._target_squares += (weighted * y).sum(0)
            cross = rows.T @ weighted
            self._cross += cross.toarray() if scipy.sparse.issparse(cross) else cross
        if weights is not None and (weights != 1).any():
            rows *= np.sqrt(weights).astype(rows.dtype)[:, None]
        if scipy.sparse.issparse(rows):
            self._scatter += (rows * rows).sum(0)
        elif self._scatter.ndim == 1:
            self._scatter += np.einsum("ij,ij->j", rows, rows)
        else:
            self._pending.append(rows)
            if sum(map(len, self._pending)) >= min(MATRIX_ROWS, len(self._scatter)):
                self._flush()

    def _shifted(self, values: Any, shift: Array) -> Any:
        """Return a copy of values less `shift`, which the first batch sets."""
        if scipy.sparse.issparse(values):
            return scipy.sparse.csr_array(values, dtype=shift.dtype)
        if not self._weight:
            # This median is one of the values, so a constant feature sums to exactly zero.
            first = np.sort(values[:9].astype(shift.dtype), axis=0)
            shift[:] = first[len(first) // 2]
        return np.subtract(values, shift, dtype=shift.dtype)

    def _flush(self) -> None:
        if self._pending:
            rows = np.concatenate(self._pending) if len(self._pending) > 1 else self._pending[0]
            syrk = scipy.linalg.get_blas_funcs("syrk", [self._scatter])
            syrk(1, rows.T, beta=1, c=self._scatter, overwrite_c=True)
            self._pending = []

    @np.errstate(all="ignore")
    def finish(self) -> Moments:
        self._flush()
        mean, target_mean = self._sum / (self._weight or 1), self._target_sum / (self._weight or 1)
        return Moments(
            self._weight,
            self._shift + mean,
            add_square(self._scatter, -self._weight, mean),
            self._target_shift + target_mean,
            self._cross - np.outer(self._sum, target_mean),
            self._target_squares - self._target_sum * target_mean,
        )


def sum_pass(
    data: Data,
    work: Callable[[Iterator[Block]], list[Any]],
    memory: int,
    label: str | None,
    size: int | None = None,
) -> list[Any]:
    """Make one pass with batches that `work` may overwrite, and add up its lists item by item."""
    results = map_partitions(data, lambda _, batches: work(batches), memory, label, size=size)
    return functools.reduce(lambda a, b: list(map(operator.iadd, a, b)), results)


def require_finite_moments(moments: Moments, data: Data, memory: int) -> None:
    """Name the first row that is not finite, if that is what has spoilt these moments."""
    if not np.isfinite(moments.target_mean).all():
        require_finite(data, "y", memory)
    if moments.weight and not np.isfinite(moments.variance).all():
        if data.empty("x").dtype.kind == "f":
            require_finite(data, "x", memory)
        raise SchemaError(
            f"{data.where}: the features that reach the model are NaN, infinite or too large to "
            "square. Check the steps before it, or scale the values down."
        )
