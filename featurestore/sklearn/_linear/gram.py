"""Lasso, elastic net and linear discriminant analysis, from the sums that ridge is solved from."""

import functools
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import enet_path

from featurestore._base.rows import Array
from featurestore._solvers.problems import Solution
from featurestore._solvers.ridge import System

# The scatter within classes is a difference, which is rounding error below this share of the total.
_RESOLUTION = 1e-12


def solve_elastic_net(step: Any, start: tuple[Array, Array] | None, system: System) -> Solution:
    """Run scikit-learn's coordinate descent on the Gram matrix, for each target."""
    gram = _symmetric(system.matrix / system.weight)
    coef = np.zeros(system.right.T.shape) if start is None else np.array(start[0], float, order="C")
    names = ("l1_ratio", "positive", "tol", "max_iter", "random_state", "selection")
    gaps, steps = np.zeros(len(coef)), []
    for target, squares in enumerate(system.target_squares):
        # Given the products, it takes only the count of the rows and the norm of their targets.
        # So one row stands for their weighted mean.
        _, path, (gaps[target],), (iterations,) = enet_path(
            np.zeros((1, len(gram))),
            np.sqrt([squares / system.weight]),
            alphas=[step.alpha],
            precompute=gram,
            Xy=system.right[:, target] / system.weight,
            coef_init=coef[target],
            return_n_iter=True,
            check_input=False,
            **{name: getattr(step, name) for name in names},
        )
        coef[target] = path[:, 0]
        steps.append(iterations)
    each = 0 if len(coef) == 1 else slice(None)
    return system.solution(coef, attributes={"dual_gap_": gaps[each], "n_iter_": steps[each]})


def solve_discriminant(step: Any, miniature: Any, system: System) -> Solution:
    """Whiten the covariance within classes, and find the principal axes of the classes' means."""
    design, scaling = system.design, system.scaling
    totals = design.targets.totals(design.weights)
    priors = totals / system.weight if step.priors is None else miniature.priors_
    # Targets are 1 and -1, so a class's cross products are twice the sum of its centred rows.
    sums = (system.right.T if len(totals) > 2 else system.right.T * [[-1], [1]]) / 2
    gaps = sums / np.where(totals, totals, 1)[:, None]
    covariance = _symmetric(system.matrix - sums.T @ gaps) / system.weight
    attributes = {"covariance_": covariance} if step.store_covariance else {}

    variances = covariance.diagonal()
    varies = variances > _RESOLUTION * system.matrix.diagonal() / system.weight
    inverses = np.where(varies, variances, np.inf)[:, None] ** -0.5
    correlation = covariance * inverses * inverses.T
    values, vectors = linalg.eigh(correlation.T, overwrite_a=True, driver="evd")
    if _is_unbiased():
        values /= 1 - len(totals) / max(system.weight, np.count_nonzero(design.weights))
    kept = values > max(step.tol**2, _RESOLUTION)
    whitening = vectors[:, kept] * inverses / np.sqrt(values[kept])

    means = gaps + (system.center - scaling.offset) / scaling.scale
    center = priors @ means
    whitened = (means - center) @ whitening
    _, singular, axes = np.linalg.svd(np.sqrt(priors)[:, None] * whitened, full_matrices=False)
    axes = axes[singular > step.tol * singular.max(initial=0)].T
    scalings, projected = whitening @ axes, whitened @ axes
    coef = projected @ scalings.T
    with np.errstate(divide="ignore"):  # A class of weight zero is never predicted.
        intercept = np.log(priors) - np.sum(projected**2, axis=1) / 2 - coef @ center
    if len(totals) == 2:
        coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
    shares = singular[: len(miniature.get_feature_names_out())] ** 2 / (singular @ singular or 1)
    attributes |= {"priors_": priors, "means_": means, "xbar_": center, "scalings_": scalings}
    attributes["explained_variance_ratio_"] = shares
    return Solution(coef, intercept, scaling, attributes=attributes)


@functools.cache
def _is_unbiased() -> bool:
    """Whether scikit-learn divides the scatter by rows less classes, as its early releases do."""
    model = LinearDiscriminantAnalysis().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
    return not np.isclose(abs(model.scalings_.item()), 1)


def _symmetric(matrix: Array) -> Array:
    """Fill the lower triangle from the upper, in C order."""
    return np.ascontiguousarray(np.where(np.tri(len(matrix), dtype=bool), matrix.T, matrix))
