"""A source as a view, with the columns and values that importing it would store."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore._base.arguments import format_size, listing
from featurestore._base.rows import Batch, Ragged, Rows, bounds_of, join_rows
from featurestore._errors import SourceError
from featurestore._format.history import History
from featurestore._format.schema import refuse_unsafe_names
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._sources import batching, formats
from featurestore._sources.arrays import Stored, naming
from featurestore._sources.base import Batches, Source, Zipped, check_equal_counts
from featurestore._sources.file_errors import MismatchError, blaming
from featurestore._sources.files import Files
from featurestore._sources.in_place.arrays import FileArray, Stamps
from featurestore._sources.in_place.columns import Column, file_column, held_column
from featurestore._sources.in_place.storage import FileStorage
from featurestore._sources.in_place.survey import Record, survey
from featurestore._sources.paths import Listing, is_path
from featurestore._sources.tables.source import Table
from featurestore._write.features import feature_names, with_feature_names
from featurestore._write.options import WriteOptions
from featurestore._write.values import as_array, as_ragged

MOST_HELD_BYTES = 512 << 20
# The system's clock for files ticks at least this often.
_TICK_SECONDS = 0.02


def open_in_place(data: Any, source: Source, options: WriteOptions) -> View:
    """`data` is what the user gave for the source."""
    if isinstance(source, Stored):
        return source.view
    opener = _Opener(data, options)
    if not any(map(_has_arrays, leaves := list(_leaves(source)))):
        files = next((leaf.listing for leaf in leaves if isinstance(leaf, Files)), None)
        raise opener.refusal(
            f"{files.name(0)} has to be read from its start"
            if files
            else "it names no array's file"
        )
    columns = opener.columns(source)
    arrays = [array for column in columns.values() for array in column.arrays]
    if (first := next((a for a in arrays if isinstance(a, FileArray)), None)) is None:
        raise opener.refusal("none of its columns can be read at random")
    others = len({path for files in opener.files for path in files.paths}) - 1
    location = first.files.paths[0] + f" (and {others:,} more)" * bool(others)
    check_equal_counts({name: column.spec.rows for name, column in columns.items()})
    specs = [spec for column in columns.values() for spec in column.spec.arrays]
    refuse_unsafe_names([spec.name for spec in specs], location)
    ids = tuple(spec.id for spec in specs)
    snapshot = Snapshot(
        FileStorage(location, ids, tuple(arrays), tuple(opener.files)),
        tuple(column.spec for column in columns.values()),
        complete=True,
        attrs=dict(source.attrs()),
    )
    # One generation, as an import makes, so that both split alike.
    token = int.from_bytes(hashlib.sha256(b"".join(ids)).digest()[:8], "little")
    history = source.history(token) or History().extended(snapshot.rows, token, ends=True)
    return View.of(replace(snapshot, history=history).with_provenance(source.provenance()))


def _spelled(data: Any) -> str | None:
    """Return an argument as code, if it is only a few paths."""
    if isinstance(data, Mapping) and all(map(is_path, data.values())):
        return repr({name: os.fspath(path) for name, path in data.items()})
    if isinstance(data, list | tuple) and len(data) <= 4:
        return repr(list(map(os.fspath, data)))
    return repr(os.fspath(data)) if is_path(data) else None


def _leaves(source: Source) -> Iterator[Source]:
    for part in source.sources if isinstance(source, Zipped) else ():
        yield from _leaves(part)
    yield source


def _has_arrays(source: Source) -> bool:
    """Whether a source is files with headers. Others are not read just to be refused."""
    if not isinstance(source, Files) or isinstance(source, Table):
        return False
    with blaming(source.listing.name(0)):
        return formats.format_of(source.listing.paths[0]).counts_cheaply


class _Opener:
    def __init__(self, data: Any, options: WriteOptions) -> None:
        self._data, self._options = data, options
        self.files: list[Stamps] = []
        self._held_bytes = 0

    def refusal(self, problem: str) -> SourceError:
        spelled, ragged = _spelled(self._data), sorted(self._options.ragged)
        call = f"fst.write('new.zarr', {spelled or 'data'}{f', {ragged=}' * bool(ragged)})"
        return SourceError(
            f"{spelled or 'This data'} cannot be opened in place, as {problem}. Rows can be read "
            "at random from dense numbers in .npy, .pt, safetensors, uncompressed .npz, HDF5 and "
            f"Zarr. Import it with {call}."
        )

    def columns(self, source: Source) -> dict[str, Column]:
        if isinstance(source, Zipped):
            parts = list(map(self.columns, source.sources))
            source.check(self._options)
            columns = {name: column for part in parts for name, column in part.items()}
            return {name: columns[name] for name in source.ordered(parts)}
        if isinstance(source, Files):
            self._stamp(source.listing)
        elif isinstance(source, Table) and source.files:
            self._stamp(source.files)
        if isinstance(source, Files) and _has_arrays(source):
            return self._of_files(source, self.files[-1])
        if isinstance(source, Files) and not isinstance(source, Table):
            # A pickle is loaded whole, so its size is judged before that.
            name, origin = source.reader.selection.only or "x", source.listing.name(0)
            self._require_features_in_place([name], origin)
            self._require_room(max(source.listing.sizes), [name], origin)
        return self._held(source.batches(0, self._options), "the data")

    def _stamp(self, files: Listing) -> None:
        self.files.append(stamps := Stamps.of(files))
        # A change within the same tick as the one before it would leave a file's time as it is.
        if 0 <= (age := time.time() - stamps.table[:, 1::2].max() / 1e9) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)

    def _require_features_in_place(self, held: Sequence[str], origin: str) -> None:
        if "x" in held:
            raise self.refusal(f"column 'x' of {origin} cannot be read at random")

    def _require_room(self, size: int, held: Sequence[str], origin: str) -> None:
        if self._held_bytes + size > MOST_HELD_BYTES:
            raise self.refusal(
                f"{listing(held)} of {origin} cannot be read at random, and at most "
                f"{format_size(MOST_HELD_BYTES)} are held in memory"
            )

    def _of_files(self, files: Files, stamps: Stamps) -> dict[str, Column]:
        options = self._options
        try:
            files.prepare(options)
        except MismatchError as error:
            if "attrs=" in str(error):
                error.args = (f"{error} Only fst.write takes attrs=.",)
            raise
        records = self._records(files)
        counts = np.zeros(len(stamps.paths), np.int64)
        np.add.at(counts, [index for index, _ in records], [record.rows for _, record in records])
        files.known_counts.update(enumerate(counts.tolist()))
        names = list(records[0][1].columns)
        columns = {
            name: column
            for name in names
            if (column := file_column(name, files, stamps, records, options))
        }
        if held := [name for name in names if name not in columns]:
            if "x" in held:
                raise self.refusal("column 'x' would have to be converted to one dtype and layout")
            columns |= self._held(files.batches_of(held, options), files.listing.name(0))
        columns = {name: columns[name] for name in names}
        if files.reader.label:
            empty = {
                n: np.empty((0, *c.spec.values.row_shape), c.spec.dtype) for n, c in columns.items()
            }
            with blaming(files.listing.name(0)):
                files.check_label(empty)
            labels = np.array(list(map(files.label, range(len(counts)))), object)
            columns["y"] = held_column("y", labels, options, bounds_of(counts))
        return columns

    def _records(self, files: Files) -> list[tuple[int, Record]]:
        """Return the records that have rows or, if none has, the first."""
        records: list[tuple[int, Record]] = []
        with closing(survey(files, self._options)) as surveyed:
            for index, record in surveyed:
                if records and not record.rows:
                    continue
                if records and not records[0][1].rows:
                    records.clear()
                if not records or record is not records[-1][1]:
                    self._check(files, records[0] if records else (index, record), (index, record))
                records.append((index, record))
        if not records:
            raise SourceError(
                f"{files.listing.name(0)} holds no rows. Check that it is the right file."
            )
        return records

    def _check(self, files: Files, *pair: tuple[int, Record]) -> None:
        """Refuse the second record as soon as it is met, if it does not go with the first."""
        (_, first), (index, record) = pair
        if record.columns.keys() != first.columns.keys():
            row: Rows = np.zeros(1)
            parts = ((files.listing.name(n), dict.fromkeys(r.columns, row)) for n, r in pair)
            batching.check_fit(parts, self._options)
        held = [name for name, addresses in record.columns.items() if addresses is None]
        self._require_features_in_place(held, files.listing.name(index))
        if len(held) == len(record.columns) and files.reader.selection.only is None:
            raise self.refusal(f"no array of {files.listing.name(index)} can be read at random")

    def _held(self, batches: Batches, origin: str) -> dict[str, Column]:
        """Read columns into memory, as the writer would convert them."""
        options, features = self._options, dict[str, list[str]]()

        def converted() -> batching.Parts:
            for batch in batches:
                self._require_features_in_place(list(batch), origin)
                rows: Batch = {}
                for name, value in batch.items():
                    is_ragged = name in options.ragged or isinstance(value, Ragged)
                    with naming(name):
                        rows[name] = as_ragged(value) if is_ragged else as_array(value)
                        features.setdefault(name, feature_names(value, ragged=is_ragged))
                self._require_room(size := batching.nbytes(rows), list(rows), origin)
                self._held_bytes += size
                yield origin, rows

        with closing(batches):
            parts = list(batching.assembled(converted(), options))
        columns = {}
        for name, names in features.items():
            with naming(name):
                spec, arrays = held_column(name, join_rows([part[name] for part in parts]), options)
            values = with_feature_names(spec.values, names) if names else spec.values
            columns[name] = Column(replace(spec, values=values), arrays)
        return columns
