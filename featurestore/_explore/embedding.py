"""A sample of a column's rows, placed in two dimensions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._explore.markup import printable, sample_note
from featurestore._plan.view import View
from featurestore._search import features


@dataclass(frozen=True)
class Embedding:
    positions: Indices
    points: Array
    axes: tuple[str, str]
    title: str
    note: str


def embed(
    view: View, name: str, reducer: Any, most: int, seed: int | None, memory: int, *, progress: bool
) -> Embedding:
    spec = features.numeric_spec(view, name, "an embedding")
    features.require_rows(view, "an embedding")
    usable = callable(getattr(reducer, "fit_transform", reducer)) and not isinstance(reducer, type)
    if reducer is not None and not usable:
        raise ArgumentTypeError(
            f"reducer must be an object with fit_transform, such as TSNE(), or a function; not "
            f"{reducer!r:.60}."
        )
    positions, matrix = features.sample_matrix(view, name, most, seed, memory, progress=progress)
    note = sample_note(len(positions), len(view))
    finite = features.finite_rows(matrix)
    if not finite.any():
        raise ArgumentError(
            f"{view.location}: every sampled row of {name!r} is empty or holds NaN or infinity, so "
            f"none can be placed. store[{name!r}].describe() shows which features are missing."
        )
    if not finite.all():
        note += f"; {len(finite) - finite.sum():,} not finite, left out"
    positions, matrix = positions[finite], features.keep_rows(matrix, finite)
    if reducer is None:
        points, shares = _principal_components(matrix)
        method, axes = "PCA", [f"PC {i + 1} ({s:.1%} of variance)" for i, s in enumerate(shares)]
    else:
        points = np.asarray(_reduce(reducer, matrix), np.float64)
        if points.ndim != 2 or len(points) != len(matrix) or points.shape[1] < 2:
            raise ArgumentError(
                f"The reducer turned {len(matrix):,} rows into shape {points.shape}, but a plot "
                "needs two components for each. Give it n_components=2."
            )
        method = getattr(reducer, "__name__", type(reducer).__name__)
        axes = [f"{method} 1", f"{method} 2"]
    title = f"{method} of {'the mean of ' * spec.is_ragged}{printable(name, 40)}"
    # Drawn in stored order, the last class of a sorted store would cover the others.
    order = np.random.default_rng(0).permutation(len(points))
    return Embedding(positions[order], points[order, :2], (axes[0], axes[1]), title, note)


def _reduce(reducer: Any, matrix: Array) -> Any:
    from sklearn.base import clone

    if not hasattr(reducer, "fit_transform"):
        return reducer(matrix)
    # A copy, since the user's own may be fitted to all rows and still in use.
    return clone(reducer, safe=False).fit_transform(matrix)


def _principal_components(matrix: Array) -> tuple[Array, Array]:
    """Return two scores a row, and each one's share of the variance. It overwrites `matrix`."""
    from sklearn.utils.extmath import randomized_svd

    matrix -= matrix.mean(0, np.float64)
    points, shares = np.zeros((len(matrix), 2)), np.zeros(2)
    if scale := float(max(matrix.max(), -matrix.min())):
        matrix /= scale  # So that no square overflows.
        total = sum(np.square(tile, dtype=np.float64).sum() for tile in features.tiles(matrix))
        left, values, _ = randomized_svd(matrix, min(2, *matrix.shape), random_state=0)
        points[:, : len(values)] = left * values.astype(np.float64) * scale
        shares[: len(values)] = np.square(values) / total
    return points, shares
