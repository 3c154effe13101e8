"""The names of a column's features, which keep a table's columns in one order across appends."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Batch, Ragged, Rows
from featurestore._errors import warn
from featurestore._format.schema import FEATURES_KEY, ArraySpec
from featurestore._write.values import UnfitError, as_array, as_ragged, labels_of


@dataclass(frozen=True)
class NamedFeatures:
    """An array that keeps the names along its last axis when its rows are sliced."""

    values: Array
    names: Sequence[Any]
    # Whether other names are a fault. Vectors may each have their own, as a top ten does.
    strict: bool = True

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


@dataclass(frozen=True)
class NamedRagged(Ragged):
    """The same for ragged rows, whose features lie on the last axis."""

    names: Sequence[Any]

    def __getitem__(self, key: Any) -> "NamedRagged":
        found = super().__getitem__(key)
        return NamedRagged(found.values, found.bounds, self.names)


def aligned(spec: ArraySpec, value: Any, rows: Rows) -> tuple[ArraySpec, Rows]:
    """Return a table's rows with their features in the array's order, which the first table sets.

    `rows` are the values of `value`. Anything without names goes by position.
    """
    items = rows.values if isinstance(rows, Ragged) else rows
    if not (names := feature_names(value, rows)) or items.shape[1:] != spec.row_shape:
        return spec, rows
    if stored := spec.feature_names():
        return spec, reordered(spec.name, value, rows, stored)
    record = json.loads(spec.provenance or "{}")
    record[FEATURES_KEY] = len(names) if names == list(map(str, range(len(names)))) else names
    return replace(spec, provenance=json.dumps(record)), rows


def with_names(batch: Batch, features: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return a batch in which these columns say which features they hold."""
    return {**batch, **{name: _named(batch[name], own) for name, own in features.items()}}


def _named(rows: Rows, names: Sequence[str], *, strict: bool = True) -> Any:
    if isinstance(rows, Ragged):
        return NamedRagged(rows.values, rows.bounds, names)
    return NamedFeatures(rows, names, strict)


def from_named_rows(column: str, value: Any, *, ragged: bool) -> Any:
    """Return a list whose rows name their features as a named batch, and other values as given.

    Such rows are a DataFrame for each clip, or a Series for each sample.
    """
    if not (isinstance(value, list | tuple) and value and (names := _names_in_row(value[0]))):
        return value
    # The labels of a ragged vector lie along the axis that varies.
    if not (strict := len(value[0].shape) > 1) and ragged:
        return value
    rows, is_uniform = list(value), True
    for place, row in enumerate(value):
        if (own := _names_in_row(row)) != names and len(own) == len(names):
            is_uniform &= set(own) == set(names)
            array = as_array(row)
            rows[place] = reordered(column, NamedFeatures(array, own, strict), array, names)
    found = as_ragged(rows) if ragged else as_array(rows)
    return _named(found, names, strict=strict) if is_uniform else found


def _names_in_row(row: Any) -> list[str]:
    """Only text counts. Numbers and dates along a row are likelier times than features."""
    labels = labels_of(row) or []
    if is_instance(row, "pandas", "Series"):
        labels = row.index.tolist()
    elif is_instance(row, "xarray", "DataArray") and row.ndim:
        labels = list(row.indexes.get(row.dims[-1], ()))
    are_names = all(isinstance(own, str) for own in labels) and len(set(labels)) == len(labels)
    return labels if are_names else []


def feature_names(value: Any, rows: Rows) -> list[str]:
    """Return the names of a table's features, or none if they do not tell its features apart."""
    labels = value.names if isinstance(value, NamedFeatures | NamedRagged) else labels_of(value)
    if is_instance(value, "xarray", "DataArray") and value.ndim == 2:
        labels = list(value.indexes.get(value.dims[1], ()))
    names = list(map(str, labels or ()))
    # In a ragged column, each row of a plain table is a sequence.
    are_features = isinstance(rows, Ragged) == isinstance(value, NamedRagged)
    return names if are_features and len(set(names)) == len(names) else []


def reordered(column: str, value: Any, rows: Rows, stored: list[str]) -> Rows:
    """Return the rows of a value that names its features, in the order of the `stored` names."""
    if (names := feature_names(value, rows)) == stored:
        return rows
    places = {name: place for place, name in enumerate(names)}
    if not (missing := [name for name in stored if name not in places]):
        order = [places[name] for name in stored]
        if isinstance(rows, Ragged):
            return Ragged(rows.values[..., order], rows.bounds)
        return rows[..., order]
    if isinstance(value, NamedFeatures) and not value.strict:
        return rows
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
