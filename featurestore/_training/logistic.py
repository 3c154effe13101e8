"""Logistic regression by preconditioned L-BFGS, with a pass for each step."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from featurestore._base.rows import Array
from featurestore._plan.budget import equal_share, history_bytes
from featurestore._training.curvature import (
    Covariance,
    Frame,
    FullCovariance,
    SampledCovariance,
    read_samples,
)
from featurestore._training.descent import Solver, descend, working_dtype
from featurestore._training.linear import (
    Design,
    Problem,
    Solution,
    in_groups,
    is_narrow,
    summarise,
)
from featurestore._training.passes import Passes

# How many steps L-BFGS remembers: as many as `memory` holds, within these bounds.
_HISTORY = (8, 40)
# Up to this many classes, the preconditioner knows which are mistaken for which.
_COUPLED_CLASSES = 128
# Progress is judged over this many steps.
_RECENT = 5
# How often a step is shortened before the search gives up.
_TRIALS = 20


def solve_logistic(passes: Passes, problems: Sequence[Problem], label: str) -> list[Solution]:
    """Minimise the weighted sum of log losses plus half the penalty, for each problem."""
    found: dict[Problem, Solution] = {}
    for group in in_groups(problems, passes.memory, matrices=1, vectors=10 + _HISTORY[0]):
        dtype = working_dtype(group)
        frames = _frames(passes, group, dtype, label)
        history = equal_share(history_bytes(passes.memory), len(group))
        solvers = [(frames[p.design], _solve(p, frames[p.design], dtype, history)) for p in group]
        found.update(zip(group, descend(passes, solvers, _log_loss, dtype, label), strict=True))
    return [found[problem] for problem in problems]


def _frames(
    passes: Passes, problems: Sequence[Problem], dtype: Any, label: str
) -> dict[Design, Frame]:
    def matrix(design: Design) -> type | None:
        return dtype if is_narrow(design.features.width, passes.memory) else None

    frames, samples = {}, None
    for design, moments, scaling in summarise(
        passes, problems, label, matrix=matrix, targets=False
    ):
        covariance: Covariance
        if matrix(design):
            covariance = FullCovariance(moments, scaling.scale, dtype)
        else:
            wide = [problem.design for problem in problems if not matrix(problem.design)]
            samples = samples or read_samples(passes, wide, dtype, label)
            sample = samples[design.features]
            covariance = SampledCovariance(sample, design, moments.mean, scaling.scale)
        frames[design] = Frame(design, scaling, moments.weight, moments.mean, covariance)
    return frames


def _log_loss(outputs: Array, design: Design, positions: slice) -> tuple[Array, ...]:
    """Return the loss, and its second derivatives by the outputs, both summed over rows."""
    assert design.targets.codes is not None
    codes, weights = (
        design.targets.codes[positions],
        design.weights[positions].astype(outputs.dtype),
    )
    if design.targets.width == 1:
        signs = (2.0 * codes - 1).astype(outputs.dtype)
        margins = outputs * signs
        losses = -special.log_expit(margins[:, 0])
        wrong = special.expit(-np.minimum(margins, 40))
        np.multiply(wrong, -signs * weights, out=outputs)
        curvature = (wrong * (1 - wrong)) @ weights
    else:
        right = (slice(None), codes, np.arange(len(codes)))
        outputs -= outputs.max(1, keepdims=True)
        losses = -outputs[right]
        # Smaller probabilities would turn into subnormal numbers, which are slow to multiply.
        shares = np.exp(np.maximum(outputs, -40))
        totals = shares.sum(1, keepdims=True)
        losses += np.log(totals[:, 0])
        shares /= totals
        np.multiply(shares, weights, out=outputs)
        if design.targets.width > _COUPLED_CLASSES:
            curvature = np.einsum("pkr,pkr->pk", outputs, 1 - shares)
        else:
            curvature = -(outputs @ shares.mT)
        outputs[right] -= weights
    return losses.astype(np.float64) @ weights, curvature.astype(np.float64)


def _preconditioner(frame: Frame, curvature: Array, penalty: float) -> Callable[[Array], Array]:
    """Take the second derivatives for a product of one matrix of classes and one of features."""
    turn = None
    if curvature.ndim == 2:
        # Each row sums to zero, which gives the diagonal without the loss of a subtraction.
        between = curvature - np.diag(curvature.diagonal())
        diagonal = -between.sum(1)
        curvature, turn = np.linalg.eigh(
            between + np.diag(diagonal) + diagonal.mean() / len(between)
        )
    factors = np.maximum(curvature, 1e-6 * curvature.max() + 1e-12 * frame.weight)

    def precondition(gradient: Array) -> Array:
        if turn is None:
            step = frame.precondition(gradient, factors, penalty)
        else:
            step = frame.precondition(gradient @ turn, factors, penalty) @ turn.T
        # Adding the same to all classes changes no probability, and the optimum has none of it.
        return step - step.mean(1, keepdims=True) if len(factors) > 1 else step

    return precondition


def _start(problem: Problem, frame: Frame) -> Array:
    design, classes = problem.design, problem.design.targets.width
    if problem.start is not None:
        point = frame.point(*problem.start)
    else:
        point = np.zeros((design.features.width + 1, classes))
        assert design.targets.codes is not None
        totals = np.bincount(design.targets.codes, design.weights, max(classes, 2))
        logs = np.log(np.maximum(totals / frame.weight, 1e-9))
        point[-1] = design.intercept * (logs if classes > 1 else logs[1] - logs[0])
    return point - point.mean(1, keepdims=True) if classes > 1 else point


def _solve(problem: Problem, frame: Frame, dtype: Any, history_size: int) -> Solver:
    penalty, tol = problem.penalty, problem.tol

    def penalised(
        point: Array, gradient: Array, loss: float, curvature: Array
    ) -> tuple[Array, float, Array]:
        gradient[:-1] += penalty * point[:-1]
        return gradient, loss + penalty / 2 * float(np.vdot(point[:-1], point[:-1])), curvature

    point = _start(problem, frame)
    gradient, value, curvature = penalised(point, *(yield point))
    length = np.clip(history_size // (2 * point.size * np.dtype(dtype).itemsize), *_HISTORY)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=int(length))
    values, converged = [value], False
    while True:
        direction = _direction(gradient, history, _preconditioner(frame, curvature, penalty), dtype)
        slope = float(np.vdot(gradient, direction))
        # Without a penalty, the loss of separable rows falls to zero, and no share of it is small.
        size = max(value, 1e-3 * frame.weight)
        noise = 4 * float(np.finfo(dtype).eps) * size
        is_flat = np.abs(gradient).max() <= tol * frame.weight and -slope <= tol * size
        gain = values[-_RECENT - 1] - value if len(values) > _RECENT else np.inf
        converged = is_flat or gain <= size * min(20 * tol, 2e5 * tol**2) or -slope <= noise
        if converged or len(values) > problem.max_iter:
            break
        step = 1.0
        for _ in range(_TRIALS):
            trial = point + step * direction
            found = penalised(trial, *(yield trial))
            if found[1] <= value + 1e-4 * step * slope + noise:
                break
            # The lowest point of the parabola through what is known, within safe bounds.
            lowest = -slope * step / (2 * (found[1] - value - slope * step))
            step *= min(lowest, 0.5) if lowest > 0.1 else 0.1
        else:
            break
        moved, change = (trial - point).astype(dtype), (found[0] - gradient).astype(dtype)
        if (product := float(np.vdot(moved, change))) > 0:
            history.append((moved, change, product))
        point, (gradient, value, curvature) = trial, found
        values.append(value)
    return Solution(*frame.model(point), frame.scaling, len(values) - 1, bool(converged))


def _direction(
    gradient: Array,
    history: deque[tuple[Array, Array, float]],
    precondition: Callable[[Array], Array],
    dtype: Any,
) -> Array:
    """The two-loop recursion of L-BFGS. `history` has steps, gradients' changes, and products."""
    direction, shares = -gradient.astype(dtype), []
    for moved, change, product in reversed(history):
        shares.append(float(np.vdot(moved, direction)) / product)
        direction -= shares[-1] * change
    direction = precondition(direction).astype(dtype)
    if history:
        _, change, product = history[-1]
        direction *= product / float(np.vdot(change, precondition(change)))
    for moved, change, product in history:
        direction += (shares.pop() - float(np.vdot(change, direction)) / product) * moved
    return direction
