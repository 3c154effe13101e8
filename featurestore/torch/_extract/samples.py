"""A user's dataset as batches for a model, with each sample once and in order."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate

from featurestore._base.arguments import whole_number
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError, SourceError
from featurestore._store import Store
from featurestore.torch._dataset import Dataset
from featurestore.torch._extract.collate import Collate, Feed
from featurestore.torch._extract.iterables import Worker, each_once
from featurestore.torch._tensors import check_callable

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Samples:
    dataset: Any
    batch_size: int
    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    # It may give each worker its share of an iterable dataset.
    worker_init_fn: Callable[[int], None] | None
    kept: tuple[str, ...]
    # The model's names for the inputs in a tuple.
    parameters: tuple[str, ...]

    @classmethod
    def check(
        cls,
        data: Any,
        batch_size: int | None,
        workers: int | None,
        collate: Any,
        kept: tuple[str, ...],
        parameters: tuple[str, ...],
    ) -> Self:
        check_callable(collate, "collate_fn")
        init = None
        if isinstance(data, DataLoader):
            _check_in_order(data)
            batch_size = data.batch_size if batch_size is None else batch_size
            workers = data.num_workers if workers is None else workers
            collate = collate or (None if data.collate_fn is default_collate else data.collate_fn)
            data, init = data.dataset, data.worker_init_fn
        if isinstance(data, Store):
            names = list(dict.fromkeys(["x", *(n for n in ("y", "id") if n in data), *kept]))
            data = Dataset(data, columns=names, transform=functools.partial(_by_name, names))
        elif isinstance(data, Column):
            data = Dataset(Store(data._view))
        indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if isinstance(data, str | Mapping) or not (indexed or isinstance(data, IterableDataset)):
            raise ArgumentTypeError(
                "extract takes a torch Dataset, a DataLoader, a Store, a tensor, an array or a "
                f"list of samples, not a {type(data).__name__}."
            )
        size = _BATCH_SIZE if batch_size is None else batch_size
        return cls(
            data,
            whole_number(size, "batch_size", minimum=1),
            whole_number(workers or 0, "num_workers"),
            collate,
            init,
            kept,
            parameters,
        )

    @property
    def count(self) -> int | None:
        """None for an iterable dataset, which can only be read from its start."""
        return None if isinstance(self.dataset, IterableDataset) else len(self.dataset)

    def feeds(self, rows: Sequence[int] | None) -> Generator[Feed, None, None]:
        """Yield the batches of these rows or, for None, of an iterable dataset."""
        collate: Any = Collate(self.collate_fn, self.kept, self.parameters)
        init = self.worker_init_fn
        if rows is None and self.num_workers > 1:
            worker = Worker(collate, init)
            with self._loading(None, worker.collate, worker.start) as batches:
                yield from each_once(batches)
            return
        with self._loading(rows, collate, init) as feeds:
            for number, feed in enumerate(feeds):
                if rows is not None:
                    _check_count(feed, rows[number * self.batch_size :][: self.batch_size])
                yield feed

    @contextlib.contextmanager
    def _loading(self, rows: Sequence[int] | None, collate: Any, init: Any) -> Iterator[Any]:
        batches = iter(
            DataLoader(
                self.dataset,
                self.batch_size,
                sampler=rows,
                num_workers=self.num_workers,
                collate_fn=collate,
                worker_init_fn=init,
                # Without a generator of its own, a DataLoader draws from the caller's.
                generator=torch.Generator(),
            )
        )
        try:
            yield batches
        finally:
            # A traceback would keep the iterator, and so its workers, alive.
            getattr(batches, "_shutdown_workers", lambda: None)()


def _check_count(feed: Feed, rows: Sequence[int]) -> None:
    if (count := sum(group.inputs.rows for group in feed.groups)) != len(rows):
        raise SourceError(
            f"The dataset's __getitems__ gave {count} samples for the {len(rows)} rows from "
            f"{rows[0]} on. It must return a list with one sample for each index."
        )


def _by_name(names: list[str], sample: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(names, sample, strict=True))


def _check_in_order(loader: DataLoader[Any]) -> None:
    in_order = isinstance(loader.dataset, IterableDataset) or (
        type(loader.sampler) is SequentialSampler
    )
    if not in_order or loader.batch_size is None:
        raise ArgumentError(
            "extract stores rows in the dataset's order, but this DataLoader shuffles, samples or "
            "batches in a way of its own. Pass loader.dataset, or a Subset of it."
        )
