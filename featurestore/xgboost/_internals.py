"""All that is used of xgboost beyond its public API. Check it against each new release."""

from collections.abc import Sequence
from typing import Any

import xgboost as xgb
from xgboost.training import CVPack, _PackedBooster

from featurestore._compute.data import Layout
from featurestore._errors import ArgumentError


def set_booster(estimator: xgb.XGBModel, booster: xgb.Booster) -> None:
    """The public `load_model` would overwrite parameters, so that no later fit started afresh."""
    estimator._Booster = booster


def packed_boosters(params: dict[str, Any], folds: list[tuple[xgb.DMatrix, xgb.DMatrix]]) -> Any:
    """Return the model that callbacks expect in `xgboost.cv`, for training and test matrices."""
    return _PackedBooster([CVPack(train, test, params) for train, test in folds])


class ClosableMatrix(xgb.ExtMemQuantileDMatrix):
    """xgboost itself lets go of a matrix's files only when the last reference goes."""

    # The label of each code.
    classes: list[Any] | None = None
    # Not `feature_names`, with which a booster would refuse NumPy arrays.
    names: Sequence[str] = ()
    layout: Layout

    def close(self) -> None:
        self.__del__()

    def __getattr__(self, name: str) -> Any:
        if name == "handle":
            raise _ClosedError("This matrix's cache is gone. Use it inside its `with` block.")
        raise AttributeError(name)


class _ClosedError(ArgumentError, AttributeError):
    """An AttributeError too, since xgboost's destructor asks `hasattr`."""
