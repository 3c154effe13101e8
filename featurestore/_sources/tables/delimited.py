"""The rows of a CSV or TSV file, as people and spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._sources.formats import text
from featurestore._sources.formats.limits import MAX_LINE_CHARACTERS
from featurestore._sources.formats.text import Row
from featurestore._sources.problems import FileProblemError
from featurestore._sources.tables import headers
from featurestore._sources.tables.base import TableOptions

_SEPARATORS = ",\t;|"
# With no header to tell, several may cut the rows alike. Cells have commas more often than tabs.
_HEADERLESS_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Delimited:
    path: str
    encoding: str
    separator: str
    # Whether quotes enclose cells. If that is None they do, unless the file makes it doubtful.
    quoting: bool | None
    # The header's line or, if there is none, the first in which a row can be.
    first_line: int
    has_header: bool
    # The header's cells, in which a column that has no name is "".
    header: list[str]
    # Whether a line that equals the header is a row. Otherwise tables were joined there.
    keeps_repeats: bool
    # Whether every column may have empty cells.
    gaps: bool = False

    @classmethod
    def open(cls, path: str, lines: list[str], options: TableOptions) -> Self:
        """`lines` are the file's first."""
        separator, wanted, quoting = options.separator, options.wanted(), options.quoting
        if hint := _EXCEL_HINT.fullmatch("".join(lines[:1])):
            separator, lines = separator or hint[1], ["\n", *lines[1:]]
        # Above a header, a fence on the first line is a title like any other.
        kept = [] if options.header is False else lines[:1]
        lines = kept + ["\n" if text.FENCE.fullmatch(own) else own for own in lines[len(kept) :]]

        def head(separator: str) -> list[Row]:
            rows: list[Row] = []
            with contextlib.suppress(FileProblemError):
                parsed = _parse(lines, separator, quoting is not False)
                rows.extend(row for row in parsed if any(row[1]) or row[1] == [""])
            return rows

        guessed = separator is None
        possible = _SEPARATORS
        if options.header is False:
            possible = _HEADERLESS_SEPARATORS.replace(options.decimal or "", "")
        separator = max(separator or possible, key=lambda own: headers.fitness(head(own), options))
        if not (rows := head(separator)):
            raise FileProblemError("is empty. A table needs a header that names its columns")
        if options.header is False:
            names, line = headers.numbered(rows, options), 2 if hint else 1
            return cls(path, options.encoding, separator, quoting, line, False, names, True)
        line, header = headers.find_header(rows, options)
        (top, title), below = rows[0], [cells for own, cells in rows if own > line]
        like_a_name = top == line - 1 and len(title) == 1 and title[0].isidentifier()
        if like_a_name and guessed and separator != "," and not (options.header or wanted):
            warn(
                f"{path} is read as a title, {title[0]!r:.40}, above the columns "
                f"{listing(header, 4)}. If it has just the one column, pass separator=',' to "
                f"fst.table; if not, separator={separator!r}."
            )
        if not (options.header or options.gather or wanted):
            headers.warn_of_a_lost_row(path, header, below)
        is_row = headers.could_be_a_row(header, below)
        return cls(path, options.encoding, separator, quoting, line, True, header, is_row)

    def empty_lines(self) -> text.EmptyLines:
        return text.EmptyLines(len(self.header), gaps=self.gaps)

    def rows(
        self, empty: text.EmptyLines | None = None, repeated: Callable[[int], object] = bool
    ) -> Generator[Row, None, None]:
        """Yield the rows under the header, each as wide as it. The arguments see other lines."""
        width, empty = len(self.header), empty or self.empty_lines()
        check = _QuoteCheck(self) if self.quoting is None else None
        with text.lines(self.path, self.encoding) as every:
            lines = itertools.islice(every, self.first_line - 1, None)
            rows = _parse(lines, self.separator, self.quoting is not False, self.first_line, check)
            for line, cells in empty.filter(itertools.islice(rows, self.has_header, None)):
                if cells == self.header and not self.keeps_repeats:
                    repeated(line)
                    continue
                if len(cells) == 1 < width and text.FENCE.fullmatch(cells[0]):
                    continue
                if any(cells[width:]):
                    raise self._too_wide(line, cells)
                yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    def _too_wide(self, line: int, cells: list[str]) -> FileProblemError:
        width, advice = len(self.header), f"Put quotes around a cell that holds {self.separator!r}"
        if self.quoting is False:
            advice = "Leave out quoting=False"
        if not self.has_header and width == 1:
            advice = f"If that is a title, remove it. {advice}"
        above = f"its header on line {self.first_line}" if self.has_header else "its first row"
        names = (
            f". If each line starts with its row's name, as R's write.table saves, start the "
            f"header with {self.separator!r}"
        ) * (self.has_header and line == self.first_line + 1 and len(cells) == width + 1)
        return FileProblemError(
            f"has {headers.filled(cells)} cells on line {line:,}, but {above} has {width}. "
            f"{advice}, or name the separator with separator={names}"
        )

    def check_quotes(self) -> None:
        """Refuse now a file whose quotes may be text."""
        if self.quoting is None:
            with text.lines(self.path, self.encoding) as lines:
                if any('"' in line for line in lines):
                    collections.deque(self.rows(), 0)


_QUOTES_AS_TEXT = "If quotes are part of the text in this file, pass quoting=False to fst.table"


class _QuoteCheck:
    """Refuses rows whose quotes seem to be part of their text, as in sentences saved unquoted."""

    def __init__(self, file: Delimited) -> None:
        self._file, mark = file, re.escape(file.separator)
        cell = rf' *+(?:"(?:[^"]|"")*+"[^\S{mark}]*+|[^"{mark}][^{mark}]*+|)'
        self._sound = re.compile(rf"{cell}(?:{mark}{cell})*+")
        # Text has commas and semicolons, so files that those separate can hardly do without quotes.
        self._needs_quotes = file.separator in ",;" and file.path.lower().endswith(
            ".csv" if len(file.header) == 1 else ""
        )
        # The first line with a quote inside a bare cell, and the first with needless quotes.
        self._bare = self._needless = 0

    def __call__(self, line: int, lines: list[str]) -> None:
        """Check the lines of one row that has a quote."""
        separator, width = self._file.separator, len(self._file.header)
        if not self._sound.fullmatch("".join(lines)):
            raise self._doubt(f"text after a closing quote on line {line:,}")
        split = [own.split(separator) for own in lines if own.strip()]
        if all(len(cells) == width for cells in split) and len(split) > 1:
            # In prose, a space follows a comma.
            prose = width == 1 or any(own[:1] == " " for cells in split[1:] for own in cells[1:])
            if not (self._needs_quotes and prose):
                raise self._doubt(
                    f"a quote on line {line:,} that closes on line {line + len(lines) - 1:,}, "
                    "although each of those lines would be a whole row"
                )
        elif not self._needs_quotes and len(split) == 1 and len(split[0]) == width:
            for cell in (cell.strip() for cell in split[0] if '"' in cell):
                if not cell.startswith(('"', '="')):
                    self._bare = self._bare or line
                elif cell.startswith('"') and cell != '""':
                    self._needless = self._needless or line
            if self._bare and self._needless:
                raise self._doubt(
                    f"a cell in quotes on line {self._needless:,}, and a quote as plain text on "
                    f"line {self._bare:,}"
                )

    def _doubt(self, found: str) -> FileProblemError:
        return FileProblemError(
            f"has {found}. {_QUOTES_AS_TEXT}; if they enclose cells, pass quoting=True"
        )


def _parse(
    lines: Iterable[str],
    separator: str,
    quoting: bool,
    first: int = 1,
    check: Callable[[int, list[str]], None] | None = None,
) -> Iterator[Row]:
    """Yield every row. `check` is given the lines of each that has a quote."""
    ended, held = False, list[str]()

    def watched() -> Iterator[str]:
        nonlocal ended
        for own in lines:
            held.append(own)
            yield own
        ended = True

    # The limit is the process's, and by default too low for a document in a cell.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    style: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True, quoting=style)
    line = first
    try:
        for cells in reader:
            # A row that took the end of the file to finish was inside quotes.
            if ended:
                raise csv.Error("a quote is never closed")
            if check is not None and '"' in held[0]:
                check(line, held)
            stripped = [cell.strip() for cell in cells]
            yield line, [] if stripped == [""] and held[-1].strip() != '""' else stripped
            line = first + reader.line_num
            held.clear()
    except csv.Error as error:
        raise FileProblemError(
            f"cannot be read from line {line:,} on: {error}. It may be cut short; otherwise look "
            f"for a stray quote there. {_QUOTES_AS_TEXT}"
        ) from None
