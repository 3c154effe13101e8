"""From a list of samples to a model's inputs, and the columns to store beside its output."""

import copy
import itertools
import math
import os
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from featurestore._base.arguments import listing, names_of
from featurestore._errors import ArgumentError, SchemaError, SourceError
from featurestore.torch._extract.inputs import Inputs
from featurestore.torch._extract.masks import find_padding, names_padding
from featurestore.torch._extract.model import is_refusal
from featurestore.torch._extract.nested import (
    batch_axis,
    is_flat,
    is_opaque,
    leaves,
    map_leaves,
    tuple_like,
    unpacked,
)
from featurestore.torch._extract.tolerance import agree

TARGET_KEYS = ("y", "label", "labels", "target", "targets")
# The first samples are all collated by themselves too. Of each later batch, two are.
_COMPARED = 64
# A collate_fn that normalises may sum in another order when it pads.
_TOLERANCE = 1e-5


class Group(NamedTuple):
    """Samples that can share a forward pass. Each column has an entry for each."""

    inputs: Inputs
    columns: dict[str, Any]
    # Whether its batch was collated one sample at a time, as `collate_fn` failed its check.
    collated_apart: bool = False

    def row(self, row: int) -> "Group":
        return Group(self.inputs.row(row), {n: [each[row]] for n, each in self.columns.items()})


@dataclass
class Collate:
    """`parameters` are the model's names for the inputs in a tuple.

    `x` names the entries of a sample that are its input. `collate_fn` then gets only those.
    """

    collate_fn: Callable[[Any], Any] | None
    kept: tuple[str, ...]
    parameters: tuple[str, ...]
    x: str | tuple[str, ...] | None = None
    _seen: int = 0
    _apart: bool = False
    # How many axes each tensor has in a batch of several samples.
    _ndims: dict[Any, int] = field(default_factory=dict)

    def __call__(self, samples: list[Any]) -> list[Group]:
        if self.collate_fn is None:
            return self._stacked(samples)
        if not self._apart:
            batch = self._collated(samples)
            if checked := batch if len(samples) == 1 else self._checked(batch, samples):
                return [checked]
            self._apart = True
        return [self._collated([sample])._replace(collated_apart=True) for sample in samples]

    def _stacked(self, samples: list[Any]) -> list[Group]:
        """Padding would change a model's output, so only neighbours of equal shape go together."""
        split = [self._separated(sample, []) for sample in samples]
        pairs = [(_as_tensors(inputs), columns) for inputs, columns in split]
        groups = []
        for _, run in itertools.groupby(pairs, lambda pair: _shapes(pair[0])):
            inputs, extras = zip(*run, strict=True)
            values = map_leaves(lambda _, leaf: leaf, default_collate(list(inputs)))
            columns = {name: [_plain(extra[name]) for extra in extras] for name in extras[0]}
            groups.append(self._group(values, len(extras), columns))
        return groups

    def _collated(self, samples: list[Any]) -> Group:
        assert self.collate_fn is not None
        rows = len(samples)
        # A collate_fn may pop labels or pad in place, and may see a sample more than once.
        given = _copied(samples if self.x is None else list(map(self._input_of, samples)))
        batch = self._separated(unpacked(self.collate_fn(given)), samples)
        values, columns = self._unsqueezed(batch, rows)
        for name, column in columns.items():
            if isinstance(column, Tensor) and batch_axis(column, rows):
                columns[name] = column.transpose(0, 1)
            elif not hasattr(column, "__len__") or not getattr(column, "ndim", 1):
                columns[name] = [column]
            if len(columns[name]) != rows:
                raise SchemaError(
                    f"collate_fn gave {len(columns[name])} entries of {name!r} for {rows} samples, "
                    "but each sample is stored as one row. Filter or split the samples in the "
                    "dataset, and not in collate_fn."
                )
        return self._group(values, rows, columns)

    def _unsqueezed(self, batch: Any, rows: int) -> Any:
        """Put back the batch axis, which `squeeze()` drops from a batch of one."""
        ndims = {path: leaf.ndim for path, leaf in leaves(batch) if isinstance(leaf, Tensor)}
        if rows > 1:
            self._ndims = ndims
        lost = {path for path, ndim in ndims.items() if ndim + 1 == self._ndims.get(path)}
        if not lost:
            return batch
        return map_leaves(lambda path, leaf: leaf[None] if path in lost else leaf, batch)

    def _group(self, values: Any, rows: int, columns: dict[str, Any]) -> Group:
        paddings = find_padding(values, rows, self.parameters)
        if not paddings and "y" in columns and not isinstance(values, Mapping):
            self._refuse_mask_as_target(values, rows, columns["y"])
        return Group(Inputs(values, rows, paddings), columns)

    def _refuse_mask_as_target(self, values: Any, rows: int, targets: Any) -> None:
        given = values if isinstance(values, tuple) else (values,)
        name = "".join(self.parameters[len(given) : len(given) + 1])
        if not names_padding(name) or not all(map(_can_stack, targets)):
            return
        if isinstance(targets[0], str) or len(set(map(np.shape, targets))) > 1:
            return
        last = torch.stack([torch.as_tensor(target) for target in targets])
        if ("mask" in name) == (last.ndim > 1) and any(
            padding.pads for padding in find_padding((*given, last), rows)
        ):
            raise ArgumentError(
                f"The last item of a sample is its target, but it looks like the model's {name!r}, "
                "and without that the padding would be stored. Give samples as dicts, such as "
                f"{{{self.parameters[0]!r}: ..., {name!r}: ...}}, or end each with a target."
            )

    def _checked(self, batch: Group, samples: list[Any]) -> Group | None:
        """Return the batch, if its rows are what their samples give by themselves."""
        inputs, rows = batch.inputs, len(samples)
        opaque = any(is_opaque(leaf) for _, leaf in leaves(inputs.values))
        smallest = min(range(rows), key=lambda row: _size(samples[row]))
        few = {smallest, (self._seen // rows) % rows}
        compared = range(rows) if opaque or self._seen < _COMPARED else sorted(few)
        self._seen += rows
        singles = {row: self._alone(samples[row], opaque) for row in compared}
        prepadded = True
        for row, single in singles.items():
            sliced = batch.row(row)
            if not all(padding.real.any() for padding in sliced.inputs.paddings):
                continue
            if not _same(sliced, single, only_columns=opaque):
                return None
            steps = [[p.steps for p in each.inputs.paddings] for each in (sliced, single)]
            prepadded &= not sliced.inputs.kind.pads or steps[0] == steps[1]
        alone = [single.inputs for single in singles.values()] if opaque else []
        return Group(replace(inputs, prepadded=prepadded, singles=alone), batch.columns)

    def _alone(self, sample: Any, opaque: bool) -> Group:
        try:
            return self._collated([sample])
        except Exception as error:
            if opaque or not is_refusal(error):
                raise
        # It needs several samples.
        return self._collated([sample, sample]).row(0)

    def _input_of(self, sample: Any) -> Any:
        assert self.x is not None
        entries = sample if isinstance(sample, Mapping) else {}
        if absent := [name for name in names_of(self.x) if name not in entries]:
            raise ArgumentError(
                f"x names {listing(absent)}, but the entries of the samples are "
                f"{listing(entries) or 'none'}. It needs a Store, a DataFrame or samples that are "
                "dicts."
            )
        return entries[self.x] if isinstance(self.x, str) else {n: entries[n] for n in self.x}

    def _separated(self, item: Any, samples: list[Any]) -> tuple[Any, dict[str, Any]]:
        """Split a sample, or the batch of these `samples`, into inputs and columns."""
        samples = list(samples)
        if self.x is None:
            inputs, columns = _separate(item)
        else:
            inputs, columns = (item, {}) if samples else (self._input_of(item), _labels(item))
        # A collate_fn often returns only what the model takes.
        for name in _labels(samples[0]) if samples else ():
            if name not in columns:
                columns[name] = [_plain(_labels(sample)[name]) for sample in samples]
        entries = self.entries(item) if self.kept else {}
        for name in self.kept:
            if name in entries:
                columns[name] = entries[name]
            elif samples and name in self.entries(samples[0]):
                columns[name] = [_plain(self.entries(sample)[name]) for sample in samples]
            else:
                known = dict.fromkeys([*entries, *(self.entries(samples[0]) if samples else [])])
                raise ArgumentError(
                    f"keep names {name!r}, but the entries of the samples are {listing(known)}. "
                    "Have the dataset or collate_fn return dicts."
                )
        if self.kept and isinstance(inputs, Mapping):
            unused = [n for n in self.kept if n not in self.parameters and n != "x" and n in inputs]
            if [key for key in inputs if key not in unused] == ["x"]:
                return inputs["x"], columns
            # Words, paths and the like need not be batched in order to be stored.
            unused = [n for n in unused if not samples and not _can_stack(inputs[n])]
            inputs = {key: value for key, value in inputs.items() if key not in unused}
        return inputs, columns

    def entries(self, item: Any) -> dict[str, Any]:
        """Return what `keep` can name in a sample or a batch."""
        if isinstance(item, str):
            return {"text": item}
        if isinstance(item, Mapping):
            return dict(item)
        inputs, _ = _separate(item)
        if isinstance(inputs, str | Mapping):
            return self.entries(inputs)
        parts = inputs if isinstance(inputs, tuple) and not is_flat(inputs) else (inputs,)
        return dict(zip(self.parameters, parts, strict=False))


def unpadded_columns(
    columns: dict[str, Any], inputs: Inputs, ragged: Collection[str]
) -> dict[str, Any]:
    """Cut the padding off those ragged columns that have an entry for each step of the inputs."""

    def cut(name: str, row: int, value: Any) -> Any:
        steps = len(value) if isinstance(value, list | tuple) or np.ndim(value) else None
        fitting = [padding for padding in inputs.paddings if padding.steps == steps]
        # Of several masks with as many steps, the one that covers an input of this name.
        fitting.sort(key=lambda padding: not any(path[-1:] == (name,) for path in padding.axes))
        if not fitting:
            return value
        real = fitting[0].real[row].numpy()
        if isinstance(value, Tensor | np.ndarray):
            return value[real]
        return list(itertools.compress(value, real))

    return {
        name: [cut(name, row, value) for row, value in enumerate(column)]
        if name in ragged and inputs.paddings
        else column
        for name, column in columns.items()
    }


def joined_columns(groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if len(groups) == 1:
        return groups[0]
    return {name: [_plain(value) for each in groups for value in each[name]] for name in groups[0]}


def _separate(item: Any) -> tuple[Any, dict[str, Any]]:
    """Split a sample or a batch into the model's inputs, and its target and id."""
    if isinstance(item, Mapping):
        keys = {"y": next((key for key in TARGET_KEYS if key in item), None), "id": "id"}
        keys = {column: key for column, key in keys.items() if key in item}
        inputs = {key: value for key, value in item.items() if key not in keys.values()}
        columns = {column: item[key] for column, key in keys.items()}
        return inputs["x"] if list(inputs) == ["x"] else inputs, columns
    if not isinstance(item, tuple | list) or _is_numbers(item):
        return item, {}
    if len(item) == 1:
        return item[0], {}
    return item[0] if len(item) == 2 else tuple(item[:-1]), {"y": item[-1]}


def _labels(sample: Any) -> dict[str, Any]:
    """Return a sample's target and id. An array at the end of a tuple may be an input instead."""
    columns = _separate(sample)[1]
    target = columns.get("y")
    is_scalar = isinstance(target, str | int | float) or getattr(target, "ndim", 1) == 0
    return columns if is_scalar or isinstance(sample, Mapping) else {}


def _same(a: Group, b: Group, *, only_columns: bool) -> bool:
    """Whether two batches of one hold the same values, but for their padding."""

    def contents(group: Group) -> dict[Any, Any]:
        entries = {name: [column[0]] for name, column in group.columns.items()}
        columns = unpadded_columns(entries, group.inputs, entries)
        values = None if only_columns else group.inputs.stripped().values
        return {path: leaf for path, leaf in leaves((values, columns)) if not is_opaque(leaf)}

    ours, theirs = contents(a), contents(b)
    return ours.keys() == theirs.keys() and all(
        agree([leaf], [theirs[path]], _TOLERANCE) for path, leaf in ours.items()
    )


def _copied(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.clone()
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    if type(item) in (list, tuple) and item and not isinstance(item[0], int | float):
        return type(item)(map(_copied, item))
    return copy.copy(item) if isinstance(item, np.ndarray | list | UserDict) else item


def _size(item: Any) -> int:
    """The smallest sample is the likeliest to be padded."""
    if isinstance(item, Mapping):
        return sum(map(_size, item.values()))
    if isinstance(item, list | tuple) and item and not isinstance(item[0], int | float):
        return sum(map(_size, item))
    if isinstance(item, Tensor | np.ndarray):
        return math.prod(item.shape)
    return len(item) if isinstance(item, str | list | tuple) else 0


def _is_numbers(item: Any) -> bool:
    """Whether this is a list of numbers, such as token ids, and not a list of a sample's parts."""
    while isinstance(item, list) and item and all(isinstance(part, list) for part in item):
        item = item[0]
    return isinstance(item, list) and all(isinstance(part, int | float) for part in item)


def _can_stack(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "biufc"
    return isinstance(item, Tensor | str | int | float) or _is_numbers(item)


def _as_tensors(item: Any) -> Any:
    if isinstance(item, Tensor | str | int | float | np.generic):
        return item
    if isinstance(item, np.ndarray):
        return torch.from_numpy(np.array(item, item.dtype.newbyteorder("="), order="C"))
    if _is_numbers(item):
        return torch.tensor(item)
    if isinstance(item, Mapping):
        return {key: _as_tensors(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return tuple_like(item, map(_as_tensors, item))
    raise SourceError(
        f"The dataset's samples hold a {type(item).__name__}, which cannot be batched. Have the "
        "dataset return tensors, or pass a collate_fn that turns a list of samples into a batch."
    )


def _shapes(item: Any) -> Any:
    """This and `_size` run on every sample, for which `leaves` is too slow."""
    if isinstance(item, Mapping):
        return {key: _shapes(value) for key, value in item.items()}
    return list(map(_shapes, item)) if isinstance(item, tuple) else getattr(item, "shape", None)


def _plain(value: Any) -> Any:
    """A worker would send each small tensor through a shared file of its own."""
    if isinstance(value, Tensor) and value.dtype != torch.bfloat16:
        return value.numpy(force=True).copy()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
