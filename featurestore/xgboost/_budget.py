"""What training will take of memory and disk, worked out before it starts."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import DEFAULT_MEMORY, format_size, parse_size
from featurestore._errors import StorageError, TooLargeError
from featurestore._plan.budget import equal_share, page_bytes
from featurestore._read.rows import machine_memory

# A histogram holds two doubles for each bin.
_BIN_BYTES = 16
# Each page of the cache repeats the edges and a count for each bin.
_PAGE_BIN_BYTES = 12
# The copies of each edge: in the grid, the matrices and the tree builder.
_EDGE_BYTES = 48
# The page in use, and those that xgboost reads ahead.
_PAGES_HELD = 4
_BATCH_BYTES = (16 << 20, 256 << 20)
# A suggested budget is a multiple of this.
_STEP = 64 << 20


def default_leeway() -> int:
    """With no budget given, ordinary parameters should work on a few thousand features."""
    return int(min(2 << 30, machine_memory() / 4))


def page_rows(features: int, memory: int, boosters: int) -> int:
    """Return the rows in a batch, which becomes a page. Small pages inflate the cache."""
    size = page_bytes(equal_share(memory, boosters))
    return max(min(max(size, _BATCH_BYTES[0]), _BATCH_BYTES[1]) // (4 * features), 1)


@dataclass(frozen=True)
class Shape:
    """The sizes that decide what one process needs. `bins` is the total over all features."""

    where: str
    rows: int
    features: int
    bins: int
    max_bin: int
    memory: int
    # What histograms may take beyond `memory` before training is refused.
    leeway: int = 0
    sketches_all: bool = False
    has_missing: bool = False
    # How many boosters train side by side, each with its own histograms and pages.
    boosters: int = 1

    def _page_bytes(self, rows: int) -> int:
        # A page holds each value's bin twice: by row and by column.
        by_column = 1 if self.max_bin <= 256 else 2
        value = by_column + (4 if self.has_missing else by_column)
        return rows * (self.features * value + 8) + self.bins * _PAGE_BIN_BYTES

    @property
    def _page_rows(self) -> int:
        return min(page_rows(self.features, self.memory, self.boosters), self.rows)

    @property
    def _limit(self) -> int:
        """A small budget shrinks what is read ahead, but xgboost always gets the default."""
        return max(self.memory, parse_size(DEFAULT_MEMORY))

    def check_disk(self, folder: str, rows: int) -> None:
        """Refuse a cache of this many rows, over all matrices, if it cannot fit."""
        pages = rows / self._page_rows
        needed, free = pages * self._page_bytes(self._page_rows), shutil.disk_usage(folder).free
        if needed > free:
            raise StorageError(
                f"{self.where}: xgboost's cache would take about {format_size(needed)}, but "
                f"{folder} has {format_size(free)} free. Pass cache_dir= on a larger disk, or "
                "reduce the features with fst.sklearn.pca."
            )

    def check_sketch(self) -> None:
        """Refuse to sketch every row where that cannot fit."""
        levels = max(math.log2(self.rows / (8 * self.max_bin)) - 2, 1)
        entries = min(8 * self.max_bin * levels * (levels + 1), 2 * self.rows)
        if self.sketches_all and (needed := 16 * entries * self.features) > self._limit:
            raise TooLargeError(
                f"{self.where}: sketching every row takes about {format_size(needed)}, but memory "
                f"is {format_size(self.memory)}. Raise memory, lower max_bin, or give sketch_rows "
                "a number."
            )

    def cached_nodes(self, params: Mapping[str, Any], threads: int) -> int | None:
        """Return the `max_cached_hist_node` that fits, or None if no cap is needed."""
        tree = _Tree.of(params, self.rows, threads)
        if (needed := self._least(tree)) > self._limit + self.leeway:
            folds = f"{self.boosters} folds, " if self.boosters > 1 else ""
            raise TooLargeError(
                f"{self.where}: xgboost needs about {format_size(needed)} for histograms and "
                f"pages ({folds}{self.features:,} features, max_bin={self.max_bin}, max_depth="
                f"{tree.depth}), but memory is {format_size(self.memory)}. {self._advice(tree)}"
            )
        node = self.bins * _BIN_BYTES * tree.targets * self.boosters
        spare = max(self._limit - needed, 0) // node
        room = tree.widest + spare
        return None if room >= tree.nodes else max(room, 1)

    def _least(self, tree: "_Tree") -> int:
        pages = min(_PAGES_HELD, math.ceil(self.rows / self._page_rows))
        histograms = tree.histograms * tree.targets * self.bins * _BIN_BYTES
        bins = self.bins * _EDGE_BYTES
        return self.boosters * (histograms + bins + pages * self._page_bytes(self._page_rows))

    def _advice(self, tree: "_Tree") -> str:
        # More memory means a larger sample, which may find more bins.
        enough = replace(self, bins=min(self.bins * 5 // 4, self.max_bin * self.features))
        while enough._least(tree) > enough.memory:
            enough = replace(enough, memory=math.ceil(enough._least(tree) / _STEP) * _STEP)
        options = [f"pass memory='{enough.memory >> 20}MB'"]
        for max_bin in (128, 64, 32, 16):
            fewer = replace(self, max_bin=max_bin, bins=min(self.bins, max_bin * self.features))
            if max_bin < self.max_bin and fewer._least(tree) <= self._limit:
                options.append(f"set max_bin={max_bin}")
                break
        for depth in range(min(tree.depth or 16, 16) - 1, 1, -1):
            if self._least(replace(tree, depth=depth)) <= self._limit:
                options.append(f"set max_depth={depth}")
                break
        if len(options) == 1:
            options.append("lower both max_bin and max_depth")
        return f"Either {', or '.join(options)}, or reduce the features first with fst.sklearn.pca."


@dataclass(frozen=True)
class _Tree:
    """A depth of 0 means no limit, as in xgboost."""

    depth: int
    leaves: int
    leafwise: bool
    targets: int
    threads: int

    @classmethod
    def of(cls, params: Mapping[str, Any], rows: int, threads: int) -> "_Tree":
        vector = params.get("multi_strategy") == "multi_output_tree"
        return cls(
            int(params.get("max_depth", 6)),
            min(int(params.get("max_leaves", 0)) or rows, rows),
            params.get("grow_policy") == "lossguide",
            int(params.get("num_class") or params.get("num_target", 1)) if vector else 1,
            threads,
        )

    @property
    def nodes(self) -> int:
        """The nodes that get a histogram: all but those at full depth."""
        return min(2 ** min(self.depth or 62, 62), 2 * self.leaves) - 1

    @property
    def widest(self) -> int:
        """The nodes that are built together. xgboost splits at most 256 at a time."""
        return min(2 if self.leafwise else 512, (self.nodes + 1) // 2)

    @property
    def histograms(self) -> int:
        """The most that are held with no cache: a level, and a buffer for each thread."""
        return self.widest + self.threads
