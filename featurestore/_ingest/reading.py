"""The records of one file as columns, checked against any count at the file's head."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._ingest import formats
from featurestore._ingest.pieces import count_rows
from featurestore._ingest.problems import FileProblemError
from featurestore._ingest.records import Selection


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

    def records(
        self, path: str, size: int, *, only_file: bool
    ) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Yield the columns of each record, and its number of rows."""
        records = rows = 0
        with closing(formats.records(path, size, self.trust)) as found:
            head, rest = self._split_head(found, path, size, only_file)
            for record in rest:
                records += 1
                for columns in self._columns(record):
                    own = 1 if self.stack else count_rows(columns)
                    rows += own
                    yield columns, own
                    del columns
                del record
        if head is not None and self.counted is not False and head not in (records, rows):
            raise FileProblemError(
                f"starts with a count of {head:,}, but holds {records:,} records with {rows:,} "
                "rows, so it may be cut short. If the count is merely out of date, pass "
                "counted=False to fst.files"
            )

    def _columns(self, record: Any) -> list[dict[str, Any]]:
        if not self.concat:
            return [self.selection.columns(record)]
        if isinstance(record, list):
            return [self.selection.columns(item) for item in record]
        columns = self.selection.columns(record)
        if not all(isinstance(leaf, list) for leaf in columns.values()):
            raise FileProblemError("does not hold lists of batches. Leave out concat=True")
        return [{k: leaf[i] for k, leaf in columns.items()} for i in range(count_rows(columns))]

    def _split_head(
        self, records: Iterator[Any], path: str, size: int, only_file: bool
    ) -> tuple[int | None, Iterator[Any]]:
        """Return the count at the head of a file, if it has one, and the records that are data."""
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
            label = len(held) == 1 and not only_file
            if self.counted is False or label or not self._counts_integers(head, path, size):
                return None, rest()
        del held[0]
        return head, rest()

    def _counts_integers(self, head: int, path: str, size: int) -> bool:
        """In a file of integer labels, tell whether the first is a count or one of them."""
        count = largest = 0
        for record in itertools.islice(formats.records(path, size, self.trust), 1, None):
            count, largest = count + 1, max(largest, record if _is_integer(record) else 0)
        if head > max(count, largest):
            raise FileProblemError(
                f"holds {head:,} and then {count:,} smaller integers, so it may be cut short after "
                "a count. If the first is a row like the others, pass counted=False to fst.files"
            )
        return head == count


def _is_integer(record: Any) -> bool:
    return isinstance(record, int | np.integer) and not isinstance(record, bool)
