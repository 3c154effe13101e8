"""Labels that fit the room they have, and can still be told apart."""

import collections
import functools
import itertools
import os
import unicodedata
from collections.abc import Iterable

from featurestore._explore.markup import printable

# In ems. Widths here are counted in such characters.
_AVERAGE_WIDTH = 0.55
_LEAST_WIDTH = 6


def drawn_width(text: str) -> float:
    return sum(map(_character_width, text))


def brief(value: object) -> str:
    """Return a name for a title or an axis."""
    return _cut(printable(value), 40)


def shortened(values: Iterable[object], most: float) -> list[str]:
    """Return each value as a safe line about `most` characters wide. Unequal ones stay unequal."""
    texts = list(map(str, values))
    distinct = list(dict.fromkeys(texts))
    labels = _told_apart([printable(text, 2000) for text in distinct], most)
    counts, numbers = collections.Counter(labels), itertools.count(1)
    labels = [
        label if counts[label] == 1 else f"{_cut(label, most - 4)} ({next(numbers)})"
        for label in labels
    ]
    return list(map(dict(zip(distinct, labels, strict=True)).__getitem__, texts))


def _told_apart(texts: list[str], most: float) -> list[str]:
    """Cut the ends off. Where that leaves several alike, cut out what they share instead."""
    labels, alike = [_cut(text, most) for text in texts], collections.defaultdict(list)
    for place, label in enumerate(labels):
        alike[label].append(place)
    for places in alike.values():
        group = [texts[place] for place in places]
        if len(set(group)) < 2 or most < _LEAST_WIDTH:
            continue
        shared = os.path.commonprefix(group)  # noqa: RUF071
        # From the start of the word that differs, if that is near.
        word = shared.rpartition(" ")[2]
        start = len(shared) - len(word) * (drawn_width(word) < most / 3)
        head = _cut(shared, most / 3)
        tails = _told_apart([text[start:] for text in group], most - drawn_width(head))
        for place, tail in zip(places, tails, strict=True):
            labels[place] = head + tail
    return labels


def _cut(text: str, most: float) -> str:
    if drawn_width(text) <= most:
        return text
    ends, room = itertools.accumulate(map(_character_width, text)), most - drawn_width("…")
    return text[: sum(end <= room for end in ends)] + "…"


@functools.lru_cache(4096)
def _character_width(character: str) -> float:
    from matplotlib.font_manager import findfont, get_font

    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 1 / _AVERAGE_WIDTH
    font = get_font(findfont("DejaVu Sans"))
    if not font.get_char_index(ord(character)):
        return 1.0
    font.set_size(100, 72)
    return float(font.load_char(ord(character)).linearHoriAdvance) / 65536 / 100 / _AVERAGE_WIDTH
