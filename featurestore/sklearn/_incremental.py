"""Minibatches for the `partial_fit` of one estimator, or of one step of a Pipeline."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from sklearn.decomposition import LatentDirichletAllocation

from featurestore._base.arguments import whole_number
from featurestore._base.interrupts import check_interrupt
from featurestore._base.progress import note, progress_bar
from featurestore._compute.apply import first_rows, through, widest_stage
from featurestore._compute.batches import Stream, batch_rows, batches, cut, require_finite
from featurestore._compute.data import Block, Data
from featurestore._errors import ArgumentError, ArgumentTypeError, FeatureStoreError
from featurestore._plan.budget import validation_memory
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._classes import Classes
from featurestore.sklearn._options import Options
from featurestore.sklearn._predict import make_scorer
from featurestore.sklearn._schedules import Schedules


def fit_incrementally(trainer: "Trainer", options: Options) -> None:
    """Feed a trainer its epochs."""
    data, epochs, scores = trainer.data, trainer.epochs, trainer.scores
    name = type(trainer.step).__name__
    blocks = data.packed_blocks if options.sparse else data.blocks
    with closing(Stream(blocks(options.order, epochs))) as stream:
        trainer.check_order(stream.peek())
        # One bar for all epochs, unless a line with the score ends each of them.
        for number, count in enumerate([epochs] if scores is None else [1] * epochs, 1):
            label = name if scores is None else f"{name}, epoch {number}"
            with progress_bar(label, count * len(data), enabled=options.progress) as advance:
                for _ in range(count):
                    sizes = cut(len(data), trainer.size, trainer.least)
                    for batch in batches(stream, sizes, advance):
                        trainer.learn(batch)
                    stop = trainer.end_epoch()
            if scores and options.progress:
                note(f"{label}: validation score {scores[-1]:.5g}")
            if stop:
                break
    trainer.finish()


class Trainer:
    """One step's training on the output of the fitted steps `before` it, which a loop drives.

    `model` is the whole estimator if this is its last step, which alone gets the weights and is
    validated. A batch holds `size` rows, and the last of an epoch at least `least`.
    """

    def __init__(
        self, step: Any, before: Sequence[Any], data: Data, options: Options, model: Any = None
    ) -> None:
        self.step, self._before, self._memory = step, before, options.memory
        last, learner = model is not None, estimators.learner_of(step)
        iterative = estimators.is_iterative(step)
        self.epochs = options.epochs if last or iterative else 1
        roles = ["y"] * estimators.takes_target(step) + ["sample_weight"] * last
        self.data, self._sparse = data.only("x", *roles), options.sparse
        if self._sparse:
            data.require_numbers("x")
        self.size, self.least = self._sizes(options.batch_size)
        self._validation = None
        if last and options.held_out is not None:
            self._validation = _Validation(model, step, options.held_out, options)
        self._classes = Classes.find(
            learner,
            data,
            options.held_out,
            options.classes,
            options.memory,
            progress=options.progress,
        )
        self._needs_mixing = options.order.shuffle and iterative
        self._settings = self._classes.settings(learner)
        if getattr(learner, "early_stopping", False):
            self._settings["early_stopping"] = False
        if isinstance(step, LatentDirichletAllocation) and estimators.is_default(
            step, "total_samples"
        ):
            self._settings["total_samples"] = len(data)
        self._schedules = Schedules(step, len(data))

    @property
    def scores(self) -> list[float] | None:
        """The score of each epoch so far, or None if there are no rows to validate on."""
        return None if self._validation is None else self._validation.scores

    def check_order(self, first: Block) -> None:
        """Warn if the first block shows that the shuffle does not mix the classes."""
        if self._needs_mixing:
            self._classes.warn_if_unmixed(first, self.data)

    def learn(self, batch: Block) -> None:
        options = self._classes.options
        if "sample_weight" in self.data:
            if not batch["sample_weight"].any():
                return  # scikit-learn refuses a batch whose weights are all zero.
            options = options | {"sample_weight": batch["sample_weight"]}
        target = [batch["y"]] if "y" in self.data else []
        x: Any = self.data.to_csr(batch["x"]) if self._sparse else batch["x"]
        try:
            with _changed(self.step, self._settings):
                self.step.partial_fit(through(self._before, x), *target, **options)
        except (ValueError, TypeError) as error:
            self._explain(batch | {"x": x.data} if self._sparse else batch, error)
            raise
        self._schedules.end_batch(len(batch["x"]))
        check_interrupt()  # An MLP catches Ctrl-C, and returns.

    def end_epoch(self) -> bool:
        """Return whether to stop early."""
        self._schedules.end_epoch()
        return self._validation is not None and self._validation.should_stop()

    def finish(self) -> None:
        if self._validation is not None:
            self._validation.finish()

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
        if self._before:
            first = first_rows(self.data, self._memory)
            width, widest = through(self._before, first).shape[1], widest_stage(self._before, first)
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


def scorer_for(model: Any, held_out: Data, options: Options) -> Callable[[], Any]:
    memory = validation_memory(options.memory)
    return make_scorer(model, held_out, options.scoring, memory, progress=False)


class _Validation:
    """Scores each epoch, and with `patience` remembers the state of the best."""

    def __init__(self, model: Any, step: Any, held_out: Data, options: Options) -> None:
        self._model, self._step = model, step
        self._scorer = scorer_for(model, held_out, options)
        patience = options.patience
        if patience is None and getattr(step, "early_stopping", False):
            patience = getattr(step, "n_iter_no_change", 1)
        self._patience = None if patience is None else whole_number(patience, "patience", minimum=1)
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
