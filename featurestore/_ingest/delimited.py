"""The rows of a CSV or TSV file, as people and spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TextIO

from featurestore._base.arguments import listing
from featurestore._ingest.problems import FileProblemError

_SEPARATORS = ",\t;|"
# The header is looked for in this many lines.
_HEAD_LINES = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9](?:e[-+]?[0-9]+)?", re.IGNORECASE)

# The number of the line on which a row starts, and its cells.
Row = tuple[int, list[str]]


def fold(name: object) -> str:
    """Return what two spellings of a column's name have in common."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


@dataclass(frozen=True)
class Delimited:
    path: str
    encoding: str
    separator: str
    header_line: int
    # The header's cells, in which a column that has no name is "".
    header: list[str]

    @classmethod
    def open(cls, path: str, encoding: str, separator: str | None, wanted: Sequence[str]) -> Self:
        """`wanted` names columns that the header is known to have."""
        with _text(path, encoding) as file:
            lines = list(itertools.islice(file, _HEAD_LINES))
        if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
            separator, lines[0] = separator or hint[1], "\n"
        if any("\0" in line for line in lines):
            raise _not_text(encoding)
        tried = {own: _head(lines, own) for own in separator or _SEPARATORS}
        separator = max(tried, key=lambda own: _fitness(tried[own], wanted))
        if not tried[separator]:
            raise FileProblemError("is empty. A table needs a header that names its columns")
        line, header = _find_header(tried[separator], wanted)
        return cls(path, encoding, separator, line, header)

    def rows(self) -> Generator[Row, None, None]:
        """Yield the rows under the header, each as wide as it."""
        width = len(self.header)
        with _text(self.path, self.encoding) as file:
            lines = itertools.islice(file, self.header_line - 1, None)
            rows = _parse(lines, self.separator, self.header_line)
            for line, cells in itertools.islice(rows, 1, None):
                # Tables that were joined with cat repeat the header.
                if width > 1 and cells == self.header:
                    continue
                if any(cells[width:]):
                    raise FileProblemError(
                        f"has {_filled(cells)} cells on line {line:,}, but its header on line "
                        f"{self.header_line} has {width}. Put quotes around a cell that holds "
                        f"{self.separator!r}, or name the separator with separator="
                    )
                yield line, cells if len(cells) == width else (cells + [""] * width)[:width]


@contextlib.contextmanager
def _text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with open(path, encoding=encoding, newline="") as file:
            yield file
    except UnicodeError:
        raise _not_text(encoding) from None


def _not_text(encoding: str) -> FileProblemError:
    return FileProblemError(
        f"is not text in the encoding {encoding.removesuffix('-sig')}. Save it as CSV UTF-8, or "
        "name its encoding to fst.table: encoding='cp1252' for Excel's plain CSV in western "
        "languages, or encoding='utf-16' for its Unicode Text"
    )


def _parse(lines: Iterable[str], separator: str, first: int = 1) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    ended, latest = False, ""

    def watched() -> Iterator[str]:
        nonlocal ended, latest
        for text in lines:
            yield (latest := text)
        ended = True

    reader, line = csv.reader(watched(), delimiter=separator, skipinitialspace=True), first
    try:
        for cells in reader:
            # A row that took the end of the file to finish was inside quotes.
            if ended:
                raise csv.Error("a quote is never closed")
            stripped = [cell.strip() for cell in cells]
            # A table of one column has quotes in an empty cell, to tell it from an empty line.
            if any(stripped) or latest.strip() == '""':
                yield line, stripped
            line = first + reader.line_num
    except csv.Error as error:
        raise FileProblemError(
            f"cannot be read from line {line:,} on: {error}. It may be cut short; otherwise look "
            "for a stray quote there"
        ) from None


def _head(lines: Sequence[str], separator: str) -> list[Row]:
    rows: list[Row] = []
    with contextlib.suppress(FileProblemError):
        rows.extend(_parse(lines, separator))
    return rows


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


def _find_header(rows: Sequence[Row], wanted: Sequence[str]) -> Row:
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
        return above_line, above
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2 and so on.
    numeric = numbers and numbers != [str(n) for n in range(max(len(numbers), 2))]
    below = [own for _, own in rows[place + 1 :] if own != cells or len(cells) == 1]
    recurs = any(a and a == b for own in below for a, b in zip(cells, own, strict=False))
    if numeric or recurs:
        raise FileProblemError(
            f"seems to have no header: line {line} has {listing(cells, 4)}. Add a line that names "
            "the columns; or, if those are the names, list them in columns="
        )
    return line, cells
