"""What training will take of memory and disk, worked out before it starts."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from featurestore._base.arguments import DEFAULT_MEMORY, format_size, parse_size
from featurestore._compute.data import Data
from featurestore._errors import StorageError, TooLargeError
from featurestore._plan.budget import equal_share, page_bytes
from featurestore.xgboost._bins import Grid
from featurestore.xgboost._settings import Settings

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


def page_rows(features: int, settings: Settings) -> int:
    """Return the rows in a batch, which becomes a page. Small pages inflate the cache."""
    size = page_bytes(equal_share(settings.memory, settings.boosters))
    return max(min(max(size, _BATCH_BYTES[0]), _BATCH_BYTES[1]) // (4 * features), 1)


@dataclass(frozen=True)
class Footprint:
    """What one process needs for a booster's rows. `bins` is the total over all features."""

    data: Data
    settings: Settings
    bins: int
    has_missing: bool = False

    @classmethod
    def of(cls, data: Data, settings: Settings, grid: Grid | None) -> "Footprint":
        if grid is None:
            return cls(data, settings, data.width() * min(settings.max_bin, len(data)))
        return cls(data, settings, grid.bins, grid.has_missing)

    def _page_bytes(self, rows: int) -> int:
        # A page holds each value's bin twice: by row and by column.
        by_column = 1 if self.settings.max_bin <= 256 else 2
        value = by_column + (4 if self.has_missing else by_column)
        return rows * (self.data.width() * value + 8) + self.bins * _PAGE_BIN_BYTES

    @property
    def _page_rows(self) -> int:
        return min(page_rows(self.data.width(), self.settings), len(self.data))

    @property
    def _limit(self) -> int:
        """A small budget shrinks what is read ahead, but xgboost always gets the default."""
        return max(self.settings.memory, parse_size(DEFAULT_MEMORY))

    def check_disk(self, folder: str, rows: int) -> None:
        """Refuse a cache of this many rows, over all matrices, if it cannot fit."""
        pages = rows / self._page_rows
        needed, free = pages * self._page_bytes(self._page_rows), shutil.disk_usage(folder).free
        if needed > free:
            raise StorageError(
                f"{self.data.where}: xgboost's cache would take about {format_size(needed)}, but "
                f"{folder} has {format_size(free)} free. Pass cache_dir= on a larger disk, or "
                "reduce the features with fst.sklearn.pca."
            )

    def check_sketch(self) -> None:
        """Refuse to sketch every row where that cannot fit."""
        rows, entries_a_level = len(self.data), 8 * self.settings.max_bin
        levels = max(math.log2(rows / entries_a_level) - 2, 1)
        entries = min(entries_a_level * levels * (levels + 1), 2 * rows)
        needed = 16 * entries * self.data.width()
        if self.settings.sketch_rows is None and needed > self._limit:
            raise TooLargeError(
                f"{self.data.where}: sketching every row takes about {format_size(needed)}, but "
                f"memory is {format_size(self.settings.memory)}. Raise memory, lower max_bin, or "
                "give sketch_rows a number."
            )

    def cached_nodes(self, params: Mapping[str, Any], threads: int) -> int | None:
        """Return the `max_cached_hist_node` that fits, or None if no cap is needed."""
        settings, tree = self.settings, _Tree.of(params, len(self.data), threads)
        if (needed := self._least(tree)) > self._limit + settings.leeway:
            folds = f"{settings.boosters} folds, " if settings.boosters > 1 else ""
            raise TooLargeError(
                f"{self.data.where}: xgboost needs about {format_size(needed)} for histograms "
                f"and pages ({folds}{self.data.width():,} features, max_bin={settings.max_bin}, "
                f"max_depth={tree.depth}), but memory is {format_size(settings.memory)}. "
                + self._advice(tree)
            )
        node = self.bins * _BIN_BYTES * tree.targets * settings.boosters
        spare = max(self._limit - needed, 0) // node
        room = tree.widest + spare
        return None if room >= tree.nodes else max(room, 1)

    def _least(self, tree: "_Tree") -> int:
        pages = min(_PAGES_HELD, math.ceil(len(self.data) / self._page_rows))
        histograms = tree.histograms * tree.targets * self.bins * _BIN_BYTES
        bins = self.bins * _EDGE_BYTES
        return self.settings.boosters * (
            histograms + bins + pages * self._page_bytes(self._page_rows)
        )

    def _with(self, bins: int, **settings: Any) -> "Footprint":
        changed = replace(self.settings, **settings)
        return replace(self, settings=changed, bins=min(bins, changed.max_bin * self.data.width()))

    def _advice(self, tree: "_Tree") -> str:
        # More memory means a larger sample, which may find more bins.
        memory, bins = self.settings.memory, self.bins * 5 // 4
        while (needed := self._with(bins, memory=memory)._least(tree)) > memory:
            memory = math.ceil(needed / _STEP) * _STEP
        options = [f"pass memory='{memory >> 20}MB'"]
        for max_bin in (n for n in (128, 64, 32, 16) if n < self.settings.max_bin):
            if self._with(self.bins, max_bin=max_bin)._least(tree) <= self._limit:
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
