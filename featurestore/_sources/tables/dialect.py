"""The lines of a text file, and how they are cut into cells."""

import collections
import contextlib
import functools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats import foreign
from featurestore._sources.formats.limits import MAX_LINE_CHARACTERS
from featurestore._sources.tables.base import TableOptions
from featurestore._sources.tables.cells import is_vector

# The number of the line on which a row starts, and its cells. A blank line has none.
Row = tuple[int, list[str]]

# Where several cut the rows alike, the first wins: cells have commas more often than tabs.
_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# What surrounds a table that was copied from Markdown.
_FENCE = re.compile(r"```\w*\s*")
# A spreadsheet's errors, such as #N/A and #DIV/0!, are cells.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
# Words may hold any other kind of space.
_FIELD = re.compile(r"[^ \t\r\n]+")
_IN_QUOTES = '(?:[^"]++|"")*+'


def read_lines(path: str, encoding: str) -> Generator[str, None, None]:
    """Yield a file's lines, with their ends as they are."""
    try:
        with open(path, encoding=encoding, newline="") as file:
            lines = iter(functools.partial(file.readline, MAX_LINE_CHARACTERS), "")
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise _not_text(path, encoding, f" (it has a NUL character on line {number:,})")
                if len(line) == MAX_LINE_CHARACTERS:
                    raise FileProblemError(
                        f"has a line that passes the limit of {MAX_LINE_CHARACTERS:,} characters. "
                        "Check that it is a table, with a row on each line"
                    )
                yield line
    except UnicodeError:
        raise _not_text(path, encoding) from None


def _not_text(path: str, encoding: str, detail: str = "") -> FileProblemError:
    with open(path, "rb") as file:
        return FileProblemError(
            foreign.advice(file.read(128))
            or f"is not text in the encoding {encoding.removesuffix('-sig')}{detail}. Save it as "
            "CSV UTF-8, or name its encoding to fst.table: encoding='cp1252' for Excel's plain CSV "
            "in western languages, or encoding='utf-16' for its Unicode Text"
        )


@dataclass(frozen=True)
class Dialect:
    """Spaces around a cell are dropped, and those inside its quotes are kept.

    The `csv` module does not say which cells were in quotes, so it cannot do that.
    """

    separator: str
    # Whether quotes enclose cells. If that is None they do, unless the file makes it doubtful.
    quoting: bool | None
    is_fenced: bool
    # The header's line or, if there is none, the first in which a row can be.
    first_line: int

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        numbered, quotes = enumerate(lines, 1), _Quotes(self)
        for number, line in numbered:
            if number < self.first_line or (self.is_fenced and _FENCE.fullmatch(line)):
                continue
            if '"' in line and self.quoting is not False:
                yield number, quotes.split(number, line, numbered)
            elif self.separator == " ":
                yield number, line.split() if line.isascii() else _FIELD.findall(line)
            else:
                cells = list(map(str.strip, line.split(self.separator)))
                yield number, [] if cells == [""] else cells


class _Quotes:
    """Cuts rows that have quotes, and refuses those whose quotes seem to be part of their text."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, mark = dialect, re.escape(dialect.separator)
        quoted = rf' *+("{_IN_QUOTES}")[^\S{mark}]*+{mark}'
        self._cells = re.compile(rf"{quoted}| *+([^{mark}]*+){mark}")
        self._unclosed = re.compile(
            rf'(?: *+(?:"{_IN_QUOTES}"|(?!"))[^{mark}]*+{mark})*+ *+"{_IN_QUOTES}'
        )
        # The first line with a quote inside a bare cell, and the first with a cell in quotes.
        self._bare = self._quoted = 0

    def split(self, number: int, line: str, rest: Iterator[tuple[int, str]]) -> list[str]:
        """Return the cells of the row that starts with a line, taking more from `rest`."""
        lines, size = [line], 0
        while self._unclosed.fullmatch(line):
            _, more = next(rest, (0, ""))
            if not more or (size := size + len(more)) > MAX_LINE_CHARACTERS:
                raise FileProblemError(
                    f"cannot be read from line {number:,} on: a quote is never closed. It may be "
                    "cut short. If quotes are part of the text, pass quoting=False to fst.table"
                )
            lines.append(more)
            line = f'"{more}'
        cells = self._cells.findall("".join(lines).rstrip(" \r\n") + self._dialect.separator)
        if self._dialect.quoting is None and (doubt := self._doubt(number, lines, cells)):
            raise FileProblemError(
                f"has {doubt}. If quotes are part of the text in this file, pass quoting=False to "
                "fst.table; if they enclose cells, pass quoting=True"
            )
        return [text[1:-1].replace('""', '"') if text else bare.strip() for text, bare in cells]

    def _doubt(self, number: int, lines: list[str], cells: list[tuple[str, str]]) -> str | None:
        separator = self._dialect.separator
        if any(bare[:1] == '"' for _, bare in cells):
            return f"text after a closing quote on line {number:,}"
        # Text has commas and semicolons, so files that those separate can hardly do without quotes.
        needs_quotes = separator in ",;"
        parts = [line.split(separator) for line in lines if line.strip()] if lines[1:] else []
        # In prose, a space follows a comma.
        is_prose = len(cells) == 1 or any(cell[:1] == " " for row in parts[1:] for cell in row[1:])
        if parts[1:] and {len(cells)} == set(map(len, parts)) and not (needs_quotes and is_prose):
            return (
                f"a quote on line {number:,} that closes on line {number + len(lines) - 1:,}, "
                "although each of those lines would be a whole row"
            )
        for text, bare in () if needs_quotes else cells:
            self._quoted = self._quoted or number * (len(text) > 2)
            self._bare = self._bare or number * ('"' in bare and not bare.startswith('="'))
        if self._bare and self._quoted:
            return (
                f"a quoted cell on line {self._quoted:,}, and a bare quote on line {self._bare:,}"
            )
        return None


def is_comment(cells: Sequence[str]) -> bool:
    return bool(cells and _COMMENT.match(cells[0]))


def find_dialect(head: list[str], options: TableOptions) -> tuple[Dialect, list[Row]]:
    """Return the dialect of a file with these first lines, and those of its rows that have values.

    The separator is the one that cuts the most rows alike. Where none cuts most of them, the file
    has vectors with spaces between their numbers, or else one column.
    """
    hint = _EXCEL_HINT.fullmatch("".join(head[:1]))
    dialect = Dialect("", options.quoting, any(map(_FENCE.fullmatch, head[:2])), 2 if hint else 1)

    @functools.cache
    def rows(separator: str, quoting: bool = options.quoting is not False) -> list[Row]:
        parsed: list[Row] = []
        # The head may end inside quotes.
        with contextlib.suppress(FileProblemError):
            parsed.extend(replace(dialect, separator=separator, quoting=quoting).rows(head))
        return [row for row in parsed if any(row[1])]

    def widths(separator: str) -> collections.Counter[int]:
        return collections.Counter(len(row) for _, row in rows(separator) if not is_comment(row))

    def share_alike(separator: str) -> float:
        counts = widths(separator)
        return max((n / counts.total() for width, n in counts.items() if width > 1), default=0)

    if not (separator := options.separator or (hint and hint[1])):
        headerless, text = options.header is False, "".join(head)
        default = "\t" if headerless or options.decimal == "," else ","
        possible = _SEPARATORS.replace(options.decimal or "", "") if headerless else _SEPARATORS
        separator = max(filter(text.__contains__, possible), key=share_alike, default=default)
        is_uncut = 2 * widths(separator)[1] >= widths(separator).total()
        # A tab may follow the word, where spaces separate its numbers.
        if is_uncut or (separator == "\t" and not any(is_vector(row) for _, row in rows("\t"))):
            spaced = [cells for _, cells in rows(" ", False) if not is_comment(cells)]
            vectors = [len(cells) > 1 and is_vector(cells) for cells in spaced]
            if not options.header and 2 * sum(vectors) > len(vectors) and vectors[0]:
                return replace(dialect, separator=" ", quoting=False), rows(" ", False)
            if is_uncut and (headerless or not share_alike(separator)):
                separator = default
    dialect = replace(dialect, separator=separator)
    if not rows(separator):
        # A quote that is never closed also leaves no rows, and has its own message.
        list(dialect.rows(head))
        raise FileProblemError("is empty. A table needs a header that names its columns")
    return dialect, rows(separator)
