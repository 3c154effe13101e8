"""Feed a store to torch, and fill one from a model."""

from featurestore._base.optional import require as _require

_require("torch", "fst.torch")

from featurestore.torch._dataset import Dataset  # noqa: E402
from featurestore.torch._extract.extract import extract  # noqa: E402
from featurestore.torch._loader.options import loader  # noqa: E402

__all__ = ["Dataset", "extract", "loader"]
