"""Which axis of an output holds its rows and which its steps, learned from the shapes that occur.

Sizes alone mislead, as a batch of 64 may have 64 steps or 64 channels. What tells is how a shape
changes with the number of rows and of steps that went in.
"""

import math

from torch import Tensor

from featurestore._errors import SchemaError
from featurestore.torch._extract.inputs import Inputs
from featurestore.torch._extract.pooling import Output, without_padding


class Axes:
    """Those of one column. `by_step` says that it is pooled over real steps, or `ragged`."""

    def __init__(self, name: str, *, by_step: bool, ragged: bool) -> None:
        self.name, self.by_step, self._ragged = name, by_step, ragged
        # With the rows first. None until inputs of clearly different lengths have been seen.
        self.steps: tuple[int, ...] | None = None
        # Whether a batch of one has come without the axis of its rows, and in another shape.
        self.squeezes = False
        self._row_axis: int | None = None
        self._row_shape: tuple[int, ...] | None = None
        self._first_masked: tuple[int, tuple[int, ...]] | None = None

    def learn(self, tensor: Tensor, inputs: Inputs) -> None:
        shape = tuple(self.rows_first(tensor, inputs.rows).shape)
        if inputs.rows > 1:
            self._row_shape = shape[1:]
        if not inputs.paddings:
            return
        steps = sum(padding.steps for padding in inputs.paddings)
        self._first_masked = steps_before, before = self._first_masked or (steps, shape)
        if steps == steps_before or len(shape) != len(before):
            return
        changed = {axis for axis in range(1, len(shape)) if shape[axis] != before[axis]}
        # A few more samples of sound need not give another frame.
        if changed or 3 * min(steps, steps_before) <= 2 * max(steps, steps_before):
            self.steps = tuple(sorted(changed.union(self.steps or ())))

    def rows_first(self, tensor: Tensor, rows: int) -> Tensor:
        if rows == 1 and self._row_shape is not None:
            # `squeeze()` takes the axis of the rows from a batch of one.
            lost = tensor.ndim <= len(self._row_shape)
            if (lost or 1 not in tensor.shape[:2]) and tensor.numel() == math.prod(self._row_shape):
                return tensor.reshape(1, *self._row_shape)
            if tensor.ndim == len(self._row_shape):
                self.squeezes = True
                return tensor[None]
        sizes = tensor.shape[: 2 if tensor.ndim > 2 else 1]
        axes = [axis for axis, size in enumerate(sizes) if size == rows]
        if not axes:
            raise SchemaError(
                f"Column {self.name!r} got an output of shape {tuple(tensor.shape)} for {rows} "
                f"sample{'s' * (rows > 1)}, but it needs one row for each, on the first axis (or "
                "on the second of three or more). Rearrange it with a function as pool=, and "
                "check that collate_fn neither drops nor adds rows."
            )
        if len(axes) == 1:
            self._row_axis = axes[0]
        return tensor.movedim(self._row_axis or 0, 0)

    def cut(self, tensor: Tensor, inputs: Inputs) -> list[Output] | None:
        """Return the rows without padding, or None if it cannot be told from the real steps."""
        tensor = self.rows_first(tensor, inputs.rows)
        if not self.by_step:
            return [Output(tensor)]
        if not inputs.paddings:
            # What makes steps of text has to pad them, and may not show its mask.
            hidden = inputs.rows > 1 and tensor.ndim == 3 and not inputs.has_tensors
            return None if hidden else [Output(tensor, self.steps or ())]
        padding, steps = inputs.paddings[0], self.steps
        if steps is None:
            sized = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] == padding.steps]
            steps = tuple(sized[:1] if tensor.ndim == 3 else sized)
        if not any(each.pads for each in inputs.paddings):
            return [Output(tensor, steps)]
        if not steps:
            has_none = self.steps is not None or (tensor.ndim < 3 and not self._ragged)
            return [Output(tensor)] if has_none else None
        if len(inputs.paddings) > 1 or any(tensor.shape[axis] != padding.steps for axis in steps):
            return None
        return without_padding(Output(tensor, steps), padding.real)
