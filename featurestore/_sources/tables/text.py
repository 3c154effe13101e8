"""CSV, TSV and files of vectors. Each is read twice: for its columns' types, and for its values."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from featurestore._base.caching import cached_property
from featurestore._errors import warn
from featurestore._sources import batching
from featurestore._sources.file_errors import FileProblemError, damaged
from featurestore._sources.tables.base import ColumnBatches, Reader, TableOptions, fold
from featurestore._sources.tables.cells import Tally, as_text, find_notation, is_number_or_gap
from featurestore._sources.tables.dialect import Row, is_comment, read_lines
from featurestore._sources.tables.layout import find_layout
from featurestore._write.options import WriteOptions

# What a cell takes beyond its text as a Python string, with its place in a row and in a column.
_CELL_BYTES = 100
_SURVEY_BYTES = 1 << 20
# Longer text is prose, in which it does not matter what kind a space is.
_LABEL_CHARACTERS = 64
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|mean|average|summe|gesamt):?", re.IGNORECASE)


class TextReader(Reader):
    noun, counts_cheaply = "line", False

    def __init__(self, path: str, options: TableOptions) -> None:
        self._path = path
        self._layout = layout = find_layout(path, options)
        self._width = len(layout.names)
        self._has_words = layout.has_vectors and layout.names[0] == "word"
        # Values in a column with no name would be lost, unless the user has chosen the columns.
        is_chosen = options.columns and not layout.has_vectors
        self._unnamed = [n for n, name in enumerate(layout.names) if not name and not is_chosen]
        if layout.has_vectors:
            options = _gathering_vectors(options, self._has_words)
        has_index = layout.header is not None and layout.header != layout.names
        super().__init__(layout.names, options, ["index"] * has_index)
        self._columns = self.gathered | {name: [place] for name, place in self.kept.items()}

    def features(self) -> dict[str, tuple[Any, ...]]:
        return {} if self._layout.has_vectors else super().features()

    def _rows(self) -> Iterator[Row]:
        """Yield the rows under the header, each as wide as the table."""
        last = None
        for row in self._body():
            if last:
                yield self._fitted(*last)
            last = row
        if last and not self._is_footer(*last):
            yield self._fitted(*last)

    def _body(self) -> Iterator[Row]:
        """Yield the lines that are no header, comment or clutter."""
        layout, width = self._layout, self._width
        allows_gaps = all(place in self.optional for place, name in enumerate(self.names) if name)
        # With no text to name the rows, only their order ties them to other data.
        has_text = not all(
            is_number_or_gap(cell) for cells in layout.sample[:4] for cell in cells[:64]
        )
        # The first of the lines of empty cells since the last row, and their number.
        first_empty = empties = 0
        with contextlib.closing(read_lines(self._path, self.options.encoding)) as lines:
            rows = layout.dialect.rows(lines)
            for line, cells in itertools.islice(rows, layout.header is not None, None):
                # A table of one column has quotes in an empty cell, to tell it from a blank line.
                if not any(cells) and cells != [""]:
                    if max(len(cells), 1) >= width and (allows_gaps or not has_text):
                        first_empty, empties = first_empty if empties else line, empties + 1
                elif cells == layout.header and self._is_repeated_header(line):
                    continue
                elif not (layout.has_vectors and self._is_comment(cells)):
                    if empties:
                        yield from itertools.repeat((first_empty, [""] * width), empties)
                    empties = 0
                    yield line, cells
        if empties and allows_gaps:
            raise FileProblemError(
                f"has only empty cells from line {first_empty:,} on, which may be rows of gaps or "
                "what a spreadsheet leaves. Remove those lines, or write NA in the last"
            )

    def _is_comment(self, cells: list[str]) -> bool:
        """A word may start with # too, and then has its vector."""
        is_word = self._has_words and len(cells) >= self._width and is_number_or_gap(cells[-1])
        return is_comment(cells) and not is_word

    def _is_repeated_header(self, line: int) -> bool:
        """Whether a line that equals the header is where two tables were joined, and no row."""
        header = self._layout.header or []
        rows = [cells for cells in self._layout.sample if cells != header]
        are_counts = all(cell.isdigit() for cells in (header, *rows) for cell in cells)
        recurs = all(name in values for name, *values in zip(header, *rows, strict=False))
        may_be_a_row = len(header) == 1 or are_counts or recurs
        if may_be_a_row and not self.options.header and len(header) > 1:
            raise FileProblemError(
                f"repeats its header on line {line:,}. If that is a row, pass header=True to "
                "fst.table, or header=False if the first line is one too. Otherwise remove it"
            )
        return not may_be_a_row

    def _is_footer(self, line: int, cells: list[str]) -> bool:
        label = next(filter(None, cells), "")
        is_word = self._has_words and self._layout.dialect.separator == " "
        if self.options.footer is None and not is_word and _TOTAL.fullmatch(label):
            is_label = any(label in row for row in self._layout.sample if row != cells)
            if not is_label and any(map(is_number_or_gap, cells)):
                raise FileProblemError(
                    f"seems to end with a row of totals: line {line:,} has {label!r}. To leave "
                    "it out, pass footer=True to fst.table; if it is a sample, footer=False"
                )
        return bool(self.options.footer)

    def _fitted(self, line: int, cells: list[str]) -> Row:
        if (extra := len(cells) - self._width) <= 0:
            return line, cells + [""] * -extra if extra else cells
        # Some words have spaces in them, as ". . ." has in GloVe.
        if self._has_words and not is_number_or_gap(cells[extra]):
            return line, [" ".join(cells[: extra + 1]), *cells[extra + 1 :]]
        if any(cells[self._width :]):
            raise self._too_wide(line, len(cells))
        return line, cells

    def _too_wide(self, line: int, count: int) -> FileProblemError:
        layout, separator = self._layout, self._layout.dialect.separator
        advice = f"Put quotes around a cell that holds {separator!r}"
        if self.options.quoting is False:
            advice = "Leave out quoting=False"
        if layout.header is None and self._width == 1:
            advice = f"If that is a title, remove it. {advice}"
        is_first = layout.header and line == layout.dialect.first_line + 1
        if is_first and count == self._width + 1 > 2:
            advice = f"If R's write.table saved it, start the header with {separator!r}. {advice}"
        above = (
            f"its header on line {layout.dialect.first_line}" if layout.header else "its first row"
        )
        return FileProblemError(
            f"has {count} cells on line {line:,}, but {above} has {self._width}. {advice}, or name "
            "the separator with separator="
        )

    @cached_property
    def _survey(self) -> tuple[int, dict[str, Tally]]:
        """Check the whole file. Return the number of rows, and what converts each column."""
        layout, count, labels = self._layout, 0, set(self.kept.values()) - self.text
        sample = list(itertools.chain.from_iterable(layout.sample))
        notation = find_notation(sample, layout.dialect.separator, self.options.decimal)
        tallies = {n: Tally(notation, features=True, floats=self._has_words) for n in self.gathered}
        tallies |= {n: Tally(notation, text=place in self.text) for n, place in self.kept.items()}
        for run in _runs(self._rows(), _SURVEY_BYTES):
            count += len(run)
            for name, places in self._columns.items():
                tallies[name].see(cells := _cells(run, places))
                for (line, row), place in itertools.product(run, places) if "" in cells else ():
                    if not row[place] and place not in self.optional:
                        raise self.empty_cell(place, f"on line {line:,}")
                if places[0] in labels and self._warns_of_spaces(places[0], cells):
                    labels.remove(places[0])
            for place, (line, row) in itertools.product(self._unnamed, run):
                if row[place]:
                    how = "in the header" if layout.header else f"with optional=[{place}]"
                    raise FileProblemError(
                        f"has {row[place]!r:.40} on line {line:,}, in a column with no name. Name "
                        f"it {how}, or choose the others with columns="
                    )
        if layout.count not in (None, count):
            raise damaged(f"its first line counts {layout.count:,} words, and it has {count:,}")
        for name, tally in tallies.items():
            if problem := tally.problem():
                raise self._bad_cell(self._columns[name], *problem)
        return count, tallies

    def _bad_cell(self, places: Sequence[int], cell: str, problem: str) -> FileProblemError:
        line, place = next((n, at) for n, row in self._rows() for at in places if row[at] == cell)
        column = self.names[place]
        option = f"text=[{column!r}]" if self._layout.header else f"header=False, text=[{place}]"
        return FileProblemError(
            f"has {cell!r:.60} in column {column!r} on line {line:,}, {problem}; or keep the "
            f"column as it is written, with fst.table(..., {option})"
        )

    def _warns_of_spaces(self, place: int, cells: Sequence[str]) -> bool:
        for cell in cells if "\xa0" in "".join(cells) else ():
            if "\xa0" in cell and len(cell) <= _LABEL_CHARACTERS and not is_number_or_gap(cell):
                warn(
                    f"{self._path} has a no-break space in {cell!r}. It is kept, so that label or "
                    "key will not equal one with a plain space. Replace it, or say that it is "
                    f"meant with text=[{self.names[place]!r}]."
                )
                return True
        return False

    def count(self) -> int:
        return self._survey[0]

    def file_names(self, place: int) -> tuple[list[str], Sequence[int]]:
        cells = [(line, as_text(row[place])) for line, row in self._rows()]
        return [name for _, name in cells], [line for line, _ in cells]

    def batches(self, start: int, options: WriteOptions) -> ColumnBatches:
        count, tallies = self._survey
        rows = itertools.islice(self._rows(), start, count)
        for run in _runs(rows, batching.read_bytes(options)) if count else [[]]:
            batch = {n: tallies[n].convert(_cells(run, at)) for n, at in self._columns.items()}
            for name, places in self.gathered.items():
                # A file with just one number on each line gives scalars.
                if not self._layout.has_vectors or self._has_words or len(places) > 1:
                    batch[name] = batch[name].reshape(len(run), len(places))
            start += len(run)
            yield batch
        if start != count:
            raise FileProblemError("changed while it was read. Import it again")


def _gathering_vectors(options: TableOptions, has_words: bool) -> TableOptions:
    """Turn options that name `x` and `word` into those that gather a table's numbered columns."""
    words = ("word",) * has_words
    columns = options.columns or {name: name for name in ("x", *words)}
    gather = {name: "[0-9]*" for name, column in columns.items() if fold(column) == "x"}
    columns = {name: column for name, column in columns.items() if name not in gather}
    optional = (*gather, *words) if options.optional else ()
    return replace(options, gather=gather, columns=columns, text=words, optional=optional)


def _cells(run: list[Row], places: Sequence[int]) -> list[str]:
    first, stop = places[0], places[0] + len(places)
    if len(places) > 1 and places == list(range(first, stop)):
        return list(itertools.chain.from_iterable(row[first:stop] for _, row in run))
    return [row[place] for _, row in run for place in places]


def _runs(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    """Yield the rows in lists of about `size` bytes."""
    run, total = [], 0
    for row in rows:
        run.append(row)
        if (total := total + _CELL_BYTES * len(row[1]) + len("".join(row[1]))) >= size:
            yield run
            run, total = [], 0
    if run:
        yield run
