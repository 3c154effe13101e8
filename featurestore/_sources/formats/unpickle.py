"""Unpickling that runs nothing of the file's choosing.

A pickle reaches code only through the names that it imports. Here each allowed name is a stand-in
of ours, and any other is refused. NumPy's own constructors are not allowed, since they will make
object pointers out of a file's bytes.

The instructions are run by Python's own unpickler and not by its twin in C, which has no place for
a check: it crashes on a deeply nested key, and allocates whatever an index or a length asks for.
That one is faster, and gets the small pickles that a skim proves harmless.
"""

import collections
import functools
import io
import itertools
import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, ClassVar

import numpy as np

from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.formats import limits, skim
from featurestore._sources.formats.lazy import Entries, Held, Lazy, fill, whole_file
from featurestore._sources.problems import FileProblemError, UntrustedError, damaged

# What each object counts for, towards the limit on expansion.
_OBJECT_BYTES = 64
_SETTING = (pickle.SETITEM, pickle.SETITEMS)
_NUMBERS = {int, float, bool, type(None)}
_FLOAT = np.dtype([("instruction", "S1"), ("value", ">f8")])
_FLOATS = re.compile(rb"(?:G.{8})++", re.DOTALL)


class JoblibError(UntrustedError):
    def __init__(self) -> None:
        super().__init__("arrays in joblib's own format, which only joblib.load reads")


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
} | {
    f"builtins.{kind.__name__}": Call(kind)
    for kind in (list, tuple, dict, set, frozenset, complex, int, float)
}


def _measure(node: Any, depth: int, seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return an object's size with every repeated part spelled out, and its levels of nesting."""
    children: Iterable[Any]
    if isinstance(node, str | bytes | bytearray):
        return _OBJECT_BYTES + len(node), 0
    if isinstance(node, list | tuple | set | frozenset):
        children = node
    elif isinstance(node, dict):
        children = itertools.chain(dict.keys(node), dict.values(node))
    elif isinstance(node, Held) and node.dtype.hasobject:
        children = node.load().flat
    elif isinstance(node, Lazy):
        return _OBJECT_BYTES + limits.array_bytes(node.shape, node.itemsize), 0
    else:
        return _OBJECT_BYTES, 0
    if (found := seen.get(id(node))) is None:
        if depth > limits.MAX_NESTING:
            raise limits.too_deep()
        size, height = _OBJECT_BYTES, 0
        if isinstance(node, list | tuple) and _NUMBERS.issuperset(map(type, node)):
            size += _OBJECT_BYTES * len(node)
        else:
            for child in children:
                own, levels = _measure(child, depth + 1, seen)
                size, height = size + own, max(height, levels)
        found = seen[id(node)] = size, height + 1
    if found[1] > limits.MAX_NESTING:
        raise limits.too_deep()
    return found


_Base: Any = pickle._Unpickler
_Instruction = Callable[[Any], None]


def _measuring(code: bytes, operands: slice) -> dict[int, _Instruction]:
    """Return an instruction that first measures the items of the stack that it hashes or passes."""
    run = _Base.dispatch[code[0]]

    def instruction(self: "Unpickler") -> None:
        for operand in self.stack[operands]:
            self.count(operand)
        run(self)

    return {code[0]: instruction}


class Unpickler(_Base):  # type: ignore[misc]
    """Loads one record. A second would be given objects of the first, through the memo.

    `stored` is the size of all that the record may refer to, if that is more than the file.
    """

    def __init__(self, file: BinaryIO, names: Mapping[str, Any], stored: int = 0) -> None:
        super().__init__(file, encoding="latin-1")
        self._file, self._names, self._size = file, names, whole_file(file).size
        self._stored, self._expanded = max(stored, self._size), 0
        self._used: set[int] | None = None
        self._puts = 0
        self.stack: list[Any] = []
        self.metastack: list[Any] = []
        self.readline, self.append, self.proto = file.readline, self.stack.append, 0

    def load(self) -> Any:
        collections.deque(self.run(), 0)
        return self.stack.pop()

    def run(self) -> Iterator[dict[Any, Any]]:
        """Run the pickle, which leaves its record on the stack.

        Yield the dict at the bottom of the stack whenever it gains entries. Any that the caller
        removes are forgotten, unless the pickle uses them again.
        """
        if (harmless := skim.take_if_harmless(self._file)) is None:
            yield from self._interpret()
        else:
            self.append(_Native(harmless, self).load())
        self.count(self.stack[-1])

    def _interpret(self) -> Iterator[dict[Any, Any]]:
        # A pickle asks for all its objects to be kept, and uses few of them again.
        self._used = skim.referenced(self._file)
        read, dispatch = self._file.read, self.dispatch
        while (code := read(1)) != pickle.STOP:
            if not code:
                raise EOFError("it ends too early")
            if (instruction := dispatch.get(code[0])) is None:
                raise pickle.UnpicklingError(f"{code!r} is no instruction")
            instruction(self)
            if code in _SETTING and not self.metastack and len(self.stack) == 1:
                yield self.stack[0]

    def read(self, size: int) -> bytes:
        if size > 255:
            self._check_left(size)
        if len(data := self._file.read(size)) != size:
            raise EOFError("it ends too early")
        return data

    def _check_left(self, size: int) -> None:
        if size > self._size - self._file.tell():
            raise EOFError("it ends too early")

    def count(self, node: Any) -> None:
        """Count an object towards the limits."""
        self._expanded += _measure(node, 0, {})[0]
        limits.check_expansion(self._expanded, self._stored, "repeating values")

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (found := self._names.get(f"{module}.{name}")) is not None:
            return found
        if module.startswith("joblib.numpy_pickle"):
            raise JoblibError
        raise UntrustedError(f"a pickled {f'{module}.{name}'!r:.120}")

    def get_extension(self, code: int) -> None:
        raise UntrustedError("an object from the extension registry")

    def _frame(self) -> None:
        # A frame only says how much may be read ahead, and the file is buffered already.
        self._check_left(int.from_bytes(self.read(8), "little"))

    def _bytearray(self) -> None:
        self._check_left(size := int.from_bytes(self.read(8), "little"))
        fill(self._file, memoryview(data := bytearray(size)))
        self.append(data)

    def _floats(self) -> None:
        """Take a whole run of floats at once, which keeps lists of numbers fast."""
        start = self._file.seek(-1, 1)
        data = self._file.read(1 << 13)
        if (run := _FLOATS.match(data)) is None:
            raise EOFError("it ends too early")
        self.stack += np.frombuffer(run[0], _FLOAT)["value"].tolist()
        self._file.seek(start + run.end())

    def _put(self, index: int) -> None:
        if not 0 <= index <= max(self._size, 255):
            raise FileProblemError(
                f"is damaged: it numbers an object {index:,}, and the limit is the pickle's size, "
                f"{self._size:,} bytes. Copy or save it again"
            )
        self._puts += 1
        if self._used is None or index in self._used:
            self.memo[index] = self.stack[-1]

    dispatch: ClassVar[dict[int, _Instruction]] = {
        **_Base.dispatch,
        pickle.FRAME[0]: _frame,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.BINFLOAT[0]: _floats,
        pickle.MEMOIZE[0]: lambda self: self._put(self._puts),
        pickle.BINPUT[0]: lambda self: self._put(self.read(1)[0]),
        pickle.PUT[0]: lambda self: self._put(int(self.readline())),
        pickle.LONG_BINPUT[0]: lambda self: self._put(int.from_bytes(self.read(4), "little")),
        **_measuring(pickle.SETITEM, slice(-2, -1)),
        **_measuring(pickle.SETITEMS, slice(0, None, 2)),
        **_measuring(pickle.DICT, slice(0, None, 2)),
        **_measuring(pickle.ADDITEMS, slice(None)),
        **_measuring(pickle.FROZENSET, slice(None)),
        **_measuring(pickle.INST, slice(None)),
        **_measuring(pickle.OBJ, slice(None)),
        **_measuring(pickle.REDUCE, slice(-1, None)),
        **_measuring(pickle.BUILD, slice(-1, None)),
        **_measuring(pickle.BINPERSID, slice(-1, None)),
    }


class _Native(pickle.Unpickler):
    """The C unpickler, with the names and the storages of ours."""

    def __init__(self, data: bytes, ours: Unpickler) -> None:
        super().__init__(io.BytesIO(data), encoding="latin-1")
        self._ours = ours

    def find_class(self, module: str, name: str) -> Any:
        return self._ours.find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        return self._ours.persistent_load(reference)


def record_or_entries(start: Callable[[], Unpickler]) -> Any:
    """Return a pickle's record. A dict with too many entries for columns is not held, but rerun."""
    unpickler, count, many = start(), 0, None
    for entries in unpickler.run():
        if count or len(entries) > MAX_COLUMNS:
            unpickler.count(entries)
            count, many = count + len(entries), entries
            entries.clear()
    if not count:
        return unpickler.stack[-1]
    if unpickler.stack[-1] is not many:
        return start().load()

    def scan() -> Iterator[tuple[str, Callable[[], Any]]]:
        for entries in start().run():
            yield from ((name, functools.partial(entries.get, name)) for name in entries)
            entries.clear()

    return Entries(count, scan)
