"""One compressed Zarr store for features: explore it, and train sklearn, xgboost and torch on it.

`write` and `writer` make a store, and `open` gives a `Store` to read. The learners are in
`fst.sklearn`, `fst.xgboost`, `fst.torch` and `fst.fastai`.

>>> import featurestore as fst
>>> from sklearn.datasets import load_iris
>>> from sklearn.linear_model import RidgeClassifier
>>> x, y = load_iris(return_X_y=True)
>>> store = fst.write("iris.zarr", {"x": x, "y": y})
>>> train, val = store.split([0.8, 0.2], stratify="y")
>>> model = fst.sklearn.fit(RidgeClassifier(), train)
"""

import importlib as _importlib
import typing as _typing

from featurestore._api import concat, copy, open, write, writer
from featurestore._base.optional import is_installed as _is_installed
from featurestore._changes import (
    add_columns,
    build_index,
    delete,
    drop_columns,
    drop_index,
    rename_columns,
    restore,
    tag,
    untag,
    update,
    update_attrs,
)
from featurestore._column import Column
from featurestore._errors import (
    CorruptStoreError,
    FeatureStoreError,
    SchemaError,
    SourceError,
    StaleStoreError,
    StoreLockedError,
)
from featurestore._format.precision import KeepBits
from featurestore._sources.specs import files, folders, table
from featurestore._store import Store
from featurestore._writer import Writer

__version__ = "0.3.0"

__all__ = [
    "Column",
    "CorruptStoreError",
    "FeatureStoreError",
    "KeepBits",
    "SchemaError",
    "SourceError",
    "StaleStoreError",
    "Store",
    "StoreLockedError",
    "Writer",
    "add_columns",
    "build_index",
    "concat",
    "copy",
    "delete",
    "drop_columns",
    "drop_index",
    "files",
    "folders",
    "open",
    "rename_columns",
    "restore",
    "table",
    "tag",
    "untag",
    "update",
    "update_attrs",
    "write",
    "writer",
]

# Each of these needs a heavy library, which may be missing.
_ADAPTERS = ("fastai", "sklearn", "torch", "xgboost")

if _typing.TYPE_CHECKING:
    from featurestore import fastai as fastai
    from featurestore import sklearn as sklearn
    from featurestore import torch as torch
    from featurestore import xgboost as xgboost
else:

    def __getattr__(name: str) -> object:
        if name in _ADAPTERS:
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        # `help` and completion get each of these, and fst.fastai imports its library at once.
        at_hand = [name for name in _ADAPTERS if name != "fastai" and _is_installed(name)]
        return sorted([*__all__, *at_hand, "__version__"])
