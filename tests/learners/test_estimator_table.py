"""The manual's table of estimators, against what `fit` takes and what it advises."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.utils import all_estimators, get_tags
from xgboost import XGBClassifier, XGBRegressor

import featurestore as fst
from featurestore.sklearn._checks import check_steps
from featurestore.sklearn._estimators import can_fit

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")


def code_in(cell):
    return re.findall("`(.+?)`", cell)


def test_the_table_of_estimators_is_true():
    page = (Path(__file__).parents[2] / "docs/sklearn.md").read_text(encoding="utf-8")
    section = page.partition("## Estimators")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", section, re.MULTILINE)
    kinds = dict(all_estimators(), XGBClassifier=XGBClassifier, XGBRegressor=XGBRegressor)
    working, advised = set(), set()
    for first, second in rows:
        for code in code_in(first):
            if code.startswith("PassiveAggressive") and code not in kinds:
                continue  # scikit-learn 1.10 drops them.
            model = eval(code, kinds | {"model": RidgeClassifier()})
            model = model if isinstance(model, BaseEstimator) else model()
            if not second.startswith("Use "):
                check_steps([model], weighted=False)
                working.add(code)
                continue
            with pytest.raises(fst.FeatureStoreError, match="cannot learn in batches") as refusal:
                fst.sklearn.fit(model, np.eye(4), y=np.arange(4) % 2)
            assert all(name in str(refusal.value) for name in code_in(second)), code
            advised.update(code_in(second))
    assert advised
    assert advised <= working
    for name, kind in kinds.items():
        try:
            get_tags(model := kind())
        except (TypeError, AttributeError):
            continue  # It wraps another.
        assert can_fit(model) == (name in working), name
