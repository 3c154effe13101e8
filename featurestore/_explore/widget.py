"""`store.explore()`: an embedding to click on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets

from featurestore._base.arguments import resolve_seed, whole_number
from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError, FeatureStoreError
from featurestore._explore import panels
from featurestore._explore.colors import PLAIN, color_values, coloring
from featurestore._explore.embedding import Embedding, embed
from featurestore._explore.markup import counted, printable, sample_note
from featurestore._plan.view import View
from featurestore._read.scan import check_labels
from featurestore._search import features
from featurestore._search.nearest import check_metric, nearest

# A click searches a whole column up to this size. Past it, only the sample, unless asked.
_QUICK_BYTES = 1 << 30
_TABLE_ROWS = 25
_HINT = "Click a point to see its row and nearest neighbours, or drag to select many."


class _Scatter(anywidget.AnyWidget):
    _esm = resources.files(__package__).joinpath("assets/scatter.js").read_text("utf-8")

    # Counts embeddings, so that a click on one that has been replaced picks no row of the next.
    version = traitlets.Int(0).tag(sync=True)
    points: Any = traitlets.List().tag(sync=True)
    colors: Any = traitlets.List().tag(sync=True)
    axes: Any = traitlets.List(default_value=["", ""]).tag(sync=True)
    marked: Any = traitlets.List().tag(sync=True)
    picked = traitlets.Int(-1).tag(sync=True)


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """An embedding to click on. Get one from `Store.explore`, and read its `selection`."""

    def __init__(
        self,
        view: View,
        as_store: Callable[[View], Any],
        column: str | None,
        color: str | None,
        *,
        k: int,
        metric: str,
        reducer: Any,
        sample: int,
        seed: int | None,
        memory: int,
    ) -> None:
        check_metric(metric)
        labels = [name for name in view.columns if features.is_label(view.spec(name))]
        column = _first_column(view) if column is None else column
        if color is None and "y" in labels:
            color = "y"
        elif color is not None:
            check_labels(view, color, "color")
        self._view, self._as_store, self._memory = view, as_store, memory
        self._k, self._sampling = whole_number(k, "k"), (reducer, sample, resolve_seed(seed))
        self._embeddings: dict[str, Embedding] = {}
        self._embedding(column)
        self._selected: Indices = np.empty(0, np.int64)
        self._picked: int | None = None

        numeric = [name for name in view.columns if features.is_numeric(view.spec(name))]
        self._column = _menu("Column", numeric, column)
        self._color = _menu("Colour", ["", *labels], color or "")
        self._metric = _menu("Metric", ["cosine", "l2"], metric)
        self._everywhere = ipywidgets.Checkbox(description="Search all rows", indent=False)
        self._everywhere.layout.width = "auto"
        self._scatter, self._key, self._table = _Scatter(), ipywidgets.HTML(), ipywidgets.HTML()
        wrap = {"flex_flow": "row wrap"}
        plot = ipywidgets.VBox([self._scatter, self._key], layout={"flex": "0 0 472px"})
        controls = [self._column, self._color, self._metric, self._everywhere]
        super().__init__(
            [
                ipywidgets.HBox(controls, layout=wrap),
                ipywidgets.HBox([plot, self._table], layout=wrap),
            ]
        )
        self._table.layout = {"flex": "1 1 320px", "overflow": "auto", "max_height": "480px"}
        self._show_column()
        self._column.observe(self._reacting(self._show_column), "value")
        self._color.observe(self._reacting(self._show_colors), "value")
        self._metric.observe(self._reacting(self._pick_again), "value")
        self._everywhere.observe(self._reacting(self._pick_again), "value")
        self._scatter.on_msg(self._on_mouse)

    @property
    def selection(self) -> Any:
        """A Store of the picked row and then its neighbours, or of the rows in a dragged box."""
        return self._as_store(self._view.take(self._selected))

    def pick(self, position: int) -> None:
        """Select a row and its neighbours, as a click does. It need not be in the sample."""
        (position,) = self._view.check_positions([position]).tolist()
        with self._showing_errors():
            self._pick(position)

    def __repr__(self) -> str:
        return "<Explorer: run this cell in Jupyter to use it>"

    def _pick(self, position: int) -> None:
        view, name, metric = self._view, self._column.value, self._metric.value
        sample = None if self._everywhere.value else np.sort(self._embedding(name).positions)
        query = features.row_matrix(view, name, position)[0]
        self._table.value = panels.message("Searching…")
        found, distances = nearest(
            view if sample is None else view.take(sample),
            name,
            query.reshape(view.spec(name).values.row_shape),
            self._k + 1,
            metric,
            self._memory,
            progress=False,
        )
        found = found if sample is None else sample[found]
        others = np.flatnonzero(found != position)[: self._k]
        among = f"all {counted(len(view), 'row')}"
        if sample is not None and len(sample) < len(view):
            among = f"a {sample_note(len(sample), len(view))}"
        self._select(
            np.append(position, found[others]),
            np.append(0.0, distances[others]),
            f"Row {position} and its {len(others)} nearest by {metric}, in {among}",
        )

    def _embedding(self, name: str) -> Embedding:
        if name not in self._embeddings:
            found = embed(self._view, name, *self._sampling, self._memory, progress=False)
            self._embeddings[name] = found
        return self._embeddings[name]

    def _show_column(self) -> None:
        name, scatter = self._column.value, self._scatter
        scatter.points, scatter.version, self._key.value = [], scatter.version + 1, ""
        self._selected, self._picked, picked = self._selected[:0], None, self._picked
        self._everywhere.value = len(self._view) * self._view.row_bytes(name) <= _QUICK_BYTES
        self._table.value = panels.message("Sampling…")
        embedding = self._embedding(name)
        points = embedding.points
        low, span = np.nanmin(points, 0), np.nanmax(points, 0) - np.nanmin(points, 0)
        scaled = np.where(span > 0, (points - low) / np.where(span > 0, span, 1), 0.5)
        with scatter.hold_sync():
            # A reducer gives NaN for a point that it cannot place, which goes out of sight.
            scatter.points = np.nan_to_num(scaled, nan=-1).round(4).tolist()
            scatter.axes = list(embedding.axes)
            self._show_colors()
            self._select(self._selected, None, _HINT)
        if picked is not None:
            self._pick(picked)

    def _show_colors(self) -> None:
        embedding, name = self._embedding(self._column.value), self._color.value
        if not name:
            colors, self._scatter.colors = None, [PLAIN] * len(embedding.points)
        else:
            colors = coloring(*color_values(self._view, name, embedding.positions), None)
            self._scatter.colors = panels.hex_colors(colors.rgba(colors.values))
        self._key.value = panels.key(embedding, colors)

    def _pick_again(self) -> None:
        if self._picked is not None:
            self._pick(self._picked)

    def _select(self, positions: Indices, distances: Array | None, text: str) -> None:
        name = self._column.value
        plotted = self._embedding(name).positions
        self._selected, self._picked = positions, None if distances is None else int(positions[0])
        with self._scatter.hold_sync():
            self._scatter.marked = np.flatnonzero(np.isin(plotted, positions)).tolist()
            self._scatter.picked = int(np.append(np.flatnonzero(plotted == self._picked), -1)[0])
        if not len(positions):
            self._table.value = panels.message(text)
            return
        if len(positions) > _TABLE_ROWS:
            text += f"; the first {_TABLE_ROWS} are shown"
        shown = None if distances is None else distances[:_TABLE_ROWS]
        self._table.value = panels.table(self._view, name, positions[:_TABLE_ROWS], shown, text)

    def _on_mouse(self, widget: Any, content: dict[str, Any], buffers: Any) -> None:
        if content["version"] != self._scatter.version or not self._scatter.points:
            return
        plotted = self._embedding(self._column.value).positions
        with suppress(FeatureStoreError), self._showing_errors():
            if "point" in content:
                self._pick(int(plotted[content["point"]]))
                return
            boxed = np.sort(plotted[np.array(content["box"], np.int64)])
            text = f"{counted(len(boxed), 'plotted row')} in the box" if len(boxed) else _HINT
            self._select(boxed, None, text)

    def _reacting(self, action: Callable[[], None]) -> Callable[[Any], None]:
        def react(change: Any) -> None:
            with suppress(FeatureStoreError), self._showing_errors():
                action()

        return react

    @contextmanager
    def _showing_errors(self) -> Iterator[None]:
        """Put an error in the panel too. One raised in a callback reaches only Jupyter's log."""
        try:
            yield
        except Exception as error:
            self._selected, self._picked = self._selected[:0], None
            self._scatter.marked, self._scatter.picked = [], -1
            self._table.value = panels.message(f"{type(error).__name__}: {error}")
            raise


def _first_column(view: View) -> str:
    """Return "x", or else the column of numbers that has most of them."""
    numeric = [name for name in view.columns if features.is_numeric(view.spec(name))]
    if not numeric:
        raise ArgumentError(f"{view.location}: explore needs a column of numbers, and has none.")
    return "x" if "x" in numeric else max(numeric, key=lambda n: view.spec(n).values.row_items)


def _menu(title: str, names: list[str], value: str) -> Any:
    """The empty name stands for none, since a Dropdown goes blank when its value is None."""
    return ipywidgets.Dropdown(
        description=title,
        options=[(printable(name) or "(none)", name) for name in names],
        index=names.index(value),
        style={"description_width": "initial"},
        layout={"width": "190px", "margin": "2px 16px 6px 0"},
    )
