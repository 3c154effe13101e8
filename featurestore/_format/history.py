"""Which writes gave a store its rows, and which of those rows have been deleted.

A row's id is its number at birth. It equals its stored number until an earlier row is deleted.
"""

import base64
import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._base.rows import Array, Indices, bounds_of
from featurestore._errors import CorruptStoreError, SchemaError
from featurestore._format import limits

# `token` is random, and tells these rows from others that have the same ids in a copy or a tag.
# Splits hash an id plus `shift`. A write that `ends` its generation is the last of it.
WRITE = np.dtype([("token", "<u8"), ("rows", "<u8"), ("shift", "<u8"), ("ends", "u1")])


@dataclass(frozen=True)
class History:
    """`rows` counts the ids that are not deleted. `deleted` is a bit for each id, through zlib."""

    rows: int = 0
    writes: bytes = b""
    deleted: bytes = b""

    @classmethod
    def of(cls, writes: Array, deleted_bits: Array) -> Self:
        rows = int(writes["rows"].sum()) - int(np.bitwise_count(deleted_bits).sum())
        bits = deleted_bits.tobytes().rstrip(b"\0")
        return cls(rows, writes.tobytes(), bits and zlib.compress(bits))

    @property
    def table(self) -> Array:
        return np.frombuffer(self.writes, WRITE)

    @cached_property
    def bounds(self) -> Indices:
        """The first id of each write, followed by the next id to be given."""
        return bounds_of(self.table["rows"].astype(np.int64))

    @property
    def born(self) -> int:
        return int(self.bounds[-1])

    def deleted_bits(self) -> Array:
        """Return a new array with a bit for each id, which is set if that is deleted."""
        if self.born > limits.MAX_IDS_WITH_DELETIONS:
            raise SchemaError(
                f"Rows cannot be deleted from a store that has had over "
                f"{limits.MAX_IDS_WITH_DELETIONS:,}. Write the rows to keep to a new store."
            )
        bits = np.zeros(-(-self.born // 8), np.uint8)
        with contextlib.suppress(zlib.error):
            data = zlib.decompressobj().decompress(self.deleted, len(bits))
            bits[: len(data)] = np.frombuffer(data, np.uint8)
        if np.bitwise_count(bits).sum() != self.born - self.rows:
            raise CorruptStoreError("The store's list of deleted rows is damaged.")
        return bits

    def extended(self, rows: int, token: int, *, ends: bool) -> Self:
        """Return the history of a store that has grown to `rows`."""
        writes = self.writes
        if rows > self.rows:
            is_open = bool(writes) and not writes[-1]
            shift = self.table["shift"][-1] if is_open else 0
            writes += np.array((token, rows - self.rows, shift, False), WRITE).tobytes()
        return replace(self, rows=rows, writes=writes[:-1] + b"\1" if ends and writes else writes)

    def shared_ids(self, other: "History") -> int:
        """Return how many ids, from the first on, stand for the same rows in both."""
        count = min(len(self.table), len(other.table))
        ours, theirs = self.table[:count], other.table[:count]
        same = (ours["token"] == theirs["token"]) & (self.bounds[:count] == other.bounds[:count])
        last = count if same.all() else int(same.argmin())
        return int(min(self.bounds[last], other.bounds[last]))

    def to_json(self) -> dict[str, str]:
        return {key: base64.b64encode(getattr(self, key)).decode() for key in ("writes", "deleted")}

    @classmethod
    def from_json(cls, ours: dict[str, Any], rows: int) -> Self:
        self = cls(rows, *(base64.b64decode(ours[key]) for key in ("writes", "deleted")))
        born: int = sum(self.table["rows"].tolist())
        if born > limits.MAX_IDS_WITH_DELETIONS and self.deleted:
            raise ValueError("too many ids")
        if born < self.rows or (born > self.rows) != bool(self.deleted):
            raise ValueError("the writes do not add up to the rows")
        return self


def end_to_end(histories: Sequence[History], shifts: Array, token: int) -> History:
    """Return the history of a new store with the rows of others, which splits as they did."""
    tables = [history.extended(history.rows, 0, ends=True).table.copy() for history in histories]
    firsts = bounds_of([history.born for history in histories]).astype(np.uint64)
    for table, shift in zip(tables, shifts - firsts[:-1], strict=True):
        table["shift"] += shift
    writes = np.concatenate(tables)
    writes["token"] = token
    if not any(history.deleted for history in histories[1:]):
        first = histories[0]
        return History(sum(each.rows for each in histories), writes.tobytes(), first.deleted)
    masks = [np.unpackbits(h.deleted_bits(), count=h.born, bitorder="little") for h in histories]
    return History.of(writes, np.packbits(np.concatenate(masks), bitorder="little"))
