"""The data of one call, its folds, and the estimators to fit on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import validate_data

from featurestore._base.rows import Array, Indices
from featurestore._compute.apply import first_rows
from featurestore._compute.batches import as_dense, gather, refuse_values, through
from featurestore._compute.data import Data
from featurestore._compute.passes import Features, Passes
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._plan.view import index_array
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._options import Options


class Fold(NamedTuple):
    """Positions in the data, in the order that the splitter gave."""

    train: Indices
    test: Indices


class Context:
    """The data of one call. Its narrow columns are read when first needed, and kept."""

    def __init__(self, data: Data, options: Options, groups: Array | None = None) -> None:
        self.data, self.options, self.groups = data, options, groups
        self.passes = Passes(data, options.memory, progress=options.progress)
        self._features: dict[tuple[int, ...], Features] = {}

    @cached_property
    def y(self) -> Array | None:
        return gather(self.data, "y", self.options.memory) if "y" in self.data else None

    @cached_property
    def weights(self) -> Array | None:
        if "sample_weight" not in self.data:
            return None
        weights = gather(self.data, "sample_weight", self.options.memory).astype(np.float64)
        refuse_values(self.data, "sample_weight", 0, weights, ~np.isfinite(weights) | (weights < 0))
        return weights

    def features(self, before: Sequence[Any]) -> Features:
        """Return the output of fitted steps. The same steps give the same object."""
        if (key := tuple(map(id, before))) not in self._features:
            if not before:
                self.data.require_numbers("x")
            out = as_dense(through(before, first_rows(self.data, self.options.memory)))
            self._features[key] = Features(before, out.shape[1], out.dtype)
        return self._features[key]

    def describe_input(self, job: "Job") -> None:
        """Give a job's step the number of its features, and their names if they are a DataFrame."""
        rows = through(job.before, first_rows(self.data, self.options.memory))
        validate_data(job.last, rows, skip_check_array=True)

    def counts(self, rows: Indices | None) -> Array:
        """Return how often each row of the data is among these."""
        if rows is None:
            return np.ones(len(self.data), np.uint8)
        counts = np.bincount(rows, minlength=len(self.data))
        return counts.astype(np.min_scalar_type(counts.max()))

    def take(self, rows: Indices | None) -> Data:
        return self.data if rows is None else self.data.take(np.sort(rows))

    def folds(self, cv: Any, rows: Indices | None, estimator: Any) -> list[Fold]:
        """Return the folds that scikit-learn would make of these rows."""
        positions = np.arange(len(self.data)) if rows is None else rows
        y, groups = pick(self.y, rows), pick(self.groups, rows)

        def chosen(part: Any) -> Any:
            return positions[index_array(part) if isinstance(part, range) else part]

        try:
            splits = check_cv(cv, y, classifier=is_classifier(estimator)).split(
                positions[:, None], y, groups
            )
            folds = [Fold(chosen(train), chosen(test)) for train, test in splits]
        except (ValueError, IndexError) as error:
            advice = " Pass groups=." if "'groups'" in str(error) else ""
            raise ArgumentError(
                f"{self.data.where}: cv={cv!r:.80} cannot split {len(positions):,} rows. "
                f"{error}{advice}"
            ) from error
        if not folds or not all(len(fold.train) and len(fold.test) for fold in folds):
            raise ArgumentError(
                f"cv={cv!r:.80} gives no folds, or one without rows. A generator of folds can be "
                "used only once."
            )
        return folds


def pick(values: Any, rows: Indices | None) -> Any:
    return values if values is None or rows is None else values[rows]


@dataclass(eq=False)
class Job:
    """An estimator to fit on some `rows`, or on all, after the fitted steps `before` it.

    As a Pipeline's steps are fitted, they join `before`. Jobs that have equal steps on the same
    rows share one object there, and so share its work.
    """

    estimator: Any
    rows: Indices | None = None
    before: tuple[Any, ...] = ()
    # False for an earlier step of a Pipeline, which gets no weights and no validation.
    is_model: bool = True
    # A StandardScaler that the solver of a linear model fits too, and the rows to fit it on.
    scaler: tuple[Any, Indices | None] | None = None
    # A fitted model like the last step, from which an iterative solver may start.
    start: Any = None
    error: Exception | None = None
    seconds: float = 0.0

    @cached_property
    def last(self) -> Any:
        *_, last = estimators.steps_of(self.estimator)
        return last

    @property
    def model(self) -> Any:
        """What takes the data's rows and gives the predictions, or None for an earlier step."""
        if not self.is_model:
            return None
        # The candidates of a search that ends a Pipeline lack the steps before the search.
        is_whole = len(self.before) < len(list(estimators.steps_of(self.estimator)))
        return self.estimator if is_whole else make_pipeline(*self.before, self.last)

    @property
    def inputs(self) -> tuple[int, ...]:
        """Equal for jobs whose last steps see the same features."""
        return tuple(map(id, self.before))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Keep an error that concerns this job alone, so that the others can go on."""
        try:
            yield
        except (ArgumentError, ArgumentTypeError, OSError, MemoryError):
            raise
        except Exception as error:
            self.error = error


def alive(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.error is None]


def raise_first_error(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.error is not None:
            raise job.error
