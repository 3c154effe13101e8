"""The one decoder of chunks: it reads them, checks them, and puts the wanted rows in their places.

The kernel does that for a whole task in one call. Its twin in NumPy takes each step for many chunks
at once, as every call that releases the GIL may have to wait for it afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from featurestore._base.checksums import crc32c
from featurestore._base.rows import Array, Indices, bounds_of, expand_ranges
from featurestore._format import kernel
from featurestore._format.codecs import FormatError, headroom
from featurestore._format.kernel import Encoding, Layout, Shards
from featurestore._format.schema import STRING_OVERHEAD, ArraySpec
from featurestore._storage.base import Blob, Buffer, Read

BFLOAT16_BITS = np.dtype(np.uint16)
# NumPy expands compressed chunks about this much at a time, which stays in the CPU's cache.
DECODE_BYTES = 2 << 20
# Text is decoded this much at a time, so a reader that finds too much of it can stop in time.
_TEXT_BYTES = 512 << 10
# The kernel copies raw rows through a buffer, which stays in the CPU's cache at this size.
_RAW_BYTES = 128 << 10


@dataclass(frozen=True)
class Selection:
    """Rows of an array, and the place of each in an output. Their chunks ascend.

    With `counts`, each entry is the first of that many consecutive rows, all in one chunk.
    """

    rows: Indices
    places: Indices | slice
    counts: Indices | None = None

    @classmethod
    def of_chunks(cls, spec: ArraySpec, first: int, count: int) -> Self:
        """Select all of some consecutive chunks, with the rows that pad an array's last one."""
        starts = np.arange(count) * spec.chunk_rows
        return cls(starts + first * spec.chunk_rows, starts, np.full(count, spec.chunk_rows))

    def __getitem__(self, part: slice) -> "Selection":
        places, counts = self.places, None if self.counts is None else self.counts[part]
        if isinstance(places, slice):
            return Selection(
                self.rows[part], slice(places.start + part.start, places.start + part.stop), counts
            )
        return Selection(self.rows[part], places[part], counts)

    def output_rows(self) -> Indices | slice:
        """Return an index of all that is filled in the output."""
        if self.counts is None or isinstance(self.places, slice):
            return self.places
        return expand_ranges(self.places, self.counts)

    def by_chunk(self, spec: ArraySpec) -> tuple[Indices, Indices]:
        """Return the chunks that hold the rows, and the bounds of each one's entries."""
        chunks = self.rows // spec.chunk_rows
        edges = np.ones(len(chunks) + 1, bool)
        np.not_equal(chunks[1:], chunks[:-1], out=edges[1:-1])
        bounds = edges.nonzero()[0]
        return chunks[bounds[:-1]], bounds


class Located(NamedTuple):
    """Chunks that are still in their shards. Each shard comes with its `Trailer.locate`."""

    shards: Sequence[tuple[Blob, Indices]]
    # The bytes of direct reads that the kernel may have in flight. With 0 it uses the page cache.
    direct: int = 0

    def part(self, first: int, stop: int) -> "Located":
        shards = []
        for blob, entries in self.shards:
            if len(some := entries[max(first, 0) : max(stop, 0)]):
                shards.append((blob, some))
            first, stop = first - len(entries), stop - len(entries)
        return Located(shards, self.direct)

    def largest(self) -> int:
        return max(int(entries[:, 1].max()) for _, entries in self.shards)

    def table(self) -> Indices | None:
        """Return the chunks as the kernel takes them, if it can read them."""
        table, done = np.empty((sum(len(some) for _, some in self.shards), 4), np.int64), 0
        for blob, entries in self.shards:
            if not kernel.in_use or blob.descriptor is None:
                return None
            rows = table[done : (done := done + len(entries))]
            rows[:, 0], rows[:, 1:] = blob.descriptor, entries
        return table


class Loaded(NamedTuple):
    """Checked chunks, without their checksums. They lie end to end, after some `headroom`."""

    memory: Array
    bounds: Indices

    @classmethod
    def join(cls, bodies: Sequence[Buffer]) -> Self:
        loaded = cls.empty([len(body) for body in bodies])
        for ours, body in zip(loaded.bodies(), bodies, strict=True):
            ours[:] = body
        return loaded

    @classmethod
    def empty(cls, sizes: Sequence[int] | Indices) -> Self:
        bounds = bounds_of(sizes) + headroom(len(sizes))
        return cls(np.empty(bounds[-1], np.uint8), bounds)

    def bodies(self) -> list[memoryview]:
        memory = self.memory.data
        return [memory[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def part(self, first: int, stop: int) -> "Loaded":
        """Return some of the chunks. Their headroom is the end of the chunks before them."""
        bounds = self.bounds[first : stop + 1]
        start = bounds[0] - headroom(stop - first)
        return Loaded(self.memory[start : bounds[-1]], bounds - start)

    def largest(self) -> int:
        return int(np.diff(self.bounds).max())


Chunks: TypeAlias = Located | Loaded
C = TypeVar("C", bound=Chunks)


class Output:
    """The C-ordered arrays that hold a result's rows in turn. Several need `uses_kernel`.

    If an array `can_narrow`, they may be of `BFLOAT16_BITS`, and get its values as bfloat16.
    """

    def __init__(self, spec: ArraySpec, *arrays: Array) -> None:
        self.arrays, self.handle = arrays, None
        self.row_bytes = spec.row_items * arrays[0].itemsize
        self.is_narrow = spec.dtype == np.float32 and arrays[0].dtype == BFLOAT16_BITS
        if uses_kernel(spec):
            # Dates export no buffer.
            buffers = [rows.view(np.int64) if rows.dtype.kind in "mM" else rows for rows in arrays]
            self.handle = kernel.native.output(buffers, self.row_bytes)


def uses_kernel(spec: ArraySpec) -> bool:
    """Whether the kernel decodes the array. It holds only a few chunks at a time."""
    if not kernel.in_use or spec.is_text:
        return False
    return spec.codec.compressor == "none" or bool(kernel.decompressors())


def can_narrow(spec: ArraySpec) -> bool:
    records = spec.codec.records
    return spec.dtype == np.float32 and (records is None or records.values == "bfloat16")


def bfloat16_bits(values: Array) -> Array:
    """Round float32 to bfloat16, with ties to even. A NaN stays one, whichever half makes it so."""
    bits = values.view(np.uint32)
    rounded = bits + (bits >> 16 & 1) + 0x7FFF
    nan = np.isnan(values)
    rounded[nan] = bits[nan] | (bits[nan] & 0xFFFF > 0) * np.uint32(0x400000)
    narrow: Array = (rounded >> 16).astype(BFLOAT16_BITS)
    return narrow


def new_chunks(spec: ArraySpec, count: int) -> Array:
    return np.empty((count * spec.chunk_rows, *spec.row_shape), spec.dtype)


def decode_chunks(spec: ArraySpec, out: Output, chunks: Chunks, selection: Selection) -> None:
    """Put the selected rows into `out`. `chunks` are just those that hold them, and are used up.

    Raises FormatError for damage, and OSError if the system cannot read.
    """
    if out.handle is None:
        step = max(DECODE_BYTES // spec.chunk_bytes, 1)
        for loaded, part in in_steps(spec, load(chunks), selection, step):
            _decode_in_numpy(spec, out, loaded, part)
        return
    if isinstance(chunks, Located) and (table := chunks.table()) is not None:
        damage = _decode_in_kernel(layout_of(spec, out), out, table, None, selection, chunks.direct)
    else:
        memory, bounds = load(chunks)
        damage = _decode_in_kernel(layout_of(spec, out), out, bounds, memory, selection)
    if damage:
        raise FormatError(damage)


def decode_shards(
    layout: Layout, out: Output, shards: Shards, selection: Selection, direct: int
) -> bool:
    """Have the kernel find the chunks as well. If it fails, `decode_chunks` can tell why."""
    try:
        return _decode_in_kernel(layout, out, shards, None, selection, direct) is None
    except OSError:
        return False


def read_raw(
    blob: Blob, offsets: Indices, counts: Indices, places: Indices, out: Output, direct: int = 0
) -> None:
    """Put `counts[i]` rows, which lie end to end from byte `offsets[i]`, at row `places[i]`.

    The rows have no checksum, and are stored as `out` holds them. `direct` is as in `Located`.
    """
    size = out.row_bytes
    if out.handle is None:
        memory = out.arrays[0].reshape(-1).view(np.uint8).data
        try:
            for offset, start, length in np.c_[offsets, size * places, size * counts].tolist():
                blob.read_into(offset, length, [memory[start : start + length]])
        except EOFError:
            raise FormatError("its shard is cut short") from None
        return
    most = _RAW_BYTES // size or 1
    if (counts > most).any():
        pieces = -(-counts // most)
        skipped = most * expand_ranges(np.zeros_like(pieces), pieces)
        offsets, counts, places = (np.repeat(each, pieces) for each in (offsets, counts, places))
        offsets, places = offsets + size * skipped, places + skipped
        counts = np.minimum(counts - skipped, most)
    table = np.full((len(counts), 4), blob.descriptor, np.int64)
    table.T[1:] = offsets, size * counts, places
    if damage := kernel.native.read_raw(table, out.handle, direct):
        raise FormatError(damage)


def in_steps(
    spec: ArraySpec, chunks: C, selection: Selection, step: int
) -> Iterator[tuple[C, Selection]]:
    """Yield `step` chunks at a time, with the rows that are wanted of them."""
    if isinstance(chunks, Loaded) and len(chunks.bounds) - 1 <= step:
        yield chunks, selection
        return
    bounds = selection.by_chunk(spec)[1].tolist()
    for first, stop in pairwise([*range(0, len(bounds) - 1, step), len(bounds) - 1]):
        yield cast(C, chunks.part(first, stop)), selection[bounds[first] : bounds[stop]]


def in_text_steps(
    spec: ArraySpec, chunks: Chunks, selection: Selection
) -> Iterator[tuple[Loaded, Selection]]:
    """Yield chunks of text in steps of their real size, which may be far above the mean."""
    overhead = STRING_OVERHEAD * spec.chunk_rows * spec.row_items
    for some, wanted in in_steps(
        spec, chunks, selection, _TEXT_BYTES // (chunks.largest() + 1) or 1
    ):
        loaded = load(some)
        size = spec.codec.largest_decoded(loaded.bodies()) + overhead
        yield from in_steps(spec, loaded, wanted, _TEXT_BYTES // size or 1)


def load(chunks: Chunks) -> Loaded:
    """Read chunks into memory, and check them."""
    if isinstance(chunks, Loaded):
        return chunks
    entries = np.concatenate([entries for _, entries in chunks.shards])
    loaded = Loaded.empty(entries[:, 1] - 4)
    if (table := chunks.table()) is None:
        _load_in_numpy(chunks, entries, loaded)
    elif damage := kernel.native.read_chunks(
        table, loaded.memory[loaded.bounds[0] :], chunks.direct
    ):
        raise FormatError(damage)
    return loaded


# ---- With the kernel.


def layout_of(spec: ArraySpec, out: Output) -> Layout:
    codec, records = spec.codec, spec.codec.records
    if records is not None:
        # Records of bfloat16 are those of their bits.
        records = replace(records, data_type="uint16", values="same") if out.is_narrow else records
        layout = records.layout(spec.chunk_rows)
    else:
        values = kernel.VALUES.index("narrowed" if out.is_narrow else "same")
        size = out.arrays[0].itemsize
        layout = Layout(Encoding.PLAIN, values, size, spec.row_items, spec.chunk_rows)
    container = "blosc" if codec.uses_blosc else codec.compressor
    return Layout(*layout[:-1], kernel.COMPRESSORS.index(container))


def _decode_in_kernel(
    layout: Layout,
    out: Output,
    table: Indices | Shards,
    memory: Array | None,
    selection: Selection,
    direct: int = 0,
) -> str | None:
    first = selection.places.start if isinstance(selection.places, slice) else 0
    rows, places, counts = (
        np.ascontiguousarray(numbers, np.int64) if isinstance(numbers, np.ndarray) else None
        for numbers in (selection.rows, selection.places, selection.counts)
    )
    return kernel.native.decode(
        layout, table, memory, rows, places, counts, first, out.handle, direct
    )


# ---- In NumPy.


def _load_in_numpy(chunks: Located, entries: Indices, loaded: Loaded) -> None:
    bodies, endings = loaded.bodies(), np.empty(len(entries), "<u4")
    buffers = [*bodies, *bodies]
    buffers[::2], buffers[1::2] = bodies, [end.data for end in endings[:, None].view(np.uint8)]
    waiting, done = [], 0
    try:
        # The disk is asked for all that is not in memory before any of it is waited for.
        for blob, some in chunks.shards:
            waiting.append((blob, blob.read_ready(_reads(some, buffers[2 * done :]))))
            done += len(some)
        for blob, reads in waiting:
            for read in reads:
                blob.read_into(*read)
    except EOFError:
        raise FormatError("its shard is cut short") from None
    # A chunk that ends in another checksum than the listed one may be intact, but is misplaced.
    if not entries[:, 2].tolist() == endings.tolist() == list(map(crc32c, bodies)):
        raise FormatError("a chunk fails its checksum")


def _reads(entries: Indices, buffers: list[memoryview]) -> list[Read]:
    """Return one read for each run of chunks that follow each other. A chunk fills two buffers."""
    starts, stops = entries[:, 0], entries[:, 0] + entries[:, 1]
    bounds = [0, *((starts[1:] != stops[:-1]).nonzero()[0] + 1).tolist(), len(entries)]
    offsets, ends = starts.tolist(), stops.tolist()
    return [
        (offsets[first], ends[stop - 1] - offsets[first], buffers[2 * first : 2 * stop])
        for first, stop in pairwise(bounds)
    ]


def _is_whole(spec: ArraySpec, loaded: Loaded, selection: Selection) -> bool:
    """Whether each row of these chunks is selected once, in order."""
    rows, count = selection.rows, (len(loaded.bounds) - 1) * spec.chunk_rows
    return selection.counts is None and len(rows) == count and bool((rows[1:] > rows[:-1]).all())


def _decode_in_numpy(spec: ArraySpec, output: Output, loaded: Loaded, selection: Selection) -> None:
    (out,) = output.arrays
    rows, places, counts = selection.rows, selection.places, selection.counts
    size, count = spec.chunk_rows, len(loaded.bounds) - 1
    whole = _is_whole(spec, loaded, selection)
    if whole and isinstance(places, slice) and not output.is_narrow:
        _decompress(spec, loaded, out[places])
        return
    if spec.codec.is_raw and not spec.is_text:
        if (np.diff(loaded.bounds) != spec.chunk_bytes).any():
            raise FormatError("a chunk has the wrong size")
        decoded = loaded.memory[loaded.bounds[0] :].view(spec.dtype).reshape(-1, *spec.row_shape)
    else:
        _decompress(spec, loaded, decoded := new_chunks(spec, count))
    if output.is_narrow:
        decoded = bfloat16_bits(decoded)
    if whole:
        out[places] = decoded
        return
    bounds = selection.by_chunk(spec)[1]
    sources = rows % size + np.repeat(np.arange(count) * size, np.diff(bounds))
    if counts is None:
        out[places] = decoded.take(sources, axis=0, mode="clip")
        return
    assert not isinstance(places, slice)
    for source, place, n in zip(sources.tolist(), places.tolist(), counts.tolist(), strict=True):
        out[place : place + n] = decoded[source : source + n]


def _decompress(spec: ArraySpec, loaded: Loaded, rows: Array) -> None:
    flat = rows.reshape(-1, spec.chunk_rows * spec.row_items)
    out = flat if spec.is_text else flat.view(np.uint8)
    spec.codec.decode_together(loaded.memory.data, loaded.bodies(), out)
