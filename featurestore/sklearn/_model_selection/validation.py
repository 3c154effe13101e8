"""`cross_validate` and `cross_val_predict`: a clone for each fold, and passes that they share."""

import numbers
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size, resolve_seed
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import one_bar, progress_bar
from featurestore._base.rows import Array
from featurestore._compute.labels import count_classes
from featurestore._compute.names import record_names, require_names
from featurestore._errors import ArgumentError, warn
from featurestore._plan.plan import Order
from featurestore.sklearn._categories import fold_encoding
from featurestore.sklearn._checks import require_frozen
from featurestore.sklearn._context import Context, Fold, Job, raise_first_error
from featurestore.sklearn._dispatch import fit_all
from featurestore.sklearn._fit import prepare
from featurestore.sklearn._model_selection.evaluation import Evaluation, score_together
from featurestore.sklearn._model_selection.folds import folds_of
from featurestore.sklearn._options import Options
from featurestore.sklearn._responses import Request, require_method, respond
from featurestore.sklearn._scoring import scorers_of
from featurestore.sklearn._state import unfitted


@one_bar
@interruptible
def cross_validate(
    estimator: Any,
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    cv: Any = 5,
    scoring: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: Any = np.nan,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    classes: Any = None,
    sparse: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> dict[str, Any]:
    """Fit a clone of the estimator for each fold, and return scikit-learn's dict of scores.

    Each fold fits its own preprocessing. The folds share their passes over the data, so `fit_time`
    and `score_time` are equal shares of the whole. All their models are in memory together.

    Parameters
    ----------
    estimator
        Any that `fit` takes. It is not changed.
    cv
        A number of folds, a scikit-learn splitter, `data.folds(5)`, or pairs of training and test
        positions. A number gives stratified folds for a classifier, and does not shuffle.
    scoring
        As in `score`.
    groups
        A column or an array, for a splitter such as `GroupKFold`.
    sample_weight
        Weights for the fits. As in scikit-learn, the scores are not weighted.
    return_train_score, return_estimator, return_indices, error_score
        As in `sklearn.model_selection.cross_validate`.
    data, x, y, epochs, batch_size, shuffle, seed, classes, sparse, memory, progress
        As in `fit`.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> fst.sklearn.cross_validate(Ridge(), store, cv=3)["test_score"].shape
    (3,)
    """
    if error_score != "raise" and not isinstance(error_score, numbers.Real):
        raise ArgumentError(f"error_score must be 'raise' or a number, not {error_score!r:.60}.")
    order = Order(parse_size(memory), shuffle, resolve_seed(seed))
    options = Options(order, progress, epochs, batch_size, classes, sparse)
    context = prepare(estimator, data, x, y, sample_weight, groups, options, None)
    scorers_of(scoring, estimator, context.data)
    folds = folds_of(cv, None, estimator, context)
    with progress_bar("Cross-validating", 2, enabled=progress, unit="steps") as advance:
        jobs = _fit_folds(estimator, context, folds)
        advance(1)
        evaluation = Evaluation(jobs, folds, scoring, None, return_train_score, error_score)
        score_together([evaluation], context)
        advance(1)
    results = evaluation.results()
    out: dict[str, Any] = {k: np.array([r[k] for r in results]) for k in ("fit_time", "score_time")}
    if return_estimator:
        out["estimator"] = [job.estimator for job in jobs]
    if return_indices:
        out["indices"] = dict(zip(Fold._fields, zip(*folds, strict=True), strict=True))
    first = results[0]["test_scores"]
    for name in first if isinstance(first, dict) else [None]:
        for part in evaluation.parts:
            scores = [result[f"{part}_scores"] for result in results]
            out[f"{part}_{name or 'score'}"] = np.array([s[name] if name else s for s in scores])
    return out


@one_bar
@interruptible
def cross_val_predict(
    estimator: Any,
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    cv: Any = 5,
    method: str = "predict",
    groups: Any = None,
    sample_weight: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    classes: Any = None,
    sparse: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Array:
    """Return for each row the output of a model that was fitted without it, in view order.

    The result is a NumPy array, held on top of `memory`. Each row must be in exactly one test fold.

    Parameters
    ----------
    method
        As in `predict`. The columns of `"predict_proba"` are all the classes, sorted.
    estimator, cv, groups, sample_weight
        As in `cross_validate`.
    data, x, y, epochs, batch_size, shuffle, seed, classes, sparse, memory, progress
        As in `fit`.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> len(fst.sklearn.cross_val_predict(Ridge(), store, cv=3)) == len(store)
    True
    """
    order = Order(parse_size(memory), shuffle, resolve_seed(seed))
    options = Options(order, progress, epochs, batch_size, classes, sparse)
    context = prepare(estimator, data, x, y, sample_weight, groups, options, None)
    require_method(estimator, method)
    folds = folds_of(cv, None, estimator, context)
    if (context.counts(np.concatenate([fold.test for fold in folds])) != 1).any():
        raise ArgumentError(
            f"cross_val_predict needs each row in exactly one test fold, which cv={cv!r:.80} does "
            "not give. Use a number, or a splitter such as KFold."
        )
    jobs = _fit_folds(estimator, context, folds)
    raise_first_error(jobs)
    tests = [np.sort(fold.test) for fold in folds]
    requests = [Request(j.last, j.before, t, method) for j, t in zip(jobs, tests, strict=True)]
    parts = []
    for part in respond(requests, context, "Predicting"):
        if isinstance(part, Exception):
            raise part
        parts.append(part)
    if is_classifier(estimator) and method != "predict" and context.data.width("y") == 1:
        parts = _with_all_classes(parts, [job.last.classes_ for job in jobs], context, method)
    out = np.empty((len(context.data), *parts[0].shape[1:]), np.result_type(*parts))
    for rows in tests:
        out[rows] = parts.pop(0)
    return out


def _fit_folds(estimator: Any, context: Context, folds: list[Fold]) -> list[Job]:
    require_frozen(estimator)
    require_names(estimator, context.data, afresh=True)
    encodings = [fold_encoding(estimator, fold.train, context) for fold in folds]
    jobs = [Job(unfitted(estimator), f.train, e[1]) for f, e in zip(folds, encodings, strict=True)]
    fit_all(jobs, context)
    for job, (data, _) in zip(jobs, encodings, strict=True):
        if job.error is None:
            record_names(job.estimator, data)
    return jobs


def _with_all_classes(
    parts: list[Array], known: list[Array], context: Context, method: str
) -> list[Array]:
    """Give a class that a fold's training rows lack the lowest value that there is."""
    ((present, _),) = count_classes(context.data, context.options.memory)
    classes = np.unique(np.concatenate([present, *known]))
    for number, (part, seen) in enumerate(zip(parts, known, strict=True)):
        if len(seen) == len(classes):
            continue
        lack = f"The training rows of a fold hold {len(seen)} of the {len(classes)} classes"
        if part.ndim == 1:
            raise ArgumentError(f"{lack}, so {method} has another shape. Use stratified folds.")
        warn(f"{lack}. Stratified folds would avoid that.", RuntimeWarning)
        lowest = 0 if method == "predict_proba" else np.finfo(part.dtype).min
        parts[number] = np.full((len(part), len(classes)), lowest, part.dtype)
        parts[number][:, classes.searchsorted(seen)] = part
    return parts
