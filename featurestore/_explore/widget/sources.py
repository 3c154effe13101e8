"""What the map can be coloured by: the store's columns, and values that the user gives."""

from typing import Any

import pandas as pd

from featurestore._compute import matrices
from featurestore._errors import ArgumentError
from featurestore._explore.plots.colors import SCORES, Source, check_color
from featurestore._plan.view import View
from featurestore._read.pairing import (
    POSITIONS,
    is_named_as_key,
    key_kind,
    key_levels,
    numbers_rows,
)


def stored_sources(view: View) -> dict[str, Source]:
    return {name: Source(name) for name in view.columns if matrices.is_label(view.spec(name))}


def given_sources(view: View, color: Any) -> tuple[dict[str, Source], str]:
    """Return the user's own values under their titles, and the title to start on."""
    if color is None:
        return {}, "y" if "y" in stored_sources(view) else ""
    if isinstance(color, str):
        return {}, check_color(view, color).name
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
    return given, next(iter([*scores, *given]), "")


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
