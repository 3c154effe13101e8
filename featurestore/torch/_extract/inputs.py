"""The inputs of one forward pass, and the other forms in which their rows can be run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from featurestore._base.caching import cached_property
from featurestore.torch._extract.masks import Padding, extents
from featurestore.torch._extract.nested import (
    Path,
    batch_axis,
    is_flat,
    leaves,
    map_leaves,
    tuple_like,
)
from featurestore.torch._pinning import pinned


class PaddingKind(NamedTuple):
    """How a batch is padded. A model may be right with one kind and wrong with another."""

    masked: bool
    left: bool
    right: bool
    between: bool

    @property
    def pads(self) -> bool:
        return self.left or self.right or self.between


@dataclass(frozen=True)
class Inputs:
    values: Any
    rows: int
    paddings: Sequence[Padding] = ()
    # Whether a sample has its padding by itself, and does not get it from its batch.
    prepadded: bool = True
    # Each row's own inputs, where they cannot be sliced out of `values`.
    singles: Sequence[Self] = ()

    @cached_property
    def kind(self) -> PaddingKind:
        left = right = between = False
        for padding in self.paddings:
            starts, stops = extents(padding.real)
            left |= any(starts)
            right |= min(stops) < padding.steps
            between |= sum(stops) - sum(starts) > int(padding.real.sum())
        return PaddingKind(bool(self.paddings), left, right, between)

    @property
    def has_tensors(self) -> bool:
        return any(isinstance(leaf, Tensor) for _, leaf in leaves(self.values))

    def padding_amounts(self) -> list[int]:
        """Return how much padding each row has, or how many characters less than the longest."""
        if self.paddings:
            return torch.stack([(~each.real).sum(1) for each in self.paddings]).sum(0).tolist()
        for _, leaf in leaves(self.values):
            if is_flat(leaf) and len(leaf) == self.rows and isinstance(leaf[0], str):
                longest = max(map(len, leaf))
                return [longest - len(text) for text in leaf]
        return [0] * self.rows

    def row(self, row: int) -> Self:
        if self.singles:
            return self.singles[row]
        return self.repeated(row, 1)

    def repeated(self, row: int, count: int) -> Self:
        """Return a batch that holds one row several times. There must be no `singles`."""
        chosen = [row] * count
        # A mask that the model made from text says nothing of the text by itself.
        paddings = [replace(p, real=p.real[chosen]) for p in self.paddings if p.axes]
        values = _take_rows(self.values, chosen, self.rows)
        return replace(self, values=values, rows=count, paddings=paddings)

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        return replace(self, values=pinned(self.values))

    def stripped(self, *, halved: bool = False) -> Self:
        """Return a batch of one without the padding at its ends, or its first half."""
        values, paddings = self.values, list(self.paddings)
        for number, padding in enumerate(self.paddings):
            (start,), (stop,) = extents(padding.real)
            if stop and padding.axes:
                stop = (start + stop + 1) // 2 if halved else stop
                values = map_leaves(functools.partial(_narrowed, padding, start, stop), values)
                paddings[number] = replace(padding, real=padding.real[:, start:stop])
        return replace(self, values=values, paddings=paddings)

    def padded_on_the_right(self) -> Self:
        """Return the batch with each row's real steps first, where their positions count from 0."""
        (padding,) = self.paddings
        starts, _ = extents(padding.real)

        def rolled(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
            axis = batch_axis(tensor, self.rows) or 0
            rows = zip(tensor.split(1, axis), starts, strict=True)
            return torch.cat([row.roll([-start] * len(axes), axes) for row, start in rows], axis)

        values = map_leaves(
            lambda path, leaf: rolled(leaf, padding.axes[path]) if path in padding.axes else leaf,
            self.values,
        )
        moved = replace(padding, real=rolled(padding.real, (1,)))
        return replace(self, values=values, paddings=[moved])


def _take_rows(item: Any, chosen: list[int], rows: int) -> Any:
    """Return some rows as a batch. What has no rows is the same for all, and stays."""
    if isinstance(item, Tensor | np.ndarray):
        axis = batch_axis(item, rows)
        return item if axis is None else item[:, chosen] if axis else item[chosen]
    if isinstance(item, Mapping):
        return {key: _take_rows(value, chosen, rows) for key, value in item.items()}
    if (isinstance(item, list) or is_flat(item)) and len(item) == rows:
        return (list if isinstance(item, list) else tuple)(item[row] for row in chosen)
    if isinstance(item, tuple | list) and not is_flat(item):
        return tuple_like(item, (_take_rows(part, chosen, rows) for part in item))
    return item


def _narrowed(padding: Padding, start: int, stop: int, path: Path, leaf: Any) -> Any:
    if path != padding.lengths:
        for axis in padding.axes.get(path, ()):
            leaf = leaf.narrow(axis, start, stop - start)
        return leaf
    if not isinstance(leaf, Tensor):
        return [stop - start]
    return torch.full_like(leaf, 1 if leaf.is_floating_point() and leaf <= 1 else stop - start)
