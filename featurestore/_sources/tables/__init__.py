"""A table of labels or features, in which some columns may name a file for each row."""

import os
from dataclasses import replace
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._sources import streams
from featurestore._sources.base import Source, Zipped
from featurestore._sources.files import Files
from featurestore._sources.formats import foreign, text, vector_forms
from featurestore._sources.partitions import Partitions
from featurestore._sources.paths import Listing, absolute, expand, folder_of
from featurestore._sources.problems import FileProblemError, blaming
from featurestore._sources.reading import Reading
from featurestore._sources.tables.arrow import ParquetFiles, StreamedTable
from featurestore._sources.tables.base import Table, TableOptions, fold
from featurestore._sources.tables.frame import Frame
from featurestore._sources.tables.textfiles import TextTable, VectorTable


def source(table: Any, root: Any, options: TableOptions, reading: Reading) -> Source:
    own: Table
    if is_instance(table, "pandas", "DataFrame"):
        own, folder = Frame(table, options), os.getcwd()
    elif streams.is_table(table):
        own, folder = StreamedTable(table, options), os.getcwd()
    else:
        own, folder = _from_path(table, options), folder_of(table)
    folder = folder if root is None else absolute(root)
    samples = [
        Files(own.listing(column, folder), reading).as_column(name)
        for name, column in options.files.items()
    ]
    return Zipped([*samples, own] if own.kept or own.gathered else samples) if samples else own


def _from_path(table: Any, options: TableOptions) -> Table:
    path, *others = paths = expand(table)
    with blaming(path):
        with open(path, "rb") as file:
            start = file.read(128)
        if start.startswith(b"PAR1"):
            return ParquetFiles(Listing.of(paths), Partitions.find([table], paths), options)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise FileProblemError(
                "is a workbook or a zip file. Save it as CSV, or pass pandas.read_excel(path)"
            )
        if others:
            raise FileProblemError(
                f"is one of {len(paths):,} files that match, and tables of text are imported one "
                'at a time. Add the others with mode="a". For files of vectors, use fst.files'
            )
        try:
            head = text.head(path, options.encoding)
        except FileProblemError:
            if advice := foreign.advice(start):
                raise FileProblemError(advice) from None
            raise
        if start.startswith((b"version https://git-lfs", b'{"', b'[{"')):
            raise FileProblemError(foreign.advice(start))
        return _from_text(path, head, options)


def _from_text(path: str, head: list[str], options: TableOptions) -> Table:
    headerless, gaps = options.header is False, "x" in map(fold, options.optional)
    # Options that name other columns than those of vectors say that the file is a table.
    named = set(map(fold, (*options.wanted(), *(options.optional if headerless else ()))))
    is_table = options.header or options.gather or options.files or named - {"x", "word"}
    if headerless or not is_table:
        separators = options.separator or (";\t " if options.decimal == "," else None)
        form = vector_forms.find_form(path, head, separators, headerless=headerless, gaps=gaps)
        if form and not is_table:
            return VectorTable(path, replace(form, quoting=options.quoting is not False), options)
        if form:
            options = replace(options, separator=form.separator)
    return TextTable(path, head, options)


def stream(data: Any) -> Source:
    """Return the source for an Arrow stream that is passed straight to `fst.write`."""
    return StreamedTable(data, TableOptions(keep_types=True), strict=False)
