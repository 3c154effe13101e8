"""Principal axes by block Krylov iteration (Musco and Musco, 2015).

Each pass multiplies the covariance matrix, which is never formed, by a block of vectors. That needs
far fewer passes than power iteration where the spectrum is flat.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from featurestore._base.rows import Array

# Fractions of the explained variance. Passes end when the last one added less than `_LEAST_GAIN`,
# or when a pessimistic estimate of what the next would add is less than `_SHORTFALL`.
_LEAST_GAIN, _SHORTFALL = 0.005, 0.0075
_LEAST_PASSES, _MOST_PASSES = 2, 12


def block_size(count: int) -> int:
    """Return the vectors in a block: `count`, oversampled."""
    return count + max(count // 8, 16)


def resolution(dtype: np.dtype[Any]) -> float:
    """Return the share of the largest variance below which products in `dtype` blur the others."""
    return 100 * float(np.finfo(dtype).eps)


def block_krylov(
    times: Callable[[Array], Array],
    start: Array,
    count: int,
    passes: int | None,
    generator: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the largest variances, and their axes as rows.

    `times` multiplies the covariance by columns, and `start` has up to a block of centred rows.
    Without `passes`, it runs until it converges.
    """
    width, size = start.shape[1], block_size(count)
    # Rows of the data are a warm start, and noise reaches the directions that they lack.
    block = np.pad(start, ((0, size - len(start)), (0, 0))).T
    del start
    _add_noise(block, 0.05, generator)
    basis: list[Array] = []
    # The covariance within the basis. Only its upper triangle is filled.
    projected, previous = np.empty((0, 0)), np.zeros(count)
    for number in range(1, min(passes or _MOST_PASSES, width // size) + 1):
        basis.append(_orthonormal(block, basis))
        del block
        block = times(basis[-1])
        projected = np.pad(projected, (0, size))
        _add_noise(block, np.finfo(block.dtype).eps, generator)
        projected[:, -size:] = _orthogonalise(basis, block)
        _orthogonalise(basis, block)
        estimate = _rayleigh_ritz(projected, _gram(block), count, resolution(block.dtype))
        gain, previous = (estimate.variances - previous).sum(), estimate.variances
        explained = _capped_sum(estimate.variances, resolution(block.dtype))
        converged = gain <= _LEAST_GAIN * explained or estimate.shortfall <= _SHORTFALL * explained
        if passes is None and number >= _LEAST_PASSES and converged:
            break
    basis.append(block)
    components = np.zeros((count, width), block.dtype)
    del block
    for weights in np.split(estimate.weights.astype(components.dtype), len(basis)):
        components += weights.T @ basis.pop(0).T
    return estimate.variances, components


def _capped_sum(variances: Array, least: float) -> float:
    """Return the explained variance, with each term capped at twice a one-over-rank decay.

    Otherwise one huge component would be nearly all of it, and any error in the rest would pass.
    """
    ranks, last = np.arange(1, len(variances) + 1), max(variances[-1], least * variances[0])
    return float(np.minimum(variances, 2 * last * ranks[-1] / ranks).sum())


class _Estimate(NamedTuple):
    variances: Array
    # Each component as a combination of the basis, followed by the residual of the last product.
    weights: Array
    # How much more variance another pass might explain.
    shortfall: float


def _rayleigh_ritz(projected: Array, gram: Array, count: int, least: float) -> _Estimate:
    """Return the best components so far. `gram` is that of the last product's residual."""
    size = len(gram)
    values, vectors = top_eigenpairs(projected, min(len(projected), 2 * size))
    last = vectors[-size:]
    residuals = last.T @ gram @ last
    # The bound supposes that each residual's direction has the variance of the last component.
    half_gaps = (values[:count] - values[count - 1]) / 2
    bound = (np.sqrt(half_gaps**2 + residuals.diagonal()[:count].clip(0)) - half_gaps).sum()
    rank = np.count_nonzero(values > least * values[0])
    if rank < count:
        return _Estimate(values[:count], np.pad(vectors[:, :count], ((0, size), (0, 0))), bound)
    # The Nyström approximation puts the residual to use, which is worth about half a pass.
    roots = np.sqrt(values[:rank])
    inner = np.diag(roots**2) + residuals[:rank, :rank] / np.outer(roots, roots)
    variances, rotation = top_eigenpairs(inner, count)
    factor = np.concatenate([vectors[:, :rank] * roots, last[:, :rank] / roots])
    gained = variances.sum() - values[:count].sum()
    return _Estimate(variances, factor @ rotation / np.sqrt(variances), bound - gained)


def _add_noise(block: Array, fraction: Any, generator: np.random.Generator) -> None:
    """Where the data has too low a rank to fill a block, this supplies the other directions."""
    noise = generator.random(block.shape[::-1], block.dtype).T
    noise -= 0.5
    noise *= fraction * np.maximum(block.max(0), -block.min(0)) + 1e-30
    block += noise


def _orthogonalise(basis: list[Array], block: Array) -> Array:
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
            _orthogonalise(basis, block)
        values, vectors = linalg.eigh(_gram(block), driver="evd")
        if values[0] > 1e-8 * values[-1] > 1e-50:
            # Several times as fast as QR, but only for columns that are far from dependent.
            block = ((vectors / np.sqrt(values)).astype(block.dtype).T @ block.T).T
            if values[0] > 1e-3 * values[-1]:
                break
        else:
            _orthogonalise(basis, block)
            block = linalg.qr(block, overwrite_a=True, mode="economic", check_finite=False)[0]
    return block


def top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues and their vectors, as columns. It reads the upper triangle."""
    values, vectors = linalg.eigh(matrix, lower=False, driver="evd")
    return np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]
