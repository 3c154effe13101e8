"""scikit-learn on stores and dask arrays that are larger than memory.

>>> model = fst.sklearn.fit(SGDClassifier(), train, epochs=3)  # doctest: +SKIP
>>> fst.sklearn.score(model, val)  # doctest: +SKIP
"""

from featurestore.sklearn._fit import fit
from featurestore.sklearn._pca import pca
from featurestore.sklearn._predict import predict, score, transform

__all__ = ["fit", "pca", "predict", "score", "transform"]
