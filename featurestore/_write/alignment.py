"""The labels that pandas and xarray give to rows: which are data, and whether they agree."""

from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._errors import SchemaError
from featurestore._read.pairing import index_of


def by_index(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns with their rows in the order of the first one's index.

    Rows are moved only where nothing else can be meant: every column has the same distinct labels,
    and those are not integers, which `reset_index` makes too. Other disagreements are errors.
    """
    indexes = {
        name: index for name, rows in columns.items() if (index := index_of(rows)) is not None
    }
    # Any two may conflict, since an index with other labels conflicts with neither.
    distinct: dict[str, Any] = {}
    for name, index in indexes.items():
        if not any(map(index.equals, distinct.values())):
            distinct[name] = index
    conflicts = (
        (a, b) for a, b in combinations(distinct, 2) if _conflict(distinct[a], distinct[b])
    )
    if (pair := next(conflicts, None)) is None:
        return dict(columns)
    first = next(iter(indexes.values()))
    if (
        len(indexes) < len(columns)
        or first.dtype.kind in "iu"
        or not all(_is_permutation(first, index) for index in distinct.values())
    ):
        ours, theirs = (indexes[name] for name in pair)
        row = int(_differs(ours, theirs).argmax())
        raise SchemaError(
            f"The indexes of {pair[0]!r} and {pair[1]!r} disagree: row {row:,} is "
            f"{ours.tolist()[row]!r:.80} in one and {theirs.tolist()[row]!r:.80} in the other. "
            "Nothing was written. To pair the rows by label, give them one index with .loc; to "
            "pair them by position, pass .to_numpy()."
        )
    return {
        name: getattr(rows, "iloc", rows)[indexes[name].get_indexer(first)]
        for name, rows in columns.items()
    }


def index_columns(frame: Any) -> dict[Any, Any]:
    """Return the levels of a pandas index that are data. Unnamed integers only number the rows."""
    levels: dict[Any, Any] = {}
    columns = set(getattr(frame, "columns", ()))
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and values.inferred_type not in ("integer", "empty"):
            levels[index_name(columns | levels.keys())] = values.to_series(index=frame.index)
        elif name is not None and name not in columns:
            levels[name] = values.to_series(index=frame.index)
    return levels


def index_name(taken: Collection[Any]) -> str:
    """Return the column for an index that has no name."""
    names = (f"index_{n}" if n else "index" for n in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def _conflict(ours: Any, theirs: Any) -> bool:
    """Whether some label stands at another row in each index."""
    if (len(ours), ours.nlevels) != (len(theirs), theirs.nlevels):
        return False
    shared = ours.isin(theirs)
    # A default index only counts rows, so the few numbers that it shares with another are chance.
    if any(np.array_equal(index, np.arange(len(index))) for index in (ours, theirs)):
        return bool(shared.all() and theirs.isin(ours).all())
    return bool(shared.any() and _differs(ours, theirs)[shared].any())


def _differs(ours: Any, theirs: Any) -> Array:
    """Return `ours != theirs`, also for unlike categories, and with missing labels as equal."""
    codes = ours.append(theirs).factorize()[0]
    differs: Array = codes[: len(ours)] != codes[len(ours) :]
    return differs


def _is_permutation(ours: Any, theirs: Any) -> bool:
    alike = (len(ours), ours.nlevels) == (len(theirs), theirs.nlevels)
    return bool(alike and ours.is_unique and theirs.is_unique and ours.isin(theirs).all())
