"""A model's inputs, which are tensors nested in dicts, tuples and lists."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

# The keys and indices that lead to a leaf.
Path: TypeAlias = tuple[Any, ...]

_SCALARS = (str, int, float, np.generic)
# A PackedSequence travels as a dict with these keys, which can be cut like any padded input.
_PACKED = ("packed", "packed_lengths")


def is_flat(item: Any) -> bool:
    """Whether this is a list of strings or numbers, which counts as one leaf."""
    return isinstance(item, tuple | list) and all(isinstance(part, _SCALARS) for part in item)


def is_named(item: Any) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields")


def tuple_like(item: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    """Return a tuple of the parts, which is of the item's own type if that names them."""
    return type(item)(*parts) if is_named(item) else tuple(parts)


def _has_parts(item: Any) -> bool:
    return isinstance(item, tuple | list) and not (is_flat(item) or type(item) is PackedSequence)


def leaves(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(item, Mapping):
        for key, value in item.items():
            yield from leaves(value, (*path, key))
    elif _has_parts(item):
        for index, value in enumerate(item):
            yield from leaves(value, (*path, index))
    else:
        yield path, item


def map_leaves(function: Callable[[Path, Any], Any], item: Any, path: Path = ()) -> Any:
    """Return new dicts and tuples around the function's results."""
    if isinstance(item, Mapping):
        return {key: map_leaves(function, value, (*path, key)) for key, value in item.items()}
    if _has_parts(item):
        parts = (map_leaves(function, part, (*path, at)) for at, part in enumerate(item))
        return tuple_like(item, parts)
    return function(path, item)


def unpacked(item: Any) -> Any:
    """Replace each PackedSequence with its padded steps and lengths."""

    def unpack(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, PackedSequence):
            return leaf
        return dict(zip(_PACKED, pad_packed_sequence(leaf, batch_first=True), strict=True))

    has_any = any(isinstance(leaf, PackedSequence) for _, leaf in leaves(item))
    return map_leaves(unpack, item) if has_any else item


def repacked(item: Any) -> Any:
    """Undo `unpacked`."""
    if isinstance(item, dict) and tuple(item) == _PACKED:
        steps, lengths = item.values()
        return pack_padded_sequence(steps, lengths.cpu(), batch_first=True, enforce_sorted=False)
    if isinstance(item, dict):
        return {key: repacked(value) for key, value in item.items()}
    return tuple_like(item, map(repacked, item)) if _has_parts(item) else item


def is_opaque(leaf: Any) -> bool:
    """Whether this is an object whose rows cannot be told apart, such as a batch of graphs."""
    return not (leaf is None or isinstance(leaf, (Tensor, np.ndarray, *_SCALARS)) or is_flat(leaf))


def batch_axis(array: Any, rows: int) -> int | None:
    """The batch axis is the first or, as `pad_sequence` leaves it, the second."""
    return next((axis for axis, size in enumerate(array.shape[:2]) if size == rows), None)
