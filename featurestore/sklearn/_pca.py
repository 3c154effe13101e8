"""scikit-learn's PCA, fitted in a few streaming passes: as a step, or by `pca`."""

import functools
import itertools
import numbers
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA
from sklearn.utils import check_random_state

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import batch_rows, gather, require_finite, sample
from featurestore._compute.data import Block, Data
from featurestore._compute.moments import (
    Moments,
    Request,
    Sums,
    find_moments,
    require_finite_moments,
    sum_pass,
)
from featurestore._compute.names import record_names
from featurestore._compute.passes import MATRIX_ROWS, Features, pack
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.budget import joint_models_bytes, sketch_bytes
from featurestore._plan.plan import Order
from featurestore._roles import resolve
from featurestore._solvers.pca import block_krylov, block_size, resolution, top_eigenpairs
from featurestore._solvers.problems import is_narrow
from featurestore.sklearn import _private as private
from featurestore.sklearn._context import Context, Job, raise_first_error
from featurestore.sklearn._options import Options

# Up to this many features, or this many for each vector of a block, the covariance is quicker than
# the randomized method.
_EXACT_FEATURES, _EXACT_BLOCKS = 1024, 6


@one_bar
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
    data, x, progress
        As in `fit`.
    whiten
        Scale each component's output to unit variance.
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
    budget = parse_size(memory)
    rows, count = resolve(data, budget, x=x), whole_number(n_components, "n_components", minimum=1)
    if passes is not None:
        whole_number(passes, "passes", minimum=1)
    rows.require_rows("fit on")
    job = Job(PCA(count, whiten=whiten, svd_solver="randomized"))
    fit_pcas([job], Context(rows, Options(Order(budget), progress)), resolve_seed(seed), passes)
    raise_first_error([job])
    record_names(job.last, rows)
    return job.last.set_params(svd_solver="auto")


class _Spectrum(NamedTuple):
    """The largest variances, with their axes as rows. `trace` is the sum of all variances."""

    rows: int
    mean: Array
    trace: float
    variances: Array
    axes: Array


def fit_pcas(
    jobs: Sequence[Job], context: Context, seed: int | None = None, passes: int | None = None
) -> None:
    """Fit each job's PCA. Those that form the covariance matrix share a pass."""
    exact: dict[object, list[Job]] = defaultdict(list)
    memory = context.options.memory
    for job in jobs:
        with job.guard():
            step, features = job.last, context.features(job.before)
            data, width = context.take(job.rows), features.width
            _check(step, data, width)
            count, solver = step.n_components, step.svd_solver
            is_count = isinstance(count, numbers.Integral)
            is_small = is_count and width <= max(_EXACT_FEATURES, _EXACT_BLOCKS * block_size(count))
            may_estimate = is_count and count > 0 and solver in ("auto", "randomized")
            must_estimate = may_estimate and solver == "randomized"
            if is_small or (is_narrow(width, memory) and not must_estimate):
                exact[id(job.rows), job.inputs].append(job)
            elif may_estimate:
                drawn = (
                    check_random_state(step.random_state).randint(2**31) if seed is None else seed
                )
                random = np.random.default_rng(drawn)
                spectrum = _randomized(data, features, count, passes, random, context.options)
                _set_components(job, spectrum, context)
            else:
                _fit_in_memory(job, data, context)
    sizes = [(each, 8 * context.features(each[0].before).width ** 2) for each in exact.values()]
    for groups in pack(sizes, joint_models_bytes(memory)):
        _fit_exactly(groups, context)


def _check(step: Any, data: Data, width: int) -> None:
    private.validate_parameters(step)
    count, rows = step.n_components, len(data)
    if rows < 2 or (isinstance(count, numbers.Integral) and int(count) > min(rows, width)):
        raise SchemaError(
            f"{data.where}: cannot find {count or 'the'} components of {rows:,} rows with "
            f"{width:,} features. n_components may be at most the smaller of those, and it takes "
            "two rows."
        )
    if count == "mle" and rows < width:
        raise SchemaError(
            f"{data.where}: n_components='mle' needs as many rows as features, but there are "
            f"{rows:,} and {width:,}. Give a number."
        )


def _fit_exactly(groups: list[list[Job]], context: Context) -> None:
    """The jobs of a group have the same input, and so the same covariance matrix."""
    requests = [
        Request(context.features(job.before), context.counts(job.rows), matrix=np.float64)
        for job, *_ in groups
    ]
    moments_of = find_moments(context.passes, requests, "PCA")
    for group, request in zip(groups, requests, strict=True):
        moments = moments_of[request]()
        rows = round(moments.weight)
        squares, vectors = top_eigenpairs(moments.scatter, min(rows, len(moments.mean)))
        trace = moments.variance.sum() * rows / (rows - 1)
        spectrum = _Spectrum(rows, moments.mean, trace, squares / (rows - 1), vectors.T)
        for job in group:
            _set_components(job, spectrum, context)


def _fit_in_memory(job: Job, data: Data, context: Context) -> None:
    """Find every component of rows that are too wide for the covariance, if they are few."""
    step, features, memory = job.last, context.features(job.before), context.options.memory
    if (size := 8 * features.width * min(len(data), features.width)) > sketch_bytes(memory):
        raise ArgumentError(
            f"PCA with n_components={step.n_components!r} and svd_solver={step.svd_solver!r} needs "
            f"every component of {features.width:,} features. Give a whole number with "
            f"svd_solver='auto', or raise memory to {-(-size // 2**20):,}MB."
        )
    rows = _finite(features(gather(data, "x", memory)), data, memory)
    whole = PCA(svd_solver="full", copy=False).fit(rows)
    variances = whole.explained_variance_.astype(np.float64)
    spectrum = _Spectrum(len(data), whole.mean_, variances.sum(), variances, whole.components_)
    _set_components(job, spectrum, context)


def _finite(rows: Array, data: Data, memory: int) -> Array:
    if not np.isfinite(rows).all() and data.empty("x").dtype.kind == "f":
        require_finite(data, "x", memory)
    return rows


def _randomized(
    data: Data,
    features: Features,
    count: int,
    passes: int | None,
    generator: np.random.Generator,
    options: Options,
) -> _Spectrum:
    data, memory = data.only("x"), options.memory
    start = features(gather(sample(data, block_size(count), generator), "x", memory))
    start = _finite(start.astype(features.float_type, copy=False), data, memory)
    for working in start.dtype, np.dtype(np.float64):
        shift = start.mean(0, np.float64).astype(working)
        covariance = _Covariance(data, features, shift, options)
        variances, axes = block_krylov(covariance.times, start - shift, count, passes, generator)
        # float32 is twice as quick, but loses a variance that is tiny beside the largest.
        weakest = min(variances[-1], max(covariance.trace - variances.sum(), 0))
        if working == np.float64 or weakest >= resolution(working) * variances[0]:
            break
    return _Spectrum(len(data), covariance.mean, covariance.trace, variances, axes)


def _set_components(job: Job, spectrum: _Spectrum, context: Context) -> None:
    """Keep as many components as `n_components` asks for, in scikit-learn's attributes."""
    (rows, mean, trace, variances, axes), count = spectrum, job.last.n_components
    if count == "mle":
        count = private.likeliest_components(variances, rows)
    elif count is not None and 0 < count < 1:
        count = variances.cumsum().searchsorted(count * trace, "right") + 1
    variances, dtype = np.minimum(variances[:count], trace), context.features(job.before).float_type
    count, components = len(variances), np.array(axes[:count], dtype, order="C")
    # scikit-learn's choice of sign: each component's largest entry is positive.
    components *= np.sign(components[np.arange(count), np.abs(components).argmax(1)])[:, None]
    rest = min(rows, len(mean)) - count
    vars(job.last).update(
        components_=components,
        mean_=mean.astype(dtype),
        explained_variance_=variances.astype(dtype),
        explained_variance_ratio_=(variances / (trace or 1)).astype(dtype),
        singular_values_=np.sqrt(variances * (rows - 1)).astype(dtype),
        noise_variance_=dtype.type(max(trace - variances.sum(), 0) / rest) if rest else 0.0,
        n_components_=count,
        n_samples_=rows,
    )
    context.describe_input(job)


class _Covariance:
    """The covariance matrix of the features. `mean` and `trace` are known after the first product.

    Rows are multiplied less a `shift` near their mean, so that a large mean costs no digits.
    """

    def __init__(self, data: Data, features: Features, shift: Array, options: Options) -> None:
        self._data, self._features, self._shift, self._options = data, features, shift, options
        self._passes = itertools.count(1)
        self.mean, self.trace = shift, 0.0

    def times(self, vectors: Array) -> Array:
        """Return its product with the columns of `vectors`."""
        number, rows, memory = next(self._passes), len(self._data), self._options.memory
        work = functools.partial(_sums, self._features, self._shift, vectors, number == 1)
        label = "PCA" if self._options.progress else None
        size = batch_rows(max(len(self._shift), self._data.width()), memory)
        size = max(size, min(vectors.shape[1], MATRIX_ROWS))
        moments, product = sum_pass(self._data, work, memory, label, size)
        if number == 1:
            require_finite_moments(moments, self._data, memory)
            self.mean, self.trace = moments.mean, moments.variance.sum() * rows / (rows - 1)
        product = np.require(product, requirements="W")
        offset = (self.mean - self._shift).astype(product.dtype)
        product -= np.outer(rows * offset, offset @ vectors)
        product /= rows - 1
        return np.asarray(product)


@np.errstate(all="ignore")
def _sums(
    features: Features, shift: Array, vectors: Array, with_moments: bool, batches: Iterator[Block]
) -> list[Moments | Array]:
    """Return the moments, and `X.T @ X @ vectors` of the shifted rows."""
    sums = Sums(len(shift), dtype=shift.dtype)
    product = np.zeros(vectors.shape, shift.dtype, order="F")
    gemm = linalg.get_blas_funcs("gemm", [product])
    for batch in batches:
        rows = features(batch.pop("x"))
        if with_moments:
            sums.add(rows)
        rows = np.require(rows, shift.dtype, "W").T
        rows -= shift[:, None]
        scores = gemm(1, vectors, rows, trans_a=True)
        gemm(1, rows, scores, 1, product, trans_b=True, overwrite_c=True)
        del rows
    return [sums.finish(), product]
