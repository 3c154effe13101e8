# The module that the files in c/ build. Buffers are contiguous, and numbers in them are int64.
# A function that returns text has found that damage. With `direct`, reads go past the page cache
# where the system allows, and that many bytes of them are in flight.

from featurestore._format.kernel import Layout, Shards
from featurestore._storage.base import Buffer

def output(arrays: list[Buffer], row_bytes: int, /) -> object:
    """Return a handle on arrays that hold a result's rows in turn. It keeps them alive."""

def read_chunks(table: Buffer, out: Buffer, direct: int, /) -> str | None:
    """Read and check chunks, and put them end to end in `out`, without their checksums.

    `table` has a row for each: its file's descriptor, its offset, its size and its checksum.
    """

def read_raw(table: Buffer, output: object, direct: int, /) -> str | None:
    """Read runs of raw rows. `table` is as above, with a run's place in place of a checksum."""

def decode(
    layout: Layout,
    table: Buffer | Shards,
    memory: Buffer | None,
    rows: Buffer,
    places: Buffer | None,
    counts: Buffer | None,
    first_place: int,
    output: object,
    direct: int = 0,
    /,
) -> str | None:
    """Put a selection of the rows of chunks into an output.

    The chunks are read as by `read_chunks`; or they lie in `memory`, and `table` is their bounds;
    or they are found in `Shards`, which counts a file that cannot be opened as damage.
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

def link(zstd_create: int, zstd_free: int, zstd: int, lz4: int, /) -> None:
    """Take the addresses of the functions in `struct library`."""

def vectors() -> str | None:
    """Name the vector instructions in use."""

def allow_vectors(allowed: bool, /) -> None: ...
