"""`pca`: scikit-learn's PCA, fitted in a few streaming passes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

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
from featurestore._compute.batches import batch_rows, gather, require_finite, sample
from featurestore._compute.data import Block, Data
from featurestore._compute.moments import Moments, Sums, require_finite_moments, sum_pass
from featurestore._compute.names import record_names
from featurestore._compute.passes import MATRIX_ROWS
from featurestore._errors import ArgumentError
from featurestore._roles import resolve
from featurestore._solvers.pca import block_krylov, block_size, resolution, top_eigenpairs

# Up to this many features, or this many for each vector of a block, the covariance is formed.
_EXACT_FEATURES, _EXACT_BLOCKS = 1024, 6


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
        about 1% of the best, which takes from 2 to 12. They are made again in float64 if the
        variances differ too widely for float32.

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
    block, generator = block_size(count), np.random.default_rng(seed)
    start = gather(sample(rows, block, generator), "x", budget).astype(dtype)
    if not np.isfinite(start).all():
        require_finite(rows, "x", budget)
    for working in dtype, np.dtype(np.float64):
        shift = start.mean(0, np.float64).astype(working)
        covariance = _Covariance(rows, shift, budget, progress)
        if width <= max(_EXACT_FEATURES, _EXACT_BLOCKS * block):
            variances, vectors = top_eigenpairs(covariance.times(None), count)
            components = vectors.T
            break
        variances, components = block_krylov(
            covariance.times, start - shift, count, passes, generator
        )
        # float32 is twice as quick, but loses a variance that is tiny beside the largest.
        weakest = min(variances[-1], max(covariance.trace - variances.sum(), 0))
        if working == np.float64 or weakest >= resolution(working) * variances[0]:
            break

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
    record_names(model, rows)
    return model


class _Covariance:
    """The covariance matrix of the data. `mean` and `trace` are known after the first product.

    Rows are multiplied less a `shift` near their mean, so that a large mean costs no digits.
    """

    def __init__(self, data: Data, shift: Array, memory: int, progress: bool) -> None:
        self._data, self._shift, self._memory, self._progress = data, shift, memory, progress
        self._passes = itertools.count(1)
        self.mean, self.trace = shift, 0.0

    def times(self, vectors: Array | None) -> Array:
        """Return its product with the columns of `vectors`, or with None its upper triangle."""
        number, rows = next(self._passes), len(self._data)
        work = functools.partial(_sums, self._shift, vectors, number == 1)
        label = f"PCA, pass {number}" if self._progress else None
        columns = 1 if vectors is None else vectors.shape[1]
        size = max(batch_rows(len(self._shift), self._memory), min(columns, MATRIX_ROWS))
        moments, product = sum_pass(self._data, work, self._memory, label, size)
        if number == 1:
            require_finite_moments(moments, self._data, self._memory)
            self.mean, self.trace = moments.mean, moments.variance.sum() * rows / (rows - 1)
        if vectors is None:
            return np.asarray(moments.scatter / (rows - 1))
        product = np.require(product, requirements="W")
        offset = (self.mean - self._shift).astype(product.dtype)
        product -= np.outer(rows * offset, offset @ vectors)
        product /= rows - 1
        return np.asarray(product)


@np.errstate(all="ignore")
def _sums(
    shift: Array, vectors: Array | None, with_moments: bool, batches: Iterator[Block]
) -> list[Moments | Array]:
    """Return the moments, and `X.T @ X @ vectors` of the shifted rows."""
    sums = Sums(len(shift), matrix=np.float64 if vectors is None else None, dtype=shift.dtype)
    product = np.zeros(0 if vectors is None else vectors.shape, shift.dtype, order="F")
    gemm = linalg.get_blas_funcs("gemm", [product])
    for batch in batches:
        if with_moments:
            sums.add(batch["x"])
        if vectors is not None:
            rows = batch.pop("x").astype(shift.dtype, copy=False).T
            rows -= shift[:, None]
            scores = gemm(1, vectors, rows, trans_a=True)
            gemm(1, rows, scores, 1, product, trans_b=True, overwrite_c=True)
            del rows
    return [sums.finish(), product]
