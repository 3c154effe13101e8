"""A colour for each point: by its class, or by a number."""

import colorsys
import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._compute.matrices import is_label
from featurestore._errors import ArgumentError, CorruptStoreError
from featurestore._explore.markup import counted
from featurestore._explore.plots.labels import brief
from featurestore._plan.view import View, index_array
from featurestore._read.labels import (
    Tally,
    TooManyValuesError,
    check_labels,
    count_values,
    encode_labels,
)
from featurestore._read.pairing import in_view_order
from featurestore._read.scan import scan_values

PLAIN = "#1f77b4"
MISSING = "#9e9e9e"
# A shade is a place in a palette of at most this many colours, so a point's colour takes a byte.
SHADES = 250
# What `Store.audit` calls its scores, and its columns that hold another row's position or -1.
SCORES = ("doubt", "outlier")
FLAGS = ("duplicate_of", "leak")
# Both ends show on white and on black, and the eye goes to the high one.
_SCORE_RAMP = ("#9db4c8", "#e8c15a", "#f07f2e", "#d7191c")
# It is no share of `memory`, since a class's colour must not depend on that.
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Source:
    """What to colour by: a column, or else `values`, with one for each row of the view."""

    name: str
    values: Array | None = None

    def dtype(self, view: View) -> np.dtype[Any]:
        return view.spec(self.name).dtype if self.values is None else self.values.dtype

    def is_flag(self, view: View) -> bool:
        return self.name in FLAGS and self.dtype(view).kind == "i"


@dataclass(frozen=True)
class Classes:
    """`codes` gives each point's class, as an index of `names`, `counts` and `class_shades`.

    Names are sorted, and counts are of the whole view. Where classes are too many to list there
    are no names, and a code is a hash.
    """

    title: str
    codes: Array
    names: Array
    counts: Array
    class_shades: Array
    palette: tuple[str, ...]
    # Whether the classes are no and yes, of which the second must stand out.
    flags: bool = False

    @property
    def extent(self) -> str:
        count = len(self.names)
        return counted(count, "class", "classes") if count else "too many classes to list"

    def shades(self) -> Array:
        return np.asarray(self.class_shades[self.codes])

    def priority(self) -> Array:
        """Points with more of it are drawn over the others."""
        return self.codes * self.flags

    def color(self, code: int) -> str:
        return str(self.palette[self.class_shades[code]])

    def commonest(self, most: int, among: Array | None = None) -> list[int]:
        """Return the codes of the commonest classes: in order of name, if that is all of them."""
        codes = np.arange(len(self.names)) if among is None else np.flatnonzero(among)
        if len(codes) > most:
            codes = codes[np.argsort(-self.counts[codes], kind="stable")[:most]]
        return list(codes.tolist())


@dataclass(frozen=True)
class Numbers:
    """`values` place the points on `colormap`, from `low` to `high`. NaN means unknown.

    `beyond` names the ends of the scale that outliers pass, as a colour bar's `extend` does.
    """

    title: str
    values: Array
    low: float
    high: float
    colormap: Any
    dtype: np.dtype[Any]
    beyond: str

    @property
    def palette(self) -> tuple[str, ...]:
        """The colours from `low` to `high`, and then that of an unknown value."""
        return (*_hex(self.colormap(np.linspace(0, 1, SHADES))), MISSING)

    def shades(self) -> Array:
        # Halving keeps the span finite at the ends of float64.
        shares = (self.values / 2 - self.low / 2) / (self.high / 2 - self.low / 2)
        shades: Array = np.minimum(shares.clip(0, 1) * SHADES, SHADES - 1)
        return np.nan_to_num(shades, nan=SHADES).astype(np.uint8)

    def priority(self) -> Array:
        return np.nan_to_num(self.values, nan=-np.inf)

    def format(self, value: float) -> str:
        """Return a place on the scale, with enough digits to tell it from the next shade's."""
        if self.dtype.kind in "mM":
            return str(np.array(round(value)).astype(self.dtype))
        size = max(abs(self.low), abs(self.high)) / (self.high / 2 - self.low / 2)
        return f"{value:.{3 + max(int(np.log10(size)), 0)}g}"

    def exact(self, value: float) -> str:
        """Return a value with all the digits that `parse` needs to give it back."""
        if self.dtype.kind in "mM":
            return self.format(value)
        return str(self._float(value)).removesuffix(".0")

    def parse(self, text: str) -> float:
        """Return a typed value, rounded as the stored ones are; or raise ValueError."""
        if self.dtype.kind == "M":
            value = float(np.datetime64(text.strip()).astype(self.dtype).astype(np.int64))
        else:
            value = float(self._float(float(text.split()[0] if self.dtype.kind == "m" else text)))
        if not np.isfinite(value):
            raise ValueError(text)
        return value

    @np.errstate(over="ignore")
    def _float(self, value: float) -> Any:
        return (self.dtype.type if self.dtype.kind == "f" else float)(value)


def check_color(view: View, color: Any, categorical: bool | None = None) -> Source:
    """Check `color`: a column's name, or one value a row."""
    if isinstance(color, str):
        check_labels(view, color, "color")
        source = Source(color)
    else:
        values = index_array(in_view_order(view, color, "color"))
        if values.shape not in ((len(view),), (len(view), 1)):
            raise ArgumentError(
                f"{view.location}: color is a column's name, or one value for each of the "
                f"{len(view):,} rows; this has shape {values.shape}."
            )
        name = getattr(color, "name", None)
        source = Source("color" if name in (None, "") else str(name), values.ravel())
    if categorical is not None and not categorical and source.dtype(view).kind not in "biufmM":
        raise ArgumentError(
            f"{brief(source.name)!r} holds no real numbers, so it can only be categorical."
        )
    return source


def coloring(
    view: View, source: Source, positions: Indices, categorical: bool | None, memory: int
) -> Classes | Numbers:
    """Colour the rows at `positions`. By default, floats and times are numbers."""
    from matplotlib import colormaps
    from matplotlib.colors import LinearSegmentedColormap

    title, dtype = brief(source.name), source.dtype(view)

    def at_points(convert: Callable[[Array], Array]) -> Array:
        if source.values is not None:
            return convert(source.values[positions])
        return _read(view, source.name, positions, convert, memory)

    if categorical is None and (dtype.kind == "b" or source.is_flag(view)):
        return _flags(view, source, positions, memory)
    if dtype.kind not in "fmM" if categorical is None else categorical:
        try:
            names, counts, codes = _classes(view, source, positions, memory)
        except TooManyValuesError:
            none, shades = np.empty(0, np.int64), np.arange(SHADES, dtype=np.uint8)
            return Classes(title, at_points(_hashed), none, none, shades, _class_palette())
        shades = _class_shades(view, source, names, memory)
        return Classes(title, codes, names, counts, shades, _class_palette())
    values = at_points(lambda values: np.where(np.isfinite(values), values.astype(float), np.nan))
    low, high = np.nan_to_num([np.fmin.reduce(values), np.fmax.reduce(values)]).tolist()
    # A doubt is a probability, and its few high values are the point of it.
    inner = (low, high) if source.name == "doubt" else _without_outliers(values, low, high)
    beyond = ("neither", "min", "max", "both")[(inner[0] > low) + 2 * (inner[1] < high)]
    margin = max(abs(low) / 100, 0.5) if low == high else 0
    # The ends of viridis would vanish on black, and on white.
    ramp: Any = colormaps["viridis"](np.linspace(0.3, 0.95, 32))
    ramp = _SCORE_RAMP if source.name in SCORES else ramp
    colormap = LinearSegmentedColormap.from_list("scale", ramp).with_extremes(bad=MISSING)
    return Numbers(title, values, inner[0] - margin, inner[1] + margin, colormap, dtype, beyond)


def _without_outliers(values: Array, low: float, high: float) -> tuple[float, float]:
    """Move in an end of the scale that only a hundredth of the values, far out, come near."""
    known = values[~np.isnan(values)]
    if len(known) < 20:
        return low, high
    few = -(-len(known) // 100)
    first, last = np.partition(known, [few, len(known) - 1 - few])[[few, -1 - few]].tolist()
    far = 2 * (last - first) or np.inf
    return first if first - low > far else low, last if high - last > far else high


def _read(
    view: View, name: str, positions: Indices, convert: Callable[[Array], Array], memory: int
) -> Array:
    """Return a column's values at `positions`, converted as they are read, since text is large."""
    if len(positions) < len(view) // 2:
        rows, positions = np.unique(positions, return_inverse=True)
        view = view.take(rows)
    with closing(scan_values(view, name, memory)) as blocks:
        return np.asarray(np.concatenate([convert(block.ravel()) for block in blocks])[positions])


def _flags(view: View, source: Source, positions: Indices, memory: int) -> Classes:
    plain = source.dtype(view).kind == "b"

    def is_set(values: Array) -> Array:
        return values if plain else values >= 0

    if source.values is None:
        with closing(scan_values(view, source.name, memory)) as blocks:
            count = sum(np.count_nonzero(is_set(block)) for block in blocks)
        flagged = _read(view, source.name, positions, is_set, memory)
    else:
        count, flagged = np.count_nonzero(is_set(source.values)), is_set(source.values[positions])
    return Classes(
        brief(source.name),
        flagged.astype(np.uint8),
        np.array(["False", "True"] if plain else ["none", "flagged"], object),
        np.array([len(view) - count, count]),
        np.arange(2, dtype=np.uint8),
        (_SCORE_RAMP[0], _SCORE_RAMP[-1]),
        flags=True,
    )


def _classes(
    view: View, source: Source, positions: Indices, memory: int
) -> tuple[Array, Array, Array]:
    """Return the view's sorted classes, their counts, and the codes of the rows at `positions`."""
    name, values = source.name, source.values
    if values is not None and values.dtype.kind not in "OUT":
        names, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        return names, counts, codes[positions].astype(np.int32)
    if values is not None:
        # An array of objects may mix text with None or NaN, which cannot be sorted together.
        names, codes = _encode_texts([list(map(str, values))])
    elif view.spec(name).values.is_text and len(positions) >= len(view) // 2:
        # Text is slow to read, and with a code for most rows anyway, once is enough.
        with closing(scan_values(view, name, memory)) as blocks:
            names, codes = _encode_texts((b.ravel().tolist() for b in blocks), _MOST_CLASSES)
    else:
        names, counts = count_values(view, name, memory, most=_MOST_CLASSES)
        codes = _read(view, name, positions, lambda b: encode_labels(b, names), memory)
        return names, counts, codes.astype(np.int32)
    return names, np.bincount(codes), codes[positions]


def _encode_texts(blocks: Iterable[list[str]], most: float = np.inf) -> tuple[Array, Array]:
    """Return the distinct texts, sorted, and each text's place among them."""
    seen: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    tally, parts = Tally(np.dtype(object), most), []
    for block in blocks:
        parts.append(np.fromiter(map(seen.__getitem__, block), np.int32, len(block)))
        tally.add(np.array(list(seen)[len(tally.objects) :], object))
    names = tally.result().values
    places = np.argsort([seen[name] for name in names]).astype(np.int32)
    return names, places[np.concatenate(parts)]


def _class_shades(view: View, source: Source, names: Array, memory: int) -> Array:
    """Shade each class by its place among the whole store's, so that all views agree.

    Values that are not from a column, such as predictions, take the shades of the labels.
    """
    whole, columns = view.whole(), [source.name]
    if source.values is not None:
        columns += view.columns if source.name == "suggested" else ["y"]
    elif view.rows == whole.rows:
        columns = []
    for name in dict.fromkeys(columns):
        if name not in view.columns or not is_label(view.spec(name)):
            continue
        # A view may have been made to leave out damaged rows.
        with suppress(CorruptStoreError):
            try:
                stored, _ = count_values(whole, name, memory, most=_MOST_CLASSES)
            except TooManyValuesError:
                if source.values is None:
                    return _hashed(names)
                continue
            places = {text: place for place, text in enumerate(map(str, stored))}
            if all(str(value) in places for value in names):
                return np.array([places[str(value)] % SHADES for value in names], np.uint8)
    return (np.arange(len(names)) % SHADES).astype(np.uint8)


def _hashed(values: Array) -> Array:
    if values.dtype.kind in "iu":
        return (values.astype(np.uint64) % SHADES).astype(np.uint8)
    texts = (str(value).encode(errors="replace") for value in values)
    return np.fromiter((zlib.crc32(text) % SHADES for text in texts), np.uint8, len(values))


@functools.cache
def _class_palette() -> tuple[str, ...]:
    from matplotlib import colormaps

    # tab20 pairs each strong colour with a pale one. The strong ones go first.
    pairs = colormaps["tab20"](np.arange(20))
    # Steps of the golden ratio keep the hues of any few consecutive classes apart.
    others = [
        colorsys.hls_to_rgb(place * 0.618034 % 1, (0.42, 0.54, 0.66)[place % 3], 0.7)
        for place in range(SHADES - len(pairs))
    ]
    return _hex([*pairs[::2], *pairs[1::2], *others])


def _hex(colors: Iterable[Any]) -> tuple[str, ...]:
    from matplotlib.colors import to_hex

    return tuple(map(to_hex, colors))
