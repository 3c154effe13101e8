"""NumPy's `.npz`: a zip of `.npy` files, compressed or not. SciPy keeps a sparse matrix in one."""

from typing import Any

from featurestore._sources.formats import npy, sparse
from featurestore._sources.formats.archive import Archive
from featurestore._sources.formats.lazy import Entries
from featurestore._sources.problems import FileProblemError, damaged


def record(archive: Archive, trust: bool) -> Any:
    def open_array(name: str) -> Any:
        span = archive.span(f"{name}.npy")
        array, end = npy.array_at(span, 0, trust)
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
