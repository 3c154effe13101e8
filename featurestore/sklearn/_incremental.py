"""Minibatches for `partial_fit`, one step of a Pipeline after another."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.arguments import whole_number
from featurestore._base.interrupts import check_interrupt, interruptible
from featurestore._base.progress import note, progress_bar
from featurestore._errors import ArgumentError, FeatureStoreError, SchemaError
from featurestore._plan.budget import validation_memory
from featurestore._plan.plan import Order
from featurestore._training.batches import Stream, batch_rows, batches, cut, require_finite, scan
from featurestore._training.data import Block, Data
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._classes import Classes
from featurestore.sklearn._options import Options
from featurestore.sklearn._predict import make_scorer


@interruptible
def fit_incrementally(estimator: Any, train: Data, options: Options) -> None:
    """Train an estimator, or each step of a Pipeline, through `partial_fit`."""
    steps = list(estimators.steps_of(estimator))
    last, budget, progress = steps[-1], options.memory, options.progress
    held_out, scoring, patience = options.held_out, options.scoring, options.patience
    if estimators.learns_in_batches(steps[0]) and estimators.kind_of(steps[0]):
        train.require_numbers("x")
    if estimators.kind_of(last) == "regressor":
        train.require_numbers("y")
        if train.width("y") > 1 and estimators.takes_one_target(last):
            raise SchemaError(
                f"{train.where}: {train.name('y')} holds {train.width('y')} targets in a row, and "
                f"{type(last).__name__} learns one. Wrap it in MultiOutputRegressor."
            )

    if getattr(last, "early_stopping", False) and patience is None:
        patience = getattr(last, "n_iter_no_change", 1)
    validation = None
    if held_out is not None:
        scorer = make_scorer(
            estimator, held_out, scoring, validation_memory(budget), progress=False
        )
        validation = _Validation(last, scorer, patience)
    elif patience is not None or scoring is not None:
        raise ArgumentError(
            "patience, scoring and an estimator's early_stopping=True need rows to score on. Pass "
            "val=, for example from train, val = store.split([0.9, 0.1])."
        )

    passes = _Passes(train, options.order, options.batch_size, progress)
    epochs = options.epochs
    found = Classes.find(last, train, held_out, options.classes, budget, progress=progress)
    settings = found.settings(last)
    if getattr(last, "early_stopping", False):
        settings["early_stopping"] = False
    for number, step in enumerate(steps[:-1]):
        passes.fit(step, steps[:number], epochs if estimators.is_iterative(step) else 1)
    with _changed(last, settings):
        passes.fit(last, steps[:-1], epochs, found, validation)
        if validation is not None:
            validation.finish(estimator)


def check_steps(steps: Sequence[Any], *, weighted: bool) -> None:
    """Refuse steps that cannot be trained in batches."""
    learning = any(map(estimators.learns_in_batches, steps))
    for step in steps:
        if not (
            estimators.learns_in_batches(step)
            or estimators.is_stateless(step)
            or (learning and hasattr(step, "transform") and estimators.is_fitted(step))
        ):
            raise estimators.refusal(step)
    last = steps[-1]
    if weighted and not estimators.accepts(last, "sample_weight"):
        raise ArgumentError(
            f"{type(last).__name__} takes no sample_weight when it learns in batches."
        )


@contextmanager
def _changed(step: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Stand in for parameters that `partial_fit` refuses, and give the user's back afterwards."""
    before = {name: getattr(step, name) for name in settings}
    vars(step).update(settings)
    try:
        yield
    finally:
        vars(step).update(before)


class _Validation:
    """Scores each epoch, and with `patience` remembers the state of the best."""

    def __init__(self, step: Any, scorer: Callable[[], Any], patience: int | None) -> None:
        self._step, self._scorer = step, scorer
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

    def finish(self, estimator: Any) -> None:
        if self._state is not None:
            vars(self._step).update(self._state)
        estimator.validation_scores_ = self.scores


@dataclass(frozen=True)
class _Passes:
    data: Data
    order: Order
    batch_size: int | None
    progress: bool

    def fit(
        self,
        step: Any,
        before: Sequence[Any],
        epochs: int,
        classes: Classes | None = None,
        validation: _Validation | None = None,
    ) -> None:
        """Fit one step on the output of those before it. Only the last step has `classes`."""
        data = self.data if classes is not None else self.data.only("x", "y")
        if not estimators.learns_in_batches(step):
            if estimators.is_stateless(step) and not hasattr(step, "n_features_in_"):
                step.fit(self._first_rows(before)[-1])
            return
        if not estimators.takes_target(step):
            data = data.only("x", "sample_weight")
        size, least = self._sizes(step, before)
        name, options = type(step).__name__, classes.options if classes else {}
        with closing(Stream(data.blocks(self.order, epochs))) as stream:
            if classes is not None and self.order.shuffle and estimators.is_iterative(step):
                classes.warn_if_unmixed(stream.peek(), data)
            # One bar for all epochs, unless a line with the score ends each of them.
            for number, count in enumerate([epochs] if validation is None else [1] * epochs, 1):
                label = name if validation is None else f"{name}, epoch {number}"
                sizes = (rows for _ in range(count) for rows in cut(len(data), size, least))
                with progress_bar(label, count * len(data), enabled=self.progress) as advance:
                    for batch in batches(stream, sizes, advance):
                        self._learn(step, before, batch, options)
                        check_interrupt()  # An MLP catches Ctrl-C, and returns.
                if validation is not None:
                    stop = validation.should_stop()
                    if self.progress:
                        note(f"{label}: validation score {validation.scores[-1]:.5g}")
                    if stop:
                        return

    def _learn(
        self, step: Any, before: Sequence[Any], batch: Block, options: dict[str, Any]
    ) -> None:
        rows = batch["x"]
        if "sample_weight" in batch:
            if not batch["sample_weight"].any():
                return  # scikit-learn refuses a batch whose weights are all zero.
            options = options | {"sample_weight": batch["sample_weight"]}
        target = [batch["y"]] if "y" in batch else []
        try:
            for earlier in before:
                rows = earlier.transform(rows)
            step.partial_fit(rows, *target, **options)
        except ValueError as error:
            self._explain(batch, error)
            raise

    def _explain(self, batch: Block, error: ValueError) -> None:
        """If a batch was refused for values that are not finite, say which row holds one."""
        if isinstance(error, FeatureStoreError) or not any(w in str(error) for w in ("NaN", "inf")):
            return
        for role, values in batch.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                require_finite(self.data, role, self.order.memory)

    def _first_rows(self, before: Sequence[Any]) -> list[Any]:
        """Return a few rows as they are stored, and then as each step leaves them."""
        with scan(self.data.only("x").take(slice(2)), self.order.memory, size=2) as found:
            stages = [next(found)["x"]]
        for step in before:
            stages.append(step.transform(stages[-1]))
        return stages

    def _sizes(self, step: Any, before: Sequence[Any]) -> tuple[int, int]:
        """Return the rows in a batch, and the fewest that the last one may hold."""
        rows, widths = len(self.data), [self.data.width()]
        for stage in self._first_rows(before)[1:] if before else ():
            widths.append(max(stage.size // stage.shape[0], 1))  # Sparse rows count what is stored.
        least = estimators.least_rows(step, widths[-1], rows)
        if least > rows:
            raise ArgumentError(
                f"{self.data.where} has {rows:,} rows, but {type(step).__name__} needs at least "
                f"{least:,}. Ask for fewer components or clusters."
            )
        if self.batch_size is not None:
            return max(self.batch_size, least), least
        size = estimators.own_batch_size(step) or batch_rows(max(widths), self.order.memory)
        size = max(size, least if least == widths[-1] else 2 * least - 1)
        # Equal batches: a tiny last one would be a noisy last update.
        return max(math.ceil(rows / math.ceil(rows / size)), least), least
