"""The source for whatever users pass as data. Stores and Columns arrive here as views."""

import os
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentTypeError, SchemaError
from featurestore._format.limits import MAX_COLUMNS
from featurestore._plan.view import View
from featurestore._sources.arrays import Arrays, DaskArrays, Iterated, Viewed
from featurestore._sources.base import Source
from featurestore._sources.datasets import Samples
from featurestore._sources.formats import RARER_SUFFIXES, SUFFIXES
from featurestore._sources.paired import Paired
from featurestore._sources.paths import is_path
from featurestore._sources.specs import SourceSpec, files, shorthand
from featurestore._sources.tables import opening, streams
from featurestore._sources.tables.base import TableOptions, too_many_columns
from featurestore._write.values import as_columns


def resolve(data: Any) -> Source:
    if is_path(data):
        data = shorthand(data)
    elif isinstance(data, list | tuple) and data and all(map(is_path, data)):
        data = files(data)
    if isinstance(data, SourceSpec):
        return data._source()
    if isinstance(data, Source):
        return data
    if isinstance(data, View):
        return Viewed(data)
    if streams.is_table(data):
        return opening.in_memory(data, TableOptions(keep_types=True, strict=False))
    if is_instance(data, "dask.dataframe", "DataFrame"):
        data = (partition.compute() for partition in data.partitions)
    if is_instance(data, "pandas", "DataFrame") and len(data.columns) > MAX_COLUMNS:
        raise SchemaError(
            f"The DataFrame {too_many_columns(data.columns)}, or {{'x': frame.to_numpy()}}."
        )
    if (columns := as_columns(data)) is not None:
        return _side_by_side(columns)
    if isinstance(data, Iterator):
        return Iterated(data)
    if Samples.takes(data) or streams.needs_decoding(data):
        return Samples(data)
    if hasattr(data, "shape") and not is_instance(data, "pandas", "DataFrame"):
        return _side_by_side({"x": data})
    raise ArgumentTypeError(
        f"Cannot write a {type(data).__name__}. Pass a dict of columns such as {{'x': x, 'y': y}}, "
        "a DataFrame with distinct column names, an Arrow stream, a Store, a path, fst.files(...), "
        "a torch Dataset, or an iterator of dicts."
    )


def with_coordinates(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add the labels of an xarray Dataset's rows, which are not among its items."""
    if not is_instance(columns, "xarray", "Dataset"):
        return columns
    dataset: Any = columns
    rows = {variable.dims[:1] for variable in dataset.data_vars.values()} - {()}
    return {**dataset, **{name: own for name, own in dataset.coords.items() if own.dims in rows}}


def _check_file_names(columns: Mapping[str, Any]) -> None:
    """Refuse a list of names where it seems to stand for the features in those files."""
    named = [name for name, value in columns.items() if _names_array_files(value)]
    if not named:
        return
    lengths = {len(own) for own in columns.values() if _is_listed(own) or _has_rows(own)}
    # Beside the features, a column of names says where each row came from.
    if "x" not in named and not len(named) == len(columns) > 1 and len(lengths) == 1:
        return
    name = "x" if "x" in named else named[0]
    raise SchemaError(
        f"Column {name!r} holds the names of files, such as {str(next(iter(columns[name])))!r}. To "
        f"read the files, pass {{{name!r}: fst.files(names)}}, with stack=True if each is one row. "
        "To store the names, pass fst.table(pandas.DataFrame(columns)), with the names as str."
    )


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_instance(value, "pandas", "Series")


def _has_rows(value: Any) -> bool:
    return isinstance(value, Sized) and bool(getattr(value, "ndim", 0))


def _names_array_files(value: Any) -> bool:
    if not _is_listed(value) and not (isinstance(value, np.ndarray) and value.ndim == 1):
        return False
    first = next(iter(value), None)
    suffixes = (*SUFFIXES, *RARER_SUFFIXES)
    return is_path(first) and str(first).lower().endswith(suffixes) and os.path.isfile(str(first))


def _side_by_side(columns: Mapping[str, Any]) -> Source:
    if not columns:
        raise SchemaError("There are no columns to write. Pass at least one, as in {'x': x}.")
    _check_file_names(columns)
    sources: list[Source] = []
    lazy, arrays = {}, {}
    for name, value in columns.items():
        if isinstance(value, Source | View | SourceSpec) or is_path(value):
            sources.append(resolve(value).as_column(name))
        elif is_instance(value, "datasets", "Dataset"):
            raise ArgumentTypeError(
                f"{name!r} is a whole Hugging Face dataset. Pass it to fst.write by itself, as in "
                f"fst.write(path, data[{name!r}]), or pass one of its columns."
            )
        elif any(is_instance(value, "dask.dataframe", own) for own in ("DataFrame", "Series")):
            raise ArgumentTypeError(
                f"{name!r} is a dask {type(value).__name__}, whose length is unknown. Pass its "
                "to_dask_array(lengths=True), or a dask DataFrame by itself."
            )
        elif is_instance(value, "torch.utils.data", "Dataset"):
            sources.append(Samples(value).as_column(name))
        elif is_instance(value, "dask.array", "Array"):
            lazy[name] = value
        else:
            arrays[name] = value
    sources += [kind(group) for kind, group in ((DaskArrays, lazy), (Arrays, arrays)) if group]
    return sources[0] if len(sources) == 1 else Paired(sources, list(columns))
