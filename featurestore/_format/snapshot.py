"""One committed state of a store."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from featurestore._base.caching import cached_property
from featurestore._base.rows import Indices
from featurestore._format.history import History
from featurestore._format.schema import FEATURES_KEY, ArraySpec, ColumnSpec
from featurestore._format.versions import VERSION
from featurestore._storage.base import Storage


@dataclass(frozen=True)
class Origin:
    """The import that wrote the rows from `first_row` on, so that a rerun knows its own work."""

    fingerprint: str
    first_row: int
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    columns: tuple[ColumnSpec, ...] = ()
    complete: bool = False
    attrs: dict[str, Any] = field(default_factory=dict, compare=False)
    origin: Origin | None = None
    history: History = field(default_factory=History)
    version: int = field(default=VERSION, compare=False)
    # Whether a glob or a list of parts has another before this one.
    is_later_part: bool = field(default=False, compare=False)

    @property
    def location(self) -> str:
        return self.storage.location

    @property
    def rows(self) -> int:
        return self.columns[0].rows if self.columns else 0

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return tuple(array for column in self.columns for array in column.arrays)

    @cached_property
    def by_name(self) -> dict[str, ColumnSpec]:
        return {column.name: column for column in self.columns}

    def locate(self, name: str, rows: Indices) -> tuple[ArraySpec | None, Indices]:
        """Return the array that holds sorted rows of a fixed column, and their entries in it.

        A view of items has columns with no array. For those it returns the values themselves.
        """
        return self.by_name[name].values, rows

    def provenance(self, name: str) -> dict[str, Any] | None:
        """Return the record of what made a column, such as a model and its layer, if it has one.

        It belongs to the column's array, so it follows a rename and ends with an overwrite.
        """
        text = self.by_name[name].values.provenance
        return None if text is None else dict(json.loads(text))

    def with_provenance(self, records: Mapping[str, Mapping[str, Any] | None]) -> Self:
        """Return the snapshot with these columns' records replaced. Features keep their names."""

        def recorded(column: ColumnSpec) -> ColumnSpec:
            if column.name not in records:
                return column
            record = dict(records[column.name] or {})
            if FEATURES_KEY in (old := self.provenance(column.name) or {}):
                record[FEATURES_KEY] = old[FEATURES_KEY]
            text = json.dumps(record, allow_nan=False) if record else None
            return replace(column, values=replace(column.values, provenance=text))

        return replace(self, columns=tuple(map(recorded, self.columns)))

    def digest(self, name: str) -> bytes:
        """Return a digest of a column's values, which is the same wherever the store is moved."""
        arrays = self.by_name[name].arrays
        text = repr([(array.id, array.length, array.authors) for array in arrays])
        return hashlib.sha256(text.encode()).digest()
