"""Files from `torch.save`, read without torch.

Either format is a pickle in which each tensor names a storage, and then the storages' raw bytes. So
the device that saved a tensor does not matter, and any of its rows can be read alone. `torch.load`
maps only one of the formats, misreads it if it is compressed, and verifies no checksum.
"""

import contextlib
import io
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from featurestore._base.optional import require
from featurestore._base.rows import Array
from featurestore._sources.file_errors import FileProblemError, UntrustedError, damaged
from featurestore._sources.formats import unpickle
from featurestore._sources.formats.archive import Archive
from featurestore._sources.formats.lazy import Span, Strided, named_dtype, whole_file
from featurestore._sources.formats.limits import checked_shape
from featurestore._sources.formats.unpickle import Call, Sealed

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
_DTYPES = (*_STORAGE_KINDS.values(), "uint16", "uint32", "uint64", "float8_e5m2", "float8_e4m3fn")


class _Kind(Sealed):
    """A dtype, or a class of storage."""

    def __init__(self, name: str) -> None:
        self.dtype_name = name


class _Storage(Sealed):
    """What a reference in the pickle stands for. Its file's format gives it a `span`."""

    span: Span
    is_big_endian = False

    def __init__(self, reference: Any) -> None:
        tag, self.kind, self.key, _device, self.count, *view = reference
        if tag != "storage" or any(view):
            raise UntrustedError("objects that only torch.load can read")
        self.size = operator.index(self.count) * named_dtype(self.kind.dtype_name).itemsize


class _Tensor(Sealed, Strided):
    def __init__(
        self,
        storage: _Storage,
        offset: int,
        shape: Any,
        strides: Any,
        requires_grad: bool = False,
        hooks: Any = None,
        *more: Any,
    ) -> None:
        """Take the arguments of `_rebuild_tensor_v3`, or of `_v2`, which lacks the dtype."""
        kind, *flags = more if more and type(more[0]) is _Kind else (storage.kind, *more)
        self._flags: Mapping[str, bool] = (flags[0] if flags else None) or {}
        self._is_big_endian = storage.is_big_endian
        dtype = named_dtype(kind.dtype_name)
        offset, *strides = (n * dtype.itemsize for n in checked_shape((offset, *strides)))
        super().__init__(storage.span, offset, dtype, shape, strides)

    def file_offset(self) -> int | None:
        return None if self._is_big_endian or any(self._flags.values()) else super().file_offset()

    def _decoded(self, raw: Array) -> Array:
        values = super()._decoded(raw.byteswap(inplace=True) if self._is_big_endian else raw)
        # torch negates and conjugates lazily, by setting a flag.
        values = np.conjugate(values) if self._flags.get("conj") else values
        return np.negative(values) if self._flags.get("neg") else values


def _parameter(tensor: Any, *state: Any) -> _Tensor:
    if type(tensor) is not _Tensor:
        raise damaged("a parameter has no tensor")
    return tensor


def _storage_from_bytes(data: bytes) -> Any:
    """`pickle.dump` writes a tensor's storage as a whole file in the legacy format."""
    return _legacy_record(io.BytesIO(data), NAMES)


class TensorDataset:
    """Takes the place of torch's class, so that its tensors too can stay in the file."""

    tensors: tuple[Any, ...]


NAMES: Mapping[str, Any] = {
    **unpickle.NAMES,
    **{f"torch.{name}": _Kind(name) for name in _DTYPES},
    **{
        f"{module}.{kind}Storage": _Kind(name)
        for kind, name in _STORAGE_KINDS.items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": _Kind("uint8"),
    "torch.storage._load_from_bytes": Call(_storage_from_bytes),
    "torch.Tensor": Sealed(),
    "torch.Size": Call(checked_shape),
    **{f"torch._utils._rebuild_tensor{version}": Call(_Tensor) for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_parameter{form}": Call(_parameter) for form in ("", "_with_state")},
    "torch._tensor._rebuild_from_type_v2": Call(lambda build, kind, given, state: build(*given)),
}
_TRUSTED_NAMES = {**NAMES, "torch.utils.data.dataset.TensorDataset": TensorDataset}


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
    with naming_missing_classes():
        return torch.load(file, map_location="cpu", weights_only=False)


@contextlib.contextmanager
def naming_missing_classes() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise FileProblemError(
            f"needs a class that this program does not have ({error}). Import or define it first"
        ) from error


def zip_record(archive: Archive, folder: str, trust: bool) -> Any:
    """`folder` is the part of the members' names before `data.pkl`."""
    members = archive.members
    if f"{folder}constants.pkl" in members:
        raise FileProblemError("is a TorchScript model, not data. Import its outputs")
    is_big_endian = f"{folder}byteorder" in members and archive.read(f"{folder}byteorder") == b"big"
    # Tensors that are views of one storage share its span, which is then verified once.
    spans: dict[str, Span] = {}

    def open_storage(reference: Any) -> _Storage:
        storage = _Storage(reference)
        if storage.key not in spans:
            spans[storage.key] = archive.span(f"{folder}data/{storage.key}")
        storage.span, storage.is_big_endian = spans[storage.key], is_big_endian
        return storage

    def lazily(names: Mapping[str, Any]) -> Any:
        index = io.BytesIO(archive.read(f"{folder}data.pkl"))
        stored = sum(member.file_size for member in members.values())
        try:
            return unpickle.load(index, names, open_storage, min(stored, 1040 * archive.whole.size))
        except UntrustedError:
            for name in members if trust else ():
                archive.span(name).verify()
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
    whole, storages = whole_file(file), dict[str, _Storage]()

    def open_storage(reference: Any) -> _Storage:
        storage = _Storage(reference)
        # The values follow the pickle, so their offset is set once it is read.
        storage.span = Span(file, 0, storage.size)
        return storages.setdefault(storage.key, storage)

    magic, _version, _system = (unpickle.load(file, unpickle.NAMES) for _ in range(3))
    record = unpickle.load(file, names, open_storage, whole.size)
    keys, place = unpickle.load(file, unpickle.NAMES), file.tell()
    if magic != _MAGIC or sorted(keys) != sorted(storages):
        raise damaged("its list of storages is wrong")
    for storage in map(storages.__getitem__, keys):
        count = int.from_bytes(whole.read(place, 8), "little")
        storage.span.offset, place = place + 8, place + 8 + storage.size
        if count != storage.count or place > whole.size:
            raise damaged("a tensor's data is too short")
    file.seek(place)
    return record
