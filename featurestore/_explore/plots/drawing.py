"""Each plot, drawn on matplotlib Axes. `accessor.py` has the calls that users see."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array, Indices, Ragged, bounds_of
from featurestore._compute.passes import as_matrix
from featurestore._explore.markup import counted
from featurestore._explore.plots import pictures
from featurestore._explore.plots.colors import MISSING, PLAIN, Classes, Numbers
from featurestore._explore.plots.fonts import fit_fonts
from featurestore._explore.plots.labels import brief, drawn_width, shortened
from featurestore._explore.stats.embedding import Embedding
from featurestore._plan.budget import sample_bytes
from featurestore._plan.view import View
from featurestore._read.rows import read_lengths
from featurestore._read.scan import scan

# Users' text is never a formula.
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
# A heat map has at most about this many cells a side, and a grid this many pixels.
_SIDE = 1024
# The characters of captions that fit across a grid.
_LINE = 120
NAMED_BARS = 30
# No eye can match more colours than this to a legend.
_LEGEND_CLASSES = 20
# A bar this many times the median would flatten the others, as the zeros after a ReLU do.
_DWARFS = 20


def _axes(ax: Any, size: tuple[float, float] | None = None) -> Any:
    if ax is not None:
        return ax
    return require("matplotlib.pyplot", "Plotting").subplots(figsize=size, layout="constrained")[1]


def _label(ax: Any, title: str, note: str, x: str, y: str) -> None:
    """Give a plot its titles. This comes last, since it also finds fonts for all of its text."""
    ax.set_title(f"{title}\n{note}", fontsize="medium", **_AS_TYPED)
    ax.set_xlabel(x, **_AS_TYPED)
    ax.set_ylabel(y, **_AS_TYPED)
    bars = [drawn.colorbar.ax for drawn in ax.collections if drawn.colorbar]
    fit_fonts([ax, *bars])


def scatter(ax: Any, embedding: Embedding, colors: Classes | Numbers | None) -> Any:
    from matplotlib.colors import ListedColormap

    ax, count = _axes(ax), len(embedding.points)
    style = {"s": min(max(20_000 / count, 3), 30), "linewidths": 0, "alpha": 0.8}
    if colors is None:
        ax.scatter(*embedding.points.T, color=PLAIN, **style)
    elif isinstance(colors, Classes):
        order = np.argsort(colors.priority(), kind="stable")
        scale = {"cmap": ListedColormap(colors.palette), "vmin": 0, "vmax": len(colors.palette)}
        ax.scatter(*embedding.points[order].T, c=colors.shades()[order] + 0.5, **scale, **style)
        _legend(ax, colors)
    else:
        order = np.argsort(colors.priority(), kind="stable")
        scale = {"cmap": colors.colormap, "vmin": colors.low, "vmax": colors.high}
        x, y = embedding.points[order].T
        dots = ax.scatter(x, y, c=colors.values[order], plotnonfinite=True, **scale, **style)
        bar = ax.figure.colorbar(dots, ax=ax, extend=colors.beyond)
        bar.set_label(colors.title, **_AS_TYPED)
        if colors.dtype.kind in "mM":
            ticks = np.linspace(colors.low, colors.high, 5)
            bar.set_ticks(ticks, labels=list(map(colors.format, ticks)))
    _label(ax, embedding.title, embedding.note, *embedding.axes)
    return ax


def _legend(ax: Any, colors: Classes) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.lines import Line2D

    listed = colors.commonest(_LEGEND_CLASSES)
    title = colors.title
    if not 0 < len(listed) == len(colors.names):
        title += f" ({colors.extent})" + f"\nthe {len(listed)} commonest" * bool(listed)
    legend = ax.legend(
        [
            Line2D([], [], marker="o", linestyle="", color=to_rgba(colors.color(code)))
            for code in listed
        ],
        # The names are set afterwards, as matplotlib may skip one that starts with an underscore.
        ["class"] * len(listed),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
        labelspacing=0.3,
    )
    legend.get_title().set(**_AS_TYPED)
    for text, name in zip(legend.get_texts(), shortened(colors.names[listed], 40), strict=True):
        text.set(text=name, **_AS_TYPED)


def _class_ticks(classes: Array, most: int) -> dict[int, str]:
    """Return the names of at most `most` classes, evenly spaced, by their place."""
    places = np.linspace(0, len(classes) - 1, min(most, len(classes))).round().astype(int)
    return dict(zip(places.tolist(), shortened(classes[places], 40), strict=True))


def histogram(ax: Any, counts: Array, edges: Array, what: str, note: str, log: bool | None) -> Any:
    ax = _axes(ax)
    ax.bar(edges[:-1], counts, np.diff(edges), align="edge", color=PLAIN)
    if counts.any() and (
        counts.max() > _DWARFS * np.median(counts[counts > 0]) if log is None else log
    ):
        ax.set_yscale("log")
    _label(ax, f"Values of {what}", note, what, "count")
    return ax


def bars(ax: Any, counts: Any, name: str, note: str) -> Any:
    """Draw a Series of counts that has the commonest class first."""
    name, few = brief(name), len(counts) <= NAMED_BARS
    low, high = counts.iloc[-1], counts.iloc[0]
    span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    note += f" in {counted(len(counts), 'class', 'classes')}, {span} each"
    ax = _axes(ax)
    if few:
        counts = counts.sort_index()
        ax.bar(range(len(counts)), counts.to_numpy(), color=PLAIN)
    else:
        # A step for each run of equal counts keeps a million classes quick to draw.
        heights = counts.to_numpy()
        starts = np.flatnonzero(np.diff(heights, prepend=0))
        ax.stairs(heights[starts], np.append(starts, len(heights)) - 0.5, fill=True, color=PLAIN)
    ticks = _class_ticks(counts.index.to_numpy(), NAMED_BARS if few else 15)
    crowded = len(ticks) * max(map(drawn_width, ticks.values())) > 50
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(list(ticks), list(ticks.values()), **slant, **_AS_TYPED)
    ax.locator_params(axis="y", integer=True)
    if high > _DWARFS * counts.median():
        ax.set(yscale="log", ylim=(low / 2, high * 2))
    _label(ax, f"Balance of {name}", note, name if few else f"{name}, commonest first", "rows")
    return ax


def _each_row(view: View, memory: int) -> Iterator[Array]:
    with closing(scan(view, sample_bytes(memory))) as blocks:
        for block in blocks:
            rows = block[view.columns[0]]
            yield from rows.tolist() if isinstance(rows, Ragged) else rows


def heat_map(ax: Any, view: View, names: list[str], side: str, note: str, memory: int) -> Any:
    """Draw a strip for each row of a view of one column. A ragged row has a line for each item."""
    from matplotlib import colormaps

    (name,) = view.columns
    spec = view.spec(name)
    stacked = spec.is_ragged and spec.values.row_items > 1
    lengths: Indices = read_lengths(view, name) if spec.is_ragged else np.ones(len(view), np.int64)
    along_items = spec.is_ragged and not stacked
    width = max(int(lengths.max()), 1) if along_items else spec.values.row_items
    across = -(-width // _SIDE)
    down = max(-(-int(lengths.sum()) // _SIDE), 1) if stacked else 1
    bounds = bounds_of(np.maximum(-(-lengths // down), 1) if stacked else [1] * len(view))
    cells = np.full((bounds[-1], -(-width // across)), np.nan)
    for start, row in zip(bounds.tolist(), _each_row(view, memory), strict=False):
        if np.size(row):
            lines = (
                pictures.narrowed(as_matrix(row), down, 0) if stacked else np.reshape(row, (1, -1))
            )
            strip = pictures.narrowed(lines, across, 1)
            cells[start : start + len(strip), : strip.shape[1]] = strip
    finite = cells[np.isfinite(cells)]
    # A few outliers would otherwise take up the whole scale.
    low, high = np.percentile(finite, [0.5, 99.5]) if len(finite) else (0, 1)
    clipped = low < high and len(finite) > 1000
    ax = _axes(ax)
    image = ax.imshow(
        cells,
        cmap=colormaps["viridis"].with_extremes(bad=MISSING),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, cells.shape[1] * across - 0.5, len(cells), 0),
        **({"vmin": low, "vmax": high} if clipped else {}),
    )
    ax.figure.colorbar(image, ax=ax, label="value", extend="both" if clipped else "neither")
    ticks = _class_ticks(np.array(names, object), 16)
    middles = (bounds[:-1] + bounds[1:]) / 2
    ax.set_yticks(middles[list(ticks)], list(ticks.values()), **_AS_TYPED)
    ax.locator_params(axis="x", integer=True)
    if stacked:
        ax.hlines(bounds[1:-1], *ax.get_xlim(), color="white", linewidth=0.8)
        side += f" (its items run down{f', in means of {down:,}' * (down > 1)})"
    x = ("item" if along_items else "feature") + f" (means of {across:,})" * (across > 1)
    _label(ax, f"Rows of {brief(name)}", note, x, side)
    return ax


def grid(ax: Any, view: View, names: list[str], side: str, note: str, memory: int) -> Any:
    """Draw each row of a view of one column as a picture, with its name above."""
    (name,) = view.columns
    spec, across = view.spec(name), min(max(math.ceil(math.sqrt(2 * len(view))), 8), len(view))
    tallest = 4.5
    # A few pictures can spare the room for long names.
    widest = max(*(drawn_width(name[:_LINE]) for name in names), 1)
    if len(view) <= 48 and (fitting := max(int(_LINE / widest), 5)) < across:
        across, tallest = fitting, 14
    most, down = max(_SIDE // across, 1), -(-len(view) // across)
    rows = _each_row(view, memory)
    images = pictures.to_rgb(np.stack([pictures.as_image(row, spec, most) for row in rows]))
    height, width = images.shape[1:3]
    cell = (height + max(round(0.25 * width), 1), width + max(round(0.06 * width), 1))
    sheet = np.zeros((down * cell[0], across * cell[1], 4), np.uint8)
    natural = 7.2 * sheet.shape[0] / sheet.shape[1]
    ax = _axes(ax, (7.5, min(natural, tallest) + 0.9))
    # A tall sheet is drawn narrower.
    captions = shortened(names, _LINE / across * min(tallest / natural, 1))
    for number, (image, text) in enumerate(zip(images, captions, strict=True)):
        top, left = (number // across + 1) * cell[0] - height, number % across * cell[1]
        sheet[top : top + height, left : left + width] = np.insert(image, 3, 255, axis=2)
        if across <= 16:
            place = (left + width / 2 - 0.5, top - 0.5)
            ax.text(*place, text, ha="center", va="bottom", fontsize="x-small", **_AS_TYPED)
    ax.imshow(sheet, interpolation="nearest")
    ax.set(xticks=[], yticks=[], frame_on=False)
    shape = " x ".join(map(str, spec.values.row_shape))
    _label(ax, f"Rows of {brief(name)}", note, f"captioned by {side}", f"{shape} each")
    return ax
