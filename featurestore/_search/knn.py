"""Weighted nearest neighbours by the cosine of standardised features, over streamed rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from featurestore._base.rows import Array, Indices
from featurestore._compute.apply import summed
from featurestore._compute.batches import batch_rows, refuse_values, scan
from featurestore._compute.data import POSITION, Data
from featurestore._plan.budget import neighbor_query_bytes, neighbor_read_memory

# Queries meet a batch this many at a time, which bounds the matrix of their cosines.
_TILE = 256


class Neighbors(NamedTuple):
    """A row for each query, nearest first."""

    cosines: Array
    positions: Indices


def find_neighbors(
    train: Data, test: Data, own: Indices, k: int, memory: int, label: str | None
) -> tuple[Neighbors, Neighbors]:
    """Return the `k` nearest training rows of those at `own`, themselves aside, and of `test`.

    One pass finds the scaling. Then each pass serves as many queries as half of `memory` holds.
    """
    train, width, reading = train.only("x"), train.width(), neighbor_read_memory(memory)
    room = max(neighbor_query_bytes(memory) // (4 * width), 1)
    # Queries that are collected now save a read, in which each row could cost a chunk.
    early = own[:room]
    with scan(train.take(slice(1)), reading) as batches:
        shift = next(batches)["x"][0].astype(np.float64)
    sums, squares, kept = summed(_moments, train, shift, early, reading, label=label)
    spread = np.sqrt(np.maximum(squares / len(train) - (sums / len(train)) ** 2, 0))
    scaling = shift + sums / len(train), np.where(spread > 0, spread, 1)

    def query_batches() -> Iterator[Array]:
        kept.sort(key=lambda pair: -pair[0])
        while kept:
            yield kept.pop()[1]
        late = [train.take(own[room:])] if len(own) > room else []
        for data in [*late, test.only("x")]:
            with scan(data, reading) as batches:
                yield from (_finite(data, batch) for batch in batches)

    selves = np.concatenate([own, np.full(len(test), -1)])
    found, done = [], 0
    for queries in _regrouped(query_batches(), scaling, room, len(selves)):
        arguments = (queries, selves[done : done + len(queries)], scaling, k, reading)
        (partitions,) = summed(_nearest, train, *arguments, label=label)
        cosines, positions = map(np.hstack, zip(*partitions, strict=True))
        found.append(_best(cosines, positions, k, ordered=True))
        done += len(queries)
    cosines, positions = map(np.concatenate, zip(*found, strict=True))
    cut = len(own)
    return Neighbors(cosines[:cut], positions[:cut]), Neighbors(cosines[cut:], positions[cut:])


def predict(neighbors: Neighbors, targets: Array, k: int, *, classify: bool) -> Array:
    """Weigh the targets of the `k` nearest by inverse distance. Classes are codes from 0 up."""
    weights = 1 / np.maximum(1 - neighbors.cosines[:, :k].astype(np.float64), 1e-7)
    theirs = targets[neighbors.positions[:, :k]]
    if not classify:
        return np.asarray(np.einsum("qk,qk...->q...", weights / weights.sum(1)[:, None], theirs))
    rows = np.arange(len(theirs)).repeat(theirs.shape[1])
    votes = sparse.csr_array((weights.ravel(), (rows, theirs.ravel())))
    # Older releases of SciPy give a column, which would be compared with every label.
    return np.ravel(votes.argmax(axis=1))


def _finite(data: Data, batch: dict[str, Array]) -> Array:
    rows = batch["x"]
    refuse_values(data, "x", int(batch[POSITION][0]) - data.first_row, rows, ~np.isfinite(rows))
    return rows


def _moments(
    data: Data, shift: Array, wanted: Indices, memory: int, label: str | None = None
) -> tuple[Any, ...]:
    """Return sums and sums of squares about `shift`, and the wanted rows by first position."""
    sums, squares, kept = np.zeros_like(shift), np.zeros_like(shift), []
    with scan(data, memory, label=label) as batches:
        for batch in batches:
            rows = _finite(data, batch) - shift
            sums += rows.sum(0)
            squares += np.einsum("ij,ij->j", rows, rows)
            kept.append((int(batch[POSITION][0]), batch["x"][np.isin(batch[POSITION], wanted)]))
    return sums, squares, kept


def _directions(rows: Array, scaling: tuple[Array, Array]) -> Array:
    """Return standardised rows of length 1."""
    found = rows - scaling[0]
    found /= scaling[1]
    found /= np.maximum(np.sqrt(np.einsum("ij,ij->i", found, found)), 1e-300)[:, None]
    return np.asarray(found, np.float32)


def _regrouped(
    batches: Iterator[Array], scaling: tuple[Array, Array], size: int, total: int
) -> Iterator[Array]:
    """Yield the directions of all rows, `size` at a time, in one array that is filled anew."""
    out, filled = np.empty((min(size, total), len(scaling[0])), np.float32), 0
    for batch in batches:
        rest = _directions(batch, scaling)
        while count := min(len(rest), len(out) - filled):
            out[filled : filled + count], rest = rest[:count], rest[count:]
            if not (filled := (filled + count) % len(out)):
                yield out
    if filled:
        yield out[:filled]


def _nearest(
    data: Data,
    queries: Array,
    selves: Indices,
    scaling: tuple[Array, Array],
    k: int,
    memory: int,
    label: str | None = None,
) -> tuple[Any, ...]:
    """Return this partition's neighbours, in a list so that the partitions' can be added."""
    cosines = np.full((len(queries), k), -np.inf, np.float32)
    positions = np.zeros(cosines.shape, np.int64)
    size = batch_rows(max(data.width(), 2 * _TILE), memory)
    with scan(data, memory, size=size, label=label) as batches:
        for batch in batches:
            rows, places = _directions(batch["x"], scaling), batch[POSITION]
            for start in range(0, len(queries), _TILE):
                tile = slice(start, start + _TILE)
                found = queries[tile] @ rows.T
                found[selves[tile, None] == places] = -np.inf
                cosines[tile], positions[tile] = _best(
                    np.hstack([cosines[tile], found]),
                    np.hstack([positions[tile], np.broadcast_to(places, found.shape)]),
                    k,
                )
    return ([Neighbors(cosines, positions)],)


def _best(cosines: Array, positions: Indices, k: int, *, ordered: bool = False) -> Neighbors:
    order = np.lexsort((positions, -cosines)) if ordered else np.argpartition(-cosines, k - 1)
    return Neighbors(*(np.take_along_axis(each, order[:, :k], 1) for each in (cosines, positions)))
