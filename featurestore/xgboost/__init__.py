"""xgboost on stores and dask arrays that are larger than memory.

>>> booster = fst.xgboost.train({"objective": "multi:softprob"}, store)
>>> labels = fst.xgboost.predict(booster, store, labels=True)
"""

from featurestore._base.optional import require as _require

_require("xgboost", "fst.xgboost")

from featurestore.xgboost._cv import cv  # noqa: E402
from featurestore.xgboost._matrix import matrix  # noqa: E402
from featurestore.xgboost._predict import predict  # noqa: E402
from featurestore.xgboost._train import train  # noqa: E402

__all__ = ["cv", "matrix", "predict", "train"]
