"""The columns of a store, and the Zarr arrays that hold them."""

import bisect
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.caching import cached_property
from featurestore._errors import SchemaError, warn
from featurestore._format import limits
from featurestore._format.codecs import Codec
from featurestore._format.precision import Precision

TEXT, BYTES = "string", "bytes"
NUMBER_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# A unit follows these in brackets, as in NumPy.
TIME_TYPES = ("datetime64", "timedelta64")

METRICS = ("cosine", "l2", "dot")

# The key in an array's provenance. It has the names, or only their count if they are 0, 1, 2, ...
FEATURES_KEY = "features"

SHARD_BYTES = 64 << 20
# What a Python string costs beyond its text, with the pointer to it.
STRING_OVERHEAD = 64
_BY_ENTRY = 'or, if these are the ids of entries in a file, pass fst.files(..., entries="rows").'
_UNSAFE_NAME = re.compile(
    r'[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]|^\.|^__|[. ]$|^zarr\.json$', re.I
)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?", re.I)


@dataclass(frozen=True)
class ArraySpec:
    """One Zarr array. Its rows lie on axis 0, and chunks and shards split that axis only."""

    name: str
    id: bytes
    data_type: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    shard_chunks: int
    codec: Codec
    length: int = 0
    # (first shard, author): the writer that added the last row of this shard and those after it.
    authors: tuple[tuple[int, int], ...] = ()
    stored_bytes: int = 0
    # The bytes of all strings, in UTF-8 where they are text.
    text_bytes: int = 0
    # What made the values, as the JSON text of a dict. See `Snapshot.provenance`.
    provenance: str | None = None
    # Whether it lost all its rows. Until an array has had rows, its codec is only provisional.
    emptied: bool = False

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in memory. Strings are Python objects."""
        return np.dtype(object if self.is_text else self.data_type)

    @property
    def is_text(self) -> bool:
        """Whether the values are strings: `str`, or `bytes`."""
        return self.data_type in (TEXT, BYTES)

    @property
    def blank(self) -> Any:
        """What fills out the last chunk."""
        return {TEXT: "", BYTES: b""}.get(self.data_type, 0)

    @cached_property
    def row_items(self) -> int:
        return math.prod(self.row_shape)

    @cached_property
    def row_bytes(self) -> int:
        """The memory that a row takes; for strings, the mean."""
        if self.is_text:
            return self.text_bytes // max(self.length, 1) + STRING_OVERHEAD * self.row_items
        return self.row_items * self.dtype.itemsize

    @property
    def raw_bytes(self) -> int:
        return self.text_bytes if self.is_text else self.length * self.row_bytes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def shard_rows(self) -> int:
        return self.chunk_rows * self.shard_chunks

    @property
    def shard_count(self) -> int:
        return -(-self.length // self.shard_rows)

    @property
    def index_bytes(self) -> int:
        """The size of a shard's index, without its checksum."""
        return 16 * self.shard_chunks

    def feature_names(self) -> list[str]:
        """Return the names of the features, or none if no table has given them."""
        known = json.loads(self.provenance or "{}").get(FEATURES_KEY, ())
        return list(map(str, range(known) if isinstance(known, int) else known))

    def rows_in(self, shard: int) -> int:
        return min(self.shard_rows, self.length - shard * self.shard_rows)

    def author_of(self, shard: int) -> int:
        return self.authors[bisect.bisect_left(self.authors, (shard + 1,)) - 1][1]

    @cached_property
    def author_bytes(self) -> bytes:
        """The `authors` as the kernel takes them."""
        return np.array(self.authors, np.uint64).tobytes()

    def shard_key(self, shard: int) -> str:
        return f"{self.name}/c/{shard}" + "/0" * len(self.row_shape)


@dataclass(frozen=True)
class ColumnSpec:
    """A column. If it is ragged, `values` holds items, and `offsets` where each row's items end."""

    values: ArraySpec
    offsets: ArraySpec | None = None
    precision: Precision = None

    @property
    def name(self) -> str:
        return self.values.name

    @property
    def is_ragged(self) -> bool:
        return self.offsets is not None

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return (self.values,) if self.offsets is None else (self.values, self.offsets)

    @property
    def rows(self) -> int:
        return self.arrays[-1].length

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def row_shape(self) -> tuple[int | None, ...]:
        return (None, *self.values.row_shape) if self.is_ragged else self.values.row_shape

    @property
    def row_bytes(self) -> int:
        """The memory that a row takes; the mean where rows differ."""
        if self.is_ragged:
            return 8 + self.values.row_bytes * self.values.length // max(self.rows, 1)
        return self.values.row_bytes

    @property
    def chunk_rows(self) -> int:
        """The rows in a chunk; about the mean for a ragged column."""
        if self.is_ragged:
            return max(1, self.values.chunk_bytes // self.row_bytes)
        return self.values.chunk_rows

    @property
    def raw_bytes(self) -> int:
        return sum(array.raw_bytes for array in self.arrays)

    @property
    def stored_bytes(self) -> int:
        return sum(array.stored_bytes for array in self.arrays)

    def describe(self) -> str:
        return f"{self.values.data_type} rows of shape {self.row_shape}"


def index_keys(array: str) -> dict[str, str]:
    """Return the key of an array's search index for each metric.

    They are in the array's own folder, since Zarr readers warn of anything unknown in a group's.
    """
    return {metric: f"{array}/.fst-index-{metric}" for metric in METRICS}


def without_unit(data_type: str) -> str:
    return data_type.partition("[")[0]


def offsets_name(column: str) -> str:
    return f"{column}_offsets"


def choose_layout(row_bytes: int, chunk_size: int) -> tuple[int, int]:
    """Return the rows in a chunk and the chunks in a shard, both powers of two."""
    chunk_rows = _power_of_two_in(chunk_size // row_bytes)
    shard_chunks = _power_of_two_in(SHARD_BYTES // (chunk_rows * row_bytes))
    return chunk_rows, min(shard_chunks, limits.MAX_SHARD_CHUNKS)


def _power_of_two_in(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def check_names(names: Sequence[Any], location: str, taken: Sequence[str] = ()) -> None:
    """Check the names of new arrays, which join those that are `taken`."""
    refuse_unsafe_names([*taken, *names], location)
    # Not refused, since released stores have such names, and they work on other systems.
    if reserved := list(filter(_WINDOWS_DEVICE.fullmatch, names)):
        warn(
            f"{location}: Windows reserves {listing(reserved)} for a device, and a column's name "
            "becomes a folder's, so this store cannot be written or copied there. Choose another "
            "name if it may have to be."
        )


def refuse_unsafe_names(names: Sequence[Any], location: str) -> None:
    """Refuse array names that cannot be folders, or that would share one."""
    seen: dict[str, str] = {}
    for name in names:
        if (
            not isinstance(name, str)
            or not name
            or _UNSAFE_NAME.search(name)
            or len(name.encode()) > limits.MAX_NAME_BYTES
        ):
            raise SchemaError(
                f"{location}: {name!r:.80} cannot name a column, as it becomes a folder's name. A "
                f"name is text of 1 to {limits.MAX_NAME_BYTES} bytes without control characters or "
                'any of / \\ : * ? " < > |. It does not start with "." or "__", does not end in '
                f'"." or a space, and is not "zarr.json". Rename the column; {_BY_ENTRY}'
            )
        folded = unicodedata.normalize("NFC", name).casefold()
        if folded in seen:
            raise SchemaError(
                f"{location}: the names {seen[folded]!r} and {name!r} would share a folder. Names "
                "must differ in more than case, and a ragged column also takes the name "
                f"'<column>_offsets'. Rename one; {_BY_ENTRY}"
            )
        seen[folded] = name
