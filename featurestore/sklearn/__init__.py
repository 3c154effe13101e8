"""scikit-learn on stores and dask arrays that are larger than memory.

>>> from sklearn.linear_model import RidgeClassifier
>>> train, val = store.split([0.8, 0.2])
>>> model = fst.sklearn.fit(RidgeClassifier(), train)
>>> accuracy = fst.sklearn.score(model, val)
"""

import typing as _typing

from featurestore._base.optional import on_first_use as _on_first_use

__all__ = [
    "cross_val_predict",
    "cross_validate",
    "fit",
    "partial_fit",
    "pca",
    "predict",
    "probe",
    "score",
    "transform",
]

if _typing.TYPE_CHECKING:
    from featurestore.sklearn._fit import fit, partial_fit
    from featurestore.sklearn._model_selection.validation import cross_val_predict, cross_validate
    from featurestore.sklearn._pca import pca
    from featurestore.sklearn._predict import predict, score, transform
    from featurestore.sklearn._probe import probe
else:
    __getattr__ = _on_first_use(
        __name__,
        {
            "fit": "_fit",
            "partial_fit": "_fit",
            "cross_val_predict": "_model_selection.validation",
            "cross_validate": "_model_selection.validation",
            "pca": "_pca",
            "predict": "_predict",
            "score": "_predict",
            "transform": "_predict",
            "probe": "_probe",
        },
    )
    __dir__ = __all__.copy
