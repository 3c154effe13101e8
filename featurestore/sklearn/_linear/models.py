"""scikit-learn's linear models, fitted by the exact solvers."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression

from featurestore._base.rows import Array
from featurestore._compute.penalty import alpha_of, is_given
from featurestore._errors import ArgumentError, warn
from featurestore._solvers.logistic import solve_logistic
from featurestore._solvers.problems import Design, Problem, Scaling, Solution, is_narrow
from featurestore._solvers.ridge import solve_ridge
from featurestore.sklearn._context import Job
from featurestore.sklearn._estimators import forget
from featurestore.sklearn._linear.designs import Designs, Labels

# For each class. With fewer, scikit-learn warns that the labels look like a regression's targets.
MINIATURE_ROWS = 4


class Fit(NamedTuple):
    """A job with its labels, and the weight of each row of the data."""

    job: Job
    labels: Labels
    weights: Array | None


def check_linear(step: Any) -> None:
    """Refuse parameters that ask for another objective than the solvers have."""
    if not isinstance(step, LogisticRegression):
        return
    sgd = "Use SGDClassifier(loss='log_loss') with penalty='l1' or 'elasticnet'."
    penalty = getattr(step, "penalty", "deprecated")
    refused = {
        "penalty": (penalty in ("l1", "elasticnet"), sgd),
        "solver": (
            step.solver == "liblinear",
            "That solver penalises the intercept and fits each class apart. Leave solver out.",
        ),
        "dual": (is_given(step, "dual") and step.dual, "Leave it out."),
        "multi_class": (
            getattr(step, "multi_class", None) in ("ovr", "multinomial"),
            "Leave it out: more than two classes get the multinomial loss.",
        ),
    }
    for name in ("l1_ratio", "l1_ratios"):
        if penalty == "deprecated" and is_given(step, name):
            ratio = getattr(step, name)
            refused[name] = (np.any(ratio) or np.asarray(ratio).size > 1, sgd)
    for name, (is_refused, advice) in refused.items():
        if is_refused:
            raise ArgumentError(
                f"{type(step).__name__} cannot be fitted out of core with "
                f"{name}={getattr(step, name)!r}. {advice}"
            )


def fit_linear(fits: Sequence[Fit], designs: Designs) -> None:
    """Fit LinearRegression, Ridge, RidgeClassifier and LogisticRegression, sharing passes."""
    problems, models = {}, {}
    for job, labels, weights in fits:
        with job.guard():
            design = designs.design(job, labels, weights)
            models[job] = miniature(job.last, labels, design)
            problems[job] = _problem(job, design, designs.context.options.memory)
    scalers: dict[Design, Any] = {}
    for solve, is_logistic in ((solve_ridge, False), (solve_logistic, True)):
        jobs = [job for job in problems if isinstance(job.last, LogisticRegression) == is_logistic]
        if not jobs:
            continue
        name = type(jobs[0].last).__name__
        label = name if len(jobs) == 1 else f"{len(jobs)} fits of {name}"
        solutions = solve(designs.context.passes, [problems[job] for job in jobs], label)
        for job, solution in zip(jobs, solutions, strict=True):
            set_solution(job, models[job], solution, problems[job].design, scalers)
        if failed := [solution for solution in solutions if not solution.converged]:
            which = name if len(jobs) == 1 else f"{len(failed)} of {label}"
            warn(
                f"{which} failed to converge after {max(s.iterations or 0 for s in failed)} "
                "iteration(s). Increase max_iter or tol, or the penalty.",
                ConvergenceWarning,
            )


def _problem(job: Job, design: Design, memory: int) -> Problem:
    step, width = job.last, design.features.width
    if isinstance(step, LogisticRegression):
        penalty = alpha_of(step)
        start = step if step.warm_start and hasattr(step, "coef_") else job.start
        if start is step and step.coef_.shape != (design.targets.width, width):
            raise ArgumentError(
                f"warm_start=True needs the classes and features of the last fit, whose coef_ has "
                f"shape {step.coef_.shape}, but this one's has {(design.targets.width, width)}."
            )
        if np.shape(getattr(start, "coef_", [])) != (design.targets.width, width):
            return Problem(design, penalty, step.tol, step.max_iter)
        return Problem(design, penalty, step.tol, step.max_iter, (start.coef_, start.intercept_))
    if step.positive:
        require_narrow(step, "positive=True", "Leave it out", width, memory)
    if isinstance(step, LinearRegression):
        return Problem(design, 0.0, getattr(step, "tol", 1e-6), positive=step.positive)
    alpha = np.asarray(step.alpha, np.float64).ravel()
    # A direct solve takes `tol` for the least singular value, which Ridge does not mean by it.
    tol = 0.0 if is_narrow(width, memory) else step.tol
    return Problem(design, alpha, tol, step.max_iter or 1000, positive=step.positive)


def require_narrow(step: Any, option: str, advice: str, width: int, memory: int) -> None:
    if not is_narrow(width, memory):
        raise ArgumentError(
            f"{type(step).__name__} with {option} needs a matrix of {width:,} by {width:,} "
            f"features. {advice}, or raise memory to {-(-8 * width**2 // 2**20):,}MB."
        )


def miniature(step: Any, labels: Labels, design: Design, **parameters: Any) -> Any:
    """Return a copy of the step, fitted by scikit-learn to a few made-up rows of one feature.

    That checks its parameters, and gives every attribute the type and shape that this version of
    scikit-learn expects. The values are then replaced.
    """
    codes, width = design.targets.codes, design.targets.width
    if codes is not None and codes.ndim == 1:
        y = np.repeat(np.asarray(labels.classes), MINIATURE_ROWS)
    else:
        y = np.tile([[0], [0], [1], [1]], width).squeeze()
    x = np.resize([-1, 1], (len(y), 1)).astype(design.features.dtype)
    quick = {"class_weight": None, "tol": 1e9, "max_iter": 100, "verbose": 0} | parameters
    given = step.get_params(deep=False)
    if given.get("positive"):
        del quick["tol"]
    # The parameters are replaced first, since a generator of folds cannot be cloned.
    model = copy.copy(step).set_params(**{k: v for k, v in quick.items() if k in given})
    return clone(model).fit(x, y)


def adopt(step: Any, model: Any) -> None:
    """Give a step the fitted attributes of another in place of its own."""
    forget(step)
    parameters = model.get_params(deep=False)
    vars(step).update({name: v for name, v in vars(model).items() if name not in parameters})


def set_solution(
    job: Job, model: Any, solution: Solution, design: Design, scalers: dict[Design, Any]
) -> None:
    """Give a job's last step the attributes of its miniature `model`, with the solution's values.

    Its scaler joins the fitted steps. Jobs with one design share one there, from `scalers`.
    """
    adopt(step := job.last, model)
    if job.scaler is not None:
        _set_scaling(job.scaler[0], solution.scaling)
        job.before += (scalers.setdefault(design, job.scaler[0]),)
    # Far from the origin, a product in float32 would lose the digits that the fit has kept.
    dtype = np.float64 if solution.scaling.is_far else step.coef_.dtype
    step.coef_ = np.array(solution.coef.reshape(*step.coef_.shape[:-1], -1), dtype, order="C")
    if design.intercept:
        step.intercept_ = solution.intercept.astype(dtype).reshape(np.shape(step.intercept_))[()]
    step.n_features_in_ = design.features.width
    if getattr(step, "n_iter_", None) is not None:
        iterations = 1 if solution.iterations is None else solution.iterations
        step.n_iter_ = np.full_like(step.n_iter_, iterations)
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
