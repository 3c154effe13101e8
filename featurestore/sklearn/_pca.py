"""`pca`: principal components from a few streaming passes.

Each pass multiplies the covariance matrix, which is never formed, by a block of vectors. The
blocks span a Krylov space (Musco and Musco, 2015), which needs far fewer passes than power
iteration where the spectrum is flat.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._base.rows import Array
from featurestore._compute.apply import summed
from featurestore._compute.batches import batch_rows, require_finite, sample, scan
from featurestore._compute.data import Data
from featurestore._errors import ArgumentError, SchemaError
from featurestore._roles import resolve

# Up to this many features, or this many for each vector of a block, the covariance is formed.
_EXACT_FEATURES, _EXACT_BLOCKS = 1024, 6
# Fractions of the explained variance. Passes end when the last one added less than `_LEAST_GAIN`,
# or when a pessimistic estimate of what the next would add is less than `_SHORTFALL`.
_LEAST_GAIN, _SHORTFALL = 0.005, 0.0075
_LEAST_PASSES, _MOST_PASSES = 2, 12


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
        How many passes wide rows get. By default they go on until the explained variance is within
        about 1% of the best, which takes from 2 to 12.

    Examples
    --------
    >>> pca = fst.sklearn.pca(store, 2)
    >>> reduced = fst.sklearn.transform(pca, store)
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
    if not np.isfinite(start).all():
        require_finite(rows, "x", budget)
    covariance = _Covariance(rows, start.mean(0, np.float64).astype(dtype), budget, progress)
    if width <= max(_EXACT_FEATURES, _EXACT_BLOCKS * block):
        variances, vectors = _largest(covariance.times(None), count)
        components = vectors.T
    else:
        start -= covariance.shift
        start = np.pad(start, ((0, block - len(start)), (0, 0))).T
        # Rows of the data are a head start, and noise reaches the directions that they lack.
        _add_noise(start, 0.05, generator)
        variances, components = _krylov(covariance, start, count, passes, generator)

    model = PCA(count, whiten=whiten)
    components = np.ascontiguousarray(components, dtype)
    variances = np.minimum(variances, covariance.trace)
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


class _Sums(NamedTuple):
    """Sums over rows less a shift near their mean, so that a large mean costs no digits."""

    values: Array
    squares: float
    product: Array


def _sums(data: Data, shift: Array, vectors: Array | None, memory: int, label: Any = None) -> _Sums:
    width = len(shift)
    dtype = np.float64 if vectors is None else vectors.dtype
    columns = width if vectors is None else vectors.shape[1]
    values, squares, product = np.zeros(width), 0.0, np.zeros((width, columns), dtype, order="F")
    gemm = linalg.get_blas_funcs("gemm", dtype=dtype)
    # Each batch reads and writes the whole product, which few rows would not repay.
    size = max(batch_rows(width, memory), min(columns, 256))
    with scan(data, memory, size=size, label=label) as batches, np.errstate(all="ignore"):
        for batch in batches:
            rows = batch.pop("x").astype(dtype, copy=False)
            rows -= shift
            values += rows.sum(0)
            squares += float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))
            right = rows.T if vectors is None else gemm(1, vectors, rows.T, trans_a=True)
            gemm(1, rows.T, right, 1, product, trans_b=True, overwrite_c=True)
            del rows, right
    return _Sums(values, squares, product)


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
        sums = _Sums(*summed(_sums, data, *arguments, label=label))
        if not np.isfinite(sums.squares):
            require_finite(data, "x", self._memory)
            raise SchemaError(f"{data.where}: {data.name('x')} is too large to square. Scale it.")
        offset, product = sums.values / len(data), np.require(sums.product, requirements="W")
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
        basis.append(_orthonormal(block, basis))
        del block
        block = covariance.times(basis[-1])
        projected = np.pad(projected, (0, size))
        _add_noise(block, np.finfo(block.dtype).eps, generator)
        projected[:, -size:] = _remove(basis, block)
        _remove(basis, block)
        found = _extract(projected, _gram(block), count)
        gain, explained = found.variances.sum() - explained, found.variances.sum()
        converged = gain <= _LEAST_GAIN * explained or found.shortfall <= _SHORTFALL * explained
        if passes is None and number >= _LEAST_PASSES and converged:
            break
    basis.append(block)
    components = np.zeros((count, width), block.dtype)
    del block
    for weights in np.split(found.weights.astype(components.dtype), len(basis)):
        components += weights.T @ basis.pop(0).T
    return found.variances, components


class _Estimate(NamedTuple):
    variances: Array
    # Each component as a combination of the basis, followed by the remainder of the last product.
    weights: Array
    # How much more variance another pass might explain.
    shortfall: float


def _extract(projected: Array, gram: Array, count: int) -> _Estimate:
    """Return the best components so far. `gram` is that of the last product's remainder."""
    size = len(gram)
    values, vectors = _largest(projected, min(len(projected), 2 * size))
    last = vectors[-size:]
    residuals = last.T @ gram @ last
    # The bound supposes that each residual's direction has the variance of the last component.
    half_gaps = (values[:count] - values[count - 1]) / 2
    bound = (np.sqrt(half_gaps**2 + residuals.diagonal()[:count].clip(0)) - half_gaps).sum()
    sound = np.count_nonzero(values > 1e-6 * values[0])
    if sound < count:
        return _Estimate(values[:count], np.pad(vectors[:, :count], ((0, size), (0, 0))), bound)
    # The Nyström approximation puts the remainder to use, which is worth about half a pass.
    roots = np.sqrt(values[:sound])
    inner = np.diag(roots**2) + residuals[:sound, :sound] / np.outer(roots, roots)
    variances, turn = _largest(inner, count)
    factor = np.concatenate([vectors[:, :sound] * roots, last[:, :sound] / roots])
    gained = variances.sum() - values[:count].sum()
    return _Estimate(variances, factor @ turn / np.sqrt(variances), bound - gained)


def _add_noise(block: Array, fraction: Any, generator: np.random.Generator) -> None:
    """Where the data has too low a rank to fill a block, this supplies the other directions."""
    noise = generator.random(block.shape[::-1], block.dtype).T
    noise -= 0.5
    noise *= fraction * np.maximum(block.max(0), -block.min(0)) + 1e-30
    block += noise


def _remove(basis: list[Array], block: Array) -> Array:
    """Subtract from `block` its projection on the basis, and return the coordinates of that."""
    coordinates = [np.empty((0, block.shape[1]), block.dtype)]
    for part in basis:
        coordinates.append(part.T @ block)
        block -= (coordinates[-1].T @ part.T).T
    return np.concatenate(coordinates)


def _gram(block: Array) -> Array:
    """Return `block.T @ block`, in float64 so that squares neither overflow nor blur."""
    gram = np.zeros((block.shape[1],) * 2)
    for start in range(0, len(block), 4096):
        rows = block[start : start + 4096].astype(np.float64)
        gram += rows.T @ rows
    return gram


def _orthonormal(block: Array, basis: list[Array]) -> Array:
    """Return orthonormal columns for a block that is orthogonal to the basis."""
    # Columns that are nearly dependent magnify rounding errors, and take a second round.
    for number in range(2):
        if number:
            _remove(basis, block)
        values, vectors = linalg.eigh(_gram(block), driver="evd")
        if values[0] > 1e-8 * values[-1] > 1e-50:
            # Several times as fast as QR, but only for columns that are far from dependent.
            block = ((vectors / np.sqrt(values)).astype(block.dtype).T @ block.T).T
            if values[0] > 1e-3 * values[-1]:
                break
        else:
            _remove(basis, block)
            block = linalg.qr(block, overwrite_a=True, mode="economic", check_finite=False)[0]
    return block


def _largest(matrix: Array, count: int) -> tuple[Array, Array]:
    values, vectors = linalg.eigh(matrix, lower=False, driver="evd")
    return np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]
