"""What files say of their arrays, found without reading the rows."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, warn
from featurestore._format.metadata import check_attrs
from featurestore._sources import formats
from featurestore._sources.doubts import warn_of_indices
from featurestore._sources.formats.lazy import Entries, Lazy
from featurestore._sources.formats.netcdf import SCALING
from featurestore._sources.paths import Listing
from featurestore._sources.problems import MismatchError, blaming
from featurestore._sources.reading import File, Reading
from featurestore._sources.records import Selection, index_columns

# Past this many files, opening each before the import would hold up its start for too long.
MOST_SURVEYED = 2000
# An attribute is kept up to this size, so that a few large ones do not fill a store's `attrs`.
_MOST_VALUES = 100_000
# The attributes of a column that say what its values stand for.
_MEANINGS = ("names", "units")


@dataclass
class Metadata:
    origin: str
    # The attributes that all the files agree on. A column's own are a dict under its name.
    attrs: dict[str, Any] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    # The columns that have a scale or an offset, in a file that does not say how to apply it.
    scaled: set[str] = field(default_factory=set)
    # For each column with values that were never written, the first such file.
    unwritten: dict[str, str] = field(default_factory=dict)
    # Each column's `Lazy.axes` in the first file that has it.
    axes: dict[str, Mapping[str, Sequence[Any]]] = field(default_factory=dict)
    # The refusal of axes or labels that are in another order in some file, by column and by whether
    # they lie along the axis that would vary if it were ragged.
    misaligned: dict[tuple[str, bool], str] = field(default_factory=dict)
    # The warning for two columns of one file whose rows lie on each other's inner axis.
    crossed: str = ""
    # Whether a record is a Series whose index holds data.
    has_index: bool = False
    # For each column whose values mean different things, the attribute and two of its values.
    conflicts: dict[str, tuple[str, Any, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Listing, file: Callable[[int], File], reading: Reading) -> Self:
        self = cls(files.name(0))
        # The first file of each suffix stands for the others, so that plain arrays cost nothing.
        telling: dict[str, bool] = {}
        for index, path in enumerate(itertools.islice(files.paths, MOST_SURVEYED)):
            found: dict[str, Any] = {}
            with blaming(files.name(index)):
                if (suffix := os.path.splitext(path)[1]) not in telling:
                    telling[suffix] = formats.has_metadata(path) or _has_frame(path, reading)
                if telling[suffix]:
                    with reading.opened(file(index)) as records:
                        found = self._survey(next(records), path, reading)
            self.agree(found, first=not index)
        if len(files.paths) > MOST_SURVEYED:
            self.agree({}, first=False)
        return self

    def _survey(self, record: Any, path: str, reading: Reading) -> dict[str, Any]:
        found = self.storable(_of(record))
        if isinstance(record, int | np.integer):
            return found
        if reading.entries:
            for columns in itertools.islice(reading.selection.rows(record), 1):
                self.dropped.update(name for leaf in columns.values() for name in _of(leaf))
            return found
        listed = reading.concat and isinstance(record, list) and record
        columns = reading.selection.columns(record[0] if listed else record)
        if not reading.stack:
            warn_of_indices(columns)
            if is_instance(record, "pandas", "Series") and reading.selection.only is None:
                self.has_index |= bool(index_columns(record))
        axes = {name: leaf.axes() for name, leaf in columns.items() if isinstance(leaf, Lazy)}
        if not reading.stack:
            self._compare_rows({name: list(own) for name, own in axes.items() if own}, path)
        for name, leaf in columns.items():
            if isinstance(leaf, Lazy):
                self._compare_axes(name, axes[name], path, stack=reading.stack)
                if leaf.has_unwritten_values():
                    self.unwritten.setdefault(name, path)
        if reading.selection == Selection():
            found |= self._of_bare_groups(record, columns, taken=found)
        if (only := reading.selection.only) is not None:
            found |= self.storable(_of(columns[only]))
            self._note_scale(only, found)
            return {only: found} if found else {}
        for name, leaf in columns.items():
            if own := self.storable(_of(leaf)):
                self._note_scale(name, own)
                if leaf is not record:
                    self.dropped.update([name] * (name in found))
                    found[name] = own
        return found

    def _of_bare_groups(
        self, record: Any, columns: Container[str], taken: Container[str]
    ) -> dict[str, Any]:
        # Looking for groups opens each array again, which a file of only columns is spared.
        if not isinstance(record, Entries) or all(name in columns for name in record):
            return {}
        groups = {name: self.storable(own.attributes()) for name, own in _bare_groups(record, "")}
        # Many or large ones are data, and would slow every opening of the store.
        are_few = len(json.dumps(groups)) <= _MOST_VALUES
        kept = {name: own for name, own in groups.items() if own and are_few and name not in taken}
        self.dropped.update(name for name, own in groups.items() if own and name not in kept)
        return kept

    def _compare_rows(self, axes: Mapping[str, Sequence[str]], path: str) -> None:
        """xarray would line up two columns by their axes' names, and rows lie on the first."""
        by_rows = {own[0]: name for name, own in axes.items() if len(own) > 1}
        for first, second in itertools.combinations(by_rows.values(), 2):
            if axes[first][0] in axes[second] and axes[second][0] in axes[first]:
                self.crossed = self.crossed or (
                    f"{path} has the axes {listing(axes[first])} in column {first!r}, and "
                    f"{listing(axes[second])} in {second!r}. Rows lie on the first axis of each. "
                    "Transpose one, if they are meant to line up."
                )

    def _compare_axes(
        self, column: str, axes: Mapping[str, Sequence[Any]], path: str, *, stack: bool
    ) -> None:
        """xarray would align the files by name and label, and rows are joined by position."""
        first = self.axes.setdefault(column, axes)
        varying = list(axes)[:1] if stack else list(axes)[1:2]
        pairs = [(axes[name], first[name], name in varying) for name in axes if name in first]
        pairs += [(list(axes), list(first), False)] * (axes.keys() == first.keys())
        for ours, theirs, may_vary in pairs:
            if (column, may_vary) not in self.misaligned and _have_moved(ours, theirs):
                self.misaligned[column, may_vary] = (
                    f"{path} has the axes or labels {listing(ours, 4)} in column {column!r}, where "
                    f"{self.origin} has {listing(theirs, 4)}, so their values would not line up. "
                    "Align them first, as xarray.concat and anndata.concat do, or pass each file's "
                    "array to go by position."
                )

    def _note_scale(self, column: str, attributes: Mapping[str, Any]) -> None:
        if any(name in attributes for name in SCALING):
            self.scaled.add(column)

    def storable(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the attributes that a store can keep, and note the others as dropped."""
        kept = {}
        for name, value in given.items():
            with contextlib.suppress(ArgumentError, UnicodeDecodeError):
                if getattr(value, "size", 1) <= _MOST_VALUES:
                    kept.update(check_attrs({name: _decoded(value)}))
        self.dropped |= given.keys() - kept.keys()
        return kept

    def agree(self, found: dict[str, Any], *, first: bool) -> None:
        """Keep only the attributes that one more file has too."""
        for column, ours in self.attrs.items():
            if isinstance(ours, dict) and isinstance(theirs := found.get(column), dict):
                for key in _MEANINGS:
                    if key in ours and ours[key] != theirs.get(key, ours[key]):
                        self.conflicts.setdefault(column, (key, ours[key], theirs[key]))
        agreed = found if first else _common(self.attrs, found)
        self.dropped.update(_missing(self.attrs, agreed), _missing(found, agreed))
        self.attrs = agreed

    def check_axes(self, ragged: Container[str]) -> None:
        """The labels along a ragged axis need not line up."""
        for (column, may_vary), problem in self.misaligned.items():
            if not (may_vary and column in ragged):
                raise MismatchError(problem)

    def warn(self) -> None:
        if self.crossed:
            warn(self.crossed)
        if self.has_index:
            warn(
                f"{self.origin} holds a Series, whose index is not stored. To keep it as a column, "
                "pass pandas.read_pickle(path).reset_index() to fst.write."
            )
        if self.dropped:
            warn(
                f"The attributes {listing(sorted(self.dropped), 6)} of {self.origin} are not "
                "stored. Only those are kept that are small, fit JSON, and are the same for every "
                "file and entry. Pass any others in attrs=, or as a column."
            )
        for name, (key, ours, theirs) in itertools.islice(self.conflicts.items(), 1):
            warn(
                f"Column {name!r} has the {key} {ours!r:.80} in {self.origin}, and {theirs!r:.80} "
                "in a later file. Its values are stored unchanged, so equal ones may not mean the "
                f"same. Save the files with the same {key}."
            )
        for name, path in itertools.islice(self.unwritten.items(), 1):
            warn(
                f"Part of column {name!r} was never written to {path}, and is stored as the file's "
                "fill value, which is usually 0. Check that the job that saved it ran to its end."
            )
        if self.scaled:
            warn(
                f"{self.origin} has a scale_factor or an add_offset for "
                f"{listing(sorted(self.scaled))}, which is not applied, as the file is not from "
                "netCDF or xarray. The raw values are stored, with the attributes in attrs."
            )


def _have_moved(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Numbers may shift, as times do between windows of a recording, but not change their order."""
    if ours == theirs or len(ours) != len(theirs):
        return False
    places = {label: place for place, label in enumerate(theirs)}
    moved = [own for place, own in enumerate(ours) if places.get(own, place) != place]
    return bool(moved) and (isinstance(moved[0], str | bytes) or places.keys() == set(ours))


def _has_frame(path: str, reading: Reading) -> bool:
    """Whether a pickle seems to hold a pandas object, and so an index."""
    if not reading.trust:
        return False
    with open(path, "rb") as file:
        return re.search(rb"DataFrame|Series", file.read(1 << 16)) is not None


def _of(node: Any) -> Mapping[str, Any]:
    if is_instance(node, "pandas", "DataFrame"):
        return dict(node.attrs)
    return node.attributes() if isinstance(node, Entries | Lazy) else {}


def _bare_groups(node: Any, name: str) -> Generator[tuple[str, Entries], None, bool]:
    """Yield the groups with no arrays, which often hold settings. Return whether this is one."""
    if not isinstance(node, Entries):
        return node is None
    is_bare = True
    for own, entry in node.items():
        is_bare &= yield from _bare_groups(entry, f"{name}_{own}" if name else own)
    if is_bare:
        yield name, node
    return is_bare


def _decoded(value: Any) -> Any:
    """HDF5 gives text of a fixed length as bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value


def _common(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name in ours.keys() & theirs.keys():
        if ours[name] == theirs[name]:
            found[name] = ours[name]
        elif all(isinstance(own[name], dict) for own in (ours, theirs)):
            found |= {name: inner} if (inner := _common(ours[name], theirs[name])) else {}
    return {name: found[name] for name in ours if name in found}


def _missing(attributes: dict[str, Any], kept: dict[str, Any]) -> Iterator[str]:
    for name, value in attributes.items():
        if isinstance(value, dict):
            yield from _missing(value, kept.get(name, {}))
        elif name not in kept:
            yield name
