"""Sources that are already in this process: arrays, views, dask arrays and iterators."""

import functools
import hashlib
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentTypeError, SchemaError
from featurestore._format.history import History
from featurestore._plan.budget import source_batch_bytes
from featurestore._plan.identity import inherited_history
from featurestore._plan.plan import Order
from featurestore._plan.view import View
from featurestore._read.blocks import SHUFFLED_KEY, Blocks, align
from featurestore._read.rows import read
from featurestore._read.scan import make_plan, read_blocks
from featurestore._sources.base import (
    Batches,
    Named,
    Source,
    batch_length,
    check_equal_counts,
    import_fingerprint,
    row_count,
)
from featurestore._sources.batching import cut
from featurestore._write.features import NamedFeatures, feature_names, with_names
from featurestore._write.options import WriteOptions
from featurestore._write.values import UnfitError, as_array, as_columns, as_ragged, labels_of

_DIGEST_BYTES = 4 << 20
# Larger batches write no faster.
_BATCH_BYTES = 32 << 20


class Arrays(Source):
    """Columns that can be sliced: arrays, tensors, lists, pandas, and lazy ones such as h5py's."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {}
        for name, value in columns.items():
            with naming(name):
                self._columns[name] = _sliceable(value)
        check_equal_counts({name: row_count(value) for name, value in self._columns.items()})

    def count(self) -> int:
        return batch_length(self._columns)

    def digest(self) -> str:
        total = hashlib.sha256()
        for name, value in self._columns.items():
            total.update(ascii((name, row_count(value))).encode())
            # The rows of a list may differ in shape, so they are taken one by one.
            size = 0 if isinstance(value, list | tuple) else _DIGEST_BYTES
            for batch in cut({name: value}, 0, size):
                with naming(name):
                    rows = as_array(batch[name])
                total.update(ascii((rows.dtype.str, rows.shape)).encode())
                text = rows.dtype.kind in "OT"
                total.update(ascii(rows.tolist()).encode() if text else rows.tobytes())
                _release_pages(value)
        return total.hexdigest()

    def batches(self, start: int, options: WriteOptions) -> Batches:
        columns = dict(self._columns)
        for name, value in columns.items():
            # Nested lists are converted at once, so that one dtype fits every batch.
            if isinstance(value, list | tuple) and not hasattr(value[0], "nbytes"):
                ragged = name in options.ragged
                with naming(name):
                    if not feature_names(value, ragged=ragged):
                        columns[name] = as_ragged(value) if ragged else as_array(value)
        for batch in cut(columns, start, min(source_batch_bytes(options.memory), _BATCH_BYTES)):
            yield batch
            del batch
            for value in columns.values():
                _release_pages(value)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which column it is whose values cannot be stored."""
    try:
        yield
    except UnfitError as error:
        raise SchemaError(f"Column {name!r} {error}. {error.advice}") from None


def _sliceable(value: Any) -> Any:
    if is_instance(value, "torch", "Tensor") and value.is_nested:
        return list(value.unbind())
    if is_instance(value, "torch", "Tensor") and "strided" not in str(value.layout):
        return as_array(value)
    if is_instance(value, "pandas", "Series") and value.dtype == object:
        value = value.tolist()
    if labels := labels_of(value):
        return NamedFeatures(as_array(value), labels)
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if isinstance(value, list | tuple):
        # Numbers are converted at once, so that the dtype does not depend on where a batch ends.
        rows_are_arrays = value and (isinstance(value[0], list | tuple) or np.ndim(value[0]))
        return value if rows_are_arrays else as_array(value)
    if not type(value).__module__.startswith(("pandas", "pyarrow", "polars")):
        return value if getattr(value, "shape", ()) else as_array(value)
    # A column of lists, which may be ragged.
    first = np.asarray(value[:1] if hasattr(value, "__len__") else [])
    nested = first.dtype == object and any(isinstance(row, np.ndarray) for row in first)
    # Arrow's tensors have a shape, which their flat lists lack.
    nested = nested and not hasattr(getattr(value, "type", None), "shape")
    return as_ragged(value).tolist() if nested and first.ndim == 1 else as_array(value)


def _release_pages(value: Any) -> None:
    """The pages of a mapped file count as this process's memory until they are released."""
    if isinstance(value, np.memmap) and value.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        base = value.base
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            base.madvise(mmap.MADV_DONTNEED)


class Viewed(Source):
    """The rows of a view, in its own order."""

    def __init__(self, view: View) -> None:
        self.view = view

    def count(self) -> int:
        return len(self.view)

    def digest(self) -> str:
        return import_fingerprint("view", view=self.view.fingerprint)

    def attrs(self) -> Mapping[str, Any]:
        return self.view.snapshots[0].attrs

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        return {name: made for name in self.view.columns if (made := self.view.provenance(name))}

    def history(self, token: int) -> History | None:
        return inherited_history(self.view, token)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if len(self.view):
            features = self._features()
            with closing(read_blocks(make_plan(self.view, Order(options.memory)), start)) as blocks:
                yield from map(functools.partial(with_names, features=features), blocks)
        elif self.view.columns:
            yield read(self.view)

    def _features(self) -> dict[str, Sequence[str]]:
        """Return the names of each column's features, where the stores that have any agree."""
        features: dict[str, Sequence[str]] = {}
        for name in self.view.columns:
            arrays = (snapshot.by_name[name].values for snapshot in self.view.snapshots)
            if len(known := {tuple(array.feature_names()) for array in arrays} - {()}) == 1:
                features[name] = known.pop()
        return features


class Stored(Viewed):
    """A store that was named by its path. Like a file, it is resumed and recognised."""

    def fingerprint(self) -> str:
        return self.digest()

    def as_column(self, name: str) -> Source:
        if name in self.view.columns:
            return Stored(self.view.select([name]))
        return Named(name, self, self.attrs())


class DaskArrays(Source):
    """Dask arrays, computed together so that the work they share is done once."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = align(arrays)

    def count(self) -> int:
        return batch_length(self.arrays)

    def shuffled_columns(self) -> list[str]:
        return [
            name
            for name, array in self.arrays.items()
            if any(str(layer).startswith(SHUFFLED_KEY) for layer in array.dask.layers)
        ]

    def batches(self, start: int, options: WriteOptions) -> Batches:
        if not self.count():
            yield {name: np.empty(array.shape, array.dtype) for name, array in self.arrays.items()}
            return
        with closing(Blocks(list(self.arrays.values())).compute()) as blocks:
            for block in blocks:
                yield dict(zip(self.arrays, block, strict=True))
                del block


class Iterated(Source):
    """Batches from an iterator, each a dict or a DataFrame."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def batches(self, start: int, options: WriteOptions) -> Batches:
        for batch in self._batches:
            if (columns := as_columns(batch)) is None:
                raise ArgumentTypeError(
                    "An iterator must yield batches as dicts, such as {'x': x, 'y': y}, but this "
                    f"one yielded a {type(batch).__name__}."
                )
            yield columns
