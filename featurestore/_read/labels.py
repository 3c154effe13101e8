"""The classes of a column: its distinct values, their counts, and each row's code among them."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.identity import generation_bounds
from featurestore._plan.view import View
from featurestore._read.scan import scan_values

# Towards a limit on distinct values, this many characters of text count as one more value.
_CHARACTERS = 100


class Counts(NamedTuple):
    """Distinct values, sorted, and how often each occurs. All NaNs are one value, the last."""

    values: Array
    counts: Indices


class TooManyValuesError(Exception):
    """A column has more distinct values than the caller would hold."""


class Tally:
    """Counts the values of one array after another, and gives up past `most` distinct ones."""

    def __init__(self, dtype: np.dtype[Any], most: float = math.inf) -> None:
        self.objects: Counter[Any] = Counter()
        self._parts, self._most = [Counts(np.empty(0, dtype), np.empty(0, np.int64))], most

    def add(self, values: Array) -> None:
        if values.dtype == object:
            self.objects.update(values.ravel().tolist())
        elif (span := _short_span(values)) is not None:
            counts = np.bincount(np.subtract(values.ravel(), span.start, dtype=np.int64))
            distinct = (np.flatnonzero(counts) + span.start).astype(values.dtype)
            self._parts.append(Counts(distinct, counts[counts > 0]))
        else:
            self._parts.append(Counts(*np.unique(values, return_counts=True)))
        # Merging only when the new values outnumber the old keeps the work near n log n.
        if sum(len(part.values) for part in self._parts[1:]) > len(self._parts[0].values):
            self._merge()
        self._check()

    def result(self) -> Counts:
        if self.objects:
            texts = sorted(self.objects)
            counts = np.fromiter(map(self.objects.__getitem__, texts), np.int64, len(texts))
            return Counts(np.array(texts, object), counts)
        self._merge()
        self._check()
        if (values := self._parts[0].values).dtype.kind == "f":
            # With AVX-512, sorting float16 makes its NaN a signalling one, which warns when used.
            values[np.isnan(values)] = np.nan
        return self._parts[0]

    def _merge(self) -> None:
        if len(parts := [part for part in self._parts if len(part.values)]) > 1:
            values, counts = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(values, kind="stable")
            distinct, starts = np.unique(values[order], return_index=True)
            parts = [Counts(distinct, np.add.reduceat(counts[order], starts))]
        self._parts = parts or self._parts[:1]

    def _check(self) -> None:
        if self._most < math.inf:
            text = sum(map(len, self.objects)) / _CHARACTERS
            if max(len(self._parts[0].values), len(self.objects), text) > self._most:
                raise TooManyValuesError


def _short_span(values: Array) -> range | None:
    """Return the range of integers that lie so close that a table beats sorting and searching."""
    if values.dtype.kind not in "iu" or not values.size:
        return None
    low, high = int(values.min()), int(values.max())
    return range(low, high + 1) if high - low < values.size and high < 2**63 - 1 else None


def count_values(
    view: View, name: str, memory: int, *, most: float = math.inf, label: str | None = None
) -> Counts:
    """Count a column's values, or a ragged one's items. Past `most`, raise TooManyValuesError."""
    tally = Tally(view.spec(name).dtype, most)
    with closing(scan_values(view, name, memory, label=label)) as blocks:
        for block in blocks:
            tally.add(block)
    return tally.result()


def unique(view: View, name: str, memory: int, *, label: str | None = None) -> Array:
    """Return a column's distinct values, sorted. Texts are found sooner without counting them."""
    if not view.spec(name).values.is_text:
        return count_values(view, name, memory, label=label).values
    with closing(scan_values(view, name, memory, label=label)) as blocks:
        return np.array(sorted(set(chain.from_iterable(block.flat for block in blocks))), object)


def check_labels(view: View, name: str, purpose: str) -> None:
    """Refuse a column that does not hold one value a row."""
    spec = view.spec(name, purpose)
    if spec.is_ragged or spec.values.row_items != 1:
        raise ArgumentError(
            f"{view.location}: {purpose} needs a column with one value in each row, but {name!r} "
            f"holds {spec.describe()}."
        )


def encode_labels(values: Array, classes: Array) -> Indices:
    """Return the place of each value among the sorted `classes`, which must hold them all."""
    if values.dtype == classes.dtype and (span := _short_span(values)) is not None:
        table = classes.searchsorted(np.arange(span.start, span.stop).astype(values.dtype))
        return table.take(np.subtract(values, span.start, dtype=np.int64))
    if classes.dtype != object:
        return classes.searchsorted(values)
    distinct = list(set(values.flat))
    places = dict(zip(distinct, classes.searchsorted(np.array(distinct, object)), strict=True))
    codes = np.fromiter(map(places.__getitem__, values.flat), np.int64, values.size)
    return codes.reshape(values.shape)


def read_labels(view: View, name: str, memory: int, purpose: str) -> tuple[Array, Indices]:
    """Return a column's sorted classes, and each row's code, in the smallest signed dtype."""
    check_labels(view, name, purpose)
    classes = unique(view, name, memory)
    codes, done = np.empty(len(view), np.min_scalar_type(-len(classes) - 1)), 0
    with closing(scan_values(view, name, memory)) as blocks:
        for block in blocks:
            codes[done : done + len(block)] = encode_labels(block.ravel(), classes)
            done += len(block)
    return classes, codes


def is_missing(label: Any) -> bool:
    """Whether a label is empty text, NaN, or None, which is how `tolist` gives NaT."""
    if isinstance(label, str | bytes):
        return not label
    return label is None or (isinstance(label, float) and math.isnan(label))


def find_classes(views: Sequence[View], name: str, memory: int, option: str) -> Array:
    """Return the sorted labels of the views' whole stores, without the missing one.

    Raise if a later write has changed the place of an earlier label. `option` is how the user
    gives classes, with `...` in their place.
    """
    wholes = [view.select([name]).whole() for view in views]
    if len(wholes) > 1:
        wholes = list({view.fingerprint: view for view in wholes}.values())
    labels, *others = (unique(view, name, memory) for view in wholes)
    labels = np.unique(np.concatenate([labels, *others])) if others else labels
    is_class = np.array([not is_missing(label) for label in labels.tolist()], bool)
    classes: Array = labels[is_class]
    firsts = _first_generations(wholes, labels, memory)[is_class]
    if len(late := np.flatnonzero(firsts[:-1] > firsts[1:])):
        added, moved = classes[late[0] : late[0] + 2].tolist()
        written = classes[np.argsort(firsts, kind="stable")].tolist()
        raise SchemaError(
            f"{views[0].location}: a later write or part added the label {added!r} to column "
            f"{name!r}. It sorts before {moved!r}, whose code it would change. Give the classes: "
            "for a trained model, its own and then the new ones. In the order of their writes "
            f"that is {option.replace('...', f'[{listing(written)}]')}. A new model can take "
            f"{option.replace('...', f'store[{name!r}].unique()')}."
        )
    return classes


def _first_generations(wholes: Sequence[View], labels: Array, memory: int) -> Indices:
    """Return the number of the first generation that holds each label, in any of the stores."""
    generations = list(map(_numbered_generations, wholes))
    last = max(int(numbers.max(initial=0)) for _, numbers in generations)
    firsts = np.full(len(labels), last)
    for view, (starts, numbers) in zip(wholes, generations, strict=True):
        if not firsts.any():
            break
        done = 0
        with closing(scan_values(view, view.columns[0], memory)) as blocks:
            for block in blocks:
                edges = np.clip(np.r_[starts, len(view)], done, done + len(block))
                by_row = numbers.repeat(np.diff(edges) * (block.size // len(block)))
                np.minimum.at(firsts, encode_labels(block.ravel(), labels), by_row)
                done += len(block)
                if not firsts.any():
                    break
    return firsts


def _numbered_generations(view: View) -> tuple[Indices, Indices]:
    """Return the first row of each generation that has rows, and its number within its store.

    The parts of a glob count as one store that grows. Those of `concat` stand side by side.
    """
    starts = np.unique(generation_bounds(view))[:-1]
    stores = view.bounds[:-1][[not snapshot.is_later_part for snapshot in view.snapshots]]
    numbers = np.arange(len(starts))
    return starts, numbers - np.maximum.accumulate(numbers * np.isin(starts, stores))
