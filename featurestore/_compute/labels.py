"""The classes in a target column."""

from collections import Counter
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array
from featurestore._compute.batches import scan
from featurestore._compute.data import Data
from featurestore._errors import SchemaError


def count_labels(data: Data, memory: int, *, progress: bool) -> list[Counter[Any]]:
    """Return how often each label occurs, for each target."""
    counts: list[Counter[Any]] = [Counter() for _ in range(data.width("y"))]
    with scan(data.only("y"), memory, label="Finding classes" if progress else None) as batches:
        for batch in batches:
            labels = batch["y"].reshape(len(batch["y"]), -1)
            if labels.dtype.kind == "f" and not (whole := _is_whole(labels)).all():
                raise SchemaError(
                    f"{data.where}: {data.name('y')} holds {labels[~whole][0]}, which is no class "
                    "label. Leave such rows out with filter, or use a regressor."
                )
            for count, column in zip(counts, labels.T, strict=True):
                if column.dtype == object:
                    count.update(column)
                else:
                    values, numbers = np.unique(column, return_counts=True)
                    count.update(dict(zip(values.tolist(), numbers.tolist(), strict=True)))
    if data.empty("y").dtype == object:
        for count in counts:
            _require_sortable(data, count)
    return counts


def _require_sortable(data: Data, labels: Counter[Any]) -> None:
    """pandas marks a gap among texts with None, NaN or NA, and classes have to be sorted."""
    try:
        sorted(labels)
    except TypeError:
        others = [label for label in labels if not isinstance(label, str)]
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {listing(others, 3)}, which cannot be sorted "
            "with its other labels. Leave out rows without a label, or fill the gaps."
        ) from None


def _is_whole(values: Array) -> Array:
    whole: Array = np.isfinite(values) & (values == np.floor(values))
    return whole


def label_array(labels: Any, data: Data) -> Array:
    """Return labels, sorted, with the dtype that they have in a batch."""
    dtype = data.empty("y").dtype
    return np.array(
        sorted(labels), object if dtype.kind in "OUT" else "f4" if dtype == np.float16 else dtype
    )


def require_same_kind(data: Data, other: Data) -> None:
    """Refuse held-out data whose targets are not like those of the training data."""
    if "y" not in other:
        raise SchemaError("The held-out data has no targets. Pass it as a pair (x, y).")
    if data.has_text_targets != other.has_text_targets or data.width("y") != other.width("y"):
        raise SchemaError(
            f"{other.where}: the held-out {other.name('y')} differs from the training data's in "
            "shape, or one holds strings and the other numbers."
        )
