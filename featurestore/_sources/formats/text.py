"""The lines of a text file, and the ways in which people spell what is on them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._sources.formats.limits import MAX_LINE_CHARACTERS
from featurestore._sources.problems import FileProblemError

DEFAULT_ENCODING = "utf-8-sig"
# A file's layout is found from this many lines, or from fewer if they are long.
_HEAD_LINES, _LEAST_HEAD_LINES, _HEAD_CHARACTERS = 200, 8, 1 << 20
MISSING = ("na", "n/a", "#n/a", "nan", "null", "none")
# What surrounds a table that was copied from Markdown.
FENCE = re.compile(r"```\w*\s*")
# Full-width forms, the minus sign, and the marks that typesetting puts between thousands.
_TYPOGRAPHY = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u2212\u2019\u00a0\u202f", "-'''"
)

# The number of the line on which a row starts, and its cells.
Row = tuple[int, list[str]]


def in_ascii(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(_TYPOGRAPHY)


@contextlib.contextmanager
def lines(path: str, encoding: str) -> Iterator[Iterator[str]]:
    """Yield a file's lines, with their ends as they are."""
    try:
        with open(path, encoding=encoding, newline="") as file:
            yield map(_checked, iter(functools.partial(file.readline, MAX_LINE_CHARACTERS), ""))
    except UnicodeError:
        raise _not_text(encoding) from None


def _checked(line: str) -> str:
    if len(line) == MAX_LINE_CHARACTERS:
        raise FileProblemError(
            f"has a line that passes the limit of {MAX_LINE_CHARACTERS:,} characters. Check that "
            "it is a table, with a row on each line"
        )
    return line


def head(path: str, encoding: str) -> list[str]:
    """Return the first lines of a file."""
    found, size, long = list[str](), 0, 0
    with lines(path, encoding) as every:
        for line in itertools.islice(every, _HEAD_LINES):
            if "\0" in line:
                # In UTF-16 about every other byte is one.
                if line.count("\0") * 8 > len(line):
                    raise _not_text(encoding)
                raise FileProblemError(
                    f"has a NUL character on line {len(found) + 1:,}, so it is not text, or is "
                    "damaged there. Remove it, or save the file again as CSV UTF-8"
                )
            found.append(line)
            size, long = size + len(line), long + (len(line) > 1000)
            if size > _HEAD_CHARACTERS and long >= _LEAST_HEAD_LINES:
                break
    return found


class EmptyLines:
    """Tells lines whose `width` cells are all empty from rows of gaps, in one pass over a file.

    They are rows if `gaps` allows it in every column, except at the end, where spreadsheets leave
    such lines. A blank line has no cells, and is never a row.
    """

    def __init__(self, width: int, *, gaps: bool) -> None:
        self._width, self._gaps = width, gaps
        # The first such line that was left out before a row, and the first since the last row.
        self._inner = self._last = 0

    def filter(self, rows: Iterable[Row]) -> Iterator[Row]:
        held = 0
        for line, cells in rows:
            # A table of one column has quotes in an empty cell, to tell it from a blank line.
            if any(cells) or cells == [""]:
                if self._gaps and self._width > 1:
                    yield from ((self._last, [""] * self._width) for _ in range(held))
                else:
                    self._inner = self._inner or self._last
                held = self._last = 0
                yield line, cells
            elif max(len(cells), 1) >= self._width:
                held, self._last = held + 1, self._last or line

    def warn(self, path: str, columns: Sequence[str], *, has_text: bool) -> None:
        """With no text to name the rows, only their order ties them to other data."""
        if line := (self._inner or self._last) if self._gaps else self._inner * (not has_text):
            advice = "write nan in them" if self._width > 1 else 'write "" on each'
            if not self._gaps:
                allow = f"give fst.table optional=[{listing(columns, 4)}]"
                advice = allow if self._width > 1 else f"{advice}, and {allow}"
            warn(
                f"{path} has only empty cells on line {line:,}. Such lines are left out. If they "
                f"are rows of gaps, {advice}."
            )


def _not_text(encoding: str) -> FileProblemError:
    return FileProblemError(
        f"is not text in the encoding {encoding.removesuffix('-sig')}. Save it as CSV UTF-8, or "
        "name its encoding to fst.table: encoding='cp1252' for Excel's plain CSV in western "
        "languages, or encoding='utf-16' for its Unicode Text"
    )
