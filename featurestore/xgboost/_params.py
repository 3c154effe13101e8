"""xgboost's parameters, checked against what external memory can do."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import xgboost as xgb

from featurestore._base.arguments import whole_number
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore.xgboost import _labels
from featurestore.xgboost._errors import plain_errors

# The parameters that are read here too. xgboost takes them as text as well.
_COUNTS = {"max_bin", "max_depth", "max_leaves", "n_jobs", "nthread", "num_class", "num_target"}


def checked(params: Any) -> dict[str, Any]:
    """Return a copy of the parameters, without those that are None."""
    if not isinstance(params, Mapping):
        raise ArgumentTypeError(
            f"The first argument must be a dict of xgboost's parameters, not a "
            f"{type(params).__name__}."
            + " Train an estimator with fst.sklearn.fit."
            * hasattr(params, "fit")
        )
    given = {name: value for name, value in params.items() if value is not None}
    if (
        given.get("tree_method", "hist") not in ("hist", "auto")
        or given.get("booster") == "gblinear"
    ):
        raise ArgumentError(
            "External memory trains trees with tree_method='hist' only. Leave tree_method and "
            "booster out; for a linear model, use LogisticRegression or Ridge in fst.sklearn.fit."
        )
    for name in given.keys() & _COUNTS:
        value = given[name]
        whole = isinstance(value, str | float) and str(value).removesuffix(".0").isdecimal()
        given[name] = whole_number(int(float(value)) if whole else value, name, minimum=-1)
    if "n_estimators" in given:
        raise ArgumentError("xgboost.train ignores n_estimators. Pass num_boost_round= instead.")
    return given


def inherited(model: xgb.Booster) -> dict[str, Any]:
    """Return the parameters of a model that decide its labels, its bins and its memory."""
    objective, count = _labels.objective_of(model)
    booster = json.loads(model.save_config())["learner"]["gradient_booster"]
    tree = booster.get("gbtree", booster).get("tree_train_param", {})
    params: dict[str, Any] = {"objective": objective, "device": _device_of(model)}
    params |= {"num_class": count} if count else {}
    return params | {name: int(tree[name]) for name in ("max_bin", "max_depth") if name in tree}


def check_device(params: Mapping[str, Any], client: Any) -> None:
    """Refuse a GPU that xgboost would use, here or on a worker. With none, it uses the CPU."""
    device = str(params.get("device", "cpu"))
    if device == "cpu":
        return
    used = [_device_used(device)] if client is None else client.run(_device_used, device).values()
    if any(each != "cpu" for each in used):
        raise ArgumentError(
            f"With device={device!r}, xgboost's external memory needs batches that are on the "
            "GPU, and these are in host memory. Set device='cpu', or train on rows that fit in "
            "memory with xgboost's own calls."
        )


def _device_used(device: str) -> str:
    """Ask xgboost, which alone knows whether its build and this machine have such a device."""
    with warnings.catch_warnings(action="ignore"), plain_errors("device"):
        return _device_of(xgb.Booster({"device": device, "num_feature": 1}))


def _device_of(model: xgb.Booster) -> str:
    return str(json.loads(model.save_config())["learner"]["generic_param"]["device"])
