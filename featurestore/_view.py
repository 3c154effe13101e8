"""The name under which Stores that were pickled by release 0.1 look for their view."""

from featurestore._plan.view import View

__all__ = ["View"]
