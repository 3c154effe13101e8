"""The names of a model's features, which it carries so that rows in another order are refused.

They are not kept in `feature_names_in_` or a booster's `feature_names`, since a model that has
those warns of a NumPy array, or refuses it.
"""

import json
from collections.abc import Iterator
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._compute.data import Data, Layout

# An estimator's attributes. A booster has them as JSON, and is saved with them. The categories are
# not parsed from the names, in which any text may stand.
_NAMES, _LAYOUT = "featurestore_features_", "featurestore_columns_"


def record_names(model: Any, data: Data) -> None:
    """Give an estimator or a booster the names of the data's features, and its list of columns."""
    for attribute, value in ((_NAMES, data.feature_names), (_LAYOUT, data.layout)):
        for part in _first_parts(model, fixed=False):
            if is_instance(part, "xgboost", "Booster"):
                part.set_attr(**{attribute: json.dumps(value) if value else None})
            elif value:
                setattr(part, attribute, value)
            else:
                getattr(part, "__dict__", {}).pop(attribute, None)


def require_names(model: Any, data: Data, *, afresh: bool = False) -> None:
    """Refuse data whose features have other names than the model's, or another order.

    For a model that will be fitted `afresh`, only a first step that is frozen counts.
    """
    for part in _kept_parts(model, afresh):
        is_booster = is_instance(part, "xgboost", "Booster")
        names = _recorded(part, _NAMES) or (
            part.feature_names if is_booster else _recorded(part, "feature_names_in_")
        )
        if names is not None:
            data.require_names(list(names), "the model")


def layout_of(model: Any, *, afresh: bool = False) -> Layout | None:
    """Return the list of columns that a model was fitted on, or None if it has yet to be fitted."""
    parts = _kept_parts(model, afresh)
    layouts: list[Layout] = [layout for part in parts if (layout := _recorded(part, _LAYOUT))]
    is_fitted = any(
        is_instance(part, "xgboost", "Booster") or _recorded(part, "n_features_in_")
        for part in parts
    )
    return layouts[-1] if layouts else {} if is_fitted else None


def _recorded(part: Any, attribute: str) -> Any:
    if is_instance(part, "xgboost", "Booster"):
        return json.loads(part.attr(attribute) or "null")
    return getattr(part, "__dict__", {}).get(attribute)


def _kept_parts(model: Any, afresh: bool) -> list[Any]:
    parts = list(_first_parts(model, fixed=True))
    return parts[len(list(_first_parts(model, fixed=False))) if afresh else 0 :]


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
    elif fixed and "estimator" in inner and "best_estimator_" not in inner:
        # A search, a calibration or a selector fits clones, which share what is frozen.
        yield from _kept_parts(model.estimator, afresh=not inner.get("prefit"))
    for part in [each for each in within if each is not None and not isinstance(each, str)][:1]:
        yield from _first_parts(part, fixed=fixed)
