"""Parquet files, and the tables of other libraries, as tables."""

import abc
import collections
import contextlib
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Batch, Rows
from featurestore._errors import ArgumentError, warn
from featurestore._sources import batching, streams
from featurestore._sources.base import Batches, Named, Source, batch_length
from featurestore._sources.formats import parquet
from featurestore._sources.formats.arrow import ArrowTable, Conversion
from featurestore._sources.metadata import Metadata
from featurestore._sources.partitions import Partitions
from featurestore._sources.paths import Listing
from featurestore._sources.problems import FileProblemError, UnevenError, blaming
from featurestore._sources.tables.base import Table, TableOptions
from featurestore._write.options import WriteOptions
from featurestore._write.values import convert

_NUMBERS = ("integer", "floating", "boolean")


class _ArrowTables(Table):
    """Arrow tables end to end. If `strict`, NaN and '' are gaps too, and not only null."""

    def __init__(self, where: str, first: ArrowTable, options: TableOptions, strict: bool) -> None:
        super().__init__(where, first.names, options, first.implied)
        self._strict = strict
        places = [*self.kept.values(), *(p for own in self.gathered.values() for p in own)]
        self._needed = [self.names[place] for place in dict.fromkeys(places)]
        self._metadata = Metadata(where)
        self._see_attributes(first, first=True)

    def _see_attributes(self, table: ArrowTable, *, first: bool) -> None:
        described = {n: table.attributes_of(self.names[place]) for n, place in self.kept.items()}
        found = table.attributes() | {name: own for name, own in described.items() if own}
        self._metadata.agree(self._metadata.storable(found), first=first)

    def attrs(self) -> Mapping[str, Any]:
        self._metadata.warn()
        return self._metadata.attrs

    def as_column(self, name: str) -> Source:
        attrs = dict(self.attrs())
        for column in self.kept:
            if isinstance(attrs.get(column), dict):
                attrs |= attrs.pop(column)
        return Named(name, self, attrs)

    @abc.abstractmethod
    def _tables(self) -> Generator[tuple[str, ArrowTable], None, None]:
        """Yield each table, with what to call it."""

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if start and start == self.count():
            return
        with contextlib.closing(self._batches(start, options)) as batches:
            yield from map(self.named, batching.joined(batches, batching.read_bytes(options)))

    def _batches(self, start: int, options: WriteOptions) -> Generator[Batch, None, None]:
        layout, empty, found = batching.FirstRows(options), None, False
        batcher = batching.Batcher(options.ragged, self.options.keep_types)
        size = batching.read_bytes(options)
        with contextlib.closing(self._tables()) as tables:
            for where, table in tables:
                if table.rows and start >= table.rows:
                    start -= table.rows
                    continue
                first, start = (start, 0) if table.rows != 0 else (0, start)
                for arrays in self._read(where, table, first, size):
                    with blaming(where):
                        batch = self._converted(arrays, first, batcher)
                        if not batch_length(batch):
                            empty = empty or batch
                            continue
                        batch = layout.fit(batch, where)
                    first, found = first + batch_length(batch), True
                    yield batch
        if empty and not found:
            yield empty

    def _read(self, where: str, table: ArrowTable, start: int, size: int) -> Iterator[Any]:
        with blaming(where):
            yield from table.batches(self._needed, start, size)

    def _converted(self, arrays: Mapping[str, Any], first: int, batcher: batching.Batcher) -> Batch:
        batch: Batch = {}
        for name, places in self.gathered.items():
            batch[name] = batcher.rows(name, self._gathered(arrays, places, first))
        for name, place in self.kept.items():
            batch[name] = batcher.listed(name, self._column(arrays, place, first))
            self._refuse_gaps(batch[name], [place], first, gathered=False)
        return batch

    def _column(self, arrays: Mapping[str, Any], place: int, first: int) -> Any:
        name, keep_types = self.names[place], self.options.keep_types
        conversion = Conversion(name, place in self.optional, place in self.text, keep_types)
        return conversion.rows(arrays[name], first)

    def _gathered(self, arrays: Mapping[str, Any], places: Sequence[int], first: int) -> Array:
        import pyarrow

        # Columns of one type are converted together, as there may be tens of thousands.
        alike: dict[Any, list[int]] = collections.defaultdict(list)
        columns = [arrays[self.names[place]] for place in places]
        for number, (place, values) in enumerate(zip(places, columns, strict=True)):
            if values.null_count or pyarrow.types.is_dictionary(values.type):
                columns[number] = pyarrow.array(self._column(arrays, place, first))
            alike[columns[number].type].append(number)
        matrices = []
        for kind, numbers in alike.items():
            if not any(getattr(pyarrow.types, f"is_{own}")(kind) for own in _NUMBERS):
                raise self.not_a_number(places[numbers[0]], "")
            shape = len(numbers), len(columns[0])
            flat = pyarrow.concat_arrays([columns[number] for number in numbers])
            matrices.append(flat.to_numpy(zero_copy_only=False).reshape(shape).T)
        out = np.empty((len(columns[0]), len(columns)), np.result_type(*matrices))
        for numbers, matrix in zip(alike.values(), matrices, strict=True):
            out[:, numbers] = convert(matrix, out.dtype, None)
        self._refuse_gaps(out, places, first, gathered=True)
        return out

    def _refuse_gaps(self, rows: Rows, places: Sequence[int], first: int, gathered: bool) -> None:
        if not self._strict or not isinstance(rows, np.ndarray) or rows.ndim != 1 + gathered:
            return
        if rows.dtype.kind in "OfMm":
            gaps = (rows == "" if rows.dtype == object else rows != rows).reshape(-1, len(places))
            gaps &= [place not in self.optional for place in places]
            for row, column in np.argwhere(gaps)[:1]:
                raise self.empty_cell(places[column], f"at row {first + row:,}")

    def named_files(self, place: int) -> tuple[Sequence[Any], Sequence[int]]:
        names: list[str] = []
        for _, table in self._tables():
            for arrays in table.batches([self.names[place]], 0, 1 << 20):
                found = Conversion(self.names[place], gaps=True, text=True)
                names += found.rows(arrays[self.names[place]], len(names)).tolist()
        if "" in names:
            raise self.empty_cell(place, f"at row {names.index(''):,}")
        return names, range(len(names))


class ParquetFiles(_ArrowTables):
    def __init__(
        self, files: Listing, partitions: Partitions | None, options: TableOptions
    ) -> None:
        self._files, self._partitions, self._count = files, partitions, 0
        for number, (where, table) in enumerate(self._tables()):
            if not number:
                super().__init__(where, table, options, strict=True)
            with blaming(where):
                if missing := set(self._needed).difference(table.names):
                    raise UnevenError(
                        f"has no column {min(missing)!r}, which {self.where} has. Choose those "
                        "that all have, with columns="
                    )
                if options.columns is None and (extra := set(table.names) - set(self.names)):
                    raise UnevenError(
                        f"has a column {min(extra)!r}, which {self.where} lacks. Choose those that "
                        "all have, with columns="
                    )
                self._see_attributes(table, first=False)
            self._count += table.rows or 0

    def _tables(self) -> Generator[tuple[str, ArrowTable], None, None]:
        for path in self._files.paths:
            partition = self._partitions.of(path) if self._partitions else {}
            with blaming(path), parquet.opened(path, partition) as table:
                yield path, table

    def fingerprint(self) -> str:
        return self.options.fingerprint(self._files.digest)

    def count(self) -> int:
        return self._count


class StreamedTable(_ArrowTables):
    """It has no fingerprint, as a stream cannot be read twice to tell."""

    def __init__(self, data: Any, options: TableOptions, *, strict: bool = True) -> None:
        where = f"The {type(data).__name__}"
        if options.files:
            raise ArgumentError(
                "With files=, fst.table reads its table twice, so it takes a path or a pandas "
                f"DataFrame, not a {type(data).__name__}. Convert it, or save it as Parquet."
            )
        with _naming(where):
            self._stream = streams.Stream(data)
        super().__init__(where, self._stream, options, strict)
        # In SQL, 0.5 and a sum of integers are decimals, although nobody asked for one.
        types = {field.name: str(field.type) for field in self._stream.schema}
        kept = [self.names[place] for place in self.kept.values() if place not in self.text]
        if decimals := [name for name in kept if re.search(r"decimal\d+\(", types.get(name, ""))]:
            warn(
                f"{where} has decimals in {listing(decimals)}, which are stored as text so that no "
                "digit is lost. Cast them to a float or an integer, or name them in text= of "
                "fst.table."
            )

    def _tables(self) -> Generator[tuple[str, ArrowTable], None, None]:
        yield self.where, self._stream

    def _read(self, where: str, table: ArrowTable, start: int, size: int) -> Iterator[Any]:
        # An error in a query or a generator is the user's own, and no damage.
        return table.batches(self._needed, start, size)

    def count(self) -> int | None:
        return self._stream.rows


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except FileProblemError:
        with blaming(where):
            raise
