"""Features, targets and weights, from a store's columns or any dask arrays, as row blocks."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, cast

import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._compute.redealing import is_unfair, redealt
from featurestore._errors import ArgumentError, SchemaError
from featurestore._format.meanings import feature_difference
from featurestore._format.schema import STRING_OVERHEAD
from featurestore._plan.budget import window_bytes
from featurestore._plan.plan import Order, Plan
from featurestore._plan.rowset import BLOCK
from featurestore._plan.view import View
from featurestore._read.blocks import Blocks, epoch_blocks, is_persisted, to_dask
from featurestore._read.sorted_labels import made_fair
from featurestore._read.sparse import column_to_csr, packed_among, to_csr, values_stored

# Rows by role: "x", "y", "sample_weight" and so on. The caller may change them in place.
Block: TypeAlias = dict[str, Array]
LazyBlock: TypeAlias = Callable[[], Block]
# The sorted categories of each text in a column's row.
Categories: TypeAlias = list[list[str]]
# The columns of a list `x`, in order, each with its categories or its number of features.
Layout: TypeAlias = dict[str, Categories | int]

# Every block also has this role: each row's position in its data, counted from `first_row`.
POSITION = "position"


class Data(ABC):
    """Aligned arrays, each under its role. It holds no rows, so it can be sent to a worker."""

    # For messages: the number that its first row has in the data that the user passed.
    first_row: int

    @property
    def where(self) -> str:
        """What to call the data in a message."""
        return "The input"

    @property
    @abstractmethod
    def origin(self) -> View | None:
        """The view whose rows these are, if that is known."""

    @property
    @abstractmethod
    def feature_names(self) -> list[str]:
        """The names of the features in `x`, if it has any."""

    @property
    def layout(self) -> Layout:
        """The columns of `x`, if it is a list."""
        return {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __contains__(self, role: str) -> bool: ...

    @abstractmethod
    def arrays(self, memory: int) -> dict[str, Any]:
        """Return a dask array for each role, with equal row blocks."""

    @abstractmethod
    def empty(self, role: str) -> Array:
        """Return no rows, with the role's dtype and row shape."""

    @abstractmethod
    def only(self, *roles: str) -> "Data":
        """Return the data with those of these roles that it has."""

    @abstractmethod
    def take(self, rows: slice | Indices) -> "Data": ...

    @abstractmethod
    def blocks(self, order: Order, epochs: int = 1, *, fair: bool = True) -> Iterator[LazyBlock]:
        """Yield a function for each block, epoch after epoch. Call them in turn.

        A role of several columns can be sliced, and becomes an array through `np.asarray`. Without
        `fair`, a shuffle takes no trouble over sorted labels.
        """

    def partition(self, start: int, stop: int) -> "Data":
        rows: Any = self if stop - start == len(self) else self.take(slice(start, stop))
        return cast(Data, replace(rows, first_row=self.first_row + start))

    def whole(self) -> "Data":
        """Return the targets of every row of the underlying stores."""
        return self

    def packed(self) -> "Data":
        """Return the data with a packed `x` left as records, which only `to_csr` can use."""
        return self

    def to_csr(self, x: Array) -> Any:
        """Return the `x` of a batch as a CSR matrix."""
        return to_csr(x)

    def stored_width(self) -> int:
        """Return about how many values a row of `x` has when it is `packed`."""
        return self.width()

    @property
    def is_persisted(self) -> bool:
        return False

    @property
    def has_text_targets(self) -> bool:
        return self.empty("y").dtype.kind in "OUT"

    def name(self, role: str, feature: int | None = None) -> str:
        """What to call one array in a message, or the column that gave it a feature."""
        return role

    def width(self, role: str = "x") -> int:
        return math.prod(self.empty(role).shape[1:])

    def require_rows(self, action: str) -> None:
        if not len(self):
            raise ArgumentError(f"{self.where} has no rows to {action}.")

    def require_numbers(self, role: str) -> None:
        if (dtype := self.empty(role).dtype).kind not in "biuf":
            kind = "strings" if dtype.kind in "OUST" else dtype
            advice = " In a list, as in x=[name], text gives categories and dates seconds."
            raise SchemaError(
                f"{self.where}: {self.name(role)} holds {kind}, but {role} must be real numbers."
                + advice * (role == "x" and dtype.kind in "OUTmM")
            )

    def require_features(self, expected: int | None) -> None:
        if expected is not None and expected != self.width():
            raise SchemaError(
                f"{self.where}: {self.name('x')} has {self.width():,} features in a row, but the "
                f"model takes {expected:,}. Name the right column with x=."
            )

    def require_names(self, expected: list[str], owner: str) -> None:
        """Refuse features that are not those of `owner`, in order. Unnamed ones go by position."""
        names = self.feature_names
        if len(names) == len(expected) and (pair := feature_difference(names, expected)):
            advice = (
                "They are in another order. Put them in the same one, as with frame[names]"
                if sorted(names) == sorted(expected)
                else "Name the right column with x="
            )
            raise SchemaError(
                f"{self.where}: {self.name('x')} has the feature {pair[0]!r} where {owner} has "
                f"{pair[1]!r}. {advice}; or, to match by position, pass x=store[name].to_dask()."
            )

    def require_features_of(self, train: "Data") -> None:
        """Refuse held-out rows with other features than the training rows."""
        self.require_features(train.width())
        self.require_names(train.feature_names, "the training data")


@dataclass(frozen=True, eq=False)
class ColumnData(Data):
    """Columns of a view. Some roles may be arrays in memory, which a block's positions index."""

    view: View
    columns: Mapping[str, str]
    in_memory: Mapping[str, Array] = field(default_factory=dict)
    first_row: int = 0
    records: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        return self.view.location

    @property
    def origin(self) -> View:
        return self.view

    @property
    def feature_names(self) -> list[str]:
        name = self.columns.get("x")
        return [] if name is None else self.view.spec(name).values.feature_names()

    def __len__(self) -> int:
        return len(self.view)

    def __contains__(self, role: str) -> bool:
        return role in self.columns or role in self.in_memory

    def name(self, role: str, feature: int | None = None) -> str:
        return f"column {self.columns[role]!r}" if role in self.columns else role

    def empty(self, role: str) -> Array:
        if role in self.in_memory:
            return self.in_memory[role][:0]
        spec = self.view.spec(self.columns[role]).values
        return np.empty((0, *spec.row_shape), spec.dtype)

    def only(self, *roles: str) -> Data:
        columns = {role: self.columns[role] for role in roles if role in self.columns}
        in_memory = {role: self.in_memory[role] for role in roles if role in self.in_memory}
        if in_memory and not columns:
            arrays = {role: as_blocks(values, BLOCK) for role, values in in_memory.items()}
            return ArrayData(arrays, self.first_row)
        return replace(self, columns=columns, in_memory=in_memory)

    def take(self, rows: slice | Indices) -> Data:
        in_memory = {role: values[rows] for role, values in self.in_memory.items()}
        return replace(self, view=self.view.take(rows), in_memory=in_memory)

    def whole(self) -> Data:
        return self if "y" in self.in_memory else ColumnData(self.view.whole(), self.columns)

    def arrays(self, memory: int) -> dict[str, Any]:
        plan = self._plan(Order(memory))
        arrays = self._by_role(plan, to_dask(plan))
        rows = next(iter(arrays.values())).chunks[0]
        return arrays | {role: as_blocks(values, rows) for role, values in self.in_memory.items()}

    def blocks(self, order: Order, epochs: int = 1, *, fair: bool = True) -> Iterator[LazyBlock]:
        plan = self._plan(order)
        if fair:
            plan = made_fair(plan, _target({**self.columns, **self.in_memory}))

        def block(compute: Callable[[], list[Array]]) -> Block:
            positions, *columns = compute()
            held = {role: rows[positions] for role, rows in self.in_memory.items()}
            return self._by_role(plan, columns) | held | {POSITION: positions + self.first_row}

        yield from (functools.partial(block, compute) for compute in epoch_blocks(plan, epochs))

    def packed(self) -> Data:
        # An autoencoder's target is the same column, and is needed as values.
        others = {name for role, name in self.columns.items() if role != "x"}
        return replace(self, records=packed_among(self.view, {self.columns["x"]} - others))

    def to_csr(self, x: Array) -> Any:
        return column_to_csr(self.view, self.columns["x"], x)

    def stored_width(self) -> int:
        return values_stored(self.view, self.columns["x"])

    def _plan(self, order: Order) -> Plan:
        view, extra = self.view.select(self.columns.values()), self.in_memory.values()
        return Plan(view, order, extra_bytes=sum(map(_row_bytes, extra)), packed=self.records)

    def _by_role(self, plan: Plan, columns: Sequence[Any]) -> dict[str, Any]:
        return {role: columns[plan.view.columns.index(name)] for role, name in self.columns.items()}


def _target(roles: Mapping[str, Any]) -> Any:
    """Return `y`, or the first column of a list as `y`, or None."""
    return roles.get("y", roles.get("y[0]"))


def _row_bytes(values: Array) -> int:
    """Return what a row of an array would be charged if it were a column."""
    items = math.prod(values.shape[1:])
    if values.dtype != object:
        return items * values.itemsize
    text = sum(len(str(value).encode(errors="replace")) for value in values.flat)
    return text // max(len(values), 1) + STRING_OVERHEAD * items


def as_blocks(values: Array, rows: int | tuple[int, ...]) -> Any:
    """Return a NumPy array as a dask array, with so many whole rows in each block."""
    import dask.array as da

    return da.from_array(values, chunks=(rows, *values.shape[1:]), name=False)


@dataclass(frozen=True, eq=False)
class ArrayData(Data):
    aligned: Mapping[str, Any]
    first_row: int = 0
    view: View | None = None
    names: tuple[str, ...] = ()

    @property
    def origin(self) -> View | None:
        return self.view

    @property
    def feature_names(self) -> list[str]:
        return list(self.names)

    @property
    def is_persisted(self) -> bool:
        return is_persisted(self.aligned.values())

    def __len__(self) -> int:
        return len(next(iter(self.aligned.values())))

    def __contains__(self, role: str) -> bool:
        return role in self.aligned

    def empty(self, role: str) -> Array:
        array = self.aligned[role]
        return np.empty((0, *array.shape[1:]), array.dtype)

    def only(self, *roles: str) -> Data:
        return replace(self, aligned={r: self.aligned[r] for r in roles if r in self.aligned})

    def take(self, rows: slice | Indices) -> Data:
        import dask.array as da

        if isinstance(rows, slice):
            return ArrayData({role: array[rows] for role, array in self.aligned.items()})
        # Indexing by dask would gather from many blocks at once. These positions ascend.
        bounds = bounds_of(next(iter(self.aligned.values())).chunks[0])
        parts = np.split(rows, rows.searchsorted(bounds[1:-1]))
        wanted = [(n, part - bounds[n]) for n, part in enumerate(parts) if len(part)]
        return ArrayData(
            {
                role: da.concatenate([array.blocks[n][part].rechunk(-1) for n, part in wanted])
                for role, array in self.aligned.items()
            }
        )

    def arrays(self, memory: int) -> dict[str, Any]:
        return dict(self.aligned)

    def blocks(self, order: Order, epochs: int = 1, *, fair: bool = True) -> Iterator[LazyBlock]:
        blocks = Blocks(list(self.aligned.values()))
        numbers = np.flatnonzero(blocks.lengths)
        size = sum(array.nbytes for array in self.aligned.values())
        windows = min(math.ceil(size / window_bytes(order.memory)), len(numbers))
        y, first = _target(self.aligned), self.first_row
        is_sorted = None if fair and y is not None and windows > 1 else False
        for epoch in range(epochs):
            if not order.shuffle:
                yield from (functools.partial(self._window, blocks, [n], None) for n in numbers)
                continue
            # Blocks are dealt as a store's chunks are: one of each stratum goes to each window.
            moment = replace(order, epoch=epoch)
            generator = moment.generator("blocks")
            strata = np.split(numbers, range(windows, len(numbers), windows))
            dealt = np.concatenate([generator.permutation(stratum) for stratum in strata])
            hands = [dealt[window::windows] for window in range(windows)]
            lazy = [functools.partial(self._window, blocks, hand, generator) for hand in hands]
            if is_sorted is None:
                is_sorted = is_unfair(y, hands, order.memory)
            if is_sorted:
                yield from redealt(lazy, lambda b: b[POSITION] - first, len(self), size, moment)
            else:
                yield from lazy

    def _window(self, blocks: Blocks, numbers: Any, generator: np.random.Generator | None) -> Block:
        """Copy blocks into one window, since they may be views of the user's own arrays."""
        bounds = bounds_of([blocks.lengths[number] for number in numbers])
        count = int(bounds[-1])
        places = np.arange(count) if generator is None else generator.permutation(count)
        out = {
            role: np.empty((count, *array.shape[1:]), plain_dtype(array.dtype))
            for role, array in self.aligned.items()
        }
        out[POSITION] = np.empty(count, np.int64)
        for number, part in zip(numbers, np.split(places, bounds[1:-1]), strict=True):
            out[POSITION][part] = np.arange(len(part)) + self.first_row + blocks.bounds[number]
            for role, rows in zip(self.aligned, blocks.block(number), strict=True):
                if (shape := (len(part), *out[role].shape[1:])) != rows.shape:
                    raise SchemaError(
                        f"Block {number} of {role} has shape {rows.shape}, but its dask array "
                        f"promises {shape}. Give map_blocks the right chunks=."
                    )
                out[role][part] = rows
        return out


def plain_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Strings become objects and numbers native, as a store gives them."""
    return np.dtype(object) if dtype.kind in "OUT" else dtype.newbyteorder("=")
