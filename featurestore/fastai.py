"""fastai `DataLoaders` over stores."""

import contextlib
import copy
import functools
import numbers
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, parse_size, whole_number
from featurestore._base.optional import require
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, SchemaError
from featurestore._explore.markup import printable
from featurestore._plan.view import View
from featurestore._read.labels import is_missing
from featurestore._store import Store, view_of

require("fastai", "fst.fastai")

import torch  # noqa: E402
from fastai.data.core import DataLoaders, TfmdDL  # noqa: E402
from fastai.data.transforms import Category, CategoryMap  # noqa: E402
from fastai.imports import in_notebook  # noqa: E402
from fastai.losses import CrossEntropyLossFlat, MSELossFlat  # noqa: E402
from fastai.torch_core import display_df, to_np  # noqa: E402

from featurestore.torch import Dataset  # noqa: E402
from featurestore.torch._classes import Encoder, label_error, missing_error  # noqa: E402
from featurestore.torch._tensors import pad_rows  # noqa: E402

__all__ = ["dataloaders"]


def dataloaders(
    train: Store,
    val: Store | None = None,
    *,
    x: str = "x",
    y: str | None = "y",
    bs: int = 64,
    vocab: Iterable[Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    pad: Any = None,
    max_length: int | None = None,
    memory: Size = DEFAULT_MEMORY,
    **options: Any,
) -> Any:
    """Return `DataLoaders` with which a `Learner` fits, predicts and exports.

    A target of one string, integer or bool a row is a class: `dls.vocab` holds the sorted labels
    of the underlying stores, and the default loss is cross-entropy. Any other target is regressed,
    with mean squared error. fastai reads row by row; each process keeps up to 32 MB of chunks.

    Parameters
    ----------
    x, y, bs
        The input's column, the target's or None, and the batch size.
    vocab
        The classes in the order of their codes, such as an earlier learner's `dls.vocab`. With it,
        a target of floats is a class too.
    dtypes, pad, max_length
        As in `fst.torch.Dataset`, but floats default to float32. To regress on whole numbers, give
        the target a float dtype. A ragged `x` needs `pad`, and the model then gets `x, lengths`.
    memory
        The budget for reading the labels.
    **options
        Passed to `DataLoaders.from_dsets`, such as `device`, `path`, `after_batch` or
        `num_workers`, which is 0 by default.

    Examples
    --------
    >>> import torch
    >>> from fastai.learner import Learner
    >>> dls = fst.fastai.dataloaders(*store.split([0.8, 0.2]), bs=4)
    >>> learn = Learner(dls, torch.nn.Linear(store["x"].shape[1], dls.c))
    """
    val = train.take(slice(0)) if val is None and isinstance(train, Store) else val
    views = view_of(train, "train"), view_of(val, "val")
    names = [x] if y is None else [x, y]
    _check_columns(views, names, pad)
    if not len(train):
        raise ArgumentError(f"{views[0].location}: train has no rows.")
    if vocab is not None and (y is None or y in (dtypes or {}) or views[0].spec(y).row_shape):
        raise ArgumentError(
            f"{views[0].location}: vocab needs a y with one label in each row, and no dtype for it."
        )
    numeric = names if vocab is None else [x]
    floats = {name: torch.float32 for name in numeric if views[0].spec(name).dtype.kind == "f"}
    dtypes, encoder = floats | dict(dtypes or {}), None
    if y is not None and y not in dtypes:
        if views[0].spec(y).row_shape:
            dtypes[y] = torch.float32
        else:
            encoder = Encoder.of(views, y, vocab, parse_size(memory), "vocab=...")
    reading = {"columns": names, "dtypes": dtypes, "pad": pad, "max_length": max_length}
    sets = [_Samples(Store(view), reading, encoder, number) for number, view in enumerate(views)]
    size = whole_number(bs, "bs", minimum=1)
    # fastai drops a short last batch in training, which would leave a small store with none.
    drop_last = len(train) >= size, False
    options = {"num_workers": 0, "drop_last": drop_last, "dl_type": _DataLoader} | options
    dls = _DataLoaders.from_dsets(*sets, bs=size, **options)
    if not len(sets[1]):
        # fastai learns a loader's types from its first row, or else from the one that it copies.
        dls.valid = dls.train.new(sets[1], shuffle=False, drop_last=False)
    return dls


def _check_columns(views: tuple[View, View], names: list[str], pad: Any) -> None:
    train, val = views
    for name in names:
        ours, theirs = train.spec(name), val.spec(name)
        if (ours.row_shape, ours.values.is_text) != (theirs.row_shape, theirs.values.is_text):
            raise SchemaError(
                f"Column {name!r} holds {ours.describe()} in {train.location}, but "
                f"{theirs.describe()} in {val.location}."
            )
    if ragged := [name for name in names[pad is not None :] if train.spec(name).is_ragged]:
        raise ArgumentError(
            f"{train.location}: fastai cannot batch the ragged column {listing(ragged)}. For x, "
            "pass pad=0.0, or store one vector a row with pool."
        )


@dataclass(frozen=True, eq=False)
class _Cell:
    """Stands for a row of an array column in a DataFrame. `np.asarray` reads it."""

    store: Store
    name: str
    position: int

    def __repr__(self) -> str:
        return f"<row {self.position}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.store[self.name][self.position], dtype)


class _Samples:
    """A dataset with what fastai looks for: a vocabulary, a loss, decoding and an empty copy.

    An exported learner names this class, `_DataLoaders` and `_DataLoader`, and holds the attributes
    of `new_empty()`. So those names are a stored format.
    """

    # An exported learner has none, as its vocabulary is settled.
    _encoder: Encoder | None = None

    def __init__(
        self, store: Store, reading: dict[str, Any], encoder: Encoder | None, split_idx: int
    ) -> None:
        # The Store, the DataFrame or the values that the rows come from.
        self._source: Any = store
        # Set where the labels come from a DataFrame, and `_rows` holds only inputs.
        self._targets: list[Any] | None = None
        self._rows: Any = Dataset(store, **reading)
        self._reading, self._input_dtype = reading, self._rows._converter.fields[0].dtype
        self._classifies, self._encoder = encoder is not None, encoder
        self.n_inp, self.split_idx = 1 if reading["pad"] is None else 2, split_idx
        self.loss_func = MSELossFlat() if len(reading["columns"]) > 1 else None
        if encoder is not None:
            # CategoryMap would drop a NaN, and so move the labels after it.
            labels = [None if label != label else label for label in encoder.classes]
            self.vocab = CategoryMap(labels, sort=False)
            self.c, self.loss_func = len(labels), CrossEntropyLossFlat()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        sample: tuple[Any, ...] = self._rows[index]
        if self._targets is not None:
            sample = *sample, self._targets[index]
        if not self._classifies or len(sample) == self.n_inp:
            return sample
        label = sample[-1].item() if isinstance(sample[-1], torch.Tensor) else sample[-1]
        if is_missing(label) or label not in self.vocab.o2i:
            where = self._rows._view.location if self._targets is None else "DataFrame"
            raise label_error(where, self._reading["columns"][1], label, self.vocab)
        return *sample[:-1], torch.tensor(self.vocab.o2i[label])

    @property
    def items(self) -> Any:
        """A DataFrame of the columns with one value a row, and of `x` and `y` unread if arrays."""
        store = self._source
        if isinstance(store, Store):
            single = [name for name in store.columns if store[name].ndim == 1]
            frame = pd.DataFrame(index=range(len(store)))
            frame = store.select(single).to_pandas(progress=False) if single else frame
            for name in self._reading["columns"]:
                if name in store and name not in single:
                    frame[name] = _cells(store, name)
            self._source = frame
        return self._source

    @contextlib.contextmanager
    def set_split_idx(self, split_idx: int) -> Iterator["_Samples"]:
        """`Learner.tta` asks for the training transforms this way."""
        before, self.split_idx = self.split_idx, split_idx
        try:
            yield self
        finally:
            self.split_idx = before

    def decode(self, sample: tuple[Any, ...], full: bool = True) -> tuple[Any, ...]:
        if not self._classifies or len(sample) == self.n_inp:
            return sample
        label = self.vocab[int(sample[-1])]
        return *sample[:-1], Category(label) if isinstance(label, str) else label

    def new_empty(self) -> "_Samples":
        """Return a copy for `Learner.export`, which holds nothing of the store."""
        empty = self.over([], with_labels=False)
        empty._encoder = None
        return empty

    def over(self, items: Any, *, with_labels: bool) -> "_Samples":
        """Return a copy over another store, a DataFrame, or values in memory."""
        other = copy.copy(self)
        other._source, other._targets = items, None
        names = self._reading["columns"][: 2 if with_labels else 1]
        if isinstance(items, Store):
            other._rows = self._dataset(items, names)
        elif isinstance(items, pd.DataFrame):
            if missing := [name for name in names if name not in items]:
                raise ArgumentError(
                    f"This DataFrame has no column {missing[0]!r}. test_dl takes rows of "
                    "dls.valid_ds.items or of store.to_pandas(); an array, such as "
                    "frame.to_numpy(); or a Store: store.lookup(frame['id']) for stored rows, and "
                    "fst.write(path, fst.table(frame, files={'x': 'file'})) for new files."
                )
            other._rows = self._inputs(list(items[names[0]]))
            other._targets = list(map(self._target, items[names[1]])) if names[1:] else None
        elif names[1:]:
            raise ArgumentError("with_labels needs a Store or a DataFrame, which holds the labels.")
        else:
            other._source = list(items)
            other._rows = self._inputs(other._source)
        return other

    def _dataset(self, store: Store, names: list[str]) -> Dataset:
        dtypes = {name: dtype for name, dtype in self._reading["dtypes"].items() if name in names}
        reading: dict[str, Any] = self._reading | {"columns": names, "dtypes": dtypes}
        return Dataset(store, **reading)

    def _inputs(self, values: list[Any]) -> Any:
        name = self._reading["columns"][0]
        if values and all(type(v) is _Cell and v.store is values[0].store for v in values):
            return self._dataset(values[0].store.take([cell.position for cell in values]), [name])
        rows = [_tensor(value, name, self._input_dtype) for value in values]
        if self.n_inp == 1 or not rows:
            return [(row,) for row in rows]
        length = self._reading["max_length"] or max(map(len, rows))
        return list(zip(*pad_rows(rows, self._reading["pad"], length), strict=True))

    def _target(self, value: Any) -> Any:
        name = self._reading["columns"][1]
        return value if self._classifies else _tensor(value, name, self._reading["dtypes"][name])


def _cells(store: Store, name: str) -> Array:
    # From a list, NumPy would read every cell to learn its shape.
    return np.fromiter((_Cell(store, name, row) for row in range(len(store))), object, len(store))


def _tensor(value: Any, name: str, dtype: Any) -> torch.Tensor:
    # Plain fastai would want the row inside a tuple.
    value = value[0] if isinstance(value, tuple) else value
    value = value[name] if isinstance(value, pd.Series) and name in value else value
    if isinstance(value, str | os.PathLike):
        raise ArgumentError(f"To predict, pass the values that {value!r} holds, not its name.")
    row = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))
    if not (dtype.is_floating_point or dtype.is_complex or (finite := row.isfinite()).all()):
        reason = f"which has no value as {dtype}"
        raise missing_error("The data in memory", name, row[~finite][0].item(), reason)
    return row.to(dtype)


class _DataLoaders(DataLoaders):  # type: ignore[misc]
    def test_dl(
        self, test_items: Any, rm_type_tfms: Any = None, with_labels: bool = False, **options: Any
    ) -> Any:
        """Return a loader for prediction, over a Store, a DataFrame or rows in memory."""
        return self.valid.new(self.valid_ds.over(test_items, with_labels=with_labels), **options)


class _DataLoader(TfmdDL):  # type: ignore[misc]
    """Features cannot draw themselves as fastai's images do, so they are shown in tables."""

    def before_iter(self) -> None:
        super().before_iter()
        if isinstance(self.dataset, _Samples) and self.dataset._encoder:
            self.dataset._encoder.check()
        # Importing it here would change pandas' options. An Interpretation starts with a pass.
        if module := sys.modules.get("fastai.interpret"):
            _patch_top_losses(module.Interpretation)

    def show_batch(self, b: Any = None, max_n: int = 9, show: bool = True, **options: Any) -> Any:
        shown = super().show_batch(b, max_n=max_n, show=False, **options)
        return _show(self._table(shown[2])) if show else shown

    def show_results(self, b: Any, out: Any, max_n: int = 9, show: bool = True, **_: Any) -> Any:
        shown = super().show_results(b, out, max_n=max_n, show=False)
        predicted = [_plain(outputs[0]) for outputs in shown[3]]
        return _show(self._table(shown[2]).assign(predicted=predicted)) if show else shown

    def _table(self, samples: Any) -> Any:
        rows = [[_plain(value) for value in (s[0], *s[self.n_inp :])] for s in samples]
        return pd.DataFrame(rows, columns=["input", "target"][: len(rows[0])])


@functools.cache
def _patch_top_losses(interpretation: Any) -> None:
    """fastai's own hook for this plot is not given the items, which say what each row is."""
    original = interpretation.plot_top_losses

    @functools.wraps(original)
    def plot(self: Any, k: Any, largest: bool = True, **options: Any) -> Any:
        if isinstance(self.dl.dataset, _Samples):
            return _show(_top_losses(self, k, largest))
        return original(self, k, largest, **options)

    interpretation.plot_top_losses = plot


def _top_losses(interpretation: Any, k: Any, largest: bool) -> Any:
    dataset = interpretation.dl.dataset
    chosen = slice(k) if isinstance(k, numbers.Integral) else list(k)
    losses, positions = (ranked[chosen] for ranked in interpretation.top_losses(None, largest))
    _, scores, _, decoded, _ = interpretation[positions]
    table = dataset.items.iloc[positions.tolist()].drop(columns=dataset._reading["columns"][0])
    if dataset._classifies:
        labels = [dataset.vocab[code] for code in decoded.tolist()]
        table = table.assign(predicted=labels, probability=scores.max(-1).values.tolist())
    else:
        table = table.assign(predicted=list(map(_plain, decoded)))
    return table.assign(loss=losses.tolist())


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() == 1:
        return value.item()
    return np.array2string(to_np(value.flatten()), precision=3, threshold=6)


def _show(table: Any) -> None:
    table = table.map(lambda value: printable(value) if isinstance(value, str) else value)
    if in_notebook():
        display_df(table)
    else:
        print(table.to_string())
