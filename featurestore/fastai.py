"""fastai `DataLoaders` over stores."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from featurestore._base.arguments import DEFAULT_MEMORY, Size, listing, parse_size, whole_number
from featurestore._base.optional import require
from featurestore._base.rows import Array
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.view import View
from featurestore._read.scan import unique
from featurestore._store import Store, view_of

require("fastai", "fst.fastai")

import torch  # noqa: E402
from fastai.data.core import DataLoaders  # noqa: E402
from fastai.data.transforms import Category, CategoryMap  # noqa: E402
from fastai.losses import CrossEntropyLossFlat, MSELossFlat  # noqa: E402

from featurestore.torch import Dataset  # noqa: E402
from featurestore.torch._tensors import pad_rows  # noqa: E402

__all__ = ["dataloaders"]


def dataloaders(
    train: Store,
    val: Store | None = None,
    *,
    x: str = "x",
    y: str | None = "y",
    bs: int = 64,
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
    >>> dls = fst.fastai.dataloaders(train, val, bs=64)  # doctest: +SKIP
    >>> Learner(dls, torch.nn.Linear(2048, dls.c)).fit(3)  # doctest: +SKIP
    """
    val = train.take(slice(0)) if val is None and isinstance(train, Store) else val
    views = view_of(train, "train"), view_of(val, "val")
    names = [x] if y is None else [x, y]
    _check_columns(views, names, pad)
    if not len(train):
        raise ArgumentError(f"{views[0].location}: train has no rows.")
    floats = {name: torch.float32 for name in names if views[0].spec(name).dtype.kind == "f"}
    dtypes, labels = floats | dict(dtypes or {}), None
    if y is not None and y not in dtypes:
        spec, budget = views[0].spec(y), parse_size(memory)
        if spec.row_shape:
            dtypes[y] = torch.float32
        else:
            wholes = {view.whole().select([y]).fingerprint: view.whole() for view in views}
            labels = np.unique(np.concatenate([unique(v, y, budget) for v in wholes.values()]))
    reading = {"columns": names, "dtypes": dtypes, "pad": pad, "max_length": max_length}
    sets = [_Samples(Store(view), reading, labels, number) for number, view in enumerate(views)]
    size = whole_number(bs, "bs", minimum=1)
    # fastai drops a short last batch in training, which would leave a small store with none.
    options = {"num_workers": 0, "drop_last": (len(train) >= size, False)} | options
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


class _Samples:
    """A dataset with what fastai looks for: a vocabulary, a loss, decoding and an empty copy."""

    def __init__(
        self, store: Store, reading: dict[str, Any], labels: Array | None, split_idx: int
    ) -> None:
        self._rows: Any = Dataset(store, **reading)
        self._reading, self._input_dtype = reading, self._rows._converter.fields[0].dtype
        self._classifies = labels is not None
        self.n_inp, self.split_idx = 1 if reading["pad"] is None else 2, split_idx
        self.loss_func = MSELossFlat() if len(reading["columns"]) > 1 else None
        if labels is not None:
            self.vocab = CategoryMap(labels.tolist(), sort=False)
            self.c, self.loss_func = len(labels), CrossEntropyLossFlat()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        sample: tuple[Any, ...] = self._rows[index]
        if not self._classifies or len(sample) == self.n_inp:
            return sample
        label = sample[-1] if isinstance(sample[-1], str) else sample[-1].item()
        if label not in self.vocab.o2i:
            raise SchemaError(f"The label {label!r} is not one of {listing(self.vocab)}.")
        return *sample[:-1], torch.tensor(self.vocab.o2i[label])

    def decode(self, sample: tuple[Any, ...], full: bool = True) -> tuple[Any, ...]:
        if not self._classifies or len(sample) == self.n_inp:
            return sample
        label = self.vocab[int(sample[-1])]
        return *sample[:-1], Category(label) if isinstance(label, str) else label

    def new_empty(self) -> "_Samples":
        """Return a copy for `Learner.export`, which holds nothing of the store."""
        return self.over([], with_labels=False)

    def over(self, items: Any, *, with_labels: bool) -> "_Samples":
        """Return a copy over another store, or over values in memory."""
        other = copy.copy(self)
        if isinstance(items, Store):
            names = self._reading["columns"][: 2 if with_labels else 1]
            dtypes = {name: d for name, d in self._reading["dtypes"].items() if name in names}
            reading: dict[str, Any] = self._reading | {"columns": names, "dtypes": dtypes}
            other._rows = Dataset(items, **reading)
        elif with_labels:
            raise ArgumentError("with_labels needs a Store, which holds the labels.")
        else:
            other._rows = self._inputs([self._tensor(item) for item in items])
        return other

    def _tensor(self, item: Any) -> torch.Tensor:
        # Plain fastai would want the row inside a tuple.
        item = item[0] if isinstance(item, tuple) else item
        if isinstance(item, str | os.PathLike):
            raise ArgumentError(f"To predict, pass the values that {item!r} holds, not its name.")
        row = item.detach() if isinstance(item, torch.Tensor) else torch.tensor(np.array(item))
        return row.to(self._input_dtype)

    def _inputs(self, rows: list[torch.Tensor]) -> list[tuple[torch.Tensor, ...]]:
        if self.n_inp == 1 or not rows:
            return [(row,) for row in rows]
        length = self._reading["max_length"] or max(map(len, rows))
        return list(zip(*pad_rows(rows, self._reading["pad"], length), strict=True))


class _DataLoaders(DataLoaders):  # type: ignore[misc]
    def test_dl(
        self, test_items: Any, rm_type_tfms: Any = None, with_labels: bool = False, **options: Any
    ) -> Any:
        """Return a loader for prediction, over a Store or over rows in memory."""
        return self.valid.new(self.valid_ds.over(test_items, with_labels=with_labels), **options)
