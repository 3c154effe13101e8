"""Columns from parallel sets of files, which have to match file by file and entry by entry."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeAlias

from featurestore._sources.base import Zipped
from featurestore._sources.file_errors import MismatchError
from featurestore._sources.files import Files
from featurestore._write.options import WriteOptions

_WORD = re.compile(r"[^\W\d_]+|\d+")

# Gives what a source's rows are called, from the first on.
Names: TypeAlias = Callable[[], Iterator[Any] | None]


class Paired(Zipped):
    def check(self, options: WriteOptions) -> None:
        sets = [s for s in self.sources if isinstance(s, Files) and len(s.listing.paths) > 1]
        for other in sets[1:]:
            _check_pair(sets[0], other, options)
        named = [source.entry_names for source in self.sources if source.entry_names()]
        for names in named[1:]:
            check_same_order(named[0], names)


def check_same_order(ours: Names, theirs: Names) -> None:
    """Refuse to pair rows by position if their names show that they belong elsewhere."""

    def texts(names: Names) -> Iterator[str]:
        return map(str, names() or ())

    for row, (a, b) in enumerate(zip(texts(ours), texts(theirs), strict=False)):
        if a != b:
            # Names that have nothing in common say nothing of how the rows pair up.
            if not (row or a in texts(theirs) or b in texts(ours)):
                return
            raise MismatchError(
                f"The columns are matched by position, but row {row:,} would pair the entries "
                f"{a!r:.80} and {b!r:.80}. Nothing was written. To match them by name, write one "
                "source with its id, and add the other as in fst.add_columns(path, {'y': labels, "
                "'id': labels}, on='id')."
            )


def _check_pair(ours: Files, theirs: Files, options: WriteOptions) -> None:
    """Equal totals are not enough: a short file here and a long one there shift every label."""
    left, right = ours.listing.paths, theirs.listing.paths
    columns = f"Columns {ours.reader.selection.only!r} and {theirs.reader.selection.only!r}"
    if len(left) != len(right):
        raise MismatchError(
            f"{columns} are matched file by file, but have {len(left):,} files ({left[0]} to "
            f"{left[-1]}) and {len(right):,} ({right[0]} to {right[-1]}). Look for a missing file. "
            "If they really are split differently, write one, and add the other with "
            "fst.add_columns."
        )
    if ours.globbed and theirs.globbed:
        marks, other_marks = _marks(left), _marks(right)
        # Names that have nothing in common say nothing of how the files pair up.
        if not set(marks).isdisjoint(other_marks):
            for a, b, mark, other in zip(left, right, marks, other_marks, strict=True):
                if mark != other:
                    raise MismatchError(
                        f"{columns} are matched file by file, but that would pair {a} with {b}. "
                        "Look for a missing file. If the pairs are right, pass lists of paths to "
                        "fst.files."
                    )
    if list(left) == list(right) and ours.reader.stack and theirs.reader.stack:
        return
    for a, b, rows, other_rows in zip(
        left, right, ours.counts(options), theirs.counts(options), strict=True
    ):
        if rows != other_rows:
            raise MismatchError(
                f"{columns} need equally many rows in each pair of files, but {a} has {rows:,} and "
                f"{b} has {other_rows:,}. Nothing was written. Check that the two belong together."
            )


def _marks(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the words and numbers that tell each path from the others."""
    words = [[word.lstrip("0") for word in _WORD.findall(path.casefold())] for path in paths]
    # By place or by count, since the 4 of "layer4" must not cancel the number of file 4.
    if len(set(map(len, words))) == 1:
        varies = [len(set(place)) > 1 for place in zip(*words, strict=True)]
        return [tuple(compress(own, varies)) for own in words]
    shared = functools.reduce(operator.and_, map(Counter, words))
    return [tuple(sorted((Counter(own) - shared).elements())) for own in words]
