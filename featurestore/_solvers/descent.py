"""Iterative solvers side by side: each pass takes one step of them all, in one matrix product."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.passes import Batch, Features, Passes
from featurestore._solvers.preconditioners import Frame
from featurestore._solvers.problems import Design, Problem, Solution

# Takes a batch's outputs by problem, target and row, and overwrites them with the derivatives of
# the loss. It returns the loss and its curvature, each summed over the rows for every problem.
Loss: TypeAlias = Callable[[Array, Design, slice], tuple[Array, Array]]
# Yields points, and is sent the loss's gradient, value and curvature at each.
Solver: TypeAlias = Generator[Array, tuple[Any, ...], Solution]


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
    before_step: Callable[[int], object] = lambda count: None,
) -> list[Solution]:
    """Run the solvers to their ends. `before_step` is told the number of each step, from 1."""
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
        before_step(count)
        numbers = defaultdict[Frame, list[int]](list)
        for number in points:
            numbers[solvers[number][0]].append(number)
        stacks = {frame: np.stack([points.pop(n).T for n in ns]) for frame, ns in numbers.items()}
        for frame, sums in _evaluate(passes, stacks, loss, dtype, f"{label}, step {count}"):
            for number, *answer in zip(numbers[frame], *sums, strict=True):
                advance(number, answer)
    return [solutions[number] for number in range(len(solvers))]


class _Product(NamedTuple):
    """The models on the same features. Each design has a range of the rows of `coef`."""

    features: Features
    shift: Array
    coef: Array
    intercept: Array
    designs: list[tuple[Design, slice]]


def _evaluate(
    passes: Passes, stacks: dict[Frame, Array], loss: Loss, dtype: Any, label: str
) -> Iterator[tuple[Frame, list[Array]]]:
    """Make a pass. `stacks` has each frame's points, by problem, target and coefficient."""
    groups = defaultdict[Features, list[Frame]](list)
    for frame in stacks:
        groups[frame.design.features].append(frame)
    products = [_product({f: stacks.pop(f) for f in group}, dtype) for group in groups.values()]
    totals = passes.sum(
        functools.partial(_sum, products, loss),
        label,
        width=max(features.width for features in groups),
        columns=max(len(product.coef) for product in products),
    )
    sums = iter(totals)
    for frames, product in zip(groups.values(), products, strict=True):
        of_coef, of_intercept = next(sums), next(sums)
        for frame, (design, part) in zip(frames, product.designs, strict=True):
            total = of_intercept[part, None]
            gradient = of_coef[part] + total * (product.shift - frame.center)
            gradient = np.hstack([gradient / frame.scaling.scale, total * design.intercept])
            gradient = gradient.reshape(-1, design.targets.width, gradient.shape[1]).mT
            yield frame, [gradient, next(sums), next(sums)]


def _product(stacks: dict[Frame, Array], dtype: Any) -> _Product:
    first = next(iter(stacks))
    # Rows are centred before they are multiplied, to avoid cancellation with a large mean.
    shift = first.moments.mean.astype(dtype)
    coefs, intercepts, designs, start = [], [], [], 0
    for frame, stack in stacks.items():
        points = stack.reshape(-1, stack.shape[-1])
        coefs.append(points[:, :-1] / frame.scaling.scale)
        intercepts.append(points[:, -1] + coefs[-1] @ (shift - frame.center))
        designs.append((frame.design, slice(start, start + len(points))))
        start += len(points)
    coef, intercept = np.concatenate(coefs, dtype=dtype), np.concatenate(intercepts, dtype=dtype)
    return _Product(first.design.features, shift, coef, intercept, designs)


def _sum(products: list[_Product], loss: Loss, batches: Iterator[Batch]) -> list[Any]:
    """Return each product's gradients by coef and intercept, then two sums of `loss` a design."""
    totals: list[list[Any]] = [
        [np.zeros(p.coef.shape), np.zeros(len(p.coef)), *[0.0, 0.0] * len(p.designs)]
        for p in products
    ]
    for batch in batches:
        for product, sums in zip(products, totals, strict=True):
            rows = np.subtract(product.features(batch.x), product.shift, dtype=product.coef.dtype)
            # A row that no design trains on may hold anything, and zero times NaN is not zero.
            rows[~np.any([d.weights[batch.positions] for d, _ in product.designs], axis=0)] = 0
            outputs = product.coef @ rows.T
            outputs += product.intercept[:, None]
            losses: list[Array] = []
            for design, part in product.designs:
                by_problem = outputs[part].reshape(-1, design.targets.width, len(rows))
                losses += loss(by_problem, design, batch.positions)
            for number, term in enumerate([outputs @ rows, outputs.sum(1, np.float64), *losses]):
                sums[number] += term
    return list(itertools.chain(*totals))
