"""The C kernel, where it has been built. Each of its callers has a NumPy twin for where it has not.

`FEATURESTORE_KERNEL=numpy` leaves it unused, and `portable` leaves out its vector instructions.
"""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import os
from typing import NamedTuple

from featurestore._errors import ArgumentError

__all__ = ["VALUES", "Encoding", "Layout", "choose", "describe", "in_use", "is_built", "native"]

_VARIABLE = "FEATURESTORE_KERNEL"


class Encoding(enum.IntEnum):
    """How a chunk holds its rows, once any compressor is undone."""

    PLAIN, DENSE_RECORDS, PACKED_RECORDS = range(3)


VALUES = ("same", "bfloat16", "int8", "narrowed")
COMPRESSORS = ("none", "zstd", "blosc")


class Layout(NamedTuple):
    """`struct layout` of `c/kernel.h`. Two are places in `VALUES` and `COMPRESSORS`."""

    encoding: Encoding
    values: int
    item_bytes: int
    width: int
    chunk_rows: int
    compressor: int = 0


class Shards(NamedTuple):
    """The files of an array. A shard's path is its number between `prefix` and `suffix`."""

    prefix: bytes
    suffix: bytes
    id: bytes
    # `ArraySpec.authors`, as pairs of uint64.
    authors: bytes
    length: int
    shard_chunks: int
    most_open: int


try:
    from featurestore._format import _kernel as native
except ImportError:
    is_built = False
else:
    is_built = True

in_use = False


def choose(name: str) -> None:
    """Use the kernel as `FEATURESTORE_KERNEL` would say. Call it while nothing is being read."""
    global in_use  # noqa: PLW0603
    if name not in ("", "portable", "numpy"):
        raise ArgumentError(f"{_VARIABLE} is 'numpy' or 'portable' if it is set, not {name!r}.")
    in_use = is_built and name != "numpy"
    if is_built:
        native.allow_vectors(name != "portable")


def _addresses(module: str, system_library: str, *functions: str) -> list[int]:
    """Return where C functions are in a dependency's extension, or else in the system's library."""
    spec = importlib.util.find_spec(module)
    for path in filter(None, (spec.origin if spec else None, system_library)):
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            return [ctypes.c_void_p.from_buffer(library[name]).value or 0 for name in functions]
    return []


@functools.cache
def decompressors() -> tuple[int, ...]:
    """Return the functions of zstd and LZ4, which the kernel is given too, or none.

    Through Python, each call would wait for the GIL, and each chunk would leave the CPU's cache.
    """
    zstd = "ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_decompressDCtx"
    functions = (
        *_addresses("zstandard._cffi", "libzstd.so.1", *zstd),
        *_addresses("numcodecs.lz4", "liblz4.so.1", "LZ4_decompress_safe"),
    )
    if len(functions) < 4:
        return ()
    native.link(*functions)
    return functions


def describe() -> str:
    if in_use:
        lacking = "" if decompressors() else ", but NumPy for compressed columns"
        return f"C kernel, {native.vectors() or 'portable'}{lacking}"
    return f"NumPy, as {_VARIABLE} asks" if is_built else "NumPy, as the C kernel was not built"


choose(os.environ.get(_VARIABLE, ""))
