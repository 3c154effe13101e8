"""Bin edges, from a sample of the rows and a survey of what it missed.

xgboost's sketch of all rows takes more memory than anything else in training. Here it sketches the
sample and the survey, a few features at a time. The edges are kept as a grid with a column for each
feature: a tiny data set that xgboost sketches into those edges, and that can be sent to a worker.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost as xgb

from featurestore._base.interrupts import defer_interrupts
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Indices
from featurestore._compute.batches import collect, gather, sample, scan
from featurestore._compute.data import Data
from featurestore._plan.budget import bin_sample_bytes, booster_read_memory
from featurestore.xgboost._saved import thresholds
from featurestore.xgboost._settings import Settings
from featurestore.xgboost._survey import Survey, as_float32

# The sketch takes about 30 bytes a value, so one call takes about 30 MB.
_SKETCH_VALUES = 1 << 20
_LEAST_SAMPLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Grid:
    """A column of values for each feature, filled out with NaN."""

    values: Array
    settings: Settings
    has_missing: bool

    @property
    def bins(self) -> int:
        counts = np.minimum((~np.isnan(self.values)).sum(0), self.settings.max_bin)
        # xgboost gives a bin to every category up to the greatest.
        categorical = self.settings.categorical
        counts[categorical] = np.fmax.reduce(self.values[:, categorical]) + 1
        return int(counts.sum())

    def reference(self, threads: int) -> xgb.DMatrix:
        """Return a matrix to pass as `ref=`."""
        types = {"feature_types": self.settings.feature_types, "enable_categorical": True}
        return _quantiles(self.values, self.settings.max_bin, threads, **types)


def _quantiles(values: Array, max_bin: int, threads: int, **options: Any) -> xgb.DMatrix:
    # xgboost reads even an array through callbacks from C, where Ctrl-C can abort the process.
    with defer_interrupts():
        return xgb.QuantileDMatrix(values, max_bin=max_bin, nthread=threads, **options)


def find_grid(
    data: Data,
    settings: Settings,
    model: xgb.Booster | None = None,
    foresee: Callable[[Data, int], object] | None = None,
    *,
    on_cluster: bool = False,
) -> Grid | None:
    """Return the grid, or None if xgboost sketches every row. It keeps the splits of `model`.

    On wide data `foresee` gets an early estimate of the total of bins, so that it can refuse.
    """
    if (rows := settings.sketch_rows) is None:
        return None
    width, max_bin, memory = data.width(), settings.max_bin, booster_read_memory(settings.memory)
    threads, progress = settings.threads, settings.progress
    fitting = max(bin_sample_bytes(settings.memory), _LEAST_SAMPLE_BYTES) // (4 * width)
    chosen, weights = _sample(data, min(rows, max(fitting, 2 * max_bin)), memory)
    with scan(chosen.only("x"), memory, label="Sampling" if progress else None) as batches:
        values = collect((as_float32(batch["x"]) for batch in batches), len(chosen))
    survey = None
    if len(chosen) < len(data):
        survey = Survey.of_sample(values, min(max_bin, len(data)) + 1)
        survey.complete(data, memory, "Surveying" if progress else None, on_cluster=on_cluster)
    kept = {} if model is None else thresholds(model)
    categorical = set(settings.categorical)

    def sketch(features: Indices) -> Array:
        columns, weight = values.take(features, axis=1), weights
        if survey is not None:
            columns = np.concatenate([columns, survey.rows(features)])
            if weights is not None:
                weight = np.append(weights, np.ones(len(columns) - len(weights)))
        with defer_interrupts():  # The matrix's destructor would drop it.
            bounds, cuts = _quantiles(columns, max_bin, threads, weight=weight).get_quantile_cut()
        lows, highs = np.fmin.reduce(columns), np.fmax.reduce(columns)
        part = np.full((height, len(features)), np.nan, np.float32)
        for i, feature in enumerate(features.tolist()):
            # The first and last cut only enclose the values.
            edges = cuts[int(bounds[i]) + 1 : int(bounds[i + 1]) - 1]
            splits = None if feature in categorical else kept.get(feature)
            column = _column(lows[i], edges, highs[i], splits, max_bin)
            part[: len(column), i] = column
        return part

    height = min(max_bin, len(data) + max(map(len, kept.values()), default=0)) + 1
    step = max(_SKETCH_VALUES // (len(values) + (0 if survey is None else height)), 1)
    if foresee is not None and width > 4 * step:
        trial = sketch(np.random.default_rng(0).choice(width, step, replace=False))
        foresee(data, int(np.minimum((~np.isnan(trial)).sum(0), max_bin).sum()) * width // step)
    grid = np.empty((height, width), np.float32)
    with progress_bar("Finding bins", width, enabled=progress, unit="features") as advance:
        for start in range(0, width, step):
            features = np.arange(start, min(start + step, width))
            grid[:, features] = sketch(features)
            advance(len(features))
    has_missing = np.isnan(values.min()) if survey is None else survey.has_missing
    return Grid(grid, settings, bool(has_missing))


def _sample(data: Data, count: int, memory: int) -> tuple[Data, Array | None]:
    """Return at most `count` rows and their weights. A heavy row is more likely to be drawn."""
    generator = np.random.default_rng(0)
    weights = gather(data, "sample_weight", memory) if "sample_weight" in data else None
    # Bad weights are refused later, by the pass that knows their row numbers.
    if weights is None or not (np.isfinite(weights).all() and weights.min() >= 0 < weights.max()):
        return sample(data, count, generator), None
    if len(data) <= count:
        return data, weights.astype(np.float32)
    totals = weights.cumsum(dtype=np.float64)
    marks = (np.arange(count) + generator.random(count)) / count * totals[-1]
    rows, draws = np.unique(totals.searchsorted(marks), return_counts=True)
    return data.take(rows), draws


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
