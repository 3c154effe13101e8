"""The C kernel, where it has been built. Each of its callers has a NumPy twin for where it has not.

`FEATURESTORE_KERNEL=numpy` leaves it unused, and `portable` leaves out its vector instructions.
"""

import enum
import os
from typing import NamedTuple

from featurestore._errors import ArgumentError

__all__ = ["VALUES", "Encoding", "Layout", "choose", "describe", "in_use", "is_built", "native"]

_VARIABLE = "FEATURESTORE_KERNEL"


class Encoding(enum.IntEnum):
    """How a chunk holds its rows, once any compressor is undone."""

    PLAIN, BYTE_SHUFFLED, BIT_SHUFFLED, DENSE_RECORDS, PACKED_RECORDS = range(5)


VALUES = ("same", "bfloat16", "int8")


class Layout(NamedTuple):
    """`struct layout` of `c/kernel.h`. `values` is a place in `VALUES`."""

    encoding: Encoding
    values: int
    item_bytes: int
    width: int
    chunk_rows: int


try:
    from featurestore._format import _kernel as native
except ImportError:
    is_built = False
else:
    is_built = True

in_use = False


def choose(name: str) -> None:
    """Use the kernel as `FEATURESTORE_KERNEL` would say. Call it while nothing is being read."""
    global in_use  # noqa: PLW0603
    if name not in ("", "portable", "numpy"):
        raise ArgumentError(f"{_VARIABLE} is 'numpy' or 'portable' if it is set, not {name!r}.")
    in_use = is_built and name != "numpy"
    if is_built:
        native.allow_vectors(name != "portable")


def describe() -> str:
    if in_use:
        return f"C kernel, {native.vectors() or 'portable'}"
    return f"NumPy, as {_VARIABLE} asks" if is_built else "NumPy, as the C kernel was not built"


choose(os.environ.get(_VARIABLE, ""))
