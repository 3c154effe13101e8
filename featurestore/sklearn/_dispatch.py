"""Many estimators at once: each step by the method that suits it, in passes that they share."""

import time
from collections.abc import Sequence
from typing import Any

from dask.base import tokenize
from sklearn.preprocessing import StandardScaler

from featurestore._base.interrupts import interruptible
from featurestore._base.progress import progress_bar
from featurestore._compute.apply import first_rows
from featurestore._compute.batches import through
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._boosting import fit_boosting
from featurestore.sklearn._calibration import fit_calibration
from featurestore.sklearn._context import Context, Job, alive
from featurestore.sklearn._incremental.epochs import fit_incrementally
from featurestore.sklearn._kmeans import fit_kmeans
from featurestore.sklearn._linear.fit import fit_linear_models
from featurestore.sklearn._model_selection.search import fit_searches
from featurestore.sklearn._options import Options
from featurestore.sklearn._pca import fit_pcas
from featurestore.sklearn._selection import fit_selector


@interruptible
def fit_all(jobs: Sequence[Job], context: Context) -> None:
    """Fit the jobs' estimators. An error that concerns one job alone is left in its `error`."""
    start = time.perf_counter()
    waiting = {job: _earlier_steps(job) for job in jobs}
    count = 1 + max(map(len, waiting.values()), default=0)
    shown = context.options.progress and count > 1
    with progress_bar("Pipeline", count, enabled=shown, unit="steps") as advance:
        while level := {job: s.pop(0) for job, s in waiting.items() if s and not job.error}:
            _fit_earlier(level, context)
            advance(1)
        _fit_last(alive(jobs), context)
        advance(1)
    for job in jobs:
        job.seconds = (time.perf_counter() - start) / len(jobs)


def _earlier_steps(job: Job) -> list[Any]:
    """Return the steps to fit before the last."""
    *steps, last = estimators.steps_of(job.estimator)
    # The sums for a linear model hold all that a scaler needs.
    if estimators.is_linear(last) and steps and type(steps[-1]) is StandardScaler:
        job.scaler = (steps.pop(), job.rows)
    return steps


def _fit_earlier(level: dict[Job, Any], context: Context) -> None:
    """Fit a step of each job. Equal steps on the same input are fitted once."""
    keys = {
        job: (id(job.rows), job.inputs, tokenize(step) if len(level) > 1 else None)
        for job, step in level.items()
    }
    distinct: dict[Any, Job] = {}
    for job, step in level.items():
        distinct.setdefault(keys[job], Job(step, job.rows, job.before, is_model=False))
    _fit_last(list(distinct.values()), context)
    for job, step in level.items():
        fitted = distinct[keys[job]]
        vars(step).update(vars(fitted.estimator))
        job.before, job.error = (*job.before, fitted.estimator), fitted.error


def _fit_last(jobs: Sequence[Job], context: Context) -> None:
    searches, linear, pcas, incremental = [], [], [], []
    for job in jobs:
        if _stays(job.last, context.options):
            continue
        if estimators.is_search(job.last):
            searches.append(job)
        elif estimators.is_pca(job.last):
            pcas.append(job)
        elif estimators.is_linear(job.last):
            linear.append(job)
        elif estimators.learns_in_batches(job.last):
            incremental.append(job)
        else:
            with job.guard():
                _fit_alone(job, context)
    fit_pcas(pcas, context)
    fit_incrementally(incremental, context)
    fit_linear_models(linear, context)
    if searches:
        fit_searches(searches, context, fit_all)


def _stays(step: Any, options: Options) -> bool:
    """Whether a step is frozen, or fitted and unable to go on learning with the others."""
    is_done = options.goes_on and not estimators.learns_in_batches(step)
    return estimators.is_frozen(step) or (
        is_done and estimators.learns(step) and estimators.is_fitted(step)
    )


def _fit_alone(job: Job, context: Context) -> None:
    """Fit a step that makes passes of its own, or none."""
    step, before, data, options = job.last, job.before, context.take(job.rows), context.options
    if estimators.is_kmeans(step):
        fit_kmeans(job, context)
    elif estimators.is_boosting(step):
        fit_boosting(step, before, data, options)
    elif estimators.is_calibration(step):
        fit_calibration(step, before, data, options)
    elif estimators.is_selector(step):
        fit_selector(step, before, data, options)
    elif estimators.is_stateless(step) and not hasattr(step, "n_features_in_"):
        step.fit(through(before, first_rows(data, options.memory)))
