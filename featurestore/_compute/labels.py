"""The classes in a target column."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array
from featurestore._compute.batches import collect, scan
from featurestore._compute.data import Data
from featurestore._errors import SchemaError
from featurestore._read.labels import Counts, Tally, encode_labels, is_missing


def count_classes(data: Data, memory: int, *, progress: bool = False) -> list[Counts]:
    """Return the classes of each target, in the dtype of a batch, and their counts."""
    tallies = _tally(data, memory, progress)
    require_labelled(data, (label for tally in tallies for label in tally.objects))
    return _results(data, tallies)


def classes_in(parts: Iterable[Data], memory: int, *, progress: bool = False) -> list[Any]:
    """Return the sorted labels of all the parts, as Python's own numbers or strings.

    Empty text is left out, since a whole store may have rows without a label.
    """
    labels = set()
    for part in parts:
        for each in _results(part, _tally(part, memory, progress)):
            labels.update(each.values.tolist())
    return sorted(labels - {""})


def read_codes(data: Data, memory: int) -> tuple[Array, Array]:
    """Return the classes of a target with one label in each row, and each row's code."""
    ((classes, _),) = count_classes(data, memory)
    dtype = np.min_scalar_type(len(classes))
    with scan(data.only("y"), memory) as batches:
        codes = (encode_labels(batch["y"], classes).astype(dtype) for batch in batches)
        return classes, collect(codes, len(data))


def require_labelled(data: Data, labels: Iterable[Any]) -> None:
    """Refuse a gap among these labels of the data. A store holds missing text as empty text."""
    for label in filter(is_missing, labels):
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {label!r}, a missing label, which is no class. "
            "Leave out rows without a label, as with store.filter(store[y][:] != ''), or fill "
            "the gaps."
        )


def _tally(data: Data, memory: int, progress: bool) -> list[Tally]:
    tallies = [Tally(data.empty("y").dtype) for _ in range(data.width("y"))]
    with scan(data.only("y"), memory, label="Finding classes" if progress else None) as batches:
        for batch in batches:
            labels = batch["y"].reshape(len(batch["y"]), -1)
            if labels.dtype.kind == "f":
                _require_whole(data, labels)
            for tally, column in zip(tallies, labels.T, strict=True):
                tally.add(column)
    return tallies


def _results(data: Data, tallies: list[Tally]) -> list[Counts]:
    try:
        return [tally.result() for tally in tallies]
    except TypeError:
        # pandas marks a gap among texts with None, NaN or NA, and classes have to be sorted.
        gaps = [label for tally in tallies for label in tally.objects if not isinstance(label, str)]
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {listing(gaps, 3)}, which cannot be sorted "
            "with its other labels. Leave out rows without a label, or fill the gaps."
        ) from None


def _require_whole(data: Data, labels: Array) -> None:
    if (bad := ~np.isfinite(labels) | (labels != np.floor(labels))).any():
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {labels[bad][0]}, which is no class label. "
            "Leave such rows out with filter, or use a regressor."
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
