"""The labels that pandas and xarray give to rows: which are data, and whether they agree."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._errors import SchemaError


def by_index(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns with their rows in the order of the first one's index.

    Rows are moved only where nothing else can be meant: every column has the same distinct labels,
    and those are not integers, which `reset_index` makes too. Other disagreements are errors.
    """
    indexes = {name: own for name, value in columns.items() if (own := _index(value)) is not None}
    aligned = dict(columns)
    first, ours = next(iter(indexes.items()), (None, None))
    for name, theirs in indexes.items():
        if not _conflict(ours, theirs):
            continue
        places = theirs.get_indexer(ours) if ours.is_unique and theirs.is_unique else [-1]
        if len(indexes) < len(columns) or min(places) < 0 or ours.dtype.kind in "iu":
            row = int((ours != theirs).argmax())
            raise SchemaError(
                f"The indexes of {first!r} and {name!r} disagree: row {row:,} is "
                f"{ours.tolist()[row]!r:.80} in one and {theirs.tolist()[row]!r:.80} in the other. "
                "Nothing was written. To pair the rows by label, give them one index with .loc; to "
                "pair them by position, pass .to_numpy()."
            )
        aligned[name] = getattr(columns[name], "iloc", columns[name])[places]
    return aligned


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


def _index(value: Any) -> Any:
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        return value.index
    if is_instance(value, "xarray", "DataArray") and value.ndim:
        return value.indexes.get(value.dims[0])
    return None


def _conflict(ours: Any, theirs: Any) -> bool:
    """Whether some label stands at another row in each index."""
    if ours is theirs or (len(ours), ours.nlevels) != (len(theirs), theirs.nlevels):
        return False
    if ours.equals(theirs):
        return False
    shared = ours.isin(theirs)
    # A default index only counts rows, so the few numbers that it shares with another are chance.
    if any(np.array_equal(index, np.arange(len(index))) for index in (ours, theirs)):
        return bool(shared.all() and theirs.isin(ours).all())
    return bool(shared.any() and (ours != theirs)[shared].any())
