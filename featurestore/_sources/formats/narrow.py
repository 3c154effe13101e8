"""Element types by their names in torch, with the floats that NumPy lacks widened exactly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.rows import Array


class Element(NamedTuple):
    stored: np.dtype[Any]
    widen: Callable[[Array], Array] | None = None


def _from_bfloat16(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def _from_e5m2(bits: Array) -> Array:
    wide = bits.astype(np.uint16)
    wide <<= 8
    return wide.view(np.float16).astype(np.float32)


@functools.cache
def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _from_e4m3(bits: Array) -> Array:
    return np.asarray(_e4m3_values()[bits])


ELEMENTS = {
    name: Element(np.dtype(name).newbyteorder("<"))
    for name in (
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    )
} | {
    "bfloat16": Element(np.dtype("<u2"), _from_bfloat16),
    "float8_e5m2": Element(np.dtype("u1"), _from_e5m2),
    "float8_e4m3fn": Element(np.dtype("u1"), _from_e4m3),
}
