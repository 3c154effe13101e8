"""Loading a user's dataset through a DataLoader, with each sample once and in order."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate
from torch.utils.data._utils import worker as torch_worker

from featurestore._base.arguments import listing, names_of, whole_number
from featurestore._base.optional import is_instance
from featurestore._base.rows import Indices
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError, SourceError
from featurestore._store import Store
from featurestore.torch._dataset import Dataset
from featurestore.torch._extract.collate import TARGET_KEYS, Collate, Group
from featurestore.torch._extract.fingerprint import digest
from featurestore.torch._seeds import seeded

# A worker's number and batch. Its first also has a digest, and whether the worker may be sharded.
_Marked: TypeAlias = tuple[int, list[Group], tuple[str, bool] | None]

_BATCH_SIZE = 64
# The options of a DataLoader that it takes only with workers.
_FOR_WORKERS = ("multiprocessing_context", "prefetch_factor", "timeout")
_EMPTY = "The dataset has no samples, so there is nothing to extract."


class Samples:
    def __init__(self, data: Any, size: int | None, workers: int | None, collate: Collate) -> None:
        self._worker_init_fn, self._pins, self._for_workers = None, False, {}
        if isinstance(data, DataLoader):
            _check_in_order(data)
            size = data.batch_size if size is None else size
            workers = data.num_workers if workers is None else workers
            if not collate.collate_fn and data.collate_fn is not default_collate:
                collate = replace(collate, collate_fn=data.collate_fn)
            self._for_workers = {name: getattr(data, name) for name in _FOR_WORKERS}
            self._worker_init_fn, self._pins = data.worker_init_fn, data.pin_memory
            data = data.dataset
        # The stored rows that the samples are, if they are known to be such.
        self.view = data._view if isinstance(data, Store | Column | Dataset) else None
        self.is_store = isinstance(data, Store)
        if isinstance(data, Store):
            names = _used_columns(data.columns, ("y", "id"), collate)
            data = Dataset(data, columns=names, transform=functools.partial(_by_name, names))
        elif is_instance(data, "pandas", "DataFrame"):
            data = _FrameRows(data, collate)
        elif is_instance(data, "pandas", "Series"):
            # Its own index would give the samples by label, and not in their order.
            data = data.reset_index(drop=True)
        elif isinstance(data, Column):
            data = Dataset(Store(data._view))
        indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if isinstance(data, str | Mapping) or not (indexed or isinstance(data, IterableDataset)):
            raise ArgumentTypeError(
                "extract takes a torch Dataset, a DataLoader, a Store, a DataFrame, a tensor, an "
                f"array or a list of samples, not a {type(data).__name__}."
            )
        self.dataset, self.collate = data, collate
        self._size = whole_number(_BATCH_SIZE if size is None else size, "batch_size", minimum=1)
        self.num_workers = whole_number(workers or 0, "num_workers")
        # None for an iterable dataset, which can only be read from its start.
        self.rows = None if isinstance(data, IterableDataset) else range(len(data))
        if self.rows == range(0):
            raise SourceError(_EMPTY)
        # The sample that each of `rows` stands for, if not the one of its own number.
        self.order: Indices | None = None

    def take(self, order: Indices) -> Self:
        taken = copy.copy(self)
        taken.rows, taken.order = range(len(order)), order
        return taken

    def entries(self, name: str) -> Generator[list[Any], None, None]:
        """Yield one entry of each sample, a batch at a time."""
        pick = functools.partial(_entries, self.collate, name)
        return self._loaded(self.rows, self.num_workers, pick, self._worker_init_fn)

    def batches(
        self, rows: Sequence[int] | None, *, in_process: bool = False
    ) -> Generator[list[Group], None, None]:
        """Yield the batches of these rows or, for None, of an iterable dataset."""
        workers = 0 if in_process else self.num_workers
        # Collate keeps state, and each loop starts without any.
        collate: Any = copy.copy(self.collate)
        worker = _Worker(collate, self._worker_init_fn) if rows is None and workers > 1 else None
        collate = worker.collate if worker else collate
        init = worker.start if worker else self._worker_init_fn
        if rows is not None and self.order is not None:
            rows = self.order[np.asarray(rows, np.int64)].tolist()
        groups = None
        with contextlib.closing(self._loaded(rows, workers, collate, init)) as batches:
            for number, groups in enumerate(_deduplicated(batches) if worker else batches):
                if rows is not None:
                    _check_count(groups, rows[number * self._size : (number + 1) * self._size])
                yield groups
        if groups is None and rows is None:
            raise SourceError(_EMPTY)

    def _loaded(
        self,
        rows: Sequence[int] | None,
        workers: int,
        collate: Callable[[list[Any]], Any],
        init: Callable[[int], None] | None,
    ) -> Generator[Any, None, None]:
        loader = DataLoader(
            self.dataset,
            self._size,
            sampler=rows,
            num_workers=workers,
            collate_fn=collate,
            worker_init_fn=init,
            pin_memory=self._pins,
            **self._for_workers if workers else {},
            # Without a generator of its own, a DataLoader draws from the caller's.
            generator=torch.Generator(),
        )
        batches = iter(loader)
        try:
            yield from batches
        finally:
            # A traceback would keep the iterator, and so its workers, alive.
            getattr(batches, "_shutdown_workers", lambda: None)()


def _used_columns(columns: Sequence[str], labels: Sequence[str], collate: Collate) -> list[str]:
    inputs = names_of(collate.x or "x")
    if absent := [name for name in inputs if name not in columns]:
        raise ArgumentError(
            f"The dataset has no column {listing(absent)}. Name the model's input with x=, from "
            f"{listing(columns)}."
        )
    return list(dict.fromkeys([*inputs, *filter(columns.__contains__, labels), *collate.kept]))


class _FrameRows:
    """The rows of a DataFrame as dicts, in their order. A named index counts as a column."""

    def __init__(self, frame: Any, collate: Collate) -> None:
        frame = frame.reset_index([n for n in frame.index.names if n and n not in frame])
        names = _used_columns(list(frame), (*TARGET_KEYS, "id"), collate)
        self.frame = frame[[name for name in names if name in frame]]
        for name in names_of(collate.x or "x"):
            if len(missing := np.flatnonzero(frame[name].isna())):
                raise SourceError(
                    f"Column {name!r} has no value in {len(missing):,} rows, such as row "
                    f"{missing[0]}. Leave them out, as with frame.dropna(subset={name!r})."
                )
        self._columns = {name: column.to_numpy() for name, column in self.frame.items()}

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: values[row] for name, values in self._columns.items()}


def _entries(collate: Collate, name: str, samples: list[Any]) -> list[Any]:
    try:
        return [as_key(collate.entries(sample)[name]) for sample in samples]
    except KeyError:
        raise ArgumentError(
            f"on names {name!r}, but the entries of the samples are "
            f"{listing(collate.entries(samples[0]))}. Have the dataset return dicts that hold it."
        ) from None


def as_key(value: Any) -> Any:
    """Return an entry as the Python value that its column gives."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        is_time = not isinstance(value, torch.Tensor) and value.dtype.kind in "mM"
        return value if is_time else value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_count(groups: list[Group], rows: Sequence[int]) -> None:
    if (count := sum(group.inputs.rows for group in groups)) != len(rows):
        raise SourceError(
            f"The dataset's __getitems__ gave {count} samples for the {len(rows)} rows from "
            f"{rows[0]} on. It must return a list with one sample for each index."
        )


def _by_name(names: list[str], sample: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(names, sample, strict=True))


def _check_in_order(loader: DataLoader[Any]) -> None:
    is_iterable = isinstance(loader.dataset, IterableDataset)
    if not (is_iterable or type(loader.sampler) is SequentialSampler) or loader.batch_size is None:
        raise ArgumentError(
            "extract stores rows in the dataset's order, but this DataLoader shuffles, samples or "
            "batches in a way of its own. Pass loader.dataset, or a Subset of it."
        )


class _WatchedInfo:
    """A proxy for torch's `WorkerInfo`, which notes whether the dataset reads the worker's id."""

    def __init__(self, info: Any) -> None:
        # torch shards a DataPipe before `worker_init_fn` runs.
        self._info, self.id_was_read = info, isinstance(info.dataset, torch.utils.data.IterDataPipe)

    def __getattr__(self, name: str) -> Any:
        self.id_was_read |= name == "id"
        return getattr(self._info, name)


class _Worker:
    """Runs in each worker on an IterableDataset, which yields every sample unless it is sharded."""

    def __init__(self, collate: Collate, init: Callable[[int], None] | None) -> None:
        self._collate, self._init, self._is_first = collate, init, True

    def start(self, number: int) -> None:
        self._number, self._info = number, _WatchedInfo(torch_worker.get_worker_info())
        vars(torch_worker)["_worker_info"] = self._info
        if self._init is not None:
            self._init(number)
        # Workers that read the same samples then make the same first batch, even if augmented.
        self._same_seed = contextlib.ExitStack()
        self._same_seed.enter_context(seeded("first batch"))

    def collate(self, samples: list[Any]) -> _Marked:
        groups, first = self._collate(samples), None
        if self._is_first:
            self._same_seed.close()
            contents = digest([(group.inputs.values, group.columns) for group in groups])
            self._is_first, first = False, (contents, self._info.id_was_read or bool(self._init))
        return self._number, groups, first


def _deduplicated(batches: Iterable[_Marked]) -> Iterator[list[Group]]:
    """Leave out the workers that repeat the first, and refuse any that might."""
    digests, repeating = set[str](), set[int]()
    for worker, groups, first in batches:
        if first is not None:
            contents, may_be_sharded = first
            if digests and (contents in digests) == may_be_sharded:
                raise SourceError(
                    "The workers of this IterableDataset "
                    + ("began with the same samples" if may_be_sharded else "take no share of it")
                    + ", so its rows could be stored more than once. Pass num_workers=1, or have "
                    "it yield only the share of torch.utils.data.get_worker_info().id."
                )
            if contents in digests:
                repeating.add(worker)
            digests.add(contents)
        if worker not in repeating:
            yield groups
