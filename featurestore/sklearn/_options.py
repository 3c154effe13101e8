"""The options of a call to `fit`, checked."""

from dataclasses import dataclass
from typing import Any

from featurestore._base.arguments import whole_number
from featurestore._compute.data import Data
from featurestore._plan.plan import Order


@dataclass(frozen=True)
class Options:
    """`held_out` is what `val=` stands for. `goes_on` is set by `partial_fit`.

    The other fields are named as in `fit`.
    """

    order: Order
    progress: bool = True
    epochs: int | None = None
    batch_size: int | None = None
    classes: Any = None
    sparse: bool = False
    scoring: Any = None
    patience: int | None = None
    held_out: Data | None = None
    goes_on: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(value, name, minimum=1))

    @property
    def memory(self) -> int:
        return self.order.memory
