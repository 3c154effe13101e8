"""Stored rows as the tuples or dicts of tensors that `Dataset` and `loader` hand out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from featurestore._base.arguments import listing, names_of
from featurestore._base.rows import Array, Batch, Ragged, Rows, dense, lengths_name
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._format.decoder import BFLOAT16_BITS, bfloat16_bits, can_narrow
from featurestore._format.schema import ColumnSpec
from featurestore._plan.view import View
from featurestore._read.epochs import Padding
from featurestore.torch._classes import Encoder, missing_error

Names: TypeAlias = str | Iterable[str]
Encode: TypeAlias = Names | Mapping[str, Any]
Transform: TypeAlias = Callable[[Any], Any]


@dataclass(frozen=True)
class Field:
    """One place in a sample. Without a `dtype` it is text or bytes."""

    name: str
    location: str
    dtype: torch.dtype | None
    ragged: bool
    encoder: Encoder | None
    # Whether a loader may read it as `BFLOAT16_BITS`, and so never widen it.
    is_narrow: bool = False

    def convert(self, values: Array) -> Any:
        if self.dtype is None:
            return values.tolist()
        if self.is_narrow and values.dtype == BFLOAT16_BITS:
            return torch.from_numpy(values).view(torch.bfloat16)
        if self.encoder is not None:
            values = self.encoder.encode(values)
        elif values.dtype.kind in "mM":
            self._require_finite(values)
            values = values.view(np.int64)
        elif values.dtype.kind == "f" and not (
            self.dtype.is_floating_point or self.dtype.is_complex
        ):
            self._require_finite(values)
        elif values.dtype == np.uint64 and self.dtype == torch.int64 and (values >> 63).any():
            raise ArgumentError(
                f"{self.location}: column {self.name!r} holds {values.max()}, which is too large "
                f"for int64. Pass dtypes={{{self.name!r}: torch.uint64}}."
            )
        tensor = torch.from_numpy(values)
        return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)

    def _require_finite(self, values: Array) -> None:
        if not (finite := np.isfinite(values)).all():
            reason = f"which has no value as {self.dtype}"
            raise missing_error(self.location, self.name, values[~finite][0].item(), reason)

    def split(self, rows: Rows, max_length: int | None) -> Iterator[Any]:
        """Convert each row in turn. No tensor is a view, which would be pickled with its base."""
        if isinstance(rows, Ragged):
            spans = pairwise(rows.bounds.tolist())
            return (self.convert(rows.values[a:b][:max_length]) for a, b in spans)
        if rows.ndim > 1:
            return map(self.convert, rows)
        converted = self.convert(rows)
        each: list[Any] = converted if self.dtype is None else torch.ops.aten.unbind_copy(converted)
        return iter(each)


@dataclass(frozen=True)
class Converter:
    """Makes samples and batches. `transform` sees ragged rows before they are cut or padded."""

    fields: tuple[Field, ...]
    padding: Padding
    transform: Transform | None
    as_dict: bool
    collate: Transform | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(field.name for field in self.fields))

    @property
    def ragged(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields if field.ragged)

    @property
    def encoders(self) -> list[Encoder]:
        return [field.encoder for field in self.fields if field.encoder]

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None or self.collate is not None

    @property
    def read_length(self) -> int | None:
        """How much of a ragged row is needed. A transform gets all of it."""
        return self.padding.max_length if self.transform is None else None

    def sample(self, row: Mapping[str, Any]) -> Any:
        """Return one row, as `read_row` gives it, transformed and not padded."""
        values = []
        for field in self.fields:
            value = row[field.name]
            if field.ragged:
                value = value[: self.read_length]
            values.append(
                field.convert(np.asarray(value, object if isinstance(value, str | bytes) else None))
            )
        return self._sample(values)

    def samples(self, rows: Batch) -> list[Any]:
        """Return each row, transformed and not padded."""
        columns = (field.split(rows[field.name], self.read_length) for field in self.fields)
        # Not `map`, which would take a StopIteration from the transform for the batch's end.
        return [self._sample(values) for values in zip(*columns, strict=True)]

    def _sample(self, values: Sequence[Any]) -> Any:
        sample: Any = tuple(values)
        if self.as_dict:
            sample = {field.name: value for field, value in zip(self.fields, values, strict=True)}
        if self.transform is None:
            return sample
        try:
            sample = self.transform(sample)
        except (TypeError, AttributeError) as error:
            # torchvision's transforms get the input alone, so this is a common mistake.
            error.add_note(f"A transform gets the whole sample, as one {type(sample).__name__}.")
            raise
        return sample if self.padding.max_length is None else self._cut(sample, values)

    def _cut(self, sample: Any, given: Sequence[Any]) -> Any:
        """Cut the ragged rows that a transform has made of the `given` values."""
        most, entries = self.padding.max_length, self._entries(sample)
        axes = {f.name: getattr(v, "ndim", 0) for f, v in zip(self.fields, given, strict=True)}
        for number, (name, row) in enumerate(entries):
            # A row that has lost an axis was pooled, and has no items left to cut.
            has_items = name in self.ragged and getattr(row, "ndim", axes[name]) >= axes[name]
            if has_items and hasattr(row, "__len__") and most is not None and len(row) > most:
                cut = row[:most]
                entries[number] = name, cut.clone() if isinstance(cut, torch.Tensor) else cut
        return self._packed(entries)

    def batch(self, rows: Batch) -> Any:
        if self.runs_user_code:
            return (self.collate or self._collate)(self.samples(rows))
        entries: list[tuple[str, Any]] = []
        pad, max_length = self.padding.pad, self.padding.max_length
        for field in self.fields:
            name, values = field.name, rows[field.name]
            if not field.ragged:
                entries.append((name, field.convert(dense(values))))
            elif not isinstance(values, Ragged):  # It was padded as it was read.
                lengths = dense(rows[lengths_name(name)])
                entries += _with_lengths(name, field.convert(values), torch.from_numpy(lengths))
            elif pad is None:
                entries.append((name, list(field.split(values, max_length))))
            else:
                is_bits = field.is_narrow and values.values.dtype == BFLOAT16_BITS
                fill = bfloat16_bits(np.array([pad], np.float32))[0] if is_bits else pad
                padded, lengths = values.padded(fill, max_length)
                entries += _with_lengths(name, field.convert(padded), torch.from_numpy(lengths))
        return self._packed(entries)

    def padded(self, sample: Any, length: int) -> Any:
        """Return a sample with its ragged rows at one length, each followed by its own."""
        entries: list[tuple[str, Any]] = []
        for name, value in self._entries(sample):
            if name in self.ragged:
                stacked, lengths = pad_rows([value], self.padding.pad, length)
                entries += _with_lengths(name, stacked[0], lengths[0])
            else:
                entries.append((name, value))
        return self._packed(entries)

    def _collate(self, samples: list[Any]) -> Any:
        if not self.ragged:
            return stack_samples(samples)
        entries: list[tuple[str, Any]] = []
        first, *_ = map(self._entries, samples)
        for number, (name, _) in enumerate(first):
            rows = [sample[name if self.as_dict else number] for sample in samples]
            if name not in self.ragged:
                entries.append((name, _stack(rows)))
            elif self.padding.pad is None:
                entries.append((name, rows))
            else:
                length = max(map(len, rows))
                entries += _with_lengths(name, *pad_rows(rows, self.padding.pad, length))
        return self._packed(entries)

    def _entries(self, sample: Any) -> list[tuple[str, Any]]:
        """Name the values of a transformed sample, so that the ragged ones can be found."""
        names = [field.name for field in self.fields]
        if self.as_dict and isinstance(sample, Mapping) and set(self.ragged) <= set(sample):
            return list(sample.items())
        if not self.as_dict and isinstance(sample, tuple | list) and len(sample) == len(names):
            return list(zip(names, sample, strict=True))
        wanted = f"a tuple with one item for each of {listing(names)}"
        if self.as_dict:
            wanted = f"a dict that keeps {listing(self.ragged)}"
        raise ArgumentError(
            f"With the ragged column {self.ragged[0]!r}, transform must return {wanted}, so that "
            f"the ragged one can be found. It returned {sample!r:.80}."
        )

    def _packed(self, entries: list[tuple[str, Any]]) -> Any:
        return dict(entries) if self.as_dict else tuple(value for _, value in entries)


def _with_lengths(name: str, padded: Any, lengths: torch.Tensor) -> list[tuple[str, Any]]:
    return [(name, padded), (lengths_name(name), lengths)]


def stack_samples(samples: list[Any]) -> Any:
    """Collate as torch does, but keep a tuple a tuple, and the texts of a row together."""
    if all(type(sample) in (tuple, list) for sample in samples):
        return tuple(map(_stack, zip(*samples, strict=True)))
    if all(type(sample) is dict for sample in samples):
        return {name: _stack([sample[name] for sample in samples]) for name in samples[0]}
    return default_collate(samples)


def check_callable(value: Any, name: str) -> None:
    if value is not None and not callable(value):
        raise ArgumentTypeError(f"{name} must be a function, not {value!r:.80}.")


def fields_of(
    view: View, columns: Names | None, dtypes: Any, encode: Encode | None, memory: int
) -> tuple[Field, ...]:
    """Check options as users give them, and find the classes of the columns to encode."""
    if columns is None:
        columns = ("x", "y") if {"x", "y"} <= set(view.columns) else view.columns
    if not (names := names_of(columns)):
        raise ArgumentError(f"{view.location}: there is no column to load.")
    if not isinstance(dtypes, Mapping | None):
        raise ArgumentTypeError(f"dtypes is given by column, as in dtypes={{'x': {dtypes}}}.")
    if not isinstance(encode, Mapping):
        encode = dict.fromkeys(() if encode is None else names_of(encode))
    dtypes = dtypes or {}
    for option, given in (("dtypes", dtypes), ("encode", encode)):
        if strays := [name for name in given if name not in names]:
            raise ArgumentError(
                f"{view.location}: {option} names {listing(strays)}, but the columns to load "
                f"are {listing(names)}."
            )
    fields = []
    for spec in map(view.spec, names):
        name, dtype, encoder = spec.name, _default_dtype(spec), None
        column = f"{view.location}: column {name!r}"
        if name in encode:
            if spec.is_ragged:
                raise ArgumentError(f"{column} is ragged, and cannot be encoded.")
            option = f"encode={{{name!r}: ...}}"
            dtype, encoder = torch.int64, Encoder.of([view], name, encode[name], memory, option)
        elif spec.dtype.kind in "mM" and name not in dtypes:
            raise ArgumentError(
                f"{column} holds {spec.dtype}, which torch has no dtype for. Leave it out with "
                f"columns=, or get the counts of its unit with dtypes={{{name!r}: torch.int64}}."
            )
        if name in dtypes:
            if dtype is None:
                raise ArgumentError(
                    f"{column} holds text, which has no torch dtype. For integer codes, pass "
                    f"encode={name!r}."
                )
            dtype = _torch_dtype(dtypes[name])
        arrays = (snapshot.by_name[name].values for snapshot in view.snapshots)
        is_narrow = dtype == torch.bfloat16 and encoder is None and all(map(can_narrow, arrays))
        fields.append(Field(name, view.location, dtype, spec.is_ragged, encoder, is_narrow))
    return tuple(fields)


def _default_dtype(spec: ColumnSpec) -> torch.dtype | None:
    if spec.values.is_text:
        return None
    if spec.dtype.kind in "mM" or (spec.dtype.kind in "iu" and not spec.row_shape):
        return torch.int64
    return torch.float32 if spec.dtype == np.float16 else _torch_dtype(spec.dtype)


def _torch_dtype(given: Any) -> torch.dtype:
    """Take a torch dtype, the name of one, or a NumPy dtype."""
    dtype = given
    if isinstance(given, str):
        dtype = getattr(torch, given.removeprefix("torch."), None)
    elif isinstance(given, np.dtype | type):
        dtype = getattr(torch, np.dtype(given).name, None)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentTypeError(f"dtypes takes dtypes such as torch.float16, not {given!r:.80}.")
    return dtype


def _is_text(item: Any) -> bool:
    return _is_text(item[0]) if isinstance(item, list) and item else isinstance(item, str | bytes)


def _stack(items: Sequence[Any]) -> Any:
    return list(items) if _is_text(items[0]) else default_collate(list(items))


def pad_rows(rows: Sequence[Any], fill: Any, length: int) -> tuple[Any, torch.Tensor]:
    rows = [row[:length] for row in rows]
    lengths = torch.tensor([len(row) for row in rows])
    if isinstance(fill, str | bytes):
        return [[*row, *[fill] * (length - len(row))] for row in rows], lengths
    first = torch.as_tensor(rows[0])
    out = first.new_full((len(rows), length, *first.shape[1:]), fill)
    for target, row in zip(out, rows, strict=True):
        target[: len(row)] = torch.as_tensor(row)
    return out, lengths
