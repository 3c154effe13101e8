"""safetensors: a JSON header, then raw little-endian values. Its library cannot give bfloat16."""

import json
import math
from collections.abc import Generator
from typing import Any, BinaryIO

from featurestore._ingest.formats.lazy import Lazy, Strided, Unreadable, row_major, whole_file
from featurestore._ingest.formats.narrow import ELEMENTS
from featurestore._ingest.problems import FileProblemError, damaged

_MAX_HEADER_BYTES = 100_000_000
_NAMES = {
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
    span = whole_file(file)
    if (length := int.from_bytes(span.read(0, 8), "little")) > _MAX_HEADER_BYTES:
        raise damaged("its header is too long")
    header = json.loads(span.read(8, length))
    header.pop("__metadata__", None)
    arrays: dict[str, Lazy] = {}
    place = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape, (start, stop) = entry["shape"], entry["data_offsets"]
        if start != place:
            raise damaged(f"{name!r:.80} is not where it should be")
        place = stop
        if entry["dtype"] not in _NAMES:
            problem = f"holds {name!r:.80} as {entry['dtype']!r:.20}. Convert it to float32 first"
            arrays[name] = Unreadable(FileProblemError(problem))
            continue
        dtype, widen = ELEMENTS[_NAMES[entry["dtype"]]]
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise damaged(f"the size of {name!r:.80} does not fit its shape")
        arrays[name] = Strided(span, 8 + length + start, dtype, shape, row_major(shape), widen)
    if 8 + length + place != span.size:
        raise damaged("its size is not what its header says")
    yield dict(sorted(arrays.items()))
