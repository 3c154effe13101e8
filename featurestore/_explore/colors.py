"""A colour for each point, and the key that explains them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError
from featurestore._explore.markup import printable
from featurestore._plan.view import View, index_array
from featurestore._search.features import labels_at

PLAIN = "#1f77b4"
MISSING = "#9e9e9e"
# More classes than this get a colour bar: no eye can match so many colours to a legend.
_LEGEND_CLASSES = 20
_BAR_TICKS = 11


@dataclass(frozen=True)
class Coloring:
    """`values` place the points on `colormap`, from `low` to `high`. NaN means unknown.

    Classes are numbered in sorted order, and `ticks` names all of them or an even choice.
    """

    title: str
    values: Array
    colormap: Any
    low: float
    high: float
    ticks: dict[int, str] | None = None
    has_legend: bool = False

    def rgba(self, values: Any) -> Array:
        shares = (np.asarray(values) - self.low) / (self.high - self.low)
        return np.asarray(self.colormap(shares))


def color_values(view: View, color: Any, positions: Indices) -> tuple[str, Array]:
    """Return a name for `color`, a column's name or one value a row, and its values at points."""
    if isinstance(color, str):
        return color, labels_at(view, color, positions, "color")
    values = index_array(color)
    if values.shape not in ((len(view),), (len(view), 1)):
        raise ArgumentError(
            f"{view.location}: color is a column's name, or one value for each of the "
            f"{len(view):,} rows; this has shape {values.shape}."
        )
    return str(getattr(color, "name", None) or "color"), values[positions].ravel()


def coloring(title: str, values: Array, categorical: bool | None) -> Coloring:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    title = printable(title, 40)
    if categorical is None:
        categorical = values.dtype.kind != "f"
    if not categorical:
        if values.dtype.kind not in "biuf":
            raise ArgumentError(f"{title!r} holds no real numbers, so it can only be categorical.")
        numbers = np.where(np.isfinite(values), values.astype(np.float64), np.nan)
        low, high = np.nan_to_num([np.fmin.reduce(numbers), np.fmax.reduce(numbers)]).tolist()
        margin = max(abs(low) / 100, 0.5) if low == high else 0
        colormap = colormaps["viridis"].with_extremes(bad=MISSING)
        return Coloring(title, numbers, colormap, low - margin, high + margin)
    # An array of objects may mix text with None or NaN, which cannot be sorted together.
    keys = np.array(list(map(str, values)), object) if values.dtype == object else values
    classes, codes = np.unique(keys, return_inverse=True)
    count, few = len(classes), len(classes) <= _LEGEND_CLASSES
    if few:
        # tab20 pairs each strong colour with a pale one. The strong ones go first.
        pairs = colormaps["tab20"](np.arange(20))
        colormap = ListedColormap(np.concatenate([pairs[::2], pairs[1::2]])[:count])
    else:
        colormap, title = colormaps["turbo"], f"{title} ({count:,} classes)"
    ticks = class_ticks(classes, count if few else _BAR_TICKS)
    return Coloring(title, codes, colormap, -0.5, count - 0.5, ticks, few)


def class_ticks(classes: Array, most: int) -> dict[int, str]:
    """Return the names of at most `most` classes, evenly spaced, by their place."""
    places = np.linspace(0, len(classes) - 1, min(most, len(classes))).round().astype(int)
    return {place: printable(classes[place], 40) for place in places.tolist()}
