"""The type of a column of text cells. It is numeric only if that loses nothing."""

import collections
import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._write.values import as_ragged

_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none")
_KINDS = {
    "": "empty",
    **dict.fromkeys(_MISSING, "missing"),
    **{f"{sign}{word}": "infinite" for sign in ("", "+", "-") for word in ("inf", "infinity")},
    **dict.fromkeys(("true", "false"), "bool"),
}
_RESPELLED = dict.fromkeys(("", *_MISSING), "nan") | {"true": "1", "false": "0"}
GAPS = frozenset({"empty", "missing", "infinite"})
# A "long" integer is one that a float may not hold, and a "doubtful" number has other marks than
# the file's. "padded" is 007, "huge" is beyond int64, and any other cell is a "word".
NUMBERS = frozenset({"whole", "long", "fraction", "doubtful"})
_PROBLEMS = {
    "doubtful": "which can be read in two ways, or does not fit the file's decimal mark. Give "
    "fst.table decimal=',' or decimal='.'",
    "cut": "a list that was cut short with ... as it was printed. Save the table as Parquet, or "
    "call tolist() on each array first",
    "huge": "which is too large for int64. Correct it",
    "long": "which would be rounded among floats. Correct it",
}
# Full-width forms, the minus sign, and the marks that typesetting puts between thousands.
_TYPOGRAPHY = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u2212\u2019\u00a0\u202f", "-'''"
)
# Excel's way to keep the zeros of 007.
_EXCEL_TEXT = re.compile(r'="(.*)"')
# What NumPy and torch print around values, as in np.float32(1) or array([1], dtype=int8).
_WRAPPERS = re.compile(r"\b(?:array|tensor|np\.\w+)\(|,\s*\w+=(?:\([^)]*\)|[^,)]*)|\)")


class Notation:
    """The one grammar of numbers, given the decimal mark and the marks between thousands."""

    def __init__(self, point: str, groups: str = "'") -> None:
        fraction = f"[{point}]" if point else "(?!)"

        def number(whole: str, exponent: int) -> str:
            digits = f"(?:{whole})(?:{fraction}[0-9]*+)?+|{fraction}[0-9]++"
            return f"[-+]?+(?:{digits})(?:[eE][-+]?+[0-9]{{1,{exponent}}}+)?+"

        grouped = f"[1-9][0-9]{{0,2}}+(?:[{groups}][0-9]{{3}})++|[0-9]++"
        self.matches = re.compile(number(grouped, 3)).fullmatch
        # Runs of cells that need no closer look, each ended by a NUL, which no cell has.
        short = "0|[1-9][0-9]{0,14}+"
        self._runs = {
            "whole": re.compile(f"(?:[-+]?+(?:{short})\0)*+"),
            "fraction": re.compile(f"(?:{number(short, 2)}\0)*+"),
        }
        self._point, self._to_python = point, str.maketrans(point, "." * len(point), groups)

    def kind(self, cell: str, *, padding: bool = False) -> str:
        """With `padding`, 007 is a number."""
        cell = _in_ascii(cell).strip(" ")
        if kind := _KINDS.get(cell.lower()):
            return kind
        if not self.matches(cell):
            return "doubtful" if is_number(cell) else "word"
        digits = (cell := cell.translate(self._to_python)).lstrip("+-")
        if math.isinf(float(cell)):
            return "word"
        if digits[0] == "0" and digits[1:2].isdigit() and not padding:
            return "padded"
        if not digits.isdigit():
            return "fraction"
        size = int(digits.lstrip("0") or "0")
        return "whole" if size <= 2**53 else "long" if size < 2**63 + (cell[0] == "-") else "huge"

    def common_kind(self, cells: Sequence[str]) -> str | None:
        """Return the kind of cells that are all plain numbers, quickly."""
        joined = "\0".join(cells) + "\0"
        return next((kind for kind, run in self._runs.items() if run.fullmatch(joined)), None)

    def parse(self, cells: Sequence[str], dtype: type) -> Array:
        """Convert cells that are known to be numbers, bools or gaps."""
        if dtype is not bool and self._point != ",":
            with contextlib.suppress(ValueError):
                return np.array(cells, dtype)
        plain = _in_ascii("\0".join(cells)).translate(self._to_python).lower().split("\0")
        respelled = [_RESPELLED.get(cell.strip(), cell) for cell in plain[: len(cells)]]
        return np.array(respelled, np.int8 if dtype is bool else dtype).astype(dtype)


_PLAIN = Notation(".")
_GROUPED = {".": Notation(".", ",' "), ",": Notation(",", ".' ")}


def _in_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    cell = _in_ascii(cell)
    return bool(_GROUPED["."].matches(cell) or _GROUPED[","].matches(cell))


def is_number_or_gap(cell: str) -> bool:
    return is_number(cell) or _KINDS.get(cell.lower()) in GAPS


def is_vector(cells: Sequence[str]) -> bool:
    """Whether a row is numbers, with or without a word before them. Its ends stand for the rest."""
    values = (cells[1:] or cells) if len(cells) < 16 else [*cells[1:8], *cells[-8:]]
    return bool(_PLAIN.common_kind(values)) or all(map(is_number_or_gap, values))


def find_notation(cells: Sequence[str], separator: str, decimal: str | None) -> Notation:
    """Return a file's notation, from its first cells. It reads no number that is in doubt."""
    if decimal:
        return _GROUPED[decimal]
    if separator != ";" and "," not in "".join(cells):
        return _PLAIN
    point, comma = _GROUPED["."].matches, _GROUPED[","].matches
    marked = (_in_ascii(cell) for cell in cells if "," in cell or "." in cell)
    telling = {cell for cell in marked if bool(point(cell)) != bool(comma(cell))}
    marks = {"." if point(cell) else "," for cell in telling}
    # "3,7" and "3,120" may be lists of labels, but "1,234.5" can only be a number.
    if len(marks) == 1 and any("," in cell and "." in cell for cell in telling):
        return _GROUPED[marks.pop()]
    # Spreadsheets separate cells with semicolons where the decimal mark is a comma.
    return Notation(marks.pop() if len(marks) == 1 else "") if separator == ";" else _PLAIN


class Tally:
    """The kinds of a column's cells, and the type that follows.

    `features` must all be numbers. With `floats`, so are whole numbers, if none would be rounded.
    """

    def __init__(
        self,
        notation: Notation,
        *,
        text: bool = False,
        features: bool = False,
        floats: bool = False,
    ) -> None:
        self._notation, self._text, self._features, self._floats = notation, text, features, floats
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, str] = {}
        # The kinds of the numbers inside cells that are lists.
        self._items: set[str] = set()

    def see(self, cells: Sequence[str]) -> None:
        if self._text or not cells:
            return
        if kind := self._notation.common_kind(cells):
            self._counts[kind] += len(cells)
            self._examples.setdefault(kind, cells[0])
            return
        for cell, count in collections.Counter(cells).items():
            kind = self._notation.kind(cell, padding=self._features)
            if kind == "word" and not self._features:
                kind = self._list_kind(cell)
            self._counts[kind] += count
            self._examples.setdefault(kind, cell)
        # This many words settle it, and the rest need not be looked at.
        self._text = not self._features and self._counts["word"] > max(self._measured(), 100)

    def _list_kind(self, cell: str) -> str:
        if (array := _list_items(cell)) is None:
            return "word"
        items = [item for item in array.ravel().tolist() if item != "..."]
        kinds = {kind} if (kind := _PLAIN.common_kind(items)) else set(map(_PLAIN.kind, items))
        if kinds - {"whole", "long", "fraction", "missing", "infinite", "bool"}:
            return "word"
        self._items |= kinds
        return "cut" if "..." in cell else "list"

    def _measured(self) -> int:
        """Return the number of cells that would hardly be labels."""
        return sum(self._counts[kind] for kind in ("fraction", "doubtful", "list", "cut"))

    def _strays(self) -> set[str]:
        """Return the kinds that do not belong among the column's numbers, bools or lists."""
        kinds = set(self._counts)
        if self._items:
            return kinds - {"list", "cut", "empty"}
        allows_bools = self._features or kinds.isdisjoint(NUMBERS)
        return kinds - NUMBERS - GAPS - ({"bool"} if allows_bools else set())

    def _dtype(self) -> type:
        """Return the type of the cells or, if they are lists, of their items."""
        kinds = self._items or set(self._counts)
        is_float = not kinds.isdisjoint(("fraction", *GAPS))
        is_blank = not self._items and kinds <= {"list", "cut", *GAPS}
        are_labels = self._strays() and 2 * self._measured() < self._counts.total()
        is_rounded = is_float and "long" in kinds
        if not self._features and (self._text or is_blank or are_labels or is_rounded):
            return str
        if kinds == {"bool"}:
            return bool
        is_float = is_float or not kinds or (self._floats and "long" not in kinds)
        return np.float64 if is_float else np.int64

    def problem(self) -> tuple[str, str] | None:
        """Return a cell that keeps the column from having its type, and the reason."""
        dtype, strays = self._dtype(), self._strays()
        for kind, cell in self._examples.items() if dtype is not str else ():
            if kind in strays and kind not in _PROBLEMS:
                return cell, f"among {'lists of ' * bool(self._items)}numbers. Correct it"
            if kind in _PROBLEMS and (kind != "long" or dtype is np.float64 or kind in strays):
                return cell, _PROBLEMS[kind]
        return None

    def convert(self, cells: Sequence[str]) -> Any:
        if (dtype := self._dtype()) is str:
            return np.fromiter(map(as_text, cells), object, len(cells))
        if not self._items:
            return self._notation.parse(cells, dtype)
        arrays: list[Any] = [_list_items(cell or "[]") for cell in cells]
        return as_ragged([_PLAIN.parse(a.ravel().tolist(), dtype).reshape(a.shape) for a in arrays])


def as_text(cell: str) -> str:
    return match[1] if cell[:1] == "=" and (match := _EXCEL_TEXT.fullmatch(cell)) else cell


def _list_items(cell: str) -> Array | None:
    """Return the items, as text, of a list, tuple, array or tensor that Python has printed."""
    if cell[:1] == "(" and cell[-1] == ")" and ", " in cell:
        cell = f"[{cell[1:-1]}]"
    if not cell.startswith(("[", "array([", "tensor([")):
        return None
    try:
        return np.array(_split_list(_WRAPPERS.sub("", cell) if "(" in cell else cell), str)
    except (ValueError, RecursionError):
        return None


def _split_list(text: str) -> list[Any]:
    if (text[:1], text[-1:]) != ("[", "]"):
        raise ValueError(text)
    inner = text[1:-1].strip()
    if not (depth := len(inner) - len(inner.lstrip("["))):
        return re.split(r"\s*,\s*|\s+", inner) if inner else []
    # NumPy puts ... in the place of the rows that it leaves out.
    rows = re.split(rf"(?<=\]{{{depth}}})[\s,]*+(?:\.\.\.[\s,]*+)?(?=\[)", inner)
    return list(map(_split_list, rows))
