"""The search behind a click on the map: through an index, in all rows, or in a sample."""

from dataclasses import dataclass

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._compute.matrices import row_matrix
from featurestore._errors import CorruptStoreError, MissingDependencyError
from featurestore._explore.markup import counted, printable, sample_note
from featurestore._plan.view import View
from featurestore._search.approximate import build_call
from featurestore._search.index import has_index
from featurestore._search.nearest import nearest


@dataclass(frozen=True)
class Pick:
    """A row and then its nearest. `others` says which search ran; `advice` how to do better."""

    positions: Indices
    others: str
    advice: str


def distances(
    view: View, name: str, position: int, metric: str, rows: Indices, memory: int
) -> Array:
    """Return how far some rows are from one. They are found anew, as the rows may have changed."""
    query = _query(view, name, position)
    if not np.isfinite(query).all():
        return np.full(len(rows), np.nan)
    places, found = nearest(view.take(rows), name, query, len(rows), metric, memory, progress=False)
    in_order: Array = found[np.argsort(places)]
    # A cosine leaves a rounding error where a row meets itself.
    in_order[(rows == position) & (metric != "dot")] = 0
    return in_order


def _query(view: View, name: str, position: int) -> Array:
    return row_matrix(view, name, position).reshape(view.spec(name).values.row_shape)


def neighbors(
    view: View, name: str, position: int, k: int, metric: str, sample: Indices | None, memory: int
) -> Pick:
    """Search through the column's index; without one, in `sample`, or with None in all rows."""
    query, everything, advice = _query(view, name, position), f"all {counted(len(view), 'row')}", ""

    def search(rows: Indices | None, among: str, *, exact: bool = True) -> Pick:
        searched = view if rows is None else view.take(rows)
        positions, _ = nearest(
            searched, name, query, k + 1, metric, memory, progress=False, exact=exact
        )
        positions = positions if rows is None else rows[positions]
        others = np.flatnonzero(positions != position)[:k]
        return Pick(
            np.append(position, positions[others]),
            f"its {len(others)} nearest by {metric}, in {among}",
            advice,
        )

    if has_index(view, name, metric):
        try:
            return search(None, f"{everything} (by the index)", exact=False)
        except (CorruptStoreError, MissingDependencyError) as error:
            advice = f"The index was not used. {printable(error, 2000)}"
    if sample is None or len(sample) == len(view):
        return search(None, f"{everything} (exact)")
    advice = advice or (
        "Tick “Search all rows” to read the whole column. For a quick search of all rows, run "
        f"{build_call(view, name, metric)}."
    )
    return search(sample, f"a {sample_note(len(sample), len(view))}")
