"""What the first lines of a text file are: titles, a header, or vectors with no header.

`_without_titles` finds the table's first line. That line is the header unless it looks like the
rows below. Then it is a row if it is a vector that no header would be, and otherwise the user has
to say.
"""

import contextlib
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from featurestore._base.arguments import listing
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.tables.base import TableOptions, fold
from featurestore._sources.tables.cells import is_number, is_number_or_gap, is_vector
from featurestore._sources.tables.dialect import Dialect, Row, find_dialect, is_comment, read_lines

# The layout is found from this many lines, or from fewer if they are long.
_HEAD_LINES, _LEAST_HEAD_LINES, _HEAD_CHARACTERS = 200, 8, 1 << 20
# Files of these names are tables unless they prove otherwise.
_TABLES = (".csv", ".tsv", ".tab")
_FILE_NAME = re.compile(r".+(\.[a-z]\w{1,10})", re.IGNORECASE)
# Two digits are likelier a month or an hour.
_PADDED = re.compile(r"0[0-9]{2,}")
_FRACTION = re.compile(r"[.,eEnN]")


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    # A name for each cell of a row, or "". The numbers of a vector are named by their places.
    names: list[str]
    # The first rows.
    sample: list[list[str]]
    header: list[str] | None = None
    has_vectors: bool = False
    # The rows that the first line promises.
    count: int | None = None


def find_layout(path: str, options: TableOptions) -> Layout:
    head, size = list[str](), 0
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        for line in itertools.islice(lines, _HEAD_LINES):
            head.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS and len(head) >= _LEAST_HEAD_LINES:
                break
    dialect, rows = find_dialect(head, options)
    if dialect.separator != " ":
        dialect, rows = _without_titles(dialect, rows, options)
    # Options that name other columns than those of vectors say that the file is a table.
    named = set(map(fold, (*options.wanted(), *options.optional))) - {"x", "word"}
    is_table = options.header or options.gather or options.files or named
    if not is_table and (layout := _vectors(path.lower(), dialect, rows, options)):
        return layout
    # Spaces separate the cells of a table only if all are numbers: "Room 101" is one cell.
    is_matrix = options.header is False and all(is_number(cells[0]) for _, cells in rows)
    if dialect.separator == " ":
        if not (options.separator or is_matrix):
            separator = "\t" if options.header is False else ","
            dialect, rows = find_dialect(head, replace(options, separator=separator))
        dialect, rows = _without_titles(dialect, rows, options)
    if options.header is not False:
        return _with_header(path.lower(), dialect, rows, options)
    # Spreadsheets save empty columns after the last. Those get no name, unless one is used.
    used = max(_filled(cells) for _, cells in rows)
    names = [str(n) if n < used or str(n) in named else "" for n in range(len(rows[0][1]))]
    return Layout(dialect, names, [cells for _, cells in rows])


def _filled(cells: Sequence[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


def _is_named(cells: Sequence[str], options: TableOptions) -> bool:
    """Whether a line has the columns that the options name, which makes it the header."""
    if not options.wanted():
        return False
    # A small number may stand for a column of a table with no header, and any row may have it.
    wanted = set(map(fold, options.wanted())) - set(map(str, range(len(cells))))
    return bool(wanted) and wanted <= set(map(fold, cells))


def _without_titles(
    dialect: Dialect, rows: list[Row], options: TableOptions
) -> tuple[Dialect, list[Row]]:
    """Leave out the titles, which are narrower than the table and are not just numbers."""
    if options.header is False:
        return dialect, rows
    place = next((n for n, (_, cells) in enumerate(rows) if _is_named(cells, options)), None)
    if place is None:
        width = statistics.mode(_filled(cells) for _, cells in rows)
        is_table = [_filled(row) >= width or all(map(is_number_or_gap, row)) for _, row in rows]
        place = is_table.index(True)
        place -= _is_short_header(rows, place, dialect.separator, options)
    return replace(dialect, first_line=rows[place][0]), rows[place:]


def _vectors(path: str, dialect: Dialect, rows: list[Row], options: TableOptions) -> Layout | None:
    """Return the layout of a file with a vector on each line, or None if it is a table."""
    is_spaced, headerless = dialect.separator == " ", options.header is False
    if is_spaced:
        dialect = replace(dialect, quoting=bool(options.quoting))
    (line, first), sample = rows[0], [cells for _, cells in rows[1:]]
    # word2vec's first line counts the words and their values. A matrix may start with such a row.
    if is_spaced and re.fullmatch(r"[0-9]{1,18} [1-9][0-9]{0,5}", " ".join(first)):
        count, width = map(int, first)
        has_words = any(row[2:] or not is_number(row[0]) for row in filter(is_vector, sample[:1]))
        if (count and has_words) or (not sample and path.endswith(".vec")):
            names = ["word", *map(str, range(1, width + 1))]
            return Layout(replace(dialect, first_line=line + 1), names, sample, None, True, count)
    if not (body := [row for row in rows if not is_comment(row[1])]):
        return None
    (line, first), sample = body[0], [cells for _, cells in body if is_vector(cells)]
    if 2 * len(sample) < len(body) or not (headerless or is_vector(first)):
        return None
    # A word may look like a number, but a column of measurements has no words, and no 007.
    padded = {n for cells in sample for n, cell in enumerate(cells[:2]) if _PADDED.fullmatch(cell)}
    words = padded == {0} or 2 * sum(not is_number_or_gap(row[0]) for row in sample) >= len(sample)
    start, stop = int(words), statistics.mode(map(len, sample))
    if not options.optional:
        # Spreadsheets save empty columns beside a matrix.
        start = max(start, min(next(n for n, cell in enumerate(row) if cell) for row in sample))
        stop = min(stop, max(map(_filled, sample)))
    values = first[start:stop]
    has_fraction = bool(_FRACTION.search("".join(values)))
    if headerless or start >= stop:
        # A word and one number are likelier an id and its label.
        is_row = stop - start > words
    elif stop - start == 1 and (is_spaced or not words):
        # One number on a line may be part of "Room 101", or the header "0".
        is_row = has_fraction or path.endswith(".vec") or not (words or path.endswith(_TABLES))
    else:
        # numpy.savetxt puts "# " before a header.
        is_row = is_spaced or not (
            any(number == line - 1 and _filled(cells) == stop for number, cells in rows)
            or (words and not (dialect.separator == "\t" and len(values) > 1 and has_fraction))
            or not all(values)
            or _may_be_names(values, [cells[start:] for cells in sample])
        )
    names = (["word"] if words else [""] * start) + list(map(str, range(start, stop)))
    return Layout(dialect, names, sample, None, True) if is_row else None


def _may_be_names(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether a row of numbers could be a header, of years, positions or wavelengths."""
    if len(set(first)) < len(first) or not all(re.fullmatch(r"-?\d+\.?\d*", n) for n in first):
        return False
    values = np.array(first, float)
    is_ordered = len(set(np.sign(np.diff(values)))) <= 1
    if "." not in "".join(first):
        return is_ordered or any(_FRACTION.search("".join(cells)) for cells in rows)
    # Quantiles and thresholds have far fewer digits than the values under them.
    is_brief = 2 * len("".join(first)) < min((len("".join(row)) for row in rows[1:]), default=0)
    return bool(is_ordered and (is_brief or (len(first) >= 8 and values.min() >= 1)))


def _with_header(path: str, dialect: Dialect, rows: list[Row], options: TableOptions) -> Layout:
    (line, header), sample = rows[0], [cells for _, cells in rows[1:]]
    is_known = options.header or _is_named(header, options)
    if not is_known and _looks_like_a_row(path, header, sample, options):
        is_unsplit = len(header) == 1 and " " in header[0]
        raise FileProblemError(
            f"seems to have no header: line {line} has {listing(header, 4)}. If those are the "
            "names of its columns, pass header=True to fst.table; if they are a row, header=False"
            + ". If spaces separate its cells, pass separator=' '"
            * is_unsplit
        )
    # pandas and R save the index without a name.
    has_index = not header[0] and "index" not in header and any(cells[0] for cells in sample)
    names = ["index", *header[1:]] if has_index else header
    return Layout(dialect, names, sample, header)


def _is_short_header(rows: list[Row], place: int, separator: str, options: TableOptions) -> bool:
    """Whether the last title is a header with too few names. Refuse it where that is in doubt."""
    (line, title), (next_line, cells) = rows[max(place - 1, 0)], rows[place]
    if line != next_line - 1 or is_comment(title):
        return False
    # Under one name, 1,234.5 may be one number.
    is_one_number = len(cells) == 2 and all(map(is_number, cells)) and not options.header
    if is_one_number or (_filled(title) > 1 and any(map(is_number, cells))):
        return True
    is_name = len(title) == 1 and title[0].isidentifier()
    is_name = is_name and not (options.separator or is_vector(cells))
    # As R saves rows that have names. Numbers below would show that the wider row is the header.
    lacks_one = 1 < len(title) == _filled(title) == _filled(cells) - 1
    lacks_one = lacks_one and not any(is_number(cell) for _, row in rows[place:] for cell in row)
    if not options.header and (lacks_one or (is_name and separator != ",")):
        advice = "give the first column a name too" if lacks_one else "pass separator=','"
        raise FileProblemError(
            f"has {listing(title, 4)} on line {line}, above rows with more cells. If that line is "
            f"the header, {advice}. If it is a title, pass header=True to fst.table"
        )
    return False


def _looks_like_a_row(
    path: str, header: list[str], sample: list[list[str]], options: TableOptions
) -> bool:
    """Whether a header has numbers, recurs in its columns, or has the pattern of their text."""
    numbers = list(filter(is_number, header))
    # pandas names columns 0, 1, 2 and so on.
    if numbers and numbers != list(map(str, range(max(len(numbers), 2)))):
        return True
    # Tables that were joined repeat their header.
    rows = [cells for cells in sample if cells != header or len(header) == 1]
    columns = list(zip(header, *rows, strict=False))
    # Features that are named by their numbers may well have those numbers as values.
    if any(n and n in values and not (options.gather and is_number(n)) for n, *values in columns):
        return True
    filled = (list(filter(None, values)) for _, *values in columns)
    if not rows or any(2 * sum(map(is_number, values)) > len(values) for values in filled):
        return False
    patterns = (list(map(_pattern, column)) for column in columns)
    is_list = len(header) == 1 and path.endswith((".txt", ".vec"))
    return is_list or any(first and 2 * rest.count(first) >= len(rest) for first, *rest in patterns)


def _pattern(cell: str) -> str | None:
    """Return what sets a cell apart from a plain name: prose, a file's suffix, or digits."""
    if cell.count(" ") > 3:
        return "prose"
    if file := _FILE_NAME.fullmatch(cell):
        return file[1]
    if sum(map(str.isdigit, cell)) > 3:
        return "id"
    return re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else None
