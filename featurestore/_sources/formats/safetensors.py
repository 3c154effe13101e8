"""safetensors: a JSON header, then raw little-endian values.

Its library maps the file, and cannot give bfloat16 to NumPy.
"""

import json
import math
from collections.abc import Generator
from typing import Any, BinaryIO

from featurestore._sources.file_errors import FileProblemError, damaged
from featurestore._sources.formats.lazy import (
    Entries,
    Span,
    Strided,
    named_dtype,
    row_major,
    whole_file,
)
from featurestore._sources.formats.limits import checked_shape

_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
}


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    whole = whole_file(file)
    if (length := int.from_bytes(whole.read(0, 8), "little")) > _MAX_HEADER_BYTES:
        raise damaged("its header is too long")
    header = json.loads(whole.read(8, length))
    values = Span(file, 8 + length, whole.size - 8 - length)
    metadata = header.pop("__metadata__", None) or {}
    # This only names the library that saved the file.
    metadata.pop("format", None)
    ranges = sorted(entry["data_offsets"] for entry in header.values())
    if [*(start for start, _ in ranges), values.size] != [0, *(stop for _, stop in ranges)]:
        raise damaged("its arrays do not fill it as its header says")
    yield Entries(sorted(header), lambda name: _array(values, name, header[name]), metadata.copy)


def _array(values: Span, name: str, entry: dict[str, Any]) -> Strided:
    if (kind := entry["dtype"]) not in _DTYPES:
        raise FileProblemError(f"holds {name!r:.80} as {kind!r:.20}. Convert it to float32 first")
    shape, (start, stop) = checked_shape(entry["shape"]), entry["data_offsets"]
    dtype = named_dtype(_DTYPES[kind])
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise damaged(f"the size of {name!r:.80} does not fit its shape")
    return Strided(values, start, dtype, shape, row_major(shape, dtype.itemsize))
