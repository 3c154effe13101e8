"""Clones of estimators, fitted and scored fold by fold, for searches and cross-validation."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sklearn.exceptions import FitFailedWarning

from featurestore._base.rows import Array
from featurestore._errors import warn
from featurestore.sklearn._context import Context, Fold, Job, raise_first_error
from featurestore.sklearn._scoring import Test, score_all


@dataclass
class Evaluation:
    """Jobs to score, each on the next of `folds` in a cycle.

    `score_together` fills in `scores`, for the jobs that were fitted, and each one's `seconds`.
    """

    jobs: list[Job]
    folds: list[Fold]
    scoring: Any
    weights: Array | None
    score_train: bool = False
    error_score: Any = "raise"
    scores: list[Any] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def parts(self) -> tuple[str, ...]:
        return ("test", "train") if self.score_train else ("test",)

    def tests(self) -> list[Test]:
        return [
            Test(job, getattr(fold, part), self.scoring, self.weights, self.error_score)
            for job, fold in zip(self.jobs, itertools.cycle(self.folds))
            for part in self.parts
            if job.error is None
        ]

    def results(self) -> list[dict[str, Any]]:
        """Return the scores in the form that scikit-learn's searches collect.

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
        metrics = next((s for s in self.scores if isinstance(s, dict)), None)
        pending = iter(self.scores)
        results = [{"fit_time": job.seconds, "score_time": self.seconds} for job in self.jobs]
        for job, result in zip(self.jobs, results, strict=True):
            for part in self.parts:
                score: Any = next(pending) if job.error is None else self.error_score
                if metrics is not None and not isinstance(score, dict):
                    score = dict.fromkeys(metrics, score)
                result[f"{part}_scores"] = score
        return results


def score_together(evaluations: Sequence[Evaluation], context: Context) -> None:
    start, tests = time.perf_counter(), [evaluation.tests() for evaluation in evaluations]
    scores = iter(score_all([*itertools.chain(*tests)], context))
    for evaluation, its_tests in zip(evaluations, tests, strict=True):
        evaluation.scores = [next(scores) for _ in its_tests]
        evaluation.seconds = (time.perf_counter() - start) / sum(len(e.jobs) for e in evaluations)
