"""The name under which loaders that were pickled by release 0.1 look for their reader."""

from featurestore.torch._loader.reader import Reader

__all__ = ["Reader"]
