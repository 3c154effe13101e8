"""RidgeCV, RidgeClassifierCV and LogisticRegressionCV, whose penalties and folds share passes."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import (
    LogisticRegression,
    Ridge,
    RidgeClassifier,
)
from sklearn.metrics import check_scoring

from featurestore._base.rows import Array
from featurestore._compute.penalty import HAS_ALPHA, is_given, penalty_parameter
from featurestore._errors import ArgumentError
from featurestore._solvers.problems import Problem
from featurestore._solvers.ridge import LeftOut, leave_one_out
from featurestore.sklearn import _private as private
from featurestore.sklearn._context import Context, Job, pick
from featurestore.sklearn._linear.designs import Designs
from featurestore.sklearn._linear.models import (
    MINIATURE_ROWS,
    Fit,
    adopt,
    miniature,
    require_narrow,
    set_solution,
)
from featurestore.sklearn._model_selection.evaluation import Evaluation
from featurestore.sklearn._model_selection.folds import folds_of
from featurestore.sklearn._scoring import best_candidate, takes_weights


def _alphas(step: Any) -> Array:
    alphas = np.atleast_1d(step.alphas)
    # With no penalty, a row's leverage can be 1, and its error cannot be told.
    allowed = alphas > 0 if step.cv is None else alphas >= 0
    if alphas.ndim > 1 or not len(alphas) or not allowed.all():
        bound = "above zero" if step.cv is None else "from zero up"
        raise ArgumentError(f"alphas must be a list of numbers {bound}, not {step.alphas!r:.80}.")
    return alphas


def _ridge(step: Any, alpha: Any = 1.0) -> Any:
    return (RidgeClassifier if is_classifier(step) else Ridge)(
        alpha, fit_intercept=step.fit_intercept
    )


class Path:
    """A regularization path in each fold, and then a model of all rows with the best penalty."""

    def __init__(
        self, fit: Fit, designs: Designs, penalties: Array, scoring: Any, weights: Array | None
    ) -> None:
        """`scoring` and `weights` say how the folds are scored."""
        self.fit, self.step, self.penalties = fit, fit.job.last, penalties
        self.folds = folds_of(self.step.cv, fit.job.rows, self.step, designs.context)
        self.trials = [self._fit(p, fold.train) for fold in self.folds for p in penalties]
        folds = [fold for fold in self.folds for _ in penalties]
        self.evaluation = Evaluation([trial.job for trial in self.trials], folds, scoring, weights)
        self.refits: list[Fit] = []

    def model(self, penalty: float) -> Any:
        raise NotImplementedError

    def _fit(self, penalty: float, rows: Any, start: Any = None) -> Fit:
        outer = self.fit.job
        job = Job(self.model(penalty), rows, outer.before, scaler=outer.scaler, start=start)
        return self.fit._replace(job=job)

    def choose(self) -> list[Fit]:
        """Keep the scores by fold and penalty, and return what is left to fit."""
        self.scores = np.reshape(self.evaluation.scores, (len(self.folds), -1))
        self.best = best_candidate(self.scores.mean(0), self.step)
        if getattr(self.step, "refit", True):
            start = self.trials[self.best].job.last
            self.refits = [self._fit(self.penalties[self.best], self.fit.job.rows, start)]
        self.fit.job.before = self.trials[0].job.before
        return self.refits

    def finish(self) -> None:
        raise NotImplementedError


class RidgePath(Path):
    def __init__(self, fit: Fit, designs: Designs) -> None:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(fit.job.last, name, False):
                raise ArgumentError(f"{name}=True needs cv=None, which leaves one row out.")
        weights = fit.weights if private.SEARCHES_WEIGH_SCORES else None
        super().__init__(fit, designs, _alphas(fit.job.last), fit.job.last.scoring, weights)

    def model(self, penalty: float) -> Any:
        return _ridge(self.step, penalty)

    def finish(self) -> None:
        adopt(self.step, self.refits[0].job.last)
        del self.step.n_iter_, self.step.solver_
        self.step.alpha_ = self.penalties[self.best]
        self.step.best_score_ = self.scores.mean(0)[self.best]


class LogisticPath(Path):
    def __init__(self, fit: Fit, designs: Designs) -> None:
        step = fit.job.last
        # The penalties stay as the user wrote them, since `refit=False` takes a mean of them.
        self._are_cs = is_given(step, "Cs")
        grid, ends = (step.Cs, (-4, 4)) if self._are_cs else (step.alphas, (4, -4))
        is_count = isinstance(grid, numbers.Integral)
        penalties = np.logspace(*ends, grid) if is_count else np.asarray(grid)
        # "warn" stands for a default that is about to change, and means accuracy.
        scoring = "accuracy" if step.scoring in (None, "warn") else step.scoring
        # Since the release that brought `alpha`, the scores are weighted by class too.
        weights = fit.weights if HAS_ALPHA else designs.context.weights
        assert fit.labels.classes is not None
        scorer = private.with_classes(check_scoring(scoring=scoring), fit.labels.classes)
        super().__init__(fit, designs, penalties, scorer, weights)
        rows = np.arange(MINIATURE_ROWS * len(fit.labels.classes))
        self._miniature = miniature(
            step,
            fit.labels,
            designs.design(*fit),
            cv=[(rows, rows)] * len(self.folds),
            scoring="warn" if step.scoring == "warn" else "accuracy",
            n_jobs=None,
        )

    def _as_c(self, penalty: float) -> float:
        return penalty if self._are_cs else 1 / penalty if penalty else np.inf

    def model(self, penalty: float) -> Any:
        options = {name: getattr(self.step, name) for name in ("fit_intercept", "tol", "max_iter")}
        return LogisticRegression(**penalty_parameter(self._as_c(penalty)), **options)

    def finish(self) -> None:
        step, shape = self.step, self.scores.shape
        models = [trial.job.last for trial in self.trials]
        paths = np.array([_coefficients(model) for model in models], np.float64)
        paths = paths.reshape(*shape, *paths.shape[1:])
        if self.refits:
            chosen, penalty = _coefficients(self.refits[0].job.last), self.penalties[self.best]
        else:
            bests = np.nanargmax(self.scores, 1)
            chosen = paths[np.arange(len(paths)), bests].mean(0)
            penalty = self.penalties[bests].mean()
        adopt(step, self._miniature)
        width = step.n_features_in_ = models[0].n_features_in_
        step.coef_ = chosen[:, :width].astype(step.coef_.dtype)
        if step.fit_intercept:
            step.intercept_ = chosen[:, width].astype(step.coef_.dtype)
        c = self._as_c(penalty)
        for name, value in {
            "C_": c,
            private.CHOSEN_C: c,
            "alpha_": 1 / c if self._are_cs else penalty,
        }.items():
            if (like := vars(step).get(name)) is not None:
                setattr(step, name, np.full(len(like), value) if np.ndim(like) else float(value))
        step.n_iter_ = np.reshape([model.n_iter_ for model in models], step.n_iter_.shape)
        if isinstance(step.scores_, dict):  # The layout that scikit-learn 1.8 began to retire.
            for number, label in enumerate(step.scores_):
                each = step.scores_[label].shape
                step.scores_[label] = self.scores.reshape(each).copy()
                step.coefs_paths_[label] = paths[:, :, number].reshape(*each, -1)
        else:
            step.scores_ = self.scores.reshape(step.scores_.shape)
            step.coefs_paths_ = paths.reshape(*step.coefs_paths_.shape[:-1], -1)


def _coefficients(model: Any) -> Array:
    """Return a row for each class, with the intercept last if there is one."""
    return np.column_stack([model.coef_, model.intercept_][: 1 + model.fit_intercept])


def fit_leaving_one_out(fits: Sequence[Fit], designs: Designs) -> None:
    context, problems = designs.context, {}
    for fit in fits:
        with fit.job.guard():
            step, design = fit.job.last, designs.design(*fit)
            width, memory = design.features.width, context.options.memory
            require_narrow(step, "cv=None, which leaves one row out,", "Pass cv=5", width, memory)
            problems[Problem(design, _alphas(step))] = fit
    steps = [fit.job.last for fit in problems.values()]
    if not steps:
        return
    keep = any(step.scoring is not None or step.store_cv_results for step in steps)
    label = type(steps[0]).__name__
    for problem, left_out in leave_one_out(context.passes, [*problems], label, keep_errors=keep):
        job, labels, _ = fit = problems[problem]
        with job.guard():
            attributes = _choose_alpha(fit, problem, left_out, context)
            chosen = Problem(problem.design, np.asarray(attributes["alpha_"]))
            solution = left_out.system.solve(chosen, many=True)
            ridge = miniature(_ridge(job.last), labels, problem.design)
            set_solution(job, ridge, solution, problem.design, {})
            del job.last.n_iter_, job.last.solver_
            if "cv_results_" in attributes:
                attributes["cv_results_"] = attributes["cv_results_"].astype(job.last.coef_.dtype)
            vars(job.last).update(attributes)


def _choose_alpha(
    fit: Fit, problem: Problem, left_out: LeftOut, context: Context
) -> dict[str, Any]:
    """Return the attributes that tell of the choice. Arrays go by row, target and penalty."""
    step, rows, targets = fit.job.last, fit.job.rows, problem.design.targets
    apart = getattr(step, "alpha_per_target", False) and targets.width > 1
    weights, errors = pick(fit.weights, rows), pick(left_out.errors, rows)
    if step.scoring is None:
        scores = -left_out.squares / len(context.data if rows is None else rows)
        scores = scores if apart else scores.mean(0)
        if step.store_cv_results:
            results = errors**2 * (1 if weights is None else weights[:, None, None])
    else:
        codes = pick(targets.codes, rows)
        y = pick(context.y, rows) if codes is None else targets.signs(codes)
        y = y.reshape(len(y), -1)
        results = y[:, :, None] - errors
        parts = [[n] for n in range(targets.width)] if apart else [slice(None)]
        scores = np.array(
            [
                [_score(step, each[:, p], y[:, p], weights) for each in results.transpose(2, 0, 1)]
                for p in parts
            ]
        )
        scores = scores if apart else scores[0]
    alphas = problem.penalty[np.apply_along_axis(best_candidate, -1, scores, step)]
    attributes = {
        "alpha_": alphas if apart else float(alphas),
        "best_score_": np.nanmax(scores, -1),
    }
    if step.store_cv_results:
        flat = targets.width == 1 and targets.codes is None
        attributes["cv_results_"] = results[:, 0] if flat else results
    return attributes


def _score(step: Any, predictions: Array, y: Array, weights: Array | None) -> float:
    scorer = check_scoring(scoring=step.scoring)
    options = {"sample_weight": weights} if weights is not None and takes_weights(scorer) else {}
    if y.shape[1] == 1:
        predictions, y = predictions[:, 0], y[:, 0]
    if not is_classifier(step):
        return float(scorer(private.identity_model(None), predictions, y, **options))
    codes = y.argmax(1) if y.ndim > 1 else (y > 0).astype(int)
    model = private.identity_model(np.arange(y.shape[1] if y.ndim > 1 else 2))
    return float(scorer(model, predictions, codes, **options))
