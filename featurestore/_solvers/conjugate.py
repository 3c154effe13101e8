"""Ridge regression on rows too wide for a scatter matrix, by conjugate gradients."""

from collections.abc import Sequence

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.passes import Passes
from featurestore._solvers.descent import Solver, descend, working_dtype
from featurestore._solvers.preconditioners import Frame, SampledCovariance, read_samples
from featurestore._solvers.problems import Design, Problem, Solution, in_groups, summarise


def solve_iteratively(passes: Passes, problems: Sequence[Problem], label: str) -> list[Solution]:
    """Take two passes to prepare, and one for each step."""
    solved: dict[Problem, Solution] = {}
    for group in in_groups(problems, passes.memory, matrices=1, vectors=8):
        dtype = working_dtype(group)
        summaries = list(summarise(passes, group, label, matrix=lambda _: None, targets=True))
        samples = read_samples(passes, [design for design, _, _ in summaries], dtype, label)
        frames = {}
        for design, moments, scaling in summaries:
            sample = samples[design.features]
            covariance = SampledCovariance(sample, design, moments, scaling.scale)
            frames[design] = Frame(design, scaling, moments, covariance)
        solvers = [(frames[p.design], _solve(p, frames[p.design])) for p in group]
        with passes.repeated():
            solved.update(zip(group, descend(passes, solvers, _squares, dtype, label), strict=True))
    return [solved[problem] for problem in problems]


def _squares(outputs: Array, design: Design, positions: slice) -> tuple[Array, Array, Array]:
    """With no targets, the gradient at a point is the scatter matrix times that point."""
    outputs *= design.weights[positions].astype(outputs.dtype)
    unused = np.zeros(len(outputs))  # The solver needs only the gradient.
    return unused, unused, unused


def _solve(problem: Problem, frame: Frame) -> Solver:
    """Each target has its own recurrence. Centring settles the intercept, so it stays zero."""
    moments = frame.moments
    gap = moments.weight * (moments.mean - frame.center)
    right = moments.cross + np.outer(gap, moments.target_mean)
    residual = np.pad(right / frame.scaling.scale[:, None], ((0, 1), (0, 0)))
    factors = np.full(right.shape[1], moments.weight)
    point = np.zeros_like(residual)
    direction = frame.precondition(residual, factors, problem.penalty)
    size = np.sum(residual * direction, axis=0)
    goal, steps = max(problem.tol, 1e-13) ** 2 * size, 0
    while (active := size > goal).any() and steps < problem.max_iter:
        product, _, _ = yield direction
        product += problem.penalty * direction
        product[-1] = 0
        length = _ratio(size, np.sum(direction * product, axis=0), active)
        point += length * direction
        residual -= length * product
        preconditioned = frame.precondition(residual, factors, problem.penalty)
        size, before = np.sum(residual * preconditioned, axis=0), size
        direction = preconditioned + _ratio(size, before, active) * direction
        steps += 1
    point[-1] = moments.target_mean * frame.design.intercept
    return Solution(*frame.model(point), frame.scaling, steps, converged=not active.any())


def _ratio(above: Array, below: Array, where: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=where))
