"""The probe's k-nearest-neighbours model, by the cosine of standardised features."""

import functools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import require_finite, scan
from featurestore._compute.data import POSITION, Block, Data
from featurestore._compute.moments import Moments, Sums, require_finite_moments, sum_pass
from featurestore._compute.passes import map_partitions
from featurestore._plan.budget import matrix_shares, neighbor_query_bytes, neighbor_read_memory
from featurestore._search.exact import Neighbors, Search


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
    with closing(each_query()) as rows:
        for group in np.split(selves, range(room, len(selves), room)):
            queries = np.fromiter(rows, (np.float32, (width,)), len(group))
            work = functools.partial(_search, queries, moments, k + 1, reading)
            partitions = map_partitions(train, work, reading, label)
            positions, products = map(np.hstack, zip(*partitions, strict=True))
            order = np.argsort(products, kind="stable")[:, : k + 1]
            nearest = (np.take_along_axis(each, order, 1) for each in (positions, 1 + products))
            results.append(Neighbors(*nearest).without(group))
            del queries, work
    positions, distances = map(np.concatenate, zip(*results, strict=True))
    cut = len(own)
    return Neighbors(positions[:cut], distances[:cut]), Neighbors(positions[cut:], distances[cut:])


class _Voter(BaseEstimator):  # type: ignore[misc]
    """A model of Neighbors, for scorers. The `k` nearest weigh one over their distance."""

    def __init__(self, targets: Array, k: int) -> None:
        self.targets, self.k = targets, k

    def _votes(self, neighbors: Neighbors) -> tuple[Array, Array]:
        weights = 1 / np.maximum(neighbors.distances[:, : self.k], 1e-7, dtype=np.float64)
        return weights / weights.sum(1)[:, None], self.targets[neighbors.positions[:, : self.k]]


class NeighborsRegressor(RegressorMixin, _Voter):  # type: ignore[misc]
    def predict(self, neighbors: Neighbors) -> Array:
        return np.asarray(np.einsum("qk,qk...->q...", *self._votes(neighbors)))


class NeighborsClassifier(ClassifierMixin, _Voter):  # type: ignore[misc]
    """Its targets are places among the `classes`."""

    def __init__(self, targets: Array, k: int, classes: Array) -> None:
        super().__init__(targets, k)
        self.classes = self.classes_ = classes

    def _shares(self, neighbors: Neighbors) -> Any:
        weights, codes = self._votes(neighbors)
        places = np.arange(len(codes)).repeat(codes.shape[1]), codes.ravel()
        return sparse.csr_array((weights.ravel(), places), (len(codes), len(self.classes)))

    def predict(self, neighbors: Neighbors) -> Array:
        # Older releases of SciPy give a column.
        return np.asarray(self.classes[np.ravel(self._shares(neighbors).argmax(axis=1))])

    def predict_proba(self, neighbors: Neighbors) -> Array:
        return np.asarray(self._shares(neighbors).toarray()).clip(max=1)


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


def _search(
    queries: Array, moments: Moments, k: int, memory: int, partition: Data, batches: Iterator[Block]
) -> Neighbors:
    """Return a partition's nearest. The rows have length 1, so their products are cosines."""
    search = Search(queries, min(k, len(partition)), "product", matrix_shares(memory, 1)[1])
    for batch in batches:
        search.add(search.screen(_directions(batch["x"], moments), int(batch[POSITION][0])))
    return search.result()
