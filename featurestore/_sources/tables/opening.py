"""The `Table` for each thing that users pass: paths, a DataFrame or an Arrow stream."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._base.rows import Batch
from featurestore._sources.base import Source, Zipped
from featurestore._sources.file_errors import FileProblemError, blaming
from featurestore._sources.file_reader import FileReader
from featurestore._sources.files import Files
from featurestore._sources.formats import TEXT_SUFFIXES, foreign
from featurestore._sources.paths import Listing, absolute, expand, folder_of
from featurestore._sources.tables import parquet, streams
from featurestore._sources.tables.base import Reader, TableOptions
from featurestore._sources.tables.frame import FrameReader
from featurestore._sources.tables.source import Table
from featurestore._sources.tables.text import TextReader


def source(data: Any, root: Any, options: TableOptions, reader: FileReader) -> Source:
    """Return the source for `fst.table`. `reader` is for the files that the table names."""
    if is_instance(data, "pandas", "DataFrame") or streams.is_table(data):
        table, folder = in_memory(data, options), os.getcwd()
    else:
        listing, opener = Listing.of(paths := expand(data)), FileOpener([data], paths)
        table, folder = Table(paths, opener, options, listing), folder_of(data)
    if not options.files:
        return table
    folder = folder if root is None else absolute(root)
    samples = [
        Files(table.named_files(column, folder), reader).as_column(name)
        for name, column in options.files.items()
    ]
    return Zipped([*samples, table] if table.first.kept or table.first.gathered else samples)


def in_memory(data: Any, options: TableOptions) -> Table:
    name = [f"The {type(data).__name__}"]
    if streams.is_table(data):
        return Table(name, lambda _, chosen: streams.StreamReader(data, chosen), options, None)
    return Table(name, lambda _, chosen: FrameReader(data, chosen), options, FrameReader.digest)


def is_table_file(path: str) -> bool:
    """Whether a file is Parquet, or is text and named as such."""
    if not os.path.isfile(path):
        return False
    start = _start(path)
    return start.startswith(b"PAR1") or (
        path.lower().endswith(TEXT_SUFFIXES) and b"\0" not in start
    )


def _start(path: str) -> bytes:
    with blaming(path), open(path, "rb") as file:
        return file.read(128)


class FileOpener:
    """Opens each of the files that some patterns have matched."""

    def __init__(self, patterns: Sequence[Any], paths: Sequence[str]) -> None:
        self._partitions: Mapping[str, Mapping[str, Any]] = {}
        if patterns and "=" in os.path.dirname(paths[0]) and _start(paths[0]).startswith(b"PAR1"):
            with blaming(paths[0]):
                self._partitions = parquet.partitions(patterns, paths)

    def __call__(self, path: str, options: TableOptions) -> Reader:
        if (start := _start(path)).startswith(b"PAR1"):
            return parquet.ParquetReader(path, self._partitions.get(os.path.dirname(path)), options)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise FileProblemError(
                "is a workbook or a zip file. Save it as CSV, or pass pandas.read_excel(path)"
            )
        if start.startswith((b"version https://git-lfs", b'{"', b'[{"')):
            raise FileProblemError(foreign.advice(start))
        return TextReader(path, options)


class TableFiles(Table, Files):
    """Tables that `fst.files` was given. Like other `Files`, they are paired file by file."""

    def __init__(
        self, listing: Listing, reader: FileReader, opener: FileOpener, *, globbed: bool
    ) -> None:
        keys, only = reader.selection.keys, reader.selection.only
        options = TableOptions(columns=keys, only=only, keep_types=reader.keep_types, strict=False)
        Files.__init__(self, listing, reader, globbed=globbed)
        Table.__init__(self, listing.paths, opener, options, listing)
        self._opener = opener

    def as_column(self, name: str) -> Source:
        files = Files.as_column(self, name)
        assert isinstance(files, Files)
        return TableFiles(self.listing, files.reader, self._opener, globbed=self.globbed)

    def fingerprint(self) -> str | None:
        return Files.fingerprint(self)

    def _completed(self, batch: Batch, index: int) -> Batch:
        return self._labelled(batch, index)
