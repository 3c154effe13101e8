"""NumPy's `.npy`, also with several arrays saved to one handle."""

import functools
import io
import math
import threading
from collections.abc import Generator
from typing import Any, BinaryIO

from numpy.lib import format as npy_format

from featurestore._sources.formats import pickles
from featurestore._sources.formats.lazy import Span, Strided, row_major, whole_file
from featurestore._sources.problems import UntrustedError, damaged

_MAX_HEADER_BYTES = 1 << 20
# NumPy parses headers with `ast`, which fails at random on threads in some releases of Python.
_PARSING = threading.Lock()


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    span, place = whole_file(file), 0
    while place < span.size:
        array, place = array_at(span, place, trust)
        yield array


def array_at(span: Span, place: int, trust: bool) -> tuple[Any, int]:
    """Return the array that starts at a place, and the place where it ends."""
    magic = span.read(place, 8)
    if not magic.startswith(b"\x93NUMPY"):
        raise damaged(f"no array starts at byte {place:,}")
    length = span.read(place + 8, 2 if magic[6] == 1 else 4)
    place += 8 + len(length)
    if (size := int.from_bytes(length, "little")) > _MAX_HEADER_BYTES:
        raise damaged("its header is too long")
    shape, fortran, dtype = _parse_header(magic[6], bytes(span.read(place, size)))
    place += size
    if dtype.hasobject:
        if not trust:
            raise UntrustedError("an array of Python objects, which NumPy saves as a pickle")
        rest = io.BytesIO(span.read(place, span.size - place))
        span.verify()
        array = pickles.load(rest, trust)
        array = array.load() if hasattr(array, "load") else array
        # np.save wraps a dict, or any other object, in an array of no dimensions.
        return array if array.ndim else array.item(), place + rest.tell()
    order = -1 if fortran else 1
    strides = row_major(shape[::order], dtype.itemsize)[::order]
    return Strided(span, place, dtype, shape, strides), place + math.prod(shape) * dtype.itemsize


# Parsing takes longer than reading a small array, and a row for each file repeats one header.
@functools.lru_cache(4)
def _parse_header(version: int, text: bytes) -> tuple[tuple[int, ...], bool, Any]:
    old = version == 1
    parse = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
    # Version 3 is version 2 in UTF-8, and NumPy has no public parser for it.
    if version == 3:
        text = text.decode().encode("ascii", "backslashreplace")
    header = io.BytesIO(len(text).to_bytes(2 if old else 4, "little") + text)
    with _PARSING:
        return parse(header, _MAX_HEADER_BYTES)
