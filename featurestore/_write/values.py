"""Whatever users pass for a column, as NumPy rows with the same values."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.memory import range_array
from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Ragged
from featurestore._format.precision import NotFiniteError, Precision, finite_float32, round_to
from featurestore._format.schema import BYTES, NUMBER_TYPES, TEXT, without_unit
from featurestore._format.times import TIME_OBJECTS, TimeError, in_unit, times_of
from featurestore._write.alignment import by_index, index_columns

_KINDS = "numbers, bools, text, bytes, dates or durations"
_TO_LIST = ("to_pylist", "as_py", "tolist", "to_list")


class UnfitError(Exception):
    """Values cannot go into a column. The text continues "column 'x' ...".

    `advice` says what to do about it.
    """

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


@dataclass(frozen=True)
class SparseRows:
    """A batch that came as a SciPy matrix, and would be too large if it were all made dense."""

    csr: Any

    def __len__(self) -> int:
        return int(self.csr.shape[0])

    def dense_batches(self, size: int) -> Iterator[Array]:
        """Yield the rows about `size` bytes at a time."""
        step = max(size // max(self.csr.shape[1] * self.csr.dtype.itemsize, 1), 1)
        for start in range(0, len(self), step):
            yield self.csr[start : start + step].toarray()


def as_sparse(value: Any) -> SparseRows | None:
    """Return a two-dimensional SciPy matrix as rows, and None for anything else."""
    return SparseRows(value.tocsr()) if _is_scipy(value) and value.ndim == 2 else None


def _is_scipy(value: Any) -> bool:
    return any(is_instance(value, "scipy.sparse", kind) for kind in ("sparray", "spmatrix"))


def as_columns(data: Any) -> dict[str, Any] | None:
    """Return the columns of a dict or a table, and None for anything else."""
    if (labels := labels_of(data)) is not None and len(set(labels)) == len(labels):
        index = index_columns(data) if is_instance(data, "pandas", "DataFrame") else {}
        return index | dict(zip(labels, _series_of(data), strict=True))
    return by_index(data) if isinstance(data, Mapping) else None


def labels_of(value: Any) -> list[Any] | None:
    """Return the names of the columns of a table from pandas, Polars or pyarrow, or else None."""
    if not hasattr(type(value), "columns"):
        return None
    if any(is_instance(value, library, "DataFrame") for library in ("pandas", "polars")):
        return list(value.columns)
    if any(is_instance(value, "pyarrow", kind) for kind in ("Table", "RecordBatch")):
        return list(value.column_names)
    return None


def _series_of(table: Any) -> list[Any]:
    if is_instance(table, "pandas", "DataFrame"):
        return [series for _, series in table.items()]
    return list(table.get_columns() if is_instance(table, "polars", "DataFrame") else table.columns)


def as_array(value: Any) -> Array:
    """Return a batch as an array with a row axis. It may share memory with the value."""
    array = _to_numpy(value)
    if array.ndim == 0:
        raise UnfitError(
            f"needs a batch of rows, but got a single {type(value).__name__}",
            "To append one row, put it in a list.",
        )
    return array


def as_ragged(value: Any) -> Ragged:
    """Return a batch of rows whose first axes may differ."""
    if isinstance(value, Ragged):
        return value
    if is_instance(value, "torch", "Tensor") and value.is_nested:
        value = value.unbind()
    if isinstance(value, str | bytes | Mapping) or not np.iterable(value):
        raise UnfitError(f"is ragged, but got a {type(value).__name__}", "Pass a list of arrays.")
    given = list(_exactly(value, np.asarray(value)) if _is_nullable(value) else value)
    rows = [_to_numpy(row) for row in given]
    if any(row.ndim == 0 for row in rows):
        raise UnfitError("is ragged, but got a row that is one value", "Pass a list of arrays.")
    # A bare [] says nothing of dtype or shape, so it fits with any rows.
    typed = [
        row for row, source in zip(rows, given, strict=True) if len(row) or hasattr(source, "dtype")
    ]
    deciding = [row for row in typed if len(row)] or typed[:1] or [np.empty(0)]
    if len(shapes := {row.shape[1:] for row in deciding}) > 1:
        raise UnfitError(
            f"is ragged in its first axis only, but the other axes differ: {sorted(shapes)[:3]}",
            "Move the axis that varies to the front.",
        )
    return Ragged.from_lengths(_concatenated(deciding), [len(row) for row in rows])


def data_type_of(array: Array) -> str:
    """Return the stored type for an array from `as_array`."""
    dtype = array.dtype
    if dtype.kind in "OUT":
        return BYTES if array.size and isinstance(array.flat[0], bytes) else TEXT
    if dtype.kind in "mM":
        if np.datetime_data(dtype)[0] != "generic":
            return dtype.name
        # NaT alone has no unit. Microseconds are the unit of Python's own dates.
        if np.isnat(array).all():
            return f"{dtype.name}[us]"
    if dtype.name not in NUMBER_TYPES:
        advice = {
            "m": "Give it a unit, as with .astype('timedelta64[s]').",
            "V": "Write each field to a column of its own.",
        }.get(dtype.kind, "Convert it first.")
        raise UnfitError(f"can hold {_KINDS}, but not {dtype}", advice)
    return dtype.name


def kind_of(data_type: str) -> str:
    """Return what a stored type holds. Values are only ever converted within one kind."""
    others = {TEXT: "text", BYTES: "bytes", "datetime64": "dates", "timedelta64": "durations"}
    return others.get(without_unit(data_type), "numbers")


def check_kind(data_type: str, batch: Array) -> None:
    """Refuse a batch that no conversion would fit into a column of this type."""
    ours, theirs = kind_of(data_type), kind_of(given := data_type_of(batch))
    # pandas has one NaT for dates and durations alike.
    if ours == theirs or ((ours, theirs) == ("durations", "dates") and np.isnat(batch).all()):
        return
    how = {
        ("text", "bytes"): "Decode the bytes to str",
        ("bytes", "text"): "Encode the text",
        ("numbers", "dates"): "Convert the batch, as with .astype('int64')",
        ("dates", "text"): f"Convert the batch, as with np.array(texts, {data_type!r})",
    }.get((ours, theirs), "Convert the batch")
    raise UnfitError(
        f"holds {data_type}, but this batch holds {given}", f"{how}, or write it to another column."
    )


def convert(block: Array, dtype: np.dtype[Any], precision: Precision) -> Array:
    """Return rows as they are stored: rounded if asked, and otherwise with every value kept."""
    if dtype.kind == "O":
        return np.ascontiguousarray(block, object)
    block = block.astype(block.dtype.newbyteorder("="), copy=False)
    if precision is not None:
        try:
            block = block if block.dtype.kind == "f" else _cast(block, "f8")
            # The int8 codec does its own rounding, as it needs the codes.
            block = finite_float32(block) if precision == "int8" else round_to(block, precision)
        except NotFiniteError as error:
            raise UnfitError(
                f"has precision 'int8', which holds only finite values, but got {error}",
                "Replace such values, as np.nan_to_num does, or choose 'bfloat16'.",
            ) from None
        except OverflowError as error:
            raise UnfitError(
                f"has precision {precision!r}, in which the value {error} would overflow",
                "Scale the values, or choose a precision with a wider range.",
            ) from None
    return np.ascontiguousarray(_cast(block, dtype))


def _cast(block: Array, target: Any) -> Array:
    dtype = np.dtype(target)
    if block.dtype == dtype:
        return block
    if "m" in (block.dtype.kind.lower(), dtype.kind.lower()):
        check_kind(dtype.name, block)
        with _explaining_times():
            return in_unit(block, dtype)
    with np.errstate(all="ignore"):
        real = block.real if dtype.kind != "c" else block
        cast = real.astype(dtype, order="C")
        back = (cast if block.dtype.kind == "c" else cast.real).astype(block.dtype)
        # Both ways: a round trip hides a wrapped sign, and a comparison in float64 hides rounding.
        lost = ((back != block) | (cast != block)) & ((block == block) | (cast == cast))
    if lost.any():
        raise UnfitError(
            f"holds {dtype}, which cannot hold the {block.dtype} value {block[lost][0]} exactly",
            f"If that loss is intended, convert the batch to {dtype} first.",
        )
    return cast


def _to_numpy(value: Any) -> Array:
    if is_instance(value, "torch", "Tensor"):
        return _from_torch(value)
    if _is_nullable(value):
        value = _without_arrow_type(value)
    if labels_of(value):
        return _stacked([_to_numpy(series) for series in _series_of(value)]).T
    if _is_scipy(value):
        value = value.toarray()
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise UnfitError("cannot hold masked values", "Fill them first, with .filled(np.nan).")
    if isinstance(value, list | tuple):
        return _from_items(value)
    if isinstance(value, range) and value:
        value = range_array(value)
    array = _exactly(value, np.asarray(value, object if isinstance(value, str | bytes) else None))
    if array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    if array.dtype.kind == "S" or hasattr(array.dtype, "na_object"):
        array = array.astype(object)
    if array.dtype != object or set(map(type, array.flat)) in ({str}, {bytes}, set()):
        return array
    if array.ndim == 0 and not isinstance(value, (str, bytes, *TIME_OBJECTS)):
        raise _not_storable(value)
    items = _from_items(array.ravel().tolist())
    return items.reshape(*array.shape, *items.shape[1:])


def _is_nullable(value: Any) -> bool:
    """Whether a value is a column that may have nulls, which turn integers into NumPy's floats."""
    library = type(value).__module__.partition(".")[0]
    return library in ("pandas", "pyarrow", "polars") and labels_of(value) is None


def _without_arrow_type(column: Any) -> Any:
    """Return a column of pyarrow or Polars in a form from which NumPy loses no shape or digit."""
    if is_instance(column, "polars", "Series"):
        kind, zone = column.dtype, getattr(column.dtype, "time_zone", None)
        column = column.struct.unnest() if hasattr(kind, "fields") else column
    elif any(is_instance(column, "pyarrow", name) for name in ("Array", "ChunkedArray")):
        kind, zone = column.type, getattr(column.type, "tz", None)
        if getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor":
            return as_tensors(as_array(column.cast(kind.storage_type)), kind)
    else:
        return column
    if zone:
        raise UnfitError(
            f"cannot take dates with a time zone ({zone})",
            "Convert them to UTC without one, or to text.",
        )
    return column


def as_tensors(flat: Array, kind: Any) -> Array:
    """Return the flat rows of Arrow's fixed-shape tensor type with their axes in logical order."""
    axes = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(axis + 1 for axis in axes))


def _exactly(value: Any, array: Array) -> Array:
    """Return what NumPy made of a value, unless an integer was rounded to make room for NaN."""
    if array is not value and _is_nullable(value) and _has_large_floats(array):
        items = [next(getattr(value, name)() for name in _TO_LIST if hasattr(value, name))]
        while items:
            if isinstance(item := items.pop(), list):
                items += item
            elif isinstance(item, int | np.integer) and float(item) != int(item):
                raise UnfitError(
                    f"has missing values among integers, and as a float {item} would be rounded",
                    "Fill the gaps, or convert the column to text.",
                )
    return array


def _has_large_floats(array: Array) -> bool:
    if array.dtype == object:
        return any(_has_large_floats(row) for row in array.flat if isinstance(row, np.ndarray))
    return array.dtype == np.float64 and bool((abs(array) >= 2**53).any())


def _from_torch(tensor: Any) -> Array:
    if tensor.is_nested:
        return _from_items(tensor.unbind())
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    # NumPy has no bfloat16 or float8. float32 holds each of their values exactly.
    if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")):
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def _from_items(items: Any) -> Array:
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        # Object arrays keep trailing NULs, and do not pad every string to the longest.
        return np.array([str.__str__(item) for item in items], object)
    if kinds and all(issubclass(kind, bytes) for kind in kinds):
        return np.array([bytes(memoryview(item)) for item in items], object)
    if kinds and all(issubclass(kind, TIME_OBJECTS) for kind in kinds):
        with _explaining_times():
            return times_of(items)
    if (
        kinds <= {bool}
        or kinds == {float}
        or (len(kinds) == 1 and isinstance(items[0], np.generic))
    ):
        return np.array(items)
    if kinds <= {int, bool}:
        try:
            return np.array(items, np.uint64 if max(items) >= 2**63 else np.int64)
        except OverflowError:
            raise UnfitError("cannot hold integers past 64 bits", "Store them as text.") from None
    return _stacked([_to_numpy(item) for item in items])


def _stacked(rows: list[Array]) -> Array:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise UnfitError(
            f"got rows of different shapes, such as {' and '.join(map(str, sorted(shapes)[:2]))}",
            "If only their first axes differ, name the column in ragged=[...].",
        )
    return _concatenated([row[np.newaxis] for row in rows])


def _concatenated(parts: list[Array]) -> Array:
    """Concatenate arrays into a dtype that loses nothing of any."""
    # The dtype alone does not tell text from bytes.
    samples = {type(part.flat[0]) if part.size else part.dtype: part for part in parts}
    first, *others = sorted({kind_of(data_type_of(p)) for p in samples.values()}, reverse=True)
    if others:
        raise UnfitError(
            f"got both {first} and {others[0]}, or has missing values (NaN)",
            "Make them all of one kind, and fill the gaps: with '' in text, or NaT in dates.",
        )
    if first in ("text", "bytes"):
        return np.concatenate([part.astype(object) for part in parts])
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate([_cast(part, dtype) for part in parts])


@contextmanager
def _explaining_times() -> Iterator[None]:
    try:
        yield
    except TimeError as error:
        raise UnfitError(
            f"cannot take these times, since {error}",
            "Convert them first: to UTC with .dt.tz_convert(None), or to the column's unit with "
            ".astype.",
        ) from None


def _not_storable(item: Any) -> UnfitError:
    if isinstance(item, os.PathLike):
        return UnfitError(
            f"got a path, {os.fspath(item)!r:.80}",
            "To read such files, pass fst.files(paths) to fst.write. To store their names, convert "
            "them to str.",
        )
    if isinstance(item, Iterator):
        return UnfitError(
            f"got an iterator ({type(item).__name__})",
            "Make a list of it; or, if it yields paths, pass fst.files(sorted(paths)).",
        )
    return UnfitError(
        f"can hold {_KINDS}, but got {item!r:.60} ({type(item).__name__})",
        "Convert such values, and fill missing ones (NaN in floats, '' in text, NaT in dates).",
    )
