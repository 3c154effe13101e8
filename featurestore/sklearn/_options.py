"""The options of a call to `fit`, checked."""

from dataclasses import dataclass
from typing import Any

from featurestore._compute.data import Data
from featurestore._plan.plan import Order


@dataclass(frozen=True)
class Options:
    """`held_out` is what `val=` stands for. The other fields are named as in `fit`."""

    order: Order
    progress: bool = True
    epochs: int = 1
    batch_size: int | None = None
    classes: Any = None
    held_out: Data | None = None
    scoring: Any = None
    patience: int | None = None
    sparse: bool = False

    @property
    def memory(self) -> int:
        return self.order.memory
