"""`train`: check the parameters against the data, find classes and bins, and run the job."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import xgboost as xgb

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size, whole_number
from featurestore._base.interrupts import interruptible
from featurestore._base.threads import thread_count
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._roles import resolve, resolve_held_out
from featurestore._storage.local import PathLike
from featurestore._training.batches import gather
from featurestore._training.data import Data
from featurestore._training.labels import require_same_kind
from featurestore.xgboost import _labels
from featurestore.xgboost._budget import Shape, default_leeway
from featurestore.xgboost._cluster import check_client, run_on_cluster
from featurestore.xgboost._job import Job
from featurestore.xgboost._matrix import SKETCH_ROWS, Settings, check_data

# The parameters that are read here too. xgboost takes them as text as well.
_COUNTS = {"max_bin", "max_depth", "max_leaves", "n_jobs", "nthread", "num_class", "num_target"}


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

    Options that are not listed below mean what they do in `xgboost.train`.

    Parameters
    ----------
    params
        xgboost's parameters. Class labels need an `objective`; `num_class` is worked out. Labels
        such as strings are encoded, and kept in the model for `predict(labels=True)`.
    data
        A Store, or the features as a dask or NumPy array.
    x, y, sample_weight, qid
        Names of columns, or arrays with as many rows. Rows of `x` are flattened, and NaN is a
        missing value. `qid` gives each row's query, for ranking.
    evals
        Pairs of data and a name. The data is a Store with the same columns, or `(x, y)` or
        `(x, y, sample_weight)`. It shares the training bins.
    sketch_rows
        Bin edges come from at most this many rows, or fewer if they would fill half of `memory`.
        None sketches every row, which a very rare feature may need, and takes far more memory.
    cache_dir
        Where the binned rows go while it trains, at about two bytes a value. By default it is the
        system's temporary folder.
    memory
        The budget of each process, for reading and for xgboost's pages and histograms. xgboost
        gets at least 256 MB, and on top of that keeps some bytes for each row and class.
        The default is 256 MB, and up to 2 GB more if the histograms cannot do with less.
    client
        A `distributed.Client`. Each worker then caches and trains on its share of the rows.

    Raises
    ------
    MemoryError
        If the histograms cannot fit in `memory`. The message names settings that would.

    Examples
    --------
    >>> params = {"objective": "multi:softprob", "max_depth": 4}
    >>> booster = fst.xgboost.train(params, train, evals=[(val, "val")])  # doctest: +SKIP
    """
    budget, params = parse_size(DEFAULT_MEMORY if memory is None else memory), _checked(params)
    leeway = default_leeway() if memory is None else 0
    if y is None:
        raise ArgumentError("xgboost needs a target, but y is None.")
    roles = {"x": x, "y": y, "sample_weight": sample_weight, "qid": qid}
    rows = resolve(data, budget, **roles)
    check_data(rows)
    held_out = _held_out(evals, data, rows, roles, budget)
    if early_stopping_rounds and not held_out:
        raise ArgumentError("early_stopping_rounds needs rows to score: evals=[(val, 'val')].")
    rounds = whole_number(num_boost_round, "num_boost_round")
    if client is not None:
        check_client(client, rows)
    model = _load(xgb_model)
    if model is not None:
        rows.require_features(model.num_features())
        params = _inherited(model) | params
    parts = [rows, *(part for part, _ in held_out if part is not None)]
    classes = _settle_classes(params, parts, model, obj is not None, budget, progress)
    max_bin = whole_number(params.setdefault("max_bin", 256), "max_bin", minimum=2)
    asked = int(params.get("nthread", params.get("n_jobs", 0)))
    settings = Settings(
        classes, max_bin, budget, asked if asked > 0 else thread_count(), progress, leeway
    )
    grid = None
    if sketch_rows is not None:

        def foresee(bins: int) -> None:
            shape = Shape(rows.where, len(rows), rows.width(), bins, max_bin, budget, leeway)
            shape.cached_nodes(params, settings.threads if client is None else 1)

        grid = settings.find_grid(rows, sketch_rows, model, foresee)
    job = Job(
        params,
        rows,
        held_out,
        settings,
        grid,
        cache_dir,
        rounds,
        [_KeepClasses(classes), *(callbacks or ())],
        {
            "early_stopping_rounds": early_stopping_rounds,
            "verbose_eval": verbose_eval,
            "xgb_model": model,
            "obj": obj,
            "custom_metric": custom_metric,
            "maximize": maximize,
        },
    )
    booster, history = job.run() if client is None else run_on_cluster(client, job, asked)
    if "nthread" not in params and "n_jobs" not in params:
        booster.set_param({"nthread": 0})  # The model may be used on another machine.
    if evals_result is not None:
        evals_result.update(history)
    return booster


class _KeepClasses(xgb.callback.TrainingCallback):
    """Puts the labels in the model from the start, so that checkpoints have them too."""

    def __init__(self, classes: list[Any] | None) -> None:
        self._classes = classes

    def before_training(self, model: Any) -> Any:
        if self._classes is not None:
            model.set_attr(**{_labels.ATTRIBUTE: json.dumps(self._classes)})
        return model


def _checked(params: Any) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(
            f"The first argument must be a dict of xgboost's parameters, not a "
            f"{type(params).__name__}."
        )
    given = {name: value for name, value in params.items() if value is not None}
    if (
        given.get("tree_method", "hist") not in ("hist", "auto")
        or given.get("booster") == "gblinear"
    ):
        raise ArgumentError(
            "External memory trains trees with tree_method='hist' only. Leave tree_method and "
            "booster out; for a linear model, use fst.sklearn.fit."
        )
    for name in given.keys() & _COUNTS:
        value = given[name]
        whole = isinstance(value, str | float) and str(value).removesuffix(".0").isdecimal()
        given[name] = whole_number(int(float(value)) if whole else value, name, minimum=-1)
    if "n_estimators" in given:
        raise ArgumentError("xgboost.train ignores n_estimators. Pass num_boost_round= instead.")
    return given


def _held_out(
    evals: Any, data: Any, rows: Data, roles: dict[str, Any], memory: int
) -> list[tuple[Data | None, str]]:
    found: list[tuple[Data | None, str]] = []
    for entry in evals if isinstance(evals, list | tuple) else [] if evals is None else [None]:
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], str)):
            raise ArgumentTypeError("evals must be a list of (data, name), as in [(val, 'val')].")
        part = None
        if entry[0] is not data:
            part = resolve_held_out(entry[0], "The data in evals", memory, **roles)
            check_data(part)
            part.require_features(rows.width())
            require_same_kind(rows, part)
        found.append((part, entry[1]))
    return found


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


def _inherited(model: xgb.Booster) -> dict[str, Any]:
    """Return the parameters of a model that decide its labels, its bins and its memory."""
    objective, count = _labels.objective_of(model)
    booster = json.loads(model.save_config())["learner"]["gradient_booster"]
    tree = booster.get("gbtree", booster).get("tree_train_param", {})
    found: dict[str, Any] = {"objective": objective} | ({"num_class": count} if count else {})
    return found | {name: int(tree[name]) for name in ("max_bin", "max_depth") if name in tree}


def _settle_classes(
    params: dict[str, Any],
    parts: Sequence[Data],
    model: xgb.Booster | None,
    custom: bool,
    memory: int,
    progress: bool,
) -> list[Any] | None:
    """Return the label of each code, or None if targets pass unchanged. It sets `num_class`."""
    data, objective = parts[0], str(params.get("objective", ""))
    text, kind = data.has_text_targets, data.empty("y").dtype.kind
    if not text:
        data.require_numbers("y")
    if objective.startswith("rank:") and not all("qid" in part for part in parts):
        raise ArgumentError(f"{objective} needs qid=, the column that gives each row's query.")
    multiclass = objective.startswith("multi:") or int(params.get("num_class", 0)) > 1
    binary = objective.startswith("binary:")
    if not (multiclass or binary):
        if text or not (objective or custom or kind == "f"):
            raise ArgumentError(
                f"{data.where}: {data.name('y')} looks like class labels, which xgboost would "
                "regress. Set params['objective'] to 'multi:softprob' or 'binary:logistic' to "
                "classify, or to 'reg:squarederror' if they are quantities."
            )
        return None
    if multiclass and data.width("y") > 1:
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {data.width('y')} values in a row, but a "
            "multiclass objective takes one label. For several yes-or-no targets, use "
            "'binary:logistic'."
        )
    if model is not None and (classes := _labels.saved_classes(model)) is not None:
        return classes
    if binary and (data.width("y") > 1 or (kind == "f" and _are_probabilities(data, memory))):
        return None
    count = int(params.get("num_class", 0)) or None if multiclass else 2
    classes = _labels.choose_classes(parts, count, memory, progress=progress)
    if multiclass:
        params.setdefault("num_class", max(len(classes), 2))
    return classes


def _are_probabilities(data: Data, memory: int) -> bool:
    targets = gather(data, "y", memory)
    return not ((targets < 0) | (targets > 1)).any()
