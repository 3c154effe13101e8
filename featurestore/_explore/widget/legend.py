"""The widget's legend: what the colours mean, and which of them are shown."""

from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._explore.markup import printable, render
from featurestore._explore.plots.colors import PLAIN, SHADES, Classes, Numbers
from featurestore._explore.stats.embedding import Embedding

_LISTED_CLASSES = 30
_HIDDEN = 255


class Legend:
    """`shown` has a bool for each point, which `act` changes as the user asks."""

    def __init__(
        self, embedding: Embedding, colors: Classes | Numbers | None, *, is_score: bool = False
    ) -> None:
        self._embedding, self.colors, self._is_score = embedding, colors, is_score
        count = len(embedding.points)
        self._shades = np.zeros(count, np.uint8) if colors is None else colors.shades()
        # A bool for each class, or the first and last shade of the numbers.
        self._chosen = np.ones(len(colors.class_shades) if isinstance(colors, Classes) else 0, bool)
        self._range = [0, SHADES - 1]
        self._search = ""

    @property
    def shown(self) -> Array:
        if isinstance(self.colors, Classes):
            return np.asarray(self._chosen[self.colors.codes])
        if self._range == [0, SHADES - 1]:
            return np.ones(len(self._shades), bool)
        return (self._shades >= min(self._range)) & (self._shades <= max(self._range))

    def act(self, action: str, value: str, *, shift: bool) -> None:
        if action == "find":
            self._search = value
        elif action in ("from", "to"):
            self._range[action == "to"] = int(value)
        elif action == "class" and self._chosen.all() and not shift:
            self._chosen = np.arange(len(self._chosen)) == int(value)
        elif action == "class":
            self._chosen ^= np.arange(len(self._chosen)) == int(value)
        elif action == "all":
            self._chosen[:], self._range = True, [0, SHADES - 1]
        if not self._chosen.any():
            self._chosen[:] = True

    def paint(self) -> tuple[Array, list[tuple[str, float, float]]]:
        """Return the arguments of `Scatter.paint`."""
        colors, shades = self.colors, np.where(self.shown, self._shades, np.uint8(_HIDDEN))
        if colors is None:
            return shades, [(PLAIN, 0, 0)]
        if isinstance(colors, Classes):
            lifts = [shade * colors.flags for shade in range(len(colors.palette))]
            return shades, list(zip(colors.palette, lifts, lifts, strict=True))
        heights = [*np.linspace(1 / SHADES, 1, SHADES).round(3).tolist(), 0]
        growths = [round(height**2 * self._is_score, 3) for height in heights]
        return shades, list(zip(colors.palette, heights, growths, strict=True))

    def html(self, *, switchable: bool) -> str:
        """`switchable` offers to show classes as numbers, or the reverse."""
        colors, shown = self.colors, self.shown
        details: dict[str, Any] = {"classes": None, "scale": None}
        if isinstance(colors, Classes):
            details["classes"] = self._classes(colors)
        elif colors is not None:
            details["scale"] = self._scale(colors)
        return render(
            "key.html",
            embedding=self._embedding,
            name=colors and colors.title,
            shown=None if shown.all() else f"{np.count_nonzero(shown):,}",
            switchable=switchable,
            **details,
        )

    def _classes(self, colors: Classes) -> dict[str, Any]:
        among, search = None, self._search.casefold()
        if search:
            names = [str(name).casefold() for name in colors.names]
            among = np.array([search in name for name in names], bool)
        listed = colors.commonest(_LISTED_CLASSES, among)
        # What was asked for by name, or chosen earlier, is listed however rare it is.
        exact = [code for code, name in enumerate(names) if name == search] if search else []
        chosen = np.flatnonzero(self._chosen[: len(colors.names)]).tolist()
        extra = exact + chosen * (len(chosen) <= _LISTED_CLASSES < len(colors.names))
        entries = [
            {
                "code": code,
                "color": colors.color(code),
                "name": printable(colors.names[code], 40) or '""',
                "whole": printable(colors.names[code], 2000),
                "count": f"{colors.counts[code]:,}",
                "chosen": self._chosen[code],
            }
            for code in dict.fromkeys([code for code in extra if code not in listed] + listed)
        ]
        return {
            "entries": entries,
            "extent": "" if colors.flags else colors.extent,
            "search": self._search if len(colors.names) > _LISTED_CLASSES else None,
        }

    def _scale(self, colors: Numbers) -> dict[str, Any]:
        first, last = sorted(self._range)
        shares = first / SHADES, (last + 1) / SHADES
        return {
            "gradient": colors.palette[: SHADES : (SHADES - 1) // 12],
            "ends": [colors.format(colors.low * (1 - s) + colors.high * s) for s in shares],
            "range": self._range,
            "last": SHADES - 1,
            "unknown": int(np.count_nonzero(self._shades == SHADES)),
            "missing": colors.palette[SHADES],
        }
