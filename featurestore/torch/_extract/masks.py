"""Finding the padding in a batch, from a mask or from lengths among a model's inputs.

An input is known by its name. One of any other name counts only if the steps that it marks as
padding hold one fill value throughout the batch, as the steps of real data do not.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featurestore.torch._extract.nested import Path, batch_axis, is_flat, leaves

# The names of Hugging Face and of torch.nn. Each fixes which values of the mask mean padding.
STANDARD = re.compile(r"(?!global_|cross_)(\w*)(attention_mask|key_padding_mask)")
_MASK = re.compile(r"((att|attn|input|inputs|pad|padding|seq|src|x)_)*masks?")
_LENGTHS = re.compile(r"(?!target|label|y_)(\w*(lengths|lens)|\w+_(length|len))")


@dataclass(frozen=True)
class Padding:
    # Which steps of each row are not padding: bools of shape (rows, steps), on the CPU.
    real: Tensor
    # The inputs that have those steps, and on which axes.
    axes: dict[Path, tuple[int, ...]]
    # The input that counts the steps, if lengths stand in for a mask.
    lengths: Path | None = None

    @property
    def steps(self) -> int:
        return self.real.shape[1]

    @property
    def pads(self) -> bool:
        return not self.real.all()

    @property
    def named_inputs(self) -> list[Path]:
        """The inputs behind it that have the name of a mask or of lengths."""
        paths = [self.lengths] if self.lengths else list(self.axes)
        return [path for path in paths if names_padding(str(path[-1]))]


class _Input(NamedTuple):
    path: Path
    name: str
    tensor: Tensor


def names_padding(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (STANDARD, _MASK, _LENGTHS))


def lengths_among(values: Any, rows: int, parameters: Sequence[str]) -> set[Path]:
    """Return the inputs that have the name of lengths."""
    return {one.path for one in _tensors(values, rows, parameters) if _LENGTHS.fullmatch(one.name)}


def find_padding(values: Any, rows: int, parameters: Sequence[str] = ()) -> list[Padding]:
    """Return each padding of a batch. `parameters` names the items of a tuple."""
    inputs = list(_tensors(values, rows, parameters))
    standard = [one for one in inputs if STANDARD.fullmatch(one.name)]
    masks = [(one, real) for one in standard if (real := _standard_mask(one, rows)) is not None]
    if masks:
        return _with_inputs(masks, inputs)
    if len(inputs) < 2:
        return []
    # The first input is the data, however much it may look like a mask.
    candidates = [one for one in inputs if one is not inputs[0] or names_padding(one.name)]
    masks, lengths = (
        [(one, real) for one in candidates if (real := read(one, inputs, rows)) is not None]
        for read in (_from_mask, _from_lengths)
    )
    # Token types that are all zero look like a mask without padding, so those come last.
    padded = [[pair for pair in pairs if not pair[1].all()] for pairs in (masks, lengths)]
    return _with_inputs(padded[0] or padded[1] or (masks + lengths)[:1], inputs)


def carried_over(padding: Padding, values: Any, rows: int) -> Padding:
    """Return a padding that was found elsewhere, with those of these inputs that have its steps."""
    inputs = _tensors(values, rows, ())
    axes = {one.path: _step_axis(one.tensor, padding.real) for one in inputs}
    return Padding(padding.real, {at: (axis,) for at, axis in axes.items() if axis is not None})


def extents(real: Tensor) -> tuple[list[int], list[int]]:
    """Return where each row's real steps start and stop. A row with none has an empty range."""
    flags = real.to(torch.uint8)
    stops = (real.shape[1] - flags.flip(1).argmax(1)) * real.any(1)
    return flags.argmax(1).tolist(), stops.tolist()


def _tensors(values: Any, rows: int, parameters: Sequence[str]) -> Iterator[_Input]:
    for path, leaf in leaves(values):
        name = path[-1] if path else ""
        if isinstance(name, int) and len(path) == 1 and name < len(parameters):
            name = parameters[name]
        counts = is_flat(leaf) and all(type(part) is int and 0 <= part < 2**31 for part in leaf)
        tensor = torch.tensor(leaf) if counts else leaf
        usable = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        usable = usable and not tensor.is_nested and tensor.numel() > 0
        if usable and batch_axis(tensor, rows) is not None:
            yield _Input(path, name if isinstance(name, str) else "", tensor)


def _flags(tensor: Tensor, rows: int) -> Tensor | None:
    """Return a mask as bools of shape (rows, steps). In an additive one, zeros are real."""
    tensor = tensor.movedim(batch_axis(tensor, rows) or 0, 0)
    if tensor.ndim < 2 or sum(size > 1 for size in tensor.shape[1:]) > 1 or tensor.is_complex():
        return None
    tensor = tensor.reshape(rows, -1).cpu()
    return tensor == 0 if _is_additive(tensor) else tensor != 0


def _is_additive(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(((tensor == 0) | (tensor < -100)).all())


def _diagonal(mask: Tensor) -> Tensor:
    """Reduce a (query, key) mask to one flag a step: a real step may attend to itself."""
    if mask.ndim > 2 and mask.shape[-1] == mask.shape[-2]:
        return mask.diagonal(0, -2, -1).reshape(len(mask), -1, mask.shape[-1])[:, 0]
    return mask


def _standard_mask(mask: _Input, rows: int) -> Tensor | None:
    tensor = _diagonal(mask.tensor)
    flags = _flags(tensor, rows)
    marks_padding = mask.name.endswith("key_padding_mask") and not _is_additive(tensor)
    return ~flags if flags is not None and marks_padding else flags


def _from_mask(mask: _Input, inputs: list[_Input], rows: int) -> Tensor | None:
    """Libraries differ in whether a mask is true at real steps or at padding, so the data tells."""
    tensor, named = mask.tensor, bool(_MASK.fullmatch(mask.name))
    others = [one.tensor for one in inputs if one is not mask]
    # Beside an image, a square mask is one of pixels. Elsewhere it still needs the data's proof.
    if named and _flags(tensor, rows) is None and all(other.ndim < 4 for other in others):
        tensor, named = _diagonal(tensor), False
    flags = _flags(tensor, rows)
    if flags is None or not (_is_additive(tensor) or ((tensor == 0) | (tensor == 1)).all()):
        return None
    data = [other for other in others if _step_axis(other, flags) is not None]
    if not data:
        return None
    if flags.all() or not flags.any():
        return torch.ones_like(flags)
    usual = ~flags if "pad" in mask.name and not _is_additive(tensor) else flags

    def evidence(real: Tensor) -> int:
        return max(_padding_score(other, real, _step_axis(other, real) or 0) for other in data)

    def fits(real: Tensor) -> bool:
        starts, stops = (torch.tensor(ends) for ends in extents(real))
        unbroken = bool((stops - starts == real.sum(1)).all())
        if not named:
            return unbroken and evidence(real) > 0
        at_an_end = not starts.any() or bool((stops == real.shape[1]).all())
        return evidence(real) > 0 or (unbroken and at_an_end)

    fitting = filter(fits, (usual, ~usual))
    return max(fitting, key=lambda real: (evidence(real), bool(real.any(1).all())), default=None)


def _from_lengths(lengths: _Input, inputs: list[_Input], rows: int) -> Tensor | None:
    """Return the real steps that lengths stand for: counts, or SpeechBrain's fractions."""
    given, named = lengths.tensor, bool(_LENGTHS.fullmatch(lengths.name))
    fractions = given.is_floating_point()
    if given.numel() != rows or given.dtype == torch.bool or given.is_complex():
        return None
    given = given.reshape(rows).cpu().double()
    if given.min() < (0 if named else 1) or (fractions and not named):
        return None
    choices = []
    for data in (one.tensor for one in inputs if one is not lengths):
        for axis, steps in enumerate(data.shape):
            counts = (given * steps).round() if fractions and given.max() <= 1 else given
            if axis == batch_axis(data, rows) or counts.max() > steps:
                continue
            right = torch.arange(steps) < counts[:, None]
            for real in (right, right.flip(1)):
                evidence = _padding_score(data, real, axis)
                if (evidence and not _has_border(data, rows, axis)) or named or real.all():
                    choices.append(((evidence, bool(counts.max() == steps)), real))
    return max(choices, key=lambda choice: choice[0])[1] if choices else None


def _padding_score(data: Tensor, real: Tensor, axis: int) -> int:
    """Rate how much the steps that are not real look like padding: 0, 1 or, for zeros, 2."""
    steps = data.movedim((batch_axis(data, len(real)) or 0, axis), (0, 1))[~real.to(data.device)]
    if not len(steps):
        return 0
    if not steps.any():
        return 2
    # A lone step has no other to equal, so it must be constant.
    same = (steps == steps[0]) | (steps != steps) if len(steps) > 1 else steps == steps.flatten()[0]
    return int(steps.numel() > 1 and bool(same.all()))


def _has_border(data: Tensor, rows: int, axis: int) -> bool:
    """Whether these are images that are blank at both ends, so that a blank end proves nothing."""
    inside = torch.ones(rows, data.shape[axis], dtype=torch.bool)
    inside[:, [0, -1]] = False
    return data.ndim > 3 and _padding_score(data, inside, axis) > 0


def _step_axes(data: Tensor, real: Tensor) -> tuple[int, ...]:
    rows, steps = real.shape
    return tuple(a for a, n in enumerate(data.shape) if n == steps and a != batch_axis(data, rows))


def _step_axis(data: Tensor, real: Tensor) -> int | None:
    if len(axes := _step_axes(data, real)) > 1:
        return max(axes, key=lambda axis: _padding_score(data, real, axis))
    return axes[0] if axes else None


def _with_inputs(masks: list[tuple[_Input, Tensor]], inputs: list[_Input]) -> list[Padding]:
    """Give each input to the mask or lengths that describes it."""
    paddings = {}
    for (path, _, tensor), real in masks:
        axes = _step_axes(tensor, real)
        paddings[path] = Padding(real, {path: axes}) if axes else Padding(real, {}, lengths=path)
    for place, one in enumerate(inputs):
        choices = []
        for source, real in masks if one.path not in paddings else []:
            axis = _step_axis(one.tensor, real)
            if axis is None or one.name.startswith("decoder") != source.name.startswith("decoder"):
                continue
            # An image beside the text may have a side of that length by chance.
            if one.tensor.ndim > 3 and place and not _padding_score(one.tensor, real, axis):
                continue
            closeness = (
                one.path[:-1] == source.path[:-1],
                one.name.partition("_")[0] == source.name.partition("_")[0],
                _padding_score(one.tensor, real, axis) if len(masks) > 1 else 0,
                -abs(place - next(at for at, other in enumerate(inputs) if other is source)),
            )
            choices.append((closeness, source.path, axis))
        if choices:
            _, owner, axis = max(choices, key=lambda choice: choice[0])
            paddings[owner].axes[one.path] = (axis,)
    return list(paddings.values())
