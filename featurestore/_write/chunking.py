"""The chunks of text and bytes, which follow the lengths of the values.

An array has one chunk shape, so one that its values have outgrown is written anew. A new layout
leaves a wide margin, which keeps the total cost linear: the mean length must change eightfold to
cause another, and all else only lowers the rows in a chunk, from at most 1,024.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from featurestore._base.rows import Array, Indices
from featurestore._format import limits, schema
from featurestore._format.schema import TEXT, ArraySpec, choose_layout
from featurestore._write.values import UnfitError

# Decoding strings makes a Python object of each, so one-row reads want few of them in a chunk.
MOST_STRINGS = 1024
NO_SIZES = np.empty(0, np.int64)
# The bounds on a new chunk's excess: its bytes beyond its longest row, which no layout could save.
_LEAST_EXCESS, _MOST_EXCESS = 1 << 20, 16 << 20
# Between them it is this much for each chunk, so a few long rows do not break up a long column.
_EXCESS_PER_CHUNK = 64


def string_sizes(spec: ArraySpec, rows: Array) -> Indices:
    """Return the bytes of each row's strings, and refuse now what could not be encoded later."""
    strings = map(str.encode, rows.flat) if spec.data_type == TEXT else rows.flat
    try:
        sizes = np.fromiter(map(len, strings), np.int64, rows.size)
    except UnicodeEncodeError as error:
        raise UnfitError(
            f"got text that is not valid Unicode: {error.object!a:.60}",
            "Replace its lone surrogates, which usually come from a file name in another encoding.",
        ) from None
    by_row: Indices = sizes.reshape(-1, spec.row_items).sum(axis=1)
    return by_row


def fitted(spec: ArraySpec, blocks: Iterable[Indices], chunk_size: int) -> ArraySpec:
    """Return an array of no rows, with the layout for rows of these sizes."""
    excess = {1 << power: 0 for power in range(MOST_STRINGS.bit_length())}
    length, total, longest, recent = 0, 0, 0, NO_SIZES
    for sizes in blocks:
        length, total = length + len(sizes), total + int(sizes.sum())
        longest = int(sizes.max(initial=longest))
        recent = np.concatenate([unfilled(recent, MOST_STRINGS), sizes])
        if recent.sum() > _LEAST_EXCESS:
            excess = {rows: max(size, _excess(recent, rows)) for rows, size in excess.items()}
    row_bytes = replace(spec, length=length, text_bytes=total).row_bytes
    rows = min(choose_layout(row_bytes, chunk_size)[0], MOST_STRINGS)
    while rows > 1 and excess[rows] > min(
        _allowed_excess(length // rows, chunk_size), most_bytes(spec, rows) - longest
    ):
        rows //= 2
    blank = ArraySpec(spec.name, spec.id, spec.data_type, spec.row_shape, rows, 1, spec.codec)
    shard_chunks = choose_layout(row_bytes, rows * row_bytes)[1]
    return replace(blank, shard_chunks=shard_chunks, provenance=spec.provenance)


def has_heavy_chunk(spec: ArraySpec, sizes: Indices, chunk_size: int) -> bool:
    """Whether rows of these sizes, from the start of a chunk on, make one that is far too large."""
    # The `chunk_size` of an earlier write is not stored, but it chose the chunks in a shard.
    chunk_size = max(chunk_size, schema.SHARD_BYTES // spec.shard_chunks)
    most = 4 * _allowed_excess(spec.length // spec.chunk_rows, chunk_size)
    if sizes.sum() <= min(most, most_bytes(spec, spec.chunk_rows)) or spec.chunk_rows == 1:
        return False
    return _excess(sizes, spec.chunk_rows) > most or overflows(spec, sizes)


def mean_has_drifted(spec: ArraySpec) -> bool:
    """Whether an array's shards are far from their size, in an array large enough to suffer."""
    shard_bytes = spec.shard_rows * spec.row_bytes
    if shard_bytes > 8 * schema.SHARD_BYTES:
        chunk_bytes = min(spec.length, spec.chunk_rows) * spec.row_bytes
        return spec.shard_chunks > 1 and chunk_bytes > _LEAST_EXCESS // 2
    is_small = 16 * shard_bytes < schema.SHARD_BYTES and spec.length >= spec.shard_rows
    return is_small and spec.shard_chunks < limits.MAX_SHARD_CHUNKS


def overflows(spec: ArraySpec, sizes: Indices) -> bool:
    """Whether rows of these sizes, from the start of a chunk on, make one that readers refuse."""
    most = most_bytes(spec, spec.chunk_rows)
    return bool(sizes.sum() > most and _by_chunk(np.add, sizes, spec.chunk_rows).max() > most)


def most_bytes(spec: ArraySpec, chunk_rows: int) -> int:
    """A chunk also holds the number of its strings, and the length of each."""
    return limits.MAX_CHUNK_BYTES - 4 * (1 + chunk_rows * spec.row_items)


def unfilled(sizes: Indices, chunk_rows: int) -> Indices:
    """Return the sizes of the rows that follow the last whole chunk."""
    return sizes[len(sizes) - len(sizes) % chunk_rows :].copy()


def _allowed_excess(chunks: int, chunk_size: int) -> int:
    return max(min(chunks * _EXCESS_PER_CHUNK, _MOST_EXCESS), _LEAST_EXCESS, chunk_size)


def _excess(sizes: Indices, chunk_rows: int) -> int:
    totals, longest = (_by_chunk(step, sizes, chunk_rows) for step in (np.add, np.maximum))
    return int((totals - longest).max())


def _by_chunk(step: np.ufunc, sizes: Indices, chunk_rows: int) -> Indices:
    reduced: Indices = step.reduceat(sizes, np.arange(0, len(sizes), chunk_rows))
    return reduced
