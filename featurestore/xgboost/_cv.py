"""`cv`: a booster for each fold, all advancing a round at a time."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xgboost as xgb
from sklearn.model_selection import StratifiedKFold

from featurestore._base.arguments import Size, whole_number
from featurestore._base.interrupts import interruptible
from featurestore._base.memory import range_array
from featurestore._base.progress import one_bar
from featurestore._base.rows import Indices
from featurestore._compute.batches import gather
from featurestore._compute.data import Data
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._read.blocks import active_client
from featurestore._storage.local import PathLike
from featurestore.xgboost import _labels
from featurestore.xgboost._internals import packed_boosters
from featurestore.xgboost._matrix import query_sizes
from featurestore.xgboost._params import checked
from featurestore.xgboost._settings import SKETCH_ROWS, Settings
from featurestore.xgboost._train import run, training_rows
from featurestore.xgboost._worker import Fold, Matrices, Training


@one_bar
@interruptible
def cv(
    params: Mapping[str, Any],
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    qid: Any = None,
    num_boost_round: int = 10,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    metrics: str | Sequence[str] = (),
    early_stopping_rounds: int | None = None,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    callbacks: Sequence[xgb.callback.TrainingCallback] | None = None,
    obj: Any = None,
    custom_metric: Any = None,
    maximize: bool | None = None,
    as_pandas: bool = True,
    sketch_rows: int | None = SKETCH_ROWS,
    cache_dir: PathLike | None = None,
    memory: Size | None = None,
    client: Any = None,
    progress: bool = True,
) -> Any:
    """Cross-validate with external memory, and return the table that `xgboost.cv` does.

    The folds are those of `xgboost.cv`, and each has its own bins. They advance together, so
    `memory` holds the histograms of all, and `cache_dir` holds the binned rows `nfold` times.

    Parameters
    ----------
    params, data, x, y, sample_weight, qid, sketch_rows, cache_dir, memory, progress
        As in `train`.
    num_boost_round, nfold, stratified, shuffle, seed, metrics, early_stopping_rounds
        As in `xgboost.cv`.
    verbose_eval, show_stdv, callbacks, obj, custom_metric, maximize, as_pandas
        As in `xgboost.cv`.
    folds
        A scikit-learn splitter, or pairs of training and test positions.
    client
        A `distributed.Client`. By default it is the active one, if any, except for ranking.

    Examples
    --------
    >>> scores = fst.xgboost.cv({"objective": "multi:softprob"}, store, num_boost_round=2)
    >>> list(scores)
    ['train-mlogloss-mean', 'train-mlogloss-std', 'test-mlogloss-mean', 'test-mlogloss-std']
    """
    client = active_client() if client is None and qid is None else client
    settings, params = Settings.of(memory, progress, sketch_rows, cache_dir), checked(params)
    budget = settings.memory
    rows = training_rows(data, budget, x=x, y=y, sample_weight=sample_weight, qid=qid)
    if metrics:
        params["eval_metric"] = metrics if isinstance(metrics, str) else list(metrics)
    if stratified or hasattr(folds, "split"):
        labels = gather(rows, "y", budget)
        if folds is None:
            folds = StratifiedKFold(_fold_count(nfold, len(rows)), shuffle=True, random_state=seed)
        folds = folds.split(labels, labels) if hasattr(folds, "split") else folds
    elif folds is None:
        folds = _plain_folds(rows, nfold, seed if shuffle else None, budget)
    parts = [Fold(train, [(None, "train"), (test, "test")]) for train, test in _split(rows, folds)]
    watchers = list(callbacks or ())
    if verbose_eval:
        period = int(verbose_eval)
        watchers.append(xgb.callback.EvaluationMonitor(period=period, show_stdv=show_stdv))
    if early_stopping_rounds:
        watchers.append(xgb.callback.EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
    classes = _labels.choose_encoding(params, [rows], None, obj is not None, settings)
    boost = functools.partial(_boost, obj, custom_metric, watchers)
    settings, prints = replace(settings, classes=classes), bool(verbose_eval)
    table = run(Training(params, parts, settings, num_boost_round, boost, prints), client)
    return pd.DataFrame(table) if as_pandas else table


def _fold_count(nfold: int, most: int) -> int:
    if whole_number(nfold, "nfold", minimum=2) > most:
        raise ArgumentError(f"nfold is {nfold}, but there are only {most:,} rows or queries.")
    return nfold


def _plain_folds(
    data: Data, nfold: int, seed: int | None, memory: int
) -> Iterator[tuple[Indices, Indices]]:
    """Divide the rows, or whole queries, as `xgboost.cv` does."""
    sizes = query_sizes(data, memory) if "qid" in data else np.ones(len(data), np.int8)
    order = np.arange(len(sizes))
    if seed is not None:
        np.random.RandomState(whole_number(seed, "seed")).shuffle(order)
    for chosen in np.array_split(order, _fold_count(nfold, len(sizes))):
        held_out = np.zeros(len(sizes), bool)
        held_out[chosen] = True
        held_out = held_out.repeat(sizes)
        yield np.flatnonzero(~held_out), np.flatnonzero(held_out)


def _split(data: Data, folds: Any) -> list[tuple[Data, Data]]:
    with suppress(TypeError):
        if pairs := [(_take(data, train), _take(data, test)) for train, test in folds]:
            return pairs
    raise ArgumentTypeError(
        "folds must be a scikit-learn splitter, or pairs of training and test positions. Give a "
        "number of folds as nfold=."
    )


def _take(data: Data, given: Any) -> Data:
    positions = range_array(given) if isinstance(given, range) else np.asarray(given)
    whole = positions.ndim == 1 and positions.size and positions.dtype.kind in "iu"
    if not (whole and 0 <= positions.min() <= positions.max() < len(data)):
        raise ArgumentError(
            f"{data.where}: a fold needs training and test positions from 0 to {len(data) - 1:,}."
        )
    return data.take(np.sort(positions))


def _boost(
    obj: Any,
    metric: Any,
    watchers: list[xgb.callback.TrainingCallback],
    params: dict[str, Any],
    matrices: list[Matrices],
    rounds: int,
    first: xgb.callback.TrainingCallback,
) -> dict[str, list[float]]:
    """The loop of `xgboost.cv`, which itself takes no external memory and runs on no cluster."""
    callbacks = [first, *watchers]
    model = packed_boosters(params, [(train, evals[1][0]) for train, evals in matrices])
    # What callbacks expect: a (mean, deviation) for each round, by the data's name and the metric.
    history: Any = {}
    for callback in callbacks:
        callback.before_training(model)
    columns: dict[str, list[tuple[float, float]]] = {}
    kept = rounds
    for number in range(rounds):
        if any(callback.before_iteration(model, number, history) for callback in callbacks):
            break
        model.update(number, obj)
        lines = [line.split()[1:] for line in model.eval(number, metric, obj is not None)]
        scores = np.array([[float(entry.rpartition(":")[2]) for entry in line] for line in lines])
        if metric is not None and (workers := xgb.collective.get_world_size()) > 1:
            # A custom metric sees one worker's rows, and all must stop at the same round.
            total = xgb.collective.allreduce(scores.ravel(), xgb.collective.Op.SUM)
            scores = total.reshape(scores.shape) / workers
        for entry, column in zip(lines[0], scores.T, strict=True):
            title = entry.rpartition(":")[0]
            name, _, key = title.partition("-")
            columns[title] = history.setdefault(name, {}).setdefault(key, [])
            columns[title].append((float(column.mean()), float(column.std())))
        if any(callback.after_iteration(model, number, history) for callback in callbacks):
            kept = int(model.attr("best_iteration") or number) + 1
            break
    for callback in callbacks:
        callback.after_training(model)
    return {
        f"{title}-{statistic}": [pair[place] for pair in pairs[:kept]]
        for title, pairs in columns.items()
        for place, statistic in enumerate(("mean", "std"))
    }
