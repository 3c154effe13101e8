"""The names of a column's features, which keep a table's columns in one order across appends."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Batch, dense
from featurestore._errors import warn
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
        found = self.values[rows]
        return replace(self, values=found) if isinstance(rows, slice) else found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.values if dtype is None else self.values.astype(dtype)


def aligned(spec: ArraySpec, value: Any, rows: Array) -> tuple[ArraySpec, Array]:
    """Return a table's rows with their features in the array's order, which the first table sets.

    `rows` are the values of `value`. Anything without names goes by position.
    """
    if not (names := feature_names(value)) or rows.shape[1:] != spec.row_shape:
        return spec, rows
    if stored := spec.feature_names():
        return spec, reordered(spec.name, rows, names, stored)
    record = json.loads(spec.provenance or "{}")
    record[FEATURES_KEY] = len(names) if names == list(map(str, range(len(names)))) else names
    return replace(spec, provenance=json.dumps(record)), rows


def with_names(batch: Batch, features: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return a batch in which these columns say which features they hold."""
    named = {name: NamedFeatures(dense(batch[name]), own) for name, own in features.items()}
    return {**batch, **named}


def feature_names(value: Any) -> list[str]:
    """Return the names of a table's features, or none if they do not tell its features apart."""
    labels = value.names if isinstance(value, NamedFeatures) else labels_of(value)
    if is_instance(value, "xarray", "DataArray") and value.ndim == 2:
        labels = _last_index(value)
    names = list(map(str, labels or ()))
    return names if len(set(names)) == len(names) else []


def _last_index(array: Any) -> list[Any]:
    """Return the labels along a DataArray's last axis."""
    return list(array.indexes.get(array.dims[-1], ()))


def reordered(column: str, rows: Array, names: list[str], stored: list[str]) -> Array:
    """Return rows whose features have these `names` in the order of the `stored` names."""
    if names == stored:
        return rows
    places = {name: place for place, name in enumerate(names)}
    if not (missing := [name for name in stored if name not in places]):
        return rows[:, [places[name] for name in stored]]
    problem = f"has the features {listing(missing, 3)}, which this batch lacks"
    if any(places.get(name, place) != place for place, name in enumerate(stored)):
        raise UnfitError(
            f"{problem}, and the others are in another order",
            "Give each batch the same features, or pass .to_numpy() to go by position.",
        )
    warn(
        f"Column {column!r} {problem}, so its features are matched by position. Pass "
        ".to_numpy() if that is meant."
    )
    return rows


def warn_of_moved_labels(column: str, value: Any, earlier: Sequence[str]) -> Sequence[str]:
    """Warn if the rows in a list have the `earlier` rows' labels in another order.

    Return the labels to compare later rows with. Such rows are not aligned, since their order may
    be meant, as it is in ranked scores or in a matrix with the same labels on both axes.
    """
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else ()
    if not any(kind.__module__.startswith(_WITH_LABELS) for kind in kinds):
        return earlier
    for labels in filter(None, map(_text_labels, value)):
        if labels != (earlier := earlier or labels) and set(labels) == set(earlier):
            warn(
                f"Column {column!r} has a row whose labels are those of earlier rows, "
                f"{listing(earlier, 4)}, in another order. Its values are stored by position. Give "
                "all rows one order, or pass .to_numpy() of each if that is meant."
            )
            break
    return earlier


def _text_labels(row: Any) -> list[str]:
    """Return those on a row's last axis. Numbers and dates are likelier times than features."""
    labels = labels_of(row) or []
    if is_instance(row, "pandas", "Series"):
        labels = row.index.tolist()
    elif is_instance(row, "xarray", "DataArray") and row.ndim:
        labels = _last_index(row)
    return labels if labels and isinstance(labels[0], str) else []
