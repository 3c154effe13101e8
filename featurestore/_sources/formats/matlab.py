"""MATLAB's `.mat`: through SciPy up to version 7, and as HDF5 with reversed axes in version 7.3.

Every array of MATLAB has two axes or more. A row or column vector comes out with one, and a scalar
with none.
"""

import inspect
import io
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np

from featurestore._base.rows import Array
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats import hdf5, limits
from featurestore._sources.formats.lazy import Chunked, Entries, Held, Lazy
from featurestore._sources.formats.sparse import Sparse

_DTYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "double": "float64",
    "single": "float32",
    "logical": "bool",
}


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1) if len(shape) == 2 else shape


def _simplified(value: Any, name: str) -> Any:
    """Return a variable with its vectors flat, its cells as lists and its structs as dicts."""
    if isinstance(value, dict):
        return Entries(value, lambda field: _simplified(value[field], f"{name}/{field}"))
    # SciPy gives objects as subclasses of ndarray, and `_Loader` gives None.
    if value is None or (isinstance(value, np.ndarray) and type(value) is not np.ndarray):
        raise FileProblemError(
            f"has {name!r} as an object that only MATLAB reads, such as a string array or a table. "
            "Save it with cellstr or table2array, or leave it out with key="
        )
    if not isinstance(value, np.ndarray):
        return value
    if fields := value.dtype.names:
        is_one = value.size == 1
        return _simplified({k: value[k].item() if is_one else value[k] for k in fields}, name)
    if value.dtype.kind == "U":
        # The rows of a matrix of characters are filled out with spaces.
        return np.strings.rstrip(value, " ") if value.size > 1 else str(next(value.flat, ""))
    if value.dtype != object:
        return value.reshape(_squeezed(value.shape))
    if len(_squeezed(value.shape)) > 1:
        return [_simplified(row[np.newaxis], name) for row in value]
    cells = list(value.flat)
    numeric = [
        cell for cell in cells if isinstance(cell, np.ndarray) and cell.dtype.kind in "biufc"
    ]
    if len(numeric) < len(cells):
        return [_simplified(cell, name) for cell in cells]
    # An axis goes only if every cell can spare it, so a clip of one frame stays a matrix.
    if all(cell.ndim == 2 for cell in cells):
        spare = tuple(a for a in (0, 1) if all(c.shape[a] == 1 or c.shape == (0, 0) for c in cells))
        return [c.squeeze(spare) if c.size or not spare else c.ravel() for c in cells]
    return cells


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    """Yield the variables of a file of version 7 or older. Each is held whole once it is chosen."""

    def variable(name: str) -> Any:
        kind = kinds[name]
        value = _load(file, variable_names=[name]).get(name)
        # MATLAB stores doubles and bools in the narrowest type that holds them. SciPy's option to
        # undo that drops imaginary parts.
        if kind in ("cell", "struct") and not _has_complex(value, 0):
            value = _load(file, variable_names=[name], mat_dtype=True)[name]
        elif kind in _DTYPES and value.dtype.kind != "c":
            value = value.astype(_DTYPES[kind], copy=False)
        return _simplified(value, name)

    kinds = {name: kind for name, _, kind in _variables(file) if not name.startswith("__")}
    yield Entries(kinds, variable)


def _variables(file: BinaryIO) -> Iterator[tuple[str, Any, str]]:
    """Yield names, shapes and classes. SciPy fails to list an object, so it gets each alone."""
    from scipy.io import whosmat

    header = file.read(128)
    if not header.startswith(b"MATLAB "):
        yield from whosmat(file)
        return
    while tag := file.read(8):
        size = int.from_bytes(tag[4:], "little" if header.endswith(b"IM") else "big")
        start = file.tell()
        try:
            yield from whosmat(io.BytesIO(header + tag + file.read(min(size, 1 << 18))))
        except TypeError:
            file.seek(start)
            *_, (name, value) = _load(io.BytesIO(header + tag + file.read(size))).items()
            # An object's name is in its first field, where SciPy does not look for it.
            yield value["s0"][0].decode() if name == "None" else name, (), "object"
        file.seek(start + size)


def _has_complex(value: Any, depth: int) -> bool:
    limits.check_nesting(depth)
    if not isinstance(value, np.ndarray) or not value.dtype.hasobject:
        return bool(value.dtype.kind == "c") if hasattr(value, "dtype") else False
    inner = [value[name] for name in value.dtype.names] if value.dtype.names else value.flat
    return any(_has_complex(own, depth + 1) for own in inner)


def hdf5_records(path: str, trust: bool) -> Generator[Any, None, None]:
    """Yield the variables of a file of version 7.3. Arrays of numbers are streamed."""

    def variable(name: str) -> Any:
        node = file[name]
        if _class_of(node) not in _DTYPES or not _is_array(node) or node.size == 1:
            return _simplified(_Loader().value(node, 0), name)
        hdf5.check_readable(node)
        return Chunked(_Reversed(node))

    with hdf5.opened(path) as file:
        yield Entries((name for name in file if not name.startswith("#")), variable)


def _class_of(node: Any) -> str:
    kind = node.attrs.get("MATLAB_class", "")
    return str(kind.decode() if isinstance(kind, bytes) else kind)


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype") and not node.attrs.get("MATLAB_empty")


def _numbers(raw: Array, kind: str) -> Array:
    if raw.dtype.names:
        return np.asarray(raw["real"] + 1j * raw["imag"])
    return raw.astype(bool) if kind == "logical" else raw


class _Reversed:
    """A dataset with its axes in MATLAB's order."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._kind = dataset, _class_of(dataset)
        self.shape = _squeezed(dataset.shape[::-1])
        self.dtype = _numbers(np.empty(0, dataset.dtype), self._kind).dtype
        # The axis of the dataset on which the rows lie.
        self._axis = 0 if dataset.shape[1:] == (1,) else dataset.ndim - 1
        chunks = dataset.chunks
        self.chunks = chunks and (chunks[self._axis], *chunks[::-1][1 : len(self.shape)])

    def __getitem__(self, rows: slice) -> Array:
        raw = self._dataset[(*[slice(None)] * self._axis, rows)]
        return _numbers(raw, self._kind).T.reshape(raw.shape[self._axis], *self.shape[1:])


class _Loader:
    """Loads a variable of version 7.3 whole, in the form that SciPy gives to older ones."""

    _expanded = 0

    def value(self, node: Any, depth: int) -> Any:
        limits.check_nesting(depth)
        # Cells refer to their contents, so one may be named many times. Each visit is slow.
        self._expanded += 1 << 14
        limits.check_expansion(self._expanded, node.file.id.get_filesize(), "repeating cells")
        kind = _class_of(node)
        if "MATLAB_sparse" in node.attrs:
            return _sparse(node, kind)
        if kind == "struct" and not hasattr(node, "dtype"):
            return {name: self.value(field, depth + 1) for name, field in node.items()}
        # The fields of an array of structs are references with no class.
        if kind not in (*_DTYPES, "char", "cell", "canonical empty", ""):
            return None
        if not _is_array(node):
            return np.empty((0, 0), "U1" if kind == "char" else _DTYPES.get(kind, "float64"))
        hdf5.check_readable(node)
        raw = node[()].T
        if kind == "char":
            encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[raw.itemsize]
            return np.array([row.tobytes().decode(encoding) for row in raw])
        if raw.dtype != object:
            return _numbers(raw, kind)
        cells = (self.value(node.file[reference], depth + 1) for reference in raw.flat)
        return np.fromiter(cells, object, raw.size).reshape(raw.shape)


def _sparse(node: Any, kind: str) -> Lazy:
    starts = node["jc"][()].astype(np.int64)
    # A matrix of zeros has neither rows nor values.
    rows, data = (node[name][()] if name in node else np.empty(0) for name in ("ir", "data"))
    arrays = {"data": _numbers(data, kind), "indices": rows.astype(np.int64), "indptr": starts}
    shape = (node.attrs["MATLAB_sparse"], len(starts) - 1)
    return Sparse("csc", shape, {name: Held(array) for name, array in arrays.items()})


def _load(file: Any, **options: Any) -> Any:
    from scipy.io import loadmat

    # A newer SciPy warns unless it is told which class of sparse matrix to give.
    if "spmatrix" in inspect.signature(loadmat).parameters:
        options["spmatrix"] = False
    return loadmat(file, **options)
