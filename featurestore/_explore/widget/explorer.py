"""`store.explore()`: a map of rows to click on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from matplotlib.path import Path

from featurestore._base.arguments import resolve_seed, whole_number
from featurestore._base.rows import Array, Indices
from featurestore._compute import matrices
from featurestore._errors import ArgumentError, FeatureStoreError
from featurestore._explore.markup import counted, printable
from featurestore._explore.plots.colors import SCORES, Numbers, Source, check_color, coloring
from featurestore._explore.stats.embedding import Embedding, embed, standardizer
from featurestore._explore.widget import panels
from featurestore._explore.widget.legend import Legend
from featurestore._explore.widget.neighbors import neighbors
from featurestore._explore.widget.scatter import Panel, Scatter
from featurestore._format.schema import METRICS
from featurestore._plan.view import View
from featurestore._read.pairing import (
    POSITIONS,
    is_named_as_key,
    key_kind,
    key_levels,
    numbers_rows,
)
from featurestore._search.index import has_index
from featurestore._search.nearest import check_metric

# Without an index, a click searches a whole column up to this size. Past it, a sample unless asked.
_QUICK_BYTES = 1 << 30
_HINT = (
    "Click a point to see its row and nearest neighbours. Drag to pan, scroll to zoom, and "
    "Shift-drag to lasso. Click the legend to filter."
)


@dataclass(frozen=True)
class _Selection:
    """Rows in the table's order. Those of a pick have `distances`; the others have a `region`."""

    positions: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    heading: tuple[str, str] = (_HINT, "")
    distances: Array | None = None
    # What to call it, and its corners on the map; with none it is the whole map.
    region: tuple[str, list[list[float]]] | None = None


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """A map of rows to click on. Get one from `Store.explore`, and read its `selection`."""

    def __init__(
        self,
        view: View,
        as_store: Callable[[View], Any],
        column: str | None,
        color: Any,
        *,
        k: int,
        metric: str,
        reducer: Any,
        sample: int | None,
        seed: int | None,
        memory: int,
        progress: bool,
    ) -> None:
        check_metric(metric)
        column = _first_column(view) if column is None else column
        self._sources, first_color = _color_sources(view, color)
        self._view, self._as_store, self._memory = view, as_store, memory
        self._k, self._sampling = whole_number(k, "k"), (reducer, sample, resolve_seed(seed))
        self._embeddings: dict[str, Embedding] = {}
        self._legend = Legend(self._embedding(column, progress=progress), None)
        self._selected = _Selection()

        numeric = [name for name in view.columns if matrices.is_numeric(view.spec(name))]
        self._column = _menu("Column", numeric, column)
        self._color = _menu("Colour", ["", *self._sources], first_color)
        self._metric = _menu("Metric", list(METRICS), metric)
        self._everywhere = ipywidgets.Checkbox(description="Search all rows", indent=False)
        self._everywhere.layout.width = "auto"
        self._scatter, self._key, self._table = Scatter(), Panel(), Panel()
        wrap = {"flex_flow": "row wrap"}
        plot = ipywidgets.VBox([self._scatter, self._key]).add_class("featurestore-map-side")
        side = ipywidgets.VBox([self._table]).add_class("featurestore-table-side")
        controls = [self._column, self._color, self._metric, self._everywhere]
        super().__init__(
            [ipywidgets.HBox(controls, layout=wrap), ipywidgets.HBox([plot, side], layout=wrap)]
        )
        self.add_class("featurestore-explorer")
        self._show_column()
        self._column.observe(self._reacting(lambda _: self._show_column()), "value")
        self._color.observe(self._reacting(lambda _: self._show_colors()), "value")
        self._metric.observe(self._reacting(lambda _: self._pick_again()), "value")
        self._everywhere.observe(self._reacting(lambda _: self._pick_again()), "value")
        self._scatter.on_msg(self._on_mouse)
        for panel in (self._key, self._table):
            panel.on_msg(self._reacting(lambda _, content, buffers: self._on_action(**content)))

    @property
    def selection(self) -> Any:
        """A Store of the picked row and then its neighbours, or of the rows in a lasso or box."""
        return self._as_store(self._view.take(self.positions))

    @property
    def positions(self) -> Indices:
        """Where the rows of `selection` are in the explored view, as `audit` numbers them."""
        selected = self._selected.positions
        return np.sort(selected) if self._selected.distances is None else selected.copy()

    def pick(self, position: int) -> None:
        """Select a row and its neighbours, as a click does. It need not be in the sample."""
        (position,) = self._view.check_positions([position]).tolist()
        with self._showing_errors():
            self._pick(position)

    def close(self) -> None:
        """Remove the widget and free its points. Until then, Jupyter keeps every widget alive."""
        widgets = list(self.children)
        while widgets:
            widgets += getattr(child := widgets.pop(), "children", ())
            child.close()
        super().close()

    def __repr__(self) -> str:
        return "<Explorer: run this cell in Jupyter to use it>"

    def _embedding(self, name: str, *, progress: bool = False) -> Embedding:
        if name not in self._embeddings:
            placed = embed(self._view, name, *self._sampling, self._memory, progress=progress)
            if placed.points.dtype != np.float32:
                placed = replace(placed, points=standardizer(placed.points)(placed.points))
            self._embeddings[name] = placed
        return self._embeddings[name]

    def _show_column(self) -> None:
        name, before, self._selected = self._column.value, self._selected, _Selection()
        self._scatter.place(self._scatter.points[:0], ("", ""))
        self._everywhere.value = len(self._view) * self._view.row_bytes(name) <= _QUICK_BYTES
        self._offer_scope()
        self._key.value, self._table.value = "", panels.message("Projecting…")
        embedding = self._embedding(name)
        self._scatter.place(embedding.points, embedding.axes)
        self._show_colors()
        if before.distances is not None:
            self._pick(int(before.positions[0]))

    def _show_colors(self, categorical: bool | None = None) -> None:
        if not len(self._scatter.points):  # The last projection failed or was interrupted.
            self._show_column()
            return
        embedding = self._embedding(self._column.value)
        self._legend = Legend(embedding, None)
        try:
            if source := self._sources.get(self._color.value):
                colors = coloring(
                    self._view, source, embedding.positions, categorical, self._memory
                )
                self._legend = Legend(embedding, colors, is_score=source.name in SCORES)
        finally:
            # If the colours cannot be read, the map is plain rather than in the last ones.
            self._show_filtered()

    def _show_filtered(self) -> None:
        view, source = self._view, self._sources.get(self._color.value)
        whole = source is not None and source.dtype(view).kind in "iu" and not source.is_flag(view)
        self._scatter.paint(*self._legend.paint())
        self._key.value = self._legend.html(switchable=whole)
        if self._selected.region is not None and self._selected.region[1]:
            self._select_region(*self._selected.region)
        else:
            self._select(self._selected)

    def _pick(self, position: int) -> None:
        name, metric = self._column.value, self._metric.value
        sample = None if self._everywhere.value else self._embedding(name).sample
        self._table.value = panels.message("Searching…")
        pick = neighbors(self._view, name, position, self._k, metric, sample, self._memory)
        self._select(_Selection(pick.positions, (pick.heading, pick.advice), pick.distances))
        self._offer_scope()

    def _pick_again(self) -> None:
        self._offer_scope()
        if self._selected.distances is not None:
            self._pick(int(self._selected.positions[0]))

    def _offer_scope(self) -> None:
        """A sound index always searches all rows, so beside one the checkbox is hidden."""
        indexed = has_index(self._view, self._column.value, self._metric.value)
        _, advice = self._selected.heading
        self._everywhere.layout.display = "none" if indexed and not advice else None

    def _select_region(self, where: str, corners: list[list[float]]) -> None:
        """Select the points that the legend shows, within `corners` if there are any."""
        embedding, colors = self._embedding(self._column.value), self._legend.colors
        inside = self._legend.shown
        if corners:
            for axis, ends in zip(embedding.points.T, np.transpose(corners), strict=True):
                inside &= (axis >= ends.min()) & (axis <= ends.max())
            inside[inside] = Path(corners).contains_points(embedding.points[inside])
        chosen = np.flatnonzero(inside)
        chosen = chosen[np.argsort(embedding.positions[chosen])]
        text = f"{counted(len(chosen), 'plotted row')} {where}"
        if colors is not None and (isinstance(colors, Numbers) or colors.flags):
            chosen = chosen[np.argsort(-1.0 * colors.priority()[chosen], kind="stable")]
            text += f", highest {colors.title} first" * isinstance(colors, Numbers)
        self._select(_Selection(embedding.positions[chosen], (text, ""), region=(where, corners)))

    def _select(self, selected: _Selection, page: int = 0) -> None:
        self._selected, positions = selected, selected.positions
        name, region, distances = self._column.value, selected.region, selected.distances
        embedding = self._embedding(name)

        def places(rows: Indices) -> Any:
            return embedding.points[np.isin(embedding.positions, rows)].tolist()

        self._scatter.marks = {
            "listed": places(positions[page * panels.PAGE_ROWS :][: panels.PAGE_ROWS]),
            "picked": [] if distances is None else places(positions[:1]),
            "outline": [] if region is None else region[1],
        }
        if not len(positions):
            self._table.value = panels.message(selected.heading[0], clearable=region is not None)
            return
        self._table.value = panels.table(
            self._view, name, self._listed(), positions, distances, page, selected.heading
        )

    def _listed(self) -> dict[str, Source]:
        """Return what rows are described by, with what colours them first."""
        first = {name: self._sources[name] for name in [self._color.value] if name}
        return first | self._sources

    def _on_mouse(self, widget: Any, content: dict[str, Any], buffers: Any) -> None:
        if content.get("version") != self._scatter.version or not len(self._scatter.points):
            return
        plotted = self._embedding(self._column.value).positions
        if "hover" in content:
            # A row that cannot be read must not cost the selection. A click on it says why.
            with suppress(FeatureStoreError):
                card = panels.card(self._view, self._listed(), int(plotted[content["hover"]]))
                self._scatter.send({**content, "card": card})
        elif "point" in content:
            self._reacting(self._pick)(int(plotted[content["point"]]))
        else:
            self._reacting(self._select_region)(f"in the {content['tool']}", content["corners"])

    def _on_action(self, action: str, value: str, shift: bool = False) -> None:
        if action == "pick":
            self._pick(self._view.check_position(int(value)))
        elif action == "page":
            last = max(len(self._selected.positions) - 1, 0) // panels.PAGE_ROWS
            self._select(self._selected, min(int(value), last))
        elif action == "clear":
            self._select(_Selection())
        elif action == "select":
            self._select_region("chosen in the legend", [])
        elif action == "switch":
            self._show_colors(categorical=isinstance(self._legend.colors, Numbers))
        else:
            self._legend.act(action, value, shift=shift)
            self._show_filtered()

    def _reacting(self, action: Callable[..., None]) -> Callable[..., None]:
        def react(*arguments: Any) -> None:
            with suppress(FeatureStoreError, KeyboardInterrupt), self._showing_errors():
                action(*arguments)

        return react

    @contextmanager
    def _showing_errors(self) -> Iterator[None]:
        """Put an error in the panel too. One raised in a callback reaches only Jupyter's log."""
        try:
            yield
        except BaseException as error:
            self._selected, self._scatter.marks = _Selection(), {}
            stopped = isinstance(error, KeyboardInterrupt)
            text = "Interrupted." if stopped else f"{type(error).__name__}: {error}"
            self._table.value = panels.message(printable(text, 2000))
            raise


def _color_sources(view: View, color: Any) -> tuple[dict[str, Source], str]:
    """Return all that the map can be coloured by, under their titles, and the title to start on."""
    sources = {name: Source(name) for name in view.columns if matrices.is_label(view.spec(name))}
    if color is None:
        return sources, "y" if "y" in sources else ""
    if isinstance(color, str):
        return sources, check_color(view, color).name
    if isinstance(color, pd.DataFrame):
        keys = [
            name
            for name, values in color.items()
            if is_named_as_key(name) and key_kind(view, name) and values.is_unique
        ]
        color = color.set_index(keys, drop=False) if keys else color
    if isinstance(color, pd.DataFrame | pd.Series):
        color = _by_position(view, color)
    given = {}
    for values in [v for _, v in color.items()] if isinstance(color, pd.DataFrame) else [color]:
        source = check_color(view, values)
        title = source.name
        while title in view.columns or title in given:
            title += " (given)"
        given[title] = source
    scores = [name for name in SCORES if name in given and pd.notna(given[name].values).any()]
    return sources | given, next(iter([*scores, *given]), "")


def _by_position(view: View, table: Any) -> Any:
    """Undo the sorting of an audit. Another shuffled index that is no key may hold positions."""
    index = table.index
    if index.is_monotonic_increasing or not numbers_rows(index, view):
        return table
    if index.name == POSITIONS:
        return table.sort_index()
    if key_levels(view, index):
        return table
    raise ArgumentError(
        f"{view.location}: the index of color numbers the view's rows, but in another order. If "
        "those are positions, pass color.sort_index(). If its rows are already in the view's "
        "order, pass color.reset_index(drop=True)."
    )


def _first_column(view: View) -> str:
    """Return "x", or else the column of numbers that has most of them."""
    numeric = [name for name in view.columns if matrices.is_numeric(view.spec(name))]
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
