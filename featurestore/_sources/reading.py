"""The records of one file as columns, checked against any counts among them."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore._sources import formats
from featurestore._sources.batching import count_rows
from featurestore._sources.problems import FileProblemError
from featurestore._sources.records import Selection


class File(NamedTuple):
    path: str
    size: int
    # Whether the import has no other files.
    alone: bool
    # The columns that the folders above a Parquet file stand for.
    partition: Mapping[str, Any] | None


@dataclass(frozen=True)
class Reading:
    """How to take rows from a file. `fst.files` explains the fields."""

    selection: Selection
    stack: bool = False
    concat: bool = False
    label: str | None = None
    counted: bool | None = None
    trust: bool = False
    # Whether each file must be exactly one row, as other columns rely on it.
    single: bool = False
    entries: bool = False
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
        found = formats.records(
            file.path, file.size, self.trust, file.partition, self.keep_types, self.entries
        )
        return closing(found)

    def count(self, file: File) -> int:
        if not self.entries:
            return sum(rows for _, rows in self.records(file))
        return sum(map(len, self.containers(file)))

    def containers(self, file: File) -> Iterator[Mapping[Any, Any]]:
        """Yield the part of each record whose entries are rows."""
        with self.opened(file) as found:
            for record in itertools.filterfalse(_is_integer, found):
                yield self.selection.entries(record)[0]

    def records(self, file: File) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Yield the columns of each record, and its number of rows."""
        records = rows = 0
        with self.opened(file) as found:
            head, rest = self._split_head(found, file)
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
                for columns in self._columns(record):
                    own = 1 if self.stack or self.entries else count_rows(columns)
                    rows += own
                    yield columns, own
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

    def _columns(self, record: Any) -> Iterator[dict[str, Any]]:
        if self.entries:
            yield from self.selection.rows(record)
        elif not self.concat:
            yield self.selection.columns(record)
        elif isinstance(record, list):
            yield from [self.selection.columns(item) for item in record]
        else:
            columns = self.selection.columns(record)
            if not all(isinstance(leaf, list) for leaf in columns.values()):
                raise FileProblemError("does not hold lists of batches. Leave out concat=True")
            for number in range(count_rows(columns)):
                yield {name: leaf[number] for name, leaf in columns.items()}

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
        with self.opened(file) as found:
            for record in itertools.islice(found, 1, None):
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


def _is_integer(record: Any) -> bool:
    return isinstance(record, int | np.integer) and not isinstance(record, bool)
