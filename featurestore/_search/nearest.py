"""`Column.nearest`: its arguments, and the choice between the exact search and an index."""

from typing import Any

import numpy as np

from featurestore._base.arguments import listing, whole_number
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices, Ragged
from featurestore._compute.matrices import numeric_spec
from featurestore._compute.passes import as_matrix
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._format.schema import METRICS
from featurestore._plan.view import View
from featurestore._read.rows import check_fits
from featurestore._search.approximate import IndexedView
from featurestore._search.exact import search
from featurestore._write.values import UnfitError, as_array


def check_metric(metric: str) -> None:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ArgumentError(f"metric must be one of {listing(METRICS)}, not {metric!r:.60}.")


def nearest(
    view: View,
    name: str,
    query: Any,
    k: int,
    metric: str,
    memory: int,
    *,
    progress: bool,
    exact: bool = True,
) -> tuple[Indices, Array]:
    numeric_spec(view, name, "nearest")
    check_metric(metric)
    k = min(whole_number(k, "k", minimum=1), len(view))
    queries, single = _queries(view, name, query)
    check_fits(view, 64 * k * len(queries))
    if exact:
        label = "Searching" if progress else None
        positions, distances = search(view, name, queries, k, metric, memory, label=label)
    else:
        indexed = IndexedView.of(view, name, metric)
        with progress_bar("Searching", len(queries), enabled=progress, unit="queries") as advance:
            positions, distances = indexed.search(queries, k, memory, advance)
    return (positions[0], distances[0]) if single else (positions, distances)


def _queries(view: View, name: str, query: Any) -> tuple[Array, bool]:
    """Return the queries as a matrix, and whether one was given by itself."""
    spec = view.spec(name)
    shape, width = spec.values.row_shape, spec.values.row_items
    where = f"{view.location}: column {name!r} holds {spec.describe()}"

    def numbers(value: Any) -> Array:
        lone = np.isscalar(value) or getattr(value, "ndim", None) == 0
        try:
            array = as_array([value]).reshape(()) if lone else as_array(value)
        except UnfitError as error:
            raise ArgumentTypeError(f"{where}, but the query {error}.") from None
        if array.dtype.kind not in "biuf":
            raise ArgumentTypeError(f"{where}, but the query is {array.dtype}, not real numbers.")
        return array

    def pooled(row: Array) -> Array:
        if row.ndim == 0 or row.shape[1:] != shape:
            raise ArgumentError(
                f"{where}, but a query has shape {row.shape}. Give a row, or a list."
            )
        return as_matrix(Ragged.from_lengths(row, [len(row)])).ravel()

    if spec.is_ragged and isinstance(query, list | tuple) and not all(map(np.isscalar, query)):
        array, single = np.array([pooled(numbers(row)) for row in query]), False
    elif spec.is_ragged:
        array, single = numbers(query), True
        array = array if array.shape == shape else pooled(array)
    else:
        array = numbers(query)
        single = array.shape == shape or (bool(shape) and array.shape == (width,))
        if not single and (not array.ndim or array.shape[1:] not in (shape, (width,))):
            raise ArgumentError(
                f"{where}, but the query has shape {array.shape}. Give one row, such as "
                f"store[{name!r}][0], or several along a first axis."
            )
    matrix = array.reshape(-1, width)
    if not (finite := np.isfinite(matrix).all(1)).all():
        raise ArgumentError(
            f"{view.location}: query {np.argmin(finite)} is empty or holds NaN or infinity, so no "
            f"row of {name!r} is near it. Leave it out, or fill it in."
        )
    return matrix, single
