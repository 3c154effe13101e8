"""Rows that stay in memory between a solver's passes, as decoding them costs more than a step."""

import functools
from collections.abc import Callable, Generator

import numpy as np

from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._compute.batches import scan
from featurestore._compute.data import Data
from featurestore._format import kernel
from featurestore._format.codecs import Codec
from featurestore._format.decoder import Loaded, Output, Selection, decode_chunks, new_chunks
from featurestore._format.records import RecordFormat
from featurestore._format.schema import ArraySpec
from featurestore._plan.budget import kept_batch_shares


class KeptBatches:
    """Passes over `x`. As many of the first batches as `memory` holds are read only once."""

    def __init__(self, data: Data, memory: int) -> None:
        self._data, self._rows = data.only("x"), 0
        self._room, self._read_memory = kept_batch_shares(memory)
        self._kept: list[Callable[[], Array]] = []

    @property
    def is_complete(self) -> bool:
        return self._rows == len(self._data)

    def batches(self, size: int, label: str | None) -> Generator[tuple[int, Array], None, None]:
        """Yield each batch's first position and its rows. Kept ones have the size that they had."""
        data, start = self._data, 0
        with progress_bar(label or "", len(data), enabled=bool(label)) as advance:
            for restore in self._kept:
                yield start, (rows := restore())
                advance(len(rows))
                start += len(rows)
            if self.is_complete:
                return
            rest = data.partition(start, len(data))
            with scan(rest, self._read_memory, size=size, advance=advance) as blocks:
                for block in blocks:
                    self._keep(rows := block["x"])
                    yield start, rows
                    start += len(rows)

    def _keep(self, rows: Array) -> None:
        if self._room < 0 or rows.dtype.kind not in "biuf":
            return
        restore, size = _pack(rows)
        self._room -= size
        if self._room >= 0:
            self._kept.append(restore)
            self._rows += len(rows)


def _pack(rows: Array) -> tuple[Callable[[], Array], int]:
    """Return a function that gives the rows back, and the bytes that it holds.

    Packed rows have no zeros, which most of a ReLU's outputs are. Only the kernel is quick at it.
    """
    if kernel.in_use and rows.itemsize <= 8:
        records = RecordFormat(rows.dtype.name, rows.shape[1], "same", packed=True)
        (body,) = records.encode_chunks(np.ascontiguousarray(rows).reshape(1, -1))
        if len(body) < rows.nbytes:
            codec = Codec("none", records=records)
            spec = ArraySpec("x", b"", records.data_type, rows.shape[1:], len(rows), 1, codec)
            return functools.partial(_unpack, spec, Loaded.join([body.data])), len(body)
    # A batch is a view, which would keep its whole window alive.
    return rows.copy().view, rows.nbytes


def _unpack(spec: ArraySpec, chunk: Loaded) -> Array:
    rows = new_chunks(spec, 1)
    decode_chunks(spec, Output(spec, rows), chunk, Selection.of_chunks(spec, 0, 1))
    return rows
