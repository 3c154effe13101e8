"""From a model's output to a column's rows: cutting off padding, and reducing over steps."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from featurestore._errors import SchemaError, SourceError
from featurestore.torch._extract.masks import extents

Pool: TypeAlias = str | Callable[[Tensor], Tensor] | None

OVER_STEPS = ("mean", "max", "first", "last")
POOLS = (*OVER_STEPS, "flatten")


class Output(NamedTuple):
    """Rows of one shape on the first axis, and the axes known to hold their steps."""

    tensor: Tensor
    steps: tuple[int, ...] = ()


def without_padding(output: Output, real: Tensor) -> list[Output]:
    """Return each row by itself, with its real steps only."""
    rows = []
    counts = real.sum(1).tolist()
    for row, (start, stop) in enumerate(zip(*extents(real), strict=True)):
        tensor = output.tensor[row : row + 1]
        for axis in output.steps:
            if stop - start == counts[row]:
                tensor = tensor.narrow(axis, start, stop - start)
            else:
                tensor = tensor.index_select(axis, real[row].nonzero()[:, 0].to(tensor.device))
        rows.append(Output(tensor, output.steps))
    return rows


def pooled(name: str, output: Output, how: Pool) -> Tensor:
    tensor, axes = output
    if how == "flatten":
        return tensor.reshape(len(tensor), -1)
    if how not in OVER_STEPS or (tensor.ndim < 3 and not axes):
        return tensor
    if tensor.ndim > 3 and 1 not in axes:
        tensor, axes = tensor.flatten(2), (2,)
    axes = axes or (1,)
    if not all(tensor.shape[axis] for axis in axes):
        raise SourceError(
            f"A sample has no real step, so pool={how!r} has no value for column {name!r}. Leave "
            f"out empty samples, or pass ragged=[{name!r}] in place of pool."
        )
    if how in ("mean", "max"):
        return tensor.mean(axes) if how == "mean" else tensor.amax(axes)
    for axis in reversed(axes):
        tensor = tensor.select(axis, 0 if how == "first" else -1)
    return tensor.clone()


def steps_first(name: str, output: Output) -> Tensor:
    """A ragged column's rows vary in their first axis."""
    if len(output.steps) > 1:
        raise SchemaError(
            f"Column {name!r} has steps on the axes {output.steps} of an output of shape "
            f"{tuple(output.tensor.shape)}, but a ragged column varies in one. Reduce the others "
            "with a function as pool=."
        )
    return output.tensor.movedim(output.steps[0], 1) if output.steps else output.tensor


def joined(name: str, parts: list[Tensor]) -> Tensor:
    """Return the rows of a column that is not ragged as one tensor."""
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise SchemaError(
            f"Column {name!r} got rows of different shapes, such as "
            f"{' and '.join(map(str, sorted(shapes)[:2]))}. Pass ragged=[{name!r}] to keep them "
            'whole, or pool="mean" for one vector each. Without a mask, both take the steps to '
            "come first; if they come last, pass pool=lambda t: t.mean(2), or t.mT with ragged."
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts)
