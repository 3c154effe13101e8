"""Preconditioned L-BFGS as a generator, so that many minimisations can share each pass."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Protocol

import numpy as np

from featurestore._base.rows import Array

# Progress is judged over this many steps.
_RECENT = 5
# How often the line search backtracks before it gives up.
_TRIALS = 20


class Objective(Protocol):
    """A sum over rows whose weights add up to `weight`."""

    weight: float

    def evaluate(self, point: Array, sums: Any) -> tuple[float, Array]:
        """Return the value and the gradient, given what a pass found at the point."""

    def preconditioner(self, point: Array, sums: Any) -> Callable[[Array], Array]:
        """Return an approximate inverse of the Hessian at an accepted point."""


def minimise(
    objective: Objective, point: Array, *, tol: float, max_iter: int, memory: int, dtype: Any
) -> Generator[Array, Any, tuple[Array, int, bool]]:
    """Yield each point to evaluate, and take the pass's sums. The last `memory` steps are kept.

    Return the last point, the number of steps, and whether it converged.
    It has converged when no entry of the mean gradient exceeds `tol`, as in scikit-learn, and the
    next step promises little. With correlated features that comes long after the objective has
    settled, so it also ends when the last few steps gained a tiny share of the objective.
    """
    history: deque[tuple[Array, Array, float]] = deque(maxlen=memory)
    sums = yield point
    value, gradient = objective.evaluate(point, sums)
    values = [value]
    while True:
        direction = _direction(gradient, history, objective.preconditioner(point, sums), dtype)
        slope = float(np.vdot(gradient, direction))
        # Without a penalty, the loss of separable rows falls to zero, and no share of it is small.
        size = max(value, 1e-3 * objective.weight)
        noise = 4 * float(np.finfo(dtype).eps) * size
        is_flat = np.abs(gradient).max() <= tol * objective.weight and -slope <= tol * size
        gain = values[-_RECENT - 1] - value if len(values) > _RECENT else np.inf
        # Near the minimum, the objective's excess goes with the square of the gradient.
        converged = is_flat or gain <= size * min(20 * tol, 2e5 * tol**2) or -slope <= noise
        if converged or len(values) > max_iter:
            return point, len(values) - 1, bool(converged)
        step = 1.0
        for _ in range(_TRIALS):
            trial = point + step * direction
            sums = yield trial
            new_value, new_gradient = objective.evaluate(trial, sums)
            if new_value <= value + 1e-4 * step * slope + noise:
                break
            # Armijo's condition fails, so backtrack by safeguarded quadratic interpolation.
            lowest = -slope * step / (2 * (new_value - value - slope * step))
            step *= min(lowest, 0.5) if lowest > 0.1 else 0.1
        else:
            return point, len(values) - 1, False
        moved, change = step * direction, (new_gradient - gradient).astype(dtype)
        if (product := float(np.vdot(moved, change))) > 0:
            history.append((moved, change, product))
        point, value, gradient = trial, new_value, new_gradient
        values.append(value)


def _direction(
    gradient: Array,
    history: deque[tuple[Array, Array, float]],
    precondition: Callable[[Array], Array],
    dtype: Any,
) -> Array:
    """The two-loop recursion. `history` has steps, the gradient's changes, and their products."""
    direction: Array = -gradient.astype(dtype, order="C")
    alphas = []
    for moved, change, product in reversed(history):
        alphas.append(float(np.vdot(moved, direction)) / product)
        direction -= alphas[-1] * change
    direction = precondition(direction).astype(dtype, order="C")
    if history:
        _, change, product = history[-1]
        direction *= product / float(np.vdot(change, precondition(change)))
    for moved, change, product in history:
        direction += (alphas.pop() - float(np.vdot(change, direction)) / product) * moved
    return direction
