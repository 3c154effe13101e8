"""What all the matrices of one training share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size, whole_number
from featurestore._base.memory import machine_memory
from featurestore._base.threads import thread_count
from featurestore._storage.local import PathLike

SKETCH_ROWS = 16_384


def default_threads() -> int:
    """OpenMP's variable has a number for each level of nesting, and xgboost uses the first."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked), thread_count()) if asked.isdecimal() and int(asked) else thread_count()


@dataclass(frozen=True)
class Settings:
    memory: int
    # What histograms may take beyond `memory` before training is refused.
    leeway: int
    progress: bool
    sketch_rows: int | None
    cache_dir: PathLike | None
    # The label of each code. With none, targets pass unchanged.
    classes: list[Any] | None = None
    max_bin: int = 256
    threads: int = 1
    # How many boosters train side by side, each with its own histograms and pages.
    boosters: int = 1
    # Those of the model to go on from. The type "c" marks a feature that holds category codes.
    feature_names: Sequence[str] | None = None
    feature_types: Sequence[str] | None = None

    @property
    def categorical(self) -> list[int]:
        return [feature for feature, kind in enumerate(self.feature_types or ()) if kind == "c"]

    @classmethod
    def of(
        cls,
        memory: Size | None,
        progress: bool,
        sketch_rows: int | None = SKETCH_ROWS,
        cache_dir: PathLike | None = None,
    ) -> Self:
        """Take the options of `train`."""
        if sketch_rows is not None:
            sketch_rows = whole_number(sketch_rows, "sketch_rows", minimum=1)
        # With no budget given, ordinary parameters should work on a few thousand features.
        leeway = int(min(2 << 30, machine_memory() / 4)) if memory is None else 0
        budget = parse_size(DEFAULT_MEMORY if memory is None else memory)
        return cls(budget, leeway, progress, sketch_rows, cache_dir)
