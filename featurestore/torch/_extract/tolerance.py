"""Tolerances: whether two results are the same but for rounding."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from featurestore._base.rows import Array
from featurestore._format.precision import KeepBits, Precision

# How far kernels that sum in another order move a deep network's output, relative to its size.
# Accelerators multiply in TF32, which has the mantissa of float16.
_CPU, ACCELERATOR = 1e-4, 2e-3
_NARROW = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
# One value's error may be this many times the mean error.
_OUTLIER = 10
# The absolute tolerance, for a result that should be zero, such as the mean of normalised values.
_FLOOR = 1e-7
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}


def tolerance_of(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """Return the tolerance for a model that computes with these dtypes."""
    least = _CPU if device.type == "cpu" else ACCELERATOR
    return max([least, *(_NARROW.get(dtype, 0) for dtype in dtypes)])


def across_kernels(tolerance: float) -> float:
    """Return the tolerance between kernels that round differently, such as TF32 and float32.

    TF32 alone moves the last stage of ResNet-50 by about 0.01 of its mean size.
    """
    return min(15 * tolerance, 0.2)


def to_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.dequantize() if value.is_quantized else value.to_dense()
    narrow = value.is_floating_point() and value.itemsize < 4
    array: Array = (value.float() if narrow else value).numpy(force=True)
    return array


def _is_text(values: Array) -> bool:
    return bool(values.size) and isinstance(values.flat[0], str | bytes)


def agree(
    ours: Iterable[Any], theirs: Iterable[Any], tolerance: float, precision: Precision = None
) -> bool:
    """Compare rows within a mean relative error. `ours` may have been stored with a `precision`."""
    pairs = [(to_array(a), to_array(b)) for a, b in zip(ours, theirs, strict=True)]
    # NumPy 2.0 cannot compare text with numbers.
    if any(a.shape != b.shape or _is_text(a) != _is_text(b) for a, b in pairs):
        return False
    if all(np.array_equal(a, b) for a, b in pairs):
        return True
    a, b = (np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
    if not {a.dtype.kind, b.dtype.kind} & set("fc") or {a.dtype.kind, b.dtype.kind} & set("OSUTM"):
        # Rounding can flip the odd argmax.
        return bool(np.mean(a != b) <= tolerance)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return False
    wide = np.result_type(a, b, np.float64)
    allowed = np.concatenate([_rounding(row, precision).ravel() for _, row in pairs])[finite]
    a, b = a[finite].astype(wide), b[finite].astype(wide)
    error, size = np.maximum(abs(a - b) - allowed - _FLOOR, 0), abs(b)
    typical = np.sqrt(np.sum(size**2) / max(size.size, 1))
    return bool(
        error.sum() <= tolerance * size.sum()
        and np.all(error <= _OUTLIER * tolerance * (size + typical))
    )


def _rounding(row: Array, precision: Precision) -> Array:
    """Return the most that storing with a precision moves each value."""
    if precision is None:
        return np.zeros(row.shape)
    size = np.abs(np.nan_to_num(row)).astype(np.float64)
    if precision == "int8":
        return np.full(row.shape, size.max(initial=0) / 127)
    bits = precision.bits if isinstance(precision, KeepBits) else _MANTISSA_BITS[str(precision)]
    return np.asarray(size / 2 ** (bits + 1))
