"""A torch Dataset or DataLoader, or anything else that has a length and gives samples by number."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

from featurestore._base.optional import is_instance
from featurestore._errors import SourceError
from featurestore._sources import batching
from featurestore._sources.base import Batches, Source
from featurestore._sources.file_errors import FileProblemError, blaming
from featurestore._sources.records import Selection, place_name
from featurestore._write.options import WriteOptions
from featurestore._write.values import as_array


def _is_torch(data: Any, name: str) -> bool:
    return is_instance(data, "torch.utils.data", name)


def _is_iterable_dataset(data: Any) -> bool:
    return _is_torch(data, "IterableDataset") or is_instance(data, "datasets", "IterableDataset")


def _collates_by_default(data: Any) -> bool:
    if not _is_torch(data, "DataLoader"):
        return False
    from torch.utils.data import default_collate, default_convert

    return data.collate_fn in (default_collate, default_convert)


def _rows_first(leaf: Any) -> Any:
    """The default collate function turns samples' lists into a list of batches, one an item."""
    if not isinstance(leaf, list | tuple) or not leaf or isinstance(leaf[0], str | bytes):
        return leaf
    return as_array([_rows_first(item) for item in leaf]).swapaxes(0, 1)


class Samples(Source):
    """It has no fingerprint, as nothing says that a dataset would give the same rows again."""

    def __init__(self, data: Any, only: str | None = None) -> None:
        self._data, self._selection = data, Selection(only=only)
        self._batched = _is_torch(data, "DataLoader") and data.batch_sampler is not None
        self._collated = _collates_by_default(data)

    @staticmethod
    def takes(data: Any) -> bool:
        if (
            _is_torch(data, "Dataset")
            or _is_torch(data, "DataLoader")
            or _is_iterable_dataset(data)
        ):
            return True
        own_class = type(data).__module__ != "builtins" and not hasattr(data, "shape")
        return own_class and isinstance(data, Sized) and hasattr(data, "__getitem__")

    def as_column(self, name: str) -> Source:
        return Samples(self._data, name)

    def count(self) -> int | None:
        # The length of a stream is only an estimate, and a loader's is in batches.
        return None if self._is_stream or not isinstance(self._data, Sized) else len(self._data)

    @property
    def _is_stream(self) -> bool:
        return _is_torch(self._data, "DataLoader") or _is_iterable_dataset(self._data)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        # On the caller's thread: datasets hold open files and random generators.
        yield from batching.assembled(self._read(options), options)

    def _items(self) -> Iterator[Any]:
        count = self.count()
        return iter(self._data) if count is None else (self._data[i] for i in range(count))

    def _columns(self, item: Any) -> dict[str, Any]:
        # The default collate function turns a tuple into a list.
        if type(item) is tuple or (type(item) is list and self._collated):
            item = {place_name(place): part for place, part in enumerate(item)}
        columns = self._selection.columns(item)
        if any(leaf is None for leaf in columns.values()):
            raise FileProblemError("is None. Return an array, or a tuple or dict of them")
        if not self._batched:
            return columns
        if type(item) is list and any(leaf is item for leaf in columns.values()):
            raise FileProblemError(
                "is a list, whose items could be rows or columns. Have collate_fn return a tuple "
                "or a dict of columns"
            )
        return {k: _rows_first(leaf) for k, leaf in columns.items()} if self._collated else columns

    def _read(self, options: WriteOptions) -> batching.Parts:
        batcher, number = batching.Batcher(options.ragged), -1
        kind = type(self._data).__name__
        labels: dict[str, Sequence[str]] = {}
        for number, item in enumerate(self._items()):
            name = f"{'Batch' if self._batched else 'Sample'} {number:,} of the {kind}"
            with blaming(name):
                columns = self._columns(item)
                batching.check_labels(labels, columns, options.ragged, stack=not self._batched)
                if self._batched:
                    batching.count_rows(columns)
                    batch = next(batcher.batches(columns, 0, 1 << 62))
                else:
                    batch = batcher.one_row(columns)
            # A dataset may hand out one buffer again and again.
            yield name, {column: rows.copy() for column, rows in batch.items()}
        if number < 0:
            raise SourceError(f"The {kind} has no samples, so its columns cannot be known.")
