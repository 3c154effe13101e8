"""The name under which Stores that were pickled by release 0.1 look for their row sets."""

from featurestore._plan.rowset import Bitmap, Listed, Range

__all__ = ["Bitmap", "Listed", "Range"]
