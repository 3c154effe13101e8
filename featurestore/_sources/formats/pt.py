"""Files from `torch.save`, read without torch.

Either format is a pickle in which each tensor names a storage, and then the storages' raw bytes. So
the device that saved a tensor does not matter, and any of its rows can be read alone. `torch.load`
maps only one of the formats, misreads it if it is compressed, and verifies no checksum.
"""

import io
import operator
import pickle
from collections.abc import Callable, Generator, Mapping
from typing import Any, BinaryIO, Literal

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array
from featurestore._format.limits import MAX_COLUMNS
from featurestore._sources.formats import unpickle
from featurestore._sources.formats.archive import Archive
from featurestore._sources.formats.lazy import Lazy, Span, Strided, whole_file
from featurestore._sources.formats.limits import checked_shape
from featurestore._sources.formats.narrow import ELEMENTS, Element
from featurestore._sources.formats.unpickle import Call, Sealed
from featurestore._sources.problems import FileProblemError, UntrustedError, damaged

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_KINDS = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class _Kind(Sealed):
    """A dtype, or a class of storage."""

    def __init__(self, name: str) -> None:
        self.element = ELEMENTS[name]


class _Storage(Sealed):
    # In the legacy format it is known only once the whole pickle is read.
    span: Span
    byte_order: Literal["<", ">"] = "<"

    def __init__(self, kind: _Kind, count: int) -> None:
        self.element = _element(kind)
        self.kind, self.size = kind, operator.index(count) * self.element.stored.itemsize


def _element(kind: Any) -> Element:
    if type(kind) is not _Kind:
        raise damaged("a tensor has no dtype")
    return kind.element


class _Tensor(Sealed, Lazy):
    def __init__(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, kind: _Kind, flags: Any
    ) -> None:
        self._storage, self._offset, self._strides = storage, offset, strides
        self._element, self._flags = _element(kind), dict(flags or {})
        self.shape = checked_shape(shape)
        self.dtype = self._element.stored if self._element.widen is None else np.dtype(np.float32)
        self.itemsize = self._element.stored.itemsize + 4 * (self._element.widen is not None)

    def _strided(self) -> Strided:
        dtype = self._element.stored.newbyteorder(self._storage.byte_order)
        offset = self._offset * dtype.itemsize
        return Strided(
            self._storage.span, offset, dtype, self.shape, self._strides, self._element.widen
        )

    def _resolved(self, values: Array) -> Array:
        """torch negates and conjugates lazily, by setting a flag."""
        values = np.conjugate(values) if self._flags.get("conj") else values
        return np.negative(values) if self._flags.get("neg") else values

    def read(self, start: int, stop: int) -> Array:
        return self._resolved(self._strided().read(start, stop))

    def load(self) -> Array:
        return self._resolved(self._strided().load())


def _tensor_v2(
    storage: _Storage,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool = False,
    hooks: Any = None,
    flags: Any = None,
) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, storage.kind, flags)


def _tensor_v3(
    storage: _Storage,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool,
    hooks: Any,
    kind: _Kind,
    flags: Any = None,
) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, kind, flags)


def _storage_from_bytes(data: bytes) -> Any:
    """`pickle.dump` writes a tensor's storage as a whole file in the legacy format."""
    return _legacy_record(io.BytesIO(data), NAMES)


class TensorDataset:
    """Takes the place of torch's class, so that its tensors too can stay in the file."""

    tensors: tuple[Any, ...]


NAMES: Mapping[str, Any] = {
    **unpickle.NAMES,
    **{f"torch.{name}": _Kind(name) for name in ELEMENTS},
    **{
        f"{module}.{kind}Storage": _Kind(name)
        for kind, name in _STORAGE_KINDS.items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": _Kind("uint8"),
    "torch.storage._load_from_bytes": Call(_storage_from_bytes),
    "torch.Tensor": Sealed(),
    "torch.Size": Call(tuple),
    "torch._utils._rebuild_tensor": Call(_tensor_v2),
    "torch._utils._rebuild_tensor_v2": Call(_tensor_v2),
    "torch._utils._rebuild_tensor_v3": Call(_tensor_v3),
    "torch._utils._rebuild_parameter": Call(lambda tensor, *rest: tensor),
    "torch._utils._rebuild_parameter_with_state": Call(lambda tensor, *rest: tensor),
    "torch._tensor._rebuild_from_type_v2": Call(lambda build, kind, given, state: build(*given)),
}
_TRUSTED_NAMES = {**NAMES, "torch.utils.data.dataset.TensorDataset": TensorDataset}


class _Unpickler(unpickle.Unpickler):
    def __init__(self, file: BinaryIO, names: Mapping[str, Any], stored: int = 0) -> None:
        super().__init__(file, names, stored)
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, reference: Any) -> _Storage:
        tag, kind, key, _device, count, *view = reference
        if tag != "storage" or any(view):
            raise UntrustedError("objects that only torch.load can read")
        return self.placed(key, _Storage(kind, count))

    def placed(self, key: str, storage: _Storage) -> _Storage:
        return self.storages.setdefault(key, storage)


class _ZipUnpickler(_Unpickler):
    def __init__(
        self,
        file: BinaryIO,
        names: Mapping[str, Any],
        stored: int,
        span: Callable[[str], Span],
        big_endian: bool,
    ) -> None:
        super().__init__(file, names, stored)
        self._span, self._big_endian = span, big_endian

    def placed(self, key: str, storage: _Storage) -> _Storage:
        storage.span, storage.byte_order = self._span(key), ">" if self._big_endian else "<"
        if storage.span.size < storage.size:
            raise damaged("a tensor's data is too short")
        return storage


def _load(file: BinaryIO, trust: bool, lazily: Callable[[Mapping[str, Any]], Any]) -> Any:
    start = file.tell()
    try:
        return lazily(_TRUSTED_NAMES if trust else NAMES)
    except UntrustedError:
        if not trust:
            raise
    file.seek(start)
    return load_with_torch(file)


def load_with_torch(file: BinaryIO) -> Any:
    torch = require("torch", "Loading a .pt file that holds more than tensors")
    try:
        return torch.load(file, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise missing_class(error) from error


def missing_class(error: Exception) -> FileProblemError:
    return FileProblemError(
        f"needs a class that this program does not have ({error}). Import or define it first"
    )


def is_zip(archive: Archive) -> bool:
    return any(member.name.endswith("data.pkl") for member in archive)


def zip_record(archive: Archive, trust: bool) -> Any:
    indices, stored = [], 0
    for member in archive:
        indices += [member] * member.name.endswith("data.pkl")
        # Deflate shrinks data about a thousand times at most, whatever the index claims.
        stored += min(member.size, 1040 * min(member.compressed_size, archive.whole.size))
    index = min(indices, key=lambda member: len(member.name))
    folder = index.name.removesuffix("data.pkl")
    if archive.find(f"{folder}constants.pkl"):
        raise FileProblemError(
            "is a TorchScript model, not data. Save its outputs, and import those"
        )
    order = archive.find(f"{folder}byteorder")
    big = order is not None and archive.read(order) == b"big"

    # Tensors that are views of one storage share its span, which is then verified once.
    spans: dict[str, Span] = {}

    def span(key: str) -> Span:
        if key not in spans:
            if (data := archive.find(f"{folder}data/{key}")) is None:
                raise damaged("a tensor's data is missing")
            if len(spans) == MAX_COLUMNS:
                spans.clear()
            spans[key] = archive.span(data)
        return spans[key]

    def lazily(names: Mapping[str, Any]) -> Any:
        try:
            return unpickle.record_or_entries(
                lambda: _ZipUnpickler(archive.open(index), names, stored, span, big)
            )
        except UntrustedError:
            for member in archive if trust else ():
                archive.span(member).verify()
            raise

    archive.file.seek(0)
    return _load(archive.file, trust, lazily)


def is_legacy(head: bytes) -> bool:
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _MAGIC)


def legacy_records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    """Yield the record of each call of `torch.save` on the file."""
    size = whole_file(file).size
    while file.tell() < size:
        record = _load(file, trust, lambda names: _legacy_record(file, names))
        end = file.tell()
        yield record
        file.seek(end)


def _legacy_record(file: BinaryIO, names: Mapping[str, Any]) -> Any:
    def plain() -> Any:
        return unpickle.Unpickler(file, unpickle.NAMES).load()

    try:
        magic, _version, _system = plain(), plain(), plain()
        if magic != _MAGIC:
            raise damaged("it does not start as torch.save starts a file")
        unpickler = _Unpickler(file, names)
        record, keys = unpickler.load(), plain()
    except (EOFError, pickle.UnpicklingError) as error:
        raise damaged(str(error)) from error
    if sorted(keys) != sorted(unpickler.storages):
        raise damaged("its list of storages is wrong")
    whole, place = whole_file(file), file.tell()
    for storage in map(unpickler.storages.__getitem__, keys):
        count = int.from_bytes(whole.read(place, 8), "little")
        storage.span = Span(file, place + 8, storage.size)
        place += 8 + storage.size
        if count * storage.element.stored.itemsize != storage.size or place > whole.size:
            raise damaged("a tensor's data is too short")
    file.seek(place)
    return record
