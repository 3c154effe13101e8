"""Columns as matrices of features, and samples of their rows."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size, resolve_seed, whole_number
from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import collect
from featurestore._compute.passes import as_matrix
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._format.schema import ColumnSpec
from featurestore._plan.budget import pooled_sample_bytes, sample_read_memory
from featurestore._plan.view import View
from featurestore._read.labels import check_labels
from featurestore._read.rows import read, read_lengths
from featurestore._read.scan import scan


def is_label(spec: ColumnSpec) -> bool:
    return not spec.is_ragged and spec.values.row_items == 1


def is_numeric(spec: ColumnSpec) -> bool:
    return spec.dtype.kind in "biuf"


def numeric_spec(view: View, name: str, purpose: str) -> ColumnSpec:
    """Return the spec of a column of real numbers, and refuse any other."""
    spec = view.spec(name)
    if not is_numeric(spec):
        advice = (
            "Store their parts or magnitudes." if spec.dtype.kind == "c" else "Use value_counts."
        )
        raise ArgumentTypeError(
            f"{view.location}: {purpose} needs real numbers, but column {name!r} holds "
            f"{spec.describe()}. {advice}"
        )
    return spec


def require_rows(view: View, purpose: str) -> None:
    if not len(view):
        raise ArgumentError(f"{view.location}: {purpose} needs rows, and this view has none.")


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if it holds every value of `dtype`, and otherwise float64."""
    return np.promote_types(dtype, np.float32)


def row_matrix(view: View, name: str, position: int) -> Array:
    """Return the features of one row, as a matrix of one row."""
    return as_matrix(read(view.select([name]), np.array([position]))[name])


def draw(view: View, most: int, seed: int | None) -> Indices:
    """Return at most `most` positions, drawn evenly from the whole view, in random order."""
    count = min(whole_number(most, "sample", minimum=1), len(view))
    return np.random.default_rng(resolve_seed(seed)).choice(len(view), count, replace=False)


def within(view: View, name: str, drawn: Indices, budget: int) -> Indices:
    """Return, sorted, the first of the drawn positions whose rows fit a budget. At least one."""
    spec = view.spec(name)
    if spec.is_ragged:
        sizes = read_lengths(view.take(drawn), name) * spec.values.row_bytes
        count = int(np.cumsum(sizes).searchsorted(budget, "right"))
    else:
        count = budget // view.row_bytes(name)
    return np.sort(drawn[: max(count, 1)])


def affordable(view: View, name: str, drawn: Indices, row_cost: int, memory: int) -> Indices:
    """Return as many of the drawn positions as fit `memory` at `row_cost` bytes each."""
    least = min(len(drawn), 8)
    if memory < least * row_cost:
        raise ArgumentError(
            f"{view.location}: memory={format_size(memory)!r} is too little for a sample of column "
            f"{name!r}, which takes {format_size(row_cost)} a row. Give it more."
        )
    return drawn[: memory // row_cost]


def sample_matrix(
    view: View, name: str, most: int, seed: int | None, memory: int, *, progress: bool
) -> tuple[Indices, Array]:
    """Return sampled positions and their features as floats, in at most half of `memory`."""
    spec = view.spec(name)
    dtype, width = float_type(spec.dtype), spec.values.row_items
    drawn = affordable(
        view, name, draw(view, most, seed), 2 * (width * dtype.itemsize + 64), memory
    )
    positions = within(view, name, drawn, pooled_sample_bytes(memory))
    label = "Sampling" if progress else None
    rows = view.select([name]).take(positions)
    with closing(scan(rows, sample_read_memory(memory), label=label)) as blocks:
        parts = (as_matrix(block[name]).astype(dtype, copy=False) for block in blocks)
        return positions, collect(parts, len(positions))


def tiles(matrix: Array, size: int = 1 << 20) -> Iterator[Array]:
    """Yield views of consecutive rows that each take about `size` bytes in float64."""
    step = max(size // (8 * matrix.shape[1]), 1)
    return (matrix[start : start + step] for start in range(0, len(matrix), step))


def finite_rows(matrix: Array) -> Array:
    """Return a mask of the rows that have no NaN and no infinity."""
    return np.concatenate([np.isfinite(tile).all(1) for tile in tiles(matrix)])


def keep_rows(matrix: Array, mask: Array) -> Array:
    """Move the rows of a mask to the front, in place, and return them."""
    kept = np.flatnonzero(mask)
    if len(kept) < len(matrix):
        for place, row in enumerate(kept.tolist()):
            matrix[place] = matrix[row]
    return matrix[: len(kept)]


def principal_axes(sample: Array, most: int, iterations: int) -> tuple[Array, Array]:
    """Return the largest singular values of centred rows, and their axes as rows.

    In memory passes are cheap, so this is quicker than `_solvers.pca`.
    """
    from sklearn.utils.extmath import randomized_svd

    count = min(most, *sample.shape)
    _, values, axes = randomized_svd(sample, count, n_iter=iterations, random_state=0)
    return values, axes


def labels_at(view: View, name: str, positions: Indices, purpose: str) -> Array:
    """Return the one value that each of these rows has in a column."""
    check_labels(view, name, purpose)
    return as_matrix(read(view.select([name]), positions)[name])[:, 0]
