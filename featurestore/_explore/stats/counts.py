"""How often each value occurs in a column."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sized
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._plan.view import View
from featurestore._read.scan import scan_values

# Towards a limit on distinct values, this many characters of text count as one more value.
_CHARACTERS = 100


class TooManyValuesError(Exception):
    """A column has more distinct values than the caller would hold."""


def count_values(
    view: View, name: str, memory: int, *, most: float = math.inf, label: str | None = None
) -> tuple[Array, Array]:
    """Return a column's distinct values, sorted, and their counts. It gives up past `most`."""
    spec = view.spec(name)
    texts: Counter[str] = Counter()
    found = [(np.empty(0, spec.dtype), np.empty(0, np.int64))]
    with closing(scan_values(view, name, memory, label=label)) as blocks:
        for block in blocks:
            if spec.values.is_text:
                texts.update(block.flat)
            else:
                found.append(np.unique(block, return_counts=True))
            # Merging only when the new values outnumber the old keeps the work near n log n.
            if sum(len(values) for values, _ in found[1:]) > len(found[0][0]):
                found = [_merge(found)]
            _check(found[0][0], texts, most)
    values, counts = _merge(found)
    _check(values, texts, most)
    if texts:
        values = np.array(sorted(texts), object)
        counts = np.array([texts[text] for text in values], np.int64)
    return values, counts


def encode_texts(blocks: Iterable[list[Any]], most: float = math.inf) -> tuple[Array, Array]:
    """Return the distinct texts, sorted, and each text's place among them."""
    seen: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    parts = []
    for block in blocks:
        parts.append(np.fromiter(map(seen.__getitem__, block), np.int32, len(block)))
        _check((), seen, most)
    names = sorted(seen)
    places = np.argsort([seen[name] for name in names]).astype(np.int32)
    return np.array(names, object), places[np.concatenate(parts)]


def _check(numbers: Sized, texts: Collection[Any], most: float) -> None:
    if most < math.inf and max(len(numbers), len(texts), sum(map(len, texts)) / _CHARACTERS) > most:
        raise TooManyValuesError


def _merge(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = np.unique(values, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, places, counts)
    return distinct, totals
