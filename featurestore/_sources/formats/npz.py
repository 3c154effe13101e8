"""NumPy's `.npz`: a zip of `.npy` files, compressed or not. SciPy keeps a sparse matrix in one."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from featurestore._sources.formats import npy, sparse
from featurestore._sources.formats.archive import Archive, Member
from featurestore._sources.formats.lazy import Entries, Unreadable
from featurestore._sources.problems import FileProblemError, UntrustedError, damaged


def record(archive: Archive, trust: bool) -> Any:
    def array(member: Member) -> Any:
        span = archive.span(member)
        try:
            found, end = npy.array_at(span, 0, trust)
        except UntrustedError as error:
            return Unreadable(error)
        if end != span.size:
            raise damaged(f"{member.name!r:.80} is longer than its array")
        return found

    def scan() -> Iterator[tuple[str, Callable[[], Any]]]:
        for member in archive:
            if member.name.endswith(".npy") and not member.name.startswith("__MACOSX/"):
                yield member.name.removesuffix(".npy"), functools.partial(array, member)
            else:
                # Damage to an array's name in the index must not hide the array.
                archive.span(member)

    if not (count := sum(1 for _ in scan())):
        raise FileProblemError("is a zip file with no arrays in it. Unpack it, and name its files")
    arrays = Entries(count, scan).held_if_few()
    return sparse.from_npz(arrays) if sparse.is_npz(arrays) else arrays
