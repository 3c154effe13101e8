"""One process's part in a training: build its matrices, and boost."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import xgboost as xgb

from featurestore._base.interrupts import check_interrupt, defer_interrupts, interruptible
from featurestore._base.progress import progress_bar
from featurestore._errors import FeatureStoreError
from featurestore._storage.local import PathLike
from featurestore._training.data import Data
from featurestore.xgboost._bins import Grid
from featurestore.xgboost._budget import Shape
from featurestore.xgboost._cache import cache_parent
from featurestore.xgboost._matrix import Settings, build


@dataclass(frozen=True)
class Job:
    """An entry of `evals` with no data is the training data. `options` go to `xgboost.train`."""

    params: dict[str, Any]
    data: Data
    evals: list[tuple[Data | None, str]]
    settings: Settings
    grid: Grid | None
    cache_dir: PathLike | None
    rounds: int
    callbacks: list[xgb.callback.TrainingCallback]
    options: dict[str, Any]

    def check(self) -> dict[str, Any]:
        """Refuse what this machine has no room for. Return the parameters that make it fit."""
        shape = Shape.of(
            self.data, self.grid, self.settings.max_bin, self.settings.memory, self.settings.leeway
        )
        shape.check_sketch()
        nodes = shape.cached_nodes(self.params, self.settings.threads)
        held_out = sum(len(data) for data, _ in self.evals if data is not None)
        shape.check_disk(cache_parent(self.cache_dir), held_out)
        return {} if nodes is None else {"max_cached_hist_node": nodes}

    def run(
        self, together: AbstractContextManager[Any] | None = None
    ) -> tuple[xgb.Booster, dict[str, Any]]:
        """Return the booster and its scores. `together` joins the other workers, if any."""
        settings = self.settings
        history: dict[str, Any] = {}
        params = {"nthread": settings.threads} | self.check() | self.params
        parent = cache_parent(self.cache_dir)
        ref = None if self.grid is None else self.grid.reference(settings.threads)
        with (
            defer_interrupts(),
            _plain_errors(self.data),
            together or nullcontext(),
            ExitStack() as stack,
        ):
            dtrain = stack.enter_context(build(self.data, settings, ref, parent))
            del ref
            evals = [
                (
                    stack.enter_context(build(data, settings, dtrain, parent)) if data else dtrain,
                    name,
                )
                for data, name in self.evals
            ]
            # Printed scores would break up the bar, and they show progress themselves.
            shown = settings.progress and not (evals and self.options["verbose_eval"])
            advance = stack.enter_context(
                progress_bar("Boosting", self.rounds, enabled=shown, unit="rounds")
            )
            booster = _boost(
                params,
                dtrain,
                self.rounds,
                evals=evals,
                evals_result=history,
                callbacks=[EachRound(advance), *self.callbacks],
                **self.options,
            )
        return booster, history


def _boost(*arguments: Any, **options: Any) -> xgb.Booster:
    try:
        return interruptible(xgb.train)(*arguments, **options)
    except KeyboardInterrupt as error:
        # A notebook keeps the traceback, whose booster would keep the matrices and their threads.
        traceback.clear_frames(error.__traceback__)
        raise


class TrainingError(FeatureStoreError, xgb.core.XGBoostError):
    """xgboost refused a parameter or a value, or failed."""


@contextmanager
def _plain_errors(data: Data) -> Iterator[None]:
    try:
        yield
    except xgb.core.XGBoostError as error:
        reason = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("Stack trace:")[0]).strip()
        raise TrainingError(f"{data.where}: xgboost failed: {reason}") from error


class EachRound(xgb.callback.TrainingCallback):
    def __init__(self, advance: Callable[[int], object]) -> None:
        self._advance = advance

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        check_interrupt()
        self._advance(1)
        return False
