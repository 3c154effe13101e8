"""Rows as short float32 vectors of about length 1, whatever their width, scale and offset."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from featurestore._base.rows import Array
from featurestore._compute.matrices import finite_rows, principal_axes, tiles
from featurestore._search.exact import prepared

# An outlier, this many times as far out as the 98th percentile, would decide every mean by itself.
OUTLIER = 100.0


def placeable(rows: Array, metric: str) -> Array:
    """Return a mask of the rows that are finite, and that for the cosine have a direction."""
    return finite_rows(rows) & (rows.any(1) if metric == "cosine" else True)


@dataclass(frozen=True, eq=False)
class Projection:
    """`(row - mean) / scale @ matrix`, where for the cosine a row first gets length 1."""

    metric: str
    mean: Array
    scale: Array
    matrix: Array

    @classmethod
    @np.errstate(all="ignore")
    def fit(cls, sample: Array, metric: str, most: int, *, standardise: bool = False) -> Self:
        """Find at most so many principal axes of placeable rows. It changes the sample."""
        if metric == "cosine":
            for tile in tiles(sample):
                tile[:] = prepared(tile, metric)
        # Medians, and the largest value for a length, since these cannot overflow.
        mean = np.concatenate([np.median(tile, 1) for tile in tiles(sample.T)]).astype(np.float64)
        sample -= mean
        sizes = np.concatenate([np.abs(tile).max(1) for tile in tiles(sample)])
        # Not the median: beside one tight crowd, all other rows would count as outliers.
        usual = float(np.quantile(sizes[sizes > 0], 0.98, method="lower")) if sizes.any() else 1.0
        sample[~(sizes <= OUTLIER * usual)] = 0
        sample /= usual
        sample -= (rest := sample.mean(0, np.float64))
        variances = np.einsum("ij,ij->j", sample, sample).astype(np.float64) / len(sample)
        total = variances.sum() or 1.0
        if standardise:
            # The floor keeps a feature that is nearly always zero from being blown up.
            spread = np.sqrt((variances + 0.01 * total / len(variances)) * len(variances))
        else:
            spread = np.full(len(variances), np.sqrt(total))
        sample /= spread
        if most >= sample.shape[1] and not standardise:
            axes = np.eye(sample.shape[1])
        else:
            axes = principal_axes(sample, most, iterations=2)[1]
        return cls(metric, mean + rest * usual, spread * usual, axes.T.astype(np.float32))

    @np.errstate(all="ignore")
    def __call__(self, rows: Array) -> Array:
        """Project rows. One that is not placeable gives a finite vector with no meaning."""
        out = np.empty((len(rows), self.matrix.shape[1]), np.float32)
        # Each product reads the whole matrix, which fewer than 16 rows would not repay.
        step = max((1 << 20) // (8 * rows.shape[1]), 16)
        for at in range(0, len(rows), step):
            wide = prepared(rows[at : at + step], self.metric)
            wide -= self.mean
            wide /= self.scale
            scaled = wide.astype(np.float32).clip(-(OUTLIER**3), OUTLIER**3)
            scaled[np.isnan(scaled)] = 0
            np.matmul(scaled, self.matrix, out=out[at : at + step])
        return out

    def of_queries(self, queries: Array) -> Array:
        """A row's dot product ranks alike whatever the rows' offset and the query's length."""
        if self.metric != "dot":
            return self(queries)
        return np.asarray(prepared(queries, "cosine").astype(np.float32) @ self.matrix)
