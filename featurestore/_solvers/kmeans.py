"""k-means: greedy k-means++ seeding and Lloyd's algorithm, with runs that share passes.

Other seeds lead to another local optimum. So seeding draws scikit-learn's random numbers, and
rounds as it does: a running sum that differs in its last bit may choose the neighbouring row.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import gather
from featurestore._compute.moments import Sums, require_finite_moments
from featurestore._compute.passes import Batch, Features, Passes

# Beyond this many rows, a running sum in float32 loses too much of each to be worth imitating.
_FLOAT32_ROWS = 1 << 22


class Points:
    """The rows to cluster, less their `mean`. Making it takes a pass.

    `places` says where each point is in the data, and `weights` are in the points' order.
    """

    def __init__(
        self, passes: Passes, features: Features, weights: Array, places: Indices | None, count: int
    ) -> None:
        self._passes, self._features, self._places, self._count = passes, features, places, count
        self.dtype = features.float_type
        self.weights = weights.astype(self.dtype)
        self._data_weights = self.weights if places is None else self.weights[places.argsort()]
        moments, total = self._pass(_moments, features, self.dtype)
        require_finite_moments(moments, passes.data, passes.memory)
        mean = total / len(self) if len(self) <= _FLOAT32_ROWS else moments.mean
        self.mean, self.variance = mean.astype(self.dtype), float(moments.variance.mean())
        self._centred = functools.partial(_centred, features, self.mean)

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, numbers: Indices) -> Array:
        """Read a few points."""
        positions = numbers if self._places is None else self._places[numbers]
        distinct, repeats = np.unique(positions, return_inverse=True)
        rows = gather(self._passes.data.take(distinct), "x", self._passes.memory)
        return self._centred(rows)[repeats]

    def distances(self, candidates: Array) -> list[Array]:
        """Return for each set of candidates their squared distances to every point."""
        return list(map(self._joined, self._pass(_distances, self._centred, candidates)))

    def assign(self, centres: Sequence[Array], *, measure: bool) -> list[tuple[Array, Array]]:
        """Return for each set of centres the points' labels, and each cluster's weighted sum.

        With `measure`, the points' squared distances to their centres replace the sums.
        """
        weights = None if measure else self._data_weights
        results = self._pass(_assign, self._centred, centres, weights)
        return [
            (self._joined(labels), self._joined(values) if measure else values)
            for labels, values in zip(results[::2], results[1::2], strict=True)
        ]

    def _pass(self, work: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        work = functools.partial(work, *arguments)
        return self._passes.sum(work, "KMeans", width=self._features.width, columns=self._count)

    def _joined(self, parts: list[Array]) -> Array:
        values = np.concatenate(parts, axis=-1)
        parts.clear()
        return values if self._places is None else values.take(self._places, axis=-1)


def _centred(features: Features, mean: Array, rows: Array) -> Array:
    return np.asarray(np.subtract(features(rows), mean, dtype=mean.dtype))


@np.errstate(all="ignore")  # Values that are not finite are reported after the pass.
def _moments(features: Features, dtype: np.dtype[Any], batches: Iterator[Batch]) -> list[Any]:
    """Return the moments, and the rows' sum as NumPy rounds it: by adding one row at a time."""
    sums, total = Sums(features.width), np.zeros(features.width, dtype)
    for batch in batches:
        sums.add(rows := features(batch.x))
        total = np.vstack([total, rows], dtype=dtype).sum(0)
    return [sums.finish(), total]


def _distances(
    centred: Callable[[Array], Array], candidates: Array, batches: Iterator[Batch]
) -> list[list[Array]]:
    out: list[list[Array]] = [[] for _ in candidates]
    for batch in batches:
        rows = centred(batch.x).astype(np.float64, copy=False)
        norms = np.vecdot(rows, rows)
        for parts, centres in zip(out, candidates.astype(np.float64), strict=True):
            squares = np.vecdot(centres, centres)[:, None] - 2 * centres @ rows.T + norms
            parts.append(squares.clip(0).astype(candidates.dtype))
    return out


def _assign(
    centred: Callable[[Array], Array],
    runs: Sequence[Array],
    weights: Array | None,
    batches: Iterator[Batch],
) -> list[Any]:
    labels: list[list[Array]] = [[] for _ in runs]
    values: list[Any] = [[] if weights is None else np.zeros(each.shape) for each in runs]
    halves = [np.vecdot(centres, centres) / 2 for centres in runs]
    for batch in batches:
        rows = centred(batch.x)
        for run, centres in enumerate(runs):
            nearest = (halves[run] - rows @ centres.T).argmin(1).astype(np.int32)
            labels[run].append(nearest)
            if weights is None:
                values[run].append(np.square(rows - centres[nearest]).sum(1))
            else:
                members = weights[batch.positions], nearest, np.arange(len(rows) + 1)
                values[run] += sparse.csc_array(members, (len(centres), len(rows))) @ rows
    return [*itertools.chain(*zip(labels, values, strict=True))]


def trials(count: int) -> int:
    """Return how many candidates k-means++ compares for each of `count` centres."""
    return 2 + int(math.log(count))


def plus_plus(
    points: Points,
    count: int,
    runs: int,
    random: np.random.RandomState,
    *,
    in_float64: tuple[bool, bool],
) -> Array:
    """Return `count` centres for each run, by greedy k-means++. Each centre takes a pass.

    `in_float64` says how to round the running sum of distances, and their total.
    """
    weights, firsts, draws = points.weights, [], []
    for _ in range(runs):
        firsts.append([random.choice(len(points), p=weights / weights.sum())])
        draws.append(random.uniform(size=(count - 1, trials(count))))
    dtype = np.float64 if in_float64[0] or len(points) > _FLOAT32_ROWS else points.dtype
    closest = np.full((runs, len(points)), np.inf, points.dtype)
    centres = np.empty((runs, count, len(points.mean)), points.dtype)
    drawn = np.array(firsts)
    for number in range(count):
        candidates = points.take(drawn.ravel()).reshape(*drawn.shape, -1)
        drawn = np.empty((runs, trials(count)), np.int64)
        pending = points.distances(candidates)
        for run in range(runs):
            distances = np.minimum(pending[0], closest[run], out=pending.pop(0))
            if in_float64[1]:
                potentials = np.einsum("ij,j->i", distances, weights, dtype=np.float64)
            else:
                potentials = (distances @ weights[:, None])[:, 0]
            best = potentials.argmin()
            centres[run, number], closest[run] = candidates[run, best], distances[best]
            del distances
            if number + 1 < count:
                running = np.cumsum(weights * closest[run], dtype=dtype)
                drawn[run] = running[:-1].searchsorted(draws[run][number] * potentials[best])
    return centres


@dataclass(eq=False)
class Run:
    centres: Array
    labels: Array = field(default_factory=lambda: np.empty(0, np.int32))
    inertia: float = math.inf
    iterations: int = 0


def lloyd(points: Points, starts: Array, tol: float, max_iter: int) -> list[Run]:
    """Move each set of centres until no label changes, or they move by `tol` of the variance."""
    runs = list(map(Run, starts))
    active = list(runs)
    while active:
        assigned = points.assign([run.centres for run in active], measure=False)
        for run, (labels, sums) in zip(active.copy(), assigned, strict=True):
            sizes = np.bincount(labels, points.weights, len(sums))
            centres = _means(points, run.centres, np.array(sums), sizes)
            is_still = np.square(centres - run.centres).sum() <= tol * points.variance
            run.iterations += 1
            if is_still or run.iterations == max_iter or np.array_equal(labels, run.labels):
                active.remove(run)
            run.centres, run.labels = centres, labels
    assigned = points.assign([run.centres for run in runs], measure=True)
    for run, (labels, distances) in zip(runs, assigned, strict=True):
        run.labels, run.inertia = labels, float(np.sum(distances * points.weights, dtype=float))
    return runs


def _means(points: Points, centres: Array, sums: Array, sizes: Array) -> Array:
    """Return the next centres. Empty clusters take the farthest points, which costs a pass."""
    if len(empty := np.flatnonzero(sizes == 0)):
        ((labels, distances),) = points.assign([centres], measure=True)
        if distances.any():
            farthest = distances.argpartition(-len(empty))[::-1][: len(empty)]
            weights = points.weights[farthest]
            sums[empty], sizes[empty] = points.take(farthest) * weights[:, None], weights
            np.subtract.at(sums, labels[farthest], sums[empty])
            np.subtract.at(sizes, labels[farthest], weights)
    # A cluster that is still empty joins the largest.
    sources = np.where(sizes > 0, np.arange(len(sizes)), sizes.argmax())
    return np.asarray(sums[sources] / sizes[sources, None], points.dtype)
