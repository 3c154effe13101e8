"""Checks for the arguments that many calls share."""

import numbers
import re
import secrets
from collections.abc import Iterable
from typing import Any

from featurestore._errors import ArgumentError, ArgumentTypeError

Size = int | str

DEFAULT_MEMORY = "256MB"

_UNITS = ("B", "KB", "MB", "GB", "TB", "PB")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])i?)?b?\s*", re.IGNORECASE)


def parse_size(value: Size, name: str = "memory") -> int:
    """Return the bytes in a size such as `65536` or `"64KB"`. Units are powers of 1,024."""
    size = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value):
            size = int(float(match[1]) * 1024 ** _UNITS.index(f"{match[2] or ''}B".upper()))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < value < 2**63:
        size = int(value)
    if not 0 < size < 2**63:
        raise ArgumentError(
            f"{name} must be a positive number of bytes or a size such as '64MB', not {value!r}."
        )
    return size


def format_size(size: float) -> str:
    """Return a number of bytes as people write it: `"1.5 GB"`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_UNITS[power]}" if power else f"{int(size)} B"


def whole_number(value: Any, name: str, *, minimum: int = 0) -> int:
    """Return `value` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}.")
    if value < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def resolve_seed(seed: int | None) -> int:
    """Return the seed, or a new one in place of None."""
    # 53 bits survive a trip through JSON in any language.
    return secrets.randbits(53) if seed is None else whole_number(seed, "seed")


def listing(items: Iterable[object], most: int = 12) -> str:
    """Return the first few items, quoted, for a message."""
    items = list(items)
    shown = ", ".join(map(repr, items[:most])) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def names_of(names: str | int | Iterable[str | int]) -> tuple[Any, ...]:
    """Return one column name, or several, as a tuple. A table's may be numbers."""
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
