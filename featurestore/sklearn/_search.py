"""GridSearchCV and RandomizedSearchCV, with all candidates and folds fitted side by side."""

from collections.abc import Sequence
from typing import Any

from featurestore.sklearn._checks import check_estimator, check_options, warn_of_kept_steps
from featurestore.sklearn._estimators import forget
from featurestore.sklearn._jobs import Job, Shared
from featurestore.sklearn._scoring import SEARCHES_WEIGH_SCORES, scorers_of
from featurestore.sklearn._trials import (
    FitAll,
    Trial,
    candidates,
    fresh,
    score_trials,
    settle_failures,
)


def fit_searches(jobs: Sequence[Job], shared: Shared, fit_all: FitAll) -> None:
    searches = [_Search(job, shared) for job in jobs]
    trials = [trial for search in searches for trial in search.trials]
    fit_all([trial.job for trial in trials], shared)
    results = iter(score_trials(trials, shared))
    refits = {}
    for search in searches:
        own = [next(results) for _ in search.trials]
        with search.job.guard():
            if (refit := search.choose(own)) is not None:
                refits[search.job] = refit
    del searches, trials
    fit_all(list(refits.values()), shared)
    for job, refit in refits.items():
        job.error = refit.error
        job.last.best_estimator_, job.last.refit_time_ = refit.estimator, refit.seconds


class _Search:
    def __init__(self, job: Job, shared: Shared) -> None:
        self.job, search = job, job.last
        search._validate_params()
        self._candidates = candidates(search)
        models = [fresh(search.estimator, parameters) for parameters in self._candidates]
        for model in models:
            check_estimator(model, shared.data, shared.options)
            scorers_of(search.scoring, model, shared.data)
        check_options(models, shared.options, job.before)
        warn_of_kept_steps(models)
        self._scorer, self._metric = search._get_scorers()
        self._folds = shared.folds(search.cv, job.rows, search)
        weighs = shared.weights is not None and SEARCHES_WEIGH_SCORES
        weights = (
            shared.weights if weighs and search._check_scorers_accept_sample_weight() else None
        )
        how = (search.scoring, weights, search.return_train_score, search.error_score)
        self.trials = [
            Trial(Job(fresh(model), fold.train, job.before), fold, *how)
            for model in models
            for fold in self._folds
        ]

    def choose(self, results: list[dict[str, Any]]) -> Job | None:
        """Set the search's attributes, and return the job that refits its best candidate."""
        search, metric = self.job.last, self._metric
        settle_failures(self.trials, results)
        forget(search)
        search.n_splits_ = len(self._folds)
        table = search.cv_results_ = search._format_results(
            self._candidates, len(self._folds), results
        )
        search.scorer_ = getattr(self._scorer, "_scorers", self._scorer)
        search.multimetric_ = isinstance(results[0]["test_scores"], dict)
        if callable(search.scoring) and search.multimetric_:
            search._check_refit_for_multimetric(results[0]["test_scores"])
            metric = search.refit
        if search.refit or not search.multimetric_:
            best = search.best_index_ = search._select_best_index(search.refit, metric, table)
            search.best_params_ = self._candidates[best]
            if not callable(search.refit):
                search.best_score_ = table[f"mean_test_{metric}"][best]
        if not search.refit:
            return None
        model = fresh(search.estimator, search.best_params_)
        start = self.trials[search.best_index_ * len(self._folds)].job.last
        return Job(model, self.job.rows, self.job.before, start=start)
