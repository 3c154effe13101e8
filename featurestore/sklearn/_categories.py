"""The categories of a list `x` in one fold, while all folds share the same batches."""

import operator
from typing import Any

from sklearn.preprocessing import FunctionTransformer

from featurestore._base.rows import Indices
from featurestore._compute.data import Data
from featurestore._compute.names import layout_of
from featurestore._compute.stacks import as_training_rows
from featurestore.sklearn._context import Context


class Encoding(FunctionTransformer):  # type: ignore[misc]
    """The step that drops the categories which a fold's training rows lack."""


def fold_encoding(estimator: Any, rows: Indices, context: Context) -> tuple[Data, tuple[Any, ...]]:
    """Return the data as a fit on these rows alone would encode it, and the steps that do so.

    They drop the categories that only other rows have. A frozen first step keeps its own.
    """
    if layout_of(estimator, afresh=True) is not None:
        return context.data, ()
    data, kept = as_training_rows(context.data, rows, context.options.memory)
    if kept is None:
        return data, ()
    return data, (Encoding(operator.itemgetter((slice(None), kept))),)
