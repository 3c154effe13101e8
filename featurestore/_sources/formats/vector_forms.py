"""Whether a text file has a vector on each line, and how its lines are laid out."""

import collections
import csv
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from featurestore._sources.formats import text
from featurestore._sources.problems import FileProblemError

_ONE = r"[-+]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+|(?i:nan|inf(?:inity)?))"
NUMBER = re.compile(_ONE)
NUMBERS = re.compile(rf"{_ONE}(?:\n{_ONE})*+")
NOT_WHOLE = re.compile(r"[.eEnN]")
# word2vec's first line: the number of words, and of values for each.
_COUNTS = re.compile(r" *([0-9]+) +([0-9]+)\s*")
# Words may hold any other kind of space.
_FIELD = re.compile(r"[^ \t\r\n]+")
# Two digits are likelier a month or an hour.
_PADDED = re.compile(r"0[0-9]{2,}$")
_QUOTED = re.compile(r'^"(.*)"$')
_STARTS_QUOTED = re.compile(r'"(?:[^"]|"")*+"[,;\t]')
_SPACES = " "
# What a line with no values is made of.
_EMPTY = ',;"\t \r\n'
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
    # The cells at the start and at the end of a line that are empty in every row.
    margins: tuple[int, int] = (0, 0)
    # Whether an empty cell is NaN.
    gaps: bool = False
    # Whether quotes may enclose a word.
    quoting: bool = True

    def empty_lines(self) -> text.EmptyLines:
        return text.EmptyLines(self.words + self.width, gaps=self.gaps)

    def cells(self, line: str) -> list[str]:
        """Return a line's word, if it has one, and its numbers. A remark has none."""
        (start, _), size = self.margins, self.words + self.width
        fields = _fields(line, self.separator, self.quoting, verbatim=start + self.words)
        if _is_remark(line) and not (self.words and _ends_like_a_row(fields, size)):
            return []
        if size == 1 and fields == ['""']:
            return [""]
        if not any(fields[:start]) and not any(fields[start + size :]):
            fields = fields[start : start + size]
        return [] if fields == [""] else fields


def _fields(line: str, separator: str, quoting: bool = True, verbatim: int = 0) -> list[str]:
    """Split a line. All but its first `verbatim` fields are spelled as Python spells numbers."""
    if separator == _SPACES:
        return line.split() if line.isascii() else _FIELD.findall(line)
    if quoting and _STARTS_QUOTED.match(line):
        fields = [field.strip() for field in next(csv.reader([line], delimiter=separator))]
    else:
        fields = [field.strip() for field in line.split(separator)]
    if separator == "\t" or _all_numbers(numbers := fields[verbatim:]):
        return fields
    # As a spreadsheet saves a matrix. It separates with semicolons where decimals have commas.
    numbers = [text.in_ascii(_QUOTED.sub(r"\1", field)) for field in numbers]
    if separator == ";" and "." not in "".join(numbers):
        numbers = [field.replace(",", ".") for field in numbers]
    return fields[:verbatim] + ["nan" if own.lower() in text.MISSING else own for own in numbers]


def _ends_like_a_row(fields: Sequence[str], size: int) -> bool:
    """Among rows, a line that starts with # is one too if it ends so. Its values are checked."""
    return len(fields) >= size and NUMBER.fullmatch(fields[-1] or "nan") is not None


def _span(fields: Sequence[str]) -> tuple[int, int]:
    """Return the start and stop of the cells, without the empty ones at either end."""
    filled = [place for place, field in enumerate(fields) if field] or [0]
    return filled[0], filled[-1] + 1


def _without_margins(rows: Sequence[list[str]]) -> tuple[tuple[int, int], list[list[str]]]:
    """Spreadsheets save empty columns beside a matrix. Any other empty cell is a gap in it."""
    starts, stops = zip(*map(_span, rows), strict=True) if rows else ([0], [0])
    start, stop = min(starts), max(stops)
    return (start, max(map(len, rows), default=0) - stop), [own[start:stop] for own in rows]


def _all_numbers(fields: Sequence[str]) -> bool:
    return NUMBERS.fullmatch("\n".join(fields)) is not None


def _is_vector(fields: Sequence[str]) -> bool:
    return _all_numbers(fields[1:] or fields)


def find_form(
    path: str,
    head: Sequence[str],
    given: str | None = None,
    *,
    headerless: bool = False,
    gaps: bool = False,
) -> Form | None:
    """Return the form of a file of vectors, or None if these first lines are a table's.

    The other arguments are what the user has said of the file. `given` has its possible separators.
    """
    lines = [line for line in head if line.strip()]
    if not lines:
        return None
    if counts := _COUNTS.fullmatch(lines[0]):
        count, width = map(int, counts.groups())
        below = [_fields(line, _SPACES) for line in lines[1:2]]
        if not below and path.lower().endswith(".vec"):
            return Form(_SPACES, True, width, count, above=1)
        # Two integers might also be the first row of a matrix.
        is_word = below and (len(below[0]) > 2 or not _all_numbers(below[0]))
        if count and is_word and _is_vector(below[0]):
            return Form(_SPACES, True, width, count, above=1)
    data = [line for line in lines if not _is_remark(line) and line.strip(_EMPTY)]
    for separator in given or (";", ",", "\t", _SPACES):
        rows = [_fields(line, separator) for line in data]
        # Titles have one cell.
        titles = 0 if separator == _SPACES else sum(1 for _ in itertools.takewhile(_is_one, rows))
        margins, rows = ((0, 0), rows[titles:]) if gaps else _without_margins(rows[titles:])
        vectors = list(filter(_is_vector, ([own or "nan" for own in row] for row in rows)))
        if not vectors or 2 * len(vectors) < len(rows):
            continue
        size = collections.Counter(map(len, vectors)).most_common(1)[0][0]
        # Under a title, 1,234.5 is likelier one number of a table with one column.
        if (size == 1 and separator != _SPACES) or (size == 2 and titles):
            continue
        words = _start_with_words(vectors)
        is_cut_wrongly = separator == "," and all(re.search("[;\t]", own[0]) for own in vectors)
        # A name and one number are likelier an id and its label.
        if is_cut_wrongly or (words and size <= (2 if headerless else 1)):
            return None
        above = lines[: lines.index(data[titles])]
        while above and _is_no_title(_fields(above[-1], separator), size, words=words):
            above.pop()
        form, first = Form(separator, words, size - words, None, len(above), margins, gaps), rows[0]
        if separator == _SPACES:
            # "#" may be the first word.
            form = replace(form, above=0)
        if headerless:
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


def _is_no_title(fields: Sequence[str], size: int, *, words: bool) -> bool:
    """Above the rows, only a whole row of numbers or gaps is one, as a header may start with #."""
    values = [field or "nan" for field in fields[1:]]
    return not any(fields) or (words and len(fields) == size and _all_numbers(values))


def _start_with_words(vectors: Sequence[Sequence[str]]) -> bool:
    """A word may look like a number, but a column of measurements has no words, and no 007."""
    padded = {place for own in vectors for place, cell in enumerate(own[:2]) if _PADDED.match(cell)}
    named = [fields for fields in vectors if not NUMBER.fullmatch(fields[0])]
    return padded == {0} or 2 * len(named) >= len(vectors)


def _is_one(fields: Sequence[str]) -> bool:
    filled = list(filter(None, fields))
    return len(filled) == 1 and not NUMBER.fullmatch(filled[0])


def _has_fractions(rows: Sequence[Sequence[str]]) -> bool:
    return any(NOT_WHOLE.search(field) for fields in rows for field in fields[1:] or fields)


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
