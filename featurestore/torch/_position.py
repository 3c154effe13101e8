"""The name under which loaders that were pickled by release 0.1 look for their place."""

from featurestore.torch._loader.position import Position

__all__ = ["Position"]
