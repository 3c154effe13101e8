"""`train`: check the parameters against the data, find classes and bins, and boost."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xgboost as xgb

from featurestore._base.arguments import Size, whole_number
from featurestore._base.interrupts import interruptible
from featurestore._base.progress import one_bar
from featurestore._compute.batches import require_weights
from featurestore._compute.data import Data
from featurestore._compute.labels import require_same_kind
from featurestore._compute.names import layout_of, require_names
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._roles import resolve, resolve_held_out
from featurestore._storage.local import PathLike
from featurestore.xgboost import _labels
from featurestore.xgboost._bins import find_grid
from featurestore.xgboost._budget import Footprint
from featurestore.xgboost._cluster import check_client, run_on_cluster
from featurestore.xgboost._matrix import check_data
from featurestore.xgboost._params import check_device, checked, inherited
from featurestore.xgboost._saved import pop_categories, set_categories
from featurestore.xgboost._settings import SKETCH_ROWS, Settings, default_threads
from featurestore.xgboost._worker import Evals, Fold, Matrices, Training


@one_bar
@interruptible
def train(
    params: Mapping[str, Any],
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    qid: Any = None,
    num_boost_round: int = 10,
    evals: Sequence[tuple[Any, str]] | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: dict[str, Any] | None = None,
    verbose_eval: bool | int = False,
    callbacks: Sequence[xgb.callback.TrainingCallback] | None = None,
    xgb_model: Any = None,
    obj: Any = None,
    custom_metric: Any = None,
    maximize: bool | None = None,
    sketch_rows: int | None = SKETCH_ROWS,
    cache_dir: PathLike | None = None,
    memory: Size | None = None,
    client: Any = None,
    progress: bool = True,
) -> xgb.Booster:
    """Train with external memory, and return a plain `xgboost.Booster`.

    Parameters
    ----------
    params
        xgboost's parameters. Class labels need an `objective`; `num_class` is worked out. Labels
        such as strings are encoded, and kept in the model for `predict(labels=True)`.
    data
        A Store, or the features as a dask or NumPy array.
    x, y, sample_weight, qid
        Names of columns, or arrays with as many rows. Rows of `x` are flattened, and NaN is a
        missing value. `x` and `y` may be lists of columns, as in `fst.sklearn.fit`. `qid` gives
        each row's query, for ranking.
    evals
        Pairs of data and a name. The data is a Store with the same columns, or `(x, y)` or
        `(x, y, sample_weight)`. It shares the training bins.
    sketch_rows
        Quantiles come from at most this many rows, or fewer if they would fill half of `memory`.
        Extremes and rare values come from all rows. None sketches every row, in far more memory.
    cache_dir
        Where the binned rows go while it trains, at about two bytes a value. By default it is the
        system's temporary folder.
    memory
        The budget of each process, for reading and for xgboost's pages and histograms. xgboost
        gets at least 256 MB, and on top of that keeps some bytes for each row and class.
        The default is 256 MB, and up to 2 GB more if the histograms cannot do with less.
    client
        A `distributed.Client`. Each worker then caches and trains on its partition of the rows.
    num_boost_round, early_stopping_rounds, evals_result, verbose_eval, callbacks
        As in `xgboost.train`.
    xgb_model, obj, custom_metric, maximize
        As in `xgboost.train`.
    progress
        Show a bar in a terminal or notebook.

    Raises
    ------
    MemoryError
        If the histograms cannot fit in `memory`. The message names settings that would.

    Examples
    --------
    >>> params = {"objective": "multi:softprob", "max_depth": 4}
    >>> train, val = store.split([0.8, 0.2])
    >>> booster = fst.xgboost.train(params, train, evals=[(val, "val")])
    """
    settings, params = Settings.of(memory, progress, sketch_rows, cache_dir), checked(params)
    roles = {"x": x, "y": y, "sample_weight": sample_weight, "qid": qid}
    model, categories = _load(xgb_model), None
    rows = training_rows(data, settings.memory, layout=layout_of(model), **roles)
    held_out = _held_out(evals, data, rows, roles, settings.memory)
    if early_stopping_rounds and not held_out:
        raise ArgumentError("early_stopping_rounds needs rows to score: evals=[(val, 'val')].")
    if model is not None:
        rows.require_features(model.num_features())
        require_names(model, rows)
        params = inherited(model) | params
        categories = pop_categories(model)
        names, types = model.feature_names, model.feature_types
        settings = replace(settings, feature_names=names, feature_types=types)
    parts = [rows, *(part for part, _ in held_out if part is not None)]
    classes = _labels.choose_encoding(params, parts, model, obj is not None, settings)
    booster, history = train_on(
        params,
        Fold(rows, held_out),
        replace(settings, classes=classes),
        client,
        num_boost_round,
        callbacks=callbacks,
        early_stopping_rounds=early_stopping_rounds,
        verbose_eval=verbose_eval,
        xgb_model=model,
        obj=obj,
        custom_metric=custom_metric,
        maximize=maximize,
    )
    if categories is not None:
        set_categories(booster, categories)
    if evals_result is not None:
        evals_result.update(history)
    return booster


def training_rows(data: Any, memory: int, **roles: Any) -> Data:
    if roles["y"] is None:
        raise ArgumentError("xgboost needs a target, but y is None.")
    rows = resolve(data, memory, **roles)
    check_data(rows)
    return rows


def run(training: Training, client: Any, model: xgb.Booster | None = None) -> Any:
    """Find the bins of each fold, and train here or on the client's workers."""
    params = training.params
    whole_number(training.rounds, "num_boost_round")
    if client is not None:
        check_client(client, training.folds[0].data)
    check_device(params, client)
    for fold in training.folds:
        require_weights(fold.data, training.settings.memory)
    asked = int(params.get("nthread", params.get("n_jobs", 0)))
    max_bin = whole_number(params.setdefault("max_bin", 256), "max_bin", minimum=2)
    threads, boosters = asked if asked > 0 else default_threads(), len(training.folds)
    settings = replace(training.settings, max_bin=max_bin, threads=threads, boosters=boosters)

    def foresee(data: Data, bins: int) -> None:
        Footprint(data, settings, bins).cached_nodes(params, threads if client is None else 1)

    find = functools.partial(find_grid, on_cluster=client is not None)
    folds = [f._replace(grid=find(f.data, settings, model, foresee)) for f in training.folds]
    training = replace(training, folds=folds, settings=settings)
    return training.run() if client is None else run_on_cluster(client, training, asked)


def train_on(
    params: dict[str, Any], fold: Fold, settings: Settings, client: Any, rounds: int, **options: Any
) -> tuple[xgb.Booster, dict[str, Any]]:
    """Return the booster and its scores. `options` go to `xgboost.train`."""
    boost, prints = functools.partial(_boost, **options), fold.evals and options["verbose_eval"]
    training = Training(params, [fold], settings, rounds, boost, bool(prints))
    booster, history = run(training, client, options.get("xgb_model"))
    if "nthread" not in params and "n_jobs" not in params:
        booster.set_param({"nthread": 0})  # The model may be used on another machine.
    return booster, history


def _boost(
    params: dict[str, Any], matrices: list[Matrices], rounds: int, callback: Any, **options: Any
) -> tuple[xgb.Booster, dict[str, Any]]:
    ((dtrain, evals),) = matrices
    history: dict[str, Any] = {}
    options["callbacks"] = [callback, *(options["callbacks"] or ())]
    return xgb.train(params, dtrain, rounds, evals=evals, evals_result=history, **options), history


def _held_out(evals: Any, data: Any, rows: Data, roles: dict[str, Any], memory: int) -> Evals:
    held_out: Evals = []
    for entry in evals if isinstance(evals, list | tuple) else [] if evals is None else [None]:
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], str)):
            raise ArgumentTypeError("evals must be a list of (data, name), as in [(val, 'val')].")
        part = None
        if entry[0] is not data:
            part = resolve_held_out(entry[0], "The data in evals", rows, memory, **roles)
            check_data(part)
            part.require_features_of(rows)
            require_same_kind(rows, part)
        held_out.append((part, entry[1]))
    return held_out


def _load(given: Any) -> xgb.Booster | None:
    """Return a copy of the model to go on from."""
    if given is None:
        return None
    if isinstance(given, xgb.XGBModel):
        given = given.get_booster()
    if isinstance(given, str | os.PathLike) and not os.path.isfile(given):
        raise ArgumentError(f"xgb_model: {given} is not a file.")
    model = given.copy() if isinstance(given, xgb.Booster) else xgb.Booster(model_file=given)
    # An earlier best round would make `predict` leave out every new tree.
    model.set_attr(best_iteration=None, best_score=None)
    return model
