"""scikit-learn on stores and dask arrays that are larger than memory.

>>> from sklearn.linear_model import RidgeClassifier
>>> train, val = store.split([0.8, 0.2])
>>> model = fst.sklearn.fit(RidgeClassifier(), train)
>>> accuracy = fst.sklearn.score(model, val)
"""

from featurestore.sklearn._fit import fit, partial_fit
from featurestore.sklearn._model_selection.validation import cross_val_predict, cross_validate
from featurestore.sklearn._pca import pca
from featurestore.sklearn._predict import predict, score, transform
from featurestore.sklearn._probe import probe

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
