"""Minibatches for the `partial_fit` of one estimator, or of one step of a Pipeline."""

import copy
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.exceptions import ConvergenceWarning
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor

from featurestore._base.interrupts import check_interrupt
from featurestore._base.progress import note
from featurestore._base.rows import Array
from featurestore._compute.apply import first_rows, widest_stage
from featurestore._compute.batches import batch_rows, require_finite, require_weights, scan, through
from featurestore._compute.data import Block, Data
from featurestore._errors import ArgumentError, ArgumentTypeError, FeatureStoreError, warn
from featurestore._plan.budget import sgd_batch_bytes, validation_memory
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._context import Job
from featurestore.sklearn._incremental.classes import Classes
from featurestore.sklearn._incremental.schedules import Schedules
from featurestore.sklearn._options import Options
from featurestore.sklearn._private import is_sgd, validate_parameters
from featurestore.sklearn._scoring import score_model

# A call of SGD's `partial_fit` has a fixed cost, about that of learning from this many values.
_SGD_VALUES = 1 << 19

# What an MLP means by batch_size="auto".
_MLP_ROWS = 200


class Trainer:
    """One job's training, which a loop over epochs drives. Errors are left with the job.

    Only the last step of a model gets the weights and is validated. A batch holds `size` rows, and
    the last of an epoch at least `least`.
    """

    def __init__(self, job: Job, data: Data, options: Options) -> None:
        self.job, self.step, self._memory = job, job.last, options.memory
        step, last, learner = job.last, job.is_model, estimators.learner_of(job.last)
        self.is_iterative = iterative = estimators.is_iterative(step)
        self.is_open_ended = options.epochs is None and iterative
        self.epochs_left = options.epochs or max(estimators.own_epochs(step) or 1, 1)
        if not (last or iterative):
            self.epochs_left = 1
        roles = ["y"] * estimators.takes_target(step) + ["sample_weight"] * last
        self.data, self._sparse = data.only("x", *roles), options.sparse
        if job.rows is not None:
            require_weights(self.data, options.memory)
        if self._sparse:
            data.require_numbers("x")
        width, self.widest = self._widths()
        self.size, self.least = self._sizes(options.batch_size, width)
        self._validation = None
        if last and options.held_out is not None:
            self._validation = _Validation(job, options.held_out, options)
        self._classes = Classes.find(learner, data, options)
        self._settings = self._classes.settings(learner)
        if getattr(learner, "early_stopping", False):
            self._settings["early_stopping"] = False
        is_lda = isinstance(step, LatentDirichletAllocation)
        if is_lda and estimators.is_default(step, "total_samples"):
            self._settings["total_samples"] = len(data)
        is_patient = self._validation is not None and self._validation.patience is not None
        self._may_stop = self.is_open_ended and not is_patient
        self._schedules = Schedules(step, len(data), may_stop=self._may_stop)
        self._label = "Labelling" if options.progress else None

    @property
    def is_active(self) -> bool:
        return self.epochs_left > 0 and self.job.error is None

    def learn(self, batch: Block) -> None:
        if self.is_active:
            with self.job.guard():
                self._learn(batch)

    def fit_at_once(self, rows: Block) -> None:
        """Leave rows that are all in memory to the estimator's own `fit`."""
        self.epochs_left = 0
        with self.job.guard(), self._explaining(rows):
            target = [rows["y"]] if "y" in self.data else []
            weights = {role: rows[role] for role in ["sample_weight"] if role in self.data}
            self.step.fit(through(self.job.before, rows["x"], copy=True), *target, **weights)
        check_interrupt()

    def _learn(self, batch: Block) -> None:
        options, weights = self._classes.options, None
        if "sample_weight" in self.data:
            if not (weights := batch["sample_weight"]).any():
                return  # scikit-learn refuses a batch whose weights are all zero.
            options = options | {"sample_weight": weights}
        y = batch["y"] if "y" in self.data else None
        x: Any = self.data.to_csr(batch["x"]) if self._sparse else batch["x"]
        self._classes.announce(self.step)
        with self._explaining(batch | {"x": x.data} if self._sparse else batch):
            x = through(self.job.before, x)
            settings = self._settings | _best_start(self.step, x, weights)
            with self._schedules.batch(x, y, weights), _changed(self.step, settings):
                self.step.partial_fit(x, *[] if y is None else [y], **options)
        check_interrupt()  # An MLP catches Ctrl-C, and returns.
        if self._schedules.has_converged:
            self.end_epoch(report=False)

    def end_epoch(self, *, report: bool) -> None:
        """With `report`, show the validation score."""
        if not self.is_active:
            return
        self.epochs_left -= 1
        with self.job.guard():
            self._schedules.end_epoch()
            if self._schedules.has_converged:
                self.epochs_left = 0
            if (validation := self._validation) is None:
                return
            if validation.should_stop() or not self.epochs_left:
                self.epochs_left = 0
                validation.finish()
            if report:
                scores = validation.scores
                note(f"epoch {len(scores)}: validation score {scores[-1]:.5g}")

    def finish(self) -> None:
        """End as the estimator's own `fit` does, once no rows are being read."""
        if self.job.error is not None:
            return
        with self.job.guard():
            self._schedules.finish()
            if isinstance(self.step, MultiOutputClassifier):
                self.step.classes_ = [each.classes_ for each in self.step.estimators_]
            if estimators.kind_of(self.step) == "clusterer" and hasattr(self.step, "labels_"):
                self._label_all_rows()
            if self._may_stop and self._schedules.falls_short:
                warn(
                    f"{type(self.step).__name__} reached max_iter before it converged. Raise "
                    "max_iter for a better fit.",
                    ConvergenceWarning,
                )

    def _label_all_rows(self) -> None:
        """`partial_fit` leaves the `labels_` and `inertia_` of its last batch."""
        step, labels, inertia = self.step, [], 0.0
        size = batch_rows(max(self.widest, self.data.width()), self._memory)
        with scan(self.data, self._memory, size=size, label=self._label) as batches:
            for batch in batches:
                x, weights = through(self.job.before, batch["x"]), batch.get("sample_weight")
                labels.append(step.predict(x))
                if hasattr(step, "inertia_") and (weights is None or weights.any()):
                    inertia -= step.score(x, sample_weight=weights)
        step.labels_ = np.concatenate(labels)
        if hasattr(step, "inertia_"):
            step.inertia_ = inertia

    @contextmanager
    def _explaining(self, batch: Block) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            self._explain(batch, error)
            raise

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

    def _widths(self) -> tuple[int, int]:
        """Return the width of the step's input, and the most values that a row has on its way."""
        if before := self.job.before:
            first = first_rows(self.data, self._memory)
            return through(before, first).shape[1], widest_stage(before, first)
        width = self.data.width()
        return width, self.data.stored_width() if self._sparse else width

    def _sizes(self, asked: int | None, width: int) -> tuple[int, int]:
        step, rows = self.step, len(self.data)
        least = estimators.least_rows(step, width, rows)
        if least > rows:
            raise ArgumentError(
                f"{self.data.where} has {rows:,} rows, but {type(step).__name__} needs at least "
                f"{least:,}. Ask for fewer components or clusters."
            )
        if asked is not None:
            return max(asked, least), least
        size = estimators.own_batch_size(step) or batch_rows(self.widest, self._memory)
        *_, inner = estimators.wrapped_in(step)
        if isinstance(inner, MLPClassifier | MLPRegressor):
            validate_parameters(inner)
            # It cuts each batch into minibatches, and a short one would be a noisier update.
            minibatch = _MLP_ROWS if inner.batch_size == "auto" else int(inner.batch_size)
            return max(size // minibatch, 1) * minibatch, least
        if is_sgd(inner):
            itemsize = 4 if self.data.empty("x").dtype.char in "ef" else 8
            values = min(_SGD_VALUES, sgd_batch_bytes(self._memory) // itemsize)
            size = max(size, values // self.widest)
        size = max(size, least if least == width else 2 * least - 1)
        # Equal batches: a tiny last one would be a noisy last update.
        return max(math.ceil(rows / math.ceil(rows / size)), least), least


def _best_start(step: Any, x: Any, weights: Array | None) -> dict[str, Any]:
    """Return the parameters that give k-means the best of `n_init` starts on its first batch."""
    if not isinstance(step, MiniBatchKMeans) or hasattr(step, "cluster_centers_"):
        return {}
    if not isinstance(step.init, str) or step.n_init == 1:
        return {}
    if step.n_init == "auto" and step.init == "k-means++":
        return {}
    trial = clone(step).set_params(max_iter=1, batch_size=x.shape[0])
    return {"init": trial.fit(x, sample_weight=weights).cluster_centers_, "n_init": 1}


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
        self._model, self._step, self.patience = job.model, job.last, options.patience
        self._scorer = functools.partial(
            score_model, self._model, held_out, options.scoring, validation_memory(options.memory)
        )
        if self.patience is None and getattr(job.last, "early_stopping", False):
            self.patience = getattr(job.last, "n_iter_no_change", 1)
        self._best, self._best_epoch = -math.inf, 0
        self._state: dict[str, Any] | None = None
        self.scores: list[float] = []

    def should_stop(self) -> bool:
        score = self._scorer()
        if isinstance(score, dict):
            raise ArgumentError("fit follows one score, so scoring must name a single metric.")
        self.scores.append(score)
        if self.patience is None:
            return False
        if score > self._best:
            self._best, self._best_epoch = score, len(self.scores)
            self._state = copy.deepcopy(vars(self._step))
        return len(self.scores) - self._best_epoch >= self.patience

    def finish(self) -> None:
        if self._state is not None:
            vars(self._step).update(self._state)
        self._model.validation_scores_ = self.scores
