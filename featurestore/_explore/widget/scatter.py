"""The widget's two kinds of view in the browser: the map, and HTML that reports clicks."""

from typing import Any

import anywidget
import numpy as np
import traitlets

from featurestore._base.rows import Array
from featurestore._explore.markup import asset

# A widget's state may be saved with the notebook, so it holds only this many of the points. They
# come in random order, which makes these a fair sample. A live view asks for the rest.
_SAVED_POINTS = 20_000


class Panel(anywidget.AnyWidget):
    """Shows `value`. Using an element with `data-action` sends that action and its value."""

    _esm = asset("panel.js")

    value = traitlets.Unicode().tag(sync=True)


class Scatter(anywidget.AnyWidget):
    """The map. It sends the point that was clicked or hovered over, or a drawn outline."""

    _esm = asset("painters.js") + asset("scatter.js")
    _css = asset("explorer.css")

    saved: Any = traitlets.Dict().tag(sync=True)
    # Places on the map: of the rows in the table, of the picked row, and of a lasso's corners.
    marks: Any = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        # Counts embeddings, so that a click on one that has been replaced picks no row of the next.
        self.version = 0
        # The version that the camera was last fitted to, and the bounds of its points.
        self._frame: dict[str, Any] = {"fitted": 0, "bounds": [[0, 0], [0, 0]]}
        self.points: Array = np.empty((0, 2), np.float32)
        self.colors = b""
        self._layers: dict[str, dict[str, Any]] = {}
        self._is_live = False
        self.on_msg(self._on_request)

    def place(self, points: Array, axes: tuple[str, str], *, in_place: bool) -> None:
        """Show float32 points, once `paint` has coloured them. `in_place` keeps the camera."""
        self.version += 1
        self.points, self.marks = points, {}
        if not in_place:
            bounds = [[float(axis.min()), float(axis.max())] for axis in points.T]
            self._frame = {"fitted": self.version, "bounds": bounds}
        self._share("points", points, count=len(points), axes=axes, **self._frame)

    def paint(self, shades: Array, styles: list[tuple[str, float, float]]) -> None:
        """Give each point a byte: its place in `styles`, or any later one to hide it.

        A style is a colour, how far it is drawn above others, and how much larger; from 0 to 1.
        """
        self.colors = shades.tobytes()
        shown = int(np.count_nonzero(shades < len(styles)))
        self._share("colors", shades, styles=styles, shown=shown)

    def _share(self, name: str, data: Array, **facts: Any) -> None:
        layer = self._layers[name] = {**facts, "version": self.version, "data": data}
        self.saved = {**self.saved, name: {**layer, "data": data[:_SAVED_POINTS].tobytes()}}
        if self._is_live:
            self._send_whole(name)

    def _on_request(self, widget: Any, content: dict[str, Any], buffers: Any) -> None:
        if "ping" in content:
            self.send(content)
        elif "attach" in content:
            self._is_live = True
            for name in self._layers:
                self._send_whole(name)

    def _send_whole(self, name: str) -> None:
        layer = self._layers[name]
        self.send({**layer, "layer": name, "data": None}, [layer["data"].ravel().data])
