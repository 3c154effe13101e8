"""Class labels as the codes 0, 1, … that xgboost wants, and back."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost as xgb

from featurestore._base.arguments import listing
from featurestore._base.rows import Array
from featurestore._compute.batches import gather
from featurestore._compute.data import Data
from featurestore._compute.labels import classes_in, require_labelled
from featurestore._errors import ArgumentError, SchemaError
from featurestore.xgboost._settings import Settings

# The booster's attribute that holds the labels, as a JSON list. Saved models keep attributes.
ATTRIBUTE = "featurestore_classes"


def _choose_classes(parts: Sequence[Data], count: int | None, settings: Settings) -> list[Any]:
    """Return the label of each code. `count` is the number of classes, where that is fixed.

    The labels are those of the underlying stores, so that all views agree, unless `count` leaves
    room only for those of the views.
    """
    present = classes_in(parts, settings.memory, progress=settings.progress)
    if count is not None and len(present) > count:
        raise SchemaError(
            f"{parts[0].where}: {parts[0].name('y')} holds {len(present):,} classes "
            f"({listing(present)}), but the parameters allow {count}. Use the objective "
            "'multi:softprob' and leave num_class out."
        )
    labels = present
    wholes = [part.whole() for part in parts]
    # Floats outside the views may be NaN, for rows with no label.
    if parts[0].empty("y").dtype.kind != "f" and len(present) != count:
        if any(len(whole) != len(part) for whole, part in zip(wholes, parts, strict=True)):
            labels = classes_in(wholes, settings.memory, progress=settings.progress)
        if not parts[0].has_text_targets and present[0] >= 0:
            labels = [label for label in labels if label >= 0]
        if count is not None and len(labels) > count:
            labels = present
    if parts[0].has_text_targets or labels[0] < 0 or labels[-1] >= (count or 2 * len(labels) + 8):
        return labels
    if isinstance(labels[0], bool):
        return [False, True]
    # Small whole numbers are their own codes, as they are in xgboost.
    return list(map(type(labels[0]), range(count or int(labels[-1]) + 1)))


def encode(values: Array, classes: Sequence[Any], data: Data) -> Array:
    codes = {label: code for code, label in enumerate(classes)}
    try:
        return np.array([codes[label] for label in values.tolist()], np.float32)
    except KeyError as error:
        require_labelled(data, error.args)
        raise SchemaError(
            f"{data.where}: {data.name('y')} holds {error.args[0]!r}, which is not among the "
            f"model's classes ({listing(classes)}). Leave those rows out with filter."
        ) from None


def saved_classes(booster: xgb.Booster) -> list[Any] | None:
    text = booster.attr(ATTRIBUTE)
    return None if text is None else list(json.loads(text))


def objective_of(booster: xgb.Booster) -> tuple[str, int]:
    """Return a trained model's objective and its `num_class`, which is 0 if it has none."""
    learner = json.loads(booster.save_config())["learner"]
    return learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])


def choose_encoding(
    params: dict[str, Any],
    parts: Sequence[Data],
    model: xgb.Booster | None,
    custom: bool,
    settings: Settings,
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
    if model is not None and (classes := saved_classes(model)) is not None:
        return classes
    if binary and (
        data.width("y") > 1 or (kind == "f" and _are_probabilities(data, settings.memory))
    ):
        return None
    count = int(params.get("num_class", 0)) or None if multiclass else 2
    classes = _choose_classes(parts, count, settings)
    if multiclass:
        params.setdefault("num_class", max(len(classes), 2))
    return classes


def _are_probabilities(data: Data, memory: int) -> bool:
    targets = gather(data, "y", memory)
    return not ((targets < 0) | (targets > 1)).any()
