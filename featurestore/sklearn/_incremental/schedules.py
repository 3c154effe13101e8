"""Schedules that follow epochs, in learners that take each call of `partial_fit` for one."""

import math
from dataclasses import dataclass
from typing import Any

from sklearn.decomposition import MiniBatchNMF
from sklearn.neural_network import MLPClassifier, MLPRegressor

from featurestore.sklearn import _estimators as estimators


class Schedules:
    """Keeps a step, and the learners that it wraps, to the schedule of their own `fit`."""

    def __init__(self, step: Any, rows: int) -> None:
        self._step, self._rows = step, rows
        self._epochs: dict[int, _Epoch] = {}
        self._begin_epoch()

    def end_batch(self, rows: int) -> None:
        for mlp in self._perceptrons():
            self._epochs.setdefault(id(mlp), _Epoch(mlp.learning_rate_init)).end_batch(mlp)
        if isinstance(self._step, MiniBatchNMF):
            # `forget_factor` is what remains after a whole epoch.
            self._step._rho = self._step.forget_factor ** (rows / self._rows)

    def end_epoch(self) -> None:
        for mlp in self._perceptrons():
            self._epochs[id(mlp)].end(mlp)
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._epochs = {id(mlp): _Epoch.of(mlp) for mlp in self._perceptrons()}

    def _perceptrons(self) -> list[Any]:
        learners = estimators.fitted_within(self._step)
        kinds = MLPClassifier | MLPRegressor
        return [
            each for each in learners if isinstance(each, kinds) and hasattr(each, "_optimizer")
        ]


@dataclass
class _Epoch:
    """An MLP's state as an epoch began, which every batch must leave as it is, and its loss."""

    rate: float
    best_loss: float = math.inf
    stalls: int = 0
    number: int = 0
    seen: int = 0
    rows: int = 0
    loss: float = 0.0

    @classmethod
    def of(cls, mlp: Any) -> "_Epoch":
        rate, stalls = mlp._optimizer.learning_rate, mlp._no_improvement_count
        return cls(rate, mlp.best_loss_, stalls, len(mlp.loss_curve_), mlp.t_)

    def end_batch(self, mlp: Any) -> None:
        rows = mlp.t_ - self.seen - self.rows
        self.loss += rows * sum(mlp.loss_curve_[self.number :])
        self.rows += rows
        del mlp.loss_curve_[self.number :]
        mlp._optimizer.learning_rate = self.rate
        mlp.best_loss_, mlp._no_improvement_count = self.best_loss, self.stalls

    def end(self, mlp: Any) -> None:
        if not self.rows:
            return
        mlp.loss_ = self.loss / self.rows
        mlp.loss_curve_.append(mlp.loss_)
        mlp.n_iter_ = len(mlp.loss_curve_)
        mlp.best_loss_ = min(self.best_loss, mlp.loss_)
        mlp._no_improvement_count = self.stalls + 1 if mlp.loss_ > self.best_loss - mlp.tol else 0
        mlp._optimizer.iteration_ends(mlp.t_)
        if mlp._no_improvement_count > mlp.n_iter_no_change:
            mlp._optimizer.trigger_stopping("", False)  # It lowers an adaptive rate.
            mlp._no_improvement_count = 0
