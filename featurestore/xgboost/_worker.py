"""One process's work in a training: build its matrices, and boost."""

import json
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import xgboost as xgb

from featurestore._base.interrupts import check_interrupt, defer_interrupts, interruptible
from featurestore._base.progress import progress_bar
from featurestore._compute.batches import Advance
from featurestore._compute.data import Data
from featurestore._compute.names import record_names
from featurestore.xgboost._bins import Grid
from featurestore.xgboost._budget import Footprint
from featurestore.xgboost._cache import cache_parent
from featurestore.xgboost._errors import plain_errors
from featurestore.xgboost._labels import ATTRIBUTE
from featurestore.xgboost._matrix import build
from featurestore.xgboost._settings import Settings

# Named rows to score after each round. None stands for the training rows.
Evals: TypeAlias = list[tuple[Data | None, str]]
# One booster's matrices: for training, and named ones to score.
Matrices: TypeAlias = tuple[xgb.DMatrix, list[tuple[xgb.DMatrix, str]]]


class Fold(NamedTuple):
    """The rows and bins of one booster."""

    data: Data
    evals: Evals
    grid: Grid | None = None


@dataclass(frozen=True)
class Training:
    """`boost(params, matrices, rounds, our callback)` trains a booster for each fold."""

    params: dict[str, Any]
    folds: list[Fold]
    settings: Settings
    rounds: int
    boost: Callable[..., Any]
    # Printed scores would break up a progress bar, and they show progress themselves.
    prints_scores: bool

    @property
    def all_data(self) -> list[Data]:
        """The rows of every matrix."""
        held_out = (data for fold in self.folds for data, _ in fold.evals if data is not None)
        return [*(fold.data for fold in self.folds), *held_out]

    def check(self) -> dict[str, Any]:
        """Refuse what this machine has no room for. Return the parameters that make it fit."""
        settings = self.settings
        footprints = (Footprint.of(fold.data, settings, fold.grid) for fold in self.folds)
        largest = max(footprints, key=lambda each: each.bins)
        largest.check_sketch()
        nodes = largest.cached_nodes(self.params, settings.threads)
        largest.check_disk(cache_parent(settings.cache_dir), sum(map(len, self.all_data)))
        return {} if nodes is None else {"max_cached_hist_node": nodes}

    def run(self, together: Any = None, report: Advance | None = None) -> Any:
        """Return the result of `boost`.

        On a cluster, the context `together` joins the other workers, and `report` counts rounds.
        """
        params = {"nthread": self.settings.threads} | self.check() | self.params
        # xgboost would sketch a reference across the workers, once they have joined.
        threads = self.settings.threads
        refs = [fold.grid.reference(threads) if fold.grid else None for fold in self.folds]
        with (
            defer_interrupts(),
            plain_errors(self.folds[0].data.where),
            together or nullcontext(),
            ExitStack() as stack,
        ):
            matrices = [self._build(fold, refs.pop(0), stack) for fold in self.folds]
            shown = self.settings.progress and not self.prints_scores
            advance = stack.enter_context(
                progress_bar("Boosting", self.rounds, enabled=shown, unit="rounds")
            )
            callback = _Callback(self.settings.classes, self.folds[0].data, report or advance)
            try:
                return interruptible(self.boost)(params, matrices, self.rounds, callback)
            except KeyboardInterrupt as error:
                # A notebook keeps the traceback, whose booster keeps the matrices' threads.
                traceback.clear_frames(error.__traceback__)
                raise

    def _build(self, fold: Fold, ref: xgb.DMatrix | None, stack: ExitStack) -> Matrices:
        def matrix(data: Data, ref: xgb.DMatrix | None) -> xgb.DMatrix:
            return stack.enter_context(build(data, self.settings, ref))

        train = matrix(fold.data, ref)
        return train, [(matrix(data, train) if data else train, name) for data, name in fold.evals]


class _Callback(xgb.callback.TrainingCallback):
    """Counts rounds, and gives the model its labels and names at once, for its checkpoints."""

    def __init__(self, classes: list[Any] | None, data: Data, advance: Advance) -> None:
        self._classes, self._data, self._advance = classes, data, advance

    def before_training(self, model: Any) -> Any:
        if self._classes is not None:
            model.set_attr(**{ATTRIBUTE: json.dumps(self._classes)})
        if self._data.feature_names:
            record_names(model, self._data)
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        check_interrupt()
        self._advance(1)
        return False
