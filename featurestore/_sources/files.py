"""Files end to end, as a source."""

import itertools
import os
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Batch
from featurestore._base.threads import ordered_map, prefetch, thread_count
from featurestore._errors import ArgumentError
from featurestore._plan.budget import file_prefetch
from featurestore._sources import batching, formats
from featurestore._sources.base import Batches, Source, batch_length, import_fingerprint
from featurestore._sources.file_errors import FileProblemError, blaming
from featurestore._sources.file_reader import File, FileReader
from featurestore._sources.metadata import MOST_SURVEYED, Metadata
from featurestore._sources.paths import Listing
from featurestore._write.options import WriteOptions

_FILES_A_TASK = 32
# Many files below this size take longer to parse than to read from the page cache.
_FEW_FILES, _TINY_BYTES = 256, 64 << 10

T = TypeVar("T")


class Files(Source):
    """`globbed` says that the order comes from the files' names, and not from the user."""

    def __init__(self, listing: Listing, reader: FileReader, *, globbed: bool = False) -> None:
        self.listing, self.reader, self.globbed = listing, reader, globbed
        # The rows in each file, by its number.
        self.known_counts: dict[int, int] = {}
        self._labels: dict[str, Sequence[str]] = {}

    def as_column(self, name: str) -> Source:
        if self.reader.label:
            raise ArgumentError(
                f"With label=, fst.files gives two columns, so it cannot be column {name!r}. Pass "
                "it to fst.write by itself, not in a dict."
            )
        reader = replace(self.reader, selection=replace(self.reader.selection, only=name))
        return Files(self.listing, reader, globbed=self.globbed)

    def fingerprint(self) -> str | None:
        return import_fingerprint("files", files=self.listing.digest, **self.reader.state())

    def input_bytes(self) -> int:
        return sum(self.listing.sizes)

    def attrs(self) -> Mapping[str, Any]:
        return self._metadata.attrs

    def entry_names(self) -> Iterator[Any] | None:
        is_named = self.reader.entries and self.reader.selection.only is not None
        return self._entry_names() if is_named else None

    def _entry_names(self) -> Iterator[Any]:
        for index in range(len(self.listing.paths)):
            with blaming(self.listing.name(index)):
                for entries in self.reader.containers(File.of(self.listing, index)):
                    yield from entries

    @cached_property
    def _metadata(self) -> Metadata:
        return Metadata.of(self.listing, self.reader)

    def count(self) -> int | None:
        count = len(self.listing.paths)
        if self._one_row_each:
            return count
        if count > MOST_SURVEYED or not all(map(self._counts_cheaply, range(count))):
            return None
        return sum(map(self._rows_in, range(count)))

    def counts(self, options: WriteOptions) -> list[int]:
        """Return the rows in each file. Pickles have to be read for this."""
        self._settle_stack(options)
        count = len(self.listing.paths)
        with progress_bar("Counting", count, enabled=options.progress, unit="files") as advance:
            for index in range(count):
                self._rows_in(index)
                advance(1)
        return list(map(self._rows_in, range(count)))

    def prepare(self, options: WriteOptions) -> None:
        """Settle what a row is, and refuse files whose values do not mean the same."""
        self._settle_stack(options)
        self._metadata.check(options)
        self._metadata.warn()

    def batches_of(self, names: Collection[str], options: WriteOptions) -> Batches:
        """Yield some columns of prepared files. The others are not read."""
        return batching.assembled(self._read_from(0, options, names), options)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        self.prepare(options)
        head = self._read(range(len(self.listing.paths)), 0, 1, options) if start else None
        parts = self._read_from(start, options)
        with closing(batching.assembled(parts, options, head)) as batches:
            yield from prefetch(batches)

    def _settle_stack(self, options: WriteOptions) -> None:
        if self.reader.holds_clips(self.listing, options.ragged):
            # Each file then has several records, so `_one_row_each` stays false.
            self.reader, self.known_counts = replace(self.reader, stack=True), {}

    @cached_property
    def _one_row_each(self) -> bool:
        reader, paths = self.reader, self.listing.paths
        if reader.single or not reader.stack or reader.concat or reader.entries:
            return reader.single
        # Judged by the first file. Any other that turns out to hold more is refused.
        with blaming(self.listing.name(0)):
            same = len({os.path.splitext(path)[1] for path in paths}) == 1
            return same and formats.format_of(paths[0]).has_one_record

    def _counts_cheaply(self, index: int) -> bool:
        with blaming(self.listing.name(index)):
            path = self.listing.paths[index]
            return index in self.known_counts or formats.format_of(path).counts_cheaply

    def _rows_in(self, index: int) -> int:
        if self._one_row_each:
            return 1
        if index not in self.known_counts:
            with blaming(self.listing.name(index)):
                self.known_counts[index] = self.reader.count(File.of(self.listing, index))
        return self.known_counts[index]

    def _read_from(
        self, start: int, options: WriteOptions, names: Collection[str] = ()
    ) -> batching.Parts:
        """Small files are read ahead on threads. Large ones are streamed, one at a time."""
        count = len(self.listing.paths)
        first, skip = (start, 0) if self._one_row_each else (0, start)
        while skip and first < count - 1 and skip >= (rows := self._rows_in(first)):
            first, skip = first + 1, skip - rows
        threads = reading_threads()
        share, ahead = file_prefetch(options.memory, max(self.listing.sizes) + 1024, threads)
        size = batching.read_bytes(options)

        def begin(group: range) -> tuple[list[tuple[str, Batch]], batching.Parts]:
            own_skip = skip if group[0] == first else 0
            if self.listing.sizes[group[0]] > share:
                return [], self._read(group, own_skip, size, options, names)
            # A small file may inflate to any size, so what is past the share is left for later.
            rest, taken, total = self._read(group, own_skip, share, options, names), [], 0
            while total <= share and (part := next(rest, None)) is not None:
                taken.append(part)
                total += batching.nbytes(part[1])
            return taken, rest

        groups = self._groups(first, share)
        are_tiny = count > _FEW_FILES and max(self.listing.sizes) < _TINY_BYTES
        with closing(ordered_map(begin, groups, min(threads, ahead), ahead=ahead)) as tasks:
            for taken, rest in itertools.chain(
                until_it_waits(begin, groups) if are_tiny else (), tasks
            ):
                with closing(rest):
                    yield from taken
                    taken.clear()
                    yield from rest

    def _groups(self, first: int, share: int) -> Iterator[range]:
        sizes, total = self.listing.sizes, 0
        for index in range(first, len(sizes)):
            if index > first and (total + sizes[index] > share or index - first == _FILES_A_TASK):
                yield range(first, index)
                first, total = index, 0
            total += sizes[index]
        if first < len(sizes):
            yield range(first, len(sizes))

    @property
    def stacks(self) -> bool:
        """Whether each record is one row, and not a batch."""
        return bool(self.reader.stack or self.reader.entries)

    def records(
        self, index: int, options: WriteOptions
    ) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Yield the columns and the number of rows of each record in a file, if it fits others."""
        with closing(self.reader.records(File.of(self.listing, index))) as records:
            for columns, rows in records:
                batching.check_labels(self._labels, columns, options.ragged, stack=self.stacks)
                if index >= MOST_SURVEYED or self.reader.entries:
                    self._metadata.compare(columns, self.listing.paths[index], stack=self.stacks)
                    self._metadata.check(options)
                yield columns, rows
                del columns

    def require_last(self, records: Iterator[Any]) -> None:
        """Refuse a further record in a file that has to be one row."""
        if self._one_row_each and next(records, None) is not None:
            raise FileProblemError(
                "holds several records, where one row was expected. Import it by itself, with "
                "fst.files"
            )

    def _read(
        self, group: range, skip: int, size: int, options: WriteOptions, names: Collection[str] = ()
    ) -> batching.Parts:
        """With `names`, yield only those columns, and no label."""
        batcher = batching.Batcher(options.ragged, self.reader.keep_types)
        for index in group:
            records = self.records(index, options)
            with blaming(name := self.listing.name(index)), closing(records):
                for columns, rows in records:
                    chosen = {n: leaf for n, leaf in columns.items() if n in names or not names}
                    if skip and skip >= rows:
                        skip -= rows
                    elif self.stacks:
                        held = [batcher.one_row(chosen)]
                        # Before the row is handed over, as a resumed run would skip its file.
                        self.require_last(records)
                        is_entry = self.reader.entries and "id" in columns
                        entry = f"Entry {columns['id']!s:.80} of " if is_entry else ""
                        yield (
                            entry + name,
                            held.pop() if names else self._labelled(held.pop(), index),
                        )
                    elif chosen:
                        for batch in batcher.batches(chosen, skip, size):
                            yield name, batch if names else self._labelled(batch, index)
                        skip = 0
                    del columns, chosen

    def _labelled(self, batch: Batch, index: int) -> Batch:
        if self.reader.label is None:
            return batch
        self.check_label(batch)
        return batch | {"y": np.full(batch_length(batch), self.label(index), object)}

    def label(self, index: int) -> str:
        folder, name = os.path.split(os.path.normpath(self.listing.paths[index]))
        return (
            os.path.splitext(name)[0] if self.reader.label == "stem" else os.path.basename(folder)
        )

    def check_label(self, batch: Mapping[str, Any]) -> None:
        first, *others = batch.values()
        is_vector = isinstance(first, np.ndarray) and first.ndim == 1 and first.dtype.kind == "f"
        if is_vector and not (others or self.reader.stack):
            raise FileProblemError(
                "holds one vector, so label= would give each of its values a row. If the file is "
                "one sample, pass stack=True; if not, save it with the shape (n, 1)"
            )
        if "y" in batch:
            raise FileProblemError(
                "has a column 'y' of its own, where label= would put the name. Choose the "
                "features with key="
            )


def reading_threads() -> int:
    """Most of the wait is for the disk or the network, so more threads than cores pay."""
    return min(4 * thread_count(), 16)


def until_it_waits(work: Callable[[range], T], groups: Iterator[range]) -> Iterator[T]:
    """Work on this thread until that has waited longer than it has computed.

    Parsing holds the GIL, so with no disk to wait for, more threads would only fight over it.
    """
    slack_seconds = 0.1
    while slack_seconds > 0 and (group := next(groups, None)):
        wall, cpu = time.perf_counter(), time.thread_time()
        result = work(group)
        slack_seconds += 2 * (time.thread_time() - cpu) - (time.perf_counter() - wall)
        yield result
