"""Batches for the writer: `cut` slices columns, and `assembled` makes one stream of many parts."""

import datetime
import decimal
import math
import uuid
from collections.abc import Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.arguments import format_size, listing
from featurestore._base.optional import is_instance
from featurestore._base.rows import Batch, Ragged, Rows, join_rows
from featurestore._format.limits import MAX_CHUNK_BYTES
from featurestore._format.schema import NUMBER_TYPES
from featurestore._plan.budget import file_read_bytes, least_block_bytes
from featurestore._sources.base import batch_length
from featurestore._sources.file_errors import FileProblemError, UnevenError, blaming
from featurestore._sources.formats.lazy import MOST_UNEVEN_ROWS, Lazy
from featurestore._write.features import feature_names, row_labels, same_labels
from featurestore._write.options import WriteOptions
from featurestore._write.values import UnfitError, as_array, as_ragged, convert, data_type_of

# Batches of this size stay in the processor's cache between being read and being encoded.
_READ_BYTES = 16 << 20
# Joining no more than this keeps a progress bar moving.
_MOST_JOINED = 512
_NUMBERS = frozenset(map(np.dtype, NUMBER_TYPES))
_SPELLED_OUT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)

# Batches, each with what to call the file, entry or sample that it is from.
Parts: TypeAlias = Generator[tuple[str, Batch], None, None]


def read_bytes(options: WriteOptions) -> int:
    return min(file_read_bytes(options.memory), _READ_BYTES)


def nbytes(batch: Batch) -> int:
    """Return about the memory that a batch takes, with the headers of its arrays and strings."""
    total = 0
    for rows in batch.values():
        values = rows.values if isinstance(rows, Ragged) else rows
        total += 200 + rows.nbytes
        if values.dtype.kind in "OT":
            total += sum(map(len, values.flat)) + 56 * values.size
    return total


def cut(columns: Mapping[str, Any], start: int, size: int) -> Iterator[dict[str, Any]]:
    """Yield columns' rows from `start` on, about `size` bytes at a time, or one empty batch."""
    count = batch_length(columns)
    # A size of 0 asks for single rows.
    size = size and max(size, least_block_bytes(len(columns)))
    each = sum(map(_row_bytes, columns.values()))
    ends = np.cumsum(np.r_[0, each]) if isinstance(each, np.ndarray) else None
    is_uneven = any(isinstance(leaf, Lazy) and leaf.uneven for leaf in columns.values())
    while start < max(count, 1):
        if ends is None:
            step = size // max(each, 1)
        else:
            step = int(ends.searchsorted(ends[start] + size, "right")) - start - 1
        stop = min(start + max(min(step, MOST_UNEVEN_ROWS) if is_uneven else step, 1), count)
        yield {name: _slice(leaf, start, stop) for name, leaf in columns.items()}
        start = max(stop, 1)


def _slice(leaf: Any, start: int, stop: int) -> Any:
    rows = leaf.read(start, stop) if isinstance(leaf, Lazy) else leaf[start:stop]
    return rows.toarray() if hasattr(rows, "toarray") else rows


def _row_bytes(leaf: Any) -> Any:
    """Return what a row takes or, for a list, an array of what each row takes."""
    if isinstance(leaf, Lazy):
        return leaf.row_bytes
    if isinstance(leaf, list | tuple):
        sizes = (math.prod(getattr(i, "shape", ())) * getattr(i, "itemsize", 8) for i in leaf)
        return 200 + np.fromiter(sizes, float, len(leaf))
    if isinstance(leaf, Ragged):
        return leaf.nbytes // max(len(leaf), 1)
    # Four bytes at least, since bfloat16 and float8 are widened.
    return math.prod(leaf.shape[1:]) * max(getattr(leaf.dtype, "itemsize", 8), 4)


def count_rows(columns: Mapping[str, Any]) -> int:
    """Return the rows in a record that is a batch."""
    counts = {}
    by_entry = '. If each entry is one row, pass entries="rows"'
    for name, leaf in columns.items():
        shape = (len(leaf),) if isinstance(leaf, list | tuple) else getattr(leaf, "shape", ())
        if not shape:
            entry, choose = f" as {name!r}", f", or choose arrays with key={by_entry}"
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
            + by_entry
        )
    return counts.popitem()[1]


def check_labels(
    labels: dict[str, Sequence[str]],
    columns: Mapping[str, Any],
    ragged: Container[str],
    *,
    stack: bool,
) -> None:
    """Refuse rows from pandas or xarray that lack the `labels` of earlier ones, and note theirs."""
    for name, leaf in columns.items():
        if not isinstance(leaf, Lazy):
            given = (row_labels if stack else feature_names)(leaf, ragged=name in ragged)
            if given:
                same_labels(labels.setdefault(name, given), given)


def is_written_as_text(value: Any) -> bool:
    """Whether a Python object is one that no column holds, and that its text spells out."""
    return isinstance(value, _SPELLED_OUT) or any(
        is_instance(value, "pandas", kind) for kind in ("Period", "Interval")
    )


@dataclass(frozen=True)
class Batcher:
    """Makes batches of records. Dates and bytes become text, unless `keep_types`."""

    ragged: Container[str]
    keep_types: bool = False

    def batches(self, columns: Mapping[str, Any], start: int, size: int) -> Iterator[Batch]:
        """Return a record's rows from `start` on, in batches of about `size` bytes."""
        leaves = {name: self._sliceable(name, leaf) for name, leaf in columns.items()}
        for name, leaf in leaves.items():
            _check_row_size(name, getattr(leaf, "shape", ())[1:])
        return map(self._converted, cut(leaves, start, size))

    def _converted(self, columns: Mapping[str, Any]) -> Batch:
        return {name: self.rows(name, value) for name, value in columns.items()}

    def one_row(self, columns: Mapping[str, Any]) -> Batch:
        """Return a record that is one row, as a batch."""
        batch = {}
        for name, leaf in columns.items():
            if name not in self.ragged:
                _check_row_size(name, getattr(leaf, "shape", ()))
            row: Any = self._loaded(leaf)
            row = row.tolist() if isinstance(row, Ragged) else row
            plain = type(row) is np.ndarray and row.dtype != object and name not in self.ragged
            batch[name] = self.rows(name, row[np.newaxis] if plain else [row])
        return batch

    def _sliceable(self, name: str, leaf: Any) -> Any:
        if hasattr(leaf, "tocsr"):
            return leaf.tocsr()
        if is_instance(leaf, "torch", "Tensor") and "strided" not in str(leaf.layout):
            return leaf.to_dense()
        if is_instance(leaf, "pandas", "Series"):
            # `as_array` refuses integers that pandas has rounded to mark gaps among them.
            values = leaf.to_numpy()
            return as_array(leaf) if values.dtype.kind == "f" else values
        # Numbers are converted at once, so that the dtype does not depend on where a batch ends.
        if isinstance(leaf, list | tuple) and not any(hasattr(item, "shape") for item in leaf):
            return self.rows(name, leaf)
        return leaf

    def _loaded(self, value: Any) -> Any:
        """Return a value with its lazy arrays read, and as text what is to be text."""
        if isinstance(value, Lazy):
            value = value.load()
        if isinstance(value, list | tuple):
            plain = set(map(type, value)) <= {int, float, str}
            return value if plain else list(map(self._loaded, value))
        if isinstance(value, np.ndarray):
            if value.dtype.kind == "M" and not self.keep_types:
                return np.datetime_as_string(value).astype(object)
            if value.dtype.kind == "m" and not self.keep_types:
                unit, _ = np.datetime_data(value.dtype)
                text = np.strings.add(value.astype(np.int64).astype(str), f" {unit}")
                return np.where(np.isnat(value), "NaT", text).astype(object)
            if value.dtype.kind in "SO" and value.size:
                return self._loaded(value.tolist())
            return value
        if isinstance(value, bytes) and not self.keep_types:
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise UnfitError(
                    "can hold text, but got other bytes",
                    "Leave that entry out, or keep it as bytes with keep_types=True.",
                ) from None
        return str(value) if is_written_as_text(value) else value

    def rows(self, name: str, value: Any) -> Rows:
        """Return a batch of one column as the writer would store it."""
        if isinstance(value, Ragged):
            return value
        plain = name not in self.ragged
        if plain and type(value) is np.ndarray and value.dtype in _NUMBERS and value.ndim:
            return value
        try:
            value = self._loaded(value)
            rows = as_ragged(value) if name in self.ragged else as_array(value)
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


def _check_row_size(name: str, shape: tuple[int, ...]) -> None:
    """Refuse a row that no store holds before reading it, which could take any amount of memory."""
    if math.prod(shape) > MAX_CHUNK_BYTES:
        raise FileProblemError(
            f"has rows of shape {tuple(shape)} in column {name!r}, over the limit of "
            f"{format_size(MAX_CHUNK_BYTES)} for a row. Check that rows lie on the first axis"
        )


def assembled(
    parts: Parts, options: WriteOptions, head: Parts | None = None
) -> Generator[Batch, None, None]:
    """Yield the rows of parts in the dtypes of the first, with small batches joined.

    A resumed run passes the parts from the very first as `head`, since those gave the store its
    dtypes.
    """
    first = _FirstRows(options)
    if head is not None:
        with closing(head):
            next(first.fitted(head), None)
    with closing(parts):
        yield from _coalesce(first.fitted(parts), read_bytes(options))


def check_fit(parts: Iterable[tuple[str, Batch]], options: WriteOptions) -> None:
    """Refuse parts that `assembled` would."""
    list(_FirstRows(options).fitted(parts))


class _FirstRows:
    """The writer checks too that rows fit the first, but cannot say which part is at fault."""

    def __init__(self, options: WriteOptions) -> None:
        self._rounded = options.precision
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] | None = None
        self._origin = self._first = ""

    def fitted(self, parts: Iterable[tuple[str, Batch]]) -> Iterator[Batch]:
        """Yield the batches that have rows or, if none has, an empty one."""
        empty = None
        for origin, batch in parts:
            if not batch_length(batch):
                empty = empty or batch
                continue
            with blaming(origin):
                held = [self._fit(batch, origin)]
            del batch
            yield held.pop()
        if empty and self._forms is None:
            yield empty

    def _fit(self, batch: Batch, origin: str) -> Batch:
        """Return the batch in the first one's dtypes, or refuse it."""
        forms = _forms(batch)
        if self._forms is None:
            self._forms, self._origin = forms, origin
        if forms == self._forms:
            return batch
        self._first = "an earlier part of it" if origin == self._origin else self._origin
        if forms.keys() != self._forms.keys():
            raise UnevenError(
                f"has the columns {listing(forms)}, but {self._first} has {listing(self._forms)}. "
                "Choose those that all have, with key="
            )
        return {name: self._column(name, batch[name], *form) for name, form in self._forms.items()}

    def _column(self, name: str, rows: Rows, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Rows:
        values = rows.values if isinstance(rows, Ragged) else rows
        if isinstance(rows, Ragged) and not len(values):
            return Ragged(np.empty((0, *shape), dtype), rows.bounds)
        if values.shape[1:] != shape:
            if isinstance(rows, Ragged):
                given, first = (None, *values.shape[1:]), (None, *shape)
                advice = (
                    "Only a row's first axis may vary. If the arrays have a batch axis in front, "
                    "pass stack=False"
                )
            else:
                given, first = values.shape[1:], shape
                advice = f"If only their first axes differ, pass ragged=[{name!r}]"
                if len(given) != len(first):
                    advice = "Save them all with equally many axes, in a format that keeps those"
            raise UnevenError(
                f"has rows of shape {given} in column {name!r}, but {self._first} has rows of "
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
                f"one dtype{', or round them with precision=' * (dtype.kind == 'f')}"
            ) from None
        return Ragged(values, rows.bounds) if isinstance(rows, Ragged) else values


def _forms(batch: Batch) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
    arrays = ((n, rows.values if isinstance(rows, Ragged) else rows) for n, rows in batch.items())
    return {name: (values.dtype.newbyteorder("="), values.shape[1:]) for name, values in arrays}


def _coalesce(batches: Iterable[Batch], size: int) -> Generator[Batch, None, None]:
    """Yield small batches together, in batches of up to `size` bytes."""
    held: list[Batch] = []
    total = 0

    def flush() -> Batch:
        taken, held[:] = held[:], []
        if len(taken) == 1:
            return taken[0]
        return {name: join_rows([batch[name] for batch in taken]) for name in taken[0]}

    for batch in batches:
        added, size = nbytes(batch), max(size, least_block_bytes(len(batch)))
        if held and (total + added > size or _forms(batch) != _forms(held[0])):
            yield flush()
        total = total + added if held else added
        held.append(batch)
        del batch
        if total >= size // 2 or len(held) == _MOST_JOINED:
            yield flush()
    if held:
        yield flush()
