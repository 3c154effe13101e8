"""CSV, TSV and files of vectors as tables."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import itemgetter

from featurestore._base.caching import cached_property
from featurestore._errors import warn
from featurestore._sources import batching
from featurestore._sources.base import Batches
from featurestore._sources.formats import vectors
from featurestore._sources.formats.vector_forms import Form
from featurestore._sources.paths import Listing
from featurestore._sources.problems import FileProblemError, blaming
from featurestore._sources.tables import cells
from featurestore._sources.tables.base import Table, TableOptions
from featurestore._sources.tables.delimited import Delimited
from featurestore._write.options import WriteOptions

# What a cell takes beyond its text as a Python string, with its place in a row and in a column.
_CELL_BYTES = 100
# Longer text is prose, in which it does not matter what kind a space is.
_LABEL_CHARACTERS = 64
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


class TextTable(Table):
    """Read twice: once to check it and find each column's type, and once for the values."""

    noun = "line"

    def __init__(self, path: str, head: list[str], options: TableOptions) -> None:
        self._stamp = Listing.of([path]).digest
        implied = []
        with blaming(path):
            self._file = Delimited.open(path, head, options)
            names = list(self._file.header)
            # pandas and R save the index without a name.
            if not names[0] and "index" not in names:
                with closing(self._file.rows()) as rows:
                    if any(row[0] for _, row in itertools.islice(rows, 99)):
                        names[0], implied = "index", ["index"]
        super().__init__(path, names, options, implied)
        gaps = all(place in self.optional for place, name in enumerate(names) if name)
        self._file = replace(self._file, gaps=gaps)

    def fingerprint(self) -> str:
        with blaming(self.where):
            self._file.check_quotes()
        return self.options.fingerprint(self._stamp)

    def count(self) -> int:
        return self._survey[0]

    def named_files(self, place: int) -> tuple[Sequence[str], Sequence[int]]:
        names, lines = [], []
        for line, row in self._file.rows():
            if not row[place]:
                raise self.empty_cell(place, f"on line {line:,}")
            names.append(row[place])
            lines.append(line)
        return cells.as_text(names).tolist(), lines

    @cached_property
    def _survey(self) -> tuple[int, dict[int, cells.Convert], dict[str, cells.Convert]]:
        """The number of rows, and the converters of the kept and of the gathered columns."""
        evidence = {
            place: cells.Evidence(self.names[place], text=place in self.text)
            for place in self.kept.values()
        }
        features = {name: cells.Features(name) for name in self.gathered}
        pickers = {name: _picker(places) for name, places in self.gathered.items()}
        unnamed = [i for i, name in enumerate(self.names) if not name and not self.options.columns]
        count, totals = 0, list[tuple[int, int]]()
        # For each column, the first short cell with a no-break space, and its line.
        unbroken: dict[int, tuple[str, int]] = {}
        empty, repeats = self._file.empty_lines(), list[int]()
        with blaming(self.where):
            for line, row in self._file.rows(empty, repeats.append):
                count += 1
                if is_total := len(row) > 1 and row[0].lower() in _TOTALS:
                    totals = [*totals[-1:], (count, line)]
                for place, column in evidence.items():
                    if not row[place] and place not in self.optional:
                        seems = ", which seems to be a row of totals" * is_total
                        raise self.empty_cell(place, f"on line {line:,}{seems}")
                    column.see(row[place], line)
                    if "\xa0" in row[place] and len(row[place]) <= _LABEL_CHARACTERS:
                        unbroken.setdefault(place, (row[place], line))
                for name, own in features.items():
                    if not own.see_plain(pickers[name](row), line):
                        self._see_each(own, self.gathered[name], row, line)
                for place in filter(row.__getitem__, unnamed):
                    how = "in the header" if self._file.has_header else f"with optional=[{place}]"
                    raise FileProblemError(
                        f"has {row[place]!r:.40} on line {line:,}, in a column with no name. Name "
                        f"it {how}, or choose the others with columns="
                    )
            # A label that occurs just once, and last.
            if len(totals) == 1 and totals[0][0] == count > 2:
                warn(
                    f"{self.where} seems to end with a row of totals, on line {totals[0][1]:,}. It "
                    "is stored like any other row. Remove it if it is no sample."
                )
            commas = any(own.has_decimal_commas for own in (*evidence.values(), *features.values()))
            marks = cells.Marks(self._file.separator, self.options.decimal, commas)
            kept = {
                place: column.converter(marks) if count else cells.as_text
                for place, column in evidence.items()
            }
            if repeats:
                warn(
                    f"{self.where} repeats its header on line {repeats[0]:,}, as tables that were "
                    "joined do. Such lines are left out. If they are rows, rename a column."
                )
            has_text = cells.as_text in kept.values()
            empty.warn(self.where, [*self.gathered, *self._ungathered()], has_text=has_text)
            for place, (cell, line) in unbroken.items():
                if kept[place] is cells.as_text and place not in self.text:
                    warn(
                        f"{self.where} has a no-break space in {cell!r} on line {line:,}. It is "
                        "kept, so that label or key will not equal one with a plain space. Replace "
                        f"it, or say that it is meant with text=[{self.names[place]!r}]."
                    )
            return count, kept, {name: own.converter(marks) for name, own in features.items()}

    def _ungathered(self) -> list[str]:
        gathered = set(itertools.chain(*self.gathered.values()))
        return [name for place, name in enumerate(self.names) if name and place not in gathered]

    def _see_each(
        self, features: cells.Features, places: Sequence[int], row: Sequence[str], line: int
    ) -> None:
        for place in places:
            if not row[place] and place not in self.optional:
                raise self.empty_cell(place, f"on line {line:,}")
            if not features.see_number(row[place], line):
                raise self.not_a_number(place, f" on line {line:,} ({row[place]!r:.40})")

    def batches(self, start: int, options: WriteOptions) -> Batches:
        count, kept, gathered = self._survey
        size = batching.read_bytes(options)
        with blaming(self.where), closing(self._file.rows()) as everything:
            rows = (row for _, row in itertools.islice(everything, start, count))
            for run in _runs(rows, size) if count else [[]]:
                batch = {}
                for name, places in self.gathered.items():
                    flat = list(itertools.chain.from_iterable(map(_picker(places), run)))
                    batch[name] = gathered[name](flat).reshape(len(run), len(places))
                for name, place in self.kept.items():
                    batch[name] = kept[place]([row[place] for row in run])
                start += len(run)
                yield self.named(batch)
            if start != count:
                raise FileProblemError("changed while it was read. Import it again")


def _picker(places: Sequence[int]) -> Callable[[list[str]], Sequence[str]]:
    """Return a function that takes a row's cells at these places, which are in order."""
    if places[-1] - places[0] == len(places) - 1:
        return itemgetter(slice(places[0], places[-1] + 1))
    return itemgetter(*places)


def _runs(rows: Iterator[list[str]], size: int) -> Iterator[list[list[str]]]:
    run, total = [], 0
    for row in rows:
        run.append(row)
        if (total := total + _CELL_BYTES * len(row) + sum(map(len, row))) >= size:
            yield run
            run, total = [], 0
    yield from [run] * bool(run)


class VectorTable(Table):
    def __init__(self, path: str, form: Form, options: TableOptions) -> None:
        self._stamp = Listing.of([path]).digest
        self._columns = vectors.columns(path, options.encoding, form)
        super().__init__(path, list(self._columns), options)

    def fingerprint(self) -> str:
        return self.options.fingerprint(self._stamp)

    def count(self) -> int:
        return self._columns["x"].shape[0]

    def named_files(self, place: int) -> tuple[Sequence[str], Sequence[int]]:
        return (), ()

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if start and start == self.count():
            return
        columns = {name: self._columns[self.names[place]] for name, place in self.kept.items()}
        with blaming(self.where):
            yield from batching.Batcher(options.ragged).cut(
                columns, start, batching.read_bytes(options)
            )
