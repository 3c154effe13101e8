"""The records of one file as columns, checked against any counts among them."""

import itertools
from collections.abc import Container, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import SchemaError
from featurestore._sources import formats
from featurestore._sources.batching import count_rows
from featurestore._sources.file_errors import FileProblemError, MismatchError, UnevenError, blaming
from featurestore._sources.formats.lazy import Field, Lazy
from featurestore._sources.paths import Listing
from featurestore._sources.records import Selection
from featurestore._write.alignment import by_index

# This many records show whether the lengths of a ragged column's rows vary.
_ENOUGH_RECORDS = 8
# More like arrays than this are as likely samples as columns. Matrices may be a model's layers.
_MOST_VECTORS, _MOST_MATRICES = 16, 100


class File(NamedTuple):
    path: str
    size: int
    # Whether the import has no other files.
    alone: bool

    @classmethod
    def of(cls, files: Listing, index: int) -> Self:
        return cls(files.paths[index], files.sizes[index], len(files.paths) == 1)


@dataclass(frozen=True)
class FileReader:
    """How to take rows from a file. `fst.files` explains the fields. None is left unsaid."""

    selection: Selection
    stack: bool | None = False
    concat: bool = False
    label: str | None = None
    counted: bool | None = None
    trust: bool = False
    # Whether each file must be exactly one row, as other columns rely on it.
    single: bool = False
    entries: bool | None = False
    keep_types: bool = False

    def state(self) -> dict[str, Any]:
        """Return the options that decide the rows, for a fingerprint."""
        keys = self.selection.keys
        return {
            "key": keys and list(keys.items()),
            "column": self.selection.only,
            "stack": self.stack,
            "concat": self.concat,
            "label": self.label,
            "counted": self.counted,
            "entries": self.entries,
            "keep_types": self.keep_types,
        }

    def opened(self, file: File) -> closing[formats.Records]:
        return closing(formats.records(file.path, file.size, self.trust, self.keep_types))

    def holds_clips(self, files: Listing, ragged: Container[str]) -> bool:
        """Whether each record must be one row of a ragged column, although `stack` is unsaid.

        As batches, arrays that differ only in their first axis would give rows of one length.
        """
        if self.stack is not None or self.entries or self.concat or not ragged:
            return False
        count = records = rows = 0
        first: tuple[int, ...] = ()
        with closing(self._all_records(files)) as named_records:
            for origin, record in named_records:
                if _is_integer(record):
                    count += int(record) if self.counted is not False else 0
                    continue
                with blaming(origin):
                    columns = next(self.columns(record))
                shapes = {name: tuple(getattr(leaf, "shape", ())) for name, leaf in columns.items()}
                name = next((name for name in shapes if name in ragged), "")
                first = first or shapes.get(name, ())
                if len(first) < 2 or shapes.get(name, ())[1:] != first[1:]:
                    return False
                records, rows = records + 1, rows + shapes[name][0]
                if records >= _ENOUGH_RECORDS and not records < rows <= count:
                    break
        if rows <= records or rows == count:
            return False
        has_labels = any(shapes[n][:1] == shapes[name][:1] for n in shapes if n not in ragged)
        if has_labels and len(first) > 2:
            return False
        if count and len(first) == 2 and not has_labels:
            return True
        raise MismatchError(
            f"Column {name!r} is ragged, but {files.name(0)} has an array of shape {first}, which "
            f"could be one row or {first[0]:,} rows of length {first[1]:,}. Pass stack=True to "
            "fst.files if each array is one row, and stack=False if it is a batch."
        )

    def _all_records(self, files: Listing) -> Generator[tuple[str, Any], None, None]:
        for index in range(len(files.paths)):
            with blaming(files.name(index)), self.opened(File.of(files, index)) as records:
                yield from zip(itertools.repeat(files.name(index)), records)

    def count(self, file: File) -> int:
        if not self.entries:
            return sum(rows for _, rows in self.records(file))
        return sum(map(len, self.containers(file)))

    def containers(self, file: File) -> Iterator[Mapping[Any, Any]]:
        """Yield the part of each record whose entries are rows."""
        with self.opened(file) as stream:
            for record in itertools.filterfalse(_is_integer, stream):
                yield self.selection.entries(record)[0]

    def records(self, file: File) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Yield the columns of each record, and its number of rows."""
        records = rows = 0
        with self.opened(file) as stream:
            head, rest = self._split_head(stream, file)
            # Whether an integer at this point could be a row, as it could among other scalars.
            scalars = self.stack and head != 0
            for record in rest:
                # Each run that appended to the file began with a count of its own.
                due = not scalars or (self.counted and head == records)
                if head is not None and due and _is_integer(record):
                    self._check_count(head, records, rows)
                    head, records, rows = int(record), 0, 0
                    scalars = self.stack and head != 0
                    continue
                records += 1
                scalars = self.stack and isinstance(record, int | float | np.number)
                for columns in self.columns(record):
                    length = 1 if self.stack or self.entries else count_rows(columns)
                    rows += length
                    yield columns, length
                    del columns
                del record
        if head is not None:
            self._check_count(head, records, rows)

    def _check_count(self, head: int, records: int, rows: int) -> None:
        if self.counted is not False and head not in (records, rows):
            raise FileProblemError(
                f"starts with a count of {head:,}, or has one further on, but then holds "
                f"{records:,} records with {rows:,} rows, so it may be cut short. If the count is "
                "merely out of date, pass counted=False to fst.files"
            )

    def columns(self, record: Any) -> Iterator[dict[str, Any]]:
        """Yield the columns of each batch or row in a record."""
        if self.entries:
            yield from self.selection.rows(record)
        elif not self.concat:
            yield self._selected(record)
        elif isinstance(record, list):
            yield from [self._selected(item) for item in record]
        else:
            columns = self.selection.columns(record)
            if not all(isinstance(leaf, list) for leaf in columns.values()):
                raise FileProblemError("does not hold lists of batches. Leave out concat=True")
            for number in range(count_rows(columns)):
                yield _aligned({name: leaf[number] for name, leaf in columns.items()})

    def _selected(self, record: Any) -> dict[str, Any]:
        if self.stack:
            return self.selection.columns(record)
        if is_instance(record, "pandas", "Series"):
            record = record.to_frame("x")
        columns = self.selection.columns(record)
        if self.entries is None and self.selection.keys is None and isinstance(record, Mapping):
            _refuse_samples_as_columns(columns)
        return _aligned(columns)

    def _split_head(self, records: Iterator[Any], file: File) -> tuple[int | None, Iterator[Any]]:
        """Return the count at the head of a file, if it has one, and the records after it."""
        held = [next(records)]

        def rest() -> Iterator[Any]:
            while held:
                yield held.pop(0)
            yield from records

        if not _is_integer(held[0]) or self.single:
            if self.counted:
                raise FileProblemError("does not start with a count. Leave out counted=True")
            return None, rest()
        held += itertools.islice(records, 1)
        head = int(held[0])
        if self.stack and not self.counted and all(map(_is_integer, held)):
            # One integer is a row if other files have more. Otherwise it may be all that is left.
            label = len(held) == 1 and not file.alone
            if self.counted is False or label or not self._counts_integers(head, file):
                return None, rest()
        del held[0]
        return head, rest()

    def _counts_integers(self, head: int, file: File) -> bool:
        """In a file that starts with two integers, tell whether the first is a count or a label."""
        count = largest = 0
        with self.opened(file) as stream:
            for record in itertools.islice(stream, 1, None):
                # No labels, then: the first run had nothing to append.
                if head == 0 and not isinstance(record, int | float | np.number):
                    return True
                count, largest = count + 1, max(largest, record if _is_integer(record) else 0)
        if head > max(count, largest):
            raise FileProblemError(
                f"holds {head:,} and then {count:,} smaller integers, so it may be cut short after "
                "a count. If the first is a row like the others, pass counted=False to fst.files"
            )
        return head == count


def _aligned(columns: dict[str, Any]) -> dict[str, Any]:
    try:
        return by_index(columns)
    except SchemaError as error:
        # The first sentence is the cause. The rest is about objects in memory.
        cause = str(error).partition(". Nothing was written")[0]
        raise UnevenError(
            f"has rows that do not line up. {cause}. Save them with one index"
        ) from None


def _refuse_samples_as_columns(columns: Mapping[str, Any]) -> None:
    if len(columns) <= _MOST_VECTORS:
        return
    first = next(iter(columns.values()))
    # Fields, Series and arrays with named axes are columns by their own account.
    is_plain = first.axes is dict if isinstance(first, Lazy) else isinstance(first, np.ndarray)
    if not is_plain or isinstance(first, Field) or first.dtype == object:
        return
    forms = {(getattr(leaf, "shape", ()), getattr(leaf, "dtype", ())) for leaf in columns.values()}
    if len(forms) == 1 and (len(first.shape) == 1 or len(columns) > _MOST_MATRICES):
        raise FileProblemError(
            f"has {len(columns):,} arrays of shape {first.shape}: {listing(columns, 3)}. Pass "
            'entries="rows" to fst.files if each is one sample, and entries="columns" if not'
        )


def _is_integer(record: Any) -> bool:
    return isinstance(record, int | np.integer) and not isinstance(record, bool)
