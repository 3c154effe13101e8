"""What every reader of a table shares: the options, and the choice of columns that they make."""

import abc
import collections
import fnmatch
import re
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.file_errors import FileProblemError, UnevenError
from featurestore._write.options import WriteOptions

DEFAULT_ENCODING = "utf-8-sig"

# Values by column of the store. Lists are `Ragged`, whether or not their lengths differ.
ColumnBatches = Generator[Mapping[str, Any], None, None]


def fold(name: object) -> str:
    """Return what two spellings of a column's name have in common."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """`fst.table` explains the fields that have no comment."""

    files: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] | None = None
    gather: Mapping[str, str | tuple[Any, ...]] = field(default_factory=dict)
    text: tuple[Any, ...] = ()
    optional: tuple[Any, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    quoting: bool | None = None
    header: bool | None = None
    footer: bool | None = None
    encoding: str = DEFAULT_ENCODING
    keep_types: bool = False
    # Whether NaN and "" in a typed table are gaps, as null is.
    strict: bool = True
    # The name of the one column to give, where the table stands for a column in a dict.
    only: str | None = None

    def wanted(self) -> list[Any]:
        """Return names that the table is known to have."""
        listed = (
            name for names in self.gather.values() if isinstance(names, tuple) for name in names
        )
        return [*self.files.values(), *(self.columns or {}).values(), *self.text, *listed]


class Reader(abc.ABC):
    """One file, DataFrame or stream. Its columns are known by their places among `names`.

    `implied` names those that are no features, such as an index or a partition.
    """

    # What messages call a row.
    noun = "row"
    # Whether the rows can be counted without reading them.
    counts_cheaply = True

    def __init__(
        self, names: Sequence[Any], options: TableOptions, implied: Collection[str] = ()
    ) -> None:
        self.names, self.options = names, options
        # A name is found as it is written, or else in any spelling.
        self._places: dict[Callable[[Any], str], dict[str, list[int]]] = {str: {}, fold: {}}
        for spelling, places in self._places.items():
            for place, name in enumerate(names):
                places.setdefault(spelling(name), []).append(place)
        self.paths = set(map(self.place, options.files.values()))
        self.text = set(map(self.place, options.text)) | self.paths
        chosen = {column: self.place(name) for column, name in (options.columns or {}).items()}
        spared = {*self.text, *chosen.values(), *map(self.place, implied)}
        self.gathered = {name: self._match(by, spared) for name, by in options.gather.items()}
        self.kept = chosen if options.columns is not None else self._others()
        self.optional = {
            place
            for name in options.optional
            for place in self.gathered.get(name) or [self.place(name)]
        } - self.paths
        for name in self.gathered.keys() & self.kept.keys():
            raise _taken(name, "Gather into another name")
        if options.only is not None:
            self._keep_only(options.only, implied)
        if len(self.kept) > MAX_COLUMNS:
            raise UnevenError(too_many_columns(list(self.kept)))

    @abc.abstractmethod
    def count(self) -> int | None:
        """Return the number of rows, unless this is a stream that does not know it."""

    @abc.abstractmethod
    def batches(self, start: int, options: WriteOptions) -> ColumnBatches:
        """Yield the gathered and the kept columns. A table with no rows gives an empty batch."""

    @abc.abstractmethod
    def file_names(self, place: int) -> tuple[list[str], Sequence[int]]:
        """Return a column of paths, with "" for a gap, and the line or row of each."""

    def attributes(self) -> dict[str, Any]:
        """Return the table's attributes. Those of a column are a dict under its name."""
        return {}

    def features(self) -> dict[str, tuple[Any, ...]]:
        """Return the names of the features in each gathered column."""
        return {key: tuple(self.names[n] for n in places) for key, places in self.gathered.items()}

    def place(self, name: Any) -> int:
        for spelling, places in self._places.items():
            if len(matches := places.get(spelling(name), ())) > 1:
                raise FileProblemError(f"has {len(matches)} columns called {name!r}. Rename one")
            if matches:
                return matches[0]
        raise self._missing(repr(name))

    def _missing(self, column: str) -> FileProblemError:
        is_unsplit = self.options.header is False and len(self.names) == 1
        return UnevenError(
            f"has no column {column}. Its columns are {listing(n for n in self.names if n != '')}"
            + ". If spaces separate its cells, pass separator=' '" * is_unsplit
        )

    def _match(self, wanted: str | Sequence[Any], spared: Collection[int]) -> list[int]:
        """Return the places of the columns to gather."""
        if not isinstance(wanted, str):
            return list(dict.fromkeys(map(self.place, wanted)))
        for spelling in (str, str.casefold):
            matches = re.compile(fnmatch.translate(spelling(wanted))).match
            if places := [
                place
                for place, name in enumerate(map(str, self.names))
                if name and place not in spared and (name == wanted or matches(spelling(name)))
            ]:
                return places
        raise self._missing(f"that matches {wanted!r}")

    def _others(self) -> dict[str, int]:
        """Return the columns that are kept by default."""
        gathered = {place for places in self.gathered.values() for place in places}
        named = [str(n) for i, n in enumerate(self.names) if n != "" and i not in gathered]
        for name in self.options.files.keys() & named:
            if self.place(name) != self.place(self.options.files[name]):
                raise _taken(name, "Give the files another name")
        return {name: self.place(name) for name in named if name not in self.options.files}

    def _keep_only(self, only: str, implied: Collection[str]) -> None:
        columns = [*self.gathered, *self.kept]
        stored = [name for name in columns if name not in implied] or columns
        if only not in columns and len(stored) != 1:
            raise UnevenError(
                f"holds {listing(stored)}, but column {only!r} needs one array. Choose it with "
                "key= of fst.files, or columns= of fst.table"
            )
        name = only if only in columns else stored[0]
        self.gathered = {only: self.gathered[name]} if name in self.gathered else {}
        self.kept = {only: self.kept[name]} if name in self.kept else {}

    def refuse_gaps(self, values: Any, places: Sequence[int], first: int = 0) -> None:
        """Refuse NaN, NaT and "" in a matrix that has a column for each of these places."""
        if self.options.strict and values.dtype.kind in "OfMm":
            gaps = values == "" if values.dtype == object else values != values
            gaps &= [place not in self.optional for place in places]
            for row, column in np.argwhere(gaps)[:1]:
                raise self.empty_cell(places[column], f"at row {first + row:,}")

    def empty_cell(self, place: int, position: str) -> FileProblemError:
        name = self.names[place]
        column = next((key for key, places in self.gathered.items() if place in places), name)
        allow = f", or allow gaps with fst.table(..., optional=[{column!r}])"
        return FileProblemError(
            f"has no value in column {name!r} {position}. Fill it in or remove that row"
            + allow * (place not in self.paths)
        )

    def not_a_number(self, place: int) -> FileProblemError:
        return FileProblemError(
            f"has something other than a number in column {self.names[place]!r}, which "
            "gather= takes. Correct it, or leave it out with a narrower pattern or a list of names"
        )


def _taken(name: str, advice: str) -> FileProblemError:
    return FileProblemError(
        f"has a column {name!r} of its own. {advice}, or choose the table's columns with columns="
    )


def too_many_columns(names: Sequence[Any]) -> str:
    """Return the refusal of a table with a column for each feature. It continues a name."""
    stems = collections.Counter(re.sub(r"[0-9].*", "", str(name)) for name in names)
    pattern = f"{stems.most_common(1)[0][0] or '[0-9]'}*"
    return (
        f"has {len(names):,} columns, and a store has at most {MAX_COLUMNS:,}. Make one column of "
        f"the features, as in fst.table(..., gather={{'x': {pattern!r}}})"
    )
