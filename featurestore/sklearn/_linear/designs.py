"""A linear model's rows, weights and labels, in the terms of the solvers."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_class_weight

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices
from featurestore._compute.apply import first_rows
from featurestore._compute.batches import as_dense, require_finite, through
from featurestore._compute.labels import read_codes
from featurestore._compute.moments import Targets
from featurestore._compute.passes import Features
from featurestore._errors import SchemaError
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
            self._once(self._features, *job.before),
            labels.targets,
            self._once(self._within, job.rows, weights),
            bool(job.last.fit_intercept),
            scaler,
        )

    def _features(self, *before: Any) -> Features:
        data, memory = self.context.data, self.context.options.memory
        if not before:
            data.require_numbers("x")
        rows = first_rows(data, memory)
        if rows.dtype.kind == "f" and not before and not np.isfinite(rows).all():
            require_finite(data, "x", memory)
        out = as_dense(through(before, rows))
        return Features(before, out.shape[1], out.dtype)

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
            return self._once(self._classes, self._once(self._present, job.rows))
        if (
            isinstance(job.last, LogisticRegression)
            or not np.isin(np.asarray(self.context.y), (0, 1)).all()
        ):
            raise SchemaError(
                f"{data.where}: {data.name('y')} holds {data.width('y')} targets in a row, which "
                f"{type(job.last).__name__} cannot learn. Store one label a row, or use "
                "RidgeClassifier on tags of 0 and 1."
            )
        return self._once(self._tags)

    def _numbers(self) -> Labels:
        return Labels(None, Targets(self.context.data.width("y")))

    def _tags(self) -> Labels:
        width = self.context.data.width("y")
        return Labels(np.arange(width), Targets(width, np.asarray(self.context.y, bool)))

    def _codes(self) -> tuple[Array, Array]:
        return read_codes(self.context.data, self.context.options.memory)

    def _present(self, rows: Indices | None) -> bytes:
        classes, codes = self._once(self._codes)
        present = np.zeros(len(classes), bool)
        present[pick(codes, rows)] = True
        return present.tobytes()

    def _classes(self, present: bytes) -> Labels:
        (classes, codes), data = self._once(self._codes), self.context.data
        kept = np.frombuffer(present, bool)
        if (count := int(kept.sum())) < 2:
            raise SchemaError(
                f"{data.where}: {data.name('y')} holds only the class "
                f"{listing(classes[kept].tolist())} in the rows to fit on. Train on more."
            )
        numbers = np.maximum(np.cumsum(kept) - 1, 0).astype(codes.dtype)
        return Labels(classes[kept], Targets(count if count > 2 else 1, numbers[codes]))

    def weights(self, job: Job, labels: Labels) -> Array | None:
        """Return each row's weight times that of its class."""
        class_weight = getattr(job.last, "class_weight", None)
        if not class_weight:
            return self.context.weights
        if class_weight != "balanced":
            assert labels.classes is not None
            each = self._given(class_weight, labels)
            return self._once(self._by_class, labels, each.tobytes())
        # Only logistic regression balances the weights of the classes, and not their row counts.
        weighted = isinstance(job.last, LogisticRegression) and _BALANCES_WEIGHTS
        return self._once(self._balanced, labels, job.rows, weighted)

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

    def _balanced(self, labels: Labels, rows: Indices | None, weighted: bool) -> Array:
        codes, given = labels.targets.codes, self.context.weights
        assert codes is not None
        counted = self._once(self._within, rows, given if weighted else None)
        columns = codes.reshape(len(codes), -1).T
        columns = columns.view(np.uint8) if columns.dtype == bool else columns
        sums = [np.bincount(column, counted) for column in columns]
        weights = np.ones(len(codes)) if given is None else given.copy()
        for column, totals in zip(columns, sums, strict=True):
            each = totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)
            weights *= each[column]
        return weights


_BALANCES_WEIGHTS = "sample_weight" in inspect.signature(compute_class_weight).parameters
