"""The names of a model's features, which it carries so that rows in another order are refused.

They are not kept in `feature_names_in_` or a booster's `feature_names`, since a model that has
those warns of a NumPy array, or refuses it.
"""

import json
from collections.abc import Iterator
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._compute.data import Data

# An estimator's attribute, with a list. A booster's has it as JSON, and is saved with the model.
_ATTRIBUTE = "featurestore_features_"


def record_names(model: Any, data: Data) -> None:
    """Give an estimator or a booster, once it is fitted, the names of the data's features."""
    names = data.feature_names
    for part in _first_parts(model, fixed=False):
        if is_instance(part, "xgboost", "Booster"):
            part.set_attr(**{_ATTRIBUTE: json.dumps(names) if names else None})
        elif names:
            setattr(part, _ATTRIBUTE, list(names))
        else:
            getattr(part, "__dict__", {}).pop(_ATTRIBUTE, None)


def require_names(model: Any, data: Data, *, afresh: bool = False) -> None:
    """Refuse data whose features have other names than the model's, or another order.

    For a model that will be fitted `afresh`, only a first step that is frozen counts.
    """
    parts = list(_first_parts(model, fixed=True))
    for part in parts[len(list(_first_parts(model, fixed=False))) if afresh else 0 :]:
        if is_instance(part, "xgboost", "Booster"):
            names = json.loads(part.attr(_ATTRIBUTE) or "null") or part.feature_names
        else:
            attributes = getattr(part, "__dict__", {})
            names = attributes.get(_ATTRIBUTE, attributes.get("feature_names_in_"))
        if names is not None:
            data.require_names(list(names), "the model")


def _first_parts(model: Any, *, fixed: bool) -> Iterator[Any]:
    """Yield a model, and those within it that get its rows as they are.

    Those that a fit leaves as they are come last, and only if `fixed` is set.
    """
    if is_instance(model, "sklearn.frozen", "FrozenEstimator"):
        yield from _first_parts(model.estimator, fixed=True) if fixed else ()
        return
    yield model
    inner = getattr(model, "__dict__", {})
    within = [inner.get("best_estimator_"), inner.get("booster")]
    if is_instance(model, "sklearn.pipeline", "Pipeline"):
        within = [step for _, step in model.steps]
    elif is_instance(model, "xgboost", "XGBModel"):
        within = [model.get_booster()] if model.__sklearn_is_fitted__() else []
    elif is_instance(inner.get("estimator"), "sklearn.frozen", "FrozenEstimator"):
        within = [model.estimator]
    for part in [each for each in within if each is not None and not isinstance(each, str)][:1]:
        yield from _first_parts(part, fixed=fixed)
