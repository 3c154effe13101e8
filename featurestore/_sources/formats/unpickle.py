"""Unpickling that runs nothing of the file's choosing.

A pickle reaches code only through the names that it imports. Here each allowed name is a stand-in
of ours, and any other is refused. NumPy's own constructors are not allowed, since they will make
object pointers out of a file's bytes.
"""

import collections
import math
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from featurestore._sources.file_errors import UntrustedError, damaged
from featurestore._sources.formats import limits
from featurestore._sources.formats.lazy import Held, Lazy
from featurestore._sources.formats.opcodes import check_opcodes

_NUMBERS = {int, float, bool, type(None)}
_Storages: TypeAlias = Callable[[Any], Any] | None


class Sealed:
    """An object that a pickle cannot alter, as it could any with ordinary attributes."""

    def __setstate__(self, state: Any) -> None:
        raise damaged("it sets the state of an object that has none")


class Call(Sealed):
    """A function that a pickle may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        if not isinstance(code, str):
            raise damaged("an array has no dtype")
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufcSUO":
            raise UntrustedError(f"a pickled array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray(Held):
    """What a pickled NumPy array becomes. Its values come after it is made."""

    def __init__(self, *placeholders: Any) -> None:
        super().__init__(np.empty(0))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, fortran, data = state[-4:]
        if not _numpy_dtype(kind).hasobject:
            super().__init__(_from_buffer(data, kind, shape, "F" if fortran else "C").load())
        elif type(data) is list and len(data) == math.prod(limits.checked_shape(shape)):
            super().__init__(np.fromiter(data, object, len(data)).reshape(shape))
        else:
            raise damaged("an array has the wrong number of values")


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    if type(kind) is not _Dtype:
        raise damaged("an array has no dtype")
    return kind.dtype


def _from_buffer(data: Any, kind: Any, shape: Any, order: Any, axes: Any = None) -> Held:
    # Python 2 wrote bytes as str.
    data = data.encode("latin-1") if isinstance(data, str) else data
    dtype = _numpy_dtype(kind)
    limits.check_expansion(
        limits.array_bytes(limits.checked_shape(shape), dtype.itemsize), len(data), "empty values"
    )
    flat = np.frombuffer(data, dtype) if dtype.itemsize else np.zeros(math.prod(shape), dtype)
    return Held(
        flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
    )


def _bytes(text: str | bytes = b"", encoding: str = "latin1") -> bytes:
    """Protocol 2 has no bytes, and writes them as text to be encoded."""
    return text if isinstance(text, bytes) else text.encode("latin-1")


NAMES: Mapping[str, Any] = {
    "numpy.ndarray": Sealed(),
    "numpy.dtype": Call(_Dtype),
    "numpy._core.multiarray._reconstruct": Call(PickledArray),
    "numpy._core.multiarray.scalar": Call(
        lambda kind, data=b"": _from_buffer(data, kind, (), "C").load()[()]
    ),
    "numpy._core.numeric._frombuffer": Call(_from_buffer),
    "collections.OrderedDict": Call(collections.OrderedDict),
    "collections.defaultdict": Call(lambda factory=None: {}),
    "_codecs.encode": Call(_bytes),
    "builtins.bytes": Call(_bytes),
    "builtins.bytearray": Call(_bytes),
    "builtins.complex": Call(complex),
    "builtins.set": Call(set),
    # Frozen sets could be nested as keys, where `check_opcodes` does not see them.
    "builtins.frozenset": Call(set),
    # A defaultdict names one of these as its factory.
    **{f"builtins.{name}": Sealed() for name in ("list", "tuple", "dict", "int", "float")},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, names: Mapping[str, Any], storage: _Storages) -> None:
        super().__init__(file, encoding="latin-1")
        self._names, self._storage = names, storage

    def persistent_load(self, reference: Any) -> Any:
        if self._storage is None:
            raise UntrustedError("objects that are kept outside the pickle")
        return self._storage(reference)

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (stand_in := self._names.get(f"{module}.{name}")) is None:
            raise UntrustedError(f"a pickled {f'{module}.{name}'!r:.120}")
        return stand_in


def load(
    file: BinaryIO, names: Mapping[str, Any], storage: _Storages = None, stored: int = 0
) -> Any:
    """Load the next pickle. `storage` gives what it refers to, which takes `stored` bytes."""
    start = file.tell()
    end = check_opcodes(file)
    file.seek(start)
    # A second pickle would be given the objects of the first, through the memo.
    record = _Unpickler(file, names, storage).load()
    file.seek(end)
    size, _ = _measure(record, 0, {})
    limits.check_expansion(size, stored + end - start, "repeating values")
    return record


def _measure(node: Any, depth: int, seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return an object's size with every repeated part spelled out, and its levels of nesting."""
    children: Collection[Any]
    if isinstance(node, str | bytes | bytearray):
        return limits.OBJECT_BYTES + len(node), 0
    if isinstance(node, list | tuple | set | frozenset):
        children = node
    elif isinstance(node, dict):
        children = [*dict.keys(node), *dict.values(node)]
    elif isinstance(node, Held) and node.dtype.hasobject:
        children = list(node.load().flat)
    else:
        values = limits.array_bytes(node.shape, node.itemsize) if isinstance(node, Lazy) else 0
        return limits.OBJECT_BYTES + values, 0
    if id(node) not in seen:
        limits.check_nesting(depth)
        size, height = limits.OBJECT_BYTES, 0
        if _NUMBERS.issuperset(map(type, children)):
            size, children = size * (1 + len(children)), ()
        for child in children:
            child_size, levels = _measure(child, depth + 1, seen)
            size, height = size + child_size, max(height, levels)
        limits.check_nesting(height + 1)
        seen[id(node)] = size, height + 1
    return seen[id(node)]
