"""The source for whatever users pass as data. Stores and Columns arrive here as views."""

from collections.abc import Iterator, Mapping
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentTypeError, SchemaError
from featurestore._ingest.arrays import Arrays, DaskArrays, Iterated, Viewed
from featurestore._ingest.base import Source
from featurestore._ingest.datasets import Samples
from featurestore._ingest.paired import Paired
from featurestore._ingest.paths import is_path
from featurestore._ingest.recipes import Recipe, files, shorthand
from featurestore._plan.view import View
from featurestore._write.values import as_columns


def resolve(data: Any) -> Source:
    if is_path(data):
        data = shorthand(data)
    elif isinstance(data, list | tuple) and data and all(map(is_path, data)):
        data = files(data)
    if isinstance(data, Recipe):
        return data._source()
    if isinstance(data, Source):
        return data
    if isinstance(data, View):
        return Viewed(data)
    if (columns := as_columns(data)) is not None:
        return _side_by_side(columns)
    if isinstance(data, Iterator):
        return Iterated(data)
    if Samples.takes(data):
        return Samples(data)
    if hasattr(data, "shape") and not is_instance(data, "pandas", "DataFrame"):
        return _side_by_side({"x": data})
    raise ArgumentTypeError(
        f"Cannot write a {type(data).__name__}. Pass a dict of columns such as {{'x': x, 'y': y}}, "
        "a DataFrame with distinct column names, a Store, a path, fst.files(...), a torch Dataset, "
        "or an iterator of dicts."
    )


def _side_by_side(columns: Mapping[str, Any]) -> Source:
    if not columns:
        raise SchemaError("There are no columns to write. Pass at least one, as in {'x': x}.")
    sources: list[Source] = []
    lazy, arrays = {}, {}
    for name, value in columns.items():
        if isinstance(value, Source | View | Recipe) or is_path(value):
            sources.append(resolve(value).as_column(name))
        elif is_instance(value, "torch.utils.data", "Dataset"):
            sources.append(Samples(value).as_column(name))
        elif is_instance(value, "dask.array", "Array"):
            lazy[name] = value
        else:
            arrays[name] = value
    sources += [kind(group) for kind, group in ((DaskArrays, lazy), (Arrays, arrays)) if group]
    return sources[0] if len(sources) == 1 else Paired(sources, list(columns))
