"""All that faiss does for an index: it trains the quantizer, encodes rows, and scans their codes.

A projected row goes into the list of its nearest centroid, and its residual is
kept in four bits for each pair of values: IVF with a fast-scan product quantizer.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._search.projection import OUTLIER, Projection, placeable

VALUES_PER_BYTE = 4
BITS = 4
# The list of the rows that are not placeable. It is never searched.
NO_LIST = 2**16 - 1
# faiss sums a code's table entries in 16 bits, which more than 256 of them could overflow.
MOST_CODE_BYTES = 128
_KMEANS_STEPS = 10
_CODEBOOK_ROWS = 8192
# What one step may take for its scores, or faiss for its table of each query and list.
_TABLE_BYTES = 4 << 20


@contextmanager
def using_faiss() -> Iterator[Any]:
    """Yield faiss, on one thread. Its OpenMP pool would outlive the call, and hang after a fork."""
    faiss = require("faiss", "An index", package="faiss-cpu")
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(before)


def code_bytes(width: int, row_bytes: int) -> int:
    """A twelfth of a row leaves room for the rest of an index within a tenth."""
    return min(-(-width // VALUES_PER_BYTE), max(row_bytes // 12, 8), MOST_CODE_BYTES)


def list_count(rows: int) -> int:
    return min(max(math.isqrt(rows), 1), NO_LIST)


def record_type(size: int) -> np.dtype[Any]:
    """What is kept of each row."""
    return np.dtype([("list", "<u2"), ("code", "u1", (size,))])


def rotated(projection: Projection, size: int) -> Projection:
    """Spread the variance evenly over the values of a code, since each gets as many bits."""
    values = size * VALUES_PER_BYTE
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(values, values)))[0]
    matrix = projection.matrix @ rotation[: projection.matrix.shape[1]].astype(np.float32)
    return Projection(projection.metric, projection.mean, projection.scale, _as_stored(matrix))


def _as_stored(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Quantizer:
    projection: Projection
    centroids: Array
    # For each pair of values, the 16 points that its bits stand for.
    codebook: Array

    @classmethod
    def train(cls, projection: Projection, sample: Array, lists: int) -> Self:
        """Train on projected rows. It changes the sample."""
        values = sample.shape[1]
        sample[np.einsum("ij,ij->i", sample, sample) > OUTLIER**2] = 0
        with using_faiss() as faiss:
            means = faiss.Kmeans(
                values, min(lists, len(sample)), niter=_KMEANS_STEPS, min_points_per_centroid=1
            )
            means.train(sample)
            centroids = _as_stored(means.centroids)
            some = sample[:: -(-len(sample) // _CODEBOOK_ROWS)]
            residuals = some - centroids[_nearest(centroids, some)]
            product = faiss.ProductQuantizer(values, values // 2, BITS)
            product.cp.min_points_per_centroid, product.cp.niter = 1, _KMEANS_STEPS
            product.train(np.resize(residuals, (max(len(residuals), 2**BITS), values)))
            codebook = faiss.vector_to_array(product.centroids)
        return cls(projection, centroids, codebook.reshape(values // 2, 2**BITS, 2))

    @property
    def record(self) -> np.dtype[Any]:
        return record_type(len(self.codebook) // 2)

    def encode(self, rows: Array) -> Array:
        """Return a record for each row. Any thread may call it."""
        records, values = np.empty(len(rows), self.record), self.centroids.shape[1]
        step = _TABLE_BYTES // (4 * values)
        with using_faiss() as faiss:
            product = faiss.ProductQuantizer(values, len(self.codebook), BITS)
            faiss.copy_array_to_vector(self.codebook.ravel(), product.centroids)
            for at in range(0, len(rows), step):
                some, out = rows[at : at + step], records[at : at + step]
                lists = _nearest(self.centroids, points := self.projection(some))
                out["code"] = product.compute_codes(points - self.centroids[lists])
                out["list"] = np.where(placeable(some, self.projection.metric), lists, NO_LIST)
        return records


def _nearest(centroids: Array, points: Array) -> Indices:
    parts = np.array_split(points, 4 * len(points) * len(centroids) // _TABLE_BYTES + 1)
    return np.concatenate([_ranking(centroids, part, "l2").argmin(1) for part in parts])


def _ranking(centroids: Array, points: Array, metric: str) -> Array:
    """Return a score for each point and centroid, which is lower for the nearer centroid."""
    scores: Array = points @ centroids.T
    if metric != "dot":
        scores -= np.einsum("ij,ij->i", centroids, centroids) / 2
    return np.negative(scores, out=scores)


class Codes:
    """The records of all rows, laid out for faiss to scan. Any thread may search them."""

    def __init__(self, quantizer: Quantizer, batches: Iterator[Array]) -> None:
        self.quantizer, self._metric = quantizer, quantizer.projection.metric
        count, values = quantizer.centroids.shape
        with using_faiss() as faiss:
            kind = faiss.METRIC_INNER_PRODUCT if self._metric == "dot" else faiss.METRIC_L2
            self._coarse = faiss.IndexFlat(values, kind)
            self._coarse.add(quantizer.centroids)
            plain = faiss.IndexIVFPQ(self._coarse, values, count, values // 2, BITS, kind)
            faiss.copy_array_to_vector(quantizer.codebook.ravel(), plain.pq.centroids)
            plain.is_trained = True
            plain.precompute_table()
            assignments, done = [np.empty(0, np.uint16)], 0
            for records in batches:
                assignments.append(lists := records["list"].copy())
                order = np.argsort(lists, kind="stable")
                codes, rows = records["code"][order], order + done
                bounds = bounds_of(np.bincount(lists, minlength=count)[:count]).tolist()
                for number, (a, b) in enumerate(pairwise(bounds)):
                    if a < b:
                        pointers = faiss.swig_ptr(rows[a:b]), faiss.swig_ptr(codes[a:b])
                        plain.invlists.add_entries(number, b - a, *pointers)
                done += len(records)
            plain.ntotal = done
            self._index = faiss.IndexIVFPQFastScan(plain)
            self._index.orig_invlists = None  # They go with `plain`.
        self.lists = np.concatenate(assignments)

    @property
    def nbytes(self) -> int:
        """About the memory that this holds. faiss adds a row's number, and a table to each list."""
        quantizer = self.quantizer
        each_row = quantizer.record.itemsize + 8
        shared = quantizer.projection.matrix.nbytes + 14 * quantizer.centroids.nbytes
        return len(self.lists) * each_row + shared

    @functools.cached_property
    def sizes(self) -> Indices:
        return self.sizes_of(slice(None))

    def sizes_of(self, rows: Array | slice) -> Indices:
        """Return how many of these rows each list holds."""
        count = len(self.quantizer.centroids)
        return np.bincount(self.lists[rows], minlength=count)[:count]

    def ranked_lists(self, points: Array) -> tuple[Indices, Array]:
        """Return the lists from the nearest on for each projected query, and their scores."""
        scores = _ranking(self.quantizer.centroids, points, self._metric)
        order = np.argsort(scores, axis=1)
        return order, np.take_along_axis(scores, order, 1)

    def candidates(
        self, queries: Array, count: int, scanned: int, sizes: Indices, allowed: Array | None
    ) -> Indices:
        """Return the `count` rows with the best codes for each query, best first; -1 fills in.

        The nearest lists are scanned until they have held `scanned` of the allowed rows. `allowed`
        is a packed mask of those, and `sizes` their number in each list.
        """
        points = self.quantizer.projection.of_queries(queries)
        order, scores = self.ranked_lists(points)
        held = sizes[order]
        skipped = (held == 0) | (np.cumsum(held, axis=1) - held >= scanned)
        probes = int((~skipped).sum(1).max(initial=1))
        kept = np.argsort(skipped, axis=1, kind="stable")[:, :probes]
        lists = np.take_along_axis(np.where(skipped, -1, order), kept, 1)
        scores = np.take_along_axis(scores, kept, 1)
        if self._metric == "dot":
            scores = -scores
        else:
            scores = 2 * scores + np.einsum("ij,ij->i", points, points)[:, None]
        rows = np.empty((len(points), count), np.int64)
        estimates = np.empty(rows.shape, np.float32)
        step = max(_TABLE_BYTES // (probes * 40 * points.shape[1]), 1)
        with using_faiss() as faiss:
            options = faiss.SearchParametersIVF(nprobe=probes)
            if allowed is not None:
                options.sel = selector = faiss.IDSelectorBitmap(allowed)  # noqa: F841
            for at in range(0, len(points), step):
                some = [each[at : at + step] for each in (points, lists, scores, estimates, rows)]
                first, *others = map(faiss.swig_ptr, some)
                self._index.search_preassigned_c(
                    len(some[0]), first, count, *others, False, options
                )
        return rows
