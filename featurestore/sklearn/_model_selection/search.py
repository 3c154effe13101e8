"""GridSearchCV and RandomizedSearchCV, with all candidates and folds fitted side by side."""

from collections.abc import Callable, Sequence
from typing import Any

from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.pipeline import Pipeline

from featurestore._compute.names import layout_of
from featurestore._errors import ArgumentError
from featurestore.sklearn import _private as private
from featurestore.sklearn._categories import Encoding, fold_encoding
from featurestore.sklearn._checks import check_models, require_frozen
from featurestore.sklearn._context import Context, Fold, Job
from featurestore.sklearn._estimators import forget, is_search
from featurestore.sklearn._model_selection.evaluation import Evaluation, score_together
from featurestore.sklearn._model_selection.folds import folds_of
from featurestore.sklearn._scoring import best_candidate, scorers_of
from featurestore.sklearn._state import unfitted


def fit_searches(
    jobs: Sequence[Job], context: Context, fit_all: Callable[[Sequence[Job], Context], None]
) -> None:
    searches, refits = [_Search(job, context) for job in jobs], {}
    fit_all([job for search in searches for job in search.evaluation.jobs], context)
    score_together([search.evaluation for search in searches], context)
    for job in jobs:
        with job.guard():
            # Each search is dropped in turn, so that its models are freed before the refits.
            if (refit := searches.pop(0).choose()) is not None:
                refits[job] = refit
    fit_all(list(refits.values()), context)
    for job, refit in refits.items():
        job.error = refit.error
        job.last.best_estimator_, job.last.refit_time_ = refit.estimator, refit.seconds


def _candidates(search: Any) -> list[dict[str, Any]]:
    if hasattr(search, "param_grid"):
        return list(ParameterGrid(search.param_grid))
    seed = search.random_state
    return list(ParameterSampler(search.param_distributions, search.n_iter, random_state=seed))


def _with_parameters(estimator: Any, parameters: dict[str, Any]) -> Any:
    try:
        return unfitted(clone(estimator, safe=False).set_params(**clone(parameters, safe=False)))
    except ValueError as error:
        raise ArgumentError(str(error)) from error


def _weighs_scores(search: Any) -> bool:
    """In scikit-learn, a Pipeline's weights are named for its last step, and reach no scorer."""
    while is_search(search):
        search = search.estimator
    return private.SEARCHES_WEIGH_SCORES and not isinstance(search, Pipeline)


def _inputs(
    job: Job, models: list[Any], folds: list[Fold], context: Context
) -> list[tuple[Any, ...]]:
    """Return the steps before each fold. Categories that a fitted step takes must all stay."""
    follows_steps = not all(isinstance(step, Encoding) for step in job.before)
    if follows_steps or any(layout_of(model, afresh=True) is not None for model in models):
        return [job.before] * len(folds)
    return [fold_encoding(job.last, fold.train, context)[1] for fold in folds]


class _Search:
    def __init__(self, job: Job, context: Context) -> None:
        self.job, search = job, job.last
        private.validate_parameters(search)
        require_frozen(search)
        self._candidates = _candidates(search)
        self._models = [_with_parameters(search.estimator, each) for each in self._candidates]
        check_models(self._models, context.data, context.options, job.before)
        for model in self._models:
            scorers_of(search.scoring, model, context.data)
        self._scorer, self._metric = private.search_scorer(search)
        folds = folds_of(search.cv, job.rows, search, context)
        weights = context.weights if _weighs_scores(search) else None
        inputs = _inputs(job, self._models, folds, context)
        jobs = [
            Job(clone(model, safe=False), fold.train, before)
            for model in self._models
            for fold, before in zip(folds, inputs, strict=True)
        ]
        self.evaluation = Evaluation(
            jobs, folds, search.scoring, weights, search.return_train_score, search.error_score
        )

    def choose(self) -> Job | None:
        """Set the search's attributes, and return the job that refits its best candidate."""
        search, metric, splits = self.job.last, self._metric, len(self.evaluation.folds)
        results = self.evaluation.results()
        table = private.search_results(search, self._candidates, splits, results)
        multimetric = isinstance(results[0]["test_scores"], dict)
        if callable(search.scoring) and multimetric:
            private.check_refit(search, results[0]["test_scores"])
            metric = search.refit
        if (chooses := search.refit or not multimetric) and not callable(search.refit):
            best_candidate(table[f"mean_test_{metric}"], search)
        forget(search)
        search.n_splits_, search.cv_results_, search.multimetric_ = splits, table, multimetric
        search.scorer_ = self._scorer
        if chooses:
            best = search.best_index_ = private.best_index(search, metric, table)
            search.best_params_ = self._candidates[best]
            if not callable(search.refit):
                search.best_score_ = table[f"mean_test_{metric}"][best]
        if not search.refit:
            return None
        start = self.evaluation.jobs[best * splits].last
        return Job(self._models[best], self.job.rows, self.job.before, start=start)
