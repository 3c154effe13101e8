"""How likely each label is wrong: one minus its probability, by models that have not seen it.

Two models vote. A classifier ranks well where it has many rows of a class, and the labels of a
row's neighbours where a class is rare, or its border is fine.
"""

from contextlib import closing
from typing import NamedTuple

import numpy as np
from scipy import sparse

from featurestore._base.rows import Array, Indices
from featurestore._compute.passes import map_matrices
from featurestore._errors import SchemaError
from featurestore._plan.budget import neighbor_read_memory
from featurestore._plan.view import View
from featurestore._read.labels import read_labels
from featurestore._search.classifier import Classifier, log_score

_VOTING_ROWS = 8192


class Labels(NamedTuple):
    """`codes` are places in `classes`. A label that is NaN is missing, and has the code -1."""

    classes: Array
    codes: Indices

    @classmethod
    def read(cls, view: View, y: str, memory: int) -> "Labels":
        classes, codes = read_labels(view, y, memory, "audit")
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
        return cls(classes, np.where(codes < len(classes), codes.astype(np.int64), -1))


def score_labels(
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
    classifier = Classifier.fit(rows, name, codes, classes, memory, progress)
    share = 0.0 if classifier is None else _share(classifier, neighbors, codes)
    # The finite rows in the order of their first copies, so that a window's are consecutive.
    order = np.argsort(slots, kind="stable")
    positions, slots = np.flatnonzero(finite)[order], slots[order]
    doubt, suggested = np.full(len(view), np.nan), np.maximum(labels.codes, 0)
    step = max((1 << 18) // (classes + neighbors.shape[1]), 1)

    def judge(matrix: Array, start: int) -> None:
        for at in range(start, start + len(matrix), step):
            stop = min(at + step, start + len(matrix))
            shares = _votes(codes[neighbors[at:stop]], classes).toarray()
            if classifier is not None:
                some = matrix[at - start : stop - start]
                shares += share * (classifier.predict(some, np.arange(at, stop)) - shares)
            span = slice(*slots.searchsorted([at, stop]))
            judged, places = positions[span], slots[span] - at
            given, best = labels.codes[judged], shares.argmax(1)[places]
            doubt[judged] = np.where(given >= 0, 1 - shares[places, given], np.nan)
            is_best = (given >= 0) & (shares[places, given] >= shares[places, best])
            suggested[judged] = np.where(is_best, given, best)

    label = "Judging labels" if progress else None
    with closing(map_matrices(rows, name, judge, neighbor_read_memory(memory), label)) as windows:
        for _ in windows:
            pass
    likeliest = labels.classes[suggested]
    if (unknown := ~finite & (labels.codes < 0)).any():
        likeliest[unknown] = np.nan
    return doubt.clip(0, 1), likeliest


def _votes(labels_near: Indices, classes: int) -> sparse.csr_array:
    """Return each class's share of the labels of each row's neighbours. The nearer weigh more."""
    weights = (labels_near >= 0) / np.arange(3, 3 + labels_near.shape[1])
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
    bounds = np.arange(len(labels_near) + 1) * labels_near.shape[1]
    return sparse.csr_array(
        (weights.ravel(), labels_near.clip(0).ravel(), bounds), (len(labels_near), classes)
    )


def _share(classifier: Classifier, neighbors: Indices, codes: Indices) -> float:
    """Return the weight against the neighbours' vote that best predicts the held-out labels."""

    def votes_for_own(rows: Indices) -> Array:
        votes = _votes(codes[neighbors[rows]], classifier.classes)
        return np.ravel(votes[np.arange(len(rows)), codes[rows]])

    parts = np.array_split(classifier.learned, len(classifier.learned) // _VOTING_ROWS + 1)
    votes, shares = np.concatenate(list(map(votes_for_own, parts))), np.linspace(0.05, 0.95, 10)
    scores = [log_score(share * classifier.held_out + (1 - share) * votes) for share in shares]
    return float(shares[np.argmax(scores)])
