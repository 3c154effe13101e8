"""The probe's k-nearest-neighbours model, by the cosine of standardised features.

Its votes need only float32, so it ranks the products themselves. `exact.py` would measure each of
the hundreds of rows that enter a query's best again in float64, which takes several times as long.
"""

import functools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from scipy import sparse

from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import batch_rows, require_finite, scan
from featurestore._compute.data import POSITION, Block, Data
from featurestore._compute.moments import Moments, Sums, require_finite_moments, sum_pass
from featurestore._compute.passes import map_partitions
from featurestore._compute.top_k import TopK
from featurestore._plan.budget import neighbor_query_bytes, neighbor_read_memory
from featurestore._search.exact import Neighbors

# Queries meet a batch this many at a time, which bounds the matrix of their cosines.
_TILE = 256


def find_neighbors(
    train: Data, test: Data, own: Indices, k: int, memory: int, label: str | None
) -> tuple[Neighbors, Neighbors]:
    """Return the `k` nearest training rows of those at `own`, themselves aside, and of `test`.

    One pass finds the scaling. Then each pass serves as many queries as half of `memory` holds.
    """
    train, width, reading = train.only("x"), train.width(), neighbor_read_memory(memory)
    room = max(neighbor_query_bytes(memory) // (4 * width), 1)
    # Queries that are collected in this pass save a read, in which each row could cost a chunk.
    moments, early = sum_pass(train, functools.partial(_moments, width, own[:room]), reading, label)
    require_finite_moments(moments, train, reading)

    def each_query() -> Any:
        while early:
            yield from _directions(early.pop(0), moments)
        for data in [train.take(own[room:]), test] if len(own) > room else [test]:
            with scan(data.only("x"), reading) as batches:
                for batch in batches:
                    if not np.isfinite(batch["x"]).all():
                        require_finite(data, "x", reading)
                    yield from _directions(batch["x"], moments)

    selves, results = np.concatenate([own, np.full(len(test), -1)]), []
    size = batch_rows(max(width, 2 * _TILE), reading)
    with closing(each_query()) as rows:
        for group in np.split(selves, range(room, len(selves), room)):
            queries = np.fromiter(rows, (np.float32, (width,)), len(group))
            work = functools.partial(_nearest, queries, group, moments, k)
            for tops in zip(*map_partitions(train, work, reading, label, size=size), strict=True):
                for other in tops[1:]:
                    tops[0].merge(other, reading)
                results.append(tops[0].best())
            del queries, work
    positions, cosines = map(np.concatenate, zip(*results, strict=True))
    parts = slice(len(own)), slice(len(own), None)
    near_own, near_test = (Neighbors(positions[part], 1 - cosines[part]) for part in parts)
    return near_own, near_test


def predict(neighbors: Neighbors, targets: Array, k: int, *, classify: bool) -> Array:
    """Weigh the targets of the `k` nearest by inverse distance. Classes are codes from 0 up."""
    weights = 1 / np.maximum(neighbors.distances[:, :k].astype(np.float64), 1e-7)
    labels = targets[neighbors.positions[:, :k]]
    if not classify:
        return np.asarray(np.einsum("qk,qk...->q...", weights / weights.sum(1)[:, None], labels))
    rows = np.arange(len(labels)).repeat(labels.shape[1])
    votes = sparse.csr_array((weights.ravel(), (rows, labels.ravel())))
    # Older releases of SciPy give a column, which would be compared with every label.
    return np.ravel(votes.argmax(axis=1))


def _moments(width: int, wanted: Indices, batches: Iterator[Block]) -> list[Any]:
    """Return the features' moments, and a list that holds the rows at `wanted`."""
    sums, kept = Sums(width), []
    for batch in batches:
        sums.add(batch["x"])
        kept.append(batch["x"][np.isin(batch[POSITION], wanted)])
    return [sums.finish(), kept]


def _directions(rows: Array, moments: Moments) -> Array:
    """Return standardised rows of length 1."""
    scaled = rows - moments.mean
    scaled /= np.sqrt(np.where(moments.variance > 0, moments.variance, 1))
    scaled /= np.maximum(np.sqrt(np.einsum("ij,ij->i", scaled, scaled)), 1e-300)[:, None]
    return np.asarray(scaled, np.float32)


def _nearest(
    queries: Array, selves: Indices, moments: Moments, k: int, _: Data, batches: Iterator[Block]
) -> list[TopK]:
    """Return the largest cosines of each tile of queries. `selves` are the rows to leave out."""
    tiles = [slice(start, start + _TILE) for start in range(0, len(queries), _TILE)]
    tops = [TopK(len(selves[tile]), k, queries.dtype) for tile in tiles]
    for batch in batches:
        rows, positions = _directions(batch["x"], moments), batch[POSITION]
        for tile, top in zip(tiles, tops, strict=True):
            cosines = rows @ queries[tile].T
            cosines[positions[:, None] == selves[tile]] = -np.inf
            top.offer(cosines, positions, 8 * cosines.nbytes)
    return tops
