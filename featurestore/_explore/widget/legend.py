"""The widget's legend: what the colours mean, and which of them are shown."""

from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._explore.markup import printable, render
from featurestore._explore.plots.colors import PLAIN, SHADES, Classes, Numbers
from featurestore._explore.plots.labels import shortened
from featurestore._explore.stats.embedding import Embedding

_LISTED_CLASSES = 30
_HIDDEN = 255


class Legend:
    """`shown` has a bool for each point, which `act` changes as the user asks."""

    def __init__(
        self,
        embedding: Embedding,
        colors: Classes | Numbers | None,
        categorical: bool | None = None,
        is_score: bool = False,
    ) -> None:
        self._embedding, self.colors, self._is_score = embedding, colors, is_score
        self.categorical, count = categorical, len(embedding.points)
        self._shades = np.zeros(count, np.uint8) if colors is None else colors.shades()
        # A bool for each class, or the least and the greatest number.
        self._chosen = np.ones(len(colors.class_shades) if isinstance(colors, Classes) else 0, bool)
        self._limits: list[float | None] = [None, None]
        # Whether classes were hidden one by one, rather than chosen.
        self._hides = True
        self._search = self._complaint = ""

    def __str__(self) -> str:
        """Say which rows are shown, unless all are."""
        colors = self.colors
        if colors is None or (self._chosen.all() and self._limits == [None, None]):
            return ""
        if isinstance(colors, Numbers):
            return "with {} from {} to {}".format(colors.title, *self._ends(colors))
        names = shortened(self._marked()[:4], 40)
        listed = ", ".join(names[:3]) + " and others" * (len(names) > 3)
        return f"with {colors.title} {'other than ' * self._hides}{listed}"

    @property
    def shown(self) -> Array:
        if isinstance(self.colors, Classes):
            return np.asarray(self._chosen[self.colors.codes])
        if self.colors is None or self._limits == [None, None]:
            return np.ones(len(self._shades), bool)
        low, high = self._range()
        return np.asarray((self.colors.values >= low) & (self.colors.values <= high))

    def filter_as(self, other: "Legend") -> None:
        """Take over the filter from the legend of the same colours, on other or changed rows."""
        colors = self.colors
        if colors is None or other.colors is None or other.colors.title != colors.title:
            return
        self._search, self._hides = other._search, other._hides
        if isinstance(colors, Numbers):
            self._limits = other._limits
        elif len(colors.names) and not other._chosen.all():
            marked = set(map(str, other._marked()))
            chosen = np.array([str(name) in marked for name in colors.names]) != self._hides
            self._chosen = chosen if chosen.any() else self._chosen

    def act(self, action: str, value: str, *, shift: bool) -> None:
        colors, self._complaint = self.colors, ""
        if action == "find":
            self._search = value
        elif action == "all":
            self._chosen[:], self._limits = True, [None, None]
        elif action == "class" and self._chosen.all():
            self._chosen, self._hides = (np.arange(len(self._chosen)) == int(value)) != shift, shift
        elif action == "class":
            self._chosen ^= np.arange(len(self._chosen)) == int(value)
        elif isinstance(colors, Numbers) and action in ("from", "to"):
            share = (int(value) + (action == "to")) / SHADES
            limit = colors.low * (1 - share) + colors.high * share
            self._limits[action == "to"] = colors.parse(colors.format(limit)) if share % 1 else None
        elif isinstance(colors, Numbers):
            try:
                self._limits[action == "high"] = colors.parse(value) if value.strip() else None
            except ValueError:
                self._complaint = f"Type a value such as {colors.format(colors.high)}."
        if not self._chosen.any():
            self._chosen[:] = True

    def _marked(self) -> Array:
        """Return the classes that the user has hidden, or else chosen."""
        names = self.colors.names if isinstance(self.colors, Classes) else np.empty(0)
        return np.asarray(names[self._chosen[: len(names)] != self._hides])

    def _range(self) -> list[float]:
        low, high = self._limits
        return sorted([-np.inf if low is None else low, np.inf if high is None else high])

    def _ends(self, colors: Numbers) -> list[str]:
        extremes = np.nan_to_num([np.fmin.reduce(colors.values), np.fmax.reduce(colors.values)])
        pairs = zip(self._limits, extremes.tolist(), strict=True)
        return [
            colors.format(end) if limit is None else colors.exact(limit) for limit, end in pairs
        ]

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
        # What was asked for by name, chosen or hidden, is listed however rare it is.
        exact = [code for code, name in enumerate(names) if name == search] if search else []
        marked = np.flatnonzero(self._chosen[: len(colors.names)] != self._hides).tolist()
        extra = exact + marked * (not self._chosen.all())
        codes = list(dict.fromkeys([code for code in extra if code not in listed] + listed))
        entries = [
            {
                "code": code,
                "color": colors.color(code),
                "name": name or '""',
                "whole": printable(colors.names[code], 2000),
                "count": f"{colors.counts[code]:,}",
                "chosen": self._chosen[code],
            }
            for code, name in zip(codes, shortened(colors.names[codes], 40), strict=True)
        ]
        return {
            "entries": entries,
            "extent": "" if colors.flags else colors.extent,
            "search": self._search if len(colors.names) > _LISTED_CLASSES else None,
        }

    def _scale(self, colors: Numbers) -> dict[str, Any]:
        places = (np.array(self._range()) / 2 - colors.low / 2) / (colors.high / 2 - colors.low / 2)
        span = f"Colours span {colors.format(colors.low)} to {colors.format(colors.high)}"
        return {
            "gradient": colors.palette[: SHADES : (SHADES - 1) // 12],
            "ends": self._ends(colors),
            "range": (places * SHADES - [0, 1]).clip(0, SHADES - 1).round().astype(int).tolist(),
            "remark": self._complaint or span * (colors.beyond != "neither"),
            "last": SHADES - 1,
            "unknown": int(np.count_nonzero(self._shades == SHADES)),
            "missing": colors.palette[SHADES],
        }
