"""Page-locked batches."""

import copy
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor


def pinned(batch: Any) -> Any:
    """Unlike a DataLoader's pinning, this keeps tuples, and passes tensors that are on a GPU."""
    if isinstance(batch, Tensor):
        return batch.pin_memory() if batch.is_cpu else batch
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: pinned(value) for key, value in batch.items()})
    elif isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(map(pinned, batch))
    return batch
