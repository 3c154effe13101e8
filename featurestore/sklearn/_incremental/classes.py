"""What a classifier must be told of its classes before the first batch."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.preprocessing import LabelBinarizer

from featurestore._base.arguments import listing
from featurestore._compute.data import Data
from featurestore._compute.labels import classes_in, count_classes
from featurestore._errors import ArgumentError, SchemaError
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._options import Options


@dataclass(frozen=True)
class Classes:
    """`options` go to `partial_fit`. `counts` is empty unless each row has one label.

    `tags` is the width of a target that gives a row several labels, as zeros and ones.
    """

    options: dict[str, Any] = field(default_factory=dict)
    counts: dict[Any, int] = field(default_factory=dict)
    tags: int = 0

    @classmethod
    def find(cls, step: Any, data: Data, options: Options) -> Self:
        name = type(step).__name__
        if "y" not in data or not estimators.accepts(step, "classes"):
            return cls()
        if getattr(getattr(step, "estimator", None), "class_weight", None) == "balanced":
            raise ArgumentError(
                f"class_weight='balanced' cannot be worked out inside {name}. Give the weights as "
                "a dict, or pass the inner classifier alone: it handles many classes."
            )
        targets = count_classes(data, options.memory, progress=options.progress)
        known = getattr(step, "classes_", options.classes)
        if isinstance(step, MultiOutputClassifier):
            return cls({"classes": [each.values for each in targets] if known is None else known})
        holds = f"{data.where}: {data.name('y')} holds"
        if len(targets) > 1:
            are_tags = all(set(each.values.tolist()) <= {0, 1} for each in targets)
            if estimators.takes_one_target(step) or not are_tags:
                raise SchemaError(
                    f"{holds} {len(targets)} targets in a row, which {name} cannot learn. Wrap it "
                    "in MultiOutputClassifier, or store one label a row."
                )
            return cls({"classes": np.arange(len(targets))}, tags=len(targets))
        ((values, counts),) = targets
        labels = dict(zip(values.tolist(), counts.tolist(), strict=True))
        if known is None:
            parts = [options.held_out] if options.held_out and "y" in options.held_out else []
            known = np.array([*labels, *classes_in(parts, options.memory)], values.dtype)
        known = np.unique(known)
        if unknown := labels.keys() - set(known.tolist()):
            raise SchemaError(
                f"{holds} {listing(sorted(unknown))}, but the classes are "
                f"{listing(known.tolist())}. Pass all the labels as classes= when the estimator "
                "is first fitted."
            )
        if len(known) < 2 and estimators.kind_of(step) == "classifier":
            raise SchemaError(
                f"{holds} only the class {listing(labels)}. Train on more, or name the ones to "
                "come with classes=."
            )
        return cls({"classes": known}, labels)

    def announce(self, step: Any) -> None:
        """Set up a `OneVsRestClassifier` for tags, which only its `fit` does by itself."""
        if self.tags and isinstance(step, OneVsRestClassifier) and not hasattr(step, "classes_"):
            step.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(np.ones((2, self.tags)))
            step.classes_ = step.label_binarizer_.classes_
            step.estimators_ = [clone(step.estimator) for _ in step.classes_]

    def settings(self, step: Any) -> dict[str, Any]:
        """Return the parameters that stand in for `class_weight="balanced"`."""
        if not self.counts or getattr(step, "class_weight", None) != "balanced":
            return {}
        mean = sum(self.counts.values()) / len(self.counts)
        weights = dict.fromkeys(self.options["classes"].tolist(), 1.0)
        return {"class_weight": weights | {label: mean / n for label, n in self.counts.items()}}
