"""Clones of estimators, fitted and scored fold by fold, for searches and cross-validation."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning

from featurestore._base.rows import Array
from featurestore._errors import warn
from featurestore.sklearn._context import Context, Fold, Job, raise_first_error
from featurestore.sklearn._scoring import Test, score_all


def fold_jobs(
    models: Sequence[Any], folds: Sequence[Fold], before: tuple[Any, ...] = ()
) -> list[Job]:
    """Return a job with a clone for each model and then each fold."""
    return [Job(clone(model, safe=False), fold.train, before) for model in models for fold in folds]


@dataclass
class Evaluation:
    """The `fold_jobs` of one search or cross-validation, and how to score them."""

    jobs: list[Job]
    folds: list[Fold]
    scoring: Any
    weights: Array | None
    score_train: bool
    error_score: Any

    @property
    def parts(self) -> tuple[str, ...]:
        return ("test", "train") if self.score_train else ("test",)

    def tests(self) -> Iterator[Test]:
        for job, fold in zip(self.jobs, itertools.cycle(self.folds)):
            for part in self.parts if job.error is None else ():
                yield Test(job, getattr(fold, part), self.scoring, self.weights, self.error_score)

    def results(self, scores: list[Any], seconds: float) -> list[dict[str, Any]]:
        """Return the scores of `tests` in the form that scikit-learn's searches collect.

        Fits that failed get `error_score`, or their error is raised.
        """
        errors = Counter(repr(job.error) for job in self.jobs if job.error is not None)
        if self.error_score == "raise" or errors.total() == len(self.jobs):
            raise_first_error(self.jobs)
        if errors:
            warn(
                f"{errors.total()} fits failed out of a total of {len(self.jobs)}, and get the "
                f"score {self.error_score}. With error_score='raise', the first is raised.\n"
                + "\n".join(f"{count} failed with {text}" for text, count in errors.items()),
                FitFailedWarning,
            )
        metrics, pending = next((s for s in scores if isinstance(s, dict)), None), iter(scores)
        results = [{"fit_time": job.seconds, "score_time": seconds} for job in self.jobs]
        for job, result in zip(self.jobs, results, strict=True):
            for part in self.parts:
                score: Any = next(pending) if job.error is None else self.error_score
                if metrics is not None and not isinstance(score, dict):
                    score = dict.fromkeys(metrics, score)
                result[f"{part}_scores"] = score
        return results


def score_together(
    evaluations: Sequence[Evaluation], context: Context
) -> tuple[list[list[Any]], float]:
    """Return the scores of each evaluation's tests, and each job's share of the time."""
    start, tests = time.perf_counter(), [list(each.tests()) for each in evaluations]
    scores = iter(score_all([*itertools.chain(*tests)], context))
    seconds = (time.perf_counter() - start) / sum(len(each.jobs) for each in evaluations)
    return [[next(scores) for _ in each] for each in tests], seconds
