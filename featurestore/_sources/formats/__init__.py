"""File formats, one to a module.

Each module has `records(file, trust)`, which yields what the file holds: arrays, or dicts, tuples
and lists of them. Most formats hold one record. Large arrays are `Lazy`, and can be read until the
next record is asked for.
"""

import io
import os
from collections.abc import Callable, Generator
from typing import Any, BinaryIO, NamedTuple

from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats import (
    foreign,
    hdf5,
    matlab,
    netcdf,
    npy,
    pickles,
    pt,
    safetensors,
    tabular,
    zarr,
)
from featurestore._sources.formats.archive import Archive
from featurestore._sources.formats.lazy import SmallFile

Records = Generator[Any, None, None]

SUFFIXES = (
    *(".pt", ".pth", ".npy", ".npz", ".h5", ".hdf5", ".safetensors"),
    *(".parquet", ".pkl", ".pickle"),
)
# Such files often lie beside samples as notes or models, so they are taken only if no others are.
RARER_SUFFIXES = (".mat", ".nc", ".joblib")
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".vec")
# A file of up to this size is read with one call, which is what counts on a network.
_SMALL_BYTES = 256 << 10
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"]\0\0", b"x\x01", b"x^", b"x\x9c", b"x\xda")


class Format(NamedTuple):
    records: Callable[[Any, bool], Records]
    # Whether its library opens the file by name.
    takes_path: bool = False
    has_one_record: bool = True
    # Whether the rows can be counted without reading them.
    counts_cheaply: bool = True
    # Whether it can say more of its arrays than their shapes and dtypes.
    has_metadata: bool = False


def _zip_records(file: BinaryIO, trust: bool) -> Records:
    with Archive(file) as archive:
        if indices := [name for name in archive.members if name.endswith("data.pkl")]:
            yield pt.zip_record(archive, min(indices, key=len).removesuffix("data.pkl"), trust)
        else:
            yield npy.npz_record(archive, trust)


ZIP = Format(_zip_records)
_NPY = Format(npy.records, has_one_record=False)
_LEGACY_PT = Format(pt.legacy_records, has_one_record=False)
_PICKLES = Format(pickles.records, has_one_record=False, counts_cheaply=False)
_SAFETENSORS = Format(safetensors.records, has_metadata=True)
_HDF5 = Format(hdf5.records, takes_path=True, has_metadata=True)
_ZARR = Format(zarr.records, takes_path=True, has_metadata=True)
_TABLE = Format(tabular.records, takes_path=True, counts_cheaply=False)
_MATLAB = Format(matlab.records, counts_cheaply=False)
_BY_MAGIC = {
    (b"PK\x03\x04", b"PK\x05\x06"): ZIP,
    (b"\x93NUMPY",): _NPY,
    (b"PAR1",): _TABLE,
    (b"\x89HDF",): _HDF5,
    (b"MATLAB 7.3",): Format(matlab.hdf5_records, takes_path=True),
    (b"MATLAB ",): _MATLAB,
    (b"CDF\x01", b"CDF\x02"): Format(netcdf.classic_records, takes_path=True, has_metadata=True),
}
# These formats need not start with a magic number. HDF5 may start with a block of the user's own.
_BY_SUFFIX = {
    **dict.fromkeys((".h5", ".hdf5"), _HDF5),
    **dict.fromkeys((".pkl", ".pickle", ".p"), _PICKLES),
    **dict.fromkeys(TEXT_SUFFIXES, _TABLE),
    ".safetensors": _SAFETENSORS,
    ".mat": _MATLAB,
}


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup"))


def records(path: str, size: int, trust: bool, keep_types: bool) -> Records:
    """Yield a file's records. Without `keep_types`, Arrow makes dates text, in its own spelling."""
    try:
        raw = io.FileIO(path)
    except (IsADirectoryError, PermissionError):
        if not is_zarr(path):
            raise
        yield from zarr.records(path, trust)
        return
    with raw:
        # Each system call hands the GIL to another thread, and `readall` would make four.
        data = raw.read(size + 1) if size <= _SMALL_BYTES else b""
        file: BinaryIO = SmallFile(data) if len(data) == size else io.BufferedReader(raw)
        file.seek(0)
        kind = _detect(path, file.read(128))
        file.seek(0)
        option = keep_types if kind is _TABLE else trust
        yield from kind.records(path if kind.takes_path else file, option)


def format_of(path: str) -> Format:
    if os.path.isdir(path):
        return _ZARR
    with open(path, "rb") as file:
        return _detect(path, file.read(128))


def _detect(path: str, head: bytes) -> Format:
    """A file's first bytes say what it is where they can, since names often mislead."""
    if not head:
        raise FileProblemError("is empty. Copy or save it again")
    for magic, kind in _BY_MAGIC.items():
        if head.startswith(magic):
            return kind
    if pt.is_legacy(head):
        return _LEGACY_PT
    if head[4:10] == b'\0\0\0\0{"':
        return _SAFETENSORS
    stem, suffix = os.path.splitext(path.lower())
    named = _BY_SUFFIX.get(suffix)
    if head.startswith(b"\x80") and named not in (_HDF5, _SAFETENSORS):
        return _PICKLES
    if head.startswith(_COMPRESSED) and named is not _TABLE and not stem.endswith(TEXT_SUFFIXES):
        return _PICKLES._replace(records=pickles.compressed_records)
    may_have_block = named is _HDF5 and not head.startswith(b"version https://git-lfs")
    if not may_have_block and (advice := foreign.advice(head)):
        raise FileProblemError(advice)
    if named is None:
        raise FileProblemError(
            "is damaged, or in no format that can be imported. Those are .pt, .npy, .npz, HDF5, "
            "safetensors, Zarr, Parquet, MATLAB, netCDF and pickle; and CSV or other text, with "
            "fst.table"
        )
    return named
