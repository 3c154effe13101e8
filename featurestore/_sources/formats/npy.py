"""NumPy's `.npy`, also with several arrays saved to one handle, and `.npz`, a zip of those."""

import functools
import io
import math
import threading
from collections.abc import Generator
from typing import Any, BinaryIO

from numpy.lib import format as npy_format

from featurestore._sources.file_errors import FileProblemError, UntrustedError, damaged
from featurestore._sources.formats import pickles, sparse
from featurestore._sources.formats.archive import Archive
from featurestore._sources.formats.lazy import Entries, Span, Strided, row_major, whole_file

_MAX_HEADER_BYTES = 1 << 20
# NumPy parses headers with `ast`, which fails at random on threads in some releases of Python.
_PARSING = threading.Lock()


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    span, place = whole_file(file), 0
    while place < span.size:
        array, place = _array_at(span, place, trust)
        yield array


def npz_record(archive: Archive, trust: bool) -> Any:
    def open_array(name: str) -> Any:
        span = archive.span(f"{name}.npy")
        array, end = _array_at(span, 0, trust)
        if end != span.size:
            raise damaged(f"{name!r:.80} is longer than its array")
        return array

    names = []
    for member in archive.zip.infolist():
        # Opening compares the index with the member's header, so damage cannot rename an array.
        archive.zip.open(member).close()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
            names.append(member.filename.removesuffix(".npy"))
    if not names:
        raise FileProblemError("is a zip file with no arrays in it. Unpack it, and name its files")
    arrays = Entries(names, open_array)
    return sparse.from_npz(dict(arrays)) if sparse.is_npz(arrays) else arrays


def _array_at(span: Span, place: int, trust: bool) -> tuple[Any, int]:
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
