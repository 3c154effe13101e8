"""Limits that keep a tiny file from expanding without bound."""

import math
from collections.abc import Sequence
from typing import Any

from featurestore._base.arguments import format_size
from featurestore._sources.file_errors import FileProblemError, damaged

MAX_NESTING = 64
# A file may stand for this many bytes, and `MAX_EXPANSION` more for each that it stores.
FREE_BYTES = 1 << 30
MAX_EXPANSION = 1000
# What each pickled object counts for, towards that limit.
OBJECT_BYTES = 64
MAX_LINE_CHARACTERS = 1 << 26


def checked_shape(shape: Any) -> tuple[int, ...]:
    if len(shape) > MAX_NESTING or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise damaged("an array has an impossible shape")
    return tuple(shape)


def array_bytes(shape: Sequence[int], itemsize: int) -> int:
    """Return an array's size, in which even a row of no values costs something."""
    return max(math.prod(shape) * max(itemsize, 1), shape[0] if shape else 0)


def check_expansion(size: int, stored: int, how: str) -> None:
    """Refuse `size` bytes of values that come from only `stored` bytes. `how` says by what."""
    if size > FREE_BYTES + MAX_EXPANSION * stored:
        raise FileProblemError(
            f"expands from {format_size(stored)} to {format_size(min(size, 2**63))} or more, by "
            f"{how}. The limit is {format_size(FREE_BYTES)} plus {MAX_EXPANSION:,} times what is "
            "stored. If that is meant, load it yourself and pass the arrays to fst.write"
        )


def check_nesting(levels: int) -> None:
    if levels > MAX_NESTING:
        raise FileProblemError(
            f"has containers that are nested past the limit of {MAX_NESTING} levels, or that hold "
            "themselves. Save the arrays in a plain dict or list"
        )
