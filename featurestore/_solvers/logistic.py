"""Logistic regression and linear SVMs by preconditioned L-BFGS, with a pass for each step.

The first preconditioner is a Kronecker product: the Hessian of the loss by the logits, times the
features' covariance. As the model learns, only rows near a decision boundary keep any curvature.
So the covariance is scaled to each class's diagonal of the Hessian, which some steps sum. Where it
pays, each class gets its whole block of the Hessian instead, from an importance sample.
Many classes share one block, the pooled within-class scatter, centred on each class's mean.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from featurestore._base.rows import Array
from featurestore._compute.moments import Moments, Sums
from featurestore._compute.passes import Batch, Passes
from featurestore._plan.budget import class_scatter_bytes, equal_share, history_bytes
from featurestore._solvers.descent import Solver, descend, working_dtype
from featurestore._solvers.lbfgs import minimise
from featurestore._solvers.preconditioners import (
    BlockDiagonal,
    Frame,
    FullCovariance,
    Rescaled,
    SampledCovariance,
    read_samples,
)
from featurestore._solvers.problems import (
    Design,
    Problem,
    Solution,
    in_groups,
    is_narrow,
    summarise,
)

# How many steps L-BFGS remembers: as many as `memory` holds, within these bounds.
_HISTORY = (8, 40)
# Up to this many classes, the Hessian by the logits is a full matrix, and not just its diagonal,
# and each class may have its own block.
_FEW_CLASSES = 128
# The steps that sum the Hessian's diagonal too, which takes as much arithmetic again.
_RESCALE = (3, 7, 15, 30, 60, 120)
# A block of this many entries for each row costs several steps, and small ones next to nothing.
_ENTRIES_PER_ROW, _SMALL_BLOCK = 32, 512**2
# The steps before which the blocks are estimated anew. Each time takes a pass.
_REFRESH = (5, 12, 30, 60)
# The size of a block's importance sample, for each feature.
_ROWS_PER_FEATURE = 3
# A block is shrunk towards the covariance of all rows, which may near the boundary in later steps.
_FLOOR = 0.05
# A rare feature gains much curvature when one of its rows nears a boundary, and a step that does
# not expect it overshoots. So this share of such a row's squared value is added as damping.
_SPIKE = 0.025
# Among many classes, each is confused with a few similar ones, and a step that moves those together
# meets little curvature. So the Hessian's diagonal is scaled by this.
_MANY_CLASS_SHARE = 0.3
# The hinge's curvature jumps as rows cross the margin, so progress stalls further from the optimum.
_HINGE_TOLERANCE = 0.1


def solve_logistic(passes: Passes, problems: Sequence[Problem], label: str) -> list[Solution]:
    """Minimise the weighted sum of losses plus half the penalty, for each problem."""
    solved: dict[Problem, Solution] = {}
    with passes.repeated():
        for group in in_groups(problems, passes.memory, matrices=1, vectors=12 + _HISTORY[0]):
            dtype = working_dtype(group)
            frames = _frames(passes, group, dtype, label)
            fits = [_Fit(problem, frames[problem.design], dtype) for problem in group]
            history = equal_share(history_bytes(passes.memory), len(group))
            solvers = [(fit.frame, fit.solve(history)) for fit in fits]
            before_step = functools.partial(_before_step, passes, fits, label)
            solutions = descend(passes, solvers, _loss, dtype, label, before_step)
            solved.update(zip(group, solutions, strict=True))
    return [solved[problem] for problem in problems]


def _frames(
    passes: Passes, problems: Sequence[Problem], dtype: Any, label: str
) -> dict[Design, Frame]:
    def matrix(design: Design) -> Any:
        return dtype if is_narrow(design.features.width, passes.memory) else None

    wide = [problem.design for problem in problems if not matrix(problem.design)]
    many = any(matrix(p.design) and p.design.targets.width > _FEW_CLASSES for p in problems)
    # Designs that differ only in their labels share a covariance, unless it is that within classes.
    alike: dict[Hashable, list[Problem]] = {}
    for problem in problems:
        alike.setdefault(problem.design if many else problem.design.inputs, []).append(problem)
    firsts = [members[0] for members in alike.values()]
    summaries = list(summarise(passes, firsts, label, matrix=matrix, targets=many))
    samples = read_samples(passes, wide, dtype, label)
    frames: dict[Design, Frame] = {}
    for members, (design, moments, scaling) in zip(alike.values(), summaries, strict=True):
        covariance: FullCovariance | SampledCovariance
        scale, gaps, penalty = scaling.scale, None, min(p.penalty for p in members)
        if not matrix(design):
            covariance = SampledCovariance(samples[design.features], design, moments, scale)
        elif design.targets.width > _FEW_CLASSES:
            gaps, within = _within_classes(design, moments)
            covariance = FullCovariance(within, scale, dtype, penalty)
        else:
            covariance = FullCovariance(moments, scale, dtype, penalty)
        frames |= {p.design: Frame(p.design, scaling, moments, covariance, gaps) for p in members}
    return frames


def _within_classes(design: Design, moments: Moments) -> tuple[Array, Moments]:
    """Return how far each class's mean is from the mean of all, and the scatter about those."""
    assert design.targets.codes is not None
    totals = np.bincount(design.targets.codes, design.weights, design.targets.width)
    # Targets are 1 and -1, so a class's cross products are twice the sum of its centred rows.
    gaps = moments.cross / np.where(totals > 0, 2 * totals, 1)
    # Some of the spread between classes stays, as classes of one row have none within.
    scatter = moments.scatter - (1 - _FLOOR) * (gaps * totals) @ gaps.T
    return gaps, replace(moments, scatter=scatter)


def _binary(margins: Array, hinge: bool) -> tuple[Array, Array, Array]:
    """Return each row's loss, how fast it falls as the margin grows, and its curvature."""
    if hinge:
        shortfall = np.maximum(1 - margins, 0)
        return shortfall**2 / 2, shortfall, np.sign(shortfall)
    wrong = special.expit(-np.minimum(margins, 40))
    return -special.log_expit(margins), wrong, wrong * (1 - wrong)


def _loss(outputs: Array, design: Design, positions: slice) -> tuple[Array, Array, Array]:
    """The `Loss` of a classifier. Among many classes, the Hessian is only its diagonal."""
    codes, weights = design.targets.labelled(design.weights, positions)
    weights = weights.astype(outputs.dtype)
    if design.targets.width == 1:
        signs = (2.0 * codes - 1).astype(outputs.dtype)
        losses, slopes, curvatures = _binary(outputs[:, 0] * signs, design.hinge)
        np.multiply(slopes, -signs * weights, out=outputs[:, 0])
        curvatures *= weights
        hessian = curvatures.sum(1, keepdims=True)
    else:
        right = (slice(None), codes, np.arange(len(codes)))
        outputs -= outputs.max(1, keepdims=True)
        losses = -outputs[right]
        # Smaller probabilities would turn into subnormal numbers, which are slow to multiply.
        softmax = np.exp(np.maximum(outputs, -40))
        totals = softmax.sum(1, keepdims=True)
        losses += np.log(totals[:, 0])
        softmax /= totals
        np.multiply(softmax, weights, out=outputs)
        curvatures = outputs * (1 - softmax)
        is_many = design.targets.width > _FEW_CLASSES
        hessian = curvatures.sum(2) if is_many else -(outputs @ softmax.mT)
        outputs[right] -= weights
    return losses.astype(np.float64) @ weights, hessian.astype(np.float64), curvatures


class _Fit:
    """One problem's objective. `point` is the best so far, and None once it is solved."""

    def __init__(self, problem: Problem, frame: Frame, dtype: Any) -> None:
        self.problem, self.frame, self.dtype = problem, frame, dtype
        totals = problem.design.targets.totals(problem.design.weights)
        self.moments, self.weight = frame.moments, float(totals.sum())
        self.point: Array | None = self._start(totals / self.weight)
        # The intercept is this column's product with a point.
        self._to_intercept = np.append(-frame.scaled(frame.center), 1)[:, None]
        self.curvature = np.empty(0)
        self.damping = np.zeros(problem.design.features.width)
        self.rescaled: Rescaled | None = None
        self.by_class: BlockDiagonal | None = None

    def _start(self, shares: Array) -> Array:
        design, classes = self.problem.design, self.problem.design.targets.width
        if self.problem.start is not None:
            return _centred(self.frame.point(*self.problem.start))
        logs = shares if design.hinge else np.log(np.maximum(shares, 1e-9))
        point = np.zeros((design.features.width + 1, classes))
        point[-1] = design.intercept * (logs if classes > 1 else logs[1] - logs[0])
        return _centred(point)

    def solve(self, history_size: int) -> Solver:
        problem = self.problem
        assert self.point is not None
        steps = history_size // (2 * self.point.size * np.dtype(self.dtype).itemsize)
        point, iterations, converged = yield from minimise(
            self,
            self.point,
            tol=problem.tol * (_HINGE_TOLERANCE if problem.design.hinge else 1),
            max_iter=problem.max_iter,
            memory=int(np.clip(steps, *_HISTORY)),
            dtype=self.dtype,
        )
        self.point = self.rescaled = self.by_class = None
        return Solution(*self.frame.model(point), self.frame.scaling, iterations, converged)

    def evaluate(self, point: Array, sums: Any) -> tuple[float, Array]:
        (gradient, loss, _, *spreads), coef, penalty = sums, point[:-1], self.problem.penalty
        if spreads:
            self.damping = _SPIKE * spreads[0].spikes
        gradient = np.array(gradient, order="C")
        gradient[:-1] += penalty * coef
        if strength := self.problem.intercept_penalty:
            intercept = np.vdot(self._to_intercept, point)
            gradient += strength * intercept * self._to_intercept
            loss += strength / 2 * intercept**2
        return float(loss + penalty / 2 * np.vdot(coef, coef)), gradient

    def preconditioner(self, point: Array, sums: Any) -> Callable[[Array], Array]:
        solve = self._without_intercept_penalty(point, sums)
        if not (strength := self.problem.intercept_penalty):
            return solve
        # The Sherman-Morrison formula adds that penalty, which is large if the features' mean is.
        along = solve(self._to_intercept)
        share = 1 / (1 / strength + np.vdot(self._to_intercept, along))
        return lambda gradient: solve(gradient) - along * share * np.vdot(along, gradient)

    def _without_intercept_penalty(self, point: Array, sums: Any) -> Callable[[Array], Array]:
        self.point, curvature = point, sums[2]
        if curvature.ndim == 2:
            # Each row sums to zero, which gives the diagonal without the loss of a subtraction.
            np.fill_diagonal(curvature, 0)
            np.fill_diagonal(curvature, -curvature.sum(1))
        self.curvature = self._positive(curvature.diagonal() if curvature.ndim == 2 else curvature)
        if (by_class := self.by_class) is not None:
            return lambda gradient: _centred(by_class(gradient))
        if len(sums) > 3 and self.follows_classes:
            diagonal = sums[3].scatter + _FLOOR * np.outer(self.frame.variance, self.curvature)
            diagonal += self.damping[:, None] + (penalty := self.problem.penalty)
            self.rescaled = Rescaled(self.frame, sums[3].gaps, diagonal, self.curvature, penalty)
        if (rescaled := self.rescaled) is not None:
            return lambda gradient: _centred(rescaled(gradient, self.curvature))
        apply = functools.partial(self.frame.precondition, penalty=self.problem.penalty)
        if curvature.ndim == 1:
            factors = self.curvature
            if self.frame.class_gaps is not None:
                # A class that is predicted far too seldom has hardly any curvature, and would get
                # a huge step. The gradient of its intercept is the weight that it lacks.
                factors = _MANY_CLASS_SHARE * (factors + np.abs(sums[0][-1]))
            return lambda gradient: _centred(apply(gradient, factors))
        # The Kronecker product separates in the eigenbasis of its factor for the classes.
        values, basis = np.linalg.eigh(curvature + self.curvature.mean() / len(curvature))
        factors = self._positive(values)
        return lambda gradient: _centred(apply(gradient @ basis, factors) @ basis.T)

    @property
    def follows_classes(self) -> bool:
        """Whether the preconditioner is fitted to each class as the model learns."""
        return self.moments.scatter.ndim == 2 and self.problem.design.targets.width <= _FEW_CLASSES

    def _positive(self, curvature: Array) -> Array:
        return np.asarray(np.maximum(curvature, 1e-6 * curvature.max() + 1e-12 * self.weight))


def _centred(point: Array) -> Array:
    """Softmax is invariant to a shift of all classes, and the optimum sums to zero over them."""
    return point - point.mean(1, keepdims=True) if point.shape[1] > 1 else point


class _Model:
    """What a worker needs for importance sampling: a row's probability is curvature * `rates`."""

    def __init__(self, fit: _Fit) -> None:
        assert fit.point is not None
        frame = fit.frame
        self.design, self.mean = frame.design, fit.moments.mean.astype(fit.dtype)
        self.coef = (fit.point[:-1] / frame.scaling.scale[:, None]).astype(fit.dtype)
        self.at_mean = fit.point[-1] + (fit.moments.mean - frame.center) @ self.coef
        self.rates = max(_ROWS_PER_FEATURE * len(self.coef), 2000) / fit.curvature


def _before_step(passes: Passes, fits: Sequence[_Fit], label: str, step: int) -> bool:
    """Estimate the unsolved fits' blocks if they are due. Return whether a diagonal is."""
    fits = [fit for fit in fits if fit.point is not None and fit.follows_classes]
    if fits and step in _REFRESH:
        entries = max(fit.moments.scatter.size for fit in fits)
        size = sum(fit.moments.scatter.nbytes * len(fit.curvature) for fit in fits)
        # A binary problem's one block is its whole Hessian, which saves the most steps.
        is_binary = all(len(fit.curvature) == 1 for fit in fits)
        pays = is_binary or entries <= max(_ENTRIES_PER_ROW * len(passes.data), _SMALL_BLOCK)
        if pays and size <= class_scatter_bytes(passes.memory):
            _refresh(passes, fits, label)
    return step in _RESCALE and any(fit.by_class is None for fit in fits)


def _refresh(passes: Passes, fits: Sequence[_Fit], label: str) -> None:
    """Make a pass to estimate the fits' blocks of the Hessian."""
    for fit in fits:
        fit.by_class = None  # The old blocks are freed before the new ones are summed.
    models = [_Model(fit) for fit in fits]
    width = max(len(model.coef) for model in models)
    work = functools.partial(_class_moments, models)
    sums = passes.sum(work, f"{label}, curvature", width=width, columns=width)
    for fit in fits:
        moments = [sums.pop(0) + fit.moments.with_weight(_FLOOR * c) for c in fit.curvature]
        # If rounding has spoilt a matrix, the first preconditioner goes on serving.
        with suppress(np.linalg.LinAlgError):
            fit.by_class = BlockDiagonal(fit.frame, moments, fit.problem.penalty + fit.damping)


def _class_moments(models: list[_Model], batches: Iterator[Batch]) -> list[Any]:
    """Return the moments of each class of each model."""
    totals = [[Sums(len(m.coef), 0, m.coef.dtype.type) for _ in m.rates] for m in models]
    for batch in batches:
        # A low-discrepancy sequence by position, so that draws do not depend on the partitions.
        draws = np.arange(batch.positions.start, batch.positions.stop) * 0.6180339887498949 % 1
        for model, sums in zip(models, totals, strict=True):
            codes, weights = model.design.targets.labelled(model.design.weights, batch.positions)
            weights = weights.astype(model.coef.dtype)
            if not (used := weights > 0).any():
                continue
            rows = model.design.features(batch.x if used.all() else batch.x[used])
            outputs = (rows - model.mean) @ model.coef + model.at_mean
            if len(sums) > 1:
                curvature = (predicted := special.softmax(outputs, 1)) * (1 - predicted)
            else:
                curvature = _binary(outputs * (2.0 * codes[used, None] - 1), model.design.hinge)[2]
            curvature *= weights[used, None]
            chances = np.minimum(curvature * model.rates, 1)
            for number, drawn in enumerate(draws[used] + 1e-9 < chances.T):
                if drawn.any():
                    sums[number].add(rows[drawn], curvature[drawn, number] / chances[drawn, number])
    return [each.finish() for sums in totals for each in sums]
