"""Fonts for text that matplotlib's own cannot draw, such as Chinese."""

import functools
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from featurestore._errors import warn

# It draws a box for any character. matplotlib has it from 3.11 on.
_PLACEHOLDERS = "Last Resort High-Efficiency"


def fit_fonts(artists: Iterable[Any]) -> None:
    """Add installed fonts to the texts that need them, and warn once of what none can draw."""
    from matplotlib.font_manager import findfont
    from matplotlib.text import Text

    texts = [t for artist in artists for t in artist.findobj(Text) if not t.get_text().isascii()]
    missing = {
        text: set(map(ord, text.get_text().replace("\n", "")))
        - _characters(findfont(text.get_fontproperties()))
        for text in texts
    }
    if not (wanted := frozenset[int]().union(*missing.values())):
        return
    families, left = _families(wanted)
    for text in filter(missing.get, texts):
        text.set_fontfamily([*text.get_fontfamily(), *families])
    if left:
        if _PLACEHOLDERS not in families:
            # matplotlib would warn of each character, whenever the figure is drawn.
            warnings.filterwarnings("ignore", rf"Glyph ({'|'.join(map(str, left))}) ")
        warn(
            f"No font that matplotlib knows can draw {''.join(map(chr, left[:8]))!r}, so the plot "
            "shows boxes. Install one, such as Noto Sans CJK, and delete the list of fonts in "
            "matplotlib.get_cachedir(). store.explore() uses the browser's fonts."
        )


def _families(wanted: frozenset[int]) -> tuple[list[str], list[int]]:
    """Return families that have these characters, and the characters that none has."""
    from matplotlib.font_manager import fontManager

    fonts = [font for font in fontManager.ttflist if font.style == "normal"]
    # Of a family's files, the one nearest to regular weight comes last, and so is kept.
    fonts.sort(key=lambda font: (font.weight == 400, font.name))
    files = {font.name: font.fname for font in fonts}
    has = {
        name: wanted & _characters(file)
        for name, file in files.items()
        if not name.replace(" ", "").lstrip(".").startswith("LastResort")
    }
    families, left = [], set(wanted)
    for name in sorted(has, key=lambda name: (-len(has[name]), "Sans" not in name)):
        if left & has[name]:
            families.append(name)
            left -= has[name]
    return families + [_PLACEHOLDERS] * (bool(left) and _PLACEHOLDERS in files), sorted(left)


@functools.lru_cache(4)
def _characters(file: str) -> frozenset[int]:
    from matplotlib.font_manager import get_font

    # matplotlib's list may name a font that has since been removed.
    with suppress(OSError, RuntimeError):
        return frozenset(get_font(file).get_charmap())
    return frozenset()
