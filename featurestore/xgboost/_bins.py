"""Bin edges from a sample of the rows.

xgboost's sketch of all rows takes more memory than anything else in training. Here it sketches a
sample, a few features at a time. The edges are kept as a grid with a column for each feature:
a tiny data set that xgboost sketches into exactly those edges, and that can be sent to a worker.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xgboost as xgb

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import sample, scan
from featurestore._compute.data import Data
from featurestore._plan.budget import bin_sample_bytes, booster_read_memory
from featurestore.xgboost._settings import Settings

# The sketch takes about 30 bytes a value, so one call takes about 30 MB.
_SKETCH_VALUES = 1 << 20
_LEAST_SAMPLE_BYTES = 64 << 20
# Beyond any real value. xgboost's outermost edges are twice this, which float32 still holds.
_FAR = 1e30


@dataclass(frozen=True)
class Grid:
    """A column of values for each feature, filled out with NaN, and what the sample showed."""

    values: Array
    max_bin: int
    has_missing: bool

    @property
    def bins(self) -> int:
        return int(np.minimum((~np.isnan(self.values)).sum(0), self.max_bin).sum())

    def reference(self, threads: int) -> xgb.DMatrix:
        """Return a matrix to pass as `ref=`."""
        return _quantiles(self.values, None, self.max_bin, threads)


def _quantiles(values: Array, weights: Array | None, max_bin: int, threads: int) -> xgb.DMatrix:
    # xgboost reads even an array through callbacks from C, where Ctrl-C can abort the process.
    with defer_interrupts():
        return xgb.QuantileDMatrix(values, weight=weights, max_bin=max_bin, nthread=threads)


def find_grid(
    data: Data,
    settings: Settings,
    model: xgb.Booster | None = None,
    foresee: Callable[[Data, int], object] | None = None,
) -> Grid | None:
    """Return the grid, or None if xgboost sketches every row. It keeps the splits of `model`.

    On wide data `foresee` gets an early estimate of the total of bins, so that it can refuse.
    """
    if (rows := settings.sketch_rows) is None:
        return None
    width, max_bin, memory = data.width(), settings.max_bin, settings.memory
    threads, progress = settings.threads, settings.progress
    fitting = max(bin_sample_bytes(memory), _LEAST_SAMPLE_BYTES) // (4 * width)
    chosen = sample(data, min(rows, max(fitting, 2 * max_bin)), np.random.default_rng(0))
    values, weights = _read(chosen.only("x", "sample_weight"), memory, progress)
    kept = {} if model is None else _thresholds(model)

    def sketch(features: Indices) -> Array:
        columns = values.take(features, axis=1)
        with defer_interrupts():  # The matrix's destructor would drop it.
            bounds, cuts = _quantiles(columns, weights, max_bin, threads).get_quantile_cut()
        lows, highs = np.fmin.reduce(columns), np.fmax.reduce(columns)
        if len(chosen) < len(data):
            # A split that sets missing values apart lies at an outermost edge. A row beyond it
            # would be trained on as present, and then be predicted as missing.
            lows, highs = np.fmin(lows, -_FAR), np.fmax(highs, _FAR)
        part = np.full((height, len(features)), np.nan, np.float32)
        for i, feature in enumerate(features.tolist()):
            # The first and last cut only enclose the values.
            edges = cuts[int(bounds[i]) + 1 : int(bounds[i + 1]) - 1]
            column = _column(lows[i], edges, highs[i], kept.get(feature), max_bin)
            part[: len(column), i] = column
        return part

    height = min(max_bin, len(values) + max(map(len, kept.values()), default=0)) + 1
    step = max(_SKETCH_VALUES // len(values), 1)
    if foresee is not None and width > 4 * step:
        trial = sketch(np.random.default_rng(0).choice(width, step, replace=False))
        foresee(data, Grid(trial, max_bin, False).bins * width // step)
    grid = np.empty((height, width), np.float32)
    with progress_bar("Finding bins", width, enabled=progress, unit="features") as advance:
        for start in range(0, width, step):
            features = np.arange(start, min(start + step, width))
            grid[:, features] = sketch(features)
            advance(len(features))
    return Grid(grid, max_bin, bool(np.isnan(values.min())))


def _read(data: Data, memory: int, progress: bool) -> tuple[Array, Array | None]:
    values, weights = np.empty((len(data), data.width()), np.float32), np.ones(len(data))
    done, label = 0, "Sampling" if progress else None
    with (
        scan(data, booster_read_memory(memory), label=label) as batches,
        np.errstate(over="ignore"),
    ):
        for batch in batches:
            part = slice(done, done + len(batch["x"]))
            values[part], weights[part] = batch["x"], batch.get("sample_weight", 1)
            # Bad values are refused later, by the pass that knows their row numbers.
            values[part][np.isinf(values[part])] = np.nan
            done = part.stop
    usable = "sample_weight" in data and np.isfinite(weights).all() and weights.min() >= 0
    return values, weights if usable and weights.any() else None


def _column(low: float, edges: Array, high: float, kept: Array | None, max_bin: int) -> Array:
    """Return the values that make xgboost cut at `edges` and `kept`: those, and the extremes."""
    if np.isnan(low):
        low, edges, high = 0.0, edges[:0], 0.0
    if kept is not None:
        # xgboost runs the old trees on binned rows, which is exact only if they split at edges.
        kept = _spread(kept, max_bin - 1)
        edges = np.union1d(kept, _spread(np.setdiff1d(edges, kept), max_bin - 1 - len(kept)))
        low, high = min(low, np.nextafter(edges[0], -np.inf)), max(high, edges[-1])
    return np.unique(np.concatenate([[low], edges, [high]]))


def _spread(values: Array, most: int) -> Array:
    if len(values) <= most:
        return values
    return values[np.linspace(0, len(values) - 1, most).astype(np.int64)]


def _thresholds(model: xgb.Booster) -> dict[int, Array]:
    booster = json.loads(model.save_raw("json"))["learner"]["gradient_booster"]
    splits = defaultdict(list)
    for tree in booster.get("gbtree", booster)["model"].get("trees", ()):
        nodes = (tree[key] for key in ("left_children", "split_indices", "split_conditions"))
        for child, feature, threshold in zip(*nodes, strict=True):
            if child != -1:
                splits[feature].append(threshold)
    return {feature: np.unique(np.array(values, np.float32)) for feature, values in splits.items()}
