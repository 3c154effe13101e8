"""From the columns of a record to batches of rows that agree with each other."""

import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._base.rows import Batch, Ragged, Rows, join_rows
from featurestore._ingest.formats.lazy import Lazy
from featurestore._ingest.problems import FileProblemError, UnevenError
from featurestore._plan.budget import file_read_bytes
from featurestore._write.options import WriteOptions
from featurestore._write.values import UnfitError, as_array, as_ragged, convert, data_type_of

# Batches of this size stay in the processor's cache between being read and being encoded.
_PIECE_BYTES = 16 << 20
# Joining no more than this keeps a progress bar moving.
_MOST_JOINED = 512


def piece_bytes(options: WriteOptions) -> int:
    return min(file_read_bytes(options.memory), _PIECE_BYTES)


def nbytes(batch: Batch) -> int:
    """Return about the memory that a batch takes."""
    total = 0
    for rows in batch.values():
        values = rows.values if isinstance(rows, Ragged) else rows
        total += 200 + rows.nbytes + (sum(map(len, values.flat)) if values.dtype == object else 0)
    return total


def count_rows(columns: Mapping[str, Any]) -> int:
    """Return the rows in a record that is a batch."""
    counts = {}
    for name, leaf in columns.items():
        shape = (len(leaf),) if isinstance(leaf, list | tuple) else getattr(leaf, "shape", ())
        if not shape:
            entry, choose = (f" as {name!r}", ", or choose arrays with key=")
            if len(columns) == 1:
                entry = choose = ""
            raise FileProblemError(
                f"holds a single value{entry}, and a scalar has no rows. If each file or record is "
                f"one row, pass stack=True to fst.files{choose}"
            )
        counts[name] = int(shape[0])
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name!r} has {n:,}" for name, n in list(counts.items())[:12])
        raise UnevenError(
            f"holds arrays of unequal length, but columns need equally many rows: {lengths}. "
            "Choose some with fst.files(..., key=), or pass stack=True if the file is one row"
        )
    return counts.popitem()[1]


def cut(
    columns: Mapping[str, Any], start: int, size: int, ragged: Iterable[str]
) -> Generator[Batch, None, None]:
    """Yield a record's rows from `start` on, about `size` bytes at a time, and at least once."""
    count = count_rows(columns)
    leaves = {name: _sliceable(name, leaf, name in ragged) for name, leaf in columns.items()}
    step = max(size // max(sum(map(_row_bytes, leaves.values())), 1), 1)
    for first in range(start, max(count, start + 1), step):
        stop = min(first + step, count)
        yield {name: _cut(name, leaf, first, stop, name in ragged) for name, leaf in leaves.items()}


def _cut(name: str, leaf: Any, start: int, stop: int, ragged: bool) -> Rows:
    if not isinstance(leaf, Lazy):
        return _rows(name, leaf[start:stop], ragged)
    rows = leaf.read(start, stop)
    if isinstance(rows, Ragged) and leaf.lists_may_be_regular and not ragged:
        if len(lengths := np.unique(rows.lengths)) > 1:
            raise UnevenError(
                f"has lists of different lengths in column {name!r}, such as {lengths[0]:,} and "
                f"{lengths[-1]:,}. Pass ragged=[{name!r}]"
            )
        rows = rows.values.reshape(len(rows), int(lengths.max(initial=0)), *rows.values.shape[1:])
    return _rows(name, rows, ragged)


def one_row(columns: Mapping[str, Any], ragged: Iterable[str]) -> Batch:
    """Return a record that is one row, as a batch."""
    batch = {}
    for name, leaf in columns.items():
        row: Any = _loaded(leaf)
        row = row.tolist() if isinstance(row, Ragged) else row
        plain = type(row) is np.ndarray and row.dtype != object and name not in ragged
        batch[name] = _rows(name, np.asarray(row)[np.newaxis] if plain else [row], name in ragged)
    return batch


def _sliceable(name: str, leaf: Any, ragged: bool) -> Any:
    if hasattr(leaf, "tocsr"):
        return leaf.tocsr()
    if is_instance(leaf, "torch", "Tensor") and "strided" not in str(leaf.layout):
        return leaf.to_dense()
    if is_instance(leaf, "pandas", "Series"):
        return leaf.to_numpy()
    # Plain numbers are converted at once, so that the dtype does not depend on where a batch ends.
    if isinstance(leaf, list | tuple) and not any(hasattr(item, "shape") for item in leaf):
        return _rows(name, leaf, ragged)
    return leaf


def _row_bytes(leaf: Any) -> int:
    if isinstance(leaf, Lazy):
        return leaf.row_bytes
    if isinstance(leaf, list | tuple):
        sizes = (math.prod(getattr(i, "shape", ())) * getattr(i, "itemsize", 8) for i in leaf)
        return 200 + max(sizes, default=0)
    if isinstance(leaf, Ragged):
        return leaf.nbytes // max(len(leaf), 1)
    return math.prod(leaf.shape[1:]) * max(getattr(leaf.dtype, "itemsize", 8), 4)


def _loaded(value: Any) -> Any:
    """Return a value with its lazy arrays read, and its bytes and dates as text."""
    if isinstance(value, Lazy):
        value = value.load()
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= {int, float, str} else list(map(_loaded, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UnfitError(
                "can hold text, but got other bytes", "Leave that entry out."
            ) from None
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "M":
            return np.datetime_as_string(value).astype(object)
        if value.dtype.kind in "SO" and value.size:
            return _loaded(value.tolist())
    return value


def _rows(name: str, value: Any, ragged: bool) -> Rows:
    try:
        if isinstance(value, Ragged):
            return value
        value = _loaded(value)
        rows = as_ragged(value) if ragged else as_array(value)
        values = rows.values if isinstance(rows, Ragged) else rows
        if values.dtype.kind in "UTS" and (values.dtype.kind != "S" or not values.size):
            values = values.astype(object)
        data_type_of(values)
        return Ragged(values, rows.bounds) if isinstance(rows, Ragged) else values
    except UnfitError as error:
        advice = error.advice.removesuffix(".")
        if isinstance(value, list) and len(value) > 1 and "different shapes" in str(error):
            advice += ". If a list holds batches and not rows, pass concat=True to fst.files"
        raise UnevenError(f"cannot be stored: column {name!r} {error}. {advice}") from None


class Layout:
    """The columns of the first rows, which all others must fit.

    The writer checks this too, but cannot say which file or sample is at fault.
    """

    def __init__(self, options: WriteOptions) -> None:
        self._rounded = options.precision
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] | None = None
        self._first = ""

    def fit(self, batch: Batch, origin: str) -> Batch:
        """Return the batch in the first one's dtypes, or refuse it."""
        forms = _forms(batch)
        if self._forms is None:
            self._forms, self._first = forms, origin
        if forms == self._forms:
            return batch
        if forms.keys() != self._forms.keys():
            raise UnevenError(
                f"has the columns {listing(forms)}, but {self._first} has {listing(self._forms)}. "
                "Choose those that all have, with key="
            )
        return {name: self._fitted(name, batch[name], *form) for name, form in self._forms.items()}

    def _fitted(self, name: str, rows: Rows, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Rows:
        values = rows.values if isinstance(rows, Ragged) else rows
        if isinstance(rows, Ragged) and not len(values):
            return Ragged(np.empty((0, *shape), dtype), rows.bounds)
        if values.shape[1:] != shape:
            if isinstance(rows, Ragged):
                found, first = (None, *values.shape[1:]), (None, *shape)
                advice = (
                    "Only a row's first axis may vary. If the arrays have a batch axis in front, "
                    "leave out stack=True"
                )
            else:
                found, first = values.shape[1:], shape
                advice = f"If only their first axes differ, pass ragged=[{name!r}]"
            raise UnevenError(
                f"has rows of shape {found} in column {name!r}, but {self._first} has rows of "
                f"shape {first}. {advice}"
            )
        if (values.dtype.kind == "O") != (dtype.kind == "O"):
            raise UnevenError(
                f"has {data_type_of(values)} in column {name!r}, but {self._first} has "
                f"{data_type_of(np.empty(0, dtype))}. Make them all text, or all numbers"
            )
        if self._rounded.get(name) is not None:
            return rows
        try:
            values = convert(values, dtype, None)
        except UnfitError as error:
            raise UnevenError(
                f"does not fit: after {self._first}, column {name!r} {error}. Save them all with "
                "one dtype, or round them with precision="
            ) from None
        return Ragged(values, rows.bounds) if isinstance(rows, Ragged) else values


def _forms(batch: Batch) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
    arrays = ((n, rows.values if isinstance(rows, Ragged) else rows) for n, rows in batch.items())
    return {name: (values.dtype.newbyteorder("="), values.shape[1:]) for name, values in arrays}


def joined(pieces: Iterable[Batch], size: int) -> Generator[Batch, None, None]:
    """Yield small pieces together, in batches of up to `size` bytes."""
    held: list[Batch] = []
    total = 0

    def flush() -> Batch:
        parts, held[:] = held[:], []
        if len(parts) == 1:
            return parts[0]
        return {name: join_rows([part[name] for part in parts]) for name in parts[0]}

    for piece in pieces:
        own = nbytes(piece)
        if held and (total + own > size or _forms(piece) != _forms(held[0])):
            yield flush()
        total = total + own if held else own
        held.append(piece)
        del piece
        if total >= size // 2 or len(held) == _MOST_JOINED:
            yield flush()
    if held:
        yield flush()
