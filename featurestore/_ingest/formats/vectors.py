"""Text with a vector on each line and no header: from GloVe, word2vec or `numpy.savetxt`."""

import collections
import itertools
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._errors import warn
from featurestore._ingest.formats import text
from featurestore._ingest.formats.lazy import STRING_BYTES, Lazy, Streamed
from featurestore._ingest.problems import FileProblemError, damaged

_ONE = r"[-+]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+|(?i:nan|inf(?:inity)?))"
_NUMBER = re.compile(_ONE)
_NUMBERS = re.compile(rf"{_ONE}(?:\n{_ONE})*+")
_NOT_WHOLE = re.compile(r"[.eEnN]")
# An integer that a float may not hold.
_LONG = re.compile(r"^[-+]?[0-9]{16,}$", re.MULTILINE)
# word2vec's first line: the number of words, and of values for each.
_COUNTS = re.compile(r"\s*([0-9]+)[ \t]+([0-9]+)\s*")
# Words may hold any other kind of space.
_FIELD = re.compile(r"[^ \t\r\n]+")
_QUOTED = re.compile(r'^"(.*)"$')
_SPACES = " "
# What a line with no values is made of.
_EMPTY = ",;\t \r\n"
# Files of these names are tables unless they prove otherwise.
_TABLES = (".csv", ".tsv", ".tab")


@dataclass(frozen=True)
class Form:
    """How a file's lines are laid out."""

    separator: str
    words: bool
    # The numbers on a line.
    width: int
    # The rows that the first line promises.
    count: int | None = None
    # The lines above the first row that are not empty: that count, or titles.
    above: int = 0
    # The cells at the start of a line that are empty in every row.
    margin: int = 0
    # Whether an empty cell is NaN.
    gaps: bool = False


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    if (form := find_form(path, text.head(path, text.DEFAULT_ENCODING))) is None:
        raise FileProblemError(
            "is text, but does not have a vector on each line. If it is a table with a header, "
            "pass it to fst.table, one file at a time"
        )
    yield columns(path, text.DEFAULT_ENCODING, form)


def _fields(line: str, separator: str) -> list[str]:
    if separator == _SPACES:
        return line.split() if line.isascii() else _FIELD.findall(line)
    fields = [field.strip() for field in line.split(separator)]
    if separator == "\t" or _all_numbers(fields):
        return fields
    # As a spreadsheet saves a matrix. It separates with semicolons where decimals have commas.
    fields = [text.in_ascii(_QUOTED.sub(r"\1", field)) for field in fields]
    if separator == ";" and "." not in line:
        fields = [field.replace(",", ".") for field in fields]
    return ["nan" if field.lower() in text.MISSING else field for field in fields]


def _span(fields: Sequence[str]) -> tuple[int, int]:
    """Return the start and stop of the cells, without the empty ones at either end."""
    filled = [place for place, field in enumerate(fields) if field] or [0]
    return filled[0], filled[-1] + 1


def _without_margins(rows: Sequence[list[str]]) -> tuple[int, list[list[str]]]:
    """Spreadsheets save empty columns beside a matrix. Any other empty cell is a gap in it."""
    starts, stops = zip(*map(_span, rows), strict=True) if rows else ([0], [0])
    start, stop = min(starts), max(stops)
    return start, [fields[start:stop] for fields in rows]


def _all_numbers(fields: Sequence[str]) -> bool:
    return _NUMBERS.fullmatch("\n".join(fields)) is not None


def _is_vector(fields: Sequence[str]) -> bool:
    return _all_numbers(fields[1:] or fields)


def find_form(
    path: str, head: Sequence[str], header: bool | None = None, given: str | None = None
) -> Form | None:
    """Return the form of a file of vectors, or None if these first lines are a table's.

    `header` and `given`, the separator, are what the user has said of the file.
    """
    lines = [line for line in head if line.strip()]
    if header or not lines:
        return None
    if counts := _COUNTS.fullmatch(lines[0]):
        count, width = map(int, counts.groups())
        below = [_fields(line, _SPACES) for line in lines[1:2]]
        if not below and path.lower().endswith(".vec"):
            return Form(_SPACES, True, width, count, above=1)
        # Two integers might also be the first row of a matrix.
        if below and _is_vector(below[0]) and (len(below[0]) > 2 or not _all_numbers(below[0])):
            return Form(_SPACES, True, width, count, above=1)
    data = [line for line in lines if not _is_remark(line) and line.strip(_EMPTY)]
    for separator in given or (";", ",", "\t", _SPACES):
        rows = [_fields(line, separator) for line in data]
        # Titles have one cell.
        titles = 0 if separator == _SPACES else sum(1 for _ in itertools.takewhile(_is_one, rows))
        margin, rows = _without_margins(rows[titles:])
        vectors = list(filter(_is_vector, ([own or "nan" for own in row] for row in rows)))
        if not vectors or 2 * len(vectors) < len(rows):
            continue
        size = collections.Counter(map(len, vectors)).most_common(1)[0][0]
        # Under a title, 1,234.5 is likelier one number of a table with one column.
        if (size == 1 and separator != _SPACES) or (size == 2 and titles):
            continue
        # A word may look like a number, but a column of measurements has no words.
        named = [fields for fields in vectors if not _NUMBER.fullmatch(fields[0])]
        words = 2 * len(named) >= len(vectors)
        above = lines[: lines.index(data[titles])]
        while above and not above[-1].strip(_EMPTY):
            above.pop()
        form, first = Form(separator, words, size - words, None, len(above), margin), rows[0]
        if separator == _SPACES:
            # "#" may be the first word.
            form = replace(form, above=0)
        if header is False:
            return form
        if separator == _SPACES:
            return None if given and not _is_vector(first) else _spaced(form, path, first, vectors)
        # numpy.savetxt puts "# " before a header.
        if any(sum(map(bool, _fields(line, separator))) == size for line in above[-1:]):
            return None
        if words and not (separator == "\t" and size > 2 and _has_fractions([first])):
            return None
        has_values = _all_numbers(first[words:]) and not _may_be_names(first[words:], vectors)
        return form if has_values else None
    return None


def _is_remark(line: str) -> bool:
    return line.lstrip().startswith("#") or text.FENCE.fullmatch(line) is not None


def _is_one(fields: Sequence[str]) -> bool:
    filled = list(filter(None, fields))
    return len(filled) == 1 and not _NUMBER.fullmatch(filled[0])


def _has_fractions(rows: Sequence[Sequence[str]]) -> bool:
    return any(_NOT_WHOLE.search(field) for fields in rows for field in fields[1:] or fields)


def _may_be_names(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether a row of numbers could be a header, of years, positions or wavelengths."""
    if len(set(first)) < len(first) or re.search(r"[eEnN]", "".join(first)):
        return False
    values = np.array(first, float)
    ordered = len(set(np.sign(np.diff(values)))) <= 1
    if "." in "".join(first):
        # Quantiles and thresholds have far fewer digits than the values under them.
        brief = 2 * len("".join(first)) < min((len("".join(own)) for own in rows[1:]), default=0)
        return bool(ordered and (brief or (len(first) >= 8 and values.min() >= 1)))
    return ordered or _has_fractions(rows)


def _spaced(
    form: Form, path: str, first: Sequence[str], vectors: Sequence[Sequence[str]]
) -> Form | None:
    """Return the form of lines that spaces split into numbers, unless they are a table's cells."""
    table, fractions = path.lower().endswith(_TABLES), _has_fractions(vectors)
    if form.words and all(re.search("[,;|]", fields[0]) for fields in vectors):
        return None
    if not _is_vector(first):
        if table or form.width < 2 or not fractions or re.search("[,;|]", "".join(first)):
            return None
        raise FileProblemError(
            f"has vectors under the line {' '.join(first)!r:.60}. If that names its columns, give "
            "fst.table separator=' '. If it is a title, start it with #. To keep each line as "
            "text, pass header=True"
        )
    if form.width > 1 or path.lower().endswith(".vec"):
        return form
    # One number on each line, as in "Room 101" or under the header "0".
    return form if _has_fractions([first]) or not (table or form.words) else None


def columns(path: str, encoding: str, form: Form) -> dict[str, Lazy]:
    """Return `x`, and `word` if the lines have words. The whole file is checked first."""
    count, whole, long, longest = 0, True, None, 0
    line, empty = 0, dict[None, int]()
    for line, word, numbers in _rows(path, encoding, form, lambda n: empty.setdefault(None, n)):
        count, longest = count + 1, max(longest, len(word))
        if not _NUMBERS.fullmatch(joined := "\n".join(numbers)):
            cell = next(itertools.filterfalse(_NUMBER.fullmatch, numbers))
            raise FileProblemError(
                f"has {cell!r:.60} on line {line:,}, among numbers. Correct it"
                + ", or allow gaps with fst.table(..., optional=['x'])" * (not cell)
            )
        whole = whole and not _NOT_WHOLE.search(joined)
        for number in map(int, _LONG.findall(joined)):
            if abs(number) > 2**53:
                long = long or line
            whole = whole and -(2**63) <= number < 2**63
    if empty.get(None, line) < line and not form.words:
        warn(text.empty_row(path, empty[None], ["x"]))
    if form.count not in (None, count):
        raise damaged(f"its first line counts {form.count:,} words, and it has {count:,}")
    if long and not whole:
        raise FileProblemError(
            f"has an integer on line {long:,} that would be rounded among floats. Add a header, so "
            "that each column has a type of its own"
        )
    dtype = np.dtype(np.int64 if whole and (long or (count and not form.words)) else np.float64)
    found: dict[str, Lazy] = {"x": _Column(path, encoding, form, count, dtype)}
    if form.words:
        found["word"] = _Column(path, encoding, form, count, np.dtype(object))
        found["word"].itemsize += longest
    return found


def _rows(
    path: str, encoding: str, form: Form, skipped: Callable[[int], object] = bool
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each row's line, word and numbers. Report the lines whose cells are all empty."""
    start, stop = form.margin, form.margin + form.words + form.width
    with text.lines(path, encoding) as every:
        lines = enumerate(every, 1)
        collections.deque(itertools.islice((n for n, own in lines if own.strip()), form.above), 0)
        for line, own in lines:
            fields = _fields(own, form.separator)
            if not any(fields) and (len(fields) < stop or not form.gaps):
                if len(fields) >= stop:
                    skipped(line)
                continue
            if not any(fields[:start]) and not any(fields[stop:]):
                fields = fields[start:stop]
            if form.gaps:
                fields[form.words :] = [field or "nan" for field in fields[form.words :]]
            extra = len(fields) - form.width
            # "#" is a word too, if numbers follow it.
            is_row = form.words and extra >= 1 and _NUMBER.fullmatch(fields[-1])
            if _is_remark(own) and not is_row:
                continue
            # Some words have spaces in them, as ". . ." has in GloVe.
            spaced = form.words and extra > 1 and not _NUMBER.fullmatch(fields[extra - 1])
            if extra != form.words and not spaced:
                raise FileProblemError(
                    f"has {len(fields) - form.words:,} values on line {line:,}, where other lines "
                    f"have {form.width:,}. It may be cut short there; otherwise correct that line"
                )
            yield line, " ".join(fields[:extra]), fields[extra:]


class _Column(Streamed):
    """The numbers, or with the dtype `object` the words."""

    corrected = True

    def __init__(self, path: str, encoding: str, form: Form, count: int, dtype: Any) -> None:
        self._file, self._dtype, self._words = (path, encoding, form), dtype, dtype.hasobject
        flat = self._words or (form.width == 1 and not form.words)
        # A number is a Python string before it is converted.
        self.shape, self.itemsize = (count,) if flat else (count, form.width), STRING_BYTES

    def runs(self, start: int, rows: int) -> Iterator[Array]:
        every = itertools.islice(_rows(*self._file), start, None)
        cells = (word if self._words else numbers for _, word, numbers in every)
        for _ in range(start, max(self.shape[0], start + 1), rows):
            run = list(itertools.islice(cells, rows))
            yield np.array(run, self._dtype).reshape(len(run), *self.shape[1:])
