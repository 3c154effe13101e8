"""File formats, one to a module.

Each module has `records(file, trust)`, which yields what the file holds: arrays, or dicts, tuples
and lists of them. Most formats hold one record. Large arrays are `Lazy`, and can be read until the
next record is asked for.
"""

import contextlib
import io
import os
from collections.abc import Callable, Generator
from typing import Any, BinaryIO

from featurestore._ingest.formats import hdf5, npy, npz, parquet, pickles, pt, safetensors, zarr
from featurestore._ingest.formats.archive import Archive
from featurestore._ingest.problems import FileProblemError

Records = Generator[Any, None, None]

SUFFIXES = (
    *(".pt", ".pth", ".npy", ".npz", ".h5", ".hdf5", ".safetensors"),
    *(".parquet", ".pkl", ".pickle"),
)
# A file of up to this size is read with one call, which is what counts on a network.
_SMALL_BYTES = 256 << 10


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup"))


def records(path: str, size: int, trust: bool) -> Records:
    """Yield a file's records. Its first bytes say what it is, since names often mislead."""
    try:
        raw = io.FileIO(path)
    except (IsADirectoryError, PermissionError):
        if not is_zarr(path):
            raise
        yield zarr.record(path, trust)
        return
    with raw, io.BytesIO(raw.readall()) if size <= _SMALL_BYTES else io.BufferedReader(raw) as file:
        reader = _reader(path, file)
        yield from reader(path if reader in (hdf5.records, parquet.records) else file, trust)


def holds_one_record(path: str) -> bool:
    """Whether the file's format has room for one record only."""
    return _format_of(path) not in (npy.records, pt.legacy_records, pickles.records)


def counts_cheaply(path: str) -> bool:
    """Whether the file's rows can be counted without reading them."""
    return _format_of(path) is not pickles.records


def _format_of(path: str) -> object:
    if os.path.isdir(path):
        return zarr.record
    with open(path, "rb") as file:
        return _reader(path, file)


def _reader(path: str, file: BinaryIO) -> Callable[[Any, bool], Records]:
    head = file.read(32)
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
    if head.startswith(b"version https://git-lfs"):
        raise FileProblemError("is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
    if suffix == ".safetensors" or head[4:10] == b'\0\0\0\0{"':
        return safetensors.records
    # HDF5 may start with a block of the user's own.
    if head.startswith(b"\x89HDF") or suffix in (".h5", ".hdf5"):
        return hdf5.records
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise FileProblemError("is compressed as a whole. Decompress it first")
    if head.startswith(b"\x80") or suffix in (".pkl", ".pickle", ".p"):
        return pickles.records
    raise FileProblemError(
        "is damaged, or in no format that can be imported. Those are .pt, .npy, .npz, HDF5, "
        "safetensors, Zarr, Parquet and pickle; and CSV, with fst.table"
    )


def _zip_records(file: BinaryIO, trust: bool) -> Records:
    with contextlib.closing(Archive(file)) as archive:
        yield pt.zip_record(archive, trust) if pt.is_zip(archive) else npz.record(archive, trust)
