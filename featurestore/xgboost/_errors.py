"""xgboost's errors, as ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import xgboost as xgb

from featurestore._errors import FeatureStoreError


class TrainingError(FeatureStoreError, xgb.core.XGBoostError):
    """xgboost refused a parameter or a value, or failed."""


@contextmanager
def plain_errors(where: str) -> Iterator[None]:
    """Raise xgboost's reason, without the time, source line and C++ stack that come with it."""
    try:
        yield
    except xgb.core.XGBoostError as error:
        reason = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("Stack trace:")[0]).strip()
        raise TrainingError(f"{where}: xgboost failed: {reason}") from error
