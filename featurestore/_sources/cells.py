"""The type of a column of text cells. Numbers are only those that lose nothing by being numbers."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from featurestore._base.rows import Array
from featurestore._sources.problems import FileProblemError

_NOT_A_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_SPACES = " '\u2019\u00a0\u202f"
# Excel's way to keep the zeros of 007.
_EXCEL_TEXT = re.compile(r'="(.*)"')


def _decimals(point: str, group: str | None) -> re.Pattern[str]:
    # No leading zeros: 007 is a name.
    whole = "0|[1-9][0-9]*" + (
        f"|[1-9][0-9]{{0,2}}([{group}{_SPACES}][0-9]{{3}})+" if group else ""
    )
    return re.compile(f"[-+]?(({whole})([{point}][0-9]*)?|[{point}][0-9]+)([eE][-+]?[0-9]+)?")


_PLAIN = _decimals(".", None)
# By decimal mark, with or without marks between the thousands.
_STYLES = {".": _decimals(".", ","), ",": _decimals(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", f",{_SPACES}"),
    ",": str.maketrans(",", ".", f".{_SPACES}"),
}

Convert = Callable[[Sequence[str]], Array]


def as_text(cells: Sequence[str]) -> Array:
    found = (
        m[1] if cell[:1] == "=" and (m := _EXCEL_TEXT.fullmatch(cell)) else cell for cell in cells
    )
    return np.fromiter(found, object, len(cells))


class Evidence:
    """What a column's cells, seen one by one, allow its type to be."""

    def __init__(self, name: str, *, text: bool) -> None:
        self._name = name
        self._styles = set() if text else set(_STYLES)
        self._bools = not text
        self._whole = self._plain = True
        self._gaps = self._words = self._numbers = self._huge = False
        # The first cell that is more than digits, and its line.
        self._marked: tuple[str, int] | None = None

    def see(self, cell: str, line: int) -> None:
        if not (self._styles or self._bools):
            return
        lower = cell.lower()
        self._bools = self._bools and lower in ("true", "false")
        if lower in _NOT_A_NUMBER:
            self._gaps, self._words = True, self._words or bool(cell)
        elif _WHOLE.fullmatch(cell):
            self._numbers = True
            self._huge = self._huge or (
                len(cell) > 15 and (len(cell) > 20 or abs(int(cell)) > 2**53)
            )
            if len(cell) > 18 and (len(cell) > 20 or not -(2**63) <= int(cell) < 2**63):
                self._styles.clear()
        elif _INFINITE.fullmatch(cell):
            self._whole = False
        else:
            self._whole, self._numbers = False, True
            plain = bool(_PLAIN.fullmatch(cell))
            if self._marked is None or (self._plain and not plain):
                self._marked = cell, line
            self._plain = self._plain and plain
            self._styles = {mark for mark in self._styles if _STYLES[mark].fullmatch(cell)}

    def converter(self, separator: str, decimal: str | None) -> Convert:
        if self._bools and not self._gaps:
            return lambda cells: np.array([cell.lower() == "true" for cell in cells], bool)
        styles = self._styles & {decimal} if decimal else self._styles
        # Among whole numbers NA is one more label. Among fractions it is a gap.
        if not styles or not self._numbers or (self._whole and self._words):
            return as_text
        if self._whole and not self._gaps:
            return lambda cells: np.array(list(map(int, cells)), np.int64)
        if self._huge:
            return as_text
        table = _TO_PLAIN[decimal or self._decimal_mark(separator)]
        return lambda cells: np.array(
            [np.nan if c.lower() in _NOT_A_NUMBER else float(c.translate(table)) for c in cells]
        )

    def _decimal_mark(self, separator: str) -> str:
        # Spreadsheets separate cells with semicolons where the decimal mark is a comma.
        if separator == ";" and len(self._styles) == 1:
            return next(iter(self._styles))
        if self._marked is None or (self._plain and separator != ";"):
            return "."
        cell, line = self._marked
        raise FileProblemError(
            f"has {cell!r} in column {self._name!r} on line {line:,}, which can be read in more "
            "than one way. Give fst.table the decimal mark, as decimal=',' or decimal='.'; or keep "
            f"the column as it is written, with text=[{self._name!r}]"
        )
