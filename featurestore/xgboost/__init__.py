"""xgboost on stores and dask arrays that are larger than memory.

>>> booster = fst.xgboost.train({"objective": "multi:softprob"}, train)  # doctest: +SKIP
>>> fst.xgboost.predict(booster, val, labels=True)  # doctest: +SKIP
"""

from featurestore._base.optional import require as _require

_require("xgboost", "fst.xgboost")

from featurestore.xgboost._matrix import matrix  # noqa: E402
from featurestore.xgboost._predict import predict  # noqa: E402
from featurestore.xgboost._train import train  # noqa: E402

__all__ = ["matrix", "predict", "train"]
