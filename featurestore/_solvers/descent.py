"""Iterative solvers side by side: each pass takes one step of them all, in one matrix product."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.passes import Batch, Features, Passes
from featurestore._solvers.preconditioners import Frame, Spread
from featurestore._solvers.problems import Design, Problem, Solution

# Takes a batch's outputs by problem, target and row, and overwrites them with the derivatives of
# the loss. It returns the loss and its Hessian by the outputs, each summed over the rows for every
# problem, and last the second derivative by each output.
Loss: TypeAlias = Callable[[Array, Design, slice], tuple[Array, Array, Array]]
# Yields points, and is sent the loss's gradient, value and that Hessian at each. If the step was
# asked for it, a `Spread` comes last.
Solver: TypeAlias = Generator[Array, tuple[Any, ...], Solution]

# Features whose means are within this many deviations of zero need no centring.
_NEAR = 4


def working_dtype(problems: Sequence[Problem]) -> type:
    """Products in float32 are twice as fast, and do unless the data or a tolerance is finer."""
    coarse = (np.can_cast(p.design.features.dtype, np.float32) and p.tol >= 1e-5 for p in problems)
    return np.float32 if all(coarse) else np.float64


def descend(
    passes: Passes,
    solvers: Sequence[tuple[Frame, Solver]],
    loss: Loss,
    dtype: Any,
    label: str,
    before_step: Callable[[int], bool] = lambda count: False,
) -> list[Solution]:
    """Run the solvers to their ends.

    `before_step` is told the number of each step, from 1, and says whether to find spreads in it.
    """
    solutions: dict[int, Solution] = {}
    points: dict[int, Array] = {}

    def advance(number: int, answer: Any) -> None:
        try:
            points[number] = solvers[number][1].send(answer)
        except StopIteration as end:
            solutions[number] = end.value

    for number in range(len(solvers)):
        advance(number, None)
    for count in itertools.count(1):
        if not points:
            break
        spreads, title = before_step(count), f"{label}, step {count}"
        numbers = defaultdict[Frame, list[int]](list)
        for number in points:
            numbers[solvers[number][0]].append(number)
        stacks = {frame: np.stack([points.pop(n).T for n in ns]) for frame, ns in numbers.items()}
        for frame, sums in _evaluate(passes, stacks, loss, dtype, title, spreads):
            for number, *answer in zip(numbers[frame], *sums, strict=True):
                advance(number, answer)
    return [solutions[number] for number in range(len(solvers))]


class _Product(NamedTuple):
    """The models on the same features. Each design has a range of the rows of `coef`."""

    features: Features
    shift: Array
    deviation: Array
    coef: Array
    intercept: Array
    designs: list[tuple[Design, slice]]


def _evaluate(
    passes: Passes, stacks: dict[Frame, Array], loss: Loss, dtype: Any, label: str, spreads: bool
) -> Iterator[tuple[Frame, list[Any]]]:
    """Make a pass. `stacks` has each frame's points, by problem, target and coefficient."""
    groups = defaultdict[Features, list[Frame]](list)
    for frame in stacks:
        groups[frame.design.features].append(frame)
    products = [_product({f: stacks.pop(f) for f in group}, dtype) for group in groups.values()]
    totals = passes.sum(
        functools.partial(_sum, products, loss, spreads),
        label,
        width=max(features.width for features in groups),
        columns=max(len(product.coef) for product in products),
    )
    sums = iter(totals)
    for frames, product in zip(groups.values(), products, strict=True):
        of_coef, of_intercept = next(sums), next(sums)
        powers = list(itertools.islice(sums, 4 * spreads))
        for number, (frame, (design, part)) in enumerate(zip(frames, product.designs, strict=True)):
            total = of_intercept[part, None]
            gradient = of_coef[part] + total * (product.shift - frame.center)
            gradient = np.hstack([gradient / frame.scaling.scale, total * design.intercept])
            gradient = gradient.reshape(-1, design.targets.width, gradient.shape[1]).mT
            answers = [gradient, next(sums), next(sums)]
            if spreads:
                by_problem = (p[part].reshape(len(gradient), -1, p.shape[1]) for p in powers[:3])
                each = zip(*by_problem, itertools.repeat(powers[3][number]))
                answers.append([_spread(frame, product, *sums) for sums in each])
            yield frame, answers


def _spread(
    frame: Frame, product: _Product, total: Array, first: Array, second: Array, fourth: Array
) -> Spread:
    """Turn sums of the powers of standardised features into the frame's coordinates."""
    mean, units = first / np.where(total > 0, total, 1), product.deviation / frame.scaling.scale
    gaps = mean * units + (product.shift - frame.center) / frame.scaling.scale
    scatter = np.maximum(second - first * mean, 0) * units**2
    squares = frame.moments.weight * frame.moments.variance / product.deviation / product.deviation
    return Spread(gaps.T, scatter.T, fourth / np.where(squares > 0, squares, np.inf) * units**2)


def _product(stacks: dict[Frame, Array], dtype: Any) -> _Product:
    first = next(iter(stacks))
    # Rows are centred before they are multiplied, to avoid cancellation with a large mean.
    shift = first.moments.mean.astype(dtype)
    if (first.moments.mean**2 <= _NEAR**2 * first.moments.variance).all():
        shift[:] = 0
    # In these units, no design's features overflow in their fourth powers.
    squares = (f.moments.variance + (f.moments.mean - shift) ** 2 for f in stacks)
    deviation = np.sqrt(functools.reduce(np.maximum, squares)).astype(dtype)
    deviation[deviation == 0] = 1
    coefs, intercepts, designs, start = [], [], [], 0
    for frame, stack in stacks.items():
        points = stack.reshape(-1, stack.shape[-1])
        coefs.append(points[:, :-1] / frame.scaling.scale)
        intercepts.append(points[:, -1] + coefs[-1] @ (shift - frame.center))
        designs.append((frame.design, slice(start, start + len(points))))
        start += len(points)
    coef, intercept = np.concatenate(coefs, dtype=dtype), np.concatenate(intercepts, dtype=dtype)
    return _Product(first.design.features, shift, deviation, coef, intercept, designs)


def _sum(
    products: list[_Product], loss: Loss, spreads: bool, batches: Iterator[Batch]
) -> list[Any]:
    totals: dict[int, Any] = defaultdict(np.float64)
    for batch in batches:
        terms = (term for each in products for term in _terms(each, loss, spreads, batch))
        for number, term in enumerate(terms):
            totals[number] += term
    return list(totals.values())


def _terms(product: _Product, loss: Loss, spreads: bool, batch: Batch) -> Iterator[Array]:
    """Yield the gradients by coef and intercept, four sums for `spreads`, and two a design."""
    rows, dtype = product.features(batch.x), product.coef.dtype
    weights = np.array([design.weights[batch.positions] for design, _ in product.designs])
    if (unused := ~weights.any(0)).any() or spreads or product.shift.any() or rows.dtype != dtype:
        rows = np.subtract(rows, product.shift, dtype=dtype)
        # A row that no design trains on may hold anything, and zero times NaN is not zero.
        rows[unused] = 0
    outputs = product.coef @ rows.T
    outputs += product.intercept[:, None]
    losses = [
        loss(outputs[part].reshape(-1, design.targets.width, len(rows)), design, batch.positions)
        for design, part in product.designs
    ]
    yield from (outputs @ rows, outputs.sum(1, np.float64))
    if spreads:
        curvatures = np.concatenate([each.reshape(-1, len(rows)) for *_, each in losses])
        rows /= product.deviation
        yield from (curvatures.sum(1, keepdims=True), curvatures @ rows)
        yield curvatures @ np.square(rows, out=rows)
        yield weights.astype(dtype) ** 2 @ np.square(rows, out=rows)
    for value, hessian, _ in losses:
        yield from (value, hessian)
