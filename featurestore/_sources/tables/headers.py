"""Which of a CSV file's first rows is its header, and whether it has one."""

import collections
import re
from collections.abc import Sequence

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._sources.formats.text import Row
from featurestore._sources.problems import FileProblemError
from featurestore._sources.tables.base import TableOptions, fold

_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9](?:e[-+]?[0-9]+)?", re.IGNORECASE)
_FILE_NAME = re.compile(r".+(\.[a-z]\w{1,10})", re.IGNORECASE)


def filled(cells: Sequence[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


def _names_all(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    return bool(wanted) and set(map(fold, wanted)) <= set(map(fold, cells))


def _are_numbers(cells: Sequence[object]) -> bool:
    """Whether most are. The others may be gaps or labels."""
    return 2 * sum(1 for cell in cells if _NUMBER.fullmatch(str(cell))) > len(cells)


def numbered(rows: Sequence[Row], options: TableOptions) -> list[str]:
    """Return names for the columns of a table with no header, as pandas numbers them.

    Spreadsheets save empty columns after the last. Those get no name, unless an option uses one.
    """
    used = max(1, *(filled(cells) for _, cells in rows))
    named = set(map(str, (*options.wanted(), *options.optional)))
    return [str(n) if n < used or str(n) in named else "" for n in range(len(rows[0][1]))]


def fitness(rows: Sequence[Row], options: TableOptions) -> tuple[int, ...]:
    """The right separator finds the wanted names, and cuts the most rows alike."""
    widths = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
    width, alike = widths.most_common(1)[0] if widths else (1, 0)
    if options.header is False:
        # One that cuts few of the rows is part of their text.
        return (alike if 2 * widths.total() > len(rows) else 0,)
    wanted = options.wanted()
    return any(_names_all(cells, wanted) for _, cells in rows), alike, width


def could_be_a_row(header: list[str], below: Sequence[list[str]]) -> bool:
    """Whether a row is likely to equal the names, as it is under 0 and 1 in one-hot labels."""
    others = [cells for cells in below if cells != header]
    if len(header) == 1 or not others:
        return len(header) == 1 or all(map(_NUMBER.fullmatch, header))
    if header[0] and sorted(header) in map(sorted, others):
        return True
    columns = zip(header, *others, strict=False)
    are_few = 2 * len(set(map(tuple, others))) <= len(others)
    return are_few and all(name in values for name, *values in columns)


def find_header(rows: Sequence[Row], options: TableOptions) -> Row:
    """The header is the first row that is as wide as the table. Any above it are titles."""
    wanted = options.wanted()
    width = collections.Counter(filled(cells) for _, cells in rows).most_common(1)[0][0]
    by_number = _are_numbers(wanted)
    for line, cells in rows:
        # Any row of numbers may have those that stand for the columns of a table with no header.
        is_doubtful = by_number and filled(cells) >= max(width, 2) and _are_numbers(cells)
        is_row = is_doubtful and cells.count(str(wanted[0])) > 1
        if _names_all(cells, wanted) and not is_row:
            return line, cells
        if is_doubtful:
            break
    place = next(i for i, (_, cells) in enumerate(rows) if filled(cells) >= width)
    line, cells = rows[place]
    # A row of several cells right above may be the header, with too few names.
    above_line, above = rows[max(place - 1, 0)]
    adjacent = above_line == line - 1 and filled(above) > 1 and not above[0].startswith("#")
    if adjacent and any(map(_NUMBER.fullmatch, cells)):
        if not all(map(_NUMBER.fullmatch, filter(None, above))):
            return above_line, above
        line, cells, place, adjacent = above_line, above, place - 1, False
    if options.header:
        return line, cells
    # As R saves rows that have names. Numbers below would show that this row is the header.
    wordy = not any(_NUMBER.fullmatch(cell) for _, own in rows[place:] for cell in own)
    if adjacent and wordy and len(above) == filled(above) == width - 1:
        raise FileProblemError(
            f"has {width - 1} cells on line {above_line}, and {width} on the lines below. If that "
            "line is the header, give the first column a name too. If it is a title, pass "
            "header=True to fst.table"
        )
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2 and so on.
    numeric = numbers and numbers != [str(n) for n in range(max(len(numbers), 2))]
    below = [own for _, own in rows[place + 1 :]]
    if not could_be_a_row(cells, below):
        below = [own for own in below if own != cells]
    # Features that are named by their numbers may well have those numbers as values.
    names = ["" if options.gather and _NUMBER.fullmatch(cell) else cell for cell in cells]
    recurs = any(a and a == b for own in below for a, b in zip(names, own, strict=False))
    if not numeric and not recurs:
        return line, cells
    words = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
    otherwise = "; if they are a row, header=False"
    if words and below and all(_NUMBER.fullmatch(cell) for own in below for cell in own if cell):
        otherwise = f". If it is a row of numbers like those below, correct {words[0]!r:.40}"
    raise FileProblemError(
        f"seems to have no header: line {line} has {listing(cells, 4)}. If those are the names "
        f"of its columns, pass header=True to fst.table{otherwise}"
    )


def warn_of_a_lost_row(path: str, header: list[str], below: Sequence[list[str]]) -> None:
    """Warn if a header looks like the rows of text under it, as the first of a list of ids does."""
    columns = list(zip(header, *below, strict=False))
    if not below or any(_are_numbers(list(filter(None, values))) for _, *values in columns):
        return
    is_list = len(header) == 1 and path.lower().endswith(".txt")
    looks = (list(map(_look, column)) for column in columns)
    if is_list or any(own and 2 * others.count(own) >= len(others) for own, *others in looks):
        warn(
            f"{path} is read with {listing(header, 4)} as the names of its columns. If that line "
            "is a row, pass header=False to fst.table; if not, header=True."
        )


def _look(cell: str) -> str | None:
    """Return what sets a cell apart from a plain name: prose, a file's suffix, or digits."""
    if cell.count(" ") > 3:
        return "prose"
    if file := _FILE_NAME.fullmatch(cell):
        return file[1]
    if sum(map(str.isdigit, cell)) > 3:
        return "id"
    pattern = re.sub(r"\d+", "0", cell)
    return pattern if "0" in pattern else None
