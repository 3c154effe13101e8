"""A user's dataset as batches for a model: inputs, and the columns to store beside its output."""

import functools
import itertools
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate

from featurestore._base.arguments import whole_number
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError, SourceError
from featurestore._store import Store
from featurestore.torch._dataset import Dataset
from featurestore.torch._tensors import check_callable

_TARGET_KEYS = ("y", "label", "labels", "target", "targets")
_BATCH_SIZE = 64


class Feed(NamedTuple):
    """One batch. Each of `runs` is the inputs of one forward pass, and their number of rows."""

    runs: list[tuple[Any, int]]
    columns: dict[str, Any]


@dataclass(frozen=True)
class Samples:
    dataset: Any
    batch_size: int
    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    # It may give each worker its share of an iterable dataset.
    worker_init_fn: Callable[[int], None] | None

    @classmethod
    def check(cls, data: Any, batch_size: int | None, workers: int | None, collate: Any) -> Self:
        check_callable(collate, "collate_fn")
        init = None
        if isinstance(data, DataLoader):
            _check_in_order(data)
            batch_size = data.batch_size if batch_size is None else batch_size
            workers = data.num_workers if workers is None else workers
            collate = collate or (None if data.collate_fn is default_collate else data.collate_fn)
            data, init = data.dataset, data.worker_init_fn
        if isinstance(data, Store):
            names = ["x", *(name for name in ("y", "id") if name in data)]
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
        )

    @property
    def count(self) -> int | None:
        """None for an iterable dataset, which can only be read from its start."""
        return None if isinstance(self.dataset, IterableDataset) else len(self.dataset)

    def feeds(self, start: int, stop: int | None) -> Generator[Feed, None, None]:
        batches = iter(
            DataLoader(
                self.dataset,
                self.batch_size,
                sampler=None if stop is None else range(start, stop),
                num_workers=self.num_workers,
                collate_fn=_Collate(self.collate_fn),
                worker_init_fn=self.worker_init_fn,
                # Without a generator of its own, a DataLoader draws from the caller's.
                generator=torch.Generator(),
            )
        )
        try:
            yield from batches
        finally:
            # A traceback would keep the iterator, and so its workers, alive.
            getattr(batches, "_shutdown_workers", lambda: None)()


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


@dataclass(frozen=True)
class _Collate:
    given: Callable[[Any], Any] | None

    def __call__(self, samples: list[Any]) -> Feed:
        if self.given is not None:
            inputs, columns = _separate(self.given(samples))
            return Feed([(inputs, len(samples))], columns)
        inputs, extras = zip(*map(_separate, samples), strict=True)
        # Padding would change a model's output, so only neighbours of equal shape go together.
        groups = (list(run) for _, run in itertools.groupby(map(_as_tensors, inputs), _shapes))
        runs = [(default_collate(group), len(group)) for group in groups]
        return Feed(runs, {name: [_plain(extra[name]) for extra in extras] for name in extras[0]})


def _is_numbers(item: Any) -> bool:
    """Whether this is a list of numbers, such as token ids, and not a list of a sample's parts."""
    while isinstance(item, list) and item and all(isinstance(part, list) for part in item):
        item = item[0]
    return isinstance(item, list) and all(isinstance(part, int | float) for part in item)


def _separate(item: Any) -> tuple[Any, dict[str, Any]]:
    """Split a sample or a batch into the model's inputs and the columns to store."""
    if isinstance(item, Mapping):
        keys = {"y": next((key for key in _TARGET_KEYS if key in item), None), "id": "id"}
        keys = {column: key for column, key in keys.items() if key in item}
        inputs = {key: value for key, value in item.items() if key not in keys.values()}
        columns = {column: item[key] for column, key in keys.items()}
        return inputs["x"] if list(inputs) == ["x"] else inputs, columns
    if not isinstance(item, tuple | list) or _is_numbers(item):
        return item, {}
    if len(item) == 1:
        return item[0], {}
    return item[0] if len(item) == 2 else tuple(item[:-1]), {"y": item[-1]}


def _as_tensors(item: Any) -> Any:
    if isinstance(item, torch.Tensor | str | int | float | np.generic):
        return item
    if isinstance(item, np.ndarray):
        return torch.from_numpy(np.array(item, item.dtype.newbyteorder("="), order="C"))
    if _is_numbers(item):
        return torch.tensor(item)
    if isinstance(item, Mapping):
        return {key: _as_tensors(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return tuple(map(_as_tensors, item))
    raise SourceError(
        f"The dataset's samples hold a {type(item).__name__}, which cannot be batched. Have the "
        "dataset return tensors, or pass a collate_fn that turns a list of samples into a batch."
    )


def _shapes(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _shapes(value) for key, value in item.items()}
    return list(map(_shapes, item)) if isinstance(item, tuple) else getattr(item, "shape", None)


def _plain(target: Any) -> Any:
    """A worker would send each small tensor through a shared file of its own."""
    if isinstance(target, torch.Tensor) and target.dtype != torch.bfloat16:
        return target.numpy(force=True).copy()
    return target
