"""The loader: epochs of tensors, shared among ranks and workers, and resumable at any batch."""

# Loaders that were pickled by release 0.1 look for these names here.
from featurestore.torch._loader.loader import Loader, _Progress, _Settings

__all__ = ["Loader", "_Progress", "_Settings"]
