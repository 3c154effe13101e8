"""Several columns side by side as one `x` or `y`, with text one-hot encoded."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._compute.batches import scan
from featurestore._compute.data import Block, Categories, Data, Layout, LazyBlock
from featurestore._errors import SchemaError
from featurestore._format.meanings import are_numbered
from featurestore._plan.budget import input_memory
from featurestore._plan.plan import Order
from featurestore._plan.view import View

# One-hot rows are dense, so more categories than this would outweigh any embedding.
_MOST_CATEGORIES = 10_000
# Text is an id if this share of the rows have a value of their own. A few rows cannot tell.
_ID_SHARE, _ID_ROWS = 0.9, 20


@dataclass(frozen=True, eq=False)
class Field:
    """One column of a list. `role` is its role in the source, and `empty` has none of its rows."""

    role: str
    name: str
    empty: Array
    stored_names: Sequence[str] = ()
    categories: Categories | None = None

    @property
    def is_text(self) -> bool:
        return self.empty.dtype.kind in "OUT"

    @property
    def items(self) -> int:
        return math.prod(self.empty.shape[1:])

    @property
    def width(self) -> int:
        return self.items if self.categories is None else sum(map(len, self.categories))

    def feature_names(self, *, qualified: bool) -> list[str]:
        names = list(self.stored_names)
        if len(names) != self.items or are_numbered(names):
            places = range(self.items)
            names = [self.name] if self.items == 1 else [f"{self.name}[{n}]" for n in places]
        elif qualified:
            names = [f"{self.name}[{name}]" for name in names]
        if self.categories is None:
            return names
        pairs = zip(names, self.categories, strict=True)
        return [f"{name}={value}" for name, values in pairs for value in values]

    @functools.cached_property
    def _places(self) -> list[dict[str, int]]:
        place = itertools.count()
        return [{value: next(place) for value in values} for values in self.categories or ()]

    def fill(self, out: Array, rows: Array) -> None:
        """Write the features of these rows."""
        rows = rows.reshape(len(rows), self.items)
        if rows.dtype.kind in "mM":
            # Seconds, so that stores with other units agree. NaT becomes NaN.
            rows = (rows - rows.dtype.type(0, "s")) / np.timedelta64(1, "s")
        out[:] = rows if self.categories is None else 0
        for places, texts in zip(self._places, rows.T, strict=False):
            codes = np.fromiter(map(places.get, texts, itertools.repeat(-1)), np.int64, len(rows))
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1


@dataclass(frozen=True, eq=False)
class Stack:
    """The columns of one role."""

    fields: Sequence[Field]
    dtype: np.dtype[Any]

    @functools.cached_property
    def bounds(self) -> Indices:
        return bounds_of([field.width for field in self.fields])

    def join(self, *columns: Array) -> Array:
        out = np.empty((len(columns[0]), self.bounds[-1]), self.dtype)
        for field, start, rows in zip(self.fields, self.bounds, columns, strict=False):
            field.fill(out[:, start : start + field.width], rows)
        return out


class _LazyRows:
    """A block's rows, joined a batch at a time, since joined they may be many times as large."""

    def __init__(self, stack: Stack, columns: list[Array]) -> None:
        self._stack, self._columns = stack, columns
        self.shape, self.dtype = (len(columns[0]), int(stack.bounds[-1])), stack.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Indices) -> "_LazyRows":
        return _LazyRows(self._stack, [column[rows] for column in self._columns])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._stack.join(*self._columns), dtype)


@dataclass(frozen=True, eq=False)
class StackedData(Data):
    """Data in which some roles are made of several roles of a `source`."""

    source: Data
    stacks: Mapping[str, Stack]
    first_row: int = 0

    @property
    def where(self) -> str:
        return self.source.where

    @property
    def origin(self) -> View | None:
        return self.source.origin

    @property
    def is_persisted(self) -> bool:
        return self.source.is_persisted

    @property
    def feature_names(self) -> list[str]:
        if (stack := self.stacks.get("x")) is None:
            return self.source.feature_names
        # Two tables with the same names could otherwise be swapped unnoticed.
        for qualified in (False, True):
            names = [n for field in stack.fields for n in field.feature_names(qualified=qualified)]
            if len(set(names)) == len(names):
                break
        return names

    @property
    def layout(self) -> Layout:
        fields = self.stacks["x"].fields if "x" in self.stacks else ()
        return {field.name: field.categories or field.items for field in fields}

    def __len__(self) -> int:
        return len(self.source)

    def __contains__(self, role: str) -> bool:
        return role in self.stacks or role in self.source

    def name(self, role: str, feature: int | None = None) -> str:
        if (stack := self.stacks.get(role)) is None:
            return self.source.name(role)
        if feature is None:
            return f"{role}=[{listing(field.name for field in stack.fields)}]"
        place = int(stack.bounds.searchsorted(feature, "right")) - 1
        return self.source.name(stack.fields[place].role)

    def empty(self, role: str) -> Array:
        if (stack := self.stacks.get(role)) is None:
            return self.source.empty(role)
        return np.empty((0, stack.bounds[-1]), stack.dtype)

    def only(self, *roles: str) -> Data:
        stacks = {role: stack for role, stack in self.stacks.items() if role in roles}
        source = self.source.only(*roles, *(p.role for s in stacks.values() for p in s.fields))
        return replace(self, source=source, stacks=stacks) if stacks else source

    def _over(self, source: Data) -> Data:
        return replace(self, source=source, first_row=source.first_row)

    def take(self, rows: slice | Indices) -> Data:
        return self._over(self.source.take(rows))

    def partition(self, start: int, stop: int) -> Data:
        return self._over(self.source.partition(start, stop))

    def whole(self) -> Data:
        return self if "y" in self.stacks else self.only("y").whole()

    def packed(self) -> Data:
        return self if "x" in self.stacks else self._over(self.source.packed())

    def to_csr(self, x: Array) -> Any:
        return super().to_csr(x) if "x" in self.stacks else self.source.to_csr(x)

    def stored_width(self) -> int:
        return self.width() if "x" in self.stacks else self.source.stored_width()

    def arrays(self, memory: int) -> dict[str, Any]:
        stacks = self.stacks.values()
        joined = sum(int(stack.bounds[-1]) * stack.dtype.itemsize for stack in stacks)
        stored = sum(
            field.items * field.empty.itemsize for stack in stacks for field in stack.fields
        )
        arrays = self.source.arrays(input_memory(memory, joined / stored))
        for role, stack in self.stacks.items():
            columns = [arrays.pop(p.role).reshape(len(self), p.items) for p in stack.fields]
            meta = self.empty(role)
            chunks = (columns[0].chunks[0], meta.shape[1:])
            arrays[role] = da.map_blocks(stack.join, *columns, chunks=chunks, meta=meta)
        return arrays

    def blocks(self, order: Order, epochs: int = 1, *, fair: bool = True) -> Iterator[LazyBlock]:
        def stacked(read: LazyBlock) -> Block:
            block: dict[str, Any] = read()
            for role, stack in self.stacks.items():
                block[role] = _LazyRows(stack, [block.pop(field.role) for field in stack.fields])
            return block

        for read in self.source.blocks(order, epochs, fair=fair):
            yield functools.partial(stacked, read)


def stack_targets(source: Data, fields: Sequence[Field]) -> Stack:
    if all(field.is_text for field in fields):
        return Stack(fields, np.dtype(object))
    for field in fields:
        if field.empty.dtype.kind not in "biuf":
            raise SchemaError(
                f"{source.where}: {source.name(field.role)} holds no numbers, but the columns of y "
                "must be all numbers or all text. Fit a model for each kind."
            )
    return Stack(fields, np.result_type(*(field.empty for field in fields)))


def stack_features(
    source: Data, fields: Sequence[Field], known: Layout | None, memory: int
) -> Stack:
    """Use the categories of a model's `known` layout, or with None those of these rows."""
    for field in fields:
        dtype = field.empty.dtype
        # A duration in months or years has no length in seconds.
        if dtype.kind not in "biufOUTM" and not np.can_cast(dtype, "m8[s]", "same_kind"):
            raise SchemaError(
                f"{source.where}: {source.name(field.role)} holds {dtype}, but features "
                "are real numbers, text, dates or durations of a fixed length. Convert it."
            )
    if known is None:
        known = _find_categories(source, fields, memory, _ID_SHARE)
    for field in fields:
        expected = len(texts) if isinstance(texts := known.get(field.name), list) else 0
        if expected != (count := field.items if field.is_text else 0):
            raise SchemaError(
                f"{source.where}: {source.name(field.role)} has {count} text(s) in a row, but the "
                f"model knows categories for {expected}. Pass the columns that it was fitted on. "
                "It has categories only if fst.sklearn or fst.xgboost.train fitted it with that "
                "text in a list x=."
            )
    numbers = [field.empty.dtype for field in fields if not field.is_text]
    is_single = any(dtype.char in "ef" for dtype in numbers) and all(
        np.can_cast(dtype, np.float32) for dtype in numbers
    )
    return Stack(_encoded(fields, known), np.dtype(np.float32 if is_single else np.float64))


def as_training_rows(data: Data, rows: Indices, memory: int) -> tuple[Data, Indices | None]:
    """Return the data with only the categories of these rows, and which features those leave.

    That is None if they lack no category.
    """
    if not isinstance(data, StackedData) or (stack := data.stacks.get("x")) is None:
        return data, None
    present = _find_categories(data.source.take(np.sort(rows)), stack.fields, memory, math.inf)
    narrow = replace(stack, fields=_encoded(stack.fields, present))
    kept = np.ones(data.width(), bool)
    for wide, field, start in zip(stack.fields, narrow.fields, stack.bounds, strict=False):
        for places, own in zip(wide._places, field._places, strict=True):
            kept[[start + place for value, place in places.items() if value not in own]] = False
    stacks = {**data.stacks, "x": narrow}
    return replace(data, stacks=stacks), None if kept.all() else np.flatnonzero(kept)


def _encoded(fields: Sequence[Field], layout: Layout) -> list[Field]:
    return [
        replace(field, categories=own) if isinstance(own := layout.get(field.name), list) else field
        for field in fields
    ]


def _find_categories(source: Data, fields: Sequence[Field], memory: int, id_share: float) -> Layout:
    """Read the columns of text, and stop as soon as one has too many values."""
    seen = {field: [set[str]() for _ in range(field.items)] for field in fields if field.is_text}
    if not seen:
        return {}
    source.require_rows("find categories in")
    most = min(_MOST_CATEGORIES, max(id_share * len(source), _ID_ROWS))
    with scan(source.only(*(field.role for field in seen)), memory, size=1024) as batches:
        for batch, (field, sets) in ((b, each) for b in batches for each in seen.items()):
            where = f"{source.where}: {source.name(field.role)}"
            for values, texts in zip(sets, batch[field.role].reshape(-1, len(sets)).T, strict=True):
                if not all(isinstance(text, str) for text in texts):
                    raise SchemaError(f"{where} holds objects that are not text. Make a gap ''.")
                values.update(map(str, texts))
                if len(values) > most:
                    raise SchemaError(
                        f"{where} has over {int(most):,} values in {len(source):,} rows, like an "
                        "id or free text, and each would become a feature. Leave it out of x, or "
                        "merge its rare values. For free text, pass its name alone as x=, to a "
                        "Pipeline that starts with a HashingVectorizer."
                    )
    return {field.name: list(map(sorted, sets)) for field, sets in seen.items()}
