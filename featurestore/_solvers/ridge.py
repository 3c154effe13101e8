"""Least squares with an L2 penalty, solved directly from one pass's sums."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, optimize

from featurestore._base.rows import Array
from featurestore._compute.moments import Moments, add_square
from featurestore._compute.passes import Batch, Passes
from featurestore._solvers.conjugate import solve_iteratively
from featurestore._solvers.problems import (
    Design,
    Problem,
    Scaling,
    Solution,
    in_groups,
    is_narrow,
    summarise,
)

# An eigendecomposition serves every penalty, and takes about as long as this many Cholesky factors.
_MANY_PENALTIES = 16
# Below this fraction of the largest, a scatter matrix's eigenvalue in float64 is rounding error.
_RESOLUTION = 1e-14
# Where one feature's squares are this many times another's, the small eigenvalues lose too many
# digits. A Cholesky factor is as accurate whatever the features' scales.
_SCALE_RATIO = 1e8
# Beyond this ratio, LAPACK's quicker SVD loses the small singular values too.
_EXTREME_RATIO = 1e18


def solve_ridge(passes: Passes, problems: Sequence[Problem], label: str) -> list[Solution]:
    """Minimise the weighted sum of squared errors plus the penalty, for each problem.

    Without a penalty, singular values below `tol` times the largest count as zero, and the solution
    is that of minimum norm. Features of very different scales lose no direction for that alone.
    """
    wide = [p for p in problems if not is_narrow(p.design.features.width, passes.memory)]
    solved = dict(zip(wide, solve_iteratively(passes, wide, label), strict=True))
    narrow = [problem for problem in problems if problem not in solved]
    for group in in_groups(narrow, passes.memory, matrices=1, vectors=2):
        for system in _systems(passes, group, label):
            members = [problem for problem in group if problem.design is system.design]
            for problem in members:
                solved[problem] = system.solve(problem, many=len(members) >= _MANY_PENALTIES)
    return [solved[problem] for problem in problems]


def _systems(passes: Passes, problems: Sequence[Problem], label: str) -> Iterator["System"]:
    for summary in summarise(passes, problems, label, matrix=lambda _: np.float64, targets=True):
        yield System(*summary)


class System:
    """The normal equations of one design. Only the upper triangle of `matrix` is filled."""

    def __init__(self, design: Design, moments: Moments, scaling: Scaling) -> None:
        self.design, self.scaling, self.weight = design, scaling, moments.weight
        # The fitted plane passes through this point.
        self.center = moments.mean if design.intercept else scaling.offset
        self.target_center = moments.target_mean * design.intercept
        self.target_squares = np.maximum(moments.target_scatter, 0)
        matrix, right = moments.scatter.copy("F"), moments.cross
        if not design.intercept:
            gap = moments.mean - scaling.offset
            matrix = add_square(matrix, moments.weight, gap)
            right = right + moments.weight * np.outer(gap, moments.target_mean)
            self.target_squares += moments.weight * moments.target_mean**2
        matrix /= scaling.scale
        matrix /= scaling.scale[:, None]
        self.matrix, self.right = matrix, right / scaling.scale[:, None]
        # A spread within the rounding error of the mean is that of a constant.
        noise = 4 * np.finfo(np.float64).eps * moments.mean / scaling.scale
        squares = matrix.diagonal()
        self._varying = np.flatnonzero(squares > self.weight * noise**2)
        squares = squares[self._varying]
        self._ratio = squares.max() / squares.min() if len(squares) else 1.0

    @cached_property
    def spectrum(self) -> tuple[Array, Array, Array]:
        """The eigenvalues, the eigenvectors, and the right-hand side in their terms."""
        if self._ratio > _SCALE_RATIO:
            return self._graded_spectrum()
        values, vectors = linalg.eigh(self.matrix, lower=False, driver="evd", check_finite=False)
        return np.maximum(values, 0), vectors, vectors.T @ self.right

    def _graded_spectrum(self) -> tuple[Array, Array, Array]:
        """Find the rank with every feature at one scale, then take the SVD of a square root."""
        squares, width = self.matrix.diagonal(), len(self.matrix)
        # With the largest features first, the SVD keeps the digits of the small ones.
        order = self._varying[np.argsort(-squares[self._varying])]
        scales = np.sqrt(squares[order])
        matrix = self.matrix[np.ix_(order, order)]
        matrix = np.where(order[:, None] <= order, matrix, matrix.T) / scales / scales[:, None]
        values, basis = linalg.eigh(matrix, driver="evd", overwrite_a=True, check_finite=False)
        kept = values > _RESOLUTION * values[-1]
        roots, basis = np.sqrt(values[kept]), basis[:, kept]
        targets = basis.T @ (self.right[order] / scales[:, None]) / roots[:, None]
        driver = "gesvd" if self._ratio > _EXTREME_RATIO else "gesdd"
        left, singular, rotation = linalg.svd(basis * roots * scales[:, None], lapack_driver=driver)
        values, right = np.zeros(width), np.zeros_like(self.right)
        values[: len(roots)] = singular**2
        right[: len(roots)] = singular[:, None] * (rotation @ targets)
        vectors = np.zeros((width, width))
        vectors[order, : len(order)] = left
        vectors[np.setdiff1d(np.arange(width), order), np.arange(len(order), width)] = 1
        return values[::-1], np.ascontiguousarray(vectors[:, ::-1]), right[::-1]

    def _least_value(self, tol: float) -> float:
        """Return the eigenvalue up to which a direction counts as absent."""
        is_graded = self._ratio > _SCALE_RATIO
        return 0.0 if is_graded else float(max(tol**2, _RESOLUTION) * self.spectrum[0][-1])

    def solve(self, problem: Problem, *, many: bool) -> Solution:
        if problem.solve is not None:
            return problem.solve(self)
        penalties = np.broadcast_to(problem.penalty, self.right.shape[1])
        coef = singular_values = rank = None
        if problem.positive:
            coef = self._solve_positive(penalties)
        elif penalties.min() > 0:
            squares = self.matrix.diagonal() + penalties.min()
            if not (many or np.ptp(penalties)) or squares.max() > _SCALE_RATIO * squares.min():
                coef = self._solve_by_cholesky(penalties)
        if coef is None:
            values, vectors, right = self.spectrum
            least = np.where(penalties > 0, 0, self._least_value(problem.tol))
            divisors = values[:, None] + penalties
            coef = vectors @ (right / np.where(divisors > least, divisors, np.inf))
            singular_values, rank = np.sqrt(values[::-1]), int((values > least.max()).sum())
        return self.solution(coef.T, singular_values=singular_values, rank=rank)

    def solution(self, coef: Array, **details: Any) -> Solution:
        """Return the model with these coefficients that passes through the centre."""
        center = (self.center - self.scaling.offset) / self.scaling.scale
        return Solution(coef, self.target_center - coef @ center, self.scaling, **details)

    def _solve_by_cholesky(self, penalties: Array) -> Array | None:
        coef, matrix = np.empty_like(self.right), np.empty_like(self.matrix)
        for penalty in np.unique(penalties):
            matrix[:] = self.matrix
            matrix[np.diag_indices_from(matrix)] += penalty
            try:
                factor = linalg.cho_factor(matrix, overwrite_a=True, check_finite=False)
            except linalg.LinAlgError:  # The penalty is lost in the rounding of a singular matrix.
                return None
            targets = penalties == penalty
            coef[:, targets] = linalg.cho_solve(factor, self.right[:, targets], check_finite=False)
        return coef

    def _solve_positive(self, penalties: Array) -> Array:
        """Non-negative least squares, with a square root of the matrix in place of the rows."""
        values, vectors, right = self.spectrum
        coef = np.zeros_like(right)
        for target, penalty in enumerate(penalties):
            kept = values + penalty > self._least_value(0)
            if kept.any():
                roots = np.sqrt(values[kept] + penalty)
                rows = (vectors[:, kept] * roots).T
                coef[:, target] = optimize.nnls(rows, right[kept, target] / roots)[0]
        return coef


@dataclass(frozen=True)
class LeftOut:
    """Leave-one-out errors: each row under the model that is fitted to all others.

    `squares` is their weighted sum of squares, by target and penalty. `errors`, if asked for, has
    them by row, target and penalty. `system` fits all rows with a chosen penalty.
    """

    squares: Array
    errors: Array | None
    system: System


def leave_one_out(
    passes: Passes, problems: Sequence[Problem], label: str, *, keep_errors: bool
) -> Iterator[tuple[Problem, LeftOut]]:
    """Try each of a problem's penalties on all targets, in two passes. Designs must be narrow."""
    for group in in_groups(problems, passes.memory, matrices=3, vectors=4):
        systems = {system.design: system for system in _systems(passes, group, label)}
        models = [_Leverages(systems[p.design], np.asarray(p.penalty, float)) for p in group]
        width = max(design.features.width for design in systems)
        totals = passes.sum(
            functools.partial(_left_out_errors, models, keep_errors),
            f"{label}, leaving one out",
            width=max([width] + [p.design.targets.width * len(p.penalty) for p in group]),
            columns=width,
            y=any(design.targets.codes is None for design in systems),
        )
        for problem, squares, kept in zip(group, totals[::2], totals[1::2], strict=True):
            errors = np.concatenate(kept) if keep_errors else None
            yield problem, LeftOut(squares, errors, systems[problem.design])


class _Leverages:
    """What a worker needs of a system: left out, a row's error grows by 1 / (1 - leverage)."""

    def __init__(self, system: System, penalties: Array) -> None:
        self.design, self.of_intercept = system.design, system.design.intercept / system.weight
        self.center, self.target_center = system.center, system.target_center
        values, vectors, self.right = system.spectrum
        self.vectors = vectors / system.scaling.scale[:, None]
        self.inverses = 1 / (values[:, None] + penalties)

    def errors(self, batch: Batch) -> Array:
        design = self.design
        rows = (design.features(batch.x) - self.center) @ self.vectors
        y = design.targets(batch) - self.target_center
        errors = np.stack([y - (rows * each) @ self.right for each in self.inverses.T], axis=2)
        leverages = np.square(rows, out=rows) @ self.inverses + self.of_intercept
        leverages *= design.weights[batch.positions, None]
        return np.asarray(errors / (1 - leverages[:, None]))


def _left_out_errors(models: list[_Leverages], keep: bool, batches: Iterator[Batch]) -> list[Any]:
    """Return for each model the sum of its squared errors, then a list of its batches' errors."""
    totals: list[Any] = []
    for _ in models:
        totals += [0.0, []]
    for batch in batches:
        for number, model in enumerate(models):
            errors = model.errors(batch)
            totals[2 * number] += np.tensordot(model.design.weights[batch.positions], errors**2, 1)
            if keep:
                totals[2 * number + 1].append(errors)
    return totals
