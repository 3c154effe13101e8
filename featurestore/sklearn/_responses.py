"""The outputs of many fitted models, each for its own rows, from one pass."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from featurestore._base.rows import Array, Indices
from featurestore._compute.apply import first_rows, widest_stage
from featurestore._compute.batches import as_dense, through
from featurestore._compute.passes import Batch
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore.sklearn._context import Context

RESPONSES = ("predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples")


class Request(NamedTuple):
    """A method of `model`, on the output of the steps `before` it, for ascending `rows` or all.

    The method "score" gives a row for each batch: its score, and the weight of its rows.
    """

    model: Any
    before: tuple[Any, ...]
    rows: Indices | None
    method: str
    weights: Array | None = None


def respond(requests: Sequence[Request], context: Context, label: str) -> list[Array | Exception]:
    """Return each request's output, or the error that its model raised."""
    data, width = context.data, 1
    if stages := {tuple(map(id, r.before)): r.before for r in requests if r.before}:
        first = first_rows(data, context.options.memory)
        width = max(widest_stage(before, first.copy()) for before in stages.values())
    y = "y" in data and any(request.method == "score" for request in requests)
    outputs = context.passes.sum(functools.partial(_respond, requests), label, width=width, y=y)
    out = []
    while outputs:
        parts = outputs.pop(0)
        errors = [part for part in parts if isinstance(part, Exception)]
        out.append(errors[0] if errors else np.concatenate(parts))
    return out


def _respond(requests: Sequence[Request], batches: Iterator[Batch]) -> list[list[Any]]:
    out: list[list[Any]] = [[] for _ in requests]
    groups = defaultdict(list)
    for request, parts in zip(requests, out, strict=True):
        groups[(id(request.rows), *map(id, request.before))].append((request, parts))
    for batch in batches:
        for group in groups.values():
            rows, before = group[0][0].rows, group[0][0].before
            here = np.arange(len(batch.x)) if rows is None else batch.among(rows)
            x = None
            for request, parts in group:
                if not len(here) or (parts and isinstance(parts[-1], Exception)):
                    continue
                try:
                    x = through(before, batch.x[here]) if x is None else x
                    if request.method == "score":
                        parts.append(_score(request, x, batch, here))
                    else:
                        # A Pipeline with copy=False would change the rows for the next request.
                        given = x.copy() if len(group) > 1 and not before else x
                        parts.append(call(request.model, request.method, given))
                except Exception as error:
                    parts.append(error)
    return out


def _score(request: Request, x: Any, batch: Batch, here: Indices) -> Array:
    options, weight = {}, float(len(here))
    if request.weights is not None:
        options["sample_weight"] = request.weights[batch.positions][here]
        if not (weight := float(options["sample_weight"].sum())):
            return np.zeros((1, 2))
    y = None if batch.y is None else batch.y[here]
    return np.array(
        [[request.model.score(_named(request.model, x), y, **options), weight]], np.float64
    )


def require_method(model: Any, method: str) -> None:
    if not isinstance(method, str) or not callable(getattr(model, method, None)):
        offered = [name for name in (*RESPONSES, "transform") if hasattr(model, name)]
        advice = f"It has: {', '.join(offered)}." if offered else "Pass a fitted estimator first."
        raise ArgumentTypeError(f"This {type(model).__name__} has no method {method!r}. {advice}")


def _named(model: Any, rows: Any) -> Any:
    """Give a DataFrame to a model that was fitted on one, and may choose its columns by name."""
    names = getattr(model, "feature_names_in_", None)
    if names is None or not isinstance(rows, np.ndarray) or rows.shape[1:] != (len(names),):
        return rows
    return pd.DataFrame(rows, columns=names, copy=False)


def call(model: Any, method: str, rows: Array) -> Array:
    """Return a method's output as one dense array."""
    out = getattr(model, method)(_named(model, rows))
    if isinstance(out, list) and np.ndim(out[0]) == 2:
        if len({part.shape for part in out}) > 1:
            raise ArgumentError(
                f"The targets have different numbers of classes, so {method} is not one array. "
                "Call it for each of model.estimators_."
            )
        return np.stack(out, axis=1)
    return as_dense(out)
