"""A table of labels, in which some columns may name a file for each row."""

import abc
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.caching import cached_property
from featurestore._base.optional import is_instance
from featurestore._ingest import cells, pieces
from featurestore._ingest.arrays import Arrays
from featurestore._ingest.base import Batches, Source, Zipped
from featurestore._ingest.delimited import Delimited, fold
from featurestore._ingest.files import Files
from featurestore._ingest.formats import parquet
from featurestore._ingest.paths import Listing, absolute
from featurestore._ingest.problems import FileProblemError, blaming, too_long_for_gaps
from featurestore._ingest.reading import Reading
from featurestore._write.options import WriteOptions

# What a cell takes as a Python string, with its place in a row and in a column.
_CELL_BYTES = 100


@dataclass(frozen=True)
class TableOptions:
    """`fst.table` explains the fields."""

    files: Mapping[str, str]
    columns: Mapping[str, str] | None
    text: tuple[str, ...]
    optional: tuple[str, ...]
    separator: str | None
    decimal: str | None
    encoding: str


def source(table: Any, root: Any, options: TableOptions, reading: Reading) -> Source:
    own: _Table
    if is_instance(table, "pandas", "DataFrame"):
        own, folder = _Frame(table, options), os.getcwd()
    else:
        path = absolute(table)
        with blaming(path), open(path, "rb") as file:
            head = file.read(4)
            if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise FileProblemError(
                    "is a workbook or a zip file. Save it as CSV, or pass pandas.read_excel(path)"
                )
        own = (_Parquet if head == b"PAR1" else _Text)(path, options)
        folder = os.path.dirname(path)
    folder = folder if root is None else absolute(root)
    samples = [
        Files(own.listing(column, folder), reading).as_column(name)
        for name, column in options.files.items()
    ]
    return Zipped([*samples, own] if own.kept else samples) if samples else own


class _Table(Source):
    """The table's own columns. `kept` gives the place of each among `names`."""

    unit = "row"

    def __init__(self, where: str, names: Sequence[Any], options: TableOptions) -> None:
        self.where, self.names, self.options = where, names, options
        with blaming(where):
            if options.columns is not None:
                self.kept = {name: self.place(own) for name, own in options.columns.items()}
            else:
                named = [str(name) for name in names if name != ""]
                self.kept = {name: self.place(name) for name in named if name not in options.files}
                for name in options.files.keys() & named:
                    if self.place(name) != self.place(options.files[name]):
                        raise FileProblemError(
                            f"has a column {name!r} of its own. Give the files another name, or "
                            "choose the table's columns with columns="
                        )
            self.paths = set(map(self.place, options.files.values()))
            self.text = set(map(self.place, options.text)) | self.paths
            self.optional = set(map(self.place, options.optional)) - self.paths

    def place(self, name: Any) -> int:
        for spelling in (str, fold):
            found = [i for i, own in enumerate(self.names) if spelling(own) == spelling(name)]
            if len(found) > 1:
                raise FileProblemError(f"has {len(found)} columns called {name!r}. Rename one")
            if found:
                return found[0]
        raise FileProblemError(
            f"has no column {name!r}. Its columns are {listing(n for n in self.names if n != '')}"
        )

    def empty_cell(self, place: int, position: str) -> FileProblemError:
        name = self.names[place]
        allow = f", or allow gaps with optional=[{name!r}]" * (place not in self.paths)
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
            paths, lambda i: f"{paths[i]} (named on {self.unit} {lines[i]:,} of {self.where})"
        )


def _locate(folder: str, name: str) -> str:
    path = os.path.join(folder, os.path.expanduser(name))
    # A table that was made on Windows has backslashes.
    if "\\" in name and not os.path.lexists(path):
        return os.path.join(folder, name.replace("\\", "/"))
    return path


class _Text(_Table):
    """Read twice: once to check it and find each column's type, and once for the values."""

    unit = "line"

    def __init__(self, path: str, options: TableOptions) -> None:
        self._stamp = Listing.of([path]).digest
        wanted = [*options.files.values(), *(options.columns or {}).values(), *options.text]
        with blaming(path):
            self._file = Delimited.open(path, options.encoding, options.separator, wanted)
            names = list(self._file.header)
            # pandas and R save the index without a name.
            if not names[0] and "index" not in names:
                with closing(self._file.rows()) as rows:
                    names[0] = (
                        "index" if any(row[0] for _, row in itertools.islice(rows, 99)) else ""
                    )
        super().__init__(path, names, options)

    def fingerprint(self) -> str:
        return repr((self._stamp, self.options))

    def count(self) -> int:
        return self._survey[0]

    def named_files(self, place: int) -> tuple[Sequence[str], Sequence[int]]:
        names, lines = [], []
        for line, row in self._file.rows():
            if not row[place]:
                raise self.empty_cell(place, f"on line {line:,}")
            names.append(row[place])
            lines.append(line)
        return cells.as_text(names).tolist(), lines

    @cached_property
    def _survey(self) -> tuple[int, dict[int, cells.Convert]]:
        evidence = {
            place: cells.Evidence(self.names[place], text=place in self.text)
            for place in self.kept.values()
        }
        unnamed = [i for i, name in enumerate(self.names) if not name and not self.options.columns]
        count = 0
        with blaming(self.where):
            for line, row in self._file.rows():
                count += 1
                for place, column in evidence.items():
                    if not row[place] and place not in self.optional:
                        raise self.empty_cell(place, f"on line {line:,}")
                    column.see(row[place], line)
                for place in filter(row.__getitem__, unnamed):
                    raise FileProblemError(
                        f"has {row[place]!r:.40} on line {line:,}, in a column with no name. Name "
                        "it in the header, or choose the others with columns="
                    )
            marks = self._file.separator, self.options.decimal
            return count, {
                place: column.converter(*marks) if count else cells.as_text
                for place, column in evidence.items()
            }

    def batches(self, start: int, options: WriteOptions) -> Batches:
        count, converters = self._survey
        step = max(pieces.piece_bytes(options) // (_CELL_BYTES * len(self.names)), 1)
        with blaming(self.where), closing(self._file.rows()) as everything:
            rows = (row for _, row in itertools.islice(everything, start, None))
            for first in range(start, max(count, 1), step):
                block = list(itertools.islice(rows, step))
                if len(block) != min(step, count - first):
                    raise FileProblemError("changed while it was read. Import it again")
                yield {
                    name: converters[place]([row[place] for row in block])
                    for name, place in self.kept.items()
                }


class _Parquet(_Table):
    def __init__(self, path: str, options: TableOptions) -> None:
        self._stamp = Listing.of([path]).digest
        with blaming(path), parquet.open_file(path) as file:
            names, self._count = parquet.column_names(file), int(file.metadata.num_rows)
        super().__init__(path, names, options)

    def fingerprint(self) -> str:
        return repr((self._stamp, self.options))

    def count(self) -> int:
        return self._count

    def named_files(self, place: int) -> tuple[Sequence[Any], Sequence[int]]:
        with parquet.open_file(self.where) as file:
            names = file.read([self.names[place]]).column(0).to_pylist()
        self._refuse_gaps(place, names, 0)
        return names, range(len(names))

    def _refuse_gaps(self, place: int, values: Iterable[Any], first: int) -> None:
        for row, value in enumerate(values, first):
            if value is None or value == "" or value != value:
                raise self.empty_cell(place, f"at row {row:,}")

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if start and start == self._count:
            return
        with blaming(self.where), parquet.open_file(self.where) as file:
            columns = {
                name: parquet.ParquetColumn(
                    file, self.names[place], gaps=place in self.optional, text=place in self.text
                )
                for name, place in self.kept.items()
            }
            for batch in pieces.cut(columns, start, pieces.piece_bytes(options), options.ragged):
                for name, place in self.kept.items():
                    rows = batch[name]
                    if place in self.optional or not isinstance(rows, np.ndarray):
                        continue
                    if rows.ndim == 1 and rows.dtype.kind in "Of":
                        self._refuse_gaps(place, rows.tolist(), start)
                start += len(rows)
                yield batch


class _Frame(_Table):
    def __init__(self, frame: Any, options: TableOptions) -> None:
        # An index that has a name is data, such as ids. Any other only numbers the rows.
        named = [n for n in frame.index.names if n is not None and n not in frame.columns]
        self._frame = frame.reset_index(named) if named else frame
        super().__init__("the DataFrame", list(self._frame.columns), options)
        with blaming(self.where):
            columns = {name: self._values(place) for name, place in self.kept.items()}
        self._arrays = Arrays(columns or {"": np.empty(len(frame))})

    def _values(self, place: int) -> Any:
        series = self._frame.iloc[:, place]
        if series.dtype == "category":
            series = series.astype(object)
        first = next(iter(series.dropna()), "")
        is_text = (
            place in self.text or isinstance(first, str | os.PathLike) or series.dtype.kind == "M"
        )
        gaps = series.isna().to_numpy()
        if is_text:
            values = np.array([str(value) for value in series], object)
            values[gaps] = ""
            gaps = values == ""
        if gaps.any() and place not in self.optional:
            row = int(gaps.argmax())
            raise self.empty_cell(place, f"at row {row:,} (index {self._frame.index[row]})")
        if is_text:
            return values
        if not gaps.any():
            return series
        values = series.to_numpy(float, na_value=np.nan)
        if isinstance(first, int | np.integer) and (abs(values) >= 2**53).any():
            raise too_long_for_gaps(self.names[place])
        return values

    def fingerprint(self) -> str:
        return repr((self._arrays.digest(), self.options))

    def count(self) -> int:
        return len(self._frame)

    def named_files(self, place: int) -> tuple[Sequence[Any], Sequence[int]]:
        return self._values(place).tolist(), range(len(self._frame))

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self._arrays.batches(start, options)
