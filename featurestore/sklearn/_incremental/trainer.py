"""Minibatches for the `partial_fit` of one estimator, or of one step of a Pipeline."""

import copy
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.decomposition import LatentDirichletAllocation

from featurestore._base.interrupts import check_interrupt
from featurestore._base.progress import note
from featurestore._compute.apply import first_rows, widest_stage
from featurestore._compute.batches import batch_rows, require_finite, through
from featurestore._compute.data import Block, Data
from featurestore._errors import ArgumentError, ArgumentTypeError, FeatureStoreError
from featurestore._plan.budget import validation_memory
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._context import Job
from featurestore.sklearn._incremental.classes import Classes
from featurestore.sklearn._incremental.schedules import Schedules
from featurestore.sklearn._options import Options
from featurestore.sklearn._scoring import score_model


class Trainer:
    """One job's training, which a loop over epochs drives. Errors are left with the job.

    Only the last step of a model gets the weights and is validated. A batch holds `size` rows, and
    the last of an epoch at least `least`.
    """

    def __init__(self, job: Job, data: Data, options: Options) -> None:
        self.job, self.step, self._memory = job, job.last, options.memory
        step, last, learner = job.last, job.is_model, estimators.learner_of(job.last)
        iterative = estimators.is_iterative(step)
        self.epochs_left = options.epochs if last or iterative else 1
        roles = ["y"] * estimators.takes_target(step) + ["sample_weight"] * last
        self.data, self._sparse = data.only("x", *roles), options.sparse
        if self._sparse:
            data.require_numbers("x")
        self.size, self.least = self._sizes(options.batch_size)
        self._validation = None
        if last and options.held_out is not None:
            self._validation = _Validation(job, options.held_out, options)
        self._classes = Classes.find(learner, data, options)
        self._needs_mixing = options.order.shuffle and iterative
        self._settings = self._classes.settings(learner)
        if getattr(learner, "early_stopping", False):
            self._settings["early_stopping"] = False
        is_lda = isinstance(step, LatentDirichletAllocation)
        if is_lda and estimators.is_default(step, "total_samples"):
            self._settings["total_samples"] = len(data)
        self._schedules = Schedules(step, len(data))

    @property
    def is_active(self) -> bool:
        return self.epochs_left > 0 and self.job.error is None

    def check_order(self, first: Block) -> None:
        """Warn if the first block shows that the shuffle does not mix the classes."""
        if self._needs_mixing:
            self._classes.warn_if_unmixed(first, self.data)

    def learn(self, batch: Block) -> None:
        if self.is_active:
            with self.job.guard():
                self._learn(batch)

    def _learn(self, batch: Block) -> None:
        options = self._classes.options
        if "sample_weight" in self.data:
            if not batch["sample_weight"].any():
                return  # scikit-learn refuses a batch whose weights are all zero.
            options = options | {"sample_weight": batch["sample_weight"]}
        target = [batch["y"]] if "y" in self.data else []
        x: Any = self.data.to_csr(batch["x"]) if self._sparse else batch["x"]
        try:
            with _changed(self.step, self._settings):
                self.step.partial_fit(through(self.job.before, x), *target, **options)
        except (ValueError, TypeError) as error:
            self._explain(batch | {"x": x.data} if self._sparse else batch, error)
            raise
        self._schedules.end_batch(len(batch["x"]))
        check_interrupt()  # An MLP catches Ctrl-C, and returns.

    def end_epoch(self, *, report: bool) -> None:
        """With `report`, show the validation score."""
        if not self.is_active:
            return
        self.epochs_left -= 1
        with self.job.guard():
            self._schedules.end_epoch()
            if (validation := self._validation) is None:
                return
            if validation.should_stop() or not self.epochs_left:
                self.epochs_left = 0
                validation.finish()
            if report:
                epoch = f"{type(self.step).__name__}, epoch {len(validation.scores)}"
                note(f"{epoch}: validation score {validation.scores[-1]:.5g}")

    def _explain(self, batch: Block, error: Exception) -> None:
        """Say what to do if a batch was refused as sparse, or which row is not finite."""
        if self._sparse and "sparse" in str(error).lower():
            raise ArgumentTypeError(
                f"{self.data.where}: the estimator does not take sparse batches ({error}) Leave "
                "out sparse=True."
            ) from error
        if isinstance(error, FeatureStoreError) or not any(w in str(error) for w in ("NaN", "inf")):
            return
        for role, values in batch.items():
            if role in self.data and values.dtype.kind == "f" and not np.isfinite(values).all():
                require_finite(self.data, role, self._memory)

    def _sizes(self, asked: int | None) -> tuple[int, int]:
        step, rows = self.step, len(self.data)
        width = self.data.width()
        widest = self.data.stored_width() if self._sparse else width
        if self.job.before:
            first = first_rows(self.data, self._memory)
            width, widest = (
                through(self.job.before, first).shape[1],
                widest_stage(self.job.before, first),
            )
        least = estimators.least_rows(step, width, rows)
        if least > rows:
            raise ArgumentError(
                f"{self.data.where} has {rows:,} rows, but {type(step).__name__} needs at least "
                f"{least:,}. Ask for fewer components or clusters."
            )
        if asked is not None:
            return max(asked, least), least
        size = estimators.own_batch_size(step) or batch_rows(widest, self._memory)
        size = max(size, least if least == width else 2 * least - 1)
        # Equal batches: a tiny last one would be a noisy last update.
        return max(math.ceil(rows / math.ceil(rows / size)), least), least


@contextmanager
def _changed(step: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Stand in for parameters that `partial_fit` refuses, and give the user's back afterwards."""
    learner = estimators.learner_of(step)
    before = {name: getattr(learner, name) for name in settings}
    try:
        vars(learner).update(settings)
        yield
    finally:
        # On its first batch, a wrapper clones its learner.
        for each in (learner, estimators.learner_of(step)):
            vars(each).update(before)


class _Validation:
    """Scores each epoch, and with `patience` remembers the state of the best."""

    def __init__(self, job: Job, held_out: Data, options: Options) -> None:
        self._model, self._step, self._patience = job.model, job.last, options.patience
        self._scorer = functools.partial(
            score_model, self._model, held_out, options.scoring, validation_memory(options.memory)
        )
        if self._patience is None and getattr(job.last, "early_stopping", False):
            self._patience = getattr(job.last, "n_iter_no_change", 1)
        self._best, self._best_epoch = -math.inf, 0
        self._state: dict[str, Any] | None = None
        self.scores: list[float] = []

    def should_stop(self) -> bool:
        score = self._scorer()
        if isinstance(score, dict):
            raise ArgumentError("fit follows one score, so scoring must name a single metric.")
        self.scores.append(score)
        if self._patience is None:
            return False
        if score > self._best:
            self._best, self._best_epoch = score, len(self.scores)
            self._state = copy.deepcopy(vars(self._step))
        return len(self.scores) - self._best_epoch >= self._patience

    def finish(self) -> None:
        if self._state is not None:
            vars(self._step).update(self._state)
        self._model.validation_scores_ = self.scores
