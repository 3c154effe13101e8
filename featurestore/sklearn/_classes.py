"""What a classifier must be told of its classes before the first batch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.multioutput import MultiOutputClassifier

from featurestore._base.arguments import listing
from featurestore._compute.data import Block, Data
from featurestore._compute.labels import count_labels, label_array
from featurestore._errors import ArgumentError, SchemaError, warn
from featurestore._plan.mixing import SAMPLE_ROWS, is_unmixed
from featurestore.sklearn import _estimators as estimators


@dataclass(frozen=True)
class Classes:
    """`options` go to `partial_fit`. `counts` is empty unless each row has one label."""

    options: dict[str, Any] = field(default_factory=dict)
    counts: Counter[Any] = field(default_factory=Counter)

    @classmethod
    def find(
        cls,
        step: Any,
        data: Data,
        held_out: Data | None,
        given: Any,
        memory: int,
        *,
        progress: bool,
    ) -> Self:
        name = type(step).__name__
        if "y" not in data or not estimators.accepts(step, "classes"):
            return cls()
        if getattr(getattr(step, "estimator", None), "class_weight", None) == "balanced":
            raise ArgumentError(
                f"class_weight='balanced' cannot be worked out inside {name}. Give the weights as "
                "a dict, or pass the inner classifier alone: it handles many classes."
            )
        counts = count_labels(data, memory, progress=progress)
        known = getattr(step, "classes_", given)
        if isinstance(step, MultiOutputClassifier):
            each = [label_array(count, data) for count in counts]
            return cls({"classes": each if known is None else known})
        holds = f"{data.where}: {data.name('y')} holds"
        if len(counts) > 1:
            if estimators.takes_one_target(step) or any(count.keys() - {0, 1} for count in counts):
                raise SchemaError(
                    f"{holds} {len(counts)} targets in a row, which {name} cannot learn. Wrap it "
                    "in MultiOutputClassifier, or store one label a row."
                )
            return cls({"classes": np.arange(len(counts))})
        labels = set(counts[0])
        if known is None:
            if held_out is not None and "y" in held_out:
                labels.update(count_labels(held_out, memory, progress=False)[0])
            known = label_array(labels, data)
        known = np.unique(known)
        if unknown := labels - set(known.tolist()):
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
        return cls({"classes": known}, counts[0])

    def settings(self, step: Any) -> dict[str, Any]:
        """Return the parameters that stand in for `class_weight="balanced"`."""
        if not self.counts or getattr(step, "class_weight", None) != "balanced":
            return {}
        mean = self.counts.total() / len(self.counts)
        weights = dict.fromkeys(self.options["classes"].tolist(), 1.0)
        return {"class_weight": weights | {label: mean / n for label, n in self.counts.items()}}

    def warn_if_unmixed(self, block: Block, data: Data) -> None:
        """Warn if a shuffled block dwells on a few of the classes."""
        if not self.counts or "y" not in block:
            return
        found = Counter(block["y"][:SAMPLE_ROWS].ravel().tolist())
        if is_unmixed(found.values(), self.counts.values()):
            warn(
                f"{data.where}: the rows are sorted into more classes than this shuffle can mix, "
                f"so the model will learn poorly. {data.shuffle_advice}"
            )
