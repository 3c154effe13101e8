"""The name under which loaders that were pickled by release 0.1 look for their cursor."""

from featurestore.torch._loader.cursor import Cursor as Position

__all__ = ["Position"]
