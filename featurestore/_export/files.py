"""A view as one file, which appears whole or not at all."""

import os
import uuid
from contextlib import closing
from typing import BinaryIO

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.interrupts import defer_interrupts, interruptible
from featurestore._base.optional import require
from featurestore._errors import ArgumentError, ArgumentTypeError, StoreExistsError, warn
from featurestore._export import arrow
from featurestore._format.schema import BYTES
from featurestore._plan.budget import export_read_memory, scan_batch_bytes
from featurestore._plan.view import View
from featurestore._read.scan import scan_values
from featurestore._storage import files
from featurestore._storage.base import explain_failures, is_url, shown_url
from featurestore._storage.local import PathLike


def export(view: View, path: PathLike, memory: int, *, progress: bool) -> None:
    """Write the format that the path's suffix names. A file that is there is replaced."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"export takes a file's path, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if is_url(text):
        raise ArgumentError(
            f"{shown_url(text)}: export writes a local file. Upload it afterwards, or copy the "
            "store itself with fst.copy(path, url)."
        )
    if (write := _WRITERS.get(_suffix(text))) is None:
        raise ArgumentError(
            f"{text}: export needs a name that ends in .parquet or .npy. To copy the rows to "
            "another store, use fst.write(path, store)."
        )
    if not view.columns:
        raise ArgumentError(f"{view.location} has no columns to export.")
    target = os.path.realpath(os.path.expanduser(text.removeprefix("file://")))
    if os.path.exists(target) and not os.path.isfile(target):
        raise StoreExistsError(
            f"{target} is a folder or a device, and export replaces only a file. Choose another "
            "name."
        )
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".fst-export-{uuid.uuid4().hex}")
    label = "Exporting" if progress else None
    with defer_interrupts(), explain_failures(target, "export", "Nothing was changed."):
        files.make_folders(folder)
        try:
            with open(temporary, "xb") as file:
                interruptible(write)(view, file, export_read_memory(memory), label)
            files.sync_file(temporary)
            files.copy_permissions(target, temporary)
            files.rename(temporary, target)
        finally:
            files.remove(temporary)


def warn_if_named_like_a_file(path: PathLike) -> None:
    """Warn before a new store gets a name that promises another format."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    others = (".csv", ".tsv", ".npz", ".pt", ".h5", ".hdf5", ".arrow", ".feather", ".safetensors")
    if _suffix(text) in (*_WRITERS, *others) and not os.path.lexists(os.path.expanduser(text)):
        warn(
            f"{shown_url(text)} will be a Zarr folder, and not a {_suffix(text)} file. For a file, "
            "use store.export('out.parquet') or store['x'].export('x.npy')."
        )


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _write_parquet(view: View, file: BinaryIO, memory: int, label: str | None) -> None:
    parquet = require("pyarrow.parquet", "Exporting Parquet")
    schema = arrow.schema(view, halves=True)
    # Features rarely repeat, so a dictionary or a minimum and maximum of them only costs time.
    plain = [name for name in view.columns if not view.spec(name).row_shape]
    with (
        parquet.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=plain,
            write_statistics=plain,
            write_page_checksum=True,
        ) as writer,
        closing(arrow.record_batches(view, schema, memory, label)) as batches,
    ):
        for batch in batches:
            writer.write_batch(batch)


def _write_npy(view: View, file: BinaryIO, memory: int, label: str | None) -> None:
    name, *others = view.columns
    if others:
        raise ArgumentError(
            f"{view.location}: a .npy file holds one column, and this has {listing(view.columns)}. "
            f"Use store[{name!r}].export, or export to .parquet."
        )
    spec = view.spec(name)
    if spec.is_ragged or spec.values.data_type == BYTES:
        raise ArgumentError(
            f"{view.location}: column {name!r} holds {'ragged rows' if spec.is_ragged else 'bytes'}"
            ", which .npy can keep only as a pickle. Export it to .parquet."
        )
    dtype = _text_dtype(view, name, memory) if spec.values.is_text else spec.dtype
    header = {"descr": dtype.str, "fortran_order": False, "shape": (len(view), *spec.row_shape)}
    np.lib.format.write_array_header_1_0(file, header)
    # One long text makes every cell as long, so a block may grow many times over.
    step = max(scan_batch_bytes(memory) // dtype.itemsize, 1)
    with closing(scan_values(view, name, memory, label=label)) as blocks:
        for values in map(np.ravel, blocks):
            for start in range(0, len(values), step):
                file.write(values[start : start + step].astype(dtype, copy=False).view("u1").data)


def _text_dtype(view: View, name: str, memory: int) -> np.dtype[np.str_]:
    """Return the fixed-width dtype that holds the longest text. It takes a pass."""
    longest = 1
    with closing(scan_values(view, name, memory)) as blocks:
        for block in blocks:
            longest = max(longest, *map(len, block.flat))
            if any(text.endswith("\0") for text in block.flat):
                raise ArgumentError(
                    f"{view.location}: column {name!r} holds text that ends in a NUL character, "
                    "which .npy would drop. Export it to .parquet."
                )
    return np.dtype(f"U{longest}")


_WRITERS = {".parquet": _write_parquet, ".pq": _write_parquet, ".npy": _write_npy}
