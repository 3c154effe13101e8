"""How likely each label is wrong: one minus its probability, by models that have not seen it.

Two models vote. A logistic regression ranks well where classes have flat borders, and the labels of
a row's neighbours where they do not, or where a class is rare.
"""

import warnings
from contextlib import closing
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._errors import SchemaError
from featurestore._plan.budget import doubt_sample_bytes, neighbor_read_memory
from featurestore._plan.view import View
from featurestore._read.scan import check_labels, encode_labels, unique
from featurestore._search import features
from featurestore._search.passes import map_rows, map_windows
from featurestore._search.projection import Projection
from featurestore._training.penalty import penalty_parameter

_FOLDS = 5
_AXES = 512
_AXES_ROWS = 8192
_CS = (0.03, 0.3, 3.0, 30.0, 300.0)
# With more classes than this, only the neighbours vote.
_MOST_CLASSES = 1000
# A value of the sample takes four bytes, and one more leaves room to read it.
_VALUE_BYTES = 5
_CLASS_BYTES = 30
# The solver's labels, weights and losses.
_ROW_BYTES = 100
_VOTING_ROWS = 8192


class Labels(NamedTuple):
    """`codes` are places in `classes`. A label that is NaN is missing, and has the code -1."""

    classes: Array
    codes: Indices

    @classmethod
    def read(cls, view: View, y: str, memory: int) -> "Labels":
        check_labels(view, y, "audit")
        classes = unique(view, y, memory)
        if classes.dtype.kind == "f":
            classes = classes[~np.isnan(classes)]
        if classes.dtype.kind == "c" or (classes.dtype.kind == "f" and (classes % 1 != 0).any()):
            raise SchemaError(
                f"{view.location}: column {y!r} holds quantities, and audit doubts only class "
                "labels. Leave y out, or add a column of classes."
            )
        if len(classes) < 2:
            raise SchemaError(
                f"{view.location}: column {y!r} has fewer than two classes in these rows, so no "
                "label can be doubted. Leave y out."
            )
        codes = map_rows(view, y, lambda rows: encode_labels(rows[:, 0], classes), memory)
        return cls(classes, np.where(codes < len(classes), codes, -1))


def doubts(
    view: View,
    name: str,
    labels: Labels,
    distinct: Indices,
    finite: Array,
    slots: Indices,
    neighbors: Indices,
    memory: int,
    progress: bool,
) -> tuple[Array, Array]:
    """Return each row's doubt and likeliest label.

    `neighbors` are those of the `distinct` rows, and `slots` has the place among those rows of each
    `finite` row's first copy. Copies share a fold, so none vouches for another.
    """
    rows, codes, classes = view.take(distinct), labels.codes[distinct], len(labels.classes)
    linear = _Linear.fit(rows, name, codes, classes, memory, progress)
    share = 0.0 if linear is None else linear.share(neighbors, codes)
    # The finite rows in the order of their first copies, so that a window's are consecutive.
    order = np.argsort(slots, kind="stable")
    positions, slots = np.flatnonzero(finite)[order], slots[order]
    doubt, suggested = np.full(len(view), np.nan), np.maximum(labels.codes, 0)
    step = max((1 << 18) // (classes + neighbors.shape[1]), 1)

    def judge(matrix: Array, start: int) -> None:
        for at in range(start, start + len(matrix), step):
            stop = min(at + step, start + len(matrix))
            shares = _votes(codes[neighbors[at:stop]], classes).toarray()
            if linear is not None:
                projected = linear.projection(matrix[at - start : stop - start])
                shares += share * (linear.predict(projected, np.arange(at, stop)) - shares)
            span = slice(*slots.searchsorted([at, stop]))
            own, places = positions[span], slots[span] - at
            given, best = labels.codes[own], shares.argmax(1)[places]
            doubt[own] = np.where(given >= 0, 1 - shares[places, given], np.nan)
            is_best = (given >= 0) & (shares[places, given] >= shares[places, best])
            suggested[own] = np.where(is_best, given, best)

    label = "Judging labels" if progress else None
    with closing(map_windows(rows, name, judge, neighbor_read_memory(memory), label)) as windows:
        for _ in windows:
            pass
    found = labels.classes[suggested]
    if (unknown := ~finite & (labels.codes < 0)).any():
        found[unknown] = np.nan
    return doubt.clip(0, 1), found


def _votes(theirs: Indices, classes: int) -> sparse.csr_array:
    """Return each class's share of the labels of each row's neighbours. The nearer weigh more."""
    weights = (theirs >= 0) / np.arange(3, 3 + theirs.shape[1])
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
    bounds = np.arange(len(theirs) + 1) * theirs.shape[1]
    return sparse.csr_array(
        (weights.ravel(), theirs.clip(0).ravel(), bounds), (len(theirs), classes)
    )


class _Linear(NamedTuple):
    """A logistic regression for each fold, on principal components of standardised features."""

    projection: Projection
    folds: Indices
    coefs: Array
    intercepts: Array
    # The rows that were learned from, and the probability of each one's label when held out.
    learned: Indices
    held_out: Array

    @classmethod
    def fit(
        cls, view: View, name: str, codes: Indices, classes: int, memory: int, progress: bool
    ) -> Self | None:
        if classes > _MOST_CLASSES or np.count_nonzero(codes >= 0) < _FOLDS:
            return None
        reading = neighbor_read_memory(memory)
        sample = features.sample_matrix(view, name, _AXES_ROWS, 0, reading, progress=False)[1]
        projection = Projection.fit(sample, "l2", _AXES, standardise=True)
        del sample
        # Each class's rows are dealt to the folds, and the first of every class are learned from.
        order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
        ranks = np.arange(len(codes)) - bounds_of(np.bincount(codes + 1))[codes[order] + 1]
        folds = np.empty(len(codes), np.int64)
        folds[order] = np.arange(len(codes)) % _FOLDS
        axes = projection.matrix.shape[1]
        row_bytes = _VALUE_BYTES * axes + _CLASS_BYTES * classes + _ROW_BYTES
        room = doubt_sample_bytes(memory) // row_bytes
        labelled = codes[order] >= 0
        chosen = np.argsort(ranks[labelled], kind="stable")[: max(room, _FOLDS * classes)]
        learned = np.sort(order[labelled][chosen])

        def shortened(rows: Array) -> Array:
            """A wild row would decide the fit by itself."""
            points = projection(rows)
            points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True) / 10, 1)
            return points

        x, y = map_rows(view.take(learned), name, shortened, reading), codes[learned]
        # Whitening halfway takes few steps to fit, and still shrinks the weak components most.
        spread = (np.einsum("ij,ij->j", x, x) / len(x) + 1e-8) ** 0.25
        x /= spread
        self = cls(
            projection,
            folds,
            np.zeros((_FOLDS, axes, classes), np.float32),
            np.full((_FOLDS, classes), -np.inf, np.float32),
            learned,
            np.empty(len(learned)),
        )
        with progress_bar("Learning labels", _FOLDS, enabled=progress, unit="folds") as advance:
            strength = None
            for fold in range(_FOLDS):
                strength = self._fit_fold(fold, x, y, strength)
                advance(1)
        self.coefs[:] /= spread[:, None]
        return self

    def _fit_fold(self, fold: int, x: Array, y: Indices, strength: float | None) -> float:
        """Fit one fold. With no `strength`, raise C for as long as its held-out rows gain."""
        held = self.folds[self.learned] == fold
        known, best = np.unique(y[~held]), -np.inf
        model = LogisticRegression(warm_start=True, max_iter=100, tol=1e-3)
        for each in _CS if strength is None else [strength]:
            coef, intercept = (
                np.zeros_like(self.coefs[0]),
                np.full_like(self.intercepts[0], -np.inf),
            )
            intercept[known if len(known) else slice(None)] = 0
            if len(known) > 1:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", ConvergenceWarning)
                    warnings.filterwarnings("ignore", "The number of unique classes")
                    model.set_params(**penalty_parameter(each))
                    # Rows are held out by a weight of zero, since a copy would double the memory.
                    model.fit(x, np.where(held, known[0], y), (~held).astype(np.float32))
                fitted = known[-len(model.coef_) :]
                coef[:, fitted], intercept[fitted] = model.coef_.T, model.intercept_
            given = special.softmax((x @ coef)[held] + intercept, 1)[np.arange(held.sum()), y[held]]
            # The floor is for the wrong labels, which no model should be rewarded for expecting.
            if (score := np.log(given + 1e-2).sum()) <= best:
                break
            best, strength = score, each
            self.coefs[fold], self.intercepts[fold], self.held_out[held] = coef, intercept, given
        assert strength is not None
        return strength

    def predict(self, projected: Array, positions: Indices) -> Array:
        out = np.empty((len(positions), self.intercepts.shape[1]))
        for fold in range(_FOLDS):
            own = self.folds[positions] == fold
            out[own] = projected[own] @ self.coefs[fold] + self.intercepts[fold]
        return np.asarray(special.softmax(out, 1))

    def share(self, neighbors: Indices, codes: Indices) -> float:
        """Return the weight against the neighbours' that best predicts the held-out labels."""

        def votes_for_own(rows: Indices) -> Array:
            votes = _votes(codes[neighbors[rows]], self.intercepts.shape[1])
            return np.ravel(votes[np.arange(len(rows)), codes[rows]])

        parts = np.array_split(self.learned, len(self.learned) // _VOTING_ROWS + 1)
        theirs = np.concatenate(list(map(votes_for_own, parts)))
        shares = np.linspace(0.05, 0.95, 10)
        scores = [np.log(s * self.held_out + (1 - s) * theirs + 1e-2).sum() for s in shares]
        return float(shares[np.argmax(scores)])
