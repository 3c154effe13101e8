# The module that the files in c/ build. Buffers are contiguous, and numbers in them are int64.
# A function that returns text has found that damage.

from featurestore._format.kernel import Layout
from featurestore._storage.base import Buffer

def output(arrays: list[Buffer], row_bytes: int, /) -> object:
    """Return a handle on arrays that hold a result's rows in turn. It keeps them alive."""

def read_chunks(table: Buffer, out: Buffer, /) -> str | None:
    """Read and check chunks, and put them end to end in `out`, without their checksums.

    `table` has a row for each: its file's descriptor, its offset, its size and its checksum.
    """

def decode(
    layout: Layout,
    table: Buffer,
    memory: Buffer | None,
    rows: Buffer,
    places: Buffer | None,
    counts: Buffer | None,
    first_place: int,
    output: object,
    /,
) -> str | None:
    """Put a selection of the rows of uncompressed chunks into an output.

    The chunks are read as by `read_chunks`; or they lie in `memory`, and `table` is their bounds.
    Without `places`, the rows go to `first_place` onwards.
    """

def nonzeros(
    layout: Layout, records: Buffer, stops: Buffer, data: Buffer, columns: Buffer, ends: Buffer, /
) -> str | None:
    """Fill a CSR matrix from records that end at `stops`. `columns` is int32."""

def pack(layout: Layout, rows: Buffer, out: Buffer, ends: Buffer, /) -> None:
    """Encode whole chunks of records end to end in `out`, and note where each ends.

    `out` has room for all rows as dense records, and 32 bytes more.
    """

def checksums(buffers: list[Buffer], /) -> bytes:
    """Return the crc32c of each buffer, as four bytes."""

def vectors() -> str | None:
    """Name the vector instructions in use."""

def allow_vectors(allowed: bool, /) -> None: ...
