"""The type of a column of text cells. Numbers are only those that lose nothing by being numbers."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from featurestore._base.rows import Array
from featurestore._sources.formats.text import MISSING, in_ascii
from featurestore._sources.problems import FileProblemError

_WORDS = {
    "": "empty",
    **dict.fromkeys(MISSING, "missing"),
    **{f"{sign}{word}": "infinite" for sign in ("", "+", "-") for word in ("inf", "infinity")},
    **dict.fromkeys(("true", "false"), "bool"),
}
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_EVIDENT = re.compile(r"'|,.*\.|\..*,")
_SPACES = " '"
# Excel's way to keep the zeros of 007.
_EXCEL_TEXT = re.compile(r'="(.*)"')


def _decimals(point: str, group: str | None) -> re.Pattern[str]:
    # No leading zeros: 007 is a name. So is 12e3456, which no float holds.
    whole = "0|[1-9][0-9]{0,18}" + (
        f"|[1-9][0-9]{{0,2}}([{group}{_SPACES}][0-9]{{3}}){{1,5}}" if group else ""
    )
    return re.compile(
        f"[-+]?(({whole})([{point}][0-9]*)?|[{point}][0-9]+)([eE][-+]?0?[12]?[0-9]{{1,2}}|[eE]-3[0-9]{{2}}|[eE]\\+30[0-8])?"
    )


_PLAIN = _decimals(".", None)
# By decimal mark, with or without marks between the thousands.
_STYLES = {".": _decimals(".", ","), ",": _decimals(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", f",{_SPACES}"),
    ",": str.maketrans(",", ".", f".{_SPACES}"),
}

# Cells on lines of their own, which are all short integers, or all numbers with this decimal mark.
_ALL_SHORT = re.compile(r"(?:[-+]?+(?:0|[1-9][0-9]{0,14}+)\n)*+")
_ALL_PLAIN = {
    mark: re.compile(
        rf"(?:[-+]?+(?:(?:0|[1-9][0-9]{{0,14}}+)(?:[{mark}][0-9]*+)?+|[{mark}][0-9]++)"
        r"(?:[eE][-+]?+[0-9]{1,2}+)?+\n)*+"
    )
    for mark in _STYLES
}

Convert = Callable[[Sequence[str]], Array]


class Marks(NamedTuple):
    """What a whole file, and its user, say of the decimal mark."""

    separator: str
    decimal: str | None
    # Whether the numbers of some column allow only a decimal comma.
    has_commas: bool


def as_text(cells: Sequence[str]) -> Array:
    found = (
        m[1] if cell[:1] == "=" and (m := _EXCEL_TEXT.fullmatch(cell)) else cell for cell in cells
    )
    return np.fromiter(found, object, len(cells))


class Evidence:
    """What a column's cells, seen one by one, allow its type to be."""

    def __init__(self, name: str, *, text: bool) -> None:
        self._name, self._text = name, text
        self._counts: collections.Counter[str] = collections.Counter()
        # The first cell of each kind, and its line.
        self._first: dict[str, tuple[str, int]] = {}
        # The decimal marks that every number allows, and those under which some is not whole.
        self._marks = set(_STYLES)
        self._fractional: set[str] = set()

    def see(self, cell: str, line: int) -> None:
        if not self._text:
            kind = self._kind(in_ascii(cell))
            self._counts[kind] += 1
            self._first.setdefault(kind, (cell, line))
            # This many words settle it, and the rest need not be looked at.
            self._text = kind == "word" and self._counts[kind] > max(self._fractions, 100)

    @property
    def _fractions(self) -> int:
        return self._counts["plain"] + self._counts["marked"] + self._counts["evident"]

    @property
    def has_decimal_commas(self) -> bool:
        return self._marks == {","} and "evident" in self._first and "word" not in self._first

    def _kind(self, cell: str) -> str:
        if _WHOLE.fullmatch(cell):
            if len(cell) < 16 or abs(int(cell)) <= 2**53:
                return "whole"
            return "long" if -(2**63) <= int(cell) < 2**63 else "word"
        if (kind := _WORDS.get(cell.lower())) is not None:
            return kind
        if not (marks := {mark for mark, style in _STYLES.items() if style.fullmatch(cell)}):
            return "word"
        if "e" in cell.lower() and math.isinf(float(cell.translate(_TO_PLAIN[min(marks)]))):
            return "word"
        self._marks &= marks
        self._fractional |= {mark for mark in marks if mark in cell or "e" in cell.lower()}
        if _PLAIN.fullmatch(cell):
            return "plain"
        # "3,7" and "3 120" may be lists of labels. "1,234.5" and "1'234" can only be numbers.
        return "evident" if _EVIDENT.search(cell) else "marked"

    def converter(self, file: Marks) -> Convert:
        kinds = set(self._first)
        if kinds == {"bool"}:
            return lambda cells: np.array([in_ascii(c).lower() == "true" for c in cells], bool)
        if "word" in kinds and not self._text and 2 * self._fractions >= self._counts.total():
            raise self._doubt("word", "among numbers. Correct it")
        if self._text or kinds & {"word", "bool"}:
            return as_text
        # Among whole numbers NA is one more label. Among fractions it is a gap.
        if not self._fractions and ("missing" in kinds or not kinds & {"whole", "long"}):
            return as_text
        mark = self._decimal_mark(file)
        table, whole = _TO_PLAIN[mark], self._is_whole(mark)
        if "long" in kinds and not whole:
            return as_text
        dtype = np.int64 if whole else np.float64
        return lambda cells: np.array([_number(cell, table, whole) for cell in cells], dtype)

    def _is_whole(self, mark: str) -> bool:
        gaps = self._first.keys() & {"empty", "missing", "infinite"}
        return mark not in self._fractional and not gaps

    def _decimal_mark(self, file: Marks) -> str:
        kinds, marks, (separator, decimal, has_commas) = self._first.keys(), self._marks, file
        if decimal in marks:
            return str(decimal)
        if decimal is None:
            # Spreadsheets separate cells with semicolons where the decimal mark is a comma.
            if len(marks) == 1 and (separator == ";" or "evident" in kinds):
                return next(iter(marks))
            plain = "marked" not in kinds and separator != ";" and not (has_commas and "," in marks)
            if "." in marks and (plain or not kinds & {"plain", "marked"}):
                return "."
        kind = next(kind for kind in ("marked", "plain", "evident") if kind in kinds)
        if decimal is not None or not marks:
            raise self._doubt(kind, "and no one decimal mark fits the column. Correct it")
        raise self._doubt(
            kind, "which can be read in two ways. Give fst.table decimal=',' or decimal='.'"
        )

    def _doubt(self, kind: str, problem: str) -> FileProblemError:
        cell, line = self._first[kind]
        return FileProblemError(
            f"has {cell!r:.60} in column {self._name!r} on line {line:,}, {problem}; or keep the "
            f"column as it is written, with text=[{self._name!r}]"
        )


class Features(Evidence):
    """The same for cells that are gathered into one column, and so must all be numbers."""

    def __init__(self, name: str) -> None:
        super().__init__(name, text=False)
        # Whether NumPy can convert every cell as it is, but for the decimal mark.
        self._plain = True

    def see_plain(self, cells: Sequence[str], line: int) -> bool:
        """See a whole row at once if it is plainly numbers, and return whether it was."""
        joined = "\n".join(cells) + "\n"
        if _ALL_SHORT.fullmatch(joined):
            self.see(cells[0], line)
            return True
        for mark in sorted(self._marks):
            if _ALL_PLAIN[mark].fullmatch(joined):
                # Once a cell allows just this mark, the others have nothing to add.
                for cell in cells:
                    self.see(cell, line)
                    if self._marks == self._fractional & self._marks == {mark}:
                        break
                return True
        return False

    def see_number(self, cell: str, line: int) -> bool:
        """See one cell, and return whether it is a number, a bool or a gap."""
        self.see(cell, line)
        self._plain = False
        return "word" not in self._first

    def converter(self, file: Marks) -> Convert:
        kinds = set(self._first)
        if kinds == {"bool"}:
            return super().converter(file)
        mark = self._decimal_mark(file)
        whole = bool(kinds) and self._is_whole(mark)
        if "long" in kinds and not whole:
            raise self._doubt("long", "which would be rounded among floats. Leave it out")
        dtype, table = np.int64 if whole else np.float64, _TO_PLAIN[mark]

        def convert(cells: Sequence[str]) -> Array:
            if self._plain:
                return np.array("\n".join(cells).translate(table).split(), dtype)
            return np.array([_number(cell, table, whole) for cell in cells], dtype)

        return convert

    def _doubt(self, kind: str, problem: str) -> FileProblemError:
        cell, line = self._first[kind]
        return FileProblemError(
            f"has {cell!r:.60} on line {line:,}, among the columns gathered as {self._name!r}, "
            + problem
        )


def _number(cell: str, table: dict[int, int | None], whole: bool) -> float:
    word = (cell := in_ascii(cell)).lower()
    if (kind := _WORDS.get(word)) in ("empty", "missing"):
        return np.nan
    return word == "true" if kind == "bool" else (int if whole else float)(cell.translate(table))
