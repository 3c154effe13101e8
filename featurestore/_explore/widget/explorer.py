"""`store.explore()`: a map of rows to click on."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.path import Path

from featurestore._base.arguments import resolve_seed, whole_number
from featurestore._base.rows import Indices
from featurestore._compute import matrices
from featurestore._errors import ArgumentError, FeatureStoreError, RowIndexError
from featurestore._explore.markup import counted, printable
from featurestore._explore.plots.colors import SCORES, Numbers, Source, coloring
from featurestore._explore.stats.embedding import Embedding, embed
from featurestore._explore.widget import panels
from featurestore._explore.widget.following import FollowedRows
from featurestore._explore.widget.legend import Legend
from featurestore._explore.widget.maps import Maps
from featurestore._explore.widget.neighbors import distances, neighbors
from featurestore._explore.widget.scatter import Panel, Scatter
from featurestore._explore.widget.sources import given_sources, stored_sources
from featurestore._format.schema import METRICS
from featurestore._plan.view import View
from featurestore._read.refresh import PositionsIn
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
    """The numbers of the chosen rows, in the table's order. A pick's own comes first."""

    numbers: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    heading: str = _HINT
    advice: str = ""
    # The column and the metric in which a pick's neighbours were found.
    search: tuple[str, str] | None = None
    # A lasso's corners, and the column on whose map they lie.
    outline: tuple[list[list[float]], str] = ([], "")
    page: int = 0


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """A map of rows to click on. Get one from `Store.explore`, and read its `selection`.

    It follows changes to the store, and keeps its selection, filter and page.
    """

    _shell: Any = None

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
        self._given, first_color = given_sources(view, color)
        self._rows, self._as_store, self._memory = FollowedRows(view), as_store, memory
        self._rows.catch_up()
        self._k, self._progress, seed = whole_number(k, "k"), progress, resolve_seed(seed)
        self._maps = Maps(
            self._rows,
            lambda rows, name: embed(
                rows, name, reducer, sample, seed, memory, progress=self._progress
            ),
            memory,
        )
        column = _first_column(self._view) if column is None else column
        self._legend, self._progress = Legend(self._maps[column], None), False
        self._selected, self._earlier, self._has_failed = _Selection(), _Selection(), False
        # JupyterLab may send clicks to another thread while a cell runs.
        self._lock, self._is_acting = threading.RLock(), False
        # What a change has redrawn since the user's click, which was meant for the earlier one.
        self._redrawn: set[str] = set()

        self._column, self._color, self._metric = map(_menu, ("Column", "Colour", "Metric"))
        _offer(self._metric, list(METRICS), metric)
        self._offer_columns(column, first_color)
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
        self._color.observe(self._reacting(lambda _: self._show_colors(afresh=True)), "value")
        self._metric.observe(self._reacting(lambda _: self._pick_again()), "value")
        self._everywhere.observe(self._reacting(lambda _: self._pick_again()), "value")
        self._scatter.on_msg(self._on_mouse)
        for panel in (self._key, self._table):
            panel.on_msg(self._reacting(lambda _, content, buffers: self._on_action(**content)))
        self._shell = sys.modules["IPython"].get_ipython()
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._after_cell)

    @property
    def selection(self) -> Any:
        """A Store of the chosen rows as they now are, in the order of the table."""
        with self._lock:
            positions = self._rows.positions(np.asarray(self.positions))
            return self._as_store(self._view.take(positions))

    @property
    def positions(self) -> Indices:
        """Where the rows of `selection` are in the explored Store, as its `audit` has them.

        They are the table's row numbers, and do not move when other rows are deleted.
        """
        with self._acting():
            numbers = self._selected.numbers
            numbers = np.asarray(numbers[self._rows.are_left(numbers)])
            return PositionsIn.of(self._rows.first, numbers) if len(self._rows.gone) else numbers

    def pick(self, position: int) -> None:
        """Select the row at `position` and its neighbours, as a click does, plotted or not."""
        (number,) = self._rows.first.check_positions([position]).tolist()
        with self._acting():
            self._pick(number)

    def close(self) -> None:
        """Remove the widget and free its points. Until then, Jupyter keeps every widget alive."""
        if self._shell is not None:
            self._shell.events.unregister("post_run_cell", self._after_cell)
            self._shell = None
        widgets = list(self.children)
        while widgets:
            widgets += getattr(child := widgets.pop(), "children", ())
            child.close()
        super().close()

    def __repr__(self) -> str:
        return "<Explorer: run this cell in Jupyter to use it>"

    def _after_cell(self, result: object) -> None:
        # The panel shows any error, which has nothing to do with the cell.
        with suppress(Exception):
            self._reacting(lambda: None)()

    @property
    def _view(self) -> View:
        return self._rows.view

    @property
    def _map(self) -> Embedding:
        return self._maps[self._column.value]

    def _offer_columns(self, column: str, color: str) -> None:
        view, gone = self._view, self._rows.gone
        for title in self._given.keys() & set(view.columns):
            self._given[f"{title} (given)"] = self._given.pop(title)
            color += " (given)" * (color == title)
        self._sources = stored_sources(view) | {
            title: replace(source, values=np.delete(source.values, gone)) if len(gone) else source
            for title, source in self._given.items()
            if source.values is not None
        }
        numeric = [name for name in view.columns if matrices.is_numeric(view.spec(name))]
        _offer(self._column, numeric, column if column in numeric else _first_column(view))
        _offer(self._color, ["", *self._sources], color if color in self._sources else "")

    def _follow(self) -> None:
        before, column = self._view, self._column.value
        if not self._rows.catch_up():
            return
        self._redrawn.add("legend")
        self._maps.follow(before)
        self._offer_columns(column, self._color.value)
        if not len(self._view):
            self._scatter.place(self._scatter.points[:0], ("", ""), in_place=True)
            self._key.value, self._table.value = "", panels.message("Every row has been deleted.")
            return
        if not (in_place := column in self._maps):
            self._redrawn.add("map")
            self._selected, self._earlier = (
                replace(each, outline=([], "")) for each in (self._selected, self._earlier)
            )
        self._place(in_place=in_place)
        self._show_colors()

    def _place(self, *, in_place: bool = False) -> None:
        self._scatter.place(self._scatter.points[:0], ("", ""), in_place=True)
        if not in_place:
            self._key.value, self._table.value = "", panels.message("Projecting…")
        self._scatter.place(self._map.points, self._map.axes, in_place=in_place)

    def _show_column(self) -> None:
        size = len(self._view) * self._view.row_bytes(self._column.value)
        self._everywhere.value = size <= _QUICK_BYTES
        self._place()
        self._show_colors()
        self._pick_again()

    def _show_colors(self, *, afresh: bool = False, categorical: bool | None = None) -> None:
        """Colour the points. Unless `afresh`, the legend keeps its filter."""
        if not len(self._scatter.points):  # The last projection failed or was interrupted.
            self._place()
        before, self._legend = self._legend, Legend(self._map, None)
        categorical = categorical if afresh else before.categorical
        try:
            if source := self._sources.get(self._color.value):
                if source.dtype(self._view).kind not in "iu":
                    categorical = None
                colors = coloring(
                    self._view, source, self._map.positions, categorical, self._memory
                )
                self._legend = Legend(self._map, colors, categorical, source.name in SCORES)
                if not afresh:
                    self._legend.filter_as(before)
        finally:
            # If the colours cannot be read, the map is plain rather than in the last ones.
            self._show_filtered()
        self._show_selection()

    def _show_filtered(self) -> None:
        view, source = self._view, self._sources.get(self._color.value)
        whole = source is not None and source.dtype(view).kind in "iu" and not source.is_flag(view)
        self._scatter.paint(*self._legend.paint())
        self._key.value = self._legend.html(switchable=whole)

    def _pick(self, number: int) -> None:
        # From one row's neighbours to the next's, the way back still leads to the list.
        if len(self._selected.numbers) and (
            self._selected.search is None or not len(self._earlier.numbers)
        ):
            self._earlier = self._selected
        self._selected = _Selection()
        self._search(number)

    def _pick_again(self) -> None:
        self._offer_scope()
        if self._selected.search is not None and self._rows.are_left(self._selected.numbers)[0]:
            self._search(int(self._selected.numbers[0]))

    def _search(self, number: int) -> None:
        rows, name, metric = self._rows, self._column.value, self._metric.value
        if number in rows.gone:
            raise RowIndexError(f"{self._view.location}: row {number} has been deleted.")
        sample = None if self._everywhere.value else self._map.sample
        self._table.value = panels.message("Searching…")
        (position,) = rows.positions(np.array([number])).tolist()
        pick = neighbors(self._view, name, position, self._k, metric, sample, self._memory)
        heading, numbers = f"Row {number} and {pick.others}", rows.numbers(pick.positions)
        self._selected = _Selection(numbers, heading, pick.advice, (name, metric))
        self._show_selection()

    def _offer_scope(self) -> None:
        """A sound index always searches all rows, so beside one the checkbox is hidden."""
        indexed = has_index(self._view, self._column.value, self._metric.value)
        self._everywhere.layout.display = "none" if indexed and not self._selected.advice else None

    def _select_region(self, where: str, corners: list[list[float]]) -> None:
        """Select the points that the legend shows, within `corners` if there are any."""
        if "map" in self._redrawn:
            return
        embedding, colors, inside = self._map, self._legend.colors, self._legend.shown
        if corners:
            for axis, ends in zip(embedding.points.T, np.transpose(corners), strict=True):
                inside &= (axis >= ends.min()) & (axis <= ends.max())
            inside[inside] = Path(corners).contains_points(embedding.points[inside])
        chosen = np.flatnonzero(inside)
        chosen = chosen[np.argsort(embedding.positions[chosen])]
        text = " ".join(
            filter(None, (counted(len(chosen), "plotted row"), where, str(self._legend)))
        )
        if colors is not None and (isinstance(colors, Numbers) or colors.flags):
            chosen = chosen[np.argsort(-1.0 * colors.priority()[chosen], kind="stable")]
            text += f", highest {colors.title} first" * isinstance(colors, Numbers)
        numbers = self._rows.numbers(embedding.positions[chosen])
        self._choose(_Selection(numbers, text, outline=(corners, self._column.value)))

    def _choose(self, selected: _Selection) -> None:
        self._selected, self._earlier = selected, _Selection()
        self._show_selection()

    def _show_selection(self) -> None:
        selected, name, embedding = self._selected, self._column.value, self._map
        left = self._rows.are_left(selected.numbers)
        numbers, deleted = selected.numbers[left], int(np.count_nonzero(~left))
        page = min(selected.page, max(len(numbers) - 1, 0) // panels.PAGE_ROWS)
        rows = slice(page * panels.PAGE_ROWS, (page + 1) * panels.PAGE_ROWS)
        positions = self._rows.positions(numbers[rows])
        has_pick = selected.search is not None and bool(left[0])

        def places(rows: Indices) -> Any:
            return embedding.points[np.isin(embedding.positions, rows)].tolist()

        self._offer_scope()
        self._has_failed = False
        self._scatter.marks = {
            "listed": places(positions),
            "picked": places(self._rows.positions(numbers[:1])) if has_pick else [],
            "outline": selected.outline[0] if selected.outline[1] == name else [],
        }
        heading = selected.heading + f"; {deleted:,} since deleted" * bool(deleted)
        bar = panels.Bar(heading, selected.advice, selected.heading != _HINT, self._way_back())
        if not len(numbers):
            self._table.value = panels.message(*bar)
            return
        apart, (searched, metric) = None, selected.search or ("", "")
        if has_pick and searched in self._view.columns:
            (picked,) = self._rows.positions(numbers[:1]).tolist()
            apart = distances(self._view, searched, picked, metric, positions, self._memory)
        listed = panels.Page(page, len(numbers), numbers[rows], positions, apart, has_pick)
        self._table.value = panels.table(self._view, name, self._listed(), listed, bar)

    def _way_back(self) -> int:
        """The rows that the button leads back to: from an error's message, or from a pick."""
        is_covered = self._has_failed and len(self._selected.numbers)
        numbers = (self._selected if is_covered else self._earlier).numbers
        return int(np.count_nonzero(self._rows.are_left(numbers)))

    def _listed(self) -> dict[str, Source]:
        """Return what rows are described by, with what colours them first."""
        first = {name: self._sources[name] for name in [self._color.value] if name}
        return first | self._sources

    def _on_mouse(self, widget: Any, content: dict[str, Any], buffers: Any) -> None:
        if content.get("version") != self._scatter.version or not len(self._scatter.points):
            return
        if "tool" in content:
            self._reacting(self._select_region)(f"in the {content['tool']}", content["corners"])
            return
        position = self._map.positions[[content["point" if "point" in content else "hover"]]]
        (number,) = self._rows.numbers(position).tolist()
        if "point" in content:
            self._reacting(self._pick)(number)
            return
        # A row that cannot be read must not cover the selection. A click on it says why.
        with suppress(FeatureStoreError):
            card = panels.card(self._view, self._listed(), position, number)
            self._scatter.send({**content, "card": card})

    def _on_action(self, action: str, value: str, shift: bool = False) -> None:
        if action == "pick":
            self._pick(self._rows.first.check_position(int(value)))
        elif action == "page":
            self._selected = replace(self._selected, page=max(int(value), 0))
            self._show_selection()
        elif action == "back" and self._has_failed and len(self._selected.numbers):
            self._show_selection()
        elif action in ("back", "clear"):
            self._choose(self._earlier if action == "back" else _Selection())
        elif action == "select":
            self._select_region("", [])
        elif action == "switch":
            self._show_colors(afresh=True, categorical=isinstance(self._legend.colors, Numbers))
        elif action != "class" or "legend" not in self._redrawn:
            self._legend.act(action, value, shift=shift)
            self._show_filtered()

    def _reacting(self, action: Callable[..., None]) -> Callable[..., None]:
        def react(*arguments: Any) -> None:
            with self._lock, suppress(FeatureStoreError, KeyboardInterrupt):
                # A menu that an action has set calls for no other.
                if not self._is_acting:
                    with self._acting():
                        action(*arguments)

        return react

    @contextmanager
    def _acting(self) -> Iterator[None]:
        """Catch up with the store first, and show any error, which else only a log would get."""
        with self._lock:
            has_followed = False
            try:
                self._is_acting = True
                self._follow()
                has_followed = True
                yield
            except BaseException as error:
                self._has_failed, self._scatter.marks = True, {}
                stopped = isinstance(error, KeyboardInterrupt)
                text = "Interrupted." if stopped else f"{type(error).__name__}: {error}"
                back = self._way_back() * has_followed
                self._table.value = panels.message(printable(text, 2000), back=back)
                raise
            finally:
                self._is_acting, self._redrawn = False, set()


def _first_column(view: View) -> str:
    """Return "x", or else the column of numbers that has most of them."""
    numeric = [name for name in view.columns if matrices.is_numeric(view.spec(name))]
    if not numeric:
        raise ArgumentError(f"{view.location}: explore needs a column of numbers, and has none.")
    return "x" if "x" in numeric else max(numeric, key=lambda n: view.spec(n).values.row_items)


def _menu(title: str) -> Any:
    style, layout = {"description_width": "initial"}, {"width": "190px", "margin": "2px 16px 6px 0"}
    return ipywidgets.Dropdown(description=title, style=style, layout=layout)


def _offer(menu: Any, names: list[str], value: str) -> None:
    """The empty name stands for none, since a Dropdown goes blank when its value is None."""
    menu.options = tuple((printable(name) or "(none)", name) for name in names)
    menu.index = names.index(value)
