"""`KMeans`: the clusters of its own `fit`, from a pass for each seed and each iteration."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from featurestore._base.rows import Array
from featurestore._compute.passes import Passes, pack
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._plan.budget import joint_models_bytes
from featurestore._solvers.kmeans import Points, Run, lloyd, plus_plus, trials
from featurestore.sklearn import _private as private
from featurestore.sklearn._context import Context, Job, pick


def fit_kmeans(job: Job, context: Context) -> None:
    step, options, features = job.last, context.options, context.features(job.before)
    data, count = context.take(job.rows), step.n_clusters
    private.validate_parameters(step)
    _check_init(step, features.width)
    if len(data) < count:
        raise SchemaError(
            f"{data.where} has {len(data):,} rows, but KMeans needs at least {count:,}. Ask for "
            "fewer clusters."
        )
    weights = pick(context.weights, job.rows) if job.is_model else None
    if weights is not None and not weights.any():
        raise SchemaError(f"{data.where}: all rows to fit on have weight zero.")
    # The seeds depend on the order of a fold's rows, which are read in ascending order.
    places = None if job.rows is None else job.rows.argsort(kind="stable").argsort()
    passes = Passes(data, options.memory, progress=options.progress)
    weights = np.ones(len(data), np.uint8) if weights is None else weights
    with passes.repeated():
        points, best = Points(passes, features, weights, places, count), None
        for starts in _starts(step, points, options.memory):
            for run in lloyd(points, starts, step.tol, step.max_iter):
                if best is None or (run.inertia < best.inertia and _differs(run, best)):
                    best = run
    assert best is not None
    if (distinct := len(np.unique(best.labels))) < count:
        warn(
            f"The rows make fewer distinct clusters ({distinct}) than n_clusters ({count}), "
            "perhaps since some are duplicates.",
            ConvergenceWarning,
        )
    # A fit to a few made-up rows sets the private attributes that its methods need.
    line = np.arange(float(count))[:, None]
    vars(step).update(vars(KMeans(count, init=line).fit(line)) | step.get_params(deep=False))
    step.cluster_centers_, step.labels_ = best.centres + points.mean, best.labels
    step.inertia_, step.n_iter_ = best.inertia, best.iterations
    context.describe_input(job)


def _check_init(step: Any, width: int) -> None:
    if callable(step.init):
        raise ArgumentError(
            "KMeans would give all the rows to a function as init. Call it on a sample of them, "
            "and pass its centres as init."
        )
    if not isinstance(step.init, str) and np.shape(step.init) != (step.n_clusters, width):
        raise SchemaError(
            f"KMeans needs {step.n_clusters:,} centres of {width:,} features as init, but those "
            f"given have the shape {np.shape(step.init)}."
        )


def _starts(step: Any, points: Points, memory: int) -> Iterator[Array]:
    """Yield the first centres of as many runs as can share passes, until there are `n_init`."""
    if not isinstance(step.init, str):
        if step.n_init not in ("auto", 1):
            warn("KMeans makes one run from the centres in init, whatever n_init.", RuntimeWarning)
        yield (check_array(step.init, dtype=points.dtype) - points.mean)[None]
        return
    count, random = step.n_clusters, check_random_state(step.random_state)
    runs = step.n_init if step.n_init != "auto" else 10 if step.init == "random" else 1
    size = len(points) * points.dtype.itemsize * (trials(count) + 1) + 24 * count * len(points.mean)
    for group in pack(((run, size) for run in range(runs)), joint_models_bytes(memory)):
        if step.init == "random":
            chances = points.weights / points.weights.sum()
            seeds = [random.choice(len(points), count, replace=False, p=chances) for _ in group]
            yield points.take(np.concatenate(seeds)).reshape(len(group), count, -1)
        else:
            wide = private.SEEDING_SUMS_IN_FLOAT64
            yield plus_plus(points, count, len(group), random, in_float64=wide)


def _differs(run: Run, other: Run) -> bool:
    """Whether a run has other clusters, and not only other numbers for them."""
    renumbered = np.zeros(len(run.centres), other.labels.dtype)
    renumbered[run.labels] = other.labels
    return not np.array_equal(renumbered[run.labels], other.labels)
