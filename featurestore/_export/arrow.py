"""A view as Arrow record batches."""

import json
import math
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array, Ragged, Rows
from featurestore._errors import SchemaError
from featurestore._format.schema import BYTES, without_unit
from featurestore._format.times import TimeError, in_unit
from featurestore._plan.view import View
from featurestore._read.scan import scan

# The dtypes that Arrow lacks and that have a wider equivalent.
_WIDER = {
    **{f"datetime64[{unit}]": "datetime64[D]" for unit in "YMW"},
    **{f"datetime64[{unit}]": "datetime64[s]" for unit in "hm"},
    **{f"timedelta64[{unit}]": "timedelta64[s]" for unit in "WDhm"},
}
_FIRST_DAY, _LAST_DAY = np.datetime64(-(2**31), "D"), np.datetime64(2**31 - 1, "D")


def stream(view: View, memory: int) -> Any:
    """Return a `pyarrow.RecordBatchReader`, which reads nothing until it is asked."""
    found = schema(view, halves=False)
    return _pyarrow().RecordBatchReader.from_batches(found, record_batches(view, found, memory))


def schema(view: View, *, halves: bool) -> Any:
    """Each axis of a row is a list: of variable size if it is the ragged one, or else fixed.

    Without `halves` float16 is widened, since DuckDB refuses a whole stream that holds any.
    """
    pa, fields = _pyarrow(), []
    for name in view.columns:
        kind = _item_type(view, name)
        if kind == pa.float16() and not halves:
            kind = pa.float32()
        for size in reversed(view.spec(name).row_shape):
            kind = pa.list_(kind, -1 if size is None else size)
        fields.append((name, kind))
    attrs = view.snapshots[0].attrs
    return pa.schema(fields, {"featurestore.attrs": json.dumps(attrs)} if attrs else None)


def record_batches(
    view: View, schema: Any, memory: int, label: str | None = None
) -> Generator[Any, None, None]:
    if not len(view):
        return
    with closing(scan(view, memory, label=label)) as blocks:
        for block in blocks:
            arrays = [_array(view, name, block[name]) for name in view.columns]
            yield _pyarrow().record_batch(arrays, names=view.columns).cast(schema)


def _pyarrow() -> Any:
    return require("pyarrow", "Parquet and Arrow output")


def _item_type(view: View, name: str) -> Any:
    pa, spec = _pyarrow(), view.spec(name).values
    if spec.is_text:
        return pa.binary() if spec.data_type == BYTES else pa.string()
    try:
        return pa.from_numpy_dtype(_wider(spec.dtype))
    except NotImplementedError:
        raise SchemaError(
            f"{view.location}: column {name!r} holds {spec.data_type}, which Arrow and Parquet "
            f"lack. Leave it out with select, and write it with store[{name!r}].export('a.npy')."
        ) from None


def _array(view: View, name: str, rows: Rows) -> Any:
    pa = _pyarrow()
    values = rows.values if isinstance(rows, Ragged) else rows
    array = pa.array(_widened(view, name, values.ravel()), _item_type(view, name))
    for axis in range(values.ndim - 1, 0, -1):
        kind, count = pa.list_(array.type, values.shape[axis]), math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    if isinstance(rows, Ragged):
        return pa.ListArray.from_arrays(pa.array(rows.bounds, pa.int32()), array)
    return array


def _wider(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "mM":
        return dtype
    # pyarrow ignores the multiple in a unit such as "10s".
    plain = f"{without_unit(dtype.name)}[{np.datetime_data(dtype)[0]}]"
    return np.dtype(_WIDER.get(plain, plain))


def _widened(view: View, name: str, values: Array) -> Array:
    if values.dtype.kind not in "mM":
        return values
    try:
        wider = in_unit(values, _wider(values.dtype))
        # Arrow's dates are 32 bits of days, and pyarrow lets them wrap around.
        if wider.dtype == "M8[D]" and (far := (wider < _FIRST_DAY) | (wider > _LAST_DAY)).any():
            raise TimeError(f"a date cannot be {values[far][0]}")
    except TimeError as error:
        raise SchemaError(
            f"{view.location}: column {name!r} is beyond Arrow's range, where {error}. Export it "
            "to .npy."
        ) from None
    return wider
