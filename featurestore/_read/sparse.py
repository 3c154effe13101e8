"""Rows of a column as a SciPy CSR matrix.

A packed column is read as a 1-D object array that holds each row's record as `bytes`. Windows and
batches are cut from it as from any other array, and its rows are never expanded.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Indices, Ragged
from featurestore._errors import ArgumentError, CorruptStoreError
from featurestore._format.codecs import FormatError
from featurestore._format.records import RecordFormat, is_nonzero
from featurestore._plan.view import View


def check_sparse(view: View, names: Iterable[str]) -> None:
    for name in names:
        spec = view.spec(name, "sparse")
        if spec.is_ragged or spec.dtype.kind not in "biufc":
            raise ArgumentError(
                f"{view.location}: sparse needs numbers in rows of one shape, but column {name!r} "
                f"holds {spec.describe()}. Leave it out of sparse."
            )


def packed_among(view: View, names: Iterable[str]) -> tuple[str, ...]:
    """Return those of the columns that can be read as records."""
    return tuple(name for name in names if _record_format(view, name))


def _record_format(view: View, name: str) -> RecordFormat | None:
    """Stores that are joined in one view may each encode a column in their own way."""
    first, *others = {snapshot.by_name[name].values.codec.records for snapshot in view.snapshots}
    return first if first and first.packed and not others else None


def values_stored(view: View, name: str) -> int:
    """Return the values in a row; for records, a bound on their mean that metadata gives."""
    if (form := _record_format(view, name)) is None:
        return view.spec(name).values.row_items
    stored = sum(snapshot.by_name[name].stored_bytes for snapshot in view.snapshots)
    return min(stored // (max(int(view.bounds[-1]), 1) * form.value_bytes) + 1, form.width)


def column_to_csr(view: View, name: str, rows: Array) -> Any:
    """Return rows of a column, given as records or as values, as a CSR matrix."""
    if rows.dtype != object:
        return to_csr(rows)
    form = _record_format(view, name)
    assert form is not None
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    records = Ragged.from_lengths(np.frombuffer(b"".join(rows), np.uint8), lengths)
    try:
        return _matrix(*form.nonzeros(records), form.width)
    except FormatError as error:
        raise CorruptStoreError(
            f"{view.location}: column {name!r} cannot be read: {error}. store.verify() lists the "
            "damaged rows."
        ) from None


def to_csr(rows: Array) -> Any:
    """Return flattened rows as a CSR matrix. As in a record, -0.0 counts as a value."""
    width, flat = math.prod(rows.shape[1:]), np.ascontiguousarray(rows).reshape(-1)
    places = np.flatnonzero(is_nonzero(flat))
    starts = np.arange(len(rows) + 1) * width
    data, indptr = flat.take(places), places.searchsorted(starts)
    places -= np.repeat(starts[:-1], np.diff(indptr))
    return _matrix(data, places, indptr, width)


def _matrix(data: Array, indices: Array, indptr: Indices, width: int) -> Any:
    from scipy.sparse import csr_array

    # scikit-learn's linear models take only 32-bit indices, and SciPy has no float16.
    index_type = np.int32 if len(data) < 2**31 else np.int64
    data = data.astype(np.float32) if data.dtype == np.float16 else data
    indices, indptr = indices.astype(index_type, copy=False), indptr.astype(index_type)
    matrix = csr_array((data, indices, indptr), shape=(len(indptr) - 1, width))
    # Otherwise SciPy and scikit-learn would each scan the indices to learn it.
    matrix.has_canonical_format = True
    return matrix
