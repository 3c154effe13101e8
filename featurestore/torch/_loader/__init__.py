"""The loader: epochs of tensors, shared among ranks and workers, and resumable at any batch.

What release 0.1 pickled looks here for each of these names.
"""

from featurestore.torch._loader.options import loader
from featurestore.torch._loader.passes import Loader, _Progress
from featurestore.torch._loader.passes import Settings as _Settings

__all__ = ["Loader", "_Progress", "_Settings", "loader"]
