"""The checksum of chunks, shards' trailers, metadata and cache entries."""

from typing import Any

import google_crc32c
import numpy as np


def crc32c(data: Any, start: int = 0) -> int:
    """Return the crc32c of a buffer, continuing from that of the bytes before it."""
    # Before 1.9, google_crc32c takes no memoryview, but it does take a NumPy array.
    value: int = google_crc32c.extend(start, np.frombuffer(data, np.uint8))
    return value
