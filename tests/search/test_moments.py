"""The accumulator of moments and the probe's neighbours, against NumPy in memory."""

import functools
import operator

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectKBest, f_classif

import featurestore as fst
from featurestore._compute.moments import Moments, Sums
from featurestore._roles import resolve
from featurestore.sklearn._knn import find_neighbors


@pytest.mark.parametrize("kind", ["plain", "weighted", "matrix", "sparse"])
def test_merged_sums_are_those_of_all_rows(rng, kind):
    x, y = rng.normal(size=(300, 5)) + 1e6 * (kind != "sparse"), rng.normal(size=(300, 2))
    weights = rng.random(300) if kind in ("weighted", "matrix") else None
    parts = []
    for partition in np.split(np.arange(300), [0, 1, 120]):
        sums = Sums(5, 2, np.float64 if kind == "matrix" else None)
        for rows in filter(len, np.array_split(partition, 3)):
            batch = sparse.csr_array(x[rows]) if kind == "sparse" else x[rows]
            sums.add(batch, None if weights is None else weights[rows], y[rows])
        parts.append(sums.finish())
    total = functools.reduce(operator.add, parts)
    covariance = np.cov(x.T, y.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(total.mean, np.average(x, 0, weights), rtol=1e-12)
    np.testing.assert_allclose(total.variance, covariance.diagonal()[:5], rtol=1e-8)
    np.testing.assert_allclose(total.cross / total.weight, covariance[:5, 5:], atol=1e-8)
    if kind == "matrix":
        upper = np.triu(total.scatter) / total.weight
        np.testing.assert_allclose(upper, np.triu(covariance[:5, :5]), atol=1e-8)


def test_missing_values_count_in_no_moment(rng):
    x = rng.normal(size=(40, 3))
    x[:25, 0] = x[25:, 1] = x[::3, 2] = np.nan
    first, second = (Moments.of_columns(part.copy(), np.isnan(part)) for part in np.split(x, [25]))
    np.testing.assert_allclose((first + second).mean, np.nanmean(x, 0))
    np.testing.assert_allclose((first + second).variance, np.nanvar(x, 0))


def test_a_constant_feature_is_never_selected(rng):
    x, y = rng.normal(size=(200, 4)), rng.integers(0, 3, 200)
    x[:, 2] = 0.1
    selector = fst.sklearn.fit(SelectKBest(k=3), x, y=y)
    assert selector.get_support().tolist() == [True, True, False, True]
    np.testing.assert_allclose(selector.scores_[[0, 1, 3]], f_classif(x[:, [0, 1, 3]], y)[0])


@pytest.mark.parametrize("memory", [4096, 1 << 28])
def test_the_probes_neighbours_are_the_nearest_by_cosine(rng, memory):
    x, own = rng.normal(size=(900, 8)) * np.arange(1, 9) + 100, np.arange(0, 600, 5)
    train, test = (resolve(rows, memory, x="x") for rows in (x[:600], x[600:]))
    near_own, near_test = find_neighbors(train, test, own, 20, memory, None)
    scaled = (x - x[:600].mean(0)) / x[:600].std(0)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    distances = 1 - scaled @ scaled[:600].T
    np.fill_diagonal(distances, np.inf)
    for near, expected in (near_own, distances[own]), (near_test, distances[600:]):
        np.testing.assert_allclose(near.distances, np.sort(expected)[:, :20], atol=1e-5)
        at_positions = np.take_along_axis(expected, near.positions, 1)
        np.testing.assert_allclose(near.distances, at_positions, atol=1e-5)
