"""From what a model returns to a column's rows: choosing a tensor, unpadding it, and pooling."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from featurestore._errors import SchemaError, SourceError
from featurestore.torch._extract.inputs import Inputs
from featurestore.torch._extract.masks import STANDARD, extents

Pool: TypeAlias = str | Callable[[Tensor], Tensor] | None

# With the standard masks, these are inputs even if the model has made or changed them.
_TOKENIZED = ("input_ids", "token_type_ids", "position_ids")
OVER_STEPS = ("mean", "max", "first", "last")
POOLS = (*OVER_STEPS, "flatten")


class Given(NamedTuple):
    """A tensor that went in, its key if it was in a dict, and its version counter at the time."""

    key: Any
    tensor: Tensor
    version: int


def given_in(item: Any) -> list[Given]:
    return [Given(key, tensor, _version(tensor)) for key, tensor in _tensors(item)]


def features_in(
    output: Any, who: str, given: Sequence[Given] = (), by_step: bool = False
) -> Tensor:
    """Return the first tensor that has an axis, which leaves out a loss, and is no input.

    It is a copy, as the next layer may work in place, and the next pass may reuse the memory.
    """
    tensors = list(_tensors(output))
    # `squeeze()` turns one row of one number into a scalar.
    tensors = [(key, tensor) for key, tensor in tensors if tensor.ndim] or tensors
    if not tensors:
        raise SchemaError(f"{who} must return a tensor of rows, but returned {output!r:.80}.")
    if len(tensors) > 1:
        tensors = [pair for pair in tensors if not _is_input(*pair, given)] or tensors
    # A SentenceTransformer adds its tokens' states first, and its result last.
    named = dict(tensors)
    wanted = ["token_embeddings"] * by_step + ["sentence_embedding"]
    return next((named[key] for key in wanted if key in named), tensors[0][1]).clone()


def _tensors(item: Any, key: Any = None) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(item, PackedSequence):
        yield key, pad_packed_sequence(item, batch_first=True)[0]
    elif isinstance(item, Tensor):
        # Inside `nn.TransformerEncoder`, padded rows are nested tensors.
        yield key, torch.nested.to_padded_tensor(item, 0) if item.is_nested else item
    elif isinstance(item, Mapping):
        for name, value in item.items():
            yield from _tensors(value, name)
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _tensors(part)


def _is_input(key: Any, tensor: Tensor, given: Sequence[Given]) -> bool:
    """Whether this is an input that was handed back unchanged, or a copy under the input's key."""
    if key in _TOKENIZED or STANDARD.fullmatch(str(key)):
        return True
    for one in given:
        if _version(one.tensor) != one.version:
            continue
        if tensor is one.tensor:
            return True
        if key is not None and key == one.key and tensor.shape == one.tensor.shape:
            return torch.equal(tensor, one.tensor.to(tensor))
    return False


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Output(NamedTuple):
    """Rows of one shape on the first axis, and the axes known to hold their steps."""

    tensor: Tensor
    steps: tuple[int, ...] = ()


@dataclass
class FeatureColumn:
    """A column of features, which learns its axes from how shapes change with the inputs.

    Sizes alone do not show them, as a batch of 64 may have 64 steps or 64 channels.
    """

    name: str
    pool: Pool
    ragged: bool
    # The axes of the steps, with the batch first. None until lengths have clearly differed.
    steps: tuple[int, ...] | None = None
    # The axis of the channels, counted from the end, if a traced pass has shown it.
    channels: int | None = None
    # Whether a batch of one has come without its batch axis, and in another shape.
    squeezes: bool = False
    _batch_axis: int = 0
    _row_shape: tuple[int, ...] | None = None
    # The steps and the output's shape of the first batch that had a mask.
    _first_masked: tuple[int, tuple[int, ...]] | None = None

    @property
    def by_step(self) -> bool:
        """Whether it is made of real steps: pooled over them, or ragged."""
        return self.pool in OVER_STEPS or (self.ragged and self.pool != "flatten")

    def learn_axes(self, tensor: Tensor, inputs: Inputs) -> None:
        shape = tuple(self._batch_first(tensor, inputs.rows).shape)
        if inputs.rows > 1:
            self._row_shape = shape[1:]
        if not inputs.paddings:
            return
        steps = sum(padding.steps for padding in inputs.paddings)
        self._first_masked = steps_before, before = self._first_masked or (steps, shape)
        if steps == steps_before or len(shape) != len(before):
            return
        changed = {axis for axis in range(1, len(shape)) if shape[axis] != before[axis]}
        # With a stride, a few more input steps need not give another frame.
        if changed or 3 * min(steps, steps_before) <= 2 * max(steps, steps_before):
            self.steps = tuple(sorted(changed.union(self.steps or ())))

    def _batch_first(self, tensor: Tensor, rows: int) -> Tensor:
        if rows == 1 and self._row_shape is not None:
            # `squeeze()` drops the batch axis of a batch of one.
            lost = tensor.ndim <= len(self._row_shape)
            if (lost or 1 not in tensor.shape[:2]) and tensor.numel() == math.prod(self._row_shape):
                return tensor.reshape(1, *self._row_shape)
            if tensor.ndim == len(self._row_shape):
                self.squeezes = True
                return tensor[None]
        sizes = tensor.shape[: 2 if tensor.ndim > 2 else 1]
        if rows not in sizes:
            raise SchemaError(
                f"Column {self.name!r} got an output of shape {tuple(tensor.shape)} for {rows} "
                f"sample{'s' * (rows > 1)}, but it needs one row for each, on the first axis (or "
                "on the second of three or more). Rearrange it with a function as pool=, and "
                "check that collate_fn neither drops nor adds rows."
            )
        if sizes.count(rows) == 1:
            self._batch_axis = sizes.index(rows)
        return tensor.movedim(self._batch_axis, 0)

    def unpadded(self, tensor: Tensor, inputs: Inputs) -> list[Output] | None:
        """Return the rows without padding, or None if it cannot be told from the real steps."""
        tensor = self._batch_first(tensor, inputs.rows)
        if not self.by_step:
            return [Output(tensor)]
        if not inputs.paddings:
            # A model that tokenizes text has to pad it, and may not show its mask.
            hidden = inputs.rows > 1 and tensor.ndim == 3 and not inputs.has_tensors
            are_last = tensor.ndim == 3 and self.channels == -2
            return None if hidden else [Output(tensor, self.steps or ((2,) if are_last else ()))]
        padding, steps = inputs.paddings[0], self.steps
        if steps is None:
            sized = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] == padding.steps]
            sized.sort(key=lambda axis: axis - tensor.ndim == self.channels)
            steps = tuple(sized[:1] if tensor.ndim == 3 else sized)
        if not any(each.pads for each in inputs.paddings):
            return [Output(tensor, steps)]
        if not steps:
            has_none = self.steps is not None or (tensor.ndim < 3 and not self.ragged)
            return [Output(tensor)] if has_none else None
        if len(inputs.paddings) > 1 or any(tensor.shape[axis] != padding.steps for axis in steps):
            return None
        rows, counts = [], padding.real.sum(1).tolist()
        for number, (start, stop) in enumerate(zip(*extents(padding.real), strict=True)):
            row, unbroken = tensor[number : number + 1], stop - start == counts[number]
            for axis in steps:
                real = slice(start, stop) if unbroken else padding.real[number]
                row = row[(*[slice(None)] * axis, real)]
            rows.append(Output(row, steps))
        return rows

    def finished(self, outputs: list[Output]) -> list[Tensor]:
        """Return the rows as they are stored, on the CPU."""
        finish = self._pooled if isinstance(self.pool, str) else self._steps_first
        tensors = [finish(*output) for output in outputs]
        return [tensor.cpu() for tensor in (tensors if self.ragged else [self._stacked(tensors)])]

    def joined(self, tensors: list[Tensor]) -> Tensor | list[Tensor]:
        return [row for rows in tensors for row in rows] if self.ragged else self._stacked(tensors)

    def _pooled(self, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        if self.pool == "flatten":
            return tensor.reshape(len(tensor), -1)
        if tensor.ndim < 3 and not axes:
            return tensor
        if tensor.ndim > 3 and 1 not in axes:
            channels = 1 if tensor.ndim - 1 in axes else self._channel_axis(tensor)
            tensor, axes = tensor.movedim(channels, 1).flatten(2), (2,)
        axes = axes or (1,)
        if not all(tensor.shape[axis] for axis in axes):
            raise SourceError(
                f"A sample has no real step, so pool={self.pool!r} has no value for column "
                f"{self.name!r}. Leave out empty samples, or pass ragged=[{self.name!r}] in place "
                "of pool."
            )
        if self.pool in ("mean", "max"):
            return tensor.mean(axes) if self.pool == "mean" else tensor.amax(axes)
        for axis in reversed(axes):
            tensor = tensor.select(axis, 0 if self.pool == "first" else -1)
        return tensor.clone()

    def _channel_axis(self, tensor: Tensor) -> int:
        if self.channels is not None and -self.channels < tensor.ndim:
            return self.channels
        # With no layer to show it, as in TorchScript, only square maps are beyond doubt.
        if tensor.shape[-2] == tensor.shape[-1] != tensor.shape[1] or tensor[0].numel() == 1:
            return 1
        first, last = tuple(range(2, tensor.ndim)), tuple(range(1, tensor.ndim - 1))
        raise SchemaError(
            f"Column {self.name!r} got an output of shape {tuple(tensor.shape)}, and no layer "
            f"shows which axis holds its channels, so pool={self.pool!r} could reduce the wrong "
            f"ones. Name the axes to reduce, as in pool=lambda t: t.mean({first}) for channels "
            f"first, or t.mean({last}) for channels last."
        )

    def _steps_first(self, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        if len(axes) > 1:
            raise SchemaError(
                f"Column {self.name!r} has steps on the axes {axes} of an output of shape "
                f"{tuple(tensor.shape)}, but a ragged column varies in one. Reduce the others "
                "with a function as pool=."
            )
        return tensor.movedim(axes[0], 1) if axes else tensor

    def _stacked(self, tensors: list[Tensor]) -> Tensor:
        if len(shapes := {tuple(tensor.shape[1:]) for tensor in tensors}) > 1:
            raise SchemaError(
                f"Column {self.name!r} got rows of different shapes, such as "
                f"{' and '.join(map(str, sorted(shapes)[:2]))}. Pass ragged=[{self.name!r}] to "
                'keep them whole, or pool="mean" for one vector each. Where no mask or layer '
                "shows the steps, both take them to come first; if they come last, pass "
                "pool=lambda t: t.mean(2), or t.mT with ragged."
            )
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
