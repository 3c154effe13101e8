"""Rounding before compression."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from featurestore._base.arguments import whole_number
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError


@dataclass(frozen=True, repr=False)
class KeepBits:
    """A `precision` that rounds floats to `bits` bits of mantissa, with ties to even.

    The dtype and its range stay, and the zeroed bits compress away. The relative error of a normal
    number is at most `2 ** -(bits + 1)`. Zeros, infinities and NaNs are kept.

    Examples
    --------
    >>> small = fst.write("small.zarr", {"x": [3.14159]}, precision={"x": fst.KeepBits(3)})
    >>> small["x"][:]
    array([3.25])
    """

    bits: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", whole_number(self.bits, "KeepBits(bits)"))
        if self.bits > 52:
            raise ArgumentError(f"No float has more than 52 bits of mantissa; got {self!r}.")

    def __repr__(self) -> str:
        return f"KeepBits({self.bits})"


Precision: TypeAlias = Literal["float16", "bfloat16", "int8"] | KeepBits | None
NAMED_PRECISIONS: tuple[Precision, ...] = ("float16", "bfloat16", "int8")


class NotFiniteError(ValueError):
    """int8 has no code for this value, a NaN or an infinity."""


def check_precision(value: Any) -> Precision:
    if value is None or isinstance(value, KeepBits):
        return value
    if isinstance(value, str) and value in NAMED_PRECISIONS:
        return NAMED_PRECISIONS[NAMED_PRECISIONS.index(value)]
    raise ArgumentError(
        f"A precision is 'float16', 'bfloat16', 'int8' or fst.KeepBits(n), not {value!r}."
    )


def precision_to_json(precision: Precision) -> Any:
    return {"keep_bits": precision.bits} if isinstance(precision, KeepBits) else precision


def precision_from_json(value: Any) -> Precision:
    return KeepBits(value["keep_bits"]) if isinstance(value, dict) else check_precision(value)


def stored_dtype(dtype: np.dtype[Any], precision: Precision) -> np.dtype[Any]:
    """Return the dtype of a column of floats that are rounded to `precision`."""
    if precision == "float16":
        return np.dtype(np.float16)
    return np.dtype(np.float32) if precision in ("bfloat16", "int8") else dtype


def round_to(values: Array, precision: Precision) -> Array:
    """Round rows of floats, of native byte order.

    Raises OverflowError if a value would become infinite, and for int8 NotFiniteError.
    """
    if precision is None:
        return values
    if precision == "int8":
        rows = finite_float32(values).reshape(len(values), math.prod(values.shape[1:]))
        scales, codes = quantize(rows)
        decoded: Array = codes * scales
        return decoded.reshape(values.shape)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        if isinstance(precision, KeepBits):
            rounded = _keep_bits(values, precision.bits)
        elif precision == "float16":
            rounded = values.astype(np.float16, order="C", copy=False)
        else:
            # Rounding a float64 to float32 first would round twice.
            narrow = _keep_bits(values, 7) if values.itemsize > 4 else values
            rounded = _keep_bits(narrow.astype(np.float32, copy=False), 7)
    if _has_infinity(rounded):
        lost = values[np.isinf(rounded) & np.isfinite(values)]
        if len(lost):
            raise OverflowError(lost[0])
    return rounded


def finite_float32(values: Array) -> Array:
    """Return floats as `quantize` needs them. Raise NotFiniteError or OverflowError."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, order="C", copy=False)
    if not (finite := np.isfinite(narrow)).all():
        value = values[~finite][0]
        raise OverflowError(value) if np.isfinite(value) else NotFiniteError(value)
    return narrow


def quantize(rows: Array) -> tuple[Array, Array]:
    """Return a column of scales and the int8 codes of a matrix of finite float32.

    A scale keeps 17 significant bits and a code has 7, so their product is exact in float32. The
    largest value of a decoded row is then exactly 127 scales, and quantizing it again, as appends
    and updates do, finds the same scale and codes.
    """
    with np.errstate(under="ignore"):
        scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
        scales = (scales.view(np.uint32) & np.uint32(0xFFFFFF80)).view(np.float32)
        scales = np.maximum(scales, np.finfo(np.float32).smallest_normal)
        return scales, np.rint(rows / scales).astype(np.int8)


def _has_infinity(values: Array) -> bool:
    if values.itemsize == 2:  # NumPy's own test widens each float16 first.
        return bool((values.view(np.uint16) & 0x7FFF == 0x7C00).any())
    return bool(np.isinf(values).any())


def _keep_bits(values: Array, bits: int) -> Array:
    dropped = np.finfo(values.dtype).nmant - bits
    if dropped <= 0:
        return values
    values = np.ascontiguousarray(values)
    pattern = values.view(f"u{values.itemsize}")
    rounded = pattern >> dropped
    rounded &= 1
    rounded += pattern
    rounded += (1 << (dropped - 1)) - 1
    rounded &= (1 << 8 * values.itemsize) - (1 << dropped)
    out: Array = rounded.view(values.dtype)
    # Rounding the payload of a NaN could turn it into an infinity, or carry into its sign.
    missing = np.isnan(values)
    if missing.any():
        out[missing] = np.nan
    return out
