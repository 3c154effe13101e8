"""Our codecs as zarr-python finds them, through the entry points in `pyproject.toml`."""

import math
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer

from featurestore._errors import ArgumentError, CorruptStoreError
from featurestore._format.codecs import FormatError
from featurestore._format.precision import round_to
from featurestore._format.records import INT8, PACKED, RecordFormat, Values


@dataclass(frozen=True)
class PackedCodec(ArrayBytesCodec):
    """A chunk's first axis holds the rows, and each row is a record."""

    values: Values = "same"

    is_fixed_size = False
    _packed = True

    def __post_init__(self) -> None:
        if self.values not in get_args(Values):
            raise ArgumentError(
                f"{PACKED} has no values {self.values!r:.40}. Upgrade featurestore."
            )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"name": PACKED, "configuration": {"values": self.values}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("The size of a chunk of records depends on its rows.")

    def _format(self, spec: ArraySpec) -> RecordFormat:
        dtype = spec.dtype.to_native_dtype()
        if dtype.kind not in "biufcmM" or (self.values != "same" and dtype != np.float32):
            raise ArgumentError(f"The codec {self.to_dict()} cannot hold an array of {dtype}.")
        return RecordFormat(dtype.name, math.prod(spec.shape[1:]), self.values, self._packed)

    def _decode_sync(self, chunk_bytes: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        records = self._format(chunk_spec)
        rows = np.empty(chunk_spec.shape, records.dtype)
        try:
            records.expand(records.split(chunk_bytes.as_numpy_array(), len(rows)), rows)
        except FormatError as error:
            raise CorruptStoreError(f"Cannot decode {self.to_dict()['name']}: {error}.") from None
        return chunk_spec.prototype.nd_buffer.from_numpy_array(rows)

    def _encode_sync(self, chunk_array: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        records = self._format(chunk_spec)
        rows = np.ascontiguousarray(chunk_array.as_numpy_array(), records.dtype)
        rows = round_to(rows, None if self.values == "same" else self.values)
        return chunk_spec.prototype.buffer.from_bytes(records.encode(rows).tobytes())

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        return self._decode_sync(chunk_data, chunk_spec)

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        return self._encode_sync(chunk_data, chunk_spec)


@dataclass(frozen=True)
class Int8Codec(PackedCodec):
    """Records that hold a scale and every code, zeros too, and so need no table of their ends."""

    values: Values = "int8"

    _packed = False

    def to_dict(self) -> dict[str, Any]:
        return {"name": INT8, "configuration": {}}
