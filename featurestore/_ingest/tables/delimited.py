"""The rows of a CSV or TSV file, as people and spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._ingest.formats import text
from featurestore._ingest.formats.limits import MAX_LINE_CHARACTERS
from featurestore._ingest.formats.text import Row
from featurestore._ingest.problems import FileProblemError
from featurestore._ingest.tables.base import TableOptions, fold

_SEPARATORS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9](?:e[-+]?[0-9]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Delimited:
    path: str
    encoding: str
    separator: str
    # Whether quotes enclose cells. If that is None they do, unless the file makes it doubtful.
    quoting: bool | None
    header_line: int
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
        if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
            separator, lines = separator or hint[1], ["\n", *lines[1:]]
        lines = [*lines[:1], *("\n" if text.FENCE.fullmatch(own) else own for own in lines[1:])]

        def head(separator: str) -> list[Row]:
            rows: list[Row] = []
            with contextlib.suppress(FileProblemError):
                parsed = _parse(lines, separator, quoting is not False)
                rows.extend(row for row in parsed if any(row[1]) or row[1] == [""])
            return rows

        guessed = separator is None
        separator = max(separator or _SEPARATORS, key=lambda own: _fitness(head(own), wanted))
        if not (rows := head(separator)):
            raise FileProblemError("is empty. A table needs a header that names its columns")
        line, header = _find_header(rows, wanted, options)
        (top, title), below = rows[0], [cells for own, cells in rows if own > line]
        like_a_name = top == line - 1 and len(title) == 1 and title[0].isidentifier()
        if like_a_name and guessed and separator != "," and not (options.header or wanted):
            warn(
                f"{path} is read as a title, {title[0]!r:.40}, above the columns "
                f"{listing(header, 4)}. If it has just the one column, pass separator=',' to "
                f"fst.table; if not, separator={separator!r}."
            )
        is_row = _could_be_a_row(header, below)
        return cls(path, options.encoding, separator, quoting, line, header, is_row)

    def empty_lines(self) -> text.EmptyLines:
        return text.EmptyLines(len(self.header), gaps=self.gaps)

    def rows(
        self, empty: text.EmptyLines | None = None, repeated: Callable[[int], object] = bool
    ) -> Generator[Row, None, None]:
        """Yield the rows under the header, each as wide as it. The arguments see other lines."""
        width, empty = len(self.header), empty or self.empty_lines()
        check = _QuoteCheck(self) if self.quoting is None else None
        with text.lines(self.path, self.encoding) as every:
            lines = itertools.islice(every, self.header_line - 1, None)
            rows = _parse(lines, self.separator, self.quoting is not False, self.header_line, check)
            for line, cells in empty.filter(itertools.islice(rows, 1, None)):
                if cells == self.header and not self.keeps_repeats:
                    repeated(line)
                    continue
                if len(cells) == 1 < width and text.FENCE.fullmatch(cells[0]):
                    continue
                if any(cells[width:]):
                    quote = f"Put quotes around a cell that holds {self.separator!r}"
                    names = (
                        f". If each line starts with its row's name, as R's write.table saves, "
                        f"start the header with {self.separator!r}"
                    ) * (line == self.header_line + 1 and len(cells) == width + 1)
                    raise FileProblemError(
                        f"has {_filled(cells)} cells on line {line:,}, but its header on line "
                        f"{self.header_line} has {width}. "
                        f"{'Leave out quoting=False' if self.quoting is False else quote}, or name "
                        f"the separator with separator={names}"
                    )
                yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    def is_corrected(self) -> bool:
        """Whether the first release left out some of the rows."""
        released = replace(self, keeps_repeats=len(self.header) == 1, gaps=False)
        return (
            released != self and len({sum(1 for _ in own.rows()) for own in (released, self)}) > 1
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


def _filled(cells: Sequence[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


def _names_all(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    return bool(wanted) and set(map(fold, wanted)) <= set(map(fold, cells))


def _fitness(rows: Sequence[Row], wanted: Sequence[str]) -> tuple[bool, int, int]:
    """The right separator finds the wanted names, and cuts the most rows alike."""
    widths = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
    width, alike = widths.most_common(1)[0] if widths else (1, 0)
    return any(_names_all(cells, wanted) for _, cells in rows), alike, width


def _could_be_a_row(header: list[str], below: Sequence[list[str]]) -> bool:
    """Whether a row is likely to equal the names, as it is under 0 and 1 in one-hot labels."""
    others = [cells for cells in below if cells != header]
    if len(header) == 1 or not others:
        return len(header) == 1 or all(map(_NUMBER.fullmatch, header))
    if header[0] and sorted(header) in map(sorted, others):
        return True
    columns = zip(header, *others, strict=False)
    are_few = 2 * len(set(map(tuple, others))) <= len(others)
    return are_few and all(name in values for name, *values in columns)


def _find_header(rows: Sequence[Row], wanted: Sequence[str], options: TableOptions) -> Row:
    """The header is the first row that is as wide as the table. Any above it are titles."""
    for line, cells in rows:
        if _names_all(cells, wanted):
            return line, cells
    width = collections.Counter(_filled(cells) for _, cells in rows).most_common(1)[0][0]
    place = next(i for i, (_, cells) in enumerate(rows) if _filled(cells) >= width)
    line, cells = rows[place]
    # A row of several cells right above may be the header, with too few names.
    above_line, above = rows[max(place - 1, 0)]
    adjacent = above_line == line - 1 and _filled(above) > 1 and not above[0].startswith("#")
    if adjacent and any(map(_NUMBER.fullmatch, cells)):
        if not all(map(_NUMBER.fullmatch, filter(None, above))):
            return above_line, above
        line, cells, place, adjacent = above_line, above, place - 1, False
    if options.header:
        return line, cells
    # As R saves rows that have names. Numbers below would show that this row is the header.
    wordy = not any(_NUMBER.fullmatch(cell) for _, own in rows[place:] for cell in own)
    if adjacent and wordy and len(above) == _filled(above) == width - 1:
        raise FileProblemError(
            f"has {width - 1} cells on line {above_line}, and {width} on the lines below. If that "
            "line is the header, give the first column a name too. If it is a title, pass "
            "header=True to fst.table"
        )
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2 and so on.
    numeric = numbers and numbers != [str(n) for n in range(max(len(numbers), 2))]
    below = [own for _, own in rows[place + 1 :]]
    if not _could_be_a_row(cells, below):
        below = [own for own in below if own != cells]
    # Features that are named by their numbers may well have those numbers as values.
    names = ["" if options.gather and _NUMBER.fullmatch(cell) else cell for cell in cells]
    recurs = any(a and a == b for own in below for a, b in zip(names, own, strict=False))
    if not numeric and not recurs:
        return line, cells
    words = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
    if words and below and all(_NUMBER.fullmatch(cell) for own in below for cell in own if cell):
        otherwise = f". If it is a row of numbers like those below, correct {words[0]!r:.40}"
    else:
        otherwise = "; or header=False for a vector on each line" * (words in ([], cells[:1]))
    raise FileProblemError(
        f"seems to have no header: line {line} has {listing(cells, 4)}. Add a line that names the "
        f"columns; or, if those are the names, pass header=True to fst.table{otherwise}"
    )
