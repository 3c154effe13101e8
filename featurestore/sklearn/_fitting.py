"""Many estimators at once: each step by the method that suits it, in passes that they share."""

import time
from collections.abc import Sequence
from typing import Any

from dask.base import tokenize
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import StandardScaler

from featurestore._base.interrupts import interruptible
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._designs import Designs
from featurestore.sklearn._jobs import Job, Shared, alive
from featurestore.sklearn._linear import fit_linear, fits_of
from featurestore.sklearn._linear_cv import fit_linear_cv
from featurestore.sklearn._search import fit_searches
from featurestore.sklearn._steps import can_fit, fit_step
from featurestore.sklearn._together import train_together


@interruptible
def fit_all(jobs: Sequence[Job], shared: Shared) -> None:
    """Fit the jobs' estimators. An error that concerns one job alone is left in its `error`."""
    start = time.perf_counter()
    waiting = {job: _earlier_steps(job) for job in jobs}
    while level := {job: steps.pop(0) for job, steps in waiting.items() if steps and not job.error}:
        _fit_earlier(level, shared)
    _fit_last(alive(jobs), shared)
    for job in jobs:
        job.seconds = (time.perf_counter() - start) / len(jobs)


def _earlier_steps(job: Job) -> list[Any]:
    """Return the steps to fit before the last."""
    *steps, last = estimators.steps_of(job.estimator)
    if estimators.starts_afresh(last):
        for step in steps:
            if can_fit(step) and not isinstance(step, FrozenEstimator):
                estimators.forget(step)
    # The sums for a linear model hold all that a scaler needs.
    if estimators.is_linear(last) and steps and type(steps[-1]) is StandardScaler:
        job.scaler = (steps.pop(), job.rows)
    return steps


def _fit_earlier(level: dict[Job, Any], shared: Shared) -> None:
    """Fit a step of each job. Equal steps on the same input are fitted once."""
    keys = {
        job: (id(job.rows), job.inputs, tokenize(step) if len(level) > 1 else None)
        for job, step in level.items()
    }
    distinct: dict[Any, Job] = {}
    for job, step in level.items():
        distinct.setdefault(keys[job], Job(step, job.rows, job.before, is_model=False))
    _fit_last(list(distinct.values()), shared)
    for job, step in level.items():
        fitted = distinct[keys[job]]
        vars(step).update(vars(fitted.estimator))
        job.before, job.error = (*job.before, fitted.estimator), fitted.error


def _fit_last(jobs: Sequence[Job], shared: Shared) -> None:
    searches, linear, incremental = [], [], []
    for job in jobs:
        if estimators.is_search(job.last):
            if job.is_model or not estimators.is_fitted(job.last):
                searches.append(job)
        elif estimators.is_linear(job.last):
            linear.append(job)
        elif estimators.learns_in_batches(job.last) and len(jobs) > 1:
            incremental.append(job)
        else:
            with job.guard():
                fit_step(job.last, job.before, shared.take(job.rows), shared.options, job.model)
    if incremental:
        train_together(incremental, shared)
    if linear:
        designs = Designs(shared)
        fits = fits_of(linear, designs)
        fit_linear([fit for fit in fits if not hasattr(fit.job.last, "cv")], designs)
        if tuned := [fit for fit in fits if hasattr(fit.job.last, "cv")]:
            fit_linear_cv(tuned, designs)
    if searches:
        fit_searches(searches, shared, fit_all)
