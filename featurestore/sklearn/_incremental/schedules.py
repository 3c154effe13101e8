"""The loop of an estimator's own `fit`, which `partial_fit` lacks: its schedule, and its end.

scikit-learn keeps the state of those loops in private attributes, which its releases may change.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import MiniBatchDictionaryLearning, MiniBatchNMF
from sklearn.neural_network import MLPClassifier, MLPRegressor

from featurestore._base.rows import Array
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._incremental.objectives import sgd_objectives
from featurestore.sklearn._private import is_sgd

# Below this, scikit-learn stops rather than lower an adaptive rate.
_LEAST_RATE = 1e-6

# SGD's own test misses a fall of about this share of the objective an epoch, in its own noise.
_LEAST_FALL = 0.01


class Schedules:
    """Keeps a step, and the learners that it wraps, to the schedule of their own `fit`.

    Learners are told apart by their order, since a wrapper with `n_jobs` replaces them by copies.
    """

    def __init__(self, step: Any, rows: int, *, may_stop: bool) -> None:
        self._step, self._epochs = step, 0
        *_, inner = estimators.wrapped_in(step)
        self._new = functools.partial(_kind_for(inner), inner, rows, may_stop)
        self._schedules = [self._new()]

    @property
    def has_converged(self) -> bool:
        return all(schedule.has_converged for schedule in self._schedules)

    @property
    def falls_short(self) -> bool:
        """Whether the estimator's own `fit` would warn if it reached `max_iter` like this."""
        return self._schedules[0].warns and not self.has_converged

    @contextmanager
    def batch(self, x: Any, y: Array | None, weights: Array | None) -> Iterator[None]:
        """Surround a call of `partial_fit`."""
        for schedule, learner, target in self._each(y):
            schedule.begin_batch(learner, x, target, weights)
        yield
        for schedule, learner, _ in self._each():
            schedule.end_batch(learner, x)

    def end_epoch(self) -> None:
        self._epochs += 1
        for schedule, learner, _ in self._each():
            schedule.end_epoch(learner)
            if hasattr(learner, "max_iter") and not isinstance(schedule, _Perceptron):
                learner.n_iter_ = self._epochs

    def finish(self) -> None:
        for schedule, learner, _ in self._each():
            schedule.finish(learner)

    def _each(self, y: Array | None = None) -> Iterator[tuple["_Schedule", Any, Any]]:
        for number, (learner, target) in enumerate(estimators.fitted_within(self._step, y)):
            if number == len(self._schedules):
                self._schedules.append(self._new())
            yield self._schedules[number], learner, target


class _Schedule:
    """A learner that trains for all its epochs. `template` has its parameters."""

    warns = False

    def __init__(self, template: Any, rows: int, may_stop: bool) -> None:
        self._rows, self._may_stop, self.has_converged = rows, may_stop, False

    def begin_batch(self, learner: Any, x: Any, y: Any, weights: Array | None) -> None:
        pass

    def end_batch(self, learner: Any, x: Any) -> None:
        pass

    def end_epoch(self, learner: Any) -> None:
        pass

    def finish(self, learner: Any) -> None:
        pass


class _Descent(_Schedule):
    """The SGD family. Each batch's objective is measured before it is learned from.

    In its own `fit`, each class stops alone. Here they share calls, so all wait for the last.
    That `fit` also measures the objective after every row. A few batches give a noisier figure,
    which would seem to stall too soon, so the trend over many epochs must have flattened too.
    """

    def __init__(self, template: Any, rows: int, may_stop: bool) -> None:
        super().__init__(template, rows, may_stop)
        self._rate, self._adapts = template.eta0, template.learning_rate == "adaptive"
        self.warns = template.tol is not None
        self._watches = self.warns and (may_stop or self._adapts)
        self._total: Any = 0.0
        self._best: Any = math.inf
        self._stalls: Any = 0
        self._curve: list[float] = []
        self._seen = 0

    def begin_batch(self, learner: Any, x: Any, y: Any, weights: Array | None) -> None:
        if self._watches and getattr(learner, "n_features_in_", None) == x.shape[1]:
            if y is not None and y.dtype.kind == "f" and not (known := ~np.isnan(y)).all():
                x, y = x[known], y[known]
            self._total += sgd_objectives(learner, x, y)
            self._seen += x.shape[0]

    def end_epoch(self, learner: Any) -> None:
        if not self._seen:
            return
        objectives, self._total, self._seen = self._total / self._seen, 0.0, 0
        stalled = self._stalls >= learner.n_iter_no_change
        stalled |= objectives > self._best - learner.tol
        self._stalls = np.where(stalled, self._stalls + 1, 0)
        self._best = np.minimum(self._best, objectives)
        self._curve.append(objectives.mean())
        if self._stalls.min() < learner.n_iter_no_change or self._is_falling(learner.tol):
            return
        if self._adapts and learner.eta0 > _LEAST_RATE:
            learner.eta0, self._stalls, self._curve = learner.eta0 / 5, 0, []
        else:
            self.has_converged = self._may_stop

    def _is_falling(self, tol: float) -> bool:
        """Whether the last quarter of the epochs may be lower than the one before it."""
        if not (span := len(self._curve) // 4):
            return False
        earlier, later = np.reshape(self._curve[-2 * span :], (2, span)).mean(1)
        standard_error = np.diff(self._curve[-2 * span :]).std() / math.sqrt(span)
        fall = earlier - later + standard_error / 2
        return bool(fall / span > max(tol, _LEAST_FALL * abs(later)))

    def finish(self, learner: Any) -> None:
        learner.eta0 = self._rate


class _Perceptron(_Schedule):
    """An MLP takes each batch for an epoch, so what it then does is undone, and done in time."""

    warns = True
    _loss, _seen = 0.0, 0
    _before: tuple[float, float, int, int, int] | None = None

    def begin_batch(self, learner: Any, x: Any, y: Any, weights: Array | None) -> None:
        if hasattr(learner, "loss_curve_"):
            optimizer = getattr(learner, "_optimizer", None)
            rate = getattr(optimizer, "learning_rate", learner.learning_rate_init)
            best = math.inf if learner.best_loss_ is None else learner.best_loss_
            learner.best_loss_ = best
            stalls = learner._no_improvement_count
            self._before = rate, best, stalls, len(learner.loss_curve_), learner.t_

    def end_batch(self, learner: Any, x: Any) -> None:
        if not hasattr(learner, "_optimizer"):
            return  # No batch has held its pair of classes.
        first = learner.learning_rate_init, math.inf, 0, 0, 0
        rate, best, stalls, epochs, seen = self._before or first
        self._loss += (learner.t_ - seen) * sum(learner.loss_curve_[epochs:])
        self._seen += learner.t_ - seen
        del learner.loss_curve_[epochs:]
        learner._optimizer.learning_rate = rate
        learner.best_loss_, learner._no_improvement_count = best, stalls

    def end_epoch(self, learner: Any) -> None:
        if not self._seen:
            return
        learner.loss_, self._loss, self._seen = self._loss / self._seen, 0.0, 0
        learner.loss_curve_.append(learner.loss_)
        learner.n_iter_ = len(learner.loss_curve_)
        stalled = learner.loss_ > learner.best_loss_ - learner.tol
        learner._no_improvement_count = learner._no_improvement_count + 1 if stalled else 0
        learner.best_loss_ = min(learner.best_loss_, learner.loss_)
        learner._optimizer.iteration_ends(learner.t_)
        if learner._no_improvement_count > learner.n_iter_no_change:
            # It lowers an adaptive rate, or else says to stop.
            self.has_converged |= learner._optimizer.trigger_stopping("", False) and self._may_stop
            learner._no_improvement_count = 0


class _Minibatches(_Schedule):
    """Stops after any batch, once the learner hardly moves or its smoothed cost stalls."""

    _average, _best, _stalls = None, math.inf, 0
    _cost: float
    _before: Array | None = None

    def _judge(self, learner: Any, share: float, *, is_still: bool) -> None:
        """`share` is the last batch's weight in the smoothed cost."""
        average = self._cost if self._average is None else self._average
        self._average = average = average + min(share, 1) * (self._cost - average)
        self._stalls = 0 if average < self._best else self._stalls + 1
        self._best, most = min(self._best, average), learner.max_no_improvement
        self.has_converged = is_still or (most is not None and self._stalls >= most)


class _Clusters(_Minibatches):
    def begin_batch(self, learner: Any, x: Any, y: Any, weights: Array | None) -> None:
        if self._may_stop and hasattr(learner, "cluster_centers_"):
            total = x.shape[0] if weights is None else weights.sum()
            self._cost = -learner.score(x, sample_weight=weights) / total
            self._before = learner.cluster_centers_.copy()

    def end_batch(self, learner: Any, x: Any) -> None:
        if self._before is not None:
            moved = np.square(learner.cluster_centers_ - self._before).sum()
            is_still = learner.tol > 0 and moved <= learner.tol * _mean_variance(x)
            self._judge(learner, 2 * x.shape[0] / (self._rows + 1), is_still=is_still)


def _mean_variance(x: Any) -> float:
    if sparse.issparse(x):
        return float(x.power(2).mean() - np.square(x.mean(0)).mean())
    return float(np.var(np.asarray(x), 0).mean())


class _Factors(_Minibatches):
    """`MiniBatchNMF` and `MiniBatchDictionaryLearning`."""

    def __init__(self, template: Any, rows: int, may_stop: bool) -> None:
        super().__init__(template, rows, may_stop)
        self._is_nmf = isinstance(template, MiniBatchNMF)
        self.warns = self._is_nmf and template.tol > 0

    def begin_batch(self, learner: Any, x: Any, y: Any, weights: Array | None) -> None:
        def step(*args: Any, **options: Any) -> None:
            self._cost = type(learner)._minibatch_step(learner, *args, **options)

        if self._may_stop and hasattr(learner, "components_"):
            # `partial_fit` drops the batch's cost, which would take as long again to find.
            self._before, learner._minibatch_step = learner.components_.copy(), step

    def end_batch(self, learner: Any, x: Any) -> None:
        if self._is_nmf:
            # `forget_factor` is what remains after a whole epoch.
            learner._rho = learner.forget_factor ** (x.shape[0] / self._rows)
        if self._before is None:
            return
        del learner._minibatch_step
        if self._is_nmf or learner.n_steps_ > min(100, self._rows / x.shape[0]):
            scale = np.linalg.norm(learner.components_) if self._is_nmf else len(self._before)
            moved = np.linalg.norm(learner.components_ - self._before)
            is_still = learner.tol > 0 and moved <= learner.tol * scale
            self._judge(learner, x.shape[0] / (self._rows + 1), is_still=is_still)


def _kind_for(learner: Any) -> type[_Schedule]:
    if is_sgd(learner):
        return _Descent
    if isinstance(learner, MLPClassifier | MLPRegressor):
        return _Perceptron
    if isinstance(learner, MiniBatchNMF | MiniBatchDictionaryLearning):
        return _Factors
    return _Clusters if isinstance(learner, MiniBatchKMeans) else _Schedule


def restart(step: Any) -> None:
    """Begin a warm start's schedule again, as the estimator's own `fit` does."""
    vars(step).pop("t_" if is_sgd(step) else "_optimizer", None)
