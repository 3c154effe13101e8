"""A trained booster's splits and categories, read from xgboost's JSON format for models."""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import xgboost as xgb

from featurestore._base.rows import Array
from featurestore._errors import ArgumentError


def thresholds(model: xgb.Booster) -> dict[int, Array]:
    """Return the sorted values at which the trees split each feature."""
    splits = defaultdict(list)
    for tree in _forest(json.loads(model.save_raw("json"))).get("trees", ()):
        nodes = (tree[key] for key in ("left_children", "split_indices", "split_conditions"))
        for child, feature, threshold in zip(*nodes, strict=True):
            if child != -1:
                splits[feature].append(threshold)
    return {feature: np.unique(np.array(values, np.float32)) for feature, values in splits.items()}


def pop_categories(model: xgb.Booster) -> dict[str, Any] | None:
    """Take out the categories of the model's DataFrame, with which it would not train on codes."""
    if "c" not in (model.feature_types or ()):
        return None
    categories: dict[str, Any] = _forest(json.loads(model.save_raw("json"))).get("cats", {})
    for feature, column in enumerate(categories.get("enc", ())):
        # Only texts have offsets.
        if "offsets" not in column and column["values"] != list(range(len(column["values"]))):
            raise ArgumentError(
                f"xgb_model has numbers other than 0, 1, … as the categories of feature {feature}, "
                "so x could hold those or their codes. Train the first model on the codes too: "
                "frame[name].cat.codes.astype('category')."
            )
    if not categories.get("enc"):
        return None
    set_categories(model, {key: [] for key in categories})
    return categories


def set_categories(model: xgb.Booster, categories: dict[str, Any]) -> None:
    saved, config = json.loads(model.save_raw("json")), model.save_config()
    _forest(saved)["cats"] = categories
    model.load_model(bytearray(json.dumps(saved, ensure_ascii=False).encode()))
    model.load_config(config)


def _forest(saved: dict[str, Any]) -> dict[str, Any]:
    booster = saved["learner"]["gradient_booster"]
    forest: dict[str, Any] = booster.get("gbtree", booster)["model"]
    return forest
