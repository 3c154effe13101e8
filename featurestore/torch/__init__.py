"""Feed a store to torch, and fill one from a model."""

import typing as _typing

from featurestore._base.optional import on_first_use as _on_first_use

__all__ = ["Dataset", "extract", "loader"]

if _typing.TYPE_CHECKING:
    from featurestore.torch._dataset import Dataset
    from featurestore.torch._extract.extract import extract
    from featurestore.torch._loader.options import loader
else:
    __getattr__ = _on_first_use(
        __name__,
        {"Dataset": "_dataset", "extract": "_extract.extract", "loader": "_loader.options"},
    )
    __dir__ = __all__.copy
