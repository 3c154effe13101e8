"""`pca`: principal components from a few streaming passes.

Each pass multiplies the covariance matrix, which is never formed, by a block of vectors. The
blocks span a Krylov space (Musco and Musco, 2015), which needs far fewer passes than power
iteration where the spectrum is flat.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA

from featurestore import _dask
from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._base.rows import Array
from featurestore._training.batches import batch_rows, require_finite, sample, scan
from featurestore._training.cluster import on_parts
from featurestore._training.data import Data, resolve
from featurestore.errors import ArgumentError, SchemaError

# Up to this many features, or this many for each vector of a block, the covariance is formed.
_EXACT_FEATURES, _EXACT_BLOCKS = 1024, 6
# Passes end when one adds less than this share to the explained variance.
_TOLERANCE = 0.005
_LEAST_PASSES, _MOST_PASSES = 3, 12


def pca(
    data: Any,
    n_components: int,
    *,
    x: Any = "x",
    whiten: bool = False,
    seed: int | None = 0,
    passes: int | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Any:
    """Return a fitted `sklearn.decomposition.PCA`, from a few streaming passes.

    Narrow rows (up to 1,024 features, or about six times the components) take one pass, and the
    result is exact. Passes run on the active dask client, if there is one. On top of `memory` it
    holds a matrix of features by components for each pass, and three more.

    Parameters
    ----------
    data, x
        As in `fit`.
    seed
        Fixes the random start.
    passes
        How many passes wide rows get. By default they go on until the explained variance grows by
        under 0.5%, which takes from 3 to 12.

    Examples
    --------
    >>> pca = fst.sklearn.pca(train, 256)  # doctest: +SKIP
    >>> reduced = fst.sklearn.transform(pca, store)  # doctest: +SKIP
    """
    budget, seed = parse_size(memory), resolve_seed(seed)
    rows = resolve(data, budget, x=x)
    rows.require_numbers("x")
    count, width = whole_number(n_components, "n_components", minimum=1), rows.width()
    if count > min(len(rows), width) or len(rows) < 2:
        raise ArgumentError(
            f"{rows.where}: cannot find {count:,} components of {len(rows):,} rows with {width:,} "
            "features. n_components may be at most the smaller of those, and it takes two rows."
        )
    if passes is not None:
        whole_number(passes, "passes", minimum=1)
    dtype = np.dtype(np.float32 if rows.empty("x").dtype.char in "ef" else np.float64)
    block = count + max(count // 8, 16)
    generator = np.random.default_rng(seed)
    with scan(sample(rows, block, generator), budget, size=block) as batches:
        start = next(batches)["x"].astype(dtype)
    covariance = _Covariance(rows, start.mean(0, np.float64).astype(dtype), budget, progress)
    if width <= max(_EXACT_FEATURES, _EXACT_BLOCKS * block):
        variances, vectors = _largest(covariance.times(None), count)
        components = vectors.T
    else:
        start -= covariance.shift
        start = np.concatenate([start, np.zeros((block - len(start), width), dtype)])
        variances, components = _krylov(covariance, start.T, count, passes, generator)

    model = PCA(count, whiten=whiten)
    components = np.ascontiguousarray(components, dtype)
    # scikit-learn's choice of sign: each component's largest entry is positive.
    components *= np.sign(components[np.arange(count), np.abs(components).argmax(1)])[:, None]
    rest = min(len(rows), width) - count
    vars(model).update(
        components_=components,
        mean_=covariance.mean.astype(dtype),
        explained_variance_=variances.astype(dtype),
        explained_variance_ratio_=(variances / (covariance.trace or 1)).astype(dtype),
        singular_values_=np.sqrt(variances * (len(rows) - 1)).astype(dtype),
        noise_variance_=max(covariance.trace - variances.sum(), 0) / rest if rest else 0.0,
        n_components_=count,
        n_samples_=len(rows),
        n_features_in_=width,
    )
    return model


@dataclass
class _Sums:
    """Sums over rows less a shift near their mean, so that a large mean costs no digits."""

    values: Array
    squares: float
    product: Array


def _sums(data: Data, shift: Array, vectors: Array | None, memory: int, label: Any = None) -> _Sums:
    width = len(shift)
    dtype = np.float64 if vectors is None else vectors.dtype
    columns = width if vectors is None else vectors.shape[1]
    sums = _Sums(np.zeros(width), 0.0, np.zeros((width, columns), dtype, order="F"))
    gemm = linalg.get_blas_funcs("gemm", dtype=dtype)
    # Each batch reads and writes the whole product, which few rows would not repay.
    size = max(batch_rows(width, memory), min(columns, 256))
    with scan(data, memory, size=size, label=label) as batches, np.errstate(all="ignore"):
        for batch in batches:
            rows = batch.pop("x").astype(dtype, copy=False)
            rows -= shift
            sums.values += rows.sum(0)
            sums.squares += float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))
            right = rows.T if vectors is None else gemm(1, vectors, rows.T, trans_a=True)
            gemm(1, rows.T, right, 1, sums.product, trans_b=True, overwrite_c=True)
            del rows, right
    return sums


class _Covariance:
    """The covariance matrix of the data. `mean` and `trace` are known after the first product."""

    def __init__(self, data: Data, shift: Array, memory: int, progress: bool) -> None:
        self._data, self.shift, self._memory, self._progress = data, shift, memory, progress
        self._passes = itertools.count(1)
        self.mean, self.trace = shift, 0.0

    def times(self, vectors: Array | None) -> Array:
        """Return its product with the columns of `vectors`, or with None the matrix itself."""
        data, arguments = self._data, (self.shift, vectors, self._memory)
        label = f"PCA, pass {next(self._passes)}" if self._progress else None
        if (client := _dask.active_client()) is None:
            sums = _sums(data, *arguments, label)
        else:
            parts = (part for _, part in on_parts(client, _sums, data, *arguments, label=label))
            sums = next(parts)
            for part in parts:
                sums.values = sums.values + part.values
                sums.squares += part.squares
                sums.product = sums.product + part.product
        if not np.isfinite(sums.squares):
            require_finite(data, "x", self._memory)
            raise SchemaError(f"{data.where}: {data.name('x')} is too large to square. Scale it.")
        offset, product = sums.values / len(data), sums.product
        self.mean = self.shift + offset
        self.trace = max(float(sums.squares - sums.values @ offset), 0) / (len(data) - 1)
        along = offset.astype(product.dtype)
        product -= np.outer(len(data) * along, along if vectors is None else along @ vectors)
        product /= len(data) - 1
        return product


def _krylov(
    covariance: _Covariance,
    block: Array,
    count: int,
    passes: int | None,
    generator: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the largest variances, and their directions as rows."""
    width, size = block.shape
    basis: list[Array] = []
    # The covariance within the basis. Only its upper triangle is filled.
    projected, explained = np.empty((0, 0)), 0.0
    for number in range(1, min(passes or _MOST_PASSES, width // size) + 1):
        basis.append(_orthonormal(block, basis, generator))
        del block
        block = covariance.times(basis[-1])
        projected = np.pad(projected, (0, size))
        projected[:, -size:] = np.concatenate([part.T @ block for part in basis])
        variances, vectors = _largest(projected, count)
        gain, explained = variances.sum() - explained, variances.sum()
        if passes is None and number >= _LEAST_PASSES and gain <= _TOLERANCE * explained:
            break
    components = np.zeros((count, width), block.dtype)
    del block
    for weights in np.split(vectors.astype(components.dtype), len(basis)):
        components += weights.T @ basis.pop(0).T
    return variances, components


def _orthonormal(block: Array, basis: list[Array], generator: np.random.Generator) -> Array:
    """Return orthonormal columns that span what `block` adds to the basis. It is overwritten."""
    # Where the data has too low a rank to add anything, a little noise supplies new directions.
    noise = generator.random(block.shape[::-1], block.dtype).T
    noise -= 0.5
    noise *= np.finfo(block.dtype).eps * np.maximum(block.max(0), -block.min(0)) + 1e-30
    block += noise
    del noise
    # One round leaves rounding errors that are as large as a small remainder.
    for _ in range(2 if basis else 1):
        for part in basis:
            block -= part @ (part.T @ block)
        block = linalg.qr(block, overwrite_a=True, mode="economic", check_finite=False)[0]
    return block


def _largest(matrix: Array, count: int) -> tuple[Array, Array]:
    size = len(matrix)
    values, vectors = linalg.eigh(matrix, lower=False, subset_by_index=(size - count, size - 1))
    return np.maximum(values[::-1], 0), vectors[:, ::-1]
