"""Rows as pixels: images where they look like images, and otherwise strips of a heat map."""

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.matrices import is_numeric
from featurestore._format.schema import ColumnSpec

_CHANNELS = (1, 3, 4)


def image_axes(spec: ColumnSpec) -> tuple[int, ...] | None:
    """Return the order that puts a row's axes as height, width and channels, if there is one."""
    shape = spec.values.row_shape
    if spec.is_ragged or not is_numeric(spec):
        return None
    if len(shape) == 2:
        return (0, 1)
    if len(shape) == 3 and (shape[2] in _CHANNELS or shape[0] in _CHANNELS):
        return (0, 1, 2) if shape[2] in _CHANNELS else (1, 2, 0)
    return None


def holds_images(spec: ColumnSpec) -> bool:
    """Whether rows are shaped like pictures, and not like, say, a few tokens of wide features."""
    if (axes := image_axes(spec)) is None:
        return False
    short, long = sorted(spec.values.row_shape[axis] for axis in axes[:2])
    return short >= 4 and long <= 3 * short


def as_image(row: Array, spec: ColumnSpec, most: int) -> Array:
    """Return a copy of a row as (height, width) or (height, width, 3), at most `most` a side."""
    image = row.transpose(image_axes(spec))
    step = -(-max(image.shape[:2]) // most)
    image = image[::step, ::step]
    if image.ndim == 3:
        image = image[..., 0] if image.shape[2] == 1 else image[..., :3]
    return image.copy()


def to_rgb(images: Array) -> Array:
    """Return a stack of images as bytes of red, green and blue, all on one scale."""
    if images.dtype != np.uint8 or images.ndim == 3:
        values = np.where(np.isfinite(images), images.astype(np.float64), np.nan)
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        images = np.nan_to_num((values - low) / (high - low or 1) * 255).round().astype(np.uint8)
    return images if images.ndim == 4 else images[..., None].repeat(3, 3)


def narrowed(values: Array, step: int, axis: int) -> Array:
    """Return the means of each `step` consecutive entries along an axis, in float64."""
    starts = np.arange(0, values.shape[axis], step)
    counts = np.diff(starts, append=values.shape[axis])
    with np.errstate(invalid="ignore", over="ignore"):
        sums: Array = np.add.reduceat(values, starts, axis, np.float64)
    return sums / (counts if axis else counts[:, None])
