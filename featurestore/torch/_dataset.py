"""`Dataset`: rows by number, for any DataLoader and any sampler."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, parse_size
from featurestore._base.rows import Batch
from featurestore._base.threads import limit_threads, thread_count
from featurestore._read.epochs import Padding
from featurestore._read.rows import read, read_lengths, read_row
from featurestore._state import PickledAsState
from featurestore._store import Store, view_of
from featurestore.torch._tensors import (
    Converter,
    Encode,
    Names,
    Transform,
    check_callable,
    fields_of,
    stack_samples,
)


@dataclass(frozen=True)
class LazyBatch:
    """What a loader's `batch_sampler` gives in place of row numbers."""

    read: Callable[[], Any]


class Dataset(PickledAsState, torch.utils.data.Dataset[Any]):
    """A map-style dataset over a store or a view. A sample is a tuple of CPU tensors.

    It holds no rows and no open file, so it pickles small and works in any kind of worker. Each
    process keeps up to 32 MB of decoded chunks. Reading a random row decodes its whole chunk, so
    for plain shuffled epochs `fst.torch.loader` is faster.

    Parameters
    ----------
    columns
        The columns of a sample, in order. The default is `("x", "y")` if the store has both, and
        otherwise all of its columns.
    transform
        A function from a whole sample to a new sample.
    as_dict
        Give dicts by column name in place of tuples, as Hugging Face's `Trainer` wants them. The
        length of a padded row is under `"<column>_lengths"`.
    dtypes
        Torch dtypes by column. Otherwise dtypes are kept, except that float16 becomes float32 and
        a column of one integer a row becomes int64. Strings come as `str`.
    encode
        Columns to hand out as int64 codes. With `{"y": classes}`, a code is a label's place in
        that list. With names alone, it is its place among the sorted labels of the underlying
        stores, so that all views of them agree. Reading a missing or unknown label is an error.
    pad, max_length
        For ragged columns. `max_length` cuts rows short. `pad` fills every row out to
        `max_length`, or else to the longest in `store`, so that the default collate can stack
        them. Both act after `transform`, and a padded row is followed by its length.
    memory
        The budget for reading the labels to encode.

    Attributes
    ----------
    classes
        For each encoded column, a list of its labels by code. Keep it with a model, and pass it
        as `encode` to get the same codes from other data.

    Examples
    --------
    >>> from torch.utils.data import DataLoader
    >>> x, y = next(iter(DataLoader(fst.torch.Dataset(store), 4, shuffle=True)))
    >>> list(fst.torch.Dataset(store, as_dict=True)[0])
    ['x', 'y']
    """

    def __init__(
        self,
        store: Store,
        *,
        columns: Names | None = None,
        transform: Transform | None = None,
        as_dict: bool = False,
        dtypes: Mapping[str, Any] | None = None,
        encode: Encode | None = None,
        pad: Any = None,
        max_length: int | None = None,
        memory: Size = DEFAULT_MEMORY,
    ) -> None:
        view = view_of(store, "The data for a Dataset")
        check_callable(transform, "transform")
        fields = fields_of(view, columns, dtypes, encode, parse_size(memory))
        self._converter = Converter(fields, Padding(pad, max_length), transform, bool(as_dict))
        self._view = view.select(self._converter.columns)
        self._converter.padding.check(self._view)
        # As in torchvision, a subclass may have `classes` of its own.
        if not hasattr(type(self), "classes") and "classes" not in vars(self):
            self.classes = {each.name: list(each.classes) for each in self._converter.encoders}
        self._padded_length = None
        if pad is not None:
            self._padded_length = max_length or max(
                int(read_lengths(view, name).max(initial=0)) for name in self._converter.ragged
            )

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        view = self._view
        return f"<Dataset {view.location!r}: {len(view):,} rows of {listing(view.columns)}>"

    def __getitem__(self, index: Any) -> Any:
        """Return a sample; or a batch, for a slice or several indices, as `TensorDataset` does."""
        if type(index) is not int:
            if isinstance(index, slice):
                index = np.arange(*self._view.check_slice(index).indices(len(self)))
            index = self._view.index_array(index)
            if index.ndim or index.dtype.kind not in "iu":
                return self._batch(index)
        position = self._view.check_position(operator.index(index))
        return self._padded(self._converter.sample(read_row(self._view, position)))

    def __getitems__(self, indices: Any) -> Any:
        """Return a list of samples. Each chunk is decoded once, however many of them it holds."""
        if isinstance(indices, LazyBatch):
            return indices.read()
        return list(map(self._padded, self._converter.samples(self._read(indices))))

    def _batch(self, indices: Any) -> Any:
        if self._padded_length is None or not np.size(indices):
            return self._converter.batch(self._read(indices))
        return stack_samples(self.__getitems__(indices))

    def _read(self, indices: Any) -> Batch:
        worker = get_worker_info()
        threads = max(thread_count() // worker.num_workers, 1) if worker else None
        positions, most = self._view.check_positions(indices), self._converter.read_length
        with limit_threads(threads) if threads else contextlib.nullcontext():
            return read(self._view, positions, cached=True, max_length=most)

    def _padded(self, sample: Any) -> Any:
        length = self._padded_length
        return sample if length is None else self._converter.padded(sample, length)
