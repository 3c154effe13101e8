"""Which of a table's columns are kept, gathered into one, or taken as the names of files."""

import abc
import collections
import fnmatch
import os
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.base import Source
from featurestore._sources.fingerprints import import_fingerprint
from featurestore._sources.formats.text import DEFAULT_ENCODING
from featurestore._sources.paths import Listing, natural_order
from featurestore._sources.problems import FileProblemError, UnevenError, blaming
from featurestore._write.features import NamedFeatures


def fold(name: object) -> str:
    """Return what two spellings of a column's name have in common."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


@dataclass(frozen=True)
class TableOptions:
    """`fst.table` explains the fields."""

    files: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] | None = None
    text: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str = DEFAULT_ENCODING
    gather: Mapping[str, str | tuple[Any, ...]] = field(default_factory=dict)
    quoting: bool | None = None
    header: bool | None = None
    keep_types: bool = False

    def fingerprint(self, contents: str) -> str:
        # The order of a dict is that of the columns, and a DataFrame's labels can be any object.
        options = {
            name: ascii(list(value.items()) if isinstance(value, Mapping) else value)
            for name, value in vars(self).items()
        }
        return import_fingerprint("table", contents=contents, **options)

    def wanted(self) -> list[str]:
        """Return names that the header is known to have."""
        listed = (name for own in self.gather.values() if isinstance(own, tuple) for name in own)
        return [*self.files.values(), *(self.columns or {}).values(), *self.text, *listed]


class Table(Source):
    """The table's own columns, by their places among `names`.

    A pattern in `gather` passes over the names in `implied`, such as an index's.
    """

    # What messages call a row.
    noun = "row"

    def __init__(
        self, where: str, names: Sequence[Any], options: TableOptions, implied: Collection[str] = ()
    ) -> None:
        self.where, self.names, self.options = where, names, options
        # A name is found as it is written, or else in any spelling.
        self._places: dict[Callable[[Any], str], dict[str, list[int]]] = {str: {}, fold: {}}
        for spelling, places in self._places.items():
            for place, name in enumerate(names):
                places.setdefault(spelling(name), []).append(place)
        with blaming(where):
            self.paths = set(map(self.place, options.files.values()))
            self.text = set(map(self.place, options.text)) | self.paths
            chosen = {name: self.place(own) for name, own in (options.columns or {}).items()}
            spared = {*self.text, *chosen.values(), *map(self.place, implied)}
            self.gathered = {name: self._find(own, spared) for name, own in options.gather.items()}
            self.kept = chosen if options.columns is not None else self._others()
            self._check_names()
            self.optional = {
                place
                for name in options.optional
                for place in self.gathered.get(name) or [self.place(name)]
            } - self.paths
        for name in self.gathered:
            self._warn_of_order(name)

    def _warn_of_order(self, column: str) -> None:
        """A model that learnt from another table's store would meet its features swapped."""
        places, wanted = self.gathered[column], self.options.gather[column]
        names = [str(self.names[place]) for place in places]
        if not isinstance(wanted, str):
            odd = list(dict.fromkeys(map(self.place, wanted))) != places
        else:
            numbered = len({name.rstrip(string.digits) for name in names}) == 1
            odd = numbered and names != sorted(names, key=natural_order)
        if odd:
            warn(
                f"Column {column!r} gets its features in the order in which the table has them: "
                f"{listing(names, 4)}. That is not the order of their "
                f"{'numbers' if isinstance(wanted, str) else 'names in gather='}. Reorder the "
                "table if they must match another store's, or list them in this order in gather=."
            )

    def place(self, name: Any) -> int:
        for spelling, places in self._places.items():
            if len(found := places.get(spelling(name), ())) > 1:
                raise FileProblemError(f"has {len(found)} columns called {name!r}. Rename one")
            if found:
                return found[0]
        raise FileProblemError(f"has no column {name!r}. {self._its_columns()}")

    def _its_columns(self) -> str:
        found = f"Its columns are {listing(name for name in self.names if name != '')}"
        is_unsplit = self.options.header is False and len(self.names) == 1
        return found + ". If spaces separate its cells, pass separator=' '" * is_unsplit

    def _find(self, wanted: str | Sequence[Any], spared: Collection[int]) -> list[int]:
        """Return the places of the columns to gather, in the table's order."""
        if not isinstance(wanted, str):
            return sorted(set(map(self.place, wanted)))
        for spelling in (str, str.casefold):
            matches = re.compile(fnmatch.translate(spelling(wanted))).match
            found = [
                place
                for place, name in enumerate(map(str, self.names))
                if name and place not in spared and (name == wanted or matches(spelling(name)))
            ]
            if found:
                return found
        raise FileProblemError(f"has no column that matches {wanted!r}. {self._its_columns()}")

    def _others(self) -> dict[str, int]:
        """Return the columns that are kept by default."""
        gathered = {place for places in self.gathered.values() for place in places}
        named = [str(n) for i, n in enumerate(self.names) if n != "" and i not in gathered]
        for name in self.options.files.keys() & named:
            if self.place(name) != self.place(self.options.files[name]):
                raise FileProblemError(
                    f"has a column {name!r} of its own. Give the files another name, or choose "
                    "the table's columns with columns="
                )
        return {name: self.place(name) for name in named if name not in self.options.files}

    def _check_names(self) -> None:
        for name in self.gathered.keys() & self.kept.keys():
            raise FileProblemError(
                f"has a column {name!r} of its own. Gather into another name, or choose the "
                "table's columns with columns="
            )
        if len(self.kept) > MAX_COLUMNS:
            raise UnevenError(too_many_columns(list(self.kept)))

    def named(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return a batch whose gathered columns say which features they hold."""
        found = dict(batch)
        for name, places in self.gathered.items():
            if isinstance(batch[name], np.ndarray):
                found[name] = NamedFeatures(batch[name], [self.names[place] for place in places])
        return found

    def not_a_number(self, place: int, position: str) -> FileProblemError:
        return FileProblemError(
            f"has something other than a number in column {self.names[place]!r}{position}, which "
            "gather= takes. Correct it, or leave it out with a narrower pattern or a list of names"
        )

    def empty_cell(self, place: int, position: str) -> FileProblemError:
        name = self.names[place]
        whole = next((own for own, places in self.gathered.items() if place in places), name)
        allow = f", or allow gaps with optional=[{whole!r}]" * (place not in self.paths)
        return FileProblemError(
            f"has no value in column {name!r} {position}. Fill it in or remove that row{allow}"
        )

    @abc.abstractmethod
    def named_files(self, place: int) -> tuple[Sequence[Any], Sequence[int]]:
        """Return a column of paths, and the line or row of each."""

    def listing(self, column: str, folder: str) -> Listing:
        with blaming(self.where):
            names, lines = self.named_files(self.place(column))
            if not names:
                raise FileProblemError("has no rows, so it names no files. Check the table")
        paths = [_locate(folder, str(name)) for name in names]
        return Listing.of(
            paths, lambda i: f"{paths[i]} (named on {self.noun} {lines[i]:,} of {self.where})"
        )


def too_many_columns(names: Sequence[Any]) -> str:
    """Return the refusal of a table with a column for each feature. It continues a name."""
    stems = collections.Counter(re.sub(r"[0-9].*", "", str(name)) for name in names)
    stem = stems.most_common(1)[0][0]
    pattern = f"{stem}*" if stem else "[0-9]*"
    return (
        f"has {len(names):,} columns, and a store has at most {MAX_COLUMNS:,}. Make one column of "
        f"the features, as in fst.table(..., gather={{'x': {pattern!r}}})"
    )


def _locate(folder: str, name: str) -> str:
    path = os.path.join(folder, os.path.expanduser(name))
    # A table that was made on Windows has backslashes.
    if "\\" in name and not os.path.lexists(path):
        return os.path.join(folder, name.replace("\\", "/"))
    return path
