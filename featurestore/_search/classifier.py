"""An audit's classifier: a model for each fold, on principal components of standardised features.

Logistic regressions and a small network compete on the first fold, and the best is used for all.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._compute import matrices
from featurestore._compute.passes import map_rows
from featurestore._compute.penalty import penalty_parameter
from featurestore._plan.budget import doubt_sample_bytes, neighbor_read_memory
from featurestore._plan.view import View
from featurestore._search.projection import Projection

_FOLDS = 5
_AXES = 512
_AXES_ROWS = 8192
_CS = (0.03, 0.3, 3.0, 30.0, 300.0)
_HIDDEN = 256
# One for each stage. A growing batch settles the weights, as a falling learning rate would.
_BATCH_SIZES = (128, 256, 256, 512, 1024, 2048)
# A stage is an epoch, or for a small sample as many as come near this many rows.
_STAGE_ROWS = 32_768
_BLOCK_ROWS = 2048
# With more classes than this, there is no classifier.
_MOST_CLASSES = 1000
# A value of the sample takes four bytes, and one more leaves room to read it.
_VALUE_BYTES = 5
_CLASS_BYTES = 30
# The solver's labels, weights and losses, for each row.
_SOLVER_BYTES = 100


class _Model(NamedTuple):
    """Weights and biases, with a ReLU between layers. Only the `known` classes have a chance."""

    layers: list[tuple[Array, Array]]
    known: Indices

    def probabilities(self, points: Array, classes: int) -> Array:
        for number, (weights, biases) in enumerate(self.layers):
            points = (np.maximum(points, 0) if number else points) @ weights + biases
        logits = np.full((len(points), classes), -np.inf)
        logits[:, self.known] = 0
        if self.layers:
            # For two classes, scikit-learn has one output, which is the second's.
            logits[:, self.known[-points.shape[1] :]] = points
        return np.asarray(special.softmax(logits, 1))


class _Fold:
    """Rows to learn from, but for the `held` ones. `x` has their components, over `spread`."""

    def __init__(self, x: Array, y: Indices, spread: Array, classes: int, held: Array) -> None:
        self.x, self.y, self.spread, self.classes, self.held = x, y, spread, classes, held
        self.known = np.unique(y[~held])

    def logistic(self, c: float) -> _Model:
        model = LogisticRegression(max_iter=100, tol=1e-3, **penalty_parameter(c))
        # Rows are held out by a weight of zero, since a copy would double the memory.
        model.fit(self.x, np.where(self.held, self.known[0], self.y), (~self.held).astype("f4"))
        return _Model([((model.coef_ / self.spread).T, model.intercept_)], self.known)

    def network(self) -> _Model:
        model = MLPClassifier(
            _HIDDEN, alpha=0.03, learning_rate_init=2e-3, shuffle=False, random_state=0
        )
        rng, rows = np.random.default_rng(0), np.flatnonzero(~self.held)
        # Components are of length 1 in all, and the network learns best from ten times that.
        scale = 10 * self.spread
        for size in np.repeat(_BATCH_SIZES, np.clip(_STAGE_ROWS // len(rows), 1, 8)).tolist():
            for block in np.array_split(rng.permutation(rows), -(-len(rows) // _BLOCK_ROWS)):
                model.set_params(batch_size=min(size, len(block)))
                # scikit-learn would catch Ctrl-C, and return as if it had finished.
                with defer_interrupts():
                    model.partial_fit(self.x[block] * scale, self.y[block], classes=self.known)
        weights = [10 * model.coefs_[0], *model.coefs_[1:]]
        return _Model(list(zip(weights, model.intercepts_, strict=True)), self.known)

    def fit(self, c: float | None) -> tuple[_Model, Array]:
        """Fit a logistic regression, or with None the network.

        Also return the probability of each held-out row's own label.
        """
        model = _Model([], self.known if len(self.known) else np.arange(self.classes))
        if len(self.known) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                warnings.filterwarnings("ignore", "The number of unique classes")
                model = self.network() if c is None else self.logistic(c)
        chances = []
        for block in np.array_split(np.flatnonzero(self.held), self.held.sum() // _BLOCK_ROWS + 1):
            each = model.probabilities(self.x[block] * self.spread, self.classes)
            chances.append(each[np.arange(len(block)), self.y[block]])
        return model, np.concatenate(chances)

    def choose(self) -> tuple[float | None, tuple[_Model, Array]]:
        """Return the argument of `fit` that best predicts the held-out rows, and its result."""
        chosen, best = _CS[0], self.fit(_CS[0])
        for c in _CS[1:]:
            if log_score((fitted := self.fit(c))[1]) <= log_score(best[1]):
                break
            chosen, best = c, fitted
        fitted = self.fit(None)
        return (None, fitted) if log_score(fitted[1]) > log_score(best[1]) else (chosen, best)


def log_score(chances: Array) -> float:
    """Return the log-likelihood, with a floor that keeps wrong labels from dominating it."""
    return float(np.log(chances + 1e-2).sum())


class Classifier(NamedTuple):
    projection: Projection
    classes: int
    folds: Indices
    models: list[_Model]
    # The rows that were learned from, and the probability of each one's label when held out.
    learned: Indices
    held_out: Array

    @classmethod
    def fit(
        cls, view: View, name: str, codes: Indices, classes: int, memory: int, progress: bool
    ) -> Self | None:
        """A code of -1 is a missing label. Return None for too few labels, or too many classes."""
        if classes > _MOST_CLASSES or np.count_nonzero(codes >= 0) < _FOLDS:
            return None
        reading = neighbor_read_memory(memory)
        some = matrices.sample_matrix(view, name, _AXES_ROWS, 0, reading, progress=False)[1]
        projection = Projection.fit(some, "l2", _AXES, standardise=True)
        del some
        axes = projection.matrix.shape[1]
        row_bytes = _VALUE_BYTES * axes + _CLASS_BYTES * classes + _SOLVER_BYTES
        room = max(doubt_sample_bytes(memory) // row_bytes, _FOLDS * classes)
        folds, learned = _stratified_folds(codes, room)

        def clipped(rows: Array) -> Array:
            """Clip each row's norm, since an outlier would decide the fit by itself."""
            points = projection(rows)
            points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True) / 10, 1)
            return points

        x = map_rows(view.take(learned), name, clipped, reading)
        # Whitening halfway takes few steps to fit, and still shrinks the weak components most.
        spread = (np.einsum("ij,ij->j", x, x) / len(x) + 1e-8) ** 0.25
        x /= spread
        self = cls(projection, classes, folds, [], learned, np.empty(len(learned)))
        with progress_bar("Learning labels", _FOLDS, enabled=progress, unit="folds") as advance:
            for number in range(_FOLDS):
                fold = _Fold(x, codes[learned], spread, classes, folds[learned] == number)
                if number == 0:
                    c, first = fold.choose()
                model, self.held_out[fold.held] = fold.fit(c) if number else first
                self.models.append(model)
                advance(1)
        return self

    def predict(self, rows: Array, positions: Indices) -> Array:
        """Return each class's probability, by the model that has not seen the row's label."""
        points, out = self.projection(rows), np.empty((len(rows), self.classes))
        for fold, model in enumerate(self.models):
            held = np.flatnonzero(self.folds[positions] == fold)
            for block in np.array_split(held, len(held) // _BLOCK_ROWS + 1):
                out[block] = model.probabilities(points[block], self.classes)
        return out


def _stratified_folds(codes: Indices, most: int) -> tuple[Indices, Indices]:
    """Deal each class's rows to the folds. Also return the first of every class, to learn from."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    ranks = np.arange(len(codes)) - bounds_of(np.bincount(codes + 1))[codes[order] + 1]
    folds = np.empty(len(codes), np.int64)
    folds[order] = np.arange(len(codes)) % _FOLDS
    labelled = codes[order] >= 0
    return folds, np.sort(order[labelled][np.argsort(ranks[labelled], kind="stable")[:most]])
