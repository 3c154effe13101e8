"""`Column`: one array of a store."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from featurestore._base.arguments import DEFAULT_MEMORY, Size, parse_size
from featurestore._base.progress import one_bar
from featurestore._base.rows import Array, Indices, Ragged
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._explore.summary import column_summary
from featurestore._export.files import export
from featurestore._format.times import TIME_OBJECTS
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.blocks import to_dask
from featurestore._read.indexing import index
from featurestore._read.keys import comparable_to, isin, key_array
from featurestore._read.labels import unique
from featurestore._read.pairing import in_view_order
from featurestore._read.pooling import pool
from featurestore._read.rows import read_lengths
from featurestore._read.scan import scan, scan_values
from featurestore._state import PickledAsState
from featurestore._storage.local import PathLike

if TYPE_CHECKING:
    import pandas as pd


class Column(PickledAsState):
    """One column of a `Store`. It is indexed like a NumPy array, and reads only what is asked for.

    Every result is a fresh, writable array. Text and bytes come as Python objects. Comparing a
    column with one value gives a NumPy mask, as in `store.filter(store["y"] == 3)`.

    Examples
    --------
    >>> rows = store["x"][[5, 3, 5]]
    >>> first_feature = store["x"][:, 0]
    """

    def __init__(self, view: View, name: str) -> None:
        self._parent = view  # It has the store's other columns, for `describe(by=...)`.
        self._view = view.select([name])
        self._spec = view.spec(name)

    @property
    def name(self) -> str:
        """The column's name in its store."""
        return self._spec.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The rows, then the shape of a row. The axis that varies in a ragged column is None."""
        return (len(self), *self._spec.row_shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of what is read. That of text and bytes is `object`."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return column_summary(self._view).text()

    def _repr_html_(self) -> str:
        return column_summary(self._view).html()

    def __getitem__(self, key: Any) -> Any:
        return index(self._view, key)

    def __iter__(self) -> Iterator[Any]:
        with closing(scan(self._view, parse_size(DEFAULT_MEMORY))) as blocks:
            for block in blocks:
                rows = block[self.name]
                if isinstance(rows, Ragged):
                    yield from rows.tolist()
                else:
                    # Copies, so that keeping one row does not keep its whole block.
                    yield from map(np.copy, rows) if rows.ndim > 1 else rows

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        self._refuse_ragged("be one array")
        if copy is False:
            raise ArgumentError("A column is on disk, so it cannot become an array without a copy.")
        return np.asarray(self[:], dtype)

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> Array:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> Array:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> Array:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> Array:
        return self._compare(operator.ge, other)

    __hash__ = None  # type: ignore[assignment]

    def _compare(self, compare: Callable[[Any, Any], Array], other: object) -> Array:
        self._refuse_ragged("be compared")
        other = in_view_order(self._view, other, "The values to compare")
        single = np.isscalar(other) or isinstance(other, TIME_OBJECTS)
        other = comparable_to(
            self._view, self.name, other[:] if isinstance(other, Column) else other
        )
        if not single:
            return compare(self[:], other)
        mask, done = np.empty(self.shape, bool), 0
        with closing(scan_values(self._view, self.name, parse_size(DEFAULT_MEMORY))) as blocks:
            for block in blocks:
                mask[done : done + len(block)] = compare(block, other)
                done += len(block)
        return mask

    def isin(self, values: Any, *, memory: Size = DEFAULT_MEMORY) -> Array:
        """Return a NumPy mask of the values that are `==` any of these, from one pass.

        `memory` is the budget for reading.

        Examples
        --------
        >>> chosen = store.filter(store["y"].isin([0, 2]))
        """
        self._refuse_ragged("be compared")
        if isinstance(values, Iterable) and not isinstance(values, str | bytes):
            is_array = hasattr(values, "__array__") or isinstance(values, range)
            values = values if is_array else list(values)
        return isin(self._view, self.name, key_array(values), parse_size(memory))

    def _refuse_ragged(self, action: str) -> None:
        if self._spec.is_ragged:
            raise ArgumentTypeError(
                f"{self._view.location}: column {self.name!r} is ragged, so it cannot {action}. "
                "Index it for a list of rows, or use pool."
            )

    @one_bar
    def unique(self, *, memory: Size = DEFAULT_MEMORY, progress: bool = True) -> Array:
        """Return the distinct values, sorted. Memory grows only with their number.

        `memory` is the budget for reading, and `progress` shows a bar.
        """
        label = "Finding values" if progress else None
        return unique(self._view, self.name, parse_size(memory), label=label)

    @one_bar
    def value_counts(self, *, memory: Size = DEFAULT_MEMORY, progress: bool = True) -> "pd.Series":
        """Count each value, NaN too, commonest first. Memory grows only with their number.

        `memory` is the budget for reading, and `progress` shows a bar.
        """
        from featurestore._explore.frames import value_counts

        return value_counts(self._view, self.name, parse_size(memory), progress=progress)

    @one_bar
    def describe(
        self, *, by: str | None = None, memory: Size = DEFAULT_MEMORY, progress: bool = True
    ) -> "pd.DataFrame":
        """Return statistics of each feature, from one pass in float64.

        `zeros` counts the zeros, and `missing` the NaNs and infinities. `mean`, `std` (with
        `ddof=0`), `min` and `max` are of the finite values. A ragged column is described over all
        its items.

        Parameters
        ----------
        by
            A column of labels. Each class is described apart, and the sorted labels, with NaN
            last, are the first level of the index.
        memory
            The result takes 48 bytes for each class and feature, and may come on top of this.
            More than 100,000 classes are refused, as is a result by class that is larger than
            both `memory` and 256 MB.
        progress
            Show a bar in a terminal or notebook.

        Examples
        --------
        >>> stats = store["x"].describe()
        >>> useless = stats.query("std == 0 or missing > 0")
        >>> class_means = store["x"].describe(by="y")["mean"].unstack()
        """
        from featurestore._explore.stats.describe import describe

        return describe(self._parent, self.name, by, parse_size(memory), progress=progress)

    @one_bar
    def top(
        self, k: int = 10, *, memory: Size = DEFAULT_MEMORY, progress: bool = True
    ) -> tuple[Indices, Array]:
        """Find the `k` rows in which each feature is largest, in one pass.

        A ragged row counts by its largest item, and an empty one is left out. To rank the items
        themselves, use `Store.explode`. Results take up to 48 bytes each, and may come on top of
        `memory`. `progress` shows a bar.

        Returns
        -------
        indices, values
            Positions in this view, and values in the column's dtype. Both have the shape
            `(features, k)`, or all rows if there are fewer. Features are those of a flattened
            row. The largest come first, ties in view order, and NaN last.

        Examples
        --------
        >>> indices, values = store["x"].top(5)
        >>> strongest = store.take(indices[0])  # The rows that excite feature 0 most.
        """
        from featurestore._explore.stats.top import top

        return top(self._view, self.name, k, parse_size(memory), progress=progress)

    @one_bar
    def nearest(
        self,
        query: Any,
        k: int = 10,
        *,
        metric: str = "cosine",
        exact: bool = True,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> tuple[Indices, Array]:
        """Find the `k` rows nearest to a query: exactly, in one pass, or through an index.

        Parameters
        ----------
        query
            One row, or several along a first axis; flattened or not. Ragged rows are compared by
            their means, and several are given as a list.
        metric
            `"cosine"` is one minus the cosine, and 1 for a zero vector. `"l2"` is Euclidean.
            `"dot"` is minus the dot product, so the largest product comes first.
        exact
            If false, use the index that `fst.build_index` made for this metric. A few of the
            nearest rows may then be missed, but every distance is exact.
        memory
            The budget for reading and scoring. Results take up to 100 bytes each beyond it.
        progress
            Show a bar in a terminal or notebook.

        Returns
        -------
        indices, distances
            Positions in this view and float64 distances, of shape `(k,)` or `(queries, k)`, or
            all rows if there are fewer. Nearest come first, ties in view order, and NaN last.
        """
        from featurestore._search.nearest import nearest

        budget = parse_size(memory)
        return nearest(
            self._view, self.name, query, k, metric, budget, progress=progress, exact=exact
        )

    @one_bar
    def export(
        self, path: PathLike, *, memory: Size = DEFAULT_MEMORY, progress: bool = True
    ) -> None:
        """Write the column to a `.npy` or `.parquet` file, as `Store.export` does.

        In `.npy`, text is as wide as the longest, and ragged rows and bytes are refused. `memory`
        is the budget for reading, and `progress` shows a bar.

        Examples
        --------
        >>> store["x"].export("x.npy")
        >>> x = np.load("x.npy", mmap_mode="r")
        """
        export(self._view, path, parse_size(memory), progress=progress)

    def to_dask(self, *, memory: Size = DEFAULT_MEMORY) -> Any:
        """Return the column as a lazy dask array. `Store.to_dask` aligns and shuffles several.

        A block is at most a third of `memory`.
        """
        return to_dask(Plan(self._view, Order(parse_size(memory))))[0]

    @property
    def lengths(self) -> Indices:
        """The length of each row of a ragged column. Only the offsets are read."""
        self._require_ragged("lengths")
        return read_lengths(self._view, self.name)

    def pool(self, how: str = "mean", *, memory: Size = DEFAULT_MEMORY) -> Any:
        """Reduce each row of a ragged column over its first axis, as a lazy dask array.

        `how` is `"mean"`, `"sum"`, `"max"` or `"min"`. An empty row gives NaN, or a sum of zero.
        `memory` is the budget for reading.
        """
        self._require_ragged("pool")
        return pool(self._view, how, parse_size(memory))

    def _require_ragged(self, call: str) -> None:
        if not self._spec.is_ragged:
            raise ArgumentTypeError(
                f"{self._view.location}: {call} is for ragged columns, but {self.name!r} holds "
                f"{self._spec.describe()}."
            )
