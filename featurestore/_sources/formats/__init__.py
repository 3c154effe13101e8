"""File formats, one to a module.

Each module has `records(file, trust)`, which yields what the file holds: arrays, or dicts, tuples
and lists of them. Most formats hold one record. Large arrays are `Lazy`, and can be read until the
next record is asked for.
"""

import bz2
import contextlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Generator, Mapping
from typing import Any, BinaryIO

from featurestore._sources.formats import (
    foreign,
    hdf5,
    matlab,
    netcdf,
    npy,
    npz,
    parquet,
    pickles,
    pt,
    safetensors,
    vectors,
    zarr,
)
from featurestore._sources.formats.archive import Archive
from featurestore._sources.problems import FileProblemError

Records = Generator[Any, None, None]
Reader = Callable[[Any, bool], Records]

SUFFIXES = (
    *(".pt", ".pth", ".npy", ".npz", ".h5", ".hdf5", ".safetensors"),
    *(".parquet", ".pkl", ".pickle"),
)
# Such files often lie beside samples as notes or models, so they are taken only if no others are.
RARER_SUFFIXES = (".mat", ".nc", ".joblib")
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".vec")
# A file of up to this size is read with one call, which is what counts on a network.
_SMALL_BYTES = 256 << 10
_OPENED_BY_PATH = (hdf5.records, matlab.hdf5_records, netcdf.classic_records, vectors.records)
_DECOMPRESSORS: Mapping[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lzma.LZMADecompressor,
    b"\x5d\0\0": lzma.LZMADecompressor,
}


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup"))


def records(
    path: str,
    size: int,
    trust: bool,
    partition: Mapping[str, Any] | None,
    keep_types: bool,
    by_entry: bool,
) -> Records:
    """Yield a file's records. Its first bytes say what it is, since names often mislead.

    `partition` has the columns that the folders above a Parquet file stand for. Without
    `keep_types`, Arrow makes its dates text, in its own spelling. `by_entry` says that the entries
    of a dict will be taken in order, so that it need not be held.
    """
    try:
        raw = io.FileIO(path)
    except (IsADirectoryError, PermissionError):
        if not is_zarr(path):
            raise
        yield zarr.record(path, trust)
        return
    with raw, io.BytesIO(raw.readall()) if size <= _SMALL_BYTES else io.BufferedReader(raw) as file:
        if (reader := _reader(path, file)) is parquet.records:
            yield from parquet.records(path, trust, partition, keep_types)
        elif reader is pickles.records:
            yield from pickles.records(file, trust, by_entry)
        else:
            yield from reader(path if reader in _OPENED_BY_PATH else file, trust)


def holds_one_record(path: str) -> bool:
    """Whether the file's format has room for one record only."""
    return _format_of(path) not in (npy.records, pt.legacy_records, pickles.records)


def counts_cheaply(path: str) -> bool:
    """Whether the file's rows can be counted without reading them."""
    return _format_of(path) not in (
        *(pickles.records, pickles.joblib_records, matlab.records, vectors.records),
    )


def has_metadata(path: str) -> bool:
    """Whether the file's format can say more of its arrays than their shapes and dtypes."""
    return _format_of(path) in (
        *(zarr.record, hdf5.records, netcdf.classic_records, parquet.records, safetensors.records),
    )


def is_parquet(path: str) -> bool:
    return _format_of(path) is parquet.records


def is_matlab(path: str) -> bool:
    return _format_of(path) in (matlab.records, matlab.hdf5_records)


def _format_of(path: str) -> object:
    if os.path.isdir(path):
        return zarr.record
    with open(path, "rb") as file:
        return _reader(path, file)


def _reader(path: str, file: BinaryIO) -> Reader:
    head = file.read(128)
    file.seek(0)
    suffix = os.path.splitext(path)[1].lower()
    if not head:
        raise FileProblemError("is empty. Copy or save it again")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip_records
    if head.startswith(b"\x93NUMPY"):
        return npy.records
    if head.startswith(b"PAR1"):
        return parquet.records
    if pt.is_legacy(head):
        return pt.legacy_records
    if head[4:10] == b'\0\0\0\0{"':
        return safetensors.records
    if head.startswith(b"\x89HDF"):
        return hdf5.records
    if head.startswith(b"MATLAB "):
        return matlab.hdf5_records if head.startswith(b"MATLAB 7.3") else matlab.records
    if head.startswith((b"CDF\x01", b"CDF\x02")):
        return netcdf.classic_records
    if head.startswith(b"\x80") and suffix not in (".h5", ".hdf5", ".safetensors"):
        return pickles.records
    if _is_compressed_by_joblib(head, file):
        return pickles.joblib_records
    may_have_block = suffix in (".h5", ".hdf5") and not head.startswith(b"version https://git-lfs")
    if not may_have_block and (advice := foreign.advice(head)):
        raise FileProblemError(advice)
    # These formats need not start with a mark. HDF5 may start with a block of the user's own.
    by_suffix: dict[str, Reader] = {
        **dict.fromkeys((".h5", ".hdf5"), hdf5.records),
        **dict.fromkeys((".pkl", ".pickle", ".p"), pickles.records),
        **dict.fromkeys(TEXT_SUFFIXES, vectors.records),
        ".safetensors": safetensors.records,
        ".mat": matlab.records,
    }
    if suffix in by_suffix:
        return by_suffix[suffix]
    raise FileProblemError(
        "is damaged, or in no format that can be imported. Those are .pt, .npy, .npz, HDF5, "
        "safetensors, Zarr, Parquet, MATLAB, netCDF and pickle; and CSV or other text, with "
        "fst.table"
    )


def _is_compressed_by_joblib(head: bytes, file: BinaryIO) -> bool:
    # Nothing else saves bare zlib, which joblib does by default.
    if head.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj().decompress(_peek(file), 1) == b"\x80"
    for start, decompressor in _DECOMPRESSORS.items():
        if head.startswith(start):
            with contextlib.suppress(zlib.error, lzma.LZMAError, OSError):
                return b"joblib.numpy_pickle" in decompressor().decompress(_peek(file), 1 << 20)
    return False


def _peek(file: BinaryIO) -> bytes:
    # bzip2 gives nothing until it has a whole block, of up to 900 KB.
    data = file.read(1 << 20)
    file.seek(0)
    return data


def _zip_records(file: BinaryIO, trust: bool) -> Records:
    with contextlib.closing(Archive(file)) as archive:
        yield pt.zip_record(archive, trust) if pt.is_zip(archive) else npz.record(archive, trust)
