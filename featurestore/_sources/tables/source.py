"""The one source for tables: their readers end to end."""

import contextlib
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Batch, Ragged, Rows, dense
from featurestore._base.threads import prefetch
from featurestore._sources import batching
from featurestore._sources.base import Batches, Source, import_fingerprint
from featurestore._sources.file_errors import FileProblemError, UnevenError, blaming
from featurestore._sources.metadata import Metadata
from featurestore._sources.paths import Listing
from featurestore._sources.tables.base import Reader, TableOptions
from featurestore._write.features import with_names
from featurestore._write.options import WriteOptions
from featurestore._write.values import UnfitError


class Table(Source):
    """`parts` are the files' paths, or one name for a table in memory, and `open_part` reads one.

    `contents` is their listing, or returns a digest. A stream has none, as it cannot be read twice.
    """

    def __init__(
        self,
        parts: Sequence[str],
        open_part: Callable[[str, TableOptions], Reader],
        options: TableOptions,
        contents: Callable[[Any], str] | Listing | None,
    ) -> None:
        self._parts, self._open, self._options, self._contents = parts, open_part, options, contents

    @property
    def files(self) -> Listing | None:
        return self._contents if isinstance(self._contents, Listing) else None

    @cached_property
    def first(self) -> Reader:
        with blaming(self._parts[0]):
            return self._open(self._parts[0], self._options)

    def _reader(self, part: str) -> Reader:
        """Open a part, which must have the first one's columns. Only that one is held."""
        if part == self._parts[0]:
            return self.first
        # The first part sets the order of the features. As one column, they have its name.
        features, only = self.first.features(), self._options.only
        gather = {name: features.get(only or name, by) for name, by in self._options.gather.items()}
        options = replace(self._options, gather=gather)
        reader = self._open(part, options)
        if odd := reader.kept.keys() ^ self.first.kept.keys():
            ours, theirs = ("a", "lacks") if min(odd) in reader.kept else ("no", "has")
            raise UnevenError(
                f"has {ours} column {min(odd)!r}, which {self._parts[0]} {theirs}. Choose those "
                "that all have, with key= of fst.files or columns= of fst.table"
            )
        return reader

    @cached_property
    def _survey(self) -> tuple[list[int | None], Metadata]:
        """Each part's number of rows, if it is cheap to know, and the attributes they share."""
        counts, metadata, only = list[int | None](), Metadata(self._parts[0]), self._options.only
        for part in self._parts:
            with blaming(part):
                reader = self._reader(part)
                attributes = metadata.storable(reader.attributes())
                is_known = reader.counts_cheaply or reader is self.first
                counts.append(reader.count() if is_known else None)
            if only is not None and attributes:
                described = attributes.pop(only) if isinstance(attributes.get(only), dict) else {}
                attributes = {only: attributes | described}
            metadata.agree(attributes, first=len(counts) == 1, origin=part)
        return counts, metadata

    def attrs(self) -> Mapping[str, Any]:
        return self._survey[1].attrs

    def as_column(self, name: str) -> Source:
        return Table(self._parts, self._open, replace(self._options, only=name), self._contents)

    def fingerprint(self) -> str | None:
        digest = self.files.digest if self.files else None
        contents = self._contents(self.first) if callable(self._contents) else digest
        # The order of a dict is that of the columns, and a DataFrame's labels can be any object.
        options = {
            name: ascii(list(value.items()) if isinstance(value, Mapping) else value)
            for name, value in vars(self._options).items()
        }
        return contents and import_fingerprint("table", contents=contents, **options)

    def count(self) -> int | None:
        counts, _ = self._survey
        return None if None in counts else sum(filter(None, counts))

    def counts(self, options: WriteOptions) -> list[int]:
        """Return the rows in each file."""
        counts = []
        for part, count in zip(self._parts, self._survey[0], strict=True):
            with blaming(part):
                counts.append(count or self._reader(part).count() or 0)
        return counts

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if start and start == self.count():
            return
        self._survey[1].check(options)
        self._survey[1].warn()
        features = self.first.features()
        head = self._read_parts(0, options) if start else None
        batches = batching.assembled(self._read_parts(start, options), options, head)
        # Files are read ahead. A stream may be bound to the caller's thread.
        with contextlib.closing(prefetch(batches) if self.files else batches) as ready:
            for batch in ready:
                yield with_names(batch, features)

    def _read_parts(self, start: int, options: WriteOptions) -> batching.Parts:
        batcher = batching.Batcher(options.ragged, self.first.options.keep_types)
        for index, part in enumerate(self._parts):
            # An error in the query or generator behind a stream is the user's own, and no damage.
            with blaming(part) if self._contents else _blaming_for_our_errors(part):
                count = (reader := self._reader(part)).count()
                if start and count is not None and start >= count:
                    start -= count
                    continue
                for columns in reader.batches(start, options):
                    batch = {name: _rows(batcher, name, value) for name, value in columns.items()}
                    yield part, self._completed(batch, index)
            start = 0

    def _completed(self, batch: Batch, index: int) -> Batch:
        """Return a batch of a part with any columns that the table itself lacks."""
        return batch

    def named_files(self, column: Any, folder: str) -> Listing:
        """Return the files that a column names, by paths that start from a folder."""
        paths, origins = [], []
        for part in self._parts:
            with blaming(part):
                reader = self._reader(part)
                names, rows = reader.file_names(place := reader.place(column))
                if "" in names:
                    raise reader.empty_cell(place, f"on {reader.noun} {rows[names.index('')]:,}")
                if not names and not self.count():
                    raise FileProblemError("has no rows, so it names no files. Check the table")
            paths += [_locate(folder, name) for name in names]
            origins += [(row, part) for row in rows]
        noun = self.first.noun
        return Listing.of(
            paths, lambda i: f"{paths[i]} (named on {noun} {origins[i][0]:,} of {origins[i][1]})"
        )


def _rows(batcher: batching.Batcher, name: str, values: Any) -> Rows:
    """Return values as the writer would store them. Lists are of one length, unless ragged."""
    if not isinstance(values, Ragged):
        return batcher.rows(name, values)
    items = dense(replace(batcher, ragged=()).rows(name, values.values))
    if name in batcher.ragged:
        return Ragged(items, values.bounds)
    if len(lengths := np.unique(values.lengths)) > 1:
        raise UnevenError(
            f"has lists of different lengths in column {name!r}, such as {lengths[0]:,} and "
            f"{lengths[-1]:,}. Pass ragged=[{name!r}]"
        )
    return items.reshape(len(values), int(lengths.max(initial=0)), *items.shape[1:])


@contextlib.contextmanager
def _blaming_for_our_errors(part: str) -> Generator[None, None, None]:
    try:
        yield
    except (FileProblemError, UnfitError):
        with blaming(part):
            raise


def _locate(folder: str, name: str) -> str:
    path = os.path.join(folder, os.path.expanduser(name) if name.startswith("~") else name)
    # A table that was made on Windows has backslashes.
    if "\\" in name and not os.path.lexists(path):
        return os.path.join(folder, name.replace("\\", "/"))
    return path
