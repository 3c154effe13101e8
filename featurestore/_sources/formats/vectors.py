"""Text with a vector on each line and no header: from GloVe, word2vec or `numpy.savetxt`."""

import collections
import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._errors import warn
from featurestore._sources.formats import text
from featurestore._sources.formats.lazy import STRING_BYTES, Lazy, Streamed
from featurestore._sources.formats.vector_forms import NOT_WHOLE, NUMBER, NUMBERS, Form, find_form
from featurestore._sources.problems import FileProblemError, damaged

# An integer that a float may not hold.
_LONG = re.compile(r"^[-+]?[0-9]{16,}$", re.MULTILINE)


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    if (form := find_form(path, text.head(path, text.DEFAULT_ENCODING))) is None:
        raise FileProblemError(
            "is text, but does not have a vector on each line, or its first line may be a header. "
            'Import such files one at a time, with fst.table and header=, adding with mode="a"'
        )
    yield columns(path, text.DEFAULT_ENCODING, form)


def columns(path: str, encoding: str, form: Form) -> dict[str, Lazy]:
    """Return `x`, and `word` if the lines have words. The whole file is checked first."""
    count, whole, long, longest = 0, True, None, 0
    if any(form.margins):
        warn(
            f"{path} has cells at the {'start' if form.margins[0] else 'end'} of its lines that "
            "are empty in all the first rows. They are left out. If they are features with gaps, "
            "give fst.table optional=['x']."
        )
    empty = form.empty_lines()
    for line, word, numbers in _rows(path, encoding, form, empty):
        count, longest = count + 1, max(longest, len(word))
        if not NUMBERS.fullmatch(joined := "\n".join(numbers)):
            cell = next(itertools.filterfalse(NUMBER.fullmatch, numbers))
            place = form.margins[0] + form.words + numbers.index(cell)
            as_table = f"read a table with fst.table(..., header=False, text=[{place}])"
            raise FileProblemError(
                f"has {cell!r:.60} on line {line:,}, among numbers. Correct it, or "
                + (as_table if cell else "allow gaps with fst.table(..., optional=['x'])")
            )
        whole = whole and not NOT_WHOLE.search(joined)
        for number in map(int, _LONG.findall(joined)):
            if abs(number) > 2**53:
                long = long or line
            whole = whole and -(2**63) <= number < 2**63
    empty.warn(path, ["x"], has_text=form.words)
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
    path: str, encoding: str, form: Form, empty: text.EmptyLines | None = None
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each row's line, word and numbers."""
    with text.lines(path, encoding) as every:
        lines = enumerate(every, 1)
        collections.deque(itertools.islice((n for n, own in lines if own.strip()), form.above), 0)
        rows = ((n, cells) for n, own in lines if (cells := form.cells(own)) or not own.strip())
        for line, fields in (empty or form.empty_lines()).filter(rows):
            if form.gaps:
                fields[form.words :] = [field or "nan" for field in fields[form.words :]]
            extra = len(fields) - form.width
            # Some words have spaces in them, as ". . ." has in GloVe.
            spaced = form.words and extra > 1 and not NUMBER.fullmatch(fields[extra - 1])
            if extra != form.words and not spaced:
                raise FileProblemError(
                    f"has {len(fields) - form.words:,} values on line {line:,}, where other lines "
                    f"have {form.width:,}. It may be cut short there; otherwise correct that line"
                )
            yield line, " ".join(fields[:extra]), fields[extra:]


class _Column(Streamed):
    """The numbers, or with the dtype `object` the words."""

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
