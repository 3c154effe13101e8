"""The source for whatever users pass as data. Stores and Columns arrive here as views."""

from collections.abc import Iterator, Mapping
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._sources.arrays import Arrays, DaskArrays, Iterated, Viewed
from featurestore._sources.base import Named, Source, Zipped
from featurestore._view import View
from featurestore._write.values import as_columns
from featurestore.errors import ArgumentTypeError, SchemaError


def resolve(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, View):
        return Viewed(data)
    if (columns := as_columns(data)) is not None:
        return _side_by_side(columns)
    if isinstance(data, Iterator):
        return Iterated(data)
    if hasattr(data, "shape") and not is_instance(data, "pandas", "DataFrame"):
        return _side_by_side({"x": data})
    raise ArgumentTypeError(
        f"Cannot write a {type(data).__name__}. Pass a dict of columns such as {{'x': x, 'y': y}}, "
        "a DataFrame with distinct column names, a Store, or an iterator of dicts."
    )


def _side_by_side(columns: Mapping[str, Any]) -> Source:
    if not columns:
        raise SchemaError("There are no columns to write. Pass at least one, as in {'x': x}.")
    sources: list[Source] = []
    lazy, arrays = {}, {}
    for name, value in columns.items():
        if isinstance(value, Source | View):
            sources.append(Named(name, resolve(value)))
        elif is_instance(value, "dask.array", "Array"):
            lazy[name] = value
        else:
            arrays[name] = value
    sources += [kind(group) for kind, group in ((DaskArrays, lazy), (Arrays, arrays)) if group]
    return sources[0] if len(sources) == 1 else Zipped(sources, list(columns))
