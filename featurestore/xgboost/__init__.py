"""xgboost on stores and dask arrays that are larger than memory.

>>> booster = fst.xgboost.train({"objective": "multi:softprob"}, store)
>>> labels = fst.xgboost.predict(booster, store, labels=True)
"""

import typing as _typing

from featurestore._base.optional import on_first_use as _on_first_use

__all__ = ["cv", "matrix", "predict", "train"]

if _typing.TYPE_CHECKING:
    from featurestore.xgboost._cv import cv
    from featurestore.xgboost._matrix import matrix
    from featurestore.xgboost._predict import predict
    from featurestore.xgboost._train import train
else:
    __getattr__ = _on_first_use(
        __name__, {"cv": "_cv", "matrix": "_matrix", "predict": "_predict", "train": "_train"}
    )
    __dir__ = __all__.copy
