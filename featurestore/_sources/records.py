"""Finding the columns in a record: an array, or dicts, tuples and lists of arrays."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.batching import is_written_as_text
from featurestore._sources.file_errors import FileProblemError, UnevenError
from featurestore._sources.formats.lazy import Entries, Field, Lazy
from featurestore._sources.formats.netcdf import UNNAMED
from featurestore._sources.formats.pt import TensorDataset
from featurestore._write.alignment import index_columns

Key: TypeAlias = str | int | Sequence[str | int] | Mapping[str, str | int] | None

# Longer tuples and lists are taken for rows, and not for the parts of a sample.
_MOST_PARTS = 8
_SCALARS = (int, float, complex, str, bytes, np.generic)
# The name of a Series that is a level of a DataFrame's index, and not one of its columns.
_INDEX = object()


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which entries of a record to take, and what to call them."""

    # Entries by column. None takes them all.
    keys: Mapping[str, str | int] | None = None
    # The name of the only column, where one is needed.
    only: str | None = None

    @classmethod
    def of(cls, key: Key) -> "Selection":
        keys: Any = key
        if isinstance(key, str | int):
            keys = {"x": key}
        elif isinstance(key, list | tuple) and all(isinstance(k, str | int) for k in key):
            keys = {}
            for own in key:
                if keys.setdefault(name := key_column(own), own) != own:
                    raise ArgumentError(
                        f"The keys {keys[name]!r} and {own!r} would both be column {name!r}. Name "
                        "them with a dict."
                    )
        valid = isinstance(keys, Mapping) and all(isinstance(k, str | int) for k in keys.values())
        if key is not None and not (valid and keys):
            raise ArgumentTypeError(
                "key must be a name or a position, a list of them, or a dict such as "
                f"{{'x': 'images', 'y': 'labels'}}, not {key!r:.80}."
            )
        return cls(keys and dict(keys))

    def columns(self, record: Any) -> dict[str, Any]:
        if self.keys is None and self.only and isinstance(record, Entries) and self.only in record:
            # The other entries stay unopened, so they need not be readable.
            columns = _leaves(record[self.only], self.only)
        elif self.keys is None:
            columns = _leaves(record, "")
        else:
            columns = {}
            for name, key in self.keys.items():
                # A single key that names a group stands for the group's own columns.
                leaves = _leaves(_entry(record, key), name if len(self.keys) > 1 else "")
                _add(columns, {name: leaves.popitem()[1]} if len(leaves) == 1 else leaves)
        if self.only is not None:
            if self.only not in columns and len(columns) > 1:
                columns = {k: v for k, v in columns.items() if not _is_index(v)}
            if len(columns) != 1 and self.only not in columns:
                raise FileProblemError(
                    f"holds {listing(columns)}, but column {self.only!r} needs one array. Choose "
                    f"it with key=, which takes {listing(_parts(record) or ())}"
                )
            columns = {self.only: columns.get(self.only, next(iter(columns.values())))}
        if not columns:
            raise FileProblemError("holds no arrays. Check that it is the right file")
        return columns

    def entries(self, record: Any) -> tuple[Mapping[Any, Any], "Selection"]:
        """Return the container whose entries are rows, and the selection to make from each.

        A single key names that container if the record has one there.
        """
        if not isinstance(record, Mapping):
            raise FileProblemError('has no named entries to be rows. Leave out entries="rows"')
        if self.keys is not None and len(self.keys) == 1:
            (key,) = self.keys.values()
            if key in record or str(key).strip("/").partition("/")[0] in record:
                inner = _entry(record, key)
                return Selection(only=self.only).entries(inner)
        return record, self

    def rows(self, record: Any) -> Iterator[dict[str, Any]]:
        """Yield the columns of each entry, with its name as `id`."""
        container, selection = self.entries(record)
        for name, entry in container.items():
            try:
                if entry is None:
                    raise FileProblemError("holds no array. Remove it")
                columns = {} if self.only == "id" else selection.columns(entry)
                if "id" in columns:
                    raise FileProblemError("has an 'id' of its own. Choose the others with key=")
            except FileProblemError as error:
                error.args = (f"has an entry {name!r:.80} that {error}",)
                raise
            yield columns | {"id": name} if self.only in (None, "id") else columns


def _is_index(leaf: Any) -> bool:
    return getattr(leaf, "name", None) is _INDEX


def place_name(place: int) -> str:
    return "xy"[place] if 0 <= place < 2 else f"column_{place}"


def key_column(key: str | int) -> str:
    """Return the column that an entry in a list of keys gives."""
    return place_name(key) if isinstance(key, int) else key.strip("/").replace("/", "_")


def _entry(record: Any, key: str | int) -> Any:
    """Return the entry at a key, or at a path such as "train/images"."""
    parts: Mapping[Any, Any] | None = _parts(record)
    if parts is None and isinstance(record, list | tuple):
        parts = dict(enumerate(record))
    parts = parts or {}
    if key in parts:
        return parts[key]
    if (
        isinstance(key, int)
        and isinstance(record, list | tuple | TensorDataset)
        and -len(parts) <= key < len(parts)
    ):
        return list(parts.values())[key]
    first, _, rest = str(key).strip("/").partition("/")
    for name in [first] if first in parts else parts:
        if first == str(name) or (isinstance(name, int) and first == place_name(name)):
            return _entry(parts[name], rest) if rest else parts[name]
    advice = f"Its keys are {listing(parts)}" if parts else "It is a single array: leave key= out"
    raise FileProblemError(f"has no entry {key!r:.80}. {advice}")


def _leaves(node: Any, name: str) -> dict[str, Any]:
    if is_instance(node, "torch", "Tensor") and node.is_nested:
        node = _Rows(node.unbind())
    if (parts := _parts(node)) is None:
        return {name or "x": node}
    _check_count(len(parts), node)
    columns: dict[str, Any] = {}
    by_place = not name and not isinstance(node, Mapping)
    for key, part in parts.items():
        own = key_column(key if by_place and isinstance(key, int) else str(key))
        own = "x" if own == UNNAMED else own
        # A Hugging Face output has None for whatever was not asked for.
        if part is not None:
            _add(columns, _leaves(part, f"{name}_{own}" if name else own))
            _check_count(len(columns), node)
    return columns


def _check_count(count: int, node: Any) -> None:
    if count <= MAX_COLUMNS:
        return
    advice = 'If each entry is one row, pass entries="rows" to fst.files'
    if is_instance(node, "pandas", "DataFrame"):
        advice = "Make one column of the features, as in fst.table(..., gather={'x': 'f*'})"
    raise UnevenError(
        f"holds {count:,} arrays or more, and a store has at most {MAX_COLUMNS:,} columns. "
        f"{advice}; or choose some with key="
    )


def _add(columns: dict[str, Any], leaves: dict[str, Any]) -> None:
    if twice := [name for name in leaves if name in columns]:
        raise FileProblemError(
            f"has two entries that would both be column {twice.pop()!r}. Name them with a dict "
            "for key="
        )
    columns |= leaves


def _parts(node: Any) -> Mapping[Any, Any] | None:
    """Return a container's entries, or None if the node is the values of one column."""
    if isinstance(node, Lazy):
        return {name: Field(node, name) for name in node.dtype.names or ()} or None
    if isinstance(node, np.ndarray):
        return {name: node[name] for name in node.dtype.names or ()} or None
    if isinstance(node, Mapping):
        return node
    if is_instance(node, "pandas", "DataFrame"):
        if not node.columns.is_unique:
            raise FileProblemError("holds a DataFrame with two columns of one name. Rename one")
        index = {name: level.rename(_INDEX) for name, level in index_columns(node).items()}
        return dict(node.items()) | index
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return dict(node._asdict())
    if isinstance(node, list | tuple):
        return _parts_of_sequence(node)
    if (
        node is None
        or isinstance(node, _SCALARS)
        or is_written_as_text(node)
        or hasattr(node, "shape")
    ):
        return None
    if isinstance(node, TensorDataset) or is_instance(node, "torch.utils.data", "TensorDataset"):
        return dict(enumerate(node.tensors))
    if is_instance(node, "torch.utils.data", "Dataset") and hasattr(node, "__len__"):
        return _parts_of_sequence([node[i] for i in range(len(node))]) or {0: list(node)}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if hasattr(node, "__array_interface__") or hasattr(node, "__array__"):
        return None
    attributes = getattr(node, "__dict__", {})
    return {name: value for name, value in attributes.items() if name[:1] != "_"} or None


def _parts_of_sequence(items: Sequence[Any]) -> dict[Any, Any] | None:
    """A tuple holds the parts of one thing, as does a short list that cannot be rows."""
    if not items:
        return None
    if len(items) <= _MOST_PARTS and not isinstance(items, _Rows):
        forms = {_form(item) for item in items}
        if len(forms) > 1 or (isinstance(items, tuple) and forms.isdisjoint(("number", "text"))):
            return dict(enumerate(items))
    if (first := _parts(items[0])) is None:
        return None
    # A list of samples becomes a list for each of their parts.
    columns: dict[Any, list[Any]] = {name: [] for name in first}
    for number, item in enumerate(items):
        if (parts := (_parts(item) or {}) if number else first).keys() != first.keys():
            raise UnevenError(
                f"holds a list whose first item has {listing(first)}, but item {number:,} has "
                f"{listing(parts)}. Give every item the same parts"
            )
        for name, part in parts.items():
            columns[name].append(part)
    # The indices of DataFrames in a list say nothing of the list's own rows.
    return {name: _Rows(values) for name, values in columns.items() if not _is_index(values[0])}


class _Rows(list[Any]):
    """A list that is known to hold rows."""


def _form(item: Any) -> Any:
    """Return what rows of one column, ragged or not, have in common."""
    if isinstance(item, str | bytes):
        return "text"
    if isinstance(item, _SCALARS):
        return "number"
    if (shape := getattr(item, "shape", None)) is None:
        first = item[0] if isinstance(item, list | tuple) and item else 0
        return (type(item), isinstance(first, _SCALARS))
    dtype = getattr(item, "dtype", None)
    return len(shape), tuple(shape[1:]), getattr(dtype, "kind", dtype)
