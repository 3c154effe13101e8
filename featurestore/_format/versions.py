"""What each format version allows, and which one an array needs.

A version only ever adds to the one before. An array has the lowest version that can describe it.
Version 3 adds a history to the root, and nothing to arrays. Every commit is in the newest version.
"""

import functools
import math
from dataclasses import dataclass, replace

from featurestore._format.codecs import CODECS, RAW, Codec, default_codec
from featurestore._format.precision import Precision
from featurestore._format.records import RecordFormat, Values
from featurestore._format.schema import (
    BYTES,
    NUMBER_TYPES,
    TEXT,
    TIME_TYPES,
    ArraySpec,
    without_unit,
)


@dataclass(frozen=True)
class Format:
    version: int
    data_types: frozenset[str]
    # Whether chunks may hold records, which plain Zarr readers need our codecs for.
    records: bool = False

    def has_type(self, data_type: str) -> bool:
        return without_unit(data_type) in self.data_types

    def has_codec(self, codec: Codec) -> bool:
        return self.records or codec.records is None


_FIRST = Format(1, frozenset([*NUMBER_TYPES, TEXT]))
_SECOND = Format(2, _FIRST.data_types | {*TIME_TYPES, BYTES}, records=True)
FORMATS = {known.version: known for known in (_FIRST, _SECOND, replace(_SECOND, version=3))}
VERSION = max(FORMATS)


def version_of(*arrays: ArraySpec) -> int:
    """Return the lowest format version that allows all of these arrays."""
    return next(
        version
        for version, known in FORMATS.items()
        if all(known.has_type(array.data_type) and known.has_codec(array.codec) for array in arrays)
    )


def first_codec(
    compression: str, data_type: str, row_shape: tuple[int, ...], precision: Precision
) -> Codec:
    """Return a new array's codec. `choose_codec` may change its compressor, given samples."""
    width, codec = math.prod(row_shape), default_codec(compression)
    # A mask cannot shrink strings, or a row that is a single value.
    if compression == "packed" and row_shape and data_type not in (TEXT, BYTES):
        values: Values = precision if precision in ("int8", "bfloat16") else "same"
        return replace(RAW, records=RecordFormat(data_type, width, values, packed=True))
    if precision == "int8":
        return replace(codec, records=RecordFormat(data_type, width, "int8", packed=False))
    return replace(codec, holds_bytes=data_type == BYTES)


@functools.lru_cache(256)
def possible_codecs(
    data_type: str, row_shape: tuple[int, ...], precision: Precision
) -> tuple[Codec, ...]:
    """Return every codec that such an array can have."""
    plain, packed = (first_codec(c, data_type, row_shape, precision) for c in ("none", "packed"))
    return *map(plain.compressed_as, CODECS), packed
