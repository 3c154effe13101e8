"""`Store`: what users hold. It checks arguments and hands the work to the layers below."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from featurestore._base.arguments import (
    DEFAULT_MEMORY,
    Size,
    names_of,
    parse_size,
    resolve_seed,
    whole_number,
)
from featurestore._base.copies import read_only_copy
from featurestore._base.optional import require
from featurestore._base.progress import one_bar, progress_bar
from featurestore._base.rows import Indices
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._explore.plots.accessor import Plots
from featurestore._explore.summary import store_summary
from featurestore._export import arrow
from featurestore._export.files import export
from featurestore._plan.draws import Counts, draws_of
from featurestore._plan.items import explode
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.blocks import to_dask
from featurestore._read.epochs import Epochs, Padding, row_weights
from featurestore._read.keys import key_array, locate
from featurestore._read.pairing import in_view_order
from featurestore._read.refresh import refresh, require_unmoved
from featurestore._read.rows import read_lengths
from featurestore._read.sorted_labels import made_fair
from featurestore._read.sparse import check_sparse, column_to_csr, packed_among
from featurestore._read.splits import Splitter
from featurestore._read.stream import SlotRange, read_batches
from featurestore._read.tags import tag_order
from featurestore._read.verify import verify
from featurestore._read.windows import WindowReader
from featurestore._state import PickledAsState
from featurestore._storage.local import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from featurestore._explore.widget.explorer import Explorer


class Store(PickledAsState):
    """An immutable snapshot of a feature store, or a lazy view of one. Get one from `fst.open`.

    A Store holds no open file and no rows, so it is cheap to pickle and safe to share between
    threads and processes. Rows that are appended later do not appear in it. A pickle holds no
    secret from `storage_options`, and is for the same release of featurestore.
    """

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise ArgumentTypeError("To get a Store, call fst.open(path) or fst.write(path, data).")
        self._view = view

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return store_summary(self._view).text()

    def _repr_html_(self) -> str:
        return store_summary(self._view).html()

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.columns)

    def __getitem__(self, name: str) -> Column:
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"A store is indexed by a column's name, not by {name!r:.60}. For rows use "
                "store.take(rows) or store['x'][rows]; for several columns, store.select(*names)."
            )
        return Column(self._view, name)

    def __contains__(self, name: object) -> bool:
        return name in self._view.columns

    def __iter__(self) -> Iterator[Any]:
        raise ArgumentTypeError("To loop over a store, use store.batches(size) or store.columns.")

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns, in order."""
        return self._view.columns

    @property
    def attrs(self) -> dict[str, Any]:
        """The read-only attributes; after `concat`, the first store's. See `fst.update_attrs`."""
        attrs: dict[str, Any] = read_only_copy(self._view.snapshots[0].attrs)
        return attrs

    @property
    def tags(self) -> tuple[str, ...]:
        """The names of the store's tags now, oldest first. After `concat`, those in all."""
        first, *others = (tag_order(snapshot.storage) for snapshot in self._view.snapshots)
        return tuple(name for name in first if all(name in other for other in others))

    @property
    def complete(self) -> bool:
        """Whether the last writer closed cleanly. If not, more rows were probably meant to come."""
        return self._view.complete

    @property
    def indices(self) -> Indices:
        """Each row's number in the stored data. After `concat` the stores count end to end.

        It raises `StaleStoreError` if the rows have moved since this Store was opened.
        """
        require_unmoved(self._view)
        return self._view.rows.at(np.arange(len(self)))

    def refresh(self) -> "Store":
        """Return the same rows, as the store now is. Only metadata is read.

        Deleted rows are left out. New columns come in unless some were selected, and new rows only
        if this is a whole store. After `mode="w"`, only a whole store can be refreshed.

        Examples
        --------
        >>> train, val = store.split([0.8, 0.2])
        >>> _ = fst.delete("acts.zarr", val.take([0]))
        >>> len(val) - len(val.refresh()), len(train) - len(train.refresh())
        (1, 0)
        """
        return Store(refresh(self._view))

    def select(self, *columns: str | Iterable[str]) -> "Store":
        """Return a view of these columns, in this order."""
        names = [name for given in columns for name in names_of(given)]
        if not names:
            raise ArgumentError("select needs at least one column.")
        return Store(self._view.select(names))

    def take(self, indices: Any) -> "Store":
        """Return a view of the rows at a slice, or at positions: in any order, and with repeats."""
        if isinstance(indices, range) and indices and 0 <= indices[0] <= indices[-1] < len(self):
            indices = slice(indices[0], indices[-1] + 1, abs(indices.step))
        return Store(self._view.take(indices))

    def filter(self, mask: Any) -> "Store":
        """Return a view of the rows where `mask`, which has one bool a row, is true."""
        return Store(
            self._view.filter(self._view.index_array(in_view_order(self._view, mask, "The mask")))
        )

    def lookup(self, keys: Any, *, column: str = "id", memory: Size = DEFAULT_MEMORY) -> "Store":
        """Return a view of the rows that hold these keys, in the order asked.

        It reads the key `column` once, within `memory`, so ask for many keys at a time. A key that
        no row holds is a KeyError, and one that several rows hold a SchemaError.
        """
        view, wanted = self._view, key_array(keys)
        return Store(
            view.take(locate(view, column, wanted, parse_size(memory), where=view.location))
        )

    def explode(self, *columns: str | Iterable[str]) -> "Store":
        """Return a view with a row for each item of some ragged columns; by default, of all.

        Their rows must be equally long. Fixed columns are repeated for each item, and the other
        ragged columns are left out. Two columns are added: `row`, the item's row as a position in
        this view, and `position`, its place in that row. Only the offsets are read, and the view
        holds about 30 bytes for each row, however many items there are.

        Examples
        --------
        >>> docs = fst.write("docs.zarr", {"ids": [[7, 8], [9]], "y": [0, 1]}, ragged="ids")
        >>> tokens = docs.explode("ids")
        >>> {name: tokens[name][:].tolist() for name in tokens.columns}
        {'ids': [7, 8, 9], 'y': [0, 0, 1], 'row': [0, 0, 1], 'position': [0, 1, 0]}
        >>> train, val = tokens.split([0.5, 0.5])  # No document is in both.
        """
        names = tuple(name for given in columns for name in names_of(given))
        return Store(explode(self._view, names, read_lengths))

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int | None = 0,
        stratify: str | None = None,
        groups: str | Literal[False] | None = None,
        key: str | None = None,
        memory: Size = DEFAULT_MEMORY,
    ) -> tuple["Store", ...]:
        """Split the rows at random into views that keep this view's order.

        The same store and seed give the same parts in every process and every release. Each write
        is split by itself, so appending moves no row to another part. Nor does deleting from a
        whole store, except that `stratify` and `groups` may move a row or group for each that went.
        A part costs about a bit for each stored row; `stratify` and `groups` need some bytes a row
        while they choose.

        Parameters
        ----------
        fractions
            Fractions that sum to 1, or row counts that sum to `len(store)`. Plain and stratified
            parts are within a row of their fraction of each write. Row counts are exact, so rows
            move between their parts when the store changes.
        stratify
            A column of labels. Each part gets its share of each label, to within a row.
        groups
            A column such as a speaker's id. All rows with one value go to the same part. With
            `stratify` too, each part gets as near its share of each label as the groups allow.
            An exploded view is split by `row`, unless this is False.
        key
            A column of integers or strings. A row's part depends only on a hash of its key, so
            it is the same in any store. Sizes follow the fractions on average.
        seed
            Fixes the parts. With None, every call differs.
        memory
            The budget for reading those columns.

        Examples
        --------
        >>> train, val, test = store.split([0.8, 0.1, 0.1], stratify="y")
        """
        splitter = Splitter(resolve_seed(seed), parse_size(memory), stratify, groups, key)
        return tuple(map(Store, splitter.split(self._view, fractions)))

    def folds(
        self,
        k: int,
        *,
        seed: int | None = 0,
        stratify: str | None = None,
        groups: str | Literal[False] | None = None,
        key: str | None = None,
        memory: Size = DEFAULT_MEMORY,
    ) -> list[tuple["Store", "Store"]]:
        """Return `k` pairs `(train, val)`. Each row is in one `val`.

        `seed`, `stratify`, `groups`, `key` and `memory` are as in `split`.
        """
        view = self._view
        if whole_number(k, "k", minimum=2) > len(view):
            raise ArgumentError(f"{view.location}: cannot make {k} folds of {len(view)} rows.")
        splitter = Splitter(resolve_seed(seed), parse_size(memory), stratify, groups, key)
        return [(Store(train), Store(val)) for train, val in splitter.folds(view, int(k))]

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        epoch: int = 0,
        memory: Size = DEFAULT_MEMORY,
        drop_last: bool = False,
        balance: str | None = None,
        weights: Any = None,
        pad: Any = None,
        max_length: int | None = None,
        bucket: bool = False,
        draw: Counts | None = None,
        crop: Counts | None = None,
        sparse: str | Iterable[str] | None = None,
        progress: bool = False,
    ) -> "_Batches":
        """Iterate once over the rows, as dicts of fresh, writable NumPy arrays.

        Rows are decoded ahead on background threads, which end with the loop. The iterator has a
        length and a `close()`.

        Parameters
        ----------
        shuffle
            Read windows that each sample the whole view, and permute each one. Data that was
            written class by class comes out mixed, however many classes it has.
        seed, epoch
            Together they fix the order, whatever the batch size. With no seed every call differs.
        memory
            The budget for everything read ahead. More memory shuffles faster. A single batch or
            chunk that is larger than the budget is still read.
        balance
            A column of labels. The epoch keeps its length, but draws each label equally often,
            with repeats. It implies `shuffle`, and takes about 50 bytes a row beyond `memory`.
        weights
            A column, or an array with a number for each row. The epoch keeps its length, and draws
            rows in proportion, with repeats. It implies `shuffle`, and costs as `balance` does.
        pad, max_length, bucket
            For ragged columns, which otherwise come as lists of arrays. `pad` fills rows out to
            the batch's longest and adds `"<column>_lengths"`; `max_length` cuts rows short;
            `bucket` puts rows of similar length into the same batch.
        draw, crop
            A number of items by column, as in `{"x": 512}`. `draw` takes that many of each row at
            random, in stored order, and `crop` takes a random run. A shorter row comes whole, and
            columns in a tuple go in step. The choice depends only on the seed, epoch and row. Of a
            ragged column, only the chunks that hold those items are read.
        sparse
            Columns to give as `scipy.sparse.csr_array`, with rows flattened and float16 widened.
            A packed column is never made dense on the way.
        drop_last
            Leave out a last batch that has fewer than `batch_size` rows.
        progress
            Show a bar in a terminal or notebook.

        Examples
        --------
        >>> for batch in store.batches(256, shuffle=True, seed=0, epoch=3):
        ...     x, y = batch["x"], batch["y"]
        """
        view, size = self._view, whole_number(batch_size, "batch_size", minimum=1)
        padding = Padding(pad, max_length)
        padding.check(view)
        budget, bucket_size = parse_size(memory), size * bool(bucket)
        sparse_names = () if sparse is None else tuple(dict.fromkeys(names_of(sparse)))
        check_sparse(view, sparse_names)
        packed, draws = packed_among(view, sparse_names), draws_of(view, draw, crop)
        if both := [name for each in draws for name in each.columns if name in sparse_names]:
            raise ArgumentError(
                f"{view.location}: sparse flattens the rows of {both[0]!r}, so draw and crop "
                "cannot take their items. Leave the column out of one of these options."
            )
        epochs = Epochs(
            view,
            view.columns,
            budget,
            shuffle,
            balance,
            bucket_size,
            max_length,
            packed,
            row_weights(view, weights, budget),
            draws,
        )
        moment = resolve_seed(seed), whole_number(epoch, "epoch")
        rows = len(view) - len(view) % size if drop_last else len(view)
        count = -(-rows // size)

        def generate() -> Generator[dict[str, Any], None, None]:
            if not rows:
                return
            plan, reader = epochs.plan(*moment), WindowReader(budget, draws)
            batches = read_batches([SlotRange(plan, 0, rows, size, pad=pad)], reader)
            bar = progress_bar("Reading", count, enabled=progress, unit="batches")
            with closing(batches), bar as advance:
                for batch in map(padding.apply, batches):
                    batch.update({n: column_to_csr(view, n, batch[n]) for n in sparse_names})
                    yield batch
                    del batch
                    advance(1)

        return _Batches(generate(), count)

    def to_dask(
        self,
        *columns: str,
        shuffle: bool = False,
        seed: int | None = None,
        epoch: int = 0,
        memory: Size = DEFAULT_MEMORY,
    ) -> Any:
        """Return columns as lazy dask arrays that are aligned and have equal row blocks.

        One name gives one array. Several give a tuple, as does none, which means all columns. A
        block is at most a third of `memory`, and dask holds one or more for each of its threads.
        With `shuffle`, the order is that of `batches` for `seed` and `epoch`, fixed by this call.
        """
        view = self._view.select(columns or self.columns)
        order = Order(parse_size(memory))
        if shuffle:
            order = Order(order.memory, True, resolve_seed(seed), whole_number(epoch, "epoch"))
        arrays = dict(zip(view.columns, to_dask(made_fair(Plan(view, order))), strict=True))
        ordered = tuple(arrays[name] for name in columns or self.columns)
        return ordered[0] if len(columns) == 1 else ordered

    @one_bar
    def verify(self, *, memory: Size = DEFAULT_MEMORY, progress: bool = True) -> None:
        """Read and check every chunk of this view's columns.

        `memory` is the budget for reading, and `progress` shows a bar.

        Raises
        ------
        CorruptStoreError
            If any of the view's rows is damaged. The message and the error's `damage` list every
            damaged range, in stored row numbers. All other rows stay readable. Also if the store
            has been changed since this Store was opened, which the message then says.
        """
        verify(self._view, parse_size(memory), progress=progress)

    def head(self, n: int = 5) -> "pd.DataFrame":
        """Return the first `n` rows, as `to_pandas` does. Only their chunks are read."""
        from featurestore._explore.frames import head

        return head(self._view, whole_number(n, "n"))

    @one_bar
    def to_pandas(self, *, memory: Size | None = None, progress: bool = True) -> "pd.DataFrame":
        """Read all rows into a DataFrame, indexed by position. A row of an array is one cell.

        A result larger than `memory`, by default half of the machine's, is refused unread.
        `progress` shows a bar.
        """
        from featurestore._explore.frames import to_pandas

        limit = None if memory is None else parse_size(memory)
        return to_pandas(self._view, limit, progress=progress)

    @one_bar
    def export(
        self, path: PathLike, *, memory: Size = DEFAULT_MEMORY, progress: bool = True
    ) -> None:
        """Write the view's rows, in order and within `memory`, to a `.parquet` file.

        The file appears whole or not at all, and replaces one of that name. Each axis of a row
        becomes a list: of a fixed size, unless it is ragged. One column can also go to `.npy`.
        `progress` shows a bar.

        Examples
        --------
        >>> store.select("id", "x").export("out.parquet")
        """
        export(self._view, path, parse_size(memory), progress=progress)

    def __arrow_c_schema__(self) -> object:
        return arrow.schema(self._view, halves=False).__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Stream the rows to pyarrow, DuckDB or Polars. Each call starts a new pass."""
        reader = arrow.stream(self._view, parse_size(DEFAULT_MEMORY))
        return reader.__arrow_c_stream__(requested_schema)

    @one_bar
    def precision_report(
        self,
        column: str = "x",
        *,
        y: str | None = None,
        sample: int = 4000,
        seed: int | None = 0,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> "pd.DataFrame":
        """Try each `precision` on `sample` rows of `column`, or as many as fit `memory`.

        `seed` fixes the sample, and `progress` shows a bar.

        Returns
        -------
        DataFrame
            A row for each setting. `size` is the projected bytes of the whole column, `on_disk`
            the same as text, and `ratio` raw size over that. `error` is the root mean square
            error relative to the values, and `max_error` the largest absolute one. `recall` is
            the share of a row's 10 nearest in the sample, by cosine, that stay so. With `y`,
            `accuracy` (or `r2`, for fractions) scores a linear probe on a held-out quarter.
        """
        from featurestore._explore.stats.precision import precision_report

        budget = parse_size(memory)
        return precision_report(self._view, column, y, sample, seed, budget, progress=progress)

    @one_bar
    def audit(
        self,
        column: str = "x",
        *,
        y: str | None = None,
        against: "Store | None" = None,
        metric: str = "cosine",
        threshold: float = 0.15,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> "pd.DataFrame":
        """Find duplicates, leaks, outliers and doubtful labels among all rows.

        It uses the column's index for `metric`, and without one compares every pair of rows.
        Beyond `memory`, it holds the index and 300 bytes a row.

        Parameters
        ----------
        y
            A column of class labels to doubt.
        against
            Another Store with this column, such as the test set.
        metric
            `"cosine"` or `"l2"`.
        threshold
            A duplicate is within this share of the median distance from a row to its nearest. For
            `"l2"` the distances are squared first.
        progress
            Show a bar in a terminal or notebook.

        Returns
        -------
        DataFrame
            Indexed by position. `duplicate_of` is the first earlier row that is a duplicate, and
            `leak` one in `against`; or -1. `outlier` is the distance to the ten nearest, as a
            multiple of the median. `doubt` is one minus the label's probability by models that
            never saw it, and `suggested` their likeliest label.

        Examples
        --------
        >>> report = store.audit("x", y="y")
        >>> doubtful = store.take(report["doubt"].nlargest(10).index)
        """
        from featurestore._explore.frames import as_typed
        from featurestore._search.audit import audit

        other = None if against is None else view_of(against, "against")
        options = metric, threshold, parse_size(memory)
        table = audit(self._view, column, y, other, *options, progress=progress)
        return as_typed(table, () if y is None else table["suggested"].unique())

    @property
    def plot(self) -> Plots:
        """The plots `embedding`, `distribution`, `rows` and `balance`. They need matplotlib."""
        return Plots(self._view)

    @one_bar
    def explore(
        self,
        column: str | None = None,
        *,
        color: Any = None,
        k: int = 8,
        metric: str = "cosine",
        reducer: Any = None,
        sample: int | None = 5000,
        seed: int | None = 0,
        memory: Size = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> "Explorer":
        """Return a Jupyter widget: a map of rows, where a click shows a row and its `k` nearest.

        Its `selection` is a Store of the selected rows, `positions` their places in this view, and
        `pick(position)` clicks from Python. It starts on `"x"`, or else the widest column.

        Parameters
        ----------
        color
            A column's name (by default `"y"`), a value for each row, or a DataFrame such as
            `audit` gives, whose columns all join the colour menu and the selection's table.
        sample
            None draws every row: the projection is fitted to a sample, and applied in one pass.
            Beyond `memory`, the widget then holds about 25 bytes a row.
        metric
            As in `Column.nearest`.
        reducer, seed, memory, progress
            As in `plot.embedding`.

        Examples
        --------
        >>> explorer = store.explore(sample=None, k=3)
        >>> explorer.pick(0)
        >>> len(explorer.selection)
        4
        """
        for module in ("matplotlib", "ipywidgets", "anywidget"):
            require(module, "explore")
        from featurestore._explore.widget.explorer import Explorer

        options = {"k": k, "metric": metric, "reducer": reducer, "sample": sample, "seed": seed}
        budget = parse_size(memory)
        return Explorer(
            self._view, Store, column, color, memory=budget, progress=progress, **options
        )


class _Batches(itertools.chain[dict[str, Any]]):
    """One pass of batches. Its length is the whole pass, so that `tqdm` can show progress.

    `chain` lends a `__next__` in C. Ctrl-C inside one in Python would leave the pass running for as
    long as the traceback is kept, which in Jupyter is until the next error.
    """

    _batches: Generator[dict[str, Any], None, None]
    _count: int

    def __new__(cls, batches: Generator[dict[str, Any], None, None], count: int) -> Self:
        self = super().__new__(cls, batches)
        self._batches, self._count = batches, count
        return self

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        self._batches.close()


def view_of(store: Any, what: str) -> View:
    """Return the view behind a Store that a user passed as `what`."""
    if not isinstance(store, Store):
        raise ArgumentTypeError(
            f"{what} must be a Store, from fst.open(path), not a {type(store).__name__}."
        )
    return store._view
