"""Rounding before compression."""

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
    >>> fst.write("small.zarr", store, precision={"x": fst.KeepBits(3)})  # doctest: +SKIP
    """

    bits: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", whole_number(self.bits, "KeepBits(bits)"))
        if self.bits > 52:
            raise ArgumentError(f"No float has more than 52 bits of mantissa; got {self!r}.")

    def __repr__(self) -> str:
        return f"KeepBits({self.bits})"


Precision: TypeAlias = Literal["float16", "bfloat16"] | KeepBits | None


def check_precision(value: Any) -> Precision:
    if value is None or isinstance(value, KeepBits):
        return value
    if isinstance(value, str) and value in ("float16", "bfloat16"):
        return "float16" if value == "float16" else "bfloat16"
    raise ArgumentError(f"A precision is 'float16', 'bfloat16' or fst.KeepBits(n), not {value!r}.")


def precision_to_json(precision: Precision) -> Any:
    return {"keep_bits": precision.bits} if isinstance(precision, KeepBits) else precision


def precision_from_json(value: Any) -> Precision:
    return KeepBits(value["keep_bits"]) if isinstance(value, dict) else check_precision(value)


def stored_dtype(dtype: np.dtype[Any], precision: Precision) -> np.dtype[Any]:
    """Return the dtype on disk of floats that are rounded to `precision`."""
    if precision == "float16":
        return np.dtype(np.float16)
    return np.dtype(np.float32) if precision == "bfloat16" else dtype


def round_to(values: Array, precision: Precision) -> Array:
    """Round floats of native byte order. Raise OverflowError if one would become infinite."""
    if precision is None:
        return values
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
