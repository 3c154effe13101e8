"""Features, targets and weights, from a store's columns or any dask arrays, as row blocks."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from featurestore._base.rows import Array, Indices, bounds_of, dense
from featurestore._errors import ArgumentError, SchemaError
from featurestore._plan.budget import resident_bytes, window_bytes
from featurestore._plan.plan import Order, Plan
from featurestore._plan.view import View
from featurestore._read.blocks import Blocks, is_persisted, positions, to_dask
from featurestore._read.rows import read

# Rows by role: "x", "y", "sample_weight" and so on. The caller may change them in place.
Block: TypeAlias = dict[str, Array]
Load: TypeAlias = Callable[[], Block]


class Data(ABC):
    """Aligned arrays, each under its role. It holds no rows, so it can be sent to a worker."""

    # For messages: the number that its first row has in the data that the user passed.
    first_row: int

    @property
    @abstractmethod
    def where(self) -> str:
        """What to call the data in a message."""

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
    def loads(self, order: Order, epochs: int = 1) -> Iterator[Load]:
        """Yield a function for each block, epoch after epoch. Call them in turn."""

    def stretch(self, start: int, stop: int) -> "Data":
        part: Any = self.take(slice(start, stop))
        found: Data = replace(part, first_row=self.first_row + start)
        return found

    def whole(self) -> "Data":
        """Return every row of the underlying stores."""
        return self

    @property
    def is_persisted(self) -> bool:
        return False

    @property
    def has_text_targets(self) -> bool:
        return self.empty("y").dtype.kind in "OUT"

    def name(self, role: str) -> str:
        """What to call one array in a message."""
        return role

    def width(self, role: str = "x") -> int:
        return math.prod(self.empty(role).shape[1:])

    def require_rows(self, action: str) -> None:
        if not len(self):
            raise ArgumentError(f"{self.where} has no rows to {action}.")

    def require_numbers(self, role: str) -> None:
        if (dtype := self.empty(role).dtype).kind not in "biuf":
            found = "strings" if dtype.kind in "OUST" else dtype
            raise SchemaError(
                f"{self.where}: {self.name(role)} holds {found}, but {role} must be real numbers."
            )

    def require_features(self, expected: int | None) -> None:
        if expected is not None and expected != self.width():
            raise SchemaError(
                f"{self.where}: {self.name('x')} has {self.width():,} features in a row, but the "
                f"model takes {expected:,}. Name the right column with x=."
            )


@dataclass(frozen=True, eq=False)
class ColumnData(Data):
    view: View
    columns: Mapping[str, str]
    first_row: int = 0

    @property
    def where(self) -> str:
        return self.view.location

    def __len__(self) -> int:
        return len(self.view)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def name(self, role: str) -> str:
        return f"column {self.columns[role]!r}"

    def empty(self, role: str) -> Array:
        spec = self.view.spec(self.columns[role]).values
        return np.empty((0, *spec.row_shape), spec.dtype)

    def only(self, *roles: str) -> Data:
        return replace(self, columns={r: self.columns[r] for r in roles if r in self.columns})

    def take(self, rows: slice | Indices) -> Data:
        return replace(self, view=self.view.take(rows))

    def whole(self) -> Data:
        return replace(self, view=self.view.whole())

    def arrays(self, memory: int) -> dict[str, Any]:
        return self._arrays(self._plan(Order(memory)))

    def _plan(self, order: Order) -> Plan:
        return Plan(self.view.select(self.columns.values()), order)

    def _arrays(self, plan: Plan) -> dict[str, Any]:
        arrays = dict(zip(plan.view.columns, to_dask(plan), strict=True))
        return {role: arrays[name] for role, name in self.columns.items()}

    def loads(self, order: Order, epochs: int = 1) -> Iterator[Load]:
        residents = self._residents(order)
        for epoch in range(epochs):
            plan = self._plan(replace(order, epoch=epoch))
            arrays = {r: array for r, array in self._arrays(plan).items() if r not in residents}
            blocks = Blocks([*arrays.values(), positions(plan)])
            for number in range(len(blocks)):
                yield functools.partial(self._load, blocks, number, list(arrays), residents)

    @staticmethod
    def _load(blocks: Blocks, number: int, roles: list[str], residents: Block) -> Block:
        *values, positions = blocks.block(number)
        block = dict(zip(roles, values, strict=True))
        return block | {role: rows[positions] for role, rows in residents.items()}

    def _residents(self, order: Order) -> Block:
        """A chunk of labels spans many chunks of features, so each window would decode them all."""
        view = self.view
        narrow = {role: name for role, name in self.columns.items() if role != "x"}
        size = len(view) * sum(map(view.row_bytes, narrow.values()))
        if not (order.shuffle and narrow) or size > resident_bytes(order.memory):
            return {}
        rows = read(view.select(narrow.values()))
        return {role: dense(rows[name]) for role, name in narrow.items()}


@dataclass(frozen=True, eq=False)
class ArrayData(Data):
    aligned: Mapping[str, Any]
    first_row: int = 0

    @property
    def where(self) -> str:
        return "The input"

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

    def loads(self, order: Order, epochs: int = 1) -> Iterator[Load]:
        blocks = Blocks(list(self.aligned.values()))
        numbers = np.flatnonzero(blocks.lengths)
        size = sum(array.nbytes for array in self.aligned.values())
        windows = min(math.ceil(size / window_bytes(order.memory)), len(numbers))
        for epoch in range(epochs):
            if not order.shuffle:
                yield from (functools.partial(self._load, blocks, [n], None) for n in numbers)
                continue
            # Blocks are dealt as a store's chunks are: one of each run goes to each window.
            generator = replace(order, epoch=epoch).generator("blocks")
            runs = np.split(numbers, range(windows, len(numbers), windows))
            dealt = np.concatenate([generator.permutation(run) for run in runs])
            for window in range(windows):
                yield functools.partial(self._load, blocks, dealt[window::windows], generator)

    def _load(self, blocks: Blocks, numbers: Any, generator: np.random.Generator | None) -> Block:
        """Copy blocks into one window, since they may be views of the user's own arrays."""
        bounds = bounds_of([blocks.lengths[number] for number in numbers])
        count = int(bounds[-1])
        places = np.arange(count) if generator is None else generator.permutation(count)
        out = {
            role: np.empty((count, *array.shape[1:]), _plain(array.dtype))
            for role, array in self.aligned.items()
        }
        for number, part in zip(numbers, np.split(places, bounds[1:-1]), strict=True):
            for role, rows in zip(out, blocks.block(number), strict=True):
                if (shape := (len(part), *out[role].shape[1:])) != rows.shape:
                    raise SchemaError(
                        f"Block {number} of {role} has shape {rows.shape}, but its dask array "
                        f"promises {shape}. Give map_blocks the right chunks=."
                    )
                out[role][part] = rows
        return out


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Strings become objects and numbers native, as a store gives them."""
    return np.dtype(object) if dtype.kind in "OUT" else dtype.newbyteorder("=")
