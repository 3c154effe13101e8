"""Whatever users pass for a column, as NumPy rows with the same values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array, Ragged
from featurestore._format.precision import NotFiniteError, Precision, finite_float32, round_to
from featurestore._format.schema import DATA_TYPES, TEXT


class UnfitError(Exception):
    """Values cannot go into a column. The text continues "column 'x' ...".

    `advice` says what to do about it.
    """

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


def as_columns(data: Any) -> dict[str, Any] | None:
    """Return the columns of a dict or a DataFrame, and None for anything else."""
    if is_instance(data, "pandas", "DataFrame") and data.columns.is_unique:
        return dict(data.items())
    return dict(data) if isinstance(data, Mapping) else None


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
    if isinstance(value, str | Mapping) or not np.iterable(value):
        raise UnfitError(f"is ragged, but got a {type(value).__name__}", "Pass a list of arrays.")
    given = list(value)
    rows = [_to_numpy(row) for row in given]
    if any(row.ndim == 0 for row in rows):
        raise UnfitError("is ragged, but got a row that is one value", "Pass a list of arrays.")
    # A bare [] says nothing of dtype or shape, so it fits with any rows.
    typed = [row for row, own in zip(rows, given, strict=True) if len(row) or hasattr(own, "dtype")]
    telling = [row for row in typed if len(row)] or typed[:1] or [np.empty(0)]
    if len(shapes := {row.shape[1:] for row in telling}) > 1:
        raise UnfitError(
            f"is ragged in its first axis only, but the other axes differ: {sorted(shapes)[:3]}",
            "Move the axis that varies to the front.",
        )
    return Ragged.from_lengths(_joined(telling), [len(row) for row in rows])


def data_type_of(array: Array) -> str:
    """Return the stored type for an array from `as_array`."""
    name = TEXT if array.dtype.kind in "OUT" else array.dtype.name
    if name not in DATA_TYPES:
        advice = {
            "S": "Decode the bytes to str.",
            "M": "Store dates as int64 (with .astype('int64')) or as text.",
            "m": "Store durations as int64 (with .astype('int64')).",
            "V": "Write each field to a column of its own.",
        }.get(array.dtype.kind, "Convert it first.")
        raise UnfitError(f"can hold numbers, bools or text, but not {array.dtype}", advice)
    return name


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
    if is_instance(value, "pandas", "DataFrame") and value.shape[1]:
        return _stacked([_to_numpy(series) for _, series in value.items()]).T
    if is_instance(value, "scipy.sparse", "sparray") or is_instance(
        value, "scipy.sparse", "spmatrix"
    ):
        value = value.toarray()
    if np.ma.is_masked(value):
        raise UnfitError("cannot hold masked values", "Fill them first, with .filled(np.nan).")
    if isinstance(value, list | tuple):
        return _from_items(value)
    array = np.asarray(value, object if isinstance(value, str) else None)
    if array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    if array.dtype.kind == "T" and hasattr(array.dtype, "na_object"):
        array = array.astype(object)
    if array.dtype != object or all(type(item) is str for item in array.flat):
        return array
    if array.ndim == 0:
        raise _not_storable(value)
    items = _from_items(array.ravel().tolist())
    return items.reshape(*array.shape, *items.shape[1:])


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
    return _joined([row[np.newaxis] for row in rows])


def _joined(parts: list[Array]) -> Array:
    """Concatenate arrays into a dtype that loses nothing of any."""
    if len({data_type_of(part) == TEXT for part in {p.dtype: p for p in parts}.values()}) > 1:
        raise UnfitError(
            "got both text and numbers, or text with missing values (NaN)",
            "Make them all text, and fill the gaps, for example with .fillna('').",
        )
    if data_type_of(parts[0]) == TEXT:
        return np.concatenate([part.astype(object) for part in parts])
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate([_cast(part, dtype) for part in parts])


def _not_storable(item: Any) -> UnfitError:
    return UnfitError(
        f"can hold numbers, bools or text, but got {item!r:.60} ({type(item).__name__})",
        "Convert such values, and fill missing ones (NaN in a float column, '' in text).",
    )
