"""Preconditioners: approximate inverses of a linear model's Hessian.

Each step of an iterative solver is a pass, so these decide what a fit costs.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from featurestore._base.rows import Array
from featurestore._compute.moments import Moments
from featurestore._compute.passes import Batch, Features, Passes
from featurestore._plan.budget import sketch_bytes
from featurestore._solvers.problems import NARROW_FEATURES, Design, Scaling

# Levenberg-Marquardt damping, as a share of the diagonal. Directions of low variance are often
# those of a few rows, whose loss is far from quadratic. This keeps steps along them short.
_DAMPING = 0.01
# Jitter on the diagonal, which keeps a singular matrix positive definite in float32.
_ROUNDING = 1e-4
# A feature with this many times the spread of most, such as a timestamp, hides them in a sample.
_OUTSIZE = 300


class FullCovariance:
    """The covariance of a design's scaled features, from the scatter matrix of all rows."""

    def __init__(self, moments: Moments, scale: Array, dtype: Any, penalty: float) -> None:
        matrix = moments.scatter / (moments.weight * scale)
        matrix /= scale[:, None]
        matrix[np.diag_indices_from(matrix)] *= 1 + _DAMPING
        # float32 takes half the time, and does if the damping or the penalty hides its rounding.
        diagonal = matrix.diagonal()
        least = (
            _DAMPING * diagonal.min(where=diagonal > 0, initial=np.inf) + penalty / moments.weight
        )
        if np.finfo(dtype).eps * np.linalg.norm(matrix) < least:
            matrix = matrix.astype(dtype, copy=False)
        values, vectors = linalg.eigh(matrix, lower=False, overwrite_a=True, driver="evd")
        self._values = np.maximum(values, 1e-14 * values[-1] or 1, dtype=np.float64)
        self._vectors = vectors.astype(dtype, copy=False)

    def solve(self, right: Array, factors: Array, penalty: Array | float) -> Array:
        """Solve `(factor * covariance + penalty) @ x = right`, with a factor for each column."""
        rotated = self._vectors.T @ right.astype(self._vectors.dtype)
        rotated /= np.outer(self._values, factors) + penalty
        return np.asarray(self._vectors @ rotated, np.float64)


@dataclass(frozen=True)
class Sample:
    """The features of a few rows, less `shift`."""

    positions: Array
    rows: Array
    shift: Array


def read_samples(
    passes: Passes, designs: Sequence[Design], dtype: Any, label: str
) -> dict[Features, Sample]:
    """Return training rows from all over the data, as many as `memory` holds, in one pass."""
    used: dict[Features, Array] = {}
    for design in designs:
        used[design.features] = used.get(design.features, False) | (design.weights > 0)
    if not used:
        return {}
    row_bytes = np.dtype(dtype).itemsize * sum(features.width for features in used)
    count = int(np.clip(sketch_bytes(passes.memory) // row_bytes, 16, NARROW_FEATURES))
    generator = np.random.default_rng(0)
    chosen = {f: np.sort(generator.permutation(np.flatnonzero(m))[:count]) for f, m in used.items()}
    work, width = functools.partial(_collect, chosen, dtype), max(f.width for f in used)
    samples = {}
    for features, parts in zip(chosen, passes.sum(work, label, width=width), strict=True):
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        shift = rows.mean(0, np.float64).astype(dtype)
        rows -= shift
        samples[features] = Sample(chosen[features], rows, shift)
    return samples


def _collect(chosen: dict[Features, Array], dtype: Any, batches: Iterator[Batch]) -> list[Any]:
    # A partition fills only its own rows, and pages that are never written take no memory.
    out = [np.empty((len(positions), f.width), dtype) for f, positions in chosen.items()]
    counts = [0] * len(out)
    for batch in batches:
        for number, (features, positions) in enumerate(chosen.items()):
            if len(here := batch.among(positions)):
                out[number][counts[number] :][: len(here)] = features(batch.x[here])
                counts[number] += len(here)
    return [[rows[:count]] for rows, count in zip(out, counts, strict=True)]


class SampledCovariance:
    """A low-rank approximation from a sample, whose least eigenvalue stands for all it lacks.

    The eigenvectors are kept as combinations of the sample's rows, which all folds share. Only
    training rows take part, so steps stay within the span of those, as the solution does.
    """

    def __init__(self, sample: Sample, design: Design, moments: Moments, scale: Array) -> None:
        spreads = np.sqrt(moments.variance) / scale
        usual = np.quantile(spreads[spreads > 0], 0.9, method="lower") if spreads.any() else 1.0
        excess = np.where(spreads > _OUTSIZE * usual, spreads / (10 * usual), 1)
        self._excess, scale = excess[:, None], scale * excess
        self._rows, self._gap = sample.rows, moments.mean - sample.shift
        self._scale = scale[:, None]
        dtype = sample.rows.dtype
        weights = design.weights[sample.positions].astype(np.float64)
        roots = np.sqrt(weights / (weights.sum() or 1))
        kernel = np.zeros((len(roots),) * 2, dtype, "F")
        syrk = linalg.get_blas_funcs("syrk", dtype=dtype)
        for start in range(0, len(scale), 1024):
            part = slice(start, start + 1024)
            columns = sample.rows[:, part] - self._gap[part].astype(dtype)
            columns /= scale[part].astype(dtype)
            columns *= roots.astype(dtype)[:, None]
            syrk(1, columns.T, beta=1, c=kernel, trans=True, overwrite_c=True)
        values, vectors = linalg.eigh(kernel, lower=False, overwrite_a=True, driver="evd")
        # `solve` subtracts, and would lose the largest directions if the range were wider.
        kept = values > max(values[-1], 0) * np.finfo(dtype).eps ** 0.6
        self._values = values[kept].astype(np.float64)
        self._least = self._values[0] if kept.any() else 1.0
        self._mix = (roots[:, None] * vectors[:, kept] / np.sqrt(self._values)).astype(dtype)

    def solve(self, right: Array, factors: Array, penalty: Array | float) -> Array:
        dtype, rest = self._rows.dtype, 1 / (self._least * factors + penalty)
        right = right / self._excess
        scaled = right / self._scale
        products = self._rows @ scaled.astype(dtype) - self._gap @ scaled
        rotated = self._mix.T @ products.astype(dtype)
        rotated *= 1 / (np.outer(self._values, factors) + penalty) - rest
        mixed = self._mix @ rotated
        within = (mixed.T @ self._rows).T - np.outer(self._gap, mixed.sum(0))
        return np.asarray((within / self._scale + right * rest) / self._excess)


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates in which a design is solved: scaled, and centred if it has an intercept.

    A point has a column for each target: its coefficients, and last its value at the centre.
    """

    design: Design
    scaling: Scaling
    moments: Moments
    covariance: FullCovariance | SampledCovariance
    # If `covariance` is that within classes: the mean of each, in a column, less `mean`.
    class_gaps: Array | None = None

    @property
    def center(self) -> Array:
        return self.moments.mean if self.design.intercept else self.scaling.offset

    @property
    def variance(self) -> Array:
        return np.asarray(self.moments.variance / self.scaling.scale**2)

    def point(self, coef: Array, intercept: Array) -> Array:
        at_center = intercept + coef @ self.scaled(self.center)
        return np.vstack([coef.T, at_center * self.design.intercept], dtype=np.float64)

    def model(self, point: Array) -> tuple[Array, Array]:
        """Return the coefficients and the intercepts."""
        return point[:-1].T, point[-1] - self.scaled(self.center) @ point[:-1]

    def precondition(self, gradient: Array, factors: Array, penalty: Array | float) -> Array:
        """Return Newton's step, if each column's rows had equal curvature, summing to `factors`."""
        solve = functools.partial(self.covariance.solve, factors=factors, penalty=penalty)
        gaps = (self.moments.mean - self.center)[:, None]
        if self.class_gaps is not None:
            gaps = gaps + self.class_gaps
        gaps /= self.scaling.scale[:, None]
        return _newton_step(gradient, solve, gaps, factors, self.design.intercept)

    def scaled(self, features: Array) -> Array:
        return np.asarray((features - self.scaling.offset) / self.scaling.scale)


class Spread(NamedTuple):
    """A frame's features over rows that are weighted by curvature, in a column for each class.

    `gaps` are their means less the centre, and `scatter` their sums of squares about those means.
    `spikes` is kurtosis times variance: about a feature's weighted square where it is not zero.
    """

    gaps: Array
    scatter: Array
    spikes: Array


class Rescaled:
    """The covariance of all rows, scaled to each class's own `diagonal` of the Hessian."""

    def __init__(
        self, frame: Frame, gaps: Array, diagonal: Array, totals: Array, penalty: float
    ) -> None:
        self._frame, self._gaps, self._penalty = frame, gaps, penalty
        shared = np.outer(frame.variance, totals) + penalty
        self._scales = np.sqrt(np.divide(shared, diagonal, np.ones_like(shared), where=shared > 0))

    def __call__(self, gradient: Array, totals: Array) -> Array:
        def solve(right: Array) -> Array:
            solved = self._frame.covariance.solve(right * self._scales, totals, self._penalty)
            return np.asarray(solved * self._scales)

        return _newton_step(gradient, solve, self._gaps, totals, self._frame.design.intercept)


class BlockDiagonal:
    """A block-diagonal Hessian: a Cholesky factor for each class's column of coefficients."""

    def __init__(self, frame: Frame, moments: Iterable[Moments], penalty: Array) -> None:
        scale, self._intercept = frame.scaling.scale, frame.design.intercept
        self._factors, gaps, totals = [], [], []
        for each in moments:
            matrix = each.scatter
            matrix /= scale.astype(matrix.dtype)
            matrix /= scale.astype(matrix.dtype)[:, None]
            diagonal = matrix.diagonal() * (1 + _ROUNDING) + penalty
            np.fill_diagonal(matrix, np.where(diagonal > 0, diagonal, each.weight))
            self._factors.append(linalg.cholesky(matrix, overwrite_a=True, check_finite=False))
            gaps.append((each.mean - frame.center) / scale)
            totals.append(each.weight)
        self._gaps, self._totals = np.transpose(gaps), np.array(totals)

    def __call__(self, gradient: Array) -> Array:
        return _newton_step(gradient, self._solve, self._gaps, self._totals, self._intercept)

    def _solve(self, right: Array) -> Array:
        # For one vector, this is several times as fast as `cho_solve`.
        trsv = linalg.get_blas_funcs("trsv", self._factors[:1])
        pairs = zip(self._factors, right.T, strict=True)
        return np.array([trsv(f, trsv(f, column, trans=1)) for f, column in pairs], np.float64).T


def _newton_step(
    gradient: Array, solve: Callable[[Array], Array], gaps: Array, totals: Array, intercept: bool
) -> Array:
    """`solve` inverts the scatter about means that lie `gaps` away from the frame's centre."""
    if intercept:
        step = solve(gradient[:-1] - gaps * gradient[-1])
        return np.vstack([step, gradient[-1] / totals - np.sum(gaps * step, axis=0)])
    # Uncentred, the matrix has one more term, which the Sherman-Morrison formula adds.
    step, along = solve(gradient[:-1]), solve(np.broadcast_to(gaps, gradient[:-1].shape))
    step -= along * np.sum(gaps * step, axis=0) / (1 / totals + np.sum(gaps * along, axis=0))
    return np.pad(step, ((0, 1), (0, 0)))
