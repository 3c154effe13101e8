"""NumPy's `.npz`: a zip of `.npy` files, compressed or not."""

from typing import Any

from featurestore._ingest.formats import npy
from featurestore._ingest.formats.archive import Archive
from featurestore._ingest.formats.lazy import Unreadable
from featurestore._ingest.problems import FileProblemError, UntrustedError, damaged


def record(archive: Archive, trust: bool) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for member in archive.members:
        if member.endswith(".npy") and not member.startswith("__MACOSX/"):
            span, name = archive.span(member), member.removesuffix(".npy")
            try:
                arrays[name], end = npy.array_at(span, 0, trust)
            except UntrustedError as error:
                arrays[name], end = Unreadable(error), span.size
            if end != span.size:
                raise damaged(f"{member!r:.80} is longer than its array")
    if not arrays:
        raise FileProblemError("is a zip file with no arrays in it. Unpack it, and name its files")
    if {"indptr", "indices", "data", "format", "shape"} <= arrays.keys():
        raise FileProblemError(
            "holds a sparse matrix. Load it with scipy.sparse.load_npz, and pass that to fst.write"
        )
    return arrays
