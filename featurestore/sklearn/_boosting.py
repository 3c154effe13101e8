"""`XGBClassifier` and `XGBRegressor`, trained as `fst.xgboost.train` does.

xgboost is imported only once one of its estimators has been passed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from featurestore._base.arguments import DEFAULT_MEMORY, listing, parse_size
from featurestore._base.rows import Array
from featurestore._compute.apply import transformed_lazily
from featurestore._compute.batches import through
from featurestore._compute.data import Data
from featurestore._compute.labels import classes_in
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.budget import booster_read_memory
from featurestore._read.blocks import active_client
from featurestore.sklearn import _estimators as estimators
from featurestore.sklearn._options import Options


def check_boosting(step: Any, options: Options) -> None:
    """Refuse what external memory cannot honour."""
    from featurestore.xgboost._params import check_device, checked

    name = type(step).__name__
    if step.feature_types is not None or step.feature_weights is not None:
        given = "feature_weights" if step.feature_types is None else "feature_types"
        raise ArgumentError(f"{name} cannot take {given} in external memory. Leave it out.")
    if options.scoring is not None:
        raise ArgumentError(f"{name} scores val by its own eval_metric. Leave scoring out.")
    if options.held_out is None and (options.patience is not None or step.early_stopping_rounds):
        raise ArgumentError(
            "patience and early_stopping_rounds need rows to score on. Pass val=, for example "
            "from train, val = store.split([0.9, 0.1])."
        )
    check_device(checked(step.get_xgb_params()), active_client())


def fit_boosting(step: Any, before: Sequence[Any], data: Data, options: Options) -> None:
    """Do what the estimator's own `fit` does, with external memory in place of its matrices."""
    import xgboost as xgb

    from featurestore.xgboost._internals import set_booster
    from featurestore.xgboost._params import checked
    from featurestore.xgboost._settings import Settings
    from featurestore.xgboost._train import train_on
    from featurestore.xgboost._worker import Fold

    parts = [part for part in (data, options.held_out) if part is not None]
    params = step.get_xgb_params()
    metrics = step.eval_metric if isinstance(step.eval_metric, list | tuple) else [step.eval_metric]
    params["eval_metric"] = [each for each in metrics if each and not callable(each)] or None
    scorers = list(filter(callable, metrics))
    custom = functools.partial(_call, step.objective) if callable(step.objective) else None
    classifier = estimators.kind_of(step) == "classifier"
    if custom is not None or params.get("objective") is None:
        params["objective"] = "binary:logistic" if classifier else "reg:squarederror"
    count = _class_count(step, parts, options) if classifier else 0
    if count > 2:
        params["num_class"] = count
        if params["objective"] != "multi:softmax":
            params["objective"] = "multi:softprob"
    elif classifier and params["objective"].startswith("multi:") and not params.get("num_class"):
        # An earlier fit on more classes leaves this objective behind.
        params["objective"] = "binary:logistic"
    if before or not np.isnan(step.missing):
        prepare = functools.partial(_dense, before, step.missing)
        memory = booster_read_memory(options.memory)
        parts = [transformed_lazily(prepare, part, memory) for part in parts]
    default = options.memory == parse_size(DEFAULT_MEMORY)
    settings = Settings.of(None if default else options.memory, options.progress)
    fold = Fold(parts[0], [(part, "validation_0") for part in parts[1:]])
    with xgb.config_context(verbosity=step.verbosity):
        booster, history = train_on(
            checked(params),
            fold,
            settings,
            active_client(),
            step.get_num_boosting_rounds(),
            callbacks=step.callbacks,
            early_stopping_rounds=options.patience or step.early_stopping_rounds,
            verbose_eval=False,
            obj=custom,
            custom_metric=functools.partial(_scores, scorers) if scorers else None,
        )
    set_booster(step, booster)
    vars(step).pop("evals_result_", None)
    if history:
        step.evals_result_ = history
    if classifier:
        step.n_classes_ = count
        if custom is None:
            step.objective = params["objective"]


def _call(function: Callable[..., Any], predictions: Array, matrix: Any) -> Any:
    """Call an estimator's objective or metric with what `xgboost.train` gives its own."""
    weights = matrix.get_weight()
    options = {"sample_weight": weights} if weights.size else {}
    return function(matrix.get_label(), predictions, **options)


def _scores(metrics: list[Any], predictions: Array, matrix: Any) -> list[tuple[str, float]]:
    return [(metric.__name__, _call(metric, predictions, matrix)) for metric in metrics]


def _class_count(step: Any, parts: Sequence[Data], options: Options) -> int:
    labels = set(() if options.classes is None else np.asarray(options.classes).tolist())
    labels.update(classes_in(parts, options.memory, progress=options.progress))
    if labels != set(range(len(labels))) or len(labels) < 2:
        raise SchemaError(
            f"{parts[0].where}: {parts[0].name('y')} holds {listing(sorted(labels))}, but "
            f"{type(step).__name__} takes only the classes 0, 1, … with none left out. Pass codes "
            "as y=, from np.unique(labels, return_inverse=True), or name absent ones in classes=. "
            "fst.xgboost.train takes any labels."
        )
    return len(labels)


def _dense(before: Sequence[Any], missing: float, rows: Array) -> Array:
    """Return the steps' output, with NaN for all that the estimator will take as missing."""
    out = through(before, rows)
    if sparse.issparse(out):
        entries = out.tocoo()
        out = np.full(entries.shape, np.nan, np.float32)
        out[entries.row, entries.col] = entries.data
    with np.errstate(over="ignore"):
        out = np.asarray(out, np.float32)
    return np.where(out == missing, np.float32("nan"), out)
