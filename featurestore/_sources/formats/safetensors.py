"""safetensors: a JSON header, then raw little-endian values.

Its library cannot give bfloat16 to NumPy, and holds the whole header in memory.
"""

import array
import codecs
import functools
import json
import math
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

import numpy as np

from featurestore._sources.formats.lazy import (
    Entries,
    Lazy,
    Span,
    Strided,
    Unreadable,
    row_major,
    whole_file,
)
from featurestore._sources.formats.limits import checked_shape
from featurestore._sources.formats.narrow import ELEMENTS
from featurestore._sources.problems import FileProblemError, damaged

_MAX_HEADER_BYTES = 100_000_000
_STEP_BYTES = 1 << 20
_METADATA = "__metadata__"
_NAME = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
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
    whole = whole_file(file)
    if (length := int.from_bytes(whole.read(0, 8), "little")) > _MAX_HEADER_BYTES:
        raise damaged("its header is too long")
    if 8 + length > whole.size:
        raise damaged("it ends too early")
    header, values = Span(file, 8, length), Span(file, 8 + length, whole.size - 8 - length)
    offsets, metadata = array.array("q"), {}
    for name, entry in _members(header):
        if name == _METADATA:
            # "format" only names the library that saved the file.
            metadata = {key: value for key, value in (entry or {}).items() if key != "format"}
        else:
            start, stop = entry["data_offsets"]
            offsets.extend((start, stop))
    starts, stops = np.sort(np.reshape(offsets, (-1, 2)), axis=0).T
    if not np.array_equal(np.r_[starts, values.size], np.r_[0, stops]):
        raise damaged("its arrays do not fill it as its header says")

    def scan() -> Iterator[tuple[str, Callable[[], Any]]]:
        for name, entry in _members(header):
            if name != _METADATA:
                yield name, functools.partial(_array, values, name, entry)

    yield Entries(len(starts), scan, metadata).held_if_few(by_name=True)


def _members(header: Span) -> Iterator[tuple[str, Any]]:
    """Yield the members of a JSON object, holding only a few at a time."""
    utf8, parser = codecs.getincrementaldecoder("utf-8")(), json.JSONDecoder()
    text, at, place = "", 0, 0
    while True:
        try:
            while name := _NAME.match(text, at):
                value, at = parser.raw_decode(text, name.end())
                yield json.loads(name[1]), value
        except json.JSONDecodeError:
            # The member may go on in the bytes that are yet to be read.
            pass
        if place == header.size:
            break
        size = min(max(_STEP_BYTES, len(text) - at), header.size - place)
        text, at, place = text[at:] + utf8.decode(header.read(place, size)), 0, place + size
    if text[at:].strip() not in ("}", "{}"):
        raise damaged("its header is not JSON")


def _array(values: Span, name: str, entry: dict[str, Any]) -> Lazy:
    if entry["dtype"] not in _NAMES:
        problem = f"holds {name!r:.80} as {entry['dtype']!r:.20}. Convert it to float32 first"
        return Unreadable(FileProblemError(problem))
    shape, (start, stop) = checked_shape(entry["shape"]), entry["data_offsets"]
    dtype, widen = ELEMENTS[_NAMES[entry["dtype"]]]
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise damaged(f"the size of {name!r:.80} does not fit its shape")
    return Strided(values, start, dtype, shape, row_major(shape), widen)
