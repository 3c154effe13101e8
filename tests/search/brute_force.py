"""The oracle for every search."""

import numpy as np


@np.errstate(all="ignore")
def distances_to(x, query, metric):
    x, query = x.astype(np.longdouble).reshape(len(x), -1), query.astype(np.longdouble).ravel()
    if metric == "l2":
        return np.sqrt(((x - query) ** 2).sum(1)).astype("f8")
    if metric == "dot":
        return np.where(np.isfinite(x).all(1), -(x * query).sum(1), np.nan).astype("f8")
    norms = np.sqrt((x * x).sum(1) * (query * query).sum())
    return np.where(norms == 0, 1, 1 - (x * query).sum(1) / norms).astype("f8")


def clusters(rng, rows, width=32):
    """Rows that have neighbours worth finding, as features do."""
    mixing = np.random.default_rng(1).normal(size=(2, 12, width))
    x = 2 * mixing[0][rng.integers(0, 12, rows)] + rng.normal(size=(rows, 12)) @ mixing[1] / 3
    return x.astype("f4")


def recall(column, x, queries, k=10, metric="cosine", **options):
    """Check all that `exact=False` promises, and return the share of the true nearest found."""
    indices, distances = column.nearest(queries, k, metric=metric, exact=False, **options)
    assert indices.shape == distances.shape == (len(queries), min(k, len(x)))
    hits = []
    for query, found, reported in zip(queries, indices, distances, strict=True):
        true = distances_to(x, query, metric)
        np.testing.assert_allclose(reported, true[found], 1e-6, 2e-18 * (metric == "cosine"))
        np.testing.assert_array_equal(reported, np.sort(reported))
        assert len(set(found)) == len(found)
        hits.append(~(true[found] > np.sort(true)[len(found) - 1]))
    return np.mean(hits)
