"""A column's rows, or a sample of them, placed in two dimensions."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute import matrices
from featurestore._compute.passes import blas_threads, map_rows
from featurestore._errors import ArgumentError, ArgumentTypeError, TooLargeError
from featurestore._explore.markup import counted, printable, sample_note
from featurestore._explore.plots.labels import brief
from featurestore._plan.view import View

# To place every row, a projection is fitted to this many.
_FITTED_ROWS = 5000
# All points go to the browser in one message.
_MOST_POINTS = 20_000_000

# It takes a matrix of rows, and gives two coordinates for each, or NaN.
_Projection = Callable[[Array], Array]


@dataclass(frozen=True)
class Embedding:
    """`points` are those of the rows at `positions`, in random order. `sample` was fitted to.

    `traces` are what `trace` makes of those rows' features, and tell whether they have changed.
    """

    positions: Indices
    points: Array
    sample: Indices
    axes: tuple[str, str]
    title: str
    note: str
    trace: Callable[[Array], Array]
    traces: Array


def embed(
    view: View,
    name: str,
    reducer: Any,
    most: int | None,
    seed: int | None,
    memory: int,
    *,
    progress: bool,
) -> Embedding:
    """Place a sample of `most` rows. With None, place all rows, on axes of no particular scale."""
    spec = matrices.numeric_spec(view, name, "an embedding")
    matrices.require_rows(view, "an embedding")
    usable = callable(getattr(reducer, "fit_transform", reducer)) and not isinstance(reducer, type)
    if reducer is not None and not usable:
        raise ArgumentTypeError(
            f"reducer must be an object with fit_transform, such as TSNE(), or a function; not "
            f"{reducer!r:.60}."
        )
    if most is None and len(view) > _MOST_POINTS:
        raise TooLargeError(
            f"{view.location}: a map holds at most {_MOST_POINTS:,} points, and this view has "
            f"{len(view):,} rows. Give sample= a number, or narrow the view with take or filter."
        )
    count = _FITTED_ROWS if most is None else most
    sample, matrix = matrices.sample_matrix(view, name, count, seed, memory, progress=progress)
    streamed = most is None and len(sample) < len(view)
    count = len(view) if streamed else len(sample)
    finite = matrices.finite_rows(matrix)
    if not finite.any():
        raise ArgumentError(
            f"{view.location}: every sampled row of {name!r} is empty or holds NaN or infinity, so "
            f"none can be placed. store[{name!r}].describe() shows which features are missing."
        )
    sample, matrix = sample[finite], matrices.keep_rows(matrix, finite)
    trace: Callable[[Array], Array] = _weighted_sums
    traces = trace(matrix)
    if reducer is None:
        # NumPy and SciPy each have a pool of BLAS threads, which spin while the other works.
        with blas_threads(1 if streamed else None):
            points, shares, project = _principal_components(matrix)
        method, axes = "PCA", [f"PC {i + 1} ({s:.1%} of variance)" for i, s in enumerate(shares)]
    else:
        method = printable(getattr(reducer, "__name__", type(reducer).__name__), 40)
        with progress_bar(method, None, enabled=progress, unit=""):
            points, project = _reduce(reducer, method, matrix, reusable=streamed)
        axes = [f"{method} 1", f"{method} 2"]
    del matrix
    if not np.isfinite(points).all(1).any():
        raise ArgumentError(f"{view.location}: {method} gave NaN or infinity for every row.")
    note = sample_note(count, len(view))
    if streamed:
        note += f", fitted to {len(sample):,}"
        trace = _standardized(project, points)
        points = map_rows(view, name, trace, memory, "Projecting" if progress else None)
    placed = np.flatnonzero(np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]))
    if len(placed) < count:
        note += f"; {count - len(placed):,} not finite, left out"
    # Drawn in stored order, the last class of a sorted store would cover the others.
    np.random.default_rng(0).shuffle(placed)
    title = f"{method} of {'the mean of ' * spec.is_ragged}{brief(name)}"
    positions = placed if streamed else sample[placed]
    points = points.take(placed, 0)
    traces = points if streamed else traces[placed]
    return Embedding(positions, points, sample, (axes[0], axes[1]), title, note, trace, traces)


@np.errstate(invalid="ignore", over="ignore")
def _weighted_sums(rows: Array) -> Array:
    weights = np.linspace(1, 2, rows.shape[1])
    return np.concatenate([np.vecdot(tile, weights) for tile in matrices.tiles(rows)])


def standardizer(points: Array) -> _Projection:
    """Return a function that centres and scales points like these, to fit them in float32."""
    points = points[np.isfinite(points).all(1)]
    centre = np.median(points, 0)
    scale = np.abs(points - centre).max(0)
    scale[scale == 0] = 1
    return lambda others: ((others - centre) / scale).astype(np.float32)


def _standardized(project: _Projection, fitted: Array) -> _Projection:
    standardize = standardizer(fitted)

    def place(rows: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            return standardize(project(rows))

    return place


def _reduce(
    reducer: Any, method: str, matrix: Array, *, reusable: bool
) -> tuple[Array, _Projection]:
    """Return the points of `matrix`, and a projection that is valid if it must be `reusable`."""
    from sklearn.base import clone

    dtype, is_function = matrix.dtype, not hasattr(reducer, "fit_transform")
    advice = (
        "sample=None fits to a sample and then places the other rows. Use a reducer with a "
        "transform method, such as PCA or UMAP, or give sample= a number."
    )
    if reusable and not is_function and not hasattr(reducer, "transform"):
        raise ArgumentError(f"{method} cannot place rows that it was not fitted to, but {advice}")
    # A copy, since the user's own may be fitted to all rows and still in use.
    model = reducer if is_function else clone(reducer, safe=False)
    # Nothing says that it is safe on several of the pass's threads at once.
    one_thread = threading.Lock()

    def project(rows: Array) -> Array:
        points, finite = np.full((len(rows), 2), np.nan), matrices.finite_rows(rows)
        if finite.any():
            transform = model if is_function else model.transform
            with one_thread:
                points[finite] = _apply(transform, rows[finite].astype(dtype, copy=False))
        return points

    if not (reusable and is_function):
        return _apply(model if is_function else model.fit_transform, matrix), project
    # A function that fits anew on each call would lay unrelated maps over each other.
    again = project(matrix[: -(-len(matrix) // 4)])
    points = _apply(model, matrix)
    moved = np.nan_to_num(np.abs(again - points[: len(again)]))
    if (np.median(moved, 0) > np.nan_to_num(np.nanstd(points, 0)) / 4 + 1e-6).any():
        raise ArgumentError(
            f"{method} put {counted(len(again), 'row')} elsewhere when it got them without the "
            f"others, but {advice}"
        )
    return points, project


def _apply(transform: Callable[[Array], Any], matrix: Array) -> Array:
    points = np.asarray(transform(matrix))
    if points.ndim != 2 or len(points) != len(matrix) or points.shape[1] < 2:
        raise ArgumentError(
            f"The reducer turned {len(matrix):,} rows into shape {points.shape}, but a plot "
            "needs two components for each. Give it n_components=2."
        )
    return points[:, :2].astype(np.float64)


def _principal_components(matrix: Array) -> tuple[Array, Array, _Projection]:
    """Return two scores a row, their shares of the variance, and the projection that gives them.

    It overwrites `matrix`.
    """
    mean = matrix.mean(0, np.float64)
    matrix -= mean
    components, shares = np.zeros((2, matrix.shape[1]), matrix.dtype), np.zeros(2)
    if scale := float(max(matrix.max(), -matrix.min())):
        matrix /= scale  # So that no square overflows.
        total = sum(np.square(tile, dtype=np.float64).sum() for tile in matrices.tiles(matrix))
        values, right = matrices.principal_axes(matrix, 2, iterations=7)
        components[: len(values)] = right
        shares[: len(values)] = np.square(values) / total
    # A large mean must be subtracted first, to avoid cancellation. A small one is cheaper after.
    centre, is_small = mean.astype(matrix.dtype), np.abs(mean).max() < 16 * scale

    def project(rows: Array) -> Array:
        # A dot product for each row takes half the time of a product with so narrow a matrix.
        if is_small and rows.dtype == components.dtype:
            return np.asarray(np.vecdot(rows[:, None], components) - components @ mean)
        tiles = matrices.tiles(rows)
        return np.concatenate([np.vecdot((tile - centre)[:, None], components) for tile in tiles])

    return (matrix @ components.T).astype(np.float64) * scale, shares, project
