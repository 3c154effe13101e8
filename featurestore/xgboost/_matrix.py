"""`matrix`: rows as an external-memory matrix, whose pages live in a temporary folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost as xgb

from featurestore._base.arguments import DEFAULT_MEMORY, Size, whole_number
from featurestore._base.interrupts import check_interrupt, defer_interrupts
from featurestore._base.progress import progress_bar, shared_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import gather, refuse_values, scan
from featurestore._compute.data import POSITION, Block, Data
from featurestore._compute.labels import classes_in
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._plan.budget import booster_read_memory
from featurestore._roles import resolve
from featurestore._storage.local import PathLike
from featurestore.xgboost import _labels
from featurestore.xgboost._bins import find_grid
from featurestore.xgboost._budget import Footprint, page_rows
from featurestore.xgboost._cache import cache_folder, cache_parent
from featurestore.xgboost._internals import ClosableMatrix
from featurestore.xgboost._settings import SKETCH_ROWS, Settings, default_threads


@contextmanager
def matrix(
    data: Any,
    *,
    x: Any = "x",
    y: Any = "y",
    sample_weight: Any = None,
    qid: Any = None,
    max_bin: int | None = None,
    ref: xgb.DMatrix | None = None,
    sketch_rows: int | None = SKETCH_ROWS,
    cache_dir: PathLike | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
) -> Iterator[xgb.DMatrix]:
    """Give an `ExtMemQuantileDMatrix` for xgboost's own API, for the length of a `with` block.

    `memory` covers building it, and not what `xgboost.train` then takes. String labels become
    their places among the sorted labels of the underlying stores.

    Parameters
    ----------
    data, x, y, sample_weight, qid, sketch_rows, cache_dir, progress
        As in `train`.
    max_bin
        256 by default, or that of `ref`. Give the booster the same value.
    ref
        The training matrix, whose bins, categories and label codes any other must share.

    Examples
    --------
    >>> import xgboost
    >>> train, val = store.split([0.8, 0.2])
    >>> with fst.xgboost.matrix(train) as dtrain, fst.xgboost.matrix(val, ref=dtrain) as dval:
    ...     booster = xgboost.train({}, dtrain, evals=[(dval, "val")], verbose_eval=False)
    """
    settings = Settings.of(memory, progress, sketch_rows, cache_dir)
    if ref is not None and not isinstance(ref, xgb.QuantileDMatrix | xgb.ExtMemQuantileDMatrix):
        raise ArgumentTypeError(f"ref must be the training matrix, not a {type(ref).__name__}.")
    roles = {"x": x, "y": y, "sample_weight": sample_weight, "qid": qid}
    layout = None if ref is None else getattr(ref, "layout", {})
    rows = resolve(data, settings.memory, layout=layout, **roles)
    check_data(rows)
    inherited = getattr(ref, "max_bin", None) or 256
    max_bin = inherited if max_bin is None else whole_number(max_bin, "max_bin", minimum=2)
    if ref is not None:
        rows.require_features(ref.num_col())
        rows.require_names(list(getattr(ref, "names", ())), "ref")
        if max_bin != inherited:
            raise ArgumentError(f"max_bin is {max_bin}, but ref has {inherited}. Leave it out.")
    classes = getattr(ref, "classes", None)
    with ExitStack() as stack:
        with shared_bar():
            if classes is None and "y" in rows and rows.has_text_targets:
                classes = classes_in([rows.whole()], settings.memory, progress=progress)
            threads = default_threads()
            settings = replace(settings, classes=classes, max_bin=max_bin, threads=threads)
            grid = find_grid(rows, settings) if ref is None else None
            footprint = Footprint.of(rows, settings, grid)
            if ref is None:
                footprint.check_sketch()
            footprint.check_disk(cache_parent(cache_dir), len(rows))
            bins = grid.reference(threads) if grid else ref
            built = stack.enter_context(build(rows, settings, bins))
        yield built


def check_data(data: Data) -> None:
    data.require_rows("train or evaluate on")
    data.require_numbers("x")
    if "qid" in data and "sample_weight" in data:
        raise ArgumentError("xgboost weighs whole queries, so sample_weight cannot go with qid.")
    if "y" in data and data.has_text_targets and data.width("y") > 1:
        raise SchemaError(f"{data.where}: {data.name('y')} must hold one string in each row.")


@contextmanager
def build(data: Data, settings: Settings, ref: xgb.DMatrix | None) -> Iterator[xgb.DMatrix]:
    """Give the matrix of the data, with its pages in a new folder under `cache_dir`."""
    groups = query_sizes(data, settings.memory) if "qid" in data else None
    built = ClosableMatrix.__new__(ClosableMatrix)
    stack = ExitStack()
    try:
        # xgboost asks for batches through callbacks from C, which cannot pass Ctrl-C on.
        with defer_interrupts():
            folder = stack.enter_context(cache_folder(cache_parent(settings.cache_dir)))
            # xgboost must let go of its files before they are removed.
            stack.callback(built.close)
            with _Batches(data, settings, folder).feeding(3 if ref is None else 2) as batches:
                built.__init__(  # type: ignore[misc]
                    batches,
                    max_bin=settings.max_bin,
                    ref=ref,
                    nthread=settings.threads,
                    enable_categorical=True,
                )
        built.classes, built.names, built.layout = settings.classes, data.feature_names, data.layout
        if groups is not None:
            # Set for the whole matrix, as a query that straddled two batches would become two.
            built.set_group(groups)
        yield built
    finally:
        with defer_interrupts():
            stack.close()


def query_sizes(data: Data, memory: int) -> Array:
    queries = gather(data, "qid", memory)
    starts = np.flatnonzero(np.append(True, queries[1:] != queries[:-1]))
    if len(np.unique(queries[starts])) < len(starts):
        raise SchemaError(
            f"{data.where}: the rows of each query in {data.name('qid')} must lie together. Sort "
            "them with store.take(np.argsort(store[qid][:], kind='stable'))."
        )
    return np.diff(starts, append=len(queries))


class _Batches(xgb.DataIter):
    """Gives xgboost the same batches in each of its passes, in memory that is never reused."""

    def __init__(self, data: Data, settings: Settings, folder: str) -> None:
        super().__init__(cache_prefix=os.path.join(folder, "cache"), on_host=False)
        self._data, self._settings = data.only("x", "y", "sample_weight"), settings
        self._pass = ExitStack()
        self._batches: Iterator[Block] | None = None
        self._done = self._checked = 0
        self._advance: Callable[[int], object] = lambda count: None
        self._error: BaseException | None = None

    @contextmanager
    def feeding(self, passes: int) -> Iterator["_Batches"]:
        """Raise what went wrong during the passes, which xgboost would take for the data's end."""
        with ExitStack() as stack:
            stack.callback(self.reset)
            self._advance = stack.enter_context(
                progress_bar("Binning", passes * len(self._data), enabled=self._settings.progress)
            )
            try:
                yield self
            except xgb.core.XGBoostError:
                if self._error is None:
                    raise
            if self._error is not None:
                raise self._error

    def reset(self) -> None:
        self._pass.close()
        self._batches, self._done = None, 0

    def next(self, input_data: Callable[..., None]) -> bool:
        try:
            check_interrupt()
            return self._error is None and self._feed(input_data)
        except BaseException as error:
            # Raised from here, it would make xgboost lose the matrix's handle, and its threads.
            self._error = error
            return False

    def _feed(self, input_data: Callable[..., None]) -> bool:
        data, memory = self._data, self._settings.memory
        if self._batches is None:
            size = page_rows(data.width(), self._settings)
            self._batches = self._pass.enter_context(
                scan(data, booster_read_memory(memory), size=size)
            )
        if (batch := next(self._batches, None)) is None:
            return False
        if self._settings.classes is not None and "y" in batch:
            batch["y"] = _labels.encode(batch["y"], self._settings.classes, data)
        del batch[POSITION]
        with np.errstate(over="ignore"):
            values = {role: np.ascontiguousarray(rows, np.float32) for role, rows in batch.items()}
        count = len(values["x"])
        if self._done >= self._checked:
            for role, rows in values.items():
                bad = np.isinf(rows) if role == "x" else ~np.isfinite(rows)
                if role == "sample_weight":
                    bad |= rows < 0
                refuse_values(data, role, self._done, batch[role], bad)
            self._checked += count
        input_data(
            data=values["x"],
            label=values.get("y"),
            weight=values.get("sample_weight"),
            feature_names=self._settings.feature_names,
            feature_types=self._settings.feature_types,
        )
        self._done += count
        self._advance(count)
        return True
