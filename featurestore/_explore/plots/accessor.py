"""`store.plot`: the plots that users call. Each checks its arguments, reads, and then draws."""

from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size, whole_number
from featurestore._base.optional import require
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute import matrices
from featurestore._compute.passes import as_matrix
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._explore.markup import counted, sample_note
from featurestore._explore.plots import drawing, pictures
from featurestore._explore.plots.colors import check_color, coloring
from featurestore._explore.plots.labels import brief
from featurestore._explore.stats.embedding import embed
from featurestore._plan.budget import sample_bytes, sample_read_memory
from featurestore._plan.view import View
from featurestore._read.labels import check_labels
from featurestore._read.scan import scan_values

_MOST_ROWS = 1024
_MOST_BINS = 10_000


class Plots:
    """Plots of a store. Each takes `ax=` and returns the matplotlib Axes.

    A plot that shows a sample says so in its title. Samples are drawn evenly from the whole view,
    repeat for the same `seed`, and shrink to fit `memory`.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __repr__(self) -> str:
        return "<Plots: embedding, distribution, rows, balance>"

    @one_bar
    def embedding(
        self,
        column: str = "x",
        *,
        color: Any = None,
        categorical: bool | None = None,
        reducer: Any = None,
        sample: int = 5000,
        seed: int | None = 0,
        ax: Any = None,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> Any:
        """Scatter a sample of rows in two dimensions. A ragged row is placed by its mean.

        Parameters
        ----------
        color
            A column's name, or an array with one value for each row of the view.
        categorical
            Whether `color` holds classes. By default floats and times are numbers, and all else
            classes. A class has the same colour in every view of a store.
        reducer
            In place of PCA: an object with `fit_transform`, such as `TSNE()` or `UMAP()`, of which
            a copy is fitted to the sample; or a function such as `pca.transform`. Its own memory
            is not counted.
        sample, seed
            The most rows to draw, and what fixes their choice.
        ax
            The Axes to draw on and return. By default it is a new figure's.
        memory, progress
            The budget that the sample shrinks to fit, and whether to show a bar.

        Examples
        --------
        >>> ax = store.plot.embedding("x", color="y")
        """
        view, budget = self._checked(column, ax), parse_size(memory)
        # A mistake here should not wait for a slow reducer.
        source = None if color is None else check_color(view, color, categorical)
        most = whole_number(sample, "sample", minimum=1)
        placed = embed(view, column, reducer, most, seed, budget, progress=progress)
        if source is None:
            return drawing.scatter(ax, placed, None)
        colors = coloring(view, source, placed.positions, categorical, budget)
        return drawing.scatter(ax, placed, colors)

    @one_bar
    def distribution(
        self,
        column: str = "x",
        *,
        feature: int | None = None,
        bins: int = 60,
        log: bool | None = None,
        sample: int = 5000,
        seed: int | None = 0,
        ax: Any = None,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> Any:
        """Draw a histogram of the values in a sample of rows. For classes, draw `balance`.

        A column holds classes if it has one text a row, or one of a few integers.

        Parameters
        ----------
        feature
            Show one feature only: its position in a flattened row, as in `describe().iloc`.
        log
            Whether counts are on a log scale. By default they are if one bar dwarfs the rest.
        bins
            The most bars.
        sample, seed, ax, memory, progress
            As in `embedding`.
        """
        view, budget = self._checked(column, ax), parse_size(memory)
        spec = view.spec(column)
        if spec.values.is_text:
            return self.balance(column, ax=ax, memory=memory, progress=progress)
        width = matrices.numeric_spec(view, column, "a histogram").values.row_items
        if whole_number(bins, "bins", minimum=1) > _MOST_BINS:
            raise ArgumentError(f"bins is at most {_MOST_BINS:,}, not {bins:,}.")
        if feature is not None and whole_number(feature, "feature") >= width:
            raise ArgumentError(
                f"{view.location}: column {column!r} has features 0 to {width - 1}, not {feature}."
            )
        positions = matrices.within(
            view, column, matrices.draw(view, sample, seed), sample_bytes(budget)
        )
        label, parts, missing = "Sampling" if progress else None, [], 0
        with closing(
            scan_values(view.take(positions), column, sample_read_memory(budget), label=label)
        ) as blocks:
            for block in blocks:
                values = block if feature is None else as_matrix(block)[:, feature]
                parts.append(values[np.isfinite(values)])
                missing += values.size - len(parts[-1])
        whole = matrices.is_label(spec) and spec.dtype.kind != "f"
        if whole and len(np.unique(np.concatenate(parts))) <= min(bins, drawing.NAMED_BARS):
            return self.balance(column, ax=ax, memory=memory, progress=progress)
        note = sample_note(len(positions), len(view))
        note += f"; {counted(missing, 'value')} not finite, left out" if missing else ""
        what = brief(column) + ("" if feature is None else f", feature {feature}")
        return drawing.histogram(ax, *_count(parts, bins), what, note, log)

    def rows(
        self,
        column: str = "x",
        *,
        indices: Any = None,
        label: Any = None,
        images: bool | None = None,
        sample: int = 32,
        seed: int | None = 0,
        ax: Any = None,
        memory: Size = DEFAULT_MEMORY,
    ) -> Any:
        """Show a sample of rows as a heat map, or as a grid where they are images.

        Parameters
        ----------
        indices
            The positions to show, in place of a sample; at most 1,024.
        label
            What to name the rows by, in place of their positions: a column, or a name for each
            of `indices`.
        images
            Whether rows are images. By default they are if they are roughly square, with one,
            three or four channels first or last, or with none.
        sample, seed, ax, memory
            As in `embedding`.
        """
        view = self._checked(column, ax)
        spec = matrices.numeric_spec(view, column, "a picture of rows")
        if images and pictures.image_axes(spec) is None:
            raise ArgumentError(
                f"{view.location}: column {column!r} holds {spec.describe()}, but an image is "
                "(height, width), or has 1, 3 or 4 channels first or last. Leave out images=True."
            )
        if indices is None:
            positions = np.sort(matrices.draw(view, sample, seed))
            note = sample_note(len(positions), len(view))
        else:
            positions = view.check_positions(indices)
            note = f"{len(positions):,} chosen of {counted(len(view), 'row')}"
        if not 0 < len(positions) <= _MOST_ROWS:
            raise ArgumentError(f"A plot shows 1 to {_MOST_ROWS:,} rows, not {len(positions):,}.")
        side, names = _row_names(view, label, positions, chosen=indices is not None)
        as_grid = pictures.holds_images(spec) if images is None else images
        return (drawing.grid if as_grid else drawing.heat_map)(
            ax,
            view.select([column]).take(positions),
            list(map(str, names)),
            brief(side),
            note,
            parse_size(memory),
        )

    @one_bar
    def balance(
        self,
        column: str = "y",
        *,
        ax: Any = None,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> Any:
        """Draw how many rows each class has, counted over the whole view as in `value_counts`.

        `ax`, `memory` and `progress` are as in `embedding`.
        """
        from featurestore._explore.frames import value_counts

        view = self._checked(column, ax)
        check_labels(view, column, "a plot of class balance")
        counts = value_counts(view, column, parse_size(memory), progress=progress)
        return drawing.bars(ax, counts, column, counted(len(view), "row"))

    def _checked(self, column: str, ax: Any) -> View:
        self._view.spec(column)
        matrices.require_rows(self._view, "a plot")
        axes = require("matplotlib.axes", "Plotting").Axes
        if ax is not None and not isinstance(ax, axes):
            raise ArgumentTypeError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}.")
        return self._view


def _row_names(view: View, label: Any, positions: Indices, *, chosen: bool) -> tuple[str, Array]:
    """Return what rows are named by, and each one's name."""
    if label is None:
        return "row", positions
    if isinstance(label, str):
        return label, matrices.labels_at(view, label, positions, "label")
    names = np.asarray(label, object)
    if not chosen or names.shape != positions.shape:
        given = f"{len(positions):,} indices" if chosen else "no indices"
        raise ArgumentError(
            f"{view.location}: label is a column's name, or a name for each of indices=. This has "
            f"shape {names.shape}, with {given}."
        )
    return str(getattr(label, "name", None) or "label"), names


def _count(parts: list[Array], bins: int) -> tuple[Array, Array]:
    """Return the counts and the edges of a histogram of finite values."""
    parts = [part for part in parts if len(part)]
    low = min((float(part.min()) for part in parts), default=0.0)
    high = max((float(part.max()) for part in parts), default=0.0)
    if high - low <= bins * np.spacing(max(abs(low), abs(high))):
        margin = max(abs(low) * 1e-6, 0.5)
        low, high, bins = low - margin, high + margin, 1
    elif parts[0].dtype.kind != "f":
        # Bins that hold unequally many integers would draw a comb.
        step = np.ceil((high - low + 1) / bins)
        bins = int(np.ceil((high - low + 1) / step))
        low, high = low - 0.5, low - 0.5 + bins * step
    counts = np.zeros(bins, np.int64)
    for part in parts:
        for tile in matrices.tiles(part[:, None]):
            counts += np.histogram(tile.astype(np.float64), bins, (low, high))[0]
    return counts, np.linspace(low, high, bins + 1)
