"""A linear model's rows, weights and labels, in the terms of the solvers."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeClassifier, RidgeClassifierCV
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_class_weight

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices
from featurestore._compute.labels import count_classes, read_codes
from featurestore._compute.moments import Targets
from featurestore._errors import SchemaError
from featurestore._read.labels import encode_labels
from featurestore._solvers.problems import Design, Scaler
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._context import Context, Job, pick

T = TypeVar("T")


class Labels(NamedTuple):
    """`classes` is None for a regressor."""

    classes: Array | None
    targets: Targets


class Designs:
    """Gives jobs that differ only in their penalty the same objects, so that they share work."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._made: dict[Hashable, tuple[Any, Any]] = {}

    def _once(self, make: Callable[..., T], *arguments: Any) -> T:
        """Memoize a call. Arrays and estimators count as equal if they are the same object."""
        key = (make, *(a if isinstance(a, int | bytes) else id(a) for a in arguments))
        if key not in self._made:
            # The arguments are kept, so that no other object can take their ids.
            self._made[key] = (make(*arguments), arguments)
        return cast(T, self._made[key][0])

    def design(self, job: Job, labels: Labels, weights: Array | None) -> Design:
        """`weights` has a value for each row of the data, whether the job has it or not."""
        scaler = None
        if job.scaler is not None:
            step, rows = job.scaler
            counts = self._once(self.context.counts, rows)
            scaler = self._once(Scaler, counts, bool(step.with_mean), bool(step.with_std))
        return self._once(
            Design,
            self.context.features(job.before),
            labels.targets,
            self._once(self._within, job.rows, weights),
            bool(getattr(job.last, "fit_intercept", True)),
            scaler,
            isinstance(job.last, LinearSVC),
        )

    def _within(self, rows: Indices | None, weights: Array | None) -> Array:
        counts = self._once(self.context.counts, rows)
        combined = counts if weights is None else weights if rows is None else counts * weights
        if not combined.any():
            raise SchemaError(f"{self.context.data.where}: all rows to fit on have weight zero.")
        return combined

    def labels(self, job: Job) -> Labels:
        data = self.context.data
        if estimators.kind_of(job.last) == "regressor":
            return self._once(self._numbers)
        if data.width("y") == 1:
            return self.require_classes(self.column(job.rows, 0))
        if not (isinstance(job.last, RidgeClassifier | RidgeClassifierCV) and self.has_tags()):
            raise SchemaError(
                f"{data.where}: {data.name('y')} holds {data.width('y')} targets in a row, which "
                f"{type(job.last).__name__} cannot learn. Store one label a row, or use "
                "MultiOutputClassifier(LogisticRegression())."
            )
        return self._once(self._tags)

    def has_tags(self) -> bool:
        return all(set(classes.tolist()) <= {0, 1} for classes, _ in self._once(self._codes))

    def column(self, rows: Indices | None, number: int) -> Labels:
        """Return the labels of one target, with the classes that these rows have."""
        return self._once(self._classes, self._once(self._present, rows, number), number)

    def require_classes(self, labels: Labels) -> Labels:
        assert labels.classes is not None
        if len(labels.classes) < 2:
            data = self.context.data
            raise SchemaError(
                f"{data.where}: {'a target in ' * (data.width('y') > 1)}{data.name('y')} holds "
                f"only the class {listing(labels.classes.tolist())} in the rows to fit on. Train "
                "on more."
            )
        return labels

    def _numbers(self) -> Labels:
        return Labels(None, Targets(self.context.data.width("y")))

    def _tags(self) -> Labels:
        width = self.context.data.width("y")
        return Labels(np.arange(width), Targets(width, np.asarray(self.context.y, bool)))

    def _codes(self) -> list[tuple[Array, Array]]:
        """Return each target's classes, and each row's code."""
        data, memory = self.context.data, self.context.options.memory
        if data.width("y") == 1:
            return [read_codes(data, memory)]
        columns = zip(count_classes(data, memory), np.asarray(self.context.y).T, strict=True)
        return [
            (classes, encode_labels(y, classes).astype(np.min_scalar_type(len(classes))))
            for (classes, _), y in columns
        ]

    def _present(self, rows: Indices | None, number: int) -> bytes:
        classes, codes = self._once(self._codes)[number]
        present = np.zeros(len(classes), bool)
        present[pick(codes, rows)] = True
        return present.tobytes()

    def _classes(self, present: bytes, number: int) -> Labels:
        (classes, codes), kept = self._once(self._codes)[number], np.frombuffer(present, bool)
        if (count := int(kept.sum())) < len(kept):
            codes = np.maximum(np.cumsum(kept) - 1, 0).astype(codes.dtype)[codes]
        return Labels(classes[kept], Targets(count if count > 2 else 1, codes))

    def weights(self, job: Job, labels: Labels) -> Array | None:
        """Return each row's weight times that of its class."""
        if not job.is_model:
            return None
        if not getattr(job.last, "class_weight", None):
            return self.context.weights
        assert labels.targets.codes is not None
        if labels.targets.codes.ndim > 1 and job.last.class_weight == "balanced":
            return self._once(self._balanced_tags, labels, job.rows)
        return self._once(self._by_class, labels, self._class_weights(job, labels).tobytes())

    def with_class_weights(self, job: Job, labels: Labels) -> Labels:
        """Return labels that carry the weights of their classes, which the rows' then lack."""
        if not job.last.class_weight:
            return labels
        targets = replace(labels.targets, class_weights=self._class_weights(job, labels))
        return labels._replace(targets=targets)

    def _class_weights(self, job: Job, labels: Labels) -> Array:
        if job.last.class_weight != "balanced":
            return self._given(job.last.class_weight, labels)
        # Ridge balances the classes' row counts, and not their weights.
        weighted = isinstance(job.last, LogisticRegression | LinearSVC) and _BALANCES_WEIGHTS
        counted = self._once(self._within, job.rows, self.context.weights if weighted else None)
        return _balance(labels.targets.totals(counted))

    def _given(self, class_weight: dict[Any, float], labels: Labels) -> Array:
        classes, codes = labels.classes, labels.targets.codes
        assert classes is not None and codes is not None
        each = np.array([class_weight.get(label, 1.0) for label in classes.tolist()], np.float64)
        # Weights of classes that the rows lack are allowed where all the others have one.
        is_misspelt = class_weight.keys() - set(classes) and set(classes) - class_weight.keys()
        if codes.ndim > 1 or is_misspelt or not (np.isfinite(each) & (each >= 0)).all():
            raise SchemaError(
                f"class_weight={class_weight!r:.80} does not suit {self.context.data.name('y')}. "
                f"It needs one label in each row, keys among {listing(classes.tolist())}, and no "
                "weight below zero."
            )
        return each

    def _by_class(self, labels: Labels, each: bytes) -> Array:
        weights = np.frombuffer(each)[labels.targets.codes]
        if self.context.weights is not None:
            weights *= self.context.weights
        return np.asarray(weights)

    def _balanced_tags(self, labels: Labels, rows: Indices | None) -> Array:
        counts, given = self._once(self.context.counts, rows), self.context.weights
        weights = np.ones(len(counts)) if given is None else given.copy()
        for column in np.asarray(labels.targets.codes).view(np.uint8).T:
            weights *= _balance(np.bincount(column, counts))[column]
        return weights


def _balance(totals: Array) -> Array:
    """Return the weights that give classes with these totals an equal share."""
    return np.asarray(totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1))


_BALANCES_WEIGHTS = "sample_weight" in inspect.signature(compute_class_weight).parameters
