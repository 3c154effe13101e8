"""scikit-learn's linear models, fitted by the exact solvers."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet, LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

from featurestore._base.rows import Array
from featurestore._compute.penalty import alpha_of
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._solvers.logistic import solve_logistic
from featurestore._solvers.problems import Design, Problem, Scaling, Solution, is_narrow
from featurestore._solvers.ridge import solve_ridge
from featurestore.sklearn._context import Job
from featurestore.sklearn._estimators import forget
from featurestore.sklearn._linear.designs import Designs, Labels
from featurestore.sklearn._linear.gram import solve_discriminant, solve_elastic_net

# For each class. With fewer, scikit-learn warns that the labels look like a regression's targets.
MINIATURE_ROWS = 4


class Fit(NamedTuple):
    """A job with its labels, and the weight of each row of the data."""

    job: Job
    labels: Labels
    weights: Array | None


def fit_linear(fits: Sequence[Fit], designs: Designs) -> None:
    """Fit models that choose no penalty of their own, sharing passes."""
    problems, models = {}, {}
    for job, labels, weights in fits:
        with job.guard():
            design = designs.design(job, labels, weights)
            models[job] = miniature(job.last, labels, design)
            problems[job] = _problems(job, models[job], design, designs.context.options.memory)
    scalers: dict[Hashable, Any] = {}
    iterative = [job for job in problems if isinstance(job.last, LogisticRegression | LinearSVC)]
    direct = [job for job in problems if not isinstance(job.last, LogisticRegression | LinearSVC)]
    for solve, jobs in ((solve_ridge, direct), (solve_logistic, iterative)):
        if not jobs:
            continue
        name = type(jobs[0].last).__name__
        label = name if len(jobs) == 1 else f"{len(jobs)} fits of {name}"
        parts = iter(solve(designs.context.passes, [p for j in jobs for p in problems[j]], label))
        solutions = [_stack([next(parts) for _ in problems[job]]) for job in jobs]
        for job, solution in zip(jobs, solutions, strict=True):
            set_solution(job, models[job], solution, problems[job][0].design, scalers)
        if failed := [solution for solution in solutions if not solution.converged]:
            which = name if len(jobs) == 1 else f"{len(failed)} of {label}"
            warn(
                f"{which} failed to converge after {max(s.iterations or 0 for s in failed)} "
                "iteration(s). Increase max_iter or tol, or the penalty.",
                ConvergenceWarning,
            )


def _problems(job: Job, model: Any, design: Design, memory: int) -> list[Problem]:
    """Return what to solve for a job, whose miniature is `model`: for an SVM, each class apart."""
    step, width = job.last, design.features.width
    if isinstance(step, LogisticRegression):
        start = _start(step, job.start, design)
        return [Problem(design, alpha_of(step), step.tol, step.max_iter, start)]
    if isinstance(step, LinearSVC):
        # liblinear penalises the intercept, as the coefficient of a constant feature.
        penalty = 1 / (2 * step.C)
        of_intercept = penalty / step.intercept_scaling**2 if step.fit_intercept else 0
        problem = Problem(design, penalty, step.tol, step.max_iter, intercept_penalty=of_intercept)
        binary = design.targets.one_vs_rest()
        return [replace(problem, design=replace(design, targets=each)) for each in binary]
    if isinstance(step, LinearDiscriminantAnalysis):
        require_narrow(step, "its covariance", "Use RidgeClassifier", width, memory)
        if np.count_nonzero(design.weights) <= len(model.classes_):
            raise SchemaError(f"{type(step).__name__} needs more rows than classes. Train on more.")
        return [Problem(design, 0.0, solve=partial(solve_discriminant, step, model))]
    if isinstance(step, ElasticNet):
        advice = "Use SGDRegressor(penalty='elasticnet')"
        require_narrow(step, "an L1 penalty", advice, width, memory)
        start = _start(step, None, design)
        return [Problem(design, 0.0, solve=partial(solve_elastic_net, step, start))]
    if step.positive:
        require_narrow(step, "positive=True", "Leave it out", width, memory)
    if isinstance(step, LinearRegression):
        return [Problem(design, 0.0, getattr(step, "tol", 1e-6), positive=step.positive)]
    alpha = np.asarray(step.alpha, np.float64).ravel()
    # A direct solve takes `tol` for the least singular value, which Ridge does not mean by it.
    tol = 0.0 if is_narrow(width, memory) else step.tol
    return [Problem(design, alpha, tol, step.max_iter or 1000, positive=step.positive)]


def _start(step: Any, similar: Any, design: Design) -> tuple[Array, Array] | None:
    """Return the coefficients and intercepts of a warm start, or else those of a similar model."""
    start = step if step.warm_start and hasattr(step, "coef_") else similar
    coef = np.atleast_2d(getattr(start, "coef_", []))
    if coef.shape == (shape := (design.targets.width, design.features.width)):
        return coef, start.intercept_
    if start is step:
        raise ArgumentError(
            "warm_start=True needs the classes or targets and the features of the last fit, whose "
            f"coef_ has shape {coef.shape}, but this one's has {shape}."
        )
    return None


def _stack(parts: list[Solution]) -> Solution:
    """Join the solutions for each class."""
    if len(parts) == 1:
        return parts[0]
    return Solution(
        np.concatenate([part.coef for part in parts]),
        np.concatenate([part.intercept for part in parts]),
        parts[0].scaling,
        max(part.iterations or 0 for part in parts),
        all(part.converged for part in parts),
    )


def require_narrow(step: Any, option: str, advice: str, width: int, memory: int) -> None:
    if not is_narrow(width, memory):
        raise ArgumentError(
            f"{type(step).__name__} with {option} needs a matrix of {width:,} by {width:,} "
            f"features. {advice}, or raise memory to {-(-8 * width**2 // 2**20):,}MB."
        )


def miniature(step: Any, labels: Labels, design: Design, **parameters: Any) -> Any:
    """Return a copy of the step, fitted by scikit-learn to a few made-up rows.

    That checks its parameters, and gives every attribute the type and shape that this version of
    scikit-learn expects. The values are then replaced.
    """
    codes, width = design.targets.codes, design.targets.width
    if codes is not None and codes.ndim == 1:
        y = np.repeat(np.asarray(labels.classes), MINIATURE_ROWS)
    else:
        y = np.tile([[0], [0], [1], [1]], width).squeeze()
    quick = {"class_weight": None, "tol": 1e9, "max_iter": 100, "verbose": 0, "precompute": False}
    features, dtype, given = 1, design.features.dtype, step.get_params(deep=False)
    if isinstance(step, LinearDiscriminantAnalysis):
        # The features bound the number of its components, and must vary by more than `tol`.
        features, dtype = min(width, design.features.width), design.features.float_type
        quick["tol"] = 1e-4
    elif given.get("positive"):
        del quick["tol"]
    quick |= parameters
    x = np.random.default_rng(0).uniform(0, 9, (len(y), features)).astype(dtype)
    # The parameters are replaced first, since a generator of folds cannot be cloned.
    model = copy.copy(step).set_params(**{k: v for k, v in quick.items() if k in given})
    return clone(model).fit(x, y)


def adopt(step: Any, model: Any) -> None:
    """Give a step the fitted attributes of another in place of its own."""
    forget(step)
    parameters = model.get_params(deep=False)
    vars(step).update({name: v for name, v in vars(model).items() if name not in parameters})


def set_solution(
    job: Job, model: Any, solution: Solution, design: Design, scalers: dict[Hashable, Any]
) -> None:
    """Give a job's last step the attributes of its miniature `model`, with the solution's values.

    Its scaler joins the fitted steps. Jobs with the same inputs share one there, from `scalers`.
    """
    adopt(step := job.last, model)
    if job.scaler is not None:
        _set_scaling(job.scaler[0], solution.scaling)
        job.before += (scalers.setdefault(design.inputs, job.scaler[0]),)
    # Far from the origin, a product in float32 would lose the digits that the fit has kept.
    dtype = np.float64 if solution.scaling.is_far else step.coef_.dtype
    step.coef_ = np.array(solution.coef.reshape(*step.coef_.shape[:-1], -1), dtype, order="C")
    if design.intercept:
        step.intercept_ = solution.intercept.astype(dtype).reshape(np.shape(step.intercept_))[()]
    step.n_features_in_ = design.features.width
    if (like := getattr(step, "n_iter_", None)) is not None:
        iterations = 1 if solution.iterations is None else solution.iterations
        step.n_iter_ = np.full_like(like, iterations) if np.ndim(like) else iterations
    for name, value in solution.attributes.items():
        setattr(step, name, value.astype(dtype) if isinstance(value, np.ndarray) else value)
    if hasattr(step, "rank_"):
        if (values := solution.singular_values) is None:
            del step.rank_, step.singular_
        else:
            step.singular_ = values[: np.count_nonzero(design.weights)].astype(dtype)
            step.rank_ = solution.rank


def _set_scaling(scaler: Any, scaling: Scaling) -> None:
    moments = scaling.moments
    assert moments is not None
    scaler.fit(np.zeros((1, len(moments.mean))))
    scaler.n_samples_seen_ = type(scaler.n_samples_seen_)(moments.weight)
    for name, values in {
        "mean_": moments.mean,
        "var_": moments.variance,
        "scale_": scaling.scale,
    }.items():
        if getattr(scaler, name) is not None:
            setattr(scaler, name, values.copy())
