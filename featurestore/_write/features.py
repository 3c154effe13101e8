"""The names of a column's features, which keep a table's columns in one order across appends."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Batch, Rows, dense
from featurestore._format.meanings import are_numbered, feature_difference
from featurestore._format.schema import FEATURES_KEY, ArraySpec
from featurestore._write.values import UnfitError, labels_of

_WITH_LABELS = ("pandas", "polars", "pyarrow", "xarray")


@dataclass(frozen=True)
class NamedFeatures:
    """A matrix that keeps the names of its columns when its rows are sliced."""

    values: Array
    names: Sequence[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Any:
        picked = self.values[rows]
        return replace(self, values=picked) if isinstance(rows, slice) else picked

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.values if dtype is None else self.values.astype(dtype)


def with_names(batch: Batch, features: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return a batch in which these columns say which features they hold."""
    named = {
        name: NamedFeatures(rows, names)
        for name, names in features.items()
        if names and isinstance(rows := batch[name], np.ndarray)
    }
    return {**batch, **named}


def with_feature_names(spec: ArraySpec, names: list[str]) -> ArraySpec:
    record = json.loads(spec.provenance or "{}")
    record[FEATURES_KEY] = len(names) if are_numbered(names) else names
    return replace(spec, provenance=json.dumps(record))


def feature_names(value: Any, *, ragged: bool = False) -> list[str]:
    """Return the names along a batch's last axis, or none if they do not tell its features apart.

    A table has them, and so has a list whose rows are labelled alike.
    """
    if isinstance(value, list | tuple):
        labels: Sequence[Any] = ()
        if any(kind.__module__.startswith(_WITH_LABELS) for kind in set(map(type, value))):
            for row in value:
                labels = same_labels(labels, row_labels(row, ragged=ragged))
    elif ragged:
        labels = ()
    elif is_instance(value, "xarray", "DataArray"):
        labels = _last_index(value) if value.ndim == 2 else row_labels(value, ragged=True)
    else:
        labels = value.names if isinstance(value, NamedFeatures) else labels_of(value) or ()
    names = list(map(str, labels))
    return names if len(set(names)) == len(names) else []


def row_labels(row: Any, *, ragged: bool) -> list[str]:
    """Return the text on a row's last axis. Numbers and dates are likelier times than features."""
    labels = labels_of(row) or []
    # The first axis of a ragged row holds its items, whose labels may be anything.
    if is_instance(row, "pandas", "Series") and not ragged:
        labels = row.index.tolist()
    elif is_instance(row, "xarray", "DataArray") and row.ndim > ragged:
        labels = _last_index(row)
    return labels if labels and isinstance(labels[0], str) else []


def _last_index(array: Any) -> list[Any]:
    return list(array.indexes.get(array.dims[-1], ()))


def same_labels(earlier: Sequence[str], labels: Sequence[str]) -> Sequence[str]:
    """Return the labels that later rows must have.

    Rows are not aligned by their labels, since their order may be meant, as it is in ranked scores
    or in a matrix with the same labels on both axes.
    """
    if earlier and labels and list(labels) != list(earlier):
        raise UnfitError(
            f"has rows with the labels {listing(earlier, 4)}, and others with {listing(labels, 4)}",
            "Give all rows the same labels in one order, as with .reindex, or pass .to_numpy() of "
            "each to go by position.",
        )
    return earlier or labels


def aligned(rows: Rows, value: Any, names: list[str], stored: list[str]) -> Rows:
    """Return the rows of `value`, whose features have these `names`, in the `stored` order."""
    if names == stored or len(names) != len(stored):
        return rows
    is_table = isinstance(rows, np.ndarray) and rows.ndim == 2
    if is_table and not isinstance(value, list | tuple) and set(names) == set(stored):
        places = {name: place for place, name in enumerate(names)}
        return dense(rows)[:, [places[name] for name in stored]]
    if difference := feature_difference(stored, names):
        raise UnfitError(
            f"has the feature {difference[0]!r} where this batch has {difference[1]!r}",
            "Give each batch the same features, or pass .to_numpy() to go by position.",
        )
    return rows
