"""What the solvers of linear models are given, and what they return."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.moments import Moments, Request, Targets, find_moments
from featurestore._compute.passes import Features, Passes, pack
from featurestore._plan.budget import joint_models_bytes, scatter_bytes

# A scatter matrix of this many features takes 128 MB, and seconds to factorise.
NARROW_FEATURES = 4096


@dataclass(frozen=True, eq=False)
class Scaler:
    """Standardising, as a part of the model. `counts` says how often each row is in its fit."""

    counts: Array
    center: bool
    scale: bool


@dataclass(frozen=True, eq=False)
class Design:
    """All of a fit but its penalty. Problems with the same design share most of their work.

    `weights` has a value for each row of the data, which is zero outside the training rows.
    `hinge` gives a binary classifier half the squared hinge loss, in place of the log loss.
    """

    features: Features
    targets: Targets
    weights: Array
    intercept: bool
    scaler: Scaler | None = None
    hinge: bool = False

    @property
    def inputs(self) -> Hashable:
        """Equal for designs whose features have the same moments, whatever their targets."""
        return self.features, id(self.weights), self.scaler


@dataclass(frozen=True, eq=False)
class Problem:
    """`penalty` multiplies the squared coefficients. It is one number, or one for each target.

    `tol`, `max_iter` and `start`, a pair of coefficients and intercepts, are for iterative solvers.
    `solve` finds another model than ridge's from the normal equations, a `ridge.System`.
    """

    design: Design
    penalty: Any
    tol: float = 1e-4
    max_iter: int = 1000
    start: tuple[Array, Array] | None = None
    positive: bool = False
    intercept_penalty: float = 0.0
    solve: Callable[[Any], "Solution"] | None = None


class Scaling(NamedTuple):
    """The model's input is `(features - offset) / scale`. `moments` are those of its scaler."""

    offset: Array
    scale: Array
    moments: Moments | None
    # Whether the input's mean is much larger than its spread.
    is_far: bool


@dataclass(frozen=True)
class Solution:
    """`coef` has a row for each target. `iterations` is None for a direct solve.

    `attributes` are further ones of the fitted estimator.
    """

    coef: Array
    intercept: Array
    scaling: Scaling
    iterations: int | None = None
    converged: bool = True
    singular_values: Array | None = None
    rank: int | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


def is_narrow(width: int, memory: int) -> bool:
    """Whether the scatter matrix, X'X about the mean, is formed."""
    return width <= NARROW_FEATURES or 8 * width**2 <= scatter_bytes(memory)


def summarise(
    passes: Passes,
    problems: Sequence[Problem],
    label: str,
    *,
    matrix: Callable[[Design], type | None],
    targets: bool,
) -> Iterator[tuple[Design, Moments, Scaling]]:
    """Make one pass, and yield the moments and the scaling of each design."""
    designs = dict.fromkeys(problem.design for problem in problems)
    requests = {
        d: Request(d.features, d.weights, d.targets if targets else None, matrix(d))
        for d in designs
    }
    # A scaler takes no weights, and needs float64, so it may need sums of its own.
    scalers = {
        d: Request(d.features, d.scaler.counts)
        for d in designs
        if d.scaler and (matrix(d) is np.float32 or (d.scaler.counts != d.weights).any())
    }
    totals = find_moments(passes, [*requests.values(), *scalers.values()], label)
    for design in designs:
        moments = totals[requests[design]]()
        unweighted = totals[scalers[design]]() if design in scalers else moments
        yield design, moments, _scaling(design, unweighted)


def _scaling(design: Design, moments: Moments) -> Scaling:
    scaler, width = design.scaler, design.features.width
    mean, variance, rows = moments.mean, moments.variance, moments.weight
    offset, scale, fitted = np.zeros(width), np.ones(width), None
    if scaler is not None:
        # A variance within the rounding error of the mean is that of a constant.
        varies = variance > (rows * np.finfo(np.float64).eps * mean) ** 2
        offset, scale = mean * scaler.center, np.where(varies & scaler.scale, np.sqrt(variance), 1)
        fitted = Moments(rows, mean, variance * rows, np.empty(0), np.empty((width, 0)))
    is_far = np.sum(((mean - offset) / scale) ** 2) > 100**2 * np.sum(variance / scale**2)
    return Scaling(offset, scale, fitted, bool(is_far))


def in_groups(
    problems: Sequence[Problem], memory: int, *, matrices: int, vectors: int
) -> Iterator[list[Problem]]:
    """Yield the problems in as few groups as fit in memory. A group shares its passes.

    Narrow designs with the same inputs hold `matrices` of features by features, and a problem
    `vectors` of features by targets, counted in float64.
    """
    by_inputs: dict[Hashable, list[Problem]] = {}
    for problem in problems:
        by_inputs.setdefault(problem.design.inputs, []).append(problem)
    sizes = []
    for members in by_inputs.values():
        width = members[0].design.features.width
        shared = 8 * matrices * (width if is_narrow(width, memory) else NARROW_FEATURES // 2) ** 2
        each = 8 * vectors * width
        sizes += [(p, shared / len(members) + each * p.design.targets.width) for p in members]
    return pack(sizes, joint_models_bytes(memory))
