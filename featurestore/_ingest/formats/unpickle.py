"""Unpickling that runs nothing of the file's choosing.

A pickle reaches code only through the names that it imports. Here each allowed name is a stand-in
of ours, and any other is refused. NumPy's own constructors are not allowed, since they will make
object pointers out of a file's bytes.
"""

import collections
import math
import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._ingest.formats.lazy import Lazy
from featurestore._ingest.problems import FileProblemError, UntrustedError, damaged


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
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufcSUO":
            raise UntrustedError(f"a pickled array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray(Lazy):
    """What a pickled NumPy array becomes. Its values come after it is made."""

    def __init__(self, *placeholders: Any) -> None:
        self._keep(np.empty(0))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, fortran, data = state[-4:]
        if not _numpy_dtype(kind).hasobject:
            self._keep(_from_buffer(data, kind, shape, "F" if fortran else "C").load())
        elif type(data) is list and len(data) == math.prod(shape):
            self._keep(np.fromiter(data, object, len(data)).reshape(shape))
        else:
            raise damaged("an array has the wrong number of values")

    def _keep(self, array: Array) -> None:
        self._array, self.dtype = array, array.dtype
        self.shape, self.itemsize = array.shape, array.itemsize

    def read(self, start: int, stop: int) -> Array:
        return self._array[start:stop]

    def load(self) -> Array:
        return self._array


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    if type(kind) is not _Dtype:
        raise damaged("an array has no dtype")
    return kind.dtype


def _from_buffer(data: Any, kind: Any, shape: Any, order: Any, axes: Any = None) -> PickledArray:
    # Python 2 wrote bytes as str.
    data = data.encode("latin-1") if isinstance(data, str) else data
    dtype, result = _numpy_dtype(kind), PickledArray()
    flat = np.frombuffer(data, dtype) if dtype.itemsize else np.zeros(math.prod(shape), dtype)
    array = (
        flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
    )
    result._keep(array)
    return result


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
} | {
    f"builtins.{kind.__name__}": Call(kind)
    for kind in (list, tuple, dict, set, frozenset, complex, int, float)
}


class Unpickler(pickle.Unpickler):
    """Loads one record. A second would be given objects of the first, through the memo."""

    def __init__(self, file: IO[bytes], names: Mapping[str, Any]) -> None:
        super().__init__(file, encoding="latin-1")
        self._names = names

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (found := self._names.get(f"{module}.{name}")) is not None:
            return found
        if module.startswith("joblib.numpy_pickle"):
            raise FileProblemError(
                "was saved by joblib, in a format of its own. Load it with joblib.load, and pass "
                "the arrays to fst.write"
            )
        raise UntrustedError(f"a pickled {f'{module}.{name}'!r:.120}")
