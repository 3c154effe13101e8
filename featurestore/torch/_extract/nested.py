"""A model's inputs, which are tensors nested in dicts, tuples and lists."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

# The keys and indices that lead to a leaf.
Path: TypeAlias = tuple[Any, ...]

_SCALARS = (str, int, float, np.generic)


def is_flat(item: Any) -> bool:
    """Whether this is a list of strings or numbers, which counts as one leaf."""
    return isinstance(item, tuple | list) and all(isinstance(part, _SCALARS) for part in item)


def leaves(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(item, Mapping):
        for key, value in item.items():
            yield from leaves(value, (*path, key))
    elif isinstance(item, tuple | list) and not is_flat(item):
        for index, value in enumerate(item):
            yield from leaves(value, (*path, index))
    else:
        yield path, item


def map_leaves(function: Callable[[Path, Any], Any], item: Any, path: Path = ()) -> Any:
    """Return new dicts and tuples around the function's results."""
    if isinstance(item, Mapping):
        return {key: map_leaves(function, value, (*path, key)) for key, value in item.items()}
    if isinstance(item, tuple | list) and not is_flat(item):
        return tuple(map_leaves(function, part, (*path, at)) for at, part in enumerate(item))
    return function(path, item)


def is_opaque(leaf: Any) -> bool:
    """Whether this is an object whose rows cannot be told apart, such as a batch of graphs."""
    return not (leaf is None or isinstance(leaf, (Tensor, np.ndarray, *_SCALARS)) or is_flat(leaf))


def batch_axis(array: Any, rows: int) -> int | None:
    """The batch axis is the first or, as `pad_sequence` leaves it, the second."""
    return next((axis for axis, size in enumerate(array.shape[:2]) if size == rows), None)
