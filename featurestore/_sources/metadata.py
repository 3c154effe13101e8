"""What files say of their arrays: attributes to keep, and whether their values mean the same."""

import contextlib
import itertools
import json
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, warn
from featurestore._format.meanings import FILE_MEANINGS, MEANINGS
from featurestore._format.metadata import check_attrs
from featurestore._sources import formats
from featurestore._sources.file_errors import MismatchError, blaming
from featurestore._sources.file_reader import File, FileReader
from featurestore._sources.formats.lazy import Entries, Lazy
from featurestore._sources.formats.netcdf import SCALING
from featurestore._sources.paths import Listing
from featurestore._sources.records import Selection
from featurestore._write.options import WriteOptions

# Past this many files, opening each before the import would hold up its start for too long.
MOST_SURVEYED = 2000
# An attribute is kept up to this size, so that a few large ones do not fill a store's `attrs`.
_MOST_VALUES = 100_000


class Metadata:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        # The attributes that all the files agree on. A column's own are a dict under its name.
        self.attrs: dict[str, Any] = {}
        self._dropped: set[str] = set()
        # The first value that was seen of each meaning, and of each column's `Lazy.axes`.
        self._first: dict[tuple[str, str], Any] = {}
        # Refusals, by the write's option that would settle them and the name that it must have.
        self._refusals: dict[tuple[str, str], str] = {}

    @classmethod
    def of(cls, files: Listing, reader: FileReader) -> Self:
        self = cls(files.name(0))
        # The first file of each suffix stands for the others, so that plain arrays cost nothing.
        telling: dict[str, bool] = {}
        for index, path in enumerate(itertools.islice(files.paths, MOST_SURVEYED)):
            attrs: dict[str, Any] = {}
            with blaming(files.name(index)):
                if (suffix := os.path.splitext(path)[1]) not in telling:
                    telling[suffix] = formats.format_of(path).has_metadata or (
                        reader.trust and _has_frame(path)
                    )
                if telling[suffix]:
                    with reader.opened(File.of(files, index)) as records:
                        attrs = self._survey(next(records), path, reader)
            self.agree(attrs, first=not index, origin=path)
        if len(files.paths) > MOST_SURVEYED:
            self.agree({}, first=False)
        return self

    def _survey(self, record: Any, path: str, reader: FileReader) -> dict[str, Any]:
        attrs = self.storable(_attributes(record))
        if isinstance(record, int | np.integer):
            return attrs
        columns = next(reader.columns(record), {})
        self.compare(columns, path, stack=bool(reader.stack or reader.entries))
        by_column = {name: self.storable(_attributes(leaf)) for name, leaf in columns.items()}
        if reader.entries:
            self._dropped.update(*by_column.values())
            return attrs
        if (only := reader.selection.only) is not None:
            return {only: attrs | by_column[only]} if attrs or by_column[only] else {}
        by_column = {n: own for n, own in by_column.items() if own and columns[n] is not record}
        self._dropped |= by_column.keys() & attrs.keys()
        # Looking for groups opens each array again, which a file of only columns is spared.
        has_groups = isinstance(record, Entries) and record.keys() - columns.keys()
        if has_groups and reader.selection == Selection():
            groups = {name: self.storable(own) for name, own in _bare_groups(record, "") if own}
            # Many or large ones are data, and would slow every opening of the store.
            lost = (
                groups if len(json.dumps(groups)) > _MOST_VALUES else groups.keys() & attrs.keys()
            )
            attrs |= {name: own for name, own in groups.items() if own and name not in lost}
            self._dropped.update(lost)
        return attrs | by_column

    def storable(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the attributes that a store can keep, and note the others as dropped."""
        kept = {}
        for name, value in given.items():
            with contextlib.suppress(ArgumentError, UnicodeDecodeError):
                if getattr(value, "size", 1) <= _MOST_VALUES:
                    kept.update(check_attrs({name: _decoded(value)}))
        self._dropped |= given.keys() - kept.keys()
        return kept

    def agree(self, attrs: dict[str, Any], *, first: bool, origin: str = "a later file") -> None:
        """Keep only the attributes that one more file has too."""
        for name, value in attrs.items():
            if name in FILE_MEANINGS:
                self._compare_meanings(name, {name: value}, origin)
            elif isinstance(value, dict):
                self._compare_meanings(name, value, origin)
        agreed = attrs if first else _common(self.attrs, attrs)
        self._dropped.update(_missing(self.attrs, agreed), _missing(attrs, agreed))
        self.attrs = agreed

    def compare(self, columns: Mapping[str, Any], path: str, *, stack: bool) -> None:
        """Note whatever keeps a record's arrays from being joined to the earlier ones."""
        by_rows: dict[str, list[str]] = {}
        for name, leaf in columns.items():
            if not isinstance(leaf, Lazy):
                continue
            if attributes := _attributes(leaf):
                self._compare_meanings(name, attributes, path)
            if any(key in attributes for key in SCALING):
                self._refusals["attrs", name] = (
                    f"{path} has a scale_factor or an add_offset for column {name!r}, and programs "
                    "differ in what those mean. Apply them yourself; or, to store the raw values, "
                    f"describe them with attrs={{{name!r}: {{...}}}}."
                )
            if axes := leaf.axes():
                self._compare_axes(name, axes, path, stack=stack)
                rows, *inner = axes
                by_rows[rows] = inner
                # xarray would line up two columns by their axes' names.
                if not stack and any(rows in by_rows.get(axis, ()) for axis in {*inner} - {rows}):
                    self._refusals["", name] = (
                        f"{path} has the axes {listing(axes)} in column {name!r}, and another "
                        "column has them in another order, but rows lie on the first. Transpose "
                        "one, or leave it out with key=."
                    )

    def _compare_meanings(self, name: str, attributes: Mapping[str, Any], path: str) -> None:
        meanings = {key: attributes[key] for key in MEANINGS if key in attributes}
        for key, value in self.storable(meanings).items():
            if (first := self._first.setdefault((name, key), value)) != value:
                self._refusals.setdefault(
                    ("attrs", name),
                    f"{name!r} has the {key} {first!r:.80} at first, and {value!r:.80} in {path}, "
                    f"so equal values would not mean the same. Save them all with the same {key}; "
                    f"or, if they do mean the same, say what with attrs={{{name!r}: ...}}.",
                )

    def _compare_axes(
        self, column: str, axes: Mapping[str, Sequence[Any]], path: str, *, stack: bool
    ) -> None:
        """xarray would align the files by name and label, and rows are joined by position."""
        first = self._first.setdefault((column, "axes"), axes)
        varying = list(axes)[:1] if stack else list(axes)[1:2]
        pairs = [(axes[name], first[name], name in varying) for name in axes if name in first]
        pairs += [(list(axes), list(first), False)] * (axes.keys() == first.keys())
        for ours, theirs, may_vary in pairs:
            if _have_moved(ours, theirs):
                self._refusals.setdefault(
                    ("ragged" * may_vary, column),
                    f"{path} has the axes or labels {listing(ours, 4)} in column {column!r}, where "
                    f"{self.origin} has {listing(theirs, 4)}, so their values would not line up. "
                    "Align them first, as xarray.concat and anndata.concat do, or pass each file's "
                    "array to go by position.",
                )

    def check(self, options: WriteOptions) -> None:
        """Raise the first refusal that the options do not settle."""
        for (option, name), problem in self._refusals.copy().items():
            if name not in getattr(options, option, ()):
                raise MismatchError(problem)

    def warn(self) -> None:
        if self._dropped:
            warn(
                f"The attributes {listing(sorted(self._dropped), 6)} of {self.origin} are not "
                "stored. Only those are kept that are small, fit JSON, and are the same for every "
                "file and entry. Pass any others in attrs=, or as a column."
            )


def _have_moved(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Numbers may shift, as times do between windows of a recording, but not change their order."""
    if ours == theirs or len(ours) != len(theirs):
        return False
    places = {label: place for place, label in enumerate(theirs)}
    moved = [own for place, own in enumerate(ours) if places.get(own, place) != place]
    return bool(moved) and (isinstance(moved[0], str | bytes) or places.keys() == set(ours))


def _has_frame(path: str) -> bool:
    """Whether a pickle seems to hold a DataFrame, and so perhaps attributes."""
    with open(path, "rb") as file:
        return b"DataFrame" in file.read(1 << 16)


def _attributes(node: Any) -> Mapping[str, Any]:
    if is_instance(node, "pandas", "DataFrame"):
        return dict(node.attrs)
    # h5py keeps the names of an enum's codes in its dtype.
    if isinstance(node, Lazy) and node.dtype.metadata and "enum" in node.dtype.metadata:
        return {"names": node.dtype.metadata["enum"], **node.attributes()}
    return node.attributes() if isinstance(node, Entries | Lazy) else {}


def _bare_groups(node: Any, name: str) -> Generator[tuple[str, Mapping[str, Any]], None, bool]:
    """Yield the attributes of groups with no arrays, often settings. Return whether this is one."""
    if not isinstance(node, Entries):
        return node is None
    is_bare = True
    for own, entry in node.items():
        is_bare &= yield from _bare_groups(entry, f"{name}_{own}" if name else own)
    if is_bare:
        yield name, node.attributes()
    return is_bare


def _decoded(value: Any) -> Any:
    """HDF5 gives text of a fixed length as bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value


def _common(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    common = {}
    for name, value in ours.items():
        if name in theirs and value == theirs[name]:
            common[name] = value
        elif isinstance(value, dict) and isinstance(theirs.get(name), dict):
            common |= {name: inner} if (inner := _common(value, theirs[name])) else {}
    return common


def _missing(attributes: dict[str, Any], kept: dict[str, Any]) -> Iterator[str]:
    for name, value in attributes.items():
        if isinstance(value, dict):
            yield from _missing(value, kept.get(name, {}))
        elif name not in kept:
            yield name
